//! From a saved model's rows to a design without rows, and its fits.

use std::{collections::BTreeMap, sync::Arc};

use arrow_array::{Array, ArrayRef, ListArray, RecordBatch, UInt32Array, cast::AsArray};
use arrow_schema::FieldRef;
use hashbrown::HashMap;

use super::{FIRST_LEVEL_KEY, LEVELS_KEY, SavedFile, TRUTH_KEY, columns::SavedColumns, effects, file::damaged};
use crate::{
    base::{error::Result, progress::Progress},
    data::{
        design::{CategoryLevels, Design, Plan, Values},
        groups::Groups,
        input::join,
        labels::{Collation, Labels},
    },
    numeric::{
        drivers::permutations::PValues,
        fits::{Dependences, Fits, Prior, Status},
        spec::Spec,
    },
    results::tables::Dependent,
};

/// Some groups of a saved model.
pub(crate) struct Restored {
    pub design: Design,
    pub fits: Vec<Fits>,
    pub p_values: Vec<PValues>,
    pub dependent: Dependent,
}

pub(super) fn collation(plan: &Plan, need: usize) -> Collation {
    Collation::new(plan.kinds[need], plan.learning.conventions())
}

/// The labels that are among `codes`, which are numbered anew.
pub(super) fn levels(labels: &Labels, codes: &mut [Vec<u32>]) -> Result<Labels> {
    let used = labels.compact(codes, |_| true)?;
    if used.values.logical_null_count() == 0 { Ok(used) } else { Err(damaged("one of its levels is missing")) }
}

impl SavedFile {
    /// All saved groups, each with a row for each target. A declared order of labels is restored only if `in_order` is
    /// set, since that takes time.
    pub fn groups(&self, plan: &Plan, in_order: bool) -> Result<Groups> {
        if self.schema().fields().len() <= plan.keys.len() {
            return Err(damaged("it lacks columns"));
        }
        let batches = self.batches(plan.keys.len().max(1), None)?;
        let mut collations: Vec<Collation> = plan.keys.iter().map(|&need| collation(plan, need)).collect();
        if in_order && plan.keys.iter().any(|&need| plan.kinds[need].is_declared()) {
            let whole =
                |key: usize| join(&batches.iter().map(|batch| Arc::clone(batch.column(key))).collect::<Vec<_>>());
            let keys = (0..plan.keys.len()).map(whole).collect::<Result<Vec<_>>>()?;
            for key in (0..keys.len()).filter(|&key| plan.kinds[plan.keys[key]].is_declared()) {
                // A key's labels are sorted within each run of rows in which the earlier keys are equal.
                let runs = if key == 0 {
                    Vec::from_iter(Some(0..self.rows()))
                } else {
                    arrow_ord::partition::partition(&keys[..key])?.ranges()
                };
                collations[key].list(runs.into_iter().map(|run| keys[key].slice(run.start, run.len())).collect());
            }
        }
        let names = plan.keys.iter().map(|&need| plan.names[need].as_str());
        let groups = Groups::of_leading(&batches, names.zip(collations))?;
        match (0..groups.len()).all(|group| groups.rows_of(group).len() == plan.formula.targets.len()) {
            true => Ok(groups),
            false => Err(damaged("its groups do not each have one row for each target")),
        }
    }

    /// By column, the first level of the table that was fitted. A file from an earlier release does not say.
    fn first_levels(&self, plan: &Plan) -> BTreeMap<String, String> {
        let of_field = |field: &FieldRef| {
            let (label, first) = (field.metadata().get(LEVELS_KEY)?, field.metadata().get(FIRST_LEVEL_KEY)?);
            let variable = plan.formula.variables.iter().find(|own| own.label == *label)?;
            Some((plan.level_key(*variable.expression.unchanged()?), first.clone()))
        };
        self.schema().fields().iter().filter_map(of_field).collect()
    }

    /// Restores the fits of the `wanted` groups, which are rising indices into `all`.
    pub fn restore(
        &self,
        mut plan: Plan,
        all: &Groups,
        wanted: &[usize],
        (spec, prior): (&Spec, Option<Prior>),
        progress: &Progress,
    ) -> Result<Restored> {
        let places = all.places(wanted.iter().flat_map(|&group| all.rows_of(group)));
        let in_file: Vec<usize> = places.map(|(piece, row)| all.starts[piece] + row).collect();
        let mut rows = in_file.clone();
        rows.sort_unstable();
        let batches = self.batches(self.schema().fields().len(), (rows.len() < self.rows()).then_some(&rows))?;
        let columns = batches.iter().map(SavedColumns::new).collect::<Result<Vec<_>>>()?;
        let decoded =
            batches.iter().enumerate().flat_map(|(index, batch)| (0..batch.num_rows()).map(move |row| (index, row)));
        // Each fit's batch and row.
        let mut places: Vec<(usize, usize)> = decoded.collect();
        if rows != in_file {
            places = in_file.iter().map(|row| places[rows.partition_point(|earlier| earlier < row)]).collect();
        }

        let (targets, width) = (plan.formula.targets.len(), plan.learnt_width);
        let firsts = || places.iter().step_by(targets).map(|&(batch, row)| (&columns[batch], row));
        let lengths = firsts().map(|(own, row)| own.group_rows(row));
        let (groups, mut learnt) = (all.select(wanted, lengths), Vec::with_capacity(wanted.len() * width));
        for (own, row) in firsts() {
            learnt.extend(
                Some(own.learnt.get(row))
                    .filter(|own| own.len() == width)
                    .ok_or_else(|| damaged("it does not suit its formula"))?,
            );
        }
        plan.roles.first_levels = self.first_levels(&plan);
        let Coded { levels, seen, layouts } = Coded::new(&plan, &batches, &places)?;
        let (mut values, mut effects) =
            (Values::of_columns(groups, Vec::new(), levels), effects::SavedEffects::new(&plan, &batches)?);
        values.absorbed = std::mem::take(&mut effects.labels);
        let (spec, absorbs) = (&spec.projected(plan.formula.has_effects_or_instruments()), plan.formula.absorbs());
        values.set_learnt(learnt);
        values.quantities = self.header.quantities.by_need(&plan);
        let design = Design::restored(plan, values, seen, &layouts, progress.clone());

        let (intercept, mut dependent) = (design.plan.formula.intercept, Dependent::default());
        let blank = |[groups, terms]: [usize; 2]| {
            let mut fits = Fits::of_shape([groups, targets, terms], intercept, spec, true).with_prior(prior);
            fits.absorbed.resize(if absorbs { groups * targets } else { 0 }, None);
            fits
        };
        let mut fits: Vec<Fits> = design.shapes().map(blank).collect();
        let blank = |fits: &Fits| PValues {
            per_test: vec![f64::NAN; fits.estimates().len()],
            family: vec![f64::NAN; fits.estimates().len()],
            warning: None,
        };
        let mut p_values: Vec<PValues> = fits.iter().filter(|_| spec.resampling.is_some()).map(blank).collect();
        for (index, &(batch, row)) in places.iter().enumerate() {
            let (group, target, own) = (index / targets, index % targets, &columns[batch]);
            let (place, label) = (design.place(group, target), &design.plan.formula.targets[target].label);
            let mut restore = || {
                let record = own.record(row).filter(|record| record.n <= design.values.groups.rows_of(group).len())?;
                (own.target.value(row) == label
                    && design.is_overfull(place.layout) == (record.status == Status::TooManyTerms))
                    .then_some(())?;
                fits[place.batch].restore(place.problem, target, &record)?;
                if absorbs && record.status.has_estimates() {
                    let lists = own.effects.each_ref().map(|lists| lists.get(row));
                    fits[place.batch].absorbed[place.problem * targets + target] =
                        Some(effects.absorbed((batch, row), lists, record.lists[0].len())?);
                }
                if spec.is_mixed() && record.status.has_estimates() {
                    let (lists, rank) = (own.random.each_ref().map(|lists| lists.get(row)), record.rank?);
                    (rank <= record.lists[0].len()).then_some(())?;
                    fits[place.batch].random[place.problem * targets + target] =
                        Some(effects.random((batch, row), lists, &design, [place.layout, rank])?.into());
                }
                let fit = fits[place.batch].get(place.problem, target);
                if fit.is_collinear() {
                    let dependences = Dependences::restored(own.dependences.get(row), fit.estimates(), intercept)?;
                    dependent.insert([group, place.batch, target], dependences.into());
                }
                let width = fit.estimates().len();
                let columns =
                    p_values.get_mut(place.batch).into_iter().flat_map(|all| [&mut all.per_test, &mut all.family]);
                for (column, lists) in columns.zip(&own.permuted).filter(|_| record.status.has_estimates()) {
                    let values = Some(lists.get(row)).filter(|values| values.len() == width)?;
                    column[(place.problem * targets + target) * width..][..width].copy_from_slice(values);
                }
                Some(())
            };
            restore().ok_or_else(|| damaged(format_args!("row {} does not suit its formula", in_file[index] + 1)))?;
        }
        Ok(Restored { design, fits, p_values, dependent })
    }
}

/// The levels that the fits have seen.
struct Coded {
    /// By variable.
    levels: Vec<Option<CategoryLevels>>,
    /// By layout, then by variable.
    seen: Vec<Vec<Vec<u32>>>,
    /// By fit.
    layouts: Vec<u32>,
}

impl Coded {
    fn new(plan: &Plan, batches: &[RecordBatch], places: &[(usize, usize)]) -> Result<Self> {
        let mut coded = Self { levels: Vec::new(), seen: vec![Vec::new()], layouts: vec![0; places.len()] };
        let fields = batches[0].schema_ref().fields();
        for variable in &plan.formula.variables {
            let marked = |key: &str| fields.iter().position(|field| field.metadata().get(key) == Some(&variable.label));
            let need = variable.expression.unchanged().copied();
            let (levels, lists, of_fit) = match (marked(LEVELS_KEY).zip(need), marked(TRUTH_KEY)) {
                (Some((column, need)), _) => {
                    let (labels, lists, of_fit) = distinct_lists(batches, column, places, collation(plan, need))?;
                    (CategoryLevels::of(labels, variable, plan)?, lists, of_fit)
                }
                (None, Some(column)) => {
                    let (labels, mut lists, of_fit) = distinct_lists(
                        batches,
                        column,
                        places,
                        Collation::new(Default::default(), Default::default()),
                    )?;
                    let truths = labels.values.as_boolean_opt().ok_or_else(|| damaged("its truth values are none"))?;
                    lists.iter_mut().flatten().for_each(|code| *code = truths.value(*code as usize).into());
                    (CategoryLevels::truth()?, lists, of_fit)
                }
                (None, None) => {
                    coded.levels.push(None);
                    coded.seen.iter_mut().for_each(|seen| seen.push(Vec::new()));
                    continue;
                }
            };
            let (mut known, mut seen) = (HashMap::with_hasher(foldhash::fast::FixedState::default()), Vec::new());
            for (layout, list) in coded.layouts.iter_mut().zip(of_fit) {
                *layout = *known.entry((*layout, list)).or_insert_with(|| {
                    seen.push([&coded.seen[*layout as usize][..], &lists[list..=list]].concat());
                    seen.len() as u32 - 1
                });
            }
            coded.levels.push(Some(levels));
            coded.seen = seen;
        }
        Ok(coded)
    }
}

/// A column's labels, its distinct lists as codes among those, and which list stands at each of the `places`.
fn distinct_lists(
    batches: &[RecordBatch],
    column: usize,
    places: &[(usize, usize)],
    mut collation: Collation,
) -> Result<(Labels, Vec<Vec<u32>>, Vec<usize>)> {
    let columns: Option<Vec<&ListArray>> = batches.iter().map(|batch| batch.column(column).as_list_opt()).collect();
    let columns = columns.ok_or_else(|| damaged("its levels are no lists"))?;
    let (mut labels, codes) =
        collation.clone().code(&columns.iter().map(|own| Arc::clone(own.values())).collect::<Vec<_>>())?;
    let (mut known, mut lists) = (HashMap::with_hasher(foldhash::fast::FixedState::default()), Vec::new());
    let number = |&(batch, row): &(usize, usize)| {
        let ends = &columns[batch].value_offsets()[row..];
        *known.entry(&codes[batch][ends[0] as usize..ends[1] as usize]).or_insert_with_key(|list| {
            lists.push(list.to_vec());
            lists.len() - 1
        })
    };
    let of_fit = places.iter().map(number).collect();
    let rise = |lists: &[Vec<u32>]| lists.iter().all(|list| list.is_sorted_by(|a, b| a < b));
    // Each fit's own order counts, however it came about.
    if !rise(&lists) {
        let spell = |list: &Vec<u32>| arrow_select::take::take(&labels.values, &UInt32Array::from(list.clone()), None);
        let spelled: Vec<ArrayRef> = lists.iter().map(spell).collect::<Result<_, _>>()?;
        collation.list(spelled.clone());
        (labels, lists) = collation.code(&spelled)?;
    }
    let labels = levels(&labels, &mut lists)?;
    if rise(&lists) { Ok((labels, lists, of_fit)) } else { Err(damaged("its levels are in no order")) }
}
