//! The negative binomial's θ. Newton's method finds ln θ jointly with the coefficients (Lawless 1987).

use pulp::Simd;

use super::{
    GlmSolver,
    pass::{Purpose, Total, WorkingRows},
    steps::Goal,
};
use crate::{
    base::lanes::{Lane, Vector},
    numeric::estimators::irls::RowTile,
};

/// The longest step in ln θ. Far from its maximum, the likelihood is not concave in that.
pub(super) const MAX_LOG_THETA_STEP: f64 = 2.0;

/// Once the largest count is below this fraction of θ, the log-likelihood is close to a parabola in 1 / θ.
pub(super) const NEARLY_POISSON: f64 = 0.05;

/// The ln θ to start from, given totals at Poisson's fit. If the excess is above zero, the likelihood rises as θ
/// falls from infinity, and so has a maximum. If not it still may, so the start is far from there.
pub(super) fn initial_log_theta(total: impl Fn(Total) -> f64, weight: f64) -> f64 {
    match total(Total::Excess) {
        excess if excess > 0.0 => (total(Total::MeanSquare) / excess).ln(),
        _ => (weight / total(Total::Relative)).ln().clamp(-10.0, 100.0),
    }
}

#[inline(always)]
pub(super) fn add_overdispersion<S: Simd>(tile: &RowTile<S>, work: &WorkingRows<'_, S>, totals: &mut [Vector<S>]) {
    for ((&target, &weight), &mean) in tile.targets().iter().zip(tile.weights()).zip(&*work.means[0]) {
        totals[Total::Excess as usize] += weight * ((target - mean).squared() - target);
        totals[Total::MeanSquare as usize] += weight * mean * mean;
        totals[Total::Relative as usize] += weight * (target / mean + -1.0).squared();
    }
}

/// Adds the derivatives in ln θ of the log-likelihood and of the gradient. The terms that would cancel under a large
/// θ are taken out by hand. A lane whose `alpha` is zero gets no finite ones.
#[inline(always)]
pub(super) fn add_derivatives<S: Simd>(
    tile: &RowTile<S>,
    alpha: Vector<S>,
    work: &mut WorkingRows<'_, S>,
    totals: &mut [Vector<S>],
    cross: &mut [Vector<S>],
) {
    let (theta, zero, one) = (alpha.recip(), alpha.splat(0.0), alpha.splat(1.0));
    let (theta_remainders, [mut score, mut curvature]) = (theta.stirling_rests(alpha), [zero; 2]);
    for (at, (&target, weight)) in tile.targets().iter().zip(tile.weights()).enumerate() {
        let (mean, damping, over) = (work.means[0][at], work.means[1][at], (target + theta).recip());
        let (excess, half) = (alpha * (target - mean) * damping, target * alpha * over * 0.5);
        let remainders = (target + theta).stirling_rests(over);
        let gap = one.divergence(alpha.mul_add(target, one) * damping, -excess);
        score = weight.mul_add(half - gap + (theta_remainders[0] - remainders[0]), score);
        curvature = weight
            .mul_add(half * (alpha + over) - excess * excess * over + (theta_remainders[1] - remainders[1]), curvature);
        work.spare[0][at] = work.scores[at] * alpha * mean * damping;
    }
    totals[Total::ThetaScore as usize] += theta * score;
    totals[Total::ThetaCurvature as usize] += theta * (theta * curvature - score);
    tile.add_gradient(&work.spare[0], cross);
}

impl<S: Simd> GlmSolver<'_, S> {
    #[inline(always)]
    pub(super) fn alpha(&self) -> Vector<S> {
        if !self.has_theta.any() {
            return self.zero;
        }
        (-self.control.point[self.reaches.len()]).exp().only(self.has_theta)
    }

    /// Iterates from Poisson's fit to the negative binomial's.
    #[inline(always)]
    pub(super) fn find_theta(&mut self, max_steps: usize) {
        let (width, fitted, poisson) = (self.reaches.len(), self.control.converged, self.control.point.clone());
        self.sum(Purpose::Overdispersion);
        let of_lane = |lane| {
            initial_log_theta(|total| self.sums.total(total).get(lane), self.rows.statistics.weights.sum.get(lane))
        };
        self.control.point[width] = Vector::from_fn(self.zero.simd(), of_lane);
        (self.has_theta, self.is_overdispersed) = (fitted, self.zero.below(self.sums.total(Total::Excess)));
        self.iterate(fitted, !self.zero.is_zero(), 2 * max_steps, Goal::Estimates);
        let is_poisson = fitted & !self.has_theta;
        for (point, poisson) in self.control.point.iter_mut().zip(poisson) {
            *point = Vector::select(is_poisson, poisson, *point);
        }
        // Without overdispersion θ = ∞ is a maximum too, and only the reference compares a finite one with it.
        self.control.converged = is_poisson | (self.control.converged & self.is_overdispersed);
    }

    /// Extends the step to ln θ by block elimination, and returns what that adds to the decrement.
    #[inline(always)]
    pub(super) fn add_theta(&mut self) -> Vector<S> {
        let (width, partial_score) = (self.reaches.len(), self.sums.total(Total::ThetaScore));
        let (mut score, mut curvature) = (partial_score, self.sums.total(Total::ThetaCurvature));
        for (cross, &step) in self.sums.cross().iter().zip(&self.control.step) {
            score = cross.mul_add(step, score);
        }
        self.spare.fill(self.zero);
        if self.job.glm.penalty.is_none() {
            curvature = curvature - self.hessian.solve(self.sums.cross(), &mut self.spare);
        }
        let change = (score / curvature.max(score.abs() * (1.0 / MAX_LOG_THETA_STEP))).only(self.has_theta);
        for (step, &response) in self.control.step.iter_mut().zip(&self.spare) {
            *step += (response * change).only(self.has_theta);
        }
        (self.control.gradient[width], self.control.step[width]) = (partial_score.only(self.has_theta), change);
        (score * change).only(self.has_theta)
    }

    /// Stops the lanes whose θ has come so near to infinity that it must rise all the way.
    #[inline(always)]
    pub(super) fn stop_at_poisson(&mut self) {
        if self.has_theta.any() {
            let fraction = self.alpha() * self.rows.statistics.targets.high.max(self.zero.splat(1.0));
            let is_rising = self.zero.below(self.control.gradient[self.reaches.len()]) & !self.is_overdispersed;
            let stops = self.control.active & is_rising & fraction.below(fraction.splat(NEARLY_POISSON));
            (self.has_theta, self.control.active) = (self.has_theta & !stops, self.control.active & !stops);
        }
    }
}
