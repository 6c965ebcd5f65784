//! Ridge, lasso, elastic net and bounded least squares, by an active-set method.
//!
//! A fit takes the first of three routes that gives 9 digits: the search on the moments, iterative refinement of that
//! with exact residuals, and a new search in double-double.

mod active_set;
mod from_moments;
mod from_rows;
mod normal_equations;
mod path;
mod proximal_newton;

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
        reference::{Centred, ScaledRows},
        spec::Penalty,
    },
};
use from_moments::MomentOptimum;
pub(crate) use normal_equations::NormalEquations;
pub(crate) use path::PathSegment;
pub(crate) use proximal_newton::{PenalisedStep, QuadraticModel};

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
        PenaltyByFit(&|_, _| *self).try_fit(task, output)
    }

    fn fit_by_reference(&self, rows: &ScaledRows<'_>, _: Option<&Scheme>, output: &mut OutputBlock<'_>) -> Result<()> {
        from_rows::reference(PenaltyByFit(&|_, _| *self), rows, output)
    }
}

/// Gives each group and target its penalty. Those of one batch differ only in strength, and all shrink or none does.
#[derive(Clone, Copy)]
pub(crate) struct PenaltyByFit<'a>(pub &'a (dyn Fn(usize, usize) -> Penalty + Sync));

impl MomentEstimator for PenaltyByFit<'_> {
    fn try_fit(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        let (part, terms, mut positions) = (task.part, task.moments.terms, Vec::from_iter(task.positions()));
        let penalty_of = |position: usize| self.0(part.group, part.targets[position]);
        let equations = NormalEquations::new(task.batch(), task.moments, |column| task.epsilon(column));
        let left_out = if penalty_of(0).shrinks() { Some(Vec::new()) } else { task.left_out() };
        let Some((equations, left_out)) = equations.zip(left_out) else { return positions };
        let (equations, mut last) = (NormalEquations { left_out, ..equations }, None);
        // Keeps the positions whose fits are not written.
        let mut search_each = |positions: &mut Vec<usize>, write: &mut dyn FnMut(usize, &MomentOptimum<'_>) -> bool| {
            // Targets with one ridge share its factor.
            positions.sort_by(|&a, &b| penalty_of(a).l2.total_cmp(&penalty_of(b).l2));
            positions.retain(|&position| {
                last = equations.search(penalty_of(position), terms + position, last.take());
                !last.as_ref().is_some_and(|optimum| write(position, optimum))
            });
            positions.sort_unstable();
        };
        search_each(&mut positions, &mut |position, optimum| {
            equations.try_write(optimum, task.route, output.slot(part.group, part.targets[position]))
        });

        // The rows in extra precision are read once, for all the targets that need them.
        let targets = Vec::from_iter(positions.iter().map(|&position| part.targets[position]));
        let needs_rows = task.reads_rows && !targets.is_empty();
        let rows = needs_rows.then(|| ScaledRows::new(task.batch(), Part { targets: &targets, ..part }).ok()).flatten();
        if let Some(centred) = rows.as_ref().and_then(|rows| Centred::new(rows).ok()) {
            let unwritten = positions.clone();
            search_each(&mut positions, &mut |position, MomentOptimum { solution, .. }| {
                let column = terms + unwritten.partition_point(|&own| own < position);
                let slot = output.slot(part.group, part.targets[position]);
                from_rows::refine(&penalty_of(position), &centred, column, &equations.left_out, solution, slot)
                    .unwrap_or(false)
            });
        }
        positions
    }

    fn fit_by_reference(&self, rows: &ScaledRows<'_>, _: Option<&Scheme>, output: &mut OutputBlock<'_>) -> Result<()> {
        from_rows::reference(*self, rows, output)
    }
}

/// The root of an explained sum of squares, which is negative where bounds make a fit worse than a constant.
fn signed_root(square: f64) -> f64 {
    if square < 0.0 { -(-square).sqrt() } else { square.sqrt() }
}

/// The centred length up to which a column is constant, given how far rounding may have moved it.
fn constant_limit(rounding: f64) -> f64 {
    2.0 * negligible_length(rounding)
}

/// How far the input's rounding may have moved the residuals: r(y) + |intercept|·r(1) + Σ |bⱼ|·r(xⱼ), as in the rank rule.
fn input_rounding<T: Real>(of_target: f64, of_intercept: f64, slopes: &[T], of_term: impl Fn(usize) -> f64) -> f64 {
    let of_terms = slopes.iter().enumerate().map(|(term, slope)| slope.to_f64().abs() * of_term(term));
    of_target + of_intercept.abs() + of_terms.sum::<f64>()
}

/// Completes a fit whose estimates are written. Its rank is the number of those that are not zero.
fn finish(slot: Slot<'_>, intercept: bool, left_out: &[usize], outcome: Outcome, route: Route) {
    let first = usize::from(intercept);
    let rank = first + slot.estimates[first..].iter().filter(|slope| **slope != 0.0).count();
    // Adding zero turns -0 into 0.
    slot.estimates.iter_mut().for_each(|estimate| *estimate += 0.0);
    left_out.iter().for_each(|term| slot.estimates[first + term] = f64::NAN);
    slot.std_errors.fill(f64::NAN);
    let outcome = Outcome { constrained: true, ..outcome };
    if outcome.known_status == Some(Status::NotConverged) {
        slot.estimates.fill(f64::NAN);
        return slot.finish(outcome, route, None);
    }
    slot.finish(Outcome { rank, has_left_out: !left_out.is_empty(), ..outcome }, route, None);
}
