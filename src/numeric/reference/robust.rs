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

/// Below this, one less a leverage has lost digits to the subtraction.
const LITTLE_SLACK: f64 = 1e-3;

/// The variances of the fit of column `target`, in the scaled units, and its fitted values in the basis. `None` if
/// there are no errors at all, or if the batch is cancelled.
pub(super) fn variances(
    rows: &ScaledRows<'_>,
    design: &Qr,
    target: usize,
    coefficients: &[DoubleDouble],
    scheme: &Scheme,
) -> (Option<Variances>, DVector<f64>) {
    let (rank, mut scores) = (design.kept.len(), Scores::default());
    let (mut projection, mut leverages) = (DVector::zeros(rank), BTreeMap::new());
    let mut feed = |add: &mut Sink<'_>| {
        projection.fill(0.0);
        for chunk in rows.chunks().filter(|chunk| chunk.len() > 0) {
            scores.basis.resize(rank * chunk.len(), 0.0);
            scores.residuals.clear();
            let mut known = Vec::new();
            for row in 0..chunk.len() {
                rows.may_proceed().then_some(())?;
                let (root, cells) =
                    (chunk.weights[row].sqrt(), rows.row(&chunk, row, &design.kept).collect::<Vec<_>>());
                let (basis, fitted) =
                    (design.in_basis(&cells) * root, DoubleDouble::dot_of(cells, coefficients.iter().copied()));
                basis.iter().enumerate().for_each(|(column, &value)| scores.basis[column * chunk.len() + row] = value);
                scores.residuals.push(root * (rows.cell(&chunk, row, target) - fitted).high);
                projection.axpy(root * fitted.high, &basis, 1.0);
            }
            if scheme.needs_leverage() {
                scores.find_leverages();
                for (row, slack) in
                    scores.one_minus_leverages.iter_mut().enumerate().filter(|(_, slack)| **slack < LITTLE_SLACK)
                {
                    let exact =
                        leverages.entry((chunk.index, row)).or_insert_with(|| leverage(rows, design, &chunk, row));
                    *slack = exact.as_ref().map_or(0.0, |(slack, _)| *slack);
                    known.extend(exact.as_ref().map(|(_, effects)| (row, effects.clone())));
                }
            }
            add(&mut scores, &known);
        }
        Some(())
    };
    let variances = sandwich(scheme, design.influence.clone(), &|at| rows.roundings[design.kept[at]], &mut feed);
    (variances, projection)
}

/// One less a row's leverage, and how its weighted target moves each estimate. Both come from
/// fitting the row's indicator. `None` if that leaves only the rounding of the input.
fn leverage(rows: &ScaledRows<'_>, design: &Qr, chunk: &RowChunk, row: usize) -> Option<(f64, Vec<f64>)> {
    let fit = refine(rows, design, |own, other| f64::from((own.index, other) == (chunk.index, row)).into()).ok()?;
    let weight = chunk.weights[row];
    let effects = design.unshift(rows, 0.0, &fit.coefficients).into_iter().map(|effect| effect / weight.sqrt());
    (fit.rss.high.sqrt() > design.rounding_of_terms(rows, 0.0, &fit.coefficients))
        .then(|| (fit.rss.high / weight, effects.collect()))
}
