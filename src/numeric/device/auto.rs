//! The one policy of `Device::Auto`: the CPU, unless a GPU could win back its start and then proves faster.
//!
//! No API tells how fast a GPU is, so both devices are timed on a part of the job. Where it can,
//! the CPU does real work while the GPU opens, and a wrong guess costs little.

use std::{sync::Arc, thread, time::Instant};

use super::{Device, Executor, Opened, handle::State};
use crate::base::error::{Error, Result};

/// The least that sending one value can take: of one core's time, and of the bus's (PCIe 5).
const PACK_SECONDS: f64 = 1.6e-9;
const BUS_SECONDS: f64 = 0.25e-9;

/// What a GPU must offer to get a job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    /// What opening it costs.
    pub start_seconds: f64,
    /// The share of the CPU's time that it may take.
    pub margin: f64,
    pub takes_software: bool,
}

impl Default for Policy {
    fn default() -> Self {
        // Adapter, device, pipelines and buffers take this long on an NVIDIA H100. A near tie is
        // the CPU's, since a trial is short and noisy.
        Self { start_seconds: 0.4, margin: 0.9, takes_software: false }
    }
}

/// The size of a job, as far as it is known without timing anything.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workload {
    /// What one slow core would spend on the work that a GPU can take over.
    pub core_seconds: f64,
    /// What would have to be sent.
    pub values: f64,
    /// Whether the CPU can get on with the job while a GPU opens.
    pub divisible: bool,
}

impl Workload {
    /// The most seconds that any GPU could save, if the CPU takes at most `cpu_seconds`.
    pub(super) fn saving(self, cpu_seconds: f64, threads: f64) -> f64 {
        cpu_seconds.min(self.core_seconds / threads) - self.values * BUS_SECONDS.max(PACK_SECONDS / threads)
    }
}

/// A job that either a GPU or, for `None`, the CPU can do.
pub(crate) trait Contest {
    fn workload(&self) -> Workload;

    /// The seconds that the whole job would take there, from a trial of a small part.
    fn time(&mut self, gpu: Option<&Arc<Opened>>) -> Result<f64>;

    /// Does a small part on the CPU, and tells whether there was one.
    fn advance(&mut self) -> bool {
        false
    }

    /// Does all that is left. If a GPU fails, the CPU must still be able to.
    fn finish(&mut self, gpu: Option<&Arc<Opened>>) -> Result<()>;
}

impl Executor {
    /// Does a job on this device. Under `auto`, a GPU's failure is the warning that it returns.
    pub(crate) fn perform(&self, job: &mut dyn Contest) -> Result<Option<String>> {
        match self.device {
            Device::Cpu | Device::Reference => job.finish(None).map(|()| None),
            Device::Gpu | Device::GpuPortable => job.finish(Some(&self.gpu.required()?)).map(|()| None),
            Device::Auto => match self.faster_gpu(job).and_then(|gpu| job.finish(gpu.as_ref())) {
                Err(error @ Error::Gpu(_)) => {
                    let warning = self.gpu.give_up(&error);
                    job.finish(None).map(|()| Some(warning))
                }
                outcome => outcome.map(|()| None),
            },
        }
    }

    fn faster_gpu(&self, job: &mut dyn Contest) -> Result<Option<Arc<Opened>>> {
        let (policy, load, threads) = (self.gpu.policy, job.workload(), rayon::current_num_threads() as f64);
        let starts = match *self.gpu.state() {
            State::Absent => return Ok(None),
            // Only the timing is left to pay for.
            State::Open(_) => 0.25,
            State::Closed if load.divisible => 1.0,
            // The CPU would idle, perhaps for nothing.
            State::Closed => 2.0,
        };
        let could_pay = |cpu_seconds| load.saving(cpu_seconds, threads) > starts * policy.start_seconds;
        if !could_pay(f64::INFINITY) {
            return Ok(None);
        }
        let cpu_seconds = job.time(None)?;
        if !could_pay(cpu_seconds) {
            return Ok(None);
        }
        let is_closed = matches!(*self.gpu.state(), State::Closed);
        let opened = thread::scope(|scope| {
            let opening = scope.spawn(|| self.gpu.optional());
            while is_closed && !opening.is_finished() && job.advance() {}
            opening.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let Some(gpu) = opened? else { return Ok(None) };
        let (start, mut wins) =
            (Instant::now(), || job.time(Some(&gpu)).map(|time| time < policy.margin * cpu_seconds));
        // The first trial also makes the buffers, so a GPU that lost a short one gets another.
        let won = wins()? || (start.elapsed().as_secs_f64() < policy.start_seconds && wins()?);
        Ok(won.then_some(gpu))
    }
}
