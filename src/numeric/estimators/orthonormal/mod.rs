//! What M-estimates and quantile regression share: both search for their estimate in a basis where the design is
//! orthonormal, and transform it back to the input's columns and units.
//!
//! `from_moments` makes the basis in f64 from a device's moments. `from_qr` makes it from the reference's QR, with
//! residuals in double-double, and has `optimality` verify the result.

mod back_transform;
mod from_moments;
mod from_qr;
mod optimality;
mod order;
mod rows;
mod sandwich;

pub(super) use optimality::Condition;
pub(super) use order::{order_statistics, pseudo_random, sort_key};
pub(super) use rows::{GramFactor, OrthonormalRows};

use crate::{
    base::error::Result,
    numeric::{
        estimators::ols::{MomentEstimator, Task},
        fits::{OutputBlock, Route, WorkingMemory},
        inference::sandwich::Scheme,
        reference::ScaledRows,
    },
};

/// A copy of the design in the basis, and the residuals, weights and sort keys of a search.
pub(super) const WORKING_MEMORY: WorkingMemory =
    WorkingMemory { per_row: 96, per_design_value: 8, per_target_value: 0, per_gram_value: 0 };

/// An estimator that searches in an orthonormal basis.
pub(super) trait BasisSearch: Sync {
    fn weighting(&self) -> Weighting;

    /// Whether the estimate is defined by the path that leads to it from least squares.
    fn is_path_dependent(&self) -> bool;

    /// Searches from the point `start`. `gram` is the factor of the rows' Gram matrix. `None` if it does not converge.
    fn search(
        &self,
        rows: &OrthonormalRows<'_>,
        start: &[f64],
        gram: &GramFactor,
        route: Route,
    ) -> Option<SearchResult>;

    /// The condition that the weighted `residuals` at the `result` must meet, from the estimator's definition. One up to
    /// `input_rounding` cannot be told from zero.
    fn optimality_condition(&self, residuals: &[f64], result: &SearchResult, input_rounding: f64) -> Condition;
}

/// How a weight multiplies its row.
#[derive(Clone, Copy)]
pub(super) enum Weighting {
    /// By its square root, as in least squares.
    Root,
    /// By the weight itself, which is divided by the root of the mean weight to keep the basis near unit length.
    Linear,
}

/// Where a search ended, in the coordinates of the orthonormal basis.
pub(super) struct SearchResult {
    pub point: Vec<f64>,
    /// How far rounding, or stopping early, may have moved the point.
    pub error_bound: f64,
    /// The distance to another solution: 0 if the point is unique, and infinite if some direction is not determined.
    pub gap_to_other: f64,
    /// The size of a residual on which the errors depend. They mean nothing if this is only rounding.
    pub scale: f64,
    /// The point's covariance is sigma²·root·rootᵀ, where root is square and by column. Sigma is NaN if it has none.
    pub sigma: f64,
    pub root: Vec<f64>,
    /// Whether the errors may have under 9 digits.
    pub is_inaccurate: bool,
    /// The first of the estimator's figures, in the units of the weighted residuals.
    pub figure: f64,
    pub iterations: usize,
    /// Each row's score in the estimating equations Σ scoreᵢ·zᵢ = 0.
    pub scores: Vec<f64>,
    /// Each row's weight in the bread of their sandwich. Empty if the estimator has no robust errors.
    pub bread_weights: Vec<f64>,
}

impl<E: BasisSearch> MomentEstimator for E {
    fn try_fit(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        from_moments::try_fit(self, task, output).unwrap_or_else(|| task.positions().collect())
    }

    fn fit_by_reference(
        &self,
        rows: &ScaledRows<'_>,
        scheme: Option<&Scheme>,
        output: &mut OutputBlock<'_>,
    ) -> Result<()> {
        from_qr::fit(self, rows, scheme, output)
    }
}
