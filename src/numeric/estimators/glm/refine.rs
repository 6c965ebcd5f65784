//! The gradient in double-double, for iterative refinement of a fit's last step.
//!
//! An estimate needs 9 digits of itself or of its standard error. With huge counts the errors are tiny, and a penalised
//! fit has none, so among many terms one is often too near zero for sums in f64. Only the gradient decides where a step
//! ends, so the Hessian, which costs far more, can stay in f64.

use std::ops::Range;

use super::{FamilyLink, reference::ReferenceRow};
use crate::{
    base::parallel::spread,
    numeric::{
        batch::{Batch, Reader, segments},
        estimators::irls::FitIndex,
        linalg::double_double::{DoubleDouble, Real},
    },
};

/// The rows that one thread takes at a time.
const TASK_ROWS: usize = 1024;

/// The log-likelihood's gradient in the coefficients of the centred columns, at `point`. Only each row's score is rounded
/// to f64, as in the reference. `alpha` is the negative binomial's 1 / θ.
pub(super) fn gradient(
    batch: &Batch<'_>,
    place: FitIndex,
    (family_link, alpha): (FamilyLink, f64),
    centres: &[f64],
    point: &[f64],
) -> Vec<DoubleDouble> {
    let of_rows = |rows: Range<usize>| {
        if batch.progress.proceed().is_err() {
            return Vec::new();
        }
        let (mut reader, mut usable) = (Reader::new(batch, place.target..place.target + 1), Vec::new());
        reader.load(rows.clone());
        reader.usable(place.target, rows.clone(), &mut usable);
        let (from, mut cells) = (rows.start, vec![DoubleDouble::default(); rows.len()]);
        let centre = |index: usize, cells: &mut [DoubleDouble]| match index.checked_sub(batch.intercept.into()) {
            None => cells.fill(1.0.into()),
            Some(term) => {
                for ((cell, &value), &is_usable) in cells.iter_mut().zip(reader.term(term, from)).zip(&usable) {
                    *cell = DoubleDouble::sum(if is_usable { value } else { centres[index] }, -centres[index]);
                }
            }
        };
        let value = |column: Option<&[f64]>, row: usize, or: f64| column.map_or(or, |values| values[row]);
        let mut etas =
            Vec::from_iter((0..rows.len()).map(|row| DoubleDouble::from(value(reader.offsets(from), row, 0.0))));
        for (index, &coefficient) in point.iter().enumerate().filter(|(_, value)| **value != 0.0) {
            centre(index, &mut cells);
            DoubleDouble::add_multiple(&mut etas, coefficient.into(), &cells);
        }
        let score = |row: usize| {
            let weight = value(reader.weights(from), row, 1.0) * value(reader.trials(place.target, from), row, 1.0);
            weight * ReferenceRow::new(family_link, etas[row], reader.target(place.target, from)[row], alpha).score
        };
        let scores =
            Vec::from_iter((0..rows.len()).map(|row| DoubleDouble::from(if usable[row] { score(row) } else { 0.0 })));
        let slope = |index: usize| {
            centre(index, &mut cells);
            DoubleDouble::dot(&cells, &scores)
        };
        (0..point.len()).map(slope).collect()
    };
    let mut total = vec![DoubleDouble::default(); point.len()];
    for partial in spread(segments(batch.rows_of(place.group), TASK_ROWS)).map(of_rows) {
        DoubleDouble::add_multiple(&mut total, 1.0.into(), &partial);
    }
    total
}
