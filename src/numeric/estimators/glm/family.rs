//! The score, curvature, Fisher information and deviance of each family at a linear predictor η, for a vector of rows
//! (McCullagh and Nelder 1989, chapter 2).
//!
//! A debug build does not inline these. It shares no stack slots, so every family in every loop would fill its stack.

use pulp::Simd;

use crate::base::{
    elementary::REACH,
    lanes::{Lane, Vector},
};

/// A variance function with a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FamilyLink {
    Logit,
    Probit,
    Cloglog,
    Poisson,
    Gamma,
    NegativeBinomial,
}

/// The derivatives of one row's log-likelihood ℓ, at a weight of 1.
pub(super) struct RowDerivatives<V> {
    /// ∂ℓ/∂η, and −∂²ℓ/∂η², which is the row's weight in the Hessian.
    pub score: V,
    pub curvature: V,
    /// The Fisher information, which is the curvature's expected value.
    pub information: V,
    /// The mean μ, and 1 − μ for a binomial or 1 / (1 + μ/θ) for a negative binomial.
    pub means: [V; 2],
}

impl FamilyLink {
    /// Whether the observed Hessian equals the expected one.
    pub fn is_canonical(self) -> bool {
        matches!(self, Self::Logit | Self::Poisson)
    }

    pub fn is_binomial(self) -> bool {
        matches!(self, Self::Logit | Self::Probit | Self::Cloglog)
    }

    /// About |∂ ln w / ∂η|, where w is the information of a row that is not far out in a tail.
    pub(super) fn steepness(self) -> f64 {
        if matches!(self, Self::Probit | Self::Cloglog) { 4.0 } else { 1.0 }
    }

    /// The same in a fit where a row with only 1 / `odds` of the information may still decide a variance. Far in a
    /// probit's or cloglog's tail, the rate is up to ln `odds`.
    pub(super) fn tail_steepness(self, odds: f64) -> f64 {
        if matches!(self, Self::Probit | Self::Cloglog) { odds.ln().max(self.steepness()) } else { self.steepness() }
    }

    /// The link of the mean target, approximately, from the weighted sums of y and of 1 − y.
    pub(super) fn start(self, successes: f64, failures: f64, weight: f64) -> f64 {
        let (mean, complement) = (successes / weight, failures / weight);
        match self {
            _ if mean <= 0.0 || (self.is_binomial() && complement <= 0.0) => 0.0,
            Self::Logit => (mean / complement).ln(),
            // Pólya's approximation.
            Self::Probit => {
                ((4.0 * mean * complement).ln().abs() * std::f64::consts::FRAC_PI_2).sqrt().copysign(mean - complement)
            }
            Self::Cloglog => (mean / complement).ln_1p().ln(),
            _ => mean.ln(),
        }
    }

    /// The exponential that [`Self::derivatives`] needs. It is separate because a loop of exponentials alone pipelines
    /// better.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn exponential<S: Simd>(self, eta: Vector<S>) -> Vector<S> {
        match self {
            Self::Logit => (-eta.abs()).exp(),
            Self::Probit => (eta * eta * -0.5).exp(),
            _ => eta.exp(),
        }
    }

    /// `alpha` is the negative binomial's 1 / θ.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn derivatives<S: Simd>(
        self,
        [eta, exponential]: [Vector<S>; 2],
        target: Vector<S>,
        alpha: Vector<S>,
    ) -> RowDerivatives<Vector<S>> {
        let (zero, one) = (eta.splat(0.0), eta.splat(1.0));
        match self {
            Self::Logit => {
                let likely = (exponential + 1.0).recip();
                let ([mean, complement], curvature) =
                    (by_sign(eta, likely, exponential * likely), exponential * likely * likely);
                let score = target.mul_add(complement, (target + -1.0) * mean);
                RowDerivatives { score, curvature, information: curvature, means: [mean, complement] }
            }
            Self::Probit => {
                let (density, mills) = (exponential * 0.398_942_280_401_432_7, eta.abs().mills());
                let (unlikely, likely) = (density * mills, one - density * mills);
                let [up, down] = by_sign(eta, density / likely, mills.recip());
                binomial(target, [up, down], [up * (up + eta), down * (down - eta)], by_sign(eta, likely, unlikely))
            }
            Self::Cloglog => {
                let hazard = exponential;
                let (complement, less_one) = (-hazard).exp_and_m1();
                // The vector exponential is clamped at −`REACH`, so its factor must be clamped too.
                let bounded = hazard.min(eta.splat(REACH));
                let up = -(bounded * complement) / less_one;
                binomial(target, [up, hazard], [up * (up + bounded + -1.0).max(zero), hazard], [-less_one, complement])
            }
            Self::Poisson => {
                let mean = exponential;
                RowDerivatives { score: target - mean, curvature: mean, information: mean, means: [mean, zero] }
            }
            Self::Gamma => {
                let mean = exponential;
                let ratio = target / mean;
                RowDerivatives { score: ratio + -1.0, curvature: ratio, information: one, means: [mean, zero] }
            }
            Self::NegativeBinomial => {
                let mean = exponential;
                let damping = alpha.mul_add(mean, one).recip();
                let information = mean * damping;
                let curvature = information * alpha.mul_add(target, one) * damping;
                RowDerivatives { score: (target - mean) * damping, curvature, information, means: [mean, damping] }
            }
        }
    }

    /// Half a row's deviance. `is_binary` says that all targets are 0 or 1, and changes no result.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn half_deviance<S: Simd>(
        self,
        target: Vector<S>,
        [mean, complement]: [Vector<S>; 2],
        alpha: Vector<S>,
        is_binary: bool,
    ) -> Vector<S> {
        let one = mean.splat(1.0);
        match self {
            Self::Poisson => target.divergence(mean, target - mean),
            Self::Gamma => one.divergence(target / mean, (mean - target) / mean),
            Self::NegativeBinomial => {
                let damping = alpha.mul_add(mean, one).recip();
                let (ratio, score) = (alpha.mul_add(target, one) * damping, (target - mean) * damping);
                let of_theta = one.divergence(ratio, -(alpha * score)) / alpha;
                target.divergence(mean * ratio, score) + of_theta.only(!alpha.is_zero())
            }
            _ => {
                let excess = target * complement - (one - target) * mean;
                if is_binary {
                    let [seen, unseen] = by_sign(target + -0.5, mean, complement);
                    return one.divergence(seen, unseen) + unseen;
                }
                target.divergence(mean, excess) + (one - target).divergence(complement, -excess)
            }
        }
    }
}

/// The two in this order where `sign` is not negative, and swapped elsewhere.
#[inline(always)]
fn by_sign<S: Simd>(sign: Vector<S>, first: Vector<S>, second: Vector<S>) -> [Vector<S>; 2] {
    let is_negative = sign.below(sign.splat(0.0));
    [Vector::select(is_negative, second, first), Vector::select(is_negative, first, second)]
}

/// Mixes a success and a failure in the proportion `target`, given each one's absolute score and curvature.
#[inline(always)]
fn binomial<V: Lane>(target: V, [up, down]: [V; 2], curvatures: [V; 2], means: [V; 2]) -> RowDerivatives<V> {
    let misses = target.splat(1.0) - target;
    let (score, curvature) = (target * up - misses * down, target * curvatures[0] + misses * curvatures[1]);
    RowDerivatives { score, curvature, information: up * down, means }
}
