//! Finds the groups of a table, in key order, without moving its rows.

mod codes;
mod collation;

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use arrow_array::{Array, ArrayRef, Int64Array, UInt32Array, cast::AsArray, types::Int64Type};
use arrow_select::take::{take, take_arrays};
pub(crate) use codes::{Coded, sortable};
use rayon::prelude::*;

use crate::{
    error::{Error, Result},
    formula::quote,
    input::PIECE_ROWS,
    options::Options,
    output::display,
    parallel::split_mut,
};

/// One key column.
pub(crate) struct Key<'a> {
    pub name: &'a str,
    pub pieces: Vec<ArrayRef>,
    /// How to read it, if it is text that may stand for numbers or dates.
    pub untyped: Option<&'a Options>,
}

/// The table's rows, taken group by group.
pub(crate) struct Groups {
    /// For each key, its value in each group.
    pub keys: Vec<ArrayRef>,
    /// Group `g` has rows `offsets[g]..offsets[g + 1]` of the grouped order.
    pub offsets: Arc<[usize]>,
    /// Each piece's first row in the input, then the number of rows.
    pub starts: Vec<usize>,
    /// For each grouped row, its piece times `PIECE_ROWS` plus its place in that piece. `None`
    /// where the input is already in order.
    pub positions: Option<Vec<u32>>,
}

impl Groups {
    /// `starts` are the frame's. Rows keep their order within a group.
    pub fn new(keys: Vec<Key<'_>>, starts: Vec<usize>) -> Result<Self> {
        if keys.is_empty() {
            return Ok(Self {
                keys: Vec::new(),
                offsets: [0, starts[starts.len() - 1]].into(),
                starts,
                positions: None,
            });
        }
        let in_piece = |piece: usize| Runs::find(keys.iter().map(|key| Arc::clone(&key.pieces[piece])).collect());
        let mut runs: Vec<Runs> = (0..starts.len() - 1).into_par_iter().map(in_piece).collect::<Result<_>>()?;

        let mut combined: Option<Combined> = None;
        for Key { name, pieces, untyped } in keys {
            drop(pieces);
            let heads: Vec<ArrayRef> = runs.iter_mut().map(|runs| runs.heads.remove(0)).collect();
            let mut coded = Coded::new(&heads).map_err(|why| Error::Input(format!("key {}: {why}", quote(name))))?;
            drop(heads);
            if let Some(options) = untyped {
                coded.collate(options, false)?;
            }
            combined = Some(match combined {
                None => Combined { levels: vec![coded.levels], codes: coded.codes },
                Some(earlier) => earlier.and(coded)?,
            });
        }
        let Combined { levels, codes } = combined.expect("there is a key");
        let pieces: Vec<Entries<'_>> =
            codes.iter().zip(&runs).map(|(codes, runs)| Entries { codes, ends: runs.ends.as_deref() }).collect();
        let (used, offsets, positions) = sort(&pieces, levels[0].len(), starts[starts.len() - 1]);
        Ok(Self {
            keys: take_arrays(&levels, &UInt32Array::from(used), None)?,
            offsets: offsets.into(),
            starts,
            positions,
        })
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

    /// The piece of each of some grouped rows, and the row's place in it.
    pub fn places(&self, rows: impl Iterator<Item = usize>) -> impl Iterator<Item = (usize, usize)> {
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
        let in_order = || self.places(0..self.rows()).map(|(piece, row)| (piece * PIECE_ROWS + row) as u32).collect();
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

    /// A group's keys as text.
    pub fn label(&self, group: usize) -> Result<Vec<String>> {
        self.keys.iter().map(|key| Ok(display(&key.slice(group, 1))?.iter().flatten().collect())).collect()
    }

    /// Names a group in a message, after a noun; nothing if there are no keys.
    pub fn describe(&self, group: usize) -> Result<String> {
        let keys: Vec<String> = self.label(group)?.iter().map(|key| quote(key)).collect();
        Ok(if keys.is_empty() { String::new() } else { format!(" of the group {}", keys.join(", ")) })
    }

    /// The piece that holds a row of the input, and the row's place in it.
    #[inline]
    pub fn piece_of(&self, row: usize) -> (usize, usize) {
        let piece = self.starts[1..self.starts.len() - 1].partition_point(|&start| start <= row);
        (piece, row - self.starts[piece])
    }
}

/// A piece's keys, only once for each run of equal ones if they come in runs.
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

/// Several keys as one code.
struct Combined {
    /// For each key, its value under each code.
    levels: Vec<ArrayRef>,
    codes: Vec<Vec<u32>>,
}

impl Combined {
    fn and(self, next: Coded) -> Result<Self> {
        // With up to 2^32 levels on each side, a pair fits 64 bits but may need the sign bit.
        let radix = next.levels.len() as u64;
        let pair = |(&first, second): (&u32, u32)| (u64::from(first) * radix + u64::from(second)) as i64 ^ i64::MIN;
        let pairs = self.codes.into_par_iter().zip(next.codes).map(|(first, second)| {
            Arc::new(Int64Array::from_iter_values(first.iter().zip(second).map(pair))) as ArrayRef
        });
        let Coded { levels: pairs, codes } = Coded::new(&pairs.collect::<Vec<_>>())?;
        let pairs = pairs.as_primitive::<Int64Type>().iter().flatten().map(|pair| (pair ^ i64::MIN) as u64);
        let (first, second): (Vec<u32>, Vec<u32>) =
            pairs.map(|pair| ((pair / radix) as u32, (pair % radix) as u32)).unzip();
        let mut levels = take_arrays(&self.levels, &UInt32Array::from(first), None)?;
        levels.push(take(&next.levels, &UInt32Array::from(second), None)?);
        Ok(Self { levels, codes })
    }
}

/// A piece's group codes: one for each row, or for each run that `ends` gives.
#[derive(Clone, Copy)]
struct Entries<'a> {
    codes: &'a [u32],
    ends: Option<&'a [u32]>,
}

impl Entries<'_> {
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
fn sort(pieces: &[Entries<'_>], codes: usize, rows: usize) -> (Vec<u32>, Vec<usize>, Option<Vec<u32>>) {
    // Each share has a count for every code, and together those should not outgrow the rows.
    let shares = rayon::current_num_threads().min(rows / codes.max(1)).max(1);
    let share = pieces.len().div_ceil(shares);
    let count = |pieces: &[Entries<'_>]| {
        let mut counts = vec![0; codes];
        pieces.iter().for_each(|piece| piece.for_each(|code, rows| counts[code] += rows.end - rows.start));
        counts
    };
    let mut cursors: Vec<Vec<u32>> = pieces.par_chunks(share).map(count).collect();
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

    // Every row has a place of its own; the atomics only say so to the compiler.
    let positions: Vec<AtomicU32> = (0..rows).into_par_iter().map(|_| AtomicU32::new(0)).collect();
    pieces.par_chunks(share).zip(cursors).enumerate().for_each(|(index, (pieces, mut cursors))| {
        for (piece, number) in pieces.iter().zip(index * share..) {
            piece.for_each(|code, rows| {
                for row in rows {
                    positions[cursors[code] as usize].store((number * PIECE_ROWS) as u32 + row, Ordering::Relaxed);
                    cursors[code] += 1;
                }
            });
        }
    });
    (used, offsets, Some(positions.into_iter().map(AtomicU32::into_inner).collect()))
}
