//! A design's columns as the numeric core reads them: made on demand, a few rows at a time.

use std::ops::Range;

use super::{
    coding::{Coding, Multiplier},
    values::Values,
};
use crate::{
    data::formula::{Expression, Formula, Operator, Variable},
    numeric::batch::{Source, TEXT_EPSILON},
};

/// Expressions over all groups' rows, as they are or as targets.
pub(super) struct Plain<'a> {
    pub values: &'a Values,
    pub variables: &'a [Variable],
    pub targets: bool,
}

impl Source for Plain<'_> {
    fn width(&self) -> usize {
        self.variables.len()
    }

    fn rows(&self, _: usize) -> usize {
        self.values.groups.rows()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        if self.targets {
            return self.values.read_targets(&self.variables[columns], rows, out);
        }
        for (variable, out) in self.variables[columns].iter().zip(out.chunks_exact_mut(rows.len())) {
            self.values.read(&variable.expression, rows.clone(), out);
        }
    }

    fn borrow(&self, column: usize, rows: Range<usize>) -> Option<&[f64]> {
        match self.targets {
            true => self.values.borrow_target(&self.variables[column], rows),
            false => self.values.borrow(&self.variables[column].expression, rows),
        }
    }

    fn epsilon(&self, column: usize) -> f64 {
        match self.targets {
            true => self.values.target_epsilon(&self.variables[column]),
            false => self.values.epsilon(&self.variables[column].expression),
        }
    }
}

/// The term columns of one layout, over all groups' rows.
#[derive(Clone, Copy)]
pub(crate) struct CodedTerms<'a> {
    pub(super) coding: &'a Coding,
    pub(super) formula: &'a Formula,
    pub(super) values: &'a Values,
    pub(super) columns: &'a [usize],
}

impl<'a> CodedTerms<'a> {
    fn parts(self, column: usize) -> impl Iterator<Item = (usize, Multiplier)> + 'a {
        self.coding.columns[self.columns[column]].parts(self.formula)
    }

    fn expression(self, variable: usize) -> &'a Expression<usize> {
        &self.formula.variables[variable].expression
    }

    /// The column's expression, if it is that expression's first column and nothing more.
    fn plain(self, column: usize) -> Option<&'a Expression<usize>> {
        let mut parts = self.parts(column);
        match (parts.next(), parts.next()) {
            (Some((variable, Multiplier::Number | Multiplier::Numbered(0))), None) => Some(self.expression(variable)),
            _ => None,
        }
    }
}

impl Source for CodedTerms<'_> {
    fn width(&self) -> usize {
        self.columns.len()
    }

    fn rows(&self, _: usize) -> usize {
        self.values.groups.rows()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        // A category feeds many columns, and is read once.
        let mut known: Vec<(usize, Vec<f64>)> = Vec::new();
        let (mut next, length) = (columns.start, rows.len());
        while next < columns.end {
            let (column, plain) = (next, self.plain(next));
            next = columns.end.min(column + plain.and_then(Expression::numbered_columns).unwrap_or(1));
            let out = &mut out[(column - columns.start) * length..(next - columns.start) * length];
            if let Some(expression) = plain {
                self.values.read(expression, rows.clone(), out);
                continue;
            }
            out.fill(1.0);
            for (variable, factor) in self.parts(column) {
                let at = known.iter().position(|(known, _)| *known == variable).unwrap_or_else(|| {
                    let mut values = vec![0.0; length * self.expression(variable).numbered_columns().unwrap_or(1)];
                    self.values.read(self.expression(variable), rows.clone(), &mut values);
                    known.push((variable, values));
                    known.len() - 1
                });
                match factor {
                    Multiplier::Number => Operator::Multiply.apply(out, &known[at].1),
                    Multiplier::Numbered(own) => Operator::Multiply.apply(out, &known[at].1[own as usize * length..]),
                    Multiplier::Unseen => out.fill(0.0),
                    Multiplier::Level { level, .. } => {
                        let level = f64::from(level);
                        out.iter_mut().zip(&known[at].1).for_each(|(out, &code)| *out *= f64::from(code == level));
                    }
                }
            }
        }
    }

    fn borrow(&self, column: usize, rows: Range<usize>) -> Option<&[f64]> {
        self.values.borrow(self.plain(column)?, rows)
    }

    fn epsilon(&self, column: usize) -> f64 {
        let epsilons = self.parts(column).map(|(variable, _)| self.values.epsilon(self.expression(variable)));
        epsilons.fold(TEXT_EPSILON, f64::max)
    }
}
