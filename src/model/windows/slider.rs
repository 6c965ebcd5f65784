//! The moments of a window that slides forward, at a constant cost for each step.
//!
//! No row is ever subtracted, and no shift comes from outside the window, so a value that has left
//! leaves no trace. The window is a suffix of the rows before some middle, for which all suffixes
//! were summed in one backward pass, merged with the running sum of the rows since.

use std::ops::Range;

use super::clock::Clock;
use crate::numeric::moments::{Moments, Row};

/// Rows in one running sum before it is folded into a longer one, which keeps the rounding of a
/// sum of n rows near that of 2√n additions for the n that occur.
const RUN_ROWS: usize = 1024;

/// Moments whose weights have decayed to the time of one row.
#[derive(Clone, Default)]
pub(super) struct Stamped {
    pub moments: Moments,
    as_of: usize,
}

impl Stamped {
    #[inline]
    fn age(&mut self, clock: &Clock<'_>, as_of: usize) {
        if self.moments.counts.rows > 0 && as_of > self.as_of && clock.decays() {
            self.moments.decay(clock.half_lives(self.as_of, as_of));
        }
        self.as_of = self.as_of.max(as_of);
    }

    /// Adds `other`, whose rows are newer or older.
    #[inline]
    pub fn absorb(&mut self, clock: &Clock<'_>, other: &Self) {
        if self.moments.counts.rows == 0 {
            return self.copy(other);
        }
        self.age(clock, other.as_of);
        if other.as_of < self.as_of && clock.decays() {
            let mut other = other.clone();
            other.age(clock, self.as_of);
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

/// The rows of a part, one after another: the weight, zero if the row is not usable, then the
/// terms and the targets.
pub(super) struct Rows<'a> {
    pub first: usize,
    pub terms: usize,
    pub width: usize,
    pub values: &'a [f64],
}

impl Rows<'_> {
    #[inline]
    pub fn get(&self, row: usize) -> Row<'_> {
        let values = &self.values[(row - self.first) * (1 + self.width)..][..=self.width];
        Row { weight: values[0], decay: 0.0, values: &values[1..] }
    }
}

/// A sum that grows a row at a time.
#[derive(Default)]
pub(super) struct Running {
    folded: Stamped,
    recent: Stamped,
}

impl Running {
    pub fn restart(&mut self, rows: &Rows<'_>, as_of: usize) {
        for sum in [&mut self.folded, &mut self.recent] {
            sum.moments.clear(rows.terms, rows.width);
            sum.as_of = as_of;
        }
    }

    #[inline]
    pub fn push(&mut self, clock: &Clock<'_>, rows: &Rows<'_>, row: usize) {
        self.recent.age(clock, row);
        let decay = if clock.decays() { clock.half_lives(row, self.recent.as_of) } else { 0.0 };
        self.recent.moments.push(Row { decay, ..rows.get(row) });
        if self.recent.moments.counts.rows == RUN_ROWS {
            self.folded.absorb(clock, &self.recent);
            self.recent.moments.clear(rows.terms, rows.width);
        }
    }

    #[inline]
    pub fn total(&self, clock: &Clock<'_>, out: &mut Stamped) {
        out.copy(&self.recent);
        if self.folded.moments.counts.rows > 0 {
            out.absorb(clock, &self.folded);
        }
    }
}

#[derive(Default)]
pub(super) struct Slider {
    /// `suffixes[i]` sums the rows from `middle - 1 - i` up to `middle`.
    suffixes: Vec<Stamped>,
    middle: usize,
    /// The rows from `middle` up to `end`.
    since: Running,
    end: usize,
    window: Stamped,
}

impl Slider {
    /// Starts at the first of `rows`, with the sum of an expanding window's `earlier` rows.
    pub fn restart(&mut self, rows: &Rows<'_>, earlier: Option<&Stamped>) {
        (self.middle, self.end) = (rows.first, rows.first);
        self.since.restart(rows, rows.first);
        if let Some(earlier) = earlier {
            self.since.folded.copy(earlier);
        }
    }

    /// The moments of `window`, whose ends never move back. It starts before `rows` only if it expands.
    #[inline]
    pub fn slide(&mut self, clock: &Clock<'_>, rows: &Rows<'_>, window: Range<usize>) -> &Moments {
        let start = window.start.max(rows.first);
        if start > self.middle {
            self.suffixes.resize_with(self.suffixes.len().max(window.len()), Stamped::default);
            self.since.restart(rows, window.end.saturating_sub(1));
            for (row, suffix) in window.clone().rev().zip(&mut self.suffixes) {
                self.since.push(clock, rows, row);
                self.since.total(clock, suffix);
            }
            (self.middle, self.end) = (window.end, window.end);
            self.since.restart(rows, window.end.saturating_sub(1));
        }
        for row in std::mem::replace(&mut self.end, window.end)..window.end {
            self.since.push(clock, rows, row);
        }
        self.since.total(clock, &mut self.window);
        if start < self.middle {
            self.window.absorb(clock, &self.suffixes[self.middle - 1 - start]);
        }
        self.window.age(clock, window.end.saturating_sub(1));
        &self.window.moments
    }
}
