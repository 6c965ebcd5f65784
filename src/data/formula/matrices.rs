//! The matrices that a formula names. Each stands for all its variables.

use arrow_array::{Array, StringArray};

use super::{
    Expression, Variable,
    lexer::{Name, error_at},
    parser::Atom,
    resolver::{Resolver, Substitution},
};
use crate::base::error::Result;

/// A matrix's name, and its variables' names. One that has no name in formulas has `None`.
pub(crate) type MatrixNames<'a> = Option<(&'a str, &'a StringArray)>;

impl<'a> Resolver<'a> {
    pub(super) fn matrix(&self, name: &Name) -> Option<(usize, &'a StringArray)> {
        let is_named =
            |(at, own): (usize, &MatrixNames<'a>)| own.filter(|own| own.0 == name.text).map(|own| (at, own.1));
        self.matrices.iter().enumerate().find_map(is_named)
    }

    /// The matrix, if an atom is one's name and nothing more.
    pub(super) fn bare_matrix(&self, atom: &Atom) -> Option<(usize, &'a StringArray)> {
        match &atom.expression {
            Expression::Column(name) if name.span == atom.span => self.matrix(name),
            _ => None,
        }
    }

    /// An atom's variables, if it names a matrix.
    pub(super) fn of_matrix(&self, atom: &Atom) -> Result<Option<Vec<Variable>>> {
        let names = atom.expression.columns();
        let Some((matrix, variables)) = names.iter().find_map(|name| self.matrix(name)) else { return Ok(None) };
        let is_other = |name: &&&Name| name.pattern || self.matrix(name).is_some_and(|other| other.0 != matrix);
        if let Some(other) = names.iter().find(is_other) {
            return Err(error_at(
                self.text,
                other.span.clone(),
                "a term or target can have only one matrix or pattern",
            ));
        }
        let compares = |part: &Expression<Name>| matches!(part, Expression::Is(name, _) | Expression::Date(_, name) if self.matrix(name).is_some());
        if atom.category.is_some() || atom.expression.parts().any(compares) {
            return Err(error_at(self.text, atom.span.clone(), "a matrix holds numbers, not categories or dates"));
        }
        let is_bare = self.bare_matrix(atom).is_some();
        let variable = |at: usize| match is_bare {
            true => Ok(Variable::plain(variables.value(at), Expression::Matrix(matrix, at))),
            false => self.variable(atom, Some((Substitution::Variable(matrix, at), variables.value(at)))),
        };
        (0..variables.len()).map(variable).collect::<Result<_>>().map(Some)
    }
}
