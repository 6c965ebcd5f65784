//! Dense linear algebra and its error limits. It knows nothing of regressions, and imports only `base`.

pub(crate) mod accuracy;
pub(crate) mod cholesky;
pub(crate) mod cholesky_update;
pub(crate) mod double_double;
pub(crate) mod gram;
pub(crate) mod prefetch;
pub(crate) mod products;
pub(crate) mod qr;
pub(crate) mod tolerances;
