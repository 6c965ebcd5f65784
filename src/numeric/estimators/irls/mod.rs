//! What any estimator needs that repeats a weighted Gram matrix and a small solve. Nothing here knows a loss.
//!
//! [`StagedRows`] holds the rows while all the steps run, and sums whatever its caller makes of each [`RowTile`].
//! [`Newton`] turns those sums into a step, [`Lbfgs`] mends one from a rough curvature, and [`StepControl`] decides how far
//! to go along it.
//!
//! Every number is a vector. Short fits go *across*, a lane each. A longer one goes *along*: its rows fill
//! the lanes, and its sums and coefficients are the same in all. One body of code serves both.

mod hessian;
mod lbfgs;
mod products;
mod staged;
mod statistics;
mod step_control;
mod tile;

pub(crate) use hessian::HessianFactor;
pub(crate) use lbfgs::Lbfgs;
pub(crate) use products::{Prefetch, add_products};
pub(crate) use staged::{Place, StagedRows};
pub(crate) use statistics::{ColumnStatistics, ValueRange};
pub(crate) use step_control::StepControl;
pub(crate) use tile::{RowTile, TILE, TileScratch};
