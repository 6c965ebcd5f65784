//! Rolling and expanding windows: one fit for each of a sequence of overlapping ranges of rows.

mod basis;
mod decay;
mod history;
mod judge;
mod rebased;
mod rows;
mod slider;

use std::ops::Range;

pub(crate) use decay::Decay;
use decay::Decayed;
pub(crate) use history::Checkpoints;
use history::History;
use judge::Judge;
use rebased::Rebased;
use rows::Rows;
use slider::Slider;

use crate::{
    base::{
        error::{Result, refuse},
        lanes::MOST_LANES,
    },
    numeric::{
        batch::{Batch, Block, Columns, Part, Parts, Reader},
        estimators::ols::MomentSolver,
        fits::{Dependences, Fits, OutputBlock, Route, Status},
        inference::sandwich::Scheme,
        moments::{Accumulator, Moments, Wanted},
        spec::{Depth, Spec},
    },
};

/// Some consecutive windows of one series of rows, and how to fit them.
#[derive(Clone, Copy)]
pub(crate) struct WindowFitter<'a> {
    /// Its groups are ignored.
    pub batch: &'a Batch<'a>,
    pub spec: &'a Spec,
    pub by_reference: bool,
    /// At least one range of the batch's rows. Neither end ever moves back, except in an empty window.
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
    slider: Slider,
    /// The moments of the windows that are solved together.
    ahead: [Moments; MOST_LANES],
    rows: Rows,
    gram: Option<Accumulator>,
}

/// Takes the index of a collinear window, a target, and the linear dependences among the window's terms.
type OnCollinear<'a> = &'a mut dyn FnMut(usize, usize, Dependences);

impl WindowFitter<'_> {
    /// The fits of some of the batch's `targets`, with a group for each window. Those of the others stay unwritten.
    pub fn fit(
        &self,
        targets: &[usize],
        workspace: &mut WindowWorkspace,
        on_collinear: OnCollinear<'_>,
    ) -> Result<Fits> {
        let Self { batch, spec, windows, decay, resume, .. } = *self;
        let mut fits = Fits::with_groups(batch, spec, windows.len(), batch.weights.is_some() || decay.is_some());
        if self.by_reference {
            fits = fits.with_sensitivities();
        }
        let span = resume.map_or(windows[0].start, |(first, _)| first)..windows[windows.len() - 1].end;
        let (spanned, mut parts) =
            (Batch { offsets: [span.start, span.end].into(), ..batch.clone() }, Parts::default());
        parts.find(&self.one_window(), &mut Reader::new(&spanned, 0..batch.targets.width()));

        let is_wanted = |target: &usize| targets.binary_search(target).is_ok();
        for shared in parts.iter().map(|part| part.targets.iter().copied().filter(is_wanted).collect::<Vec<_>>()) {
            // Before a checkpoint, each target may have had other gaps.
            for targets in shared.chunks(if resume.is_some() { 1 } else { shared.len().max(1) }) {
                let history = History { decay, batch, checkpoints: resume.map(|(_, all)| &all[targets[0]]) };
                workspace.rows.load(batch, targets, span.clone());
                workspace.slider.restart(&workspace.rows, history.before(span.start));
                let part = Part { group: 0, targets, gaps: true };
                self.slide(part, &history, workspace, fits.output(self.one_window()), on_collinear)?;
            }
        }
        Ok(fits)
    }

    fn one_window(&self) -> Block {
        Block { groups: 0..1, targets: 0..self.batch.targets.width() }
    }

    /// Writes each window's fits of a part whose rows are loaded. `rest` has room for all.
    fn slide(
        &self,
        part: Part<'_>,
        history: &History<'_>,
        WindowWorkspace { slider, ahead, rows, gram }: &mut WindowWorkspace,
        mut rest: OutputBlock<'_>,
        on_collinear: OnCollinear<'_>,
    ) -> Result<()> {
        let Self { batch, spec, by_reference, windows, decay, .. } = *self;
        let Some(estimator) = spec.estimator().on_moments() else {
            refuse!("windows are for estimators that start from moments");
        };
        let (solver, gram) =
            (&MomentSolver::new(batch, spec, estimator), gram.get_or_insert_with(Accumulator::cancellable));
        let is_short = |(window, moments): (&Range<usize>, &Moments)| {
            moments.counts.rows < self.min_rows || window.start < self.min_start
        };
        let (one_window, mut rebased) = (self.one_window(), None);
        let rebases = spec.is_least_squares() && !spec.is_robust();
        let mut answer_rebased = |window: &Range<usize>, moments: &Moments, output: &mut OutputBlock<'_>| {
            let rebased = match &mut rebased {
                Some(rebased) => rebased,
                None => rebased.insert(Rebased::new(Judge::new(solver, part), history, rows, output)?),
            };
            rebased.answer(window, moments, output)
        };
        let lanes = if by_reference { 1 } else { solver.lanes(part.targets) };
        for (first, next) in (0..).step_by(lanes).zip(windows.chunks(lanes)) {
            for (window, moments) in next.iter().zip(&mut *ahead) {
                match window.is_empty() {
                    true => moments.clear(0, 0),
                    false => std::mem::swap(moments, slider.slide(&decay, rows, window.clone(), &batch.progress)?),
                }
            }
            let ahead = &ahead[..next.len()];
            let written = match next.iter().zip(ahead).any(is_short) {
                false => solver.answer_together(part.targets[0], ahead, &mut rest),
                true => [false; MOST_LANES],
            };
            for (lane, (window, moments)) in next.iter().zip(ahead).enumerate() {
                let output = &mut rest.split_off(one_window.clone());
                if (moments.counts.rows == 0 || is_short((window, moments))) && !moments.counts.negative_weight {
                    self.refuse(part, window, moments.counts.rows, output);
                } else if by_reference {
                    MomentSolver::new(&self.alone(window), spec, solver.estimator).by_reference(part, output);
                } else if !(written[lane]
                    || solver.answer_without_rows(part, moments, output)
                    || (rebases && answer_rebased(window, moments, output)?))
                {
                    self.answer_from_rows(solver, part, window, gram, output);
                }
                batch.progress.proceed()?;
                if spec.depth > Depth::Estimates {
                    self.note_dependences(part, first + lane, moments, output, on_collinear);
                }
            }
        }
        Ok(())
    }

    /// For a window with too few usable `rows`.
    fn refuse(&self, part: Part<'_>, window: &Range<usize>, rows: usize, output: &mut OutputBlock<'_>) {
        let Self { batch, spec, .. } = self;
        let scheme = batch.clusters.as_ref().and_then(|_| Scheme::new(spec.errors, &self.alone(window), part));
        let route = if self.by_reference { Route::Reference } else { Route::Cpu };
        output.refuse(part, Status::TooFewRows, rows, route, scheme.as_ref());
    }

    fn answer_from_rows(
        &self,
        solver: &MomentSolver<'_>,
        part: Part<'_>,
        window: &Range<usize>,
        gram: &mut Accumulator,
        output: &mut OutputBlock<'_>,
    ) {
        let (alone, targets) = (self.alone(window), part.targets[0]..part.targets[part.targets.len() - 1] + 1);
        let moments = gram.of(&mut Reader::new(&alone, targets), part, Wanted::All);
        MomentSolver::new(&alone, self.spec, solver.estimator).answer(part, moments, Route::Cpu, output);
    }

    /// For each collinear fit of one window.
    #[inline]
    fn note_dependences(
        &self,
        part: Part<'_>,
        window: usize,
        moments: &Moments,
        output: &mut OutputBlock<'_>,
        on_collinear: OnCollinear<'_>,
    ) {
        for &target in part.targets {
            let slot = output.slot(0, target);
            if !slot.line[0].is_nan() && slot.estimates.iter().any(|own| own.is_nan()) {
                let own = Dependences::new(slot.estimates, moments, |term| self.batch.terms.0.epsilon(term));
                on_collinear(window, target, own);
            }
        }
    }

    /// A batch whose only group is one window, for a fit that needs its rows.
    fn alone(&self, window: &Range<usize>) -> Batch<'_> {
        let mut alone = Batch { offsets: [window.start, window.end].into(), ..self.batch.clone() };
        let (decay, last) = (self.decay, window.end.saturating_sub(1));
        if decay.is_some() {
            alone.weights = Some(Columns::new(Decayed { decay, last, weights: alone.weights }));
        }
        alone
    }
}
