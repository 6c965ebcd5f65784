//! Least squares: one turn of moments, solve and, for robust errors, scores.

use crate::{
    base::error::Result,
    numeric::{
        batch::Batch,
        device::Executor,
        estimators::{
            Estimator,
            ols::{MomentEstimator, MomentSolver, Task},
            projected::WithEffects,
        },
        fits::{Declaration, Feature, FitStatistic, Fits, OutputBlock},
        inference::sandwich::Scheme,
        reference::{ScaledRows, least_squares},
    },
};

pub(crate) struct LeastSquares;

impl Estimator for LeastSquares {
    fn declaration(&self) -> Declaration {
        use Feature::*;
        Declaration {
            supports: &[
                Tests,
                WhiteErrors,
                LeverageErrors,
                NeweyWestErrors,
                ClusteredErrors,
                Cr2Errors,
                Ar1Errors,
                Moderation,
                Permutations,
                Bands,
                PredictionIntervals,
                Diagnostics,
                Effects,
                Instruments,
                Windows,
                Scans,
                RowsOnDisk,
            ],
            statistics: FitStatistic::OF_LEAST_SQUARES,
            statistics_with_effects: FitStatistic::WITHIN_R_SQUARED,
            ..Declaration::default()
        }
    }

    fn description(&self) -> String {
        "least squares".to_owned()
    }

    fn with_effects(&self) -> Option<WithEffects<'_>> {
        Some(WithEffects::default())
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        MomentSolver::new(batch, &fits.spec.clone(), self).fit_batch(executor, fits, false).map(drop)
    }

    fn on_moments(&self) -> Option<&dyn MomentEstimator> {
        Some(self)
    }
}

impl MomentEstimator for LeastSquares {
    fn try_fit(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        match task.try_cholesky(output) {
            None => task.positions().collect(),
            Some(inaccurate) if inaccurate.is_empty() || !task.reads_rows => inaccurate,
            Some(inaccurate) => task.try_cholesky_qr2(inaccurate, output),
        }
    }

    fn fit_by_reference(
        &self,
        rows: &ScaledRows<'_>,
        scheme: Option<&Scheme>,
        output: &mut OutputBlock<'_>,
    ) -> Result<()> {
        least_squares(rows, scheme, output)
    }
}
