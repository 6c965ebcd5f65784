//! Robust errors for a fit from steps 1 and 2: one more pass over its rows.

use nalgebra::{DMatrix, DefaultAllocator, Dim, allocator::Allocator};

use super::{
    TOLERANCE,
    combination::add_centred,
    factor::{Factor, Level},
    solution::Solution,
};
use crate::{
    base::vectors::{dot, vectorised},
    numeric::{
        batch::{Batch, Reader, segments},
        fits::{Outcome, Slot, Status},
        inference::robust::{Sandwich, Scheme, Scores},
        moments::{Column, Moments},
    },
};

/// A solved fit, without the size in its type, so that what follows is compiled once.
pub(super) struct Solved<'a> {
    level: Level,
    /// The terms that have an estimate of their own.
    kept: Vec<usize>,
    /// Of the terms, then of the target.
    centres: Vec<Column>,
    weight: f64,
    inverse: &'a [f64],
    slopes: &'a [f64],
    projection: &'a [f64],
    factor_doubt: f64,
    fitted_doubt: f64,
}

impl<D: Dim> Factor<D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    pub(super) fn solved<'a>(&'a self, solution: &'a Solution<D>, moments: &Moments, column: usize) -> Solved<'a> {
        Solved {
            level: self.level,
            kept: (0..moments.terms).filter(|&term| self.spread[term] != 0.0).collect(),
            centres: (0..moments.terms).chain([column]).map(|column| self.centre(moments, column)).collect(),
            weight: self.weight,
            inverse: self.inverse.as_slice(),
            slopes: solution.slopes.as_slice(),
            projection: solution.projection.as_slice(),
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
        mut outcome: Outcome,
        slot: &mut Slot<'_>,
    ) -> Option<Outcome> {
        let (places, influence) = self.influence();
        let spreads: Vec<f64> = influence.column_iter().map(|column| column.norm()).collect();
        let mut sandwich = Sandwich::new(scheme, influence);
        let mut reader = Reader::new(batch, target..target + 1);
        let (mut scores, mut usable) = (Scores::default(), Vec::new());
        let complete = outcome.count == batch.rows_of(group).len();
        for rows in segments(batch.rows_of(group), 256) {
            if rows.start > batch.offsets[group] {
                batch.progress.advance(0).ok()?;
            }
            reader.load(rows.clone());
            vectorised(
                #[inline(always)]
                || {
                    self.score(&reader, rows.clone(), &mut scores);
                    if !complete {
                        reader.usable(target, rows, &mut usable);
                        for values in [&mut scores.basis, &mut scores.residuals] {
                            let mut keep = usable.iter().cycle();
                            values.retain(|_| keep.next() == Some(&true));
                        }
                    }
                    if !scores.residuals.is_empty() {
                        if scheme.needs_leverage() {
                            scores.find_slack();
                        }
                        sandwich.add(&mut scores);
                    }
                },
            );
        }

        let Some(errors) = sandwich.finish() else {
            // Whether a leverage is 1 or only near it is the reference's decision.
            slot.std_errors.fill(f64::NAN);
            return (!scheme.needs_leverage()).then_some(Outcome { trouble: Some(Status::NoErrors), ..outcome });
        };
        let doubt = (self.fitted_doubt + self.factor_doubt * errors.scale) / errors.least_slack;
        for (((&place, spread), variance), magnitude) in
            places.iter().zip(spreads).zip(&errors.variances).zip(&errors.magnitudes)
        {
            if !(variance.is_normal() && spread * doubt * magnitude.sqrt() <= TOLERANCE * variance.abs()) {
                return None;
            }
            slot.std_errors[place] = variance.sqrt();
            outcome.trouble = outcome.trouble.or((*variance < 0.0).then_some(Status::NoErrors));
        }
        let level =
            matches!(self.level, Level::Term(_)).then(|| self.centres[self.slopes.len()].mean() * self.weight.sqrt());
        let tested: Vec<f64> = level.into_iter().chain(self.kept.iter().map(|&term| self.projection[term])).collect();
        Some(Outcome { wald: errors.wald(&tested), ..outcome })
    }

    fn whitener(&self, term: usize) -> &[f64] {
        &self.inverse[term * self.slopes.len()..][..=term]
    }

    /// Each estimate's place in a fit, and a column that gives it in the basis: the level's
    /// constant if there is one, then the whitened terms.
    fn influence(&self) -> (Vec<usize>, DMatrix<f64>) {
        let (level, divisor) = match self.level {
            Level::None => (None, 1.0),
            Level::Intercept => (Some(0), 1.0),
            Level::Term(term) => (Some(term), self.centres[term].mean()),
        };
        let (first, offset) = (usize::from(level.is_some()), usize::from(self.level == Level::Intercept));
        let means: Vec<f64> = self.centres.iter().map(Column::mean).collect();
        let rank = first + self.kept.len();
        let influence = DMatrix::from_fn(rank, rank, |i, j| match (i.checked_sub(first), j.checked_sub(first)) {
            (None, None) => 1.0 / (self.weight.sqrt() * divisor),
            (Some(i), None) => -dot(self.whitener(self.kept[i]), &means) / divisor,
            (Some(i), Some(j)) if j <= i => self.whitener(self.kept[i])[self.kept[j]],
            _ => 0.0,
        });
        (level.into_iter().chain(self.kept.iter().map(|term| offset + term)).collect(), influence)
    }

    /// The basis and the residuals on all of `rows`, usable or not.
    #[inline(always)]
    fn score(&self, reader: &Reader<'_>, rows: std::ops::Range<usize>, scores: &mut Scores) {
        let (length, first) = (rows.len(), usize::from(self.level != Level::None));
        let Scores { basis, residuals, .. } = scores;
        basis.clear();
        basis.resize(first * length, 1.0 / self.weight.sqrt());
        basis.resize((first + self.kept.len()) * length, 0.0);
        residuals.clear();
        residuals.resize(length, 0.0);
        add_centred(
            residuals,
            1.0,
            reader.target(reader.targets().start, rows.start),
            &self.centres[self.slopes.len()],
        );
        for (at, &term) in self.kept.iter().enumerate() {
            let (values, centre) = (reader.term(term, rows.start), &self.centres[term]);
            add_centred(residuals, -self.slopes[term], values, centre);
            for (column, &later) in basis[(first + at) * length..].chunks_exact_mut(length).zip(&self.kept[at..]) {
                add_centred(column, self.whitener(later)[term], values, centre);
            }
        }
        if let Some(weights) = reader.weights(rows.start) {
            scores.slack.clear();
            scores.slack.extend(weights[..length].iter().map(|weight| weight.sqrt()));
            for column in basis.chunks_exact_mut(length).chain([&mut residuals[..]]) {
                column.iter_mut().zip(&scores.slack).for_each(|(value, root)| *value *= root);
            }
        }
    }
}
