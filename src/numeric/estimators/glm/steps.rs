//! The IRLS steps of a GLM in f64: which sums each one needs, and when a fit has converged.

use crate::{
    base::{
        lanes::{Lane, Mask, Vector},
        vectors::compiled_for,
    },
    numeric::estimators::irls::{Objective, ProposedStep, StepControl, iterate},
};
use pulp::Simd;

use super::{
    FamilyLink, GlmJob, GlmSolver,
    pass::{Pass, Purpose, Total},
};

/// Newton's method converges quadratically, so a step of this size leaves an error of about its square.
const NEWTON_TOLERANCE: f64 = 5e-6;

/// Where convergence is linear, the remaining distance itself must be this small.
const LINEAR_TOLERANCE: f64 = 2e-11;

/// The objective is flat at a maximum, so a step of this size leaves its value with 8 decimals.
const OBJECTIVE_TOLERANCE: f64 = 1e-5;

/// A larger step is also the last one if the rate of convergence predicts an error below this.
const PREDICTED_TOLERANCE: f64 = 2e-10;

/// After a step of at most this size, a fit with at least so many coefficients reuses its Hessian once (the chord method).
const MAX_CHORD_SIZE: f64 = 4e-3;
const MIN_CHORD_WIDTH: usize = 6;

/// Firth's likelihood may have several maxima. So that rounding does not choose among them, L-BFGS corrects only steps
/// that are smaller than the first size, and makes none larger than the second.
const LBFGS_START_SIZE: f64 = 0.1;
const MAX_LBFGS_SIZE: f64 = 0.25;

/// What the steps are to find.
#[derive(Clone, Copy)]
pub(super) enum Goal<'a, S: Simd> {
    Estimates,
    /// Only the objective's value at the maximum that they reach from a distant start. The function tells which lanes'
    /// points have returned to a known maximum, and those stop.
    ObjectiveValue(&'a dyn Fn(&[Vector<S>]) -> Mask<S>),
}

/// A GLM's log-likelihood, with any penalty, during one run of the IRLS loop.
struct LogLikelihood<'r, 'a, 'g, S: Simd> {
    solver: &'r mut GlmSolver<'a, S>,
    goal: Goal<'g, S>,
    /// The lanes that have no starting values, and whether all lanes start from one constant linear predictor.
    unstarted: Mask<S>,
    starts_constant: bool,
    /// Whether the last step reused the Hessian of the one before.
    was_chord: bool,
    /// The largest factor by which one of Firth's steps has fallen short of L-BFGS's.
    shortfall: Vector<S>,
}

impl<S: Simd> Objective<S> for LogLikelihood<'_, '_, '_, S> {
    #[inline(always)]
    fn control(&mut self) -> &mut StepControl<S> {
        &mut self.solver.control
    }

    #[inline(always)]
    fn propose(&mut self, turn: usize) -> ProposedStep<S> {
        let solver = &mut *self.solver;
        let (GlmJob { spec, glm, .. }, last, one) = (solver.job, solver.control.last_size, solver.zero.splat(1.0));
        // The closing pass gives such a fit one more Newton step, so its point needs only 10 digits.
        let has_final_step = glm.final_step_is_newton() && glm.penalty.is_none() && !spec.is_robust();
        let may_be_chord = has_final_step && solver.rows.is_along && solver.reaches.len() >= MIN_CHORD_WIDTH;
        let is_chord = may_be_chord && !self.was_chord && turn > 0 && last.get(0) <= MAX_CHORD_SIZE;
        self.was_chord = is_chord;
        let purpose = match turn {
            _ if matches!(self.goal, Goal::ObjectiveValue(_)) => Purpose::Damped(last.is_zero() | one.below(last)),
            0 if self.unstarted.any() && !glm.family_link().is_binomial() => Purpose::FromGuess(
                self.unstarted,
                solver.rows.statistics.successes / solver.rows.statistics.weights.sum,
            ),
            0 if self.starts_constant && !glm.firth => Purpose::Constant(solver.control.point[0]),
            _ if is_chord => Purpose::Gradient,
            _ => Purpose::Step,
        };
        let (mut decrement, mut size) = solver.find_step(purpose);
        match purpose {
            // A step from guessed means does not measure the distance to the optimum, so it must not be the last.
            Purpose::FromGuess(..) => size += one.splat(0.25).only(self.unstarted),
            Purpose::Constant(_) if has_final_step && glm.family_link() == FamilyLink::Logit => {
                solver.lengthen_first_logit_step(&mut decrement, &mut size)
            }
            _ => {}
        }
        let mut distance = size;
        if glm.firth {
            distance = solver.apply_lbfgs(turn > 0, &mut self.shortfall, &mut decrement, &mut size);
        }
        let mut is_last = distance.at_most(one.splat(match self.goal {
            Goal::ObjectiveValue(_) => OBJECTIVE_TOLERANCE,
            Goal::Estimates if glm.converges_linearly() => LINEAR_TOLERANCE,
            Goal::Estimates => NEWTON_TOLERANCE,
        }));
        if glm.firth {
            // No step resolves less than the rounding of a steep fit's linear predictors.
            let rounding = solver.control.point[0].abs() * solver.predictor_error() * (4.0 * f64::EPSILON);
            is_last = is_last | size.at_most(rounding);
        }
        if has_final_step {
            // With steps s and then t, the error that is left is t³/s² after Newton's and 2t²/s after a chord step.
            let predicted = size * size / last * if is_chord { one.splat(2.0) } else { size / last };
            let is_close = (predicted * glm.family_link().steepness()).at_most(one.splat(PREDICTED_TOLERANCE));
            is_last = if is_chord { is_close } else { is_last | (is_close & last.below(one)) };
        }
        ProposedStep { decrement, size, is_last }
    }

    #[inline(always)]
    fn stop_early(&mut self) {
        self.solver.stop_at_poisson();
        if let Goal::ObjectiveValue(has_returned) = self.goal {
            self.solver.control.active = self.solver.control.active & !has_returned(&self.solver.control.point);
        }
    }
}

impl<S: Simd> GlmSolver<'_, S> {
    /// A pass at `point`, without θ's own sums.
    #[inline(always)]
    pub(super) fn pass<'p>(&self, purpose: Purpose<'p, S>, point: &'p [Vector<S>]) -> Pass<'p, S> {
        let family_link = match self.job.glm.family_link() {
            FamilyLink::NegativeBinomial if !self.has_theta.any() => FamilyLink::Poisson,
            family_link => family_link,
        };
        let is_binary = !self.rows.statistics.fractions.low.at_most(self.rows.statistics.fractions.high).any();
        Pass { family_link, purpose, point, alpha: self.alpha(), finds_theta: false, is_binary }
    }

    #[inline(always)]
    pub(super) fn sum(&mut self, purpose: Purpose<'_, S>) {
        let point = &self.control.point[..self.reaches.len()];
        let pass = Pass { finds_theta: self.has_theta.any(), ..self.pass(purpose, point) };
        self.rows.sum(&mut self.sums.values, &pass);
    }

    /// Runs IRLS on these lanes, of which the `unstarted` ones have no starting values.
    #[inline(never)]
    pub(super) fn iterate(&mut self, lanes: Mask<S>, unstarted: Mask<S>, max_steps: usize, goal: Goal<'_, S>) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                let (batch, unstarted, shortfall) = (self.job.batch, unstarted & lanes, self.zero.splat(1.0));
                let starts_constant = !(lanes & !unstarted).any() && batch.intercept && batch.offset.is_none();
                let mut objective =
                    LogLikelihood { solver: self, goal, unstarted, starts_constant, was_chord: false, shortfall };
                iterate(&mut objective, lanes, max_steps, &batch.progress);
            },
        );
    }

    /// A logit's first step is least squares, and is too short. For a normal linear predictor, dividing it by 1 - R² gives
    /// Fisher's discriminant (Haggstrom 1983). A predictor with a shorter range, as a dummy has, gets part of that factor.
    #[inline(always)]
    fn lengthen_first_logit_step(&mut self, decrement: &mut Vector<S>, size: &mut Vector<S>) {
        let (statistics, one) = (&self.rows.statistics, self.zero.splat(1.0));
        let (mean, rest) =
            (statistics.successes / statistics.weights.sum, statistics.failures / statistics.weights.sum);
        let variance = *decrement / (statistics.successes * rest);
        let fraction = ((*size * *size / variance + 1.0) * (1.0 / 6.0)).min(one);
        let is_mild = self.zero.below(variance) & variance.below(one.splat(2.0));
        let factor = (one - (fraction * variance * mean * rest).only(is_mild)).recip();
        for step in &mut self.control.step {
            *step = *step * factor;
        }
        let shift = ((mean - rest) * variance * factor * 0.5).only(is_mild);
        self.control.step[0] += shift;
        (*decrement, *size) = (*decrement * factor, *size * factor + shift.abs());
    }

    /// Firth's steps hold the leverages fixed, and with rare events cover only a hundredth of the distance. This corrects the
    /// step by L-BFGS, and returns an estimate of the distance that remains: its size times the largest `shortfall` so far.
    #[inline(never)]
    fn apply_lbfgs(
        &mut self,
        has_moved: bool,
        shortfall: &mut Vector<S>,
        decrement: &mut Vector<S>,
        size: &mut Vector<S>,
    ) -> Vector<S> {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                let plain = *size;
                let discount = plain / self.size().max(plain.splat(f64::MIN_POSITIVE));
                self.lbfgs.update(
                    &self.control.point,
                    &self.control.gradient,
                    plain.below(plain.splat(if has_moved { LBFGS_START_SIZE } else { 0.0 })),
                );
                let (lbfgs_decrement, lbfgs_size) =
                    (self.lbfgs.solve(&self.hessian, &mut self.control.step), self.size() * discount);
                let max_size = plain.max(plain.splat(MAX_LBFGS_SIZE));
                let fraction = Vector::select(max_size.below(lbfgs_size), max_size / lbfgs_size, plain.splat(1.0));
                for step in &mut self.control.step {
                    *step = *step * fraction;
                }
                (*decrement, *size) = (lbfgs_decrement * fraction, lbfgs_size * fraction);
                *shortfall = Vector::select((plain * *shortfall).below(lbfgs_size), lbfgs_size / plain, *shortfall);
                plain * *shortfall
            },
        )
    }

    /// The most that the step moves a linear predictor, or ln θ.
    #[inline(always)]
    fn size(&mut self) -> Vector<S> {
        let width = self.reaches.len();
        self.rows.in_centred_columns(&self.control.step[..width], &mut self.spare);
        let mut size = self.control.step[width].abs();
        for (change, &reach) in self.spare.iter().zip(&self.reaches) {
            size = change.abs().mul_add(reach, size);
        }
        size
    }

    /// Finds the gradient and Newton's step at the current point. Returns the step's decrement and size.
    #[inline(never)]
    pub(super) fn find_step(&mut self, purpose: Purpose<'_, S>) -> (Vector<S>, Vector<S>) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                let (glm, width) = (self.job.glm, self.reaches.len());
                let is_closing = matches!(purpose, Purpose::Closing { .. });
                self.sum(if matches!(purpose, Purpose::Damped(_)) { Purpose::Step } else { purpose });
                self.control.gradient[..width].copy_from_slice(self.sums.gradient());
                if (glm.penalty.is_none() && !matches!(purpose, Purpose::Gradient)) || (is_closing && !glm.shrinks()) {
                    self.factor();
                }
                if glm.firth {
                    self.add_firth(purpose);
                }
                let mut decrement = match glm.penalty {
                    Some(_) => self.shrink(),
                    None => self.hessian.solve(&self.control.gradient[..width], &mut self.control.step[..width]),
                };
                (self.control.gradient[width], self.control.step[width]) = (self.zero, self.zero);
                if self.has_theta.any() {
                    decrement += self.add_theta();
                }
                let size = self.size();
                if !glm.firth {
                    return (decrement, size);
                }
                // Under separation most rows lie so far out that they carry no information, however a step moves them.
                let informative = decrement.abs().sqrt() * self.predictor_error();
                (decrement, Vector::select(informative.below(size), informative, size))
            },
        )
    }

    /// After one of Firth's passes, a bound on the standard errors of the linear predictors that carry information.
    #[inline(always)]
    pub(super) fn predictor_error(&self) -> Vector<S> {
        (self.high_variances + 16.0).sqrt().sqrt().sqrt()
    }

    #[inline(never)]
    pub(super) fn factor(&mut self) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || self.hessian.factor(self.sums.gram(), &self.rows.kept, self.rows.is_along),
        );
    }

    /// Replaces the gradient with Firth's modified score. Except in the closing pass, the Hessian is replaced too.
    #[inline(always)]
    fn add_firth(&mut self, purpose: Purpose<'_, S>) {
        let width = self.reaches.len();
        let plain = matches!(purpose, Purpose::Closing { .. }).then(|| self.sums.values.clone());
        let damped = if let Purpose::Damped(lanes) = purpose { lanes } else { !self.zero.is_zero() };
        let pass = self.pass(Purpose::Firth(&self.hessian.inverse_root, damped), &self.control.point[..width]);
        self.rows.sum(&mut self.sums.values, &pass);
        self.control.gradient[..width].copy_from_slice(self.sums.gradient());
        self.high_variances = self.sums.total(Total::HighVariances);
        match plain {
            Some(plain) => self.sums.values = plain,
            None => self.factor(),
        }
    }

    /// After a closing pass, makes the design orthonormal under its weights. Returns the Gram matrix that it had.
    #[inline(always)]
    pub(super) fn whiten(&mut self) -> Vec<Vector<S>> {
        // A penalty is on the coefficients as they are.
        if self.job.glm.penalty.is_none() {
            self.rows.transform(&self.hessian.inverse_root);
            self.hessian.whiten(&mut self.control.point);
        }
        self.sums.gram().to_vec()
    }
}
