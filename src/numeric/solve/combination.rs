//! Linear combinations of a batch's centred columns, made on demand: whitened terms and residuals.

use std::ops::Range;

use nalgebra::DMatrix;

use crate::{
    base::vectors::vectorised,
    numeric::{
        batch::{Batch, Reader, Source},
        moments::Column,
    },
};

/// Column `j` is Σ (termᵢ − centreᵢ)·`matrix[(i, j)]`, plus a centred target if it has one.
///
/// A row with a missing term is missing in at least one of the columns, as long as the matrix is
/// square or they have targets.
pub(super) struct Combination<'a> {
    pub batch: &'a Batch<'a>,
    /// Each term's centre: its `shift`, then its `offset`, is subtracted.
    pub centres: &'a [Column],
    /// Upper triangular if there are no targets.
    pub matrix: DMatrix<f64>,
    /// For each column or for none: a target of the batch, in rising order, and its centre.
    pub targets: Vec<(usize, Column)>,
}

impl Source for Combination<'_> {
    fn width(&self) -> usize {
        self.matrix.ncols()
    }

    fn rows(&self, _: usize) -> usize {
        self.batch.rows()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        let selected = match self.targets.get(columns.clone()) {
            Some([first, .., last]) => first.0..last.0 + 1,
            Some([only]) => only.0..only.0 + 1,
            _ => 0..0,
        };
        let mut reader = Reader::new(self.batch, selected);
        reader.load(rows.clone());
        vectorised(
            #[inline(always)]
            || {
                for (j, out) in columns.zip(out.chunks_exact_mut(rows.len())) {
                    out.fill(0.0);
                    let mut terms = j + 1;
                    if let Some((target, centre)) = self.targets.get(j) {
                        add_centred(out, 1.0, reader.target(*target, rows.start), centre);
                        terms = self.centres.len();
                    }
                    for (i, centre) in self.centres[..terms].iter().enumerate() {
                        add_centred(out, self.matrix[(i, j)], reader.term(i, rows.start), centre);
                    }
                }
            },
        );
    }
}

#[inline(always)]
pub(super) fn add_centred(sum: &mut [f64], factor: f64, values: &[f64], centre: &Column) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum += factor * (value - centre.shift - centre.offset);
    }
}
