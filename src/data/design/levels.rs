//! Columns whose values are names: categories and clusters.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray};
use unicode_normalization::UnicodeNormalization;

use super::{Design, Plan, numbers::Numbers};
use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
        text::{first_few, quote},
    },
    data::{
        formula::{Origin, Variable},
        groups::Groups,
        input::{ColumnKind, Conventions},
        labels::{Collation, Labels},
    },
};

/// A column as codes among the labels that it has.
pub(super) struct CodedLabels {
    pub labels: Labels,
    pub codes: Vec<Vec<u32>>,
}

/// A category's levels in order; its column holds their indices.
#[derive(Clone, Debug)]
pub(crate) struct CategoryLevels {
    pub labels: Labels,
    pub names: Vec<String>,
    /// The baseline that the formula asks for.
    pub baseline: Option<u32>,
    /// The level that hypotheses measure from: that baseline, or else the first level of the whole table. It is `None`
    /// if only other parts of the table have it.
    pub table_baseline: Option<u32>,
    /// The name of the whole table's first level.
    pub first: Option<String>,
    /// Whether they are truth values, which are the numbers 0 and 1 wherever a category would have a baseline.
    pub truth: bool,
}

/// The code of a level that the fits have not seen.
const UNKNOWN: u32 = u32::MAX - 1;
const MISSING: u32 = u32::MAX;

impl CodedLabels {
    /// The first `count` of `pieces` are the column's rows. The others only add labels from other parts of the table.
    pub fn new(pieces: &[ArrayRef], count: usize, collation: Collation) -> Result<Self> {
        let (all, mut codes) = collation.code(pieces)?;
        let labels = all.compact(&mut codes, |code| !all.is_missing(code))?;
        codes.truncate(count);
        Ok(Self { labels, codes })
    }

    /// Recodes the rows as indices into `known`, the labels that were fitted.
    pub fn recode_as(&mut self, known: &Labels) -> Result<()> {
        let found = known.find(&self.labels)?;
        let code =
            |own: u32| found.get(own as usize).map_or(MISSING, |found| found.map_or(UNKNOWN, |found| found.code));
        spread(&mut self.codes).for_each(|codes| codes.iter_mut().for_each(|own| *own = code(*own)));
        Ok(())
    }

    pub fn has_missing(&self) -> bool {
        self.codes.iter().any(|codes| codes.contains(&MISSING))
    }

    pub fn into_numbers(self, groups: &Groups) -> Numbers {
        Numbers::of_codes(self.codes, MISSING, groups)
    }
}

impl Design {
    /// The columns of the categories that have no `ref`, each with whether `i(...)` leaves out its first level.
    pub fn categories_without_ref(&self) -> Vec<(String, bool)> {
        let column = |(variable, levels): (&Variable, &Option<CategoryLevels>)| {
            levels.as_ref().filter(|levels| !levels.truth && variable.reference().is_none())?;
            let name = self.plan.level_key(*variable.expression.unchanged()?);
            Some((name, variable.origin == Origin::Indicators { multiplied: false }))
        };
        self.plan.formula.variables.iter().zip(&self.values.levels).filter_map(column).collect()
    }
}

impl CategoryLevels {
    pub fn new(labels: Labels) -> Result<Self> {
        Ok(Self { names: labels.names()?, labels, baseline: None, table_baseline: None, first: None, truth: false })
    }

    pub fn truth() -> Result<Self> {
        let both: ArrayRef = Arc::new(BooleanArray::from(vec![false, true]));
        let (labels, _) = Collation::new(ColumnKind::Typed, Conventions::default()).code(&[both])?;
        Ok(Self { truth: true, ..Self::new(labels.keep(vec![0, 1])?)? })
    }

    /// A variable's levels, with the baseline that the formula asks for. It is an error if a level that is named is
    /// absent.
    pub fn of(labels: Labels, variable: &Variable, plan: &Plan) -> Result<Self> {
        let (levels, named) = (Self::new(labels)?, plan.named_levels(variable));
        let found = named.iter().map(|wanted| levels.find(wanted, plan, true)).collect::<Result<Vec<_>>>()?;
        let given =
            variable.expression.unchanged().and_then(|&need| plan.roles.first_levels.get(&plan.level_key(need)));
        let (baseline, first) = (variable.reference().and_then(|_| found[0]), given.or(levels.names.first()).cloned());
        let table_baseline = match (variable.reference(), given) {
            (Some(_), _) => baseline,
            (None, Some(name)) => levels.find_spelled(name, plan)?,
            (None, None) => first.as_ref().map(|_| 0),
        };
        Ok(Self { baseline, table_baseline, first, ..levels })
    }

    /// Finds a level by the name that another part of the table gave it. Unlike in a name that the user typed, `01`
    /// does not match `1`.
    fn find_spelled(&self, name: &str, plan: &Plan) -> Result<Option<u32>> {
        match self.labels.values.data_type().is_string() {
            true => Ok(self.names.iter().position(|own| own.nfc().eq(name.nfc())).map(|level| level as u32)),
            false => self.find(name, plan, false),
        }
    }

    /// The baseline of a fit that has seen these levels.
    pub fn baseline_among(&self, seen: &[u32]) -> Option<u32> {
        self.baseline.filter(|wanted| seen.contains(wanted)).or(seen.first().copied())
    }

    /// The level that a formula or an option names. If it `must` be in the table, only a part may lack it.
    pub(super) fn find(&self, wanted: &str, plan: &Plan, must: bool) -> Result<Option<u32>> {
        let level = self.labels.find_named(&self.names, wanted, plan.learning.conventions())?;
        if level.is_none() && must && !plan.roles.partial {
            refuse!("it has no level {}; its levels include {}", quote(wanted), first_few(&self.names, 12));
        }
        Ok(level)
    }
}
