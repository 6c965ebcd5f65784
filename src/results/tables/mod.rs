//! The result tables, as Arrow batches that are made a chunk at a time.

mod average;
mod fitted;

mod builder;
mod line;
mod per_fit;
mod rows;
mod scoring;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
pub(crate) use average::Average;
pub(crate) use builder::floats;
pub(crate) use fitted::{KeptLines, Point, sample};
pub(crate) use line::Line;
pub(crate) use per_fit::{Entry, PerFit};
pub(crate) use rows::RowValues;
pub(crate) use scoring::{Nearby, RowStatus, Score};

use crate::base::error::Result;

/// A table of results. Each begins with the keys, then for windows the order column, then `target`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Table {
    /// A row for each fit and term: estimate, error, test and interval
    #[default]
    Coefficients,
    /// A row for each fit, with a column for each term's estimate
    Wide,
    /// A row for each fit: R squared, sigma, F, AIC and more
    Models,
    /// A row for each input row and target: fitted value, residual and status
    Rows,
    /// A row for each term: its mean over the groups, with Fama-MacBeth errors
    Average,
}

/// Some rows of a table.
pub(crate) struct Chunk {
    pub batch: RecordBatch,
    /// What each row is sorted by in the whole table: its group or, in `rows`, its input row.
    pub ranks: Vec<usize>,
}

/// Makes one chunk of a table, on any thread.
pub(crate) type Maker<'a> = Box<dyn FnOnce() -> Result<Chunk> + Send + 'a>;

/// A table's chunks, in order.
pub(crate) struct Chunks<'a> {
    pub schema: SchemaRef,
    pub jobs: Box<dyn Iterator<Item = Maker<'a>> + Send + 'a>,
}

impl<'a> Chunks<'a> {
    /// The chunks that `make` gives for each of `items`, and whose schema it gives for `nothing`.
    pub fn new<T: Send + 'a>(
        nothing: T,
        items: impl Iterator<Item = T> + Send + 'a,
        make: &'a (impl Fn(T) -> Result<Chunk> + Sync),
    ) -> Result<Self> {
        let jobs = items.map(move |item| Box::new(move || make(item)) as Maker<'a>);
        Ok(Self { schema: make(nothing)?.batch.schema(), jobs: Box::new(jobs) })
    }

    /// A table of one chunk.
    pub fn whole(batch: RecordBatch) -> Self {
        let schema = batch.schema();
        Self {
            schema,
            jobs: Box::new(std::iter::once(Box::new(|| Ok(Chunk { batch, ranks: Vec::new() })) as Maker<'a>)),
        }
    }
}

/// Takes a table's chunks.
pub(crate) type Consumer<'a> = &'a mut (dyn FnMut(Chunks<'_>) -> Result<()> + Send);

/// Cells in a chunk: enough for a Parquet row group, few enough to stay near the cache.
pub(crate) const CHUNK_CELLS: usize = 1 << 18;
