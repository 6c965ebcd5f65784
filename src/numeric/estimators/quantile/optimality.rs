//! A quantile fit's subgradient condition, for the reference's check (Koenker 2005, theorem 2.1).
//!
//! A point is optimal if and only if Σ aᵢ·xᵢ = 0 for some scores with aᵢ = τ where rᵢ > 0, aᵢ = τ − 1 where rᵢ < 0, and
//! τ − 1 ≤ aᵢ ≤ τ where rᵢ = 0. The search proposes the scores of the rows with rᵢ = 0. They are forced into their range
//! here, so no proposal can make a wrong point pass, however many rows are tied.

use crate::{
    base::vectors::length,
    numeric::{
        estimators::orthonormal::{Condition, SearchResult},
        linalg::tolerances::PROMISED_ERROR,
    },
};

/// A residual counts as zero up to `input_rounding`, plus the promised error of a typical residual.
pub(super) fn subgradient(tau: f64, residuals: &[f64], result: &SearchResult, input_rounding: f64) -> Condition {
    let zero = input_rounding + PROMISED_ERROR * result.scale;
    let score = |(&residual, proposed): (&f64, &f64)| match residual {
        _ if residual.abs() <= zero => proposed.clamp(tau - 1.0, tau),
        _ if residual > 0.0 => tau,
        _ => tau - 1.0,
    };
    let scores = Vec::from_iter(residuals.iter().zip(&result.scores).map(score));
    Condition::Orthogonal { unit: length(&scores).max(tau.min(1.0 - tau)), scores }
}
