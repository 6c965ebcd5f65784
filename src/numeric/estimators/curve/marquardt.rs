//! Levenberg-Marquardt steps with variable projection, from many points at a time. A lane that is done takes the next
//! point, so a slow fit holds up no other.
//!
//! Only the nonlinear parameters are damped, which makes each step that of Kaufman (1975). Where a trial point is poor
//! only because its linear parameters are, the next pass solves those exactly (Golub and Pereyra 1973).

use pulp::Simd;

use super::{
    Parameters,
    lanes::CurveLanes,
    step::{BoundedStep, Quadratic},
};
use crate::{
    base::{
        lanes::{Lane, MAX_LANES, Vector},
        vectors::compiled_for,
    },
    numeric::{expression::Registers, linalg::tolerances::ROUNDOFF, spec::CurveLoss},
};

/// The first λ, by which the diagonal of JᵀJ is multiplied and added.
pub(super) const FIRST_DAMPING: f64 = 1e-3;

/// A set of parameters for one fit.
#[derive(Clone, Copy)]
pub(super) struct CurvePoint {
    pub fit: usize,
    pub parameters: Parameters,
    /// Infinite where the curve cannot be evaluated.
    pub loss: f64,
    /// The passes over the rows that led to it.
    pub passes: usize,
}

impl CurvePoint {
    pub fn new(fit: usize, parameters: Parameters) -> Self {
        Self { fit, parameters, loss: f64::INFINITY, passes: 0 }
    }
}

/// How to descend.
#[derive(Clone, Copy)]
pub(super) struct Descent {
    /// Whether the steps use the full Hessian, wherever that is positive definite.
    pub is_newton: bool,
    /// It stops where an undamped step would lower the loss by less than this fraction.
    pub tolerance: f64,
    pub max_passes: usize,
}

impl<S: Simd> CurveLanes<'_, S> {
    /// Moves each point downhill.
    #[inline(never)]
    pub fn descend(&mut self, points: &mut [CurvePoint], descent: Descent) {
        if !points.is_empty() {
            compiled_for(
                self.zero.simd(),
                #[inline(always)]
                || self.descend_inline(points, descent),
            );
        }
    }

    #[inline(always)]
    fn descend_inline(&mut self, points: &mut [CurvePoint], Descent { is_newton, tolerance, max_passes }: Descent) {
        let (model, zero, one) = (self.model, self.zero, self.zero.splat(1.0));
        let row_sums = if is_newton { &model.newton } else { &model.gauss_newton };
        let (places, width, infinity) = (row_sums.places, model.width(), zero.splat(f64::INFINITY));
        // Poisson's likelihood is not quadratic in any parameter.
        let linear = if model.loss == CurveLoss::Squares { model.linear } else { 0 };
        let (registers, mut step) = (Registers::new(zero, &row_sums.program), BoundedStep::new(model, zero));
        let [mut sums, mut trial_sums] = [(); 2].map(|()| vec![zero; places.count]);
        let [mut current, mut trial, mut scales, mut damping] = [(); 4].map(|()| vec![zero; width]);
        let [mut loss, mut lambda, mut growth, mut predicted, mut floor, mut passes, mut has_solved] = [zero; 7];
        let (mut holders, mut next) = ([None; MAX_LANES], 0);
        loop {
            for (place, holder) in holders[..self.capacity()].iter_mut().enumerate() {
                let (None, Some(point)) = (*holder, points.get(next)) else { continue };
                (*holder, next) = (Some(next), next + 1);
                self.load(Some(place), point.fit);
                for lane in self.lanes_of(place) {
                    for at in 0..width {
                        trial[at].set(lane, point.parameters[at]);
                        current[at].set(lane, point.parameters[at]);
                        scales[at].set(lane, 0.0);
                    }
                    loss.set(lane, f64::INFINITY);
                    lambda.set(lane, if is_newton { 1e-12 } else { FIRST_DAMPING });
                    growth.set(lane, 4.0);
                    passes.set(lane, 0.0);
                    has_solved.set(lane, 0.0);
                    // Rounding moves the residuals by a few u·‖y‖.
                    floor.set(lane, 4.0 * ROUNDOFF * self.rows.fits[point.fit].raw_squares.sqrt());
                }
            }
            if holders.iter().all(Option::is_none) || self.progress.proceed().is_err() {
                return;
            }

            self.sum(row_sums, &registers, &trial, &mut trial_sums);
            passes += one;
            let (trial_loss, mut size) = (trial_sums[places.loss], zero);
            for at in 0..width {
                size += trial_sums[at * (width + 1)];
            }
            let (is_finite, is_first) = ((trial_loss + size).below(infinity), !loss.below(infinity));
            let quadratic = Quadratic { sums: &trial_sums, places, moving: linear, is_newton: None };
            let gain = if linear > 0 { step.solve(quadratic, &trial, &[]) } else { zero };
            let gain = gain.only(zero.below(gain));
            let fall = loss - trial_loss;
            let is_worth = Vector::select(is_first, trial_loss * 0.5, fall.abs()).below(gain);
            let solves = is_finite & is_worth & has_solved.is_zero();
            let (is_accepted, is_rejected) =
                (is_finite & !solves & zero.below(fall), !(is_finite & (solves | zero.below(fall))));
            has_solved = one.only(solves);
            for at in 0..width {
                current[at] = Vector::select(is_accepted, trial[at], current[at]);
                if at < linear {
                    trial[at] = Vector::select(solves, step.point[at], trial[at]);
                }
            }
            for (sum, &new) in sums.iter_mut().zip(&trial_sums) {
                *sum = Vector::select(is_accepted, new, *sum);
            }
            loss = Vector::select(is_accepted, trial_loss, loss);

            // Nielsen's (1999) rule, from the ratio of the actual fall to the predicted one.
            let excess = (fall + gain) / predicted * 2.0 + -1.0;
            let factor = (one - excess * excess * excess).max(zero.splat(0.1));
            let raised = (lambda * growth).max(zero.splat(1e-9));
            lambda =
                Vector::select(is_accepted & !is_first, lambda * factor, Vector::select(is_rejected, raised, lambda));
            growth = Vector::select(is_rejected, growth * 2.0, Vector::select(is_accepted, zero.splat(4.0), growth));
            let noise = floor * (floor + loss.abs().sqrt()) + loss * (8.0 * ROUNDOFF);
            let enough = loss * tolerance + noise;
            let is_stuck = is_rejected & (is_first | !(noise + enough * 1e-3).below(predicted));

            // A column that fades keeps some of its scale, so that its parameter does not run off at once (Moré 1978).
            for at in linear..width {
                scales[at] = Vector::select(is_accepted, (scales[at] * 0.25).max(sums[at * (width + 1)]), scales[at]);
                damping[at] = lambda * scales[at];
            }
            let mut quadratic =
                Quadratic { sums: &sums, places, moving: width, is_newton: is_newton.then_some(zero.is_zero()) };
            let mut next_fall = step.solve(quadratic, &current, &damping);
            if is_newton && (!zero.at_most(next_fall)).any() {
                quadratic.is_newton = Some(zero.at_most(next_fall));
                next_fall = step.solve(quadratic, &current, &damping);
            }
            // Sums that are singular to rounding have no step, until the damping is raised.
            predicted =
                Vector::select(solves, predicted, Vector::select(next_fall.at_most(next_fall), next_fall, infinity));
            for (trial, &stepped) in trial.iter_mut().zip(&step.point) {
                *trial = Vector::select(solves, *trial, stepped);
            }
            let mut has_converged = is_accepted & next_fall.at_most(enough);
            if has_converged.any() {
                next_fall = step.solve(quadratic, &current, &[]);
                has_converged = has_converged & next_fall.at_most(enough) & (-enough).at_most(next_fall);
            }
            let is_crawling = is_accepted & (fall + predicted).below(enough * 1e-3);
            let is_done =
                has_converged | is_stuck | is_crawling | (!solves & zero.splat(max_passes as f64).at_most(passes));
            for (lane, holder) in holders.iter_mut().enumerate().take(if is_done.any() { self.capacity() } else { 0 }) {
                let Some(index) = holder.take_if(|_| is_done.get(lane)) else { continue };
                // The last step is taken unseen only by Newton's method, since Gauss-Newton's may overshoot.
                let (point, takes_step) = (&mut points[index], is_newton && has_converged.get(lane));
                for (out, value) in point.parameters.iter_mut().zip(if takes_step { &step.point } else { &current }) {
                    *out = value.get(lane);
                }
                point.loss = loss.get(lane) - if has_converged.get(lane) { next_fall.get(lane) } else { 0.0 };
                point.passes += passes.get(lane) as usize;
            }
        }
    }
}
