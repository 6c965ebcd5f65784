//! Batches in a temporary file.
//!
//! The file has no name, or on Windows is marked for deletion, so only this process can read it
//! and it goes however the process ends.

use std::{
    io::{
        Read, Seek, SeekFrom, Write, {self},
    },
    sync::{Mutex, PoisonError},
};

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::{reader::StreamDecoder, writer::StreamWriter};
use tempfile::SpooledTempFile;

use crate::base::error::{Error, Result};

/// Where something lies in a store.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub start: u64,
    pub bytes: usize,
}

pub(super) struct Store(Mutex<SpooledTempFile>);

fn failed(error: io::Error) -> Error {
    let place = std::env::temp_dir();
    Error::Output(io::Error::other(format!(
        "a temporary file in {} failed: {error}; TMPDIR chooses another folder",
        place.display()
    )))
}

impl Store {
    /// A store that makes no file until it holds more than `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self(Mutex::new(SpooledTempFile::new(bytes)))
    }

    pub fn append(&self, bytes: &[u8]) -> Result<Extent> {
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let start = file.seek(SeekFrom::End(0)).map_err(failed)?;
        file.write_all(bytes).map_err(failed).map(|()| Extent { start, bytes: bytes.len() })
    }

    pub fn read(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(out)).map_err(failed)
    }

    pub fn put(&self, batch: &RecordBatch) -> Result<Extent> {
        let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
        writer.write(batch)?;
        self.append(&writer.into_inner()?)
    }

    pub fn get(&self, extent: Extent) -> Result<RecordBatch> {
        let mut bytes = vec![0; extent.bytes];
        self.read(extent.start, &mut bytes)?;
        let batch = StreamDecoder::new().decode(&mut Buffer::from_vec(bytes))?;
        batch.ok_or_else(|| failed(io::ErrorKind::UnexpectedEof.into()))
    }
}
