//! Dot products and linear combinations of columns, on one thread, a block of columns at a time in registers.
//!
//! A dot product has the same bits whichever others are formed with it. So a pair that passes a scan's screen gets the
//! very p-value that it has in a full scan.

use std::{array::from_fn, ops::Range};

use pulp::{Arch, Simd, WithSimd};

use super::{
    prefetch::{Ahead, prefetch},
    tolerances::ROUNDOFF,
};
use crate::base::vectors::compiled_for;

/// The rows in one running sum. A block's columns of this length stay in the L1 cache.
pub(crate) const SEGMENT: usize = 512;

/// Borrowed columns of one length.
#[derive(Clone, Copy)]
pub(crate) struct ColumnView<'a> {
    storage: Storage<'a>,
    first_row: usize,
    pub rows: usize,
    pub count: usize,
}

#[derive(Clone, Copy)]
enum Storage<'a> {
    Strided(&'a [f64], usize),
    Vectors(&'a [Vec<f64>]),
    Function(&'a (dyn Fn(usize) -> &'a [f64] + Sync)),
}

impl<'a> ColumnView<'a> {
    /// `count` columns of `rows` values, one after another.
    #[inline(always)]
    pub fn contiguous(values: &'a [f64], rows: usize, count: usize) -> Self {
        Self { storage: Storage::Strided(values, rows), first_row: 0, rows, count }
    }

    #[inline(always)]
    pub fn single(values: &'a [f64]) -> Self {
        Self::contiguous(values, values.len(), 1)
    }

    pub fn of(columns: &'a [Vec<f64>]) -> Self {
        let rows = columns.first().map_or(0, Vec::len);
        Self { storage: Storage::Vectors(columns), first_row: 0, rows, count: columns.len() }
    }

    /// The columns `column(0)` to `column(count - 1)`.
    pub fn from_fn(count: usize, column: &'a (dyn Fn(usize) -> &'a [f64] + Sync)) -> Self {
        let rows = if count == 0 { 0 } else { column(0).len() };
        Self { storage: Storage::Function(column), first_row: 0, rows, count }
    }

    /// The same columns on some of their rows.
    #[inline(always)]
    pub fn on_rows(self, rows: Range<usize>) -> Self {
        Self { first_row: self.first_row + rows.start, rows: rows.len(), ..self }
    }

    #[inline(always)]
    pub fn column(&self, index: usize) -> &'a [f64] {
        let values = match self.storage {
            Storage::Strided(values, stride) => &values[index * stride..],
            Storage::Vectors(columns) => &columns[index],
            Storage::Function(column) => column(index),
        };
        &values[self.first_row..][..self.rows]
    }

    /// The addresses of `N` columns from `first` on, each of which is followed by `rows` values. The column `last`
    /// stands in for any later ones.
    #[inline(always)]
    fn addresses<const N: usize>(&self, first: usize, last: usize) -> [*const f64; N] {
        let mut addresses = [std::ptr::null(); N];
        if let Storage::Strided(values, stride) = self.storage {
            // One check of the bounds covers all the columns.
            let start = values[self.first_row..][..last * stride + self.rows].as_ptr();
            for (at, address) in addresses.iter_mut().enumerate() {
                *address = start.wrapping_add((first + at).min(last) * stride);
            }
        } else {
            self.look_up(first, last, &mut addresses);
        }
        addresses
    }

    #[inline(never)]
    fn look_up(&self, first: usize, last: usize, addresses: &mut [*const f64]) {
        addresses.iter_mut().zip(first..).for_each(|(address, index)| *address = self.column(index.min(last)).as_ptr());
    }
}

/// The error of an entry of [`dot_products`], relative to the product of its columns' lengths: 12u for the sums
/// within a segment, and √n·u for adding n segments (Higham and Mary 2019, the probabilistic bound).
pub(crate) fn dot_product_error(rows: usize) -> f64 {
    ROUNDOFF * (12.0 + (rows as f64 / SEGMENT as f64).sqrt())
}

/// Makes `out` the matrix AᵀB, by column: aᵢ·bⱼ is at `j * a.count + i`. Any rows of B beyond A's are ignored.
pub(crate) fn dot_products(a: ColumnView<'_>, b: ColumnView<'_>, out: &mut Vec<f64>) {
    out.clear();
    out.resize(a.count * b.count, 0.0);
    for start in (0..if out.is_empty() { 0 } else { a.rows }).step_by(SEGMENT) {
        let rows = start..a.rows.min(start + SEGMENT);
        add_dot_products(a.on_rows(rows.clone()), b.on_rows(rows), Entries::All, out);
    }
}

/// Adds some entries of AᵀB to `out`, each from a single running sum.
pub(super) fn add_dot_products(a: ColumnView<'_>, b: ColumnView<'_>, entries: Entries, out: &mut [f64]) {
    Arch::new().dispatch(DotProducts { a, b, entries, out, accumulates: true, ahead: &Ahead::default(), pace: 0 });
}

/// Which of the products aᵢ·bⱼ to form.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entries {
    All,
    /// i ≤ j.
    UpperTriangle,
    /// i < j.
    AboveDiagonal,
}

/// The side of the largest square block whose sums and operands all stay in registers.
pub(crate) const fn block_side<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 5 } else { 3 }
}

/// The kernel of AᵀB, for callers that have already chosen their vector instructions.
pub(crate) struct DotProducts<'k, 'a, 'b, 'c> {
    pub a: ColumnView<'a>,
    pub b: ColumnView<'b>,
    pub entries: Entries,
    /// aᵢ·bⱼ goes to `j * a.count + i`.
    pub out: &'k mut [f64],
    /// Whether the products are added to `out`. Otherwise they replace it.
    pub accumulates: bool,
    /// Each block prefetches `pace` of these values, which should be no more than a column's.
    pub ahead: &'k Ahead<'c>,
    pub pace: usize,
}

impl WithSimd for DotProducts<'_, '_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        assert_eq!(self.a.rows, self.b.rows);
        // Two blocks of even widths keep more sums in flight than a full one and a single column.
        let next_width = |left: usize, side: usize| if left == side + 1 { left / 2 } else { left.min(side) };
        let (side, mut j) = (block_side::<S>(), 0);
        while j < self.b.count {
            let columns = next_width(self.b.count - j, if self.entries == Entries::All { side.max(4) } else { side });
            // The columns of A before `end` meet all of these columns of B.
            let end = self.partners(j);
            let mut i = 0;
            while i < end {
                let width = next_width(end - i, if columns <= 2 { 5 } else { side });
                match width {
                    1 => self.rectangle::<S, 1>(simd, i, j, columns),
                    2 => self.rectangle::<S, 2>(simd, i, j, columns),
                    3 => self.rectangle::<S, 3>(simd, i, j, columns),
                    4 => self.rectangle::<S, 4>(simd, i, j, columns),
                    _ => self.rectangle::<S, 5>(simd, i, j, columns),
                }
                i += width;
            }
            match if end < self.a.count { columns } else { 0 } {
                2 => self.block::<S, 1, 2, true>(simd, end, j),
                3 => self.block::<S, 2, 3, true>(simd, end, j),
                4 => self.block::<S, 3, 4, true>(simd, end, j),
                5 => self.block::<S, 4, 5, true>(simd, end, j),
                _ => {}
            }
            j += columns;
        }
        if !self.a.rows.is_multiple_of(S::F64_LANES) {
            self.add_last_rows(self.a.rows - self.a.rows % S::F64_LANES);
        }
    }
}

impl DotProducts<'_, '_, '_, '_> {
    /// The number of columns of A that are multiplied with column `j` of B.
    #[inline(always)]
    fn partners(&self, j: usize) -> usize {
        match self.entries {
            Entries::All => self.a.count,
            Entries::UpperTriangle => self.a.count.min(j + 1),
            Entries::AboveDiagonal => self.a.count.min(j),
        }
    }

    /// Adds the products on the rows from `first` on, which do not fill a vector.
    fn add_last_rows(&mut self, first: usize) {
        for j in 0..self.b.count {
            let right = &self.b.column(j)[first..];
            for i in 0..self.partners(j) {
                let products = self.a.column(i)[first..].iter().zip(right).map(|(left, right)| left * right);
                self.out[j * self.a.count + i] += products.sum::<f64>();
            }
        }
    }

    #[inline(always)]
    fn rectangle<S: Simd, const I: usize>(&mut self, simd: S, i: usize, j: usize, columns: usize) {
        match columns {
            1 => self.block::<S, I, 1, false>(simd, i, j),
            2 => self.block::<S, I, 2, false>(simd, i, j),
            3 => self.block::<S, I, 3, false>(simd, i, j),
            4 => self.block::<S, I, 4, false>(simd, i, j),
            _ => self.block::<S, I, 5, false>(simd, i, j),
        }
    }

    /// Multiplies `I` columns of A from `i` with `J` columns of B from `j`. A `TRIANGLE` has only the entries above the
    /// block's diagonal. As a function of its own, it gets all the registers.
    #[inline(never)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    fn block<S: Simd, const I: usize, const J: usize, const TRIANGLE: bool>(&mut self, simd: S, i: usize, j: usize) {
        compiled_for(
            simd,
            #[inline(always)]
            || {
                // A triangle may reach past A's last column. It then repeats that one, and stores nothing for it.
                let stored = if TRIANGLE { I.min(self.a.count - i) } else { I };
                let (lefts, rights) = (self.a.addresses::<I>(i, i + stored - 1), self.b.addresses::<J>(j, j + J - 1));
                let length = self.a.rows / S::F64_LANES;
                let (mut address, step) = self.ahead.over_loop(self.pace, length);
                let mut sums = [[simd.splat_f64s(0.0); I]; J];
                for at in 0..length {
                    prefetch(address);
                    address = address.wrapping_add(step);
                    // SAFETY: each column has `rows` values, which are as many in A as in B and make `length` vectors.
                    // Checking these indices takes a quarter of the kernel's time.
                    let load = |column: *const f64| unsafe { column.cast::<S::f64s>().add(at).read_unaligned() };
                    let left: [S::f64s; I] = from_fn(|a| load(lefts[a]));
                    for b in 0..J {
                        let right = load(rights[b]);
                        for a in 0..I {
                            if !TRIANGLE || a < b {
                                sums[b][a] = simd.mul_add_e_f64s(left[a], right, sums[b][a]);
                            }
                        }
                    }
                }
                // Storing comes in a loop of its own, whose checks would otherwise push the sums out of their registers.
                let mut totals = [[0.0; I]; J];
                for b in 0..J {
                    for a in 0..I {
                        totals[b][a] = simd.reduce_sum_f64s(sums[b][a]);
                    }
                }
                let (stride, accumulates) = (self.a.count, self.accumulates);
                for b in 0..J {
                    let count = if TRIANGLE { b.min(stored) } else { I };
                    let out = &mut self.out[(j + b) * stride + i..][..count];
                    for a in 0..count {
                        out[a] = if accumulates { out[a] + totals[b][a] } else { totals[b][a] };
                    }
                }
            },
        );
    }
}

/// Adds `factor`·X·`coefficients` to `out`, on as many rows as that has.
pub(crate) fn add_combination(out: &mut [f64], factor: f64, columns: ColumnView<'_>, coefficients: &[f64]) {
    let columns = columns.on_rows(0..out.len());
    Arch::new().dispatch(Combination { out, factor, columns, coefficients });
}

struct Combination<'k, 'a> {
    out: &'k mut [f64],
    factor: f64,
    columns: ColumnView<'a>,
    coefficients: &'k [f64],
}

impl WithSimd for Combination<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        for first in (0..self.coefficients.len()).step_by(4) {
            match self.coefficients.len() - first {
                1 => self.add::<S, 1>(simd, first),
                2 => self.add::<S, 2>(simd, first),
                3 => self.add::<S, 3>(simd, first),
                _ => self.add::<S, 4>(simd, first),
            }
        }
    }
}

impl Combination<'_, '_> {
    /// Adds `N` columns in one pass over `out`.
    #[inline(always)]
    fn add<S: Simd, const N: usize>(&mut self, simd: S, first: usize) {
        let (out, last_rows) = S::as_mut_simd_f64s(self.out);
        let mut terms = [(simd.splat_f64s(0.0), &[][..]); N];
        for (index, term) in (first..).zip(&mut terms) {
            let (coefficient, (vectors, rest)) =
                (self.factor * self.coefficients[index], S::as_simd_f64s(self.columns.column(index)));
            *term = (simd.splat_f64s(coefficient), &vectors[..out.len()]);
            last_rows.iter_mut().zip(rest).for_each(|(out, value)| *out += coefficient * value);
        }
        for (at, out) in out.iter_mut().enumerate() {
            let mut sum = *out;
            for (coefficient, column) in terms {
                sum = simd.mul_add_e_f64s(column[at], coefficient, sum);
            }
            *out = sum;
        }
    }
}
