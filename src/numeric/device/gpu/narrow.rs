//! Columns that cross the bus in fewer than 8 bytes a value: f32 and small integers.
//!
//! The values decide the format, not the column's type, so dummies and counts that came as f64 are narrow too.
//! `shaders/widen.wgsl` expands them to 8 bytes without loss.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::job::stride;
use crate::numeric::moments::ColumnMoments;

/// Adding this leaves a small number's nearest integer in the low bits.
const ROUND: f64 = (3_u64 << 51) as f64;

/// How one column of a narrow segment was sent. `shaders/widen.wgsl` describes the fields.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ColumnFormat {
    pub start: u32,
    pub bits: u32,
    pub power: i32,
    pub shift: f32,
}

impl ColumnFormat {
    /// Its own size, in values of 8 bytes.
    pub const VALUES: usize = size_of::<Self>() / 8;

    /// The narrowest format that holds these shifted values exactly. General f64 data is rejected at its first values.
    #[inline(always)]
    pub fn of(values: &[f64], sums: ColumnMoments) -> Self {
        let shift = sums.shift;
        let is_whole = |value: f64| (value + ROUND) - ROUND == value;
        let is_single = |value: f64| f64::from((value + shift) as f32) - shift == value;
        let may_be_whole = values.is_empty() || is_whole(sums.square);
        let bits = if may_be_whole && all(values, |value| is_whole(value) & (value.abs() < 128.0)) {
            8
        } else if may_be_whole && all(values, |value| is_whole(value) & (value.abs() < 32_768.0)) {
            16
        } else if is_single(0.0) && all(values, is_single) {
            32
        } else {
            64
        };
        Self { start: 0, bits, power: 0, shift: shift as f32 }
    }

    /// The format that a column's first few raw values suggest.
    #[inline(always)]
    pub fn guess(values: &[f64]) -> Self {
        let first = &values[..values.len().min(4)];
        let (shift, mut shifted) = (first.iter().copied().find(|value| value.is_finite()).unwrap_or(0.0), [0.0; 4]);
        shifted
            .iter_mut()
            .zip(first)
            .filter(|(_, value)| value.is_finite())
            .for_each(|(out, value)| *out = value - shift);
        Self::of(&shifted, ColumnMoments { shift, ..ColumnMoments::default() })
    }

    /// The room for a column of `rows`, in values of 8 bytes.
    #[inline(always)]
    pub fn values(self, rows: usize) -> usize {
        (rows.next_multiple_of(2) * self.bits as usize).div_ceil(64)
    }

    /// Writes a column of fewer than 64 bits a value, and pads `out` with the encoding of zero.
    #[inline(always)]
    pub fn write(self, values: &[f64], out: &mut [f64]) {
        match self.bits {
            8 => convert(values, cast_slice_mut(out), |value| (value + ROUND).to_bits() as u8),
            16 => convert(values, cast_slice_mut(out), |value| (value + ROUND).to_bits() as u16),
            _ => convert(values, cast_slice_mut(out), |value| (value + f64::from(self.shift)) as f32),
        }
    }
}

/// Whether a narrow segment of so many values is a quarter shorter. Less would not pay for the GPU's extra pass.
#[inline(always)]
pub(super) fn saves_enough(values: usize, columns: usize, rows: usize) -> bool {
    4 * values < 3 * columns * stride(rows)
}

#[inline(always)]
fn all(values: &[f64], holds: impl Fn(f64) -> bool) -> bool {
    for chunk in values.chunks(64) {
        if !chunk.iter().fold(true, |all, &value| all & holds(value)) {
            return false;
        }
    }
    true
}

#[inline(always)]
fn convert<T: Copy>(values: &[f64], out: &mut [T], one: impl Fn(f64) -> T) {
    for (out, &value) in out.iter_mut().zip(values) {
        *out = one(value);
    }
    out[values.len()..].fill(one(0.0));
}
