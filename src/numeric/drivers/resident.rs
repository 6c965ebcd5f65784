//! A design that is prepared once and fitted many times.

use std::{fmt, sync::Arc, time::Instant};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::Solver;
use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
        progress::Progress,
    },
    numeric::{
        batch::{Batch, Columns, Part, Reader, segments},
        device::{
            Contest, Device, Opened, Workload, cpu,
            gpu::{Stages, Upload, Uploaded},
            sink_of,
        },
        estimators::ols::{LeastSquares, MomentSolver, StoredFactor},
        fits::{Fits, OutputBlock, Route},
        moments::{Accumulator, CrossProducts, Moments},
        spec::{PLAIN, Spec},
    },
};

/// `auto` takes it that a design is uploaded for this many fits.
const EXPECTED_FITS: f64 = 300.0;

/// What reading one value from memory takes of a core, while all cores of a 16-core Xeon do it.
const READ_SECONDS: f64 = 1.3e-9;

/// A batch's design, factorised, and held in the GPU's memory if the solver uses one.
///
/// A later fit sends only its targets and weights. Without weights, it forms only XᵀY and reuses
/// each group's factorisation. The rows stay borrowed, for the fits that need a second pass.
///
/// ```
/// use manyfit::{Batch, Columns, Solver};
///
/// let x = [0.0, 1.0, 2.0, 3.0];
/// let design = Solver::default().upload(&Batch::new(&x, Columns::none())?)?;
/// let plain = design.fit(&[1.0, 3.0, 2.0, 6.0])?;
/// let weighted = design.fit_weighted(&[1.0, 3.0, 2.0, 6.0], &[1.0, 1.0, 0.0, 0.0])?;
/// assert!((plain.estimates()[1] - 1.4).abs() < 1e-12);
/// assert!((weighted.estimates()[1] - 2.0).abs() < 1e-12);
/// # Ok::<(), manyfit::Error>(())
/// ```
pub struct Resident<'a> {
    solver: Solver,
    batch: Batch<'a>,
    /// Each group's factor of its unweighted design, unless that has under 9 digits.
    factors: Vec<Option<StoredFactor>>,
    gpu: Option<(Arc<Opened>, Uploaded)>,
    warning: Option<String>,
}

impl fmt::Debug for Resident<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resident({:?}, on_gpu: {})", self.batch.terms, self.is_on_gpu())
    }
}

impl Solver {
    /// Prepares the terms and groups of `batch` for many fits. Its targets are ignored, and its
    /// weights hold unless a fit brings its own.
    pub fn upload<'a>(&self, batch: &Batch<'a>) -> Result<Resident<'a>> {
        if batch.is_projected() || batch.target_weights.is_some() || !batch.random.is_empty() {
            refuse!(
                "a design with absorbed or random effects, instruments or weights for each target cannot be uploaded; fit its batch with all targets at once"
            );
        }
        let (solver, factors) = (self.clone(), factorise(batch));
        let mut design = Resident { solver, batch: batch.clone(), factors, gpu: None, warning: None };
        design.warning = self.executor.perform(&mut design)?;
        Ok(design)
    }
}

/// The job is to put the design where its later fits will be fastest.
impl Contest for Resident<'_> {
    fn workload(&self) -> Workload {
        let (rows, terms) = (self.batch.rows() as f64, self.batch.terms.width() as f64);
        let core_seconds = EXPECTED_FITS * rows * terms * READ_SECONDS;
        Workload { core_seconds, values: rows * (terms + EXPECTED_FITS), divisible: false }
    }

    fn time(&mut self, gpu: Option<&Arc<Opened>>) -> Result<f64> {
        self.finish(gpu)?;
        // Noise, which no design explains so well that a fit needs its rows again.
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        let target: Vec<f64> = (0..self.batch.rows()).map(|_| random.random()).collect();
        let trial = Batch { targets: (&target).into(), progress: Progress::default(), ..self.batch.clone() };
        let start = Instant::now();
        self.run(&trial, &PLAIN, false)?;
        gpu.map_or(Ok(()), |gpu| gpu.healthy()).map(|()| EXPECTED_FITS * start.elapsed().as_secs_f64())
    }

    fn finish(&mut self, gpu: Option<&Arc<Opened>>) -> Result<()> {
        match gpu.filter(|_| self.batch.terms.width() > 0) {
            Some(_) if self.gpu.is_some() => {}
            Some(gpu) => {
                self.gpu = Some((Arc::clone(gpu), gpu.upload(&self.batch, self.solver.executor.kernel(gpu, true)?)?))
            }
            None => self.gpu = None,
        }
        Ok(())
    }
}

fn factorise(batch: &Batch<'_>) -> Vec<Option<StoredFactor>> {
    let design = Batch { targets: Columns::none(), weights: None, ..batch.clone() };
    let solver = MomentSolver::new(&design, &PLAIN, &LeastSquares);
    let scratch = || (Reader::new(&design, 0..0), Accumulator::default());
    let by_block = spread(design.blocks()).map_with(scratch, |(reader, gram), block| {
        block.open(reader);
        let part = |group| Part::new(group, &[]);
        block.groups.map(|group| solver.factorise(gram.of(reader, part(group), CrossProducts::All))).collect::<Vec<_>>()
    });
    by_block.into_iter().flatten().collect()
}

impl<'a> Resident<'a> {
    /// Fits new targets.
    pub fn fit<'b>(&self, targets: impl Into<Columns<'b>>) -> Result<Fits> {
        self.fit_with(targets, None, &PLAIN)
    }

    /// Fits new targets with new weights.
    pub fn fit_weighted<'b>(&self, targets: impl Into<Columns<'b>>, weights: impl Into<Columns<'b>>) -> Result<Fits> {
        self.fit_with(targets, Some(weights.into()), &PLAIN)
    }

    /// Fits new targets, perhaps with new weights, with robust errors or a penalty.
    pub fn fit_with<'b>(
        &self,
        targets: impl Into<Columns<'b>>,
        weights: Option<Columns<'b>>,
        spec: &Spec,
    ) -> Result<Fits> {
        let batch = self.batch.clone().targets(targets.into())?;
        let batch = if let Some(weights) = weights { batch.weights(weights)? } else { batch };
        Ok(self.run(&batch, spec, false)?.0)
    }

    /// The batch that was uploaded.
    pub fn batch(&self) -> &Batch<'a> {
        &self.batch
    }

    /// Like [`Self::fit`], and tells where the time went if the design is on a GPU.
    pub fn profile<'b>(&self, targets: impl Into<Columns<'b>>) -> Result<(Fits, Option<Stages>)> {
        self.run(&self.batch.clone().targets(targets.into())?, &PLAIN, true)
    }

    /// Whether the design is in the memory of a working GPU.
    pub fn is_on_gpu(&self) -> bool {
        self.gpu.as_ref().is_some_and(|(gpu, _)| gpu.healthy().is_ok())
    }

    /// Why [`Device::Auto`] could not put the design on a GPU, if one failed.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    pub(super) fn run(&self, batch: &Batch<'_>, spec: &Spec, timed: bool) -> Result<(Fits, Option<Stages>)> {
        let Some(estimator) = spec.estimator().on_moments().filter(|_| self.solver.device() != Device::Reference)
        else {
            return Ok((self.solver.fit_with(batch, spec)?, None));
        };
        spec.accept(batch)?;
        let (mut fits, solver) = (Fits::new(batch, spec), MomentSolver::new(batch, spec, estimator));
        let mut outputs = fits.outputs(batch.blocks());
        let (required, mut warning) = (self.solver.device() != Device::Auto, None);
        if let Some((gpu, design)) = self.gpu.as_ref().filter(|_| required || self.is_on_gpu()) {
            let outcome = if batch.weights.is_some() || has_gaps(batch) {
                gpu.moments(batch, Upload::Weights(design), &mut outputs, timed, &|| solver.sink())
            } else {
                let new_sink =
                    || sink_of(|part, moments, output| self.fit_part(&solver, part, moments, Route::Gpu, output));
                gpu.moments(batch, Upload::Targets(design), &mut outputs, timed, &new_sink)
            };
            match outcome {
                Ok(stages) => return batch.progress.proceed().map(|()| (fits, Some(stages))),
                Err(error) if required => return Err(error),
                Err(error) => warning = Some(self.solver.executor.give_up(&error)),
            }
        }
        if batch.weights.is_some() {
            cpu::moments(batch, &mut outputs, &|| solver.sink());
        } else {
            cpu::each_part(batch, &mut outputs, |reader, gram, part, output| {
                self.fit_part(&solver, part, gram.of(reader, part, CrossProducts::WithTargets), Route::Cpu, output);
            });
        }
        fits.warning = warning;
        batch.progress.proceed().map(|()| (fits, None))
    }

    /// Fits from XᵀY and the stored factor where that is enough, and from the rows where not.
    fn fit_part(
        &self,
        solver: &MomentSolver<'_>,
        part: Part<'_>,
        moments: &Moments,
        route: Route,
        output: &mut OutputBlock<'_>,
    ) {
        let factor = self.factors[part.group].as_ref();
        if !factor.is_some_and(|factor| solver.reuse(factor, part, moments, route, output)) {
            let mut reader = Reader::new(solver.batch, output.block.targets.clone());
            solver.fit_part(part, Accumulator::default().of(&mut reader, part, CrossProducts::All), Route::Cpu, output);
        }
    }
}

/// Whether any target misses a row.
fn has_gaps(batch: &Batch<'_>) -> bool {
    let targets = Batch { terms: Columns::none(), ..batch.clone() };
    let scratch = || Reader::new(&targets, 0..0);
    let gaps = spread(targets.blocks()).map_with(scratch, |reader, block| {
        block.open(reader);
        segments(block.rows(&targets), 4096).any(|rows| {
            reader.load(rows.clone());
            let values = |target| &reader.target(target, rows.start)[..rows.len()];
            reader.targets().any(|target| values(target).iter().fold(false, |gap, value| gap | !value.is_finite()))
        })
    });
    gaps.contains(&true)
}
