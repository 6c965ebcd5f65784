//! The result tables, as Arrow batches that are made a chunk at a time.

mod adjusted;
mod average;
mod builder;
mod collinear;
mod columns;
mod covariance;
mod curve_rows;
mod fitted;
mod hypotheses;
mod models;
mod overall;
mod per_fit;
mod pooled;
mod random;
mod rows;
mod scan;
mod score;
mod scoring;
mod series;

use crate::{
    base::{error::Result, parallel::pipeline},
    numeric::{
        fits::Declaration,
        inference::adjust::Adjust,
        spec::{Depth, Spec},
    },
};
use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
pub(crate) use builder::{TableBuilder, floats, read, read_floats, read_words};
pub(crate) use collinear::{Collinear, Dependent};
pub(crate) use fitted::{FittedPoint, SolvedDesign, points};
pub(crate) use overall::Overall;
pub(crate) use per_fit::{Entry, PerFit};
pub(crate) use random::pairs;
pub(crate) use rows::RowValues;
pub(crate) use scan::{Families, ScanTable};
pub(crate) use score::{RowRequest, RowStatus};
pub(crate) use scoring::RowScorer;
use series::AllSeries;

/// A table of results. Each begins with the keys, then for windows the order column, then `target`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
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
    /// A row for each fit and hypothesis: estimate, error, test and interval
    Tests,
    /// A row for each fit and pair of terms: the covariance of their estimates
    Covariance,
    /// A row for each fit: the root mean square and the mean size of its residuals
    Scores,
    /// A row for each fit of a mixed model and pair of its random effects: their covariance
    Variances,
    /// A row for each fit of a mixed model, level and random effect: its estimate and error
    Random,
    /// The rows of a saved model
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", value(skip))]
    Records,
    /// `coefficients`, with what another process needs to average or pool them
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", value(skip))]
    Series,
    /// `wide`, with the input row at which each window ends
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", value(skip))]
    WideByRow,
}

impl Table {
    /// Whether it is made from the fitted values of rows.
    pub(crate) fn reads_rows(self) -> bool {
        matches!(self, Self::Rows | Self::Scores)
    }

    pub(crate) fn is_wide(self) -> bool {
        matches!(self, Self::Wide | Self::WideByRow)
    }
}

/// What the band around a fitted value holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Interval {
    /// The target's mean
    Confidence,
    /// A new value of the target, with weight 1
    Prediction,
}

/// The options that decide what the tables show. None of them changes a fit.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reporting {
    /// The confidence level of the intervals.
    pub level: f64,
    /// For Newey-West errors over the groups, in the table `average`.
    pub lags: Option<usize>,
    pub hypotheses: Vec<String>,
    pub adjust: Option<Adjust>,
    pub max_p: Option<f64>,
    pub pool: bool,
    pub exponentiate: bool,
    pub interval: Option<Interval>,
    pub diagnostics: bool,
    /// The columns of new data that its predictions keep.
    pub keep: Vec<String>,
    /// The estimator's, which lists its columns.
    pub declaration: Declaration,
    /// How the fits were made.
    pub spec: Spec,
    /// The table is one part of a larger one, so the columns that depend on all fits are left empty.
    pub partial: bool,
    /// A scan lists each row's `family`: its term, with `each(...)` in place of the candidate.
    pub families: bool,
}

impl Reporting {
    /// The detail that each fit must keep for `table` to be made.
    pub fn depth(&self, table: Table) -> Depth {
        match table {
            Table::Tests | Table::Covariance | Table::Records => Depth::Covariance,
            Table::Rows if self.interval.is_some() || self.diagnostics => Depth::Covariance,
            Table::Rows | Table::Scores | Table::Random => Depth::Line,
            _ => Depth::Estimates,
        }
    }
}

/// Some rows of a table.
pub(crate) struct Chunk {
    pub batch: RecordBatch,
    /// What each row is sorted by in the whole table: its group or, in `rows`, its input row.
    pub ranks: Vec<usize>,
}

/// Makes one chunk of a table, on any thread.
pub(crate) type ChunkJob<'a> = Box<dyn FnOnce() -> Result<Chunk> + Send + 'a>;

/// A table's chunks, in order.
pub(crate) struct Chunks<'a> {
    pub schema: SchemaRef,
    pub jobs: Box<dyn Iterator<Item = ChunkJob<'a>> + Send + 'a>,
}

impl<'a> Chunks<'a> {
    /// One chunk for each of `items`, made by `make`. The schema is that of `make(nothing)`.
    pub fn new<T: Send + 'a>(
        nothing: T,
        items: impl Iterator<Item = T> + Send + 'a,
        make: &'a (impl Fn(T) -> Result<Chunk> + Sync),
    ) -> Result<Self> {
        let jobs = items.map(move |item| Box::new(move || make(item)) as ChunkJob<'a>);
        Ok(Self { schema: make(nothing)?.batch.schema(), jobs: Box::new(jobs) })
    }

    /// The same table with each batch changed.
    pub fn map<'b>(self, change: &'b (impl Fn(RecordBatch) -> Result<RecordBatch> + Sync)) -> Result<Chunks<'b>>
    where
        'a: 'b,
    {
        let changed = move |job: ChunkJob<'a>| {
            Box::new(move || job().and_then(|Chunk { batch, ranks }| Ok(Chunk { batch: change(batch)?, ranks })))
                as ChunkJob<'b>
        };
        Ok(Chunks {
            schema: change(RecordBatch::new_empty(self.schema))?.schema(),
            jobs: Box::new(self.jobs.map(changed)),
        })
    }

    /// All its batches, of which there is at least one.
    pub fn collect(self) -> Result<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        pipeline(
            self.jobs,
            |job| job(),
            |chunk| {
                batches.push(chunk.batch);
                Ok(())
            },
        )?;
        batches.extend(batches.is_empty().then(|| RecordBatch::new_empty(self.schema)));
        Ok(batches)
    }

    /// A table whose batches are made already, and in order.
    pub fn of(schema: SchemaRef, batches: impl Iterator<Item = Result<RecordBatch>> + Send + 'a) -> Self {
        let jobs = batches.map(|batch| Box::new(|| Ok(Chunk { batch: batch?, ranks: Vec::new() })) as ChunkJob<'a>);
        Self { schema, jobs: Box::new(jobs) }
    }
}

/// Takes a table's chunks.
pub(crate) type Consumer<'a> = &'a mut (dyn FnMut(Chunks<'_>) -> Result<()> + Send);

/// Cells in a chunk: enough for a Parquet row group, few enough to stay near the cache.
pub(crate) const CHUNK_CELLS: usize = 1 << 18;
