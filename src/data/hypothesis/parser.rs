//! Reads a hypothesis: sums of multiples of the formula's terms, set equal, and joined by commas.

use crate::{
    base::{
        error::{Error, Result},
        text::{first_few, nearest, quote},
    },
    data::formula::{Formula, Origin},
};

/// The deepest nesting of brackets.
const MAX_DEPTH: usize = 64;

const INTERCEPT: [&str; 2] = ["Intercept", "(Intercept)"];

/// One coefficient, or all those of a term.
#[derive(Clone, Debug)]
pub(super) struct Reference {
    /// The index of the term in the formula, or `None` for the intercept.
    pub term: Option<usize>,
    /// For each of the term's variables, what stands in its square brackets.
    pub picks: Vec<Option<String>>,
}

/// Multiples of references, and a constant.
#[derive(Clone, Debug, Default)]
pub(super) struct LinearCombination {
    pub parts: Vec<(f64, Reference)>,
    pub constant: f64,
}

impl LinearCombination {
    fn times(mut self, factor: f64) -> Self {
        self.parts.iter_mut().for_each(|(own, _)| *own *= factor);
        Self { constant: self.constant * factor, ..self }
    }

    fn plus(mut self, other: Self) -> Self {
        self.parts.extend(other.parts);
        Self { constant: self.constant + other.constant, ..self }
    }
}

/// Parses a hypothesis into the linear combinations that it sets to zero.
pub(super) fn parse(text: &str, formula: &Formula) -> Result<Vec<LinearCombination>> {
    let (mut parser, mut sums) = (Parser { rest: text, formula, depth: 0 }, Vec::new());
    loop {
        let mut sides = vec![parser.sum()?];
        while parser.take("==") || parser.take("=") {
            sides.push(parser.sum()?);
        }
        if sides.len() == 1 {
            sides.push(LinearCombination::default());
        }
        sums.extend(sides.windows(2).map(|pair| pair[0].clone().plus(pair[1].clone().times(-1.0))));
        if !parser.take(",") {
            break;
        }
    }
    let is_finite =
        |sum: &LinearCombination| sum.constant.is_finite() && sum.parts.iter().all(|(factor, _)| factor.is_finite());
    match parser.rest {
        rest if rest.starts_with(['<', '>', '!']) => fault("only an equality can be tested; its test is two-sided"),
        rest if !rest.is_empty() => fault(format!("expected +, -, *, /, = or a comma before {}", quote(rest))),
        _ if sums.iter().any(|sum| sum.parts.is_empty()) => fault("each of its parts must name a term"),
        _ if !sums.iter().all(is_finite) => fault("its numbers must be finite"),
        _ => Ok(sums),
    }
}

fn fault<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::Input(why.into()))
}

fn not_linear<T>() -> Result<T> {
    fault("it is not linear; coefficients can only be added, and multiplied or divided by numbers")
}

struct Parser<'a> {
    rest: &'a str,
    formula: &'a Formula,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn take(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn sign(&mut self) -> Option<f64> {
        if self.take("+") { Some(1.0) } else { (self.take("-") || self.take("−")).then_some(-1.0) }
    }

    fn sum(&mut self) -> Result<LinearCombination> {
        let mut sum = self.product()?;
        while let Some(sign) = self.sign() {
            sum = sum.plus(self.product()?.times(sign));
        }
        Ok(sum)
    }

    fn product(&mut self) -> Result<LinearCombination> {
        let mut product = self.factor()?;
        loop {
            let divides = match () {
                _ if self.take("^") || self.take("**") => return not_linear(),
                _ if self.take("*") => false,
                _ if self.take("/") => true,
                _ => return Ok(product),
            };
            product = match self.factor()? {
                LinearCombination { parts, constant } if parts.is_empty() => {
                    product.times(if divides { 1.0 / constant } else { constant })
                }
                factor if product.parts.is_empty() && !divides => factor.times(product.constant),
                _ => return not_linear(),
            };
        }
    }

    fn factor(&mut self) -> Result<LinearCombination> {
        let sign = self.sign().unwrap_or(1.0);
        self.rest = self.rest.trim_start();
        let starts_number = self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.');
        let number = fast_float2::parse_partial::<f64, _>(self.rest).ok().filter(|_| starts_number);
        let named = self.name().map_or(0, |(_, rest)| self.rest.len() - rest.len());
        let sum = match number {
            Some((constant, length)) if length >= named => {
                self.rest = &self.rest[length..];
                LinearCombination { constant, ..LinearCombination::default() }
            }
            _ if named == 0 && self.take("(") => {
                self.depth += 1;
                let sum = if self.depth > MAX_DEPTH { fault("its brackets go too deep") } else { self.sum() }?;
                self.depth -= 1;
                if self.take(")") { sum } else { return fault("a bracket is not closed") }
            }
            _ => LinearCombination { parts: vec![(1.0, self.reference()?)], constant: 0.0 },
        };
        Ok(sum.times(sign))
    }

    /// The variable (`None` for the intercept) whose name is the longest match of the next text, and the text after it.
    fn name(&self) -> Option<(Option<usize>, &'a str)> {
        let variables = || self.formula.variables.iter().enumerate().filter(|(_, own)| own.origin.is_named());
        let labels = variables().map(|(index, own)| (Some(index), own.label.as_str(), false));
        let intercept = INTERCEPT.into_iter().filter(|_| self.formula.intercept).map(|name| (None, name, false));
        let aliases =
            variables().flat_map(|(index, own)| own.aliases.iter().map(move |name| (Some(index), name.as_str(), true)));
        let found = labels.chain(intercept).chain(aliases).flat_map(|(index, name, is_alias)| {
            [false, true].into_iter().filter_map(move |any_case| {
                let rest = after(self.rest, name, any_case)?;
                Some(((rest.len(), any_case, is_alias), index, rest))
            })
        });
        let found: Vec<_> = found.collect();
        let &(rank @ (.., is_alias), index, rest) = found.iter().min_by_key(|(rank, ..)| *rank)?;
        // An alias that two variables share names neither.
        (!is_alias || found.iter().all(|other| other.0 != rank || other.1 == index)).then_some((index, rest))
    }

    fn reference(&mut self) -> Result<Reference> {
        let (whole, mut picks) = (self.rest, Vec::new());
        loop {
            let Some((variable, rest)) = self.name() else { return self.unknown(word(whole)) };
            self.rest = rest;
            let Some(variable) = variable else { return Ok(Reference { term: None, picks: Vec::new() }) };
            picks.push((variable, self.pick()?));
            if self.formula.variables[variable].origin == (Origin::Indicators { multiplied: true }) {
                picks.push((variable + 1, None));
            }
            if !self.take(":") {
                break;
            }
            self.rest = self.rest.trim_start();
        }
        picks.sort_by_key(|(variable, _)| *variable);
        let (variables, picks): (Vec<usize>, _) = picks.into_iter().unzip();
        match self.formula.terms.iter().position(|term| *term == variables) {
            Some(term) => Ok(Reference { term: Some(term), picks }),
            None => self.unknown(whole[..whole.len() - self.rest.len()].trim()),
        }
    }

    /// What stands in square brackets. A level may hold brackets itself, so they end only where a term can.
    fn pick(&mut self) -> Result<Option<String>> {
        if !self.take("[") {
            return Ok(None);
        }
        let text = self.rest;
        let ends =
            |at: &usize| text[at + 1..].trim_start().chars().next().is_none_or(|next| "+-−*/^=,:)<>".contains(next));
        let mut brackets = text.match_indices(']').map(|(at, _)| at);
        let Some(end) = brackets.clone().find(ends).or(brackets.next()) else { return fault("a `[` is not closed") };
        self.rest = &text[end + 1..];
        Ok(Some(text[..end].to_owned()))
    }

    fn unknown<T>(&self, name: &str) -> Result<T> {
        if name.is_empty() {
            return fault("a term or a number is missing");
        }
        let mut known = self.formula.term_labels();
        known.splice(..0, self.formula.intercept.then(|| INTERCEPT[0].to_owned()));
        let nearest = quote(nearest(name, known.iter().map(String::as_str)).unwrap_or_default());
        let hint = if name.contains('(') { ". A hypothesis must be linear in them" } else { "" };
        fault(format!(
            "there is no term {}; the nearest is {nearest}. The terms are {}{hint}",
            quote(name),
            first_few(&known, 12)
        ))
    }
}

/// What follows `name`, if `text` starts with it as a whole. Back quotes do not count, nor do spaces in a call.
fn after<'a>(text: &'a str, name: &str, any_case: bool) -> Option<&'a str> {
    let is_skipped = |c: char| c == '`' || (c.is_whitespace() && name.ends_with(')'));
    let mut rest = text;
    for wanted in name.chars().filter(|&c| !is_skipped(c)) {
        let same = |c: char| c == wanted || (any_case && c.to_lowercase().eq(wanted.to_lowercase()));
        rest = rest.trim_start_matches(is_skipped).strip_prefix(same)?;
    }
    match text[..text.len() - rest.len()].matches('`').count() % 2 {
        1 => rest.strip_prefix('`'),
        _ => Some(rest).filter(|rest| !rest.starts_with(|c: char| c.is_alphanumeric() || "_.(".contains(c))),
    }
}

/// The text up to the first operator outside brackets and back quotes.
fn word(text: &str) -> &str {
    let (mut depth, mut quoted) = (0, false);
    let ends = |c: char| {
        quoted ^= c == '`';
        depth += i32::from(!quoted && "([".contains(c)) - i32::from(!quoted && ")]".contains(c));
        !quoted && (depth < 0 || (depth == 0 && "+-−*/^=,<>".contains(c)))
    };
    text[..text.find(ends).unwrap_or(text.len())].trim()
}
