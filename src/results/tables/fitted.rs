//! Applies a design's fits to rows: their own, or those of new data.

use std::ops::Range;

use rayon::prelude::*;

use super::{Collinear, Entry, RowRequest, RowScorer, RowStatus, RowValues, score::ScoreBlock};
use crate::{
    base::{error::Result, parallel::spread},
    data::{design::Design, labels::Match},
    numeric::{batch::segments, fits::Fits},
};

/// Values that one thread works on at a time.
const TASK_VALUES: usize = 1 << 15;

/// A design with the fits of its batches.
#[derive(Clone, Copy)]
pub(crate) struct SolvedDesign<'a> {
    pub design: &'a Design,
    pub fits: &'a [Fits],
    pub collinear: &'a Collinear,
}

impl<'a> SolvedDesign<'a> {
    /// The number of fits.
    pub fn len(&self) -> usize {
        if self.fits.is_empty() { 0 } else { self.design.values.groups.len() * self.design.targets() }
    }

    #[inline]
    pub fn entry(&self, group: usize, target: usize) -> Entry<'a> {
        let (place, rows) = (self.design.place(group, target), self.design.values.groups.rows_of(group).len());
        let [group, layout, origin] = [group, place.layout, place.batch].map(|index| index as u32);
        Entry {
            fit: self.fits[place.batch].get(place.problem, target),
            group,
            target: target as u32,
            layout,
            origin,
            rows,
        }
    }

    /// Some fits, numbered by group and then by target.
    pub fn entries(self, fits: Range<usize>) -> impl Iterator<Item = Entry<'a>> {
        let targets = self.design.targets();
        let all = (fits.start / targets..).flat_map(move |group| (0..targets).map(move |target| (group, target)));
        all.skip(fits.start % targets).take(fits.len()).map(move |(group, target)| self.entry(group, target))
    }

    pub fn all(self) -> impl Iterator<Item = Entry<'a>> {
        self.entries(0..self.len())
    }

    /// Scores the rows of each group with the fits of its matching fitted group in `found`.
    pub fn score(&self, rows: &mut RowValues<'_>, found: &[Option<Match>]) -> Result<()> {
        let (design, source) = (self.design, rows.source);
        let (groups, targets) = (&source.values.groups, design.targets());
        let dependent = self.dependent(found.par_iter().map(|found| found.map(|found| found.code as usize)))?;
        let task_rows = (TASK_VALUES / (targets + design.coding.columns.len())).max(16);
        let tasks: Vec<Range<usize>> = segments(0..groups.rows(), task_rows).collect();
        spread(rows.split(&tasks).into_iter().zip(tasks)).try_for_each(|(mut out, task)| {
            let mut scorer = RowScorer::new(design, source);
            for group in
                (groups.group_of(task.start)..groups.len()).take_while(|&group| groups.offsets[group] < task.end)
            {
                let rows = task.start.max(groups.offsets[group])..task.end.min(groups.offsets[group + 1]);
                let Some(known) = found[group].filter(|_| !rows.is_empty()) else { continue };
                for entry in (0..targets).map(|target| self.entry(known.code as usize, target)) {
                    let ahead = if design.coding.layouts.len() == 1 { task.end } else { rows.end };
                    scorer.score(&entry, dependent.get(&entry), rows.clone(), ahead, &mut out);
                }
            }
            design.progress.proceed()
        })
    }
}

/// One row's term, fitted value and residual, for a chart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FittedPoint {
    /// The term that was asked for, or zero.
    pub term: f64,
    pub fitted: f64,
    pub residual: f64,
}

/// Visits each usable row of a fit. `term` counts among the fit's own, without the intercept.
pub(crate) fn points(
    design: &Design,
    entry: &Entry<'_>,
    term: Option<usize>,
    visit: &mut dyn FnMut(FittedPoint),
) -> Result<()> {
    let (mut scorer, targets) = (RowScorer::new(design, RowRequest::own(design, None)), design.targets());
    let length = (TASK_VALUES / (targets + design.coding.columns.len())).max(1);
    let mut scores = vec![RowStatus::NoFit.into(); length * targets];
    for rows in segments(design.values.groups.rows_of(entry.group as usize), length) {
        let mut out = ScoreBlock { first_row: rows.start, targets, scores: &mut scores, more: &mut [] };
        scorer.score(entry, None, rows.clone(), rows.end, &mut out);
        for (row, score) in rows.zip(scores[entry.target as usize..].iter().step_by(targets)) {
            let (fitted, residual) = (score.fitted, score.residual);
            if residual.is_finite() {
                visit(FittedPoint { term: term.map_or(0.0, |term| scorer.term(term, row)), fitted, residual });
            }
        }
        design.progress.proceed()?;
    }
    Ok(())
}
