//! Puts a screen on the device that the executor's policy picks.

use std::{sync::Arc, time::Instant};

use super::{PANEL, Pack, Passed, QUAD, cpu};
use crate::{
    base::{
        error::{Error, Result},
        progress::Progress,
    },
    numeric::device::{Contest, Device, Executor, Opened, Workload, gpu::ScreenKernel},
};

/// What one multiplication and addition of 16-bit integers takes of a core with AVX2.
const PRODUCT_SECONDS: f64 = 0.015e-9;

/// Products in one call: about 10 ms on one core, or on a slow GPU.
const CPU_PRODUCTS: usize = 1 << 30;
const GPU_PRODUCTS: usize = 1 << 33;

/// The candidates' values in one call. On the CPU they stay in the L2 cache.
const CPU_VALUES: usize = 128 << 10;
const GPU_VALUES: usize = 2 << 20;

/// Packed targets, on the device that will screen candidates against them.
pub(crate) struct Screen {
    targets: Pack<PANEL>,
    gpu: Option<(Arc<Opened>, ScreenKernel)>,
    /// Why `auto` gave up on a GPU while it was choosing.
    pub warning: Option<String>,
}

impl Screen {
    /// `columns` is the total number of candidate columns that will be screened.
    pub fn new(executor: &Executor, targets: Pack<PANEL>, columns: usize, progress: &Progress) -> Result<Self> {
        let mut choice = ScreenJob { screen: Self { targets, gpu: None, warning: None }, columns, progress };
        let warning = executor.perform(&mut choice)?;
        Ok(Self { warning, ..choice.screen })
    }

    /// The best number of candidate columns for one call of [`Self::run`].
    pub fn columns_per_job(&self) -> usize {
        let (products, values, multiple) =
            if self.gpu.is_some() { (GPU_PRODUCTS, GPU_VALUES, 128) } else { (CPU_PRODUCTS, CPU_VALUES, 32) };
        let rows = 2 * self.targets.pairs;
        (products / (rows * self.targets.columns)).min(values / rows).max(1).next_multiple_of(multiple)
    }

    /// Any thread may call this, and the GPU takes their work in turn. Under `auto`, its failure is the `warning`.
    pub fn run(
        &self,
        executor: &Executor,
        candidates: &Pack<QUAD>,
        progress: &Progress,
        warning: &mut Option<String>,
    ) -> Result<Passed> {
        if let Some((gpu, kernel)) = &self.gpu {
            match gpu.healthy().and_then(|()| kernel.run(gpu, candidates, &self.targets, progress)) {
                Err(error @ Error::Gpu(_)) if executor.device == Device::Auto => {
                    *warning = Some(executor.give_up(&error));
                }
                outcome => return outcome,
            }
        }
        cpu::screen(candidates, 0..candidates.strips(), &self.targets, 0.0, progress)
    }
}

/// A job for `auto` that only chooses the device and uploads the targets. The screening runs later, as results are
/// read.
struct ScreenJob<'a> {
    screen: Screen,
    columns: usize,
    progress: &'a Progress,
}

impl Contest for ScreenJob<'_> {
    fn workload(&self) -> Workload {
        let (rows, columns) = (2.0 * self.screen.targets.pairs as f64, self.columns as f64);
        let targets = self.screen.targets.columns as f64;
        // In units of 8 bytes: a value takes 2 bytes, and each pair's result takes a bit.
        let values = rows * (columns + targets) / 4.0 + columns * targets / 64.0;
        Workload { core_seconds: rows * columns * targets * PRODUCT_SECONDS, values, divisible: false }
    }

    /// No kernel's time depends on the values, so blank candidates will do.
    fn time(&mut self, gpu: Option<&Arc<Opened>>) -> Result<f64> {
        self.finish(gpu)?;
        let Screen { targets, gpu, .. } = &self.screen;
        let (blank, start) = (Pack::new(2 * targets.pairs, self.screen.columns_per_job()), Instant::now());
        let side_by_side = match gpu {
            Some((gpu, kernel)) => kernel.run(gpu, &blank, targets, self.progress).map(|_| 1)?,
            None => cpu::screen(&blank, 0..blank.strips(), targets, 0.0, self.progress)
                .map(|_| rayon::current_num_threads())?,
        };
        Ok(start.elapsed().as_secs_f64() * self.columns as f64 / (blank.columns * side_by_side) as f64)
    }

    fn finish(&mut self, gpu: Option<&Arc<Opened>>) -> Result<()> {
        self.screen.gpu = match (gpu, self.screen.gpu.take()) {
            (None, _) => None,
            (Some(_), Some(held)) => Some(held),
            (Some(gpu), None) => ScreenKernel::new(gpu, &self.screen.targets)?.map(|kernel| (Arc::clone(gpu), kernel)),
        };
        Ok(())
    }
}
