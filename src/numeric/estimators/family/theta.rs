//! The negative binomial's θ, which climbs with the coefficients as ln θ.

use pulp::Simd;

use super::pass::{Total, Working};
use crate::{
    base::lanes::{Lane, Vector},
    numeric::estimators::steps::Tile,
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
