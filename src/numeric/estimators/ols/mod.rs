//! Least squares from moments, and the solver through which other estimators start from them too.

mod estimator;
mod factor;
mod lanes;
mod robust;
pub(crate) mod scores;
mod second_gram;
mod solution;
mod solver;

pub(crate) use estimator::LeastSquares;
pub(crate) use solver::{Factorised, MomentEstimator, MomentSolver, Task};
