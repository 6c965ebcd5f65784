//! The reference's factorisation of a design: Householder QR, the rank, and the spreads.

use nalgebra::{DMatrix, DVector, linalg::givens::GivensRotation};

use super::{
    RANK_MARGIN,
    double::Double,
    rows::{Band, Rows},
};
use crate::base::vectors::vectorised;

/// Above this condition number the rounding of one QR could show in the standard errors.
const SECOND_QR: f64 = 1e3;

pub(super) struct Qr {
    /// The columns that earlier ones do not explain. All else here is about these alone.
    pub kept: Vec<usize>,
    /// R of the shifted and weighted columns.
    pub triangle: DMatrix<f64>,
    /// R⁻¹, and the R of X·R⁻¹ where that is not the identity to enough digits.
    inverse: DMatrix<f64>,
    second: Option<DMatrix<f64>>,
    /// Column j holds estimate j in the orthonormal basis; its length is the standard error over sigma.
    pub influence: DMatrix<f64>,
    pub condition: f64,
    pub intercept: bool,
}

impl Qr {
    /// Factorises the first `width` columns.
    pub fn new(rows: &Rows<'_>, width: usize, intercept: bool) -> Self {
        let kept: Vec<usize> = (0..width).collect();
        let first =
            triangle(rows, width, |chunk, row, out| out.extend(rows.row(chunk, row, &kept).map(|cell| cell.high)));
        let [inverse, influence] = Default::default();
        let mut design = Self { kept, triangle: first, inverse, second: None, influence, condition: 1.0, intercept };
        design.drop_collinear(rows);

        let rank = design.kept.len();
        design.inverse = DMatrix::identity(rank, rank);
        design.triangle.solve_upper_triangular_mut(&mut design.inverse);
        design.measure(rows);
        if design.condition > SECOND_QR {
            // X·R⁻¹, formed in double-double, is nearly orthonormal, and its own R is the error.
            let whitened = |chunk: &Band, row, out: &mut Vec<f64>| {
                out.extend(&design.in_basis(&rows.row(chunk, row, &design.kept).collect::<Vec<_>>()))
            };
            design.second = Some(triangle(rows, rank, whitened));
            design.measure(rows);
        }
        design
    }

    /// Leaves out, in order, each column that the kept ones before it explain to within rounding.
    fn drop_collinear(&mut self, rows: &Rows<'_>) {
        let mut at = usize::from(self.intercept);
        while at < self.kept.len() {
            let mut explanation = self.triangle.column(at).rows(0, at).into_owned();
            self.triangle.view((0, 0), (at, at)).solve_upper_triangular_mut(&mut explanation);
            let explanation: Vec<Double> = explanation.iter().map(|&value| value.into()).collect();
            if self.triangle[(at, at)].abs() > self.rounding(rows, self.kept[at], &explanation) {
                at += 1;
            } else {
                self.kept.remove(at);
                self.triangle = without_column(&self.triangle, at);
            }
        }
    }

    /// The longest residual that the input's rounding could leave, where the first kept columns
    /// explain `column` with these coefficients.
    pub fn rounding(&self, rows: &Rows<'_>, column: usize, coefficients: &[Double]) -> f64 {
        RANK_MARGIN * rows.roundings[column] + self.rounding_of_terms(rows, rows.shifts[column], coefficients)
    }

    /// The same for an exact column with this shift.
    pub fn rounding_of_terms(&self, rows: &Rows<'_>, shift: f64, coefficients: &[Double]) -> f64 {
        let unshifted = self.unshift(rows, shift, coefficients);
        RANK_MARGIN
            * unshifted.iter().zip(&self.kept).map(|(value, &term)| value.abs() * rows.roundings[term]).sum::<f64>()
    }

    /// Turns coefficients between shifted columns into those between the input's, given the target's shift.
    pub fn unshift(&self, rows: &Rows<'_>, shift: f64, coefficients: &[Double]) -> Vec<f64> {
        let mut unshifted: Vec<f64> = coefficients.iter().map(|value| value.high).collect();
        if self.intercept {
            unshifted[0] = (Double::dot(self.level(rows), coefficients.iter().copied()) + shift.into()).high;
        }
        unshifted
    }

    /// The row whose fitted value is the intercept: all terms zero, before the shift.
    fn level(&self, rows: &Rows<'_>) -> impl Iterator<Item = Double> {
        let shifts = self.kept[1..].iter().map(|&term| -rows.shifts[term]);
        std::iter::once(1.0).chain(shifts).map(Double::from)
    }

    /// A row of the kept columns in the orthonormal basis. Its product with R⁻¹ is rounded once.
    pub fn in_basis(&self, row: &[Double]) -> DVector<f64> {
        let column = |j: usize| self.inverse.as_slice()[j * row.len()..][..=j].iter().map(|&value| value.into());
        let mut whitened = DVector::zeros(row.len());
        vectorised(
            #[inline(always)]
            || {
                for (j, value) in whitened.iter_mut().enumerate() {
                    *value = Double::dot(row.iter().copied(), column(j)).high;
                }
            },
        );
        if let Some(second) = &self.second {
            second.tr_solve_upper_triangular_mut(&mut whitened);
        }
        whitened
    }

    fn measure(&mut self, rows: &Rows<'_>) {
        let mut influence = self.inverse.transpose();
        if let Some(second) = &self.second {
            second.tr_solve_upper_triangular_mut(&mut influence);
        }
        if self.intercept {
            influence.set_column(0, &self.in_basis(&self.level(rows).collect::<Vec<_>>()));
        }
        let first = usize::from(self.intercept);
        let inflation =
            |j: usize| self.triangle.view_range(first.., j).norm_squared() * influence.column(j).norm_squared();
        let excess: f64 = (first..self.kept.len()).map(|j| (inflation(j) - 1.0).max(0.0)).sum();
        (self.condition, self.influence) = ((1.0 + excess).sqrt(), influence);
    }
}

/// R of the weighted rows that `row` appends to a vector.
fn triangle(rows: &Rows<'_>, width: usize, row: impl Fn(&Band, usize, &mut Vec<f64>) + Sync) -> DMatrix<f64> {
    rows.reduce(
        |chunk| {
            let mut values = Vec::with_capacity(chunk.len() * width);
            for at in 0..chunk.len() {
                row(chunk, at, &mut values);
                let root = chunk.weights[at].sqrt();
                values[at * width..].iter_mut().for_each(|value| *value *= root);
            }
            // Rows of zeros keep R square.
            values.resize(chunk.len().max(width) * width, 0.0);
            DMatrix::from_row_slice(chunk.len().max(width), width, &values).qr().unpack_r()
        },
        |upper, lower| {
            let mut both = upper.resize_vertically(2 * width, 0.0);
            both.rows_mut(width, width).copy_from(&lower);
            both.qr().unpack_r()
        },
    )
}

/// R of the same rows without one column.
fn without_column(triangle: &DMatrix<f64>, column: usize) -> DMatrix<f64> {
    let mut matrix = triangle.clone().remove_column(column);
    let width = matrix.ncols();
    for j in column..width {
        // `hypot` first, since the remains of several equal columns are too small to square.
        let length = matrix[(j, j)].hypot(matrix[(j + 1, j)]);
        if length > 0.0 {
            let rotation = GivensRotation::new_unchecked(matrix[(j, j)] / length, -matrix[(j + 1, j)] / length);
            rotation.rotate(&mut matrix.fixed_rows_mut::<2>(j).columns_range_mut(j..));
            matrix[(j + 1, j)] = 0.0;
        }
    }
    matrix.remove_row(width)
}
