//! Thousands to millions of independent least-squares regressions in one call, on any GPU or none.
//!
//! There are two ways in:
//!
//! - [`fit`] takes a table (Arrow batches or a file), a formula and [`Options`], and returns a
//!   [`Model`] that makes the result tables.
//! - A [`Solver`] takes a [`Batch`] of plain slices or nalgebra matrices, and returns [`Fits`].
//!
//! ```
//! use manyfit::{Batch, Solver, Status};
//!
//! let price = [1.0, 2.0, 3.0, 4.0, 1.0, 1.0, 1.0];
//! let units = [9.0, 7.5, 5.0, 3.5, 4.0, 5.0, 6.0];
//! let fits = Solver::default().fit(&Batch::new(&price, &units)?.groups([4, 3])?)?;
//!
//! assert!((fits.get(0, 0).estimates()[1] + 1.9).abs() < 1e-12);
//! // The price never changes in the second group. That spoils no other.
//! assert_eq!(fits.get(1, 0).status(), Status::Collinear);
//! # Ok::<(), manyfit::Error>(())
//! ```
//!
//! Estimates and standard errors have at least 9 correct digits on every [`Device`], unless a fit's
//! [`Status`] says otherwise. The crate is built for many small or medium problems with up to
//! [`MAX_TERMS`] dense terms; it is no tool for one sparse problem with millions of them.

mod batch;
#[cfg(feature = "cli")]
pub mod cli;
mod design;
mod distributions;
mod error;
mod fits;
mod formula;
mod generate;
mod gpu;
mod groups;
mod input;
mod model;
mod moments;
mod options;
mod output;
mod parallel;
mod penalty;
mod permutation;
mod progress;
mod reference;
mod report;
mod robust;
mod solve;
mod solver;
mod spill;
mod tables;
mod vectors;
mod windows;

pub use arrow_array;
pub use batch::{Batch, Columns, Float, MAX_TERMS};
pub use error::{Error, Result};
pub use fits::{Fit, Fits, Route, Status};
pub use generate::Panel;
pub use gpu::{Adapter, AdapterChoice, Backend, Stages};
pub use input::Data;
pub use model::{Model, Output, Summary, columns_used, fit};
pub use nalgebra;
pub use options::{Bytes, DateOrder, Decimal, Options, Span, StandardErrors, Window};
pub use output::{Destination, Format, KEY_MARK};
pub use progress::Progress;
pub use solver::{Check, Device, Resident, Solver};
pub use tables::Table;
