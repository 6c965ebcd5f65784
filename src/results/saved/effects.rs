//! The columns of a saved model that hold its absorbed or random effects.

use std::{collections::BTreeMap, sync::Arc};

use arrow_array::{ArrayRef, ListArray, RecordBatch, UInt32Array, cast::AsArray};

use super::{
    file::damaged,
    restore::{collation, levels},
    write::{lists, numbers},
};
use crate::{
    base::error::Result,
    data::{
        design::{Design, Plan},
        labels::Labels,
    },
    numeric::fits::{Absorbed, RandomFit},
    results::tables::{Entry, TableBuilder, pairs},
};

/// The lists of a fit's effects, and of what tells whether they determine a row's fitted value.
pub(super) const LISTS: [&str; 2] = ["effects", "effects_null"];

/// The lists of a mixed model's fit, as [`RandomFit::restored`] takes them.
pub(super) const RANDOM_LISTS: [&str; 3] = ["variances", "variance_gradients", "random_effects"];

/// The name of the column that has each level's label in one of the categories that an effect combines.
fn name(effect: usize, category: usize) -> String {
    format!("effect {} labels {}", effect + 1, category + 1)
}

pub(super) fn write(frame: &mut TableBuilder, design: &Design, entries: &[Entry<'_>]) -> Result<()> {
    let all = || entries.iter().map(|entry| entry.fit.absorbed());
    if design.plan.formula.absorbs() {
        frame.column(LISTS[0], numbers(all().map(|own| own.map_or(&[][..], |own| &own.values))));
        frame.column(LISTS[1], numbers(all().map(|own| own.map_or(&[][..], Absorbed::null))));
    } else {
        for (index, name) in RANDOM_LISTS.into_iter().enumerate() {
            let lists = entries
                .iter()
                .map(|entry| entry.fit.random().map(|own| [&own.variances, &own.gradients.values, &own.effects]));
            frame.column(name, numbers(lists.map(|lists| lists.map_or(&[][..], |lists| lists[index]))));
        }
    }
    let all = || {
        entries
            .iter()
            .map(|Entry { fit, .. }| fit.absorbed().map(|own| &own.levels).or_else(|| fit.random()?.levels.as_ref()))
    };
    for (effect, needs) in design.plan.formula.effects.iter().enumerate() {
        for (category, need) in needs.iter().enumerate() {
            let codes = || all().map(|own| own.map(|own| own.codes(effect, category)));
            let places = UInt32Array::from_iter_values(codes().flatten().flatten());
            let labels = arrow_select::take::take(&design.values.absorbed[need].values, &places, None)?;
            frame.column(&name(effect, category), lists(labels, codes().map(|own| own.map_or(0, |own| own.len()))));
        }
    }
    Ok(())
}

/// A column of lists, and the codes of its labels.
type Listed = (ListArray, Vec<u32>);

/// The levels of the effects in some batches of a saved model.
pub(super) struct SavedEffects {
    /// By need.
    pub labels: BTreeMap<usize, Labels>,
    /// By effect, category and batch.
    codes: Vec<Vec<Vec<Listed>>>,
}

impl SavedEffects {
    pub fn new(plan: &Plan, batches: &[RecordBatch]) -> Result<Self> {
        let effects = &plan.formula.effects;
        let codes = effects.iter().map(|needs| vec![Vec::new(); needs.len()]).collect();
        let mut coded = Self { labels: BTreeMap::new(), codes };
        for need in plan.absorbed() {
            let places = effects
                .iter()
                .enumerate()
                .filter_map(|(effect, own)| Some((effect, own.iter().position(|own| *own == need)?)));
            let places: Vec<_> = places.flat_map(|place| batches.iter().map(move |batch| (place, batch))).collect();
            let list = |&((effect, category), batch): &(_, &RecordBatch)| {
                batch.column_by_name(&name(effect, category))?.as_list_opt().cloned()
            };
            let columns: Option<Vec<ListArray>> = places.iter().map(list).collect();
            let columns = columns.filter(|all| all.iter().all(|own| own.value_type() == all[0].value_type()));
            let columns = columns.ok_or_else(|| damaged("it lacks the levels of its effects"))?;
            let pieces: Vec<ArrayRef> = columns.iter().map(|own| Arc::clone(own.values())).collect();
            let (labels, mut codes) = collation(plan, need).code(&pieces)?;
            coded.labels.insert(need, levels(&labels, &mut codes)?);
            for (((effect, category), _), own) in places.into_iter().zip(columns.into_iter().zip(codes)) {
                coded.codes[effect][category].push(own);
            }
        }
        Ok(coded)
    }

    /// The effects of the fit in one row, which has these [`LISTS`] and so many terms.
    pub fn absorbed(&self, place: (usize, usize), [values, null]: [&[f64]; 2], terms: usize) -> Option<Absorbed> {
        Absorbed::restored(&self.codes(place), values, null, terms)
    }

    /// The random effects of the fit in one row, which has these [`RANDOM_LISTS`], this layout and this rank.
    pub fn random(
        &self,
        place: (usize, usize),
        lists: [&[f64]; 3],
        design: &Design,
        [layout, rank]: [usize; 2],
    ) -> Option<RandomFit> {
        let widths = design.random_widths(layout);
        let terms = widths.iter().zip(&design.plan.formula.random);
        let parameters = terms.map(|(&width, part)| pairs(width, part.is_correlated).count()).sum();
        RandomFit::restored(lists, &self.codes(place), &widths, [rank, parameters])
    }

    fn codes(&self, (batch, row): (usize, usize)) -> Vec<Vec<&[u32]>> {
        fn of_row((column, codes): &Listed, row: usize) -> &[u32] {
            &codes[column.value_offsets()[row] as usize..column.value_offsets()[row + 1] as usize]
        }
        self.codes.iter().map(|effect| effect.iter().map(|category| of_row(&category[batch], row)).collect()).collect()
    }
}
