//! A tile's weighted Gram matrix and gradient, a square of columns at a time in registers.

use pulp::Simd;

use super::{RowTile, TILE};
use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::compiled_for,
    },
    numeric::linalg::prefetch::Ahead,
};

/// The next rows, whose prefetching is spread over so many passes.
#[derive(Clone, Copy)]
pub(crate) struct Prefetch<'a, 'b> {
    pub(super) ahead: &'a Ahead<'b>,
    pub(super) passes: usize,
}

/// Adds Xᵀ·scores to `gradient`, and the lower triangle of Xᵀ·diag(weights)·X to `gram`, which is square and by
/// column. X is as many of the tile's columns as the gradient has entries. `spare` takes four columns.
#[inline(always)]
pub(crate) fn add_products<S: Simd>(
    tile: &RowTile<S>,
    [weights, scores]: [&[Vector<S>]; 2],
    gradient: &mut [Vector<S>],
    gram: &mut [Vector<S>],
    spare: &mut [[Vector<S>; TILE]],
    Prefetch { ahead, passes }: Prefetch<'_, '_>,
) {
    let pace =
        (tile.length * S::F64_LANES * (tile.width + 2)).div_ceil(passes * squares(gradient.len())).next_multiple_of(8);
    let (width, mut first) = (gradient.len(), 0);
    let mut kernel = Kernel { tile, weights, scores, gradient, gram, weighted: spare, ahead, pace };
    while first < width {
        // Bands have three columns. The first takes the remainder, since no earlier columns multiply it.
        let count = if first == 0 && width > 1 { (width - 2) % 3 + 2 } else { 3.min(width) };
        match count {
            1 => kernel.band::<1>(first),
            2 => kernel.band::<2>(first),
            3 => kernel.band::<3>(first),
            _ => kernel.band::<4>(first),
        }
        first += count;
    }
}

/// At least how many squares so many columns take.
fn squares(width: usize) -> usize {
    let bands = ((width + 1) / 3).max(1);
    bands * (bands + 1) / 2
}

struct Kernel<'a, 'b, S: Simd> {
    tile: &'a RowTile<S>,
    weights: &'a [Vector<S>],
    scores: &'a [Vector<S>],
    gradient: &'a mut [Vector<S>],
    gram: &'a mut [Vector<S>],
    /// The band's columns times the weights.
    weighted: &'a mut [[Vector<S>; TILE]],
    /// Each square fetches so many values.
    ahead: &'a Ahead<'b>,
    pace: usize,
}

#[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
impl<S: Simd> Kernel<'_, '_, S> {
    /// Multiplies `N` columns from `first` on with themselves and all later ones. As a function of its
    /// own, it gets all the registers.
    #[inline(never)]
    fn band<const N: usize>(&mut self, first: usize) {
        compiled_for(
            self.weights[0].simd(),
            #[inline(always)]
            || {
                self.ahead.fetch(self.pace);
                self.triangle::<N>(first);
                for later in (first + N..self.gradient.len()).step_by(3) {
                    self.ahead.fetch(self.pace);
                    self.rectangle::<N>(first, later);
                }
            },
        );
    }

    #[inline(always)]
    fn triangle<const N: usize>(&mut self, first: usize) {
        let (length, width, zero) = (self.tile.length.min(TILE), self.gradient.len(), self.weights[0].splat(0.0));
        let (columns, weighted) = (self.tile.columns::<N>(first, length), &mut self.weighted[..N]);
        let (weights, scores) = (&self.weights[..length], &self.scores[..length]);
        let (mut products, mut gradient) = ([[zero; N]; N], [zero; N]);
        for at in 0..length {
            let mut values = [zero; N];
            for a in 0..N {
                values[a] = columns[a][at];
            }
            let (weight, score) = (weights[at], scores[at]);
            for a in 0..N {
                let product = values[a] * weight;
                weighted[a][at] = product;
                // Four columns' products leave no registers for the gradient.
                if N < 4 {
                    gradient[a] = values[a].mul_add(score, gradient[a]);
                }
                for b in a..N {
                    products[a][b] = product.mul_add(values[b], products[a][b]);
                }
            }
        }
        if N == 4 {
            self.tile.add_gradient(scores, &mut self.gradient[..N]);
        }
        for a in 0..N {
            self.gradient[first + a] += gradient[a];
            for b in a..N {
                self.gram[(first + a) * width + first + b] += products[a][b];
            }
        }
    }

    #[inline(always)]
    fn rectangle<const N: usize>(&mut self, first: usize, later: usize) {
        let (length, width, zero) = (self.tile.length.min(TILE), self.gradient.len(), self.weights[0].splat(0.0));
        let (columns, weighted) = (self.tile.columns::<3>(later, length), &self.weighted[..N]);
        let mut products = [[zero; 3]; N];
        for at in 0..length {
            let values = [columns[0][at], columns[1][at], columns[2][at]];
            for a in 0..N {
                for b in 0..3 {
                    products[a][b] = weighted[a][at].mul_add(values[b], products[a][b]);
                }
            }
        }
        for a in 0..N {
            let out = &mut self.gram[(first + a) * width + later..][..3];
            for b in 0..3 {
                out[b] += products[a][b];
            }
        }
    }
}
