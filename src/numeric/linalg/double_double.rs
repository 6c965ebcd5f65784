//! Double-double numbers, with about 32 digits from a pair of f64, and what they share with f64.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::{
    base::vectors::{add_multiple, dot, vectorised},
    numeric::linalg::tolerances::ROUNDOFF,
};

/// A number in either precision.
pub(crate) trait Real:
    Copy
    + Default
    + From<f64>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// A bound on the relative error of one operation.
    const ROUNDOFF: f64;

    /// The value in f64.
    fn to_f64(self) -> f64;

    fn sqrt(self) -> Self;

    /// Over the shorter of the two.
    fn dot(left: &[Self], right: &[Self]) -> Self;

    fn add_multiple(sum: &mut [Self], factor: Self, values: &[Self]);
}

/// Shorter slices gain less from wide vectors than the call to them costs.
const SHORT: usize = 16;

impl Real for f64 {
    const ROUNDOFF: f64 = ROUNDOFF;

    #[inline]
    fn to_f64(self) -> f64 {
        self
    }

    #[inline]
    fn sqrt(self) -> Self {
        self.sqrt()
    }

    #[inline]
    fn dot(left: &[Self], right: &[Self]) -> Self {
        match left.len() {
            ..SHORT => left.iter().zip(right).map(|(left, right)| left * right).sum(),
            _ => vectorised(
                #[inline(always)]
                || dot(left, right),
            ),
        }
    }

    #[inline]
    fn add_multiple(sum: &mut [Self], factor: Self, values: &[Self]) {
        match sum.len() {
            ..SHORT => add_multiple(sum, factor, values),
            _ => vectorised(
                #[inline(always)]
                || add_multiple(sum, factor, values),
            ),
        }
    }
}

impl Real for DoubleDouble {
    /// The operations are those of Dekker (1971), with errors of a few u² of their operands' sizes.
    const ROUNDOFF: f64 = 4.0 * ROUNDOFF * ROUNDOFF;

    #[inline(always)]
    fn to_f64(self) -> f64 {
        self.high
    }

    fn sqrt(self) -> Self {
        match Self::from(self.high.sqrt()) {
            root if root.high == 0.0 => root,
            root => Self::sum(root.high, (self - root * root).high / (2.0 * root.high)),
        }
    }

    fn dot(left: &[Self], right: &[Self]) -> Self {
        vectorised(
            #[inline(always)]
            || Self::dot_in_lanes(left, right),
        )
    }

    fn add_multiple(sum: &mut [Self], factor: Self, values: &[Self]) {
        vectorised(
            #[inline(always)]
            || {
                for (sum, &value) in sum.iter_mut().zip(values) {
                    *sum = *sum + factor * value;
                }
            },
        );
    }
}

/// The unevaluated sum `high + low`, with `low` below the last bit of `high`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct DoubleDouble {
    pub high: f64,
    pub low: f64,
}

impl DoubleDouble {
    /// `a + b`, exactly: Knuth's TwoSum.
    #[inline(always)]
    pub fn sum(a: f64, b: f64) -> Self {
        let high = a + b;
        let b_part = high - a;
        Self { high, low: (a - (high - b_part)) + (b - b_part) }
    }

    /// Times 2^`power`.
    pub fn scaled(self, power: i32) -> Self {
        Self { high: libm::ldexp(self.high, power), low: libm::ldexp(self.low, power) }
    }

    /// [`Real::dot`], for code that is already compiled for wide vectors.
    #[inline(always)]
    pub fn dot_in_lanes(left: &[Self], right: &[Self]) -> Self {
        // The compiler vectorises these plain loops, and not one of a fixed eight lanes.
        const LANES: usize = 64;
        let mut sums = [Self::default(); LANES];
        for (left, right) in left.chunks(LANES).zip(right.chunks(LANES)) {
            for ((sum, &left), &right) in sums.iter_mut().zip(left).zip(right) {
                *sum = *sum + left * right;
            }
        }
        let mut count = left.len().min(LANES).next_power_of_two();
        while count > 1 {
            count /= 2;
            let (first, second) = sums.split_at_mut(count);
            for (sum, &other) in first.iter_mut().zip(&*second) {
                *sum = *sum + other;
            }
        }
        sums[0]
    }

    /// The dot product of values that are made as they are needed.
    #[inline(always)]
    pub fn dot_of(left: impl IntoIterator<Item = Self>, right: impl IntoIterator<Item = Self>) -> Self {
        let mut sum = Self::default();
        for (left, right) in left.into_iter().zip(right) {
            sum = sum + left * right;
        }
        sum
    }
}

impl From<f64> for DoubleDouble {
    #[inline(always)]
    fn from(high: f64) -> Self {
        Self { high, low: 0.0 }
    }
}

impl Add for DoubleDouble {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        let sum = Self::sum(self.high, other.high);
        Self::sum(sum.high, sum.low + (self.low + other.low))
    }
}

impl Neg for DoubleDouble {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self { high: -self.high, low: -self.low }
    }
}

impl Sub for DoubleDouble {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl Mul for DoubleDouble {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        let high = self.high * other.high;
        let low = self.high.mul_add(other.high, -high) + (self.high * other.low + self.low * other.high);
        Self { high, low }
    }
}

impl Div for DoubleDouble {
    type Output = Self;

    #[inline(always)]
    fn div(self, other: Self) -> Self {
        let high = self.high / other.high;
        Self::sum(high, (self - other * high.into()).high / other.high)
    }
}
