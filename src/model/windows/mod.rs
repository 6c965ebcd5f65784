//! Rolling and expanding windows: a fit that ends at each row.
//!
//! Windows run on the CPU under every device, since a step is a few merges of small moments and
//! sending those to a GPU would cost more than making them. They are fitted a chunk at a time, as
//! a table asks for them.

mod basis;
mod clock;
mod forecast;
mod history;
mod judge;
mod rebased;
mod rows;
mod slider;

use std::{collections::HashMap, ops::Range};

use clock::{Clock, Decayed};
use history::{AllCheckpoints, Checkpoints, History};
use judge::Judge;
use rebased::Rebased;
use rows::Rows;
use slider::Slider;

use crate::{
    base::{error::Result, lanes::MOST_LANES, parallel::spread},
    data::{design::Design, sizes::key_bytes},
    model::options::Settings,
    numeric::{
        batch::{Batch, Block, Columns, Part, Parts, Reader},
        device::Check,
        fits::{Depth, Fit, Fits, Route, Sheet, Status},
        inference::{dependences::Dependences, robust::Scheme},
        moments::{Gram, Moments, Wanted},
        reference,
        solve::Ladder,
    },
    results::tables::{Dependent, Entry},
};

/// Coefficients in a chunk, unless its windows are so long that starting one would outweigh it.
const CHUNK_COEFFICIENTS: usize = 1 << 17;

/// What one takes on its way out in the longest table, beside its keys.
pub(crate) const COEFFICIENT_BYTES: usize = 256;

/// The windows of a design.
pub(crate) struct Windows<'a> {
    design: &'a Design,
    settings: &'a Settings,
    /// Whether the reference answers every window.
    by_reference: bool,
    clock: Clock<'a>,
    min_rows: usize,
    /// Whether each row gets the last window before its own time.
    forecast: bool,
    /// Ranges of grouped rows.
    pub chunks: Vec<Range<usize>>,
    /// For expanding windows, wherever a chunk starts inside a group.
    checkpoints: AllCheckpoints,
    /// What stands for a window whose group has too many terms.
    overfull: Fits,
}

/// The windows that end at some rows of one group.
pub(crate) struct Run {
    pub group: usize,
    pub rows: Range<usize>,
    pub windows: Vec<Range<usize>>,
    /// For each layout among the group's targets, a "group" for each row.
    fits: Vec<(usize, Fits)>,
    pub check: Option<Check>,
}

impl Run {
    #[inline]
    fn fit(&self, row: usize, target: usize, layout: usize) -> Fit<'_> {
        let (_, fits) = self.fits.iter().find(|(own, _)| *own == layout).expect("every layout of the group was fitted");
        fits.get(row - self.rows.start, target)
    }
}

impl<'a> Windows<'a> {
    /// `None` unless the settings ask for windows.
    pub fn new(design: &'a Design, settings: &'a Settings, by_reference: bool, forecast: bool) -> Option<Self> {
        let (windowing, groups) = (settings.windowing?, &design.values.groups);
        let (clock, min_rows) =
            (Clock::new(design.values.order.as_ref()?, windowing, &design.progress), windowing.min_rows);
        let (width, keys) = (design.coding.columns.len() + 1, key_bytes(groups));
        // A covariance takes about a row of a table for each of its entries.
        let coefficients = design.targets() * width * if settings.spec.depth == Depth::Covariance { width } else { 1 };
        let row_bytes = coefficients * (COEFFICIENT_BYTES + 2 * keys);
        let room = settings.reading.limit().in_chunk(groups.rows(), row_bytes).max(1);
        let most_rows = (CHUNK_COEFFICIENTS / (coefficients * (1 + keys / 128))).max(16).min(room);
        let mut chunks = Vec::new();
        let mut start = 0;
        while start < groups.rows() {
            let mut end = groups.rows().min(start + most_rows);
            let group = groups.rows_of(groups.group_of(end - 1));
            let restart = if clock.expands() { 0 } else { clock.windows(group.clone(), end - 1..end, false)[0].len() };
            end = end.max(start + room.min(2 * restart));
            if group.end < end + most_rows / 2 {
                end = group.end;
            }
            chunks.push(std::mem::replace(&mut start, end)..end);
        }
        let mut overfull = Fits::with_groups(&design.batch_of(0), &settings.spec, 1, false);
        overfull.overrule(0, 0, Status::TooManyTerms);
        let mut windows = Self {
            design,
            settings,
            by_reference,
            clock,
            min_rows,
            forecast,
            chunks,
            checkpoints: HashMap::new(),
            overfull,
        };
        if clock.expands() {
            // They fail only if the job is cancelled, and then no chunk's fits are used.
            windows.checkpoints = windows.checkpoints().unwrap_or_default();
        }
        Some(windows)
    }

    /// The first row that the chunk's part of `group` has to read, if the windows expand.
    fn resume_at(&self, group: usize, first: usize) -> usize {
        let rows = self.design.values.groups.rows_of(group);
        self.clock.windows(rows, first..first + 1, true)[0].end
    }

    fn checkpoints(&self) -> Result<AllCheckpoints> {
        let (design, groups) = (self.design, &self.design.values.groups);
        let starts = self.chunks.iter().map(|chunk| (groups.group_of(chunk.start), chunk.start));
        let inside: Vec<(usize, usize)> = starts.filter(|&(group, first)| first > groups.offsets[group]).collect();
        let by_group = inside.chunk_by(|a, b| a.0 == b.0);
        let tasks: Vec<_> =
            by_group.flat_map(|starts| (0..design.targets()).map(move |target| (starts, target))).collect();
        let sum = |(starts, target): (&[(usize, usize)], usize)| {
            let group = starts[0].0;
            let batch = &design.batch_of(design.place(group, target).layout);
            let ends = starts.iter().map(|&(_, first)| self.resume_at(group, first));
            let ends = [groups.offsets[group]].into_iter().chain(ends).collect();
            Ok((
                (group, target),
                Checkpoints::new(&History { clock: self.clock, batch, checkpoints: None }, target, ends)?,
            ))
        };
        Ok(spread(tasks).try_map(sum)?.into_iter().collect())
    }

    /// The fits of some runs, by row and then by target.
    pub fn entries<'b>(&'b self, runs: &'b [Run]) -> impl Iterator<Item = Entry<'b>> {
        let ends = runs
            .iter()
            .flat_map(|run| run.rows.clone().zip(&run.windows).map(move |(row, window)| (run, row, window.len())));
        ends.flat_map(move |(run, row, rows)| {
            (0..self.design.targets()).map(move |target| {
                let layout = self.design.place(run.group, target).layout;
                let fit = if self.design.is_overfull(layout) {
                    self.overfull.get(0, 0)
                } else {
                    run.fit(row, target, layout)
                };
                let [group, target, layout, origin] = [run.group, target, layout, row].map(|index| index as u32);
                Entry { fit, group, target, layout, origin, rows }
            })
        })
    }

    /// Fits one of the chunks. If more than their estimates is kept, also finds why any are collinear.
    pub fn fit(&self, chunk: Range<usize>) -> Result<(Vec<Run>, Dependent)> {
        let (design, groups, mut dependent) = (self.design, &self.design.values.groups, Dependent::default());
        let (mut scratch, mut batches) = (Scratch { gram: Gram::cancellable(), ..Scratch::default() }, HashMap::new());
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
                let fits = self.fit_layout(&run, batch, layout, self.by_reference, &mut scratch, &mut dependent)?;
                if self.settings.check {
                    let check = Check::between(
                        &fits,
                        &self.fit_layout(&run, batch, layout, true, &mut scratch, &mut Dependent::default())?,
                    );
                    run.check = Some(
                        run.check.unwrap_or_default().join(Check { worst_at: (group, check.worst_at.1), ..check }),
                    );
                }
                run.fits.push((layout, fits));
            }
            Ok(run)
        };
        let runs = (groups.group_of(chunk.start)..=groups.group_of(chunk.end - 1)).map(run).collect::<Result<_>>()?;
        Ok((runs, dependent))
    }

    fn fit_layout(
        &self,
        run: &Run,
        batch: &Batch<'_>,
        layout: usize,
        by_reference: bool,
        Scratch { slider, ahead, rows, parts, gram }: &mut Scratch,
        dependent: &mut Dependent,
    ) -> Result<Fits> {
        let spec = &self.settings.spec;
        let mut fits = Fits::with_groups(batch, spec, run.rows.len(), batch.weights.is_some() || self.clock.decays());
        if by_reference {
            fits = fits.with_sensitivities();
        }
        let (ladder, all_targets) = (Ladder::new(batch, spec), 0..self.design.targets());
        let resumes = self.checkpoints.contains_key(&(run.group, 0)) && run.rows.start > batch.rows_of(run.group).start;
        let (clock, rebases) = (self.clock, spec.is_least_squares() && !spec.is_robust());
        let first = if resumes { self.resume_at(run.group, run.rows.start) } else { run.windows[0].start };
        let span = first..run.windows[run.windows.len() - 1].end;

        let spanned = Batch { offsets: [span.start, span.end].into(), ..batch.clone() };
        let one_row = Block { groups: 0..1, targets: all_targets.clone() };
        parts.find(&one_row, &mut Reader::new(&spanned, all_targets.clone()));
        let own = |target: &usize| self.design.place(run.group, *target).layout == layout;
        for shared in parts.iter().map(|part| part.targets.iter().copied().filter(own).collect::<Vec<_>>()) {
            // Before a checkpoint, each target may have had other gaps.
            for targets in shared.chunks(if resumes { 1 } else { shared.len().max(1) }) {
                let checkpoints = self.checkpoints.get(&(run.group, targets[0])).filter(|_| resumes);
                let (history, part) = (History { clock, batch, checkpoints }, Part { group: 0, targets, gaps: true });
                rows.load(batch, targets, span.clone());
                slider.restart(rows, history.before(first));
                let mut rebased = None;
                let mut answer_rebased = |window: &Range<usize>, moments: &Moments, sheet: &mut Sheet<'_>| {
                    let rebased = match &mut rebased {
                        Some(rebased) => rebased,
                        None => rebased.insert(Rebased::new(Judge::new(&ladder, part), &history, rows, sheet)?),
                    };
                    rebased.answer(window, moments, sheet)
                };
                let mut rest = fits.sheet(one_row.clone());
                let (lanes, mut written) = (if by_reference { 1 } else { ladder.lanes(targets) }, [false; MOST_LANES]);
                let mut lane = 0;
                for (index, (row, window)) in run.rows.clone().zip(&run.windows).enumerate() {
                    if lane == 0 {
                        let next = &run.windows[index..run.windows.len().min(index + lanes)];
                        for (window, moments) in next.iter().zip(&mut *ahead) {
                            match window.is_empty() {
                                true => moments.clear(0, 0),
                                false => std::mem::swap(moments, slider.slide(&clock, rows, window.clone())?),
                            }
                        }
                        let next = &ahead[..next.len()];
                        written = match next.iter().all(|moments| moments.counts.rows >= self.min_rows) {
                            true => ladder.answer_together(targets[0], next, &mut rest),
                            false => [false; MOST_LANES],
                        };
                    }
                    let (sheet, moments, is_written) =
                        (&mut rest.split_off(one_row.clone()), &ahead[lane], written[lane]);
                    lane = if lane + 1 < lanes { lane + 1 } else { 0 };
                    if moments.counts.rows < self.min_rows.max(1) && !moments.counts.negative_weight {
                        let scheme = (!self.design.plan.clusters.is_empty())
                            .then(|| Scheme::new(spec.errors, &self.alone(batch, window), part))
                            .flatten();
                        let route = if by_reference { Route::Reference } else { Route::Cpu };
                        sheet.refuse(part, Status::TooFewRows, moments.counts.rows, route, scheme.as_ref());
                    } else if by_reference {
                        reference::answer(&self.alone(batch, window), spec, part, sheet);
                    } else if !(is_written
                        || ladder.answer_without_rows(part, moments, sheet)
                        || (rebases && answer_rebased(window, moments, sheet)?))
                    {
                        let alone = self.alone(batch, window);
                        let moments = gram.of(
                            &mut Reader::new(&alone, targets[0]..targets[targets.len() - 1] + 1),
                            part,
                            Wanted::All,
                        );
                        Ladder::new(&alone, spec).answer(part, moments, Route::Cpu, sheet);
                    }
                    clock.progress.proceed()?;
                    for &target in targets.iter().filter(|_| spec.depth > Depth::Estimates) {
                        let slot = sheet.slot(0, target);
                        if !slot.line[0].is_nan() && slot.estimates.iter().any(|own| own.is_nan()) {
                            let own = Dependences::new(slot.estimates, moments, |term| batch.terms.0.epsilon(term));
                            dependent.insert([run.group, row, target], own.into());
                        }
                    }
                }
            }
        }
        Ok(fits)
    }

    /// A batch whose only group is one window, for a fit that needs its rows.
    fn alone<'b>(&'b self, batch: &Batch<'b>, window: &Range<usize>) -> Batch<'b> {
        let mut alone = Batch { offsets: [window.start, window.end].into(), ..batch.clone() };
        if self.clock.decays() {
            alone.weights = Some(Columns::new(Decayed {
                clock: self.clock,
                last: window.end.saturating_sub(1),
                weights: alone.weights,
            }));
        }
        alone
    }
}

#[derive(Default)]
struct Scratch {
    slider: Slider,
    /// The moments of the windows that are solved together.
    ahead: [Moments; MOST_LANES],
    rows: Rows,
    parts: Parts,
    gram: Gram,
}
