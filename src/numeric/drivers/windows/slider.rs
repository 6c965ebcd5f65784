//! The moments of a window that slides forward, at a constant cost for each step.
//!
//! No row is ever subtracted, and no shift comes from outside the window, so a value that has left
//! leaves no trace. The window is a suffix of the rows before some middle, for which all suffixes
//! were summed in one backward pass, merged with the running sum of the rows since.

use std::ops::Range;

use super::{decay::Decay, rows::Rows};
use crate::{
    base::{error::Result, progress::Progress},
    numeric::moments::{Moments, Row},
};

/// Rows in a running sum before it is folded into a longer one, so that rounding grows only with
/// the logarithm of their number. The first fold comes late, since each step after it takes one more merge.
const FIRST_RUN_ROWS: usize = 1024;
const RUN_ROWS: usize = 64;

/// About the most values in the suffixes that are held at once.
const SUFFIX_VALUES: usize = 1 << 16;

/// Moments whose weights have decayed to the time of one row.
#[derive(Clone, Default)]
pub(super) struct Stamped {
    pub moments: Moments,
    as_of: usize,
}

impl Stamped {
    #[inline]
    fn age(&mut self, decay: &Decay<'_>, as_of: usize) {
        if self.moments.counts.rows > 0 && as_of > self.as_of && decay.is_some() {
            self.moments.decay(decay.half_lives(self.as_of, as_of));
        }
        self.as_of = self.as_of.max(as_of);
    }

    /// Adds `other`, whose rows are newer or older.
    #[inline]
    pub fn absorb(&mut self, decay: &Decay<'_>, other: &Self) {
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
pub(super) struct Running {
    /// Sums of which each has under half the rows of the one before, and their total.
    runs: Vec<Stamped>,
    folded: Stamped,
    recent: Stamped,
}

impl Running {
    pub fn new(rows: &Rows, as_of: usize) -> Self {
        let mut running = Self::default();
        running.restart(rows, as_of, None);
        running
    }

    /// Starts over, from no rows or from an `earlier` sum.
    fn restart(&mut self, rows: &Rows, as_of: usize, earlier: Option<&Stamped>) {
        self.recent.moments.clear(rows.terms, rows.width);
        self.recent.as_of = as_of;
        self.runs.clear();
        if let Some(earlier) = earlier.filter(|earlier| earlier.moments.counts.rows > 0) {
            self.folded.copy(earlier);
            self.runs.push(earlier.clone());
        }
    }

    #[inline]
    pub fn push(&mut self, decay: &Decay<'_>, rows: &Rows, row: usize) {
        self.recent.age(decay, row);
        let age = if decay.is_some() { decay.half_lives(row, self.recent.as_of) } else { 0.0 };
        self.recent.moments.push(Row { decay: age, ..rows.get(row) });
        if self.recent.moments.counts.rows == if self.runs.is_empty() { FIRST_RUN_ROWS } else { RUN_ROWS } {
            self.fold(decay, self.recent.clone());
            self.recent.moments.clear(rows.terms, rows.width);
        }
    }

    /// Adds the sum of some more rows.
    #[cold]
    pub fn fold(&mut self, decay: &Decay<'_>, mut run: Stamped) {
        while let Some(last) = self.runs.pop_if(|last| last.moments.counts.rows <= 2 * run.moments.counts.rows) {
            run.absorb(decay, &last);
        }
        self.folded.copy(&run);
        self.runs.iter().rev().for_each(|longer| self.folded.absorb(decay, longer));
        self.runs.push(run);
    }

    #[inline]
    pub fn total(&self, decay: &Decay<'_>, out: &mut Stamped) {
        out.copy(&self.recent);
        if !self.runs.is_empty() {
            out.absorb(decay, &self.folded);
        }
    }
}

/// The sums from each row up to some middle. A long window's are made a block at a time.
#[derive(Default)]
struct Suffixes {
    middle: usize,
    block_rows: usize,
    /// `marks[i]` sums the last `i + 1` blocks.
    marks: Vec<Stamped>,
    /// `block[i]` sums the rows from `block_end - 1 - i`.
    block: Vec<Stamped>,
    block_end: usize,
    running: Running,
}

impl Suffixes {
    /// Makes the end of `window` the middle.
    fn restart(&mut self, decay: &Decay<'_>, rows: &Rows, window: Range<usize>, progress: &Progress) -> Result<()> {
        (self.middle, self.block_end) = (window.end, 0);
        self.block_rows = (SUFFIX_VALUES / ((rows.terms + 5) * rows.width + 16)).max(window.len().isqrt()).max(1);
        self.marks.resize_with(window.len().saturating_sub(1) / self.block_rows, Stamped::default);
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
    fn from(&mut self, decay: &Decay<'_>, rows: &Rows, start: usize) -> &Stamped {
        if start >= self.block_end {
            let later = (self.middle - 1 - start) / self.block_rows;
            self.block_end = self.middle - later * self.block_rows;
            self.block.resize_with(self.block.len().max(self.block_end - start), Stamped::default);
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
pub(super) struct Slider {
    suffixes: Suffixes,
    /// The rows from the suffixes' middle up to `end`.
    since: Running,
    end: usize,
    window: Stamped,
}

impl Slider {
    /// Starts at the first of `rows`, with the sum of an expanding window's `earlier` rows.
    pub fn restart(&mut self, rows: &Rows, earlier: Option<&Stamped>) {
        (self.suffixes.middle, self.end) = (rows.span.start, rows.span.start);
        self.since.restart(rows, rows.span.start, earlier);
    }

    /// The moments of `window`, whose ends never move back, for the caller to keep. It starts before `rows`
    /// only if it expands.
    #[inline]
    pub fn slide(
        &mut self,
        decay: &Decay<'_>,
        rows: &Rows,
        window: Range<usize>,
        progress: &Progress,
    ) -> Result<&mut Moments> {
        let start = window.start.max(rows.span.start);
        if start > self.suffixes.middle {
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
            self.window.absorb(decay, self.suffixes.from(decay, rows, start));
        }
        self.window.age(decay, window.end.saturating_sub(1));
        Ok(&mut self.window.moments)
    }
}
