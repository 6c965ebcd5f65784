//! Newton's steps in f64, for the fits that are staged.

use pulp::Simd;

use super::{
    FamilyLink, GlmJob, GlmSolver,
    pass::{Pass, Purpose, Total},
};
use crate::base::{
    lanes::{Lane, Mask, Vector},
    vectors::compiled_for,
};

/// A Newton step of this size leaves an error of about its square. Steps that creep must get there themselves.
const ARRIVAL: f64 = 5e-6;
const CREEPING_ARRIVAL: f64 = 2e-11;

/// Near a maximum the objective is flat, so a step of this size leaves its value with 8 decimals.
const HEIGHT_ARRIVAL: f64 = 1e-5;

/// A larger step is the last one too if the way that the steps shrink foretells an error below this.
const FORETOLD: f64 = 2e-10;

/// After a step of this size, a fit this wide saves more by keeping its factor than it loses in digits.
const STEADY: f64 = 4e-3;
const STEADY_WIDTH: usize = 6;

/// Firth's likelihood may have several maxima. So that rounding does not choose the one that its steps lead to, they are
/// mended only once they are smaller than the first of these, and never made larger than the second.
const NEAR: f64 = 0.1;
const STRIDE: f64 = 0.25;

/// What the steps are to find.
#[derive(Clone, Copy)]
pub(super) enum Goal<'a, S: Simd> {
    Estimates,
    /// The height of the maximum that they reach from a distant start, unless this says that a lane's point has
    /// come back to a known one.
    Height(&'a dyn Fn(&[Vector<S>]) -> Mask<S>),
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
        self.rows.sum(&mut self.sums.values, &|tile, scratch, sums, next| pass.add(tile, scratch, sums, next));
    }

    /// Walks until each of the lanes arrives or gives up. Those that are `opening` have no start of their own.
    #[inline(never)]
    pub(super) fn iterate(&mut self, lanes: Mask<S>, opening: Mask<S>, max_steps: usize, goal: Goal<'_, S>) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                let (GlmJob { batch, spec, glm, .. }, statistics) = (self.job, &self.rows.statistics);
                let (mean, opens) = (statistics.successes / statistics.weights.sum, (opening & lanes).any());
                let is_constant = opens && !(lanes & !opening).any() && batch.intercept && batch.offset.is_none();
                // Only there does the closing pass take a last step, and need the point to no more than 10 digits.
                let is_plain = glm.final_step_is_newton() && glm.penalty.is_none() && !spec.is_robust();
                let may_keep = is_plain && self.rows.is_along && self.reaches.len() >= STEADY_WIDTH;
                let (mut keeps, mut shortfall) = (false, self.zero.splat(1.0));
                self.control.begin(lanes);
                for turn in 0..max_steps {
                    if !self.control.active.any() || batch.progress.proceed().is_err() {
                        break;
                    }
                    let last = self.control.last_size;
                    keeps = may_keep && !keeps && turn > 0 && last.get(0) <= STEADY;
                    let purpose = match turn {
                        _ if matches!(goal, Goal::Height(_)) => {
                            Purpose::Damped(last.is_zero() | last.splat(1.0).below(last))
                        }
                        0 if opens && !glm.family_link().is_binomial() => Purpose::Opening(opening, mean),
                        0 if is_constant && !glm.firth => Purpose::Constant(self.control.point[0]),
                        _ if keeps => Purpose::Gradient,
                        _ => Purpose::Step,
                    };
                    let (mut decrement, mut size) = self.find_step(purpose);
                    match purpose {
                        // A guess says nothing of how far the optimum is.
                        Purpose::Opening(..) => size += mean.splat(0.25).only(opening),
                        Purpose::Constant(_) if is_plain && glm.family_link() == FamilyLink::Logit => {
                            self.stretch(&mut decrement, &mut size)
                        }
                        _ => {}
                    }
                    let mut way = size;
                    if glm.firth {
                        way = self.apply_lbfgs(turn > 0, &mut shortfall, &mut decrement, &mut size);
                    }
                    let mut is_last = way.at_most(size.splat(match goal {
                        Goal::Height(_) => HEIGHT_ARRIVAL,
                        Goal::Estimates if glm.converges_linearly() => CREEPING_ARRIVAL,
                        Goal::Estimates => ARRIVAL,
                    }));
                    if glm.firth {
                        // No step resolves less than the rounding of a steep fit's linear predictors.
                        let rounding = self.control.point[0].abs() * self.predictor_error() * (4.0 * f64::EPSILON);
                        is_last = is_last | size.at_most(rounding);
                    }
                    if is_plain {
                        // A Newton step shrinks the error by the square of what the one before did.
                        let foretold = size * size / last * if keeps { size.splat(2.0) } else { size / last };
                        let is_foretold = (foretold * glm.family_link().steepness()).at_most(size.splat(FORETOLD));
                        is_last =
                            if keeps { is_foretold } else { is_last | (is_foretold & last.below(size.splat(1.0))) };
                    }
                    self.control.advance(&self.gradient, &self.step, decrement, size, is_last);
                    self.stop_at_poisson();
                    if let Goal::Height(is_known) = goal {
                        self.control.active = self.control.active & !is_known(&self.control.point);
                    }
                }
            },
        );
    }

    /// A logit's first step is least squares, and falls short. For a normal linear predictor it does so by the
    /// factor 1 - R² that leads to Fisher's discriminant, and by less for one that reaches less far, as a dummy does.
    #[inline(always)]
    fn stretch(&mut self, decrement: &mut Vector<S>, size: &mut Vector<S>) {
        let (statistics, one) = (&self.rows.statistics, self.zero.splat(1.0));
        let (mean, rest) =
            (statistics.successes / statistics.weights.sum, statistics.failures / statistics.weights.sum);
        let variance = *decrement / (statistics.successes * rest);
        let share = ((*size * *size / variance + 1.0) * (1.0 / 6.0)).min(one);
        let is_mild = self.zero.below(variance) & variance.below(one.splat(2.0));
        let factor = (one - (share * variance * mean * rest).only(is_mild)).recip();
        for step in &mut self.step {
            *step = *step * factor;
        }
        let shift = ((mean - rest) * variance * factor * 0.5).only(is_mild);
        self.step[0] += shift;
        (*decrement, *size) = (*decrement * factor, *size * factor + shift.abs());
    }

    /// Firth's steps hold the leverages fixed, and with rare events go only a hundredth of the way. This mends one, and
    /// returns the way that may be left, by the largest factor by which any has fallen short.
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
                self.lbfgs.learn(
                    &self.control.point,
                    &self.gradient,
                    plain.below(plain.splat(if has_moved { NEAR } else { 0.0 })),
                );
                let (lbfgs_decrement, own_size) =
                    (self.lbfgs.solve(&self.hessian, &mut self.step), self.size() * discount);
                let most = plain.max(plain.splat(STRIDE));
                let share = Vector::select(most.below(own_size), most / own_size, plain.splat(1.0));
                for step in &mut self.step {
                    *step = *step * share;
                }
                (*decrement, *size) = (lbfgs_decrement * share, own_size * share);
                *shortfall = Vector::select((plain * *shortfall).below(own_size), own_size / plain, *shortfall);
                plain * *shortfall
            },
        )
    }

    /// The most that the step moves a linear predictor, or ln θ.
    #[inline(always)]
    fn size(&mut self) -> Vector<S> {
        let width = self.reaches.len();
        self.rows.in_centred_columns(&self.step[..width], &mut self.spare);
        let mut size = self.step[width].abs();
        for (change, &reach) in self.spare.iter().zip(&self.reaches) {
            size = change.abs().mul_add(reach, size);
        }
        size
    }

    /// Finds the gradient and the step at the walk's point. Returns the slope along that step, and its size.
    #[inline(never)]
    pub(super) fn find_step(&mut self, purpose: Purpose<'_, S>) -> (Vector<S>, Vector<S>) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                let (glm, width) = (self.job.glm, self.reaches.len());
                let is_closing = matches!(purpose, Purpose::Closing { .. });
                self.sum(if matches!(purpose, Purpose::Damped(_)) { Purpose::Step } else { purpose });
                self.gradient[..width].copy_from_slice(self.sums.gradient());
                if (glm.penalty.is_none() && !matches!(purpose, Purpose::Gradient)) || (is_closing && !glm.shrinks()) {
                    self.factor();
                }
                if glm.firth {
                    self.add_firth(purpose);
                }
                let mut decrement = match glm.penalty {
                    Some(_) => self.shrink(),
                    None => self.hessian.solve(&self.gradient[..width], &mut self.step[..width]),
                };
                (self.gradient[width], self.step[width]) = (self.zero, self.zero);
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

    /// Turns the gradient into Firth's, and but for the closing pass the factor too.
    #[inline(always)]
    fn add_firth(&mut self, purpose: Purpose<'_, S>) {
        let width = self.reaches.len();
        let plain = matches!(purpose, Purpose::Closing { .. }).then(|| self.sums.values.clone());
        let damped = if let Purpose::Damped(lanes) = purpose { lanes } else { !self.zero.is_zero() };
        let pass = self.pass(Purpose::Firth(&self.hessian.root, damped), &self.control.point[..width]);
        self.rows.sum(&mut self.sums.values, &|tile, scratch, sums, next| pass.add(tile, scratch, sums, next));
        self.gradient[..width].copy_from_slice(self.sums.gradient());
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
            self.rows.transform(&self.hessian.root);
            self.hessian.whiten(&mut self.control.point);
        }
        self.sums.gram().to_vec()
    }
}
