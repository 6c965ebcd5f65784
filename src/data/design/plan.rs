//! Which columns a fit reads, and what for.

use std::collections::HashMap;

use arrow_array::ArrayRef;

use super::{Known, levels::Levels, values::is_category};
use crate::{
    base::{
        error::{Error, Result, refuse},
        text::quote,
    },
    data::{
        formula::{Expression, Formula, Names, Parsed, Variable},
        groups::{Groups, KeyColumn},
        input::{Input, Kind, Learning, Need, Role},
    },
};

/// The columns that a fit uses beside the formula's, and what it asks of them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Roles {
    pub by: Vec<String>,
    pub weights: Option<String>,
    pub cluster: Vec<String>,
    pub order: Option<String>,
    /// Whether there is a fit for each row, which results name by the order.
    pub windowed: bool,
    /// Whether lengths of time are measured along the order.
    pub timed: bool,
    /// What would depend on the file's order if two rows of a group had the same instant.
    pub spoilt_by_ties: Option<&'static str>,
    /// The terms that get tests of their own, whose names may hold levels.
    pub tested: Vec<String>,
    /// Whether the table's owner may write to its memory after the fit.
    pub guarded: bool,
    /// Whether the table is one part of a larger one, so that a level that is named may be absent.
    pub partial: bool,
}

impl Roles {
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.by.iter().chain(&self.weights).chain(&self.cluster).chain(&self.order).map(String::as_str)
    }
}

/// Everything here numbers columns by their place in `needs`.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub roles: Roles,
    pub needs: Vec<Need>,
    /// For each need.
    pub names: Vec<String>,
    pub kinds: Vec<Kind>,
    pub learning: Learning,
    pub formula: Formula,
    pub keys: Vec<usize>,
    pub weights: Option<usize>,
    pub clusters: Vec<usize>,
    pub order: Option<usize>,
}

impl Plan {
    pub fn new(formula: &Parsed<'_>, roles: &Roles, input: &Input) -> Result<Self> {
        let (names, mut needs) = (Names::new(&input.names), Needs::default());
        let mut find = |option: &str, wanted: &[String], role| {
            let mut found = Vec::new();
            for name in wanted {
                let column = names.find(name).map_err(|why| Error::Input(format!("--{option}: {why}")))?;
                if found.contains(&needs.index(column, role)) {
                    refuse!("--{option} names {} twice", quote(name));
                }
                found.push(needs.index(column, role));
            }
            Ok(found)
        };
        let keys = find("by", &roles.by, Role::Key)?;
        let weights = find("weights", roles.weights.as_slice(), Role::Value)?.pop();
        let clusters = find("cluster", &roles.cluster, Role::Label)?;
        let order = find("order", roles.order.as_slice(), Role::Order)?.pop();

        let mut formula = formula.resolve(&names, needs.list.iter().map(|need| need.column).chain(input.indexes()))?;
        for Variable { expression, category, .. } in formula.variables.iter_mut().chain(&mut formula.targets) {
            let role = if category.is_some() { Role::Label } else { Role::Value };
            *expression = expression.try_map(&mut |&column| Ok::<_, Error>(needs.index(column, role)))?;
        }
        Ok(Self { weights, clusters, order, ..needs.plan(roles, input, formula, keys)? })
    }

    /// The same keys and terms in new data, with the targets that it has. Each variable that has
    /// `levels` stays a category, whatever its new values look like.
    pub fn for_new_data(&self, levels: &[Option<Levels>], input: &Input) -> Result<Self> {
        let (names, mut needs) = (Names::new(&input.names), Needs::default());
        let mut find =
            |need: usize, role| Ok::<_, Error>(needs.index(names.find(&self.names[need]).map_err(Error::Input)?, role));
        let keys = self.keys.iter().map(|&key| find(key, Role::Key)).collect::<Result<_>>()?;
        let mut formula = self.formula.clone();
        for (variable, levels) in formula.variables.iter_mut().zip(levels) {
            let role = if levels.is_some() { Role::Label } else { Role::Value };
            variable.expression = variable.expression.try_map(&mut |&need| find(need, role))?;
        }
        for Variable { expression, .. } in &mut formula.targets {
            let present = expression.columns().iter().all(|&&need| names.has(&self.names[need]));
            *expression = if present {
                expression.try_map(&mut |&need| find(need, Role::Value))?
            } else {
                Expression::Number(f64::NAN)
            };
        }
        // Under `y ~ 1`, only the number of rows matters.
        if needs.list.is_empty() && !input.names.is_empty() {
            needs.index(0, Role::Key);
        }
        needs.plan(&Roles { guarded: false, ..self.roles.clone() }, input, formula, keys)
    }

    /// Groups rows by the keys among `columns`, which it takes.
    pub fn groups(&self, columns: &mut [Vec<ArrayRef>], starts: Vec<usize>, known: &Known) -> Result<Groups> {
        let key = |&need: &usize| KeyColumn {
            name: &self.names[need],
            pieces: std::mem::take(&mut columns[need]),
            collation: known.collation(self, need),
        };
        Groups::new(self.keys.iter().map(key).collect(), starts)
    }

    /// The needs that are categories, going by a piece of each.
    pub fn categories<'a>(&'a self, columns: &'a [ArrayRef]) -> impl Iterator<Item = usize> + 'a {
        self.formula.variables.iter().filter_map(|variable| match variable.expression {
            Expression::Column(need) => is_category(variable, &columns[need]).then_some(need),
            _ => None,
        })
    }

    /// The levels of a variable that are named: its baseline, and those in tested terms such as `arm[b vs a]`.
    pub fn named_levels(&self, variable: &Variable) -> Vec<String> {
        let in_term = |term: &String| {
            let (_, rest) = term.split_once(&format!("{}[", variable.label))?;
            let inside = rest.split_once("]:").map_or(rest.strip_suffix(']'), |(inside, _)| Some(inside))?;
            Some(inside.splitn(2, " vs ").map(str::to_owned).collect::<Vec<_>>())
        };
        variable
            .category
            .iter()
            .flatten()
            .cloned()
            .chain(self.roles.tested.iter().filter_map(in_term).flatten())
            .collect()
    }

    /// Each need's name and role.
    pub fn uses(&self) -> Vec<(&str, Role)> {
        self.names.iter().zip(&self.needs).map(|(name, need)| (name.as_str(), need.role)).collect()
    }

    pub fn name_list(&self) -> Vec<&str> {
        self.names.iter().map(String::as_str).collect()
    }
}

#[derive(Default)]
struct Needs {
    list: Vec<Need>,
    indices: HashMap<Need, usize>,
}

impl Needs {
    fn index(&mut self, column: usize, role: Role) -> usize {
        *self.indices.entry(Need { column, role }).or_insert_with_key(|need| {
            self.list.push(*need);
            self.list.len() - 1
        })
    }

    fn plan(self, roles: &Roles, input: &Input, formula: Formula, keys: Vec<usize>) -> Result<Plan> {
        if self.list.is_empty() {
            refuse!("the formula uses no column");
        }
        Ok(Plan {
            roles: roles.clone(),
            names: self.list.iter().map(|need| input.names[need.column].trim().to_owned()).collect(),
            kinds: self.list.iter().map(|need| input.kind(need.column)).collect(),
            learning: input.learning.clone(),
            needs: self.list,
            formula,
            keys,
            weights: None,
            clusters: Vec::new(),
            order: None,
        })
    }
}
