//! Windows that skip many rows. The rows between any two of their ends are summed once, as a block, and the sliding
//! moments then take whole blocks in place of rows.

use std::ops::Range;

use super::rows::WindowRows;
use crate::{
    base::error::Result,
    numeric::{
        batch::{Batch, Part, Reader},
        moments::{Accumulator, Moments},
    },
};

/// Values that are read at a time, for several blocks.
const LOADED_VALUES: usize = 1 << 13;

/// Blocks may take so many values, even where their rows would take fewer.
const CACHED_VALUES: usize = 1 << 18;

#[derive(Default)]
pub(super) struct WindowBlocks {
    /// Where each block starts, then the end of the last.
    cuts: Vec<usize>,
    /// Each window, as a range of blocks.
    pub windows: Vec<Range<usize>>,
    accumulator: Accumulator,
}

impl WindowBlocks {
    /// Cuts `span` at the ends of the `windows`, if the blocks would be long enough to save time. Tells whether it did.
    pub fn cut(&mut self, batch: &Batch<'_>, windows: &[Range<usize>], span: &Range<usize>) -> bool {
        let width = batch.terms.width() + batch.targets.width();
        let values = 2 * windows.len() * (batch.terms.width() + 5) * width;
        // A tile knows no offsets or trials, which also decide whether a row is usable.
        if span.len() < 4 * windows.len()
            || values > CACHED_VALUES.max(span.len() * width)
            || batch.offset.is_some()
            || batch.trials.is_some()
        {
            return false;
        }
        let starts = windows.iter().map(|window| window.start.max(span.start));
        self.cuts.clear();
        self.cuts.extend([span.start].into_iter().chain(starts).chain(windows.iter().map(|window| window.end)));
        // This sort merges the two rising runs.
        self.cuts.sort();
        self.cuts.dedup();
        let mut cursors = [0; 2];
        let mut place = |side: usize, row: usize| {
            let at = &mut cursors[side];
            while self.cuts[*at] < row {
                *at += 1;
            }
            while *at > 0 && self.cuts[*at] > row {
                *at -= 1;
            }
            *at
        };
        self.windows.clear();
        self.windows.extend(windows.iter().map(|window| place(0, window.start)..place(1, window.end)));
        true
    }

    /// Sums the part's rows in each block that some window holds.
    pub fn sum(&mut self, batch: &Batch<'_>, part: Part<'_>, out: &mut WindowRows) -> Result<()> {
        let (terms, count) = (batch.terms.width(), self.cuts.len() - 1);
        (out.span, out.terms, out.width) = (0..count, terms, terms + part.targets.len());
        out.blocks.resize_with(out.blocks.len().max(count), Moments::default);
        let targets = part.targets[0]..part.targets[part.targets.len() - 1] + 1;
        let max_rows = LOADED_VALUES / (terms + targets.len());
        let (mut reader, mut loaded, mut summed) = (Reader::new(batch, targets), 0..0, 0..0);
        for window in &self.windows {
            // A start may move back, to a block that lay between the earlier windows.
            if window.start > summed.end {
                summed = window.start..window.start;
            }
            for block in (window.start..summed.start).chain(summed.end..window.end) {
                let rows = self.cuts[block]..self.cuts[block + 1];
                if rows.start < loaded.start || rows.end > loaded.end {
                    batch.progress.proceed()?;
                    loaded = rows.start..self.cuts[count].min(rows.start + max_rows);
                    reader.load(loaded.clone());
                }
                self.accumulator.write_over(rows, &mut reader, part, &mut out.blocks[block]);
            }
            summed = summed.start.min(window.start)..summed.end.max(window.end);
        }
        Ok(())
    }
}
