//! Rolling and expanding windows: one fit for each of a sequence of overlapping ranges of rows.
//!
//! Each window is the plain fit of its rows, by any estimator: the windows become the groups of one batch. Two
//! shortcuts spare that pass over the rows for an estimator that can work from moments alone. [`sliding`] gives each
//! window's moments at a constant cost, and [`refinement`] serves the perfect and collinear least-squares fits for
//! which those have too few digits. The sliding moments also count each window's usable rows. Where the
//! windows skip many rows, they slide over [`blocks`].

mod blocks;
mod correction;
mod decay;
mod history;
mod pilot;
mod refinement;
mod rows;
mod sliding;

use std::{cell::OnceCell, ops::Range};

use blocks::WindowBlocks;
use correction::Corrector;
pub(crate) use decay::Decay;
pub(crate) use history::Checkpoints;
use history::History;
use refinement::WindowRefiner;
use rows::WindowRows;
use sliding::SlidingMoments;

use super::Solver;
use crate::{
    base::{error::Result, lanes::MAX_LANES},
    numeric::{
        batch::{Batch, Block, Part, Parts, Reader},
        device::Device,
        estimators::{self, ols::MomentSolver},
        fits::{Dependences, Fits, OutputBlock, Route, Status},
        inference::sandwich::Scheme,
        moments::Moments,
        spec::{Depth, Spec},
    },
};

/// Some consecutive windows of one series of rows, and how to fit them.
#[derive(Clone, Copy)]
pub(crate) struct WindowFitter<'a> {
    /// Its groups are ignored.
    pub batch: &'a Batch<'a>,
    pub spec: &'a Spec,
    /// For the CPU or the reference.
    pub solver: &'a Solver,
    /// At least one range of the batch's rows. Their ends never move back, and their starts seldom do.
    pub windows: &'a [Range<usize>],
    pub decay: Decay<'a>,
    /// A window with fewer usable rows has no fit.
    pub min_rows: usize,
    /// Nor has a window that starts before this row.
    pub min_start: usize,
    /// For expanding windows that continue earlier ones: the end of one of the checkpoints, and each target's.
    pub resume: Option<(usize, &'a [Checkpoints])>,
}

/// Buffers that one thread keeps between fits.
#[derive(Default)]
pub(crate) struct WindowWorkspace {
    rows: WindowRows,
    blocks: WindowBlocks,
    /// The blocks' moments, which take the place of `rows` if the windows are `in_blocks`.
    summed: WindowRows,
    in_blocks: bool,
    sliding: SlidingMoments,
    /// The moments of the windows that are solved together, one in each lane.
    lanes: [Moments; MAX_LANES],
}

/// Takes the index of a collinear window, a target, and the linear dependences among the window's terms.
type OnCollinear<'a> = &'a mut dyn FnMut(usize, usize, Dependences);

impl WindowFitter<'_> {
    /// The fits, with a group for each window. `on_collinear` is called only if more than the estimates is kept.
    pub fn fit(&self, workspace: &mut WindowWorkspace, on_collinear: OnCollinear<'_>) -> Result<Fits> {
        let Self { batch, spec, windows, decay, resume, .. } = *self;
        let mut fits = self.new_fits(batch, windows.len());
        let span = self.span();
        workspace.in_blocks = !decay.is_some() && workspace.blocks.cut(batch, windows, &span);
        let mut parts = Parts::default();
        parts.find(&self.one_window(), &mut Reader::new(&self.only(&span), 0..batch.targets.width()));
        for part in parts.iter() {
            // Before a checkpoint, each target may have had other gaps.
            for targets in part.targets.chunks(if resume.is_some() { 1 } else { part.targets.len() }) {
                match workspace.in_blocks {
                    true => workspace.blocks.sum(batch, Part { targets, ..part }, &mut workspace.summed)?,
                    false => workspace.rows.load(batch, targets, span.clone()),
                }
                let part = Part { group: 0, targets, gaps: true };
                let history = History { decay, batch, checkpoints: resume.map(|(_, all)| &all[targets[0]]) };
                let pending = self.fit_from_moments(part, &history, workspace, fits.output(self.one_window()))?;
                if !pending.is_empty() {
                    self.fit_from_rows(targets, &pending, &mut fits)?;
                }
                if spec.depth > Depth::Estimates {
                    self.find_dependences(targets, &history, workspace, &fits, on_collinear)?;
                }
            }
        }
        Ok(fits)
    }

    /// The rows that must be read.
    fn span(&self) -> Range<usize> {
        let first = self.windows.iter().fold(usize::MAX, |first, window| first.min(window.start));
        self.resume.map_or(first, |(first, _)| first)..self.windows[self.windows.len() - 1].end
    }

    /// The general path: writes the plain fits of the windows with these indices, which are not empty.
    fn fit_from_rows(&self, targets: &[usize], indices: &[usize], fits: &mut Fits) -> Result<()> {
        let windows: Vec<Range<usize>> = indices.iter().map(|&index| self.windows[index].clone()).collect();
        let batch = self.decay.stack(&self.batch.select_targets(targets), &windows);
        // The caller counts its progress in rows.
        let batch = batch.watched(&self.batch.progress.uncounted());
        let mut plain = self.new_fits(&batch, windows.len());
        estimators::fit(&self.solver.executor, &batch, &mut plain)?;
        for (group, &index) in indices.iter().enumerate() {
            (0..).zip(targets).for_each(|(position, &target)| fits.copy_fit(index, target, plain.get(group, position)));
        }
        Ok(())
    }

    /// Writes the part's fits in the windows that are too short, and in those whose moments suffice. Returns the
    /// indices of the others. `rest` has room for all windows.
    fn fit_from_moments(
        &self,
        part: Part<'_>,
        history: &History<'_>,
        WindowWorkspace { rows, blocks, summed, in_blocks, sliding, lanes }: &mut WindowWorkspace,
        mut rest: OutputBlock<'_>,
    ) -> Result<Vec<usize>> {
        let Self { batch, spec, windows, decay, .. } = *self;
        let estimator = spec.estimator().on_moments().filter(|_| !self.by_reference() && !spec.is_robust());
        let solver = estimator.map(|estimator| MomentSolver::new(batch, spec, estimator));
        let is_short = |(window, moments): (&Range<usize>, &Moments)| {
            moments.counts.rows < self.min_rows.max(1) || window.start < self.min_start
        };
        let (span, loaded) = (self.span(), OnceCell::new());
        let (summands, ranges) = if *in_blocks { (&*summed, &blocks.windows[..]) } else { (&*rows, windows) };
        // Residuals need the rows themselves.
        let load = || {
            let mut rows = WindowRows::default();
            rows.load(batch, part.targets, span.clone());
            rows
        };
        let rows = || if *in_blocks { loaded.get_or_init(load) } else { summands };
        let (one_window, mut refiner, mut pending) = (self.one_window(), None, Vec::new());
        let mut try_fit = |window: &Range<usize>, moments: &Moments, output: &mut OutputBlock<'_>| {
            let Some(solver) = &solver else { return Ok(false) };
            let is_written = solver.try_fit_without_rows(part, moments, output);
            if is_written || !spec.is_least_squares() {
                return Ok(is_written);
            }
            let refiner = match &mut refiner {
                Some(refiner) => refiner,
                None => refiner.insert(WindowRefiner::new(Corrector::new(solver, part), history, rows(), output)?),
            };
            refiner.try_fit(window, moments, output)
        };

        sliding.restart(summands, history.before(span.start));
        let width = solver.as_ref().map_or(1, |solver| solver.lanes(part.targets));
        for (first, next) in (0..).step_by(width).zip(windows.chunks(width)) {
            for ((window, range), moments) in next.iter().zip(&ranges[first..]).zip(&mut *lanes) {
                match window.is_empty() {
                    true => moments.clear(0, 0),
                    false => std::mem::swap(moments, sliding.slide(&decay, summands, range.clone(), &batch.progress)?),
                }
            }
            let lanes = &lanes[..next.len()];
            let written = match &solver {
                Some(solver) if !next.iter().zip(lanes).any(is_short) => {
                    solver.fit_in_lanes(part.targets[0], lanes, &mut rest)
                }
                _ => [false; MAX_LANES],
            };
            for (lane, (window, moments)) in next.iter().zip(lanes).enumerate() {
                let output = &mut rest.split_off(one_window.clone());
                if is_short((window, moments)) && !moments.counts.negative_weight {
                    let scheme =
                        batch.clusters.as_ref().and_then(|_| Scheme::new(spec.errors, &self.only(window), part));
                    let route = if self.by_reference() { Route::Reference } else { Route::Cpu };
                    output.write_status(part, Status::TooFewRows, moments.counts.rows, route, scheme.as_ref());
                } else if !(written[lane] || try_fit(window, moments, output)?) {
                    pending.push(first + lane);
                }
                batch.progress.proceed()?;
            }
        }
        Ok(pending)
    }

    /// Slides once more to each window that has a collinear fit of these targets, whose rows are loaded.
    fn find_dependences(
        &self,
        targets: &[usize],
        history: &History<'_>,
        WindowWorkspace { rows, blocks, summed, in_blocks, sliding, .. }: &mut WindowWorkspace,
        fits: &Fits,
        on_collinear: OnCollinear<'_>,
    ) -> Result<()> {
        let Batch { terms, progress, .. } = self.batch;
        let (rows, windows) = if *in_blocks { (summed, &blocks.windows[..]) } else { (rows, self.windows) };
        sliding.restart(rows, history.before(self.span().start));
        for (index, window) in windows.iter().enumerate() {
            for &target in targets.iter().filter(|&&target| fits.get(index, target).is_collinear()) {
                let (estimates, moments) =
                    (fits.get(index, target).estimates(), sliding.slide(&self.decay, rows, window.clone(), progress)?);
                on_collinear(index, target, Dependences::new(estimates, moments, |term| terms.0.epsilon(term)));
            }
        }
        Ok(())
    }

    fn by_reference(&self) -> bool {
        self.solver.device() == Device::Reference
    }

    fn new_fits(&self, batch: &Batch<'_>, windows: usize) -> Fits {
        let fits = Fits::with_groups(batch, self.spec, windows, batch.weights.is_some() || self.decay.is_some());
        if self.by_reference() { fits.with_sensitivities() } else { fits }
    }

    fn one_window(&self) -> Block {
        Block { groups: 0..1, targets: 0..self.batch.targets.width() }
    }

    /// A batch whose only group is these rows.
    fn only(&self, rows: &Range<usize>) -> Batch<'_> {
        Batch { offsets: [rows.start, rows.end].into(), ..self.batch.clone() }
    }
}
