//! A batch's fits, as a job for either device.

use std::{sync::Arc, time::Instant};

use super::{
    Contest, Opened, Solver, Workload,
    backlog::{Backlog, TRIALS, foretell},
    cpu::{self, on_cpu},
    gpu::{Answer, Feed, Stages},
    on_gpu,
};
use crate::{
    base::error::Result,
    numeric::{
        fits::{Fits, Sheet},
        moments::Wanted,
        solve::Ladder,
        spec::PLAIN,
    },
};

/// Below this many terms the integer kernel's time hides under the upload's on an NVIDIA H100.
const WIDE: usize = 32;

/// What one multiplication and addition takes of a slow core with AVX2.
pub(super) const PRODUCT_SECONDS: f64 = 0.1e-9;

pub(super) struct Fitting<'a, 'b> {
    solver: &'a Solver,
    ladder: &'a Ladder<'a>,
    backlog: Backlog<'a, 'b>,
    timed: bool,
    pub stages: Option<Stages>,
}

/// The size of `rows` rows of so many terms and targets.
pub(super) fn workload(rows: usize, terms: usize, targets: usize, divisible: bool) -> Workload {
    let (rows, terms, targets) = (rows as f64, terms as f64, targets as f64);
    let products = rows * terms * (terms / 2.0 + targets);
    Workload { core_seconds: products * PRODUCT_SECONDS, values: rows * (terms + targets), divisible }
}

impl<'a, 'b> Fitting<'a, 'b> {
    pub fn new(solver: &'a Solver, ladder: &'a Ladder<'a>, sheets: &'a mut [Sheet<'b>], timed: bool) -> Self {
        Self { solver, ladder, backlog: Backlog::new(sheets), timed, stages: None }
    }

    fn feed(&self, gpu: &Opened) -> Result<Feed<'static>> {
        self.solver.kernel(gpu, self.ladder.batch.terms.width() >= WIDE).map(Feed::Everything)
    }

    /// Fills the next `count` sheets.
    fn fill(&mut self, gpu: Option<(&Opened, Feed<'_>)>, count: usize) -> Result<()> {
        let Self { ladder, backlog, timed, stages, .. } = self;
        backlog.fill(count, |sheets| {
            match gpu {
                Some((gpu, feed)) => *stages = on_gpu(gpu, ladder.batch, feed, ladder, sheets, *timed)?,
                None => on_cpu(ladder.batch, ladder, sheets),
            }
            Ok(())
        })
    }
}

impl Contest for Fitting<'_, '_> {
    fn workload(&self) -> Workload {
        let batch = self.ladder.batch;
        workload(batch.rows(), batch.terms.width(), batch.targets.width(), self.backlog.trial.is_some())
    }

    /// Whole fits are timed, and kept. A few long groups have next to nothing to solve, and cannot
    /// be shared out, so for them the sums of the first rows are timed.
    fn time(&mut self, gpu: Option<&Arc<Opened>>) -> Result<f64> {
        let batch = self.ladder.batch;
        let gpu = gpu.map(|gpu| self.feed(gpu).map(|feed| (&**gpu, feed))).transpose()?;
        let start = Instant::now();
        let cells = if let Some(count) = self.backlog.trial {
            let cells = self.backlog.cells(batch, count);
            self.fill(gpu, count).map(|()| cells)?
        } else {
            let sample = batch.head(batch.rows().div_ceil(TRIALS));
            if let Some((gpu, feed)) = gpu {
                let mut fits = Fits::new(&sample, &PLAIN);
                gpu.moments(&sample, feed, &mut fits.sheets(sample.blocks()), false, Answer::Other(&|_, _, _| {}))?;
            } else {
                cpu::time_moments(&sample, Wanted::All);
            }
            sample.rows() * batch.targets.width()
        };
        Ok(foretell(batch, cells, start))
    }

    fn advance(&mut self) -> bool {
        self.backlog.next_trial().is_some_and(|count| self.fill(None, count).is_ok())
    }

    fn finish(&mut self, gpu: Option<&Arc<Opened>>) -> Result<()> {
        let gpu = gpu.map(|gpu| self.feed(gpu).map(|feed| (&**gpu, feed))).transpose()?;
        self.fill(gpu, usize::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::auto::Policy, workload};

    #[test]
    fn auto_tries_a_gpu_only_where_it_could_pay() {
        let pays = |rows: usize, terms: usize, threads: f64, cpu_seconds: f64| {
            workload(rows, terms, 1, true).saving(cpu_seconds, threads) > Policy::default().start_seconds
        };
        // However large, a narrow job is read faster than it could be sent.
        assert!(!pays(1 << 31, 8, 2.0, f64::INFINITY) && !pays(1 << 31, 8, 64.0, f64::INFINITY));
        assert!(!pays(2000, 500, 2.0, f64::INFINITY));
        assert!(pays(800_000, 256, 4.0, f64::INFINITY) && !pays(800_000, 256, 64.0, f64::INFINITY));
        assert!(pays(800_000, 256, 4.0, 1.0) && !pays(800_000, 256, 4.0, 0.45));
    }
}
