//! Opens a saved model, and decodes only the rows and columns that are wanted.

use std::{
    fs::File,
    ops::Range,
    path::Path,
    sync::{Mutex, PoisonError},
};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use bytes::Bytes;
use parquet::{
    DecodeResult,
    arrow::{
        ProjectionMask,
        arrow_reader::{ArrowReaderMetadata, RowSelection},
        push_decoder::ParquetPushDecoderBuilder,
    },
    errors::ParquetError,
    file::{
        metadata::ParquetMetaDataReader,
        reader::{ChunkReader, Length},
    },
};

use super::{
    HEADER_KEY, Header, VERSION, VERSION_KEY,
    checksums::{Checksums, WRITER, read_footer},
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        message::{message, opt},
        parallel::spread,
        text::printable,
    },
    data::input::decode,
};

const FORMAT: &str = "a saved model";

pub(crate) struct SavedFile {
    /// The file stays open, so that replacing it on disk meanwhile does no harm.
    source: Source,
    /// A file from an earlier release has none.
    checksums: Option<Checksums>,
    metadata: ArrowReaderMetadata,
    pub header: Header,
}

enum Source {
    File(Mutex<File>),
    Bytes(Bytes),
}

impl SavedFile {
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = |error: std::io::Error| Error::Input(format!("cannot read it: {error}"));
        match path.is_file() {
            true => Self::new(Source::File(File::open(path).map_err(unreadable)?.into())),
            false => Self::of_bytes(std::fs::read(path).map_err(unreadable)?),
        }
    }

    pub fn of_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::new(Source::Bytes(bytes.into()))
    }

    fn new(source: Source) -> Result<Self> {
        let foreign = || Error::from(message!("it is not a saved model; {} writes those", opt("save")));
        if source.read(0..4).is_ok_and(|start| start != b"PAR1"[..]) {
            return Err(foreign());
        }
        let (footer, checksums) = decode(FORMAT, || read_footer(source.length(), &|range| source.read(range)))?;
        let metadata = decode(FORMAT, || {
            ArrowReaderMetadata::try_new(ParquetMetaDataReader::decode_metadata(&footer)?.into(), Default::default())
        })?;
        let entries = metadata.metadata().file_metadata().key_value_metadata().map_or(&[][..], Vec::as_slice);
        let entry = |key: &str| entries.iter().find(|entry| entry.key == key).and_then(|entry| entry.value.as_deref());
        let header = match entry(VERSION_KEY).map(|version| (version, version.parse())) {
            None => return Err(foreign()),
            Some((_, Ok(version @ 1..=VERSION))) => {
                Header { version, ..decode(FORMAT, || serde_json::from_str(entry(HEADER_KEY).unwrap_or_default()))? }
            }
            Some((version, _)) => refuse!(
                "it is in version {} of the model format, which is newer than the version {VERSION} that this manyfit reads; upgrade manyfit",
                printable(version, 20)
            ),
        };
        if checksums.is_none() && metadata.metadata().file_metadata().created_by() == Some(WRITER) {
            return Err(damaged("its checksums are missing"));
        }
        Ok(Self { source, checksums, metadata, header })
    }

    pub fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    pub fn rows(&self) -> usize {
        self.lengths().sum()
    }

    fn lengths(&self) -> impl Iterator<Item = usize> {
        self.metadata.metadata().row_groups().iter().map(|own| own.num_rows().clamp(0, u32::MAX.into()) as usize)
    }

    /// The approximate bytes of one decoded row.
    pub fn row_bytes(&self) -> usize {
        let columns = self.metadata.metadata().row_groups().iter().flat_map(|own| own.columns());
        columns.fold(0, |bytes: usize, own| bytes.saturating_add(12 * own.num_values().clamp(0, 1 << 40) as usize))
            / self.rows().max(1)
    }

    /// The approximate bytes needed to group all rows by their first `keys` columns.
    #[cfg(feature = "cli")]
    pub fn key_bytes(&self, keys: usize) -> usize {
        let columns = self.metadata.metadata().row_groups().iter().flat_map(|own| own.columns().iter().take(keys));
        columns.map(|own| 2 * own.uncompressed_size().clamp(0, 1 << 32) as usize).sum::<usize>()
            + 32 * keys * self.rows()
    }

    /// Decodes the first `columns` columns of `rows`, which must rise, or of all rows. There is at least one batch.
    pub fn batches(&self, columns: usize, rows: Option<&[usize]>) -> Result<Vec<RecordBatch>> {
        let mut start = 0;
        let ranges: Vec<Range<usize>> = self
            .lengths()
            .map(|length| {
                start += length;
                start - length..start
            })
            .collect();
        let of_row_group = |(index, range): (usize, Range<usize>)| {
            let own = rows.map(|rows| {
                &rows[rows.partition_point(|&row| row < range.start)..rows.partition_point(|&row| row < range.end)]
            });
            let selection = own.map(|rows| {
                RowSelection::from_consecutive_ranges(
                    rows.iter().map(|row| row - range.start..row - range.start + 1),
                    range.len(),
                )
            });
            if own.is_some_and(<[_]>::is_empty) {
                Ok(Vec::new())
            } else {
                decode(FORMAT, || self.decode(index, columns, selection))
            }
        };
        let mut batches = spread(ranges.into_iter().enumerate()).try_map(of_row_group)?.concat();
        if batches.iter().map(RecordBatch::num_rows).sum::<usize>() != rows.map_or(self.rows(), <[_]>::len) {
            return Err(damaged("some rows are missing"));
        }
        if batches.is_empty() {
            batches.push(RecordBatch::new_empty(self.schema().project(&Vec::from_iter(0..columns))?.into()));
        }
        Ok(batches)
    }

    /// Some bytes of its pages, which have passed any checksums.
    fn read(&self, range: Range<u64>) -> Result<Bytes, ParquetError> {
        match &self.checksums {
            Some(checksums) => checksums.read(range, &|blocks| self.source.read(blocks)),
            None => self.source.read(range),
        }
    }

    fn decode(
        &self,
        row_group: usize,
        columns: usize,
        rows: Option<RowSelection>,
    ) -> Result<Vec<RecordBatch>, ParquetError> {
        let builder = ParquetPushDecoderBuilder::new_with_metadata(self.metadata.clone())
            .with_projection(ProjectionMask::roots(self.metadata.parquet_schema(), 0..columns))
            .with_row_groups(vec![row_group])
            .with_batch_size(self.lengths().nth(row_group).unwrap_or(0).clamp(1, 1 << 16));
        let mut decoder = match rows {
            Some(rows) => builder.with_row_selection(rows),
            None => builder,
        }
        .build()?;
        let mut batches = Vec::new();
        loop {
            match decoder.try_decode()? {
                DecodeResult::NeedsData(ranges) => {
                    let bytes = ranges.iter().map(|range| self.read(range.clone())).collect::<Result<_, _>>()?;
                    decoder.push_ranges(ranges, bytes)?;
                }
                DecodeResult::Data(batch) => batches.push(batch),
                DecodeResult::Finished => return Ok(batches),
            }
        }
    }
}

impl Source {
    fn length(&self) -> u64 {
        match self {
            Self::File(file) => Length::len(&*file.lock().unwrap_or_else(PoisonError::into_inner)),
            Self::Bytes(bytes) => Length::len(bytes),
        }
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes, ParquetError> {
        // Check the range against the file's length first, so that a damaged length cannot cause a huge allocation.
        fn within(all: &impl ChunkReader, range: Range<u64>) -> Result<Bytes, ParquetError> {
            match range.start <= range.end && range.end <= Length::len(all) {
                true => all.get_bytes(range.start, (range.end - range.start) as usize),
                false => Err(ParquetError::EOF("a column lies beyond its end".to_owned())),
            }
        }
        match self {
            Self::File(file) => within(&*file.lock().unwrap_or_else(PoisonError::into_inner), range),
            Self::Bytes(bytes) => within(bytes, range),
        }
    }
}

pub(super) fn damaged(why: impl std::fmt::Display) -> Error {
    Error::Input(format!("the saved model is damaged: {why}"))
}
