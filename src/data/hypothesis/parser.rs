//! Reads a hypothesis: arithmetic of the formula's terms, set equal, and joined by commas.

use crate::{
    base::{
        error::{Error, Result},
        text::{first_few, nearest, quote},
    },
    data::formula::{
        Expression, Formula, Function, Leaf, Operator, Origin, is_function, is_name_part, parse_equalities,
    },
};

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

/// What a hypothesis sets to zero.
pub(super) struct Equations {
    pub sums: Vec<LinearCombination>,
    /// Empty if the sums themselves are zero. Otherwise these are, whose parameters are the sums.
    pub functions: Vec<Expression<Leaf>>,
}

/// A part of a hypothesis, which stays a linear combination for as long as it can.
enum Operand {
    Linear(LinearCombination),
    Nonlinear(Expression<Leaf>),
}

pub(super) fn parse(text: &str, formula: &Formula) -> Result<Equations> {
    let at = |start: usize| Parser { text, rest: &text[start..], formula };
    let mut differences = Vec::new();
    for mut sides in parse_equalities(text, &|start| at(start).coefficient())? {
        sides.extend((sides.len() == 1).then_some(Expression::Number(0.0)));
        differences.extend(sides.windows(2).map(|pair| pair[0].clone().binary(Operator::Subtract, pair[1].clone())));
    }
    if differences.iter().any(|difference| difference.columns().is_empty()) {
        return fault("each of its parts must name a term");
    }
    let (mut equations, mut stack) = (Equations { sums: Vec::new(), functions: Vec::new() }, Vec::new());
    for part in differences.iter().flat_map(Expression::parts) {
        let operands = stack.split_off(stack.len() - part.operands().count());
        stack.push(match *part {
            Expression::Column(start) => {
                Operand::Linear(LinearCombination { parts: vec![(1.0, at(start).reference()?)], constant: 0.0 })
            }
            _ => equations.combine(part, operands)?,
        });
    }
    let is_linear = equations.sums.is_empty();
    for difference in stack {
        match difference {
            Operand::Linear(sum) if is_linear => equations.sums.push(sum),
            other => {
                let function = equations.as_function(other);
                equations.functions.push(function);
            }
        }
    }
    let is_finite =
        |sum: &LinearCombination| sum.constant.is_finite() && sum.parts.iter().all(|(factor, _)| factor.is_finite());
    if equations.sums.iter().all(is_finite) { Ok(equations) } else { fault("its numbers must be finite") }
}

impl Equations {
    /// Applies the operation of `part` to its operands.
    fn combine(&mut self, part: &Expression<usize>, mut operands: Vec<Operand>) -> Result<Operand> {
        use {
            Expression::{Binary, Number, Unary},
            Operand::Linear,
            std::mem::take,
        };
        let number = |constant| LinearCombination { constant, parts: Vec::new() };
        Ok(Linear(match (part, &mut operands[..]) {
            (Number(constant), _) => number(*constant),
            (Unary(Function::Negate, _), [Linear(sum)]) => take(sum).times(-1.0),
            (Unary(function, _), [Linear(sum)]) if sum.parts.is_empty() => {
                function.apply(std::slice::from_mut(&mut sum.constant));
                take(sum)
            }
            (Binary(operator, ..), [Linear(left), Linear(right)])
                if left.parts.is_empty() && right.parts.is_empty() =>
            {
                operator.apply(std::slice::from_mut(&mut left.constant), &[right.constant]);
                take(left)
            }
            (Binary(Operator::Add, ..), [Linear(left), Linear(right)]) => take(left).plus(take(right)),
            (Binary(Operator::Subtract, ..), [Linear(left), Linear(right)]) => take(left).plus(take(right).times(-1.0)),
            (Binary(Operator::Multiply, ..), [Linear(factor), Linear(sum)] | [Linear(sum), Linear(factor)])
                if factor.parts.is_empty() =>
            {
                take(sum).times(factor.constant)
            }
            (Binary(Operator::Divide, ..), [Linear(sum), Linear(divisor)]) if divisor.parts.is_empty() => {
                take(sum).times(1.0 / divisor.constant)
            }
            _ => {
                let mut operands = operands.into_iter();
                let mut next =
                    |_: &_| Ok::<_, Error>(self.as_function(operands.next().expect("there is one for each")));
                return part
                    .map_operands(&mut next)?
                    .map_or_else(|| fault("it cannot hold text"), |own| Ok(Operand::Nonlinear(own)));
            }
        }))
    }

    fn as_function(&mut self, operand: Operand) -> Expression<Leaf> {
        match operand {
            Operand::Nonlinear(function) => function,
            Operand::Linear(sum) if sum.parts.is_empty() => Expression::Number(sum.constant),
            Operand::Linear(sum) => {
                self.sums.push(sum);
                Expression::Column(Leaf::Parameter(self.sums.len() - 1))
            }
        }
    }
}

fn fault<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::Input(why.into()))
}

/// Reads the name of a coefficient, which `rest` starts with.
struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    formula: &'a Formula,
}

impl<'a> Parser<'a> {
    fn take(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    /// The length of the reference that comes next, or `None` for other arithmetic. A term's name comes first, so
    /// `log(price)` is that term if the formula has it.
    fn coefficient(mut self) -> Result<Option<usize>> {
        let whole = self.rest;
        let starts_number = whole.starts_with(|c: char| c.is_ascii_digit() || c == '.');
        let number = fast_float2::parse_partial::<f64, _>(whole).ok().filter(|_| starts_number);
        let named = self.name().map_or(0, |(_, rest)| whole.len() - rest.len());
        let (word, after) = whole.split_at(whole.find(|c| !is_name_part(c)).unwrap_or(whole.len()));
        let is_arithmetic = whole.starts_with(['(', '+', '-', '−'])
            || word == "pi"
            || (is_function(word) && after.trim_start().starts_with('('));
        if number.is_some_and(|(_, length)| length >= named && !whole[length..].starts_with(is_name_part))
            || (named == 0 && is_arithmetic)
        {
            return Ok(None);
        }
        self.reference().map(|_| Some(whole.len() - self.rest.len()))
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
            let Some((variable, rest)) = self.name() else { return self.unknown(word(self.with_call(whole))) };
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
            |at: &usize| text[at + 1..].trim_start().chars().next().is_none_or(|next| "+-−*/^=,:)<>!&|".contains(next));
        let mut brackets = text.match_indices(']').map(|(at, _)| at);
        let Some(end) = brackets.clone().find(ends).or(brackets.next()) else { return fault("a `[` is not closed") };
        self.rest = &text[end + 1..];
        Ok(Some(text[..end].to_owned()))
    }

    /// The text from `whole` on, with the call that it stands in if some term is such a call too.
    fn with_call(&self, whole: &'a str) -> &'a str {
        let Some(before) = self.text[..self.text.len() - whole.len()].strip_suffix('(') else { return whole };
        let start = before.trim_end_matches(is_name_part).len();
        let call = &self.text[start..=before.len()];
        let is_alike = call.len() > 1 && self.formula.variables.iter().any(|own| own.label.starts_with(call));
        if is_alike { &self.text[start..] } else { whole }
    }

    fn unknown<T>(&self, name: &str) -> Result<T> {
        if name.is_empty() {
            return fault("a term or a number is missing");
        }
        let mut known = self.formula.term_labels();
        known.splice(..0, self.formula.intercept.then(|| INTERCEPT[0].to_owned()));
        let nearest = quote(nearest(name, known.iter().map(String::as_str)).unwrap_or_default());
        fault(format!(
            "there is no term {}; the nearest is {nearest}. The terms are {}",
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
