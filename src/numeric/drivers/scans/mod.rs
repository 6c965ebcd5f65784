//! Scans: one fit for each pair of a target and a candidate, with the candidate's columns last.
//!
//! The covariates are taken out of the targets once, on an orthonormal `basis`. A `pair` then costs one product,
//! from which its few missing rows are subtracted, and it estimates its own error as any fit does. With a limit on
//! the p-value, a [screen](super::device::screen) or a `glance` first rules out most pairs. Whatever this cannot vouch for, and
//! every model but least squares, is the plain fit of the `problem`.

#[cfg(feature = "cli")]
mod alone;
mod basis;
mod candidates;
mod cohort;
#[cfg(all(test, feature = "faults"))]
mod faults;
mod found;
mod glance;
mod pair;
mod panel;
mod problem;
mod robust;
mod rows;
mod screening;
mod shared;
mod split;
mod work;

pub(crate) use cohort::Cohort;
pub(crate) use found::{Found, Test};
pub(crate) use problem::Problem;
pub(crate) use split::cohorts;

use super::Solver;
use crate::numeric::spec::Spec;

/// What is asked of a scan.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub solver: &'a Solver,
    pub spec: &'a Spec,
    /// Tests with a greater p-value, or with none, are counted but not listed.
    pub max_p: Option<f64>,
    /// Whether every pair is compared with the reference.
    pub check: bool,
}
