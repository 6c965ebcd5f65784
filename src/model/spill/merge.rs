//! Keeps each part's table, then merges them into the order that one fit in memory would give.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    sync::Arc,
};

use arrow_array::{ArrayRef, RecordBatch, UInt64Array, cast::AsArray, new_null_array, types::UInt64Type};
use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef};

use super::store::{Extent, Store};
use crate::{
    base::{error::Result, parallel::pipeline},
    data::{
        design::{Design, TermColumn},
        groups::Key,
    },
    numeric::batch::segments,
    results::tables::{CHUNK_CELLS, Chunk, Chunks, Maker, Table},
};

/// Cells in a stored batch. The merge holds one for each part.
const STORED_CELLS: usize = 1 << 15;

pub(super) struct Results {
    store: Store,
    /// Each part's batches, which end in a column of ranks.
    runs: Vec<Vec<Extent>>,
    /// The columns before and after those of the terms, which only `wide` has.
    around: Option<(Vec<FieldRef>, Vec<FieldRef>)>,
    terms: BTreeMap<Option<TermColumn>, FieldRef>,
}

impl Results {
    /// Results up to `bytes` stay in memory.
    pub fn new(bytes: usize) -> Self {
        Self { store: Store::new(bytes), runs: Vec::new(), around: None, terms: BTreeMap::new() }
    }

    /// Adds one part's table, with `offset` added to its ranks.
    pub fn add(
        &mut self,
        design: &Design,
        table: Table,
        Chunks { schema, jobs }: Chunks<'_>,
        offset: usize,
    ) -> Result<()> {
        let mut terms: Vec<Option<TermColumn>> = Vec::new();
        if table == Table::Wide {
            terms.extend(
                design
                    .plan
                    .formula
                    .intercept
                    .then_some(None)
                    .into_iter()
                    .chain(design.coding.columns.iter().cloned().map(Some)),
            );
        }
        let (before, after) = schema.fields().split_at(schema.fields().len() - 3);
        let (before, own) = before.split_at(before.len() - terms.len());
        self.terms.extend(terms.into_iter().zip(own.iter().cloned()));
        self.around = Some((before.to_vec(), after.to_vec()));

        let ranked =
            Arc::new(Schema::new([&schema.fields()[..], &[Field::new("", DataType::UInt64, false).into()]].concat()));
        let store = |job: Maker<'_>| {
            let Chunk { batch, ranks } = job()?;
            let ranks = Arc::new(UInt64Array::from_iter_values(ranks.into_iter().map(|rank| (offset + rank) as u64)));
            let batch = RecordBatch::try_new(Arc::clone(&ranked), [batch.columns(), &[ranks as ArrayRef]].concat())?;
            let slices = segments(0..batch.num_rows(), STORED_CELLS.div_ceil(batch.num_columns()))
                .filter(|rows| !rows.is_empty());
            slices.map(|rows| self.store.put(&batch.slice(rows.start, rows.len()))).collect::<Result<Vec<_>>>()
        };
        let mut run = Vec::new();
        pipeline(jobs, store, |extents| {
            run.extend(extents);
            Ok(())
        })?;
        self.runs.push(run);
        Ok(())
    }

    /// `rank` turns a stored rank into the whole table's. `keys` are the types of the first columns.
    pub fn merged<'a>(&'a self, keys: &[Key], rank: &'a (dyn Fn(usize) -> usize + Sync)) -> Result<Chunks<'a>> {
        let (mut before, after) = self.around.clone().unwrap_or_default();
        before
            .iter_mut()
            .zip(keys)
            .for_each(|(field, key)| Arc::make_mut(field).set_data_type(key.labels.values.data_type().clone()));
        let schema = Arc::new(Schema::new(
            before.into_iter().chain(self.terms.values().cloned()).chain(after).collect::<Vec<_>>(),
        ));
        let mut merge =
            Merge { results: self, schema: Arc::clone(&schema), rank, cursors: Vec::new(), heap: BinaryHeap::new() };
        for run in 0..self.runs.len() {
            merge.cursors.push(Cursor {
                batch: RecordBatch::new_empty(Arc::clone(&schema)),
                ranks: Vec::new(),
                row: 0,
                next: 0,
            });
            merge.advance(run)?;
        }
        let jobs = std::iter::from_fn(move || merge.next_job().unwrap_or_else(|error| Some(Box::new(|| Err(error)))));
        Ok(Chunks { schema, jobs: Box::new(jobs) })
    }
}

struct Cursor {
    batch: RecordBatch,
    ranks: Vec<usize>,
    row: usize,
    /// The run's next batch.
    next: usize,
}

struct Merge<'a> {
    results: &'a Results,
    schema: SchemaRef,
    rank: &'a (dyn Fn(usize) -> usize + Sync),
    cursors: Vec<Cursor>,
    /// Each unfinished run, by the rank of its next row.
    heap: BinaryHeap<Reverse<(usize, usize)>>,
}

impl<'a> Merge<'a> {
    /// Puts a run back in the heap, with its next batch if this one is used up.
    fn advance(&mut self, run: usize) -> Result<()> {
        let cursor = &mut self.cursors[run];
        if cursor.row == cursor.ranks.len() {
            let Some(&extent) = self.results.runs[run].get(cursor.next) else { return Ok(()) };
            let stored = self.results.store.get(extent)?;
            let ranks = stored.column(stored.num_columns() - 1).as_primitive::<UInt64Type>();
            let column = |field: &FieldRef| match stored.column_by_name(field.name()) {
                Some(column) => arrow_cast::cast(column, field.data_type()),
                None => Ok(new_null_array(field.data_type(), stored.num_rows())),
            };
            let batch = RecordBatch::try_new(
                Arc::clone(&self.schema),
                self.schema.fields().iter().map(column).collect::<Result<_, _>>()?,
            )?;
            *cursor = Cursor {
                batch,
                ranks: ranks.values().iter().map(|&rank| (self.rank)(rank as usize)).collect(),
                row: 0,
                next: cursor.next + 1,
            };
        }
        self.heap.push(Reverse((cursor.ranks[cursor.row], run)));
        Ok(())
    }

    fn next_job(&mut self) -> Result<Option<Maker<'a>>> {
        let (mut batches, mut places) = (Vec::new(), Vec::new());
        // For each run, which of its batches is held, and where.
        let mut held: Vec<Option<(usize, usize)>> = vec![None; self.cursors.len()];
        while places.len() * self.schema.fields().len() < CHUNK_CELLS / 2
            && let Some(Reverse((_, run))) = self.heap.pop()
        {
            let (cursor, bound) = (&mut self.cursors[run], self.heap.peek().map_or(usize::MAX, |next| next.0.0));
            let (_, index) = held[run].filter(|(batch, _)| *batch == cursor.next).unwrap_or_else(|| {
                batches.push(cursor.batch.clone());
                *held[run].insert((cursor.next, batches.len() - 1))
            });
            let end = cursor.row + cursor.ranks[cursor.row..].iter().take_while(|&&rank| rank <= bound).count();
            places.extend((std::mem::replace(&mut cursor.row, end)..end).map(|row| (index, row)));
            self.advance(run)?;
        }
        Ok((!places.is_empty()).then(|| {
            Box::new(move || {
                let batch =
                    arrow_select::interleave::interleave_record_batch(&batches.iter().collect::<Vec<_>>(), &places)?;
                Ok(Chunk { batch, ranks: Vec::new() })
            }) as Maker<'a>
        }))
    }
}
