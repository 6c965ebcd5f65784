//! The table `average`: each term's estimates over the groups, fitted on a constant as Fama and MacBeth do, or pooled.

use std::ops::Range;

use arrow_array::RecordBatch;

use super::{AllSeries, builder::TableBuilder};
use crate::{
    base::error::Result,
    data::store::{ByteRange, Failure, Store},
    numeric::{
        batch::{Batch, Columns, Source},
        device::Device,
        drivers::Solver,
        fits::{Estimate, Fits, Status},
        spec::{Errors, Spec},
    },
};

/// The estimates that were moved to disk, read as one column with one series after another.
struct SpilledEstimates<'a> {
    store: &'a Store,
    /// The stored ranges, each with the row of the column at which it ends.
    extents: Vec<(ByteRange, usize)>,
    failure: &'a Failure,
}

impl Source for SpilledEstimates<'_> {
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
            self.failure.note(self.store.read(start, bytemuck::cast_slice_mut(own)));
            row += own.len();
        }
    }
}

impl AllSeries<'_> {
    /// Returns the table `average` and notes for the user. With lags, `in_time` has each group's rank in time, and
    /// groups without one are left out.
    pub fn average(mut self, in_time: &[Option<usize>]) -> Result<(RecordBatch, Option<String>)> {
        let (comparable, pool) = (self.reconcile_terms(), self.reporting.pool);
        let mut taus = Vec::new();
        // Each series' mean, the groups behind it, and its status.
        let mut means: Vec<(Estimate, usize, Option<Status>)> = Vec::new();
        if pool {
            for (pool, series) in self.fit_pools().into_iter().zip(&self.series) {
                let (value, std_error) = pool.map_or((f64::NAN, f64::NAN), |pool| (pool.mean, pool.std_error));
                let status = if pool.is_some() { Status::Ok } else { Status::TooFewRows };
                means.push((Estimate { value, std_error, df: f64::INFINITY }, series.estimates.len(), Some(status)));
                taus.push(pool.map_or(f64::NAN, |pool| pool.tau));
            }
        } else {
            for fit in self.fit_means(in_time)?.iter() {
                let mean = Estimate { value: fit.estimates()[0], std_error: fit.std_errors()[0], df: fit.freedom() };
                means.push((mean, fit.n(), Some(fit.status())));
            }
        }
        for index in (0..means.len()).filter(|&index| !comparable[index]) {
            (means[index].0.value, means[index].0.std_error, means[index].2) = (f64::NAN, f64::NAN, None);
            taus.get_mut(index).into_iter().for_each(|tau| *tau = f64::NAN);
        }

        let mut frame = TableBuilder::default();
        let names: Vec<&str> = self.series.iter().map(|series| series.name.as_str()).collect();
        frame.words("target", &self.targets, self.series.iter().map(|series| series.target));
        frame.words("term", &names, 0..names.len());
        frame.estimates(&Vec::from_iter(means.iter().map(|own| own.0)), self.reporting);
        if pool {
            frame.floats("tau", taus);
        }
        frame.counts("n", means.iter().map(|own| Some(own.1)));
        frame.counts("n_dropped", self.series.iter().map(|series| Some(series.dropped)));
        frame.statuses_or_none(means.iter().map(|own| own.2));
        Ok((self.reporting.exponentiated(frame.finish()?)?, self.note(&comparable)))
    }

    /// Regresses each series on a constant, which gives its mean and the mean's standard error.
    fn fit_means(&mut self, in_time: &[Option<usize>]) -> Result<Fits> {
        let lags = self.reporting.lags;
        let spec = Spec::least_squares(if lags.is_some() { Errors::NeweyWest(lags) } else { Errors::Classical });
        let fit = |values: Columns<'_>, lengths: Vec<usize>| {
            Solver::new(Device::Cpu).fit_with(&Batch::new(Columns::none(), values)?.groups(lengths)?, &spec)
        };
        if let Some(store) = &self.store {
            let (failure, mut end) = (Failure::default(), 0);
            let with_end = |&extent: &ByteRange| {
                end += extent.bytes / 8;
                (extent, end)
            };
            let extents = self.series.iter().flat_map(|series| &series.spilled).map(with_end).collect();
            let lengths = self.series.iter().map(|series| series.spilled.iter().map(|extent| extent.bytes / 8).sum());
            let fits = fit(Columns::new(SpilledEstimates { store, extents, failure: &failure }), lengths.collect());
            return failure.check().and(fits);
        }
        for series in self.series.iter_mut().filter(|_| lags.is_some()) {
            let all = series.estimates.len();
            series.estimates.retain(|&[_, group]| in_time[group as usize].is_some());
            series.estimates.sort_by_key(|&[_, group]| in_time[group as usize]);
            series.dropped += all - series.estimates.len();
        }
        let values: Vec<f64> =
            self.series.iter().flat_map(|series| &series.estimates).map(|&[value, _]| value).collect();
        fit((&values).into(), self.series.iter().map(|series| series.estimates.len()).collect())
    }
}
