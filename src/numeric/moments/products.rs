//! The CPU's Gram kernel: dot products of a tile's columns, a square of them at a time in registers.

use pulp::Simd;

use super::Tile;
use crate::{
    base::vectors::compiled_for,
    numeric::batch::{Ahead, prefetch},
};

/// Which cross products to form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wanted {
    /// XᵀX and XᵀY.
    All,
    /// Only XᵀY, for a design that is already factorised.
    Targets,
}

impl Wanted {
    /// The first column whose products with the terms are needed.
    #[inline]
    pub fn first_column(self, terms: usize) -> usize {
        match self {
            Self::All => 0,
            Self::Targets => terms,
        }
    }
}

/// The side of the largest square whose sums and operands all stay in registers.
const fn side<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 5 } else { 3 }
}

/// At least how many squares a tile takes.
#[inline(always)]
pub(super) fn squares<S: Simd>(terms: usize, width: usize, wanted: Wanted) -> usize {
    let first = wanted.first_column(terms);
    (terms * (2 * width - first - terms) / (2 * side::<S>().pow(2))).max(1)
}

/// Writes the product of each wanted column `j` with each earlier term `i` to `cross[j * terms + i]`.
/// Each square fetches `pace` values ahead, which should be no more than a column's.
#[inline(always)]
pub(super) fn multiply<S: Simd>(
    simd: S,
    tile: &Tile,
    terms: usize,
    wanted: Wanted,
    cross: &mut [f64],
    ahead: &Ahead<'_>,
    pace: usize,
) {
    let (side, width) = (side::<S>(), tile.columns.len());
    let mut kernel = Kernel { simd, tile, terms, cross, ahead, pace };
    let mut j = wanted.first_column(terms);
    while j < width {
        let columns = side.min(width - j);
        let mut i = 0;
        while i < j.min(terms) {
            match side.min(j.min(terms) - i) {
                1 => kernel.rectangle::<1>(i, j, columns),
                2 => kernel.rectangle::<2>(i, j, columns),
                3 => kernel.rectangle::<3>(i, j, columns),
                4 => kernel.rectangle::<4>(i, j, columns),
                _ => kernel.rectangle::<5>(i, j, columns),
            }
            i += side;
        }
        match if j < terms { columns } else { 0 } {
            2 => kernel.square::<1, 2, true>(j, j),
            3 => kernel.square::<2, 3, true>(j, j),
            4 => kernel.square::<3, 4, true>(j, j),
            5 => kernel.square::<4, 5, true>(j, j),
            _ => {}
        }
        j += side;
    }
}

struct Kernel<'a, 'b, S> {
    simd: S,
    tile: &'a Tile,
    terms: usize,
    cross: &'a mut [f64],
    ahead: &'a Ahead<'b>,
    pace: usize,
}

impl<S: Simd> Kernel<'_, '_, S> {
    #[inline(always)]
    fn rectangle<const I: usize>(&mut self, i: usize, j: usize, columns: usize) {
        match columns {
            1 => self.square::<I, 1, false>(i, j),
            2 => self.square::<I, 2, false>(i, j),
            3 => self.square::<I, 3, false>(i, j),
            4 => self.square::<I, 4, false>(i, j),
            _ => self.square::<I, 5, false>(i, j),
        }
    }

    /// Multiplies `I` columns from `i` with `J` columns from `j`; on the diagonal, only those above it.
    /// As a function of its own, it gets all the registers.
    #[inline(never)]
    fn square<const I: usize, const J: usize, const DIAGONAL: bool>(&mut self, i: usize, j: usize) {
        compiled_for(
            self.simd,
            #[inline(always)]
            || self.square_inline::<I, J, DIAGONAL>(i, j),
        );
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    fn square_inline<const I: usize, const J: usize, const DIAGONAL: bool>(&mut self, i: usize, j: usize) {
        let (simd, length) = (self.simd, self.tile.rows.div_ceil(S::F64_LANES));
        let ((left, stride), (right, _)) = (self.tile.adjacent::<S>(i, I), self.tile.adjacent::<S>(j, J));
        let (mut wanted, step) = self.ahead.spread(self.pace, length);
        let mut sums = [[simd.splat_f64s(0.0); I]; J];
        for at in 0..length {
            prefetch(wanted);
            wanted = wanted.wrapping_add(step);
            // SAFETY: `adjacent` gives whole columns of `stride` vectors, and `stride >= length`.
            // Checking these indices takes a quarter of the kernel's time.
            let value = |columns: &[S::f64s], column: usize| unsafe { *columns.get_unchecked(column * stride + at) };
            let lefts: [S::f64s; I] = std::array::from_fn(|a| value(left, a));
            for b in 0..J {
                let right = value(right, b);
                for a in 0..I {
                    if !DIAGONAL || a < b {
                        sums[b][a] = simd.mul_add_e_f64s(lefts[a], right, sums[b][a]);
                    }
                }
            }
        }
        for b in 0..J {
            let out = &mut self.cross[(j + b) * self.terms + i..][..if DIAGONAL { I.min(self.terms - i) } else { I }];
            for a in 0..I {
                if !DIAGONAL || (a < b && a < out.len()) {
                    out[a] = simd.reduce_sum_f64s(sums[b][a]);
                }
            }
        }
    }
}
