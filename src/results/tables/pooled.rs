//! `--pool`, on the columns of the table `coefficients`, wherever that was made.

use arrow_array::RecordBatch;
use hashbrown::HashMap;

use super::{
    AllSeries,
    builder::{fill, read_floats, read_words},
    series::Tags,
};
use crate::{
    base::{error::Result, parallel::spread},
    numeric::inference::pool::Pool,
};

pub(super) const COLUMNS: [&str; 2] = ["pooled_estimate", "pooled_std_error"];

/// The pooled estimates, by the name of the target and then of the term.
pub(crate) struct Pools(HashMap<String, HashMap<String, Pool, foldhash::fast::FixedState>, foldhash::fast::FixedState>);

impl AllSeries<'_> {
    pub(super) fn fit_pools(&mut self) -> Vec<Option<Pool>> {
        spread(&mut self.series).map(|series| Pool::new(&mut series.estimates))
    }

    /// Returns the pooled estimates, and a note for the user if there is one.
    pub fn pools(mut self) -> (Pools, Option<String>) {
        let (comparable, mut pools) = (self.reconcile_terms(), Pools(HashMap::default()));
        for ((pool, series), _) in
            self.fit_pools().into_iter().zip(&self.series).zip(&comparable).filter(|(_, own)| **own)
        {
            pools
                .0
                .entry_ref(&self.targets[series.target])
                .or_default()
                .extend(pool.map(|pool| (series.name.clone(), pool)));
        }
        (pools, self.note(&comparable))
    }
}

impl Pools {
    /// Fills in a batch's pooled columns, and drops those that served only to pool it.
    pub fn apply(&self, mut batch: RecordBatch) -> Result<RecordBatch> {
        let (targets, terms) = (read_words(&batch, "target")?, read_words(&batch, "term")?);
        let (estimates, errors) = (read_floats(&batch, "estimate")?, read_floats(&batch, "std_error")?);
        let mut last = ("", None);
        let shrink = |row: usize| {
            let target = targets.value(row);
            if last.1.is_none() || last.0 != target {
                last = (target, self.0.get(target));
            }
            last.1
                .and_then(|pools| pools.get(terms.value(row)))
                .map_or([f64::NAN; 2], |pool| pool.shrink(estimates[row], errors[row]))
        };
        let (estimates, errors) = (0..batch.num_rows()).map(shrink).map(Into::into).unzip();
        if batch.column_by_name(Tags::COLUMNS[0]).is_some() {
            batch = batch.project(&Vec::from_iter(0..batch.num_columns() - Tags::COLUMNS.len()))?;
        }
        fill(fill(batch, COLUMNS[0], estimates)?, COLUMNS[1], errors)
    }
}
