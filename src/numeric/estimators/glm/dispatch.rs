//! A family's fits, as a job for either device. A GPU brings each near its optimum, and the CPU takes the last steps.

use crate::{
    base::{
        error::Result,
        memory::SPARE,
        parallel::{join, spread},
        vectors::Vectors,
    },
    numeric::{
        batch::{Batch, Block, Part, Reader, segments},
        device::{
            BlockWork, Device, Executor, Opened, PRODUCT_SECONDS,
            cpu::each_part,
            gpu::{EXTRAS, MOST_WIDTH},
        },
        estimators::irls::FitIndex,
        fits::{Fits, OutputBlock, Route},
        reference::fit_part,
    },
};
use pulp::{Simd, WithSimd};

use super::{GlmJob, GlmSolver, StartingValues, WarmStart, firth, reference::check_existence};

/// How many of an ordinary fit's six passes over its rows a GPU takes over.
const STEPS: f64 = 4.0;

/// What a row's exponential and quotient take of a slow core.
const ROW_SECONDS: f64 = 3e-9;

/// The bytes that are on a GPU at a time, unless one block has more. A block past the second stays on the CPU.
const WAVE_BYTES: usize = 32 << 20;
const MAX_BYTES: usize = 256 << 20;

/// The values in a block of one group's targets.
const BLOCK_VALUES: usize = 1 << 16;

/// The batch's blocks, cut finer: a family's targets share no sums, so those of a long group can go to several threads.
fn blocks(batch: &Batch<'_>) -> Vec<Block> {
    let cut = |block: Block| {
        let of_target = (block.rows(batch).len() * batch.coefficients()).max(1);
        let max_targets =
            if block.groups.len() > 1 { block.targets.len() } else { (BLOCK_VALUES / of_target).next_power_of_two() };
        segments(block.targets.clone(), max_targets).map(move |targets| Block { targets, groups: block.groups.clone() })
    };
    batch.blocks().into_iter().flat_map(cut).collect()
}

/// Writes the job's fits.
pub(super) fn fit(executor: &Executor, job: &GlmJob<'_>, fits: &mut Fits) -> Result<()> {
    let mut outputs = fits.outputs(blocks(job.batch));
    if executor.device == Device::Reference {
        // Each target has its own weights at each step, so those of a part share nothing.
        each_part(job.batch, &mut outputs, |_, _, part, output| {
            for targets in part.targets.chunks(1) {
                fit_part(
                    job.batch,
                    Part { targets, ..part },
                    (job.spec.errors, job.min_rows),
                    output,
                    &|rows, scheme, output| {
                        let Some(design) = check_existence(&job.glm, rows, scheme, output)? else { return Ok(()) };
                        let place = FitIndex { group: part.group, target: targets[0] };
                        let search = firth::FirthSearch { batch: job.batch, glm: job.glm, place, kept: &design.kept };
                        design.fit(job.glm.firth.then(|| Vectors::default().dispatch(search)).flatten(), output)
                    },
                );
            }
        });
    } else {
        fits.warning = executor.fill(job.batch, &mut outputs, &mut &*job)?;
    }
    Ok(())
}

impl GlmJob<'_> {
    /// Whether plain Newton steps lead to the optimum, and the shader can take them.
    fn suits_gpu(&self) -> bool {
        !self.glm.firth && self.glm.penalty.is_none() && self.batch.coefficients() <= MOST_WIDTH
    }
}

impl BlockWork for &GlmJob<'_> {
    fn row_cost(&self) -> (f64, f64) {
        let (targets, width) = (self.batch.targets.width() as f64, self.batch.coefficients() as f64);
        let seconds = STEPS * (ROW_SECONDS + PRODUCT_SECONDS * width * (width / 2.0 + 2.0));
        (if self.suits_gpu() { targets * seconds } else { 0.0 }, targets * (width + EXTRAS as f64))
    }

    fn fill(&mut self, gpu: Option<&Opened>, outputs: &mut [OutputBlock<'_>]) -> Result<()> {
        Vectors::default().dispatch(Fill { job: self, gpu: gpu.filter(|_| self.suits_gpu()), outputs })
    }

    fn try_on(&self, gpu: Option<&Opened>, batch: &Batch<'_>) -> Result<()> {
        (&GlmJob::new(batch, self.spec, self.glm)).fill(gpu, &mut Fits::new(batch, self.spec).outputs(blocks(batch)))
    }
}

struct Fill<'a, 'b, 'c> {
    job: &'a GlmJob<'a>,
    gpu: Option<&'c Opened>,
    outputs: &'c mut [OutputBlock<'b>],
}

impl WithSimd for Fill<'_, '_, '_> {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let Self { job, gpu, mut outputs } = self;
        let Some(gpu) = gpu else { return finish(simd, job, outputs, &[]) };
        // The CPU finishes one wave while the next is packed and stepped.
        let (mut behind, mut starts): (&mut [OutputBlock<'_>], _) = (&mut [], Vec::new());
        while !(outputs.is_empty() && behind.is_empty()) {
            let mut total = 0;
            let fits = |output: &&OutputBlock<'_>| {
                total += bytes(job.batch, output);
                total <= WAVE_BYTES.min(max_bytes(job))
            };
            let count = outputs.iter().take_while(fits).count().max(1).min(outputs.len());
            let wave = outputs.split_off_mut(..count).unwrap_or_default();
            let (finished, next) = join(|| finish(simd, job, behind, &starts), || warm_starts(simd, job, gpu, wave));
            (behind, starts) = (wave, finished.and(next)?);
        }
        Ok(())
    }
}

/// The same bytes are packed, mapped and on the device, and the rows themselves may take half of a limit on memory.
fn max_bytes(job: &GlmJob<'_>) -> usize {
    job.spec.memory.map_or(MAX_BYTES, |limit| MAX_BYTES.min(limit / 8 + SPARE / 8))
}

/// What an output block's fits take on their way through a GPU.
fn bytes(batch: &Batch<'_>, output: &OutputBlock<'_>) -> usize {
    4 * (output.block.rows(batch).len() * output.block.targets.len() + 32 * output.block.fits())
        * (batch.coefficients() + EXTRAS)
}

/// For each output block and each of its fits, the starting values from a GPU's steps.
fn warm_starts<S: Simd>(
    simd: S,
    job: &GlmJob<'_>,
    gpu: &Opened,
    outputs: &[OutputBlock<'_>],
) -> Result<Vec<Vec<Option<StartingValues>>>> {
    let batch = job.batch;
    let pack = |(solver, reader): &mut (GlmSolver<'_, S>, Reader<'_>), output: &OutputBlock<'_>| {
        let places = FitIndex::all(&output.block).filter(|_| bytes(batch, output) <= max_bytes(job));
        places.map(|place| solver.warm_start(reader, place)).collect()
    };
    let mut by_fit: Vec<Vec<Option<WarmStart>>> =
        spread(outputs).map_with(|| (GlmSolver::new(simd, job), Reader::new(batch, 0..0)), pack);
    let mut fits: Vec<&mut WarmStart> = by_fit.iter_mut().flatten().flatten().collect();
    gpu.step(&mut fits, job.glm.family_link().in_shader(), batch.coefficients(), &batch.progress)?;
    let start = |fit: Option<WarmStart>| fit?.start(batch.intercept);
    Ok(spread(by_fit).map(|fits| fits.into_iter().map(start).collect()))
}

/// Writes the output blocks' fits, from the `starts` that some have.
fn finish<S: Simd>(
    simd: S,
    job: &GlmJob<'_>,
    outputs: &mut [OutputBlock<'_>],
    starts: &[Vec<Option<StartingValues>>],
) -> Result<()> {
    let (batch, width) = (job.batch, job.batch.coefficients());
    let scratch = || (GlmSolver::new(simd, job), Reader::new(batch, 0..0));
    spread(outputs.iter_mut().enumerate()).try_map_with(scratch, |(solver, reader), (index, output)| {
        let block = output.block.clone();
        let start = |FitIndex { group, target }| {
            let found = starts.get(index).and_then(|starts| starts.get(block.index(group, target))?.clone());
            let given = |by_fit: &[f64]| StartingValues {
                coefficients: by_fit[target * width..][..width].to_vec(),
                steps: 0.0,
                route: Route::Cpu,
            };
            found.or_else(|| batch.start.map(given))
        };
        batch.progress.advance(block.fits())?;
        solver.fill(reader, output, &start)
    })?;
    Ok(())
}
