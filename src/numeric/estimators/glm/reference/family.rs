//! The reference's own formulas for one row, from the standard library's functions and for any linear predictor.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use crate::{
    base::gamma::bernoulli_series,
    numeric::{estimators::glm::FamilyLink, linalg::double_double::DoubleDouble},
};

/// For a weight of 1.
#[derive(Clone, Copy, Default)]
pub(crate) struct ReferenceRow {
    pub mean: f64,
    /// ∂ℓ/∂η, −∂²ℓ/∂η², and the latter's expected value, the Fisher information.
    pub score: f64,
    pub curvature: f64,
    pub information: f64,
    /// Half the deviance.
    pub loss: f64,
}

/// A success or a failure.
struct Outcome {
    probability: f64,
    log_probability: f64,
    /// The size of its score.
    abs_score: f64,
    curvature: f64,
}

impl ReferenceRow {
    /// `alpha` is the negative binomial's 1 / θ.
    pub fn new(
        family_link: FamilyLink,
        DoubleDouble { high: eta, low }: DoubleDouble,
        target: f64,
        alpha: f64,
    ) -> Self {
        let row = match family_link {
            FamilyLink::Logit => Self::binomial(target, logit(eta), logit(-eta)),
            FamilyLink::Probit => Self::binomial(target, probit(eta), probit(-eta)),
            FamilyLink::Cloglog => {
                let hazard = eta.min(700.0).exp();
                let (probability, rest) = (-(-hazard).exp_m1(), (-hazard).exp());
                let (log_probability, abs_score) = match hazard {
                    ..1e-17 => (eta, 1.0),
                    ..1.0 => (probability.ln(), hazard * rest / probability),
                    _ => ((-rest).ln_1p(), hazard * rest / probability),
                };
                let curvature = abs_score * if hazard < 1e-5 { hazard / 2.0 } else { abs_score + hazard - 1.0 };
                let failure =
                    Outcome { probability: rest, log_probability: -hazard, abs_score: hazard, curvature: hazard };
                Self::binomial(target, Outcome { probability, log_probability, abs_score, curvature }, failure)
            }
            FamilyLink::Gamma => {
                let (mean, ratio) = (eta.exp(), target / eta.exp());
                let score = (target - mean) / mean;
                let loss = divergence(1.0, -score, || target.ln() - eta);
                Self { mean, score, curvature: ratio, information: 1.0, loss }
            }
            FamilyLink::Poisson | FamilyLink::NegativeBinomial => {
                let mean = eta.exp();
                let damping = 1.0 / (1.0 + alpha * mean);
                let (score, ratio) = ((target - mean) * damping, (1.0 + alpha * target) * damping);
                let of_theta = if alpha > 0.0 { divergence(1.0, -alpha * score, || ratio.ln()) / alpha } else { 0.0 };
                let loss = divergence(target, score, || eta + ratio.ln()) + of_theta;
                Self { mean, score, curvature: mean * damping * ratio, information: mean * damping, loss }
            }
        };
        Self { score: row.score - row.curvature * low, loss: row.loss - row.score * low, ..row }
    }

    fn binomial(target: f64, success: Outcome, failure: Outcome) -> Self {
        let (misses, excess) = (1.0 - target, target * failure.probability - (1.0 - target) * success.probability);
        Self {
            mean: success.probability,
            score: target * success.abs_score - misses * failure.abs_score,
            curvature: target * success.curvature + misses * failure.curvature,
            information: success.abs_score * failure.abs_score,
            loss: divergence(target, excess, || success.log_probability)
                + divergence(misses, -excess, || failure.log_probability),
        }
    }

    /// The log-likelihood's first derivative in ln θ, minus its second, and the score's derivative in ln θ.
    pub fn theta_derivatives(&self, target: f64, alpha: f64) -> [f64; 3] {
        let (theta, damping) = (1.0 / alpha, 1.0 / (1.0 + alpha * self.mean));
        let (excess, half) = (alpha * self.score, target * alpha / (2.0 * (target + theta)));
        let (at_theta, raised) = (stirling_rests(theta), stirling_rests(theta + target));
        let slope =
            half - divergence(1.0, -excess, || ((1.0 + alpha * target) * damping).ln()) + (at_theta[0] - raised[0]);
        let curvature =
            half * (alpha + 1.0 / (target + theta)) - excess * excess / (target + theta) + (at_theta[1] - raised[1]);
        [theta * slope, theta * (theta * curvature - slope), excess * self.mean * damping]
    }
}

fn logit(eta: f64) -> Outcome {
    let odds = (-eta.abs()).exp();
    let (likely, unlikely) = (1.0 / (1.0 + odds), odds / (1.0 + odds));
    let (probability, abs_score) = if eta < 0.0 { (unlikely, likely) } else { (likely, unlikely) };
    Outcome { probability, log_probability: eta.min(0.0) - odds.ln_1p(), abs_score, curvature: probability * abs_score }
}

fn probit(eta: f64) -> Outcome {
    let (log_density, tail) = (-(eta * eta + TAU.ln()) / 2.0, libm::erfc(eta.abs() * FRAC_1_SQRT_2) / 2.0);
    if eta < -10.0 {
        // Laplace's continued fraction.
        let excess = (1..=24).rev().fold(0.0, |rest, order| f64::from(order) / (rest - eta));
        let abs_score = excess - eta;
        return Outcome {
            probability: tail,
            log_probability: log_density - abs_score.ln(),
            abs_score,
            curvature: abs_score * excess,
        };
    }
    let (probability, log_probability) = if eta < 0.0 { (tail, tail.ln()) } else { (1.0 - tail, (-tail).ln_1p()) };
    let abs_score = log_density.exp() / probability;
    Outcome { probability, log_probability, abs_score, curvature: abs_score * (abs_score + eta) }
}

/// a·ln(a / b) - (a - b), from a, a - b and ln b.
fn divergence(a: f64, difference: f64, log_b: impl Fn() -> f64) -> f64 {
    let z = difference / (2.0 * a - difference);
    if a == 0.0 {
        -difference
    } else if z.abs() < 0.2 {
        let series = (1..=12).rev().fold(0.0, |sum, order| (sum + 1.0 / f64::from(2 * order + 1)) * z * z);
        z * (difference + 2.0 * a * series)
    } else {
        a * (a.ln() - log_b()) - difference
    }
}

/// ln x - 1/2x - ψ(x), and ψ′(x) - 1/x - 1/2x².
fn stirling_rests(x: f64) -> [f64; 2] {
    if x < 16.0 {
        let ([first, second], next) = (stirling_rests(x + 1.0), x + 1.0);
        let product = x * next;
        return [first + (x + 0.5) / product - (1.0 / x).ln_1p(), second + 0.5 / (product * product)];
    }
    [bernoulli_series(x, f64::recip), bernoulli_series(x, |_| 1.0) / x]
}
