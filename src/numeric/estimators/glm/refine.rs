//! A penalised fit's last step, taken again from a gradient in double-double.
//!
//! Each of its slopes needs 9 digits of itself, so among many terms one is mostly too near zero for sums in f64. Only the
//! gradient decides where a step ends, and the curvature, which costs far more, can stay as it is.

use std::ops::Range;

use super::{FamilyLink, reference::ReferenceRow};
use crate::{
    base::parallel::spread,
    numeric::{
        batch::{Batch, Reader, segments},
        estimators::irls::Place,
        linalg::double_double::{DoubleDouble, Real},
    },
};

/// The rows that one thread takes at a time.
const SHARE: usize = 1024;

/// The log-likelihood's slope along each column less its centre, at some coefficients of those. Only each row's own
/// score is rounded to f64, as in the reference.
pub(super) fn gradient(
    batch: &Batch<'_>,
    place: Place,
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
        for (index, &coefficient) in point.iter().enumerate().filter(|(_, own)| **own != 0.0) {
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
    for own in spread(segments(batch.rows_of(place.group), SHARE)).map(of_rows) {
        DoubleDouble::add_multiple(&mut total, 1.0.into(), &own);
    }
    total
}
