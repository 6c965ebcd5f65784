//! Shares a family's fits among the threads, or hands them to the reference.

use pulp::{Simd, WithSimd};

use super::{GlmJob, GlmSolver, firth, reference::check_existence};
use crate::{
    base::{error::Result, parallel::spread, vectors::Vectors},
    numeric::{
        batch::{Batch, Block, Part, Reader, segments},
        device::{Device, Executor, cpu::each_part},
        estimators::irls::FitIndex,
        fits::{Fits, OutputBlock},
        reference::fit_part,
    },
};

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
                        let place = FitIndex { group: part.group, target: targets[0] };
                        let glm = job.glm_of(place);
                        let Some(design) = check_existence(&glm, rows, scheme, output)? else { return Ok(()) };
                        let search = firth::FirthSearch { batch: job.batch, glm: job.glm, place, kept: &design.kept };
                        design.fit(job.glm.firth.then(|| Vectors::default().dispatch(search)).flatten(), output)
                    },
                );
            }
        });
        return Ok(());
    }
    executor.require_device()?;
    Vectors::default().dispatch(Fill { job, outputs: &mut outputs })
}

struct Fill<'a, 'b, 'c> {
    job: &'a GlmJob<'a>,
    outputs: &'c mut [OutputBlock<'b>],
}

impl WithSimd for Fill<'_, '_, '_> {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let Self { job, outputs } = self;
        let scratch = || (GlmSolver::new(simd, job), Reader::new(job.batch, 0..0));
        spread(outputs).try_map_with(scratch, |(solver, reader), output| {
            job.batch.progress.advance(output.block.fits())?;
            solver.fill(reader, output)
        })?;
        Ok(())
    }
}
