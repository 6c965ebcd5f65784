//! Reads the columns that a fit uses, from files or from Arrow batches.

mod columnar;
mod file;
mod frame;
mod paths;
mod reading;
pub(crate) mod text;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use arrow_schema::SchemaRef;
use file::File;
pub(crate) use frame::{Frame, PIECE_ROWS, join, value_type};
use paths::Member;
pub(crate) use reading::Reading;
pub use reading::{DateOrder, Decimal};

use crate::{
    base::{
        error::{Error, Result, refuse},
        text::quote,
    },
    data::formula::Names,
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

impl Data {
    /// What to put before a message about it.
    pub(crate) fn prefix(&self) -> String {
        match self {
            Self::Path(path) => within(path)(Error::Input(String::new())).to_string(),
            Self::Batches(..) => "the new data: ".to_owned(),
        }
    }

    /// Whether it can be read more than once.
    pub(crate) fn is_rereadable(&self) -> bool {
        self.files().is_ok_and(|files| files.iter().all(|file| file.is_file() && file != Path::new("-")))
    }

    /// The files that would be read.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        match self {
            Self::Path(path) => {
                Ok(paths::members(path).map_err(within(path))?.into_iter().map(|member| member.path).collect())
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
    /// Text stays text, but may be missing.
    Label,
    /// Text becomes numbers, dates or truth values if that is what it is.
    Value,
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
pub(crate) type Sink<'a> = &'a mut (dyn FnMut(Piece) -> Result<()> + Send);

/// A table whose columns are known, and whose rows are still to be read.
pub(crate) struct Input {
    pub names: Vec<String>,
    /// The columns from this one on were text with no types: a text file's, or partition folders'.
    untyped_from: usize,
    source: Source,
}

enum Source {
    Batches(SchemaRef, Vec<RecordBatch>),
    Files { path: PathBuf, first: Box<File>, members: Vec<Member>, reading: Box<Reading> },
}

/// Puts the file's name before a message about its content.
fn within(path: &Path) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Input(why) if path == Path::new("-") => Error::Input(format!("standard input: {why}")),
        Error::Input(why) => {
            Error::Input(format!("{}: {why}", crate::base::text::printable(&path.to_string_lossy(), 1000)))
        }
        other => other,
    }
}

impl Input {
    /// `wanted` are names that a text file's header is likely to hold.
    pub fn open(data: Data, wanted: &[&str], reading: &Reading) -> Result<Self> {
        match data {
            Data::Batches(schema, batches) => {
                let same = |batch: &RecordBatch| file::names(&batch.schema()) == file::names(&schema);
                if !batches.iter().all(|batch| Arc::ptr_eq(batch.schema_ref(), &schema) || same(batch)) {
                    refuse!("the batches do not all have the same columns");
                }
                Ok(Self {
                    names: file::names(&schema),
                    untyped_from: usize::MAX,
                    source: Source::Batches(schema, batches),
                })
            }
            Data::Path(path) => {
                let members = paths::members(&path).map_err(within(&path))?;
                let first = File::open(&members[0].path, wanted, reading).map_err(within(&members[0].path))?;
                let mut names = first.names();
                let untyped_from = if let File::Text(_) = first { 0 } else { names.len() };
                for (key, _) in &members[0].partitions {
                    if !names.contains(key) {
                        names.push(key.clone());
                    }
                }
                Ok(Self {
                    names,
                    untyped_from,
                    source: Source::Files { path, first: first.into(), members, reading: reading.clone().into() },
                })
            }
        }
    }

    /// A table without rows.
    pub fn of_names(names: &[String]) -> Self {
        Self {
            names: names.to_vec(),
            untyped_from: usize::MAX,
            source: Source::Batches(arrow_schema::Schema::empty().into(), Vec::new()),
        }
    }

    /// Whether a column's text may stand for numbers or dates.
    pub fn is_untyped(&self, column: usize) -> bool {
        column >= self.untyped_from
    }

    /// Hands the table to `sink`, in at least one piece.
    pub fn scan(self, needs: &[Need], sink: Sink<'_>) -> Result<()> {
        let (path, first, members, reading) = match self.source {
            Source::Files { path, first, members, reading } => (path, first, members, reading),
            Source::Batches(schema, batches) => {
                let empty = batches.is_empty().then(|| RecordBatch::new_empty(schema));
                return batches.iter().chain(&empty).try_for_each(|batch| sink(Piece::of(batch, needs)));
            }
        };
        let wanted: Vec<&str> = needs.iter().map(|need| self.names[need.column].as_str()).collect();
        let (mut first, mut rows) = (Some(*first), 0);
        for member in &members {
            let file = first.take().map_or_else(|| File::open(&member.path, &wanted, &reading), Ok);
            // Only the file's own faults are named after it.
            let mut sunk = Ok(());
            let scanned = file.and_then(|file| {
                scan_member(file, member, &wanted, needs, reading.memory.is_some(), &mut |piece| {
                    rows += piece.rows;
                    sunk = sink(piece);
                    if sunk.is_ok() { Ok(()) } else { Err(Error::Input(String::new())) }
                })
            });
            sunk?;
            scanned.map_err(within(&member.path))?;
        }
        if rows == 0 {
            return Err(within(&path)(Error::Input("it has a header but no rows".to_owned())));
        }
        Ok(())
    }
}

/// Scans the columns called `wanted`, wherever this file has them, or takes them from its folders.
fn scan_member(
    file: File,
    member: &Member,
    wanted: &[&str],
    needs: &[Need],
    frugal: bool,
    sink: Sink<'_>,
) -> Result<()> {
    let names = file.names();
    let names = Names::new(&names);
    let (mut own, mut constants) = (Vec::new(), Vec::new());
    for (name, need) in wanted.iter().zip(needs) {
        match (names.find(name), member.partitions.iter().rfind(|(key, _)| key == name)) {
            (Ok(column), None) => own.push(Need { column, ..*need }),
            (Ok(column), _) if names.all[column] == *name => own.push(Need { column, ..*need }),
            (_, Some((key, value))) => {
                let cell = text::single_cell(value.as_deref().unwrap_or_default(), need.role);
                let cell = cell.map_err(|why| Error::Input(format!("folder {}: {why}", quote(key))))?;
                constants.push((own.len() + constants.len(), cell));
            }
            (Err(why), None) => refuse!("{why}"),
        }
    }
    if own.is_empty() {
        refuse!("none of its own columns is used");
    }
    file.scan(&own, frugal, &mut |mut piece| {
        for (at, cell) in &constants {
            piece.columns.insert(*at, arrow_select::take::take(cell, &UInt32Array::from_value(0, piece.rows), None)?);
        }
        sink(piece)
    })
}
