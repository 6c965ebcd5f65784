//! Sandwich standard errors: heteroskedastic, clustered and Newey-West.
//!
//! Whichever step solved a fit hands over its rows in an orthonormal basis of the design, with
//! their residuals. There the meat is as well conditioned as it can be.

mod clusters;
mod sandwich;

use clusters::Clustering;
pub(crate) use sandwich::{Errors, Sandwich, Scores};

use crate::batch::{Batch, Columns, Method, Part};

/// The kind of standard error that a batch asks for.
#[derive(Clone, Debug)]
pub(crate) enum Robust<'a> {
    /// HC0 to HC3.
    White(u8),
    /// One or two columns of cluster codes.
    Clustered(Columns<'a>),
    /// The rows are in time order. Without lags, Newey and West's rule picks them.
    NeweyWest(Option<usize>),
}

/// The same for the usable rows of one part.
pub(crate) enum Scheme {
    White(u8),
    Clustered(Vec<Clustering>),
    NeweyWest(Option<usize>),
}

impl Scheme {
    /// `None` unless the batch asks for robust errors.
    #[inline]
    pub fn new(batch: &Batch<'_>, part: Part<'_>) -> Option<Self> {
        let Method::Robust(robust) = &batch.method else { return None };
        Some(match robust {
            Robust::White(kind) => Self::White(*kind),
            Robust::Clustered(codes) => Self::Clustered(clusters::number(batch, part, codes)),
            Robust::NeweyWest(lags) => Self::NeweyWest(*lags),
        })
    }

    /// The smallest number of clusters in any direction.
    pub fn clusters(&self) -> Option<usize> {
        let Self::Clustered(clusterings) = self else { return None };
        clusterings.iter().map(|clustering| clustering.count).min()
    }

    pub fn needs_leverage(&self) -> bool {
        matches!(self, Self::White(2..))
    }
}

/// floor(4 (n/100)^(2/9)).
pub(crate) fn default_lags(rows: usize) -> usize {
    // At 51,200 rows the power is exactly 4, and must not round to just below it.
    (4.0 * (rows as f64 / 100.0).powf(2.0 / 9.0) + 1e-9) as usize
}
