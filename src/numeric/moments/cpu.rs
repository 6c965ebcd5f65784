//! The moments of one group on the CPU, a tile at a time, with every core on a long one.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{
    CrossProducts, Moments, Pairwise, Tile,
    narrow::{self, Narrow},
    row_major::{RowMajorTargets, RowMajorTile},
};
use crate::{
    base::{
        lanes::MAX_LANES,
        parallel::reduce_in_order,
        vectors::{Vectors, vectorised},
    },
    numeric::{
        batch::{Block, Part, Reader, segments},
        linalg::products::{DotProducts, Entries, block_side},
    },
};

/// Rows in a tile. Longer tiles spend less on horizontal sums; shorter ones keep more digits and
/// stay in cache.
const TILE_ROWS: usize = 512;

/// Wider tiles have half the rows: with their copy and the next one they would otherwise outgrow
/// the 1 MiB L2 cache of an AMD Zen 5 core.
const WIDE_COLUMNS: usize = 72;

/// A tile this short prefetches as many values of the next rows in one go.
const SHORT_ROWS: usize = 48;

/// With more terms, their products cost more than transposing the targets does.
const MAX_ROW_MAJOR_TERMS: usize = 16;

/// Values above which a group is worth halving between threads.
const SPLIT_VALUES: usize = 1 << 20;

/// One thread's scratch space for forming moments. It allocates only while it grows.
#[derive(Default)]
pub(crate) struct Accumulator {
    vectors: Vectors,
    tile: Tile,
    sum: Pairwise,
    is_cancellable: bool,
}

impl Accumulator {
    /// One that leaves out the rest of a long group once its batch is cancelled. Its caller must ask the
    /// batch's progress before any result is used.
    pub fn cancellable() -> Self {
        Self { is_cancellable: true, ..Self::default() }
    }

    /// The moments of `part`, whose targets `reader` must have selected.
    #[inline]
    pub fn of(&mut self, reader: &mut Reader<'_>, part: Part<'_>, wanted: CrossProducts) -> &Moments {
        let rows = reader.batch.rows_of(part.group);
        self.over(rows, reader, part, wanted)
    }

    /// Writes all the moments of `part` to `out`, whose allocations it keeps or trades for its own.
    #[inline]
    pub fn write(&mut self, reader: &mut Reader<'_>, part: Part<'_>, out: &mut Moments) {
        self.write_over(reader.batch.rows_of(part.group), reader, part, out);
    }

    /// Like [`Self::write`], on some rows of the group.
    #[inline]
    pub fn write_over(&mut self, rows: Range<usize>, reader: &mut Reader<'_>, part: Part<'_>, out: &mut Moments) {
        if rows.len() <= TILE_ROWS {
            reader.load(rows.clone());
            one_tile(
                self.vectors,
                OneTile { tile: &mut self.tile, reader, part, rows, wanted: CrossProducts::All, out },
            );
        } else {
            self.over(rows, reader, part, CrossProducts::All);
            std::mem::swap(&mut self.sum.stack[0], out);
        }
    }

    /// The moments of all the targets of a block of one group, if they can be read where they lie: row by
    /// row, unweighted and complete. It leaves `reader` with no targets selected.
    pub fn of_row_major(&mut self, reader: &mut Reader<'_>, block: &Block) -> Option<&Moments> {
        let (batch, group, count) = (reader.batch, block.groups.start, block.targets.len());
        let (values, stride, group_rows) =
            (batch.targets.0.borrow_rows()?, batch.targets.width(), batch.rows_of(group));
        // A long group is not taken here, since `over` splits it between threads.
        let is_suited = block.groups.len() == 1
            && batch.weights.is_none()
            && (2 * MAX_LANES..).contains(&count)
            && batch.terms.width() <= MAX_ROW_MAJOR_TERMS
            && (1..=SPLIT_VALUES / count).contains(&group_rows.len());
        if !is_suited {
            return None;
        }
        reader.select(0..0);
        let is_complete = segments(group_rows, TILE_ROWS).all(|rows| {
            reader.load(rows.clone());
            let targets =
                RowMajorTargets { values: &values[rows.start * stride + block.targets.start..], stride, count };
            let (tile, out) = (&mut self.tile, self.sum.next());
            let is_complete = self.vectors.dispatch(RowMajorTile { reader, group, rows, targets, tile, out });
            if is_complete {
                self.sum.push();
            }
            is_complete
        });
        if !is_complete {
            self.sum.pushed = 0;
        }
        is_complete.then(|| self.sum.total())
    }

    /// Like [`Self::of`], on some rows of the group.
    pub fn over(
        &mut self,
        rows: Range<usize>,
        reader: &mut Reader<'_>,
        part: Part<'_>,
        wanted: CrossProducts,
    ) -> &Moments {
        let width = reader.batch.terms.width() + part.targets.len();
        let max_rows = (SPLIT_VALUES / width.max(1)).max(4 * TILE_ROWS);
        if rows.len() > max_rows {
            let (batch, targets, vectors, is_cancellable) =
                (reader.batch, reader.targets(), self.vectors, self.is_cancellable);
            let sum = |rows| {
                let is_cancelled = is_cancellable && batch.progress.proceed().is_err();
                (!is_cancelled).then(|| {
                    let mut reader = Reader::new(batch, targets.clone());
                    Self { vectors, ..Self::default() }.over(rows, &mut reader, part, wanted).clone()
                })
            };
            let merge = |first: Option<Moments>, second: Option<Moments>| {
                let (mut first, second) = first.zip(second)?;
                vectorised(
                    #[inline(always)]
                    || first.merge(&second),
                );
                Some(first)
            };
            let Some(total) = reduce_in_order(rows.clone(), max_rows, TILE_ROWS, &sum, &merge) else {
                return self.over(rows.start..rows.start, reader, part, wanted);
            };
            *self.sum.next() = total;
            self.sum.push();
        } else {
            let tile_rows = if width > WIDE_COLUMNS && rows.len() > TILE_ROWS { TILE_ROWS / 2 } else { TILE_ROWS };
            for rows in segments(rows, tile_rows) {
                reader.load(rows.clone());
                let (tile, out) = (&mut self.tile, self.sum.next());
                one_tile(self.vectors, OneTile { tile, reader, part, rows, wanted, out });
                self.sum.push();
            }
        }
        self.sum.total()
    }
}

#[inline]
fn one_tile(vectors: Vectors, work: OneTile<'_, '_>) {
    let OneTile { reader, part, .. } = work;
    let is_plain = !part.gaps && reader.batch.weights.is_none() && !work.rows.is_empty();
    if let (&[target], true) = (part.targets, is_plain && reader.batch.terms.width() <= narrow::MAX_TERMS)
        && vectors.dispatch(Narrow { reader, target, rows: work.rows.clone(), out: &mut *work.out })
    {
        return;
    }
    vectors.dispatch(work);
}

struct OneTile<'a, 'b> {
    tile: &'a mut Tile,
    reader: &'a Reader<'b>,
    part: Part<'a>,
    rows: Range<usize>,
    wanted: CrossProducts,
    out: &'a mut Moments,
}

impl WithSimd for OneTile<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let terms = self.reader.batch.terms.width();
        // The next tile is prefetched during this one: up to a column in each block of products, and the rest in staging.
        let (rows, width) = (self.rows.len(), terms + self.part.targets.len());
        let first = self.wanted.first_column(terms);
        let blocks = (terms * (2 * width - first - terms) / (2 * block_side::<S>().pow(2))).max(1);
        let (staging_pace, product_pace) = if rows <= SHORT_ROWS {
            self.reader.ahead.fetch(rows * width + 8);
            (0, 0)
        } else if blocks >= width {
            (0, (rows * width).div_ceil(blocks) + 8)
        } else {
            ((rows * (width - blocks)).div_ceil(width) + 8, rows)
        };
        self.tile.stage(simd, self.reader, self.part, self.rows, staging_pace);
        self.out.begin(terms, self.tile.counts, self.tile.columns.iter().copied());
        let products = DotProducts {
            a: self.tile.view::<S>(0..terms),
            b: self.tile.view::<S>(first..width),
            entries: if self.wanted == CrossProducts::All { Entries::AboveDiagonal } else { Entries::All },
            out: &mut self.out.cross[first * terms..],
            accumulates: false,
            ahead: &self.reader.ahead,
            pace: product_pace,
        };
        products.with_simd(simd);
        self.out.centre(self.wanted);
    }
}
