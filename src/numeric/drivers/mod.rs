//! What is fitted: each group, each window, or each pair of a scan. A driver makes those samples, and hands them to
//! an estimator and a device.

mod check;
#[cfg(all(test, feature = "faults"))]
pub(crate) mod faults;
mod resident;
mod solver;

pub use check::Check;
pub use resident::Resident;
pub use solver::Solver;
