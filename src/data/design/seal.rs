//! Digests of a column that its owner can still write to, which tell whether it has changed.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use arrow_buffer::Buffer;

use crate::base::parallel::spread;

/// Values under one digest. Checking one group reads up to twice so many more than it has.
const CELL_VALUES: usize = 1024;

pub(crate) struct Seal {
    /// The bytes of each piece; none for one that is a copy.
    pieces: Vec<(Buffer, Vec<AtomicU64>)>,
    cell_bytes: usize,
}

/// A digest is odd, so zero stands for none yet.
fn digest(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes) | 1
}

impl Seal {
    pub fn new(pieces: impl Iterator<Item = Buffer>, value_bytes: usize) -> Self {
        let cell_bytes = CELL_VALUES * value_bytes;
        let blank = |bytes: Buffer| {
            let digests = (0..bytes.len().div_ceil(cell_bytes)).map(|_| AtomicU64::new(0)).collect();
            (bytes, digests)
        };
        Self { pieces: pieces.map(blank).collect(), cell_bytes }
    }

    /// Whether a cell is as it was when this first saw it. With `again`, one that it has seen is read anew.
    fn check(&self, piece: usize, cell: usize, again: bool) -> bool {
        let (bytes, digests) = &self.pieces[piece];
        let Some(known) = digests.get(cell).filter(|known| again || known.load(Relaxed) == 0) else { return true };
        let now = digest(&bytes[cell * self.cell_bytes..bytes.len().min((cell + 1) * self.cell_bytes)]);
        known.compare_exchange(0, now, Relaxed, Relaxed).unwrap_or_else(|first| first ^ now) == 0
    }

    /// Hears that some places of a piece are wanted, and takes the digests of as many before them. Those
    /// are in the cache by now, so sealing costs no pass over memory of its own.
    #[inline]
    pub fn take(&self, piece: usize, places: Range<usize>) {
        for cell in places.start.saturating_sub(places.len()) / CELL_VALUES..places.start / CELL_VALUES {
            self.check(piece, cell, false);
        }
    }

    fn all(&self, again: bool) -> bool {
        let cells = |piece: usize| (0..self.pieces[piece].1.len()).all(|cell| self.check(piece, cell, again));
        !spread(0..self.pieces.len()).map(cells).contains(&false)
    }

    /// Takes the digests that are still missing.
    pub fn complete(&self) {
        self.all(false);
    }

    pub fn holds(&self) -> bool {
        self.all(true)
    }

    /// Like [`Self::holds`], for some places, each with its piece.
    pub fn holds_at(&self, places: impl Iterator<Item = (usize, usize)>) -> bool {
        let mut cells: Vec<(usize, usize)> = places.map(|(piece, place)| (piece, place / CELL_VALUES)).collect();
        cells.sort_unstable();
        cells.dedup();
        cells.into_iter().all(|(piece, cell)| self.check(piece, cell, true))
    }
}
