//! Parquet, with each batch encoded as a row group on a thread of its own.

use std::{io::Write, sync::Arc};

use arrow_array::RecordBatch;
use arrow_schema::{DataType, SchemaRef};
use parquet::{
    arrow::{
        ArrowWriter,
        arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves},
    },
    basic::Compression,
    errors::ParquetError,
    file::{
        properties::{EnabledStatistics, WriterProperties},
        writer::SerializedFileWriter,
    },
    schema::types::ColumnPath,
};

use crate::base::{
    error::{Error, Result},
    memory::Limit,
};

/// The bytes of metadata that a writer holds, until it is closed, for each column of each row group.
const CHUNK_BYTES: usize = 1500;

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::External(inner) => match inner.downcast::<std::io::Error>() {
                Ok(error) => Self::Output(*error),
                Err(other) => Self::Input(other.to_string()),
            },
            other => Self::Input(other.to_string()),
        }
    }
}

/// The footer will say that the file was `created_by` this.
pub(crate) fn open<W: Write + Send>(
    out: W,
    schema: &SchemaRef,
    created_by: &str,
) -> Result<(SerializedFileWriter<W>, ArrowRowGroupWriterFactory)> {
    let mut properties = WriterProperties::builder()
        .set_created_by(created_by.to_owned())
        .set_compression(Compression::SNAPPY)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_write_batch_size(8192);
    for field in schema.fields().iter().filter(|field| !field.metadata().contains_key(super::KEY_MARK)) {
        let (path, data_type) = match field.data_type() {
            DataType::List(item) => {
                (vec![field.name().clone(), "list".to_owned(), item.name().clone()], item.data_type())
            }
            own => (vec![field.name().clone()], own),
        };
        let path = || ColumnPath::new(path.clone());
        // Only keys are sorted, so only their ranges help a reader to skip anything.
        properties = properties.set_column_statistics_enabled(path(), EnabledStatistics::None);
        if *data_type == DataType::Float64 {
            // Dictionaries and compression gain nothing on floating-point estimates.
            properties = properties
                .set_column_dictionary_enabled(path(), false)
                .set_column_compression(path(), Compression::UNCOMPRESSED);
        }
    }
    Ok(ArrowWriter::try_new(out, Arc::clone(schema), Some(properties.build()))?.into_serialized_writer()?)
}

pub(crate) fn encode(factory: &ArrowRowGroupWriterFactory, batch: &RecordBatch) -> Result<Vec<ArrowColumnChunk>> {
    // The row group's number matters only to encryption.
    let writers = factory.create_column_writers(0)?;
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).zip(writers);
    columns
        .map(|((field, column), mut writer)| {
            compute_leaves(field, column)?.iter().try_for_each(|leaf| writer.write(leaf))?;
            Ok(writer.close()?)
        })
        .collect()
}

pub(crate) fn append<W: Write + Send>(
    file: &mut SerializedFileWriter<W>,
    columns: Vec<ArrowColumnChunk>,
    limit: &Limit,
) -> Result<()> {
    let footer = CHUNK_BYTES * columns.len() * file.flushed_row_groups().len();
    limit.require(footer, || "the footer of so large a Parquet file; CSV and Arrow have no such cost".to_owned())?;
    let mut row_group = file.next_row_group()?;
    columns.into_iter().try_for_each(|column| column.append_to_row_group(&mut row_group))?;
    row_group.close()?;
    Ok(())
}
