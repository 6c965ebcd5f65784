//! The rows of the current fits: centred, masked and kept in cache, or for a long group read again on all threads.

use super::{ColumnStatistics, Prefetch, RowLoss, RowTile, TILE, TileScratch, tile::EXTRAS};
use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use pulp::Simd;

use crate::{
    base::{
        lanes::{Lane, Vector},
        parallel,
        vectors::compiled_for,
    },
    numeric::{
        batch::{Batch, Block, Part, Reader, segments},
        linalg::prefetch::Ahead,
    },
};

/// A group with more values than this is read again for each pass, so that it may be of any size.
const HELD_VALUES: usize = 1 << 19;

/// The tiles of such a group that one thread takes at a time.
const TASK_TILES: usize = 32;

/// The fewest passes that a fit takes, over which the next one's rows are fetched.
const PASSES: usize = 4;

/// One fit of a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FitIndex {
    pub group: usize,
    pub target: usize,
}

impl FitIndex {
    /// The same fit as a part of the batch.
    pub fn part(&self) -> Part<'_> {
        Part::new(self.group, std::slice::from_ref(&self.target))
    }

    /// The fits of a block, in its order.
    pub fn all(block: &Block) -> impl Iterator<Item = Self> {
        block.groups.clone().flat_map(|group| block.targets.clone().map(move |target| Self { group, target }))
    }
}

pub(crate) struct StagedRows<'a, S: Simd> {
    batch: &'a Batch<'a>,
    zero: Vector<S>,
    /// The first `held` are in use.
    tiles: Vec<RowTile<S>>,
    held: usize,
    /// The fit, if its rows are not held.
    long: Option<FitIndex>,
    scratch: Box<TileScratch<S>>,
    /// The next rows, which are fetched during the passes. Threads that share a long group never touch it.
    ahead: Mutex<Ahead<'a>>,
    pub is_along: bool,
    pub statistics: ColumnStatistics<S>,
    /// What is subtracted from each column: about its mean if there is an intercept.
    pub centres: Vec<Vector<S>>,
    /// 1 for a column that takes part, and 0 for one that is cleared.
    pub kept: Vec<Vector<S>>,
    /// An upper triangle that then multiplies the design, if it is not empty.
    pub basis: Vec<Vector<S>>,
}

impl<'a, S: Simd> StagedRows<'a, S> {
    pub fn new(simd: S, batch: &'a Batch<'a>) -> Self {
        let zero = Vector::from_fn(simd, |_| 0.0);
        let (centres, statistics) = (vec![zero; batch.coefficients()], ColumnStatistics::new(zero, 0, Vec::new()));
        let (tiles, scratch, kept, basis) = (Vec::new(), Box::new([[zero; TILE]; _]), centres.clone(), Vec::new());
        Self {
            batch,
            zero,
            tiles,
            held: 0,
            long: None,
            ahead: Mutex::default(),
            scratch,
            is_along: true,
            statistics,
            centres,
            kept,
            basis,
        }
    }

    /// Loads one fit along the lanes, or some across them, whose rows `reader` must then hold. Columns that
    /// are constant beside an intercept, or zero, are cleared, as are those that are not among `kept`.
    #[inline(never)]
    pub fn load(&mut self, reader: &mut Reader<'_>, places: &[FitIndex], is_along: bool, kept: Option<&[usize]>) {
        let (batch, zero, width) = (self.batch, self.zero, self.centres.len());
        let longest = places.iter().map(|place| batch.rows_of(place.group).len()).max().unwrap_or(0);
        let is_long = is_along && longest * (width + EXTRAS) > HELD_VALUES && longest > TILE * S::F64_LANES;
        let length = if is_along { longest.div_ceil(S::F64_LANES) } else { longest };
        (self.is_along, self.long) = (is_along, is_long.then(|| places[0]));
        self.held = if is_long { 0 } else { length.div_ceil(TILE) };
        self.tiles.resize_with(self.tiles.len().max(self.held), RowTile::default);
        self.basis.clear();
        self.statistics = ColumnStatistics::new(zero, width, std::mem::take(&mut self.statistics.columns));
        if let Some(place) = self.long {
            let count = |statistics: &mut ColumnStatistics<S>,
                         tile: &mut RowTile<S>,
                         scratch: &mut TileScratch<S>,
                         _: Prefetch<'_, '_>| {
                compiled_for(
                    zero.simd(),
                    #[inline(always)]
                    || statistics.add(tile, &mut scratch[0]),
                );
            };
            self.statistics =
                self.reduce_tiles(place, batch.rows_of(place.group), &self.statistics, &count, &ColumnStatistics::join);
        }
        compiled_for(
            zero.simd(),
            #[inline(always)]
            || {
                for (index, tile) in self.tiles[..self.held].iter_mut().enumerate() {
                    read(tile, reader, places, is_along, index * TILE, &mut self.scratch);
                    self.statistics.add(tile, &mut self.scratch[0]);
                }
                if is_along {
                    self.statistics.fold();
                }
                for (index, extent) in self.statistics.columns.iter().enumerate() {
                    let mean = (extent.sum / self.statistics.rows).max(extent.low).min(extent.high);
                    self.centres[index] = if batch.intercept && index > 0 { mean } else { zero };
                    let is_flat = (extent.low - self.centres[index]).is_zero() & (extent.high - extent.low).is_zero();
                    let is_wanted = kept.is_none_or(|kept| kept.binary_search(&index).is_ok());
                    self.kept[index] = zero.splat(f64::from(is_wanted)).only(!is_flat);
                }
                for tile in &mut self.tiles[..self.held] {
                    tile.centre(&self.centres, &self.kept, &mut self.scratch[0]);
                }
            },
        );
    }

    /// Takes from `reader` the addresses of the next rows, to prefetch them.
    pub fn expect(&mut self, reader: &mut Reader<'a>) {
        self.ahead = std::mem::take(&mut reader.ahead).into();
    }

    /// Multiplies the design by an upper triangle. This can be done once.
    #[inline(always)]
    pub fn transform(&mut self, triangle: &[Vector<S>]) {
        self.basis.extend_from_slice(triangle);
        for tile in &mut self.tiles[..self.held] {
            tile.transform(triangle, &mut self.scratch[0]);
        }
    }

    /// Turns the coefficients of the design as it now is into those of the centred columns.
    #[inline(always)]
    pub fn in_centred_columns(&self, coefficients: &[Vector<S>], out: &mut [Vector<S>]) {
        if self.basis.is_empty() {
            return out.copy_from_slice(coefficients);
        }
        out.fill(self.zero);
        for (column, &coefficient) in self.basis.chunks_exact(out.len()).zip(coefficients) {
            for (out, entry) in out.iter_mut().zip(column) {
                *out = entry.mul_add(coefficient, *out);
            }
        }
    }

    /// Writes the sums over all tiles of what `loss` adds.
    #[inline(always)]
    pub fn sum(&mut self, sums: &mut Vec<Vector<S>>, loss: &dyn RowLoss<S>) {
        sums.fill(self.zero);
        if let Some(place) = self.long {
            *sums = self.sum_long(place, sums, loss);
        }
        let next = Prefetch { ahead: self.ahead.get_mut().unwrap_or_else(PoisonError::into_inner), passes: PASSES };
        for tile in &self.tiles[..self.held] {
            loss.add(tile, &mut self.scratch, sums, next);
        }
        if self.is_along {
            for sum in sums {
                *sum = sum.total();
            }
        }
    }

    /// The most additions that one value goes through on its way into a sum.
    pub fn additions(&self, rows: usize) -> usize {
        rows.min(TILE) + if self.long.is_some() { 2 * TASK_TILES } else { self.held }
    }

    /// Calls `visit` with each tile in turn.
    pub fn visit(&mut self, visit: &mut dyn FnMut(&RowTile<S>, &mut TileScratch<S>)) {
        if let Some(place) = self.long {
            self.stream(place, self.batch.rows_of(place.group), |tile, scratch, _| {
                self.prepare(tile, scratch);
                visit(tile, scratch);
            });
        }
        self.tiles[..self.held].iter().for_each(|tile| visit(tile, &mut self.scratch));
    }

    #[inline(never)]
    fn sum_long(&self, place: FitIndex, zeros: &Vec<Vector<S>>, loss: &dyn RowLoss<S>) -> Vec<Vector<S>> {
        let add =
            |sums: &mut Vec<Vector<S>>, tile: &mut RowTile<S>, scratch: &mut TileScratch<S>, next: Prefetch<'_, '_>| {
                self.prepare(tile, scratch);
                loss.add(tile, scratch, sums, next);
            };
        let join = |mut sums: Vec<Vector<S>>, others: Vec<Vector<S>>| {
            compiled_for(
                self.zero.simd(),
                #[inline(always)]
                || sums.iter_mut().zip(others).for_each(|(sum, other)| *sum += other),
            );
            sums
        };
        self.reduce_tiles(place, self.batch.rows_of(place.group), zeros, &add, &join)
    }

    #[inline(never)]
    fn prepare(&self, tile: &mut RowTile<S>, scratch: &mut TileScratch<S>) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                tile.centre(&self.centres, &self.kept, &mut scratch[0]);
                if !self.basis.is_empty() {
                    tile.transform(&self.basis, &mut scratch[0]);
                }
            },
        );
    }

    /// Folds some rows' masked tiles in a fixed tree, so that the number of threads changes nothing.
    fn reduce_tiles<T: Clone + Send + Sync>(
        &self,
        place: FitIndex,
        rows: Range<usize>,
        empty: &T,
        add: &(impl Fn(&mut T, &mut RowTile<S>, &mut TileScratch<S>, Prefetch<'_, '_>) + Sync),
        join: &(impl Fn(T, T) -> T + Sync),
    ) -> T {
        let sum = |rows| {
            let mut total = empty.clone();
            self.stream(place, rows, |tile, scratch, next| add(&mut total, tile, scratch, next));
            total
        };
        parallel::reduce_in_order(rows, TASK_TILES * TILE * S::F64_LANES, TILE * S::F64_LANES, &sum, join)
    }

    /// Reads some rows a tile at a time, until the batch is cancelled.
    fn stream(
        &self,
        place: FitIndex,
        rows: Range<usize>,
        mut visit: impl FnMut(&mut RowTile<S>, &mut TileScratch<S>, Prefetch<'_, '_>),
    ) {
        let (mut reader, start) =
            (Reader::new(self.batch, place.target..place.target + 1), self.batch.offsets[place.group]);
        let (mut tile, mut scratch) = (RowTile::default(), self.scratch.clone());
        for rows in segments(rows, TILE * S::F64_LANES).take_while(|_| self.batch.progress.proceed().is_ok()) {
            read(&mut tile, &mut reader, &[place], true, (rows.start - start) / S::F64_LANES, &mut scratch);
            visit(&mut tile, &mut scratch, Prefetch { ahead: &reader.ahead, passes: 1 });
        }
    }
}

/// Fills and masks the tile that begins at the vector `first`.
#[inline(never)]
fn read<S: Simd>(
    tile: &mut RowTile<S>,
    reader: &mut Reader<'_>,
    places: &[FitIndex],
    is_along: bool,
    first: usize,
    scratch: &mut TileScratch<S>,
) {
    let (simd, batch, step) = (scratch[0][0].simd(), reader.batch, if is_along { S::F64_LANES } else { 1 });
    let rows_of = |place: &FitIndex| {
        let all = batch.rows_of(place.group);
        all.end.min(all.start + first * step)..all.end.min(all.start + (first + TILE) * step)
    };
    let length = places.iter().map(|place| rows_of(place).len().div_ceil(step)).max().unwrap_or(0);
    compiled_for(
        simd,
        #[inline(always)]
        || {
            tile.begin(simd, reader, length);
            for (lane, place) in places.iter().enumerate() {
                reader.load(rows_of(place));
                tile.copy(reader, place.target, rows_of(place), (!is_along).then_some(lane));
            }
            tile.mask(&mut scratch[0]);
        },
    );
}
