//! Bytes and columns in a temporary file.
//!
//! The file has no name, or on Windows is marked for deletion, so only this process can read it
//! and it goes however the process ends.

use std::{
    collections::HashMap,
    io::{self, Read, Seek, SeekFrom, Write},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use arrow_array::{Array, ArrayRef, RecordBatch, cast::AsArray, new_empty_array};
use arrow_buffer::Buffer;
use arrow_ipc::{reader::StreamDecoder, writer::StreamWriter};
use arrow_schema::DataType;
use tempfile::SpooledTempFile;

use crate::base::error::{Error, Result};

/// The most columns in a stack.
const STACKED: usize = 1024;

/// Where some bytes lie in a store.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ByteRange {
    pub start: u64,
    pub bytes: usize,
}

/// How some columns are stored. Numbers of one type go end to end in a stack, since a table of
/// thousands of short columns would otherwise be mostly headers.
pub(crate) struct StoredSchema {
    pub types: Vec<DataType>,
    stacks: Vec<Vec<usize>>,
}

impl StoredSchema {
    pub fn new(types: Vec<DataType>) -> Arc<Self> {
        let (mut stacks, mut open) = (Vec::<Vec<usize>>::new(), HashMap::new());
        for (column, own) in types.iter().enumerate() {
            match open.get(own).filter(|&&stack: &&usize| own.is_primitive() && stacks[stack].len() < STACKED) {
                Some(&stack) => stacks[stack].push(column),
                None => {
                    open.insert(own, stacks.len());
                    stacks.push(vec![column]);
                }
            }
        }
        Arc::new(Self { types, stacks })
    }

    pub fn of(columns: &[ArrayRef]) -> Arc<Self> {
        Self::new(columns.iter().map(|column| column.data_type().clone()).collect())
    }

    /// Its columns without rows.
    pub fn empty(&self) -> Vec<ArrayRef> {
        let mut made = HashMap::new();
        self.types.iter().map(|own| Arc::clone(made.entry(own).or_insert_with(|| new_empty_array(own)))).collect()
    }
}

/// Some rows in a store.
#[derive(Clone)]
pub(crate) struct StoredBatch {
    pub shape: Arc<StoredSchema>,
    pub rows: usize,
    stacks: Box<[ByteRange]>,
}

impl StoredBatch {
    pub fn bytes(&self) -> usize {
        self.stacks.iter().map(|stack| stack.bytes).sum()
    }
}

pub(crate) struct Store(Mutex<SpooledTempFile>);

/// Where a reader has no way to fail, its first failure waits here.
#[derive(Clone, Default)]
pub(crate) struct Failure(Arc<Mutex<Option<String>>>);

impl Failure {
    pub fn note(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_with(|| error.to_string());
        }
    }

    pub fn check(&self) -> Result<()> {
        let first = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        first.map_or(Ok(()), |why| Err(Error::Output(io::Error::other(why))))
    }
}

fn failed(error: io::Error) -> Error {
    let place = std::env::temp_dir();
    Error::Output(io::Error::other(format!(
        "a temporary file in {} failed: {error}; TMPDIR chooses another folder",
        place.display()
    )))
}

fn concat(arrays: Vec<ArrayRef>) -> Result<ArrayRef> {
    Ok(arrow_select::concat::concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}

impl Store {
    /// A store that makes no file until it holds more than `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self(Mutex::new(SpooledTempFile::new(bytes)))
    }

    fn file(&self) -> MutexGuard<'_, SpooledTempFile> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self, place: SeekFrom, bytes: &[u8]) -> Result<ByteRange> {
        let mut file = self.file();
        let start = file.seek(place).map_err(failed)?;
        file.write_all(bytes).map_err(failed).map(|()| ByteRange { start, bytes: bytes.len() })
    }

    pub fn append(&self, bytes: &[u8]) -> Result<ByteRange> {
        self.write(SeekFrom::End(0), bytes)
    }

    /// Appends all of `reader` as one range. `unreadable` turns a read error into the error to return.
    pub fn append_all(&self, reader: impl Read, unreadable: impl Fn(io::Error) -> Error) -> Result<ByteRange> {
        let (mut reader, mut all, mut some) = (reader.take(0), self.append(&[])?, Vec::new());
        while reader.limit() == 0 {
            reader.set_limit(1 << 18);
            some.clear();
            all.bytes += reader.read_to_end(&mut some).map_err(&unreadable)?;
            self.append(&some)?;
        }
        Ok(all)
    }

    pub fn read(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let mut file = self.file();
        file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(out)).map_err(failed)
    }

    /// Stores the array of so many rows that `column` gives for each of the shape's.
    pub fn put(
        &self,
        shape: &Arc<StoredSchema>,
        rows: usize,
        column: impl Fn(usize) -> Result<ArrayRef>,
    ) -> Result<StoredBatch> {
        let put = |columns: &Vec<usize>| {
            let stack = concat(columns.iter().map(|&index| column(index)).collect::<Result<_>>()?)?;
            // Copy string views, or the whole buffer that they point into would be written.
            let stack: ArrayRef = match stack.data_type() {
                DataType::Utf8View => Arc::new(stack.as_string_view().gc()),
                DataType::BinaryView => Arc::new(stack.as_binary_view().gc()),
                _ => stack,
            };
            let batch = RecordBatch::try_from_iter([("", stack)])?;
            let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
            writer.write(&batch)?;
            self.append(&writer.into_inner()?)
        };
        Ok(StoredBatch { shape: Arc::clone(shape), rows, stacks: shape.stacks.iter().map(put).collect::<Result<_>>()? })
    }

    pub fn put_columns(&self, shape: &Arc<StoredSchema>, rows: usize, columns: &[ArrayRef]) -> Result<StoredBatch> {
        self.put(shape, rows, |index| Ok(Arc::clone(&columns[index])))
    }

    pub fn get(&self, stored: &StoredBatch) -> Result<Vec<ArrayRef>> {
        self.get_joined(std::slice::from_ref(stored))
    }

    /// The columns of several, which have one shape, end to end.
    pub fn get_joined(&self, all: &[StoredBatch]) -> Result<Vec<ArrayRef>> {
        let mut columns = all[0].shape.empty();
        for (index, members) in all[0].shape.stacks.iter().enumerate() {
            let stacks = all.iter().map(|stored| self.stack(stored.stacks[index])).collect::<Result<Vec<_>>>()?;
            for (place, &column) in members.iter().enumerate() {
                let slices = stacks.iter().zip(all).map(|(stack, own)| stack.slice(place * own.rows, own.rows));
                columns[column] = concat(slices.collect())?;
            }
        }
        Ok(columns)
    }

    fn stack(&self, extent: ByteRange) -> Result<ArrayRef> {
        let mut bytes = vec![0; extent.bytes];
        self.read(extent.start, &mut bytes)?;
        let batch = StreamDecoder::new().decode(&mut Buffer::from_vec(bytes))?;
        batch.map(|batch| Arc::clone(batch.column(0))).ok_or_else(|| failed(io::ErrorKind::UnexpectedEof.into()))
    }
}

/// Reads a store as if it were a file of its own.
#[derive(Clone)]
pub(crate) struct Tape {
    store: Arc<Store>,
    position: u64,
}

impl Tape {
    pub fn new(store: &Arc<Store>, position: u64) -> Self {
        Self { store: Arc::clone(store), position }
    }
}

impl Read for Tape {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let mut file = self.store.file();
        file.seek(SeekFrom::Start(self.position))?;
        file.read(out).inspect(|&bytes| self.position += bytes as u64)
    }
}

impl Seek for Tape {
    fn seek(&mut self, place: SeekFrom) -> io::Result<u64> {
        let mut file = self.store.file();
        file.seek(SeekFrom::Start(self.position))?;
        file.seek(place).inspect(|&position| self.position = position)
    }
}
