//! Newton's steps in f64, for the fits that are staged.

use pulp::Simd;

use super::{
    Climber, Curve, Job,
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

impl<S: Simd> Climber<'_, S> {
    /// A pass at `point`, without θ's own sums.
    #[inline(always)]
    pub(super) fn pass<'p>(&self, purpose: Purpose<'p, S>, point: &'p [Vector<S>]) -> Pass<'p, S> {
        let curve = match self.job.glm.curve() {
            Curve::NegativeBinomial if !self.has_theta.any() => Curve::Poisson,
            curve => curve,
        };
        let is_binary = !self.rows.census.fractions.low.at_most(self.rows.census.fractions.high).any();
        Pass { curve, purpose, point, alpha: self.alpha(), finds_theta: false, is_binary }
    }

    #[inline(always)]
    pub(super) fn sum(&mut self, purpose: Purpose<'_, S>) {
        let point = &self.walk.point[..self.reaches.len()];
        let pass = Pass { finds_theta: self.has_theta.any(), ..self.pass(purpose, point) };
        self.rows.sum(&mut self.sums.values, &|tile, scratch, sums, next| pass.add(tile, scratch, sums, next));
    }

    /// Walks until each of the lanes arrives or gives up. Those that are `opening` have no start of their own.
    #[inline(never)]
    pub(super) fn climb(&mut self, lanes: Mask<S>, opening: Mask<S>, patience: usize, goal: Goal<'_, S>) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                let (Job { batch, spec, glm, .. }, census) = (self.job, &self.rows.census);
                let (mean, opens) = (census.successes / census.weights.sum, (opening & lanes).any());
                let is_level = opens && !(lanes & !opening).any() && batch.intercept && batch.offset.is_none();
                // Only there does the closing pass take a last step, and need the point to no more than 10 digits.
                let is_plain = glm.closes_exactly() && glm.penalty.is_none() && !spec.is_robust();
                let may_keep = is_plain && self.rows.is_along && self.reaches.len() >= STEADY_WIDTH;
                let (mut keeps, mut shortfall) = (false, self.zero.splat(1.0));
                self.walk.begin(lanes);
                for turn in 0..patience {
                    if !self.walk.going.any() || batch.progress.proceed().is_err() {
                        break;
                    }
                    let last = self.walk.last_size;
                    keeps = may_keep && !keeps && turn > 0 && last.get(0) <= STEADY;
                    let purpose = match turn {
                        _ if matches!(goal, Goal::Height(_)) => {
                            Purpose::Damped(last.is_zero() | last.splat(1.0).below(last))
                        }
                        0 if opens && !glm.curve().is_binomial() => Purpose::Opening(opening, mean),
                        0 if is_level && !glm.firth => Purpose::Level(self.walk.point[0]),
                        _ if keeps => Purpose::Gradient,
                        _ => Purpose::Step,
                    };
                    let (mut gain, mut size) = self.survey(purpose);
                    match purpose {
                        // A guess says nothing of how far the optimum is.
                        Purpose::Opening(..) => size += mean.splat(0.25).only(opening),
                        Purpose::Level(_) if is_plain && glm.curve() == Curve::Logit => {
                            self.stretch(&mut gain, &mut size)
                        }
                        _ => {}
                    }
                    let mut way = size;
                    if glm.firth {
                        way = self.hasten(turn > 0, &mut shortfall, &mut gain, &mut size);
                    }
                    let mut is_last = way.at_most(size.splat(match goal {
                        Goal::Height(_) => HEIGHT_ARRIVAL,
                        Goal::Estimates if glm.creeps() => CREEPING_ARRIVAL,
                        Goal::Estimates => ARRIVAL,
                    }));
                    if glm.firth {
                        // No step resolves less than the rounding of a steep fit's linear predictors.
                        let rounding = self.walk.point[0].abs() * self.predictor_error() * (4.0 * f64::EPSILON);
                        is_last = is_last | size.at_most(rounding);
                    }
                    if is_plain {
                        // A Newton step shrinks the error by the square of what the one before did.
                        let foretold = size * size / last * if keeps { size.splat(2.0) } else { size / last };
                        let is_foretold = (foretold * glm.curve().steepness()).at_most(size.splat(FORETOLD));
                        is_last =
                            if keeps { is_foretold } else { is_last | (is_foretold & last.below(size.splat(1.0))) };
                    }
                    self.walk.advance(&self.gradient, &self.step, gain, size, is_last);
                    self.stop_at_poisson();
                    if let Goal::Height(is_known) = goal {
                        self.walk.going = self.walk.going & !is_known(&self.walk.point);
                    }
                }
            },
        );
    }

    /// A logit's first step is least squares, and falls short. For a normal linear predictor it does so by the
    /// factor 1 - R² that leads to Fisher's discriminant, and by less for one that reaches less far, as a dummy does.
    #[inline(always)]
    fn stretch(&mut self, gain: &mut Vector<S>, size: &mut Vector<S>) {
        let (census, one) = (&self.rows.census, self.zero.splat(1.0));
        let (mean, rest) = (census.successes / census.weights.sum, census.failures / census.weights.sum);
        let variance = *gain / (census.successes * rest);
        let share = ((*size * *size / variance + 1.0) * (1.0 / 6.0)).min(one);
        let is_mild = self.zero.below(variance) & variance.below(one.splat(2.0));
        let factor = (one - (share * variance * mean * rest).only(is_mild)).recip();
        for step in &mut self.step {
            *step = *step * factor;
        }
        let shift = ((mean - rest) * variance * factor * 0.5).only(is_mild);
        self.step[0] += shift;
        (*gain, *size) = (*gain * factor, *size * factor + shift.abs());
    }

    /// Firth's steps hold the leverages fixed, and with rare events go only a hundredth of the way. This mends one, and
    /// returns the way that may be left, by the largest factor by which any has fallen short.
    #[inline(never)]
    fn hasten(
        &mut self,
        has_moved: bool,
        shortfall: &mut Vector<S>,
        gain: &mut Vector<S>,
        size: &mut Vector<S>,
    ) -> Vector<S> {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                let plain = *size;
                let discount = plain / self.size().max(plain.splat(f64::MIN_POSITIVE));
                self.secants.learn(
                    &self.walk.point,
                    &self.gradient,
                    plain.below(plain.splat(if has_moved { NEAR } else { 0.0 })),
                );
                let (own_gain, own_size) = (self.secants.solve(&self.newton, &mut self.step), self.size() * discount);
                let most = plain.max(plain.splat(STRIDE));
                let share = Vector::select(most.below(own_size), most / own_size, plain.splat(1.0));
                for step in &mut self.step {
                    *step = *step * share;
                }
                (*gain, *size) = (own_gain * share, own_size * share);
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
    pub(super) fn survey(&mut self, purpose: Purpose<'_, S>) -> (Vector<S>, Vector<S>) {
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
                let mut gain = match glm.penalty {
                    Some(_) => self.shrink(),
                    None => self.newton.solve(&self.gradient[..width], &mut self.step[..width]),
                };
                (self.gradient[width], self.step[width]) = (self.zero, self.zero);
                if self.has_theta.any() {
                    gain += self.add_theta();
                }
                let size = self.size();
                if !glm.firth {
                    return (gain, size);
                }
                // Under separation most rows lie so far out that they carry no information, however a step moves them.
                let informative = gain.abs().sqrt() * self.predictor_error();
                (gain, Vector::select(informative.below(size), informative, size))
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
            || self.newton.factor(self.sums.gram(), &self.rows.kept, self.rows.is_along),
        );
    }

    /// Turns the gradient into Firth's, and but for the closing pass the factor too.
    #[inline(always)]
    fn add_firth(&mut self, purpose: Purpose<'_, S>) {
        let width = self.reaches.len();
        let plain = matches!(purpose, Purpose::Closing { .. }).then(|| self.sums.values.clone());
        let damped = if let Purpose::Damped(lanes) = purpose { lanes } else { !self.zero.is_zero() };
        let pass = self.pass(Purpose::Firth(&self.newton.root, damped), &self.walk.point[..width]);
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
            self.rows.transform(&self.newton.root);
            self.newton.whiten(&mut self.walk.point);
        }
        self.sums.gram().to_vec()
    }
}
