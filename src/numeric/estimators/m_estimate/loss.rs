//! The ψ functions, the MAD scale and the classical covariance of an M-estimate, as in MASS's `rlm`.

use crate::{
    base::vectors::length,
    numeric::{
        estimators::orthonormal::{order_statistics, sort_key},
        spec::Loss,
    },
};

/// The tuning constants that give 95% efficiency for normal errors (Holland and Welsch 1977).
pub(super) const HUBER: f64 = 1.345;
pub(super) const BISQUARE: f64 = 4.685;

/// The median of |z| for a standard normal z, as MASS rounds it.
pub(super) const NORMAL_MAD: f64 = 0.6745;

impl Loss {
    /// The IRLS weight ψ(u)/u and the derivative ψ′(u), where u is a residual over the scale.
    #[inline(always)]
    pub(super) fn weight_and_derivative(self, u: f64) -> [f64; 2] {
        match self {
            Self::Huber if u.abs() <= HUBER => [1.0, 1.0],
            Self::Huber => [HUBER / u.abs(), 0.0],
            Self::Bisquare => {
                let square = (u * (1.0 / BISQUARE)).powi(2);
                let square = if square < 1.0 { square } else { 1.0 };
                [(1.0 - square).powi(2), (1.0 - square) * (1.0 - 5.0 * square)]
            }
        }
    }
}

/// The median absolute residual, as an estimate of the residuals' standard deviation.
#[derive(Clone, Copy, Default)]
pub(super) struct Mad {
    /// The two middle values of |r|, which are the same one if the count is odd.
    pub middle: [f64; 2],
    /// Their mean over [`NORMAL_MAD`].
    pub scale: f64,
}

impl Mad {
    /// `keys` is scratch space. There must be a residual.
    pub fn of(residuals: &[f64], keys: &mut Vec<i64>) -> Self {
        keys.clear();
        keys.extend(residuals.iter().map(|residual| sort_key(residual.abs())));
        let [lower, next] = order_statistics(keys, (residuals.len() - 1) / 2);
        let upper = if residuals.len().is_multiple_of(2) { next } else { lower };
        Self { middle: [lower, upper], scale: lower.midpoint(upper) / NORMAL_MAD }
    }
}

/// The σ of the covariance σ²(XᵀX)⁻¹ of an M-estimate with `rank` coefficients, or NaN if it is not positive.
///
/// `scores` are scale·ψ(u), which is weight times residual, and `derivatives` are ψ′(u), with the mean m. Then
/// σ = K·√(Σ score²/(n − k))/m, with Huber's factor K = 1 + k·var(ψ′)/(n·m²) (Huber 1981, section 7.6).
pub(super) fn huber_sigma(scores: &[f64], derivatives: &[f64], rank: usize) -> f64 {
    let (rows, rank) = (scores.len() as f64, rank as f64);
    let mean = derivatives.iter().sum::<f64>() / rows;
    let variance = derivatives.iter().map(|derivative| (derivative - mean).powi(2)).sum::<f64>() / (rows - 1.0);
    let correction = 1.0 + rank * variance / (rows * mean * mean);
    let sigma = correction * length(scores) / (rows - rank).sqrt() / mean;
    if sigma > 0.0 { sigma } else { f64::NAN }
}
