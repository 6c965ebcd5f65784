//! A copy of one part's usable rows, for estimators that pass over them many times.

use std::ops::Range;

use super::{Batch, Columns, Part, segments};
use crate::base::{parallel::spread, vectors::sift};

/// From so many rows on, a sample's columns are shared out over the threads.
const LONG: usize = 1 << 14;
/// Rows that are read at a time, so that a source's scratch stays in cache.
const STEP: usize = 4096;
/// The code of a row that has no level.
const MISSING: u32 = u32::MAX;

/// The rows that have every value and some weight. A column that the batch lacks is empty.
#[derive(Default)]
pub(crate) struct Sample {
    pub terms: Vec<Vec<f64>>,
    pub instruments: Vec<Vec<f64>>,
    /// Those of one random term after another.
    pub random_slopes: Vec<Vec<f64>>,
    /// The part's.
    pub targets: Vec<Vec<f64>>,
    pub weights: Vec<f64>,
    pub offsets: Vec<f64>,
    /// Those of the part's first target.
    pub trials: Vec<f64>,
    pub clusters: Vec<Vec<f64>>,
    /// The codes of each category that a fixed effect or a random term's factor is made of.
    pub codes: Vec<Vec<u32>>,
    /// For each of the group's rows, whether the sample has it. `None` if it has all.
    pub has_row: Option<Vec<bool>>,
}

impl Sample {
    pub fn read(batch: &Batch<'_>, part: Part<'_>) -> Self {
        fn all<'a>(source: Option<&'a Columns<'a>>) -> Vec<(&'a Columns<'a>, usize)> {
            source.into_iter().flat_map(|source| (0..source.width()).map(move |column| (source, column))).collect()
        }
        let rows = batch.rows_of(part.group);
        let wanted = [
            all(Some(&batch.terms)),
            all(batch.instruments.as_ref().map(|instruments| &instruments.columns)),
            part.targets.iter().map(|&target| (&batch.targets, target)).collect(),
            batch.random.iter().flat_map(|term| all(Some(&term.slopes))).collect(),
            all(batch.clusters.as_ref()),
            all(batch.weights.as_ref()),
            all(batch.offset.as_ref()),
            batch.trials.iter().map(|trials| (trials, part.targets[0])).collect(),
        ];
        let read = |(source, column)| read_values(source, column, rows.clone());
        let mut columns = map_columns(wanted.concat(), rows.len(), read).into_iter();
        let [terms, instruments, targets, random_slopes, clusters, weights, offsets, trials] =
            wanted.map(|kind| Vec::from_iter(columns.by_ref().take(kind.len())));
        let [weights, offsets, trials] = [weights, offsets, trials].map(|mut only| only.pop().unwrap_or_default());
        let mut categories = all(batch.effects.as_ref().map(|effects| &effects.codes));
        categories.extend(batch.random.iter().flat_map(|term| all(Some(&term.codes))));
        let codes = map_columns(categories, rows.len(), |(source, column)| read_codes(source, column, rows.clone()));

        let mut sample = Self {
            terms,
            instruments,
            random_slopes,
            targets,
            weights,
            offsets,
            trials,
            clusters,
            codes,
            has_row: None,
        };
        let mut usable = None;
        sample.columns().for_each(|values| mark_usable(&mut usable, values, f64::is_finite));
        sample.codes.iter().for_each(|codes| mark_usable(&mut usable, codes, |code| code != MISSING));
        for weights in [&sample.weights, &sample.trials] {
            mark_usable(&mut usable, weights, |weight| weight != 0.0);
        }
        usable.inspect(|usable| sample.retain(usable));
        sample
    }

    pub fn rows(&self) -> usize {
        self.targets[0].len()
    }

    /// Each row's weight times its trials.
    pub fn prior_weights(&self) -> Vec<f64> {
        let factor = |column: &[f64], row: usize| column.get(row).copied().unwrap_or(1.0);
        (0..self.rows()).map(|row| factor(&self.weights, row) * factor(&self.trials, row)).collect()
    }

    pub fn has_negative_weight(&self) -> bool {
        self.weights.iter().chain(&self.trials).any(|weight| *weight < 0.0)
    }

    /// Keeps the rows that are marked.
    pub fn retain(&mut self, keep: &[bool]) {
        self.columns().for_each(|values| sift(values, keep));
        self.codes.iter_mut().for_each(|codes| sift(codes, keep));
        let has_row = self.has_row.get_or_insert_with(|| vec![true; keep.len()]);
        has_row.iter_mut().filter(|has_row| **has_row).zip(keep).for_each(|(has_row, keep)| *has_row = *keep);
    }

    /// Puts the rows in this order. It must have no codes.
    pub fn reorder(&mut self, order: &[u32]) {
        let columns = self.columns().filter(|values| !values.is_empty());
        map_columns(columns, order.len(), |values| *values = order.iter().map(|&row| values[row as usize]).collect());
    }

    fn columns(&mut self) -> impl Iterator<Item = &mut Vec<f64>> {
        let Self { terms, instruments, random_slopes, targets, weights, offsets, trials, clusters, .. } = self;
        [terms, instruments, random_slopes, targets, clusters].into_iter().flatten().chain([weights, offsets, trials])
    }
}

/// Does `work` for each column, on several threads if they have many `rows`.
pub(crate) fn map_columns<A: Send, B: Send>(
    columns: impl IntoIterator<Item = A>,
    rows: usize,
    work: impl Fn(A) -> B + Sync,
) -> Vec<B> {
    if rows < LONG { columns.into_iter().map(work).collect() } else { spread(columns).singly().map(work) }
}

fn read_values(source: &Columns<'_>, column: usize, rows: Range<usize>) -> Vec<f64> {
    let mut values = vec![0.0; rows.len()];
    for (rows, out) in segments(rows, STEP).zip(values.chunks_mut(STEP)) {
        source.0.read(column..column + 1, rows, out);
    }
    values
}

fn read_codes(source: &Columns<'_>, column: usize, rows: Range<usize>) -> Vec<u32> {
    let mut codes = Vec::with_capacity(rows.len());
    for rows in segments(rows, STEP) {
        codes.extend(
            read_values(source, column, rows).iter().map(|&code| if code.is_nan() { MISSING } else { code as u32 }),
        );
    }
    codes
}

/// Clears the marks of the rows whose value is not usable. `None` stands for marks that are all set.
fn mark_usable<T: Copy>(marks: &mut Option<Vec<bool>>, values: &[T], is_usable: impl Fn(T) -> bool) {
    if !values.iter().fold(true, |all, &value| all & is_usable(value)) {
        let marks = marks.get_or_insert_with(|| vec![true; values.len()]);
        marks.iter_mut().zip(values).for_each(|(mark, &value)| *mark &= is_usable(value));
    }
}
