//! Fits the windows of one chunk: from their sliding moments where those will do, and otherwise from their rows.

use std::{collections::HashMap, ops::Range};

use super::{
    Run, Windows, clock::Decayed, history::History, judge::Judge, rebased::Rebased, rows::Rows, slider::Slider,
};
use crate::{
    base::{
        error::{Result, refuse},
        lanes::MOST_LANES,
    },
    numeric::{
        batch::{Batch, Block, Columns, Part, Parts, Reader},
        drivers::Check,
        estimators::ols::MomentSolver,
        fits::{Dependences, Fits, OutputBlock, Route, Status},
        inference::sandwich::Scheme,
        moments::{Accumulator, Moments, Wanted},
        spec::Depth,
    },
    results::tables::Dependent,
};

#[derive(Default)]
struct Scratch {
    slider: Slider,
    /// The moments of the windows that are solved together.
    ahead: [Moments; MOST_LANES],
    rows: Rows,
    gram: Accumulator,
}

/// The windows of one run under one layout.
#[derive(Clone, Copy)]
struct Job<'a> {
    windows: &'a Windows<'a>,
    run: &'a Run,
    solver: &'a MomentSolver<'a>,
    by_reference: bool,
}

impl Windows<'_> {
    /// Fits one of the chunks. If more than their estimates is kept, also finds why any are collinear.
    pub fn fit(&self, chunk: Range<usize>) -> Result<(Vec<Run>, Dependent)> {
        let (design, groups, mut dependent) = (self.design, &self.design.values.groups, Dependent::default());
        let mut scratch = Scratch { gram: Accumulator::cancellable(), ..Scratch::default() };
        let (mut batches, mut parts) = (HashMap::new(), Parts::default());
        let run = |group: usize| {
            let all = groups.rows_of(group);
            let rows = all.start.max(chunk.start)..all.end.min(chunk.end);
            let windows = self.clock.windows(all, rows.clone(), self.forecast);
            let mut run = Run { group, rows, windows, fits: Vec::new(), check: None };
            for layout in (0..design.targets()).map(|target| design.place(group, target).layout) {
                if run.fits.iter().any(|(done, _)| *done == layout) {
                    continue;
                }
                let batch: &Batch<'_> = batches.entry(layout).or_insert_with(|| design.batch_of(layout));
                let Some(estimator) = self.settings.spec.estimator().on_moments() else {
                    refuse!("windows are for estimators that start from moments");
                };
                let solver = &MomentSolver::new(batch, &self.settings.spec, estimator);
                let job = Job { windows: self, run: &run, solver, by_reference: self.by_reference };
                let fits = job.fit(layout, &mut parts, &mut scratch, &mut dependent)?;
                if self.settings.check {
                    let reference = Job { by_reference: true, ..job };
                    let check = Check::between(
                        &fits,
                        &reference.fit(layout, &mut parts, &mut scratch, &mut Dependent::default())?,
                    );
                    let check = Check { worst_at: (group, check.worst_at.1), ..check };
                    run.check = Some(run.check.unwrap_or_default().join(check));
                }
                run.fits.push((layout, fits));
            }
            Ok(run)
        };
        let runs = (groups.group_of(chunk.start)..=groups.group_of(chunk.end - 1)).map(run).collect::<Result<_>>()?;
        Ok((runs, dependent))
    }
}

impl Job<'_> {
    /// The fits of the targets that have this `layout`, with a "group" for each window.
    fn fit(&self, layout: usize, parts: &mut Parts, scratch: &mut Scratch, dependent: &mut Dependent) -> Result<Fits> {
        let (Self { windows, run, .. }, MomentSolver { batch, spec, .. }) = (*self, self.solver);
        let Windows { design, clock, .. } = *windows;
        let mut fits = Fits::with_groups(batch, spec, run.rows.len(), batch.weights.is_some() || clock.decays());
        if self.by_reference {
            fits = fits.with_sensitivities();
        }
        let resumes =
            windows.checkpoints.contains_key(&(run.group, 0)) && run.rows.start > batch.rows_of(run.group).start;
        let first = if resumes { windows.resume_at(run.group, run.rows.start) } else { run.windows[0].start };
        let span = first..run.windows[run.windows.len() - 1].end;
        let spanned = Batch { offsets: [span.start, span.end].into(), ..Batch::clone(batch) };
        parts.find(&self.one_window(), &mut Reader::new(&spanned, 0..design.targets()));

        let is_own = |target: &usize| design.place(run.group, *target).layout == layout;
        for shared in parts.iter().map(|part| part.targets.iter().copied().filter(is_own).collect::<Vec<_>>()) {
            // Before a checkpoint, each target may have had other gaps.
            for targets in shared.chunks(if resumes { 1 } else { shared.len().max(1) }) {
                let checkpoints = windows.checkpoints.get(&(run.group, targets[0])).filter(|_| resumes);
                let history = History { clock, batch, checkpoints };
                scratch.rows.load(batch, targets, span.clone());
                scratch.slider.restart(&scratch.rows, history.before(first));
                let part = Part { group: 0, targets, gaps: true };
                self.slide(part, &history, scratch, fits.output(self.one_window()), dependent)?;
            }
        }
        Ok(fits)
    }

    fn one_window(&self) -> Block {
        Block { groups: 0..1, targets: 0..self.windows.design.targets() }
    }

    /// Writes each window's fits of a part whose rows are loaded. `rest` has room for all.
    fn slide(
        &self,
        part: Part<'_>,
        history: &History<'_>,
        Scratch { slider, ahead, rows, gram }: &mut Scratch,
        mut rest: OutputBlock<'_>,
        dependent: &mut Dependent,
    ) -> Result<()> {
        let Self { windows: &Windows { clock, windowing, design, .. }, run, solver, by_reference } = *self;
        let group_start = design.values.groups.rows_of(run.group).start;
        let is_short = |(window, moments): (&Range<usize>, &Moments)| {
            moments.counts.rows < windowing.min_rows || (windowing.needs_span && window.start == group_start)
        };
        let (spec, one_window, mut rebased) = (solver.spec, self.one_window(), None);
        let rebases = spec.is_least_squares() && !spec.is_robust();
        let mut answer_rebased = |window: &Range<usize>, moments: &Moments, output: &mut OutputBlock<'_>| {
            let rebased = match &mut rebased {
                Some(rebased) => rebased,
                None => rebased.insert(Rebased::new(Judge::new(solver, part), history, rows, output)?),
            };
            rebased.answer(window, moments, output)
        };
        let lanes = if by_reference { 1 } else { solver.lanes(part.targets) };
        for (first_row, next) in run.rows.clone().step_by(lanes).zip(run.windows.chunks(lanes)) {
            for (window, moments) in next.iter().zip(&mut *ahead) {
                match window.is_empty() {
                    true => moments.clear(0, 0),
                    false => std::mem::swap(moments, slider.slide(&clock, rows, window.clone())?),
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
                    self.answer_from_rows(part, window, gram, output);
                }
                clock.progress.proceed()?;
                if spec.depth > Depth::Estimates {
                    self.note_dependences(part, first_row + lane, moments, output, dependent);
                }
            }
        }
        Ok(())
    }

    /// For a window with too few usable `rows`.
    fn refuse(&self, part: Part<'_>, window: &Range<usize>, rows: usize, output: &mut OutputBlock<'_>) {
        let MomentSolver { batch, spec, .. } = self.solver;
        let scheme = batch.clusters.as_ref().and_then(|_| Scheme::new(spec.errors, &self.alone(window), part));
        let route = if self.by_reference { Route::Reference } else { Route::Cpu };
        output.refuse(part, Status::TooFewRows, rows, route, scheme.as_ref());
    }

    fn answer_from_rows(
        &self,
        part: Part<'_>,
        window: &Range<usize>,
        gram: &mut Accumulator,
        output: &mut OutputBlock<'_>,
    ) {
        let (alone, targets) = (self.alone(window), part.targets[0]..part.targets[part.targets.len() - 1] + 1);
        let moments = gram.of(&mut Reader::new(&alone, targets), part, Wanted::All);
        MomentSolver::new(&alone, self.solver.spec, self.solver.estimator).answer(part, moments, Route::Cpu, output);
    }

    /// For each collinear fit of the window that ends at `row`.
    #[inline]
    fn note_dependences(
        &self,
        part: Part<'_>,
        row: usize,
        moments: &Moments,
        output: &mut OutputBlock<'_>,
        dependent: &mut Dependent,
    ) {
        for &target in part.targets {
            let slot = output.slot(0, target);
            if !slot.line[0].is_nan() && slot.estimates.iter().any(|own| own.is_nan()) {
                let own = Dependences::new(slot.estimates, moments, |term| self.solver.batch.terms.0.epsilon(term));
                dependent.insert([self.run.group, row, target], own.into());
            }
        }
    }

    /// A batch whose only group is one window, for a fit that needs its rows.
    fn alone(&self, window: &Range<usize>) -> Batch<'_> {
        let mut alone = Batch { offsets: [window.start, window.end].into(), ..self.solver.batch.clone() };
        let (clock, last) = (self.windows.clock, window.end.saturating_sub(1));
        if clock.decays() {
            alone.weights = Some(Columns::new(Decayed { clock, last, weights: alone.weights }));
        }
        alone
    }
}
