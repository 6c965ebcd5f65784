//! Rows on disk, sorted into buckets by a hash of their keys.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef};

use super::{
    Room,
    buffer::{Buffer, numbered},
    costs::{Tally, hashes},
};
use crate::{
    base::{error::Result, parallel::spread, text::quote},
    data::{
        design::{Known, Plan},
        input::{Frame, PIECE_ROWS, Piece, Role, value_type},
        sizes::{ARRAY_BYTES, plain_bytes},
        store::{Shape, Store, Stored},
    },
};

/// With this many, a bucket is seldom too large for memory, and each write is still long.
const BUCKETS: usize = 256;

/// What every part holds for each level of a category, beside a few copies of its text.
const LEVEL_BYTES: usize = 120;

#[derive(Clone, Default)]
pub(super) struct Bucket {
    pub stored: Vec<Stored>,
    pub tally: Tally,
}

/// Its pieces have one more column than the plan: each row's place in the input.
pub(super) struct Buckets {
    store: Store,
    seed: u64,
    pub buckets: Vec<Bucket>,
    /// Each combination of types that the columns have had.
    shapes: Vec<Arc<Shape>>,
    pub known: Known,
    /// What reading the table showed, for its owner.
    pub notes: Vec<String>,
}

impl Buckets {
    /// Each `seed` spreads the keys in another way.
    pub fn new(seed: u64) -> Self {
        let buckets = vec![Bucket::default(); BUCKETS];
        Self { store: Store::new(0), seed, buckets, shapes: Vec::new(), known: Known::default(), notes: Vec::new() }
    }

    fn add(&mut self, plan: &Plan, Buffer { pieces, tally, .. }: Buffer, room: &Room) -> Result<()> {
        if tally.rows == 0 {
            return Ok(());
        }
        let hashes = spread(&pieces).map(|piece| hashes(plan, piece, self.seed));
        self.known.note_declared(plan, &pieces);
        self.known.note_text(plan, &pieces)?;
        let Frame { mut columns, starts } = Frame::new(pieces, &[plan.uses(), vec![("row", Role::Value)]].concat())?;
        self.known.note_levels(plan, &columns)?;
        self.weigh_levels(plan, room)?;
        let flatten = |array: &mut ArrayRef| {
            let plain = value_type(array.data_type());
            if plain != array.data_type() {
                *array = arrow_cast::cast(array, plain)?;
            }
            Ok(())
        };
        spread(columns.iter_mut().flatten()).try_for_each(flatten)?;
        let shape = self.shape(Shape::new(columns.iter().map(|column| column[0].data_type().clone()).collect()));

        let mut places: Vec<Vec<(u32, u32)>> = vec![Vec::new(); BUCKETS];
        let mut all = starts
            .windows(2)
            .zip(0..)
            .flat_map(|(ends, piece)| (0..(ends[1] - ends[0]) as u32).map(move |row| (piece, row)));
        for [groups, cells] in hashes {
            for (row, (hash, place)) in groups.into_iter().zip(all.by_ref()).enumerate() {
                let index = (hash >> 16) as usize % BUCKETS;
                self.buckets[index].tally.groups.note(hash);
                cells.get(row).inspect(|&&cell| self.buckets[index].tally.cells.note(cell));
                places[index].push(place);
            }
        }
        let length = (room.piece_bytes / tally.bytes.div_ceil(tally.rows).max(1)).clamp(1, PIECE_ROWS);
        spread(self.buckets.iter_mut().zip(places)).try_for_each(|(bucket, places)| {
            for places in places.chunks(length) {
                let places: Vec<(usize, usize)> =
                    places.iter().map(|&(piece, row)| (piece as usize, row as usize)).collect();
                let stored = self.store.put(&shape, places.len(), |need| {
                    let arrays: Vec<&dyn Array> = columns[need].iter().map(AsRef::as_ref).collect();
                    Ok(arrow_select::interleave::interleave(&arrays, &places)?)
                })?;
                bucket.tally.bytes += stored.bytes();
                bucket.stored.push(stored);
            }
            bucket.tally.rows += places.len();
            bucket.tally.key_bytes += places.len() * tally.key_bytes.div_ceil(tally.rows);
            bucket.tally.coded_terms = bucket.tally.coded_terms.max(tally.coded_terms);
            Ok(())
        })
    }

    fn weigh_levels(&self, plan: &Plan, room: &Room) -> Result<()> {
        let categories = || (0..plan.needs.len()).filter_map(|need| Some((need, self.known.distinct(need)?)));
        let bytes = categories().map(|(_, levels)| LEVEL_BYTES * levels.len() + 4 * plain_bytes(levels)).sum();
        room.limit.require(bytes, || {
            let (need, levels) =
                categories().map(|(need, levels)| (need, levels.len())).max_by_key(|own| own.1).unwrap_or_default();
            format!("the {levels} or more levels of {}", quote(&plan.names[need]))
        })
    }

    /// The known shape that has these types.
    fn shape(&mut self, new: Arc<Shape>) -> Arc<Shape> {
        self.shapes.iter().find(|known| known.types == new.types).cloned().unwrap_or_else(|| {
            self.shapes.push(Arc::clone(&new));
            new
        })
    }

    /// Pieces without rows that show each type that the columns have had.
    pub fn prototypes(&self) -> impl Iterator<Item = Piece> {
        self.shapes.iter().map(|shape| Piece { rows: 0, columns: shape.empty() })
    }

    pub fn piece(&self, run: &[Stored]) -> Result<Piece> {
        Ok(Piece { rows: run.iter().map(|stored| stored.rows).sum(), columns: self.store.get_joined(run)? })
    }

    /// The same rows as `bucket`, spread over new buckets.
    pub fn split(&self, plan: &Plan, bucket: &Bucket, room: &Room) -> Result<Self> {
        let finer = Self { shapes: self.shapes.clone(), ..Self::new(self.seed + 1) };
        let mut feeder = Feeder { buckets: finer, ..Feeder::new(plan, room) };
        runs(&bucket.stored).into_iter().try_for_each(|run| feeder.push_numbered(self.piece(run)?))?;
        Ok(Self { known: self.known.clone(), ..feeder.finish(Vec::new())? })
    }
}

/// Cuts `all` into runs to read as one piece each, so that no piece's arrays outweigh its values.
pub(super) fn runs(all: &[Stored]) -> Vec<&[Stored]> {
    let mut rows = 0;
    let joins = |last: &Stored, next: &Stored| {
        rows += last.rows;
        let joins = Arc::ptr_eq(&last.shape, &next.shape) && rows + next.rows <= ARRAY_BYTES / 2;
        rows *= usize::from(joins);
        joins
    };
    all.chunk_by(joins).collect()
}

/// Takes a table's pieces to buckets.
pub(super) struct Feeder<'a> {
    plan: &'a Plan,
    room: Room,
    buckets: Buckets,
    buffer: Buffer,
    rows: usize,
}

impl<'a> Feeder<'a> {
    pub fn new(plan: &'a Plan, room: &Room) -> Self {
        Self { plan, room: room.clone(), buckets: Buckets::new(1), buffer: Buffer::default(), rows: 0 }
    }

    pub fn push(&mut self, piece: Piece) -> Result<()> {
        let first = self.rows;
        self.rows += piece.rows;
        numbered(&piece, &mut { first }, self.room.bytes).try_for_each(|piece| self.push_numbered(piece))
    }

    fn push_numbered(&mut self, piece: Piece) -> Result<()> {
        self.buffer.push(self.plan, piece);
        let Tally { rows, bytes, .. } = self.buffer.tally;
        if bytes + 32 * rows > self.room.bytes / 4 {
            self.buckets.add(self.plan, std::mem::take(&mut self.buffer), &self.room)?;
        }
        Ok(())
    }

    pub fn finish(mut self, notes: Vec<String>) -> Result<Buckets> {
        self.buckets.add(self.plan, self.buffer, &self.room).map(|()| Buckets { notes, ..self.buckets })
    }
}
