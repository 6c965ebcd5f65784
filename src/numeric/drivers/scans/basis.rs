//! An orthonormal basis Q of a group's covariates, and the same without a few rows.

use super::{
    panel::ColumnPanel,
    rows::{ColumnNorms, ScanRows},
};
use crate::{
    base::{
        progress::Progress,
        vectors::{add_multiple, dot, vectorised},
    },
    numeric::{
        batch::TEXT_EPSILON,
        linalg::{
            cholesky,
            products::{ColumnView, add_combination, dot_product_error, dot_products},
            qr::orthogonalise,
            tolerances::{ROUNDOFF, is_surely_full_rank, surely_negligible_length},
        },
    },
};

/// Rows with a greater joint leverage h are not subtracted from sums, since that magnifies errors by 1/(1 − h).
const MAX_LEVERAGE: f64 = 0.99;

pub(super) struct CovariateBasis {
    axes: ColumnPanel,
    pub rank: usize,
    /// Whether a covariate is left out because earlier ones explain it.
    pub is_collinear: bool,
    /// ‖error of a column's residuals‖ ≤ this·‖column‖.
    pub residual_error: f64,
    /// How far rounding in the covariates' input may move a column's residuals, relative to its length.
    pub magnified_rounding: f64,
}

impl CovariateBasis {
    /// The QR factorisation of prepared `columns`, by Gram-Schmidt. `None` if the rank is uncertain, or after
    /// cancelling.
    pub fn new(mut axes: ColumnPanel, columns: &[ColumnNorms], progress: &Progress) -> Option<Self> {
        // The columns that are kept, and for each a column of R⁻¹.
        let (mut kept, mut inverse) = (Vec::<ColumnNorms>::new(), Vec::<Vec<f64>>::new());
        let height = axes.height();
        for (index, column) in columns.iter().enumerate() {
            progress.proceed().ok()?;
            let rank = kept.len();
            axes.values_mut().copy_within(index * height..(index + 1) * height, rank * height);
            let (earlier, values) = axes.values_mut().split_at_mut(rank * height);
            let values = &mut values[..height];
            let coordinates = orthogonalise(values, ColumnView::contiguous(earlier, height, rank));
            // The coefficients of the earlier covariates in this one: R⁻¹ times its coordinates.
            let (mut coefficients, square) = (vec![0.0; rank], sum_of_squares(values));
            coordinates
                .iter()
                .zip(&inverse)
                .for_each(|(&factor, column)| add_multiple(&mut coefficients, factor, column));
            let moved = coefficients.iter().zip(&kept).map(|(coordinate, earlier)| coordinate.abs() * earlier.rounding);
            // Half the limit on collinearity, so that the reference would surely agree.
            if square.sqrt() <= surely_negligible_length(column.rounding + moved.sum::<f64>()) {
                continue;
            }
            let scale = 1.0 / square.sqrt();
            values.iter_mut().for_each(|value| *value *= scale);
            inverse.push(coefficients.iter().map(|coordinate| -coordinate * scale).chain([scale]).collect());
            kept.push(*column);
        }
        let (mut magnified_rounding, mut inflation) = (0.0, 0.0);
        for (index, column) in kept.iter().enumerate() {
            let variance: f64 = inverse[index..].iter().map(|later| later[index].powi(2)).sum();
            // An intercept's own rounding counts once more, for the covariate's mean.
            magnified_rounding += 2.0 * column.rounding * variance.sqrt();
            inflation += column.square * variance;
        }
        let residual_error = dot_product_error(height) + 2.0 * ROUNDOFF * inflation.sqrt();
        let (rank, is_collinear) = (kept.len(), kept.len() < columns.len());
        (is_surely_full_rank(magnified_rounding)).then_some(Self {
            axes,
            rank,
            is_collinear,
            residual_error,
            magnified_rounding,
        })
    }

    /// Writes the intercept as a prepared column.
    pub fn intercept(rows: &ScanRows, out: &mut [f64]) -> ColumnNorms {
        out.fill(1.0);
        rows.prepare(out, 0.0, None, TEXT_EPSILON, &mut Vec::new())
    }

    #[inline]
    pub fn axis(&self, axis: usize) -> &[f64] {
        self.axes.column(axis)
    }

    pub fn axes(&self) -> ColumnView<'_> {
        self.axes.view(0, self.rank)
    }

    /// Replaces a prepared column with its residuals on the covariates, on the rows outside `gaps`. Returns the sum of
    /// their squares.
    pub fn residualise(&self, values: &mut [f64], gaps: &DowndatedBasis, coordinates: &mut Vec<f64>) -> f64 {
        dot_products(self.axes(), ColumnView::single(values), coordinates);
        gaps.whiten(coordinates);
        gaps.unwhiten(coordinates);
        subtract(values, coordinates, &|axis| self.axis(axis), &gaps.rows);
        sum_of_squares(values)
    }
}

/// Takes multiples of some axes from `values`, and clears its `gaps`.
pub(super) fn subtract<'a>(
    values: &mut [f64],
    coordinates: &[f64],
    axis: &'a (dyn Fn(usize) -> &'a [f64] + Sync),
    gaps: &[u32],
) {
    add_combination(values, -1.0, ColumnView::from_fn(coordinates.len(), axis), coordinates);
    gaps.iter().for_each(|&row| values[row as usize] = 0.0);
}

/// In short running sums, so that a long column keeps its digits.
pub(super) fn sum_of_squares(values: &[f64]) -> f64 {
    vectorised(
        #[inline(always)]
        || values.chunks(4096).map(|values| dot(values, values)).sum(),
    )
}

/// The basis without some rows S that a fit lacks. Its Gram matrix is then I − QₛᵀQₛ = L·Lᵀ.
#[derive(Default)]
pub(super) struct DowndatedBasis {
    pub rows: Vec<u32>,
    /// Qₛ.
    axes: ColumnPanel,
    /// L and L⁻ᵀ, by column. Both are empty without gaps.
    lower: Vec<f64>,
    inverse_root: Vec<f64>,
    /// At least the largest eigenvalue of QₛᵀQₛ.
    pub leverage: f64,
}

impl DowndatedBasis {
    /// Changes S to other rows, which are in order. Tells whether they can be subtracted from sums accurately.
    pub fn set(&mut self, basis: &CovariateBasis, rows: &[u32]) -> bool {
        // `!=` would call `memcmp`, which can take 100 ns on empty slices.
        if !rows.iter().eq(&self.rows) {
            self.rows.clear();
            self.rows.extend_from_slice(rows);
            self.factorise(basis, if rows.is_empty() { 0 } else { basis.rank });
        }
        self.leverage < MAX_LEVERAGE
    }

    fn factorise(&mut self, basis: &CovariateBasis, rank: usize) {
        let Self { rows, axes, lower, inverse_root, leverage } = self;
        axes.reset(rows.len(), rank);
        (0..rank).for_each(|axis| gather(basis.axis(axis), rows, axes.column_mut(axis)));
        dot_products(axes.view(0, rank), axes.view(0, rank), lower);
        // Frobenius's bound is the closer for a few rows, and Gershgorin's for many.
        let sums = lower.chunks(rank.max(1)).map(|row| row.iter().map(|entry| entry.abs()).sum());
        *leverage = dot(lower, lower).sqrt().min(sums.fold(0.0, f64::max));
        lower.iter_mut().for_each(|entry| *entry = -*entry);
        lower.iter_mut().step_by(rank + 1).for_each(|diagonal| *diagonal += 1.0);
        inverse_root.resize(rank * rank, 0.0);
        vectorised(
            #[inline(always)]
            || cholesky::factorise(lower, inverse_root, rank, |_| 1.0),
        );
    }

    /// Replaces a column's products with Q by its coordinates in the basis of the other rows. `values` are
    /// its values in the gaps.
    #[inline(always)]
    pub fn downdate(&self, values: &[f64], coordinates: &mut [f64]) {
        if !self.lower.is_empty() {
            coordinates
                .iter_mut()
                .enumerate()
                .for_each(|(axis, coordinate)| *coordinate -= dot(self.axes.column(axis), values));
            self.whiten(coordinates);
        }
    }

    /// Multiplies by L⁻¹.
    #[inline(always)]
    pub fn whiten(&self, coordinates: &mut [f64]) {
        if !self.lower.is_empty() {
            cholesky::whiten(&self.inverse_root, coordinates);
        }
    }

    /// Multiplies by L⁻ᵀ.
    pub fn unwhiten(&self, coordinates: &mut [f64]) {
        if !self.lower.is_empty() {
            cholesky::unwhiten(&self.inverse_root, coordinates);
        }
    }
}

#[inline(always)]
pub(super) fn gather(values: &[f64], rows: &[u32], out: &mut [f64]) {
    out.iter_mut().zip(rows).for_each(|(out, &row)| *out = values[row as usize]);
}
