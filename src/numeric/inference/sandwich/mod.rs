//! Sandwich standard errors: heteroskedastic, clustered and Newey-West.
//!
//! Whichever step solved a fit hands over its rows in an orthonormal basis of the design, with
//! their residuals. There the meat is as well conditioned as it can be.

mod clusters;
pub(crate) mod essential;
mod meat;
mod variances;

use clusters::Clustering;
pub(crate) use meat::{Feed, Sandwich, Scores, Sink, sandwich};
pub(crate) use variances::{Variances, rounding_of_scores};

use crate::numeric::{
    batch::{Batch, Part},
    spec::Errors,
};

/// A kind of robust error, for the usable rows of one part.
pub(crate) enum Scheme {
    Hc0,
    Hc1,
    Hc2,
    Hc3,
    Clustered(Vec<Clustering>),
    NeweyWest(Option<usize>),
}

impl Scheme {
    /// `None` for classical errors.
    #[inline]
    pub fn new(kind: Errors, batch: &Batch<'_>, part: Part<'_>) -> Option<Self> {
        Some(match kind {
            Errors::Classical => return None,
            Errors::Hc0 => Self::Hc0,
            Errors::Hc1 => Self::Hc1,
            Errors::Hc2 => Self::Hc2,
            Errors::Hc3 => Self::Hc3,
            Errors::Clustered => Self::Clustered(clusters::number(batch, part, batch.clusters.as_ref()?)),
            Errors::NeweyWest(lags) => Self::NeweyWest(lags),
        })
    }

    /// The smallest number of clusters in any direction.
    pub fn clusters(&self) -> Option<usize> {
        let Self::Clustered(clusterings) = self else { return None };
        clusterings.iter().map(|clustering| clustering.count).min()
    }

    pub fn needs_leverage(&self) -> bool {
        matches!(self, Self::Hc2 | Self::Hc3)
    }
}

/// floor(4 (n/100)^(2/9)).
pub(crate) fn default_lags(rows: usize) -> usize {
    // At 51,200 rows the power is exactly 4, and must not round to just below it.
    (4.0 * (rows as f64 / 100.0).powf(2.0 / 9.0) + 1e-9) as usize
}
