//! Tails of Student's t and of F, taken straight from the incomplete beta function so that tiny
//! p-values keep their digits. They hold to a billion degrees of freedom.

use std::f64::consts::PI;

use libm::{erfc, lgamma};

/// Student's t with the degrees of freedom fixed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StudentT {
    df: f64,
    /// ln B(df/2, 1/2).
    ln_beta: f64,
    /// What multiplies the sum in [`Self::expansion`].
    scale: f64,
}

/// The power series of (sinh(s/2) / (s/2))^(-1/2), in s².
const SERIES: [f64; 9] = {
    let (mut base, mut series) = ([1.0; 9], [1.0; 9]);
    let mut n = 1;
    while n < 9 {
        base[n] = base[n - 1] / (4 * 2 * n * (2 * n + 1)) as f64;
        let (mut sum, mut m) = (0.0, 1);
        while m <= n {
            sum += (m as f64 / 2.0 - n as f64) * base[m] * series[n - m];
            m += 1;
        }
        series[n] = sum / n as f64;
        n += 1;
    }
    series
};

impl StudentT {
    pub fn new(df: f64) -> Self {
        let ln_beta = ln_beta(df / 2.0, 0.5);
        Self { df, ln_beta, scale: (-ln_beta).exp() / (df / 2.0 - 0.25).sqrt() }
    }

    /// The probability of a value at least as far from zero as `t`.
    pub fn two_sided(&self, t: f64) -> f64 {
        let odds = t * t / self.df;
        if self.df >= 16.0 && odds < 1.7 {
            self.expansion(odds.ln_1p())
        } else if odds.is_infinite() {
            // Only the first term is left, and t² has overflowed.
            (-self.df * (t.abs() / self.df.sqrt()).ln() - self.ln_beta).exp() * 2.0 / self.df
        } else {
            beta_tail(self.df / 2.0, 0.5, odds, self.ln_beta)
        }
    }

    /// DiDonato and Morris's expansion of Iₓ(a, 1/2) in incomplete gamma functions, at x = e⁻ˢ.
    /// The continued fraction would need ever more terms as a grows.
    fn expansion(&self, s: f64) -> f64 {
        let rate = self.df / 2.0 - 0.25;
        let (u, shrink) = (rate * s, 1.0 / (rate * rate));
        let mut gamma = PI.sqrt() * erfc(u.sqrt());
        let mut edge = u.sqrt() * (-u).exp();
        let (mut sum, mut order) = (gamma, 0.5);
        for coefficient in &SERIES[1..] {
            gamma = (order * (order + 1.0) * gamma + (u + order + 1.0) * edge) * shrink;
            sum += coefficient * gamma;
            edge *= s * s;
            order += 2.0;
        }
        (sum * self.scale).min(1.0)
    }

    /// The t for which [-t, t] holds the probability `level`, which must be between 0 and 1.
    pub fn critical_value(&self, level: f64) -> f64 {
        let ln_density =
            |t: f64| -(self.df + 1.0) / 2.0 * (t * t / self.df).ln_1p() - self.ln_beta - self.df.ln() / 2.0;
        // The tail is convex, so Newton's steps from zero rise to the root and never pass it.
        let mut t = 0.0;
        for _ in 0..200 {
            let step = (self.two_sided(t) - (1.0 - level)) / (2.0 * ln_density(t).exp());
            t += step;
            if step <= 1e-9 * t {
                break;
            }
        }
        t
    }
}

/// The probability that F with these degrees of freedom is at least `statistic`.
pub(crate) fn f_tail(statistic: f64, df_model: f64, df_resid: f64) -> f64 {
    let (a, b) = (df_resid / 2.0, df_model / 2.0);
    beta_tail(a, b, statistic * df_model / df_resid, ln_beta(a, b))
}

/// Iₓ(a, b) at x = 1 / (1 + odds). The odds give both x and 1 − x without cancellation.
fn beta_tail(a: f64, b: f64, odds: f64, ln_beta: f64) -> f64 {
    if odds.is_nan() || ln_beta.is_nan() {
        return f64::NAN;
    }
    let (x, y) = (1.0 / (1.0 + odds), odds / (1.0 + odds));
    let front = (b * y.ln() - a * odds.ln_1p() - ln_beta).exp();
    if a * y >= b * x { front / fraction(a, b, x, y) } else { 1.0 - front / fraction(b, a, y, x) }
}

/// xᵃyᵇ / (B(a, b)·Iₓ(a, b)) as a continued fraction, for x up to the mean, with y = 1 − x.
fn fraction(a: f64, b: f64, x: f64, y: f64) -> f64 {
    let lead = a * y - b * x + 1.0;
    // The last two convergents, kept over the newest denominator.
    let (mut value, mut earlier_top, mut earlier_bottom) = (a * lead / (a + 1.0), 1.0, 0.0);
    for m in 1..10_000 {
        let m = f64::from(m);
        let over = 1.0 / (a + 2.0 * m - 1.0);
        let shared = m * (b - m) * x * over;
        let top = (a + m - 1.0) * (a + b + m - 1.0) * x * shared * over;
        let bottom = m + shared + (a + m) * (lead + m * (1.0 + y)) / (a + 2.0 * m + 1.0);
        let rescale = 1.0 / (bottom + top * earlier_bottom);
        let next = (bottom * value + top * earlier_top) * rescale;
        if (next - value).abs() <= 1e-14 * next {
            return next;
        }
        (value, earlier_top, earlier_bottom) = (next, value * rescale, rescale);
    }
    value
}

fn ln_beta(a: f64, b: f64) -> f64 {
    let (small, large) = (a.min(b), a.max(b));
    if large < 100.0 {
        return lgamma(small) + lgamma(large) - lgamma(small + large);
    }
    // Stirling's series for the difference, since the two large logarithms would cancel.
    let correction = |z: f64| (1.0 / 12.0 - (1.0 / 360.0 - 1.0 / (1260.0 * z * z)) / (z * z)) / z;
    let difference = small * large.ln() + (large + small - 0.5) * (small / large).ln_1p() - small;
    lgamma(small) - difference - (correction(large + small) - correction(large))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_close(got: f64, wanted: f64, tolerance: f64) {
        assert!((got / wanted - 1.0).abs() < tolerance, "{got:e} is not {wanted:e}");
    }

    // The tables are from mpmath at 60 digits.
    #[test]
    fn t_tails_match_exact_values() {
        let exact = [
            (0.3, 3.0, 0.783763292039919),
            (2.5, 7.0, 0.040992218585752895),
            (0.9, 15.0, 0.3823421335009863),
            (0.9, 16.0, 0.38146673708943646),
            (5.2, 16.0, 8.763032866791989e-05),
            (5.3, 16.0, 7.183612415119614e-05),
            (0.001, 26.0, 0.99920974890628),
            (2.0, 26.0, 0.056048187529512995),
            (40.0, 26.0, 6.976113904247168e-25),
            (1000000000.0, 2.0, 1e-18),
            (3.0, 243.0, 0.0029807281721324335),
            (25.0, 243.0, 3.9841813340539647e-69),
            (1.96, 10000000.0, 0.04999581802531419),
            (30.0, 20000000.0, 9.913513440786579e-198),
            (0.5, 1000000000.0, 0.6170750775619942),
            (8.0, 1000000000.0, 1.2441934284454764e-15),
        ];
        exact.into_iter().for_each(|(t, df, tail)| assert_close(StudentT::new(df).two_sided(-t), tail, 1e-12));
        assert_eq!(StudentT::new(5.0).two_sided(0.0), 1.0);
        assert_close(StudentT::new(1.0).two_sided(1e200), 2.0 / PI / 1e200, 1e-12);
    }

    #[test]
    fn critical_values_hold_to_a_billion_degrees_of_freedom() {
        let exact = [
            (0.95, 1.0, 12.706204736174694),
            (0.95, 2.0, 4.302652729749462),
            (0.9, 10.0, 1.8124611228116765),
            (0.999999, 3.0, 130.1545895571102),
            (0.5, 26.0, 0.6840429726828732),
            (0.99, 243.0, 2.596212477011669),
            (0.95, 10000000.0, 1.959964221767205),
            (0.95, 20000000.0, 1.9599641031536224),
            (0.95, 1000000000.0, 1.959963986912325),
        ];
        exact.into_iter().for_each(|(level, df, t)| assert_close(StudentT::new(df).critical_value(level), t, 1e-12));
    }

    #[test]
    fn f_tails_match_exact_values_and_the_square_of_t() {
        let exact = [
            (1.0, 3.0, 26.0, 0.4085099858333001),
            (0.2, 130.0, 50.0, 0.99999999999991),
            (72.25, 2.0, 16.0, 9.753479316274312e-09),
            (1.3, 1000.0, 500.0, 0.0004427211862653139),
            (300.0, 5.0, 1000.0, 4.2124460188617523e-196),
        ];
        exact.into_iter().for_each(|(f, model, resid, tail)| assert_close(f_tail(f, model, resid), tail, 1e-11));
        for df in [1.0, 17.0, 1e3, 1e6, 1e9] {
            for t in [0.01, 0.9, 1.1, 4.0, 20.0] {
                assert_close(f_tail(t * t, 1.0, df), StudentT::new(df).two_sided(t), 1e-10);
            }
        }
    }
}
