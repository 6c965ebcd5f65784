//! Derivatives of the logarithm of the gamma function, for arguments above zero.

/// From this argument on, the asymptotic series are accurate to double precision.
const LARGE: f64 = 16.0;

/// The Bernoulli numbers B₂, B₄, and so on.
pub(crate) const BERNOULLI: [f64; 7] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0];

/// Applies the recurrence: returns the sum of `term` at x, x + 1, ... below [`LARGE`], and the first argument that is
/// not.
fn shift_up(mut x: f64, term: impl Fn(f64) -> f64) -> (f64, f64) {
    let mut sum = 0.0;
    while x > 0.0 && x < LARGE {
        (sum, x) = (sum + term(x), x + 1.0);
    }
    (sum, x)
}

/// Σ B₂ₖ·factor(2k) / x²ᵏ.
pub(crate) fn bernoulli_series(x: f64, factor: impl Fn(f64) -> f64) -> f64 {
    let terms = BERNOULLI.iter().enumerate().rev();
    terms.fold(0.0, |sum, (index, number)| (sum + number * factor(2.0 * index as f64 + 2.0)) / (x * x))
}

pub(crate) fn digamma(x: f64) -> f64 {
    let (below, x) = shift_up(x, f64::recip);
    x.ln() - 0.5 / x - bernoulli_series(x, f64::recip) - below
}

pub(crate) fn trigamma(x: f64) -> f64 {
    let (below, x) = shift_up(x, |x| 1.0 / (x * x));
    (1.0 + 0.5 / x + bernoulli_series(x, |_| 1.0)) / x + below
}

fn tetragamma(x: f64) -> f64 {
    let (below, x) = shift_up(x, |x| 2.0 / (x * x * x));
    -(1.0 + 1.0 / x + bernoulli_series(x, |order| order + 1.0)) / (x * x) - below
}

/// The x at which [`trigamma`] has this value, which must be above zero.
pub(crate) fn inverse_trigamma(value: f64) -> f64 {
    // 1 / trigamma is convex and close to x - 1/2, so Newton's steps fall to the root.
    let mut x = 0.5 + 1.0 / value;
    for _ in 0..100 {
        let now = trigamma(x);
        let step = now * (1.0 - now / value) / tetragamma(x);
        x += step;
        if step.abs() <= 1e-12 * x {
            break;
        }
    }
    x
}

#[cfg(test)]
mod tests {
    use std::f64::consts::{LN_2, PI};

    use super::*;

    #[test]
    fn known_values_and_the_inverse_hold() {
        const EULER: f64 = 0.577_215_664_901_532_9;
        let harmonic: f64 = (1..100).map(|k| 1.0 / f64::from(k)).sum();
        let pairs = [
            (digamma(0.5), -EULER - 2.0 * LN_2),
            (digamma(100.0), harmonic - EULER),
            (trigamma(0.5), PI * PI / 2.0),
            (trigamma(2.0), PI * PI / 6.0 - 1.0),
        ];
        let inverses = [1e-3, 0.4, 3.0, 17.0, 1e9].map(|x| (inverse_trigamma(trigamma(x)), x));
        for (found, exact) in pairs.into_iter().chain(inverses) {
            assert!((found / exact - 1.0).abs() < 1e-13, "{found} is not {exact}");
        }
    }
}
