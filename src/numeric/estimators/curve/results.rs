//! From a solution to a fit's estimates, errors and figures. The Jacobian is the design.

use nalgebra::DMatrix;

use super::{
    CurveModel, CurveRows,
    certificate::{CurveSolution, Verdict},
};
use crate::{
    base::vectors::{add_multiple, length},
    numeric::{
        estimators::glm::log_factorial_remainder,
        fits::{Outcome, Route, Slot, Status},
        inference::sandwich::{ResidualSize, Scheme, ScoreError, Scores, Sink, sandwich},
        linalg::tolerances::ROUNDOFF,
        spec::CurveLoss,
    },
};

/// Writes a fit that is certified or not identified. `None` if only the reference can give its robust errors 9 digits.
pub(super) fn write(
    model: &CurveModel,
    rows: &CurveRows,
    solution: &CurveSolution,
    scheme: Option<&Scheme>,
    mut slot: Slot<'_>,
) -> Option<()> {
    let (CurveSolution { point, held, route, inverse_root, .. }, width) = (solution, model.width());
    let (fit, is_certified) = (&rows.fits[point.fit], solution.verdict == Verdict::Certified);
    let free = || (0..width).filter(|at| held >> at & 1 == 0);
    let (rank, loss) = (free().count(), if solution.is_perfect { 0.0 } else { point.loss.max(0.0) });
    let has_fixed_scale = model.loss == CurveLoss::Poisson;
    let residual = if has_fixed_scale { f64::NAN } else { loss.sqrt() };
    let condition = if solution.condition.is_nan() { f64::INFINITY } else { solution.condition };
    let outcome = Outcome { has_fixed_scale, ..Outcome::new(fit.counts, rank, residual, f64::NAN, condition) };
    write_figures(model, rows, solution, (loss, rank), slot.figures);
    slot.estimates.fill(f64::NAN);
    slot.std_errors.fill(f64::NAN);
    slot.predictor.fill(0.0);
    if !is_certified {
        slot.covariance.fill(f64::NAN);
        if let Some(best) = slot.predictor.get_mut(2..) {
            model.order.iter().zip(point.parameters).for_each(|(&place, value)| best[place] = value);
        }
        slot.finish(Outcome { known_status: Some(Status::NotIdentified), ..outcome }, *route, scheme);
        return Some(());
    }

    let sigma = if has_fixed_scale { 1.0 } else { outcome.sigma() };
    for at in free() {
        let mut row = [0.0; crate::numeric::spec::MAX_PARAMETERS];
        row.iter_mut().zip(inverse_root[at..].iter().step_by(width)).for_each(|(out, &entry)| *out = entry);
        let (place, unit_error) = (model.order[at], length(&row[..width]));
        (slot.estimates[place], slot.std_errors[place]) = (point.parameters[at], sigma * unit_error);
        if let Some(sensitivity) = slot.sensitivities.get_mut(place) {
            *sensitivity = fit.raw_squares.sqrt() * unit_error;
        }
    }
    for (out, column) in slot.root(sigma).into_iter().flatten().zip(free()) {
        model.order.iter().zip(&inverse_root[column * width..]).for_each(|(&place, &entry)| out[place] = entry);
    }
    let is_last_route = *route == Route::Reference;
    let is_accurate = match scheme {
        Some(scheme) if sigma > 0.0 && rank > 0 => write_sandwich(model, rows, solution, (scheme, sigma), &mut slot),
        _ => true,
    };
    model.order.iter().zip(point.parameters).for_each(|(&place, value)| slot.estimates[place] = value);
    let outcome = Outcome { known_status: (*held != 0).then_some(Status::AtBound), ..outcome };
    outcome.verify_accuracy(is_accurate, is_last_route).map(|outcome| slot.finish(outcome, *route, scheme))
}

/// In the order of the declaration. The curve is compared with a constant.
fn write_figures(
    model: &CurveModel,
    rows: &CurveRows,
    solution: &CurveSolution,
    (loss, rank): (f64, usize),
    out: &mut [f64],
) {
    let (fit, passes) = (&rows.fits[solution.point.fit], solution.point.passes as f64);
    let (count, rank) = (fit.counts.rows as f64, rank as f64);
    if model.loss == CurveLoss::Squares {
        let r_squared = if fit.total_squares > 0.0 { 1.0 - loss / fit.total_squares } else { f64::NAN };
        let f_statistic = (fit.total_squares - loss) / (rank - 1.0).max(0.0) / (loss / (count - rank));
        return out.copy_from_slice(&[passes, r_squared, f_statistic]);
    }
    let mut columns = rows.columns(solution.point.fit).skip(model.columns() - 2);
    let (mut null_deviance, mut likelihood) = (0.0, -loss / 2.0);
    for (&target, root) in columns.next().into_iter().flatten().zip(columns.next().into_iter().flatten()) {
        null_deviance += root * root * unit_deviance(target, fit.mean);
        likelihood -= root * root * log_factorial_remainder(target);
    }
    let [aic, bic] = [2.0, count.ln()].map(|cost| cost * rank - 2.0 * likelihood);
    out.copy_from_slice(&[passes, loss, null_deviance, likelihood, aic, bic]);
}

/// Poisson's 2·(y·ln(y/μ) − (y − μ)).
pub(super) fn unit_deviance(count: f64, mean: f64) -> f64 {
    2.0 * if count == 0.0 { mean } else { count * ((count - mean) / mean).ln_1p() - (count - mean) }
}

/// Replaces the classical errors of the free parameters, and tells whether the robust ones have 9 digits.
fn write_sandwich(
    model: &CurveModel,
    rows: &CurveRows,
    solution: &CurveSolution,
    (scheme, sigma): (&Scheme, f64),
    slot: &mut Slot<'_>,
) -> bool {
    let (CurveSolution { point, inverse_root, .. }, width) = (solution, model.width());
    let (count, free) =
        (rows.fits[point.fit].counts.rows, Vec::from_iter((0..width).filter(|at| solution.held >> at & 1 == 0)));
    let mut own = Vec::new();
    if solution.basis.is_empty() {
        let columns = Vec::from_iter(rows.columns(point.fit));
        model.gauss_newton.program.evaluate(&point.parameters[..width], &columns, count, &mut own);
        // U is upper triangular, so J becomes J·U from its last column back.
        for (j, factors) in inverse_root.chunks_exact(width).enumerate().rev() {
            let (earlier, column) = own[..(j + 1) * count].split_at_mut(j * count);
            column.iter_mut().for_each(|value| *value *= factors[j]);
            earlier.chunks_exact(count).zip(factors).for_each(|(other, &factor)| add_multiple(column, factor, other));
        }
    }
    let basis = if own.is_empty() { &solution.basis } else { &own };
    let mut feed = |add: &mut Sink<'_>| {
        let columns = Vec::from_iter(free.iter().map(|at| &basis[at * count..][..count]));
        let residuals = basis[width * count..][..count].to_vec();
        let mut scores = Scores { basis: columns.concat(), residuals, ..Scores::default() };
        scores.find_leverages();
        add(&mut scores, &[]);
        Some(())
    };
    let mut by_place = free.clone();
    by_place.sort_by_key(|&at| model.order[at]);
    let influence =
        DMatrix::from_fn(free.len(), free.len(), |column, at| inverse_root[free[column] * width + by_place[at]]);
    let roundings = Vec::from_iter(influence.column_iter().map(|column| ROUNDOFF * solution.condition / column.norm()));
    let size = ResidualSize { sigma, input_rounding: solution.input_rounding };
    let bound = ScoreError {
        fitted: solution.residual_error,
        bread: solution.inverse_error,
        last_route: (solution.route == Route::Reference).then_some(size),
    };
    slot.write_sandwich(sandwich(scheme, influence, &|at| roundings[at], &mut feed).as_mut(), scheme, bound, sigma)
}
