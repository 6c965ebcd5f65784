//! What a report shows, gathered in bounded memory from tables of any length.
//!
//! Nothing here depends on where a table's batches end, so data that is fitted in parts gets the same page.

mod estimates;
mod histogram;
mod keep;
mod paths;
mod quality;
mod rows;
mod sample;
mod statistics;
mod unusable;

pub(crate) use estimates::Estimates;
pub(super) use estimates::Topic;
pub(super) use histogram::{Distribution, Histogram};
pub(super) use paths::Path;
pub(crate) use quality::Quality;
pub(super) use rows::{EstimateRow, ListedRow, PValueKind, RowName, spelled};
pub(crate) use sample::ExampleFit;
pub(super) use statistics::{Dot, FEW, TestCounts, TopicStatistics};
