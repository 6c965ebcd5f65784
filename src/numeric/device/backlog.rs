//! The sheets of a job that are still to be filled, of which the devices try a few at a time.

use std::time::Instant;

use crate::{
    base::error::Result,
    numeric::{batch::Batch, fits::Sheet},
};

/// A trial takes about one part in this many of the job.
pub(super) const TRIALS: usize = 48;

pub(super) struct Backlog<'a, 'b> {
    sheets: &'a mut [Sheet<'b>],
    /// Sheets in a trial; none if they are too few to share out.
    pub trial: Option<usize>,
}

impl<'a, 'b> Backlog<'a, 'b> {
    pub fn new(sheets: &'a mut [Sheet<'b>]) -> Self {
        let threads = rayon::current_num_threads();
        let trial =
            (sheets.len() >= 8 * threads).then(|| (sheets.len() / TRIALS).next_multiple_of(threads).max(threads));
        Self { sheets, trial }
    }

    /// The sheets in a trial, unless none is left.
    pub fn next_trial(&self) -> Option<usize> {
        self.trial.filter(|_| !self.sheets.is_empty())
    }

    /// The [`cells`] of the next so many sheets.
    pub fn cells(&self, batch: &Batch<'_>, count: usize) -> usize {
        self.sheets.iter().take(count).map(|sheet| cells(batch, sheet)).sum()
    }

    /// Hands the next so many sheets to `fill`. They stay if it fails, for another device to take.
    pub fn fill<T>(&mut self, count: usize, fill: impl FnOnce(&mut [Sheet<'b>]) -> Result<T>) -> Result<T> {
        let count = count.min(self.sheets.len());
        fill(&mut self.sheets[..count]).inspect(|_| _ = self.sheets.split_off_mut(..count))
    }
}

/// A sheet's rows times its targets.
pub(super) fn cells(batch: &Batch<'_>, Sheet { block, .. }: &Sheet<'_>) -> usize {
    block.rows(batch).len() * block.targets.len()
}

/// The seconds that a whole batch would take, if so many of its cells have taken those since `start`.
pub(super) fn foretell(batch: &Batch<'_>, cells: usize, start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * (batch.rows() * batch.targets.width()) as f64 / cells.max(1) as f64
}
