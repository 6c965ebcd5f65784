//! The kinds of model: one file or folder each, behind one trait.

pub(crate) mod least_squares;
pub(crate) mod penalty;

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

    /// Writes the fits that surely have 9 digits, from the task's moments and, if the task allows
    /// it, further passes over the rows. Returns the positions in the part of the other targets.
    fn attempt(&self, task: Task<'_>, sheet: &mut Sheet<'_>) -> Vec<usize>;

    /// Writes the fits of all the rows' targets, in extra precision. Only cancelling makes it fail.
    fn reference(&self, rows: &Rows<'_>, scheme: Option<&Scheme>, sheet: &mut Sheet<'_>) -> Result<()>;
}
