//! The reference's scores for robust errors, from exact residuals.

use std::collections::BTreeMap;

use nalgebra::DVector;

use super::{
    qr::Qr,
    refine::refine,
    rows::{RowChunk, ScaledRows},
};
use crate::numeric::{
    inference::sandwich::{Scheme, Scores, Sink, Variances, sandwich},
    linalg::double_double::DoubleDouble,
};

/// A subtraction gives 1 − h with a relative error of u / (1 − h). Below this it is found by a fit of its own.
const MIN_ONE_MINUS_LEVERAGE: f64 = 1e-3;

/// The variances of the fit of column `target`, in the scaled units, and its fitted values in the basis. There are no
/// variances if the fit has no errors at all, or if the batch is cancelled.
pub(super) fn variances(
    rows: &ScaledRows<'_>,
    design: &Qr,
    target: usize,
    coefficients: &[DoubleDouble],
    scheme: &Scheme,
) -> (Option<Variances>, DVector<f64>) {
    let (rank, mut scores) = (design.kept.len(), Scores::default());
    let (mut coordinates, mut leverages) = (DVector::zeros(rank), BTreeMap::new());
    let mut feed = |add: &mut Sink<'_>| {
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
    let variances = sandwich(scheme, design.influence.clone(), &|at| rows.roundings[design.kept[at]], &mut feed);
    (variances, coordinates)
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
