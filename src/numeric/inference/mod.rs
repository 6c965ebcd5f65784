//! Errors and tests beyond the classical ones.

pub(crate) mod permutation;
pub(crate) mod robust;
