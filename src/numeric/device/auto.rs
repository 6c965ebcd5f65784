//! `Device::Auto`: the CPU, unless a GPU could win back its start and then proves faster.
//!
//! No API tells how fast a GPU is, so both devices are timed on the batch's first rows. The CPU
//! does real work while the GPU opens, and a wrong guess costs little.

use std::thread;

use super::{Solver, WIDE, cpu, link::State, on_cpu, on_gpu};
use crate::{
    base::error::Result,
    numeric::{device::gpu::Feed, fits::Sheet, moments::Wanted, solve::Ladder},
};

/// Adapter, device, pipelines and buffers, on an NVIDIA H100.
const COLD_START_SECONDS: f64 = 0.4;

/// The least that sending one value can take: of one core's time, and of the bus's (PCIe 5).
const PACK_SECONDS: f64 = 1.6e-9;
const BUS_SECONDS: f64 = 0.25e-9;

/// What one multiplication and addition takes of a slow core with AVX2.
const PRODUCT_SECONDS: f64 = 0.1e-9;

/// Values in the timed sample, for each thread.
const SAMPLE_VALUES: usize = 1 << 20;

/// The size of a job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Workload {
    pub values: f64,
    pub terms: f64,
    pub threads: f64,
    /// What must be saved before a GPU is worth a try.
    pub start_seconds: f64,
}

impl Workload {
    /// Whether the best of GPUs would save its start, if the CPU takes `cpu_seconds`.
    pub fn could_pay(self, cpu_seconds: f64) -> bool {
        cpu_seconds - self.values * BUS_SECONDS.max(PACK_SECONDS / self.threads) > self.start_seconds
    }

    /// The same without timing anything, for a slow CPU.
    pub fn is_worth_timing(self) -> bool {
        self.could_pay(self.values * self.terms / 2.0 * PRODUCT_SECONDS / self.threads)
    }
}

/// Fills the sheets, and returns a warning if a GPU failed on the way.
pub(super) fn run(solver: &Solver, ladder: &Ladder<'_>, sheets: &mut [Sheet<'_>]) -> Option<String> {
    or_on_cpu(solver, ladder, sheets, |sheets| try_gpu(solver, ladder, sheets))
}

/// Gives the CPU the sheets that `attempt` leaves, and words a warning if that failed.
pub(super) fn or_on_cpu<'a, 'b>(
    solver: &Solver,
    ladder: &Ladder<'_>,
    mut sheets: &'a mut [Sheet<'b>],
    attempt: impl FnOnce(&mut &'a mut [Sheet<'b>]) -> Result<()>,
) -> Option<String> {
    let outcome = attempt(&mut sheets);
    on_cpu(ladder.batch, ladder, sheets);
    outcome.err().map(|error| solver.link.give_up(&error))
}

/// Takes the sheets that it finishes off the front of `sheets`.
fn try_gpu(solver: &Solver, ladder: &Ladder<'_>, sheets: &mut &mut [Sheet<'_>]) -> Result<()> {
    let batch = ladder.batch;
    let (threads, terms) = (rayon::current_num_threads(), batch.terms.width());
    let width = terms + batch.targets.width();
    // A few long groups cannot be started on the CPU and finished elsewhere, so the CPU would idle.
    let divisible = sheets.len() >= 8 * threads;
    let start_seconds = match *solver.link.state() {
        State::Absent => return Ok(()),
        // Only the timing is left to pay for.
        State::Open(_) => COLD_START_SECONDS / 4.0,
        State::Closed if divisible => COLD_START_SECONDS,
        State::Closed => COLD_START_SECONDS * 4.0,
    };
    let job =
        Workload { values: (batch.rows() * width) as f64, terms: terms as f64, threads: threads as f64, start_seconds };
    if !job.is_worth_timing() {
        return Ok(());
    }
    let sample = batch.head((SAMPLE_VALUES * threads / width).clamp(1, batch.rows().div_ceil(32)));
    let cpu_time = cpu::time_moments(&sample, Wanted::All);
    if !job.could_pay(cpu_time.as_secs_f64() * batch.rows() as f64 / sample.rows() as f64) {
        return Ok(());
    }

    let step = (sheets.len() / 64).max(2 * threads);
    let opened = thread::scope(|scope| {
        let opening = scope.spawn(|| solver.link.optional());
        while divisible && !opening.is_finished() {
            let Some(next) = sheets.split_off_mut(..step) else { break };
            on_cpu(batch, ladder, next);
        }
        opening.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    if let Some(gpu) = opened? {
        let feed = Feed::Everything(solver.kernel(&gpu, terms >= WIDE)?);
        if gpu.time_moments(&sample, feed)? < cpu_time {
            on_gpu(&gpu, batch, feed, ladder, sheets, false)?;
            *sheets = &mut [];
        }
    }
    Ok(())
}
