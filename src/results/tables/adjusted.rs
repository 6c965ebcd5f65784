//! `--adjust` and `--max-p`, on the columns of a table of tests, wherever that was made.

use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::SchemaRef;
use arrow_select::filter::filter_record_batch;
use hashbrown::HashMap;

use super::{
    Chunk, ChunkJob, Chunks, Consumer, Reporting,
    builder::{fill, read_floats, read_words},
};
use crate::{
    base::{
        error::Result,
        memory::Limit,
        message::{message, opt},
        parallel::pipeline,
    },
    data::store::{Store, StoredBatch, StoredSchema},
    numeric::inference::adjust::Adjust,
};

pub(super) const COLUMN: &str = "adjusted_p_value";

/// The last two columns of a scan, until it is adjusted: each row's family, and the tests of that family that it
/// counts beside its own.
pub(super) const FAMILY: &str = "__family";
pub(super) const UNLISTED: &str = "__unlisted";

/// The bytes for each listed test during the adjustment: its p-value, its family and its index in the sort.
const TEST_BYTES: usize = 36;

/// The family of a row that has no test.
const NONE: u32 = u32::MAX;

/// Hands on the rows that `--max-p` keeps, with their adjusted p-values. Rows with one name in `column` are a family.
pub(crate) fn adjusted(
    chunks: Chunks<'_>,
    column: &str,
    reporting: &Reporting,
    limit: &Limit,
    consume: Consumer<'_>,
) -> Result<()> {
    let Some(method) = reporting.adjust else {
        return consume(chunks.map(&|batch| Ok(FilteredBatch::new(batch, &[], reporting.max_p)?.batch))?);
    };
    let is_scan = chunks.schema.fields().last().is_some_and(|field| field.name() == UNLISTED);
    let (column, shown) =
        (if is_scan { FAMILY } else { column }, chunks.schema.fields().len() - 2 * usize::from(is_scan));
    let shown: Vec<usize> = (0..shown).collect();
    let names: Mutex<HashMap<String, u32, foldhash::fast::FixedState>> = Mutex::default();
    let filter = |job: ChunkJob<'_>| {
        let batch = job()?.batch;
        let (words, mut known) =
            (read_words(&batch, column)?, HashMap::with_hasher(foldhash::fast::FixedState::default()));
        let look_up = |name: &str| {
            let mut names = names.lock().unwrap_or_else(PoisonError::into_inner);
            let next = names.len() as u32;
            *names.entry_ref(name).or_insert(next)
        };
        let family = |name| *known.entry(name).or_insert_with(|| look_up(name));
        let families: Vec<u32> = words.iter().map(Option::unwrap_or_default).map(family).collect();
        let mut filtered = FilteredBatch::new(batch.project(&shown)?, &families, reporting.max_p)?;
        if is_scan {
            for (&family, &tests) in families.iter().zip(&read_floats(&batch, UNLISTED)?) {
                filtered.tests[family as usize] += tests as usize;
            }
        }
        Ok(filtered)
    };
    let mut adjusting = Adjusting::new(limit);
    pipeline(chunks.jobs, filter, |filtered| adjusting.add(filtered))?;
    consume(adjusting.finish(method, chunks.schema.project(&shown)?.into()))
}

/// The rows of a batch that pass `max_p`, and the counts of all its tests.
pub(crate) struct FilteredBatch {
    batch: RecordBatch,
    /// The family of each listed row.
    families: Vec<u32>,
    /// The number of tests in each family, including those that are not listed.
    pub tests: Vec<usize>,
}

impl FilteredBatch {
    /// `families` numbers each row's from zero, unless nothing is to be adjusted.
    pub fn new(batch: RecordBatch, families: &[u32], max_p: Option<f64>) -> Result<Self> {
        let (p_values, mut tests) =
            (read_floats(&batch, "p_value")?, vec![0; families.iter().max().map_or(0, |&last| last as usize + 1)]);
        let is_listed = |p: f64| max_p.is_none_or(|most| p <= most);
        families.iter().zip(&p_values).for_each(|(&family, p)| tests[family as usize] += usize::from(!p.is_nan()));
        let listed = families.iter().zip(&p_values).filter(|(_, p)| is_listed(**p));
        let families = listed.map(|(&family, p)| if p.is_nan() { NONE } else { family }).collect();
        let batch = match max_p {
            Some(_) => filter_record_batch(&batch, &p_values.iter().map(|&p| is_listed(p)).collect::<BooleanArray>())?,
            None => batch,
        };
        Ok(Self { batch, families, tests })
    }
}

/// Holds a table back until all its p-values are known.
pub(crate) struct Adjusting<'a> {
    limit: &'a Limit,
    /// Each batch, with its rows' families and the number of listed p-values that each family had before it.
    batches: Vec<(Waiting, Vec<u32>, Vec<usize>)>,
    /// For each family, its listed p-values and its number of tests.
    families: Vec<(Vec<f64>, usize)>,
    rows: usize,
    /// The bytes of all batches so far. Beyond a fraction of the memory limit, further batches go to disk.
    bytes: usize,
    store: Store,
}

enum Waiting {
    Held(RecordBatch),
    Stored(StoredBatch),
}

impl<'a> Adjusting<'a> {
    pub fn new(limit: &'a Limit) -> Self {
        Self { limit, batches: Vec::new(), families: Vec::new(), rows: 0, bytes: 0, store: Store::new(0) }
    }

    pub fn add(&mut self, FilteredBatch { batch, families, tests }: FilteredBatch) -> Result<()> {
        self.families.resize_with(self.families.len().max(tests.len()), Default::default);
        self.families.iter_mut().zip(&tests).for_each(|((_, all), more)| *all += more);
        if batch.num_rows() == 0 {
            return Ok(());
        }
        (self.rows, self.bytes) = (self.rows + batch.num_rows(), self.bytes + batch.get_array_memory_size());
        self.limit.require(TEST_BYTES * self.rows, || {
            message!("adjusting {} or more p-values; {} keeps fewer", self.rows, opt("max_p"))
        })?;
        let starts = self.families[..tests.len()].iter().map(|(listed, _)| listed.len()).collect();
        for (&family, &p) in
            families.iter().zip(&read_floats(&batch, "p_value")?).filter(|(family, _)| **family != NONE)
        {
            self.families[family as usize].0.push(p);
        }
        let waiting = match self.limit.allows(self.bytes.saturating_mul(8)) {
            true => Waiting::Held(batch),
            false => Waiting::Stored(self.store.put_columns(
                &StoredSchema::of(batch.columns()),
                batch.num_rows(),
                batch.columns(),
            )?),
        };
        self.batches.push((waiting, families, starts));
        Ok(())
    }

    pub fn finish(&mut self, method: Adjust, schema: SchemaRef) -> Chunks<'_> {
        self.families.iter_mut().for_each(|(p_values, tests)| method.apply(p_values, *tests));
        let (batches, this, own) = (std::mem::take(&mut self.batches), &*self, Arc::clone(&schema));
        let jobs = batches.into_iter().map(move |(waiting, families, mut next)| {
            let schema = Arc::clone(&own);
            Box::new(move || {
                let batch = match waiting {
                    Waiting::Held(batch) => batch,
                    Waiting::Stored(stored) => RecordBatch::try_new(schema, this.store.get(&stored)?)?,
                };
                let value = |family: u32| {
                    let Some(next) = next.get_mut(family as usize) else { return f64::NAN };
                    this.families[family as usize].0[std::mem::replace(next, *next + 1)]
                };
                Ok(Chunk { batch: fill(batch, COLUMN, families.into_iter().map(value).collect())?, ranks: Vec::new() })
            }) as ChunkJob<'_>
        });
        Chunks { schema, jobs: Box::new(jobs) }
    }
}
