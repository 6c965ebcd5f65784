//! Fixed effects: the weighted projection on the dummies of some categories, without ever forming those.
//!
//! By the theorem of Frisch, Waugh and Lovell, a model's slopes are those between the residuals of this projection.

mod absorb;
mod effect;
mod laplacian;
mod rank;
mod schur;
mod uninformative;
mod weights;

pub(crate) use absorb::{AbsorbedColumn, Projection};
pub(crate) use effect::{Components, Effect};
pub(crate) use rank::rank;
pub(crate) use uninformative::{Uninformative, effects_of};
pub(crate) use weights::RowWeights;
