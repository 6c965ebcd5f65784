//! The moments of a few complete, unweighted columns, summed in registers with no tile between.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{
    ColumnMoments, Counts, Moments,
    tile::{is_in_range, last_vector, median},
};
use crate::numeric::{
    batch::Reader,
    linalg::{prefetch::prefetch, tolerances::summation_error},
};

/// The terms and one target on some rows, which `reader` holds.
pub(super) struct Narrow<'a, 'b> {
    pub reader: &'a Reader<'b>,
    pub target: usize,
    pub rows: Range<usize>,
    pub out: &'a mut Moments,
}

/// With more terms, the sums would not stay in 16 registers.
pub(super) const MAX_TERMS: usize = 4;

impl WithSimd for Narrow<'_, '_> {
    /// False if a value is missing or near underflow, which a tile must then deal with.
    type Output = bool;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> bool {
        match self.reader.batch.terms.width() {
            1 => self.sum::<S, 2>(simd),
            2 => self.sum::<S, 3>(simd),
            3 => self.sum::<S, 4>(simd),
            4 => self.sum::<S, 5>(simd),
            _ => false,
        }
    }
}

impl Narrow<'_, '_> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    fn sum<S: Simd, const WIDTH: usize>(self, simd: S) -> bool {
        let (terms, rows, zero) = (WIDTH - 1, self.rows.len(), simd.splat_f64s(0.0));
        let whole = rows / S::F64_LANES;
        let (mut columns, mut vectors) = ([&[][..]; WIDTH], [&[][..]; WIDTH]);
        let (mut shifts, mut splats) = ([0.0; WIDTH], [zero; WIDTH]);
        for j in 0..WIDTH {
            let from = self.rows.start;
            columns[j] = if j < terms { self.reader.term(j, from) } else { self.reader.target(self.target, from) };
            let values = &columns[j][..rows];
            shifts[j] = median(values[0], values[rows / 2], values[rows - 1]);
            (vectors[j], splats[j]) = (&S::as_simd_f64s(values).0[..whole], simd.splat_f64s(shifts[j]));
        }

        let mut sums = Sums { plain: [zero; WIDTH], products: [[zero; WIDTH]; WIDTH] };
        let mut values = [zero; WIDTH];
        let (mut address, step) = self.reader.ahead.over_loop(rows * WIDTH, whole);
        for at in 0..whole {
            for line in 0..(WIDTH * S::F64_LANES).div_ceil(8) {
                prefetch(address.wrapping_add(64 * line));
            }
            address = address.wrapping_add(if step == 0 { 0 } else { 8 * WIDTH * S::F64_LANES });
            for j in 0..WIDTH {
                values[j] = simd.sub_f64s(vectors[j][at], splats[j]);
            }
            sums.add(simd, values);
        }
        if rows > whole * S::F64_LANES {
            for j in 0..WIDTH {
                values[j] = last_vector(simd, columns[j], rows, splats[j]);
            }
            sums.add(simd, values);
        }

        let (weight, summation_error) = (rows as f64, summation_error(whole, terms));
        let (mut moments, mut is_complete) = ([ColumnMoments::default(); WIDTH], true);
        self.out.cross.resize(terms * WIDTH, 0.0);
        let cross = &mut self.out.cross[..terms * WIDTH];
        for j in 0..WIDTH {
            let (sum, square) = (simd.reduce_sum_f64s(sums.plain[j]), simd.reduce_sum_f64s(sums.products[j][j]));
            is_complete &= is_in_range(shifts[j], square);
            let offset = sum * (1.0 / weight);
            moments[j] = ColumnMoments {
                shift: shifts[j],
                offset,
                square: square - sum * offset,
                error: summation_error * square,
            };
            for i in 0..j {
                cross[j * terms + i] = simd.reduce_sum_f64s(sums.products[j][i]) - sum * moments[i].offset;
            }
        }
        (self.out.terms, self.out.counts) = (terms, Counts { rows, weight, ..Counts::default() });
        self.out.columns.clear();
        self.out.columns.extend_from_slice(&moments);
        is_complete
    }
}

struct Sums<S: Simd, const WIDTH: usize> {
    plain: [S::f64s; WIDTH],
    /// Of each column with itself and the earlier ones.
    products: [[S::f64s; WIDTH]; WIDTH],
}

impl<S: Simd, const WIDTH: usize> Sums<S, WIDTH> {
    #[inline(always)]
    fn add(&mut self, simd: S, values: [S::f64s; WIDTH]) {
        for j in 0..WIDTH {
            self.plain[j] = simd.add_f64s(self.plain[j], values[j]);
            for i in 0..j + 1 {
                self.products[j][i] = simd.mul_add_e_f64s(values[i], values[j], self.products[j][i]);
            }
        }
    }
}
