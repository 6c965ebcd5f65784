//! Newton's method on a loss that is a sum over rows: iteratively reweighted least squares, or IRLS (Green 1984).
//! Nothing here knows a family.
//!
//! [`iterate`] is the loop. In each turn, [`StagedRows`] sums a [`RowLoss`] into a gradient and a Hessian,
//! [`HessianFactor`] solves for the step, [`Lbfgs`] corrects it if the Hessian is only approximate, and [`StepControl`]
//! takes it, or shortens the last one.
//!
//! Every number is a SIMD vector. Short fits lie *across* the lanes, one in each. A longer one lies *along* them: its
//! rows fill the lanes, and its sums and coefficients are the same in all. One body of code serves both.

mod driver;
mod hessian;
mod lbfgs;
mod products;
mod staged;
mod statistics;
mod step_control;
mod tile;

pub(crate) use driver::{Objective, ProposedStep, RowLoss, iterate};
pub(crate) use hessian::HessianFactor;
pub(crate) use lbfgs::Lbfgs;
pub(crate) use products::{Prefetch, add_products};
pub(crate) use staged::{FitIndex, StagedRows};
pub(crate) use statistics::{ColumnRange, ColumnStatistics};
pub(crate) use step_control::StepControl;
pub(crate) use tile::{RowTile, TILE, TileScratch};
