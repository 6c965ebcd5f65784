//! Counts the fits that have no usable estimate although their status allows one, and the warm-up windows of a series.

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::{EstimateRow, rows::EstimateBatch};
use crate::numeric::fits::Status;

#[derive(Default)]
pub(crate) struct UnusableFits {
    /// The windows that had too few rows only because their series had not yet filled one.
    pub warm_up: usize,
    /// For `collinear` and `ill_conditioned`, the fits with no usable estimate, such as those that are perfect too.
    pub idle: [usize; Status::ALL.len()],
    /// The identity of the fit that is being read, the topic of its first row, and its status if it has had no usable
    /// estimate so far.
    current: (u64, u64, Option<Status>),
    group: u64,
    /// For each of that group's series, its windows so far; `None` once one has had enough rows.
    waiting: HashMap<u64, Option<usize>, FixedState>,
}

impl UnusableFits {
    /// Adds the next row, and returns whether its window may belong to the warm-up.
    #[inline]
    pub(super) fn add(
        &mut self,
        rows: &EstimateBatch<'_>,
        row: usize,
        figures: &EstimateRow,
        is_windowed: bool,
    ) -> bool {
        // The fits of a series or a scan share an identity, and each begins with the same topic.
        let is_first = rows.fits[row] != self.current.0 || rows.topics[row] == self.current.1;
        if is_first {
            let status = figures.status.filter(|status| matches!(status, Status::Collinear | Status::IllConditioned));
            self.current = (rows.fits[row], rows.topics[row], status);
            status.inspect(|status| self.idle[*status as usize] += 1);
        }
        if let Some(status) = self.current.2.take_if(|_| figures.is_usable) {
            self.idle[status as usize] -= 1;
        }
        if !is_windowed {
            return false;
        }
        if std::mem::replace(&mut self.group, rows.groups[row]) != self.group {
            self.waiting.clear();
        }
        let waiting = self.waiting.entry(figures.fit).or_insert(Some(0));
        match waiting {
            Some(windows) if figures.status == Some(Status::TooFewRows) => *windows += usize::from(is_first),
            _ => self.warm_up += waiting.take().unwrap_or(0),
        }
        waiting.is_some()
    }
}
