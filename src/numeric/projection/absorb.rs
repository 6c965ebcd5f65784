//! Absorbs the effects from a column: replaces it with its residuals on their dummies.
//!
//! The effect with the most levels is removed by its means, and the others by a solve with the [`SchurComplement`].
//! Iterative refinement repeats that on the residuals, until their estimated distance from the exact ones is small.

use std::ops::Range;

use super::{
    Effect, RowWeights,
    schur::{Preconditioning, SchurComplement},
    weights::normalise,
};
use crate::{
    base::{
        progress::Progress,
        vectors::{add_multiple, dot},
    },
    numeric::{
        batch::map_columns,
        fits::Status,
        linalg::{
            double_double::DoubleDouble,
            tolerances::{RANK_MARGIN, ROUNDOFF},
        },
    },
};

/// After round k, a column is done if ‖its error‖ ≤ `TOLERANCES[k]`·‖its residuals‖.
const TOLERANCES: [f64; 8] = [0.0, 1e-13, 1e-13, 1e-12, 1e-12, 1e-12, 1e-12, 1e-12];
/// The relative error at which conjugate gradients stop, and the one that is accepted of a column that they solved.
const ITERATION_TOLERANCE: f64 = 1e-13;
const ITERATED_TOLERANCE: f64 = 1e-12;

/// A column, which once it is absorbed equals `unit`·(`shift` + its levels' `effects` + `values`).
#[derive(Default)]
pub(crate) struct AbsorbedColumn {
    pub values: Vec<f64>,
    pub unit: f64,
    /// The relative rounding of the input.
    epsilon: f64,
    /// About its mean, if there are effects.
    pub shift: f64,
    /// One effect's levels after another's.
    pub effects: Vec<f64>,
    /// The weighted length of `values`.
    pub length: f64,
    /// For a target, the weighted length of the input about its mean.
    pub total: f64,
    is_target: bool,
    /// How far `values` may lie from the exact residuals, as a weighted length.
    pub error: f64,
    /// The same, plus how far the rounding of the input may have moved them.
    pub rounding: f64,
}

impl AbsorbedColumn {
    pub fn new(values: Vec<f64>, epsilon: f64) -> Self {
        Self { values, epsilon, unit: 1.0, ..Self::default() }
    }

    pub fn of_target(values: Vec<f64>, epsilon: f64) -> Self {
        Self { is_target: true, ..Self::new(values, epsilon) }
    }

    pub fn of_terms(columns: Vec<Vec<f64>>, epsilons: Vec<f64>) -> Vec<Self> {
        columns.into_iter().zip(epsilons).map(|(values, epsilon)| Self::new(values, epsilon)).collect()
    }

    /// Its residuals times `factor`, with their length and rounding.
    pub fn times(&self, factor: f64) -> Self {
        Self::derived(
            self.values.iter().map(|value| value * factor).collect(),
            self.length * factor,
            self.rounding * factor,
        )
    }

    /// One that was made from absorbed columns, and so needs no absorbing.
    pub fn derived(values: Vec<f64>, length: f64, rounding: f64) -> Self {
        Self { values, length, rounding, ..Self::default() }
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

/// The projection on some effects' dummies, under one set of weights.
pub(crate) struct Projection<'a> {
    pub effects: &'a [Effect],
    pub weights: RowWeights,
    pub progress: &'a Progress,
    /// Whether it always takes the factors, sums in double-double, and refines once more.
    pub is_reference: bool,
    /// The largest effect's level in each row, its place among all levels, and the weight of each of its own.
    largest: &'a [u32],
    place: Range<usize>,
    totals: Vec<f64>,
    /// The other effects' levels in each row, and their places among the other levels.
    others: Vec<(&'a [u32], Range<usize>)>,
    schur: Option<SchurComplement>,
}

impl<'a> Projection<'a> {
    pub fn new(effects: &'a [Effect], weights: RowWeights, progress: &'a Progress, is_reference: bool) -> Self {
        let most = effects.iter().map(|effect| effect.count()).max().unwrap_or(0);
        let (mut largest, mut place, mut others, mut end) = (&[][..], 0..0, Vec::new(), 0);
        for effect in effects {
            if place.is_empty() && effect.count() == most {
                (largest, place) = (&effect.of_row[..], end..end + most);
            } else {
                others.push((&effect.of_row[..], end..end + effect.count()));
                end += effect.count();
            }
        }
        let mut totals = vec![0.0; most];
        largest.iter().enumerate().for_each(|(row, &level)| totals[level as usize] += weights.at(row));
        let schur = (!others.is_empty()).then(|| SchurComplement::new(&weights, (largest, most), &others));
        Self { effects, weights, progress, is_reference, largest, place, totals, others, schur }
    }

    /// The number of all effects' levels.
    pub fn levels(&self) -> usize {
        self.totals.len() + self.others.last().map_or(0, |(_, place)| place.end)
    }

    /// What was taken from each row of an absorbed column, in its unit.
    pub fn fitted(&self, column: &AbsorbedColumn) -> Vec<f64> {
        let mut fitted = vec![column.shift; self.weights.rows];
        self.add_dummies(&column.effects, &mut fitted);
        fitted
    }

    /// Adds the dummies times their `coefficients` to `out`.
    pub fn add_dummies(&self, mut coefficients: &[f64], out: &mut [f64]) {
        for effect in self.effects {
            let of_level = coefficients.split_off(..effect.count()).unwrap_or_default();
            out.iter_mut().zip(&effect.of_row).for_each(|(out, &level)| *out += of_level[level as usize]);
        }
    }

    pub fn absorb_all<'c>(&self, columns: impl Iterator<Item = &'c mut AbsorbedColumn>) -> Result<(), Status> {
        map_columns(columns, self.weights.rows, |column| self.absorb(column)).into_iter().collect()
    }

    pub fn absorb(&self, column: &mut AbsorbedColumn) -> Result<(), Status> {
        column.unit = normalise(&mut column.values);
        column.length = self.weights.length(&column.values);
        (column.total, column.rounding) = (column.length, column.epsilon * column.length);
        if self.totals.is_empty() {
            return Ok(());
        }
        let mut means = self.means(column.values.iter().copied());
        column.shift = dot(&means, &self.totals) / self.weights.total;
        column.effects = vec![0.0; self.levels()];
        column.effects[self.place.clone()].fill(-column.shift);
        if column.is_target {
            column.total = self.centred_length(&column.values, column.shift);
        }

        let mut state = Preconditioning::new(self.is_reference);
        for (round, tolerance) in TOLERANCES.into_iter().enumerate() {
            self.progress.proceed().map_err(|_| Status::NotConverged)?;
            if column.vanishes() {
                return Ok(());
            }
            let mut square: f64 = means.iter().zip(&self.totals).map(|(mean, total)| mean * mean * total).sum();
            let (mut sums, left) = self.level_sums(&column.values, &means);
            // The rounding of large means has a part in the null space, which conjugate gradients would magnify.
            let has_large_means = square > 100.0 * left && self.schur.as_ref().is_some_and(|own| !own.is_direct);
            if !sums.is_empty() && (self.is_reference || round > 1 || has_large_means) {
                sums = self.exact_level_sums(&column.values);
            }
            square += self.schur.as_ref().filter(|_| round > 0).map_or(0.0, |own| own.distance(&sums, &state));
            let tolerance = if state.has_iterated { tolerance.max(ITERATED_TOLERANCE) } else { tolerance };
            if round > usize::from(self.is_reference) && square.sqrt() <= tolerance * column.length {
                column.error = square.sqrt();
                column.rounding += column.error;
                return Ok(());
            }
            let mut other_effects = Vec::new();
            if let Some(schur) = &self.schur {
                let goal = ITERATION_TOLERANCE * ITERATION_TOLERANCE * (left + (ROUNDOFF * column.length).powi(2));
                other_effects = schur.solve(sums, goal, &mut state, self.progress).ok_or(Status::NotConverged)?;
                for (of_row, place) in &self.others {
                    let own = &other_effects[place.clone()];
                    add_multiple(&mut means, -1.0, &self.means(of_row.iter().map(|&level| own[level as usize])));
                }
            }
            means = self.subtract(column, &means, &other_effects);
            column.length = self.weights.length(&column.values);
        }
        Err(Status::NotConverged)
    }

    /// The mean in each level of the largest effect, of a value for each row.
    #[inline(always)]
    fn means(&self, values: impl Iterator<Item = f64>) -> Vec<f64> {
        let (mut sums, weights) = (vec![0.0; self.totals.len()], &self.weights.values[..]);
        for (row, (value, &level)) in values.zip(self.largest).enumerate() {
            sums[level as usize] += weights.get(row).map_or(value, |weight| weight * value);
        }
        sums.iter_mut().zip(&self.totals).for_each(|(sum, total)| *sum /= total);
        sums
    }

    /// The length of some values about their mean, which is near `shift`.
    fn centred_length(&self, values: &[f64], shift: f64) -> f64 {
        let (mut sum, mut square) = (0.0, 0.0);
        for (row, value) in values.iter().enumerate() {
            let weighted = self.weights.at(row) * (value - shift);
            (sum, square) = (sum + weighted, square + weighted * (value - shift));
        }
        (square - sum * sum / self.weights.total).max(0.0).sqrt()
    }

    /// Of the values about these means: the sum in each of the other levels, and the sum of squares.
    fn level_sums(&self, values: &[f64], means: &[f64]) -> (Vec<f64>, f64) {
        let (mut sums, mut square, weights) = (vec![0.0; self.levels() - means.len()], 0.0, &self.weights.values[..]);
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

    /// The same sums in double-double. Where levels are poorly connected, the solve magnifies their rounding.
    fn exact_level_sums(&self, values: &[f64]) -> Vec<f64> {
        let rows = || values.iter().zip(self.largest).enumerate();
        let mut levels = vec![[DoubleDouble::default(); 2]; self.totals.len()];
        for (row, (&value, &level)) in rows() {
            let (weight, [sum, total]) = (DoubleDouble::from(self.weights.at(row)), &mut levels[level as usize]);
            (*sum, *total) = (*sum + weight * value.into(), *total + weight);
        }
        let means: Vec<DoubleDouble> = levels.into_iter().map(|[sum, total]| sum / total).collect();
        let mut sums = vec![DoubleDouble::default(); self.levels() - means.len()];
        for (row, (&value, &level)) in rows() {
            let weighted = (DoubleDouble::from(value) - means[level as usize]) * self.weights.at(row).into();
            self.others_in(row).for_each(|level| sums[level] = sums[level] + weighted);
        }
        sums.into_iter().map(|sum| sum.high).collect()
    }

    /// Moves so much of each level from the column's values to its effects, and returns the means of what is left.
    fn subtract(&self, column: &mut AbsorbedColumn, means: &[f64], other_effects: &[f64]) -> Vec<f64> {
        let (before, after) = other_effects.split_at(self.place.start);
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
                store(value, (left.high - other_effects[other as usize]) + left.low)
            })),
            _ => self.means(rows.enumerate().map(|(row, (value, &level))| {
                let mut left = DoubleDouble::sum(*value, -means[level as usize]);
                for level in self.others_in(row) {
                    let next = DoubleDouble::sum(left.high, -other_effects[level]);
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
