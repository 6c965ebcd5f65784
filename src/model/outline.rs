//! What a fit needs of a table, going by its columns' names alone.

use std::collections::BTreeSet;

use arrow_array::ArrayRef;

use super::options::Options;
use crate::{
    base::error::Result,
    data::{
        design::Plan,
        formula::{Names, Parsed},
        input::{Conventions, Input, Kind},
        labels::Collation,
    },
};

/// For the Python package, which converts only what is used, and checks in Spark what no part can.
#[doc(hidden)]
#[derive(Debug)]
pub struct Outline {
    /// The columns that it must have, in order.
    pub columns: Vec<usize>,
    /// Those among them that the formula only takes away, so that their values do not matter.
    pub unread: Vec<usize>,
    /// Each level that the formula or an option names, after its column.
    pub named_levels: Vec<(usize, String)>,
}

impl Options {
    /// The last so many `names` are those of the table's index.
    #[doc(hidden)]
    pub fn outline(&self, names: &[String], indexes: usize, formula: &str) -> Result<Outline> {
        let parsed = self.worded(Parsed::new(formula))?;
        let plan = self.worded(
            self.resolve().and_then(|settings| Plan::new(&parsed, &settings.roles, &Input::of_names(names, indexes))),
        )?;
        let (all, read) = (Names::new(names), BTreeSet::from_iter(plan.needs.iter().map(|need| need.column)));
        let named: BTreeSet<usize> = parsed
            .mentioned()
            .filter_map(|name| all.find(name).ok())
            .chain(plan.formula.matched.iter().copied())
            .collect();
        let (columns, unread) = (read.union(&named).copied().collect(), named.difference(&read).copied().collect());
        let mut named_levels = Vec::new();
        for variable in &plan.formula.variables {
            if let Some(&need) = variable.expression.unchanged() {
                named_levels
                    .extend(plan.named_levels(variable).into_iter().map(|level| (plan.needs[need].column, level)));
            }
        }
        for (need, labels) in plan.compared() {
            named_levels.extend(labels.into_iter().map(|label| (plan.needs[need].column, label.to_owned())));
        }
        Ok(Outline { columns, unread, named_levels })
    }

    /// Whether a column has the level with this name.
    #[doc(hidden)]
    pub fn has_level(&self, column: ArrayRef, name: &str) -> Result<bool> {
        let conventions = Conventions { decimal: None, dates: self.dates };
        let (all, mut codes) = Collation::new(Kind::Typed, conventions).code(&[column])?;
        let labels = all.compact(&mut codes, |code| !all.is_missing(code))?;
        Ok(self.worded(labels.find_named(&labels.names()?, name, conventions))?.is_some())
    }
}
