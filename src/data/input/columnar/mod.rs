//! Parquet and Arrow IPC. Only the columns that are used are decoded.

mod ipc;
mod slices;

use std::{
    fs::File,
    io::{BufReader, Read},
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::Arc,
};

use arrow_array::{ArrayRef, RecordBatch, RecordBatchReader};
use arrow_schema::{DataType, Field, Schema, TimeUnit};
use bytes::Bytes;
pub(super) use ipc::Ipc;
use parquet::{
    arrow::{
        ProjectionMask,
        arrow_reader::{
            ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
        },
    },
    basic::{Encoding, Type},
    column::page::PageReader,
    errors::ParquetError,
    file::{
        metadata::ColumnChunkMetaData,
        reader::{ChunkReader, Length},
        serialized_reader::SerializedPageReader,
    },
};

use super::{Need, PIECE_ROWS, Piece, PieceSink};
use crate::{
    base::{
        error::{Error, Result},
        memory::{Limit, SPARE},
        parallel::{items_held, pipeline, spread},
    },
    data::store::{Store, StoredSchema, Tape},
};

/// Bytes that can be read at any place, by several threads.
pub(super) enum Seekable {
    File(PathBuf),
    Stored(Copied),
}

/// A seekable copy of a pipe or of a decompressed file.
#[derive(Clone)]
pub(super) struct Copied {
    pub store: Arc<Store>,
    pub bytes: usize,
}

impl Length for Copied {
    fn len(&self) -> u64 {
        self.bytes as u64
    }
}

impl ChunkReader for Copied {
    type T = BufReader<Tape>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::new(Tape::new(&self.store, start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let mut bytes = vec![0; length.min(self.bytes + 1)];
        Tape::new(&self.store, start).read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

/// The columns that some needs read, each once and in order.
struct Used(Vec<usize>);

impl Used {
    fn new(needs: &[Need]) -> Self {
        let mut used: Vec<usize> = needs.iter().map(|need| need.column).collect();
        used.sort_unstable();
        used.dedup();
        Self(used)
    }

    /// `columns` has an array for each that is used.
    fn piece(&self, needs: &[Need], rows: usize, columns: &[ArrayRef]) -> Piece {
        let of = |need: &Need| Arc::clone(&columns[self.0.partition_point(|&column| column < need.column)]);
        Piece { rows, columns: needs.iter().map(of).collect() }
    }
}

fn undecodable(format: &str, why: impl std::fmt::Display) -> Error {
    Error::Input(format!("cannot read it as {format}; is it cut off or damaged? ({why})"))
}

/// Runs a decoder. Some kinds of damage make the Arrow crates panic.
pub(crate) fn decode<T, E: ToString>(format: &str, run: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let why = match catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the decoder gave up".to_owned(),
    };
    Err(undecodable(format, why))
}

/// The reader's batches, with its failures as our errors.
fn guarded<'a>(
    format: &'a str,
    mut reader: impl RecordBatchReader + 'a,
) -> impl Iterator<Item = Result<RecordBatch>> + 'a {
    std::iter::from_fn(move || decode(format, || reader.next().transpose()).transpose())
}

/// Row groups with more rows than this are decoded a piece at a time, so that memory stays bounded.
const LARGE_ROW_GROUP: i64 = 1 << 20;

/// The most readers for one row group. Making one takes time for every column of the file, used or not.
const MAX_READERS: usize = 16;

/// What a column's reader holds: a dictionary page and a data page as writers make them, and its own state.
const PAGE_BYTES: usize = 2 << 20;
const READER_BYTES: usize = 16 << 10;

pub(super) struct Parquet {
    bytes: Seekable,
    metadata: ArrowReaderMetadata,
    limit: Limit,
}

impl Parquet {
    pub fn open(bytes: Seekable, limit: Limit) -> Result<Self> {
        let footer = || "its list of row groups and columns".to_owned();
        let length = decode("Parquet", || match &bytes {
            Seekable::File(path) => footer_length(&File::open(path)?),
            Seekable::Stored(copy) => footer_length(copy),
        })?;
        limit.require(2 * length, footer)?;
        let metadata = decode("Parquet", || {
            let load = |options| match &bytes {
                Seekable::File(path) => ArrowReaderMetadata::load(&File::open(path)?, options),
                Seekable::Stored(copy) => ArrowReaderMetadata::load(copy, options),
            };
            // Some writers embed an Arrow schema that does not parse; Parquet's own types are enough.
            let options = ArrowReaderOptions::new();
            let plain = load(options.clone()).or_else(|_| load(options.with_skip_arrow_metadata(true)))?;
            let hinted = ArrowReaderOptions::new().with_schema(Arc::new(best_types(&plain)));
            ArrowReaderMetadata::try_new(Arc::clone(plain.metadata()), hinted).or(Ok::<_, ParquetError>(plain))
        })?;
        limit.require(metadata.metadata().memory_size(), footer)?;
        Ok(Self { bytes, metadata, limit })
    }

    pub fn schema(&self) -> &Schema {
        self.metadata.schema()
    }

    /// Whether a column's dictionaries are those that were written. Otherwise the reader builds them in order of
    /// appearance.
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

    /// Its batches have at most `length` rows.
    fn reader(&self, row_group: usize, columns: &[usize], length: usize) -> Result<ParquetRecordBatchReader> {
        fn build(
            bytes: impl ChunkReader + 'static,
            metadata: &ArrowReaderMetadata,
            row_group: usize,
            columns: &[usize],
            length: usize,
        ) -> parquet::errors::Result<ParquetRecordBatchReader> {
            // Each batch allocates its full capacity, so give the batches equal lengths.
            let rows = metadata.metadata().row_group(row_group).num_rows().max(1) as usize;
            ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, metadata.clone())
                .with_projection(ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied()))
                .with_row_groups(vec![row_group])
                .with_batch_size(rows.div_ceil(rows.div_ceil(length)))
                .build()
        }
        decode("Parquet", || match &self.bytes {
            // Clones of one `File` would share its position.
            Seekable::File(path) => build(File::open(path)?, &self.metadata, row_group, columns, length),
            Seekable::Stored(copy) => build(copy.clone(), &self.metadata, row_group, columns, length),
        })
    }

    /// About what a column's reader holds of a chunk. A page is decoded whole, and some writers make only one.
    fn page_bytes(&self, chunk: &ColumnChunkMetaData) -> usize {
        fn first_page(bytes: impl ChunkReader, chunk: &ColumnChunkMetaData) -> Result<Option<usize>, ParquetError> {
            let mut pages = SerializedPageReader::new(Arc::new(bytes), chunk, 0, None)?;
            if pages.peek_next_page()?.is_some_and(|page| page.is_dict) {
                pages.skip_next_page()?;
            }
            Ok(pages.peek_next_page()?.and_then(|page| page.num_levels))
        }
        let [values, stored] =
            [chunk.num_values(), chunk.uncompressed_size()].map(|count| count.clamp(1, 1 << 40) as usize);
        if stored <= 2 * PAGE_BYTES {
            return stored.min(PAGE_BYTES);
        }
        let in_page = decode("Parquet", || match &self.bytes {
            Seekable::File(path) => first_page(File::open(path)?, chunk),
            Seekable::Stored(copy) => first_page(copy.clone(), chunk),
        });
        // Ignore an error here: it is reported when the page is decoded.
        (stored / values.div_ceil(in_page.ok().flatten().unwrap_or(1).max(1))).max(PAGE_BYTES)
    }

    /// About what the used columns of a row group take: decoded, in the pages that their readers
    /// hold, and in what those pages have beyond the usual length.
    fn sizes(&self, row_group: usize, used: &Used) -> [usize; 3] {
        let (leaves, mut sizes) = (self.metadata.parquet_schema(), [0_usize; 3]);
        for (leaf, chunk) in self.metadata.metadata().row_group(row_group).columns().iter().enumerate() {
            let column = leaves.get_column_root_idx(leaf);
            if used.0.binary_search(&column).is_ok() {
                let [values, stored] =
                    [chunk.num_values(), chunk.uncompressed_size()].map(|count| count.clamp(0, 1 << 40) as usize);
                let is_text = chunk.column_type() == Type::BYTE_ARRAY
                    && !matches!(self.schema().field(column).data_type(), DataType::Dictionary(..));
                sizes[0] = sizes[0]
                    .saturating_add(8 * values + if is_text { text_bytes(chunk, values).max(stored) } else { 0 });
                let page = self.page_bytes(chunk);
                sizes[1] += READER_BYTES + page * 3 / 2;
                // A long page is also held in its compressed form.
                sizes[2] = sizes[2].saturating_add(2 * page.saturating_sub(PAGE_BYTES));
            }
        }
        sizes
    }

    pub fn scan(self, needs: &[Need], low_memory: bool, sink: PieceSink<'_>) -> Result<()> {
        let (row_groups, used) = (self.metadata.metadata().row_groups(), Used::new(needs));
        let chunks: Vec<&[usize]> = used.0.chunks(used.0.len().div_ceil(MAX_READERS)).collect();
        let open = |row_group: usize, columns: &[usize], length: usize| {
            self.reader(row_group, columns, length).map(|reader| guarded("Parquet", reader))
        };
        // Joins one batch from each reader. In a damaged file their lengths may differ.
        let mut emit = |batches: Vec<Vec<ArrayRef>>| {
            let columns = batches.concat();
            let even = columns.len() == used.0.len() && columns.iter().all(|column| column.len() == columns[0].len());
            decode("Parquet", || if even { Ok(()) } else { Err("its columns differ in length") })?;
            sink(used.piece(needs, columns[0].len(), &columns))
        };
        let columns_of = |batch: Result<RecordBatch>| batch.map(|batch| batch.into_parts().1);
        let sizes: Vec<[usize; 3]> = (0..row_groups.len()).map(|row_group| self.sizes(row_group, &used)).collect();
        let long_pages = sizes.iter().map(|[.., long]| *long).max().unwrap_or(0);
        self.limit.require(long_pages, || {
            "its pages, which are decoded whole; write it with smaller pages or row groups".to_owned()
        })?;
        let held = (items_held().div_ceil(chunks.len()) + 1).min(sizes.len());
        let is_large = |(row_group, [decoded, ..]): (&parquet::file::metadata::RowGroupMetaData, &[usize; 3])| {
            row_group.num_rows() > LARGE_ROW_GROUP || !self.limit.allows(decoded.saturating_mul(4 * held))
        };
        if low_memory || row_groups.iter().zip(&sizes).any(is_large) {
            for (row_group, [decoded, pages, _]) in sizes.into_iter().enumerate() {
                let row_bytes = decoded / row_groups[row_group].num_rows().max(1) as usize;
                let length = (self.limit.piece_bytes(used.0.len()) / row_bytes.max(1)).clamp(1, PIECE_ROWS);
                let turns = pages.div_ceil(self.limit.get() / 8 + SPARE / 2);
                if turns <= 1 || used.0.len() <= MAX_READERS {
                    let mut readers = spread(&chunks).try_map(|columns| open(row_group, columns, length))?;

                    loop {
                        let next = spread(&mut readers).singly().map(|reader| reader.next().map(columns_of));
                        match next.into_iter().flatten().collect::<Result<Vec<_>>>()? {
                            next if next.is_empty() => break,
                            next => emit(next)?,
                        }
                    }
                    continue;
                }
                // There is no room for a page of every column, so a few at a time go to a temporary file.
                let store = Store::new(0);
                let set_aside = |columns: &[usize]| {
                    let mut shape = None;
                    let put = |batch: Result<RecordBatch>| {
                        let batch = batch?;
                        store.put_columns(
                            shape.get_or_insert_with(|| StoredSchema::of(batch.columns())),
                            batch.num_rows(),
                            batch.columns(),
                        )
                    };
                    open(row_group, columns, length)?.map(put).collect::<Result<Vec<_>>>()
                };
                let few = used.0.chunks(used.0.len().div_ceil(turns * rayon::current_num_threads()));
                let stored = spread(few).try_map(set_aside)?;
                for index in 0..stored.iter().map(Vec::len).max().unwrap_or(0) {
                    emit(
                        stored
                            .iter()
                            .filter_map(|own| own.get(index))
                            .map(|own| store.get(own))
                            .collect::<Result<_>>()?,
                    )?;
                }
            }
            return Ok(());
        }
        let tasks = (0..row_groups.len()).flat_map(|row_group| chunks.iter().map(move |columns| (row_group, columns)));
        let mut decoded = Vec::new();
        pipeline(
            tasks,
            |(row_group, columns)| open(row_group, columns, PIECE_ROWS)?.map(columns_of).collect::<Result<Vec<_>>>(),
            |batches| {
                decoded.push(batches.into_iter());
                while decoded.len() == chunks.len() {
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

/// The length of the footer as the end of the file gives it, unless that is impossible.
fn footer_length(bytes: &impl ChunkReader) -> Result<usize, ParquetError> {
    let tail = bytes.get_bytes(bytes.len().saturating_sub(8), 8)?;
    let length = tail.first_chunk().map_or(0, |length| u32::from_le_bytes(*length));
    Ok(if tail.ends_with(b"PAR1") && u64::from(length) < bytes.len() { length as usize } else { 0 })
}

/// About the bytes of a chunk of text once each of its `values` is written out.
fn text_bytes(chunk: &ColumnChunkMetaData, values: usize) -> usize {
    // Writers truncate or omit a long minimum or maximum.
    let extremes = chunk.statistics().and_then(|own| Some(own.min_bytes_opt()?.len().max(own.max_bytes_opt()?.len())));
    let guess = values * extremes.filter(|&length| length != 64).unwrap_or(2048);
    chunk.unencoded_byte_array_data_bytes().map_or(guess, |bytes| bytes.clamp(0, 1 << 50) as usize)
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
