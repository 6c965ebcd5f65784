//! The moments of many targets that lie row by row, read where they are with a lane for each target.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{
    ColumnMoments, CrossProducts, Moments, Tile,
    tile::{is_in_range, median},
};
use crate::numeric::{
    batch::{Part, Reader},
    linalg::{
        prefetch::prefetch,
        products::{DotProducts, Entries},
        tolerances::summation_error,
    },
};

/// Rows whose shifted values stay in registers while every term multiplies them.
const BAND: usize = 8;

/// Some unweighted rows of a group, whose terms `reader` holds.
pub(super) struct RowMajorTile<'a, 'b> {
    pub reader: &'a Reader<'b>,
    pub group: usize,
    pub rows: Range<usize>,
    pub targets: RowMajorTargets<'a>,
    pub tile: &'a mut Tile,
    pub out: &'a mut Moments,
}

/// At least a vector of adjacent targets, from the first of the rows on.
#[derive(Clone, Copy)]
pub(super) struct RowMajorTargets<'a> {
    pub values: &'a [f64],
    pub stride: usize,
    pub count: usize,
}

impl RowMajorTargets<'_> {
    /// The first target of a vector. The last vector overlaps the one before, so as to be whole.
    #[inline(always)]
    fn first<S: Simd>(self, vector: usize) -> usize {
        (vector * S::F64_LANES).min(self.count - S::F64_LANES)
    }

    /// Adds `ROWS` rows from `row` on to `sums`, which holds for each vector of targets their shifts, the
    /// sums of their values and squares, and their products with each of the tile's terms.
    #[inline(always)]
    fn add<S: Simd, const ROWS: usize>(self, simd: S, tile: &Tile, row: usize, sums: &mut [S::f64s]) {
        let (zero, terms) = (simd.splat_f64s(0.0), tile.columns.len());
        let (staged, step) = tile.adjacent::<S>(0, terms);
        let staged: &[f64] = bytemuck::cast_slice(staged);
        for (vector, sums) in sums.chunks_exact_mut(3 + terms).enumerate() {
            let band = &self.values[row * self.stride + self.first::<S>(vector)..];
            let (mut values, mut sum, mut square) = ([zero; ROWS], zero, zero);
            for (at, value) in values.iter_mut().enumerate() {
                // The hardware prefetcher does not follow a few columns of long rows.
                prefetch(band.as_ptr().wrapping_add((at + 2 * BAND) * self.stride + S::F64_LANES - 1).cast());
                *value = simd.sub_f64s(S::as_simd_f64s(&band[at * self.stride..][..S::F64_LANES]).0[0], sums[0]);
                (sum, square) = (simd.add_f64s(sum, *value), simd.mul_add_e_f64s(*value, *value, square));
            }
            (sums[1], sums[2]) = (simd.add_f64s(sums[1], sum), simd.add_f64s(sums[2], square));
            for (term, total) in sums[3..].iter_mut().enumerate() {
                let (term_values, mut product) = (&staged[term * step * S::F64_LANES + row..][..ROWS], zero);
                for at in 0..ROWS {
                    product = simd.mul_add_e_f64s(simd.splat_f64s(term_values[at]), values[at], product);
                }
                *total = simd.add_f64s(*total, product);
            }
        }
    }
}

impl WithSimd for RowMajorTile<'_, '_> {
    /// False if a value is missing or near underflow, in which case the targets must be read as columns.
    type Output = bool;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> bool {
        let Self { reader, group, rows, targets, tile, out } = self;
        let (terms, length) = (reader.batch.terms.width(), rows.len());
        let value = |row: usize, target: usize| targets.values[row * targets.stride + target];
        // Among many targets with missing values, the first rows mostly have one. Stop before any work is wasted.
        if !(0..length.min(2)).all(|row| (0..targets.count).all(|target| value(row, target).is_finite())) {
            return false;
        }
        tile.stage(simd, reader, Part::new(group, &[]), rows, 0);
        if tile.roots().is_some() {
            return false;
        }

        let mut sums = vec![simd.splat_f64s(0.0); targets.count.div_ceil(S::F64_LANES) * (3 + terms)];
        for (vector, sums) in sums.chunks_exact_mut(3 + terms).enumerate() {
            for (target, shift) in (targets.first::<S>(vector)..).zip(bytemuck::cast_slice_mut(&mut sums[..1])) {
                *shift = median(value(0, target), value(length / 2, target), value(length - 1, target));
            }
        }
        for band in 0..length / BAND {
            targets.add::<S, BAND>(simd, tile, band * BAND, &mut sums);
        }
        for row in length - length % BAND..length {
            targets.add::<S, 1>(simd, tile, row, &mut sums);
        }

        let sum = |target: usize, which: usize| {
            let vector = target / S::F64_LANES;
            bytemuck::cast_slice::<_, f64>(&sums[vector * (3 + terms) + which..])[target - targets.first::<S>(vector)]
        };
        let error = summation_error(length / BAND + 2 * BAND, terms);
        let column = |target: usize| {
            let [shift, offset, square] = [0, 1, 2].map(|which| sum(target, which));
            ColumnMoments { shift, offset, square, error: error * square }
        };
        out.begin(terms, tile.counts, tile.columns.iter().copied().chain((0..targets.count).map(column)));
        let is_complete = out.columns[terms..].iter().all(|column| is_in_range(column.shift, column.square));
        let (design, entries, ahead) = (tile.view::<S>(0..terms), Entries::AboveDiagonal, &reader.ahead);
        DotProducts { a: design, b: design, entries, out: &mut out.cross, accumulates: false, ahead, pace: 0 }
            .with_simd(simd);
        for target in 0..targets.count {
            let products = &mut out.cross[(terms + target) * terms..][..terms];
            products.iter_mut().enumerate().for_each(|(term, product)| *product = sum(target, 3 + term));
        }
        out.centre(CrossProducts::All);
        is_complete
    }
}
