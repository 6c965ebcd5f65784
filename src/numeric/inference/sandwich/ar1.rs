//! Errors for residuals that follow an AR(1) process, by an effective number of rows (Santer et al. 2000).
//!
//! With r the residuals' lag-one autocorrelation, or 0 if that is negative, m = n·(1 − r)/(1 + r) of the n rows count. The
//! variance σ² is then the residual sum of squares over m − k, and tests have m − k degrees of freedom.

use crate::base::{lanes::Lane, vectors::dot};

/// The correction of one fit, or of one in each lane.
pub(crate) struct Ar1Correction<V> {
    /// σ², or NaN with under one degree of freedom.
    pub variance: V,
    pub freedom: V,
    /// What multiplies the residuals' error, in place of the error of a sum of scores.
    pub error_factor: V,
}

impl<V: Lane> Ar1Correction<V> {
    /// From Σ eₜ² and Σ eₜ·eₜ₋₁, for so many rows and coefficients.
    #[inline(always)]
    pub fn new(squares: V, lagged: V, rows: V, coefficients: V) -> Self {
        let (one, lagged) = (rows.splat(1.0), lagged.only(rows.splat(0.0).below(lagged)));
        let freedom = rows * ((squares - lagged) / (squares + lagged)) - coefficients;
        // An error δ in the residuals moves r by at most 4δ/‖e‖ and m by 8n·δ/‖e‖, so σ by (1 + 4n/(m − k))·δ/√(m − k).
        let error_factor = (one + rows * 4.0 / freedom) / freedom.sqrt();
        Self {
            variance: V::select(one.at_most(freedom), squares / freedom, one.splat(f64::NAN)),
            freedom,
            error_factor,
        }
    }
}

/// The sums of residuals that arrive in order.
#[derive(Clone, Copy, Default)]
pub(super) struct LagSums {
    pub squares: f64,
    pub lagged: f64,
    last: f64,
}

impl LagSums {
    /// Adds at least one residual.
    #[inline(always)]
    pub fn add(&mut self, residuals: &[f64]) {
        self.squares += dot(residuals, residuals);
        self.lagged += self.last * residuals[0] + dot(residuals, &residuals[1..]);
        self.last = residuals[residuals.len() - 1];
    }
}
