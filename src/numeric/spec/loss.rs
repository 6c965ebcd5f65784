//! The options of M-estimates and quantile regression.

/// How an M-estimate discounts a large residual, for [`Spec::m_estimate`](crate::Spec::m_estimate).
///
/// ```
/// use manyfit::{Batch, Loss, Solver, Spec};
///
/// let x = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
/// let y = [0.1, 1.9, 4.2, 5.9, 8.0, 99.0, 11.8, 14.1, 16.0];
/// let (batch, solver) = (Batch::new(&x, &y)?, Solver::default());
/// for spec in [Spec::m_estimate(Loss::Bisquare), Spec::quantile(0.5)?] {
///     assert!((solver.fit_with(&batch, &spec)?.get(0, 0).estimates()[1] - 2.0).abs() < 0.05);
/// }
/// # Ok::<(), manyfit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Loss {
    /// A residual has no more influence than one of 1.345 scales
    Huber,
    /// A residual beyond 4.685 scales has no influence
    Bisquare,
}

/// The τ of a quantile regression, between 0 and 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quantile(pub f64);
