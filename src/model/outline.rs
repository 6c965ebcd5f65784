//! What a fit needs of a table, going by its columns' names alone.

use arrow_array::ArrayRef;

use super::options::Options;
use crate::{
    base::error::Result,
    data::{
        design::Plan,
        formula::Parsed,
        input::{Conventions, Input, Kind},
        labels::Collation,
    },
};

/// For the Python package, which converts only what is used, and checks in Spark what no part can.
#[doc(hidden)]
#[derive(Debug)]
pub struct Outline {
    /// The columns that would be read, in order.
    pub columns: Vec<usize>,
    /// Each level that the formula or an option names, after its column.
    pub named_levels: Vec<(usize, String)>,
}

impl Options {
    /// The last so many `names` are those of the table's index.
    #[doc(hidden)]
    pub fn outline(&self, names: &[String], indexes: usize, formula: &str) -> Result<Outline> {
        let plan = || Plan::new(&Parsed::new(formula)?, &self.resolve()?.roles, &Input::of_names(names, indexes));
        let plan = self.worded(plan())?;
        let mut columns: Vec<usize> = plan.needs.iter().map(|need| need.column).collect();
        columns.sort_unstable();
        columns.dedup();
        let mut named_levels = Vec::new();
        for variable in &plan.formula.variables {
            for &need in variable.expression.columns() {
                named_levels
                    .extend(plan.named_levels(variable).into_iter().map(|level| (plan.needs[need].column, level)));
            }
        }
        Ok(Outline { columns, named_levels })
    }

    /// Whether a column has the level with this name.
    #[doc(hidden)]
    pub fn has_level(&self, column: ArrayRef, name: &str) -> Result<bool> {
        let conventions = Conventions { decimal: None, dates: self.dates };
        let (all, mut codes) = Collation::new(Kind::Typed, conventions).code(&[column])?;
        let labels = all.compact(&mut codes, |code| !all.is_missing(code))?;
        Ok(self.worded(labels.find_named(name, conventions))?.is_some())
    }
}
