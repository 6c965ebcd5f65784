//! M-estimates with fixed effects: `rlm`'s own steps of IRLS on the model with dummies.
//!
//! The result is handed on as the least-squares fit of Huber's pseudo-observations, the fitted values plus scale·ψ(u),
//! which has the same estimates (Huber 1981, section 7.10).

use super::loss::{Mad, huber_sigma};
use crate::{
    base::vectors::{dot, length},
    numeric::{
        estimators::projected::irls::{EffectsModel, LinearConvergence, Reweighted, WorkingProblem},
        fits::Status,
        linalg::tolerances::PROMISED_ERROR,
        projection::Effect,
        spec::Loss,
    },
};

/// The root mean square of the error that may be left in the fitted values, in units of the scale. Their length over
/// the scale bounds an estimate's error in standard errors, so this keeps the promise up to a million rows.
const TOLERANCE: f64 = PROMISED_ERROR / 1e3;
const MAX_STEPS: usize = 20_000;
/// After so many steps, one that turns back without shrinking is halved.
const UNDAMPED_STEPS: usize = 100;
/// The least weight of a row, so that a level whose rows are all rejected still has a mean.
const MIN_WEIGHT: f64 = 1e-100;

/// The rows at one point, each multiplied by the root of its prior weight.
struct Reweighting {
    scale: f64,
    /// ψ(u)/u and ψ′(u) of the residuals u in units of the scale.
    weights: Vec<f64>,
    derivatives: Vec<f64>,
    /// scale·ψ(u).
    scores: Vec<f64>,
}

impl Reweighting {
    fn new(loss: Loss, residuals: &[f64], roots: &[f64]) -> Self {
        let mut scores = times(residuals, roots);
        let scale = Mad::of(&scores, &mut Vec::new()).scale;
        let (weights, derivatives): (Vec<f64>, _) =
            scores.iter().map(|residual| loss.weight_and_derivative(residual / scale).into()).unzip();
        scores.iter_mut().zip(&weights).for_each(|(score, weight)| *score *= weight);
        Self { scale, weights, derivatives, scores }
    }

    /// Whether some level's effect is at a stationary point that is no minimum, so that rounding decides where it goes.
    fn has_tie(&self, effect: &Effect, roots: &[f64]) -> bool {
        let mut levels = vec![[0.0; 3]; effect.count()];
        for (row, &level) in effect.of_row.iter().enumerate() {
            let ([gradient, size, curvature], score) = (&mut levels[level as usize], roots[row] * self.scores[row]);
            (*gradient, *size) = (*gradient + score, *size + score.abs());
            *curvature += roots[row].powi(2) * self.derivatives[row];
        }
        levels
            .into_iter()
            .any(|[gradient, size, curvature]| curvature <= 0.0 && f64::abs(gradient) <= PROMISED_ERROR * size)
    }
}

fn times(left: &[f64], right: &[f64]) -> Vec<f64> {
    left.iter().zip(right).map(|(left, right)| left * right).collect()
}

impl Reweighted for Loss {
    fn iterate(&self, model: &mut EffectsModel<'_>, has_robust_errors: bool) -> Result<WorkingProblem, Status> {
        let (sample, per_row) = (model.sample, (model.sample.rows() as f64).sqrt());
        let (targets, prior_weights) = (&sample.targets[0], sample.prior_weights());
        let roots = Vec::from_iter(prior_weights.iter().map(|weight| weight.sqrt()));
        let mut fit = model.fit(sample.weights.clone(), targets.clone())?;
        let rank = model.absorbed + fit.slopes().iter().filter(|slope| !slope.is_nan()).count();
        let (mut residuals, mut last_step, mut convergence) =
            (fit.residuals(), Vec::new(), LinearConvergence::new(TOLERANCE));
        let (mut has_converged, mut has_tie) = (false, false);

        for steps in 1..MAX_STEPS {
            let rows = Reweighting::new(*self, &residuals, &roots);
            let has_scale = rows.scale > fit.rounding();
            has_tie |=
                has_scale && *self == Self::Bisquare && model.effects.iter().any(|effect| rows.has_tie(effect, &roots));
            if has_converged || !has_scale {
                let residuals = if has_scale { times(&residuals, &rows.weights) } else { vec![0.0; residuals.len()] };
                let scale = if has_scale { huber_sigma(&rows.scores, &rows.derivatives, rank) } else { f64::NAN };
                return Ok(WorkingProblem {
                    weights: sample.weights.clone(),
                    response: fit
                        .fitted()
                        .into_iter()
                        .zip(&residuals)
                        .map(|(fitted, residual)| fitted + residual)
                        .collect(),
                    residuals,
                    tolerance: 2.0 * PROMISED_ERROR * rows.scale * per_row,
                    scale,
                    has_fixed_scale: false,
                    caution: None,
                    bread: has_robust_errors.then(|| rows.derivatives.iter().map(|value| value.abs()).collect()),
                    figures: vec![if has_scale { rows.scale } else { 0.0 }, steps as f64],
                    status: has_tie.then_some(Status::NotUnique).or(scale.is_nan().then_some(Status::NoErrors)),
                });
            }

            let weights = prior_weights.iter().zip(&rows.weights).map(|(prior, weight)| prior * weight.max(MIN_WEIGHT));
            fit = model.fit(weights.collect(), targets.clone())?;
            let next = fit.residuals();
            // An outlier's residual has few digits beside the scale, so each row's change counts by its weight.
            let step = Vec::from_iter(
                (0..next.len()).map(|row| (next[row] - residuals[row]) * roots[row] * rows.weights[row] / rows.scale),
            );
            has_converged =
                convergence.has_converged(length(&step) / per_row, PROMISED_ERROR.max(fit.rounding() / rows.scale));
            let turns_back = steps > UNDAMPED_STEPS && dot(&step, &last_step) < -0.5 * dot(&last_step, &last_step);
            residuals
                .iter_mut()
                .zip(next)
                .for_each(|(residual, next)| *residual = if turns_back { residual.midpoint(next) } else { next });
            last_step = step;
        }
        Err(Status::NotConverged)
    }
}
