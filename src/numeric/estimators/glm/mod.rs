//! Generalised linear models (Nelder and Wedderburn 1972), by iteratively reweighted least squares (IRLS).
//!
//! - `family` has each row's score, curvature, Fisher information and deviance, and `pass` sums them over the rows.
//! - `steps` runs the loop of [`irls`](super::irls) on those sums. `theta` adds the negative binomial's θ, `penalised` a
//!   ridge or lasso, and `firth` the search among the maxima of Firth's likelihood.
//! - `accuracy` bounds the result's error, if need be after `refine` has found the gradient in double-double.
//! - `solver` hands a fit that fails to `reference`, which decides the rank and whether a maximum exists. Such a fit gets
//!   more steps in f64, and last of all the reference's, in double-double.
//! - Every route ends in an `Optimum`, which writes the results.

mod accuracy;
mod dispatch;
mod effects;
mod family;
mod firth;
mod likelihood;
mod null;
mod optimum;
mod pass;
mod penalised;
mod reference;
mod refine;
mod sandwich;
mod solver;
mod steps;
mod theta;

pub(super) use likelihood::log_factorial_remainder;

use crate::{
    base::{distributions::normal_below, error::Result, lanes::MAX_LANES},
    numeric::{
        batch::Batch,
        device::Executor,
        estimators::projected::WithEffects,
        fits::{Declaration, Feature, FitStatistic, Fits, RowDiagnosis, WorkingMemory},
        spec::{Family, Glm, Link},
    },
};
pub(crate) use family::FamilyLink;
use solver::{GlmJob, GlmSolver};

use super::Estimator;

impl Glm {
    pub(crate) fn family_link(&self) -> FamilyLink {
        match (self.family, self.link) {
            (Family::NegativeBinomial, _) => FamilyLink::NegativeBinomial,
            (Family::Gamma, _) => FamilyLink::Gamma,
            (_, Link::Log) => FamilyLink::Poisson,
            (_, Link::Logit) => FamilyLink::Logit,
            (_, Link::Probit) => FamilyLink::Probit,
            (_, Link::Cloglog) => FamilyLink::Cloglog,
        }
    }

    /// For a row with a weight of 1: its expected information, and its deviance and Pearson residuals.
    pub(crate) fn diagnose(&self, predictor: f64, target: f64, theta: f64) -> (f64, [f64; 2]) {
        let row = reference::ReferenceRow::new(self.family_link(), predictor.into(), target, (1.0 / theta).max(0.0));
        let pearson = if row.score == 0.0 { 0.0 } else { row.score / row.information.sqrt() };
        (row.information, [(2.0 * row.loss).abs().sqrt().copysign(row.score), pearson])
    }

    /// For a row with a weight of 1: its score, and its deviance.
    pub(crate) fn score_and_deviance(&self, predictor: f64, target: f64, theta: f64) -> [f64; 2] {
        let row = reference::ReferenceRow::new(self.family_link(), predictor.into(), target, (1.0 / theta).max(0.0));
        [row.score, 2.0 * row.loss]
    }

    /// Like [`Estimator::fit`], with each fit's penalty times its own of the `strengths`.
    pub(crate) fn fit_at(
        &self,
        strengths: &[f64],
        executor: &Executor,
        batch: &Batch<'_>,
        fits: &mut Fits,
    ) -> Result<()> {
        let spec = fits.spec;
        dispatch::fit(executor, &GlmJob { strengths, ..GlmJob::new(batch, &spec, *self) }, fits)
    }

    pub(crate) fn has_theta(&self) -> bool {
        self.family == Family::NegativeBinomial
    }

    fn figures(&self) -> &'static [&'static str] {
        &optimum::FIGURES[..optimum::FIGURES.len() - usize::from(self.family != Family::NegativeBinomial)]
    }

    /// Whether the dispersion is fixed at 1.
    fn has_z_tests(&self) -> bool {
        matches!(self.family, Family::Binomial | Family::Poisson | Family::NegativeBinomial)
    }

    fn shrinks(&self) -> bool {
        self.penalty.is_some_and(|penalty| penalty.shrinks())
    }

    /// Whether the closing pass sums the observed Hessian, so that its step is Newton's and worth taking. Otherwise it
    /// sums the Fisher information, which differs from that unless the link is canonical.
    fn final_step_is_newton(&self) -> bool {
        self.penalty.is_some() || (!self.firth && self.family_link().is_canonical())
    }

    /// Whether the steps leave out part of the Hessian, so that a small step does not show that the optimum is near.
    fn converges_linearly(&self) -> bool {
        self.firth || (self.penalty.is_some() && self.family == Family::NegativeBinomial)
    }

    /// Whether targets from `low` to `high` are all one that no finite linear predictor reaches.
    fn is_at_bound(&self, low: f64, high: f64) -> bool {
        high == 0.0 || (low == 1.0 && self.family.is_binomial())
    }

    /// Whether targets from `low` to `high` are within the family's range.
    fn admits(&self, low: f64, high: f64) -> bool {
        (low > 0.0 || (low == 0.0 && self.family != Family::Gamma)) && (high <= 1.0 || !self.family.is_binomial())
    }
}

/// The columns of `models`.
const STATISTICS: [FitStatistic; 7] = [
    FitStatistic::stored("deviance"),
    FitStatistic::stored("null_deviance"),
    FitStatistic::stored("dispersion"),
    FitStatistic::stored("log_likelihood"),
    FitStatistic::stored("aic"),
    FitStatistic::stored("bic"),
    FitStatistic::ITERATIONS,
];

/// The same for the negative binomial.
const STATISTICS_WITH_THETA: [FitStatistic; 8] = {
    let [deviance, null_deviance, dispersion, log_likelihood, aic, bic, iterations] = STATISTICS;
    [deviance, null_deviance, dispersion, log_likelihood, aic, bic, FitStatistic::stored("theta"), iterations]
};

impl Estimator for Glm {
    fn declaration(&self) -> Declaration {
        use Feature::*;
        Declaration {
            supports: match (self.penalty, self.firth) {
                (Some(_), _) => &[Effects, Windows, RowsOnDisk],
                (None, true) => &[Tests, Bands, Diagnostics, Windows, Scans, RowsOnDisk],
                (None, false) => &[
                    Tests,
                    WhiteErrors,
                    LeverageErrors,
                    NeweyWestErrors,
                    ClusteredErrors,
                    Bands,
                    Diagnostics,
                    Effects,
                    Windows,
                    Scans,
                    RowsOnDisk,
                ],
            },
            statistics: if self.family == Family::NegativeBinomial { &STATISTICS_WITH_THETA } else { &STATISTICS },
            figures: self.figures(),
            has_z_tests: self.has_z_tests(),
            inverse_link: Some(match self.link {
                Link::Logit => |eta| 1.0 / (1.0 + (-eta).exp()),
                Link::Probit => normal_below,
                Link::Cloglog => |eta| -(-eta.exp()).exp_m1(),
                Link::Log => f64::exp,
            }),
            diagnose: Some(|fit, predictor, target| {
                let glm = fit.family().expect("a GLM's declaration is only that of its own fits");
                let (information, [deviance_residual, pearson_residual]) =
                    glm.diagnose(predictor, target, fit.theta().unwrap_or(f64::INFINITY));
                let sigma = fit.dispersion().map_or(f64::NAN, f64::sqrt);
                RowDiagnosis { information, deviance_residual, pearson_residual, sigma }
            }),
            allows_few_rows: self.shrinks(),
            // Five square matrices of SIMD vectors: the sums of an IRLS step, and their factor.
            working_memory: WorkingMemory { per_gram_value: 5 * 8 * MAX_LANES, ..WorkingMemory::default() },
            ..Declaration::default()
        }
    }

    fn description(&self) -> String {
        let Self { family, link, firth, .. } = *self;
        format!("{family} family, {link} link{}", if firth { ", with Firth’s penalty" } else { "" })
    }

    fn with_effects(&self) -> Option<WithEffects<'_>> {
        (!self.firth).then_some(WithEffects { penalty: self.penalty, reweighted: Some(self) })
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        self.fit_at(&[], executor, batch, fits)
    }
}
