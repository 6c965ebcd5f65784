//! fixest's `i(period, treated, ref=5)`: a column for each level but the reference, times a number if one is given.

use std::ops::Range;

use super::{Variable, expression::Function, lexer::Parser, parser::Atom, resolver::Resolver};
use crate::base::error::Result;

const USAGE: &str = "expected i(column), i(column, number) or i(column, number, ref=level)";

/// How a variable came into the formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// On its own.
    Written,
    /// As the category in `i(...)`. If that is `multiplied`, the next variable is its multiplier.
    Indicators { multiplied: bool },
    /// As the number in `i(...)`. It is in each term that its category is in.
    Multiplier,
}

impl Origin {
    /// Whether the variable shows in the names of terms. A multiplier is in its category's name already.
    pub fn is_named(self) -> bool {
        self != Self::Multiplier
    }
}

/// A call of `i`.
#[derive(Clone, Debug)]
pub(super) struct Indicators {
    span: Range<usize>,
    pub category: Atom,
    pub multiplier: Option<Atom>,
}

impl Parser<'_> {
    /// What follows the `i(` at `start`.
    pub(super) fn indicators(&mut self, start: usize) -> Result<Indicators> {
        let depth = self.depth;
        let mut category = self.factor()?;
        if category.expression.unchanged().is_none_or(|name| name.pattern) {
            return Err(self.error_from(category.span.start, USAGE));
        }
        let (mut multiplier, mut reference) = (None, None);
        while self.eat(",") {
            let (at, word) = (self.start(), self.word());
            let is_keyword =
                self.rest()[word.len()..].trim_start().strip_prefix('=').is_some_and(|rest| !rest.starts_with('='));
            if reference.is_none() && (self.eat_before("ref", "=") || (multiplier.is_some() && !is_keyword)) {
                if self.eat_before("c", "(") {
                    return Err(self.error_from(at, "`ref` takes one level"));
                }
                reference = Some(self.level(&[',', ')'])?);
            } else if multiplier.is_none() && (!is_keyword || self.eat_before("var", "=")) {
                let (at, expression) = (self.start(), self.arithmetic(0)?);
                let columns = expression.columns();
                if columns.is_empty() || columns.iter().any(|name| name.pattern) {
                    return Err(self.error_from(at, USAGE));
                }
                multiplier = Some(Atom { span: at..self.at, expression, category: None, shortened: false });
            } else {
                return Err(self.error(USAGE));
            }
        }
        self.expect(")", USAGE)?;
        self.depth = depth;
        category.category = Some(reference.or(category.category.flatten()));
        Ok(Indicators { span: start..self.at, category, multiplier })
    }
}

impl Resolver<'_> {
    /// The term of a call: its category, and then any multiplier.
    pub(super) fn indicators(&mut self, call: &Indicators) -> Result<Vec<usize>> {
        let written = |atom: &Atom| self.text[atom.span.clone()].trim_end();
        let arguments: Vec<&str> = [&call.category].into_iter().chain(&call.multiplier).map(written).collect();
        let mut category = Variable {
            label: format!("i({})", arguments.join(", ")),
            origin: Origin::Indicators { multiplied: call.multiplier.is_some() },
            ..self.variable(&call.category, None)?
        };
        // The column's name alone does not say that the levels are multiplied.
        category.aliases.truncate(usize::from(call.multiplier.is_none()));
        category.aliases.push(self.text[call.span.clone()].to_owned());
        let mut own = vec![category];
        if let Some(atom) = &call.multiplier {
            let number = self.variable(atom, None)?.expression.unary(Function::Number);
            let label = format!("as.numeric({})", arguments[1]);
            own.push(Variable { origin: Origin::Multiplier, ..Variable::plain(&label, number) });
        }
        let is_same = |(known, new): (&Variable, &Variable)| {
            (&known.expression, &known.category, known.origin) == (&new.expression, &new.category, new.origin)
        };
        let known = self.variables.windows(own.len()).position(|known| known.iter().zip(&own).all(is_same));
        let (first, count) = (known.unwrap_or(self.variables.len()), own.len());
        self.variables.extend(own.into_iter().filter(|_| known.is_none()));
        Ok((first..first + count).collect())
    }
}
