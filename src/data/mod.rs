//! From a table and a formula to batches for the numeric core.

pub(crate) mod design;
pub(crate) mod formula;
pub(crate) mod groups;
pub(crate) mod hypothesis;
pub(crate) mod input;
pub(crate) mod labels;
pub(crate) mod sizes;
pub(crate) mod store;
