//! What a report shows, gathered in bounded memory from tables of any length.
//!
//! Nothing here depends on where a table's batches end, so data that is fitted in parts gets the same page.

mod census;
mod estimates;
mod keep;
mod paths;
mod quality;
mod rows;
mod sample;
mod spread;
mod tally;

pub(crate) use estimates::Estimates;
pub(super) use estimates::Topic;
pub(super) use paths::Path;
pub(crate) use quality::Quality;
pub(super) use rows::{Figures, Kind, Listed, Name, spelled};
pub(crate) use sample::Sample;
pub(super) use spread::{Dot, FEW, Outcome, Spread};
pub(super) use tally::{Distribution, Tally};
