//! Least squares: one turn of moments, solve and, for robust errors, scores.

use super::Estimator;
use crate::{
    base::error::Result,
    numeric::{
        fits::Sheet,
        inference::robust::Scheme,
        reference::{Rows, least_squares},
        solve::Task,
    },
};

pub(crate) struct LeastSquares;

impl Estimator for LeastSquares {
    fn attempt(&self, task: Task<'_>, sheet: &mut Sheet<'_>) -> Vec<usize> {
        match task.first_step(sheet) {
            None => task.positions().collect(),
            Some(doubtful) if doubtful.is_empty() || !task.reads_rows => doubtful,
            Some(doubtful) => task.second_step(doubtful, sheet),
        }
    }

    fn reference(&self, rows: &Rows<'_>, scheme: Option<&Scheme>, sheet: &mut Sheet<'_>) -> Result<()> {
        least_squares(rows, scheme, sheet)
    }
}
