//! Applies fits to rows: their own, or those of new data.

use std::{collections::HashMap, ops::Range};

use arrow_array::ArrayRef;
use rayon::prelude::*;

use super::{
    Entry,
    rows::{Line, Loaded, RowValues},
};
use crate::{
    base::{error::Result, parallel::split_mut},
    data::{
        design::{Design, Plan, Values},
        labels::display,
    },
    numeric::{
        batch::{Part, Parts, Reader, segments},
        fits::Fits,
        moments::{Gram, Wanted},
    },
};

/// Values that one thread works on at a time.
const TASK_VALUES: usize = 1 << 15;

impl<'a> RowValues<'a> {
    /// The design's fits on the rows of `values`, which `plan` describes: the design's own, or new ones.
    pub fn fitted(design: &Design, fits: &[Fits], plan: &'a Plan, values: &'a Values) -> Result<Self> {
        let (groups, targets) = (&values.groups, design.targets());
        let known = match std::ptr::eq(values, &design.values) {
            true => (0..groups.len()).map(Some).collect(),
            false => match_keys(&design.values.groups.keys, &groups.keys, groups.len())?,
        };
        let lines = lines(design, fits);
        let mut out = vec![[f64::NAN; 2]; groups.rows() * targets];
        let tasks: Vec<Range<usize>> =
            segments(0..groups.rows(), (TASK_VALUES / (targets + design.coding.columns.len())).max(16)).collect();
        split_mut(&mut out, tasks.iter().map(|rows| rows.len() * targets)).into_par_iter().zip(tasks).for_each(
            |(out, task)| {
                let mut near = Loaded::default();
                for group in
                    (groups.group_of(task.start)..groups.len()).take_while(|&group| groups.offsets[group] < task.end)
                {
                    let rows = task.start.max(groups.offsets[group])..task.end.min(groups.offsets[group + 1]);
                    for (target, place) in known[group]
                        .into_iter()
                        .flat_map(|known| (0..targets).map(move |target| (target, design.place(known, target))))
                    {
                        let Some(line) = &lines[place.batch][place.problem * targets + target] else { continue };
                        if near.layout != place.layout || near.rows.end < rows.end {
                            let end = if design.coding.layouts.len() == 1 { task.end } else { rows.end };
                            near.load(design, plan, values, place.layout, rows.start..end);
                        }
                        rows.clone()
                            .for_each(|row| out[(row - task.start) * targets + target] = near.apply(line, row, target));
                    }
                }
            },
        );
        Ok(Self::new(plan, groups, out))
    }
}

/// For each batch and each of its fits, its line if it has estimates.
fn lines(design: &Design, fits: &[Fits]) -> Vec<Vec<Option<Line>>> {
    let of_batch = |(batch, fits): (crate::numeric::batch::Batch<'_>, &Fits)| {
        let scratch = || (Reader::new(&batch, 0..0), Parts::default(), Gram::default());
        let blocks = batch.blocks().into_par_iter().map_init(scratch, |(reader, parts, gram), block| {
            block.open(reader);
            parts.find(&block, reader);
            let mut lines: Vec<Option<Line>> = (0..block.fits()).map(|_| None).collect();
            for part in parts.iter().filter(|part| fits.get(part.group, part.targets[0]).rank().is_some()) {
                let moments = gram.of(reader, part, Wanted::Targets);
                for (column, &target) in (moments.terms..).zip(part.targets) {
                    lines[block.index(part.group, target)] =
                        Some(Line::new(fits.get(part.group, target).estimates(), moments, column));
                }
            }
            lines
        });
        blocks.flatten_iter().collect()
    };
    design.batches().into_iter().zip(fits).map(of_batch).collect()
}

/// A row of data beside its fit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Point {
    /// The first term, or zero if there is none.
    pub term: f64,
    pub fitted: f64,
    pub residual: f64,
}

/// Up to `most` evenly spaced rows of a fit that has estimates.
pub(crate) fn sample(design: &Design, entry: &Entry<'_>, most: usize) -> Vec<Point> {
    let (group, target, layout) = (entry.group as usize, entry.target as usize, entry.layout as usize);
    let (batch, mut gram, mut near) = (design.batch_of(layout), Gram::default(), Loaded::default());
    let moments = gram.of(
        &mut Reader::new(&batch, target..target + 1),
        Part { group, targets: &[target], gaps: false },
        Wanted::Targets,
    );
    let line = Line::new(entry.fit.estimates(), moments, moments.terms);
    let point = |row: usize| {
        near.load(design, &design.plan, &design.values, layout, row..row + 1);
        let [fitted, residual] = near.apply(&line, row, target);
        Point { term: if moments.terms > 0 { near.term(0, row) } else { 0.0 }, fitted, residual }
    };
    batch
        .rows_of(group)
        .step_by(entry.rows.div_ceil(most).max(1))
        .map(point)
        .filter(|point| point.residual.is_finite())
        .collect()
}

/// For each of `count` new groups, the known group with the same keys.
fn match_keys(known: &[ArrayRef], new: &[ArrayRef], count: usize) -> Result<Vec<Option<usize>>> {
    let (mut known_text, mut new_text) = (Vec::new(), Vec::new());
    for (known, new) in known.iter().zip(new) {
        // `7` in a text file is the 7.0 of a float key. What does not convert matches nothing.
        let (own, converted) = (display(new)?, arrow_cast::cast(new, known.data_type()));
        let lossless = new.data_type().is_string() || !known.data_type().is_integer();
        let converted = converted.ok().filter(|_| lossless).map(|converted| display(&converted)).transpose()?;
        new_text.push((converted.unwrap_or_else(|| own.clone()), own));
        known_text.push(display(known)?);
    }
    let cell = |text: &'_ arrow_array::StringArray, group: usize| {
        arrow_array::Array::is_valid(text, group).then(|| text.value(group).to_owned())
    };
    let groups = known.first().map_or(1, |keys| keys.len());
    let index: HashMap<Vec<Option<String>>, usize> =
        (0..groups).map(|group| (known_text.iter().map(|text| cell(text, group)).collect(), group)).collect();
    let key = |group: usize| {
        new_text.iter().map(|(converted, own)| cell(converted, group).or_else(|| cell(own, group))).collect::<Vec<_>>()
    };
    Ok((0..count).into_par_iter().map(|group| index.get(&key(group)).copied()).collect())
}
