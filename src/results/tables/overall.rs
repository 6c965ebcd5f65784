//! The work over all fits, after each has been made: averaging, pooling and adjusting. One routine serves a table in
//! memory, one that was fitted in parts, and one that other processes made.

use arrow_array::RecordBatch;

use super::{AllSeries, Chunks, Consumer, Reporting, SolvedDesign, Table, adjusted::adjusted};
use crate::{
    base::{
        error::Result,
        memory::Limit,
        message::{message, opt},
    },
    data::groups::Groups,
    results::summary::Summary,
};

pub(crate) struct Overall<'a> {
    table: Table,
    reporting: &'a Reporting,
    limit: &'a Limit,
    /// The estimates of all groups, if the table averages or pools them.
    series: Option<AllSeries<'a>>,
}

impl<'a> Overall<'a> {
    pub fn new(table: Table, reporting: &'a Reporting, limit: &'a Limit) -> Self {
        let pools = table == Table::Coefficients && reporting.pool && !reporting.partial;
        Self { table, reporting, limit, series: (pools || table == Table::Average).then(|| AllSeries::new(reporting)) }
    }

    /// Whether the groups' order in time matters.
    pub fn is_lagged(&self) -> bool {
        self.table == Table::Average && self.reporting.lags.is_some()
    }

    /// Adds the estimates of some fits, whose groups are numbered from `first_group`.
    pub fn add(&mut self, solved: SolvedDesign<'_>, first_group: usize) {
        self.series.iter_mut().for_each(|series| series.add(solved.design, solved.all(), first_group));
    }

    /// Moves the estimates of `groups` groups to disk where possible, and fails if the rest exceeds the memory limit.
    pub fn enforce_memory_limit(&mut self, groups: usize) -> Result<()> {
        let what = match () {
            _ if self.reporting.pool => message!("{}, over {groups} or more groups", opt("pool")),
            _ if self.is_lagged() => message!("the table `average` with {}, over {groups} or more groups", opt("lags")),
            _ => message!("a mean of each target and term"),
        };
        let Some(series) = &mut self.series else { return Ok(()) };
        series.spill().and_then(|()| self.limit.require(series.bytes(), || what))
    }

    /// Passes `consume` the completed `chunks`, or the table `average` if there are none. If that [is
    /// lagged](Self::is_lagged), `in_time` has each group's rank in time. Returns notes for the user.
    pub fn finish(
        &mut self,
        chunks: Option<Chunks<'_>>,
        in_time: &[Option<usize>],
        consume: Consumer<'_>,
    ) -> Result<Summary> {
        let Self { table, reporting, limit, .. } = *self;
        let mut adjust = |chunks: Chunks<'_>| match table {
            _ if reporting.partial || (reporting.adjust.is_none() && reporting.max_p.is_none()) => consume(chunks),
            Table::Tests => adjusted(chunks, "hypothesis", reporting, limit, consume),
            Table::Coefficients | Table::Average => adjusted(chunks, "term", reporting, limit, consume),
            _ => consume(chunks),
        };
        let mut summary = Summary::default();
        let note = match (chunks, self.series.take()) {
            (Some(chunks), Some(series)) => {
                let (pools, note) = series.pools();
                adjust(chunks.map(&|batch| reporting.exponentiated(pools.apply(batch)?))?).map(|()| note)?
            }
            (None, Some(series)) => {
                summary.left_out = series.left_out;
                let (batch, note) = series.average(in_time)?;
                adjust(Chunks::of(batch.schema(), std::iter::once(Ok(batch)))).map(|()| note)?
            }
            (chunks, None) => chunks.map_or(Ok(()), adjust).map(|()| None)?,
        };
        note.into_iter().for_each(|note| summary.warn(note));
        Ok(summary)
    }

    /// Completes at least one batch that other processes made. To be averaged or pooled, they are of
    /// [`Table::Series`], and `group` groups their keys.
    pub fn finish_batches(
        mut self,
        batches: Vec<RecordBatch>,
        group: impl FnOnce(&[RecordBatch]) -> Result<Groups>,
    ) -> Result<Vec<RecordBatch>> {
        let mut in_time = Vec::new();
        if self.is_lagged() {
            let groups = group(&batches)?;
            in_time = vec![None; groups.rows()];
            for (group, rank) in groups.ranks_in_time()?.into_iter().enumerate() {
                groups
                    .places(groups.rows_of(group))
                    .for_each(|(piece, row)| in_time[groups.starts[piece] + row] = rank);
            }
        }
        if let Some(series) = &mut self.series {
            // Each row stands for its group.
            batches
                .iter()
                .try_fold(0, |first, batch| series.add_table(batch, first).map(|()| first + batch.num_rows()))?;
        }
        let (schema, mut finished) = (batches[0].schema(), Vec::new());

        let chunks = (self.table != Table::Average).then(|| Chunks::of(schema, batches.into_iter().map(Ok)));
        self.finish(chunks, &in_time, &mut |chunks| chunks.collect().map(|all| finished = all))?;
        Ok(finished)
    }
}
