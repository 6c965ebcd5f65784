//! For callers that partition a table themselves, such as Spark: which columns a fit needs, and the steps that need all
//! partitions.

use super::{columns_named, options::Options};
use crate::{
    base::{error::Result, memory::Limit},
    data::{
        groups::Groups,
        hypothesis::{ParsedHypothesis, spellings},
        input::{ColumnKind, Conventions, Marks, Role},
        labels::{Collation, Digits, Labels},
    },
    numeric::fits::Prior,
    results::tables::{Overall, Table, read_floats},
};
use std::collections::BTreeSet;

use arrow_array::{ArrayRef, RecordBatch};

/// For the Python package, which converts only what is used, and checks in Spark what no part can.
#[derive(Debug)]
pub struct Outline {
    /// The columns that it must have, in order.
    pub columns: Vec<usize>,
    /// Those among them that the formula only takes away, so that their values do not matter.
    pub unread: Vec<usize>,
    /// Each level that the formula or an option names, after its column.
    pub named_levels: Vec<(usize, String)>,
    /// The targets that are categories with two levels if they hold text, and whether they are so in any case.
    pub outcomes: Vec<(usize, bool)>,
    /// The order, if the distances between its values matter.
    pub measured: Option<usize>,
}

impl Options {
    /// The last so many `names` are those of the table's index.
    pub fn outline(&self, names: &[String], indexes: usize, formula: &str) -> Result<Outline> {
        let (parsed, plan) = self.plan_for_names(names, indexes, formula)?;
        let (columns, read) =
            (columns_named(&plan, &parsed, names), BTreeSet::from_iter(plan.needs.iter().map(|need| need.column)));
        let unread = columns.iter().copied().filter(|column| !read.contains(column)).collect();
        let mut named_levels = Vec::new();
        for variable in &plan.formula.variables {
            if let Some(&need) = variable.expression.unchanged().filter(|&&need| plan.date_part(need).is_none()) {
                named_levels
                    .extend(plan.named_levels(variable).into_iter().map(|level| (plan.needs[need].column, level)));
            }
        }
        for (need, labels) in plan.compared() {
            named_levels.extend(labels.into_iter().map(|label| (plan.needs[need].column, label.to_owned())));
        }
        // A matrix's variables have no names until it is read.
        let are_named = plan.formula.variables.iter().all(|variable| variable.expression.matrix().is_none());
        for text in self.hypothesis.iter().filter(|_| are_named) {
            let stated = self.spelled(ParsedHypothesis::new(text, &plan.formula))?;
            for (variable, pick) in stated.picks(&plan.formula) {
                let need = plan.formula.variables[variable]
                    .expression
                    .unchanged()
                    .filter(|&&need| plan.date_part(need).is_none());
                let levels = pick.splitn(2, " vs ").filter_map(|level| spellings(level).last());
                named_levels.extend(levels.filter_map(|level| Some((plan.needs[*need?].column, level.to_owned()))));
            }
        }
        let outcomes =
            plan.plain_targets().map(|(need, own)| (plan.needs[need].column, own.category.is_some())).collect();
        let measured = plan.order.filter(|_| plan.measures_order()).map(|need| plan.needs[need].column);
        Ok(Outline { columns, unread, named_levels, outcomes, measured })
    }

    /// Does the work over all fits for some batches of `table`, which were made in parts.
    pub fn finish(&self, table: Table, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let (reporting, limit) = (self.spelled(self.resolve(None))?.reporting, Limit::new(Some(usize::MAX)));
        let keys =
            self.by.iter().map(|key| (key.as_str(), Collation::new(ColumnKind::Typed, self.typed_conventions())));
        self.spelled(
            Overall::new(table, &reporting, &limit)
                .finish_batches(batches, |batches| Groups::of_leading(batches, keys)),
        )
    }

    /// The prior of moderated errors, from the table `models` of all parts.
    pub fn prior_of(models: &[RecordBatch]) -> Result<Prior> {
        let mut fits = Vec::new();
        for batch in models {
            fits.extend(
                read_floats(batch, "sigma")?.iter().copied().zip(read_floats(batch, "df_resid")?.iter().copied()),
            );
        }
        Ok(Prior::of(fits))
    }

    /// The levels of a binomial's target, from a column that has them all.
    pub fn outcomes_of(&self, name: &str, column: ArrayRef) -> Result<Vec<String>> {
        let collation = Collation::new(ColumnKind::Typed, self.typed_conventions());
        self.spelled(crate::data::design::outcomes_of(name, &[self.without_marks(&column)?], collation))
    }

    /// Whether the numbers in some pieces of an order column are YYYYMM, YYYYMMDD or plain. `None` if there are none.
    pub fn digits_of(&self, pieces: &[ArrayRef]) -> Result<Option<Digits>> {
        let mut collation = Collation::new(ColumnKind::Typed, self.typed_conventions());
        for piece in pieces {
            collation.note(piece);
            self.spelled(collation.note_digits(piece))?;
        }
        Ok(collation.digits)
    }

    /// Whether a column has the level with this name.
    pub fn has_level(&self, column: ArrayRef, name: &str) -> Result<bool> {
        let (labels, conventions) = (self.levels_of(&column)?, self.typed_conventions());
        Ok(self.spelled(labels.find_named(&labels.names()?, name, conventions))?.is_some())
    }

    /// The name of a category's first level, from a typed column that has them all.
    pub fn first_level_of(&self, column: &ArrayRef) -> Result<Option<String>> {
        Ok(self.levels_of(column)?.names()?.into_iter().next())
    }

    /// The distinct labels of a typed column, in order and without the missing ones.
    fn levels_of(&self, column: &ArrayRef) -> Result<Labels> {
        let collation = Collation::new(ColumnKind::Typed, self.typed_conventions());
        let (all, mut codes) = self.spelled(collation.code(&[self.without_marks(column)?]))?;
        all.compact(&mut codes, |code| !all.is_missing(code))
    }

    fn without_marks(&self, labels: &ArrayRef) -> Result<ArrayRef> {
        Marks::new(&self.na, self.typed_conventions()).blank(labels, Role::Label, ColumnKind::Typed)
    }

    /// The conventions for the string columns of a typed table, to which a file's decimal mark does not apply.
    fn typed_conventions(&self) -> Conventions {
        Conventions { decimal: None, dates: self.dates }
    }
}
