//! One page that sums up a model. It has no scripts, and loads nothing.
//!
//! It reads only tables, never a model. `aggregate` summarises the result tables in bounded memory, `page` writes the
//! text, and `draw` has the charts and the number formats.

mod aggregate;
mod draw;
mod page;

pub(crate) use aggregate::{Estimates, ExampleFit, Quality};

use arrow_array::RecordBatch;

use crate::{data::input::Conventions, results::summary::Summary};

/// The facts about a model that its tables do not contain.
pub(crate) struct About {
    pub formula: String,
    /// How it was fitted, as pairs of a heading and a description.
    pub method: Vec<(&'static str, String)>,
    /// The names of the keys, and for windows of the order.
    pub keys: Vec<String>,
    pub time: Option<String>,
    /// How times are read that are held as text.
    pub conventions: Conventions,
    pub targets: usize,
    pub is_scan: bool,
    pub has_errors: bool,
    /// Whether fits without residuals get errors from the others.
    pub is_moderated: bool,
    /// The confidence level of the intervals. A test is significant if its p-value is at most 1 - `level`.
    pub level: f64,
    /// The tables list only the rows with a p-value up to this.
    pub max_p: Option<f64>,
}

/// All that the page shows.
pub(crate) struct Report<'a> {
    pub about: &'a About,
    pub summary: Summary,
    pub coefficients: Estimates<'a>,
    pub tests: Option<Estimates<'a>>,
    /// The table `average`, if the options are about it.
    pub average: Option<RecordBatch>,
    pub quality: Quality,
    /// `None` if the rows that were fitted are not at hand.
    pub samples: Option<Vec<ExampleFit>>,
}
