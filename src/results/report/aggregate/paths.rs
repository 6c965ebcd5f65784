//! One estimate from window to window.

use arrow_array::{Array, ArrayRef};

use super::{EstimateRow, ListedRow, rows::EstimateBatch};
use crate::base::error::Result;

/// A path with more points is split into intervals, and keeps only the lowest and highest point of each.
const MAX_POINTS: usize = 400;

#[derive(Clone)]
pub(crate) struct PathPoint {
    pub estimate: f64,
    pub interval: [f64; 2],
    /// The windows before it that were not usable. Where this rises, the path breaks.
    pub missed: usize,
    number: usize,
    time: Time,
}

#[derive(Clone)]
enum Time {
    /// Most windows of a long path are dropped before their batch ends, and their times are never read.
    InRow(usize),
    Read(ArrayRef),
}

/// The estimates of one series, from its first usable window on.
pub(crate) struct Path {
    pub first: ListedRow,
    /// Its place among the table's rows.
    pub place: usize,
    pub windows: Vec<PathPoint>,
    /// The usable windows.
    pub seen: usize,
    missed: usize,
}

impl Path {
    pub(super) fn new(first: ListedRow, place: usize) -> Self {
        Self { first, place, windows: Vec::new(), seen: 0, missed: 0 }
    }

    pub(super) fn add(&mut self, &EstimateRow { estimate, interval, is_usable, .. }: &EstimateRow, row: usize) {
        if !(is_usable && estimate.is_finite()) {
            return self.missed += 1;
        }
        self.windows.push(PathPoint {
            estimate,
            interval,
            missed: self.missed,
            number: self.seen,
            time: Time::InRow(row),
        });
        self.seen += 1;
        if self.windows.len() > 2 * MAX_POINTS {
            self.thin();
        }
    }

    /// Thins the path. The intervals only ever double in length, so each one's extremes are among those kept for its
    /// halves.
    pub(super) fn thin(&mut self) {
        if self.seen <= MAX_POINTS {
            return;
        }
        let (length, last) = (self.seen.div_ceil(MAX_POINTS / 2).next_power_of_two(), self.seen - 1);
        let mut kept = Vec::new();
        for stretch in self.windows.chunk_by(|a, b| a.number / length == b.number / length) {
            let by_estimate = |a: &&PathPoint, b: &&PathPoint| a.estimate.total_cmp(&b.estimate);
            let ends = [stretch.iter().min_by(by_estimate), stretch.iter().max_by(by_estimate)];
            let numbers = ends.map(|end| end.map_or(0, |end| end.number));
            let is_kept = |own: &&PathPoint| numbers.contains(&own.number) || [0, last].contains(&own.number);
            kept.extend(stretch.iter().filter(is_kept).cloned());
        }
        self.windows = kept;
    }

    /// Reads the times of the points that were kept from this batch, before the batch is dropped.
    pub(super) fn read(&mut self, rows: &EstimateBatch<'_>) -> Result<()> {
        for window in self.windows.iter_mut().rev() {
            let Time::InRow(row) = window.time else { break };
            window.time = Time::Read(rows.time(row)?);
        }
        rows.name(&mut self.first)
    }

    /// Where each window ends.
    pub fn times(&self) -> Result<ArrayRef> {
        let read = self.windows.iter().filter_map(|window| match &window.time {
            Time::Read(time) => Some(time.as_ref()),
            Time::InRow(_) => None,
        });
        Ok(arrow_select::concat::concat(&read.collect::<Vec<&dyn Array>>())?)
    }
}
