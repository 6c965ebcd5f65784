//! The options of a penalised or bounded fit.

use super::Glm;
use crate::base::error::{Result, refuse};

/// The bounds of a term that has none.
pub(crate) const UNBOUNDED: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];

/// A penalty on the slopes, or a bound. The objectives are scikit-learn's, and the intercept is free.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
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
    /// No penalty: least squares, for use with [`Self::non_negative`] or a batch's [bounds](crate::Batch::bounded).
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

    /// The same kind of penalty, so many times as strong.
    pub(crate) fn times(self, strength: f64) -> Self {
        Self { l1: self.l1 * strength, l2: self.l2 * strength, ..self }
    }

    /// A term's least and greatest slope, given a batch's `bounds`.
    pub(crate) fn bounds(&self, bounds: &[[f64; 2]], term: usize) -> [f64; 2] {
        let [lower, upper] = bounds.get(term).copied().unwrap_or(UNBOUNDED);
        [if self.non_negative { lower.max(0.0) } else { lower }, upper]
    }

    /// Whether there is a penalty, and not only a bound.
    pub(crate) fn shrinks(&self) -> bool {
        self.l1 > 0.0 || self.l2 > 0.0
    }
}

/// How [cross-validation](crate::Spec::cross_validated) divides each fit's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Folds {
    /// Each row is a fold.
    LeaveOneOut,
    /// Each of the batch's [clusters](crate::Batch::clustered_by) is a fold.
    Clusters,
    /// So many runs of consecutive rows. Neighbours in one cluster, if the batch has any, stay in one run.
    Runs(usize),
    /// The rows are dealt by a hash of their values, so that their order does not matter.
    Dealt {
        /// The number of folds.
        count: usize,
        /// Picks the deal.
        seed: u64,
    },
}

/// A penalised fit that chooses the penalty's strength.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CrossValidation {
    /// At a strength of 1.
    pub penalty: Penalty,
    /// With that penalty. `None` for least squares.
    pub glm: Option<Glm>,
    pub folds: Folds,
}
