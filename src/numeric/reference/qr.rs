//! The reference's factorisation of a design: Householder QR, the rank, and the influence of each coordinate.

use nalgebra::{DMatrix, DVector, linalg::givens::GivensRotation};

use super::rows::{RowChunk, ScaledRows};
use crate::{
    base::{
        error::Result,
        vectors::{add_multiple, dot, vectorised},
    },
    numeric::{
        fits::Slot,
        linalg::{
            double_double::DoubleDouble,
            tolerances::{RANK_MARGIN, negligible_length},
        },
    },
};

/// One QR gives standard errors that are off by about κ·u (Higham 2002, theorem 19.4). Above this κ, a second corrects it.
const MAX_CONDITION_FOR_ONE_QR: f64 = 1e3;

pub(crate) struct Qr {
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
    /// Factorises the rows' design.
    pub fn new(rows: &ScaledRows<'_>) -> Result<Self> {
        let (width, intercept) = (rows.batch.coefficients(), rows.batch.intercept);
        let kept: Vec<usize> = (0..width).collect();
        let first =
            triangle(rows, width, |chunk, row, out| out.extend(rows.row(chunk, row, &kept).map(|cell| cell.high)))?;
        let [inverse, influence] = Default::default();
        let mut design = Self { kept, triangle: first, inverse, second: None, influence, condition: 1.0, intercept };
        design.drop_collinear(rows);

        let rank = design.kept.len();
        design.inverse = DMatrix::identity(rank, rank);
        for j in (0..rank).take_while(|_| rows.may_proceed()) {
            let leading = design.triangle.view((0, 0), (j + 1, j + 1));
            leading.solve_upper_triangular_mut(&mut design.inverse.view_mut((0, j), (j + 1, 1)));
        }
        design.find_influence(rows);
        if design.condition > MAX_CONDITION_FOR_ONE_QR {
            // X·R⁻¹, formed in double-double, is nearly orthonormal, and its own R corrects the first.
            let whitened = |chunk: &RowChunk, row, out: &mut Vec<f64>| {
                out.extend(&design.in_basis(&rows.row(chunk, row, &design.kept).collect::<Vec<_>>()))
            };
            design.second = Some(triangle(rows, rank, whitened)?);
            design.find_influence(rows);
        }
        rows.batch.progress.proceed().map(|()| design)
    }

    /// Leaves out, in order, each column that the kept ones before it explain to within rounding.
    fn drop_collinear(&mut self, rows: &ScaledRows<'_>) {
        let mut at = usize::from(self.intercept);
        while at < self.kept.len() && rows.may_proceed() {
            let mut coefficients = self.triangle.column(at).rows(0, at).into_owned();
            self.triangle.view((0, 0), (at, at)).solve_upper_triangular_mut(&mut coefficients);
            let coefficients: Vec<DoubleDouble> = coefficients.iter().map(|&value| value.into()).collect();
            if self.triangle[(at, at)].abs() > self.rounding(rows, self.kept[at], &coefficients) {
                at += 1;
            } else {
                self.kept.remove(at);
                self.triangle = without_column(&self.triangle, at);
            }
        }
    }

    /// The longest residual that the input's rounding could leave, where the first kept columns
    /// explain `column` with these coefficients.
    pub fn rounding(&self, rows: &ScaledRows<'_>, column: usize, coefficients: &[DoubleDouble]) -> f64 {
        negligible_length(rows.roundings[column]) + self.rounding_of_terms(rows, rows.shifts[column], coefficients)
    }

    /// The same for an exact column with this shift.
    pub fn rounding_of_terms(&self, rows: &ScaledRows<'_>, shift: f64, coefficients: &[DoubleDouble]) -> f64 {
        let unshifted = self.unshift(rows, shift, coefficients);
        RANK_MARGIN
            * unshifted.iter().zip(&self.kept).map(|(value, &term)| value.abs() * rows.roundings[term]).sum::<f64>()
    }

    /// Turns coefficients between shifted columns into those between the input's, given the target's shift.
    pub fn unshift(&self, rows: &ScaledRows<'_>, shift: f64, coefficients: &[DoubleDouble]) -> Vec<f64> {
        let mut unshifted: Vec<f64> = coefficients.iter().map(|value| value.high).collect();
        if self.intercept {
            unshifted[0] =
                (DoubleDouble::dot_of(self.row_of_zeros(rows), coefficients.iter().copied()) + shift.into()).high;
        }
        unshifted
    }

    /// The row whose fitted value is the intercept: all terms zero, before the shift.
    fn row_of_zeros(&self, rows: &ScaledRows<'_>) -> impl Iterator<Item = DoubleDouble> {
        let shifts = self.kept[1..].iter().map(|&term| -rows.shifts[term]);
        std::iter::once(1.0).chain(shifts).map(DoubleDouble::from)
    }

    /// A row of the kept columns in the orthonormal basis. Its product with R⁻¹ is rounded once.
    pub fn in_basis(&self, row: &[DoubleDouble]) -> DVector<f64> {
        let column = |j: usize| self.inverse.as_slice()[j * row.len()..][..=j].iter().map(|&value| value.into());
        let mut whitened = DVector::zeros(row.len());
        vectorised(
            #[inline(always)]
            || {
                for (j, value) in whitened.iter_mut().enumerate() {
                    *value = DoubleDouble::dot_of(row.iter().copied(), column(j)).high;
                }
            },
        );
        if let Some(second) = &self.second {
            second.tr_solve_upper_triangular_mut(&mut whitened);
        }
        whitened
    }

    /// Writes the root of a covariance about the rows' shifts, if the slot keeps one.
    pub fn write_root(&self, rows: &ScaledRows<'_>, scale: f64, slot: &mut Slot<'_>) {
        let Some(root) = slot.root(scale) else { return };
        let centre: Vec<DoubleDouble> = (0..self.kept.len()).map(|at| f64::from(at == 0).into()).collect();
        let centre = self.in_basis(&centre);
        for (basis, out) in root.enumerate().take(self.kept.len()) {
            for (at, &term) in self.kept.iter().enumerate() {
                let entry = if self.intercept && at == 0 { centre[basis] } else { self.influence[(basis, at)] };
                out[term] = libm::ldexp(entry, -rows.exponents[term] - rows.root_exponent);
            }
        }
    }

    /// Derives `influence`, and the condition number √(1 + Σ (VIFⱼ − 1)) from the variance inflation factors.
    fn find_influence(&mut self, rows: &ScaledRows<'_>) {
        let mut influence = self.inverse.transpose();
        if let Some(second) = &self.second {
            for mut column in influence.column_iter_mut().take_while(|_| rows.may_proceed()) {
                second.tr_solve_upper_triangular_mut(&mut column);
            }
        }
        if self.intercept {
            influence.set_column(0, &self.in_basis(&self.row_of_zeros(rows).collect::<Vec<_>>()));
        }
        let first = usize::from(self.intercept);
        let inflation =
            |j: usize| self.triangle.view_range(first.., j).norm_squared() * influence.column(j).norm_squared();
        let excess: f64 = (first..self.kept.len()).map(|j| (inflation(j) - 1.0).max(0.0)).sum();
        (self.condition, self.influence) = ((1.0 + excess).sqrt(), influence);
    }
}

/// R of the weighted rows that `row` appends to a vector.
fn triangle(
    rows: &ScaledRows<'_>,
    width: usize,
    row: impl Fn(&RowChunk, usize, &mut Vec<f64>) + Sync,
) -> Result<DMatrix<f64>> {
    rows.reduce(
        |chunk| {
            // Rows of zeros keep R square.
            let (mut matrix, mut values) = (DMatrix::zeros(chunk.len().max(width), width), Vec::with_capacity(width));
            for at in (0..chunk.len()).take_while(|_| rows.may_proceed()) {
                row(chunk, at, &mut values);
                let root = chunk.weights[at].sqrt();
                matrix.row_mut(at).iter_mut().zip(values.drain(..)).for_each(|(out, value)| *out = root * value);
            }
            householder(rows, matrix)
        },
        |upper, lower| {
            let mut both = upper.resize_vertically(2 * width, 0.0);
            both.rows_mut(width, width).copy_from(&lower);
            householder(rows, both)
        },
    )
}

/// R of a matrix that is no wider than it is tall. Unlike nalgebra's, it can stop between columns.
fn householder(rows: &ScaledRows<'_>, mut matrix: DMatrix<f64>) -> DMatrix<f64> {
    let (height, width) = matrix.shape();
    for j in (0..width).take_while(|_| rows.may_proceed()) {
        let (current, later) = matrix.as_mut_slice()[j * height..].split_at_mut(height);
        let reflector = &mut current[j..];
        // Scaling comes first, since what is left of a repeated column can underflow when it is squared.
        let largest = reflector.iter().fold(0.0, |largest, value| value.abs().max(largest));
        if largest == 0.0 {
            continue;
        }
        reflector.iter_mut().for_each(|value| *value /= largest);
        let length = dot(reflector, reflector).sqrt().copysign(reflector[0]);
        reflector[0] += length;
        vectorised(
            #[inline(always)]
            || {
                for column in later.chunks_exact_mut(height) {
                    let coefficient = dot(reflector, &column[j..]) / (length * reflector[0]);
                    add_multiple(&mut column[j..], -coefficient, reflector);
                }
            },
        );
        reflector[0] = -length * largest;
    }
    matrix.rows(0, width).upper_triangle()
}

/// R of the same rows without one column, by Givens rotations.
fn without_column(triangle: &DMatrix<f64>, column: usize) -> DMatrix<f64> {
    let mut matrix = triangle.clone().remove_column(column);
    let width = matrix.ncols();
    for j in column..width {
        // `hypot`, since what is left of a repeated column can underflow when it is squared.
        let length = matrix[(j, j)].hypot(matrix[(j + 1, j)]);
        if length > 0.0 {
            let rotation = GivensRotation::new_unchecked(matrix[(j, j)] / length, -matrix[(j + 1, j)] / length);
            rotation.rotate(&mut matrix.fixed_rows_mut::<2>(j).columns_range_mut(j..));
            matrix[(j + 1, j)] = 0.0;
        }
    }
    matrix.remove_row(width)
}
