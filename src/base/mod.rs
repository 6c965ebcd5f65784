//! What every layer needs: errors, progress, memory, threads, vectors, distributions and text for messages.

pub(crate) mod critical_values;
pub(crate) mod distributions;
pub(crate) mod elementary;
pub(crate) mod error;
pub(crate) mod gamma;
pub(crate) mod lanes;
pub(crate) mod memory;
pub(crate) mod message;
pub(crate) mod parallel;
pub(crate) mod progress;
pub(crate) mod text;
pub(crate) mod vectors;
