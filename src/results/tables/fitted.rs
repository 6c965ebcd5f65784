//! Applies fits to rows: their own, or those of new data.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Mutex, PoisonError},
};

use rayon::prelude::*;

use super::{Entry, Line, Nearby, RowStatus, RowValues, Score};
use crate::{
    base::{error::Result, parallel::split_mut, vectors::scattered},
    data::{
        design::{Design, Plan, Values},
        labels::Found,
    },
    numeric::{
        batch::{Batch, Block, Part, Parts, Reader, segments},
        fits::Fits,
        moments::{Gram, Wanted},
    },
};

/// Values that one thread works on at a time.
const TASK_VALUES: usize = 1 << 15;

/// The most targets whose moments are formed together.
const TARGETS_AT_ONCE: usize = 128;

/// A group with so many rows keeps its lines once they are made.
const LONG_GROUP: usize = 4096;

/// By group, a line for each target that has estimates.
#[derive(Default)]
pub(crate) struct KeptLines(Mutex<HashMap<usize, Vec<Option<Line>>>>);

impl KeptLines {
    /// The lines of these groups, by group and then by target. Only their own rows are read.
    fn of(&self, design: &Design, fits: &[Fits], groups: &[usize]) -> Result<Vec<Option<Line>>> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let kept: Option<Vec<_>> = {
            let kept = lock();
            groups.iter().map(|group| kept.get(group).cloned()).collect()
        };
        if let Some(kept) = kept {
            return Ok(kept.concat());
        }
        design.values.verify(Some(groups))?;
        let lines = lines(design, fits, groups);
        design.progress.advance(0)?;
        let is_long = |(group, _): &(&usize, _)| design.values.groups.rows_of(**group).len() >= LONG_GROUP;
        lock().extend(
            groups
                .iter()
                .zip(lines.chunks(design.targets()))
                .filter(is_long)
                .map(|(&group, own)| (group, own.to_vec())),
        );
        Ok(lines)
    }
}

impl<'a> RowValues<'a> {
    /// The design's fits on the rows of `values`, which `plan` describes: the design's own, or new ones.
    pub fn fitted(
        design: &Design,
        fits: &[Fits],
        kept: &KeptLines,
        plan: &'a Plan,
        values: &'a Values,
    ) -> Result<Self> {
        let (groups, targets) = (&values.groups, design.targets());
        let found = match std::ptr::eq(values, &design.values) {
            true => (0..groups.len() as u32).map(|code| Some(Found { code, exact: true })).collect(),
            false => design.values.groups.find(groups)?,
        };
        let known: Vec<usize> = found.iter().flatten().map(|found| found.code as usize).collect();
        let lines = kept.of(design, fits, &known)?;
        let mut own_lines = lines.chunks(targets);
        let by_group: Vec<_> =
            found.iter().map(|found| Some((found.as_ref()?.code as usize, own_lines.next()?))).collect();

        let mut out = vec![Score::from(RowStatus::UnseenGroup); groups.rows() * targets];
        let task_rows = (TASK_VALUES / (targets + design.coding.columns.len())).max(16);
        let tasks: Vec<Range<usize>> = segments(0..groups.rows(), task_rows).collect();
        let score = |(out, task): (&mut [Score], Range<usize>)| {
            let mut near = Nearby::default();
            for group in
                (groups.group_of(task.start)..groups.len()).take_while(|&group| groups.offsets[group] < task.end)
            {
                let rows = task.start.max(groups.offsets[group])..task.end.min(groups.offsets[group + 1]);
                let Some((known, lines)) = by_group[group].filter(|_| !rows.is_empty()) else { continue };
                for (target, line) in lines.iter().enumerate() {
                    let layout = design.place(known, target).layout;
                    if near.layout != layout || near.rows.end < rows.end {
                        let end = if design.coding.layouts.len() == 1 { task.end } else { rows.end };
                        near.load(design, plan, values, layout, rows.start..end);
                    }
                    let cells = out[(rows.start - task.start) * targets + target..].iter_mut().step_by(targets);
                    cells.zip(near.scores(line.as_ref(), rows.clone(), target)).for_each(|(cell, score)| *cell = score);
                }
            }
            design.progress.advance(0)
        };
        split_mut(&mut out, tasks.iter().map(|rows| rows.len() * targets))
            .into_par_iter()
            .zip(tasks)
            .try_for_each(score)?;
        let mut rows = Self::new(plan, groups, out);
        rows.found = found;
        Ok(rows)
    }
}

/// For each of `groups` and each target, its line if it has estimates.
fn lines(design: &Design, fits: &[Fits], groups: &[usize]) -> Vec<Option<Line>> {
    let of_group = |&group: &usize| {
        segments(0..design.targets(), TARGETS_AT_ONCE).map(move |targets| Block { groups: group..group + 1, targets })
    };
    let blocks: Vec<Block> = groups.iter().flat_map(of_group).collect();
    let of_blocks = |blocks: &[Block]| {
        let layout = |block: &Block, target| design.place(block.groups.start, target).layout;
        let mut batches: HashMap<usize, Batch<'_>, foldhash::fast::FixedState> = HashMap::default();
        for own in blocks.iter().flat_map(|block| block.targets.clone().map(|target| layout(block, target))) {
            batches.entry(own).or_insert_with(|| design.batch_of(own));
        }
        let (mut parts, mut gram) = (Parts::default(), Gram::default());
        let mut lines: Vec<Option<Line>> = (0..blocks.iter().map(Block::fits).sum()).map(|_| None).collect();
        for (&own, batch) in batches.iter().filter(|_| design.progress.advance(0).is_ok()) {
            let mut reader = Reader::new(batch, 0..0);
            for (block, lines) in blocks.iter().zip(split_mut(&mut lines, blocks.iter().map(Block::fits))) {
                if block.targets.clone().all(|target| layout(block, target) != own) {
                    continue;
                }
                block.open(&mut reader);
                parts.find(block, &mut reader);
                let fit = |target| {
                    let place = design.place(block.groups.start, target);
                    Some(fits[place.batch].get(place.problem, target))
                        .filter(|fit| place.layout == own && fit.status().has_estimates())
                };
                for part in parts.iter() {
                    let Some(first) = fit(part.targets[0]) else { continue };
                    let moments = gram.of(
                        &mut reader,
                        part,
                        if first.status().is_full_rank() { Wanted::Targets } else { Wanted::All },
                    );
                    for (column, &target) in (moments.terms..).zip(part.targets) {
                        lines[target - block.targets.start] = fit(target)
                            .map(|fit| Line::new(fit.estimates(), moments, column, |term| batch.terms.0.epsilon(term)));
                    }
                }
            }
        }
        lines
    };
    let share = blocks.len().div_ceil(8 * rayon::current_num_threads()).clamp(1, 256);
    blocks.par_chunks(share).flat_map_iter(of_blocks).collect()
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
    let (group, target, layout) = (entry.group as usize, entry.target as usize, entry.layout as usize);
    let (batch, mut gram, mut near) = (design.batch_of(layout), Gram::default(), Nearby::default());
    let part = Part { group, targets: &[target], gaps: false };
    let moments = gram.of(&mut Reader::new(&batch, target..target + 1), part, Wanted::All);
    let line = Line::new(entry.fit.estimates(), moments, moments.terms, |term| batch.terms.0.epsilon(term));
    let point = |row: usize| {
        near.load(design, &design.plan, &design.values, layout, row..row + 1);
        let Score { fitted, residual, .. } = near.score(Some(&line), row, target);
        Point { term: if moments.terms > 0 { near.term(0, row) } else { 0.0 }, fitted, residual }
    };
    let pick = |(index, rows): (usize, Range<usize>)| rows.start + (scattered(index) * rows.len() as f64) as usize;
    segments(batch.rows_of(group), entry.rows.div_ceil(most).max(1))
        .enumerate()
        .map(pick)
        .map(point)
        .filter(|point| point.residual.is_finite())
        .collect()
}
