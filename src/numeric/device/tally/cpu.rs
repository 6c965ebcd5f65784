//! The CPU's twin of `shaders/permute.wgsl`. It also takes tiles with gaps, which the shader does not.

use std::{array::from_fn, ops::Range};

use pulp::{Arch, Simd, WithSimd};

use super::{LANES, Lanes, Layout, Line, MOST_COLUMNS, Pack, Shuffles, Tally};
use crate::{
    base::{error::Result, parallel::spread, progress::Progress},
    numeric::batch::segments,
};

/// Shuffles in one task: enough to pay for bringing a plane into the cache.
const TASK_SHUFFLES: usize = 64;

/// Multiplications between two looks at whether the job was cancelled, unless four shuffles take more.
const UNWATCHED_PRODUCTS: usize = 1 << 27;

pub(crate) fn tally(pack: &Pack, shuffles: &Shuffles, progress: &Progress) -> Result<Tally> {
    let length = (UNWATCHED_PRODUCTS / pack.plane_products()).clamp(4, TASK_SHUFFLES).next_multiple_of(4);
    let tasks =
        (0..pack.tiles.len()).flat_map(|tile| segments(0..shuffles.len(), length).map(move |some| (tile, some)));
    let tasks: Vec<(usize, Range<usize>)> = tasks.collect();
    let run = |(tile, some): &(usize, Range<usize>)| {
        run(pack, shuffles, pack.tiles[*tile].planes.clone(), some.clone(), progress)
    };
    let mut whole = Tally { counts: vec![0; pack.thresholds.len() * LANES], ..Tally::default() };
    for ((tile, _), part) in tasks.iter().zip(spread(&tasks).try_map(run)?) {
        let counts = &mut whole.counts[pack.tiles[*tile].planes.start * LANES..];
        counts.iter_mut().zip(part.counts).for_each(|(count, more)| *count += more);
        whole.doubtful.extend(part.doubtful);
        whole.maxima.extend(part.maxima);
    }
    Ok(whole)
}

/// The tally of some planes of one tile, with counts from the first of them on. `some` starts at a
/// multiple of four.
pub(crate) fn run(
    pack: &Pack,
    shuffles: &Shuffles,
    planes: Range<usize>,
    some: Range<usize>,
    progress: &Progress,
) -> Result<Tally> {
    Arch::new().dispatch(Task { pack, shuffles, planes, some, progress })
}

struct Task<'a> {
    pack: &'a Pack,
    shuffles: &'a Shuffles,
    planes: Range<usize>,
    some: Range<usize>,
    progress: &'a Progress,
}

impl WithSimd for Task<'_> {
    type Output = Result<Tally>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Result<Tally> {
        let Self { pack, shuffles, planes, some, progress } = self;
        let (tile, rows, pass_values) = (&pack.tiles[pack.tile_of(planes.start)], pack.rows, pack.rows * pack.columns);
        let mut tally = Tally { counts: vec![0; planes.len() * LANES], ..Tally::default() };
        tally.maxima.resize(if pack.keeps_maxima { some.len() } else { 0 }, [[0.0; LANES]; 2]);
        let lanes_of = |(row, &gaps): (usize, &u16)| {
            (0..LANES).filter(move |lane| gaps >> lane & 1 != 0).map(move |lane| (row, lane))
        };
        let holes: Vec<(usize, usize)> = tile.gaps.iter().enumerate().flat_map(lanes_of).collect();
        let (mut filled, mut sums) = (Vec::new(), Sums::default());

        for (plane, counts) in planes.zip(tally.counts.as_chunks_mut::<LANES>().0) {
            progress.proceed()?;
            let residuals = &tile.residuals[(plane - tile.planes.start) * rows..][..rows];
            if !holes.is_empty() {
                filled = residuals.repeat(4);
            }
            for first in some.clone().step_by(4) {
                // Once each gap holds the residual that it leads to, the plain shuffle is the right one.
                for (which, filled) in filled.chunks_exact_mut(rows).enumerate() {
                    let shuffle = shuffles.get(first + which);
                    for &(row, lane) in &holes {
                        let source = shuffle.usable_source(row, |row| tile.gaps[row] >> lane & 1 != 0);
                        filled[row].0[lane] = residuals[source].0[lane];
                    }
                }
                let sweep = Sweep {
                    simd,
                    residuals: from_fn(
                        |which| if holes.is_empty() { residuals } else { &filled[which * rows..][..rows] },
                    ),
                    sources: shuffles.four(first),
                };
                let (mut along, mut other_squares) = ([[0.0; LANES]; 4], [[0.0; LANES]; 4]);
                if pack.layout == Layout::Directed {
                    sweep.over(&tile.own, &mut sums);
                    along = from_fn(|which| sums[which][0].0);
                    other_squares = from_fn(|which| from_fn(|lane| -along[which][lane] * along[which][lane]));
                }
                for pass in 0..pack.passes {
                    let values = pass * pass_values..(pass + 1) * pass_values;
                    match pack.layout {
                        Layout::Own => sweep.over(&tile.own[values], &mut sums),
                        _ => sweep.over(&pack.bases[tile.basis][values], &mut sums),
                    }
                    let tested = usize::from(pass == 0 && pack.layout != Layout::Directed);
                    if tested == 1 {
                        along = from_fn(|which| sums[which][0].0);
                    }
                    for (squares, sums) in other_squares.iter_mut().zip(&sums) {
                        for Line(sum) in &sums[tested..pack.columns] {
                            *squares = from_fn(|lane| squares[lane] + sum[lane] * sum[lane]);
                        }
                    }
                }
                for (shuffle, (along, other_squares)) in (first..some.end).zip(along.iter().zip(&other_squares)) {
                    let ([low, high], thresholds) =
                        (bounds(along, other_squares, pack.doubts()), &pack.thresholds[plane]);
                    let doubtful = |lane: usize| (low[lane] < thresholds[lane]) & (high[lane] >= thresholds[lane]);
                    *counts = from_fn(|lane| counts[lane] + u32::from(low[lane] >= thresholds[lane]));
                    if (0..LANES).fold(false, |any, lane| any | doubtful(lane)) {
                        let lanes = (0..LANES).filter(|&lane| doubtful(lane));
                        tally.doubtful.extend(lanes.map(|lane| [(plane * LANES + lane) as u32, shuffle as u32]));
                    }
                    if let Some([lows, highs]) = tally.maxima.get_mut(shuffle - some.start) {
                        *lows = from_fn(|lane| larger(low[lane], lows[lane]));
                        *highs = from_fn(|lane| larger(high[lane], highs[lane]));
                    }
                }
            }
        }
        Ok(tally)
    }
}

/// One instruction, where `f32::max` must also care for NaN.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// The least and the most that each lane's partial r² can be.
#[inline(always)]
fn bounds(along: &Lanes, other_squares: &Lanes, (entry_doubt, square_doubt): (f32, f32)) -> [Lanes; 2] {
    let (mut low, mut high) = ([0.0; LANES], [0.0; LANES]);
    for lane in 0..LANES {
        let (size, rest) = (along[lane].abs(), 1.0 - other_squares[lane]);
        let (least, most) = (larger(size - entry_doubt, 0.0), size + entry_doubt);
        low[lane] = least * least / larger(rest + square_doubt, square_doubt);
        high[lane] = most * most / larger(rest - square_doubt, most * most);
    }
    [low, high]
}

/// QᵀPe by shuffle and column.
type Sums = [[Line; MOST_COLUMNS]; 4];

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

impl Entry for Line {
    #[inline(always)]
    fn vector<S: Simd>(&self, _: S, vector: usize) -> S::f32s {
        S::as_simd_f32s(&self.0).0[vector]
    }
}

/// One plane under four shuffles.
struct Sweep<'a, S> {
    simd: S,
    residuals: [&'a [Line]; 4],
    sources: &'a [[u32; 4]],
}

impl<S: Simd> Sweep<'_, S> {
    /// Multiplies by the few columns that `basis` holds row by row.
    #[inline(always)]
    fn over<T: Entry>(&self, basis: &[T], out: &mut Sums) {
        match basis.len() / self.sources.len() {
            1 => self.apart::<T, 1>(basis, out),
            2 => self.apart::<T, 2>(basis, out),
            3 => self.apart::<T, 3>(basis, out),
            4 => self.apart::<T, 4>(basis, out),
            5 => self.apart::<T, 5>(basis, out),
            _ => self.apart::<T, 6>(basis, out),
        }
    }

    /// As a function of its own, the inner loop gets all the registers.
    #[inline(never)]
    fn apart<T: Entry, const COLUMNS: usize>(&self, basis: &[T], out: &mut Sums) {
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
                    let residuals: [&[Line]; 4] = from_fn(|at| &self.residuals[place(at).0][..rows]);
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
