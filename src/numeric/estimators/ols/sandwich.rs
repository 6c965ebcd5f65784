//! Sandwich errors for a least-squares fit from a Cholesky factor: one more pass over its rows.

use nalgebra::{DMatrix, DefaultAllocator, Dim, allocator::Allocator};

use super::{
    Task,
    derived::{DerivedColumn, DerivedColumns},
    factor::{Centring, Factor, dot},
    solution::Solution,
};
use crate::{
    base::{
        lanes::Lane,
        vectors::{sift, vectorised},
    },
    numeric::{
        batch::{Reader, segments},
        fits::{Outcome, Slot},
        inference::sandwich::{Scheme, ScoreError, Scores, Sink, sandwich, sum_again},
    },
};

/// A fit, or one in each lane, in the orthonormal basis Z of its design. No size is in its type, so that what uses it is
/// compiled once.
///
/// Column j of Z is that of X·U for a term j, and column `terms` is the constant. Each column brings in one estimate, and
/// is zero if the design lacks that.
pub(super) struct WhitenedFit<'a, V> {
    pub centring: Centring<V>,
    pub inverse_root: &'a [V],
    pub means: &'a [V],
    pub slopes: &'a [V],
    pub coordinates: &'a [V],
    pub target_mean: V,
    pub rank: V,
    pub input_rounding: &'a [V],
    pub bread_error: V,
    pub fitted_error: V,
}

impl<D: Dim, V: Lane> Factor<D, V>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    #[inline(always)]
    pub(super) fn whitened<'a>(&'a self, solution: &'a Solution<D, V>) -> WhitenedFit<'a, V> {
        WhitenedFit {
            centring: self.centring,
            inverse_root: self.inverse_root.as_slice(),
            means: self.means.as_slice(),
            slopes: solution.slopes.as_slice(),
            coordinates: solution.coordinates.as_slice(),
            target_mean: solution.target.mean(),
            rank: self.rank,
            input_rounding: self.input_rounding.as_slice(),
            bread_error: self.relative_error,
            fitted_error: solution.fitted_error,
        }
    }
}

impl<V: Lane> WhitenedFit<'_, V> {
    /// Column `term` of U, as far as the diagonal.
    #[inline(always)]
    pub fn root_column(&self, term: usize) -> &[V] {
        &self.inverse_root[term * self.means.len()..][..=term]
    }

    /// The factor with which a column's own term, or a column of ones, enters it.
    #[inline(always)]
    pub fn scale(&self, column: usize) -> V {
        let Centring { weight, .. } = self.centring;
        if column < self.means.len() {
            self.root_column(column)[column]
        } else {
            (weight.splat(1.0) / weight.sqrt()).only(self.centring.is_centred())
        }
    }

    /// The coordinate of the fitted values along a column.
    #[inline(always)]
    pub fn coordinate(&self, column: usize) -> V {
        let of_constant = (self.target_mean * self.centring.weight.sqrt()).only(self.centring.is_centred());
        if column < self.means.len() { self.coordinates[column] } else { of_constant }
    }

    /// An entry of the bread's root: how far the coordinate along `column` moves the estimate of column `estimate`.
    #[inline(always)]
    pub fn influence(&self, column: usize, estimate: usize) -> V {
        let (terms, zero) = (self.means.len(), self.target_mean.splat(0.0));
        match (column < terms, estimate < terms) {
            (true, true) if estimate <= column => self.root_column(column)[estimate],
            (_, true) => zero,
            (true, false) => {
                let at_means = dot(zero, self.root_column(column), self.means);
                (at_means * -1.0 / self.centring.constant_value).only(self.centring.is_centred())
            }
            (false, false) => self.scale(terms) / self.centring.constant_value,
        }
    }

    /// The columns that one lane's fit has, each with its estimate's index among the coefficients. The constant comes
    /// first, as it does in a stored covariance.
    #[inline(always)]
    pub fn columns(&self, lane: usize) -> impl Iterator<Item = (usize, usize)> {
        let (terms, first) = (self.means.len(), usize::from(self.centring.intercept));
        let kept = (0..terms).filter(move |&term| self.root_column(term)[term].get(lane) != 0.0);
        self.centring
            .constant_index(lane)
            .map(|index| (terms, index))
            .into_iter()
            .chain(kept.map(move |term| (term, first + term)))
    }
}

impl WhitenedFit<'_, f64> {
    /// Replaces the classical errors of the task's target at `position`. `None` if the new ones could have under 9 digits.
    pub fn write_sandwich(
        &self,
        (task, position): (Task<'_>, usize),
        scheme: &Scheme,
        outcome: Outcome,
        slot: &mut Slot<'_>,
    ) -> Option<Outcome> {
        let (batch, terms, target) = (task.batch(), self.means.len(), task.part.targets[position]);
        let (columns, centres) = (Vec::from_iter(self.columns(0)), self.centring.centres(task.moments));
        let basis = columns.iter().map(|&(column, _)| match column < terms {
            true => DerivedColumn::Combination(self.root_column(column)),
            false => DerivedColumn::Constant(self.scale(column)),
        });
        let residuals = DerivedColumn::Residuals { target, centre: centres[terms + position], slopes: self.slopes };
        let derived = DerivedColumns { batch, centres: &centres, columns: basis.chain([residuals]).collect() };

        let (rank, group_rows) = (columns.len(), batch.rows_of(task.part.group));
        let (mut reader, mut scores) = (Reader::new(batch, target..target + 1), Scores::default());
        let (mut usable, mut roots) = (Vec::new(), Vec::new());
        let mut feed = |add: &mut Sink<'_>| {
            for rows in segments(group_rows.clone(), 256) {
                batch.progress.proceed().ok()?;
                reader.load(rows.clone());
                scores.basis.resize(rank * rows.len(), 0.0);
                scores.residuals.resize(rows.len(), 0.0);
                vectorised(
                    #[inline(always)]
                    || {
                        derived.write(&reader, 0..rank, rows.clone(), &mut scores.basis);
                        derived.write(&reader, rank..rank + 1, rows.clone(), &mut scores.residuals);
                        if let Some(weights) = reader.weights(rows.start) {
                            roots.clear();
                            roots.extend(weights[..rows.len()].iter().map(|weight| weight.sqrt()));
                            for column in scores.basis.chunks_exact_mut(rows.len()).chain([&mut scores.residuals[..]]) {
                                column.iter_mut().zip(&roots).for_each(|(value, root)| *value *= root);
                            }
                        }
                        if outcome.count < group_rows.len() {
                            reader.usable(target, rows, &mut usable);
                            sift(&mut scores.basis, &usable);
                            sift(&mut scores.residuals, &usable);
                        }
                        if scheme.needs_leverage() {
                            scores.find_leverages();
                        }
                    },
                );
                if !scores.residuals.is_empty() {
                    add(&mut scores, &[]);
                }
            }
            Some(())
        };

        let mut estimates = columns.clone();
        estimates.sort_by_key(|&(_, index)| index);
        let influence = DMatrix::from_fn(rank, rank, |i, j| self.influence(columns[i].0, estimates[j].0));
        let input_rounding =
            |j: usize| *self.input_rounding.get(estimates[j].0).unwrap_or(&self.centring.constant_rounding);
        let mut variances = sandwich(scheme, influence, &input_rounding, &mut feed);
        let bound = ScoreError { fitted: self.fitted_error, bread: self.bread_error, last_route: None };
        let is_accurate = slot.write_sandwich(variances.as_mut(), scheme, bound, outcome.sigma());
        let tested = columns[usize::from(batch.intercept)..].iter().map(|&(column, _)| self.coordinate(column));
        let wald = variances.map_or(f64::NAN, |variances| {
            variances.wald(&Vec::from_iter(tested), |influence| sum_again(scheme, influence, &mut feed))
        });
        Outcome { wald, ..outcome }.verify_accuracy(is_accurate, false)
    }
}
