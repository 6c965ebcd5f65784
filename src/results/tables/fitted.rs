//! Applies a design's fits to rows: their own, or those of new data.

use std::ops::Range;

use rayon::prelude::*;

use super::{Collinear, Entry, RowStatus, RowValues, Scorer, Source};
use crate::{
    base::{error::Result, vectors::scattered},
    data::{design::Design, labels::Found},
    numeric::{batch::segments, fits::Fits},
};

/// Values that one thread works on at a time.
const TASK_VALUES: usize = 1 << 15;

/// A design with the fits of its batches.
#[derive(Clone, Copy)]
pub(crate) struct Solved<'a> {
    pub design: &'a Design,
    pub fits: &'a [Fits],
    pub collinear: &'a Collinear,
}

impl<'a> Solved<'a> {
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

    /// Scores the rows of each group that is `found` among the design's by that one's fits.
    pub fn score(&self, rows: &mut RowValues<'_>, found: &[Option<Found>]) -> Result<()> {
        let (design, source) = (self.design, rows.source);
        let (groups, targets) = (&source.values.groups, design.targets());
        let dependent = self.dependent(found.par_iter().map(|found| found.map(|found| found.code as usize)))?;
        let task_rows = (TASK_VALUES / (targets + design.coding.columns.len())).max(16);
        let tasks: Vec<Range<usize>> = segments(0..groups.rows(), task_rows).collect();
        rows.shares(&tasks).into_par_iter().zip(tasks).try_for_each(|(mut out, task)| {
            let mut scorer = Scorer::new(design, source);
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
            design.progress.advance(0)
        })
    }
}

/// A row of data beside its fit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Point {
    /// The first term, or zero if there is none.
    pub term: f64,
    pub fitted: f64,
    pub residual: f64,
}

/// Up to `most` rows of a fit that has estimates: one from each stretch, at a place that keeps to no period.
pub(crate) fn sample(design: &Design, entry: &Entry<'_>, most: usize) -> Vec<Point> {
    let mut scorer = Scorer::new(design, Source::own(design, None));
    let point = |row: usize| {
        let score = scorer.one(entry, row);
        let term =
            if design.coding.layouts[entry.layout as usize].columns.is_empty() { 0.0 } else { scorer.term(0, row) };
        (score.status == RowStatus::Ok).then_some(Point { term, fitted: score.fitted, residual: score.residual })
    };
    let pick = |(index, rows): (usize, Range<usize>)| rows.start + (scattered(index) * rows.len() as f64) as usize;
    let stretches = segments(design.values.groups.rows_of(entry.group as usize), entry.rows.div_ceil(most).max(1));
    stretches.enumerate().map(pick).filter_map(point).filter(|point| point.residual.is_finite()).collect()
}
