//! Parquet and Arrow IPC. Only the columns that are used are decoded.

use std::{
    fs::File,
    io::{BufReader, Cursor, Read, Seek},
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::Arc,
};

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{DataType, Field, Schema, TimeUnit};
use bytes::Bytes;
use parquet::{
    arrow::{
        ProjectionMask,
        arrow_reader::{
            ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
        },
    },
    basic::{Encoding, Type},
    file::metadata::ColumnChunkMetaData,
};
use rayon::prelude::*;

use super::{Need, PIECE_ROWS, Piece, Sink};
use crate::base::{
    error::{Error, Result},
    parallel::pipeline,
};

/// Bytes that can be read at any place, by several threads.
pub(super) enum Seekable {
    File(PathBuf),
    Memory(Bytes),
}

/// Runs a decoder. Some kinds of damage make the Arrow crates panic.
pub(super) fn decode<T, E: ToString>(format: &str, run: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let why = match catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the decoder gave up".to_owned(),
    };
    Err(Error::Input(format!("cannot read it as {format}; is it cut off or damaged? ({why})")))
}

/// The reader's batches, with its failures as our errors.
fn guarded<'a>(
    format: &'a str,
    mut reader: impl RecordBatchReader + 'a,
) -> impl Iterator<Item = Result<RecordBatch>> + 'a {
    std::iter::from_fn(move || decode(format, || reader.next().transpose()).transpose())
}

pub(super) type Batches = Box<dyn RecordBatchReader + Send>;

pub(super) fn ipc_file(bytes: Seekable) -> Result<Batches> {
    fn open(reader: impl Read + Seek + Send + 'static) -> Result<Batches, arrow_schema::ArrowError> {
        Ok(Box::new(FileReader::try_new(reader, None)?))
    }
    decode("Arrow", || match bytes {
        Seekable::File(path) => open(BufReader::new(File::open(path)?)),
        Seekable::Memory(bytes) => open(Cursor::new(bytes)),
    })
}

pub(super) fn ipc_stream(reader: impl Read + Send + 'static) -> Result<Batches> {
    Ok(Box::new(decode("Arrow", || StreamReader::try_new(reader, None))?))
}

pub(super) fn scan_ipc(reader: Batches, needs: &[Need], sink: Sink<'_>) -> Result<()> {
    for batch in guarded("Arrow", reader) {
        let batch = batch?;
        let mut piece = Piece::of(&batch, needs);
        // All columns share one allocation, which the unused ones would keep alive.
        if needs.len() < batch.num_columns() {
            let all = arrow_array::UInt64Array::from_iter_values(0..piece.rows as u64);
            piece.columns = arrow_select::take::take_arrays(&piece.columns, &all, None)?;
        }
        sink(piece)?;
    }
    Ok(())
}

/// Row groups with more rows than this are decoded a piece at a time, so that memory stays bounded.
const LARGE_ROW_GROUP: i64 = 1 << 20;

/// Readers for one row group. Making one takes time for every column of the file, used or not.
const MOST_READERS: usize = 16;

pub(super) struct Parquet {
    bytes: Seekable,
    metadata: ArrowReaderMetadata,
}

impl Parquet {
    pub fn open(bytes: Seekable) -> Result<Self> {
        let metadata = decode("Parquet", || {
            let load = |options| match &bytes {
                Seekable::File(path) => ArrowReaderMetadata::load(&File::open(path)?, options),
                Seekable::Memory(bytes) => ArrowReaderMetadata::load(bytes, options),
            };
            // Some writers embed an Arrow schema that does not parse; Parquet's own types are enough.
            let options = ArrowReaderOptions::new();
            let plain = load(options.clone()).or_else(|_| load(options.with_skip_arrow_metadata(true)))?;
            let hinted = ArrowReaderOptions::new().with_schema(Arc::new(best_types(&plain)));
            ArrowReaderMetadata::try_new(Arc::clone(plain.metadata()), hinted)
                .or(Ok::<_, parquet::errors::ParquetError>(plain))
        })?;
        Ok(Self { bytes, metadata })
    }

    pub fn schema(&self) -> &Schema {
        self.metadata.schema()
    }

    /// Whether a column's dictionaries are the writer's. The reader makes any others as the values come.
    pub fn keeps_dictionary(&self, column: usize) -> bool {
        let leaves = self.metadata.parquet_schema();
        let mut own = (0..leaves.num_columns()).filter(|&leaf| leaves.get_column_root_idx(leaf) == column);
        own.all(|leaf| {
            let coded = |chunk: &ColumnChunkMetaData| match chunk.page_encoding_stats_mask() {
                Some(pages) => pages.encodings().all(is_dictionary),
                None => chunk.encodings().any(is_dictionary),
            };
            let mut chunks = self.metadata.metadata().row_groups().iter().map(|row_group| row_group.column(leaf));
            leaves.column(leaf).physical_type() == Type::BYTE_ARRAY && chunks.all(coded)
        })
    }

    fn reader(&self, row_group: usize, columns: &[usize]) -> Result<ParquetRecordBatchReader> {
        fn build(
            bytes: impl parquet::file::reader::ChunkReader + 'static,
            metadata: &ArrowReaderMetadata,
            row_group: usize,
            columns: &[usize],
        ) -> parquet::errors::Result<ParquetRecordBatchReader> {
            // Each batch reserves its full size, so they are made equal.
            let rows = metadata.metadata().row_group(row_group).num_rows().max(1) as usize;
            ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, metadata.clone())
                .with_projection(ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied()))
                .with_row_groups(vec![row_group])
                .with_batch_size(rows.div_ceil(rows.div_ceil(PIECE_ROWS)))
                .build()
        }
        decode("Parquet", || match &self.bytes {
            // Clones of one `File` would share its position.
            Seekable::File(path) => build(File::open(path)?, &self.metadata, row_group, columns),
            Seekable::Memory(bytes) => build(bytes.clone(), &self.metadata, row_group, columns),
        })
    }

    pub fn scan(self, needs: &[Need], frugal: bool, sink: Sink<'_>) -> Result<()> {
        let row_groups = self.metadata.metadata().row_groups();
        let mut used: Vec<usize> = needs.iter().map(|need| need.column).collect();
        used.sort_unstable();
        used.dedup();
        let shares: Vec<&[usize]> = used.chunks(used.len().div_ceil(MOST_READERS)).collect();
        let open = |row_group: usize, columns: &[usize]| {
            self.reader(row_group, columns).map(|reader| guarded("Parquet", reader))
        };
        // Joins one batch from each share, which a damaged file may leave uneven.
        let mut emit = |batches: Vec<RecordBatch>| {
            let (rows, columns) =
                (batches[0].num_rows(), batches.iter().flat_map(RecordBatch::columns).collect::<Vec<_>>());
            let even = columns.len() == used.len() && columns.iter().all(|column| column.len() == rows);
            decode("Parquet", || if even { Ok(()) } else { Err("its columns differ in length") })?;
            sink(Piece {
                rows,
                columns: needs
                    .iter()
                    .map(|need| Arc::clone(columns[used.partition_point(|&column| column < need.column)]))
                    .collect(),
            })
        };
        if frugal || row_groups.iter().any(|row_group| row_group.num_rows() > LARGE_ROW_GROUP) {
            for row_group in 0..row_groups.len() {
                let mut readers =
                    shares.par_iter().map(|columns| open(row_group, columns)).collect::<Result<Vec<_>>>()?;
                loop {
                    let next = readers
                        .par_iter_mut()
                        .with_max_len(1)
                        .filter_map(Iterator::next)
                        .collect::<Result<Vec<_>>>()?;
                    if next.is_empty() {
                        break;
                    }
                    emit(next)?;
                }
            }
            return Ok(());
        }
        let tasks = (0..row_groups.len()).flat_map(|row_group| shares.iter().map(move |columns| (row_group, columns)));
        let mut decoded = Vec::new();
        pipeline(
            tasks,
            |(row_group, columns)| open(row_group, columns)?.collect::<Result<Vec<_>>>(),
            |batches| {
                decoded.push(batches.into_iter());
                while decoded.len() == shares.len() {
                    match decoded.iter_mut().filter_map(Iterator::next).collect::<Vec<_>>() {
                        next if next.is_empty() => decoded.clear(),
                        next => emit(next)?,
                    }
                }
                Ok(())
            },
        )
    }
}

fn is_dictionary(encoding: Encoding) -> bool {
    matches!(encoding, Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY)
}

/// The file's schema with text kept in its dictionaries, so that each distinct key is hashed once,
/// and with Spark's INT96 times in microseconds, since nanoseconds wrap around after the year 2262.
fn best_types(metadata: &ArrowReaderMetadata) -> Schema {
    let (leaves, row_groups) = (metadata.parquet_schema(), metadata.metadata().row_groups());
    let mut fields: Vec<Field> = metadata.schema().fields().iter().map(|field| field.as_ref().clone()).collect();
    for leaf in 0..leaves.num_columns() {
        let field = &mut fields[leaves.get_column_root_idx(leaf)];
        // A writer gives up its dictionary when that grows large, and then stores whole strings.
        let all_coded = || {
            let mut chunks = row_groups.iter().map(|row_group| row_group.column(leaf));

            chunks.all(|chunk| {
                chunk.encodings().any(is_dictionary) && chunk.uncompressed_size() / 4 <= chunk.num_values()
            })
        };
        match field.data_type() {
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View if all_coded() => {
                field.set_data_type(DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into()));
            }
            DataType::LargeUtf8 | DataType::Utf8View => field.set_data_type(DataType::Utf8),
            DataType::Timestamp(_, zone) if leaves.column(leaf).physical_type() == Type::INT96 => {
                field.set_data_type(DataType::Timestamp(TimeUnit::Microsecond, zone.clone()));
            }
            _ => {}
        }
    }
    Schema::new_with_metadata(fields, metadata.schema().metadata().clone())
}
