//! What is made of a block's moments and small solves: one file or folder for each kind of model.

pub(crate) mod penalty;
