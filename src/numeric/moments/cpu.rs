//! The moments of one group on the CPU, a tile at a time, with every core on a long one.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::{Moments, Pairwise, Tile, Wanted, products};
use crate::numeric::batch::{Part, Reader, segments};

/// Rows in a tile. Longer tiles spend less on horizontal sums; shorter ones keep more digits and
/// stay in cache.
const TILE_ROWS: usize = 512;

/// Wider tiles have half the rows: with their copy and the next one they would otherwise outgrow
/// the 1 MiB L2 cache of an AMD Zen 5 core.
const WIDE_COLUMNS: usize = 72;

/// A tile this short fetches its share of the next rows in one go.
const SHORT_ROWS: usize = 48;

/// Values above which a group is worth halving between threads.
const SPLIT_VALUES: usize = 1 << 20;

/// One thread's scratch space for forming moments. It allocates only while it grows.
#[derive(Default)]
pub(crate) struct Gram {
    arch: Arch,
    tile: Tile,
    sum: Pairwise,
}

impl Gram {
    /// The moments of `part`, whose targets `reader` must have selected.
    #[inline]
    pub fn of(&mut self, reader: &mut Reader<'_>, part: Part<'_>, wanted: Wanted) -> &Moments {
        let rows = reader.batch.rows_of(part.group);
        self.over(rows, reader, part, wanted)
    }

    /// Like [`Self::of`], on some rows of the group.
    pub fn over(&mut self, rows: Range<usize>, reader: &mut Reader<'_>, part: Part<'_>, wanted: Wanted) -> &Moments {
        let width = reader.batch.terms.width() + part.targets.len();
        if rows.len() * width > SPLIT_VALUES && rows.len() > 4 * TILE_ROWS {
            // Only XᵀX of a group this long can outlast a cancellation. What is left of it is thrown away.
            if wanted == Wanted::All && reader.batch.progress.advance(0).is_err() {
                return self.over(rows.start..rows.start, reader, part, wanted);
            }
            let middle = rows.start + (rows.len() / 2).next_multiple_of(TILE_ROWS);
            let (batch, targets) = (reader.batch, reader.targets());
            let half = |rows| {
                let mut reader = Reader::new(batch, targets.clone());
                Self::default().over(rows, &mut reader, part, wanted).clone()
            };
            let (first, second) = rayon::join(|| half(rows.start..middle), || half(middle..rows.end));
            for moments in [first, second] {
                *self.sum.next() = moments;
                self.sum.push();
            }
        } else {
            let tile_rows = if width > WIDE_COLUMNS && rows.len() > TILE_ROWS { TILE_ROWS / 2 } else { TILE_ROWS };
            for rows in segments(rows, tile_rows) {
                reader.load(rows.clone());
                let (tile, out) = (&mut self.tile, self.sum.next());
                self.arch.dispatch(OneTile { tile, reader, part, rows, wanted, out });
                self.sum.push();
            }
        }
        self.sum.total()
    }
}

struct OneTile<'a, 'b> {
    tile: &'a mut Tile,
    reader: &'a Reader<'b>,
    part: Part<'a>,
    rows: Range<usize>,
    wanted: Wanted,
    out: &'a mut Moments,
}

impl WithSimd for OneTile<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let terms = self.reader.batch.terms.width();
        // The squares fetch what they can of the next tile, up to a column each, and staging the rest.
        let (rows, width) = (self.rows.len(), terms + self.part.targets.len());
        let squares = products::squares::<S>(terms, width, self.wanted);
        let (early, late) = if rows <= SHORT_ROWS {
            self.reader.ahead.fetch(rows * width + 8);
            (0, 0)
        } else if squares >= width {
            (0, (rows * width).div_ceil(squares) + 8)
        } else {
            ((rows * (width - squares)).div_ceil(width) + 8, rows)
        };
        self.tile.stage(simd, self.reader, self.part, self.rows, early);
        self.out.begin(terms, self.tile.counts, self.tile.columns.iter().copied());
        products::multiply(simd, self.tile, terms, self.wanted, &mut self.out.cross, &self.reader.ahead, late);
        self.out.centre(self.wanted);
    }
}
