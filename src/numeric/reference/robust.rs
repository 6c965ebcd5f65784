//! The reference's robust errors, from exact residuals.

use std::collections::BTreeMap;

use nalgebra::DVector;

use super::{
    qr::Qr,
    refine::refine,
    rows::{RowChunk, ScaledRows},
};
use crate::numeric::{
    fits::Slot,
    inference::sandwich::{ResidualSize, Scheme, ScoreError, Scores, Sink, sandwich, sum_again},
    linalg::{double_double::DoubleDouble, tolerances::SCORE_ROUNDING},
};

/// A subtraction gives 1 − h with a relative error of u / (1 − h). Below this it is found by a fit of its own.
const MIN_ONE_MINUS_LEVERAGE: f64 = 1e-3;

/// Replaces the classical errors of the fit of column `target`. Returns Wald's F, and whether the errors have 9 digits.
pub(super) fn write(
    rows: &ScaledRows<'_>,
    design: &Qr,
    (target, coefficients): (usize, &[DoubleDouble]),
    scheme: &Scheme,
    residuals: ResidualSize,
    slot: &mut Slot<'_>,
) -> (f64, bool) {
    let (rank, mut scores) = (design.kept.len(), Scores::default());
    let (mut coordinates, mut leverages) = (DVector::zeros(rank), BTreeMap::new());
    // Hands the scores to `add`, and writes the fitted values' `coordinates` in the basis.
    let mut feed = |add: &mut Sink<'_>, coordinates: &mut DVector<f64>| {
        coordinates.fill(0.0);
        for chunk in rows.chunks().filter(|chunk| chunk.len() > 0) {
            scores.basis.resize(rank * chunk.len(), 0.0);
            scores.residuals.clear();
            let mut exact_rows = Vec::new();
            for row in 0..chunk.len() {
                rows.may_proceed().then_some(())?;
                let (root, cells) =
                    (chunk.weights[row].sqrt(), rows.row(&chunk, row, &design.kept).collect::<Vec<_>>());
                let (basis, fitted) =
                    (design.in_basis(&cells) * root, DoubleDouble::dot_of(cells, coefficients.iter().copied()));
                basis.iter().enumerate().for_each(|(column, &value)| scores.basis[column * chunk.len() + row] = value);
                scores.residuals.push(root * (rows.cell(&chunk, row, target) - fitted).high);
                coordinates.axpy(root * fitted.high, &basis, 1.0);
            }
            if scheme.needs_leverage() {
                scores.find_leverages();
                for (row, one_minus_leverage) in scores
                    .one_minus_leverages
                    .iter_mut()
                    .enumerate()
                    .filter(|(_, one_minus_leverage)| **one_minus_leverage < MIN_ONE_MINUS_LEVERAGE)
                {
                    let exact = leverages
                        .entry((chunk.index, row))
                        .or_insert_with(|| exact_leverage(rows, design, &chunk, row));
                    *one_minus_leverage = exact.as_ref().map_or(0.0, |(one_minus_leverage, _)| *one_minus_leverage);
                    exact_rows.extend(exact.as_ref().map(|(_, effects)| (row, effects.clone())));
                }
            }
            add(&mut scores, &exact_rows);
        }
        Some(())
    };
    let roundings = |at: usize| rows.roundings[design.kept[at]];
    let mut variances = sandwich(scheme, design.influence.clone(), &roundings, &mut |add| feed(add, &mut coordinates));
    let bound = ScoreError { fitted: 0.0, bread: SCORE_ROUNDING, last_route: Some(residuals) };
    let is_accurate = slot.write_sandwich(variances.as_mut(), scheme, bound, residuals.sigma);
    let again = |influence| sum_again(scheme, influence, &mut |add| feed(add, &mut DVector::zeros(rank)));
    let tested = &coordinates.as_slice()[usize::from(design.intercept)..];
    (variances.map_or(f64::NAN, |variances| variances.wald(tested, again)), is_accurate)
}

/// A row's 1 − h, and how its weighted target moves each estimate. These are the residual sum and the coefficients from
/// regressing the row's indicator on the design. `None` if that fit is perfect, so that h = 1.
fn exact_leverage(rows: &ScaledRows<'_>, design: &Qr, chunk: &RowChunk, row: usize) -> Option<(f64, Vec<f64>)> {
    let fit =
        refine(rows, design, |other_chunk, other| f64::from((other_chunk.index, other) == (chunk.index, row)).into())
            .ok()?;
    let weight = chunk.weights[row];
    let effects = design.unshift(rows, 0.0, &fit.coefficients).into_iter().map(|effect| effect / weight.sqrt());
    (fit.rss.high.sqrt() > design.rounding_of_terms(rows, 0.0, &fit.coefficients))
        .then(|| (fit.rss.high / weight, effects.collect()))
}
