//! Digests of a column that its owner can still write to, which tell whether it has changed.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use arrow_buffer::Buffer;

use crate::base::parallel::spread;

/// Values under one digest. Checking one group reads up to twice so many more than it has.
const BLOCK_VALUES: usize = 1024;

pub(crate) struct ChangeDetector {
    /// The bytes of each piece; none for one that is a copy.
    pieces: Vec<(Buffer, Vec<AtomicU64>)>,
    block_bytes: usize,
}

/// A digest is odd, so zero stands for none yet.
fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes) | 1
}

impl ChangeDetector {
    pub fn new(pieces: impl Iterator<Item = Buffer>, value_bytes: usize) -> Self {
        let block_bytes = BLOCK_VALUES * value_bytes;
        let blank = |bytes: Buffer| {
            let checksums = (0..bytes.len().div_ceil(block_bytes)).map(|_| AtomicU64::new(0)).collect();
            (bytes, checksums)
        };
        Self { pieces: pieces.map(blank).collect(), block_bytes }
    }

    /// Whether a cell is as it was when this first saw it. With `again`, one that it has seen is read anew.
    fn check(&self, piece: usize, block: usize, again: bool) -> bool {
        let (bytes, checksums) = &self.pieces[piece];
        let Some(known) = checksums.get(block).filter(|known| again || known.load(Relaxed) == 0) else { return true };
        let now = checksum(&bytes[block * self.block_bytes..bytes.len().min((block + 1) * self.block_bytes)]);
        known.compare_exchange(0, now, Relaxed, Relaxed).unwrap_or_else(|first| first ^ now) == 0
    }

    /// Hears that some places of a piece are wanted, and takes the digests of as many before them. Those
    /// are in the cache by now, so sealing costs no pass over memory of its own.
    #[inline]
    pub fn record_behind(&self, piece: usize, places: Range<usize>) {
        for block in places.start.saturating_sub(places.len()) / BLOCK_VALUES..places.start / BLOCK_VALUES {
            self.check(piece, block, false);
        }
    }

    fn all(&self, again: bool) -> bool {
        let blocks = |piece: usize| (0..self.pieces[piece].1.len()).all(|block| self.check(piece, block, again));
        !spread(0..self.pieces.len()).map(blocks).contains(&false)
    }

    /// Takes the digests that are still missing.
    pub fn complete(&self) {
        self.all(false);
    }

    pub fn is_unchanged(&self) -> bool {
        self.all(true)
    }

    /// Like [`Self::is_unchanged`], for some places, each with its piece.
    pub fn is_unchanged_at(&self, places: impl Iterator<Item = (usize, usize)>) -> bool {
        let mut blocks: Vec<(usize, usize)> = places.map(|(piece, place)| (piece, place / BLOCK_VALUES)).collect();
        blocks.sort_unstable();
        blocks.dedup();
        blocks.into_iter().all(|(piece, block)| self.check(piece, block, true))
    }
}
