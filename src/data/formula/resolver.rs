//! From a formula's syntax to variables and terms over a table's columns.

use std::collections::HashSet;

use super::{
    Each, Expression, Formula, MAX_TARGETS, MatrixNames, Names, Operator, Origin, RandomPart, Variable,
    lexer::{Name, error_at},
    parser::{Atom, Join, Syntax, TermSyntax},
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        text::quote,
    },
    numeric::batch::MAX_TERMS,
};

/// A limit on the products of terms that are formed while a formula is expanded. Only a formula full of duplicates
/// comes near it.
const MAX_PRODUCTS: usize = 100 * MAX_TERMS;

/// What a pattern or a matrix's name stands for.
#[derive(Clone, Copy)]
pub(super) enum Substitution {
    Column(usize),
    Variable(usize, usize),
}

pub(super) struct Resolver<'a> {
    pub text: &'a str,
    names: &'a Names<'a>,
    pub matrices: &'a [MatrixNames<'a>],
    /// The columns that `.` and patterns skip: the targets, those that options name, and any index.
    reserved: HashSet<usize>,
    /// The reserved columns, and all that the formula names.
    used: HashSet<usize>,
    pub variables: Vec<Variable>,
    offsets: Vec<Expression<usize>>,
    pub intercept: bool,
    /// The random terms so far, each after the columns of its factor.
    pub random: Vec<(Vec<usize>, RandomPart)>,
    products: usize,
    /// The name of `each(...)` and, once a term has it, its variable.
    each: (&'a str, Option<usize>),
}

impl<'a> Resolver<'a> {
    pub fn new(text: &'a str, names: &'a Names<'a>, matrices: &'a [MatrixNames<'a>], reserved: HashSet<usize>) -> Self {
        Self {
            text,
            names,
            matrices,
            used: reserved.clone(),
            reserved,
            variables: Vec::new(),
            offsets: Vec::new(),
            intercept: true,
            random: Vec::new(),
            products: 0,
            each: ("", None),
        }
    }

    pub fn formula(mut self, syntax: &Syntax) -> Result<Formula> {
        for atom in &syntax.targets {
            self.reserved.extend(self.named(atom)?);
        }
        self.used.clone_from(&self.reserved);
        // The columns of a subtracted product still belong to `.`, as in `.^2 - a:b`.
        for atom in syntax.terms.atoms(false).into_iter().chain(syntax.bars.atoms(false)) {
            self.used.extend(self.named(atom)?);
        }
        // Patterns on the right take their columns before those on the left, which are usually broader.
        let (mut passed, mut matched) = (self.used.clone(), Vec::new());
        for atom in syntax.terms.atoms(true).into_iter().chain(syntax.bars.atoms(true)) {
            passed.extend(self.named(atom)?);
            let matches = self.matches(atom, &self.reserved)?.unwrap_or_default();
            matched.extend(matches.iter().map(|(column, _)| *column));
        }
        passed.extend(&matched);
        // Patterns in `each(...)` also come first, but its `.` gets only the columns that are not targets.
        let mut scanned = syntax.listing.as_ref().map(|listing| self.members(listing, &passed, false)).transpose()?;
        let mut taken = passed.clone();
        taken.extend(scanned.iter().flat_map(|(_, touched)| touched));
        let mut targets = Vec::new();
        for atom in &syntax.targets {
            targets.extend(self.expand(atom, &taken)?);
        }
        if let Some(listing) = &syntax.listing {
            if listing.has_dot() {
                passed.extend(targets.iter().flat_map(|target| target.expression.columns()));
                scanned = Some(self.members(listing, &passed, true)?);
            }
            self.each.0 = &self.text[listing.span.clone()];
        }
        let (members, touched) = scanned.unwrap_or_default();
        self.used.extend(&touched);
        matched.extend(touched);
        self.used.extend(targets.iter().flat_map(|target| target.expression.columns()));
        let mut labels = HashSet::new();
        // Two rows of a matrix are two variables, whatever their names.
        targets.retain(|target| {
            syntax.targets.len() == 1 || labels.insert((target.label.clone(), target.expression.matrix()))
        });
        if targets.len() > MAX_TARGETS {
            refuse!("the formula has {} targets, and the limit is {MAX_TARGETS}", targets.len());
        }
        let effects = self.effects(&syntax.bars)?;
        self.reserved.extend(effects.iter().flatten());
        let mut terms = self.terms(&syntax.terms, true, true)?;
        let instrumenting = self.instrumenting(&syntax.bars, &terms)?;
        terms.splice(..0, instrumenting.iter().flat_map(|own| own.instrumented.clone()));
        terms.sort_by_key(|term| term.iter().filter(|&&variable| self.variables[variable].origin.is_named()).count());
        self.intercept &= effects.is_empty();
        if terms.is_empty() && !self.intercept && effects.is_empty() {
            refuse!("the formula has no terms and no intercept");
        }
        let (offset, matrix) =
            (total(&self.offsets), syntax.listing.as_ref().and_then(|listing| self.scanned_matrix(listing)));
        let (each, intercept) = (self.each.1.map(|variable| Each { variable, members, matrix }), self.intercept);
        let (factors, random): (Vec<_>, _) = self.random.into_iter().unzip();
        let formula = Formula {
            targets,
            variables: self.variables,
            terms,
            intercept,
            offset,
            matched,
            each,
            effects: if factors.is_empty() { effects } else { factors },
            random,
            instrumenting,
            curve_inputs: None,
            refs_come_first: false,
        };
        Ok(formula.without_unused_variables())
    }

    fn find(&self, name: &Name) -> Result<usize> {
        self.names.find(&name.text).map_err(|why| error_at(self.text, name.span.clone(), why))
    }

    fn constant(&self, name: &Name) -> Option<f64> {
        name.constant.filter(|_| !self.names.all.iter().any(|known| known.trim() == name.text))
    }

    /// The columns that an atom names outright.
    pub fn named(&self, atom: &Atom) -> Result<Vec<usize>> {
        let names = atom.expression.columns().into_iter();
        names
            .filter(|name| !name.pattern && self.constant(name).is_none() && self.matrix(name).is_none())
            .map(|name| self.find(name))
            .collect()
    }

    /// The columns that are `wanted` and not `passed` over. One without a name is a row index, and is not among them.
    pub fn columns(&self, passed: &HashSet<usize>, wanted: impl Fn(&str) -> bool) -> Result<Vec<(usize, &'a str)>> {
        let all = self.names.all.iter().enumerate();
        let open =
            all.filter(|(column, name)| !passed.contains(column) && !name.trim().is_empty() && wanted(name.trim()));
        open.map(|(_, name)| Ok((self.names.find(name).map_err(Error::Input)?, name.trim()))).collect()
    }

    /// The columns that an atom's pattern matches, if it has one.
    fn matches(&self, atom: &Atom, passed: &HashSet<usize>) -> Result<Option<Vec<(usize, &'a str)>>> {
        let mut patterns = atom.expression.columns().into_iter().filter(|name| name.pattern);
        let Some(name) = patterns.next() else { return Ok(None) };
        if let Some(other) = patterns.find(|other| other.text != name.text) {
            return Err(error_at(self.text, other.span.clone(), "a term or target can have only one pattern"));
        }
        let error = |why: &str| error_at(self.text, name.span.clone(), why);
        let pattern = glob::Pattern::new(&name.text).map_err(|problem| error(problem.msg))?;
        let mut matches = self.columns(passed, |name| pattern.matches(name))?;
        if matches.is_empty() {
            let any_case = glob::MatchOptions { case_sensitive: false, ..glob::MatchOptions::new() };
            matches = self.columns(passed, |name| pattern.matches_with(name, any_case))?;
        }
        if matches.is_empty() {
            return Err(error(&format!("no unused column matches {}", quote(&name.text))));
        }
        Ok(Some(matches))
    }

    /// An atom's variables: one, or one for each column that its pattern matches.
    pub fn expand(&self, atom: &Atom, passed: &HashSet<usize>) -> Result<Vec<Variable>> {
        if let Some(variables) = self.of_matrix(atom)? {
            return Ok(variables);
        }
        match self.matches(atom, passed)? {
            None => Ok(vec![self.variable(atom, None)?]),
            Some(all) => all
                .into_iter()
                .map(|(column, name)| self.variable(atom, Some((Substitution::Column(column), name))))
                .collect(),
        }
    }

    /// An atom as a variable, with any pattern or matrix in it standing for `matched`.
    pub fn variable(&self, atom: &Atom, matched: Option<(Substitution, &str)>) -> Result<Variable> {
        let matched = |name: &Name| matched.filter(|_| name.pattern || self.matrix(name).is_some());
        let label = match &atom.expression {
            Expression::Column(name) if atom.shortened || name.span == atom.span => {
                let name = matched(name).map_or(name.text.as_str(), |(_, matched)| matched);
                if atom.shortened { format!("C({name})") } else { name.to_owned() }
            }
            expression => {
                let (mut label, mut at) = (String::new(), atom.span.start);
                for name in expression.columns() {
                    if let Some((_, matched)) = matched(name) {
                        label.extend([&self.text[at..name.span.start], matched]);
                        at = name.span.end;
                    }
                }
                label + &self.text[at..atom.span.end]
            }
        };
        let mut aliases = Vec::new();
        if let (Some(_), Expression::Column(name)) = (&atom.category, &atom.expression) {
            aliases.push(matched(name).map_or(name.text.as_str(), |(_, matched)| matched).to_owned());
            aliases.extend((!name.pattern).then(|| self.text[atom.span.clone()].to_owned()));
        }
        let mut expression = atom.expression.clone();
        expression.rewrite(&mut |part| {
            let Expression::Column(name) = part else { return };
            if let Some((Substitution::Variable(matrix, variable), _)) = matched(name) {
                *part = Expression::Matrix(matrix, variable);
            } else if let Some(constant) = self.constant(name) {
                *part = Expression::Number(constant);
            }
        });
        let expression = expression.try_map(&mut |name, _| match matched(name) {
            Some((Substitution::Column(column), _)) => Ok(column),
            _ => self.find(name),
        })?;
        Ok(Variable { label, expression, category: atom.category.clone(), origin: Origin::Written, aliases })
    }

    fn intern(&mut self, variable: Variable) -> Vec<usize> {
        let known = &mut self.variables;
        let same = |other: &Variable| {
            (&other.expression, &other.category, other.origin)
                == (&variable.expression, &variable.category, variable.origin)
        };
        vec![(0..known.len()).find(|&at| Some(at) != self.each.1 && same(&known[at])).unwrap_or_else(|| {
            known.push(variable);
            known.len() - 1
        })]
    }

    /// The terms of a node, which is `added` to the model or taken from it, and stands `alone` or in a product.
    pub fn terms(&mut self, node: &TermSyntax, added: bool, alone: bool) -> Result<Vec<Vec<usize>>> {
        let mut terms = Terms::default();
        match node {
            TermSyntax::Intercept(one) => self.intercept = *one == added,
            TermSyntax::Atom(atom) => {
                for variable in self.expand(atom, &self.reserved)? {
                    terms.add(self.intern(variable))?;
                }
            }
            TermSyntax::Random(own) => self.add_random(own, added, alone)?,
            TermSyntax::Indicators(own) => terms.add(self.indicators(own)?)?,
            TermSyntax::Offset(atom) if !(added && alone) => {
                let why = "an offset can only be added; put its sign or its product inside, as in offset(-a * b)";
                return Err(error_at(self.text, atom.span.clone(), why));
            }
            TermSyntax::Offset(atom) => {
                for Variable { expression, .. } in self.expand(atom, &self.reserved)? {
                    if self.offsets.len() == MAX_TERMS {
                        refuse!("the formula has more than {MAX_TERMS} offsets, which is the limit");
                    } else if !self.offsets.contains(&expression) {
                        self.offsets.push(expression);
                    }
                }
            }
            TermSyntax::Each => terms.add(vec![*self.each.1.get_or_insert_with(|| {
                self.variables.push(Variable::plain(self.each.0, Expression::Number(1.0)));
                self.variables.len() - 1
            })])?,
            TermSyntax::Dot => {
                for (column, name) in self.columns(&self.used, |_| true)? {
                    terms.add(self.intern(Variable::plain(name, Expression::Column(column))))?;
                }
            }
            TermSyntax::Sum(parts) => {
                for (plus, part) in parts {
                    for term in self.terms(part, *plus == added, alone)? {
                        if *plus { terms.add(term)? } else { terms.0.retain(|kept| *kept != term) }
                    }
                }
            }
            TermSyntax::Product(first, others) => {
                terms.0 = self.terms(first, added, false)?;
                for (join, part) in others {
                    let right = self.terms(part, added, false)?;
                    terms = self.joined(&terms.0, *join, &right)?;
                }
            }
            TermSyntax::Power(base, power) => {
                let base = self.terms(base, added, false)?;
                terms.0.clone_from(&base);
                for _ in 1..base.len().min(*power) {
                    terms = self.joined(&base, Join::Interact, &terms.0)?;
                }
            }
        }
        Ok(terms.0)
    }

    fn joined(&mut self, left: &[Vec<usize>], join: Join, right: &[Vec<usize>]) -> Result<Terms> {
        let (mut terms, all) = (Terms::default(), [left.concat()]);
        let (kept, multiplied) = match join {
            Join::Interact => (Vec::new(), left),
            Join::Cross => ([left, right].concat(), left),
            Join::Nest => (left.to_vec(), &all[..]),
        };
        kept.into_iter().try_for_each(|term| terms.add(term))?;
        for left in multiplied {
            right.iter().try_for_each(|right| terms.add([&left[..], right].concat()))?;
            self.products += right.len();
            if self.products > MAX_PRODUCTS {
                refuse!("the formula multiplies out to more than {MAX_PRODUCTS} products, which is the limit");
            }
        }
        Ok(terms)
    }
}

/// The sum of `parts`, as a balanced tree.
fn total(parts: &[Expression<usize>]) -> Option<Expression<usize>> {
    match parts.split_at(parts.len() / 2) {
        ([], only) => only.first().cloned(),
        (left, right) => Some(total(left)?.binary(Operator::Add, total(right)?)),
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
