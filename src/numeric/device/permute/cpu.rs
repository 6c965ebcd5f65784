//! The CPU version of `shaders/permute.wgsl`. Unlike the shader, it also takes tiles with missing rows.

use std::{array::from_fn, ops::Range};

use pulp::{Arch, Simd, WithSimd};

use super::{BasisLayout, LANES, LaneRow, LaneValues, MAX_COLUMNS, Maxima, PermutationCounts, Shuffles, TestPack};
use crate::{
    base::{error::Result, parallel::spread, progress::Progress},
    numeric::batch::segments,
};

/// Shuffles in one task: enough to pay for bringing a plane into the cache.
const TASK_SHUFFLES: usize = 64;

/// Multiplications between two checks for cancellation, unless four shuffles take more.
const PRODUCTS_PER_CANCEL_CHECK: usize = 1 << 27;

pub(crate) fn counts(pack: &TestPack, shuffles: &Shuffles, progress: &Progress) -> Result<PermutationCounts> {
    let length = (PRODUCTS_PER_CANCEL_CHECK / pack.plane_products()).clamp(4, TASK_SHUFFLES).next_multiple_of(4);
    let tasks =
        (0..pack.tiles.len()).flat_map(|tile| segments(0..shuffles.len(), length).map(move |some| (tile, some)));
    let tasks: Vec<(usize, Range<usize>)> = tasks.collect();
    let run = |(tile, some): &(usize, Range<usize>)| {
        run(pack, shuffles, pack.tiles[*tile].planes.clone(), some.clone(), progress)
    };
    let mut whole =
        PermutationCounts { counts: vec![0; pack.thresholds.len() * LANES], ..PermutationCounts::default() };
    for ((tile, _), part) in tasks.iter().zip(spread(&tasks).try_map(run)?) {
        let counts = &mut whole.counts[pack.tiles[*tile].planes.start * LANES..];
        counts.iter_mut().zip(part.counts).for_each(|(count, more)| *count += more);
        whole.undecided.extend(part.undecided);
        whole.maxima.extend(part.maxima);
    }
    Ok(whole)
}

/// The counts of some planes of one tile, indexed from the first of those planes. `some` starts at a multiple of four.
pub(crate) fn run(
    pack: &TestPack,
    shuffles: &Shuffles,
    planes: Range<usize>,
    some: Range<usize>,
    progress: &Progress,
) -> Result<PermutationCounts> {
    Arch::new().dispatch(Task { pack, shuffles, planes, some, progress })
}

struct Task<'a> {
    pack: &'a TestPack,
    shuffles: &'a Shuffles,
    planes: Range<usize>,
    some: Range<usize>,
    progress: &'a Progress,
}

impl WithSimd for Task<'_> {
    type Output = Result<PermutationCounts>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Result<PermutationCounts> {
        let Self { pack, shuffles, planes, some, progress } = self;
        let (tile, rows, pass_values) = (&pack.tiles[pack.tile_of(planes.start)], pack.rows, pack.rows * pack.columns);
        let mut results = PermutationCounts { counts: vec![0; planes.len() * LANES], ..PermutationCounts::default() };
        results.maxima.resize(if pack.keeps_maxima { some.len() } else { 0 }, Maxima::default());
        let lanes_of = |(row, &gaps): (usize, &u16)| {
            (0..LANES).filter(move |lane| gaps >> lane & 1 != 0).map(move |lane| (row, lane))
        };
        let missing: Vec<(usize, usize)> = tile.gaps.iter().enumerate().flat_map(lanes_of).collect();
        let (mut filled, mut sums) = (Vec::new(), Sums::default());

        for (plane, counts) in planes.zip(results.counts.as_chunks_mut::<LANES>().0) {
            progress.proceed()?;
            let residuals = &tile.residuals[(plane - tile.planes.start) * rows..][..rows];
            if !missing.is_empty() {
                filled = residuals.repeat(4);
            }
            for first in some.clone().step_by(4) {
                // Copy into each missing row the residual of its `usable_source`. Applying the whole group's shuffle
                // then permutes each lane's usable rows.
                for (which, filled) in filled.chunks_exact_mut(rows).enumerate() {
                    let shuffle = shuffles.get(first + which);
                    for &(row, lane) in &missing {
                        let source = shuffle.usable_source(row, |row| tile.gaps[row] >> lane & 1 != 0);
                        filled[row].0[lane] = residuals[source].0[lane];
                    }
                }
                let sweep = Sweep {
                    simd,
                    residuals: from_fn(
                        |which| if missing.is_empty() { residuals } else { &filled[which * rows..][..rows] },
                    ),
                    sources: shuffles.four(first),
                };
                let (mut along, mut other_squares) = ([[0.0; LANES]; 4], [[0.0; LANES]; 4]);
                if pack.layout == BasisLayout::Directed {
                    sweep.over(&tile.lane_columns, &mut sums);
                    along = from_fn(|which| sums[which][0].0);
                    other_squares = from_fn(|which| from_fn(|lane| -along[which][lane] * along[which][lane]));
                }
                for pass in 0..pack.passes {
                    let values = pass * pass_values..(pass + 1) * pass_values;
                    match pack.layout {
                        BasisLayout::PerLane => sweep.over(&tile.lane_columns[values], &mut sums),
                        _ => sweep.over(&pack.bases[tile.basis][values], &mut sums),
                    }
                    let tested = usize::from(pass == 0 && pack.layout != BasisLayout::Directed);
                    if tested == 1 {
                        along = from_fn(|which| sums[which][0].0);
                    }
                    for (squares, sums) in other_squares.iter_mut().zip(&sums) {
                        for LaneRow(sum) in &sums[tested..pack.columns] {
                            *squares = from_fn(|lane| squares[lane] + sum[lane] * sum[lane]);
                        }
                    }
                }
                for (shuffle, (along, other_squares)) in (first..some.end).zip(along.iter().zip(&other_squares)) {
                    let ([low, high], thresholds) =
                        (bounds(along, other_squares, pack.error_bounds(0.5, rows)), &pack.thresholds[plane]);
                    let undecided = |lane: usize| (low[lane] < thresholds[lane]) & (high[lane] >= thresholds[lane]);
                    *counts = from_fn(|lane| counts[lane] + u32::from(low[lane] >= thresholds[lane]));
                    if (0..LANES).fold(false, |any, lane| any | undecided(lane)) {
                        let lanes = (0..LANES).filter(|&lane| undecided(lane));
                        results.undecided.extend(lanes.map(|lane| [(plane * LANES + lane) as u32, shuffle as u32]));
                    }
                    if let Some(Maxima { low: lows, high: highs, second }) =
                        results.maxima.get_mut(shuffle - some.start)
                    {
                        *lows = from_fn(|lane| larger(low[lane], lows[lane]));
                        let high: LaneValues = from_fn(|lane| Maxima::named(high[lane], plane - tile.planes.start));
                        let beaten = |lane: usize| if high[lane] < highs[lane] { high[lane] } else { highs[lane] };
                        *second = from_fn(|lane| larger(beaten(lane), second[lane]));
                        *highs = from_fn(|lane| larger(high[lane], highs[lane]));
                    }
                }
            }
        }
        Ok(results)
    }
}

/// One instruction, where `f32::max` must also care for NaN.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Lower and upper bounds on each lane's partial r² = along² / (1 − other_squares), given the error bounds of `along`
/// and `other_squares`.
#[inline(always)]
fn bounds(along: &LaneValues, other_squares: &LaneValues, (entry_error, square_error): (f32, f32)) -> [LaneValues; 2] {
    let (mut low, mut high) = ([0.0; LANES], [0.0; LANES]);
    for lane in 0..LANES {
        let (size, rest) = (along[lane].abs(), 1.0 - other_squares[lane]);
        let (lower, upper) = (larger(size - entry_error, 0.0), size + entry_error);
        low[lane] = lower * lower / larger(rest + square_error, square_error);
        high[lane] = upper * upper / larger(rest - square_error, upper * upper);
    }
    [low, high]
}

/// QᵀPe by shuffle and column.
type Sums = [[LaneRow; MAX_COLUMNS]; 4];

/// An entry of a basis: one number for all lanes, or one for each.
trait Entry: Sized {
    /// One of the vectors that make up the lanes.
    fn vector<S: Simd>(&self, simd: S, vector: usize) -> S::f32s;
}

impl Entry for f32 {
    #[inline(always)]
    fn vector<S: Simd>(&self, simd: S, _: usize) -> S::f32s {
        simd.splat_f32s(*self)
    }
}

impl Entry for LaneRow {
    #[inline(always)]
    fn vector<S: Simd>(&self, _: S, vector: usize) -> S::f32s {
        S::as_simd_f32s(&self.0).0[vector]
    }
}

/// One plane under four shuffles.
struct Sweep<'a, S> {
    simd: S,
    residuals: [&'a [LaneRow]; 4],
    sources: &'a [[u32; 4]],
}

impl<S: Simd> Sweep<'_, S> {
    /// Multiplies by the few columns that `basis` holds row by row.
    #[inline(always)]
    fn over<T: Entry>(&self, basis: &[T], out: &mut Sums) {
        match basis.len() / self.sources.len() {
            1 => self.multiply::<T, 1>(basis, out),
            2 => self.multiply::<T, 2>(basis, out),
            3 => self.multiply::<T, 3>(basis, out),
            4 => self.multiply::<T, 4>(basis, out),
            5 => self.multiply::<T, 5>(basis, out),
            _ => self.multiply::<T, 6>(basis, out),
        }
    }

    /// Not inlined, so that the inner loop gets all the registers.
    #[inline(never)]
    fn multiply<T: Entry, const COLUMNS: usize>(&self, basis: &[T], out: &mut Sums) {
        let (simd, rows) = (self.simd, self.sources.len());
        simd.vectorize(
            #[inline(always)]
            || {
                // As many vectors of shuffled residuals at a time as leave their sums in registers,
                // and from as few shuffles as can be, since those share an index and a cache line.
                let at_once = if S::REGISTER_COUNT >= 32 || COLUMNS <= 3 { 4 } else { 2 };
                let vectors = LANES / S::F32_LANES;
                for first in (0..4 * vectors).step_by(at_once) {
                    let offset = if vectors > at_once { first % vectors } else { 0 };
                    let place = |at: usize| ((first / vectors + at / vectors) % 4, offset + at % vectors);
                    let residuals: [&[LaneRow]; 4] = from_fn(|at| &self.residuals[place(at).0][..rows]);
                    let mut sums = [[simd.splat_f32s(0.0); COLUMNS]; 4];
                    for (sources, axes) in self.sources.iter().zip(basis.as_chunks::<COLUMNS>().0) {
                        let mut values = [simd.splat_f32s(0.0); 4];
                        for at in 0..at_once {
                            values[at] = residuals[at][sources[place(at).0] as usize].vector(simd, place(at).1);
                        }
                        for column in 0..COLUMNS {
                            for at in 0..at_once {
                                let axis = axes[column].vector(simd, place(at).1);
                                sums[at][column] = simd.mul_add_e_f32s(axis, values[at], sums[at][column]);
                            }
                        }
                    }
                    for at in 0..at_once {
                        for column in 0..COLUMNS {
                            S::as_mut_simd_f32s(&mut out[place(at).0][column].0).0[place(at).1] = sums[at][column];
                        }
                    }
                }
            },
        );
    }
}
