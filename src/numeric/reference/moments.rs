//! The reference's means, products and residuals, summed in double-double.

use super::{
    refine::gradient,
    rows::{RowChunk, ScaledRows, elementwise},
};
use crate::{
    base::{error::Result, vectors::vectorised},
    numeric::{
        linalg::double_double::{DoubleDouble, Real},
        moments::ColumnMoments,
    },
};

/// The rows' terms and then their targets, less their means if there is an intercept.
pub(crate) struct Centred<'a> {
    pub rows: &'a ScaledRows<'a>,
    /// The rows' column of the first term.
    first: usize,
    pub weight: DoubleDouble,
    /// Each column's mean, less its shift.
    offsets: Vec<DoubleDouble>,
    /// Each column's sum of squares about its mean, with or without an intercept.
    pub squares: Vec<DoubleDouble>,
}

impl<'a> Centred<'a> {
    pub fn new(rows: &'a ScaledRows<'a>) -> Result<Self> {
        let first = usize::from(rows.batch.intercept);
        let width = rows.shifts.len() - first;
        let weight = sums(rows, 1, |_, _, _| 1.0.into())?[0];
        let totals = sums(rows, width, |chunk, row, column| rows.cell(chunk, row, first + column))?;
        let offsets: Vec<DoubleDouble> = totals.into_iter().map(|total| total / weight).collect();
        let squares = sums(rows, width, |chunk, row, column| {
            let centred = rows.cell(chunk, row, first + column) - offsets[column];
            centred * centred
        })?;
        Ok(Self { rows, first, weight, offsets, squares })
    }

    pub fn mean(&self, column: usize) -> DoubleDouble {
        self.offsets[column] + self.rows.shifts[self.first + column].into()
    }

    /// A column's mean in the input's units.
    pub fn column(&self, column: usize) -> ColumnMoments {
        let mean = self.mean(column).scaled(self.exponent(column));
        ColumnMoments { shift: mean.high, offset: mean.low, ..ColumnMoments::default() }
    }

    /// The column is the input over two to this power.
    pub fn exponent(&self, column: usize) -> i32 {
        self.rows.exponents[self.first + column]
    }

    /// How far rounding in the input may have moved a column.
    pub fn rounding(&self, column: usize) -> f64 {
        self.rows.roundings[self.first + column]
    }

    /// A column's sum of squares.
    pub fn total(&self, column: usize) -> DoubleDouble {
        let remaining_mean = self.offsets[column] - self.centre(column);
        self.squares[column] + self.weight * remaining_mean * remaining_mean
    }

    fn centre(&self, column: usize) -> DoubleDouble {
        if self.rows.batch.intercept { self.offsets[column] } else { DoubleDouble::default() }
    }

    /// The product of column `j` with term `i`, at `j * terms + i`.
    pub fn products(&self) -> Result<Vec<DoubleDouble>> {
        let (rows, terms, width) = (self.rows, self.rows.batch.terms.width(), self.offsets.len());
        let of_chunk = |chunk: &RowChunk| {
            let cell = |row: usize, j: usize| rows.cell(chunk, row, self.first + j) - self.centre(j);
            let columns: Vec<Vec<DoubleDouble>> =
                (0..width).map(|j| (0..chunk.len()).map(|row| cell(row, j)).collect()).collect();
            let mut products = vec![DoubleDouble::default(); width * terms];
            for (j, column) in columns.iter().enumerate().take_while(|_| rows.may_proceed()) {
                let weighted: Vec<DoubleDouble> =
                    column.iter().zip(&chunk.weights).map(|(&value, &weight)| value * weight.into()).collect();
                for i in 0..terms.min(j + 1) {
                    products[j * terms + i] = DoubleDouble::dot(&columns[i], &weighted);
                }
            }
            products
        };
        let mut products = rows.reduce(of_chunk, elementwise(|a: DoubleDouble, b| a + b))?;
        (0..terms).for_each(|j| (0..j).for_each(|i| products[i * terms + j] = products[j * terms + i]));
        Ok(products)
    }

    /// Xᵀr and rᵀr, for the residuals r of a column under these slopes.
    pub fn residuals(&self, column: usize, slopes: &[DoubleDouble]) -> Result<(Vec<DoubleDouble>, DoubleDouble)> {
        let (rows, terms) = (self.rows, Vec::from_iter(self.first..self.first + slopes.len()));
        let intercept = self.centre(column)
            - DoubleDouble::dot_of((0..slopes.len()).map(|term| self.centre(term)), slopes.iter().copied());
        gradient(rows, &terms, &|chunk, row| rows.cell(chunk, row, self.first + column) - intercept, slopes)
    }
}

/// The weighted sum of each of `count` values of a row.
fn sums(
    rows: &ScaledRows<'_>,
    count: usize,
    value: impl Fn(&RowChunk, usize, usize) -> DoubleDouble + Sync,
) -> Result<Vec<DoubleDouble>> {
    let of_chunk = |chunk: &RowChunk| {
        let mut sums = vec![DoubleDouble::default(); count];
        vectorised(
            #[inline(always)]
            || {
                for (row, &weight) in chunk.weights.iter().enumerate() {
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum = *sum + value(chunk, row, index) * weight.into();
                    }
                }
            },
        );
        sums
    };
    rows.reduce(of_chunk, elementwise(|a: DoubleDouble, b| a + b))
}
