//! The labels seen so far in a table that is read in parts, so that all parts code and order them alike.

use std::collections::BTreeMap;

use arrow_array::{Array, ArrayRef};

use super::{Plan, about};
use crate::{
    base::error::Result,
    data::{
        input::{Piece, Role},
        labels::{Coded, Collation, Digits},
    },
};

/// Both fields are indexed by the plan's needs.
#[derive(Clone, Default)]
pub(crate) struct KnownLabels {
    collations: BTreeMap<usize, Collation>,
    /// The distinct values of each category, and of each column that is compared with a label.
    distinct: BTreeMap<usize, ArrayRef>,
}

impl KnownLabels {
    pub fn collation(&self, plan: &Plan, need: usize) -> Collation {
        let fresh = || {
            let mut fresh = Collation::new(plan.kinds[need], plan.learning.conventions());
            fresh.digits = plan.roles.digits.filter(|_| plan.order == Some(need));
            fresh
        };
        self.collations.get(&need).cloned().unwrap_or_else(fresh)
    }

    pub fn distinct(&self, need: usize) -> Option<&ArrayRef> {
        self.distinct.get(&need)
    }

    fn update(&mut self, plan: &Plan, need: usize, note: impl FnOnce(&mut Collation)) {
        let mut collation = self.collation(plan, need);
        note(&mut collation);
        self.collations.insert(need, collation);
    }

    /// Takes note of the orders that pieces declare, while they still have their dictionaries.
    pub fn note_declared(&mut self, plan: &Plan, pieces: &[Piece]) {
        for need in (0..plan.needs.len()).filter(|&need| plan.kinds[need].is_declared()) {
            self.update(plan, need, |collation| {
                pieces.iter().for_each(|piece| collation.note_declared(&piece.columns[need]))
            });
        }
    }

    /// Takes note of how the keys and the order are written in some pieces.
    pub fn note_text(&mut self, plan: &Plan, pieces: &[Piece]) -> Result<()> {
        for need in (0..plan.needs.len()).filter(|&need| matches!(plan.needs[need].role, Role::Key | Role::Order)) {
            let text = pieces
                .iter()
                .map(|piece| &piece.columns[need])
                .filter(|column| crate::data::input::value_type(column.data_type()).is_string());
            for column in text {
                if self.collation(plan, need).is_open() {
                    let labels = Coded::new(std::slice::from_ref(column))?.levels;
                    self.update(plan, need, |collation| collation.note(&labels));
                }
            }
        }
        if let Some(need) = plan.order.filter(|_| self.may_have_calendar_digits(plan)) {
            let mut collation = self.collation(plan, need);
            pieces.iter().try_for_each(|piece| collation.note_digits(&piece.columns[need]))?;
            self.collations.insert(need, collation);
        }
        Ok(())
    }

    /// Whether the order column's numbers all read as YYYYMM or YYYYMMDD so far, and the fit depends on that. A later
    /// row could still disprove it.
    pub fn may_have_calendar_digits(&self, plan: &Plan) -> bool {
        plan.order.is_some_and(|need| self.collation(plan, need).digits != Some(Digits::Plain)) && plan.measures_order()
    }

    /// Takes note of the categories' levels among columns that have one type each.
    pub fn note_levels(&mut self, plan: &Plan, columns: &[Vec<ArrayRef>]) -> Result<()> {
        let first: Vec<ArrayRef> = columns.iter().map(|column| column[0].clone()).collect();
        for need in plan
            .categories(&first)
            .chain(plan.compared().into_keys())
            .chain(plan.absorbed())
            .chain(plan.labelled_targets(|need| &first[need]))
            .filter(|&need| !first[need].data_type().is_null())
        {
            let pieces = self.with_distinct(plan, need, &columns[need])?;
            let (labels, mut codes) = self.collation(plan, need).code(&pieces).map_err(about(&plan.names[need]))?;
            self.distinct.insert(need, labels.compact(&mut codes, |_| true)?.values);
        }
        Ok(())
    }

    /// Returns `pieces`, followed by all known levels if the column is a category, cast to one type.
    pub fn with_distinct(&self, plan: &Plan, need: usize, pieces: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        let mut pieces: Vec<ArrayRef> = pieces.iter().chain(self.distinct(need)).cloned().collect();
        crate::data::input::unify(&mut pieces, &plan.names[need], Role::Label).map(|()| pieces)
    }

    /// Whether labels are ordered as under `other`.
    pub fn orders_like(&self, other: &Self, plan: &Plan) -> bool {
        self.collations.iter().all(|(&need, collation)| collation.orders_like(&other.collation(plan, need)))
    }
}
