//! Slices in, [`Fits`](fits::Fits) out. This layer knows no Arrow, file or formula.
//!
//! Its parts import in one direction, in the order that `docs/architecture.md` lists.

pub(crate) mod batch;
pub(crate) mod device;
pub(crate) mod drivers;
pub(crate) mod estimators;
pub(crate) mod expression;
pub(crate) mod fits;
pub(crate) mod inference;
pub(crate) mod linalg;
pub(crate) mod moments;
pub(crate) mod projection;
pub(crate) mod reference;
pub(crate) mod spec;
