//! Scans: one fit for each pair of a target and a candidate, with the candidate's columns last.
//!
//! By the theorem of Frisch, Waugh and Lovell, the covariates are projected out of the targets once, on an orthonormal
//! [`basis`]. A [`pair`] then costs one product, from which its few missing rows are subtracted, and it bounds its own
//! error as any fit does. With a limit on the p-value, a [screen](crate::numeric::device::screen) or a [`prescreen`]
//! first rules out most pairs. The general path is the plain fit of the [`problem`], which serves every other
//! estimator, and each pair whose bound is too large.

mod basis;
mod candidates;
mod effects;
#[cfg(all(test, feature = "faults"))]
mod faults;
mod fitter;
mod pair;
mod panel;
mod pattern;
mod prescreen;
mod problem;
mod residuals;
mod results;
mod rows;
mod sandwich;
mod screening;
#[cfg(feature = "cli")]
mod slices;
mod split;

pub(crate) use pattern::MissingnessPattern;
pub(crate) use problem::ScanProblem;
pub(crate) use results::{ScanResults, ScanTest};
pub(crate) use screening::ScreenedBlock;
pub(crate) use split::missingness_patterns;

use super::Solver;
use crate::numeric::{device::screen::WholeScan, spec::Spec};

/// What is asked of a scan.
#[derive(Clone, Copy)]
pub(crate) struct ScanRequest<'a> {
    pub solver: &'a Solver,
    pub spec: &'a Spec,
    /// Tests with a greater p-value, or with none, are counted but not listed.
    pub max_p: Option<f64>,
    /// Whether every pair is compared with the reference.
    pub check: bool,
    /// The scan of which a problem is only a part.
    pub whole: Option<&'a WholeScan>,
}
