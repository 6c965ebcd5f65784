//! Ridge, lasso, elastic net and non-negative fits. They climb a ladder of their own: a search on the
//! moments, a correction by exact residuals, and a search in double-double.

mod first_step;
mod precise;
mod search;
mod step;

use first_step::System;
pub(crate) use step::{Quadratic, Shrunk};

use super::Estimator;
use crate::{
    base::error::{Result, refuse},
    numeric::{
        batch::{Batch, Part},
        device::Executor,
        fits::{Declaration, Fits, Outcome, Route, Sheet, Slot, Status},
        inference::robust::Scheme,
        linalg::{double_double::Real, tolerances::negligible_length},
        moments::Counts,
        reference::{Centred, Rows},
        solve::{Ladder, MomentEstimator, Task},
    },
};

/// A penalty on the slopes, or a bound. The objectives are scikit-learn's, and the intercept is free.
#[derive(Clone, Copy, Debug, Default)]
pub struct Penalty {
    /// The objective is ½·Σ w·r² + l1·Σ|b| + ½·l2·Σb².
    pub(crate) l1: f64,
    pub(crate) l2: f64,
    /// Whether both are multiplied by the sum of the weights, as in scikit-learn's lasso but not its ridge.
    pub(crate) per_weight: bool,
    pub(crate) non_negative: bool,
    /// Whether they apply to the coefficients of terms scaled to unit variance.
    pub(crate) standardize: bool,
}

impl Penalty {
    /// No penalty: least squares, for use with [`Self::non_negative`].
    pub fn none() -> Self {
        Self::default()
    }

    /// Minimises Σ w·r² + `alpha`·Σ b².
    pub fn ridge(alpha: f64) -> Self {
        Self { l2: alpha, ..Self::none() }
    }

    /// Minimises Σ w·r² / 2W + `alpha`·Σ |b|, where W is the sum of the weights.
    pub fn lasso(alpha: f64) -> Self {
        Self::elastic_net(alpha, 1.0)
    }

    /// Minimises Σ w·r² / 2W + `alpha`·(`l1_ratio`·Σ |b| + (1 - `l1_ratio`)·Σ b² / 2).
    pub fn elastic_net(alpha: f64, l1_ratio: f64) -> Self {
        Self { l1: alpha * l1_ratio, l2: alpha * (1.0 - l1_ratio), per_weight: true, ..Self::none() }
    }

    /// Keeps every slope at or above zero.
    pub fn non_negative(self) -> Self {
        Self { non_negative: true, ..self }
    }

    /// Penalises the terms scaled to unit variance. The estimates stay in their own units.
    pub fn standardized(self) -> Self {
        Self { standardize: true, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(0.0..f64::INFINITY).contains(&self.l1) || !(0.0..f64::INFINITY).contains(&self.l2) {
            refuse!("a penalty's alpha must be finite and not negative, and its l1_ratio from 0 to 1");
        }
        Ok(())
    }

    /// Whether a column varies by more than its rounding.
    pub(crate) fn varies(centred: &Centred<'_>, column: usize) -> bool {
        centred.squares[column].high.sqrt() > constant_limit(centred.rounding(column))
    }

    /// Whether there is a penalty, and not only a bound.
    pub(crate) fn shrinks(&self) -> bool {
        self.l1 > 0.0 || self.l2 > 0.0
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
        Declaration { allows_few_rows: self.shrinks(), ..Declaration::default() }
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        Ladder::new(batch, &fits.spec.clone(), self).fit_batch(executor, fits, false).map(drop)
    }

    fn on_moments(&self) -> Option<&dyn MomentEstimator> {
        Some(self)
    }
}

impl MomentEstimator for Penalty {
    fn try_fit(&self, task: Task<'_>, sheet: &mut Sheet<'_>) -> Vec<usize> {
        let Some(system) = System::new(self, task) else { return task.positions().collect() };
        let (part, terms) = (task.part, task.moments.terms);
        let mut answer = |position: usize| {
            let (candidate, target) = (system.search(terms + position)?, part.targets[position]);
            if system.settle(&candidate, terms + position, sheet.slot(part.group, target)) {
                return Some(true);
            }
            let own = Part { targets: &part.targets[position..=position], ..part };
            let rows = task.reads_rows.then(|| Rows::new(task.batch(), own))?.ok()?;
            let (centred, slot) = (Centred::new(&rows).ok()?, sheet.slot(part.group, target));
            precise::confirm(self, &centred, terms, &system.left_out, candidate.found, slot).ok()
        };
        task.positions().filter(|&position| answer(position) != Some(true)).collect()
    }

    fn fit_by_reference(&self, rows: &Rows<'_>, _: Option<&Scheme>, sheet: &mut Sheet<'_>) -> Result<()> {
        precise::reference(self, rows, sheet)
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
