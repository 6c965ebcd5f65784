//! Takes the effects out of a column.
//!
//! The effect with the most levels goes by its means, and the others by a solve of the [`Reduced`] equations. That is
//! repeated on what is left, until a fresh look at the rows finds nothing more to take. What is measured is the
//! column's distance from the answer, not the last step.

use std::ops::Range;

use super::{
    reduced::{Pace, Reduced},
    sample::{Sample, unit_of},
};
use crate::{
    base::{
        progress::Progress,
        vectors::{add_multiple, dot},
    },
    numeric::{
        fits::Status,
        linalg::{
            double_double::DoubleDouble,
            tolerances::{RANK_MARGIN, ROUNDOFF},
        },
    },
};

/// How far a column may lie from its answer, beside its length, after so many rounds.
const TOLERANCES: [f64; 8] = [0.0, 1e-13, 1e-13, 1e-12, 1e-12, 1e-12, 1e-12, 1e-12];

/// The same for the steps of one round, and for a column that they have solved.
const GOAL: f64 = 1e-13;
const AFTER_STEPS: f64 = 1e-12;

/// One column of a sample. All but `unit` is in that unit.
#[derive(Default)]
pub(super) struct Column {
    pub values: Vec<f64>,
    pub unit: f64,
    /// The relative rounding of the input.
    pub epsilon: f64,
    /// About its mean, if there are effects. The input is this, plus its levels' `effects`, plus `values`.
    pub shift: f64,
    pub effects: Vec<f64>,
    /// The weighted length of `values`, and for a target that of the input about the shift.
    pub length: f64,
    pub total: f64,
    /// How far `values` may lie from the exact answer; and that with what rounding in the input may have moved them.
    pub error: f64,
    pub rounding: f64,
}

impl Column {
    pub fn new(values: Vec<f64>, epsilon: f64) -> Self {
        Self { values, epsilon, unit: 1.0, ..Self::default() }
    }

    /// Whether nothing is left of it but rounding, in which case it becomes zero.
    pub fn vanishes(&mut self) -> bool {
        let vanishes = self.length <= RANK_MARGIN * self.rounding;
        if vanishes {
            self.values.fill(0.0);
            self.length = 0.0;
        }
        vanishes
    }
}

pub(super) struct Absorber<'a> {
    sample: &'a Sample,
    progress: &'a Progress,
    reference: bool,
    /// The largest effect's level in each row, its place among all levels, and the weight of each of its own.
    largest: &'a [u32],
    place: Range<usize>,
    totals: Vec<f64>,
    /// The other effects' levels in each row, and their places among the other levels.
    others: Vec<(&'a [u32], Range<usize>)>,
    reduced: Option<Reduced>,
}

impl<'a> Absorber<'a> {
    pub fn new(sample: &'a Sample, progress: &'a Progress, reference: bool) -> Self {
        let most = sample.effects.iter().map(|effect| effect.count()).max().unwrap_or(0);
        let (mut largest, mut place, mut others, mut end) = (&[][..], 0..0, Vec::new(), 0);
        for effect in &sample.effects {
            if place.is_empty() && effect.count() == most {
                (largest, place) = (&effect.of_row[..], end..end + most);
            } else {
                others.push((&effect.of_row[..], end..end + effect.count()));
                end += effect.count();
            }
        }
        let mut totals = vec![0.0; most];
        largest.iter().enumerate().for_each(|(row, &level)| totals[level as usize] += sample.weight(row));
        let reduced = (!others.is_empty()).then(|| Reduced::new(sample, (largest, most), &others));
        Self { sample, progress, reference, largest, place, totals, others, reduced }
    }

    /// The number of all effects' levels.
    pub fn levels(&self) -> usize {
        self.totals.len() + self.others.last().map_or(0, |(_, place)| place.end)
    }

    pub fn absorb(&self, column: &mut Column, is_target: bool) -> Result<(), Status> {
        column.unit = unit_of(&column.values);
        if column.unit != 1.0 {
            column.values.iter_mut().for_each(|value| *value /= column.unit);
        }
        column.length = self.sample.product(&column.values, &column.values).sqrt();
        (column.total, column.rounding) = (column.length, column.epsilon * column.length);
        if self.totals.is_empty() {
            return Ok(());
        }
        let mut means = self.means(column.values.iter().copied());
        column.shift = dot(&means, &self.totals) / self.sample.counts.weight;
        column.effects = vec![0.0; self.levels()];
        column.effects[self.place.clone()].fill(-column.shift);
        if is_target {
            column.total = self.spread(&column.values, column.shift);
        }

        let mut pace = Pace::new(self.reference);
        for (round, tolerance) in TOLERANCES.into_iter().enumerate() {
            self.progress.proceed().map_err(|_| Status::NotConverged)?;
            if column.vanishes() {
                return Ok(());
            }
            let mut square: f64 = means.iter().zip(&self.totals).map(|(mean, total)| mean * mean * total).sum();
            let (mut gaps, left) = self.gaps(&column.values, &means);
            // Steps follow the rounding of large means in directions that change no row, until the effects have no digits.
            let is_swamped = square > 100.0 * left && self.reduced.as_ref().is_some_and(|own| !own.is_direct);
            if !gaps.is_empty() && (self.reference || round > 1 || is_swamped) {
                gaps = self.exact_gaps(&column.values);
            }
            square += self.reduced.as_ref().filter(|_| round > 0).map_or(0.0, |own| own.distance(&gaps, &pace));
            let tolerance = if pace.has_stepped { tolerance.max(AFTER_STEPS) } else { tolerance };
            if round > usize::from(self.reference) && square.sqrt() <= tolerance * column.length {
                column.error = square.sqrt();
                column.rounding += column.error;
                return Ok(());
            }
            let mut rest = Vec::new();
            if let Some(reduced) = &self.reduced {
                let goal = GOAL * GOAL * (left + (ROUNDOFF * column.length).powi(2));
                rest = reduced.solve(gaps, goal, &mut pace, self.progress).ok_or(Status::NotConverged)?;
                for (of_row, place) in &self.others {
                    let own = &rest[place.clone()];
                    add_multiple(&mut means, -1.0, &self.means(of_row.iter().map(|&level| own[level as usize])));
                }
            }
            means = self.subtract(column, &means, &rest);
            column.length = self.sample.product(&column.values, &column.values).sqrt();
        }
        Err(Status::NotConverged)
    }

    /// The mean in each level of the largest effect, of a value for each row.
    #[inline(always)]
    fn means(&self, values: impl Iterator<Item = f64>) -> Vec<f64> {
        let (mut sums, weights) = (vec![0.0; self.totals.len()], &self.sample.weights[..]);
        for (row, (value, &level)) in values.zip(self.largest).enumerate() {
            sums[level as usize] += weights.get(row).map_or(value, |weight| weight * value);
        }
        sums.iter_mut().zip(&self.totals).for_each(|(sum, total)| *sum /= total);
        sums
    }

    /// The length of some values about their mean, which is near `shift`.
    fn spread(&self, values: &[f64], shift: f64) -> f64 {
        let (mut sum, mut square) = (0.0, 0.0);
        for (row, value) in values.iter().enumerate() {
            let weighted = self.sample.weight(row) * (value - shift);
            (sum, square) = (sum + weighted, square + weighted * (value - shift));
        }
        (square - sum * sum / self.sample.counts.weight).max(0.0).sqrt()
    }

    /// Of the values about these means: the sum in each of the other levels, and the sum of squares.
    fn gaps(&self, values: &[f64], means: &[f64]) -> (Vec<f64>, f64) {
        let (mut sums, mut square, weights) = (vec![0.0; self.levels() - means.len()], 0.0, &self.sample.weights[..]);
        for (of_row, place) in &self.others {
            let sums = &mut sums[place.clone()];
            square = 0.0;
            for (row, ((value, &level), &other)) in values.iter().zip(self.largest).zip(*of_row).enumerate() {
                let left = value - means[level as usize];
                let weighted = weights.get(row).map_or(left, |weight| weight * left);
                square += weighted * left;
                sums[other as usize] += weighted;
            }
        }
        (sums, square)
    }

    /// The same sums in extra precision. A long chain or a weak link magnifies their rounding into a distance.
    fn exact_gaps(&self, values: &[f64]) -> Vec<f64> {
        let rows = || values.iter().zip(self.largest).enumerate();
        let mut levels = vec![[DoubleDouble::default(); 2]; self.totals.len()];
        for (row, (&value, &level)) in rows() {
            let (weight, [sum, total]) = (DoubleDouble::from(self.sample.weight(row)), &mut levels[level as usize]);
            (*sum, *total) = (*sum + weight * value.into(), *total + weight);
        }
        let means: Vec<DoubleDouble> = levels.into_iter().map(|[sum, total]| sum / total).collect();
        let mut sums = vec![DoubleDouble::default(); self.levels() - means.len()];
        for (row, (&value, &level)) in rows() {
            let weighted = (DoubleDouble::from(value) - means[level as usize]) * self.sample.weight(row).into();
            self.others_in(row).for_each(|level| sums[level] = sums[level] + weighted);
        }
        sums.into_iter().map(|sum| sum.high).collect()
    }

    /// Moves so much of each level from the column's values to its effects, and returns the means of what is left.
    fn subtract(&self, column: &mut Column, means: &[f64], rest: &[f64]) -> Vec<f64> {
        let (before, after) = rest.split_at(self.place.start);
        column.effects.iter_mut().zip(before.iter().chain(means).chain(after)).for_each(|(own, more)| *own += more);
        let rows = column.values.iter_mut().zip(self.largest);
        let store = |place: &mut f64, value: f64| {
            *place = value;
            value
        };
        // Effects can be far larger than what they leave, which must be rounded only once.
        match &self.others[..] {
            [] => self.means(rows.map(|(value, &level)| store(value, *value - means[level as usize]))),
            [(of_row, _)] => self.means(rows.zip(*of_row).map(|((value, &level), &other)| {
                let left = DoubleDouble::sum(*value, -means[level as usize]);
                store(value, (left.high - rest[other as usize]) + left.low)
            })),
            _ => self.means(rows.enumerate().map(|(row, (value, &level))| {
                let mut left = DoubleDouble::sum(*value, -means[level as usize]);
                for level in self.others_in(row) {
                    let next = DoubleDouble::sum(left.high, -rest[level]);
                    left = DoubleDouble { low: left.low + next.low, ..next };
                }
                store(value, left.high + left.low)
            })),
        }
    }

    /// A row's levels among those of the other effects.
    #[inline(always)]
    fn others_in(&self, row: usize) -> impl Iterator<Item = usize> {
        self.others.iter().map(move |(of_row, place)| place.start + of_row[row] as usize)
    }
}
