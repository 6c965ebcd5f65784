//! Sizes a run's submissions by the speed that it has measured.

use std::time::Instant;

use super::MAX_IN_FLIGHT;

/// A submission of this length hides its latency, and is far too short for a desktop's watchdog.
pub(crate) const SUBMISSION_SECONDS: f64 = 0.01;

/// A run starts with submissions that suit a slow GPU, and sizes are multiples of those.
pub(crate) struct Pace {
    /// A submission is at most this fraction of the work done, so that only a long run pays for larger buffers.
    growth: f64,
    done: f64,
    /// The size that takes [`SUBMISSION_SECONDS`].
    timely: f64,
}

impl Pace {
    pub fn new(growth: f64) -> Self {
        Self { growth, done: 0.0, timely: 1.0 }
    }

    /// Notes that a submission has been read. Its time includes that of those ahead of it, so the next sizes may be too
    /// small, but never more than [`MAX_IN_FLIGHT`] times too large.
    pub fn record(&mut self, size: f64, submitted: Option<Instant>) {
        let seconds = submitted.map_or(0.0, |submitted| submitted.elapsed().as_secs_f64());
        self.done += size;
        self.timely = size * MAX_IN_FLIGHT as f64 * SUBMISSION_SECONDS / seconds;
    }

    /// The size of the next submission.
    pub fn size(&self) -> f64 {
        self.timely.min(self.growth * self.done).max(1.0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn submissions_grow_with_the_work_done_and_shrink_after_a_slow_one() {
        let mut pace = Pace::new(0.25);
        let sizes = [(); 8].map(|()| {
            pace.record(1.0, None);
            pace.size()
        });
        assert_eq!(sizes, [1.0, 1.0, 1.0, 1.0, 1.25, 1.5, 1.75, 2.0]);
        pace.record(2.0, Some(Instant::now() - Duration::from_millis(100)));
        assert_eq!(pace.size(), 1.0);
    }
}
