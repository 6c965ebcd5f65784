//! Columns that are computed from a batch's on demand: the design in an orthonormal basis, and residuals.
//!
//! Each column's centre is subtracted first, so nothing cancels between the intercept and a large term such as a
//! timestamp. A row with a missing value gets NaN.

use std::ops::Range;

use crate::{
    base::vectors::vectorised,
    numeric::{
        batch::{Batch, Reader, Source},
        moments::ColumnMoments,
    },
};

pub(super) struct DerivedColumns<'a> {
    pub batch: &'a Batch<'a>,
    /// Of the terms.
    pub centres: &'a [ColumnMoments],
    /// Any targets must be in rising order.
    pub columns: Vec<DerivedColumn<'a>>,
}

pub(super) enum DerivedColumn<'a> {
    Constant(f64),
    /// The first terms, with these coefficients.
    Combination(&'a [f64]),
    Residuals {
        target: usize,
        centre: ColumnMoments,
        slopes: &'a [f64],
    },
}

impl DerivedColumns<'_> {
    /// Writes `rows` of each of `columns` to `out`, one column after another. `reader` must hold their inputs.
    #[inline(always)]
    pub fn write(&self, reader: &Reader<'_>, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        for (column, out) in self.columns[columns].iter().zip(out.chunks_exact_mut(rows.len())) {
            out.fill(if let DerivedColumn::Constant(value) = column { *value } else { 0.0 });
            let (sign, coefficients) = match column {
                DerivedColumn::Constant(_) => continue,
                DerivedColumn::Combination(coefficients) => (1.0, coefficients),
                DerivedColumn::Residuals { target, centre, slopes } => {
                    add_centred(out, 1.0, reader.target(*target, rows.start), centre);
                    (-1.0, slopes)
                }
            };
            for (term, (coefficient, centre)) in coefficients.iter().zip(self.centres).enumerate() {
                add_centred(out, sign * coefficient, reader.term(term, rows.start), centre);
            }
        }
    }
}

#[inline(always)]
fn add_centred(sum: &mut [f64], factor: f64, values: &[f64], centre: &ColumnMoments) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum += factor * centre.deviation(*value);
    }
}

impl Source for DerivedColumns<'_> {
    fn width(&self) -> usize {
        self.columns.len()
    }

    fn rows(&self, _: usize) -> usize {
        self.batch.rows()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        let targets = self.columns[columns.clone()].iter().filter_map(|column| match column {
            DerivedColumn::Residuals { target, .. } => Some(*target..target + 1),
            _ => None,
        });
        let mut reader = Reader::new(self.batch, targets.reduce(|first, last| first.start..last.end).unwrap_or(0..0));
        reader.load(rows.clone());
        vectorised(
            #[inline(always)]
            || self.write(&reader, columns, rows, out),
        );
    }
}
