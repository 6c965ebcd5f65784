//! The CPU's twin of `shaders/permute.wgsl`.

use std::{array::from_fn, ops::Range};

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::{
    Shuffles,
    pack::{LANES, Lanes, Pack, Tally},
};
use crate::numeric::batch::segments;

/// Shuffles in one task: enough to pay for bringing a plane into the L1 cache.
const TASK_SHUFFLES: usize = 64;

pub(super) fn tally(pack: &Pack, shuffles: &Shuffles) -> Tally {
    let tasks =
        (0..pack.tiles.len()).flat_map(|tile| segments(0..shuffles.len(), TASK_SHUFFLES).map(move |some| (tile, some)));
    let tasks: Vec<(usize, Range<usize>)> = tasks.collect();
    let run = |(tile, some): &(usize, Range<usize>)| {
        run(pack, shuffles, *tile, pack.tiles[*tile].planes.clone(), some.clone())
    };
    let mut whole = Tally { counts: vec![0; pack.thresholds.len() * LANES], ..Tally::default() };
    for ((tile, _), part) in tasks.iter().zip(tasks.par_iter().map(run).collect::<Vec<_>>()) {
        let counts = &mut whole.counts[pack.tiles[*tile].planes.start * LANES..];
        counts.iter_mut().zip(part.counts).for_each(|(count, more)| *count += more);
        whole.doubtful.extend(part.doubtful);
        whole.maxima.extend(part.maxima);
    }
    whole
}

/// The tally of some planes of one tile, with counts from the first of them on.
pub(crate) fn run(pack: &Pack, shuffles: &Shuffles, tile: usize, planes: Range<usize>, some: Range<usize>) -> Tally {
    Arch::new().dispatch(Task { pack, shuffles, tile, planes, some })
}

struct Task<'a> {
    pack: &'a Pack,
    shuffles: &'a Shuffles,
    tile: usize,
    planes: Range<usize>,
    /// Starts at a multiple of four.
    some: Range<usize>,
}

/// The first entry of QᵀPe and the sum of the squares of the others, in each lane.
#[derive(Clone, Copy, Default)]
struct Projection {
    first: Lanes,
    other_squares: Lanes,
}

impl WithSimd for Task<'_> {
    type Output = Tally;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Tally {
        let Self { pack, tile, .. } = self;
        let mut tally = Tally { counts: vec![0; self.planes.len() * LANES], ..Tally::default() };
        tally.maxima.resize(if pack.tiles[tile].keeps_maxima { self.some.len() } else { 0 }, [[0.0; LANES]; 2]);
        let (entry_doubt, square_doubt) = pack.doubts();
        for (plane, counts) in self.planes.clone().zip(tally.counts.as_chunks_mut::<LANES>().0) {
            for first in self.some.clone().step_by(4) {
                let mut projections = [Projection::default(); 4];
                // Sixteen registers hold the sums of two shuffles, and thirty-two those of four.
                if S::REGISTER_COUNT >= 32 {
                    self.project::<S, 4>(simd, plane, first, &mut projections);
                } else {
                    self.project::<S, 2>(simd, plane, first, &mut projections);
                    self.project::<S, 2>(simd, plane, first + 2, &mut projections[2..]);
                }
                for (shuffle, Projection { first, other_squares }) in (first..self.some.end).zip(&projections) {
                    let larger = |a: f32, b: f32| if a > b { a } else { b };
                    let low: Lanes = from_fn(|lane| {
                        larger(first[lane].abs() - entry_doubt, 0.0).powi(2)
                            / larger(1.0 - other_squares[lane] + square_doubt, square_doubt)
                    });
                    let high: Lanes = from_fn(|lane| {
                        let most = (first[lane].abs() + entry_doubt).powi(2);
                        most / larger(1.0 - other_squares[lane] - square_doubt, most)
                    });
                    let thresholds = &pack.thresholds[plane];
                    let doubtful = |lane: usize| (low[lane] < thresholds[lane]) & (high[lane] >= thresholds[lane]);
                    *counts = from_fn(|lane| counts[lane] + u32::from(low[lane] >= thresholds[lane]));
                    if (0..LANES).fold(false, |any, lane| any | doubtful(lane)) {
                        tally.doubtful.extend(
                            (0..LANES)
                                .filter(|&lane| doubtful(lane))
                                .map(|lane| [(plane * LANES + lane) as u32, shuffle as u32]),
                        );
                    }
                    if let Some([lows, highs]) = tally.maxima.get_mut(shuffle - self.some.start) {
                        *lows = from_fn(|lane| larger(low[lane], lows[lane]));
                        *highs = from_fn(|lane| larger(high[lane], highs[lane]));
                    }
                }
            }
        }
        tally
    }
}

impl Task<'_> {
    #[inline(always)]
    fn project<S: Simd, const SHUFFLES: usize>(&self, simd: S, plane: usize, first: usize, out: &mut [Projection]) {
        match self.pack.columns {
            1 => self.sweep::<S, SHUFFLES, 1>(simd, plane, first, out),
            2 => self.sweep::<S, SHUFFLES, 2>(simd, plane, first, out),
            3 => self.sweep::<S, SHUFFLES, 3>(simd, plane, first, out),
            4 => self.sweep::<S, SHUFFLES, 4>(simd, plane, first, out),
            5 => self.sweep::<S, SHUFFLES, 5>(simd, plane, first, out),
            _ => self.sweep::<S, SHUFFLES, 6>(simd, plane, first, out),
        }
    }

    /// As a function of its own, the inner loop gets all the registers.
    #[inline(never)]
    fn sweep<S: Simd, const SHUFFLES: usize, const COLUMNS: usize>(
        &self,
        simd: S,
        plane: usize,
        first: usize,
        out: &mut [Projection],
    ) {
        let pack = self.pack;
        simd.vectorize(
            #[inline(always)]
            || match &pack.tiles[self.tile].common_basis {
                Some(basis) => self.sweep_over::<S, _, SHUFFLES, COLUMNS>(
                    simd,
                    plane,
                    first,
                    basis,
                    |&value, _| simd.splat_f32s(value),
                    out,
                ),
                None => {
                    let basis = &pack.bases[self.tile * pack.passes * pack.rows * COLUMNS..];
                    self.sweep_over::<S, _, SHUFFLES, COLUMNS>(
                        simd,
                        plane,
                        first,
                        basis,
                        |lanes, vector| S::as_simd_f32s(lanes).0[vector],
                        out,
                    );
                }
            },
        );
    }

    /// `spread` turns an entry of the basis into one of the vectors that make up the lanes.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    fn sweep_over<S: Simd, T, const SHUFFLES: usize, const COLUMNS: usize>(
        &self,
        simd: S,
        plane: usize,
        first: usize,
        basis: &[T],
        spread: impl Fn(&T, usize) -> S::f32s,
        out: &mut [Projection],
    ) {
        let Pack { rows, passes, .. } = *self.pack;
        let residuals = &self.pack.residuals[plane * rows..][..rows];
        let bases = basis.as_chunks::<COLUMNS>().0;
        let sources: [&[u32]; SHUFFLES] = from_fn(|shuffle| &self.shuffles.get(first + shuffle)[..rows]);
        for (pass, basis) in bases.chunks_exact(rows).take(passes).enumerate() {
            for vector in 0..LANES / S::F32_LANES {
                let load = |lanes: &Lanes| S::as_simd_f32s(lanes).0[vector];
                let mut sums = [[simd.splat_f32s(0.0); COLUMNS]; SHUFFLES];
                for row in 0..rows {
                    let values: [_; SHUFFLES] = from_fn(|shuffle| load(&residuals[sources[shuffle][row] as usize]));
                    for column in 0..COLUMNS {
                        let axis = spread(&basis[row][column], vector);
                        for shuffle in 0..SHUFFLES {
                            sums[shuffle][column] = simd.mul_add_e_f32s(axis, values[shuffle], sums[shuffle][column]);
                        }
                    }
                }
                for shuffle in 0..SHUFFLES {
                    let Projection { first, other_squares } = &mut out[shuffle];
                    let squares = &mut S::as_mut_simd_f32s(other_squares).0[vector];
                    // A fixed range keeps the sums in registers.
                    for column in 0..COLUMNS {
                        let sum = sums[shuffle][column];
                        if (pass, column) == (0, 0) {
                            S::as_mut_simd_f32s(first).0[vector] = sum;
                        } else {
                            *squares = simd.mul_add_e_f32s(sum, sum, *squares);
                        }
                    }
                }
            }
        }
    }
}
