//! Finds the groups of a table, in key order.

mod keys;
mod sort;

use std::{ops::Range, sync::Arc};

use arrow_array::{Array, ArrayRef, UInt32Array};
use arrow_buffer::{ArrowNativeType, ScalarBuffer};
use arrow_select::take::take_arrays;
use keys::Combined;
pub(crate) use keys::Key;
use rayon::prelude::*;
use sort::{GroupCodes, arrange, permute, permuted, sort};

use crate::{
    base::{
        error::Result,
        parallel::{split_mut, spread},
        text::quote,
    },
    data::{input::PIECE_ROWS, labels::Collation},
};

/// One key column.
pub(crate) struct KeyColumn<'a> {
    pub name: &'a str,
    pub pieces: Vec<ArrayRef>,
    pub collation: Collation,
}

/// The table's rows, taken group by group.
pub(crate) struct Groups {
    pub keys: Vec<Key>,
    /// Group `g` has rows `offsets[g]..offsets[g + 1]` of the grouped order.
    pub offsets: Arc<[usize]>,
    /// Each piece's first row in the input, then the number of rows.
    pub starts: Vec<usize>,
    /// For each grouped row, its piece times `PIECE_ROWS` plus its place in that piece. `None`
    /// where the input is already in order.
    pub positions: Option<Vec<u32>>,
    /// For each piece that [`Self::arranged`] reorders, the row at each place.
    pub arrangements: Vec<Option<Vec<u16>>>,
}

impl Groups {
    /// `starts` has each piece's first row, then the number of rows. Rows keep their order within a group.
    pub fn new(keys: Vec<KeyColumn<'_>>, starts: Vec<usize>) -> Result<Self> {
        if keys.is_empty() {
            return Ok(Self {
                keys: Vec::new(),
                offsets: [0, starts[starts.len() - 1]].into(),
                starts,
                positions: None,
                arrangements: Vec::new(),
            });
        }
        let in_piece = |piece: usize| Runs::find(keys.iter().map(|key| Arc::clone(&key.pieces[piece])).collect());
        let mut runs: Vec<Runs> = spread(0..starts.len() - 1).try_map(in_piece)?;

        let mut combined = Combined::default();
        for KeyColumn { name, pieces, collation } in keys {
            drop(pieces);
            let heads: Vec<ArrayRef> = runs.iter_mut().map(|runs| runs.heads.remove(0)).collect();
            let (labels, codes) =
                collation.code(&heads).map_err(|why| why.about(format_args!("key {}", quote(name))))?;
            drop(heads);
            combined = combined.and(name, labels, codes)?;
        }
        let (count, mut codes) = (combined.count(), std::mem::take(&mut combined.codes));
        let rows = starts[starts.len() - 1];
        let arrangement = |(piece, (codes, runs)): (usize, (&mut Vec<u32>, &mut Runs))| {
            arrange(piece, codes, &mut runs.ends, count, rows)
        };
        let arrangements = spread(codes.iter_mut().zip(&mut runs).enumerate()).map(arrangement);
        let pieces: Vec<GroupCodes<'_>> =
            codes.iter().zip(&runs).map(|(codes, runs)| GroupCodes { codes, ends: runs.ends.as_deref() }).collect();
        let (used, offsets, positions) = sort(&pieces, count, rows);
        Ok(Self { keys: combined.keys(&used)?, offsets: offsets.into(), starts, positions, arrangements })
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn rows(&self) -> usize {
        self.offsets[self.len()]
    }

    pub fn rows_of(&self, group: usize) -> Range<usize> {
        self.offsets[group]..self.offsets[group + 1]
    }

    /// A column's pieces with their values at the places that `positions` counts.
    pub fn arranged<T: ArrowNativeType>(&self, pieces: Vec<ScalarBuffer<T>>) -> Vec<ScalarBuffer<T>> {
        if self.arrangements.iter().all(Option::is_none) {
            return pieces;
        }
        let arrange = |scratch: &mut Vec<T>, (piece, arrangement): (ScalarBuffer<T>, &Option<Vec<u16>>)| {
            let Some(rows) = arrangement else { return piece };
            // Permute in place if nothing else refers to the buffer, and otherwise copy.
            match piece.into_inner().into_vec::<T>() {
                Ok(mut own) => {
                    permute(&mut own, rows, scratch);
                    own.into()
                }
                Err(shared) => permuted(shared.typed_data::<T>(), rows).into(),
            }
        };
        spread(pieces.into_iter().zip(&self.arrangements)).map_with(Vec::new, arrange)
    }

    /// The piece of each of some grouped rows, and the row's number in it as it came.
    pub fn places(&self, rows: impl Iterator<Item = usize>) -> impl Iterator<Item = (usize, usize)> {
        self.arranged_places(rows).map(|(piece, place)| match self.arrangements.get(piece) {
            Some(Some(rows)) => (piece, rows[place].into()),
            _ => (piece, place),
        })
    }

    /// Like [`Self::places`], with the places that [`Self::arranged`] gives them.
    pub fn arranged_places(&self, rows: impl Iterator<Item = usize>) -> impl Iterator<Item = (usize, usize)> {
        let mut piece = 0;
        rows.map(move |row| match &self.positions {
            Some(positions) => (positions[row] as usize / PIECE_ROWS, positions[row] as usize % PIECE_ROWS),
            None => {
                if !(self.starts[piece]..self.starts[piece + 1]).contains(&row) {
                    piece = self.piece_of(row).0;
                }
                (piece, row - self.starts[piece])
            }
        })
    }

    /// The group of a grouped row.
    pub fn group_of(&self, row: usize) -> usize {
        self.offsets.partition_point(|&start| start <= row) - 1
    }

    /// Sorts the rows of each group by `instants`, which has one for each grouped row and is sorted along.
    pub fn sort_rows(&mut self, instants: &mut [i64]) {
        let in_order =
            || self.arranged_places(0..self.rows()).map(|(piece, row)| (piece * PIECE_ROWS + row) as u32).collect();
        let mut positions: Vec<u32> =
            if self.positions.is_none() { in_order() } else { self.positions.take().unwrap_or_default() };
        let lengths = || self.offsets.windows(2).map(|ends| ends[1] - ends[0]);
        let groups = split_mut(instants, lengths()).into_par_iter().zip(split_mut(&mut positions, lengths()));
        groups.for_each_init(Vec::new, |pairs, (instants, positions)| {
            pairs.clear();
            pairs.extend(instants.iter().copied().zip(positions.iter().copied()));
            if pairs.len() > PIECE_ROWS {
                pairs.par_sort_unstable()
            } else {
                pairs.sort_unstable()
            }
            for (at, pair) in pairs.iter().enumerate() {
                (instants[at], positions[at]) = *pair;
            }
        });
        self.positions = Some(positions);
    }

    /// The piece that holds a row of the input, and the row's place in it.
    #[inline]
    pub fn piece_of(&self, row: usize) -> (usize, usize) {
        let piece = self.starts[1..self.starts.len() - 1].partition_point(|&start| start <= row);
        (piece, row - self.starts[piece])
    }
}

/// A piece's keys, run-length encoded if equal keys come in runs.
struct Runs {
    heads: Vec<ArrayRef>,
    ends: Option<Vec<u32>>,
}

impl Runs {
    fn find(keys: Vec<ArrayRef>) -> Result<Self> {
        const SAMPLE: usize = 256;
        let sample: Vec<ArrayRef> = keys.iter().map(|key| key.slice(0, key.len().min(SAMPLE))).collect();
        let in_runs = arrow_ord::partition::partition(&sample).is_ok_and(|runs| runs.len() <= SAMPLE / 2);
        if !in_runs {
            return Ok(Self { heads: keys, ends: None });
        }
        let runs = arrow_ord::partition::partition(&keys)?.ranges();
        let firsts = UInt32Array::from_iter_values(runs.iter().map(|run| run.start as u32));
        Ok(Self {
            heads: take_arrays(&keys, &firsts, None)?,
            ends: Some(runs.iter().map(|run| run.end as u32).collect()),
        })
    }
}
