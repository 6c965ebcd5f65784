//! Thousands to millions of independent regressions in one call, on any GPU or none.
//!
//! There are two ways in:
//!
//! - [`fit`] takes a table (Arrow batches or a file), a formula and [`Options`], and returns a
//!   [`Model`]. That makes each [`Table`] of results, [predicts](Model::predict), [saves](Model::save) itself and
//!   draws a [report](Model::report).
//! - A [`Solver`] takes a [`Batch`] of plain slices or nalgebra matrices and a [`Spec`], and returns [`Fits`],
//!   or [`DetailedFits`] with covariances, residuals and predictions.
//!
//! Both fit least squares with [robust errors](Errors), [absorbed effects](Batch::absorbing) or
//! [instruments](Batch::instrumenting); [generalised linear models](Glm); [penalties](Penalty); and
//! [M-estimates](Loss) and [quantiles](Spec::quantile). Tables also have rolling windows, scans of many candidates,
//! hypotheses, permutation tests and pooling, and may be larger than memory.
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
//! [`MAX_TERMS`] dense terms; it is no tool for one sparse problem with millions of them, unless those are
//! effects that can be absorbed.
//!
//! The cargo feature `cli`, which is on by default, builds the command. The feature `internals` adds what only the Python
//! package, the benchmarks and the tests need, and its items may change in any release.

#![cfg_attr(
    not(feature = "internals"),
    allow(dead_code, unused_imports, reason = "some private code serves only the items of that feature")
)]

mod base;
#[cfg(feature = "cli")]
pub mod cli;
mod data;
mod model;
mod numeric;
mod results;

pub use arrow_array;
#[cfg(feature = "internals")]
pub use base::vectors::use_vectors_of;
pub use base::{
    error::{Error, Result},
    progress::Progress,
};
pub use data::{
    design::Matrix,
    input::{Data, DateOrder, Decimal},
};
pub use model::{
    Model, Output, columns_used, fit,
    generate::Panel,
    options::{Bytes, Folding, Options, Span, StandardErrors, StartValue, Step, Strength, Window},
};
pub use nalgebra;
#[cfg(feature = "internals")]
pub use numeric::linalg::cholesky::factorise_in_lanes;
pub use numeric::{
    batch::{Batch, Columns, Float, MAX_TERMS},
    device::{
        Device,
        gpu::{Adapter, AdapterChoice, Backend, Stages},
    },
    drivers::{Check, DetailedFits, Resident, Solver},
    fits::{Fit, Fits, Inference, Route, Status},
    inference::adjust::Adjust,
    spec::{Curve, Errors, Family, Folds, Glm, Link, Loss, Mixed, Penalty, Spec},
};
#[cfg(feature = "internals")]
pub use results::output::KEY_MARK;
pub use results::{
    output::{Destination, Format},
    summary::Summary,
    tables::{Interval, Table},
};
