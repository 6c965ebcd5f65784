//! Cuts a stream of text into runs of whole records, and a run into cells.

use std::io::Read;

use memchr::{memchr, memchr_iter, memchr3_iter, memrchr2};

use super::comments::without_trailing;
use crate::base::{
    error::{Error, Result, refuse},
    memory::{Limit, SPARE},
};

/// Bytes in a chunk: it and its columns stay in the L2 cache.
const CHUNK_BYTES: usize = 1 << 20;

/// A table with thousands of columns takes this much for each, so that a chunk still has many rows.
const COLUMN_BYTES: usize = 1 << 10;

/// The longest record, which also bounds the search for a quote that is never closed.
pub const MAX_LINE_BYTES: usize = 64 << 20;

/// Whole records.
pub(super) struct Records {
    pub bytes: Vec<u8>,
    /// The line on which they start.
    pub line: usize,
    /// The number of line ends, once the chunk is cut.
    pub lines: usize,
}

impl Records {
    /// The line of the record that starts at or after `offset`.
    pub fn line_at(&self, offset: usize) -> usize {
        let blank = self.bytes[offset..].iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        self.line + line_ends(&self.bytes[..offset + blank])
    }
}

/// Counts LF, CRLF and CR alike.
pub(super) fn line_ends(bytes: &[u8]) -> usize {
    let lone_returns = memchr_iter(b'\r', bytes).filter(|at| bytes.get(at + 1) != Some(&b'\n')).count();
    memchr_iter(b'\n', bytes).count() + lone_returns
}

pub(super) struct Chunker {
    /// `None` once it has ended or failed.
    pub reader: Option<Box<dyn Read + Send>>,
    /// Read, but not yet handed out; it starts at a record.
    pub pending: Records,
    pub separator: u8,
    pub columns: usize,
    pub limit: Limit,
    pub is_matrix: bool,
}

impl Chunker {
    fn size(&self) -> usize {
        match (self.columns * COLUMN_BYTES).min(MAX_LINE_BYTES / 2) {
            ..=CHUNK_BYTES => CHUNK_BYTES,
            wanted => wanted.min((self.limit.get() / 4 + SPARE) / 8),
        }
    }

    /// The most chunks to parse at a time. Others are being read meanwhile, and their columns used.
    pub fn at_once(&self) -> usize {
        if self.size() == CHUNK_BYTES { usize::MAX } else { (self.limit.get() / 4 + SPARE) / (8 * self.size()) }
    }

    /// Reads some more, and tells whether there was any.
    pub fn read_more(&mut self) -> Result<bool> {
        let size = self.size();
        let Some(reader) = &mut self.reader else { return Ok(false) };
        let bytes = &mut self.pending.bytes;
        if bytes.len() > MAX_LINE_BYTES {
            refuse!(
                "line {} is longer than {} MiB, which is the limit; is a quote left open?",
                self.pending.line,
                MAX_LINE_BYTES >> 20
            );
        }
        // Doubling keeps the search through one long record linear.
        let wanted = size.max(bytes.len());
        bytes.reserve_exact(wanted);
        let read = reader.take(wanted as u64).read_to_end(bytes);
        if read.map_err(|error| Error::Input(format!("cannot read it to the end: {error}")))? < wanted {
            self.reader = None;
        }
        Ok(true)
    }

    fn cut(&mut self) -> Result<Option<Records>> {
        if self.pending.bytes.len() < self.size() / 2 {
            self.read_more()?;
        }
        loop {
            // Comments at the end of the file are dropped. Those at the end of a chunk wait for what follows them.
            let rows = |bytes: &[u8]| without_trailing(bytes, self.separator, self.columns, self.is_matrix);
            if self.reader.is_none() {
                let end = rows(&self.pending.bytes)?;
                self.pending.bytes.truncate(end);
            }
            let (last_end, open_quote) = scan(&self.pending.bytes, self.separator);
            let end = match (&self.reader, open_quote) {
                (Some(_), _) => rows(&self.pending.bytes[..last_end])?,
                (None, None) => self.pending.bytes.len(),
                (None, Some(at)) => {
                    refuse!(
                        "the quote that opens on line {} is never closed; is the file cut off?",
                        self.pending.line_at(at)
                    )
                }
            };
            if end > 0 {
                self.pending.lines = line_ends(&self.pending.bytes[..end]);
                let line = self.pending.line + self.pending.lines;
                let rest = Records { bytes: self.pending.bytes.split_off(end), line, lines: 0 };
                return Ok(Some(std::mem::replace(&mut self.pending, rest)));
            }
            if !self.read_more()? {
                return Ok(None);
            }
        }
    }
}

impl Iterator for Chunker {
    type Item = Result<Records>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.cut();
        if next.is_err() {
            (self.reader, self.pending.bytes) = (None, Vec::new());
        }
        next.transpose()
    }
}

/// The end of the last whole record, and the place of a quote that is still open. As in the `csv`
/// crate, a quote opens a cell only at its start.
pub(super) fn scan(bytes: &[u8], separator: u8) -> (usize, Option<usize>) {
    // A CR at the very end may be half of a CRLF.
    let bytes = bytes.strip_suffix(b"\r").unwrap_or(bytes);
    let (mut last_end, mut outside_from, mut open) = (0, 0, None);
    let mut note_ends = |from: usize, to: usize| {
        last_end = memrchr2(b'\n', b'\r', &bytes[from..to]).map_or(last_end, |at| from + at + 1);
    };
    let mut quotes = memchr_iter(b'"', bytes);
    while let Some(at) = quotes.next() {
        if open.is_some() {
            if bytes.get(at + 1) == Some(&b'"') {
                quotes.next();
            } else {
                (open, outside_from) = (None, at + 1);
            }
        } else if at == 0 || [separator, b'\n', b'\r'].contains(&bytes[at - 1]) {
            note_ends(outside_from, at);
            open = Some(at);
        }
    }
    if open.is_none() {
        note_ends(outside_from, bytes.len());
    }
    (last_end, open)
}

/// Calls `visit` with each record's offset and cells, until it returns `false` or an error.
pub(super) fn records(
    bytes: &[u8],
    separator: u8,
    mut visit: impl FnMut(usize, &[&[u8]]) -> Result<bool>,
) -> Result<()> {
    let mut cells: Vec<&[u8]> = Vec::new();
    if memchr(b'"', bytes).is_none() {
        // Without quotes there is nothing to parse, and a SIMD search is three times as fast.
        let (mut record, mut start) = (0, 0);
        for end in memchr3_iter(separator, b'\n', b'\r', bytes).chain([bytes.len()]) {
            cells.push(&bytes[start..end]);
            start = end + 1;
            if bytes.get(end) != Some(&separator) {
                if end > record && !visit(record, &cells)? {
                    break;
                }
                cells.clear();
                record = start;
            }
        }
        return Ok(());
    }
    let mut reader =
        csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(bytes);
    let mut record = csv::ByteRecord::new();
    while reader.read_byte_record(&mut record).map_err(|error| Error::Input(error.to_string()))? {
        let offset = record.position().map_or(0, |position| position.byte() as usize);
        let mut cells = Vec::with_capacity(record.len());
        cells.extend(&record);
        if !visit(offset, &cells)? {
            break;
        }
    }
    Ok(())
}
