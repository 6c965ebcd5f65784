//! Generalised linear models with fixed effects, by IRLS with step halving.

mod likelihood;
mod separation;

use likelihood::{Hessian, Likelihood, WorkingValues};

use super::{optimum::Optimum, theta};
use crate::numeric::{
    estimators::projected::irls::{EffectsModel, LinearConvergence, Reweighted, WorkingProblem},
    fits::Status,
    linalg::tolerances::PROMISED_ERROR,
    spec::{Family, Glm},
};

/// A fit that takes more steps than the first is more often separated than steep, so that is decided before it gets
/// the second.
const MAX_STEPS: [usize; 2] = [14, 500];
/// The error that may be left in a linear predictor, and so in the logarithm of a weight.
const PREDICTOR_TOLERANCE: f64 = PROMISED_ERROR / 10.0;
/// No step is larger than this. One below the second changes no weight enough to raise the objective.
const MAX_STEP_SIZE: f64 = 5.0;
const SAFE_STEP_SIZE: f64 = 1e-3;
/// Beyond this, a change of a linear predictor is measured relative to it.
const LARGE_PREDICTOR: f64 = 20.0;

impl Reweighted for Glm {
    fn bounds(&self) -> &'static [f64] {
        match self.family {
            Family::Gamma => &[],
            Family::Binomial | Family::Quasibinomial => &[0.0, 1.0],
            Family::Poisson | Family::Quasipoisson | Family::NegativeBinomial => &[0.0],
        }
    }

    fn iterate(&self, model: &mut EffectsModel<'_>, _: bool) -> Result<WorkingProblem, Status> {
        if !model.sample.targets[0].iter().all(|&target| self.admits(target, target)) {
            return Err(Status::InvalidTarget);
        }
        let likelihood = Likelihood::new(self.family_link(), model.sample, model.is_reference);
        let null = likelihood.null_predictor(0.0);
        let mut irls = Irls::start(self, &likelihood, model, null.clone())?;
        if irls.run(model, MAX_STEPS[0], None).is_err() {
            let is_separated = separation::decide_exactly(self, model)?;
            irls.may_be_separated = is_separated.is_none();
            if is_separated == Some(true) {
                return Err(Status::Separated);
            }
            irls.run(model, MAX_STEPS[1], None)?;
        }
        if self.family == Family::NegativeBinomial {
            irls = irls.with_theta(model)?;
        }
        let null = if irls.alpha > 0.0 { likelihood.null_predictor(irls.alpha) } else { null };
        Ok(irls.working_problem(model, &null))
    }
}

/// The point that the iteration has reached.
#[derive(Clone)]
struct Irls<'a> {
    glm: &'a Glm,
    likelihood: &'a Likelihood<'a>,
    /// With the offset.
    predictor: Vec<f64>,
    slopes: Vec<f64>,
    /// The negative binomial's 1 / θ.
    alpha: f64,
    values: WorkingValues,
    /// Half the deviance, plus any penalty.
    objective: f64,
    /// The number of terms that are not collinear.
    rank: usize,
    steps: usize,
    /// Whether the steps must show separation themselves, since the model is too large for the linear program.
    may_be_separated: bool,
}

impl<'a> Irls<'a> {
    /// Fits a guess from each row's own target, as R does. If that is worse than the `null` model, it goes only part of
    /// the way from there.
    fn start(
        glm: &'a Glm,
        likelihood: &'a Likelihood<'a>,
        model: &mut EffectsModel<'_>,
        null: Vec<f64>,
    ) -> Result<Self, Status> {
        let (guess, slopes) = (likelihood.guess(), vec![0.0; model.sample.terms.len()]);
        let (values, objective) =
            (likelihood.evaluate(&guess, 0.0, Hessian::Observed), likelihood.half_deviance(&null, 0.0));
        let mut irls = Self {
            glm,
            likelihood,
            predictor: guess,
            slopes,
            alpha: 0.0,
            values,
            objective,
            rank: 0,
            steps: 0,
            may_be_separated: false,
        };
        let (proposal, slopes) = irls.propose(model)?;
        (irls.predictor, irls.rank) = (null, slopes.iter().filter(|slope| !slope.is_nan()).count());
        irls.advance(model, &proposal, &slopes, f64::INFINITY).map(|_| irls)
    }

    /// The predictor and slopes after a full Newton step: the weighted least-squares fit of the working response.
    fn propose(&mut self, model: &mut EffectsModel<'_>) -> Result<(Vec<f64>, Vec<f64>), Status> {
        let response = self.likelihood.working_response(&self.predictor, &self.values.residuals);
        let fit = model.fit(self.values.weights.clone(), response)?;
        let mut predictor = fit.fitted();
        predictor.iter_mut().zip(&model.sample.offsets).for_each(|(predictor, offset)| *predictor += offset);
        self.steps += 1;
        Ok((predictor, fit.slopes()))
    }

    /// Moves towards a proposal, by at most `max_size`, halving the step until the objective falls. Returns the size of
    /// the whole step: the most that it changes a linear predictor.
    fn advance(
        &mut self,
        model: &EffectsModel<'_>,
        proposal: &[f64],
        slopes: &[f64],
        max_size: f64,
    ) -> Result<f64, Status> {
        let changes = self
            .predictor
            .iter()
            .zip(proposal)
            .map(|(from, to)| (to - from).abs() / (from.abs() / LARGE_PREDICTOR).max(1.0));
        let size = changes.fold(0.0, |largest, change| if change > largest { change } else { largest });
        let mut fraction = (max_size / size).min(1.0);
        while size.is_finite() {
            let between = |from: &[f64], to: &[f64]| {
                Vec::from_iter(from.iter().zip(to).map(|(from, to)| from + fraction * (to - from)))
            };
            let (predictor, slopes) = (between(&self.predictor, proposal), between(&self.slopes, slopes));
            let values = self.likelihood.evaluate(&predictor, self.alpha, Hessian::Observed);
            let objective = values.half_deviance + model.penalty.map_or(0.0, |penalty| penalty.value(&slopes));
            let is_safe = fraction * size <= SAFE_STEP_SIZE;
            if objective.is_finite() && (is_safe || objective <= self.objective) {
                (self.predictor, self.slopes, self.values, self.objective) = (predictor, slopes, values, objective);
                return Ok(size);
            } else if is_safe {
                break;
            }
            fraction /= 2.0;
        }
        Err(Status::NotConverged)
    }

    /// Takes steps until they converge. With `min_alpha`, a Newton step in ln θ follows each, and 1 / θ must stay above that.
    fn run(&mut self, model: &mut EffectsModel<'_>, max_steps: usize, min_alpha: Option<f64>) -> Result<(), Status> {
        let mut convergence = LinearConvergence::new(PREDICTOR_TOLERANCE);
        for _ in 0..max_steps {
            let (proposal, slopes) = self.propose(model)?;
            if self.may_be_separated
                && separation::shows_in_step(self.glm, &model.sample.targets[0], &self.predictor, &proposal)
            {
                return Err(Status::Separated);
            } else if slopes.iter().filter(|slope| !slope.is_nan()).count() != self.rank {
                break;
            }
            let size = self.advance(model, &proposal, &slopes, MAX_STEP_SIZE)?;
            let has_converged = match min_alpha {
                // Newton's method leaves an error of at most about steepness·size².
                None => self.glm.family_link().steepness() * size * size <= PREDICTOR_TOLERANCE,
                Some(min_alpha) => {
                    let change = self.likelihood.theta_step(&self.predictor, self.alpha);
                    if self.alpha < min_alpha && change > 0.0 {
                        break;
                    }
                    self.set_alpha(self.alpha * (-change).exp());
                    convergence.has_converged(size.max(change.abs()), PROMISED_ERROR)
                }
            };
            if has_converged {
                return Ok(());
            }
        }
        Err(Status::NotConverged)
    }

    fn set_alpha(&mut self, alpha: f64) {
        let values = self.likelihood.evaluate(&self.predictor, alpha, Hessian::Observed);
        self.objective += values.half_deviance - self.values.half_deviance;
        (self.alpha, self.values) = (alpha, values);
    }

    /// From Poisson's fit to the negative binomial's, which is the same if no finite θ has a higher likelihood.
    fn with_theta(self, model: &mut EffectsModel<'_>) -> Result<Self, Status> {
        let (log_theta, is_overdispersed) = self.likelihood.initial_log_theta(&self.predictor);
        let largest = model.sample.targets[0].iter().copied().fold(1.0, f64::max);
        let mut finite = Self { may_be_separated: false, ..self.clone() };
        finite.set_alpha((-log_theta).exp());
        let outcome =
            finite.run(model, MAX_STEPS[1], Some(if is_overdispersed { 0.0 } else { theta::NEARLY_POISSON / largest }));
        let loss = |irls: &Self| {
            irls.objective
                - self.likelihood.saturated(irls.alpha)
                - self.likelihood.total_weight * super::likelihood::theta_term(irls.alpha)
        };
        match outcome {
            Ok(()) if is_overdispersed || loss(&finite) < loss(&self) => Ok(finite),
            Err(status) if is_overdispersed => Err(status),
            _ => Ok(self),
        }
    }

    /// One more step of Fisher scoring, whose weights are the expected information.
    fn working_problem(self, model: &EffectsModel<'_>, null: &[f64]) -> WorkingProblem {
        let Self { glm, likelihood, alpha, .. } = self;
        let values = if glm.family_link().is_canonical() {
            self.values
        } else {
            likelihood.evaluate(&self.predictor, alpha, Hessian::Expected)
        };
        let (rows, parameters) = (self.predictor.len(), self.rank + model.absorbed);
        let has_df = model.penalty.is_none() && rows > parameters;
        let dispersion = match glm.has_z_tests() {
            true => 1.0,
            false if has_df => values.pearson / (rows - parameters) as f64,
            false => f64::NAN,
        };
        let optimum = Optimum {
            estimates: vec![0.0; parameters],
            rows,
            weight: likelihood.total_weight,
            deviance: 2.0 * values.half_deviance,
            pearson: values.pearson,
            null_deviance: 2.0 * likelihood.half_deviance(null, alpha),
            saturated: likelihood.saturated(alpha),
            alpha,
            steps: (self.steps + 1) as f64,
            ..Optimum::default()
        };
        let mut figures = vec![0.0; glm.figures().len()];
        let deviance = if has_df || model.penalty.is_some() { 2.0 * values.half_deviance } else { 0.0 };
        optimum.write_figures(glm, deviance, dispersion, &mut figures);
        WorkingProblem {
            response: likelihood.working_response(&self.predictor, &values.residuals),
            // The step may move the linear predictors by the promised error, in the root mean square under the weights.
            tolerance: PROMISED_ERROR * values.weights.iter().sum::<f64>().sqrt(),
            weights: values.weights,
            residuals: values.residuals,
            scale: dispersion.sqrt(),
            has_fixed_scale: glm.has_z_tests(),
            caution: Some(optimum.caution(glm)),
            figures,
            ..WorkingProblem::default()
        }
    }
}
