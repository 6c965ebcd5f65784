//! From a formula's text to its targets and terms.

use std::ops::Range;

use super::{
    arithmetic::SUM,
    bars::Bars,
    curve::{ParsedCurve, is_self_starting},
    each::CandidateList,
    expression::{Expression, Operator},
    indicators::Indicators,
    lexer::{FindCoefficient, Name, Parser},
    random::RandomSyntax,
};
use crate::{
    base::error::{Error, Result},
    numeric::batch::MAX_TERMS,
};

/// A column, a transform or a category.
#[derive(Clone, Debug)]
pub(super) struct Atom {
    pub span: Range<usize>,
    pub expression: Expression<Name>,
    /// For `C(...)`: the baseline, if one is given.
    pub category: Option<Option<String>>,
    /// For `C(column, ref=...)`, which is named `C(column)`.
    pub shortened: bool,
}

#[derive(Clone, Debug)]
pub(super) enum TermSyntax {
    Atom(Atom),
    Offset(Atom),
    Indicators(Box<Indicators>),
    /// `each(...)`, whose listing the syntax holds.
    Each,
    Random(Box<RandomSyntax>),
    /// `1` or `0`.
    Intercept(bool),
    Dot,
    /// Each part, and whether it is added or taken away.
    Sum(Vec<(bool, TermSyntax)>),
    /// The first part, then each further one with the way in which it joins those before it.
    Product(Box<TermSyntax>, Vec<(Join, TermSyntax)>),
    /// `(a + b)^2`.
    Power(Box<TermSyntax>, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Join {
    /// `a:b`.
    Interact,
    /// `a * b`.
    Cross,
    /// `a / b`.
    Nest,
}

pub(super) struct Syntax {
    pub targets: Vec<Atom>,
    pub terms: TermSyntax,
    pub bars: Bars,
    pub listing: Option<CandidateList>,
    /// Then the terms are its inputs.
    pub curve: Option<ParsedCurve>,
    pub has_random: bool,
}

impl TermSyntax {
    /// Its atoms, in order. With `taken`, this includes those in products that are subtracted.
    pub fn atoms(&self, taken: bool) -> Vec<&Atom> {
        match self {
            Self::Atom(atom) | Self::Offset(atom) => vec![atom],
            Self::Indicators(own) => [&own.category].into_iter().chain(&own.multiplier).collect(),
            // A column that has a random slope still belongs to `.`.
            Self::Random(own) => {
                own.terms.atoms(taken).into_iter().filter(|_| taken).chain(own.factors.iter().flatten()).collect()
            }
            Self::Intercept(_) | Self::Dot | Self::Each => Vec::new(),
            Self::Sum(parts) => {
                let parts = parts.iter().filter(|(added, part)| taken || *added || !matches!(part, Self::Product(..)));
                parts.flat_map(|(_, part)| part.atoms(taken)).collect()
            }
            Self::Product(first, others) => [&**first]
                .into_iter()
                .chain(others.iter().map(|(_, part)| part))
                .flat_map(|part| part.atoms(taken))
                .collect(),
            Self::Power(base, _) => base.atoms(taken),
        }
    }

    /// Whether it is written as more than one term, so that crossing it with itself adds any.
    fn is_several(&self) -> bool {
        match self {
            Self::Atom(atom) => atom.expression.columns().iter().any(|name| name.pattern),
            Self::Offset(_) | Self::Indicators(_) | Self::Random(_) | Self::Intercept(_) | Self::Each => false,
            Self::Dot | Self::Power(..) => true,
            Self::Sum(parts) => parts.len() > 1 || parts[0].1.is_several(),
            Self::Product(first, others) => {
                first.is_several() || others.iter().any(|(join, part)| *join != Join::Interact || part.is_several())
            }
        }
    }
}

pub(super) fn parse(text: &str, parameters: &[String]) -> Result<Syntax> {
    let mut parser = Parser { in_targets: true, ..Parser::new(text) };
    let mut targets = vec![parser.factor()?];
    while parser.eat("+") {
        targets.push(parser.factor()?);
    }
    parser
        .expect("~", "expected `~` between the targets and the terms, as in `y ~ x`; arithmetic goes inside I(...)")?;
    parser.in_targets = false;
    if !parameters.is_empty() || is_self_starting(parser.rest()) {
        let curve = parser.curve(parameters)?;
        return Ok(Syntax {
            targets,
            terms: curve.as_terms(),
            bars: Bars::default(),
            listing: None,
            curve: Some(curve),
            has_random: false,
        });
    }
    let (terms, bars) = (parser.sum()?, parser.bars()?);
    match parser.rest() {
        "" => Ok(Syntax { targets, terms, bars, listing: parser.listing, curve: None, has_random: parser.has_random }),
        _ => Err(parser.stray()),
    }
}

/// Text that is all arithmetic.
pub(super) fn parse_arithmetic(text: &str) -> Result<Atom> {
    let mut parser = Parser::new(text);
    let expression = parser.arithmetic(0)?;
    match parser.rest() {
        "" => Ok(Atom { span: 0..text.len(), expression, category: None, shortened: false }),
        _ => Err(parser.error("expected an operator; a name with spaces or signs goes in back quotes")),
    }
}

/// A hypothesis: chains of equal sides, joined by commas. Each coefficient is the place in `text` where its name starts.
pub(crate) fn parse_equalities(text: &str, find: FindCoefficient<'_>) -> Result<Vec<Vec<Expression<usize>>>> {
    let (mut parser, mut chains) = (Parser { coefficient: Some(find), ..Parser::new(text) }, vec![Vec::new()]);
    loop {
        let mut side = parser.arithmetic(SUM)?;
        side.rewrite(&mut |part| {
            if let Expression::Column(Name { constant: Some(constant), .. }) = *part {
                *part = Expression::Number(constant);
            }
        });
        let side = side.try_map(&mut |name, _| Ok::<_, Error>(name.span.start))?;
        chains.last_mut().expect("there is a first").push(side);
        match parser.rest() {
            "" => return Ok(chains),
            _ if parser.eat(",") => chains.push(Vec::new()),
            _ if parser.eat("==") || parser.eat("=") => {}
            rest if rest.starts_with(['<', '>', '!']) => {
                return Err(parser.error("only an equality can be tested; its test is two-sided"));
            }
            _ => return Err(parser.error("expected an operator, `=` or a comma")),
        }
    }
}

const CATEGORY: &str = r#"expected C(column), C(column, ref="level") or factor(column)"#;

impl Parser<'_> {
    /// The error for something that cannot follow a term.
    fn stray(&mut self) -> Error {
        match self.rest().chars().next() {
            Some('<' | '>' | '=' | '!' | '&') => self.error("a comparison goes inside I(...), as in I(x > 2)"),
            None => self.error("expected `)`"),
            _ => self.error("expected `+`, `-`, `:`, `*` or `/`; a name with spaces or signs goes in back quotes"),
        }
    }

    pub(super) fn sum(&mut self) -> Result<TermSyntax> {
        let mut parts = Vec::new();
        loop {
            let added = !self.eat("-");
            if added && !self.eat("+") && !parts.is_empty() {
                return Ok(TermSyntax::Sum(parts));
            }
            let interaction = |parser: &mut Self| parser.product(&[(":", Join::Interact)], Self::power);
            parts.push((added, self.product(&[("*", Join::Cross), ("/", Join::Nest)], interaction)?));
        }
    }

    fn product(
        &mut self,
        signs: &[(&str, Join)],
        part: impl Fn(&mut Self) -> Result<TermSyntax>,
    ) -> Result<TermSyntax> {
        let (start, first, mut others) = (self.start(), part(self)?, Vec::new());
        while let Some(&(_, join)) = signs.iter().find(|(sign, _)| self.eat(sign)) {
            others.push((join, part(self)?));
        }
        if others.is_empty() {
            return Ok(first);
        }
        if others.iter().map(|(_, part)| part).chain([&first]).any(|part| matches!(part, TermSyntax::Intercept(_))) {
            return Err(self.error_from(start, "a number cannot interact; arithmetic goes inside I(...)"));
        }
        Ok(TermSyntax::Product(first.into(), others))
    }

    fn power(&mut self) -> Result<TermSyntax> {
        let (start, node) = (self.start(), self.atom()?);
        let base = self.text[start..self.at].trim_end();
        if !self.eat("^") && !self.eat("**") {
            return Ok(node);
        }
        if matches!(node, TermSyntax::Atom(_)) || !node.is_several() {
            let power = self.word();
            self.eat(power);
            return Err(self.error_from(start, format!("a power goes inside I(...): write I({base}^{power})")));
        }
        Ok(TermSyntax::Power(node.into(), self.count(MAX_TERMS, "the power of a sum of terms")?))
    }

    fn atom(&mut self) -> Result<TermSyntax> {
        let (start, word) = (self.start(), self.word());
        Ok(match word {
            "." if self.eat(".") => TermSyntax::Dot,
            "0" | "1" if self.eat(word) => TermSyntax::Intercept(word == "1"),
            "" if self.eat("(") => {
                // A bracket recurses through a sum and a product, so it counts as two levels of nesting.
                self.enter_nesting().and_then(|()| self.enter_nesting())?;
                let inner = self.sum()?;
                self.depth -= 2;
                if self.rest().starts_with('|') {
                    return self.random(start, inner);
                }
                if !self.eat(")") {
                    return Err(self.stray());
                }
                inner
            }
            "offset" if self.eat_before(word, "(") => {
                let expression = self.bracketed()?;
                TermSyntax::Offset(Atom { span: start..self.at, expression, category: None, shortened: false })
            }
            "each" if self.eat_before(word, "(") => self.each(start)?,
            "i" if self.eat_before(word, "(") => TermSyntax::Indicators(self.indicators(start)?.into()),
            _ => TermSyntax::Atom(self.factor()?),
        })
    }

    pub(super) fn factor(&mut self) -> Result<Atom> {
        let (start, depth) = (self.start(), self.depth);
        let atom = match self.category()? {
            Some(atom)
                if self.in_targets
                    && !(atom.category == Some(None) && matches!(atom.expression, Expression::Column(_))) =>
            {
                return Err(self.error_from(start, r#"to choose a target's success, write I(column == "level")"#));
            }
            Some(category) => category,
            None if self.in_targets && self.word() == "cbind" && self.eat_before("cbind", "(") => {
                let successes = self.arithmetic(0)?;
                self.expect(",", "expected cbind(successes, failures)")?;
                let failures = self.arithmetic(0)?;
                self.expect(")", "expected cbind(successes, failures); several targets are joined by `+`")?;
                let expression = successes.binary(Operator::Proportion, failures);
                Atom { span: start..self.at, expression, category: None, shortened: false }
            }
            None => {
                let name = self.name(self.in_targets)?;
                let expression = self.call_or_column(name, !self.in_targets)?;
                Atom { span: start..self.at, expression, category: None, shortened: false }
            }
        };
        self.depth = depth;
        Ok(atom)
    }

    /// `C(...)` or another of its spellings, if that comes next.
    pub(super) fn category(&mut self) -> Result<Option<Atom>> {
        let (start, word) = (self.start(), self.word());
        if !(["C", "factor", "as.factor", "relevel"].contains(&word) && self.eat_before(word, "(")) {
            return Ok(None);
        }
        self.enter_nesting()?;
        let inside = self.start();
        let (expression, mut baseline) = match self.category()? {
            Some(inner) => (inner.expression, inner.category.flatten()),
            None => (self.name(false).and_then(|name| self.call_or_column(name, false))?, None),
        };
        let Some(column) = expression.unchanged() else { return Err(self.error_from(inside, CATEGORY)) };
        let mut shortened = word == "C" && column.span == (inside..self.at);
        if self.eat(",") {
            if self.word() == "Treatment" && self.eat("Treatment") {
                shortened = false;
                if self.eat("(") && !self.eat(")") {
                    self.eat_before("reference", "=");
                    baseline = Some(self.level(&[')'])?);
                    self.expect(")", CATEGORY)?;
                }
            } else if self.eat_before("ref", "=") || word == "relevel" {
                baseline = Some(self.level(&[')'])?);
            } else {
                return Err(self.error(CATEGORY));
            }
        }
        self.expect(")", CATEGORY)?;
        Ok(Some(Atom { span: start..self.at, expression, category: Some(baseline), shortened }))
    }

    /// Text in quotes, or else all up to one of these `ends`.
    pub(super) fn level(&mut self, ends: &[char]) -> Result<String> {
        let level = self.string()?.unwrap_or_else(|| {
            let bare = self.rest().split(ends).next().unwrap_or_default().trim_end();
            self.at += bare.len();
            bare
        });
        Ok(level.to_owned())
    }
}
