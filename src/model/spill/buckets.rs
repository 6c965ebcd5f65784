//! Rows on disk, sorted into buckets by a hash of their keys.

use arrow_array::{Array, ArrayRef, RecordBatch};
use rayon::prelude::*;

use super::{
    buffer::{Buffer, numbered},
    keys,
    store::{Extent, Store},
};
use crate::{
    base::error::Result,
    data::{
        design::{Known, Plan},
        input::{Frame, Piece, Role, value_type},
    },
};

/// With this many, a bucket is seldom too large for memory, and each write is still long.
const BUCKETS: usize = 256;

#[derive(Clone, Default)]
pub(super) struct Bucket {
    pub extents: Vec<Extent>,
    pub rows: usize,
    /// The memory that fitting it takes.
    pub cost: usize,
    first_hash: Option<u64>,
    pub has_several_groups: bool,
}

/// Its pieces have one more column than the plan: each row's place in the input.
pub(super) struct Buckets {
    store: Store,
    seed: u64,
    pub buckets: Vec<Bucket>,
    /// Pieces without rows that show each type that the columns have had.
    pub prototypes: Vec<Piece>,
    pub known: Known,
    /// What reading the table showed, for its owner.
    pub notes: Vec<String>,
}

impl Buckets {
    /// Each `seed` spreads the keys in another way.
    pub fn new(seed: u64) -> Self {
        let buckets = vec![Bucket::default(); BUCKETS];
        Self { store: Store::new(0), seed, buckets, prototypes: Vec::new(), known: Known::default(), notes: Vec::new() }
    }

    pub fn add(&mut self, plan: &Plan, Buffer { pieces, cost, rows }: Buffer) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        let hashes = pieces.par_iter().map(|piece| keys::hashes(piece, &plan.keys, self.seed)).collect::<Vec<_>>();
        self.known.note_declared(plan, &pieces);
        self.known.note_text(plan, &pieces)?;
        let Frame { mut columns, starts } = Frame::new(pieces, &[plan.uses(), vec![("row", Role::Value)]].concat())?;
        self.known.note_levels(plan, &columns)?;
        self.note_types(&columns);
        columns
            .par_iter_mut()
            .flatten()
            .try_for_each(|array| arrow_cast::cast(array, value_type(array.data_type())).map(|plain| *array = plain))?;

        let mut places: Vec<Vec<(u32, u32)>> = vec![Vec::new(); BUCKETS];
        let all = starts
            .windows(2)
            .zip(0..)
            .flat_map(|(ends, piece)| (0..(ends[1] - ends[0]) as u32).map(move |row| (piece, row)));
        for (place, hash) in all.zip(hashes.into_iter().flatten()) {
            let index = (hash >> 32) as usize % BUCKETS;
            let bucket = &mut self.buckets[index];
            bucket.has_several_groups |= *bucket.first_hash.get_or_insert(hash) != hash;
            places[index].push(place);
        }
        let columns: Vec<Vec<&dyn Array>> =
            columns.iter().map(|column| column.iter().map(AsRef::as_ref).collect()).collect();
        self.buckets.par_iter_mut().zip(places).try_for_each(|(bucket, places)| {
            for places in places.chunks(crate::data::input::PIECE_ROWS) {
                let places: Vec<(usize, usize)> =
                    places.iter().map(|&(piece, row)| (piece as usize, row as usize)).collect();
                let column =
                    |arrays: &Vec<&dyn Array>| Ok(("", arrow_select::interleave::interleave(arrays, &places)?));
                let batch = RecordBatch::try_from_iter(columns.iter().map(column).collect::<Result<Vec<_>>>()?)?;
                bucket.extents.push(self.store.put(&batch)?);
            }
            bucket.rows += places.len();
            bucket.cost += places.len() * cost.div_ceil(rows);
            Ok(())
        })
    }

    fn note_types(&mut self, columns: &[Vec<ArrayRef>]) {
        let empty = |array: &ArrayRef| arrow_array::new_empty_array(value_type(array.data_type()));
        let prototype = Piece { rows: 0, columns: columns.iter().map(|column| empty(&column[0])).collect() };
        if !self.prototypes.iter().any(|known| known.columns == prototype.columns) {
            self.prototypes.push(prototype);
        }
    }

    pub fn piece(&self, extent: Extent) -> Result<Piece> {
        let batch = self.store.get(extent)?;
        Ok(Piece { rows: batch.num_rows(), columns: batch.columns().to_vec() })
    }

    /// The same rows as `bucket`, spread over new buckets.
    pub fn split(&self, plan: &Plan, bucket: &Bucket, limit: usize) -> Result<Self> {
        let (mut finer, mut buffer) = (Self::new(self.seed + 1), Buffer::default());
        for &extent in &bucket.extents {
            buffer.push(self.piece(extent)?);
            if buffer.cost > limit {
                finer.add(plan, std::mem::take(&mut buffer))?;
            }
        }
        finer.add(plan, buffer)?;
        Ok(Self { prototypes: self.prototypes.clone(), known: self.known.clone(), ..finer })
    }
}

/// Takes a table's pieces to buckets.
pub(super) struct Feeder<'a> {
    plan: &'a Plan,
    limit: usize,
    buckets: Buckets,
    buffer: Buffer,
    rows: usize,
}

impl<'a> Feeder<'a> {
    pub fn new(plan: &'a Plan, limit: usize) -> Self {
        Self { plan, limit, buckets: Buckets::new(1), buffer: Buffer::default(), rows: 0 }
    }

    pub fn push(&mut self, piece: Piece) -> Result<()> {
        for piece in numbered(&piece, &mut self.rows, self.limit) {
            self.buffer.push(piece);
            if self.buffer.cost > self.limit {
                self.buckets.add(self.plan, std::mem::take(&mut self.buffer))?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self, notes: Vec<String>) -> Result<Buckets> {
        self.buckets.add(self.plan, self.buffer).map(|()| Buckets { notes, ..self.buckets })
    }
}
