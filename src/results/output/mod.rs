//! Writes tables as they are made, encoding them on all threads.

mod file;
pub(super) mod parquet;
mod system;
mod terminal;
mod text;

use std::{io::Write, path::Path, sync::Arc};

use ::parquet::{
    arrow::arrow_writer::ArrowRowGroupWriterFactory,
    file::{properties::DEFAULT_CREATED_BY, writer::SerializedFileWriter},
};
use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
pub use file::Destination;
#[cfg(feature = "cli")]
pub(crate) use file::NamedWriter;
use terminal::Preview;
#[cfg(feature = "cli")]
pub(crate) use terminal::aligned;

use crate::base::{error::Result, memory::Limit, parallel::pipeline};

/// The field metadata that marks a key or order column, and holds its name in the input.
pub const KEY_MARK: &str = "manyfit.key";

/// How a table is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Format {
    /// Aligned, rounded, and shortened when long
    Table,
    /// Comma-separated, with every digit
    Csv,
    /// An array with an object for each row
    Json,
    /// Apache Parquet
    Parquet,
    /// The Arrow IPC file format, also known as Feather
    Arrow,
}

impl Format {
    /// The format that a file's ending stands for.
    pub fn of_path(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_lowercase().as_str() {
            "csv" => Some(Self::Csv),
            "json" => Some(Self::Json),
            "parquet" | "pq" => Some(Self::Parquet),
            "arrow" | "feather" | "ipc" => Some(Self::Arrow),
            _ => None,
        }
    }
}

/// Writes one table.
pub(crate) enum Writer<W: Write + Send> {
    Table(W, Preview),
    Csv(W),
    /// JSON, and whether a row has been written yet.
    Json(W, bool),
    Parquet(Box<SerializedFileWriter<W>>, ArrowRowGroupWriterFactory),
    Arrow(Box<arrow_ipc::writer::FileWriter<W>>),
}

impl<W: Write + Send> Writer<W> {
    pub fn new(format: Format, schema: &SchemaRef, mut out: W) -> Result<Self> {
        Ok(match format {
            Format::Table => Self::Table(out, Preview::new(Arc::clone(schema))),
            Format::Csv => out.write_all(&text::csv_header(schema)).map(|()| Self::Csv(out))?,
            Format::Json => out.write_all(b"[").map(|()| Self::Json(out, false))?,
            Format::Parquet => parquet::open(out, schema, DEFAULT_CREATED_BY)
                .map(|(file, factory)| Self::Parquet(file.into(), factory))?,
            Format::Arrow => Self::Arrow(arrow_ipc::writer::FileWriter::try_new(out, schema)?.into()),
        })
    }

    /// Appends the batch that `make` gives for each item.
    pub fn write<A: Send>(
        &mut self,
        items: impl Iterator<Item = A> + Send,
        make: impl Fn(A) -> Result<RecordBatch> + Sync,
        limit: &Limit,
    ) -> Result<()> {
        match self {
            Self::Table(_, preview) => pipeline(items, make, |batch| preview.add(&batch)),
            Self::Csv(out) => pipeline(items, |item| text::csv_rows(&make(item)?), |rows| Ok(out.write_all(&rows)?)),
            Self::Json(out, started) => pipeline(
                items,
                |item| text::json_rows(&make(item)?),
                |rows| {
                    let first_comma = !rows.is_empty() && !std::mem::replace(started, true);
                    Ok(out.write_all(&rows[usize::from(first_comma)..])?)
                },
            ),
            Self::Parquet(file, factory) => pipeline(
                items,
                |item| parquet::encode(factory, &make(item)?),
                |columns| parquet::append(file, columns, limit),
            ),
            Self::Arrow(file) => pipeline(items, make, |batch| Ok(file.write(&batch)?)),
        }
    }

    pub fn finish(self) -> Result<()> {
        let mut out = match self {
            Self::Table(mut out, preview) => out.write_all(preview.render().as_bytes()).map(|()| out)?,
            Self::Csv(out) => out,
            Self::Json(mut out, _) => out.write_all(b"\n]\n").map(|()| out)?,
            // `into_inner` would turn a failed write into text.
            Self::Parquet(mut file, _) => return Ok(file.finish().map(drop)?),
            Self::Arrow(file) => file.into_inner()?,
        };
        Ok(out.flush()?)
    }
}
