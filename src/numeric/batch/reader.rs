//! A window onto a few rows of a batch, small enough to stay in cache.

use std::ops::Range;

use super::{Batch, Columns};
use crate::numeric::linalg::prefetch::Ahead;

/// Holds some rows of a batch's terms, of a range of its targets and of its weights, as f64 columns.
pub(crate) struct Reader<'a> {
    pub batch: &'a Batch<'a>,
    targets: Range<usize>,
    rows: Range<usize>,
    term_window: Window<'a>,
    target_window: Window<'a>,
    weight_window: Window<'a>,
    offset_window: Window<'a>,
    trial_window: Window<'a>,
    /// As many rows again as are loaded, which are most likely the next to be.
    pub ahead: Ahead<'a>,
}

impl<'a> Reader<'a> {
    pub fn new(batch: &'a Batch<'a>, targets: Range<usize>) -> Self {
        let [term_window, target_window, weight_window, offset_window, trial_window] = Default::default();
        let (rows, ahead) = (NOTHING, Ahead::default());
        Self { batch, targets, rows, term_window, target_window, weight_window, offset_window, trial_window, ahead }
    }

    /// Turns to another range of targets.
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
        let batch = self.batch;
        self.term_window.load(&batch.terms, 0..batch.terms.width(), rows.clone());
        self.target_window.load(&batch.targets, self.targets.clone(), rows.clone());
        if let Some(weights) = &batch.weights {
            self.weight_window.load(weights, 0..1, rows.clone());
        }
        if let Some(offset) = &batch.offset {
            self.offset_window.load(offset, 0..1, rows.clone());
        }
        if let Some(trials) = &batch.trials {
            self.trial_window.load(trials, self.targets.clone(), rows.clone());
        }
        self.ahead.clear();
        let next = rows.end..batch.rows().min(rows.end + rows.len());
        if !next.is_empty() {
            batch.terms.0.expect(0..batch.terms.width(), next.clone(), &mut self.ahead);
            batch.targets.0.expect(self.targets.clone(), next.clone(), &mut self.ahead);
            batch.weights.iter().for_each(|weights| weights.0.expect(0..1, next.clone(), &mut self.ahead));
        }
        self.rows = rows;
    }

    /// A term's values from the loaded row `from` to the end of the window.
    #[inline]
    pub fn term(&self, term: usize, from: usize) -> &[f64] {
        &self.term_window.column(term)[from - self.rows.start..]
    }

    /// Like [`Self::term`], for a selected target, numbered as in the batch.
    #[inline]
    pub fn target(&self, target: usize, from: usize) -> &[f64] {
        &self.target_window.column(target - self.targets.start)[from - self.rows.start..]
    }

    /// Like [`Self::term`], for the weights if there are any.
    #[inline]
    pub fn weights(&self, from: usize) -> Option<&[f64]> {
        self.batch.weights.as_ref()?;
        Some(&self.weight_window.column(0)[from - self.rows.start..])
    }

    /// Like [`Self::term`], for the offset if there is one.
    #[inline]
    pub fn offsets(&self, from: usize) -> Option<&[f64]> {
        self.batch.offset.as_ref()?;
        Some(&self.offset_window.column(0)[from - self.rows.start..])
    }

    /// Like [`Self::target`], for its trials if there are any.
    #[inline]
    pub fn trials(&self, target: usize, from: usize) -> Option<&[f64]> {
        self.batch.trials.as_ref()?;
        Some(&self.trial_window.column(target - self.targets.start)[from - self.rows.start..])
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
    /// Each column where its source lends it; the others are in `copies`, at the same index.
    lent: Vec<Option<&'a [f64]>>,
    copies: Vec<f64>,
    length: usize,
}

impl<'a> Window<'a> {
    fn load(&mut self, source: &'a Columns<'a>, columns: Range<usize>, rows: Range<usize>) {
        self.length = rows.len();
        self.lent.clear();
        if rows.is_empty() {
            return self.lent.resize(columns.len(), Some(&[]));
        }
        self.lent.extend(columns.clone().map(|column| source.0.borrow(column, rows.clone())));
        let mut end = 0;
        for run in self.lent.chunk_by(|a, b| a.is_some() == b.is_some()) {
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
        self.lent[index].unwrap_or_else(|| &self.copies[index * self.length..][..self.length])
    }
}
