//! What is fitted: each group, each window, or each pair of a scan. A driver makes those samples, and hands them to
//! an estimator and a device.

mod check;
#[cfg(all(test, feature = "faults"))]
mod curve_faults;
mod detailed;
#[cfg(all(test, feature = "faults"))]
pub(crate) mod faults;
pub(crate) mod permutations;
mod resident;
pub(crate) mod scans;
mod solver;
pub(crate) mod windows;

pub use check::Check;
pub use detailed::DetailedFits;
pub use resident::Resident;
pub use solver::Solver;
