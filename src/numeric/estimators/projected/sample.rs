//! A copy of one part's usable rows, without those that are alone in a level.

use std::ops::Range;

use super::{
    LONG,
    absorb::Column,
    levels::{Effect, without_singletons},
};
use crate::{
    base::{parallel::spread, vectors::sift},
    numeric::{
        batch::{Batch, Columns, Part, segments},
        inference::sandwich::Scheme,
        moments::Counts,
        spec::Errors,
    },
};

/// Rows that are read at a time, so that a source's scratch stays in cache.
const STEP: usize = 4096;

pub(crate) struct Sample {
    /// The weight is in the sample's units, and its logarithms in the input's.
    pub(super) counts: Counts,
    /// The terms, the instruments, then the part's targets.
    pub(super) columns: Vec<Column>,
    /// Over the square of `root_unit`; empty if all are 1.
    pub(super) weights: Vec<f64>,
    pub(super) root_unit: f64,
    pub(super) effects: Vec<Effect>,
    clusters: Vec<Vec<f64>>,
    /// Which of the group's rows were usable, and which of those stayed, unless all.
    sieves: [Option<Vec<bool>>; 2],
}

fn read(source: &Columns<'_>, column: usize, rows: Range<usize>) -> Vec<f64> {
    let mut values = vec![0.0; rows.len()];
    for (rows, out) in segments(rows, STEP).zip(values.chunks_mut(STEP)) {
        source.0.read(column..column + 1, rows, out);
    }
    values
}

/// The code of a row that has no level.
const MISSING: u32 = u32::MAX;

fn read_codes(source: &Columns<'_>, column: usize, rows: Range<usize>) -> Vec<u32> {
    let (mut codes, mut values) = (Vec::with_capacity(rows.len()), vec![0.0; STEP.min(rows.len())]);
    for rows in segments(rows, STEP).filter(|rows| !rows.is_empty()) {
        let values = &mut values[..rows.len()];
        source.0.read(column..column + 1, rows, values);
        codes.extend(values.iter().map(|&code| if code.is_nan() { MISSING } else { code as u32 }));
    }
    codes
}

/// A power of two that brings values of this size near 1, unless their squares are safe as they are.
pub(super) fn unit_of(values: &[f64]) -> f64 {
    let largest = values.iter().fold(0, |largest, value| largest.max((value.to_bits() >> 52) as i32 & 0x7ff)) - 1023;
    if largest.abs() < 64 || values.iter().all(|value| *value == 0.0) {
        1.0
    } else {
        libm::ldexp(1.0, largest.max(-1022) & !1)
    }
}

/// `work` for each item, on several threads if that takes so many rows.
fn each<A: Sync, B: Send>(items: &[A], rows: usize, work: impl Fn(&A) -> B + Send + Sync) -> Vec<B> {
    if rows < LONG { items.iter().map(work).collect() } else { spread(items).singly().map(work) }
}

impl Sample {
    pub fn read(batch: &Batch<'_>, part: Part<'_>) -> Self {
        fn all<'a>(source: Option<&'a Columns<'a>>) -> impl Iterator<Item = (&'a Columns<'a>, usize)> {
            source.into_iter().flat_map(|source| (0..source.width()).map(move |column| (source, column)))
        }
        let (rows, instruments) = (batch.rows_of(part.group), batch.instruments.as_ref().map(|own| &own.columns));
        let targets = part.targets.iter().map(|&target| (&batch.targets, target));
        let mut wanted: Vec<_> = all(Some(&batch.terms)).chain(all(instruments)).chain(targets).collect();
        let (width, clustered) = (wanted.len(), all(batch.clusters.as_ref()).count());
        wanted.extend(all(batch.clusters.as_ref()).chain(all(batch.weights.as_ref())));
        let mut values = each(&wanted, rows.len(), |&(source, column)| read(source, column, rows.clone()));
        let coded: Vec<_> = all(batch.effects.as_ref().map(|own| &own.codes)).collect();
        let mut codes = each(&coded, rows.len(), |&(source, column)| read_codes(source, column, rows.clone()));

        let usable = usable(&values, &codes, values.get(width + clustered));
        if let Some(usable) = &usable {
            values.iter_mut().for_each(|values| sift(values, usable));
            codes.iter_mut().for_each(|codes| sift(codes, usable));
        }
        let negative_weight = values.get(width + clustered).is_some_and(|all| all.iter().any(|weight| *weight < 0.0));
        let mut single = each(&codes, rows.len(), |codes| Effect::new(codes)).into_iter();
        drop(codes);
        let widths = batch.effects.iter().flat_map(|own| own.widths.iter());
        let mut effects: Vec<_> = widths.filter_map(|&width| single.by_ref().take(width).reduce(Effect::by)).collect();
        let stays = without_singletons(&effects);
        if let Some(stays) = &stays {
            values.iter_mut().for_each(|values| sift(values, stays));
            for effect in &mut effects {
                sift(&mut effect.of_row, stays);
                effect.renumber();
            }
        }

        let count = values[0].len();
        effects.extend(batch.intercept.then(|| Effect::constant(count)));
        let (mut weights, clusters) =
            (values.split_off(width + clustered).pop().unwrap_or_default(), values.split_off(width));
        let (log_weight, unit) = (weights.iter().map(|weight| weight.ln()).sum(), unit_of(&weights));
        weights.iter_mut().for_each(|weight| *weight /= unit);
        let weight = if batch.weights.is_some() { weights.iter().sum() } else { count as f64 };
        let column = |(values, (source, column)): (_, (&Columns<'_>, _))| Column::new(values, source.0.epsilon(column));
        Self {
            counts: Counts { rows: count, weight, log_weight, negative_weight },
            columns: values.into_iter().zip(wanted).map(column).collect(),
            weights,
            root_unit: unit.sqrt(),
            effects,
            clusters,
            sieves: [usable, stays],
        }
    }

    /// For each of the group's so many rows, whether the sample has it.
    pub fn rows(self, count: usize) -> Vec<bool> {
        let [usable, stays] = self.sieves;
        let mut rows = usable.unwrap_or_else(|| vec![true; count]);
        rows.iter_mut()
            .filter(|usable| **usable)
            .zip(stays.into_iter().flatten())
            .for_each(|(row, stays)| *row = stays);
        rows
    }

    /// The effects and weights of the rows that stay.
    pub(super) fn only(&self, stays: &[bool]) -> Self {
        let mut weights = self.weights.clone();
        if !weights.is_empty() {
            sift(&mut weights, stays);
        }
        let of_rows = |own: &Effect| {
            let mut effect = Effect { of_row: own.of_row.clone(), width: own.width, keys: own.keys.clone() };
            sift(&mut effect.of_row, stays);
            effect.renumber();
            effect
        };
        let rows = stays.iter().filter(|stays| **stays).count();
        let weight = if self.weights.is_empty() { rows as f64 } else { weights.iter().sum() };
        Self {
            counts: Counts { rows, weight, ..Counts::default() },
            columns: Vec::new(),
            weights,
            root_unit: self.root_unit,
            effects: self.effects.iter().map(of_rows).collect(),
            clusters: Vec::new(),
            sieves: [None, None],
        }
    }

    #[inline(always)]
    pub(super) fn weight(&self, row: usize) -> f64 {
        self.weights.get(row).copied().unwrap_or(1.0)
    }

    /// The weighted sum of products.
    pub(super) fn product(&self, left: &[f64], right: &[f64]) -> f64 {
        use crate::numeric::linalg::double_double::Real;
        let mut weighted = Vec::new();
        let of_rows = |rows: Range<usize>| {
            let Some(weights) = self.weights.get(rows.clone()) else {
                return f64::dot(&left[rows.clone()], &right[rows]);
            };
            weighted.clear();
            weighted.extend(left[rows.clone()].iter().zip(weights).map(|(value, weight)| value * weight));
            f64::dot(&weighted, &right[rows])
        };
        segments(0..left.len(), 1024).map(of_rows).sum()
    }

    /// A kind of error, for these rows.
    pub(super) fn scheme(&mut self, batch: &Batch<'_>, errors: Errors) -> Option<Scheme> {
        let clusters = std::mem::take(&mut self.clusters);
        let part = Part::ONLY;
        let Some(first) = clusters.first() else { return Scheme::new(errors, batch, part) };
        let mut own = Batch::new(Columns::none(), first).ok()?;
        own.clusters = Some(clusters.iter().map(Vec::as_slice).collect::<Vec<_>>().into());
        Scheme::new(errors, &own, part)
    }
}

/// For each row, whether it has every value and some weight. `None` if all have.
fn usable(values: &[Vec<f64>], codes: &[Vec<u32>], weights: Option<&Vec<f64>>) -> Option<Vec<bool>> {
    fn mark<T: Copy>(usable: &mut Option<Vec<bool>>, values: &[T], is_good: impl Fn(T) -> bool) {
        if !values.iter().fold(true, |all, &value| all & is_good(value)) {
            let usable = usable.get_or_insert_with(|| vec![true; values.len()]);
            usable.iter_mut().zip(values).for_each(|(usable, &value)| *usable &= is_good(value));
        }
    }
    let mut usable = None;
    values.iter().for_each(|values| mark(&mut usable, values, f64::is_finite));
    codes.iter().for_each(|codes| mark(&mut usable, codes, |code| code != MISSING));
    weights.iter().for_each(|weights| mark(&mut usable, weights, |weight| weight != 0.0));
    usable
}
