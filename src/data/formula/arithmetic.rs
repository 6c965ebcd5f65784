//! Parses arithmetic, comparisons and calls.

use std::f64::consts::PI;

use super::{
    expression::{Expansion, Expression, Function, Lag, Operator},
    lexer::{Name, Parser},
};
use crate::{
    base::{
        error::Result,
        text::{months, quantity, quote, seconds},
    },
    data::input::{DatePart, NANOS_PER_DAY, cells},
    numeric::batch::MAX_TERMS,
};

/// R's own `poly` fails at about this degree.
pub(crate) const MAX_DEGREE: usize = 30;

/// How tightly `!`, a sum and a sign bind. So `!a > b` is `!(a > b)`, and `-x^2` is `-(x^2)`.
const NOT: u8 = 3;
pub(super) const SUM: u8 = 4;
const SIGN: u8 = 6;

/// Arithmetic at this binding ends before a `|`.
pub(super) const ABOVE_OR: u8 = 2;

/// Each operator with its precedence and that of its right operand. An operator comes before any that is a prefix of
/// it.
const OPERATORS: [(&str, Operator, u8, u8); 15] = [
    ("**", Operator::Power, 7, SIGN),
    ("^", Operator::Power, 7, SIGN),
    ("*", Operator::Multiply, 5, SIGN),
    ("/", Operator::Divide, 5, SIGN),
    ("+", Operator::Add, SUM, 5),
    ("-", Operator::Subtract, SUM, 5),
    ("−", Operator::Subtract, SUM, 5),
    ("<=", Operator::AtMost, NOT, SUM),
    (">=", Operator::AtLeast, NOT, SUM),
    ("<", Operator::Below, NOT, SUM),
    (">", Operator::Above, NOT, SUM),
    ("==", Operator::Equal, NOT, SUM),
    ("!=", Operator::Unequal, NOT, SUM),
    ("&", Operator::And, 2, NOT),
    ("|", Operator::Or, 1, 2),
];

const CLOSE: &str = "expected `)`, or an operator such as + - * / ^ < == &";

type Syntax = Expression<Name>;

impl Parser<'_> {
    /// Arithmetic, and the bracket that closes it.
    pub fn bracketed(&mut self) -> Result<Syntax> {
        let inner = self.arithmetic(0)?;
        self.expect(")", CLOSE).map(|()| inner)
    }

    /// The next operator, if it binds at least as tightly as `binding`, with the binding of its right side.
    fn operator(&mut self, binding: u8) -> Option<(Operator, u8)> {
        let rest = self.rest();
        let &(token, operator, own, right) = OPERATORS.iter().find(|(token, ..)| rest.starts_with(token))?;
        (own >= binding && self.eat(token)).then_some((operator, right))
    }

    /// Operators that bind at least as tightly as `binding`, by precedence climbing.
    pub fn arithmetic(&mut self, binding: u8) -> Result<Syntax> {
        let (depth, start) = (self.depth, self.start());
        self.enter_nesting()?;
        let (mut left, mut compared) = (self.operand()?, false);
        while let Some((operator, right)) = self.operator(binding) {
            self.enter_link()?;
            if std::mem::replace(&mut compared, operator.compares()) && operator.compares() {
                return Err(self.error_from(start, "comparisons do not chain; join them with `&`, as in 1 < x & x < 2"));
            }
            left = match if operator.compares() { self.string()? } else { None } {
                Some(text) => with_text(left, operator, text).map_err(|why| self.error_from(start, why))?,
                None => left.binary(operator, self.arithmetic(right)?),
            };
        }
        self.depth = depth;
        // A chain of operators deepens the tree without any recursion here, so check its height too.
        if self.coefficient.is_some() { Ok(left) } else { self.allow(left.height()).map(|()| left) }
    }

    fn operand(&mut self) -> Result<Syntax> {
        if let Some(find) = self.coefficient
            && let Some(length) = find(self.start())?
        {
            let span = self.at..self.at + length;
            self.at = span.end;
            return Ok(Expression::Column(Name { text: String::new(), span, pattern: false, constant: None }));
        }
        if self.eat("-") || self.eat("−") {
            return Ok(self.arithmetic(SIGN)?.unary(Function::Negate));
        }
        if self.eat("+") {
            return self.arithmetic(SIGN);
        }
        if self.eat("!") {
            return Ok(self.arithmetic(NOT)?.unary(Function::Not));
        }
        if self.eat("(") {
            return self.bracketed();
        }
        if let Some(truth) = self.truth() {
            return Ok(Expression::Number(truth.into()));
        }
        let rest = self.rest();
        if rest.starts_with(['"', '\'']) {
            return Err(self
                .error(r#"text goes on the right of a comparison, as in I(arm == "b"); a name goes in back quotes"#));
        }
        if rest.starts_with(|c: char| c.is_ascii_digit() || c == '.')
            && let Ok((number, length)) = fast_float2::parse_partial(rest)
            && !rest[length..].starts_with(super::is_name_part)
        {
            self.at += length;
            return Ok(Expression::Number(number));
        }
        let constant = matches!(self.word(), "pi" | "np.pi").then_some(PI);
        let name = self.name(false)?;
        self.call_or_column(Name { constant: constant.filter(|_| !name.pattern), ..name }, false)
    }

    /// Only a `whole` term may have several columns.
    pub fn call_or_column(&mut self, mut name: Name, whole: bool) -> Result<Syntax> {
        if name.text == "splines" && self.eat("::") {
            name = self.name(false)?;
        }
        if !self.eat("(") {
            return Ok(Expression::Column(name));
        }
        if let Some(curve) = self.self_starting(&name)? {
            return Ok(curve);
        }
        let (start, called) = (name.span.start, name.text.strip_prefix("np.").unwrap_or(&name.text));
        let function = Function::NAMED.iter().find(|(known, _)| *known == called).map(|(_, function)| *function);
        if let Some(part) = DatePart::ALL.into_iter().find(|part| part.name() == called) {
            return match self.bracketed()? {
                Expression::Column(column) => Ok(Expression::Date(part, column)),
                _ => Err(self.error_from(start, format!("expected one column of dates, as in {called}(date)"))),
            };
        }
        let finish: fn(&mut Self, Syntax) -> Result<Syntax> = match called {
            "log" => Self::logarithm,
            "pmin" | "minimum" => |parser, first| parser.extreme(Operator::Least, first),
            "pmax" | "maximum" => |parser, first| parser.extreme(Operator::Greatest, first),
            "ifelse" | "where" => Self::if_else,
            "lag" => Self::lag,
            "scale" => Self::scale,
            "poly" if whole => Self::poly,
            "ns" if whole => Self::spline,
            _ if called == "I" || function.is_some() => {
                let argument = self.bracketed()?;
                return Ok(function.into_iter().fold(argument, Expression::unary));
            }
            "poly" | "ns" | "offset" | "each" | "C" | "factor" | "as.factor" | "relevel"
                if self.parameters.is_some() =>
            {
                return Err(self.error_from(
                    start,
                    format!("`{called}` does not combine with a curve, which is plain arithmetic"),
                ));
            }
            "poly" | "ns" | "offset" | "each" | "C" | "factor" | "as.factor" | "relevel" => {
                return Err(self.error_from(start, format!("`{called}` goes around a whole term, on the right of `~`")));
            }
            _ => {
                let known = Function::NAMED.map(|(name, _)| name).join(", ");
                let message = format!(
                    "there is no function {} here; the functions are {known}, pmin, pmax, ifelse, I, lag, scale, year, quarter, month, weekday, yday and, around a whole term, C, factor, poly, ns, offset and each",
                    quote(&name.text)
                );
                return Err(self.error_from(start, message));
            }
        };
        let first = self.arithmetic(0)?;
        finish(self, first)
    }

    fn logarithm(&mut self, x: Syntax) -> Result<Syntax> {
        let natural = x.unary(Function::Log);
        if !self.eat(",") {
            return self.expect(")", CLOSE).map(|()| natural);
        }
        self.eat_before("base", "=");
        Ok(natural.binary(Operator::Divide, self.bracketed()?.unary(Function::Log)))
    }

    fn extreme(&mut self, operator: Operator, mut all: Syntax) -> Result<Syntax> {
        self.expect(",", "expected a second value, as in pmax(x, 0)")?;
        loop {
            self.enter_nesting()?;
            all = all.binary(operator, self.arithmetic(0)?);
            if !self.eat(",") {
                return self.expect(")", CLOSE).map(|()| all);
            }
        }
    }

    fn if_else(&mut self, test: Syntax) -> Result<Syntax> {
        let usage = "expected ifelse(test, yes, no)";
        let yes = self.expect(",", usage).and_then(|()| self.arithmetic(0))?;
        let no = self.expect(",", usage).and_then(|()| self.bracketed())?;
        Ok(Expression::IfElse([test, yes, no].into()))
    }

    fn lag(&mut self, x: Syntax) -> Result<Syntax> {
        let usage = r#"expected lag(x), lag(x, 4), lag(x, rows=1), or a time in y, q, mo, w, d, h, min, s or ms as in lag(x, "7d")"#;
        let count = |parser: &mut Self| parser.count(u32::MAX as usize, "a lag").map(|count| count as u32);
        let lag = if !self.eat(",") {
            Lag::Steps(1)
        } else if self.eat_before("rows", "=") {
            Lag::Rows(count(self)?)
        } else if let (start, Some(text)) = (self.start(), self.string()?) {
            let lag = quantity(text).and_then(|(number, unit)| {
                seconds(number, &unit).map(Lag::Seconds).or(months(number, &unit).map(Lag::Months))
            });
            lag.ok_or_else(|| self.error_from(start, usage))?
        } else if self.word().contains(char::is_alphabetic) {
            return Err(self.error(usage));
        } else {
            Lag::Steps(count(self)?)
        };
        self.expect(")", usage).map(|()| Expression::Lag(lag, x.into()))
    }

    /// `, name = TRUE` or `, name = FALSE`, if that comes next.
    fn switch(&mut self, name: &str) -> Option<bool> {
        let at = self.at;
        let value = (self.eat(",") && self.eat_before(name, "=")).then(|| match self.word() {
            short @ ("T" | "F") if self.eat(short) => Some(short == "T"),
            _ => self.truth(),
        });
        if value.flatten().is_none() {
            self.at = at;
        }
        value.flatten()
    }

    fn scale(&mut self, x: Syntax) -> Result<Syntax> {
        let (centre, scale) = (self.switch("center"), self.switch("scale").unwrap_or(true));
        let centre = centre.or_else(|| self.switch("center")).unwrap_or(true);
        self.expect(")", "expected scale(x), perhaps with center=FALSE or scale=FALSE")?;
        Ok(Expression::Basis(Expansion::Scale { centre, scale }, 0, x.into()))
    }

    fn poly(&mut self, x: Syntax) -> Result<Syntax> {
        let usage = "expected poly(x, 3) or poly(x, 3, raw=TRUE)";
        self.expect(",", usage)?;
        self.eat_before("degree", "=");
        let degree = self.count(MAX_DEGREE, "the degree")?;
        let basis = if self.switch("raw") == Some(true) { Expansion::Powers(degree) } else { Expansion::Poly(degree) };
        self.expect(")", usage).map(|()| Expression::Basis(basis, 0, x.into()))
    }

    fn spline(&mut self, x: Syntax) -> Result<Syntax> {
        let usage = "expected ns(x, df=4); the knots are the group's quantiles";
        self.expect(",", usage)?;
        if !self.eat_before("df", "=") && self.word().contains(char::is_alphabetic) {
            return Err(self.error(usage));
        }
        let columns = self.count(MAX_TERMS, "df")?;
        self.expect(")", usage).map(|()| Expression::Basis(Expansion::Spline(columns), 0, x.into()))
    }
}

/// Whether the name is that of a function of numbers alone.
pub(crate) fn is_function(name: &str) -> bool {
    let name = name.strip_prefix("np.").unwrap_or(name);
    ["pmin", "pmax", "minimum", "maximum", "ifelse", "where"].contains(&name)
        || Function::NAMED.iter().any(|(known, _)| *known == name)
}

/// A comparison with text: a label for `==` and `!=`, and otherwise a time.
fn with_text(left: Syntax, operator: Operator, text: &str) -> Result<Syntax, &'static str> {
    match (left, operator) {
        (left, Operator::Unequal) => Ok(with_text(left, Operator::Equal, text)?.unary(Function::Not)),
        (Expression::Column(column), Operator::Equal) => Ok(Expression::Is(column, text.to_owned())),
        (Expression::Lag(lag, inner), Operator::Equal) => {
            Ok(Expression::Lag(lag, with_text(*inner, operator, text)?.into()))
        }
        (_, Operator::Equal) => Err("only a column can equal text"),
        (left, _) => {
            let instant = cells::instant(text.trim()).value(None).ok().filter(|instant| instant.short_year.is_none());
            let nanos = instant.ok_or(r#"text has no order here, unless it is a date such as "2024-03-01""#)?.nanos;
            // Convert to days exactly as a column of times is converted, so that equal times compare as equal.
            Ok(left.binary(operator, Expression::Number(nanos as f64 / NANOS_PER_DAY as f64)))
        }
    }
}
