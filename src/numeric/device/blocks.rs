//! Jobs that fill a batch's output blocks. `auto` times a few blocks on each device, and keeps their results.

use std::{sync::Arc, time::Instant};

use super::{Contest, Executor, Opened, Workload};
use crate::{
    base::error::Result,
    numeric::{batch::Batch, fits::OutputBlock},
};

/// A trial takes about one part in this many of the job.
const TRIALS: usize = 48;

/// Work that either a GPU or, for `None`, the CPU can do on any of a batch's blocks.
pub(crate) trait BlockWork {
    /// What a GPU could take over for one row: the seconds of one slow core, and the values to send.
    fn row_cost(&self) -> (f64, f64);

    /// Writes the fits of some blocks. If a GPU fails, the CPU must be able to write them again.
    fn fill(&mut self, gpu: Option<&Opened>, outputs: &mut [OutputBlock<'_>]) -> Result<()>;

    /// Does the same work on the batch's first rows, and keeps nothing. This is the trial for a few long groups.
    fn try_on(&self, gpu: Option<&Opened>, first_rows: &Batch<'_>) -> Result<()>;
}

impl Executor {
    /// Fills all `outputs` on this device. Under `auto`, a GPU's failure is the warning that it returns.
    pub fn fill(
        &self,
        batch: &Batch<'_>,
        outputs: &mut [OutputBlock<'_>],
        work: &mut dyn BlockWork,
    ) -> Result<Option<String>> {
        let threads = rayon::current_num_threads();
        let trial =
            (outputs.len() >= 8 * threads).then(|| (outputs.len() / TRIALS).next_multiple_of(threads).max(threads));
        self.perform(&mut Backlog { batch, outputs, trial, work })
    }
}

/// The blocks that are still to be filled.
struct Backlog<'a, 'b> {
    batch: &'a Batch<'a>,
    outputs: &'a mut [OutputBlock<'b>],
    /// The blocks in a trial; none if they are too few to share out among the threads.
    trial: Option<usize>,
    work: &'a mut dyn BlockWork,
}

impl Backlog<'_, '_> {
    /// Fills up to `count` blocks, and returns their rows times their targets. If that fails, they stay in the backlog.
    fn fill(&mut self, gpu: Option<&Arc<Opened>>, count: usize) -> Result<usize> {
        let count = count.min(self.outputs.len());
        self.work.fill(gpu.map(Arc::as_ref), &mut self.outputs[..count])?;
        let filled = self.outputs.split_off_mut(..count).unwrap_or_default();
        Ok(filled.iter().map(|output| output.block.rows(self.batch).len() * output.block.targets.len()).sum())
    }
}

impl Contest for Backlog<'_, '_> {
    fn workload(&self) -> Workload {
        let (rows, (seconds, values)) = (self.batch.rows() as f64, self.work.row_cost());
        Workload { core_seconds: rows * seconds, values: rows * values, divisible: self.trial.is_some() }
    }

    fn time(&mut self, gpu: Option<&Arc<Opened>>) -> Result<f64> {
        // Filling no blocks compiles and tests the kernel, which the trial must not count.
        self.fill(gpu, 0)?;
        let (batch, start) = (self.batch, Instant::now());
        let cells = if let Some(count) = self.trial {
            self.fill(gpu, count)?
        } else {
            let first_rows = batch.head(batch.rows().div_ceil(TRIALS));
            self.work.try_on(gpu.map(Arc::as_ref), &first_rows)?;
            first_rows.rows() * batch.targets.width()
        };
        Ok(start.elapsed().as_secs_f64() * (batch.rows() * batch.targets.width()) as f64 / cells.max(1) as f64)
    }

    fn advance(&mut self) -> bool {
        self.trial.filter(|_| !self.outputs.is_empty()).is_some_and(|count| self.fill(None, count).is_ok())
    }

    fn finish(&mut self, gpu: Option<&Arc<Opened>>) -> Result<()> {
        self.fill(gpu, usize::MAX).map(drop)
    }
}
