//! Times the two kernels against each other. Most consumer GPUs offer f64 at a 32nd of their rate
//! or less, and no API says so.

use std::time::{Duration, Instant};

use super::{Gpu, Kernel, Upload, job::stride, send::GramRun};
use crate::base::error::Result;

const TERMS: usize = 64;
const ROWS: usize = 256;

/// In a run this long, the latency of a submission is negligible.
const MIN_DURATION: Duration = Duration::from_millis(2);

impl Gpu {
    /// The kernel that multiplies faster on this GPU.
    pub fn faster_kernel(&self) -> Result<Kernel> {
        if !self.adapter.float64 {
            return Ok(Kernel::Integer);
        }
        if let Some(&kernel) = self.faster_kernel.get() {
            return Ok(kernel);
        }
        // The first run of each kernel compiles it.
        self.time(Kernel::Integer, 1)?;
        self.time(Kernel::Float64, 1)?;
        let mut segments = 4;
        while segments < 256 && self.time(Kernel::Integer, segments)? < MIN_DURATION {
            segments *= 4;
        }
        // The integer kernel is the more exact, so f64 has to win clearly.
        let wins = self.time(Kernel::Float64, segments)? * 5 < self.time(Kernel::Integer, segments)? * 4;
        Ok(*self.faster_kernel.get_or_init(|| if wins { Kernel::Float64 } else { Kernel::Integer }))
    }

    /// The time that `kernel` takes for so many copies of one segment.
    fn time(&self, kernel: Kernel, segments: usize) -> Result<Duration> {
        let work = GramRun { gpu: self, upload: Upload::Everything(kernel), terms: TERMS, timed: false };
        let readback = work.submit_copies(&vec![0; (TERMS + 1) * stride(ROWS)], ROWS, segments)?;
        let start = Instant::now();
        readback.wait().map(|()| start.elapsed())
    }
}
