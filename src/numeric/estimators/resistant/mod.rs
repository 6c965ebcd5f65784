//! Fits that resist outliers: M-estimates and quantiles.
//!
//! Both work in a [`Frame`], where the design is orthonormal. `quick` makes one in f64 from a device's moments, and
//! `reference` from the QR, with residuals in double-double. In it `fixed_point` finds an M-estimate, or `simplex`
//! a quantile fit, with a head start from `narrow` and errors from `kernel`. Every route ends in an `Answer`.

mod answer;
mod fixed_point;
mod frame;
mod kernel;
mod narrow;
mod quick;
mod reference;
mod simplex;

use crate::{
    base::{error::Result, text::option_value},
    numeric::{
        batch::Batch,
        device::Executor,
        estimators::ols::{MomentEstimator, MomentSolver, Task},
        fits::{Declaration, Feature, FitStatistic, Fits, OutputBlock, Route, WorkingMemory},
        inference::sandwich::Scheme,
        reference::ScaledRows,
        spec::{Loss, Resistant},
    },
};
use frame::Frame;

use super::Estimator;

/// Where a search in a frame ended.
struct Found {
    point: Vec<f64>,
    /// How far rounding, or stopping, may have moved it, and how far off another optimum lies.
    doubt: f64,
    leeway: f64,
    /// The size of a residual on which the errors depend. They mean nothing if this is only rounding.
    scale: f64,
    /// The point's covariance is sigma²·root·rootᵀ, with a square root by column. Sigma is NaN if it has none.
    sigma: f64,
    root: Vec<f64>,
    /// Whether the errors may have under 9 digits.
    is_rough: bool,
    /// The first of the estimator's figures, in the units of the frame's residuals.
    figure: f64,
    steps: usize,
}

impl Resistant {
    /// What multiplies a row, where the weights' mean is `mean`. As in R, a quantile's loss is linear in them.
    #[inline]
    fn factor(self, weight: f64, mean: f64) -> f64 {
        match self {
            Self::MEstimate(_) => weight.sqrt(),
            Self::Quantile(_) => weight / mean.sqrt(),
        }
    }

    /// Starts from least squares, or if `resumes` from the frame's origin. `None` if it finds no optimum.
    fn search(self, frame: &Frame<'_>, resumes: bool, route: Route) -> Option<Found> {
        let gram = frame.factor(None);
        let start = if resumes { vec![0.0; frame.rank] } else { gram.solve(&frame.project(&frame.targets)) };
        match self {
            Self::MEstimate(loss) => fixed_point::find(frame, loss, &start, &gram, route == Route::Reference),
            Self::Quantile(share) => Some(kernel::errors(frame, share, simplex::find(frame, share, &start)?, &gram)),
        }
    }
}

impl Estimator for Resistant {
    fn declaration(&self) -> Declaration {
        use Feature::*;
        // A copy of the design in an orthonormal basis, and the residuals, weights and orderings of the search.
        let working_memory = WorkingMemory { per_row: 96, per_design_value: 8, per_gram_value: 0 };
        match self {
            Self::MEstimate(_) => Declaration {
                supports: &[Tests, WhiteErrors, ClusteredErrors, Bands, PredictionIntervals, Effects, Windows, Scans],
                figures: &["scale", "iterations"],
                statistics: const { &[FitStatistic::stored("scale"), FitStatistic::ITERATIONS] },
                default_errors: Some("the M-estimate’s own"),
                working_memory,
                ..Declaration::default()
            },
            Self::Quantile(_) => Declaration {
                supports: &[Tests, Bands, Windows, Scans],
                figures: &["objective", "iterations"],
                statistics: const { &[FitStatistic::stored("objective"), FitStatistic::ITERATIONS] },
                default_errors: Some("Powell’s kernel sandwich"),
                working_memory,
                ..Declaration::default()
            },
        }
    }

    fn description(&self) -> String {
        match *self {
            Self::MEstimate(Loss::Huber) => "M-estimate with Huber’s loss".to_owned(),
            Self::MEstimate(Loss::Bisquare) => "M-estimate with the bisquare loss".to_owned(),
            Self::Quantile(quantile) => format!("quantile regression at {}", option_value(quantile)),
        }
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        MomentSolver::new(batch, &fits.spec.clone(), self).fit_batch(executor, fits, false).map(drop)
    }

    fn on_moments(&self) -> Option<&dyn MomentEstimator> {
        Some(self)
    }
}

impl MomentEstimator for Resistant {
    fn try_fit(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        match quick::Staged::new(*self, task) {
            Some(mut staged) => task.positions().filter(|&position| !staged.answer(position, output)).collect(),
            None => task.positions().collect(),
        }
    }

    fn fit_by_reference(&self, rows: &ScaledRows<'_>, _: Option<&Scheme>, output: &mut OutputBlock<'_>) -> Result<()> {
        reference::answer(*self, rows, output)
    }
}
