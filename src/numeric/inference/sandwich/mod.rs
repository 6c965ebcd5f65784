//! Sandwich standard errors: heteroskedastic, clustered, CR2, Newey-West and AR(1).
//!
//! The covariance is bread·meat·bread. An estimator hands over its rows in an orthonormal basis of the design, with their
//! residuals. There the bread is the identity, and the meat is as well conditioned as it can be.

pub(crate) mod ar1;
pub(crate) mod concentration;
mod cr2;
pub(crate) mod essential;
mod meat;
mod variances;

pub(crate) use cr2::MAX_CR2_VALUES;
pub(crate) use meat::{Feed, Sandwich, Scores, Sink, sandwich, sum_again};
pub(crate) use variances::{ResidualSize, ScoreError, Variances};

pub(crate) use crate::numeric::batch::Scheme;

/// floor(4 (n/100)^(2/9)), after Newey and West (1994).
pub(crate) fn default_lags(rows: usize) -> usize {
    // At 51,200 rows the power is exactly 4, and must not round to just below it.
    (4.0 * (rows as f64 / 100.0).powf(2.0 / 9.0) + 1e-9) as usize
}
