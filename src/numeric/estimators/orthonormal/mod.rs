//! What M-estimates and quantile regression share: both search for their estimate in a basis where the design is
//! orthonormal, and transform it back to the input's columns and units.
//!
//! `from_moments` makes the basis in f64 from a device's moments. `from_qr` makes it from the reference's QR, with
//! residuals in double-double.

mod back_transform;
mod from_moments;
mod from_qr;
mod order;
mod rows;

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
pub(super) const WORKING_MEMORY: WorkingMemory = WorkingMemory { per_row: 96, per_design_value: 8, per_gram_value: 0 };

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
}

/// How a weight multiplies its row.
#[derive(Clone, Copy)]
pub(super) enum Weighting {
    /// By its square root, as in least squares.
    Root,
    /// By the weight itself, which is divided by the root of the mean weight to keep the basis near unit length.
    Linear,
}

impl Weighting {
    #[inline(always)]
    fn factor(self, weight: f64, mean_weight: f64) -> f64 {
        match self {
            Self::Root => weight.sqrt(),
            Self::Linear => weight / mean_weight.sqrt(),
        }
    }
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
    pub steps: usize,
}

/// Searches from least squares, or if `resumes` from the origin of the basis.
fn search(
    estimator: &dyn BasisSearch,
    rows: &OrthonormalRows<'_>,
    resumes: bool,
    route: Route,
) -> Option<SearchResult> {
    let gram = rows.factor(None);
    let start = if resumes { vec![0.0; rows.rank] } else { gram.solve(&rows.project(&rows.targets)) };
    estimator.search(rows, &start, &gram, route)
}

impl<E: BasisSearch> MomentEstimator for E {
    fn try_fit(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        match from_moments::Staged::new(self, task) {
            Some(mut staged) => task.positions().filter(|&position| !staged.answer(position, output)).collect(),
            None => task.positions().collect(),
        }
    }

    fn fit_by_reference(&self, rows: &ScaledRows<'_>, _: Option<&Scheme>, output: &mut OutputBlock<'_>) -> Result<()> {
        from_qr::answer(self, rows, output)
    }
}
