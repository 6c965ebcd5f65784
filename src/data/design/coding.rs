//! R's treatment coding: from a formula's terms and the levels in some rows to a design's columns.

use std::collections::HashMap;

use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;

use super::levels::CategoryLevels;
use crate::{
    base::{
        error::Error,
        message::{message, opt},
        text::quote,
    },
    data::formula::{Formula, Origin},
    numeric::batch::MAX_TERMS,
};

/// How one variable enters a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Multiplier {
    Number,
    /// The column with this index, from zero, of a variable that has several.
    Numbered(u32),
    /// 1 where the category has this level.
    Level {
        baseline: Option<u32>,
        level: u32,
    },
    /// A category that has no level here, since no row is usable.
    Unseen,
}

/// A product of one factor for each variable of a term. They sort in R's order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct TermColumn {
    pub term: usize,
    /// For the term's variables from last to first, since the first varies fastest.
    pub factors: Vec<Multiplier>,
}

impl TermColumn {
    /// Each variable with its factor, from first to last.
    pub fn parts<'a>(&'a self, formula: &'a Formula) -> impl Iterator<Item = (usize, Multiplier)> + 'a {
        formula.terms[self.term].iter().copied().zip(self.factors.iter().rev().copied())
    }

    pub fn name(&self, formula: &Formula, levels: &[Option<CategoryLevels>]) -> String {
        let part = |(variable, factor): (usize, Multiplier)| {
            let label = &formula.variables[variable].label;
            let name = |level: u32| levels[variable].as_ref().map_or("", |levels| &levels.names[level as usize]);
            // `i(...)` names a baseline only in a fit that lacks the table's.
            let is_implied = |baseline| {
                formula.variables[variable].origin != Origin::Written
                    && levels[variable].as_ref().is_some_and(|levels| levels.table_baseline == Some(baseline))
            };
            match factor {
                Multiplier::Number | Multiplier::Unseen => label.clone(),
                Multiplier::Numbered(column) => format!("{label}[{}]", column + 1),
                Multiplier::Level { level, baseline: Some(baseline) } if !is_implied(baseline) => {
                    format!("{label}[{} vs {}]", name(level), name(baseline))
                }
                Multiplier::Level { level, .. } => format!("{label}[{}]", name(level)),
            }
        };
        let named = self.parts(formula).filter(|(variable, _)| formula.variables[*variable].origin.is_named());
        named.map(part).collect::<Vec<_>>().join(":")
    }
}

/// For each variable, the levels that some rows have, in order; none for a number.
pub(crate) type ObservedLevels = Vec<Vec<u32>>;

/// The design columns of all fits that have the same observed levels.
#[derive(Clone, Debug)]
pub(crate) struct ColumnLayout {
    pub seen: ObservedLevels,
    /// Indices into [`Coding::columns`].
    pub columns: Vec<usize>,
    /// Whether the levels would exceed the limit on terms. The layout then has no columns, not even an intercept.
    pub overfull: bool,
}

/// Every column and layout that some fit has.
#[derive(Default)]
pub(crate) struct Coding {
    pub columns: Vec<TermColumn>,
    pub layouts: Vec<ColumnLayout>,
    /// For each term and each of its variables, whether it is a category with a baseline there.
    pub contrasts: Vec<Vec<bool>>,
}

impl Coding {
    pub fn new(formula: &Formula, levels: &[Option<CategoryLevels>], seen: Vec<ObservedLevels>) -> Self {
        let contrasts = contrasts(formula, &|variable| levels[variable].is_some());
        let mut indices: HashMap<TermColumn, usize> = HashMap::new();
        let mut layouts = Vec::new();
        for seen in seen {
            let of_term = |(variables, contrasts): (&Vec<usize>, &Vec<bool>)| -> Vec<Vec<Multiplier>> {
                let choices = |(&variable, &contrast): (&usize, &bool)| match &levels[variable] {
                    Some(levels) if !(levels.truth && contrast) => {
                        factors(formula, variable, &seen[variable], levels, contrast)
                    }
                    _ => match formula.variables[variable].expression.numbered_columns() {
                        Some(columns) => (0..columns as u32).map(Multiplier::Numbered).collect(),
                        None => vec![Multiplier::Number],
                    },
                };
                variables.iter().zip(contrasts).map(choices).collect()
            };
            let terms: Vec<_> = formula.terms.iter().zip(&contrasts).map(of_term).collect();
            let count = |choices: &Vec<Vec<Multiplier>>| choices.iter().map(Vec::len).fold(1, usize::saturating_mul);
            let overfull = terms.iter().map(count).fold(0, usize::saturating_add) > MAX_TERMS;
            let mut columns = Vec::new();
            for (term, choices) in terms.iter().enumerate().filter(|_| !overfull) {
                for mut index in 0..count(choices) {
                    let mut pick = |choices: &Vec<Multiplier>| {
                        let factor = choices[index % choices.len()];
                        index /= choices.len();
                        factor
                    };
                    let mut factors: Vec<Multiplier> = choices.iter().map(&mut pick).collect();
                    factors.reverse();
                    let next = indices.len();
                    columns.push(*indices.entry(TermColumn { term, factors }).or_insert(next));
                }
            }
            layouts.push(ColumnLayout { seen, columns, overfull });
        }

        let mut columns: Vec<(TermColumn, usize)> = indices.into_iter().collect();
        columns.sort_unstable();
        let mut ranks = vec![0; columns.len()];
        columns.iter().enumerate().for_each(|(rank, (_, index))| ranks[*index] = rank);
        layouts.iter_mut().flat_map(|layout| &mut layout.columns).for_each(|column| *column = ranks[*column]);
        Self { columns: columns.into_iter().map(|(column, _)| column).collect(), layouts, contrasts }
    }
}

/// The error for a table in which every fit has too many terms. `seen` has the observed levels of one of them.
pub(crate) fn too_many_levels(formula: &Formula, seen: &ObservedLevels) -> Error {
    let (variable, levels) =
        seen.iter().map(Vec::len).enumerate().max_by_key(|(_, levels)| *levels).unwrap_or_default();
    Error::from(message!(
        "the category {} has {levels} levels in one group, and every group's levels take its design past the limit of {MAX_TERMS} terms; leave it out, or fit each level alone with {}",
        quote(&formula.variables[variable].label),
        opt("by")
    ))
}

/// A category's dummy columns in one term. A fit drops the last of collinear columns, so a `ref` level that has a
/// column comes last. In `i(...)` it has none.
fn factors(
    formula: &Formula,
    variable: usize,
    seen: &[u32],
    levels: &CategoryLevels,
    contrast: bool,
) -> Vec<Multiplier> {
    let Some(baseline) = levels.baseline_among(seen) else { return vec![Multiplier::Unseen; usize::from(!contrast)] };
    let mut coded: Vec<u32> = seen.iter().copied().filter(|&level| level != baseline).collect();
    match () {
        _ if contrast => {}
        _ if levels.baseline != Some(baseline) || formula.refs_come_first => coded.insert(0, baseline),
        _ if formula.variables[variable].origin == Origin::Written => coded.push(baseline),
        _ => {}
    }
    coded.into_iter().map(|level| Multiplier::Level { level, baseline: contrast.then_some(baseline) }).collect()
}

impl Formula {
    /// Whether the `ref` of some category may have a column, whichever of the plain variables are categories too.
    pub(crate) fn may_code_a_ref(&self) -> bool {
        let contrasts = contrasts(self, &|variable| self.variables[variable].category.is_some());
        let mut uses = self.terms.iter().flatten().zip(contrasts.iter().flatten());
        uses.any(|(&variable, contrast)| !contrast && self.variables[variable].reference().is_some())
    }
}

/// For each term and each of its variables, whether a category there has a baseline. As in R, it
/// has one if an earlier term covers the rest of this one; and without an intercept, the first
/// category has none. In `i(...)`, one with a multiplier never has a baseline, and one with a `ref`
/// does not stand in for the intercept, since it lacks that level's column.
fn contrasts(formula: &Formula, is_category: &dyn Fn(usize) -> bool) -> Vec<Vec<bool>> {
    let mut lacks_intercept = !formula.intercept && !formula.absorbs();
    let of_term = |(index, term): (usize, &Vec<usize>)| {
        let has_baseline = |&variable: &usize| {
            let covers = |earlier: &Vec<usize>| term.iter().all(|other| *other == variable || earlier.contains(other));
            let own = &formula.variables[variable];
            let is_exempt = match own.origin {
                Origin::Indicators { multiplied } => multiplied || (lacks_intercept && own.reference().is_some()),
                _ => false,
            };
            is_category(variable)
                && !is_exempt
                && !std::mem::take(&mut lacks_intercept)
                && (term.len() == 1 || formula.terms[..index].iter().any(covers))
        };
        term.iter().map(has_baseline).collect()
    };
    formula.terms.iter().enumerate().map(of_term).collect()
}

/// The variables whose truth values each get a column in some term, as they do in R, and which are
/// therefore categories. `piece` gives a piece of each need.
pub(super) fn coded_truths<'a>(
    formula: &Formula,
    is_category: &dyn Fn(usize) -> bool,
    piece: &dyn Fn(usize) -> &'a ArrayRef,
) -> Vec<usize> {
    let holds_truth = |&need: &usize| *piece(need).data_type() == DataType::Boolean;
    let is_truth =
        |&variable: &usize| !is_category(variable) && formula.variables[variable].expression.is_truth(&holds_truth);
    let mut truths: Vec<usize> = (0..formula.variables.len()).filter(is_truth).collect();
    if !truths.is_empty() {
        let contrasts = contrasts(formula, &|variable| is_category(variable) || truths.contains(&variable));
        let uses = || formula.terms.iter().flatten().zip(contrasts.iter().flatten());
        truths.retain(|truth| uses().any(|(variable, contrast)| variable == truth && !contrast));
    }
    truths
}
