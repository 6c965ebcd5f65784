//! A penalised fit's second and third routes, both in double-double on the reference's scaled rows.
//!
//! Iterative refinement keeps the active set and the factor that the moments gave, and corrects the slopes by their
//! exact residuals. The reference takes nothing from the moments: it searches anew, on a Gram matrix of its own.

use libm::{frexp, ldexp};

use super::{
    Penalty, PenaltyByFit,
    active_set::{ActiveSetPoint, ActiveSetSolution, PenalisedObjective, PenalisedTerm},
    input_rounding, signed_root,
};
use crate::{
    base::error::Result,
    numeric::{
        batch::TEXT_EPSILON,
        fits::{Outcome, OutputBlock, Route, Slot, Status},
        linalg::{
            accuracy::is_accurate_length,
            double_double::DoubleDouble,
            tolerances::{MIN_SENSITIVITY_FRACTION, ROUNDOFF, TOLERANCE, negligible_length},
        },
        moments::ColumnMoments,
        reference::{Centred, Qr, RESOLUTION, ScaledRows},
    },
};

/// The largest power of two by which a penalty is scaled. A term under a heavier one moves no other,
/// and the rest of the power is taken from its estimate.
const MAX_PENALTY_EXPONENT: i32 = 300;

/// Each step of refinement gains at least two digits, and most gain ten.
const MAX_REFINEMENTS: usize = 8;

/// One target's problem in the rows' units.
struct ScaledProblem<'a> {
    penalty: &'a Penalty,
    centred: &'a Centred<'a>,
    /// The target's column in `centred`.
    column: usize,
    left_out: &'a [usize],
    objective: PenalisedObjective<'a, DoubleDouble>,
    /// For each term, the power of two that gives its estimate the input's units.
    exponents: Vec<i32>,
}

/// The reference: writes the fits of all the rows' targets.
pub(super) fn reference(
    penalties: PenaltyByFit<'_>,
    rows: &ScaledRows<'_>,
    output: &mut OutputBlock<'_>,
) -> Result<()> {
    let (centred, terms, first) = (Centred::new(rows)?, rows.batch.terms.width(), usize::from(rows.batch.intercept));
    let penalty_of = |target: usize| penalties.0(rows.part.group, target);
    let design = (!penalty_of(rows.part.targets[0]).shrinks()).then(|| Qr::new(rows)).transpose()?;
    let is_left_out = |term: &usize| design.as_ref().is_some_and(|design| !design.kept.contains(&(first + term)));
    let (left_out, products) = ((0..terms).filter(is_left_out).collect::<Vec<_>>(), centred.products()?);
    for (column, &target) in (terms..).zip(rows.part.targets) {
        let penalty = &penalty_of(target);
        let problem = ScaledProblem::new(penalty, &centred, column, &left_out);
        let (objective, slot) = (&problem.objective, output.slot(rows.part.group, target));
        let right_side =
            if objective.length > 0.0 { &products[column * terms..][..terms] } else { &vec![0.0.into(); terms] };
        let ActiveSetSolution { mut point, unit_errors, converged, .. } =
            objective.search(&products[..terms * terms], right_side)?;
        for ((slope, term), unit_error) in point.coefficients.iter_mut().zip(&objective.terms).zip(&unit_errors) {
            if slope.high.abs() <= RESOLUTION * objective.length * unit_error * (term.length * unit_error).min(1.0) {
                *slope = term.clamp(DoubleDouble::default());
            }
        }
        let rss = centred.residuals(column, &point.coefficients)?.1;
        let rounding_error = objective.rounding_error(&point);
        // If the penalty is below the rounding error, a term at zero could take the place of one that it is collinear with.
        let is_unresolved = |index: usize| {
            let PenalisedTerm { l1, l2, length, .. } = objective.terms[index];
            let is_tied = point.coefficients[index].high == 0.0
                && objective.kkt_violation(&point, index).0 > -rounding_error * length;
            let penalty = (l1.high + l2.high * objective.length / length) / length;
            is_tied && rounding_error > ROUNDOFF * penalty.min(rss.high.sqrt())
        };
        let known_status = match converged {
            true => (penalty.shrinks() && objective.free().any(is_unresolved)).then_some(Status::IllConditioned),
            false => Some(Status::NotConverged),
        };
        if !slot.sensitivities.is_empty() {
            problem.write_sensitivities(&point, &unit_errors, rss, design.as_ref(), slot.sensitivities);
        }
        problem.write(point, &unit_errors, rss, known_status, Route::Reference, slot);
    }
    Ok(())
}

/// Refines the solution from the moments, and writes it if its active set proves right. Tells whether it did.
pub(super) fn refine(
    penalty: &Penalty,
    centred: &Centred<'_>,
    column: usize,
    left_out: &[usize],
    ActiveSetSolution { point, factor, unit_errors, .. }: &ActiveSetSolution<f64>,
    slot: Slot<'_>,
) -> Result<bool> {
    let (problem, rows) = (ScaledProblem::new(penalty, centred, column, left_out), centred.rows);
    let (objective, exponent) = (&problem.objective, |term: usize| centred.exponent(term) + rows.root_exponent);
    let terms = 0..unit_errors.len();
    if terms.clone().any(|term| problem.exponents[term] != centred.exponent(column) - centred.exponent(term)) {
        return Ok(false);
    }
    let unit_errors: Vec<f64> = terms.clone().map(|term| ldexp(unit_errors[term], exponent(term))).collect();
    let coefficients = terms.map(|term| ldexp(point.coefficients[term], -problem.exponents[term]).into()).collect();
    let mut point = ActiveSetPoint { coefficients, signs: point.signs.clone(), scores: Vec::new() };
    for _ in 0..MAX_REFINEMENTS {
        let rss;
        (point.scores, rss) = centred.residuals(column, &point.coefficients)?;
        let kkt_residual = |&term: &usize| ldexp(objective.kkt_residual(&point, term).high, exponent(term));
        let mut change: Vec<f64> = factor.terms.iter().map(kkt_residual).collect();
        factor.solve(&mut change);
        let gain: f64 = factor.terms.iter().zip(&change).map(|(term, change)| kkt_residual(term) * change).sum();
        // Even at the optimum, rounding leaves a step of this length in the fitted values.
        let rounding_error = objective.rounding_error(&point) * objective.condition(&unit_errors);
        let (fitted_error, residual) = (4.0 * gain.abs().sqrt() + rounding_error, rss.high.sqrt());

        let (perfect_limit, target_rounding) = (problem.perfect_limit(&point), problem.target_rounding());
        let is_decided = penalty.shrinks() || !(0.9 * perfect_limit..=1.1 * perfect_limit).contains(&residual);
        let intercept_scale = problem.intercept_value(&point).abs().max(problem.error_of_mean(rss));
        let accurate = objective.is_accurate(&point, &unit_errors, fitted_error, |_| 0.0)
            && (is_accurate_length(fitted_error, residual) || (!penalty.shrinks() && residual < perfect_limit))
            && (!rows.batch.intercept
                || is_accurate_length(fitted_error * objective.intercept_unit_error(&unit_errors), intercept_scale));
        // A fit that leaves only rounding cannot be bettered, whichever KKT conditions that rounding violates.
        let in_bounds = |(&slope, term): (&DoubleDouble, &PenalisedTerm<DoubleDouble>)| {
            (slope - term.clamp(slope)).high.abs() * term.length <= target_rounding
        };
        let is_exact = !penalty.shrinks()
            && residual <= target_rounding
            && fitted_error <= 1e-3 * target_rounding
            && point.coefficients.iter().zip(&objective.terms).all(in_bounds);
        if is_decided && (accurate || is_exact) {
            problem.write(point, &unit_errors, rss, None, Route::SecondGram, slot);
            return Ok(true);
        }
        if fitted_error <= 2.0 * rounding_error {
            break;
        }
        for (&term, change) in factor.terms.iter().zip(change) {
            point.coefficients[term] = point.coefficients[term] + ldexp(change, exponent(term)).into();
        }
    }
    Ok(false)
}

impl<'a> ScaledProblem<'a> {
    fn new(penalty: &'a Penalty, centred: &'a Centred<'a>, column: usize, left_out: &'a [usize]) -> Self {
        let batch = centred.rows.batch;
        let varies = |column: usize| Penalty::varies(centred, column);
        let length = |column: usize| match left_out.contains(&column) || (batch.intercept && !varies(column)) {
            true => 0.0,
            false => centred.total(column).high.sqrt(),
        };
        // The powers of two are kept apart, since their product could overflow.
        let ((l1, l1_power), (l2, l2_power)) = (frexp(penalty.l1), frexp(penalty.l2));
        let of_weights = if penalty.per_weight { 0 } else { 2 * centred.rows.root_exponent };
        let term = |term: usize| {
            let square = varies(term).then_some(centred.squares[term]);
            let (l1, l2) = Penalty { l1, l2, ..*penalty }.strengths(centred.weight, square);
            let of_term = if penalty.standardize && varies(term) { 0 } else { centred.exponent(term) };
            let l1_power = l1_power - of_weights - of_term - centred.exponent(column);
            let l2_power = if penalty.l2 > 0.0 { l2_power - of_weights - 2 * of_term } else { 0 };
            let [l1, l2] =
                [(l1, l1_power), (l2, l2_power)].map(|(value, power)| value.scaled(power.min(MAX_PENALTY_EXPONENT)));
            let exponent = centred.exponent(column) - centred.exponent(term) - (l2_power - MAX_PENALTY_EXPONENT).max(0);
            let bounds = if left_out.contains(&term) { [0.0; 2] } else { penalty.bounds(&batch.bounds, term) };
            let bounds = bounds.map(|bound| ldexp(bound, -exponent));
            (PenalisedTerm { l1, l2, bounds, length: length(term), mean: centred.mean(term).high }, exponent)
        };
        let (terms, exponents) = (0..batch.terms.width()).map(term).unzip();
        let objective = PenalisedObjective { terms, length: length(column), progress: &batch.progress };
        Self { penalty, centred, column, left_out, objective, exponents }
    }

    fn intercept_value(&self, point: &ActiveSetPoint<DoubleDouble>) -> f64 {
        let means = (0..point.coefficients.len()).map(|term| self.centred.mean(term));
        (self.centred.mean(self.column) - DoubleDouble::dot_of(means, point.coefficients.iter().copied())).high
    }

    /// The standard error of the residuals' mean. The intercept is measured against no less.
    fn error_of_mean(&self, rss: DoubleDouble) -> f64 {
        (rss.high / self.centred.rows.counts.rows as f64 / self.centred.weight.high).sqrt()
    }

    /// The longest residual that the input's rounding could leave.
    fn perfect_limit(&self, point: &ActiveSetPoint<DoubleDouble>) -> f64 {
        let Self { centred, column, .. } = *self;
        let of_intercept =
            if centred.rows.batch.intercept { self.intercept_value(point) * centred.rows.roundings[0] } else { 0.0 };
        negligible_length(input_rounding(centred.rounding(column), of_intercept, &point.coefficients, |term| {
            centred.rounding(term)
        }))
    }

    /// How far rounding to f64 may have moved the target. A term that adds less to the fit cannot be seen.
    fn target_rounding(&self) -> f64 {
        let Self { centred, column, .. } = *self;
        TEXT_EPSILON * (centred.squares[column].high + centred.weight.high * centred.mean(column).high.powi(2)).sqrt()
    }

    /// Whether there is only a bound, and the fit within it is perfect.
    fn is_perfect(&self, point: &ActiveSetPoint<DoubleDouble>, rss: DoubleDouble) -> bool {
        !self.penalty.shrinks() && rss.high.sqrt() <= self.perfect_limit(point)
    }

    fn write(
        &self,
        mut point: ActiveSetPoint<DoubleDouble>,
        unit_errors: &[f64],
        mut rss: DoubleDouble,
        mut known_status: Option<Status>,
        route: Route,
        mut slot: Slot<'_>,
    ) {
        let (rows, objective) = (self.centred.rows, &self.objective);
        let first = usize::from(rows.batch.intercept);
        if self.is_perfect(&point, rss) {
            for (slope, term) in point.coefficients.iter_mut().zip(&objective.terms) {
                let is_unseen = slope.high.abs() * term.length <= self.target_rounding();
                *slope = term.clamp(if is_unseen { 0.0.into() } else { *slope });
            }
            let rank = first + point.coefficients.iter().filter(|slope| slope.high != 0.0).count();
            known_status = Some(if rank == rows.counts.rows { Status::Saturated } else { Status::PerfectFit });
            rss = DoubleDouble::default();
        }
        let exponent = self.centred.exponent(self.column);
        slot.estimates[..first].fill(ldexp(self.intercept_value(&point), exponent));
        for ((out, slope), &exponent) in slot.estimates[first..].iter_mut().zip(point.coefficients).zip(&self.exponents)
        {
            *out = ldexp(slope.high, exponent);
        }
        let terms: Vec<ColumnMoments> = (0..self.exponents.len()).map(|term| self.centred.column(term)).collect();
        slot.write_predictor(&terms, &self.centred.column(self.column));
        let [residual, explained] = [rss, self.centred.total(self.column) - rss].map(|square| {
            let root = match objective.length {
                _ if objective.excludes_zero() => signed_root(square.high),
                0.0 => 0.0,
                _ => square.high.max(0.0).sqrt(),
            };
            ldexp(root, exponent + rows.root_exponent)
        });
        let outcome = Outcome {
            known_status,
            ..Outcome::new(rows.counts, 0, residual, explained, objective.condition(unit_errors))
        };
        super::finish(slot, rows.batch.intercept, self.left_out, outcome, route);
    }

    /// Writes the floors against which a check measures the estimates' errors. A slope has none, unless the fit is
    /// perfect, so that rounding decides its active set.
    fn write_sensitivities(
        &self,
        point: &ActiveSetPoint<DoubleDouble>,
        unit_errors: &[f64],
        rss: DoubleDouble,
        design: Option<&Qr>,
        out: &mut [f64],
    ) {
        let (first, exponent) = (usize::from(self.centred.rows.batch.intercept), self.centred.exponent(self.column));
        let unit_error = 1.0 / self.centred.weight.high.sqrt() + self.objective.intercept_unit_error(unit_errors);
        out[..first].fill(ldexp(
            (self.objective.length * unit_error).max(self.error_of_mean(rss) / MIN_SENSITIVITY_FRACTION),
            exponent,
        ));
        if let Some(design) = design.filter(|_| self.is_perfect(point, rss)) {
            let length =
                self.target_rounding() * (2 + unit_errors.len()) as f64 / (MIN_SENSITIVITY_FRACTION * TOLERANCE);
            for (&at, influence) in design.kept.iter().zip(design.influence.column_iter()) {
                out[at] = ldexp(length * influence.norm(), exponent - self.centred.rows.exponents[at]);
            }
        }
    }
}
