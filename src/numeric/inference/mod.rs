//! Errors and tests beyond the classical ones.

pub(crate) mod adjust;
mod covariance;
pub(crate) mod delta;
pub(crate) mod hypothesis;
pub(crate) mod leverage;
pub(crate) mod pool;
pub(crate) mod sandwich;
pub(crate) mod wald;
