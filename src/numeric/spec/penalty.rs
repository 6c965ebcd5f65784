//! The options of a penalised or bounded fit.

use crate::base::error::{Result, refuse};

/// A penalty on the slopes, or a bound. The objectives are scikit-learn's, and the intercept is free.
#[derive(Clone, Copy, Debug, Default)]
pub struct Penalty {
    /// The objective is ½·Σ w·r² + l1·Σ|b| + ½·l2·Σb².
    pub(crate) l1: f64,
    pub(crate) l2: f64,
    /// Whether both are multiplied by the sum of the weights, as in scikit-learn's lasso but not its ridge.
    pub(crate) per_weight: bool,
    pub(crate) non_negative: bool,
    /// Whether they apply to the coefficients of terms scaled to unit variance.
    pub(crate) standardize: bool,
}

impl Penalty {
    /// No penalty: least squares, for use with [`Self::non_negative`].
    pub fn none() -> Self {
        Self::default()
    }

    /// Minimises Σ w·r² + `alpha`·Σ b².
    pub fn ridge(alpha: f64) -> Self {
        Self { l2: alpha, ..Self::none() }
    }

    /// Minimises Σ w·r² / 2W + `alpha`·Σ |b|, where W is the sum of the weights.
    pub fn lasso(alpha: f64) -> Self {
        Self::elastic_net(alpha, 1.0)
    }

    /// Minimises Σ w·r² / 2W + `alpha`·(`l1_ratio`·Σ |b| + (1 - `l1_ratio`)·Σ b² / 2).
    pub fn elastic_net(alpha: f64, l1_ratio: f64) -> Self {
        Self { l1: alpha * l1_ratio, l2: alpha * (1.0 - l1_ratio), per_weight: true, ..Self::none() }
    }

    /// Keeps every slope at or above zero.
    pub fn non_negative(self) -> Self {
        Self { non_negative: true, ..self }
    }

    /// Penalises the terms scaled to unit variance. The estimates stay in their own units.
    pub fn standardized(self) -> Self {
        Self { standardize: true, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(0.0..f64::INFINITY).contains(&self.l1) || !(0.0..f64::INFINITY).contains(&self.l2) {
            refuse!("a penalty's alpha must be finite and not negative, and its l1_ratio from 0 to 1");
        }
        Ok(())
    }

    /// Whether there is a penalty, and not only a bound.
    pub(crate) fn shrinks(&self) -> bool {
        self.l1 > 0.0 || self.l2 > 0.0
    }
}
