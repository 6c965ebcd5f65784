//! The moments of a window that slides forward, at a constant cost for each step.
//!
//! This is the two-stack queue of Tangwongsan, Hirzel and Schneider (2015). No row is ever subtracted, and no shift
//! comes from outside the window, so a value that has left the window leaves no rounding error behind. The window is
//! split at a middle row. The moments of all suffixes of the earlier part are made in one backward pass, and one of
//! them is merged with the running moments of the later part.

use std::ops::Range;

use super::{decay::Decay, rows::WindowRows};
use crate::{
    base::{error::Result, progress::Progress},
    numeric::moments::{Moments, Row},
};

/// Rows in a running sum before it is folded into a longer one, so that rounding grows only with
/// the logarithm of their number. The first fold comes late, since each step after it takes one more merge.
const FIRST_RUN_ROWS: usize = 1024;
const RUN_ROWS: usize = 64;

/// The suffixes that are held at once have about this many values.
const SUFFIX_VALUES: usize = 1 << 16;

/// Moments whose weights have decayed to the time of one row.
#[derive(Clone, Default)]
pub(super) struct DecayedMoments {
    pub moments: Moments,
    as_of: usize,
}

impl DecayedMoments {
    #[inline]
    fn age(&mut self, decay: &Decay<'_>, as_of: usize) {
        if self.moments.counts.rows > 0 && as_of > self.as_of && decay.is_some() {
            self.moments.decay(decay.half_lives(self.as_of, as_of));
        }
        self.as_of = self.as_of.max(as_of);
    }

    /// Adds `other`, whose rows are newer or older.
    #[inline]
    pub fn merge(&mut self, decay: &Decay<'_>, other: &Self) {
        if self.moments.counts.rows == 0 {
            return self.copy(other);
        }
        self.age(decay, other.as_of);
        if other.as_of < self.as_of && decay.is_some() {
            let mut other = other.clone();
            other.age(decay, self.as_of);
            self.moments.merge(&other.moments);
        } else {
            self.moments.merge(&other.moments);
        }
    }

    #[inline]
    fn copy(&mut self, other: &Self) {
        self.as_of = other.as_of;
        self.moments.copy(&other.moments);
    }
}

/// A sum that grows a row at a time.
#[derive(Default)]
pub(super) struct RunningMoments {
    /// Sums of which each has under half the rows of the one before, and their total.
    runs: Vec<DecayedMoments>,
    folded: DecayedMoments,
    recent: DecayedMoments,
    /// The rows or blocks in `recent`.
    pushed: usize,
}

impl RunningMoments {
    pub fn new(rows: &WindowRows, as_of: usize) -> Self {
        let mut running = Self::default();
        running.restart(rows, as_of, None);
        running
    }

    /// Starts over, from no rows or from an `earlier` sum.
    fn restart(&mut self, rows: &WindowRows, as_of: usize, earlier: Option<&DecayedMoments>) {
        self.recent.moments.clear(rows.terms, rows.width);
        (self.recent.as_of, self.pushed) = (as_of, 0);
        self.runs.clear();
        if let Some(earlier) = earlier.filter(|earlier| earlier.moments.counts.rows > 0) {
            self.folded.copy(earlier);
            self.runs.push(earlier.clone());
        }
    }

    #[inline]
    pub fn push(&mut self, decay: &Decay<'_>, rows: &WindowRows, row: usize) {
        self.recent.age(decay, row);
        let age = if decay.is_some() { decay.half_lives(row, self.recent.as_of) } else { 0.0 };
        match rows.blocks.get(row) {
            Some(block) => self.recent.moments.merge(block),
            None => self.recent.moments.push(Row { decay: age, ..rows.get(row) }),
        }
        self.pushed += 1;
        if self.pushed == if self.runs.is_empty() { FIRST_RUN_ROWS } else { RUN_ROWS } {
            self.pushed = 0;
            self.fold(decay, self.recent.clone());
            self.recent.moments.clear(rows.terms, rows.width);
        }
    }

    /// Adds the sum of some more rows.
    #[cold]
    pub fn fold(&mut self, decay: &Decay<'_>, mut run: DecayedMoments) {
        while let Some(last) = self.runs.pop_if(|last| last.moments.counts.rows <= 2 * run.moments.counts.rows) {
            run.merge(decay, &last);
        }
        self.folded.copy(&run);
        self.runs.iter().rev().for_each(|longer| self.folded.merge(decay, longer));
        self.runs.push(run);
    }

    #[inline]
    pub fn total(&self, decay: &Decay<'_>, out: &mut DecayedMoments) {
        out.copy(&self.recent);
        if !self.runs.is_empty() {
            out.merge(decay, &self.folded);
        }
    }
}

/// The sums from each row up to some middle. A long window's are made a block at a time.
#[derive(Default)]
struct SuffixMoments {
    middle: usize,
    block_rows: usize,
    /// `marks[i]` sums the last `i + 1` blocks.
    marks: Vec<DecayedMoments>,
    /// `block[i]` sums the rows from `block_end - 1 - i`.
    block: Vec<DecayedMoments>,
    block_end: usize,
    running: RunningMoments,
}

impl SuffixMoments {
    /// Makes the end of `window` the middle.
    fn restart(
        &mut self,
        decay: &Decay<'_>,
        rows: &WindowRows,
        window: Range<usize>,
        progress: &Progress,
    ) -> Result<()> {
        (self.middle, self.block_end) = (window.end, 0);
        self.block_rows = (SUFFIX_VALUES / ((rows.terms + 5) * rows.width + 16)).max(window.len().isqrt()).max(1);
        self.marks.resize_with(window.len().saturating_sub(1) / self.block_rows, DecayedMoments::default);
        self.running.restart(rows, window.end.saturating_sub(1), None);
        let mut backwards = window.rev();
        for mark in &mut self.marks {
            progress.proceed()?;
            backwards.by_ref().take(self.block_rows).for_each(|row| self.running.push(decay, rows, row));
            self.running.total(decay, mark);
        }
        Ok(())
    }

    /// The sum from `start`, which never moves back.
    #[inline]
    fn from(&mut self, decay: &Decay<'_>, rows: &WindowRows, start: usize) -> &DecayedMoments {
        if start >= self.block_end {
            let later = (self.middle - 1 - start) / self.block_rows;
            self.block_end = self.middle - later * self.block_rows;
            self.block.resize_with(self.block.len().max(self.block_end - start), DecayedMoments::default);
            self.running.restart(rows, self.middle - 1, self.marks[..later].last());
            for (row, suffix) in (start..self.block_end).rev().zip(&mut self.block) {
                self.running.push(decay, rows, row);
                self.running.total(decay, suffix);
            }
        }
        &self.block[self.block_end - 1 - start]
    }
}

#[derive(Default)]
pub(super) struct SlidingMoments {
    suffixes: SuffixMoments,
    /// The rows from the suffixes' middle up to `end`.
    since: RunningMoments,
    start: usize,
    end: usize,
    window: DecayedMoments,
}

impl SlidingMoments {
    /// Starts at the first of `rows`, with the sum of an expanding window's `earlier` rows.
    pub fn restart(&mut self, rows: &WindowRows, earlier: Option<&DecayedMoments>) {
        [self.suffixes.middle, self.start, self.end] = [rows.span.start; 3];
        self.since.restart(rows, rows.span.start, earlier);
    }

    /// The moments of `window`, whose end never moves back, for the caller to keep. It starts before `rows`
    /// only if it expands. A start that moves back costs a pass over the window.
    #[inline]
    pub fn slide(
        &mut self,
        decay: &Decay<'_>,
        rows: &WindowRows,
        window: Range<usize>,
        progress: &Progress,
    ) -> Result<&mut Moments> {
        let start = window.start.max(rows.span.start);
        if start < std::mem::replace(&mut self.start, start) || start > self.suffixes.middle {
            self.suffixes.restart(decay, rows, window.clone(), progress)?;
            self.end = window.end;
            self.since.restart(rows, window.end.saturating_sub(1), None);
        }
        for row in std::mem::replace(&mut self.end, window.end)..window.end {
            progress.proceed()?;
            self.since.push(decay, rows, row);
        }
        self.since.total(decay, &mut self.window);
        if start < self.suffixes.middle {
            self.window.merge(decay, self.suffixes.from(decay, rows, start));
        }
        self.window.age(decay, window.end.saturating_sub(1));
        Ok(&mut self.window.moments)
    }
}
