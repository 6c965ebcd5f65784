//! From a formula's text to its syntax. Every error points at its place.

use std::ops::Range;

use super::expression::{Expression, Function, Operator};
use crate::base::error::{Error, Result};

/// The deepest nesting of brackets and arithmetic; recursion must stay within any thread's stack.
const MAX_DEPTH: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Name {
    pub text: String,
    pub span: Range<usize>,
    /// Whether `*` and `?` in it are wildcards.
    pub pattern: bool,
}

/// A column, a transform or `C(...)`.
#[derive(Clone, Debug)]
pub(super) struct Atom {
    pub span: Range<usize>,
    pub expression: Expression<Name>,
    /// For `C(...)`: the baseline, if one is given.
    pub category: Option<Option<String>>,
}

#[derive(Clone, Debug)]
pub(super) enum Node {
    Atom(Atom),
    /// `1` or `0`.
    Intercept(bool),
    Dot,
    /// Each part, and whether it is added or taken away.
    Sum(Vec<(bool, Node)>),
    /// `a * b`.
    Cross(Vec<Node>),
    /// `a:b`.
    Interaction(Vec<Node>),
}

pub(super) struct Syntax {
    pub targets: Vec<Atom>,
    pub terms: Node,
}

/// An error that shows the formula with a mark under `span`.
pub(super) fn error_at(text: &str, span: Range<usize>, message: impl AsRef<str>) -> Error {
    const CONTEXT: usize = 60;
    let plain = |part: &str| part.chars().map(|c| if c.is_control() { ' ' } else { c }).collect::<Vec<_>>();
    let (before, rest) = (plain(&text[..span.start]), plain(&text[span.start..]));
    let before: String = before[before.len().saturating_sub(CONTEXT)..].iter().collect();
    let rest: String = rest.iter().take(CONTEXT).collect();
    let marks = "^".repeat(text[span].chars().count().clamp(1, CONTEXT));
    Error::Input(format!("{}\n  {before}{rest}\n  {}{marks}", message.as_ref(), " ".repeat(before.chars().count())))
}

pub(super) fn parse(text: &str) -> Result<Syntax> {
    let mut parser = Parser { text, at: 0, depth: 0, in_targets: true };
    let mut targets = vec![parser.factor()?];
    while parser.eat("+") {
        targets.push(parser.factor()?);
    }
    parser
        .expect("~", "expected `~` between the targets and the terms, as in `y ~ x`; arithmetic goes inside I(...)")?;
    parser.in_targets = false;
    let terms = parser.sum()?;
    match parser.rest() {
        "" => Ok(Syntax { targets, terms }),
        _ => Err(parser.stray()),
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    in_targets: bool,
}

fn is_name_part(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '.'
}

impl<'a> Parser<'a> {
    /// Skips spaces, and returns what is left.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.text[self.at..].trim_start().starts_with(token);
        if found {
            self.rest();
            self.at += token.len();
        }
        found
    }

    fn error(&mut self, message: &str) -> Error {
        self.rest();
        error_at(self.text, self.at..self.at, message)
    }

    fn expect(&mut self, token: &str, message: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.error(message)) }
    }

    /// The error for something that cannot follow a term.
    fn stray(&mut self) -> Error {
        match self.rest().chars().next() {
            Some('/') => self.error("arithmetic goes inside I(...), as in I(a / b)"),
            Some('|') => self.error(
                "`|` is not part of a formula; for one model in each group use --by, and for fixed effects C(column)",
            ),
            None => self.error("expected `)`"),
            _ => self.error("expected `+`, `-`, `:` or `*`; a name with spaces or signs goes in back quotes"),
        }
    }

    fn deeper(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(self.error(&format!("the formula nests more than {MAX_DEPTH} operations deep")));
        }
        Ok(())
    }

    fn sum(&mut self) -> Result<Node> {
        let mut parts = Vec::new();
        loop {
            let added = !self.eat("-");
            if added && !self.eat("+") && !parts.is_empty() {
                return Ok(Node::Sum(parts));
            }
            let interaction = |parser: &mut Self| parser.list(":", Node::Interaction, Self::atom);
            parts.push((added, self.list("*", Node::Cross, interaction)?));
        }
    }

    fn list(
        &mut self,
        sign: &str,
        join: fn(Vec<Node>) -> Node,
        item: impl Fn(&mut Self) -> Result<Node>,
    ) -> Result<Node> {
        self.rest();
        let start = self.at;
        let mut items = vec![item(self)?];
        while self.eat(sign) {
            items.push(item(self)?);
        }
        if items.len() > 1 && items.iter().any(|item| matches!(item, Node::Intercept(_))) {
            return Err(error_at(self.text, start..self.at, "a number cannot interact; arithmetic goes inside I(...)"));
        }
        Ok(if items.len() == 1 { items.remove(0) } else { join(items) })
    }

    fn atom(&mut self) -> Result<Node> {
        let rest = self.rest();
        let (start, word) = (self.at, &rest[..rest.find(|c| !is_name_part(c)).unwrap_or(rest.len())]);
        let node = match word {
            "." if self.eat(".") => Node::Dot,
            "0" | "1" if self.eat(word) => Node::Intercept(word == "1"),
            "" if self.eat("(") => {
                self.deeper()?;
                let inner = self.sum()?;
                self.depth -= 1;
                if !self.eat(")") {
                    return Err(self.stray());
                }
                inner
            }
            _ => Node::Atom(self.factor()?),
        };
        let base = &self.text[start..self.at];
        if self.eat("^") || self.eat("**") {
            let power: String = self.rest().chars().take_while(|&c| is_name_part(c)).collect();
            let hint = format!("a power goes inside I(...): write I({base}^{power})");
            return Err(error_at(self.text, start..self.at + power.len(), hint));
        }
        Ok(node)
    }

    fn factor(&mut self) -> Result<Atom> {
        self.rest();
        let start = self.at;
        let name = self.name(true)?;
        let (expression, category) = if &self.text[name.span.clone()] == "C" && self.eat("(") {
            (Expression::Column(self.name(false)?), Some(self.baseline()?))
        } else {
            (self.call_or_column(name)?, None)
        };
        if self.in_targets && category.is_some() {
            return Err(error_at(self.text, start..self.at, "a target must be a number, not a category"));
        }
        Ok(Atom { span: start..self.at, expression, category })
    }

    /// The rest of `C(column, ref="level")`.
    fn baseline(&mut self) -> Result<Option<String>> {
        let usage = r#"expected C(column) or C(column, ref="level")"#;
        let mut level = None;
        if self.eat(",") {
            self.expect("ref", usage)?;
            self.expect("=", usage)?;
            level = Some(match ['"', '\''].into_iter().find(|&quote| self.rest().starts_with(quote)) {
                Some(quote) => self.quoted(quote)?,
                None => {
                    let word = self.rest().split(')').next().unwrap_or_default().trim_end();
                    self.at += word.len();
                    word.to_owned()
                }
            });
        }
        self.expect(")", usage).map(|()| level)
    }

    fn quoted(&mut self, quote: char) -> Result<String> {
        let Some((inside, _)) = self.rest()[1..].split_once(quote) else {
            return Err(self.error("this quote is never closed"));
        };
        self.at += inside.len() + 2;
        Ok(inside.to_owned())
    }

    fn name(&mut self, outermost: bool) -> Result<Name> {
        let (rest, start) = (self.rest(), self.at);
        if rest.starts_with('`') {
            return Ok(Name { text: self.quoted('`')?, span: start..self.at, pattern: false });
        }
        let word =
            |wild: bool| &rest[..rest.find(|c| !(is_name_part(c) || wild && "*?".contains(c))).unwrap_or(rest.len())];
        // Inside a transform `*` multiplies, unless the name is the whole argument and ends in it.
        let wild = word(true);
        let whole = (wild.ends_with('*') || wild.starts_with('*')) && rest[wild.len()..].trim_start().starts_with(')');
        let text = word(self.in_targets && (outermost || whole));
        if text.is_empty() {
            return Err(self.error("expected a column's name; one with spaces or signs goes in back quotes"));
        }
        self.at += text.len();
        if text.starts_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok() {
            let message = "a number is not a column; put arithmetic inside I(...), or such a name in back quotes";
            return Err(error_at(self.text, start..self.at, message));
        }
        Ok(Name { text: text.to_owned(), span: start..self.at, pattern: text.contains(['*', '?']) })
    }

    fn call_or_column(&mut self, name: Name) -> Result<Expression<Name>> {
        if !self.eat("(") {
            return Ok(Expression::Column(name));
        }
        let function = Function::NAMED.iter().find(|(known, _)| *known == name.text);
        if function.is_none() && name.text != "I" {
            let known = Function::NAMED.map(|(name, _)| name).join(", ");
            let message = format!(
                "there is no function `{}` here; the functions are {known}, I and, around a whole term, C",
                name.text
            );
            return Err(error_at(self.text, name.span, message));
        }
        let argument = self.bracketed()?;
        Ok(match function {
            Some(&(_, function)) => Expression::Unary(function, argument.into()),
            None => argument,
        })
    }

    fn bracketed(&mut self) -> Result<Expression<Name>> {
        let inner = self.arithmetic(0)?;
        self.expect(")", "expected `)` or one of + - * / ^").map(|()| inner)
    }

    /// Operators that bind at least as tightly as `binding`, by precedence climbing.
    fn arithmetic(&mut self, binding: u8) -> Result<Expression<Name>> {
        // Each with its own binding and that of its right side. A sign binds at 3, so -x^2 is -(x^2).
        const OPERATORS: [(&str, Operator, u8, u8); 6] = [
            ("**", Operator::Power, 4, 3),
            ("^", Operator::Power, 4, 3),
            ("*", Operator::Multiply, 2, 3),
            ("/", Operator::Divide, 2, 3),
            ("+", Operator::Add, 1, 2),
            ("-", Operator::Subtract, 1, 2),
        ];
        let depth = self.depth;
        self.deeper()?;
        let mut left = self.operand()?;
        while let Some(&(token, operator, _, right)) =
            OPERATORS.iter().find(|(token, ..)| self.rest().starts_with(token)).filter(|found| found.2 >= binding)
        {
            self.eat(token);
            self.deeper()?;
            left = Expression::Binary(operator, left.into(), self.arithmetic(right)?.into());
        }
        self.depth = depth;
        Ok(left)
    }

    fn operand(&mut self) -> Result<Expression<Name>> {
        if self.eat("-") {
            return Ok(Expression::Unary(Function::Negate, self.arithmetic(3)?.into()));
        }
        if self.eat("+") {
            return self.arithmetic(3);
        }
        if self.eat("(") {
            return self.bracketed();
        }
        let rest = self.rest();
        if rest.starts_with(|c: char| c.is_ascii_digit() || c == '.')
            && let Ok((number, length)) = fast_float2::parse_partial(rest)
            && !rest[length..].starts_with(is_name_part)
        {
            self.at += length;
            return Ok(Expression::Number(number));
        }
        let name = self.name(false)?;
        self.call_or_column(name)
    }
}
