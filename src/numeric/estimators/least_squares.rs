//! Least squares: one turn of moments, solve and, for robust errors, scores.

use super::Estimator;
use crate::{
    base::error::Result,
    numeric::{
        batch::Batch,
        device::Executor,
        fits::{Declaration, Fits, Sheet},
        inference::robust::Scheme,
        reference::{Rows, least_squares},
        solve::{Ladder, MomentEstimator, Task},
    },
};

pub(crate) struct LeastSquares;

impl Estimator for LeastSquares {
    fn declaration(&self) -> Declaration {
        Declaration::default()
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        Ladder::new(batch, &fits.spec.clone(), self).fit_batch(executor, fits, false).map(drop)
    }

    fn on_moments(&self) -> Option<&dyn MomentEstimator> {
        Some(self)
    }
}

impl MomentEstimator for LeastSquares {
    fn try_fit(&self, task: Task<'_>, sheet: &mut Sheet<'_>) -> Vec<usize> {
        match task.first_step(sheet) {
            None => task.positions().collect(),
            Some(doubtful) if doubtful.is_empty() || !task.reads_rows => doubtful,
            Some(doubtful) => task.second_step(doubtful, sheet),
        }
    }

    fn fit_by_reference(&self, rows: &Rows<'_>, scheme: Option<&Scheme>, sheet: &mut Sheet<'_>) -> Result<()> {
        least_squares(rows, scheme, sheet)
    }
}
