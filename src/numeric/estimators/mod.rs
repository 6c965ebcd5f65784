//! The kinds of model: one file or folder each, behind one trait.
//!
//! An estimator is handed a part with its moments, from whichever device. It has three operations:
//!
//! - **Moments.** [`Gram::of`](super::moments::Gram::of) sums any batch. Working weights and targets are
//!   the same batch with other columns, which a `Source` can make on demand.
//! - **Solve.** [`Task::first_step`] and [`Task::second_step`] solve moments and judge the digits.
//! - **Scores.** [`scores`](super::solve::scores) gives a solved fit's residuals and leverage.
//!
//! One that repeats these many times on the same rows, as a [`family`] does, stages them once with [`steps`].
//!
//! What it cannot vouch for goes to its reference, on the double-double tools of [`super::reference`].

pub(crate) mod family;
pub(crate) mod least_squares;
pub(crate) mod penalty;
pub(crate) mod resistant;
pub(crate) mod steps;
pub(crate) mod within;

use crate::{
    base::error::Result,
    numeric::{fits::Sheet, inference::robust::Scheme, reference::Rows, solve::Task},
};

/// A way from the rows of one part to its fits, on each step of the ladder.
pub(crate) trait Estimator {
    /// The fewest usable rows that a fit of so many coefficients needs.
    fn least_rows(&self, coefficients: usize) -> usize {
        coefficients
    }

    /// The figures that it writes to each slot's `named`, as the table `models` calls them.
    fn figures(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether its dispersion is fixed, so that tests are z and chi-squared unless errors are clustered.
    fn has_z_tests(&self) -> bool {
        false
    }

    /// The target's mean where the linear predictor has this value, if those differ. It must not fall.
    fn inverse_link(&self) -> Option<fn(f64) -> f64> {
        None
    }

    /// Writes the fits that surely have 9 digits, from the task's moments and, if the task allows
    /// it, further passes over the rows. Returns the positions in the part of the other targets.
    fn attempt(&self, task: Task<'_>, sheet: &mut Sheet<'_>) -> Vec<usize>;

    /// Writes the fits of all the rows' targets, in extra precision. Only cancelling makes it fail.
    fn reference(&self, rows: &Rows<'_>, scheme: Option<&Scheme>, sheet: &mut Sheet<'_>) -> Result<()>;
}
