//! A penalised fit's first route: the active-set search on the moments, and an estimate of its error.

use super::{
    Penalty,
    active_set::{ActiveSetSolution, PenalisedObjective, PenalisedTerm},
    constant_limit, input_rounding,
};
use crate::numeric::{
    batch::TEXT_EPSILON,
    estimators::ols::Task,
    fits::{Outcome, Slot},
    linalg::{
        accuracy::{is_accurate_length, is_accurate_variance, is_surely_imperfect_fit},
        tolerances::{HUGE, MAX_CORRECTABLE_ERROR, ROUNDOFF},
    },
};

/// One of the moments' columns, centred only if there is an intercept.
#[derive(Clone, Copy)]
struct ColumnSummary {
    square: f64,
    error: f64,
    /// How far rounding in the input may have moved it.
    rounding: f64,
    is_constant: bool,
}

/// What the targets of one part share.
pub(super) struct MomentSystem<'a> {
    penalty: &'a Penalty,
    task: Task<'a>,
    columns: Vec<ColumnSummary>,
    gram: Vec<f64>,
    /// The terms that least squares leaves out, if there is only a bound.
    pub left_out: Vec<usize>,
    /// The weight with which the means enter the products: zero with an intercept, and otherwise the total.
    weight_of_means: f64,
}

/// An optimum of the moments, close enough to that of the rows for a second pass to reach it.
pub(super) struct MomentOptimum<'a> {
    pub solution: ActiveSetSolution<f64>,
    objective: PenalisedObjective<'a, f64>,
    right_side: Vec<f64>,
    /// The relative error of the active terms' inverse.
    error_bound: f64,
}

impl<'a> MomentSystem<'a> {
    /// `None` where the moments are out of range, or cannot decide which terms take part.
    pub fn new(penalty: &'a Penalty, task: Task<'a>) -> Option<Self> {
        let (moments, terms, intercept) = (task.moments, task.moments.terms, task.batch().intercept);
        let weight = Some(moments.counts.weight).filter(|weight| (1.0 / HUGE..HUGE).contains(weight))?;
        let weight_of_means = if intercept { 0.0 } else { weight };
        let measure = |index: usize| {
            let column = moments.columns[index];
            let uncentred = column.square + weight * column.mean().powi(2);
            let rounding = task.epsilon(index) * uncentred.sqrt();
            let limit = constant_limit(rounding).powi(2);
            // Within 20% of the limit, only the reference can tell whether a column is constant.
            let is_constant = column.square + column.error <= 0.8 * limit;
            let varies = column.square - column.error > 1.2 * limit && column.error < 1e-11 * column.square;
            let (square, error) = match intercept {
                true if is_constant => (0.0, 0.0),
                true => (column.square, column.error),
                false => (uncentred, column.error + 4.0 * ROUNDOFF * uncentred),
            };
            (uncentred < HUGE && (is_constant || varies)).then_some(ColumnSummary {
                square,
                error,
                rounding,
                is_constant,
            })
        };
        let columns = (0..moments.columns.len()).map(measure).collect::<Option<Vec<_>>>()?;
        let left_out = if penalty.shrinks() { Vec::new() } else { task.left_out()? };
        let mut system = Self { penalty, task, columns, gram: vec![0.0; terms * terms], left_out, weight_of_means };
        for j in 0..terms {
            system.gram[j * terms + j] = system.columns[j].square;
            for i in 0..j {
                let product = system.product(i, j);
                (system.gram[j * terms + i], system.gram[i * terms + j]) = (product, product);
            }
        }
        Some(system)
    }

    #[inline]
    fn product(&self, term: usize, column: usize) -> f64 {
        let moments = self.task.moments;
        moments.product(term, column)
            + self.weight_of_means * moments.columns[term].mean() * moments.columns[column].mean()
    }

    /// `None` if the search fails, or its system is too ill-conditioned for one Gram matrix.
    pub fn search(&self, column: usize) -> Option<MomentOptimum<'a>> {
        let (moments, target) = (self.task.moments, self.columns[column]);
        let term = |index: usize| {
            let (summary, centred) = (self.columns[index], moments.columns[index]);
            let (l1, l2) =
                self.penalty.strengths(moments.counts.weight, (!summary.is_constant).then_some(centred.square));
            let length = if self.left_out.contains(&index) { 0.0 } else { summary.square.sqrt() };
            (l1 < HUGE && l2 < HUGE).then_some(PenalisedTerm { l1, l2, length, mean: centred.mean() })
        };
        let objective = PenalisedObjective {
            terms: (0..moments.terms).map(term).collect::<Option<_>>()?,
            non_negative: self.penalty.non_negative,
            length: target.square.sqrt(),
            progress: &self.task.batch().progress,
        };
        let right_side: Vec<f64> = (0..moments.terms)
            .map(|term| if target.square == 0.0 { 0.0 } else { self.product(term, column) })
            .collect();
        let solution = objective.search(&self.gram, &right_side).ok()?;
        let error_bound =
            (0..moments.terms).map(|term| self.error(&objective, term) * solution.unit_errors[term].powi(2)).sum();
        (solution.converged && error_bound < MAX_CORRECTABLE_ERROR).then_some(MomentOptimum {
            solution,
            objective,
            right_side,
            error_bound,
        })
    }

    /// The error of a term's diagonal entry: that of its moments, and 4u each for the factorisation and the ridge.
    fn error(&self, objective: &PenalisedObjective<'_, f64>, term: usize) -> f64 {
        let (summary, centred, l2) = (self.columns[term], self.task.moments.columns[term], objective.terms[term].l2);
        let of_variance = if summary.is_constant { 0.0 } else { centred.error / centred.square };
        summary.error + 4.0 * ROUNDOFF * summary.square + (4.0 * ROUNDOFF + of_variance) * l2
    }

    /// Writes the fit if the moments are enough for its active terms and for 9 digits, and tells whether they are.
    pub fn try_write(&self, candidate: &MomentOptimum<'_>, column: usize, mut slot: Slot<'_>) -> bool {
        let MomentOptimum {
            solution: ActiveSetSolution { point, unit_errors, .. },
            objective,
            right_side,
            error_bound,
        } = candidate;
        let (moments, target, intercept) = (self.task.moments, self.columns[column], self.task.batch().intercept);
        let sum = |part: &dyn Fn(usize, f64) -> f64| {
            point.coefficients.iter().enumerate().map(|(term, &slope)| part(term, slope)).sum::<f64>()
        };
        let explained = sum(&|term, slope| slope * (right_side[term] + point.scores[term])).max(0.0);
        let rss = target.square - explained;
        let rss_error = target.error + sum(&|term, slope| slope * self.error(objective, term) * slope);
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
            && (self.penalty.shrinks() || is_surely_imperfect_fit(rss, rounding))
            && (!intercept || is_accurate_length(intercept_error, intercept_scale))
            && objective
                .is_accurate(point, unit_errors, fitted_error, |term| (self.columns[term].error * rss_error).sqrt());
        if accurate {
            let estimates = intercept.then_some(intercept_value).into_iter().chain(point.coefficients.iter().copied());
            slot.estimates.iter_mut().zip(estimates).for_each(|(out, estimate)| *out = estimate);
            slot.write_predictor(&moments.columns[..moments.terms], &moments.columns[column]);
            let outcome =
                Outcome::new(moments.counts, 0, rss.sqrt(), explained.sqrt(), objective.condition(unit_errors));
            super::finish(slot, intercept, &self.left_out, outcome, self.task.route);
        }
        accurate
    }
}
