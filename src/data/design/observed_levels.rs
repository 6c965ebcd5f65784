//! Finds the levels in each fit's usable rows.

use std::{collections::HashMap, ops::Range};

use super::{coding::ObservedLevels, values::Values};
use crate::{
    base::parallel::spread,
    data::formula::Formula,
    numeric::{
        batch::{Batch, Part, Parts, Reader, Sample, segments},
        projection::{Uninformative, effects_of},
    },
};

/// Returns the distinct sets of observed levels, and for each fit the index of its set. `batch` must have one term for
/// each variable of the formula.
pub(super) fn observed_levels(
    batch: &Batch<'_>,
    formula: &Formula,
    values: &Values,
    uninformative: Uninformative,
) -> (Vec<ObservedLevels>, Vec<u32>) {
    let scratch = || {
        let met =
            values.levels.iter().map(|levels| vec![false; levels.as_ref().map_or(0, |levels| levels.names.len())]);
        let finder = LevelFinder {
            met: met.collect(),
            seen: vec![Vec::new(); formula.variables.len()],
            usable: Vec::new(),
            uninformative,
        };
        (Reader::new(batch, 0..0), Parts::default(), finder)
    };
    let blocks = spread(batch.blocks()).map_with(scratch, |(reader, parts, finder), block| {
        block.open(reader);
        parts.find(&block, reader);
        let (mut distinct, mut indices) = (Distinct::default(), vec![0; block.fits()]);
        for part in parts.iter() {
            // Each target has its own levels at a bound.
            let is_shared = batch.effects.is_none() || uninformative.bounds.is_empty();
            for targets in part.targets.chunks(if is_shared { part.targets.len() } else { 1 }) {
                let index = distinct.index(finder.levels(reader, Part { targets, ..part }));
                targets.iter().for_each(|&target| indices[block.index(part.group, target)] = index);
            }
        }
        (distinct.list, indices)
    });

    let (mut distinct, mut indices) = (Distinct::default(), Vec::new());
    for (list, local) in blocks {
        let global: Vec<u32> = list.iter().map(|seen| distinct.index(seen)).collect();
        indices.extend(local.into_iter().map(|index| global[index as usize]));
    }
    (distinct.list, indices)
}

#[derive(Default)]
struct Distinct {
    list: Vec<ObservedLevels>,
    indices: HashMap<ObservedLevels, u32, foldhash::fast::RandomState>,
}

impl Distinct {
    fn index(&mut self, seen: &ObservedLevels) -> u32 {
        self.indices.get(seen).copied().unwrap_or_else(|| {
            self.indices.insert(seen.clone(), self.list.len() as u32);
            self.list.push(seen.clone());
            self.list.len() as u32 - 1
        })
    }
}

struct LevelFinder {
    /// For each variable and level, whether it is in `seen`.
    met: Vec<Vec<bool>>,
    seen: ObservedLevels,
    usable: Vec<bool>,
    uninformative: Uninformative,
}

impl LevelFinder {
    fn levels(&mut self, reader: &mut Reader<'_>, part: Part<'_>) -> &ObservedLevels {
        for (seen, met) in self.seen.iter_mut().zip(&mut self.met) {
            seen.drain(..).for_each(|level| met[level as usize] = false);
        }
        let (batch, all) = (reader.batch, reader.batch.rows_of(part.group));
        // Fixed effects drop some rows, and a level that occurs only in those is not observed.
        let kept = batch.effects.as_ref().and_then(|_| {
            let mut sample = Sample::read(batch, Part { targets: &part.targets[..1], ..part });
            effects_of(batch, &mut sample, self.uninformative);
            sample.has_row
        });
        for rows in segments(all.clone(), 2048) {
            reader.load(rows.clone());
            match &kept {
                Some(kept) => kept[rows.start - all.start..rows.end - all.start].clone_into(&mut self.usable),
                None => reader.usable(part.targets[0], rows.clone(), &mut self.usable),
            }
            self.add(reader, rows);
        }
        self.seen.iter_mut().for_each(|seen| seen.sort_unstable());
        &self.seen
    }

    fn add(&mut self, reader: &Reader<'_>, rows: Range<usize>) {
        for (variable, met) in self.met.iter_mut().enumerate().filter(|(_, met)| !met.is_empty()) {
            for (&level, _) in reader.term(variable, rows.start).iter().zip(&self.usable).filter(|(_, usable)| **usable)
            {
                if !std::mem::replace(&mut met[level as usize], true) {
                    self.seen[variable].push(level as u32);
                }
            }
        }
    }
}
