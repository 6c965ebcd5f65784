//! An M-estimate's estimating equations, Σ ψ(rᵢ/s)·xᵢ = 0 with s = median|r|/0.6745, for the reference's check.
//!
//! ψ and the median are written a second time on purpose, so that a fault in the search cannot pass its own check.

use crate::numeric::{estimators::orthonormal::Condition, spec::Loss};

/// A residual up to `input_rounding` cannot be told from zero.
pub(super) fn estimating_equations(loss: Loss, residuals: &[f64], input_rounding: f64) -> Condition {
    let mut sizes = Vec::from_iter(residuals.iter().map(|residual| residual.abs()));
    sizes.sort_unstable_by(f64::total_cmp);
    let scale = sizes[(sizes.len() - 1) / 2].midpoint(sizes[sizes.len() / 2]) / 0.6745;
    // Half of the rows are fitted exactly. The others then have no weight, so the fit is a fixed point.
    if scale <= 2.0 * input_rounding {
        return Condition::Holds;
    }
    let psi = |u: f64| match loss {
        Loss::Huber => u.clamp(-1.345, 1.345),
        Loss::Bisquare if u.abs() >= 4.685 => 0.0,
        Loss::Bisquare => u * (1.0 - (u / 4.685).powi(2)).powi(2),
    };
    // In an orthonormal basis, a gradient of length 1 moves the estimates by about one standard error.
    Condition::Orthogonal { scores: residuals.iter().map(|residual| psi(residual / scale)).collect(), unit: 1.0 }
}
