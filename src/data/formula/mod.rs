//! R's formula language: targets, terms, transforms, categories and interactions.

mod expression;
mod names;
mod parser;

use std::collections::HashSet;

pub(crate) use expression::{Expression, Operator};
pub(crate) use names::{Names, loose};
use parser::{Atom, Name, Node, Syntax, error_at};

use crate::{
    base::{
        error::{Error, Result, refuse},
        text::quote,
    },
    numeric::batch::MAX_TERMS,
};

/// The most targets in one formula.
pub const MAX_TARGETS: usize = 1_000_000;

/// A formula that has parsed, but has not yet met the data.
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
}

/// A formula over a table's columns.
#[derive(Clone, Debug)]
pub(crate) struct Formula {
    pub targets: Vec<Variable>,
    pub variables: Vec<Variable>,
    /// Each term's variables, in rising order. As in R, terms with fewer come first.
    pub terms: Vec<Vec<usize>>,
    pub intercept: bool,
}

impl<'a> Parsed<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        Ok(Self { text, syntax: parser::parse(text)? })
    }

    fn names(&self) -> Vec<&Name> {
        let mut factors: Vec<&Atom> = self.syntax.targets.iter().collect();
        let mut nodes = vec![&self.syntax.terms];
        while let Some(node) = nodes.pop() {
            match node {
                Node::Atom(factor) => factors.push(factor),
                Node::Sum(parts) => nodes.extend(parts.iter().map(|(_, part)| part)),
                Node::Cross(parts) | Node::Interaction(parts) => nodes.extend(parts),
                Node::Intercept(_) | Node::Dot => {}
            }
        }
        factors.into_iter().flat_map(|factor| factor.expression.columns()).collect()
    }

    /// The columns that it names outright.
    pub fn mentioned(&self) -> impl Iterator<Item = &str> {
        self.names().into_iter().filter(|name| !name.pattern).map(|name| name.text.as_str())
    }

    /// Finds its columns. Patterns and `.` pass over those that it names, and those in `used`.
    pub fn resolve(&self, names: &Names<'_>, used: impl IntoIterator<Item = usize>) -> Result<Formula> {
        let mut resolver = Resolver {
            text: self.text,
            names,
            used: used.into_iter().collect(),
            formula: Formula { targets: Vec::new(), variables: Vec::new(), terms: Vec::new(), intercept: true },
        };
        let mut named: Vec<&Name> = self.names().into_iter().filter(|name| !name.pattern).collect();
        named.sort_by_key(|name| name.span.start);
        for name in named {
            let column = resolver.find(name)?;
            resolver.used.insert(column);
        }
        let mut targets = Vec::new();
        for factor in &self.syntax.targets {
            targets.extend(resolver.targets(factor)?);
        }
        resolver.used.extend(targets.iter().flat_map(|target| target.expression.columns()));
        let mut labels = HashSet::new();
        targets.retain(|target| labels.insert(target.label.clone()));
        if targets.len() > MAX_TARGETS {
            refuse!("the formula has {} targets, and the limit is {MAX_TARGETS}", targets.len());
        }
        let mut terms = resolver.terms(&self.syntax.terms, true)?;
        terms.sort_by_key(Vec::len);
        if terms.is_empty() && !resolver.formula.intercept {
            refuse!("the formula has no terms and no intercept");
        }
        Ok(Formula { targets, terms, ..resolver.formula }.without_unused_variables())
    }
}

impl Formula {
    fn without_unused_variables(mut self) -> Self {
        let mut used: Vec<usize> = self.terms.concat();
        used.sort_unstable();
        used.dedup();
        for variable in self.terms.iter_mut().flatten() {
            *variable = used.partition_point(|earlier| earlier < variable);
        }
        self.variables = used.iter().map(|&variable| self.variables[variable].clone()).collect();
        self
    }
}

struct Resolver<'a> {
    text: &'a str,
    names: &'a Names<'a>,
    used: HashSet<usize>,
    formula: Formula,
}

impl Resolver<'_> {
    fn find(&self, name: &Name) -> Result<usize> {
        self.names.find(&name.text).map_err(|why| error_at(self.text, name.span.clone(), why))
    }

    /// The columns that a pattern or `.` may take. One without a name is a row index, and is not among them.
    fn unused(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<(usize, &str)>> {
        let all = self.names.all.iter().enumerate();
        let unused =
            all.filter(|(column, name)| !self.used.contains(column) && !name.trim().is_empty() && wanted(name.trim()));
        unused.map(|(_, name)| Ok((self.names.find(name).map_err(Error::Input)?, name.trim()))).collect()
    }

    /// A factor as a variable, with any pattern in it standing for `matched`.
    fn variable(&self, factor: &Atom, matched: Option<(&Name, usize, &str)>) -> Result<Variable> {
        let written = &self.text[factor.span.clone()];
        let label = match (&factor.expression, matched) {
            (_, Some((pattern, _, name))) => written.replacen(&pattern.text, name, 1),
            (Expression::Column(name), _) if factor.category.is_some() => format!("C({})", name.text),
            (Expression::Column(name), _) if name.span == factor.span => name.text.clone(),
            _ => written.to_owned(),
        };
        let expression = factor.expression.try_map(&mut |name| match matched {
            Some((pattern, column, _)) if pattern == name => Ok(column),
            _ => self.find(name),
        })?;
        Ok(Variable { label, expression, category: factor.category.clone() })
    }

    fn targets(&self, factor: &Atom) -> Result<Vec<Variable>> {
        let Some(name) = factor.expression.columns().into_iter().find(|name| name.pattern) else {
            return Ok(vec![self.variable(factor, None)?]);
        };
        let error = |why: &str| error_at(self.text, name.span.clone(), why);
        let pattern = glob::Pattern::new(&name.text).map_err(|problem| error(problem.msg))?;
        let mut matches = self.unused(|name| pattern.matches(name))?;
        if matches.is_empty() {
            let any_case = glob::MatchOptions { case_sensitive: false, ..glob::MatchOptions::new() };
            matches = self.unused(|name| pattern.matches_with(name, any_case))?;
        }
        if matches.is_empty() {
            return Err(error(&format!("no unused column matches {}", quote(&name.text))));
        }
        matches.into_iter().map(|(column, matched)| self.variable(factor, Some((name, column, matched)))).collect()
    }

    fn intern(&mut self, variable: Variable) -> Vec<usize> {
        let known = &mut self.formula.variables;
        let same =
            |other: &Variable| (&other.expression, &other.category) == (&variable.expression, &variable.category);
        vec![known.iter().position(same).unwrap_or_else(|| {
            known.push(variable);
            known.len() - 1
        })]
    }

    /// The terms of a node, which is `added` to the model or taken from it.
    fn terms(&mut self, node: &Node, added: bool) -> Result<Vec<Vec<usize>>> {
        let mut terms = Terms::default();
        match node {
            Node::Intercept(one) => self.formula.intercept = *one == added,
            Node::Atom(factor) => terms.add(self.intern(self.variable(factor, None)?))?,
            Node::Dot => {
                let plain = |(column, name): (usize, &str)| Variable {
                    label: name.to_owned(),
                    expression: Expression::Column(column),
                    category: None,
                };
                for variable in self.unused(|_| true)?.into_iter().map(plain).collect::<Vec<_>>() {
                    terms.add(self.intern(variable))?;
                }
            }
            Node::Sum(parts) => {
                for (plus, part) in parts {
                    for term in self.terms(part, *plus == added)? {
                        if *plus { terms.add(term)? } else { terms.0.retain(|kept| *kept != term) }
                    }
                }
            }
            Node::Cross(parts) | Node::Interaction(parts) => {
                terms.0 = self.terms(&parts[0], added)?;
                for part in &parts[1..] {
                    let (left, right) = (std::mem::take(&mut terms.0), self.terms(part, added)?);
                    if let Node::Cross(_) = node {
                        left.iter().chain(&right).try_for_each(|term| terms.add(term.clone()))?;
                    }
                    for left in &left {
                        right.iter().try_for_each(|right| terms.add([&left[..], right].concat()))?;
                    }
                }
            }
        }
        Ok(terms.0)
    }
}

/// Distinct terms in the order of their first mention.
#[derive(Default)]
struct Terms(Vec<Vec<usize>>);

impl Terms {
    fn add(&mut self, mut term: Vec<usize>) -> Result<()> {
        term.sort_unstable();
        term.dedup();
        if !self.0.contains(&term) {
            if self.0.len() == MAX_TERMS {
                refuse!("the formula has more than {MAX_TERMS} terms, which is the limit");
            }
            self.0.push(term);
        }
        Ok(())
    }
}
