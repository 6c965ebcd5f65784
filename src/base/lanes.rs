//! One number or a vector of them, so that arithmetic written once can serve several fits at a time.
//!
//! No operation of a [`Lane`] is fused or reordered, so each has the bits that a lone `f64` would get. Code
//! that is generic over one must be inlined all the way into its dispatch, which is why it
//! uses plain loops.

use std::{
    fmt::Debug,
    ops::{Add, AddAssign, BitAnd, BitOr, Div, Mul, Neg, Not, Sub},
};

use pulp::Simd;

/// The most lanes of any vector.
pub(crate) const MAX_LANES: usize = 8;

pub(crate) trait Lane:
    Copy
    + Debug
    + PartialEq
    + 'static
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Mul<f64, Output = Self>
{
    /// A truth value for each lane.
    type Mask: Copy + BitAnd<Output = Self::Mask> + BitOr<Output = Self::Mask> + Not<Output = Self::Mask>;

    /// `value` in every lane. It takes a vector to make one, as proof that the processor has them.
    fn splat(self, value: f64) -> Self;

    fn get(&self, lane: usize) -> f64;

    fn sqrt(self) -> Self;

    fn abs(self) -> Self;

    fn below(self, other: Self) -> Self::Mask;

    fn at_most(self, other: Self) -> Self::Mask;

    fn is_zero(self) -> Self::Mask;

    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;

    /// The same values, if this type is a single number.
    #[inline(always)]
    fn as_scalars(_: &mut [Self]) -> Option<&mut [f64]> {
        None
    }

    /// This where the mask is true, and zero elsewhere.
    #[inline(always)]
    fn only(self, mask: Self::Mask) -> Self {
        Self::select(mask, self, self.splat(0.0))
    }

    #[inline(always)]
    fn squared(self) -> Self {
        self * self
    }
}

impl Lane for f64 {
    type Mask = bool;

    #[inline(always)]
    fn splat(self, value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn get(&self, _: usize) -> f64 {
        *self
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        self.sqrt()
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.abs()
    }

    #[inline(always)]
    fn below(self, other: Self) -> bool {
        self < other
    }

    #[inline(always)]
    fn at_most(self, other: Self) -> bool {
        self <= other
    }

    #[inline(always)]
    fn is_zero(self) -> bool {
        self == 0.0
    }

    #[inline(always)]
    fn select(mask: bool, yes: Self, no: Self) -> Self {
        if mask { yes } else { no }
    }

    #[inline(always)]
    fn as_scalars(values: &mut [Self]) -> Option<&mut [f64]> {
        Some(values)
    }
}

/// As many f64 as the instruction set `S` takes at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Vector<S: Simd>(S, S::f64s);

#[derive(Clone, Copy)]
pub(crate) struct Mask<S: Simd>(S, S::m64s);

impl<S: Simd> Vector<S> {
    #[inline(always)]
    pub fn from_fn(simd: S, value: impl Fn(usize) -> f64) -> Self {
        let mut vector = simd.splat_f64s(0.0);
        let lanes: &mut [f64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector));
        for (lane, out) in lanes.iter_mut().enumerate() {
            *out = value(lane);
        }
        Self(simd, vector)
    }

    #[inline(always)]
    pub fn new(simd: S, raw: S::f64s) -> Self {
        Self(simd, raw)
    }

    /// As the instruction set's own type.
    #[inline(always)]
    pub fn raw(self) -> S::f64s {
        self.1
    }

    #[inline(always)]
    pub fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    pub fn set(&mut self, lane: usize, value: f64) {
        bytemuck::cast_slice_mut(std::slice::from_mut(&mut self.1))[lane] = value;
    }

    /// The first of `values` in place of this vector's.
    #[inline(always)]
    pub fn with_lanes(self, values: &[f64]) -> Self {
        Self(self.0, S::as_simd_f64s(values).0[0])
    }

    /// self·factor + addend, fused where the processor can.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0, self.0.mul_add_e_f64s(self.1, factor.1, addend.1))
    }

    #[inline(always)]
    pub fn recip(self) -> Self {
        self.splat(1.0) / self
    }

    /// What a NaN gives depends on the processor, as it does for [`Self::min`].
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0, self.0.max_f64s(self.1, other.1))
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self(self.0, self.0.min_f64s(self.1, other.1))
    }

    /// The sum of the lanes, in each.
    #[inline(always)]
    pub fn total(self) -> Self {
        self.splat(self.0.reduce_sum_f64s(self.1))
    }

    /// The greatest of the lanes, in each.
    #[inline(always)]
    pub fn greatest(self) -> Self {
        self.splat(self.0.reduce_max_f64s(self.1))
    }

    /// Combines each lane's bits with those of `other`.
    #[inline(always)]
    pub(super) fn bitwise(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self::from_fn(self.0, |lane| f64::from_bits(combine(self.get(lane).to_bits(), other.get(lane).to_bits())))
    }
}

impl<S: Simd> Mask<S> {
    #[inline(always)]
    pub fn any(self) -> bool {
        self.0.first_true_m64s(self.1) < S::F64_LANES
    }

    #[inline(always)]
    pub fn get(self, lane: usize) -> bool {
        Vector(self.0, self.0.splat_f64s(1.0)).only(self).get(lane) != 0.0
    }
}

impl<S: Simd> PartialEq for Vector<S> {
    fn eq(&self, other: &Self) -> bool {
        (0..S::F64_LANES).all(|lane| self.get(lane) == other.get(lane))
    }
}

macro_rules! operators {
    ($($trait:ident for $type:ident: $method:ident by $instruction:ident,)*) => {$(
        impl<S: Simd> $trait for $type<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$instruction(self.1, other.1))
            }
        }
    )*};
}

operators! {
    Add for Vector: add by add_f64s,
    Sub for Vector: sub by sub_f64s,
    Mul for Vector: mul by mul_f64s,
    Div for Vector: div by div_f64s,
    BitAnd for Mask: bitand by and_m64s,
    BitOr for Mask: bitor by or_m64s,
}

impl<S: Simd> Mul<f64> for Vector<S> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, factor: f64) -> Self {
        self * self.splat(factor)
    }
}

impl<S: Simd> Add<f64> for Vector<S> {
    type Output = Self;

    #[inline(always)]
    fn add(self, addend: f64) -> Self {
        self + self.splat(addend)
    }
}

impl<S: Simd> AddAssign for Vector<S> {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl<S: Simd> Neg for Vector<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(self.0, self.0.neg_f64s(self.1))
    }
}

impl<S: Simd> Not for Mask<S> {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self(self.0, self.0.not_m64s(self.1))
    }
}

impl<S: Simd> Lane for Vector<S> {
    type Mask = Mask<S>;

    #[inline(always)]
    fn splat(self, value: f64) -> Self {
        Self(self.0, self.0.splat_f64s(value))
    }

    #[inline(always)]
    fn get(&self, lane: usize) -> f64 {
        bytemuck::cast_slice(std::slice::from_ref(&self.1))[lane]
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0, self.0.sqrt_f64s(self.1))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(self.0, self.0.abs_f64s(self.1))
    }

    #[inline(always)]
    fn below(self, other: Self) -> Mask<S> {
        Mask(self.0, self.0.less_than_f64s(self.1, other.1))
    }

    #[inline(always)]
    fn at_most(self, other: Self) -> Mask<S> {
        Mask(self.0, self.0.less_than_or_equal_f64s(self.1, other.1))
    }

    #[inline(always)]
    fn is_zero(self) -> Mask<S> {
        Mask(self.0, self.0.equal_f64s(self.1, self.0.splat_f64s(0.0)))
    }

    #[inline(always)]
    fn select(mask: Mask<S>, yes: Self, no: Self) -> Self {
        Self(mask.0, mask.0.select_f64s(mask.1, yes.1, no.1))
    }
}
