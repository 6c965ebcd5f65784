//! The used columns of a table in memory, in pieces that threads can share out.

use arrow_array::{Array, ArrayRef};

use super::{Piece, Role, types::unify, value_type};
use crate::base::{
    error::{Result, refuse},
    message::opt,
    parallel::spread,
};

/// The most rows in a piece, and the most pieces: a row's position is its piece and its place in
/// it, 16 bits each.
pub(crate) const PIECE_ROWS: usize = 1 << 16;

/// Shorter pieces are joined once there are many, to keep the pieces within their limit.
const SHORT_ROWS: usize = 1 << 14;
const MANY_PIECES: usize = 1 << 12;

pub(crate) struct ChunkedColumns {
    /// For each need, its array in each piece. Those of one need have one type, but for being
    /// dictionary-coded or not.
    pub columns: Vec<Vec<ArrayRef>>,
    /// Each piece's first row, then the number of rows.
    pub starts: Vec<usize>,
}

impl ChunkedColumns {
    /// Joins at least one piece. `uses` has each column's name and role.
    pub fn new(pieces: Vec<Piece>, uses: &[(&str, Role)]) -> Result<Self> {
        let mut columns: Vec<Vec<ArrayRef>> = vec![Vec::new(); uses.len()];
        let mut lengths = Vec::new();
        for piece in pieces.iter().flat_map(|piece| piece.slices(PIECE_ROWS)) {
            lengths.push(piece.rows);
            columns.iter_mut().zip(piece.columns).for_each(|(column, array)| column.push(array));
        }
        drop(pieces);
        // A piece without rows still says what type its columns have.
        spread(columns.iter_mut().zip(uses)).try_for_each(|(column, &(name, role))| unify(column, name, role))?;
        if lengths.iter().any(|&rows| rows > 0) {
            columns.iter_mut().for_each(|column| column.retain(|array| !array.is_empty()));
            lengths.retain(|&rows| rows > 0);
        }

        let mut starts = vec![0];
        let mut runs = vec![0];
        let (mut rows, many) = (0, lengths.len() > MANY_PIECES);
        for (index, length) in lengths.iter().enumerate() {
            rows += length;
            let so_far = rows - starts[starts.len() - 1];
            if !many || so_far >= SHORT_ROWS || lengths.get(index + 1).is_none_or(|next| so_far + next > PIECE_ROWS) {
                starts.push(rows);
                runs.push(index + 1);
            }
        }
        if runs.len() > PIECE_ROWS {
            refuse!("{rows} rows are too many to hold in memory at once; use {}", opt("memory"));
        }
        if many {
            spread(&mut columns).try_for_each(|column| {
                *column = runs.windows(2).map(|run| join(&column[run[0]..run[1]])).collect::<Result<_>>()?;
                Ok(())
            })?;
        }
        Ok(Self { columns, starts })
    }
}

/// Several pieces of a column as one array, without a dictionary.
pub(crate) fn join(arrays: &[ArrayRef]) -> Result<ArrayRef> {
    let plain = arrays.iter().map(|array| arrow_cast::cast(array, value_type(array.data_type())));
    let plain = plain.collect::<Result<Vec<_>, _>>()?;
    Ok(arrow_select::concat::concat(&plain.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?)
}
