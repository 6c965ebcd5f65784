//! Rows on disk, sorted into buckets by a hash of their keys.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef};

use super::{
    MemoryBudget,
    buffer::{Buffer, numbered},
    costs::{RowStatistics, hashes},
};
use crate::{
    base::{error::Result, parallel::spread, text::quote},
    data::{
        design::{KnownLabels, Plan},
        input::{ChunkedColumns, PIECE_ROWS, Piece, Role, value_type},
        sizes::{ARRAY_BYTES, plain_bytes},
        store::{Store, StoredBatch, StoredSchema},
    },
};

/// The number of hash partitions. With this many a bucket seldom exceeds memory, and each write is still large.
const BUCKETS: usize = 256;

/// The bytes that every part holds for each level of a category, not counting copies of its text.
const LEVEL_BYTES: usize = 120;

#[derive(Clone, Default)]
pub(super) struct Bucket {
    pub stored: Vec<StoredBatch>,
    pub statistics: RowStatistics,
}

/// Its pieces have one more column than the plan: each row's place in the input.
pub(super) struct Buckets {
    store: Store,
    seed: u64,
    pub buckets: Vec<Bucket>,
    /// Each combination of types that the columns have had.
    shapes: Vec<Arc<StoredSchema>>,
    pub known: KnownLabels,
    /// Notes for the user from reading the table.
    pub notes: Vec<String>,
}

impl Buckets {
    /// Each `seed` gives a different hash function, so that a bucket can be split again.
    pub fn new(seed: u64) -> Self {
        let buckets = vec![Bucket::default(); BUCKETS];
        Self {
            store: Store::new(0),
            seed,
            buckets,
            shapes: Vec::new(),
            known: KnownLabels::default(),
            notes: Vec::new(),
        }
    }

    fn add(&mut self, plan: &Plan, Buffer { pieces, statistics, .. }: Buffer, budget: &MemoryBudget) -> Result<()> {
        if statistics.rows == 0 {
            return Ok(());
        }
        let hashes = spread(&pieces).map(|piece| hashes(plan, piece, self.seed));
        self.known.note_declared(plan, &pieces);
        self.known.note_text(plan, &pieces)?;
        let ChunkedColumns { mut columns, starts } =
            ChunkedColumns::new(pieces, &[plan.uses(), vec![("row", Role::Value)]].concat())?;
        self.known.note_levels(plan, &columns)?;
        self.weigh_levels(plan, budget)?;
        let flatten = |array: &mut ArrayRef| {
            let plain = value_type(array.data_type());
            if plain != array.data_type() {
                *array = arrow_cast::cast(array, plain)?;
            }
            Ok(())
        };
        spread(columns.iter_mut().flatten()).try_for_each(flatten)?;
        let shape = self.shape(StoredSchema::new(columns.iter().map(|column| column[0].data_type().clone()).collect()));

        let mut places: Vec<Vec<(u32, u32)>> = vec![Vec::new(); BUCKETS];
        let mut all = starts
            .windows(2)
            .zip(0..)
            .flat_map(|(ends, piece)| (0..(ends[1] - ends[0]) as u32).map(move |row| (piece, row)));
        for [groups, cells] in hashes {
            for (row, (hash, place)) in groups.into_iter().zip(all.by_ref()).enumerate() {
                let index = (hash >> 16) as usize % BUCKETS;
                self.buckets[index].statistics.groups.note(hash);
                cells.get(row).inspect(|&&cell| self.buckets[index].statistics.cells.note(cell));
                places[index].push(place);
            }
        }
        let length = (budget.piece_bytes / statistics.bytes.div_ceil(statistics.rows).max(1)).clamp(1, PIECE_ROWS);
        spread(self.buckets.iter_mut().zip(places)).try_for_each(|(bucket, places)| {
            for places in places.chunks(length) {
                let places: Vec<(usize, usize)> =
                    places.iter().map(|&(piece, row)| (piece as usize, row as usize)).collect();
                let stored = self.store.put(&shape, places.len(), |need| {
                    let arrays: Vec<&dyn Array> = columns[need].iter().map(AsRef::as_ref).collect();
                    Ok(arrow_select::interleave::interleave(&arrays, &places)?)
                })?;
                bucket.statistics.bytes += stored.bytes();
                bucket.stored.push(stored);
            }
            bucket.statistics.rows += places.len();
            bucket.statistics.key_bytes += places.len() * statistics.key_bytes.div_ceil(statistics.rows);
            bucket.statistics.coded_terms = bucket.statistics.coded_terms.max(statistics.coded_terms);
            Ok(())
        })
    }

    fn weigh_levels(&self, plan: &Plan, budget: &MemoryBudget) -> Result<()> {
        let categories = || (0..plan.needs.len()).filter_map(|need| Some((need, self.known.distinct(need)?)));
        let bytes = categories().map(|(_, levels)| LEVEL_BYTES * levels.len() + 4 * plain_bytes(levels)).sum();
        budget.limit.require(bytes, || {
            let (need, levels) =
                categories().map(|(need, levels)| (need, levels.len())).max_by_key(|own| own.1).unwrap_or_default();
            format!("the {levels} or more levels of {}", quote(&plan.names[need]))
        })
    }

    /// Interns a schema: returns the known one with the same types, or else adds this one.
    fn shape(&mut self, new: Arc<StoredSchema>) -> Arc<StoredSchema> {
        self.shapes.iter().find(|known| known.types == new.types).cloned().unwrap_or_else(|| {
            self.shapes.push(Arc::clone(&new));
            new
        })
    }

    /// Pieces without rows that show each type that the columns have had.
    pub fn prototypes(&self) -> impl Iterator<Item = Piece> {
        self.shapes.iter().map(|shape| Piece { rows: 0, columns: shape.empty() })
    }

    pub fn piece(&self, run: &[StoredBatch]) -> Result<Piece> {
        Ok(Piece { rows: run.iter().map(|stored| stored.rows).sum(), columns: self.store.get_joined(run)? })
    }

    /// The same rows as `bucket`, spread over new buckets.
    pub fn split(&self, plan: &Plan, bucket: &Bucket, budget: &MemoryBudget) -> Result<Self> {
        let finer = Self { shapes: self.shapes.clone(), ..Self::new(self.seed + 1) };
        let mut partitioner = Partitioner { buckets: finer, ..Partitioner::new(plan, budget) };
        runs(&bucket.stored).into_iter().try_for_each(|run| partitioner.push_numbered(self.piece(run)?))?;
        Ok(Self { known: self.known.clone(), ..partitioner.finish(Vec::new())? })
    }
}

/// Splits `all` into runs that are each read as one piece, so that the arrays' overhead stays small beside their
/// values.
pub(super) fn runs(all: &[StoredBatch]) -> Vec<&[StoredBatch]> {
    let mut rows = 0;
    let joins = |last: &StoredBatch, next: &StoredBatch| {
        rows += last.rows;
        let joins = Arc::ptr_eq(&last.shape, &next.shape) && rows + next.rows <= ARRAY_BYTES / 2;
        rows *= usize::from(joins);
        joins
    };
    all.chunk_by(joins).collect()
}

/// Distributes a table's rows over the buckets.
pub(super) struct Partitioner<'a> {
    plan: &'a Plan,
    budget: MemoryBudget,
    buckets: Buckets,
    buffer: Buffer,
    rows: usize,
}

impl<'a> Partitioner<'a> {
    pub fn new(plan: &'a Plan, budget: &MemoryBudget) -> Self {
        Self { plan, budget: budget.clone(), buckets: Buckets::new(1), buffer: Buffer::default(), rows: 0 }
    }

    pub fn push(&mut self, piece: Piece) -> Result<()> {
        let first = self.rows;
        self.rows += piece.rows;
        numbered(&piece, &mut { first }, self.budget.bytes).try_for_each(|piece| self.push_numbered(piece))
    }

    fn push_numbered(&mut self, piece: Piece) -> Result<()> {
        self.buffer.push(self.plan, piece);
        let RowStatistics { rows, bytes, .. } = self.buffer.statistics;
        if bytes + 32 * rows > self.budget.bytes / 4 {
            self.buckets.add(self.plan, std::mem::take(&mut self.buffer), &self.budget)?;
        }
        Ok(())
    }

    pub fn finish(mut self, notes: Vec<String>) -> Result<Buckets> {
        self.buckets.add(self.plan, self.buffer, &self.budget).map(|()| Buckets { notes, ..self.buckets })
    }
}
