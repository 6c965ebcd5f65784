//! The Fama-MacBeth table: each term's estimates over the groups, fitted on a constant.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::OnceLock,
};

use arrow_array::RecordBatch;

use super::{Entry, builder::TableBuilder};
use crate::{
    base::{
        error::{Error, Result, refuse},
        text::quote,
    },
    data::{
        design::{Design, Multiplier, TermColumn},
        groups::Groups,
        store::{Extent, Store},
    },
    numeric::{
        batch::{Batch, Columns, Source},
        device::{Device, Solver},
        spec::{Errors, Spec},
    },
};

/// Estimates as they are collected, from one design or from each part of a large table.
#[derive(Default)]
pub(crate) struct Average {
    targets: Vec<String>,
    /// By target and column, `None` for the intercept: its name, and each group's number and estimate.
    series: BTreeMap<(u32, Option<TermColumn>), Series>,
    /// By variable.
    baselines: HashMap<usize, u32>,
    /// For estimates that are set aside.
    store: Option<Store>,
}

struct Series {
    name: String,
    estimates: Vec<(usize, f64)>,
    aside: Vec<Extent>,
}

/// What a series takes beside its estimates, here and in the table.
const SERIES_BYTES: usize = 500;

/// The estimates that were set aside, series after series, as one column.
struct Aside<'a> {
    store: &'a Store,
    /// Each with the row at which it ends.
    extents: Vec<(Extent, usize)>,
    /// Reading has no way to fail, so the first failure waits here.
    failure: &'a OnceLock<Error>,
}

impl Source for Aside<'_> {
    fn width(&self) -> usize {
        1
    }

    fn rows(&self, _: usize) -> usize {
        self.extents.last().map_or(0, |&(_, end)| end)
    }

    fn read(&self, _: Range<usize>, rows: Range<usize>, mut out: &mut [f64]) {
        let mut row = rows.start;
        for &(extent, end) in &self.extents[self.extents.partition_point(|&(_, end)| end <= row)..] {
            let Some(own) = out.split_off_mut(..end.min(rows.end) - row).filter(|own| !own.is_empty()) else { break };
            let start = extent.start + (extent.bytes - 8 * (end - row)) as u64;
            _ = self.store.read(start, bytemuck::cast_slice_mut(own)).map_err(|error| self.failure.set(error));
            row += own.len();
        }
    }
}

impl Average {
    /// Adds the full-rank fits among `entries`, whose groups are numbered from `first_group`.
    pub fn add<'a>(
        &mut self,
        design: &Design,
        entries: impl Iterator<Item = Entry<'a>>,
        first_group: usize,
    ) -> Result<()> {
        let (formula, names) = (&design.plan.formula, design.term_names());
        self.targets = formula.targets.iter().map(|target| target.label.clone()).collect();
        let mut collected: HashMap<(u32, usize), Vec<(usize, f64)>, foldhash::fast::FixedState> = HashMap::default();
        for entry in entries {
            let full_rank = entry.fit.status().is_full_rank();
            for (term, &estimate) in design.coefficients(entry.layout as usize).zip(entry.fit.estimates()) {
                // A term of a design that all share is listed even if no group could estimate it.
                if full_rank || design.coding.layouts.len() == 1 {
                    collected
                        .entry((entry.target, term))
                        .or_default()
                        .extend(full_rank.then_some((first_group + entry.group as usize, estimate)));
                }
            }
        }
        for ((target, term), estimates) in collected {
            let column = term.checked_sub(usize::from(formula.intercept)).map(|column| &design.coding.columns[column]);
            for (variable, factor) in column.into_iter().flat_map(|column| column.parts(formula)) {
                if let Multiplier::Level { baseline: Some(baseline), .. } = factor {
                    self.note_baseline(design, variable, baseline)?;
                }
            }
            let series = self.series.entry((target, column.cloned()));
            series
                .or_insert_with(|| Series { name: names[term].clone(), estimates: Vec::new(), aside: Vec::new() })
                .estimates
                .extend(estimates);
        }
        Ok(())
    }

    fn note_baseline(&mut self, design: &Design, variable: usize, baseline: u32) -> Result<()> {
        if *self.baselines.entry(variable).or_insert(baseline) != baseline {
            refuse!(
                "the groups have different baselines for {}, so their estimates cannot be averaged; pick a level that all have, as in C(column, ref=\"level\")",
                quote(&design.plan.formula.variables[variable].label)
            );
        }
        Ok(())
    }

    /// The memory that it takes to finish.
    pub fn bytes(&self) -> usize {
        let own = |series: &Series| SERIES_BYTES + 48 * series.estimates.len() + 56 * series.aside.len();
        self.series.values().map(own).sum()
    }

    /// Moves the estimates so far to a temporary file, without their groups.
    pub fn set_aside(&mut self) -> Result<()> {
        let store = self.store.get_or_insert_with(|| Store::new(1 << 20));
        for series in self.series.values_mut().filter(|series| !series.estimates.is_empty()) {
            let values: Vec<f64> = std::mem::take(&mut series.estimates).into_iter().map(|(_, value)| value).collect();
            series.aside.push(store.append(bytemuck::cast_slice(&values))?);
        }
        Ok(())
    }

    /// The table without lags, for which the order of the groups does not matter, of all that was set aside.
    pub fn finish_aside(mut self, level: f64) -> Result<RecordBatch> {
        let (store, failure, mut end) = (self.store.take().unwrap_or_else(|| Store::new(0)), OnceLock::new(), 0);
        let with_end = |&extent: &Extent| {
            end += extent.bytes / 8;
            (extent, end)
        };
        let extents = self.series.values().flat_map(|series| &series.aside).map(with_end).collect();
        let length = |series: &Series| series.aside.iter().map(|extent| extent.bytes / 8).sum();
        let table = self.table(Columns::new(Aside { store: &store, extents, failure: &failure }), length, None, level);
        failure.into_inner().map_or(table, Err)
    }

    /// `place` gives each numbered group's place among `groups`. With lags, they follow one another in
    /// time, and those that have none are left out.
    pub fn finish(
        mut self,
        groups: &Groups,
        place: impl Fn(usize) -> usize,
        lags: Option<usize>,
        level: f64,
    ) -> Result<RecordBatch> {
        let in_time = lags.map(|_| groups.ranks_in_time()).transpose()?;
        let rank = |group| in_time.as_ref().map_or(Some(place(group)), |ranks| ranks[place(group)]);
        let mut values = Vec::new();
        for series in self.series.values_mut() {
            series.estimates.retain(|&(group, _)| rank(group).is_some());
            series.estimates.sort_by_key(|&(group, _)| rank(group));
            values.extend(series.estimates.iter().map(|&(_, estimate)| estimate));
        }
        self.table((&values).into(), |series| series.estimates.len(), lags, level)
    }

    /// `values` has so many estimates of each series, one series after another.
    fn table(
        &self,
        values: Columns<'_>,
        length: fn(&Series) -> usize,
        lags: Option<usize>,
        level: f64,
    ) -> Result<RecordBatch> {
        let batch = Batch::new(Columns::none(), values)?.groups(self.series.values().map(length))?;
        let spec = Spec::least_squares(if lags.is_some() { Errors::NeweyWest(lags) } else { Errors::Classical });
        let fits = Solver::new(Device::Cpu).fit_with(&batch, &spec)?;
        let names: Vec<&str> = self.series.values().map(|series| series.name.as_str()).collect();
        let mut frame = TableBuilder::default();
        frame.words("target", &self.targets, self.series.keys().map(|&(target, _)| target as usize));
        frame.words("term", &names, 0..names.len());
        frame.inference(fits.iter(), level);
        frame.counts("n", fits.iter().map(|fit| Some(fit.n())));
        frame.statuses(fits.iter().map(|fit| fit.status()));
        frame.finish()
    }
}
