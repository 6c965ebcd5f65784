//! Buffers pieces in memory, and tracks the memory that fitting them would take.

use std::sync::Arc;

use arrow_array::UInt64Array;

use super::costs::{Costs, RowStatistics, hashes, rows_in};
use crate::{
    base::parallel::spread,
    data::{
        design::Plan,
        input::Piece,
        sizes::{held_bytes, plain_bytes},
    },
};

#[derive(Default)]
pub(super) struct Buffer {
    pub pieces: Vec<Piece>,
    pub statistics: RowStatistics,
    /// The number of pieces whose groups have been counted in `statistics`.
    counted: usize,
}

impl Buffer {
    /// Adds a piece, at the size that it would have with its dictionaries expanded.
    pub fn push(&mut self, plan: &Plan, piece: Piece) {
        self.statistics.add(plan, &piece, |need| plain_bytes(&piece.columns[need]));
        self.pieces.push(piece);
    }

    /// Adds a piece at its present size, since its dictionaries will not be expanded.
    pub fn hold(&mut self, plan: &Plan, piece: Piece) {
        let last = |need: usize| self.pieces.last().map(|last| &last.columns[need]);
        self.statistics.add(plan, &piece, |need| held_bytes(&piece.columns[need], last(need)));
        self.pieces.push(piece);
    }

    /// Whether `allows` accepts the bytes that fitting the pieces would take. The groups are counted only if the upper
    /// bound is too large.
    pub fn fits(&mut self, plan: &Plan, costs: &Costs, allows: impl Fn(usize) -> bool) -> bool {
        if allows(costs.at_most(&self.statistics)) {
            return true;
        }
        let new = &self.pieces[std::mem::replace(&mut self.counted, self.pieces.len())..];
        for some in new.chunks(rayon::current_num_threads()) {
            for [groups, cells] in spread(some).map(|piece| hashes(plan, piece, 0)) {
                groups.into_iter().for_each(|hash| self.statistics.groups.note(hash));
                cells.into_iter().for_each(|hash| self.statistics.cells.note(hash));
            }
        }
        allows(costs.of(&self.statistics))
    }
}

/// Cuts a piece so that a buffer of `limit` takes several, and adds each row's place in the input.
pub(super) fn numbered<'a>(
    piece: &'a Piece,
    first_row: &'a mut usize,
    limit: usize,
) -> impl Iterator<Item = Piece> + 'a {
    piece.slices(rows_in(piece, limit / 16)).map(|mut slice| {
        let first = *first_row as u64;
        *first_row += slice.rows;
        slice.columns.push(Arc::new(UInt64Array::from_iter_values(first..first + slice.rows as u64)));
        slice
    })
}
