//! Keeps each part's table, then merges them into the order that one fit in memory would give.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap},
    sync::Arc,
};

use arrow_array::{ArrayRef, RecordBatch, UInt64Array, cast::AsArray, new_null_array, types::UInt64Type};
use arrow_schema::{DataType, FieldRef, Schema, SchemaRef};

use super::{MemoryBudget, ranks::Ranks, wide_rows};
use crate::{
    base::{error::Result, memory::SPARE, parallel::pipeline},
    data::{
        design::{Design, TermColumn},
        sizes::{ARRAY_BYTES, plain_bytes},
        store::{Store, StoredBatch, StoredSchema},
    },
    numeric::batch::segments,
    results::tables::{CHUNK_CELLS, Chunk, ChunkJob, Chunks, Table},
};

/// Bytes in a stored batch. The merge holds one or two for each run.
const STORED_BYTES: usize = 1 << 17;

/// A sorted run of the external merge sort, such as the table of one part.
struct Run {
    schema: SchemaRef,
    shape: Arc<StoredSchema>,
    /// The last column of each batch is the rows' sort key.
    batches: Vec<StoredBatch>,
    /// Whether the sort keys are already ranks in the whole table, and not group numbers.
    is_ranked: bool,
}

pub(super) struct Results {
    budget: MemoryBudget,
    store: Store,
    runs: Vec<Run>,
    /// The columns before and after those of the terms, which only `wide` has.
    around: Option<(Vec<FieldRef>, Vec<FieldRef>)>,
    terms: BTreeMap<Option<TermColumn>, FieldRef>,
}

impl Results {
    pub fn new(budget: &MemoryBudget) -> Self {
        Self {
            budget: budget.clone(),
            store: Store::new(budget.bytes / 16),
            runs: Vec::new(),
            around: None,
            terms: BTreeMap::new(),
        }
    }

    /// Adds one part's table, whose groups are numbered from `first_group`.
    pub fn add(&mut self, design: &Design, table: Table, chunks: Chunks<'_>, first_group: usize) -> Result<()> {
        let mut terms: Vec<Option<TermColumn>> = Vec::new();
        if table.is_wide() {
            terms.extend(design.plan.formula.intercept.then_some(None));
            terms.extend(design.coding.columns.iter().cloned().map(Some));
        }
        let (before, after) = chunks.schema.fields().split_at(chunks.schema.fields().len() - 3);
        let (before, own) = before.split_at(before.len() - terms.len());
        self.terms.extend(terms.into_iter().zip(own.iter().cloned()));
        self.around = Some((before.to_vec(), after.to_vec()));
        wide_rows(&self.budget.limit, self.terms.len())?;
        let run = self.put(chunks, (table != Table::Rows).then_some(first_group))?;
        self.runs.push(run);
        Ok(())
    }

    fn put(&self, Chunks { schema, jobs }: Chunks<'_>, first_group: Option<usize>) -> Result<Run> {
        let types = schema.fields().iter().map(|field| field.data_type().clone());
        let (shape, mut batches) = (StoredSchema::new(types.chain([DataType::UInt64]).collect()), Vec::new());
        let store = |job: ChunkJob<'_>| {
            let Chunk { batch, ranks } = job()?;
            let ranks =
                UInt64Array::from_iter_values(ranks.into_iter().map(|rank| (first_group.unwrap_or(0) + rank) as u64));
            let (_, mut columns, length) = batch.into_parts();
            columns.push(Arc::new(ranks));
            let row_bytes = columns.iter().map(plain_bytes).sum::<usize>().div_ceil(length.max(1));
            let slices =
                segments(0..length, STORED_BYTES.div_ceil(row_bytes.max(1)).max(16)).filter(|rows| !rows.is_empty());
            let put = |rows: std::ops::Range<usize>| {
                self.store.put(&shape, rows.len(), |index| Ok(columns[index].slice(rows.start, rows.len())))
            };
            slices.map(put).collect::<Result<Vec<_>>>()
        };
        pipeline(jobs, store, |stored| {
            batches.extend(stored);
            Ok(())
        })?;
        Ok(Run { schema, shape, batches, is_ranked: first_group.is_none() })
    }

    /// The whole table.
    pub fn merged<'a>(&'a mut self, ranks: &'a Ranks) -> Result<Chunks<'a>> {
        let (mut before, after) = self.around.clone().unwrap_or_default();
        before.iter_mut().zip(&ranks.types).for_each(|(field, own)| Arc::make_mut(field).set_data_type(own.clone()));
        let fields = before.into_iter().chain(self.terms.values().cloned()).chain(after);
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        loop {
            // If one batch of every run does not fit in memory, merge some runs first.
            let mut held = 0;
            let fits = |run: &&Run| {
                let largest = run.batches.iter().map(StoredBatch::bytes).max().unwrap_or(0);
                held += 3 * (largest + ARRAY_BYTES * run.shape.types.len() + 16 * schema.fields().len());
                held <= self.budget.bytes / 2 + SPARE / 2
            };
            let count = self.runs.iter().take_while(fits).count().max(2);
            if count >= self.runs.len() {
                return self.merge(&self.runs, &schema, ranks);
            }
            let joined = self.put(self.merge(&self.runs[..count], &schema, ranks)?, None)?;
            self.runs.drain(..count);
            self.runs.push(joined);
        }
    }

    fn merge<'a>(&'a self, runs: &'a [Run], schema: &SchemaRef, ranks: &'a Ranks) -> Result<Chunks<'a>> {
        let indices: HashMap<&String, usize> = schema.fields().iter().map(|field| field.name()).zip(0..).collect();
        let cursor = |run: &'a Run| Cursor {
            run,
            places: run.schema.fields().iter().map(|field| indices.get(field.name()).copied()).collect(),
            batch: RecordBatch::new_empty(Schema::empty().into()),
            ranks: Vec::new(),
            row: 0,
            next: 0,
        };
        let in_run = |run: &Run| {
            let [bytes, rows] = [StoredBatch::bytes, |stored: &StoredBatch| stored.rows]
                .map(|size| run.batches.iter().map(size).sum::<usize>());
            bytes / rows.max(1)
        };
        let row_bytes = runs.iter().map(in_run).max().unwrap_or(0).max(8 * schema.fields().len());
        let least = if self.terms.is_empty() { 1 } else { wide_rows(&self.budget.limit, row_bytes / 8)? };
        // Several chunks are in flight, each with the batches that it is taken from.
        let chunk_bytes = (4 * CHUNK_CELLS).min(self.budget.bytes / 16);
        let (chunk_rows, cursors) = ((chunk_bytes / row_bytes).max(least), runs.iter().map(cursor).collect());
        let mut merge = Merge {
            store: &self.store,
            schema: Arc::clone(schema),
            ranks,
            chunk_rows,
            cursors,
            heap: BinaryHeap::new(),
        };
        (0..runs.len()).try_for_each(|run| merge.advance(run))?;
        let jobs = std::iter::from_fn(move || merge.next_job().unwrap_or_else(|error| Some(Box::new(|| Err(error)))));
        Ok(Chunks { schema: Arc::clone(schema), jobs: Box::new(jobs) })
    }
}

struct Cursor<'a> {
    run: &'a Run,
    /// Where each of its columns goes in the whole table.
    places: Vec<Option<usize>>,
    batch: RecordBatch,
    ranks: Vec<usize>,
    row: usize,
    /// The run's next batch.
    next: usize,
}

struct Merge<'a> {
    store: &'a Store,
    schema: SchemaRef,
    ranks: &'a Ranks,
    chunk_rows: usize,
    cursors: Vec<Cursor<'a>>,
    /// Each unfinished run, by the rank of its next row.
    heap: BinaryHeap<Reverse<(usize, usize)>>,
}

impl<'a> Merge<'a> {
    /// Puts a run back in the heap, with its next batch if this one is used up.
    fn advance(&mut self, run: usize) -> Result<()> {
        let cursor = &mut self.cursors[run];
        if cursor.row == cursor.ranks.len() {
            let Some(stored) = cursor.run.batches.get(cursor.next) else { return Ok(()) };
            let own = self.store.get(stored)?;
            // Only a term can be absent from a part.
            let mut columns: Vec<ArrayRef> =
                vec![new_null_array(&DataType::Float64, stored.rows); self.schema.fields().len()];
            for (column, place) in
                own.iter().zip(&cursor.places).filter_map(|(column, place)| Some((column, (*place)?)))
            {
                columns[place] = arrow_cast::cast(column, self.schema.field(place).data_type())?;
            }
            cursor.batch = RecordBatch::try_new(Arc::clone(&self.schema), columns)?;
            cursor.ranks =
                own[own.len() - 1].as_primitive::<UInt64Type>().values().iter().map(|&rank| rank as usize).collect();
            if !cursor.run.is_ranked {
                let first = cursor.ranks[0];
                let ranks = self.ranks.of(first..cursor.ranks[stored.rows - 1] + 1)?;
                cursor.ranks.iter_mut().for_each(|group| *group = ranks[*group - first]);
            }
            (cursor.row, cursor.next) = (0, cursor.next + 1);
        }
        self.heap.push(Reverse((cursor.ranks[cursor.row], run)));
        Ok(())
    }

    fn next_job(&mut self) -> Result<Option<ChunkJob<'a>>> {
        let (mut batches, mut places, mut ranks) = (Vec::new(), Vec::new(), Vec::new());
        // For each run, which of its batches is held, and where.
        let mut held: Vec<Option<(usize, usize)>> = vec![None; self.cursors.len()];
        while places.len() < self.chunk_rows
            && let Some(Reverse((_, run))) = self.heap.pop()
        {
            let (cursor, bound) = (&mut self.cursors[run], self.heap.peek().map_or(usize::MAX, |next| next.0.0));
            let (_, index) = held[run].filter(|(batch, _)| *batch == cursor.next).unwrap_or_else(|| {
                batches.push(cursor.batch.clone());
                *held[run].insert((cursor.next, batches.len() - 1))
            });
            let own = cursor.ranks[cursor.row..].iter().take(self.chunk_rows - places.len());
            ranks.extend(own.take_while(|&&rank| rank <= bound));
            let end = cursor.row + ranks.len() - places.len();
            places.extend((std::mem::replace(&mut cursor.row, end)..end).map(|row| (index, row)));
            self.advance(run)?;
        }
        Ok((!places.is_empty()).then(|| {
            Box::new(move || {
                let batch =
                    arrow_select::interleave::interleave_record_batch(&batches.iter().collect::<Vec<_>>(), &places)?;
                Ok(Chunk { batch, ranks })
            }) as ChunkJob<'a>
        }))
    }
}
