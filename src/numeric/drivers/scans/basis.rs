//! An orthonormal basis Q of a group's covariates, and the same without a few rows.

use super::{
    panel::ColumnPanel,
    rows::{Rows, Staged},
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

/// Rows with a greater joint leverage are not taken out of sums: too little would be left.
const MOST_LEVERAGE: f64 = 0.99;

pub(super) struct Basis {
    axes: ColumnPanel,
    pub rank: usize,
    /// Whether a covariate is left out because earlier ones explain it.
    pub is_collinear: bool,
    /// What a residual may lose, relative to the length of the column that it comes from.
    pub blur: f64,
    /// How far rounding in the covariates' input may move a residual, relative to the same.
    pub magnified: f64,
}

impl Basis {
    /// The QR factorisation of staged `columns`. `None` if the rank is in doubt, or after cancelling.
    pub fn new(mut axes: ColumnPanel, columns: &[Staged], progress: &Progress) -> Option<Self> {
        // The columns that are kept, and for each a column of R⁻¹.
        let (mut kept, mut inverse) = (Vec::<Staged>::new(), Vec::<Vec<f64>>::new());
        let height = axes.height();
        for (index, column) in columns.iter().enumerate() {
            progress.proceed().ok()?;
            let rank = kept.len();
            axes.values_mut().copy_within(index * height..(index + 1) * height, rank * height);
            let (earlier, own) = axes.values_mut().split_at_mut(rank * height);
            let own = &mut own[..height];
            let coordinates = orthogonalise(own, ColumnView::contiguous(earlier, height, rank));
            // The coefficients of the earlier covariates in this one: R⁻¹ times its coordinates.
            let (mut explanation, square) = (vec![0.0; rank], sum_of_squares(own));
            coordinates
                .iter()
                .zip(&inverse)
                .for_each(|(&factor, column)| add_multiple(&mut explanation, factor, column));
            let moved = explanation.iter().zip(&kept).map(|(share, earlier)| share.abs() * earlier.rounding);
            // Half the limit on collinearity, so that the reference would surely agree.
            if square.sqrt() <= surely_negligible_length(column.rounding + moved.sum::<f64>()) {
                continue;
            }
            let scale = 1.0 / square.sqrt();
            own.iter_mut().for_each(|value| *value *= scale);
            inverse.push(explanation.iter().map(|share| -share * scale).chain([scale]).collect());
            kept.push(*column);
        }
        let (mut magnified, mut inflation) = (0.0, 0.0);
        for (index, column) in kept.iter().enumerate() {
            let variance: f64 = inverse[index..].iter().map(|later| later[index].powi(2)).sum();
            // An intercept's own rounding counts once more, for the covariate's mean.
            magnified += 2.0 * column.rounding * variance.sqrt();
            inflation += column.square * variance;
        }
        let blur = dot_product_error(height) + 2.0 * ROUNDOFF * inflation.sqrt();
        let (rank, is_collinear) = (kept.len(), kept.len() < columns.len());
        (is_surely_full_rank(magnified)).then_some(Self { axes, rank, is_collinear, blur, magnified })
    }

    /// What an intercept is among staged columns.
    pub fn intercept(rows: &Rows, out: &mut [f64]) -> Staged {
        out.fill(1.0);
        rows.stage(out, 0.0, None, TEXT_EPSILON, &mut Vec::new())
    }

    #[inline]
    pub fn axis(&self, axis: usize) -> &[f64] {
        self.axes.column(axis)
    }

    pub fn axes(&self) -> ColumnView<'_> {
        self.axes.view(0, self.rank)
    }

    /// Leaves what the covariates do not explain of a staged column, on the rows outside `gaps`.
    /// Returns the sum of its squares.
    pub fn residualise(&self, values: &mut [f64], gaps: &Gaps, shares: &mut Vec<f64>) -> f64 {
        dot_products(self.axes(), ColumnView::single(values), shares);
        gaps.whiten(shares);
        gaps.unwhiten(shares);
        subtract(values, shares, &|axis| self.axis(axis), &gaps.rows);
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

/// Some rows S that a fit lacks. The basis then has the Gram matrix I − QₛᵀQₛ = L·Lᵀ.
#[derive(Default)]
pub(super) struct Gaps {
    pub rows: Vec<u32>,
    /// Qₛ.
    axes: ColumnPanel,
    /// L and L⁻ᵀ, by column. Both are empty without gaps.
    lower: Vec<f64>,
    inverse_root: Vec<f64>,
    /// At least the largest eigenvalue of QₛᵀQₛ.
    pub leverage: f64,
}

impl Gaps {
    /// Turns to other rows, which are in order. Tells whether they can be taken out of sums.
    pub fn set(&mut self, basis: &Basis, rows: &[u32]) -> bool {
        if rows != self.rows {
            self.rows.clear();
            self.rows.extend_from_slice(rows);
            self.factorise(basis, if rows.is_empty() { 0 } else { basis.rank });
        }
        self.leverage < MOST_LEVERAGE
    }

    fn factorise(&mut self, basis: &Basis, rank: usize) {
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

    /// Replaces a column's products with Q by its coordinates in the basis of the other rows. `own` are
    /// its values in the gaps.
    #[inline(always)]
    pub fn take_out(&self, own: &[f64], shares: &mut [f64]) {
        if !self.lower.is_empty() {
            shares.iter_mut().enumerate().for_each(|(axis, share)| *share -= dot(self.axes.column(axis), own));
            self.whiten(shares);
        }
    }

    /// Multiplies by L⁻¹.
    #[inline(always)]
    pub fn whiten(&self, shares: &mut [f64]) {
        if !self.lower.is_empty() {
            cholesky::whiten(&self.inverse_root, shares);
        }
    }

    /// Multiplies by L⁻ᵀ.
    pub fn unwhiten(&self, shares: &mut [f64]) {
        if !self.lower.is_empty() {
            cholesky::unwhiten(&self.inverse_root, shares);
        }
    }
}

#[inline(always)]
pub(super) fn gather(values: &[f64], rows: &[u32], out: &mut [f64]) {
    out.iter_mut().zip(rows).for_each(|(out, &row)| *out = values[row as usize]);
}
