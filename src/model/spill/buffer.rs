//! Pieces in memory, and what they cost.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, UInt64Array};

use crate::data::input::Piece;

/// What grouping and results take for each row, beside its values.
const ROW_OVERHEAD: usize = 32;

#[derive(Default)]
pub(super) struct Buffer {
    pub pieces: Vec<Piece>,
    pub rows: usize,
    /// The memory that fitting them takes.
    pub cost: usize,
}

impl Buffer {
    pub fn push(&mut self, piece: Piece) {
        (self.rows, self.cost) = (self.rows + piece.rows, self.cost + cost(&piece));
        self.pieces.push(piece);
    }
}

fn cost(piece: &Piece) -> usize {
    let bytes =
        |array: &dyn Array| array.to_data().get_slice_memory_size().unwrap_or_else(|_| array.get_array_memory_size());
    // A dictionary or a view shares its values with other pieces.
    let own = |array: &ArrayRef| match array.data_type() {
        arrow_schema::DataType::Dictionary(..) | arrow_schema::DataType::Utf8View => 24 * array.len(),
        _ => bytes(array),
    };
    piece.columns.iter().map(own).sum::<usize>() + ROW_OVERHEAD * piece.rows
}

/// Cuts pieces so that a buffer of `limit` takes several, and adds each row's place in the input.
pub(super) fn numbered(piece: &Piece, first_row: &mut usize, limit: usize) -> Vec<Piece> {
    let rows = (limit / 8 / cost(piece).div_ceil(piece.rows.max(1)).max(1)).max(1);
    let number = |mut slice: Piece| {
        let first = *first_row as u64;
        *first_row += slice.rows;
        slice.columns.push(Arc::new(UInt64Array::from_iter_values(first..first + slice.rows as u64)));
        slice
    };
    piece.slices(rows).map(number).collect()
}
