//! A penalised fit's first route: the active-set search on the moments, and an estimate of its error.

use super::{
    NormalEquations, Penalty,
    active_set::{ActiveSetSolution, PenalisedObjective},
    input_rounding, signed_root,
};
use crate::numeric::{
    batch::TEXT_EPSILON,
    fits::{Outcome, Route, Slot},
    linalg::{
        accuracy::{is_accurate_length, is_accurate_variance, is_surely_imperfect_fit},
        tolerances::{MAX_CORRECTABLE_ERROR, ROUNDOFF},
    },
};

/// An optimum of the moments, close enough to that of the rows for a second pass to reach it.
pub(super) struct MomentOptimum<'a> {
    pub solution: ActiveSetSolution<f64>,
    penalty: Penalty,
    /// The target's column in the moments.
    column: usize,
    objective: PenalisedObjective<'a, f64>,
    right_side: Vec<f64>,
    /// The relative error of the active terms' inverse.
    error_bound: f64,
}

impl<'a> NormalEquations<'a> {
    /// `None` if the search fails, or its system is too ill-conditioned for one Gram matrix. A ridge reuses the factor of
    /// an `earlier` target's optimum, if that had the same penalty.
    pub(super) fn search(
        &self,
        penalty: Penalty,
        column: usize,
        earlier: Option<MomentOptimum<'a>>,
    ) -> Option<MomentOptimum<'a>> {
        if earlier.as_ref().is_some_and(|earlier| earlier.column == column && earlier.penalty == penalty) {
            return earlier;
        }
        let (objective, right_side) = (self.objective(&penalty, column)?, self.right_side(column));
        let solution = match earlier.filter(|earlier| earlier.penalty == penalty && objective.is_smooth()) {
            Some(MomentOptimum { mut solution, .. }) => {
                solution.point.coefficients.fill(0.0);
                objective.descend(&self.gram, &right_side, &mut solution).ok().map(|()| solution)?
            }
            None => objective.search(&self.gram, &right_side).ok()?,
        };
        let terms = objective.terms.iter().zip(&solution.unit_errors).enumerate();
        let error_bound =
            terms.map(|(index, (term, unit_error))| self.error(index, term.l2) * unit_error.powi(2)).sum();
        let is_near = solution.converged && error_bound < MAX_CORRECTABLE_ERROR;
        is_near.then_some(MomentOptimum { solution, penalty, column, objective, right_side, error_bound })
    }

    /// Writes the fit if the moments are enough for its active terms and for 9 digits, and tells whether they are.
    pub(super) fn try_write(&self, candidate: &MomentOptimum<'_>, route: Route, mut slot: Slot<'_>) -> bool {
        let MomentOptimum {
            solution: ActiveSetSolution { point, unit_errors, .. },
            objective,
            right_side,
            error_bound,
            ..
        } = candidate;
        let column = candidate.column;
        let (moments, target, intercept) = (self.moments, self.columns[column], self.batch.intercept);
        let sum = |part: &dyn Fn(usize, f64) -> f64| {
            point.coefficients.iter().enumerate().map(|(term, &slope)| part(term, slope)).sum::<f64>()
        };
        let explained = sum(&|term, slope| slope * (right_side[term] + point.scores[term]));
        let explained = if objective.excludes_zero() { explained } else { explained.max(0.0) };
        let rss = target.square - explained;
        let rss_error = target.error + sum(&|term, slope| slope * self.error(term, objective.terms[term].l2) * slope);
        // An error E of the moments moves the fitted values by about √(tr(E·G⁻¹)·bᵀEb) (Higham 2002, section 20.4).
        let fitted_error = ((error_bound + 4.0 * ROUNDOFF) * rss_error).sqrt();
        let intercept_value = moments.columns[column].mean() - sum(&|term, slope| slope * objective.terms[term].mean);

        let root_weight = moments.counts.weight.sqrt();
        let intercept_error = fitted_error * (1.0 / root_weight + objective.intercept_unit_error(unit_errors));
        let intercept_scale = intercept_value.abs().max((rss / moments.counts.rows as f64).sqrt() / root_weight);
        let of_intercept = if intercept { intercept_value * TEXT_EPSILON * root_weight } else { 0.0 };
        let rounding =
            input_rounding(target.rounding, of_intercept, &point.coefficients, |term| self.columns[term].rounding);
        // Unlike that of least squares, this residual sum of squares has an error of first order in the fitted values'.
        let accurate = is_accurate_variance(rss_error + 2.0 * rss.sqrt() * fitted_error, rss)
            && (candidate.penalty.shrinks() || is_surely_imperfect_fit(rss, rounding))
            && (!intercept || is_accurate_length(intercept_error, intercept_scale))
            && objective
                .is_accurate(point, unit_errors, fitted_error, |term| (self.columns[term].error * rss_error).sqrt());
        if accurate {
            let estimates = intercept.then_some(intercept_value).into_iter().chain(point.coefficients.iter().copied());
            slot.estimates.iter_mut().zip(estimates).for_each(|(out, estimate)| *out = estimate);
            slot.write_predictor(&moments.columns[..moments.terms], &moments.columns[column]);
            let outcome =
                Outcome::new(moments.counts, 0, rss.sqrt(), signed_root(explained), objective.condition(unit_errors));
            super::finish(slot, intercept, &self.left_out, outcome, route);
        }
        accurate
    }
}
