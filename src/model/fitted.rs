//! The fits of a table, or of a part of one, that is in memory.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use crate::{
    base::{
        error::{Result, refuse},
        text::quote,
    },
    data::design::{Design, Place, Plan, Values},
    model::{
        options::Settings,
        spill::fits_in_chunk,
        windows::{Run, Windows},
    },
    numeric::{
        batch::segments,
        device::{Check, Device, Solver},
        fits::{Fits, Status},
        inference::permutation::{self, PValues},
        spec::Shuffling,
    },
    results::{
        summary::Summary,
        tables::{Chunks, Consumer, Entry, KeptLines, PerFit, RowValues, Table},
    },
};

pub(crate) struct Fitted {
    pub design: Design,
    settings: Arc<Settings>,
    device: Device,
    /// For each of the design's batches. Windows have none: they are fitted as a table is made.
    pub fits: Vec<Fits>,
    pub lines: KeptLines,
    /// What stands for a window whose group has too many terms.
    overfull: Fits,
    p_values: Vec<PValues>,
    /// Empty for windows.
    pub summary: Summary,
}

impl Fitted {
    pub fn new(solver: &Solver, plan: Plan, values: Values, settings: &Arc<Settings>) -> Result<Self> {
        let design = Design::new(plan, values, settings.progress.clone())?;
        let (mut fits, mut p_values, mut notes) = (Vec::new(), Vec::new(), Summary::default());
        let tested = tested_terms(&design, settings)?;
        let batches = if settings.windowing.is_some() { Vec::new() } else { design.batches() };
        if settings.windowing.is_some() {
            solver.require_device()?;
        }
        for (index, batch) in batches.iter().enumerate() {
            let count = batch.group_count() * design.targets();
            settings.progress.begin("fitting", Some(count));
            let own = solver.fit_with(batch, &settings.spec)?;
            notes.warning = notes.warning.or(own.warning.clone());
            if settings.check {
                settings.progress.begin("checking", Some(count));
                let check = Check::new(batch, &own)?;
                let worst_at = (if count > 0 { design.group_of(index, check.worst_at.0) } else { 0 }, check.worst_at.1);
                notes.note(&design, Check { worst_at, ..check });
            }
            if let Some(Shuffling { shuffles, seed }) = settings.spec.resampling {
                let places = |problem| {
                    let terms = design.coefficients(design.layout_of(index, problem));
                    terms.enumerate().filter(|&(_, term)| tested[term]).map(|(place, _)| place).collect()
                };
                let request = permutation::Request { batch, fits: &own, tested: &places, shuffles, seed };
                p_values.push(request.run(solver)?);
                notes.warning = notes.warning.or(p_values[index].warning.clone());
            }
            fits.push(own);
        }
        drop(batches);
        design.values.seal();
        overrule(&design, &mut fits, &mut p_values);
        let mut overfull = Fits::with_groups(&design.batch_of(0), &settings.spec, 1, false);
        overfull.overrule(0, 0, Status::TooManyTerms);
        design.values.warnings.iter().for_each(|warning| notes.warn(warning.clone()));
        let (settings, lines, summary) = (Arc::clone(settings), KeptLines::default(), Summary::default());
        let mut fitted = Self { design, settings, device: solver.device, fits, lines, overfull, p_values, summary };
        notes.absorb(Summary::of(&fitted.design, fitted.entries(0..fitted.len())));
        fitted.summary = notes;
        Ok(fitted)
    }

    /// The number of fits that are held.
    pub fn len(&self) -> usize {
        if self.fits.is_empty() { 0 } else { self.design.values.groups.len() * self.design.targets() }
    }

    /// Some of them, numbered by group and then by target.
    pub fn entries(&self, fits: Range<usize>) -> impl Iterator<Item = Entry<'_>> {
        let targets = self.design.targets();
        let all = (fits.start / targets..).flat_map(move |group| (0..targets).map(move |target| (group, target)));
        all.skip(fits.start % targets).take(fits.len()).map(|(group, target)| {
            let (place, rows) = (self.design.place(group, target), self.design.values.groups.rows_of(group).len());
            let fit = self.fits[place.batch].get(place.problem, target);
            Entry {
                fit,
                group: group as u32,
                target: target as u32,
                layout: place.layout as u32,
                origin: place.batch as u32,
                rows,
            }
        })
    }

    /// The windows, if there are any. For a `forecast`, each row gets the last one before its own time.
    pub fn windows(&self, forecast: bool) -> Option<Windows<'_>> {
        Windows::new(&self.design, &self.settings, self.device == Device::Reference, forecast)
    }

    /// The fits of some windows, by row and then by target.
    pub fn window_entries<'a>(&'a self, runs: &'a [Run]) -> impl Iterator<Item = Entry<'a>> {
        let ends = runs
            .iter()
            .flat_map(|run| run.rows.clone().zip(&run.windows).map(move |(row, window)| (run, row, window.len())));
        ends.flat_map(move |(run, row, rows)| {
            (0..self.design.targets()).map(move |target| {
                let layout = self.design.place(run.group, target).layout;
                Entry {
                    fit: if self.design.is_overfull(layout) {
                        self.overfull.get(0, 0)
                    } else {
                        run.fit(row, target, layout)
                    },
                    group: run.group as u32,
                    target: target as u32,
                    layout: layout as u32,
                    origin: row as u32,
                    rows,
                }
            })
        })
    }

    /// Hands any table but `average` to `consume`, and returns the summary of its fits. `number`
    /// gives each row's place in the whole input.
    pub fn emit(
        &self,
        table: Table,
        number: &(dyn Fn(usize) -> usize + Sync),
        consume: Consumer<'_>,
    ) -> Result<Summary> {
        let (design, progress) = (&self.design, &self.design.progress);
        let (per_fit, summary) =
            (PerFit::new(design, &self.p_values, self.settings.level), Mutex::new(self.summary.clone()));
        let add = |more: Summary| summary.lock().unwrap_or_else(PoisonError::into_inner).absorb(more);
        let note = |runs: &[Run]| {
            let mut own = Summary::of(design, self.window_entries(runs));
            runs.iter().filter_map(|run| run.check).for_each(|check| own.note(design, check));
            add(own);
        };

        if self.settings.windowing.is_some() {
            design.values.verify(None)?;
        }
        match self.windows(table == Table::Rows) {
            None if table == Table::Rows => {
                add(RowValues::fitted(design, &self.fits, &self.lines, &design.plan, &design.values)?
                    .emit(number, consume)?)
            }
            None => {
                progress.begin("writing", Some(self.len()));
                let make = |fits: Range<usize>| {
                    progress.advance(fits.len())?;
                    per_fit.chunk(table, &self.entries(fits).collect::<Vec<_>>())
                };
                consume(Chunks::new(
                    0..0,
                    segments(0..self.len(), fits_in_chunk(design, &self.settings, table, per_fit.cells(table))?),
                    &make,
                )?)?;
            }
            Some(windows) => {
                progress.begin("fitting windows", Some(design.values.groups.rows()));
                let make = |rows: Range<usize>| {
                    progress.advance(rows.len())?;
                    let runs = if rows.is_empty() { Vec::new() } else { windows.fit(rows, &mut |_| {})? };
                    note(&runs);
                    per_fit.chunk(table, &self.window_entries(&runs).collect::<Vec<_>>())
                };
                match table {
                    Table::Rows => add(RowValues::forecasts(design, &windows, note)?.emit(number, consume)?),
                    _ => consume(Chunks::new(0..0, windows.chunks.iter().cloned(), &make)?)?,
                }
            }
        }
        Ok(summary.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Gives the statuses that follow from a group's levels.
fn overrule(design: &Design, fits: &mut [Fits], p_values: &mut [PValues]) {
    let layouts = &design.coding.layouts;
    if fits.is_empty() || (layouts.iter().all(|layout| !layout.overfull) && (p_values.is_empty() || layouts.len() == 1))
    {
        return;
    }
    for group in 0..design.values.groups.len() {
        let places = || (0..design.targets()).map(|target| (target, design.place(group, target)));
        // A target without a fit has no tests, and takes nothing from the others' family.
        let mut tested =
            places().filter(|(target, place)| fits[place.batch].get(place.problem, *target).status().has_estimates());
        let is_split = tested.next().is_some_and(|(_, first)| tested.any(|(_, place)| place.layout != first.layout));
        for (target, Place { batch, problem, layout }) in places() {
            let fit = fits[batch].get(problem, target);
            let (status, width) = (fit.status(), fit.estimates().len());
            if design.is_overfull(layout) {
                fits[batch].overrule(problem, target, Status::TooManyTerms);
            } else if let Some(p_values) = p_values.get_mut(batch).filter(|_| is_split) {
                p_values.family[(problem * design.targets() + target) * width..][..width].fill(f64::NAN);
                fits[batch].overrule(problem, target, if status == Status::Ok { Status::NoFamily } else { status });
            }
        }
    }
}

/// For each of the design's term names, whether it gets a permutation test.
fn tested_terms(design: &Design, settings: &Settings) -> Result<Vec<bool>> {
    let formula = &design.plan.formula;
    if settings.spec.resampling.is_none() {
        return Ok(Vec::new());
    }

    let bare = |name: &str| name.replace(|c: char| c.is_whitespace() || c == '`', "");
    let label = |term: &Vec<usize>| {
        term.iter().map(|&variable| formula.variables[variable].label.as_str()).collect::<Vec<_>>().join(":")
    };
    let labels: Vec<String> = formula.terms.iter().map(label).collect();
    let (first, names) = (usize::from(formula.intercept), design.term_names());
    let mut tested: Vec<bool> =
        (0..names.len()).map(|term| term >= first && design.plan.roles.tested.is_empty()).collect();
    if labels.is_empty() {
        refuse!("--permutations needs a term to test, and the formula has only an intercept");
    }
    for wanted in &design.plan.roles.tested {
        let is_wanted = |column: &usize| {
            [&names[first + column], &labels[design.coding.columns[*column].term]]
                .iter()
                .any(|name| bare(name) == bare(wanted))
        };
        let columns: Vec<usize> = (0..design.coding.columns.len()).filter(is_wanted).collect();
        let of_term = |label: &String| {
            bare(wanted).split('[').next() == Some(&bare(label)) && (design.plan.roles.partial || !wanted.contains('['))
        };
        if columns.is_empty() && !labels.iter().any(of_term) {
            let known: Vec<String> = labels.iter().take(12).map(|label| quote(label)).collect();
            refuse!("--test {} is not a term that can be tested; the terms are {}", quote(wanted), known.join(", "));
        }
        columns.into_iter().for_each(|column| tested[first + column] = true);
    }
    Ok(tested)
}
