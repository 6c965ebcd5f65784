//! R's formula language: targets, terms, transforms, categories and interactions.

mod arithmetic;
mod bars;
mod curve;
mod each;
mod expression;
mod indicators;
mod lexer;
mod matrices;
mod names;
mod parser;
mod random;
mod resolver;

use std::collections::HashSet;

pub(crate) use arithmetic::{MAX_DEGREE, is_function};
pub(crate) use bars::Instrumenting;
pub(crate) use curve::ParsedCurve;
pub(crate) use each::Each;
pub(crate) use expression::{Expansion, Expression, Function, Lag, Leaf, Operator};
pub(crate) use indicators::Origin;
pub(crate) use lexer::is_name_part;
pub(crate) use matrices::MatrixNames;
pub(crate) use names::{Names, loose};
use parser::Syntax;
pub(crate) use parser::parse_equalities;
pub(crate) use random::RandomPart;
use resolver::Resolver;

use crate::base::error::{Error, Result};

/// The most targets in one formula.
pub const MAX_TARGETS: usize = 1_000_000;

/// A formula that has been parsed, but whose columns have not been looked up.
pub(crate) struct Parsed<'a> {
    text: &'a str,
    syntax: Syntax,
}

/// A column, a transform of columns or a category, with the name that it has in the results.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Variable {
    pub label: String,
    pub expression: Expression<usize>,
    /// For `C(...)`: the baseline, if one is given.
    pub category: Option<Option<String>>,
    pub origin: Origin,
    /// What else a hypothesis may call a category: its column's name, and the call as it was written.
    pub aliases: Vec<String>,
}

/// A formula over a table's columns.
#[derive(Clone, Debug)]
pub(crate) struct Formula {
    pub targets: Vec<Variable>,
    pub variables: Vec<Variable>,
    /// Each term's variables, in rising order. As in R, terms with fewer come first.
    pub terms: Vec<Vec<usize>>,
    pub intercept: bool,
    /// The sum of the terms whose coefficient is 1.
    pub offset: Option<Expression<usize>>,
    /// The columns that the patterns on the right match, also those taken away. They keep the table's numbers.
    pub matched: Vec<usize>,
    /// The candidates, if this is a scan.
    pub each: Option<Each>,
    /// The columns that each absorbed effect combines; with any, there is no intercept. In a mixed model they are those of
    /// each random term's factor instead.
    pub effects: Vec<Vec<usize>>,
    pub random: Vec<RandomPart>,
    pub instrumenting: Option<Instrumenting>,
    /// For a curve, what it reads from the table. Its variables and terms then only name its parameters.
    pub curve_inputs: Option<Vec<Variable>>,
    /// Whether the column of a category's `ref` comes before its others, as in version 1 of saved models.
    pub refs_come_first: bool,
}

impl<'a> Parsed<'a> {
    /// With `parameters`, or with a self-starting model, it is a curve.
    pub fn new(text: &'a str, parameters: &[String]) -> Result<Self> {
        let is_linear = parameters.is_empty() && !curve::is_self_starting(text);
        let advise = |error| if is_linear { curve::with_advice(error, text, None) } else { error };
        Ok(Self { text, syntax: parser::parse(text, parameters).map_err(advise)? })
    }

    /// The right side of a curve alone.
    pub fn arithmetic(text: &str, parameters: &[String]) -> Result<ParsedCurve> {
        lexer::Parser::new(text).curve(parameters)
    }

    pub fn curve(&self) -> Option<&ParsedCurve> {
        self.syntax.curve.as_ref()
    }

    pub fn is_scan(&self) -> bool {
        self.syntax.listing.is_some()
    }

    pub fn has_effects(&self) -> bool {
        !self.syntax.bars.effects.is_empty()
    }

    pub fn is_mixed(&self) -> bool {
        self.syntax.has_random
    }

    pub fn has_instruments(&self) -> bool {
        self.syntax.bars.stages.is_some()
    }

    /// The columns that it names explicitly, and not by a pattern or `.`.
    pub fn mentioned(&self) -> impl Iterator<Item = &str> {
        let atoms = self.syntax.targets.iter().chain(self.syntax.terms.atoms(true)).chain(self.syntax.bars.atoms(true));
        let atoms = atoms.chain(self.syntax.listing.iter().flat_map(each::CandidateList::atoms));
        atoms.flat_map(|atom| atom.expression.columns()).filter(|name| !name.pattern).map(|name| name.text.as_str())
    }

    /// Finds its columns. Patterns and `.` pass over those in `used`.
    pub fn resolve(
        &self,
        names: &Names<'_>,
        matrices: &[MatrixNames<'_>],
        used: impl IntoIterator<Item = usize>,
    ) -> Result<Formula> {
        let used: HashSet<usize> = used.into_iter().collect();
        let resolver = || Resolver::new(self.text, names, matrices, used.clone());
        let Some(curve) = self.curve() else {
            let advise = |error| {
                if matrices.iter().flatten().any(|matrix| self.right_side().contains(matrix.0)) {
                    error
                } else {
                    curve::with_advice(error, self.text, Some(names))
                }
            };
            return resolver().formula(&self.syntax).map_err(advise);
        };
        curve.check_names(&resolver(), names)?;
        curve.complete(resolver().formula(&self.syntax)?, &resolver())
    }

    fn right_side(&self) -> &str {
        self.text.split_once('~').map_or("", |(_, right)| right)
    }
}

/// An option's value that is a column's name or, failing that, arithmetic.
pub(crate) fn column_or_arithmetic(text: &str, names: &Names<'_>) -> Result<Expression<usize>> {
    if names.has(text) || text.chars().all(|c| is_name_part(c) || c.is_whitespace()) {
        return names.find(text).map(Expression::Column).map_err(Error::Input);
    }
    Ok(Resolver::new(text, names, &[], HashSet::new()).variable(&parser::parse_arithmetic(text)?, None)?.expression)
}

impl Variable {
    pub fn plain(label: &str, expression: Expression<usize>) -> Self {
        Self { label: label.to_owned(), expression, category: None, origin: Origin::Written, aliases: Vec::new() }
    }

    /// The level that the formula gives as its `ref`.
    pub fn reference(&self) -> Option<&str> {
        self.category.as_ref()?.as_deref()
    }
}

impl Formula {
    /// The expressions of the variables, the offset, the targets, and any candidates or a curve's inputs.
    pub fn expressions(&self) -> impl Iterator<Item = &Expression<usize>> {
        let [variables, targets] = [&self.variables, &self.targets].map(|all| all.iter().map(|own| &own.expression));
        let members = self
            .each
            .iter()
            .flat_map(|each| &each.members)
            .chain(self.curve_inputs.iter().flatten())
            .map(|own| &own.expression);
        variables.chain(&self.offset).chain(targets).chain(members)
    }

    pub fn expressions_mut(&mut self) -> impl Iterator<Item = &mut Expression<usize>> {
        let [variables, targets] =
            [&mut self.variables, &mut self.targets].map(|all| all.iter_mut().map(|own| &mut own.expression));
        let members = self
            .each
            .iter_mut()
            .flat_map(|each| &mut each.members)
            .chain(self.curve_inputs.iter_mut().flatten())
            .map(|own| &mut own.expression);
        variables.chain(&mut self.offset).chain(targets).chain(members)
    }

    /// A term as it is written.
    pub fn label_of(&self, term: usize) -> String {
        let named =
            self.terms[term].iter().map(|&variable| &self.variables[variable]).filter(|own| own.origin.is_named());
        named.map(|own| own.label.as_str()).collect::<Vec<_>>().join(":")
    }

    pub fn term_labels(&self) -> Vec<String> {
        (0..self.terms.len()).map(|term| self.label_of(term)).collect()
    }

    pub fn target_labels(&self) -> Vec<&str> {
        self.targets.iter().map(|target| target.label.as_str()).collect()
    }

    /// Whether it has absorbed effects.
    pub fn absorbs(&self) -> bool {
        !self.effects.is_empty() && self.random.is_empty()
    }

    /// Whether it has absorbed effects or instruments.
    pub fn has_effects_or_instruments(&self) -> bool {
        self.absorbs() || self.instrumenting.is_some()
    }

    /// Whether a variable serves only in instruments, so that fitted values do not need it.
    pub fn is_instrument(&self, variable: usize) -> bool {
        self.instrumenting.is_some() && !self.terms.iter().any(|term| term.contains(&variable))
    }

    /// The number of a term's columns, with one for a category.
    pub fn width_of(&self, term: &[usize]) -> usize {
        let own = |&variable: &usize| self.variables[variable].expression.numbered_columns().unwrap_or(1);
        term.iter().map(own).fold(1, usize::saturating_mul)
    }

    /// The number of columns of all terms, with one for each category.
    pub fn width(&self) -> usize {
        self.terms.iter().map(|term| self.width_of(term)).fold(0, usize::saturating_add)
    }

    fn without_unused_variables(mut self) -> Self {
        let staged =
            self.instrumenting.iter_mut().flat_map(|own| own.instrumented.iter_mut().chain(&mut own.instruments));
        let random = self.random.iter_mut().flat_map(|own| &mut own.terms);
        let mentions: Vec<&mut usize> = self.terms.iter_mut().chain(staged).chain(random).flatten().collect();
        let mut used: Vec<usize> = mentions.iter().map(|variable| **variable).collect();
        used.sort_unstable();
        used.dedup();
        for variable in mentions {
            *variable = used.partition_point(|earlier| earlier < variable);
        }
        self.variables = used.iter().map(|&variable| self.variables[variable].clone()).collect();
        self.each =
            self.each.and_then(|each| Some(Each { variable: used.binary_search(&each.variable).ok()?, ..each }));
        self
    }
}
