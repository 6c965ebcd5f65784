//! The CPU's Gram kernel: dot products of a tile's columns, a square of them at a time in registers.

use std::array::from_fn;

use pulp::Simd;

use super::Tile;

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

/// Writes the product of each wanted column `j` with each earlier term `i` to `cross[j * terms + i]`.
#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, tile: &Tile, terms: usize, wanted: Wanted, cross: &mut [f64]) {
    // The largest square whose sums and operands all stay in registers.
    let side = if S::REGISTER_COUNT >= 32 { 4 } else { 3 };
    let width = tile.columns.len();
    let mut kernel = Kernel { simd, tile, terms, cross };
    let mut j = wanted.first_column(terms);
    while j < width {
        let columns = side.min(width - j);
        let mut i = 0;
        while i < j.min(terms) {
            match side.min(j.min(terms) - i) {
                1 => kernel.rectangle::<1>(i, j, columns),
                2 => kernel.rectangle::<2>(i, j, columns),
                3 => kernel.rectangle::<3>(i, j, columns),
                _ => kernel.rectangle::<4>(i, j, columns),
            }
            i += side;
        }
        match if j < terms { columns } else { 0 } {
            2 => kernel.block::<1, 2, true>(j, j),
            3 => kernel.block::<2, 3, true>(j, j),
            4 => kernel.block::<3, 4, true>(j, j),
            _ => {}
        }
        j += side;
    }
}

struct Kernel<'a, S> {
    simd: S,
    tile: &'a Tile,
    terms: usize,
    cross: &'a mut [f64],
}

impl<S: Simd> Kernel<'_, S> {
    #[inline(always)]
    fn rectangle<const I: usize>(&mut self, i: usize, j: usize, columns: usize) {
        match columns {
            1 => self.block::<I, 1, false>(i, j),
            2 => self.block::<I, 2, false>(i, j),
            3 => self.block::<I, 3, false>(i, j),
            _ => self.block::<I, 4, false>(i, j),
        }
    }

    /// Multiplies `I` columns from `i` with `J` columns from `j`; on the diagonal, only those above it.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    fn block<const I: usize, const J: usize, const DIAGONAL: bool>(&mut self, i: usize, j: usize) {
        let simd = self.simd;
        let length = self.tile.vectors::<S>(j).len();
        let left: [_; I] = from_fn(|a| &self.tile.vectors::<S>(i + a)[..length]);
        let right: [_; J] = from_fn(|b| &self.tile.vectors::<S>(j + b)[..length]);
        let mut sums = [[simd.splat_f64s(0.0); I]; J];
        for at in 0..length {
            for b in 0..J {
                for a in 0..I {
                    if !DIAGONAL || a < b {
                        sums[b][a] = simd.mul_add_e_f64s(left[a][at], right[b][at], sums[b][a]);
                    }
                }
            }
        }
        for b in 0..J {
            for a in 0..I {
                if !DIAGONAL || (a < b && i + a < self.terms) {
                    self.cross[(j + b) * self.terms + i + a] = simd.reduce_sum_f64s(sums[b][a]);
                }
            }
        }
    }
}
