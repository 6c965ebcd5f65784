//! Applies a model's fits to new data.

use std::sync::OnceLock;

use super::{
    Fitted,
    options::Settings,
    spill::{InMemoryTable, load_new},
};
use crate::{
    base::{
        error::{Result, refuse},
        text::quote,
    },
    data::{
        design::{Context, Design, Plan, Values},
        input::{Data, Input},
    },
    results::{
        summary::Summary,
        tables::{Consumer, RowRequest, RowValues, Table},
    },
};

/// Is called with the fits of each part. `None` means that the pass restarts, and all earlier parts must be discarded.
pub(super) type Visitor<'a> = &'a mut (dyn FnMut(Option<&Fitted>) -> Result<()> + Send);

/// The columns of new data that a design's fits need.
#[derive(Clone)]
pub(super) struct NewData(InMemoryTable);

impl NewData {
    pub fn read(data: Data, design: &Design, table: Table, settings: &Settings) -> Result<Self> {
        let (name, limit, own) = (data.subject(), settings.reading.limit_on(&data), &design.plan);
        let keep = if table == Table::Rows { &settings.reporting.keep[..] } else { &[] };
        let wanted: Vec<&str> = own.name_list().into_iter().chain(keep.iter().map(String::as_str)).collect();
        let input = Input::open(data, &wanted, &settings.reading)?;
        let plan = own.for_new_data(&design.values.levels, &input).and_then(|plan| plan.keeping(keep, &input));
        let plan = plan.map_err(|why| why.about(&name))?;
        if table == Table::Scores && plan.formula.targets.iter().all(|target| target.expression.columns().is_empty()) {
            refuse!(
                "{name}: scores compare predictions with the target {}, and it lacks that",
                quote(&own.formula.targets[0].label)
            );
        }
        load_new(input, plan, &limit).map(Self)
    }

    /// Groups the new data by its keys, without coding its categories.
    #[cfg(feature = "cli")]
    pub fn groups(&self) -> Result<crate::data::groups::Groups> {
        let InMemoryTable { plan, pieces, .. } = &self.0;
        let mut frame = crate::data::input::ChunkedColumns::new(pieces.clone(), &plan.uses())?;
        plan.groups(&mut frame.columns, frame.starts, &Default::default())
    }
}

/// Passes `consume` a table of predictions for the data that `read` returns, from the fits that `for_each_part` visits.
pub(super) fn emit(
    for_each_part: &dyn Fn(Visitor<'_>) -> Result<Vec<String>>,
    read: &(dyn Fn(&Design) -> Result<NewData> + Sync),
    table: Table,
    settings: &Settings,
    consume: Consumer<'_>,
) -> Result<Summary> {
    let new: OnceLock<(Plan, Values, Vec<String>)> = OnceLock::new();
    let (mut rows, mut summary): (Option<RowValues<'_>>, _) = (None, Summary::default());
    let notes = for_each_part(&mut |fitted| {
        let Some(fitted @ Fitted { design, .. }) = fitted else {
            (rows, summary) = (None, Summary::default());
            return Ok(());
        };
        // All parts know the same levels.
        let (plan, values, _) = match new.get() {
            Some(new) => new,
            None => {
                let NewData(InMemoryTable { plan, pieces, notes }) = read(design)?;
                let values = Values::new(&plan, pieces, Context::New(design))?;
                new.get_or_init(|| (plan, values, notes))
            }
        };
        values.quantities.require(plan, &design.values.quantities, &design.plan)?;
        let reporting = (table == Table::Rows).then_some(&settings.reporting);
        let rows = rows.get_or_insert_with(|| RowValues::new(RowRequest::new(plan, values, reporting)));
        let found = rows.better(design.values.groups.find(&values.groups)?);
        if design.plan.learnt_width > 0 {
            values.set_learnt(design.values.learnt(found.iter().map(|found| found.map(|found| found.code as usize))));
        }
        summary.absorb(fitted.summary.clone());
        fitted.solved_to(settings.spec.depth)?.score(rows, &found)
    })?;
    summary.absorb(rows.expect("a table has at least one part").emit(table, &|row| row, consume)?);
    notes.iter().chain(new.get().into_iter().flat_map(|(.., notes)| notes)).for_each(|note| summary.warn(note.clone()));
    Ok(summary)
}
