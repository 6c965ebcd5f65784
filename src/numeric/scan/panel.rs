//! Whole columns of one group, and their dot products.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use pulp::{Arch, Simd, WithSimd};

use crate::{base::vectors::compiled_for, numeric::linalg::tolerances::ROUNDOFF};

/// Columns are padded with zeros to a multiple of this.
pub(super) const LINE: usize = 16;

/// Rows in one running sum. Four columns of them leave half of the first cache free.
pub(super) const SEGMENT: usize = 512;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f64; LINE]);

/// Padded columns of one length.
#[derive(Default)]
pub(super) struct Panel {
    lines: Vec<Line>,
    stride: usize,
}

impl Panel {
    pub fn new(rows: usize, columns: usize) -> Self {
        let stride = rows.div_ceil(LINE).max(1);
        Self { lines: bytemuck::zeroed_vec(stride * columns), stride }
    }

    /// Makes it zeros of another shape.
    pub fn reset(&mut self, rows: usize, columns: usize) {
        self.stride = rows.div_ceil(LINE).max(1);
        self.lines.clear();
        self.lines.resize(self.stride * columns, Line::zeroed());
    }

    /// The length of a column with its padding.
    pub fn height(&self) -> usize {
        self.stride * LINE
    }

    #[inline]
    pub fn column(&self, column: usize) -> &[f64] {
        bytemuck::cast_slice(&self.lines[column * self.stride..][..self.stride])
    }

    #[inline]
    pub fn column_mut(&mut self, column: usize) -> &mut [f64] {
        bytemuck::cast_slice_mut(&mut self.lines[column * self.stride..][..self.stride])
    }

    /// All columns, one after another.
    pub fn values_mut(&mut self) -> &mut [f64] {
        bytemuck::cast_slice_mut(&mut self.lines)
    }
}

/// What a product of two columns of so many rows may lose, relative to their lengths.
pub(super) fn product_error(rows: usize) -> f64 {
    ROUNDOFF * (12.0 + (rows as f64 / SEGMENT as f64).sqrt())
}

/// Some padded columns: their number, and each by its place.
pub(super) type Side<'a, 'b> = (usize, &'a dyn Fn(usize) -> &'b [f64]);

/// The product of each left column with each right one, left by left.
///
/// A product has the same bits whichever others are formed with it. So a pair that passes a screen
/// gets the very p-value that it has in a full scan.
pub(super) fn products(left: Side<'_, '_>, right: Side<'_, '_>, out: &mut Vec<f64>) {
    out.clear();
    out.resize(left.0 * right.0, 0.0);
    if !out.is_empty() {
        Arch::new().dispatch(Products { left, right, out });
    }
}

struct Products<'a, 'b, 'c> {
    left: Side<'a, 'b>,
    right: Side<'a, 'c>,
    out: &'a mut [f64],
}

impl WithSimd for Products<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (lefts, rights, height) = (self.left.0, self.right.0, (self.left.1)(0).len());
        for start in (0..height).step_by(SEGMENT) {
            let (rows, mut j) = (start..height.min(start + SEGMENT), 0);
            while j < rights {
                // Tiles of even widths keep more sums under way than a narrow last one.
                let (width, mut i) = ((rights - j).div_ceil((rights - j).div_ceil(4)), 0);
                while i < lefts {
                    let depth = if lefts - i >= 3 { 3 } else { 1 };
                    match (depth, width) {
                        (3, 4) => self.tile::<S, 3, 4>(simd, i, j, &rows),
                        (3, 3) => self.tile::<S, 3, 3>(simd, i, j, &rows),
                        (3, 2) => self.tile::<S, 3, 2>(simd, i, j, &rows),
                        (3, _) => self.tile::<S, 3, 1>(simd, i, j, &rows),
                        (_, 4) => self.tile::<S, 1, 4>(simd, i, j, &rows),
                        (_, 3) => self.tile::<S, 1, 3>(simd, i, j, &rows),
                        (_, 2) => self.tile::<S, 1, 2>(simd, i, j, &rows),
                        _ => self.tile::<S, 1, 1>(simd, i, j, &rows),
                    }
                    i += depth;
                }
                j += width;
            }
        }
    }
}

impl Products<'_, '_, '_> {
    /// As a function of its own, it gets all the registers.
    #[inline(never)]
    fn tile<S: Simd, const I: usize, const J: usize>(
        &mut self,
        simd: S,
        i: usize,
        j: usize,
        rows: &std::ops::Range<usize>,
    ) {
        let lefts: [&[S::f64s]; I] = from_fn(|a| S::as_simd_f64s(&(self.left.1)(i + a)[rows.clone()]).0);
        let rights: [&[S::f64s]; J] = from_fn(|b| S::as_simd_f64s(&(self.right.1)(j + b)[rows.clone()]).0);
        let (stride, length) = (self.right.0, rows.len() / S::F64_LANES);
        let out = &mut self.out[i * stride + j..];
        compiled_for(
            simd,
            #[inline(always)]
            move || {
                let mut sums = [[simd.splat_f64s(0.0); J]; I];
                for at in 0..length {
                    // SAFETY: each column was cut to `rows`, which make `length` vectors.
                    let value = |column: &[S::f64s]| unsafe { *column.get_unchecked(at) };
                    let left: [S::f64s; I] = from_fn(|a| value(lefts[a]));
                    for b in 0..J {
                        let right = value(rights[b]);
                        for a in 0..I {
                            sums[a][b] = simd.mul_add_e_f64s(left[a], right, sums[a][b]);
                        }
                    }
                }
                for a in 0..I {
                    for b in 0..J {
                        out[a * stride + b] += simd.reduce_sum_f64s(sums[a][b]);
                    }
                }
            },
        );
    }
}

/// Replaces each value of a padded column with `change` of it and its partner, and returns the sum of their squares.
#[inline(always)]
pub(super) fn rewrite(values: &mut [f64], partners: &[f64], change: impl Fn(f64, f64) -> f64) -> f64 {
    let mut total = 0.0;
    for (values, partners) in values.chunks_mut(4 * SEGMENT).zip(partners.chunks(4 * SEGMENT)) {
        let mut sums = [0.0; LINE];
        for (line, partners) in values.as_chunks_mut::<LINE>().0.iter_mut().zip(partners.as_chunks::<LINE>().0) {
            let mut changed = [0.0; LINE];
            for lane in 0..LINE {
                changed[lane] = change(line[lane], partners[lane]);
                sums[lane] += changed[lane] * changed[lane];
            }
            *line = changed;
        }
        total += sums.iter().sum::<f64>();
    }
    total
}
