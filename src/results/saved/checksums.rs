//! Checksums over the bytes of a saved model, whatever columns and metadata it has.
//!
//! They stand between the pages and the footer, where a Parquet reader does not look:
//!
//! ```text
//! pages | a sum for each block of the pages | the pages' length | the footer's sum | MARK | footer
//! ```
//!
//! Each number takes 8 bytes, little-endian, and each sum is XXH3's. A reader checks only the blocks that it reads.

use std::{
    hash::Hasher,
    io::{self, Write},
    ops::Range,
};

use bytes::Bytes;
use parquet::errors::ParquetError;
use twox_hash::XxHash3_64;

/// The bytes under one checksum, which the format fixes. Smaller blocks would need more sums, and larger ones more
/// reading around the keys.
const BLOCK_BYTES: usize = 1 << 12;

const MARK: [u8; 8] = *b"MFSUMS01";

/// What the footer gives as the file's writer. It tells a file that has lost its mark from one that never had any.
/// Another program that rewrites the file drops both.
pub(super) const WRITER: &str = "manyfit version 1 (build with-checksums)";

/// A Parquet file ends in the length of its metadata and in `PAR1`. Here they count as part of the footer.
const END_BYTES: usize = 8;

/// A writer that inserts the checksums before a Parquet file's footer.
pub(super) struct Checksummed<W> {
    out: W,
    written: usize,
    sums: Vec<u64>,
    block: XxHash3_64,
    /// The bytes that have been buffered since [`Self::expect_footer`].
    held: Option<Vec<u8>>,
}

impl<W: Write> Checksummed<W> {
    pub fn new(out: W) -> Self {
        Self { out, written: 0, sums: Vec::new(), block: XxHash3_64::new(), held: None }
    }

    /// Buffers all further bytes, since only the last of them tell where the footer starts.
    pub fn expect_footer(&mut self) {
        self.held = Some(Vec::new());
    }

    /// Writes what was held back, with the checksums.
    pub fn finish(&mut self) -> io::Result<()> {
        let held = self.held.take().unwrap_or_default();
        let start = footer_start(held.len() as u64, &held).ok_or(io::ErrorKind::UnexpectedEof)?;
        let (pages, footer) = held.split_at(start as usize);
        self.write_all(pages)?;
        let last = (!self.written.is_multiple_of(BLOCK_BYTES)).then(|| self.block.finish());
        let numbers = self.sums.iter().copied().chain(last).chain([self.written as u64, XxHash3_64::oneshot(footer)]);
        self.out.write_all(&numbers.flat_map(u64::to_le_bytes).chain(MARK).collect::<Vec<_>>())?;
        self.out.write_all(footer)?;
        self.out.flush()
    }
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(held) = &mut self.held {
            return held.write(bytes);
        }
        self.out.write_all(bytes)?;
        let mut rest = bytes;
        while !rest.is_empty() {
            let part;
            (part, rest) = rest.split_at(rest.len().min(BLOCK_BYTES - self.written % BLOCK_BYTES));
            self.block.write(part);
            self.written += part.len();
            if self.written.is_multiple_of(BLOCK_BYTES) {
                self.sums.push(std::mem::take(&mut self.block).finish());
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Where the footer starts in a Parquet file of this `length`, whose last bytes are `end`.
fn footer_start(length: u64, end: &[u8]) -> Option<u64> {
    let metadata = end.strip_suffix(b"PAR1")?.last_chunk()?;
    length.checked_sub(u64::from(u32::from_le_bytes(*metadata)) + END_BYTES as u64)
}

/// Gives some bytes of a file, and fails for any beyond its end.
pub(super) type ReadRange<'a> = &'a dyn Fn(Range<u64>) -> Result<Bytes, ParquetError>;

/// The sums of a file's pages.
pub(super) struct Checksums {
    sums: Bytes,
    /// The length of the pages.
    covered: u64,
}

/// Reads the Parquet metadata of a file of this `length`, and its checksums. If it has any, the metadata is verified.
pub(super) fn read_footer(length: u64, read: ReadRange<'_>) -> Result<(Bytes, Option<Checksums>), ParquetError> {
    let start = footer_start(length, &read(length.saturating_sub(END_BYTES as u64)..length)?)
        .ok_or_else(|| ParquetError::EOF("it has no footer".to_owned()))?;
    let (before, footer) = (start.saturating_sub(24), read(start..length)?);
    let metadata = footer.slice(..footer.len() - END_BYTES);
    let &[covered, sum, MARK] = read(before..start)?.as_chunks().0 else { return Ok((metadata, None)) };
    let [covered, sum] = [covered, sum].map(u64::from_le_bytes);
    if sum != XxHash3_64::oneshot(&footer)
        || before.checked_sub(covered) != Some(8 * covered.div_ceil(BLOCK_BYTES as u64))
    {
        return Err(ParquetError::General("its footer does not match its checksum".to_owned()));
    }
    Ok((metadata, Some(Checksums { sums: read(covered..before)?, covered })))
}

impl Checksums {
    /// Some bytes of the pages, if the blocks that hold them match their sums.
    pub fn read(&self, range: Range<u64>, read: ReadRange<'_>) -> Result<Bytes, ParquetError> {
        if range.start > range.end || range.end > self.covered {
            return Err(ParquetError::EOF("a column lies beyond its pages".to_owned()));
        }
        let (size, first) = (BLOCK_BYTES as u64, range.start / BLOCK_BYTES as u64);
        let blocks = read(first * size..range.end.next_multiple_of(size).min(self.covered))?;
        let matches = |(block, sum): (&[u8], &[u8; 8])| XxHash3_64::oneshot(block) == u64::from_le_bytes(*sum);
        if !blocks.chunks(BLOCK_BYTES).zip(&self.sums.as_chunks().0[first as usize..]).all(matches) {
            return Err(ParquetError::General("its pages do not match their checksums".to_owned()));
        }
        Ok(blocks.slice((range.start - first * size) as usize..(range.end - first * size) as usize))
    }
}
