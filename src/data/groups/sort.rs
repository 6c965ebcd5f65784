//! Orders rows by their group codes.

use std::{
    ops::Range,
    sync::atomic::{AtomicU32, Ordering},
};

use crate::{
    base::{parallel::spread, vectors::scattered},
    data::input::PIECE_ROWS,
    numeric::linalg::prefetch::prefetch,
};

/// The most bins in a piece's own order. Their counts and the sort's output stay in the L2 cache.
const BINS: usize = 1 << 15;

/// From this mean length on, runs are quicker to sort than their rows.
const LONG_RUN: usize = 8;

/// The prefetch distance: about the number of cache misses that a core can have outstanding.
const CODES_AHEAD: usize = 24;

/// Up to this many rows, the columns stay in cache however they are read.
const CACHED_ROWS: usize = 1 << 18;

/// Sorts a piece's codes, roughly if there are very many, where the table is large and they are in no
/// order. Returns the row that now stands at each place, for the other columns to follow. Long runs
/// of one code become a single entry, with its end in `ends`.
///
/// Reading a scattered group misses the cache for every value. After this, neighbouring groups lie
/// together in each piece, and share their cache lines. Each `piece` starts with another code, or a
/// group's lines in all of them would compete for the same few places in the cache.
pub(super) fn arrange(
    piece: usize,
    codes: &mut Vec<u32>,
    ends: &mut Option<Vec<u32>>,
    levels: usize,
    rows: usize,
) -> Option<Vec<u16>> {
    if rows <= CACHED_ROWS || ends.is_some() || codes.is_sorted() {
        return None;
    }
    let shift = levels.div_ceil(BINS.min(codes.len())).next_power_of_two().ilog2();
    let mut cursors = vec![0_u32; ((levels - 1) >> shift) + 1];
    codes.iter().for_each(|&code| cursors[(code >> shift) as usize] += 1);

    let first = (scattered(piece) * cursors.len() as f64) as usize;
    let (early, late) = cursors.split_at_mut(first);
    late.iter_mut().chain(early).fold(0, |start, cursor| start + std::mem::replace(cursor, start));
    let mut arranged = vec![0; codes.len()];
    for (row, &code) in codes.iter().enumerate() {
        let cursor = &mut cursors[(code >> shift) as usize];
        arranged[*cursor as usize] = row as u16;
        *cursor += 1;
    }
    if levels * LONG_RUN <= codes.len() {
        cursors.rotate_left(first);
        (*codes, *ends) = ((first..levels).chain(0..first).map(|code| code as u32).collect(), Some(cursors));
    } else {
        permute(codes, &arranged, &mut Vec::new());
    }
    Some(arranged)
}

/// Puts at each place the value of the row that `rows` gives.
pub(super) fn permute<T: Copy>(values: &mut [T], rows: &[u16], scratch: &mut Vec<T>) {
    scratch.clear();
    scratch.extend_from_slice(values);
    values.iter_mut().zip(rows).for_each(|(value, &row)| *value = scratch[usize::from(row)]);
}

/// Like [`permute`], but returns a copy.
pub(super) fn permuted<T: Copy>(values: &[T], rows: &[u16]) -> Vec<T> {
    // Touch each cache line in order first, which is much faster than missing on them at random.
    values.iter().step_by(64 / size_of::<T>()).for_each(|value| _ = std::hint::black_box(*value));
    rows.iter().map(|&row| values[usize::from(row)]).collect()
}

/// A piece's group codes: one for each row, or for each run that `ends` gives.
#[derive(Clone, Copy)]
pub(super) struct GroupCodes<'a> {
    pub codes: &'a [u32],
    pub ends: Option<&'a [u32]>,
}

impl GroupCodes<'_> {
    #[inline]
    fn for_each(self, mut visit: impl FnMut(usize, Range<u32>)) {
        let mut start = 0;
        match self.ends {
            None => self.codes.iter().zip(0..).for_each(|(&code, row)| visit(code as usize, row..row + 1)),
            Some(ends) => self
                .codes
                .iter()
                .zip(ends)
                .for_each(|(&code, &end)| visit(code as usize, std::mem::replace(&mut start, end)..end)),
        }
    }
}

/// A stable counting sort. Returns the codes that occur, their offsets, and the rows' positions.
pub(super) fn sort(pieces: &[GroupCodes<'_>], codes: usize, rows: usize) -> (Vec<u32>, Vec<usize>, Option<Vec<u32>>) {
    // Each chunk has a counter for every code, so limit the chunks to keep the counters fewer than the rows.
    let chunks = rayon::current_num_threads().min(rows / codes.max(1)).max(1);
    let chunk_length = pieces.len().div_ceil(chunks);
    let count = |pieces: &[GroupCodes<'_>]| {
        let mut counts = vec![0; codes];
        pieces.iter().for_each(|piece| piece.for_each(|code, rows| counts[code] += rows.end - rows.start));
        counts
    };
    let mut cursors: Vec<Vec<u32>> = spread(pieces.chunks(chunk_length)).map(count);
    let (mut used, mut offsets, mut end) = (Vec::new(), vec![0], 0);
    for code in 0..codes {
        let start = end;
        for cursor in &mut cursors {
            end += std::mem::replace(&mut cursor[code], end);
        }
        if end > start {
            used.push(code as u32);
            offsets.push(end as usize);
        }
    }
    if pieces.iter().flat_map(|piece| piece.codes).is_sorted() {
        return (used, offsets, None);
    }

    // Threads write to disjoint places. The atomics only make that safe without `unsafe`.
    let positions: Vec<AtomicU32> = vec![0; rows].into_iter().map(AtomicU32::new).collect();
    spread(pieces.chunks(chunk_length).zip(cursors).enumerate()).for_each(|(index, (pieces, mut cursors))| {
        for (piece, number) in pieces.iter().zip(index * chunk_length..) {
            piece.for_each(|code, rows| {
                // Prefetch for a later code, since the output positions are too far apart for the hardware prefetcher.
                let later = cursors.get(code + CODES_AHEAD).map_or(0, |&place| place as usize);
                prefetch(positions.as_ptr().wrapping_add(later).cast());
                let start = cursors[code] as usize;
                cursors[code] += rows.end - rows.start;
                for (position, row) in positions[start..].iter().zip(rows) {
                    position.store((number * PIECE_ROWS) as u32 + row, Ordering::Relaxed);
                }
            });
        }
    });
    (used, offsets, Some(positions.into_iter().map(AtomicU32::into_inner).collect()))
}
