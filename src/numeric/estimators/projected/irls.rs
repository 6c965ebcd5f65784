//! Iteratively reweighted least squares (IRLS) with fixed effects, for any loss.
//!
//! Each step is the weighted least-squares fit of a working response, from which the effects are absorbed anew under
//! that step's weights (Gaure 2013; Stammann 2018). The last such fit gives the estimates and their errors.

use super::regression::{Regression, Regressor, ScaledPenalty, combine, propagated};
use crate::numeric::{
    batch::{Batch, Part, Sample},
    fits::{Caution, Status},
    linalg::tolerances::{RANK_MARGIN, TOLERANCE},
    moments::Accumulator,
    projection::{AbsorbedColumn, Effect, Projection, RowWeights},
};

/// An estimator whose weights depend on its estimates.
pub(crate) trait Reweighted: Sync {
    /// The targets that no finite linear predictor reaches.
    fn bounds(&self) -> &'static [f64] {
        &[]
    }

    /// Iterates to the estimates of the model's one target.
    fn iterate(&self, model: &mut EffectsModel<'_>, has_robust_errors: bool) -> Result<WorkingProblem, Status>;
}

/// A weighted least-squares problem that has an estimator's estimates as its solution.
#[derive(Default)]
pub(crate) struct WorkingProblem {
    /// Empty if all are 1.
    pub weights: Vec<f64>,
    pub response: Vec<f64>,
    /// The residuals that its solution must leave if the steps have converged, to within the weighted length `tolerance`.
    pub residuals: Vec<f64>,
    pub tolerance: f64,
    /// What takes the place of σ in the covariance σ²(XᵀWX)⁻¹, and whether that is known without any residuals.
    pub scale: f64,
    pub has_fixed_scale: bool,
    /// For robust errors, if the bread is not XᵀWX: the factor on each row's weight in it.
    pub bread: Option<Vec<f64>>,
    /// In the order of the estimator's declaration.
    pub figures: Vec<f64>,
    pub status: Option<Status>,
    /// For tests on its classical errors.
    pub caution: Option<Caution>,
}

impl WorkingProblem {
    /// Checks the condition for an optimum: the problem's solution is the point at which it was set up.
    pub(super) fn verify(
        &self,
        projection: &Projection<'_>,
        terms: &[&AbsorbedColumn],
        fit: &Regression,
        target: &AbsorbedColumn,
    ) -> Result<(), Status> {
        let mut step = combine(target.values.clone(), -1.0, terms, &fit.slopes);
        step.iter_mut().zip(&self.residuals).for_each(|(step, expected)| *step -= expected / target.unit);
        // ‖step‖ ≤ tolerance + what the solve and the rounding of the input may leave.
        let rounding = RANK_MARGIN * (target.rounding + propagated(terms, &fit.slopes, |term| term.rounding));
        let tolerance =
            self.tolerance / target.unit / projection.weights.root_unit + TOLERANCE * target.length + rounding;
        if projection.weights.length(&step) <= tolerance { Ok(()) } else { Err(Status::NotConverged) }
    }
}

/// The terms and fixed effects of one fit.
pub(crate) struct EffectsModel<'a> {
    pub batch: &'a Batch<'a>,
    pub part: Part<'a>,
    pub sample: &'a Sample,
    pub effects: &'a [Effect],
    /// The rank of the effects' dummies.
    pub absorbed: usize,
    pub penalty: Option<&'a ScaledPenalty>,
    pub accumulator: &'a mut Accumulator,
    pub is_reference: bool,
}

impl<'a> EffectsModel<'a> {
    /// One step of IRLS. `weights` is empty if all are 1.
    pub fn fit(&mut self, weights: Vec<f64>, response: Vec<f64>) -> Result<WeightedFit<'a>, Status> {
        let Self { batch, sample, .. } = *self;
        let weights = RowWeights::new(weights, sample.rows());
        let projection = Projection::new(self.effects, weights, &batch.progress, self.is_reference);
        let mut terms = AbsorbedColumn::of_terms(sample.terms.clone(), batch.terms.epsilons());
        let mut target = AbsorbedColumn::new(response, batch.targets.0.epsilon(self.part.targets[0]));
        projection.absorb_all(terms.iter_mut().chain([&mut target]))?;
        let mut regressor = Regressor { projection: &projection, penalty: self.penalty, accumulator: self.accumulator };
        let slopes = regressor.fit(&Vec::from_iter(&terms), &[&target])?.remove(0).slopes;
        Ok(WeightedFit { projection, terms, target, slopes })
    }
}

/// The result of one step. Its methods answer in the input's units.
pub(crate) struct WeightedFit<'a> {
    projection: Projection<'a>,
    terms: Vec<AbsorbedColumn>,
    target: AbsorbedColumn,
    slopes: Vec<f64>,
}

impl WeightedFit<'_> {
    /// NaN for a collinear term.
    pub fn slopes(&self) -> Vec<f64> {
        self.slopes.iter().zip(&self.terms).map(|(slope, term)| slope * self.target.unit / term.unit).collect()
    }

    /// These keep their digits however large the residuals are.
    pub fn fitted(&self) -> Vec<f64> {
        self.with_terms(self.projection.fitted(&self.target), 1.0)
    }

    /// These keep their digits however large the fitted values are.
    pub fn residuals(&self) -> Vec<f64> {
        self.with_terms(self.target.values.clone(), -1.0)
    }

    /// The root mean square of the weighted residuals that rounding in the input could leave by itself.
    pub fn rounding(&self) -> f64 {
        let (weights, terms) = (&self.projection.weights, Vec::from_iter(&self.terms));
        let length = RANK_MARGIN * (self.target.rounding + propagated(&terms, &self.slopes, |term| term.rounding));
        length * self.target.unit * weights.root_unit / (weights.rows as f64).sqrt()
    }

    fn with_terms(&self, values: Vec<f64>, sign: f64) -> Vec<f64> {
        let mut values = combine(values, sign, &Vec::from_iter(&self.terms), &self.slopes);
        if self.target.unit != 1.0 {
            values.iter_mut().for_each(|value| *value *= self.target.unit);
        }
        values
    }
}

/// Tells when steps that shrink by a steady factor have come near their limit.
pub(crate) struct LinearConvergence {
    tolerance: f64,
    last_size: f64,
}

impl LinearConvergence {
    pub fn new(tolerance: f64) -> Self {
        Self { tolerance, last_size: f64::NAN }
    }

    /// Takes the size of the next step. With the ratio q < 1 of two steps, all later ones add up to size·q / (1 - q).
    /// A step that does not shrink ends the iteration only if it is no larger than `rounding`.
    pub fn has_converged(&mut self, size: f64, rounding: f64) -> bool {
        let ratio = size / std::mem::replace(&mut self.last_size, size);
        size == 0.0
            || if ratio < 1.0 { size * ratio.max(0.1) <= self.tolerance * (1.0 - ratio) } else { size <= rounding }
    }
}
