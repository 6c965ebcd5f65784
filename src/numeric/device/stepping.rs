//! A family's fits, as a job for either device. A GPU brings each near its optimum, and the CPU takes the last steps.

use std::{sync::Arc, time::Instant};

use pulp::{Simd, WithSimd};

use super::{
    Contest, Opened, Workload,
    backlog::{Backlog, TRIALS, cells, foretell},
    fitting::PRODUCT_SECONDS,
    gpu::MOST_WIDTH,
};
use crate::{
    base::{
        error::Result,
        memory::SPARE,
        parallel::{join, spread},
        vectors::Vectors,
    },
    numeric::{
        batch::{Batch, Block, Reader, segments},
        estimators::{
            family::{Climber, EXTRAS, Job, Rough, Start},
            steps::Place,
        },
        fits::{Fits, Route, Sheet},
    },
};

/// How many of an ordinary fit's six passes over its rows a GPU takes over.
const STEPS: f64 = 4.0;

/// What a row's exponential and quotient take of a slow core.
const ROW_SECONDS: f64 = 3e-9;

/// The bytes that are on a GPU at a time, unless one block has more. A block past the second stays on the CPU.
const WAVE_BYTES: usize = 32 << 20;
const MOST_BYTES: usize = 256 << 20;

/// The values in a block of one group's targets.
const BLOCK_VALUES: usize = 1 << 16;

/// The batch's blocks, cut finer: a family's targets share no sums, so those of a long group can go to several threads.
pub(super) fn blocks(batch: &Batch<'_>) -> Vec<Block> {
    let cut = |block: Block| {
        let of_target = (block.rows(batch).len() * batch.coefficients()).max(1);
        let most =
            if block.groups.len() > 1 { block.targets.len() } else { (BLOCK_VALUES / of_target).next_power_of_two() };
        segments(block.targets.clone(), most).map(move |targets| Block { targets, groups: block.groups.clone() })
    };
    batch.blocks().into_iter().flat_map(cut).collect()
}

pub(super) struct Stepping<'a, 'b> {
    job: &'a Job<'a>,
    backlog: Backlog<'a, 'b>,
}

impl<'a, 'b> Stepping<'a, 'b> {
    pub fn new(job: &'a Job<'a>, sheets: &'a mut [Sheet<'b>]) -> Self {
        Self { job, backlog: Backlog::new(sheets) }
    }

    /// Whether plain steps lead to the job's optimum, and the shader can take them.
    fn suits_gpu(&self) -> bool {
        let Job { batch, glm, .. } = self.job;
        !glm.firth && glm.penalty.is_none() && batch.coefficients() <= MOST_WIDTH
    }

    /// Fills the next `count` sheets.
    fn fill(&mut self, gpu: Option<&Arc<Opened>>, count: usize) -> Result<()> {
        let (job, gpu) = (self.job, gpu.filter(|_| self.suits_gpu()).map(|gpu| &**gpu));
        self.backlog.fill(count, |sheets| Vectors::default().dispatch(Fill { job, gpu, sheets }))
    }
}

impl Contest for Stepping<'_, '_> {
    fn workload(&self) -> Workload {
        let batch = self.job.batch;
        let (cells, width) = ((batch.rows() * batch.targets.width()) as f64, batch.coefficients() as f64);
        let of_row = STEPS * (ROW_SECONDS + PRODUCT_SECONDS * width * (width / 2.0 + 2.0));
        let core_seconds = if self.suits_gpu() { cells * of_row } else { 0.0 };
        Workload { core_seconds, values: cells * (width + EXTRAS as f64), divisible: self.backlog.trial.is_some() }
    }

    /// Whole fits are timed, and kept. Of a few long groups, fits of the first rows are timed.
    fn time(&mut self, gpu: Option<&Arc<Opened>>) -> Result<f64> {
        let (Job { batch, spec, glm, .. }, start) = (self.job, Instant::now());
        let timed = if let Some(count) = self.backlog.trial {
            let timed = self.backlog.cells(batch, count);
            self.fill(gpu, count).map(|()| timed)?
        } else {
            let sample = batch.head(batch.rows().div_ceil(TRIALS));
            let mut fits = Fits::new(&sample, spec);
            Stepping::new(&Job::new(&sample, spec, *glm), &mut fits.sheets(blocks(&sample))).finish(gpu)?;
            sample.rows() * batch.targets.width()
        };
        Ok(foretell(batch, timed, start))
    }

    fn advance(&mut self) -> bool {
        self.backlog.next_trial().is_some_and(|count| self.fill(None, count).is_ok())
    }

    fn finish(&mut self, gpu: Option<&Arc<Opened>>) -> Result<()> {
        self.fill(gpu, usize::MAX)
    }
}

struct Fill<'a, 'b, 'c> {
    job: &'a Job<'a>,
    gpu: Option<&'c Opened>,
    sheets: &'c mut [Sheet<'b>],
}

impl WithSimd for Fill<'_, '_, '_> {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let Self { job, gpu, mut sheets } = self;
        let Some(gpu) = gpu else { return finish(simd, job, sheets, &[]) };
        // The CPU finishes one wave while the next is packed and stepped.
        let (mut behind, mut starts): (&mut [Sheet<'_>], _) = (&mut [], Vec::new());
        while !(sheets.is_empty() && behind.is_empty()) {
            let mut total = 0;
            let fits = |sheet: &&Sheet<'_>| {
                total += bytes(job.batch, sheet);
                total <= WAVE_BYTES.min(most_bytes(job))
            };
            let count = sheets.iter().take_while(fits).count().max(1).min(sheets.len());
            let wave = sheets.split_off_mut(..count).unwrap_or_default();
            let (finished, next) = join(|| finish(simd, job, behind, &starts), || approach(simd, job, gpu, wave));
            (behind, starts) = (wave, finished.and(next)?);
        }
        Ok(())
    }
}

/// The same bytes are packed, mapped and on the device, and the rows themselves may take half of a limit on memory.
fn most_bytes(job: &Job<'_>) -> usize {
    job.spec.memory.map_or(MOST_BYTES, |limit| MOST_BYTES.min(limit / 8 + SPARE / 8))
}

/// What a sheet's fits take on their way through a GPU.
fn bytes(batch: &Batch<'_>, sheet: &Sheet<'_>) -> usize {
    4 * (cells(batch, sheet) + 32 * sheet.block.fits()) * (batch.coefficients() + EXTRAS)
}

/// For each sheet and each of its fits, where a GPU's steps have brought it.
fn approach<S: Simd>(simd: S, job: &Job<'_>, gpu: &Opened, sheets: &[Sheet<'_>]) -> Result<Vec<Vec<Option<Start>>>> {
    let batch = job.batch;
    let pack = |(climber, reader): &mut (Climber<'_, S>, Reader<'_>), sheet: &Sheet<'_>| {
        let places = Place::all(&sheet.block).filter(|_| bytes(batch, sheet) <= most_bytes(job));
        places.map(|place| climber.rough(reader, place)).collect()
    };
    let mut all: Vec<Vec<Option<Rough>>> =
        spread(sheets).map_with(|| (Climber::new(simd, job), Reader::new(batch, 0..0)), pack);
    let mut fits: Vec<&mut Rough> = all.iter_mut().flatten().flatten().collect();
    gpu.step(&mut fits, job.glm.curve(), batch.coefficients(), &batch.progress)?;
    let start = |fit: Option<Rough>| fit?.start(batch.intercept);
    Ok(spread(all).map(|fits| fits.into_iter().map(start).collect()))
}

/// Writes the sheets' fits, from the `starts` that some have.
fn finish<S: Simd>(simd: S, job: &Job<'_>, sheets: &mut [Sheet<'_>], starts: &[Vec<Option<Start>>]) -> Result<()> {
    let (batch, width) = (job.batch, job.batch.coefficients());
    let scratch = || (Climber::new(simd, job), Reader::new(batch, 0..0));
    spread(sheets.iter_mut().enumerate()).try_map_with(scratch, |(climber, reader), (index, sheet)| {
        let block = sheet.block.clone();
        let start = |Place { group, target }| {
            let found = starts.get(index).and_then(|starts| starts.get(block.index(group, target))?.clone());
            let given = |all: &[f64]| Start {
                coefficients: all[target * width..][..width].to_vec(),
                steps: 0.0,
                route: Route::Cpu,
            };
            found.or_else(|| batch.start.map(given))
        };
        batch.progress.advance(block.fits())?;
        climber.fill(reader, sheet, &start)
    })?;
    Ok(())
}
