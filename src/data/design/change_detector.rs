//! Detects whether the caller has changed a borrowed column since the fit, by a checksum of each block of its values.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use arrow_buffer::Buffer;

use crate::base::parallel::spread;

/// The number of values under one checksum. Checking a group reads up to two blocks beyond its own rows.
const BLOCK_VALUES: usize = 1024;

pub(crate) struct ChangeDetector {
    /// For each piece, its bytes and the checksum of each block. A piece that we copied has no bytes here.
    pieces: Vec<(Buffer, Vec<AtomicU64>)>,
    block_bytes: usize,
}

/// The result is always odd, so that zero can mean that no checksum has been recorded.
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

    /// Records a block's checksum if it has none, and returns `false` if the block has changed. A block that has a
    /// checksum is read only if `again` is set.
    fn check(&self, piece: usize, block: usize, again: bool) -> bool {
        let (bytes, checksums) = &self.pieces[piece];
        let Some(known) = checksums.get(block).filter(|known| again || known.load(Relaxed) == 0) else { return true };
        let now = checksum(&bytes[block * self.block_bytes..bytes.len().min((block + 1) * self.block_bytes)]);
        known.compare_exchange(0, now, Relaxed, Relaxed).unwrap_or_else(|first| first ^ now) == 0
    }

    /// Call this when `places` are about to be read. It records the checksums of the equally long range before them,
    /// which was just read and is still in the cache.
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

    /// Records the checksums that are still missing.
    pub fn complete(&self) {
        self.all(false);
    }

    pub fn is_unchanged(&self) -> bool {
        self.all(true)
    }

    /// Like [`Self::is_unchanged`], but checks only the blocks that hold these (piece, index) pairs.
    pub fn is_unchanged_at(&self, places: impl Iterator<Item = (usize, usize)>) -> bool {
        let mut blocks: Vec<(usize, usize)> = places.map(|(piece, place)| (piece, place / BLOCK_VALUES)).collect();
        blocks.sort_unstable();
        blocks.dedup();
        blocks.into_iter().all(|(piece, block)| self.check(piece, block, true))
    }
}
