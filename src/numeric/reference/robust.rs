//! The reference's scores for robust errors, from exact residuals.

use nalgebra::DVector;

use super::{
    qr::Qr,
    refine::refine,
    rows::{Band, Rows},
};
use crate::numeric::{
    inference::robust::{Sandwich, Scheme, Scores, Variances},
    real::Double,
};

/// Below this, one less a leverage has lost digits to the subtraction.
const LITTLE_SLACK: f64 = 1e-3;

/// The errors of the fit of column `target`, in the scaled units, and its Wald statistic. `None` if
/// they do not exist, or if the batch is cancelled.
pub(super) fn errors(
    rows: &Rows<'_>,
    design: &Qr,
    target: usize,
    coefficients: &[Double],
    scheme: &Scheme,
    rounding: f64,
) -> Option<(Variances, f64)> {
    let mut sandwich = Sandwich::new(scheme, design.influence.clone());
    let (rank, mut scores) = (design.kept.len(), Scores::default());
    let mut projection = DVector::zeros(rank);
    for chunk in rows.chunks().filter(|chunk| chunk.len() > 0) {
        scores.basis.resize(rank * chunk.len(), 0.0);
        scores.residuals.clear();
        for row in 0..chunk.len() {
            rows.may_proceed().then_some(())?;
            let (root, cells) = (chunk.weights[row].sqrt(), rows.row(&chunk, row, &design.kept).collect::<Vec<_>>());
            let (basis, fitted) = (design.in_basis(&cells) * root, Double::dot_of(cells, coefficients.iter().copied()));
            basis.iter().enumerate().for_each(|(column, &value)| scores.basis[column * chunk.len() + row] = value);
            scores.residuals.push(root * (rows.cell(&chunk, row, target) - fitted).high);
            projection.axpy(root * fitted.high, &basis, 1.0);
        }
        if scheme.needs_leverage() {
            scores.find_slack();
            for row in 0..chunk.len() {
                if scores.slack[row] < LITTLE_SLACK {
                    let (slack, effects) = leverage(rows, design, &chunk, row)?;
                    scores.slack[row] = slack;
                    sandwich.add_exactly(&mut scores, row, &effects);
                }
            }
        }
        sandwich.add(&mut scores);
    }
    let errors = sandwich.finish()?.without(rounding);
    let wald = errors.wald(&projection.as_slice()[usize::from(design.intercept)..]);
    Some((errors, wald))
}

/// One less a row's leverage, and how its weighted target moves each estimate. Both come from
/// fitting the row's indicator. `None` if that leaves only the rounding of the input.
fn leverage(rows: &Rows<'_>, design: &Qr, chunk: &Band, row: usize) -> Option<(f64, Vec<f64>)> {
    let fit = refine(rows, design, |own, other| f64::from((own.index, other) == (chunk.index, row)).into()).ok()?;
    let weight = chunk.weights[row];
    let effects = design.unshift(rows, 0.0, &fit.coefficients).into_iter().map(|effect| effect / weight.sqrt());
    (fit.rss.high.sqrt() > design.rounding_of_terms(rows, 0.0, &fit.coefficients))
        .then(|| (fit.rss.high / weight, effects.collect()))
}
