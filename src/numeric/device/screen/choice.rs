//! Puts a screen on the device that the executor's policy picks.

use std::{sync::Arc, time::Instant};

use super::{PANEL, Pack, Passed, QUAD, cpu};
use crate::{
    base::{
        error::{Error, Result},
        progress::Progress,
    },
    numeric::device::{Contest, Device, Executor, Opened, Workload, gpu::Screener},
};

/// What one multiplication and addition of 16-bit integers takes of a core with AVX2.
const PRODUCT_SECONDS: f64 = 0.015e-9;

/// Products in one call: about 10 ms of a core, and of a slow GPU.
const CPU_PRODUCTS: usize = 1 << 30;
const GPU_PRODUCTS: usize = 1 << 33;

/// The candidates' values in one call. On the CPU they stay in the second cache.
const CPU_VALUES: usize = 128 << 10;
const GPU_VALUES: usize = 2 << 20;

/// Targets that wait for candidates.
pub(crate) struct Screen {
    targets: Pack<PANEL>,
    gpu: Option<(Arc<Opened>, Screener)>,
    /// Why `auto` gave up on a GPU while it was choosing.
    pub warning: Option<String>,
}

impl Screen {
    /// `columns` is how many it will be shown in all.
    pub fn new(executor: &Executor, targets: Pack<PANEL>, columns: usize, progress: &Progress) -> Result<Self> {
        let mut choice = Choice { screen: Self { targets, gpu: None, warning: None }, columns, progress };
        let warning = executor.perform(&mut choice)?;
        Ok(Self { warning, ..choice.screen })
    }

    /// How many columns it would best be shown at once.
    pub fn appetite(&self) -> usize {
        let (products, values, least) =
            if self.gpu.is_some() { (GPU_PRODUCTS, GPU_VALUES, 128) } else { (CPU_PRODUCTS, CPU_VALUES, 32) };
        let rows = 2 * self.targets.pairs;
        (products / (rows * self.targets.columns)).min(values / rows).max(1).next_multiple_of(least)
    }

    /// Any thread may call this, and the GPU takes their work in turn. Under `auto`, its failure is the `warning`.
    pub fn run(
        &self,
        executor: &Executor,
        candidates: &Pack<QUAD>,
        progress: &Progress,
        warning: &mut Option<String>,
    ) -> Result<Passed> {
        if let Some((gpu, screener)) = &self.gpu {
            match gpu.healthy().and_then(|()| screener.run(gpu, candidates, &self.targets, progress)) {
                Err(error @ Error::Gpu(_)) if executor.device == Device::Auto => {
                    *warning = Some(executor.give_up(&error));
                }
                outcome => return outcome,
            }
        }
        cpu::screen(candidates, 0..candidates.strips(), &self.targets, 0.0, progress)
    }
}

/// The job is only to settle on a device, since a scan is made as its rows are wanted.
struct Choice<'a> {
    screen: Screen,
    columns: usize,
    progress: &'a Progress,
}

impl Contest for Choice<'_> {
    fn workload(&self) -> Workload {
        let (rows, columns) = (2.0 * self.screen.targets.pairs as f64, self.columns as f64);
        let targets = self.screen.targets.columns as f64;
        // Four values here take the room of one elsewhere, and what comes back is a bit for each pair.
        let values = rows * (columns + targets) / 4.0 + columns * targets / 64.0;
        Workload { core_seconds: rows * columns * targets * PRODUCT_SECONDS, values, divisible: false }
    }

    /// No kernel's time depends on the values, so blank candidates will do.
    fn time(&mut self, gpu: Option<&Arc<Opened>>) -> Result<f64> {
        self.finish(gpu)?;
        let Screen { targets, gpu, .. } = &self.screen;
        let (blank, start) = (Pack::new(2 * targets.pairs, self.screen.appetite()), Instant::now());
        let side_by_side = match gpu {
            Some((gpu, screener)) => screener.run(gpu, &blank, targets, self.progress).map(|_| 1)?,
            None => cpu::screen(&blank, 0..blank.strips(), targets, 0.0, self.progress)
                .map(|_| rayon::current_num_threads())?,
        };
        Ok(start.elapsed().as_secs_f64() * self.columns as f64 / (blank.columns * side_by_side) as f64)
    }

    fn finish(&mut self, gpu: Option<&Arc<Opened>>) -> Result<()> {
        self.screen.gpu = match (gpu, self.screen.gpu.take()) {
            (None, _) => None,
            (Some(_), Some(held)) => Some(held),
            (Some(gpu), None) => Screener::new(gpu, &self.screen.targets)?.map(|own| (Arc::clone(gpu), own)),
        };
        Ok(())
    }
}
