//! Least squares from moments, and the solver through which other estimators start from them too.
//!
//! A fit takes the first of three routes on which its error bound allows 9 digits: Cholesky on the normal equations,
//! CholeskyQR2, and the reference's QR with iterative refinement.

mod cholesky_qr2;
mod derived;
mod estimator;
mod factor;
mod lanes;
mod sandwich;
mod solution;
mod solver;

pub(crate) use estimator::LeastSquares;
pub(crate) use solver::{MomentEstimator, MomentSolver, StoredFactor, Task};
