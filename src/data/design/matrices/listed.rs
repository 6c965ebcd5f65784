//! The matrices of a plan, before and after they are read.

use std::sync::Arc;

use arrow_array::{Array, StringArray};

use super::LoadedMatrix;
use crate::{
    base::{
        error::{Result, refuse},
        message::opt,
        text::quote,
    },
    data::{
        design::{Plan, Roles},
        formula::{Expression, Formula, MatrixNames, Names},
    },
};

#[derive(Clone, Debug)]
pub(crate) struct PlannedMatrix {
    pub name: String,
    /// Whether its samples are matched to the data's rows by name, and not by position.
    pub by_id: bool,
    /// Whether it only holds the values of the data's column of its name.
    pub is_column: bool,
    pub variables: StringArray,
    /// Its values, once they have been read. A saved model has none.
    pub values: Option<Arc<LoadedMatrix>>,
}

impl PlannedMatrix {
    pub fn new<'a>(name: &str, by_id: bool, variables: impl IntoIterator<Item = &'a String>) -> Self {
        let variables = variables.into_iter().map(Some).collect();
        Self { name: name.to_owned(), by_id, is_column: false, variables, values: None }
    }

    pub fn take(&mut self, values: Arc<LoadedMatrix>) {
        (self.variables, self.values) = (values.variables.clone(), Some(values));
    }

    pub(in crate::data::design) fn names(&self) -> MatrixNames<'_> {
        (!self.is_column).then_some((&self.name, &self.variables))
    }
}

impl Roles {
    /// The column that names the samples, if a matrix needs one.
    pub(in crate::data::design) fn id_among(&self, names: &Names<'_>) -> Result<Option<usize>> {
        for (at, PlannedMatrix { name, .. }) in self.matrices.iter().enumerate().filter(|(_, own)| !own.is_column) {
            if self.matrices[..at].iter().any(|earlier| earlier.name == *name) {
                refuse!("{} names {} twice", opt("matrix"), quote(name));
            } else if names.all.iter().any(|column| column.trim() == name) {
                refuse!("{} is both a matrix and a column of the data; give the matrix another name", quote(name));
            }
        }
        match (&self.id, self.matrices.iter().any(|matrix| matrix.by_id)) {
            (None, false) => Ok(None),
            (Some(_), false) => refuse!("{} needs a {} that names its samples", opt("id"), opt("matrix")),
            (None, true) if names.all.is_empty() => refuse!("the data has no column to name a matrix's samples"),
            (None, true) => Ok(Some(0)),
            (Some(id), true) => names.find(id).map(Some).or_else(|why| refuse!("{}: {why}", opt("id"))),
        }
    }

    /// Refuses a matrix that a formula does not use.
    pub(in crate::data::design) fn require_matrices(&self, formula: &Formula) -> Result<()> {
        for (at, matrix) in self.matrices.iter().enumerate().filter(|(_, own)| !own.is_column) {
            let reads = |expression: &Expression<usize>| expression.matrix().is_some_and(|(own, _)| own == at);
            if formula.each.as_ref().is_none_or(|each| each.matrix != Some(at)) && !formula.expressions().any(reads) {
                refuse!("the formula does not use the matrix {}", quote(&matrix.name));
            }
        }
        Ok(())
    }
}

impl Plan {
    /// The array that holds a need's values, if the table's column is only a placeholder for it.
    pub fn stand_in(&self, need: usize) -> Option<&Arc<LoadedMatrix>> {
        let mut columns = self.roles.matrices.iter().filter(|matrix| matrix.is_column);
        columns.find(|matrix| matrix.name.trim() == self.names[need])?.values.as_ref()
    }

    /// Where the targets have just one transform of a matrix, as in `log2(genes + 1)`, names each after its variable.
    pub fn name_targets_by_variable(&mut self) {
        let read = || self.formula.targets.iter().filter_map(|target| target.expression.matrix());
        let Some((matrix, _)) = read().next() else { return };
        let variables = &self.roles.matrices[matrix].variables;
        if read().count() == variables.len() {
            for target in &mut self.formula.targets {
                if let Some((_, variable)) = target.expression.matrix() {
                    variables.value(variable).clone_into(&mut target.label);
                }
            }
        }
    }

    /// Whether each target that reads a matrix is named after its variable alone.
    pub fn names_targets_by_variable(&self) -> bool {
        let mut targets = self.formula.targets.iter();
        targets.all(|target| self.variable_in(&target.expression).is_none_or(|name| name == target.label))
    }

    /// The name of the matrix's variable that an expression reads, if it reads one.
    pub fn variable_in(&self, expression: &Expression<usize>) -> Option<&str> {
        expression.matrix().map(|(matrix, variable)| self.roles.matrices[matrix].variables.value(variable))
    }
}
