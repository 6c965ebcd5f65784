//! What any estimator needs that repeats a weighted Gram matrix and a small solve. Nothing here knows a loss.
//!
//! [`Staged`] holds the rows while all the steps run, and sums whatever its caller makes of each [`Tile`].
//! [`Newton`] turns those sums into a step, [`Secants`] mends one from a rough curvature, and [`Walk`] decides how far
//! to go along it.
//!
//! Every number is a vector. Short fits go *across*, a lane each. A longer one goes *along*: its rows fill
//! the lanes, and its sums and coefficients are the same in all. One body of code serves both.

mod census;
mod newton;
mod products;
mod secants;
mod staged;
mod tile;
mod walk;

pub(crate) use census::{Census, Extent};
pub(crate) use newton::Newton;
pub(crate) use products::{Next, add_products};
pub(crate) use secants::Secants;
pub(crate) use staged::{Place, Staged};
pub(crate) use tile::{Scratch, TILE, Tile};
pub(crate) use walk::Walk;
