//! Ridge, lasso, elastic net and non-negative fits. They climb a ladder of their own: a search on the
//! moments, a correction by exact residuals, and a search in double-double.

mod first_step;
mod precise;
mod search;
mod step;

use crate::{
    base::error::Result,
    numeric::{
        batch::{Batch, Part},
        device::Executor,
        estimators::{
            ols::{MomentEstimator, MomentSolver, Task},
            projected::WithEffects,
        },
        fits::{Declaration, Feature, FitStatistic, Fits, Outcome, OutputBlock, Route, Slot, Status},
        inference::sandwich::Scheme,
        linalg::{double_double::Real, tolerances::negligible_length},
        moments::Counts,
        reference::{Centred, ScaledRows},
        spec::Penalty,
    },
};
use first_step::System;
pub(crate) use step::{Quadratic, Shrunk};

use super::Estimator;

impl Penalty {
    /// Whether a column varies by more than its rounding.
    pub(crate) fn varies(centred: &Centred<'_>, column: usize) -> bool {
        centred.squares[column].high.sqrt() > constant_limit(centred.rounding(column))
    }

    /// A term's l1 and l2, given the sum of the weights and, unless it is constant, its centred sum of squares.
    pub(crate) fn strengths<T: Real>(&self, weight: T, square: Option<T>) -> (T, T) {
        let scale = if self.per_weight { weight } else { 1.0.into() };
        let variance = square.filter(|_| self.standardize).map_or(1.0.into(), |square| square / weight);
        (scale * variance.sqrt() * self.l1.into(), scale * variance * self.l2.into())
    }
}

impl Estimator for Penalty {
    fn declaration(&self) -> Declaration {
        Declaration {
            supports: &[Feature::Effects, Feature::Windows, Feature::RowsOnDisk],
            statistics: FitStatistic::OF_LEAST_SQUARES,
            statistics_with_effects: FitStatistic::WITHIN_R_SQUARED,
            allows_few_rows: self.shrinks(),
            ..Declaration::default()
        }
    }

    fn description(&self) -> String {
        "least squares".to_owned()
    }

    fn with_effects(&self) -> Option<WithEffects<'_>> {
        Some(WithEffects { penalty: Some(*self), reweighted: None })
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        MomentSolver::new(batch, &fits.spec.clone(), self).fit_batch(executor, fits, false).map(drop)
    }

    fn on_moments(&self) -> Option<&dyn MomentEstimator> {
        Some(self)
    }
}

impl MomentEstimator for Penalty {
    fn try_fit(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        let Some(system) = System::new(self, task) else { return task.positions().collect() };
        let (part, terms) = (task.part, task.moments.terms);
        let mut answer = |position: usize| {
            let (candidate, target) = (system.search(terms + position)?, part.targets[position]);
            if system.settle(&candidate, terms + position, output.slot(part.group, target)) {
                return Some(true);
            }
            let own = Part { targets: &part.targets[position..=position], ..part };
            let rows = task.reads_rows.then(|| ScaledRows::new(task.batch(), own))?.ok()?;
            let (centred, slot) = (Centred::new(&rows).ok()?, output.slot(part.group, target));
            precise::confirm(self, &centred, terms, &system.left_out, candidate.found, slot).ok()
        };
        task.positions().filter(|&position| answer(position) != Some(true)).collect()
    }

    fn fit_by_reference(&self, rows: &ScaledRows<'_>, _: Option<&Scheme>, output: &mut OutputBlock<'_>) -> Result<()> {
        precise::reference(self, rows, output)
    }
}

/// The centred length up to which a column is constant, given how far rounding may have moved it.
fn constant_limit(rounding: f64) -> f64 {
    2.0 * negligible_length(rounding)
}

fn outcome(counts: Counts, residual: f64, explained: f64, condition: f64) -> Outcome {
    Outcome { constrained: true, ..Outcome::new(counts, 0, residual, explained, condition) }
}

/// Completes a fit whose estimates are written.
fn finish(slot: Slot<'_>, intercept: bool, left_out: &[usize], outcome: Outcome, route: Route) {
    let first = usize::from(intercept);
    let rank = first + slot.estimates[first..].iter().filter(|slope| **slope != 0.0).count();
    // Adding zero turns -0 into 0.
    slot.estimates.iter_mut().for_each(|estimate| *estimate += 0.0);
    left_out.iter().for_each(|term| slot.estimates[first + term] = f64::NAN);
    slot.std_errors.fill(f64::NAN);
    if outcome.trouble == Some(Status::NotConverged) {
        slot.estimates.fill(f64::NAN);
        return slot.finish(outcome, route, None);
    }
    slot.finish(Outcome { rank, has_left_out: !left_out.is_empty(), ..outcome }, route, None);
}
