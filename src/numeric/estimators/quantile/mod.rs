//! Quantile regression (Koenker and Bassett 1978), as quantreg's `rq` computes it.

mod covariance;
mod optimality;
mod preprocess;
mod simplex;

use super::{
    Estimator,
    ols::{MomentEstimator, MomentSolver},
    orthonormal::{BasisSearch, Condition, GramFactor, OrthonormalRows, SearchResult, WORKING_MEMORY, Weighting},
};
use crate::{
    base::{error::Result, text::option_value},
    numeric::{
        batch::Batch,
        device::Executor,
        fits::{Declaration, Feature, FitStatistic, Fits, Route},
        spec::Quantile,
    },
};

impl Estimator for Quantile {
    fn declaration(&self) -> Declaration {
        use Feature::*;
        Declaration {
            supports: &[Tests, Bands, Windows, Scans],
            figures: &["objective", "iterations"],
            statistics: const { &[FitStatistic::stored("objective"), FitStatistic::ITERATIONS] },
            default_errors: Some("Powell’s kernel sandwich"),
            working_memory: WORKING_MEMORY,
            ..Declaration::default()
        }
    }

    fn description(&self) -> String {
        format!("quantile regression at {}", option_value(self.0))
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        MomentSolver::new(batch, &fits.spec.clone(), self).fit_batch(executor, fits, false).map(drop)
    }

    fn on_moments(&self) -> Option<&dyn MomentEstimator> {
        Some(self)
    }
}

impl BasisSearch for Quantile {
    fn weighting(&self) -> Weighting {
        Weighting::Linear
    }

    fn is_path_dependent(&self) -> bool {
        false
    }

    fn search(&self, rows: &OrthonormalRows<'_>, start: &[f64], gram: &GramFactor, _: Route) -> Option<SearchResult> {
        Some(covariance::with_covariance(rows, self.0, simplex::solve(rows, self.0, start)?, gram))
    }

    fn optimality_condition(&self, residuals: &[f64], result: &SearchResult, input_rounding: f64) -> Condition {
        optimality::subgradient(self.0, residuals, result, input_rounding)
    }
}
