//! The forms that a binomial's target takes beside a number: a category with two levels, and `cbind`.

use std::collections::{BTreeMap, BTreeSet};

use arrow_array::ArrayRef;

use super::{KnownLabels, Plan, Roles, about, levels::CodedLabels, plan::is_category};
use crate::{
    base::{
        error::{Result, refuse},
        message::choice,
        text::quote,
    },
    data::{
        formula::{Expression, Operator, Variable},
        labels::Collation,
    },
};

/// By the name of a target's column, its levels: the failure and, unless it has only one, the success.
pub(crate) type Outcomes = BTreeMap<String, Vec<String>>;

impl Roles {
    pub(super) fn is_binomial(&self) -> bool {
        self.family.is_some_and(|family| family.is_binomial())
    }

    /// If a target is a column whose outcomes are known, makes it 1 for the success, 0 for the failure, and missing
    /// for any other label. `name` gives a column's name.
    pub(super) fn spell_out<'a>(&self, target: &mut Expression<usize>, name: impl Fn(usize) -> &'a str) {
        if let Expression::Column(column) = *target
            && let Some(levels) = self.outcomes.get(name(column).trim())
        {
            let is = |level: usize| {
                levels.get(level).map_or(Expression::Number(0.0), |own| Expression::Is(column, own.clone()))
            };
            *target = is(1).binary(Operator::Divide, is(0).binary(Operator::Add, is(1)));
        }
    }
}

impl Plan {
    /// The needs that are a binomial's targets just as they stand.
    pub fn plain_targets(&self) -> impl Iterator<Item = (usize, &Variable)> {
        let targets = self.formula.targets.iter().filter(|_| self.roles.is_binomial());
        targets.filter_map(
            |target| if let Expression::Column(need) = target.expression { Some((need, target)) } else { None },
        )
    }

    /// The [plain targets](Self::plain_targets) that hold labels, judged from one piece of each need.
    pub(super) fn labelled_targets<'a>(&self, piece: impl Fn(usize) -> &'a ArrayRef) -> BTreeSet<usize> {
        self.plain_targets().filter(|(need, target)| is_category(target, piece(*need))).map(|(need, _)| need).collect()
    }

    /// Each target's trials, if any is `cbind(successes, failures)`.
    pub(super) fn trials(&self) -> Vec<Variable> {
        let of_target = |target: &Variable| match &target.expression {
            Expression::Binary(Operator::Proportion, successes, failures) => {
                Expression::Binary(Operator::Trials, successes.clone(), failures.clone())
            }
            _ => Expression::Number(1.0),
        };
        let all = self.formula.targets.iter().map(|target| Variable::plain("", of_target(target)));
        if self.formula.targets.iter().any(is_cbind) { all.collect() } else { Vec::new() }
    }

    pub(super) fn check_targets(&self) -> Result<()> {
        match self.formula.targets.iter().find(|target| is_cbind(target) || target.category.is_some()) {
            _ if self.roles.is_binomial() => Ok(()),
            Some(target) if !is_cbind(target) => {
                refuse!(
                    "a target must be a number, not a category such as {}, except for {}",
                    quote(&target.label),
                    choice("family", "binomial")
                )
            }
            Some(target) => refuse!(
                "{} is successes and failures, and needs {}; several targets are joined by `+`",
                quote(&target.label),
                choice("family", "binomial")
            ),
            None => Ok(()),
        }
    }
}

fn is_cbind(target: &Variable) -> bool {
    matches!(target.expression, Expression::Binary(Operator::Proportion, ..))
}

/// The levels of a target that has these pieces.
pub(crate) fn outcomes_of(name: &str, pieces: &[ArrayRef], collation: Collation) -> Result<Vec<String>> {
    levels(name, &CodedLabels::new(pieces, 0, collation).map_err(about(name))?)
}

fn levels(name: &str, named: &CodedLabels) -> Result<Vec<String>> {
    let levels = named.labels.names()?;
    if levels.len() > 2 {
        refuse!(
            "column {}: a binomial's target has two levels, but this has more, such as {}, {} and {}; to count one as the success, write {}",
            quote(name),
            quote(&levels[0]),
            quote(&levels[1]),
            quote(&levels[2]),
            quote(&format!("I({name} == {:?})", levels[1]))
        );
    }
    Ok(levels)
}

impl KnownLabels {
    /// A target's pieces as the codes 0 and 1 among the whole table's levels, and those levels.
    pub(super) fn code_outcomes(
        &self,
        plan: &Plan,
        need: usize,
        pieces: &[ArrayRef],
    ) -> Result<(CodedLabels, Vec<String>)> {
        let (all, name) = (self.with_distinct(plan, need, pieces)?, &plan.names[need]);
        let named = CodedLabels::new(&all, pieces.len(), self.collation(plan, need)).map_err(about(name))?;
        levels(name, &named).map(|levels| (named, levels))
    }

    /// The levels of the categorical targets over the whole table.
    pub fn outcomes(&self, plan: &Plan) -> Result<Outcomes> {
        let known = plan.plain_targets().filter(|(need, _)| self.distinct(*need).is_some());
        let found = known.map(|(need, _)| Ok((plan.names[need].clone(), self.code_outcomes(plan, need, &[])?.1)));
        plan.roles.outcomes.clone().into_iter().map(Ok).chain(found).collect()
    }
}
