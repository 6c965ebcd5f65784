//! Robust errors for a fit from steps 1 and 2: one more pass over its rows.

use nalgebra::{DMatrix, DefaultAllocator, Dim, allocator::Allocator};

use super::{
    factor::{Factor, Level},
    scores::{Scorer, Whitener},
    solution::Solution,
};
use crate::{
    base::vectors::{dot, sift, vectorised},
    numeric::{
        batch::{Batch, Reader, segments},
        fits::{Outcome, Slot},
        inference::sandwich::{Scheme, ScoreError, Scores, Sink, sandwich},
        moments::{ColumnMoments, Moments},
    },
};

/// A solved fit, without the size in its type, so that what follows is compiled once.
pub(super) struct Solved<'a> {
    level: Level,
    scorer: Scorer<'a>,
    weight: f64,
    projection: &'a [f64],
    /// How far rounding in the input may have moved the level's column, and each term.
    roundings: (f64, &'a [f64]),
    factor_doubt: f64,
    fitted_doubt: f64,
}

impl<D: Dim> Factor<D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    pub(super) fn solved<'a>(&'a self, solution: &'a Solution<D>, moments: &Moments, column: usize) -> Solved<'a> {
        Solved {
            level: self.level(),
            scorer: Scorer {
                centres: (0..moments.terms).chain([column]).map(|column| self.centre(moments, column)).collect(),
                kept: (0..moments.terms).filter(|&term| self.spread[term] != 0.0).collect(),
                constant: (self.level() != Level::None).then(|| 1.0 / self.weight.sqrt()),
                whitener: Whitener { inverse: self.inverse.as_slice(), terms: moments.terms },
                slopes: solution.slopes.as_slice(),
            },
            weight: self.weight,
            projection: solution.projection.as_slice(),
            roundings: (self.level_rounding, self.rounding.as_slice()),
            factor_doubt: self.doubt,
            fitted_doubt: solution.fitted_doubt,
        }
    }
}

impl Solved<'_> {
    /// Replaces the classical errors in `slot`, unless the new ones could have under 9 digits.
    pub fn robust(
        &self,
        batch: &Batch<'_>,
        group: usize,
        target: usize,
        scheme: &Scheme,
        outcome: Outcome,
        slot: &mut Slot<'_>,
    ) -> Option<Outcome> {
        let (places, influence) = self.influence();
        let Scorer { centres, kept, slopes, .. } = &self.scorer;
        let mut reader = Reader::new(batch, target..target + 1);
        let (mut scores, mut usable) = (Scores::default(), Vec::new());
        let complete = outcome.count == batch.rows_of(group).len();
        let mut feed = |add: &mut Sink<'_>| {
            for rows in segments(batch.rows_of(group), 256) {
                batch.progress.proceed().ok()?;
                reader.load(rows.clone());
                vectorised(
                    #[inline(always)]
                    || {
                        self.scorer.score(&reader, rows.clone(), &mut scores);
                        if !complete {
                            reader.usable(target, rows, &mut usable);
                            sift(&mut scores.basis, &usable);
                            sift(&mut scores.residuals, &usable);
                        }
                        if !scores.residuals.is_empty() && scheme.needs_leverage() {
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
        let (of_level, of_terms) = self.roundings;
        let rounding = |at: usize| at.checked_sub(places.len() - kept.len()).map_or(of_level, |at| of_terms[kept[at]]);
        // The level's estimate comes first in the basis, and a constant term has its own place among the coefficients.
        let mut order = Vec::from_iter(0..places.len());
        order.sort_by_key(|&at| places[at]);
        let mut variances = sandwich(scheme, influence.select_columns(&order), &|at| rounding(order[at]), &mut feed);
        let bound = ScoreError { fitted: self.fitted_doubt, bread: self.factor_doubt, last_route: None };
        let is_accurate = slot.write_sandwich(variances.as_mut(), scheme, bound, outcome.sigma());
        let level = matches!(self.level, Level::Term(_)).then(|| centres[slopes.len()].mean() * self.weight.sqrt());
        let tested: Vec<f64> = level.into_iter().chain(kept.iter().map(|&term| self.projection[term])).collect();
        Outcome { wald: variances.map_or(f64::NAN, |variances| variances.wald(&tested)), ..outcome }
            .verify_accuracy(is_accurate, false)
    }

    /// Each estimate's place in a fit, and a column that gives it in the basis: the level's
    /// constant if there is one, then the whitened terms.
    fn influence(&self) -> (Vec<usize>, DMatrix<f64>) {
        let Scorer { centres, kept, whitener, .. } = &self.scorer;
        let (level, divisor) = match self.level {
            Level::None => (None, 1.0),
            Level::Intercept => (Some(0), 1.0),
            Level::Term(term) => (Some(term), centres[term].mean()),
        };
        let (first, offset) = (usize::from(level.is_some()), usize::from(self.level == Level::Intercept));
        let means: Vec<f64> = centres.iter().map(ColumnMoments::mean).collect();
        let rank = first + kept.len();
        let influence = DMatrix::from_fn(rank, rank, |i, j| match (i.checked_sub(first), j.checked_sub(first)) {
            (None, None) => 1.0 / (self.weight.sqrt() * divisor),
            (Some(i), None) => -dot(whitener.column(kept[i]), &means) / divisor,
            (Some(i), Some(j)) if j <= i => whitener.column(kept[i])[kept[j]],
            _ => 0.0,
        });
        (level.into_iter().chain(kept.iter().map(|term| offset + term)).collect(), influence)
    }
}
