//! Tails of Student's t and of F, taken straight from the incomplete beta function so that tiny
//! p-values keep their digits. With infinite degrees of freedom they are the normal and chi-squared tails.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use libm::lgamma;
use pulp::{Arch, Simd, WithSimd};

use super::lanes::{Lane, MAX_LANES, Vector};

/// So many degrees of freedom stand for infinitely many: no tail that f64 can hold differs.
const COUNTLESS: f64 = 1e22;

/// Student's t with the degrees of freedom fixed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StudentT {
    df: f64,
    /// ln B(df/2, 1/2).
    ln_beta: f64,
    /// What multiplies the sum in [`Expansion`].
    scale: f64,
}

/// The power series of (sinh(s/2) / (s/2))^(-1/2), in s².
const SERIES: [f64; 16] = {
    let (mut base, mut series) = ([1.0; 16], [1.0; 16]);
    let mut n = 1;
    while n < 16 {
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

/// Tails that are found together: several vectors, so that one's latency hides another's.
const TOGETHER: usize = 16;

/// Two-sided p-values of many t statistics, which it finds a vector at a time.
#[derive(Default)]
pub(crate) struct Tails {
    found: Vec<f64>,
    waiting: usize,
    /// Of those that wait: their places in `found`, and the arguments of [`Expansion`].
    places: [usize; TOGETHER],
    arguments: [[f64; TOGETHER]; 3],
}

impl Tails {
    pub fn with_capacity(count: usize) -> Self {
        Self { found: Vec::with_capacity(count), ..Self::default() }
    }

    /// Adds [`StudentT::two_sided`] of `t`, or NaN.
    #[inline]
    pub fn push(&mut self, student: Option<&StudentT>, t: f64) {
        let Some(student) = student.filter(|student| student.expands(t)) else {
            return self.found.push(student.map_or(f64::NAN, |student| student.two_sided(t)));
        };
        let (at, [odds, df, scale]) = (self.waiting, &mut self.arguments);
        (self.places[at], odds[at], df[at], scale[at]) =
            (self.found.len(), t * t / student.df, student.df, student.scale);
        self.found.push(f64::NAN);
        self.waiting += 1;
        if self.waiting == TOGETHER {
            self.flush();
        }
    }

    pub fn finish(mut self) -> Vec<f64> {
        self.flush();
        self.found
    }

    fn flush(&mut self) {
        let (places, [odds, df, scale]) = (&self.places[..std::mem::take(&mut self.waiting)], &self.arguments);
        let mut tails = [0.0; TOGETHER];
        Arch::new().dispatch(Expansion { odds, df, scale, tails: &mut tails });
        places.iter().zip(tails).for_each(|(&place, tail)| self.found[place] = tail);
    }
}

/// DiDonato and Morris's (1992) expansion of Iₓ(df/2, 1/2) in incomplete gamma functions, at x = 1 / (1 + odds).
/// The continued fraction would need ever more terms as df grows. The slices hold a whole number of vectors.
struct Expansion<'a> {
    odds: &'a [f64],
    df: &'a [f64],
    scale: &'a [f64],
    tails: &'a mut [f64],
}

impl WithSimd for Expansion<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let one = Vector::new(simd, simd.splat_f64s(1.0));
        for (index, out) in S::as_mut_simd_f64s(self.tails).0.iter_mut().enumerate() {
            let at = index * S::F64_LANES;
            let (s, rate) = (one.with_lanes(&self.odds[at..]).ln_1p(), one.with_lanes(&self.df[at..]) * 0.5 + -0.25);
            // From 800 on the tail underflows.
            let (u, shrink) = ((rate * s).min(one.splat(800.0)), rate.squared().recip());
            // Every term has the factor exp(-u), which comes last.
            let mut edge = u.sqrt();
            let mut gamma = edge.scaled_erfc();
            let (mut sum, mut order) = (gamma, 0.5);
            for &coefficient in &SERIES[1..] {
                gamma = gamma.mul_add(shrink * (order * (order + 1.0)), (u + (order + 1.0)) * edge * shrink);
                sum = gamma.mul_add(one.splat(coefficient), sum);
                (edge, order) = (edge * s.squared(), order + 2.0);
            }
            // A quarter of u is within the exponential's range.
            let half_decay = (u * -0.25).exp().squared();
            let tail = sum * one.with_lanes(&self.scale[at..]) * half_decay * half_decay;
            *out = Vector::select(tail.below(one) & one.splat(0.0).below(u), tail, one).raw();
        }
    }
}

impl StudentT {
    pub fn new(df: f64) -> Self {
        let df = df.clamp(0.0, COUNTLESS);
        let ln_beta = ln_beta(df / 2.0, 0.5);
        Self { df, ln_beta, scale: (-ln_beta).exp() / (df / 2.0 - 0.25).sqrt() }
    }

    /// The probability of a value at least as far from zero as `t`.
    pub fn two_sided(&self, t: f64) -> f64 {
        let odds = t * t / self.df;
        if self.expands(t) {
            let [odds, df, scale, mut tails] = [odds, self.df, self.scale, 0.0].map(|value| [value; MAX_LANES]);
            Arch::new().dispatch(Expansion { odds: &odds, df: &df, scale: &scale, tails: &mut tails });
            tails[0]
        } else if odds.is_infinite() {
            // Only the first term is left, and t² has overflowed.
            (-self.df * (t.abs() / self.df.sqrt()).ln() - self.ln_beta).exp() * 2.0 / self.df
        } else {
            beta_tail(self.df / 2.0, 0.5, odds, self.ln_beta)
        }
    }

    /// Whether [`Expansion`] keeps its digits at `t`.
    #[inline]
    fn expands(&self, t: f64) -> bool {
        self.df >= 16.0 && t * t < 4.5 * self.df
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

pub(crate) fn normal_density(at: f64) -> f64 {
    (-0.5 * at * at).exp() / TAU.sqrt()
}

/// The probability of a standard normal value below this one.
pub(crate) fn normal_below(at: f64) -> f64 {
    libm::erfc(-at * FRAC_1_SQRT_2) / 2.0
}

/// The inverse of [`normal_below`].
pub(crate) fn normal_quantile(probability: f64) -> f64 {
    if probability > 0.5 {
        return -normal_quantile(1.0 - probability);
    }
    // The tail's logarithm is concave, so Newton's steps from below rise to the root and never pass it.
    let mut at = -(-2.0 * (2.0 * probability).ln()).sqrt();
    for _ in 0..50 {
        let tail = normal_below(at);
        let step = (probability / tail).ln() * tail / normal_density(at);
        at += step;
        if !step.abs().gt(&1e-8) {
            break;
        }
    }
    at
}

/// The probability that F with these degrees of freedom is at least `statistic`.
pub(crate) fn f_tail(statistic: f64, df_model: f64, df_resid: f64) -> f64 {
    let df_resid = df_resid.clamp(0.0, COUNTLESS);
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
    use std::f64::consts::PI;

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
    fn tails_found_together_match_the_continued_fraction() {
        let students = [3.0, 16.0, 17.0, 26.0, 100.0, 243.0, 3000.0].map(StudentT::new);
        let cases = || (1..700).flat_map(|step| students.iter().map(move |own| (own, f64::from(step) * 0.053)));
        let mut tails = Tails::default();
        cases().for_each(|(student, t)| tails.push(Some(student), -t));
        tails.push(Some(&StudentT::new(1e6)), 50.0);
        tails.push(None, 1.0);
        let tails = tails.finish();
        for ((student, t), &tail) in cases().zip(&tails) {
            assert_eq!(tail, student.two_sided(t));
            assert_close(tail, f_tail(t * t, 1.0, student.df), 1e-12);
        }
        assert!(matches!(tails[tails.len() - 2..], [0.0, unknown] if unknown.is_nan()));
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
    fn infinite_degrees_of_freedom_give_normal_and_chi_squared_tails() {
        let normal = StudentT::new(f64::INFINITY);
        assert_close(normal.critical_value(0.95), 1.959963984540054, 1e-12);
        for z in [1e-4_f64, 0.3, 1.0, 2.5, 9.0, 30.0] {
            let (tail, half) = (libm::erfc(z / 2.0_f64.sqrt()), z * z / 2.0);
            assert_close(normal.two_sided(z), tail, 1e-12);
            assert_close(f_tail(z * z, 1.0, f64::INFINITY), tail, 1e-11);
            assert_close(f_tail(z * z / 4.0, 4.0, f64::INFINITY), (1.0 + half) * (-half).exp(), 1e-11);
        }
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
