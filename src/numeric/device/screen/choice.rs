//! Puts a screen on the device that the executor's policy picks.

use std::{
    collections::{HashMap, hash_map::Entry},
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use super::{PANEL, Pack, Passed, QUAD, cpu};
use crate::{
    base::{
        error::{Error, Result},
        parallel::spread,
        progress::Progress,
    },
    numeric::device::{
        Contest, Device, Executor, Opened, Workload,
        gpu::{SUBMISSION_SECONDS, ScreenKernel},
    },
};

/// What one multiplication and addition of 16-bit integers takes of a core with AVX2.
const PRODUCT_SECONDS: f64 = 0.015e-9;

/// Products in one call: about 10 ms on one core, or on a slow GPU.
const CPU_PRODUCTS: usize = 1 << 30;
const GPU_PRODUCTS: usize = 1 << 33;

/// The candidates' values in one call. On the CPU they stay in the L2 cache.
const CPU_VALUES: usize = 128 << 10;
const GPU_VALUES: usize = 2 << 20;

/// A fast GPU takes up to so many times as much. No call has more pairs than the second, whose list fills a binding.
const MAX_GPU_SCALE: usize = 8;
const MAX_GPU_PAIRS: usize = 1 << 27;

/// What the round trips of the smallest screen cost, as a number of values sent.
const OVERHEAD_VALUES: f64 = 2e5;

/// What the screens of one scan share, so that `auto` weighs a GPU's start against them all.
#[derive(Default)]
pub(crate) struct WholeScan {
    /// Its rows times its pairs of columns.
    products: f64,
    /// The GPU that won for screens of about one size.
    winners: Mutex<HashMap<u32, Option<Arc<Opened>>>>,
}

impl WholeScan {
    pub fn new(products: f64) -> Self {
        Self { products, ..Self::default() }
    }
}

/// Packs some of the candidates, for a trial.
type PackCandidates<'a> = &'a (dyn Fn(Range<usize>) -> Result<Pack<QUAD>> + Sync);

/// Packed targets, on the device that will screen candidates against them.
pub(crate) struct Screen {
    targets: Pack<PANEL>,
    /// The columns of each candidate.
    width: usize,
    gpu: Option<(Arc<Opened>, ScreenKernel)>,
    /// How many times as much as a slow GPU this one takes in a call.
    scale: usize,
    /// Why `auto` gave up on a GPU while it was choosing.
    pub warning: Option<String>,
}

impl Screen {
    /// For so many `candidates` of `width` columns. Without a `whole` scan, this screen is all there is.
    pub fn new(
        executor: &Executor,
        whole: Option<&WholeScan>,
        targets: Pack<PANEL>,
        (candidates, width, pack): (usize, usize, PackCandidates<'_>),
        progress: &Progress,
    ) -> Result<Self> {
        let products = (2 * targets.pairs * targets.columns) as f64 * (candidates * width).max(1) as f64;
        let (size, screens) = (products.log2() as u32 / 2, whole.map_or(1.0, |whole| whole.products / products));
        let screen = Self { targets, width, gpu: None, scale: 1, warning: None };
        let mut job = ScreenJob { screen, candidates, pack, screens: screens.max(1.0), progress };
        let whole = whole.filter(|_| executor.device == Device::Auto);
        let winners = || whole.map(|whole| whole.winners.lock().unwrap_or_else(PoisonError::into_inner));
        // The first screen of a size holds the trial. Others of that size run on the CPU until it ends.
        let known = winners().and_then(|mut winners| match winners.entry(size) {
            Entry::Occupied(winner) => Some(winner.get().clone()),
            Entry::Vacant(first) => {
                first.insert(None);
                None
            }
        });
        let warning = if let Some(winner) = known {
            match job.finish(winner.as_ref().filter(|gpu| gpu.healthy().is_ok())) {
                Err(error @ Error::Gpu(_)) => Some(executor.give_up(&error)),
                outcome => outcome.map(|()| None)?,
            }
        } else {
            let warning = executor.perform(&mut job)?;
            if let Some((mut winners, (gpu, _))) = winners().zip(job.screen.gpu.as_ref()) {
                winners.insert(size, Some(Arc::clone(gpu)));
            }
            warning
        };
        Ok(Self { warning, ..job.screen })
    }

    /// The best number of candidates for one call of [`Self::run`].
    pub fn candidates_per_job(&self) -> usize {
        let (rows, targets) = (2 * self.targets.pairs, self.targets.columns);
        self.candidates_in(match self.gpu {
            Some(_) => (self.scale * (GPU_PRODUCTS / targets).min(GPU_VALUES) / rows).min(MAX_GPU_PAIRS / targets),
            None => (CPU_PRODUCTS / targets).min(CPU_VALUES) / rows,
        })
    }

    /// The candidates that fill the device's tiles with about so many columns. A GPU adds a strip of its own.
    fn candidates_in(&self, columns: usize) -> usize {
        let (multiple, added) = if self.gpu.is_some() { (128, QUAD) } else { (32, 0) };
        (columns.max(1).next_multiple_of(multiple) - added) / self.width
    }

    /// Any thread may call this, and the GPU takes their work in turn. Under `auto`, its failure is the `warning`.
    pub fn run(
        &self,
        executor: &Executor,
        candidates: &Pack<QUAD>,
        progress: &Progress,
        warning: &mut Option<String>,
    ) -> Result<Passed> {
        match self.on(self.gpu.as_ref(), candidates, progress) {
            Err(error @ Error::Gpu(_)) if executor.device == Device::Auto => {
                *warning = Some(executor.give_up(&error));
                self.on(None, candidates, progress)
            }
            outcome => outcome,
        }
    }

    fn on(&self, gpu: Option<&(Arc<Opened>, ScreenKernel)>, pack: &Pack<QUAD>, progress: &Progress) -> Result<Passed> {
        let Some((gpu, kernel)) = gpu else {
            let panels = Vec::from_iter(0..self.targets.strips());
            return cpu::screen(pack, 0..pack.strips(), &self.targets, &panels, 0.0, progress);
        };
        // A larger call has as large a share of its strips checked.
        let checked = (self.scale * pack.columns).div_ceil(self.width * self.candidates_per_job());
        gpu.healthy().and_then(|()| kernel.run(gpu, pack, &self.targets, checked, progress))
    }
}

/// A job for `auto` that only chooses the device and uploads the targets. The screening runs later, as results are
/// read.
struct ScreenJob<'a> {
    screen: Screen,
    candidates: usize,
    pack: PackCandidates<'a>,
    /// How many screens like this one would make the whole scan.
    screens: f64,
    progress: &'a Progress,
}

impl Contest for ScreenJob<'_> {
    fn workload(&self) -> Workload {
        let (rows, columns) = (2.0 * self.screen.targets.pairs as f64, (self.candidates * self.screen.width) as f64);
        let targets = self.screen.targets.columns as f64;
        // In units of 8 bytes, and a value takes 2.
        let values = self.screens * (rows * (columns + targets) / 4.0 + OVERHEAD_VALUES);
        Workload { core_seconds: self.screens * rows * columns * targets * PRODUCT_SECONDS, values, divisible: false }
    }

    /// Runs about a 16th of the whole scan's screening as it will really run: every thread packs real candidates,
    /// screens them and checks the results.
    fn time(&mut self, gpu: Option<&Arc<Opened>>) -> Result<f64> {
        gpu.map(|gpu| gpu.faster_screen()).transpose()?;
        self.screen.gpu = None;
        let start = Instant::now();
        self.finish(gpu)?;
        let Self { ref screen, candidates, pack, screens, progress } = *self;
        let (upload, jobs) = (start.elapsed().as_secs_f64(), 2 * rayon::current_num_threads());
        let share = screen.candidates_in((screens * (candidates * screen.width) as f64) as usize / (16 * jobs));
        let length = share.min(screen.candidates_per_job()).min(candidates);
        let job = |_| screen.on(screen.gpu.as_ref(), &pack(0..length)?, progress).map(drop);
        spread(0..jobs).singly().try_for_each(job)?;
        let each = (start.elapsed().as_secs_f64() - upload) / (jobs * length.max(1)) as f64;
        Ok(screens * (upload + each * candidates as f64))
    }

    fn finish(&mut self, gpu: Option<&Arc<Opened>>) -> Result<()> {
        let Some(gpu) = gpu else {
            self.screen.gpu = None;
            return Ok(());
        };
        if self.screen.gpu.is_none() {
            let scale = gpu.faster_screen()?.1 * SUBMISSION_SECONDS / GPU_PRODUCTS as f64;
            self.screen.scale = (scale as usize).clamp(1, MAX_GPU_SCALE);
            self.screen.gpu = ScreenKernel::fastest(gpu, &self.screen.targets)?.map(|kernel| (Arc::clone(gpu), kernel));
        }
        Ok(())
    }
}
