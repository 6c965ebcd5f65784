//! The reference's moments for a penalised fit, summed in double-double.

use libm::ldexp;

use super::{
    double::Double,
    rows::{Band, Rows, each},
};
use crate::numeric::{batch::Batch, estimators::penalty::Standardised};

pub(super) fn standardised(rows: &Rows<'_>, batch: &Batch<'_>) -> Standardised {
    let (first, terms) = (usize::from(batch.intercept), batch.terms.width());
    let width = rows.shifts.len() - first;
    // The weighted sum of each of `count` values of a row.
    let sums = |count: usize, value: &(dyn Fn(&Band, usize, usize) -> Double + Sync)| {
        let sum = |chunk: &Band, index| {
            Double::dot(
                (0..chunk.len()).map(|row| value(chunk, row, index)),
                chunk.weights.iter().map(|&weight| weight.into()),
            )
        };
        let sums = rows.reduce(|chunk| (0..count).map(|index| sum(chunk, index)).collect(), each(|a: Double, b| a + b));
        sums.into_iter().map(|sum| sum.high).collect::<Vec<f64>>()
    };
    let total = sums(1, &|_, _, _| 1.0.into())[0];
    // The second turn finds what the first rounded away.
    let mut offsets = vec![Double::default(); width];
    for _ in 0..2 {
        let rest = sums(width, &|chunk, row, column| rows.cell(chunk, row, first + column) - offsets[column]);
        offsets.iter_mut().zip(rest).for_each(|(offset, rest)| *offset = *offset + (rest / total).into());
    }
    let centred = |chunk: &Band, row: usize, column: usize| rows.cell(chunk, row, first + column) - offsets[column];
    let squares = sums(width, &|chunk, row, column| centred(chunk, row, column) * centred(chunk, row, column));
    let products =
        sums(terms * width, &|chunk, row, at| centred(chunk, row, at % terms) * centred(chunk, row, at / terms));

    let length = |column: usize| {
        Some(squares[column].sqrt())
            .filter(|&length| !Standardised::is_constant(length, rows.roundings[first + column]))
    };
    let lengths: Vec<f64> = (0..width).map(|column| length(column).unwrap_or(0.0)).collect();
    let unscale = |column: usize, value: f64, more: i32| ldexp(value, rows.exponents[first + column] + more);
    Standardised {
        counts: rows.counts,
        root_weight: ldexp(total.sqrt(), rows.root_exponent),
        means: (0..width)
            .map(|column| unscale(column, (offsets[column] + rows.shifts[first + column].into()).high, 0))
            .collect(),
        correlations: Standardised::correlations(terms, &lengths, |i, j| products[j * terms + i]),
        lengths: (0..width).map(|column| unscale(column, lengths[column], rows.root_exponent)).collect(),
    }
}
