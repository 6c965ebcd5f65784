//! The log-likelihood of the saturated model, whose means are the targets. A fit's own is that less half its deviance.
//!
//! Factorials are the gamma function's, so counts need not be whole.

use std::{f64::consts::TAU, sync::LazyLock};

use super::FamilyLink;

/// ln x! - (x·ln x - x): what is left of a factorial once its large terms have cancelled.
pub(crate) fn log_factorial_remainder(x: f64) -> f64 {
    static WHOLE: LazyLock<Vec<f64>> = LazyLock::new(|| (0..1024).map(|x| compute(x.into())).collect());
    fn compute(x: f64) -> f64 {
        let over = 1.0 / (x * x);
        match x {
            0.0 => 0.0,
            ..16.0 => libm::lgamma(x + 1.0) - x * x.ln() + x,
            _ => {
                let series =
                    1.0 / 12.0 - (1.0 / 360.0 - (1.0 / 1260.0 - (1.0 / 1680.0 - over / 1188.0) * over) * over) * over;
                (x.ln() + TAU.ln()) / 2.0 + series / x
            }
        }
    }
    // A proportion times its trials may miss a whole number by its rounding.
    let nearest = (x + 0.5) as u32;
    match WHOLE.get(nearest as usize) {
        Some(&known) if (x - f64::from(nearest)).abs() <= 1e-13 * x => known,
        _ => compute(x),
    }
}

/// One row's term for a weight of 1, less [`theta_term`]. The gamma's lacks the part that its dispersion decides.
#[inline]
pub(super) fn saturated(family_link: FamilyLink, target: f64, [trials, weight]: [f64; 2], alpha: f64) -> f64 {
    match family_link {
        FamilyLink::Gamma => -target.ln(),
        FamilyLink::NegativeBinomial if alpha > 0.0 => {
            log_factorial_remainder(target + 1.0 / alpha) - log_factorial_remainder(target) - (alpha * target).ln_1p()
        }
        FamilyLink::Poisson | FamilyLink::NegativeBinomial => -log_factorial_remainder(target),
        _ if target == 0.0 || target == 1.0 => 0.0,
        _ => {
            // A proportion without trials of its own has them in its weight.
            let trials = if trials == 1.0 { weight } else { trials };
            let [all, successes, failures] =
                [1.0, target, 1.0 - target].map(|fraction| log_factorial_remainder(trials * fraction));
            (all - successes - failures) / trials
        }
    }
}

/// The part that all rows of a negative binomial have in common.
pub(super) fn theta_term(alpha: f64) -> f64 {
    if alpha > 0.0 { -log_factorial_remainder(1.0 / alpha) } else { 0.0 }
}
