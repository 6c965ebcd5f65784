//! M-estimates with Huber's or the bisquare loss and the MAD scale, as MASS's `rlm` computes them.

mod effects;
mod irls;
mod loss;
mod optimality;

use super::{
    Estimator,
    ols::{MomentEstimator, MomentSolver},
    orthonormal::{BasisSearch, Condition, GramFactor, OrthonormalRows, SearchResult, WORKING_MEMORY, Weighting},
};
use crate::{
    base::error::Result,
    numeric::{
        batch::Batch,
        device::Executor,
        estimators::projected::WithEffects,
        fits::{Declaration, Feature, FitStatistic, Fits, Route},
        spec::Loss,
    },
};

impl Estimator for Loss {
    fn declaration(&self) -> Declaration {
        use Feature::*;
        Declaration {
            supports: &[Tests, WhiteErrors, ClusteredErrors, Bands, PredictionIntervals, Effects, Windows, Scans],
            figures: &["scale", "iterations"],
            statistics: const { &[FitStatistic::stored("scale"), FitStatistic::ITERATIONS] },
            default_errors: Some("the M-estimate’s own"),
            working_memory: WORKING_MEMORY,
            ..Declaration::default()
        }
    }

    fn description(&self) -> String {
        match self {
            Self::Huber => "M-estimate with Huber’s loss".to_owned(),
            Self::Bisquare => "M-estimate with the bisquare loss".to_owned(),
        }
    }

    fn with_effects(&self) -> Option<WithEffects<'_>> {
        Some(WithEffects { penalty: None, reweighted: Some(self) })
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        MomentSolver::new(batch, &fits.spec.clone(), self).fit_batch(executor, fits, false).map(drop)
    }

    fn on_moments(&self) -> Option<&dyn MomentEstimator> {
        Some(self)
    }
}

impl BasisSearch for Loss {
    fn weighting(&self) -> Weighting {
        Weighting::Root
    }

    fn is_path_dependent(&self) -> bool {
        true
    }

    fn search(
        &self,
        rows: &OrthonormalRows<'_>,
        start: &[f64],
        gram: &GramFactor,
        route: Route,
    ) -> Option<SearchResult> {
        irls::solve(rows, *self, start, gram, if route == Route::Reference { irls::REFERENCE } else { irls::FAST })
    }

    fn optimality_condition(&self, residuals: &[f64], _: &SearchResult, input_rounding: f64) -> Condition {
        optimality::estimating_equations(*self, residuals, input_rounding)
    }
}
