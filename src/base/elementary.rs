//! Exponentials, logarithms and their kin, a vector at a time and to about two roundings. No lane's
//! result depends on its neighbours.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E};

use pulp::Simd;

use super::{
    gamma::BERNOULLI,
    lanes::{Lane, Vector},
};

/// An exponent beyond this counts as this, so that a product of two exponentials is never infinite or subnormal.
pub(crate) const REACH: f64 = 300.0;

/// From here on Stirling's series have all their digits.
const LARGE: usize = 12;

/// (1 + 2x)·√π·exp(x²)·erfc(x) for x up to 30, in powers of (x - 3.75) / (x + 3.75): a Chebyshev fit that is off by 2e-16.
#[rustfmt::skip]
pub(crate) const SCALED_ERFC: [f64; 22] = [
    2.193434028072724, -0.24856998901624563, 0.0063549834842566615, 0.14583172197660674, -0.1928499449708326,
    0.16360514950278648, -0.10403134040249103, 0.050270827719551575, -0.017275361990851987, 0.003111766827868511,
    0.0005205913074077964, -0.0005142903908092244, 9.155391228527736e-05, 3.969482217478082e-05,
    -2.0298819557840556e-05, -1.7693076649244492e-06, 3.1154262643762684e-06, -4.200199116724432e-08,
    -4.523245161825487e-07, -4.381496259767105e-09, 5.195215757984657e-08, 8.99054895200231e-09,
];

/// The power series of atanh(z) / z in z², and of exp.
const ATANH: [f64; 11] = {
    let (mut series, mut n) = ([1.0; 11], 1);
    while n < 11 {
        (series[n], n) = (1.0 / (2 * n + 1) as f64, n + 1);
    }
    series
};
const EXP: [f64; 14] = {
    let (mut series, mut n) = ([1.0; 14], 1);
    while n < 14 {
        (series[n], n) = (series[n - 1] / n as f64, n + 1);
    }
    series
};

/// The power series of sin(x) / x in x².
const SINE: [f64; 11] = {
    let (mut series, mut n) = ([1.0; 11], 1);
    while n < 11 {
        (series[n], n) = (-series[n - 1] / (2 * n * (2 * n + 1)) as f64, n + 1);
    }
    series
};

/// π in three parts, of which the first two have exact multiples for angles up to [`MAX_ANGLE`] (Cody and Waite 1980).
const PI_PARTS: [f64; 3] = [3.141_592_653_468_251_2, 1.215_420_101_260_793_2e-10, 4.044_532_497_591_901e-21];
pub(crate) const MAX_ANGLE: f64 = 1e6;

/// Adding this rounds to a whole number, which it leaves in the lowest bits.
const ROUNDING: f64 = (3_u64 << 51) as f64;

/// ln 2 in two parts, of which the first has exact multiples.
const LN_2_PARTS: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];

impl<S: Simd> Vector<S> {
    /// Each four powers are summed apart, which shortens the wait for the result.
    #[inline(always)]
    fn polynomial(self, coefficients: &[f64]) -> Self {
        let (square, (fours, rest)) = (self * self, coefficients.as_chunks::<4>());
        let mut sum = self.splat(rest.last().copied().unwrap_or(0.0));
        for &coefficient in rest.iter().rev().skip(1) {
            sum = sum.mul_add(self, self.splat(coefficient));
        }
        for (index, &[a, b, c, d]) in fours.iter().rev().enumerate() {
            let own =
                self.mul_add(self.splat(d), self.splat(c)).mul_add(square, self.mul_add(self.splat(b), self.splat(a)));
            sum = if index == 0 && rest.is_empty() { own } else { sum.mul_add(square * square, own) };
        }
        sum
    }

    /// Splits the exponential as 2ᵏ·(1 + f), and returns 2ᵏ and the fraction f.
    #[inline(always)]
    fn exp_parts(self) -> (Self, Self) {
        let (x, bias) = (self.max(self.splat(-REACH)).min(self.splat(REACH)), self.splat(ROUNDING + 1023.0));
        let rounded = x.mul_add(x.splat(LOG2_E), bias);
        let whole = rounded - bias;
        let rest = whole.mul_add(x.splat(-LN_2_PARTS[1]), whole.mul_add(x.splat(-LN_2_PARTS[0]), x));
        (rounded.bitwise(x, |bits, _| bits << 52), (rest * rest).mul_add(rest.polynomial(&EXP[2..]), rest))
    }

    #[inline(always)]
    pub fn exp(self) -> Self {
        let (power, excess) = self.exp_parts();
        power.mul_add(excess, power)
    }

    /// The exponential, and the same less one.
    #[inline(always)]
    pub fn exp_and_m1(self) -> (Self, Self) {
        let (power, excess) = self.exp_parts();
        (power.mul_add(excess, power), power.mul_add(excess, power + -1.0))
    }

    /// sin(self + π·`half_turns`), which with a half is the cosine.
    #[inline(always)]
    pub fn sine(self, half_turns: f64) -> Self {
        let rounded = self * FRAC_1_PI + half_turns + ROUNDING;
        let (multiple, mut rest) = (rounded + -ROUNDING + -half_turns, self);
        for part in PI_PARTS {
            rest = rest - multiple * part;
        }
        (rest * rest.squared().polynomial(&SINE)).bitwise(rounded, |bits, whole| bits ^ (whole << 63))
    }

    /// With self / other = 2ⁿ·(1 + z) / (1 - z), these are n, z and 2·(atanh z - z).
    #[inline(always)]
    fn ratio_parts(self, other: Self, difference: Self) -> [Self; 3] {
        let exponent = self.bitwise(other, |a, b| a.wrapping_sub(b).wrapping_add(1 << 51) & (u64::MAX << 52));
        let scaled = other.bitwise(exponent, u64::wrapping_add);
        let whole = exponent.bitwise(self, |bits, _| ((bits >> 52) ^ 2048) | ROUNDING.to_bits()) + -(ROUNDING + 2048.0);
        let z = Self::select(whole.is_zero(), difference, self - scaled) / (self + scaled);
        let square = z * z;
        [whole, z, (z + z) * square * square.polynomial(&ATANH[1..])]
    }

    /// ln(self / other), for normal numbers above zero.
    #[inline(always)]
    pub fn ln_over(self, other: Self) -> Self {
        let [whole, z, tail] = self.ratio_parts(other, self - other);
        whole.mul_add(z.splat(LN_2), z + z + tail)
    }

    /// ln(1 + self), with all its digits also near zero.
    #[inline(always)]
    pub fn ln_1p(self) -> Self {
        let [whole, z, tail] = (self + 1.0).ratio_parts(self.splat(1.0), self);
        whole.mul_add(z.splat(LN_2), z + z + tail)
    }

    /// √π·exp(x²)·erfc(x), for x from 0 to 30.
    #[inline(always)]
    pub fn scaled_erfc(self) -> Self {
        ((self + -3.75) / (self + 3.75)).polynomial(&SCALED_ERFC) / (self * 2.0 + 1.0)
    }

    /// a·ln(a / b) - (a - b), of which every deviance is made, with `self` as a. It keeps its digits
    /// where the two are close, if their `difference` does. Only a may be zero.
    #[inline(always)]
    pub fn divergence(self, other: Self, difference: Self) -> Self {
        let [whole, z, tail] = self.ratio_parts(other, difference);
        let far = self * whole.mul_add(z.splat(LN_2), z + z + tail) - difference;
        Self::select(self.is_zero(), other, Self::select(whole.is_zero(), self.mul_add(tail, z * difference), far))
    }

    /// Mills's ratio: the normal distribution's upper tail over its density, for arguments from zero up.
    #[inline(always)]
    pub fn mills(self) -> Self {
        let x = self * FRAC_1_SQRT_2;
        let near = x.scaled_erfc() * FRAC_1_SQRT_2;
        let is_far = x.splat(30.0).below(x);
        if !is_far.any() {
            return near;
        }
        let far = self.squared().recip().polynomial(&[1.0, -1.0, 3.0, -15.0, 105.0, -945.0, 10395.0]) / self;
        Self::select(is_far, far, near)
    }

    /// What the first terms of their series leave of the digamma and trigamma functions: ln x - 1/2x - ψ(x),
    /// and ψ′(x) - 1/x - 1/2x². It takes the reciprocal too, which callers have.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn stirling_rests(self, reciprocal: Self) -> [Self; 2] {
        const OVER_ORDER: [f64; BERNOULLI.len()] = {
            let (mut series, mut index) = (BERNOULLI, 0);
            while index < series.len() {
                series[index] /= (2 * index + 2) as f64;
                index += 1;
            }
            series
        };
        let (large, zero) = (self.splat(LARGE as f64), self.splat(0.0));
        let (is_small, mut over, mut rests) = (self.below(large), reciprocal, [zero; 2]);
        if is_small.any() {
            // The sums of 1 / (x + j) and of its square come from the product of the x + j and its derivatives.
            let x = self.min(large);
            let (mut product, mut slope, mut half_bend) = (x, x.splat(1.0), zero);
            for step in 1..LARGE {
                let factor = x + step as f64;
                half_bend = half_bend.mul_add(factor, slope);
                (product, slope) = (product * factor, slope.mul_add(factor, product));
            }
            let (shifted, both) = (x + large, (product * (x + large)).recip());
            let (own, sum) = (both * product, slope * both * shifted);
            let squares = sum * sum - half_bend * both * shifted * 2.0;
            rests[0] = (sum + (own - reciprocal) * 0.5 - shifted.ln_over(x)).only(is_small);
            rests[1] = (squares + (own - reciprocal) * ((own + reciprocal) * 0.5 + 1.0)).only(is_small);
            over = Self::select(is_small, own, over);
        }
        let square = over * over;
        [
            square.mul_add(square.polynomial(&OVER_ORDER), rests[0]),
            (square * over).mul_add(square.polynomial(&BERNOULLI), rests[1]),
        ]
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::PI;

    use super::*;
    use crate::base::{
        gamma::{digamma, trigamma},
        vectors::scattered,
    };

    #[test]
    fn each_function_matches_its_scalar_form() {
        let lone = |value: f64| Vector::from_fn(pulp::Scalar::new(), |_| value);
        let close = |found: Vector<_>, exact: f64, error: f64| {
            assert!((found.get(0) - exact).abs() <= error, "{} is not {exact}", found.get(0));
        };
        for index in 1..4000 {
            let x = (2.0 * scattered(index) - 1.0) * [REACH, 20.0, 1.0, 1e-9][index % 4];
            let (size, power) = (x.abs(), x.exp());
            close(lone(x).exp(), power, 5e-16 * power);
            close(lone(x).exp_and_m1().1, x.exp_m1(), 1e-15 * x.exp_m1().abs());
            close(lone(power).ln_over(lone(1.0)), power.ln(), 1e-15 * size);
            let exact = if size < 1e-8 { x * x * (0.5 + x / 6.0) } else { x.exp_m1() - x };
            close(lone(1.0).divergence(lone(power), lone(-x.exp_m1())), exact, 4e-15 * exact + 4e-16 * size.min(1.0));
            if size < 30.0 {
                let exact = (PI / 2.0).sqrt() * libm::erfc(size * FRAC_1_SQRT_2) * (x * x / 2.0).exp();
                close(lone(size).mills(), exact, 4e-16 * (4.0 + x * x) * exact);
            }
            let (rests, over) = (lone(size).stirling_rests(lone(1.0 / size)), 1.0 / size);
            close(rests[0], size.ln() - over / 2.0 - digamma(size), 4e-15 * (1.0 + over));
            // This one is a difference from the square of a sum of reciprocals, and serves only as a curvature.
            close(rests[1], trigamma(size) - over - over * over / 2.0, 4e-15 * (2.0 + over).powi(2));
        }
        close(lone(0.0).divergence(lone(3.0), lone(-3.0)), 3.0, 0.0);
        close(lone(100.0).mills(), 0.009_999_000_299_850_105, 1e-17);
    }
}
