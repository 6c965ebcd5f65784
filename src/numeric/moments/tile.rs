//! Shifts, weighs and masks a few hundred rows, ready for either device to multiply.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use pulp::Simd;

use super::{ColumnMoments, Counts};
use crate::numeric::{
    batch::{Part, Reader},
    linalg::{
        products::ColumnView,
        tolerances::{TINY, summation_error},
    },
};

/// One cache line, and the widest SIMD vector.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f64; LINE]);
const LINE: usize = 8;

/// Columns of √weight·(value − shift). Rows that are left out, and the padding, are zero.
#[derive(Default)]
pub(crate) struct Tile {
    lines: Vec<CacheLine>,
    /// Lines from one column to the next.
    stride: usize,
    pub rows: usize,
    /// Each row's √weight, padded with zeros; empty where all are 1.
    roots: Vec<f64>,
    pub counts: Counts,
    /// `offset` and `square` hold the weighted sums of value − shift and of its square.
    pub columns: Vec<ColumnMoments>,
}

/// Takes staged columns, which are padded to whole vectors.
pub(crate) trait ColumnVisitor<S: Simd> {
    #[inline(always)]
    fn visit(&mut self, _index: usize, _vectors: &[S::f64s], _sums: ColumnMoments) {}
}

impl<S: Simd> ColumnVisitor<S> for () {}

impl Tile {
    /// Some adjacent columns, and the vectors from one to the next: at least those of the rows.
    #[inline(always)]
    pub fn adjacent<S: Simd>(&self, first: usize, count: usize) -> (&[S::f64s], usize) {
        (
            bytemuck::cast_slice(&self.lines[first * self.stride..][..count * self.stride]),
            self.stride * (LINE / S::F64_LANES),
        )
    }

    /// Some staged columns, padded to whole vectors.
    #[inline(always)]
    pub fn view<S: Simd>(&self, columns: Range<usize>) -> ColumnView<'_> {
        let values = bytemuck::cast_slice(&self.lines[columns.start * self.stride..]);
        ColumnView::contiguous(values, self.stride * LINE, columns.len())
            .on_rows(0..self.rows.next_multiple_of(S::F64_LANES))
    }

    /// Each row's √weight, zero where it is left out and in the padding; `None` where all are 1.
    pub fn roots(&self) -> Option<&[f64]> {
        (!self.roots.is_empty()).then_some(&self.roots)
    }

    /// Stages the terms and the part's targets on `rows`, which `reader` must hold. Each column
    /// prefetches `pace` values of the next rows.
    #[inline(always)]
    pub fn stage<S: Simd>(&mut self, simd: S, reader: &Reader<'_>, part: Part<'_>, rows: Range<usize>, pace: usize) {
        self.stage_columns::<S, true>(simd, reader, part, rows, pace, &mut ());
    }

    /// Like [`Self::stage`], but shows each column to `visitor` while it is in the first cache, and then overwrites it.
    /// The visits start again from the first column if a missing value turns up.
    #[inline(always)]
    pub fn visit<S: Simd>(
        &mut self,
        simd: S,
        reader: &Reader<'_>,
        part: Part<'_>,
        rows: Range<usize>,
        visitor: &mut impl ColumnVisitor<S>,
    ) {
        self.stage_columns::<S, false>(simd, reader, part, rows, 0, visitor);
    }

    #[inline(always)]
    fn stage_columns<S: Simd, const KEEPS: bool>(
        &mut self,
        simd: S,
        reader: &Reader<'_>,
        part: Part<'_>,
        rows: Range<usize>,
        pace: usize,
        visitor: &mut impl ColumnVisitor<S>,
    ) {
        let terms = reader.batch.terms.width();
        let width = terms + part.targets.len();
        self.rows = rows.len();
        // An odd stride spreads the columns over the cache's sets.
        self.stride = self.rows.div_ceil(LINE) | 1;
        let lines = if KEEPS { width * self.stride } else { self.stride };
        if self.lines.len() < lines {
            self.lines.resize(lines, CacheLine::zeroed());
        }
        self.columns.resize(width, ColumnMoments::default());
        let column = |index: usize| match index.checked_sub(terms) {
            None => reader.term(index, rows.start),
            Some(target) => reader.target(part.targets[target], rows.start),
        };

        let fetching = |index: usize| {
            reader.ahead.fetch(pace);
            column(index)
        };

        // Most tiles have no missing value, so the columns are searched for one only after a sum was not finite.
        // The part's targets all miss the same rows, so only the first is searched.
        let end = width.min(terms + 1);
        let mut searched = if part.gaps { terms..end } else { end..end };
        loop {
            let weights = reader.weights(rows.start);
            let samples = self.find_roots(simd, weights, searched.clone().map(column));
            let complete = match self.roots.is_empty() {
                true => self.shift_columns::<S, false, KEEPS>(simd, terms, samples, fetching, visitor),
                false => self.shift_columns::<S, true, KEEPS>(simd, terms, samples, fetching, visitor),
            };
            if complete || searched == (0..end) {
                return;
            }
            searched = 0..end;
        }
    }

    /// Fills `roots` and the counts. Returns three usable rows, far apart, if there are any.
    #[inline(always)]
    fn find_roots<'a, S: Simd>(
        &mut self,
        simd: S,
        weights: Option<&[f64]>,
        searched: impl ExactSizeIterator<Item = &'a [f64]>,
    ) -> Option<[usize; 3]> {
        let rows = self.rows;
        self.roots.clear();
        self.counts = Counts { rows, weight: rows as f64, ..Counts::default() };
        if weights.is_none() && searched.len() == 0 {
            return (rows > 0).then(|| [0, rows / 2, rows - 1]);
        }
        self.roots.resize(rows.next_multiple_of(LINE), 0.0);
        let roots = &mut self.roots[..rows];
        match weights {
            Some(weights) => roots.copy_from_slice(&weights[..rows]),
            None => roots.fill(1.0),
        }
        for values in searched {
            for (root, value) in roots.iter_mut().zip(values) {
                *root = if value.is_finite() { *root } else { 0.0 };
            }
        }
        let (mut count, mut negative) = (0, 0);
        for root in roots.iter_mut() {
            *root = if root.is_finite() { *root } else { 0.0 };
            count += usize::from(*root != 0.0);
            negative += usize::from(*root < 0.0);
        }
        self.counts = Counts { rows: count, weight: count as f64, log_weight: 0.0, negative_weight: negative > 0 };
        if weights.is_some() {
            self.counts.log_weight = sum_of_logs(&self.roots);
            let mut total = simd.splat_f64s(0.0);
            for root in S::as_mut_simd_f64s(&mut self.roots).0 {
                let weight = simd.abs_f64s(*root);
                total = simd.add_f64s(total, weight);
                *root = simd.sqrt_f64s(weight);
            }
            self.counts.weight = simd.reduce_sum_f64s(total);
        }
        let usable = |row: &usize| self.roots[*row] > 0.0;
        let (first, last) = ((0..rows).find(usable)?, (0..rows).rfind(usable)?);
        Some([first, (first.midpoint(last)..rows).find(usable)?, last])
    }

    /// Writes every column and its sums, and tells whether they are all finite.
    #[inline(always)]
    fn shift_columns<'a, S: Simd, const WEIGHTED: bool, const KEEPS: bool>(
        &mut self,
        simd: S,
        terms: usize,
        samples: Option<[usize; 3]>,
        column: impl Fn(usize) -> &'a [f64],
        visitor: &mut impl ColumnVisitor<S>,
    ) -> bool {
        let summation_error = summation_error(self.rows / S::F64_LANES, terms);
        let roots = S::as_simd_f64s(&self.roots).0;
        let mut complete = true;
        for (index, sums) in self.columns.iter_mut().enumerate() {
            let values = column(index);
            // A median of three costs no pass over the rows, ignores an outlier, and leaves
            // integers and constants exact. A shift far from the mean raises `square`, and so `error`.
            let shift = samples.map_or(0.0, |[a, b, c]| median(values[a], values[b], values[c]));
            let out = &mut self.lines[if KEEPS { index * self.stride } else { 0 }..][..self.stride];
            let (sum, mut square) =
                shift_column::<S, WEIGHTED>(simd, values, self.rows, shift, roots, bytemuck::cast_slice_mut(out));
            complete &= square.is_finite();
            if square < TINY {
                let staged = &bytemuck::cast_slice::<_, f64>(out)[..self.rows];
                if staged.iter().any(|&value| value != 0.0) || (shift != 0.0 && shift * shift < TINY) {
                    square = f64::NAN;
                }
            }
            *sums = ColumnMoments { shift, offset: sum, square, error: summation_error * square };
            visitor.visit(index, &bytemuck::cast_slice(out)[..self.rows.div_ceil(S::F64_LANES)], *sums);
        }
        complete
    }
}

/// Σ ln|w| over the weights that are not zero, of which there are whole lines and at most 8,000.
/// One logarithm serves: exponents are added, and mantissas multiplied.
#[inline(always)]
fn sum_of_logs(weights: &[f64]) -> f64 {
    // Makes subnormal weights normal. Those that it makes infinite are out of range anyway.
    const LIFT: i64 = 64;
    const ONE: u64 = 1.0_f64.to_bits();
    let split =
        |value: f64| ((value.to_bits() >> 52) as i64 - 1023, f64::from_bits(value.to_bits() & ((1 << 52) - 1) | ONE));
    let (mut exponents, mut products) = ([0; LINE], [1.0; LINE]);
    for line in weights.as_chunks::<LINE>().0 {
        for lane in 0..LINE {
            let (exponent, mantissa) =
                split(if line[lane] == 0.0 { 1.0 } else { line[lane].abs() } * (1_u128 << LIFT) as f64);
            exponents[lane] += exponent - LIFT;
            products[lane] *= mantissa;
        }
    }
    let lanes = products.map(split);
    let exponent = exponents.iter().sum::<i64>() + lanes.iter().map(|lane| lane.0).sum::<i64>();
    exponent as f64 * std::f64::consts::LN_2 + lanes.iter().map(|lane| lane.1).product::<f64>().ln()
}

/// Whether a sum of squares about `shift` shows that no value was missing, and that none was lost to underflow.
#[inline(always)]
pub(super) fn is_in_range(shift: f64, square: f64) -> bool {
    // Values that differ from a shift of this size do so by enough to square, so a sum of zero means a constant.
    (TINY..f64::INFINITY).contains(&square) | ((square == 0.0) & (shift * shift >= TINY))
}

#[inline(always)]
pub(crate) fn median(a: f64, b: f64, c: f64) -> f64 {
    // Plain comparisons become single instructions; `f64::min` must also care for NaN.
    let low = if a < b { a } else { b };
    let high = if a > b { a } else { b };
    let upper = if high < c { high } else { c };
    if low > upper { low } else { upper }
}

/// Stages the first `rows` of `values`. Returns the weighted sums of value − shift and its square.
#[inline(always)]
fn shift_column<S: Simd, const WEIGHTED: bool>(
    simd: S,
    values: &[f64],
    rows: usize,
    shift: f64,
    roots: &[S::f64s],
    out: &mut [S::f64s],
) -> (f64, f64) {
    let (zero, shift) = (simd.splat_f64s(0.0), simd.splat_f64s(shift));
    let (mut sum, mut square) = (zero, zero);
    let mut put = |at: usize, mut value: S::f64s| {
        if WEIGHTED {
            let root = roots[at];
            value = simd.select_f64s(simd.greater_than_f64s(root, zero), simd.mul_f64s(value, root), zero);
            sum = simd.mul_add_e_f64s(value, root, sum);
        } else {
            sum = simd.add_f64s(sum, value);
        }
        square = simd.mul_add_e_f64s(value, value, square);
        out[at] = value;
    };
    let whole = rows / S::F64_LANES;
    for (at, &vector) in S::as_simd_f64s(values).0[..whole].iter().enumerate() {
        put(at, simd.sub_f64s(vector, shift));
    }
    if rows > whole * S::F64_LANES {
        put(whole, last_vector(simd, values, rows, shift));
    }
    (simd.reduce_sum_f64s(sum), simd.reduce_sum_f64s(square))
}

/// Those of the first `rows` of `values` that fill no whole vector, less `shift` and padded with zeros.
#[inline(always)]
pub(super) fn last_vector<S: Simd>(simd: S, values: &[f64], rows: usize, shift: S::f64s) -> S::f64s {
    let (vectors, tail) = S::as_simd_f64s(values);
    // Reading on into the next group's rows is cheaper than a partial load.
    let last = match vectors.get(rows / S::F64_LANES) {
        Some(&vector) => vector,
        // pulp's own partial load reads the wrong half of a pair of AVX2 vectors.
        None => {
            let mut padded = [simd.splat_f64s(0.0)];
            for (lane, out) in bytemuck::cast_slice_mut(&mut padded).iter_mut().enumerate() {
                *out = tail.get(lane).copied().unwrap_or(0.0);
            }
            padded[0]
        }
    };
    let inside = simd.mask_between_m64s(0, (rows % S::F64_LANES) as u64).mask();
    simd.select_f64s(inside, simd.sub_f64s(last, shift), simd.splat_f64s(0.0))
}
