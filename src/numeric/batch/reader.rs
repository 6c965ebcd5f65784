//! A window onto a few rows of a batch, small enough to stay in cache.

use std::ops::Range;

use super::{Batch, Columns};
use crate::numeric::linalg::prefetch::Ahead;

enum Role {
    Terms,
    Targets,
    Weights,
    Offset,
    Trials,
}

/// Holds some rows of a batch's terms, of a range of its targets and of its weights, as f64 columns.
pub(crate) struct Reader<'a> {
    pub batch: &'a Batch<'a>,
    targets: Range<usize>,
    rows: Range<usize>,
    /// One for each role.
    windows: [Window<'a>; 5],
    /// As many rows again as are loaded, which are most likely the next to be.
    pub ahead: Ahead<'a>,
}

impl<'a> Reader<'a> {
    pub fn new(batch: &'a Batch<'a>, targets: Range<usize>) -> Self {
        Self { batch, targets, rows: NOTHING, windows: Default::default(), ahead: Ahead::default() }
    }

    /// Selects another range of targets.
    pub fn select(&mut self, targets: Range<usize>) {
        if targets != self.targets {
            (self.targets, self.rows) = (targets, NOTHING);
        }
    }

    pub fn targets(&self) -> Range<usize> {
        self.targets.clone()
    }

    /// Makes `rows` available, unless they already are.
    #[inline]
    pub fn load(&mut self, rows: Range<usize>) {
        if rows.start < self.rows.start || rows.end > self.rows.end {
            self.reload(rows);
        }
    }

    fn reload(&mut self, rows: Range<usize>) {
        let (batch, targets) = (self.batch, self.targets());
        let sources = [
            (Some(&batch.terms), 0..batch.terms.width()),
            (Some(&batch.targets), targets.clone()),
            (batch.weights.as_ref(), 0..1),
            (batch.offset.as_ref(), 0..1),
            (batch.trials.as_ref(), targets),
        ];
        let next = rows.end..batch.rows().min(rows.end + rows.len());
        self.ahead.clear();
        for (window, (source, columns)) in self.windows.iter_mut().zip(sources) {
            let Some(source) = source else { continue };
            window.load(source, columns.clone(), rows.clone());
            if !next.is_empty() {
                source.0.expect(columns, next.clone(), &mut self.ahead);
            }
        }
        self.rows = rows;
    }

    #[inline(always)]
    fn column(&self, role: Role, index: usize, from: usize) -> &[f64] {
        &self.windows[role as usize].column(index)[from - self.rows.start..]
    }

    /// A term's values from the loaded row `from` to the end of the window.
    #[inline]
    pub fn term(&self, term: usize, from: usize) -> &[f64] {
        self.column(Role::Terms, term, from)
    }

    /// Like [`Self::term`], for a selected target, numbered as in the batch.
    #[inline]
    pub fn target(&self, target: usize, from: usize) -> &[f64] {
        self.column(Role::Targets, target - self.targets.start, from)
    }

    /// Like [`Self::term`], for the weights if there are any.
    #[inline]
    pub fn weights(&self, from: usize) -> Option<&[f64]> {
        self.batch.weights.as_ref().map(|_| self.column(Role::Weights, 0, from))
    }

    /// Like [`Self::term`], for the offset if there is one.
    #[inline]
    pub fn offsets(&self, from: usize) -> Option<&[f64]> {
        self.batch.offset.as_ref().map(|_| self.column(Role::Offset, 0, from))
    }

    /// Like [`Self::target`], for its trials if there are any.
    #[inline]
    pub fn trials(&self, target: usize, from: usize) -> Option<&[f64]> {
        self.batch.trials.as_ref().map(|_| self.column(Role::Trials, target - self.targets.start, from))
    }

    /// Tells for each of the loaded `rows` whether the fit of `target` can use it.
    pub fn usable(&self, target: usize, rows: Range<usize>, usable: &mut Vec<bool>) {
        usable.clear();
        usable.extend(self.target(target, rows.start)[..rows.len()].iter().map(|value| value.is_finite()));
        let terms = (0..self.batch.terms.width()).map(|term| self.term(term, rows.start));
        for values in terms.chain(self.offsets(rows.start)) {
            usable.iter_mut().zip(values).for_each(|(usable, value)| *usable &= value.is_finite());
        }
        for weights in [self.weights(rows.start), self.trials(target, rows.start)].into_iter().flatten() {
            usable
                .iter_mut()
                .zip(weights)
                .for_each(|(usable, weight)| *usable &= weight.is_finite() & (*weight != 0.0));
        }
    }
}

/// A window that holds no range, not even an empty one.
const NOTHING: Range<usize> = Range { start: usize::MAX, end: 0 };

#[derive(Default)]
struct Window<'a> {
    /// Each column that could be borrowed from its source; the others are in `copies`, at the same index.
    borrowed: Vec<Option<&'a [f64]>>,
    copies: Vec<f64>,
    length: usize,
}

impl<'a> Window<'a> {
    fn load(&mut self, source: &'a Columns<'a>, columns: Range<usize>, rows: Range<usize>) {
        self.length = rows.len();
        self.borrowed.clear();
        if rows.is_empty() {
            return self.borrowed.resize(columns.len(), Some(&[]));
        }
        self.borrowed.extend(columns.clone().map(|column| source.0.borrow(column, rows.clone())));
        let mut end = 0;
        for run in self.borrowed.chunk_by(|a, b| a.is_some() == b.is_some()) {
            let start = end;
            end += run.len();
            if run[0].is_none() {
                self.copies.resize(self.copies.len().max(end * self.length), 0.0);
                let out = &mut self.copies[start * self.length..end * self.length];
                source.0.read(columns.start + start..columns.start + end, rows.clone(), out);
            }
        }
    }

    #[inline]
    fn column(&self, index: usize) -> &[f64] {
        self.borrowed[index].unwrap_or_else(|| &self.copies[index * self.length..][..self.length])
    }
}
