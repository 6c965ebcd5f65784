//! The negative binomial's θ, which climbs with the coefficients as ln θ.

use pulp::Simd;

use super::{
    Climber,
    climb::Goal,
    pass::{Purpose, Total, Working},
};
use crate::{
    base::lanes::{Lane, Vector},
    numeric::estimators::irls::Tile,
};

/// The longest step in ln θ. Far from its maximum, the likelihood is not concave in that.
pub(super) const STRIDE: f64 = 2.0;

/// Once the largest count is below this share of θ, the likelihood is a parabola in 1 / θ.
pub(super) const NEARLY_POISSON: f64 = 0.05;

/// The ln θ to start from, given totals at Poisson's fit. If the excess is above zero, the likelihood rises as θ
/// falls from infinity, and so has a maximum. If not it still may, so the start is far from there.
pub(super) fn start(total: impl Fn(Total) -> f64, weight: f64) -> f64 {
    match total(Total::Excess) {
        excess if excess > 0.0 => (total(Total::MeanSquare) / excess).ln(),
        _ => (weight / total(Total::Relative)).ln().clamp(-10.0, 100.0),
    }
}

#[inline(always)]
pub(super) fn add_overdispersion<S: Simd>(tile: &Tile<S>, work: &Working<'_, S>, totals: &mut [Vector<S>]) {
    for ((&target, &weight), &mean) in tile.targets().iter().zip(tile.weights()).zip(&*work.means[0]) {
        totals[Total::Excess as usize] += weight * ((target - mean).squared() - target);
        totals[Total::MeanSquare as usize] += weight * mean * mean;
        totals[Total::Relative as usize] += weight * (target / mean + -1.0).squared();
    }
}

/// Adds the derivatives in ln θ of the log-likelihood and of the gradient. The terms that would cancel under a large
/// θ are taken out by hand. A lane whose `alpha` is zero gets no finite ones.
#[inline(always)]
pub(super) fn add_slopes<S: Simd>(
    tile: &Tile<S>,
    alpha: Vector<S>,
    work: &mut Working<'_, S>,
    totals: &mut [Vector<S>],
    cross: &mut [Vector<S>],
) {
    let (theta, zero, one) = (alpha.recip(), alpha.splat(0.0), alpha.splat(1.0));
    let (own_rests, [mut slope, mut bend]) = (theta.stirling_rests(alpha), [zero; 2]);
    for (at, (&target, weight)) in tile.targets().iter().zip(tile.weights()).enumerate() {
        let (mean, damping, over) = (work.means[0][at], work.means[1][at], (target + theta).recip());
        let (excess, half) = (alpha * (target - mean) * damping, target * alpha * over * 0.5);
        let rests = (target + theta).stirling_rests(over);
        let gap = one.divergence(alpha.mul_add(target, one) * damping, -excess);
        slope = weight.mul_add(half - gap + (own_rests[0] - rests[0]), slope);
        bend = weight.mul_add(half * (alpha + over) - excess * excess * over + (own_rests[1] - rests[1]), bend);
        work.spare[0][at] = work.scores[at] * alpha * mean * damping;
    }
    totals[Total::ThetaSlope as usize] += theta * slope;
    totals[Total::ThetaBend as usize] += theta * (theta * bend - slope);
    tile.add_pulls(&work.spare[0], cross);
}

impl<S: Simd> Climber<'_, S> {
    #[inline(always)]
    pub(super) fn alpha(&self) -> Vector<S> {
        if !self.has_theta.any() {
            return self.zero;
        }
        (-self.walk.point[self.reaches.len()]).exp().only(self.has_theta)
    }

    /// From Poisson's fit, climbs on to the negative binomial's.
    #[inline(always)]
    pub(super) fn find_theta(&mut self, patience: usize) {
        let (width, fitted, poisson) = (self.reaches.len(), self.walk.arrived, self.walk.point.clone());
        self.sum(Purpose::Overdispersion);
        let of_lane = |lane| start(|total| self.sums.total(total).get(lane), self.rows.census.weights.sum.get(lane));
        self.walk.point[width] = Vector::from_fn(self.zero.simd(), of_lane);
        (self.has_theta, self.is_overdispersed) = (fitted, self.zero.below(self.sums.total(Total::Excess)));
        self.climb(fitted, !self.zero.is_zero(), 2 * patience, Goal::Estimates);
        let is_poisson = fitted & !self.has_theta;
        for (point, poisson) in self.walk.point.iter_mut().zip(poisson) {
            *point = Vector::select(is_poisson, poisson, *point);
        }
        // A maximum beside the one at infinity is the reference's to compare with it.
        self.walk.arrived = is_poisson | (self.walk.arrived & self.is_overdispersed);
    }

    /// Adds ln θ's part to the step, with the coefficients' answer to it, and returns what that gains.
    #[inline(always)]
    pub(super) fn add_theta(&mut self) -> Vector<S> {
        let (width, own_slope) = (self.reaches.len(), self.sums.total(Total::ThetaSlope));
        let (mut slope, mut bend) = (own_slope, self.sums.total(Total::ThetaBend));
        for (cross, &step) in self.sums.cross().iter().zip(&self.step) {
            slope = cross.mul_add(step, slope);
        }
        self.spare.fill(self.zero);
        if self.job.glm.penalty.is_none() {
            bend = bend - self.newton.solve(self.sums.cross(), &mut self.spare);
        }
        let change = (slope / bend.max(slope.abs() * (1.0 / STRIDE))).only(self.has_theta);
        for (step, &answer) in self.step.iter_mut().zip(&self.spare) {
            *step += (answer * change).only(self.has_theta);
        }
        (self.gradient[width], self.step[width]) = (own_slope.only(self.has_theta), change);
        (slope * change).only(self.has_theta)
    }

    /// Stops the lanes whose θ has come so near to infinity that it must rise all the way.
    #[inline(always)]
    pub(super) fn stop_at_poisson(&mut self) {
        if self.has_theta.any() {
            let share = self.alpha() * self.rows.census.targets.high.max(self.zero.splat(1.0));
            let is_rising = self.zero.below(self.gradient[self.reaches.len()]) & !self.is_overdispersed;
            let stops = self.walk.going & is_rising & share.below(share.splat(NEARLY_POISSON));
            (self.has_theta, self.walk.going) = (self.has_theta & !stops, self.walk.going & !stops);
        }
    }
}
