//! Reads the columns that a fit uses, from files or from Arrow batches.

mod columnar;
mod file;
mod frame;
mod hints;
mod marks;
mod paths;
mod reading;
mod scan;
mod text;
mod types;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::SchemaRef;
pub(crate) use columnar::decode;
pub(crate) use frame::{ChunkedColumns, PIECE_ROWS, join};
pub(crate) use marks::Marks;
pub(crate) use reading::{Conventions, Reading};
pub use reading::{DateOrder, Decimal};
use scan::Findings;
pub(crate) use scan::{InferredConventions, Input};
pub(crate) use text::cells;
pub(crate) use types::{NANOS_PER_DAY, is_bytes, unify, units_per_day, value_type, with_nans};

use crate::base::{
    error::{Error, Result},
    text::printable,
};

/// A table to fit: Arrow batches, or a path.
///
/// A path is a CSV, TSV, Parquet or Arrow IPC file, perhaps packed with gzip or zstd; a folder or
/// glob of them; or `-` for standard input.
#[derive(Clone, Debug)]
pub enum Data {
    /// A file, folder or glob.
    Path(PathBuf),
    /// Batches that share a schema. They are not copied.
    Batches(SchemaRef, Vec<RecordBatch>),
}

/// Each file, with its length and the time of its last change.
pub(crate) type Stamp = Vec<(PathBuf, Option<(u64, std::time::SystemTime)>)>;

impl Data {
    /// How an error message names this data when it is used for prediction.
    pub(crate) fn subject(&self) -> String {
        match self {
            Self::Path(path) => subject(path),
            Self::Batches(..) => "the new data".to_owned(),
        }
    }

    /// Whether it is in memory already.
    pub(crate) fn is_held(&self) -> bool {
        matches!(self, Self::Batches(..))
    }

    /// Whether it can be read more than once.
    pub(crate) fn is_rereadable(&self) -> bool {
        self.files().is_ok_and(|files| files.iter().all(|file| file.is_file() && file != Path::new("-")))
    }

    /// The size and modification time of each file, by which a change is detected.
    pub(crate) fn stamp(&self) -> Stamp {
        let stamp = |file: &Path| file.metadata().and_then(|about| Ok((about.len(), about.modified()?))).ok();
        self.files().unwrap_or_default().into_iter().map(|file| (file.clone(), stamp(&file))).collect()
    }

    /// The files that would be read.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        match self {
            Self::Path(path) => {
                Ok(paths::members(path).map_err(in_file(path))?.into_iter().map(|member| member.path).collect())
            }
            Self::Batches(..) => Ok(Vec::new()),
        }
    }
}

impl From<RecordBatch> for Data {
    fn from(batch: RecordBatch) -> Self {
        Self::Batches(batch.schema(), vec![batch])
    }
}

impl From<&RecordBatch> for Data {
    fn from(batch: &RecordBatch) -> Self {
        batch.clone().into()
    }
}

impl From<Vec<RecordBatch>> for Data {
    fn from(batches: Vec<RecordBatch>) -> Self {
        Self::Batches(
            batches.first().map_or_else(|| arrow_schema::Schema::empty().into(), RecordBatch::schema),
            batches,
        )
    }
}

impl From<&Path> for Data {
    fn from(path: &Path) -> Self {
        Self::Path(path.to_owned())
    }
}

impl From<&str> for Data {
    fn from(path: &str) -> Self {
        Self::Path(path.into())
    }
}

/// What a column is used for, which decides how text is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// Text stays as typed.
    Key,
    /// Text stays as typed, and the cells count when the file's decimal mark and date order are inferred.
    Order,
    /// Like a key, in a column that may turn out to be unused: text that is not UTF-8 is no fault.
    Annotation,
    /// Text stays as typed, but may be missing.
    Label,
    /// Text becomes numbers, dates or truth values if that is what it is.
    Value,
    /// It is read as an order is, and each date is then replaced by one of its parts.
    Date(DatePart),
}

/// A number that a date has, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum DatePart {
    Year,
    Quarter,
    Month,
    /// Monday is 1.
    Weekday,
    /// The day of the year.
    Yday,
}

impl DatePart {
    pub const ALL: [Self; 5] = [Self::Year, Self::Quarter, Self::Month, Self::Weekday, Self::Yday];

    /// Its function in a formula.
    pub fn name(self) -> &'static str {
        ["year", "quarter", "month", "weekday", "yday"][self as usize]
    }
}

impl Role {
    /// Whether a mark such as `NA` stays text.
    fn keeps_marks(self) -> bool {
        matches!(self, Self::Key | Self::Order | Self::Annotation)
    }
}

/// What a column's source declares about its values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ColumnKind {
    #[default]
    Typed,
    /// Text from a text file or a folder's name, which may stand for numbers or dates.
    Untyped,
    /// Its dictionary lists its labels in the order that their owner wants.
    Listed,
    /// Like `Listed`, and the order is meaningful, as in an ordered factor.
    Ordered,
}

impl ColumnKind {
    pub fn is_declared(self) -> bool {
        matches!(self, Self::Listed | Self::Ordered)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Need {
    pub column: usize,
    pub role: Role,
}

/// Some rows, with an array for each need. A column that is all missing may have the null type.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub rows: usize,
    pub columns: Vec<ArrayRef>,
}

impl Piece {
    pub fn slice(&self, rows: std::ops::Range<usize>) -> Self {
        if rows.len() == self.rows {
            return self.clone();
        }
        Self {
            rows: rows.len(),
            columns: self.columns.iter().map(|column| column.slice(rows.start, rows.len())).collect(),
        }
    }

    /// At least one piece, each of at most so many rows.
    pub fn slices(&self, rows: usize) -> impl Iterator<Item = Self> {
        crate::numeric::batch::segments(0..self.rows, rows).map(|rows| self.slice(rows))
    }

    fn of(batch: &RecordBatch, needs: &[Need]) -> Self {
        Self {
            rows: batch.num_rows(),
            columns: needs.iter().map(|need| Arc::clone(batch.column(need.column))).collect(),
        }
    }
}

/// Takes a table's pieces in order.
pub(crate) type PieceSink<'a> = &'a mut (dyn FnMut(Piece) -> Result<()> + Send);

/// Puts the file's name before a message about its content.
pub(crate) fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |why| why.about(subject(path))
}

fn subject(path: &Path) -> String {
    if path == Path::new("-") { "standard input".to_owned() } else { printable(&path.to_string_lossy(), 1000) }
}
