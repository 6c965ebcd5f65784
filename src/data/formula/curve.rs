//! A curve: a right side that is arithmetic in parameters and columns, as in R's `nls`.

use std::ops::Range;

use super::{
    Expression, Formula, Leaf, Names, Operator, Variable,
    arithmetic::ABOVE_OR,
    lexer::{Name, Parser, error_at, is_name_part},
    parser::{Atom, TermSyntax},
    resolver::Resolver,
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        message::{message, opt},
        text::quote,
    },
    numeric::spec::{Curve, MAX_PARAMETERS},
};

/// R's self-starting models, each with the names of its parameters and its arithmetic in those and in `x`.
const SELF_STARTING: [(&str, &[&str], &str); 7] = [
    ("SSfpl", &["A", "B", "xmid", "scal"], "A + (B - A) / (1 + exp((xmid - x) / scal))"),
    ("SSlogis", &["Asym", "xmid", "scal"], "Asym / (1 + exp((xmid - x) / scal))"),
    ("SSmicmen", &["Vm", "K"], "Vm * x / (K + x)"),
    ("SSasymp", &["Asym", "R0", "lrc"], "Asym + (R0 - Asym) * exp(-exp(lrc) * x)"),
    ("SSbiexp", &["A1", "lrc1", "A2", "lrc2"], "A1 * exp(-exp(lrc1) * x) + A2 * exp(-exp(lrc2) * x)"),
    ("SSgompertz", &["Asym", "b2", "b3"], "Asym * exp(-b2 * b3^x)"),
    ("SSweibull", &["Asym", "Drop", "lrc", "pwr"], "Asym - Drop * exp(-exp(lrc) * x^pwr)"),
];

/// A curve whose columns have not been looked up.
#[derive(Clone, Debug)]
pub(crate) struct ParsedCurve {
    pub parameters: Vec<String>,
    body: Expression<Leaf>,
    /// What it reads from the table: columns, comparisons with labels, lags and `scale`.
    pub(super) inputs: Vec<Atom>,
    /// The places where a name stands for a constant.
    constants: Vec<Name>,
}

/// Whether the text calls a self-starting model, and so is a curve even without a list of parameters.
pub(super) fn is_self_starting(text: &str) -> bool {
    let is_call = |(at, name): (usize, &str)| {
        !text[..at].ends_with(is_name_part) && text[at + name.len()..].trim_start().starts_with('(')
    };
    SELF_STARTING.iter().any(|(name, ..)| text.match_indices(name).any(is_call))
}

impl Parser<'_> {
    /// The rest of a call of a self-starting model, if `name` is one. Its arguments that are bare names are parameters.
    pub(super) fn self_starting(&mut self, name: &Name) -> Result<Option<Expression<Name>>> {
        let Some(&(model, formal, arithmetic)) = SELF_STARTING.iter().find(|own| own.0 == name.text) else {
            return Ok(None);
        };
        let usage = format!("expected {model}(x, {}), or {model}(x) for those names", formal.join(", "));
        let (input, mut arguments, mut parameters) = (self.arithmetic(0)?, Vec::new(), Vec::new());
        let has_arguments = !self.rest().starts_with(')');
        for &own in formal {
            let (start, argument) = match has_arguments {
                true => self.expect(",", &usage).and_then(|()| Ok((self.start(), self.arithmetic(0)?)))?,
                false => (name.span.start, Expression::Column(Name { text: own.to_owned(), ..name.clone() })),
            };
            if let Expression::Column(bare) = &argument
                && bare.span.start == start
            {
                parameters.push(bare.text.clone());
            }
            arguments.push(argument);
        }
        self.expect(")", &usage)?;
        let Some(known) = &mut self.parameters else {
            return Err(self.error_from(name.span.start, format!("`{model}` is a curve, and goes on the right of `~`")));
        };
        for name in parameters {
            known.extend((!known.contains(&name)).then_some(name));
        }
        let mut body = Parser::new(arithmetic).arithmetic(0)?;
        body.rewrite(&mut |part| {
            if let Expression::Column(Name { text, .. }) = part {
                *part = formal.iter().position(|own| own == text).map_or(&input, |at| &arguments[at]).clone();
            }
        });
        // Each argument is copied up to twice, so nested calls could grow without a bound.
        self.allow(body.parts().count() / 10).map(|()| Some(body))
    }

    /// The whole right side of a curve.
    pub(super) fn curve(&mut self, parameters: &[String]) -> Result<ParsedCurve> {
        self.parameters = Some(parameters.iter().map(|name| name.trim().to_owned()).collect());
        let (start, body) = (self.start(), self.arithmetic(ABOVE_OR)?);
        if self.rest().starts_with('|') {
            let why = "a curve does not combine with absorbed effects or instruments; for one in each group, use";
            return Err(self.error(message!("{why} {}", opt("by"))));
        } else if !self.rest().is_empty() {
            return Err(self.error("expected an operator; a curve is arithmetic, with `*` between its factors"));
        }
        let parameters = self.parameters.take().unwrap_or_default();
        if parameters.is_empty() {
            refuse!("the curve has no parameter; name them with {}", opt("parameters"));
        } else if parameters.len() > MAX_PARAMETERS {
            refuse!("the curve has {} parameters, and the limit is {MAX_PARAMETERS}", parameters.len());
        }
        for (at, name) in parameters.iter().enumerate() {
            if parameters[..at].contains(name) {
                refuse!("{} names {} twice", opt("parameters"), quote(name));
            } else if body.columns().iter().all(|used| used.text != *name) {
                refuse!("the formula does not use the parameter {}", quote(name));
            }
        }
        // `(1 | g)` and `(a | g)` would otherwise be read as a logical or.
        let is_random_term = |part: &Expression<Name>| match part {
            Expression::Binary(Operator::Or, left, _) => match &**left {
                Expression::Column(name) => parameters.contains(&name.text),
                own => matches!(own, Expression::Number(_) | Expression::Binary(Operator::Add, ..)),
            },
            _ => false,
        };
        if body.parts().any(is_random_term) {
            refuse!(
                "a curve does not combine with random terms; fit one for each level with {}, and add {}",
                opt("by"),
                opt("pool")
            );
        }
        let mut curve =
            ParsedCurve { parameters, body: Expression::Number(0.0), inputs: Vec::new(), constants: Vec::new() };
        curve.body = curve.with_leaves(&body, self.text, &(start..self.at))?;
        Ok(curve)
    }
}

impl ParsedCurve {
    /// Replaces each name by a parameter or an input, and lists the inputs that are new.
    fn with_leaves(&mut self, part: &Expression<Name>, text: &str, span: &Range<usize>) -> Result<Expression<Leaf>> {
        if let Some(arithmetic) = part.map_operands(&mut |operand| self.with_leaves(operand, text, span))? {
            return Ok(arithmetic);
        }
        let parameter = |name: &Name| self.parameters.iter().position(|own| *own == name.text);
        if let Expression::Column(name) = part {
            if let Some(index) = parameter(name) {
                return Ok(Expression::Column(Leaf::Parameter(index)));
            } else if let Some(constant) = name.constant {
                self.constants.push(name.clone());
                return Ok(Expression::Number(constant));
            }
        }
        for name in part.columns() {
            if name.pattern {
                return Err(error_at(text, name.span.clone(), "the right side of a curve cannot have a pattern"));
            } else if parameter(name).is_some() {
                let why = "a parameter cannot stand in `lag` or `scale`, or be compared with text";
                return Err(error_at(text, name.span.clone(), why));
            }
        }
        let spelled = |own: &Expression<Name>| own.try_map(&mut |name, _| Ok::<_, ()>(name.text.clone()));
        let known = self.inputs.iter().position(|input| spelled(&input.expression) == spelled(part));
        Ok(Expression::Column(Leaf::Input(known.unwrap_or_else(|| {
            let span = if let Expression::Column(name) = part { &name.span } else { span }.clone();
            self.inputs.push(Atom { span, expression: part.clone(), category: None, shortened: false });
            self.inputs.len() - 1
        }))))
    }

    /// The number of columns that it reads.
    pub fn width(&self) -> usize {
        self.inputs.len()
    }

    /// The curve over `width` terms, of which `places` has each input's.
    pub fn compile(&self, places: &[usize], width: usize) -> Result<Curve> {
        let (graph, root) = self.body.graph(places);
        Curve::of_graph(graph, root, self.parameters.len(), width)
    }

    /// The names of its inputs, where each is a plain column.
    pub fn input_names(&self) -> Option<Vec<&str>> {
        let name = |input: &'_ Atom| matches!(input.expression, Expression::Column(_));
        let names = self.inputs.iter().flat_map(|input| input.expression.columns());
        self.inputs.iter().all(name).then(|| names.map(|name| name.text.as_str()).collect())
    }

    /// Its inputs as the terms of a linear formula, which reserves their columns.
    pub(super) fn as_terms(&self) -> TermSyntax {
        TermSyntax::Sum(self.inputs.iter().map(|input| (true, TermSyntax::Atom(input.clone()))).collect())
    }

    /// Refuses a name that would have two meanings.
    pub(super) fn check_names(&self, resolver: &Resolver<'_>, names: &Names<'_>) -> Result<()> {
        let is_column = |name: &str| names.all.iter().any(|column| column.trim() == name);
        let is_matrix = |name: &str| resolver.matrices.iter().flatten().any(|matrix| matrix.0 == name);
        if let Some(name) = self.parameters.iter().find(|name| is_column(name) || is_matrix(name)) {
            refuse!("{} is both a parameter and a column of the data; give the parameter another name", quote(name));
        } else if let Some(name) = self.constants.iter().find(|name| is_column(&name.text)) {
            let why = "this is a column and a constant; write the column in back quotes, or the constant as np.pi";
            return Err(error_at(resolver.text, name.span.clone(), why));
        }
        for name in self.inputs.iter().flat_map(|input| input.expression.columns()) {
            if is_matrix(&name.text) {
                return Err(error_at(resolver.text, name.span.clone(), "only the targets of a curve can be a matrix"));
            } else if let (false, Err(why)) = (names.has(&name.text), names.find(&name.text)) {
                let why = message!("{why}. If it is a parameter, add it to {}", opt("parameters"));
                return Err(error_at(resolver.text, name.span.clone(), why));
            }
        }
        Ok(())
    }

    /// Gives a formula the parameters as its terms, and the inputs.
    pub(super) fn complete(&self, formula: Formula, resolver: &Resolver<'_>) -> Result<Formula> {
        Ok(Formula {
            variables: self.parameters.iter().map(|name| Variable::plain(name, Expression::Number(1.0))).collect(),
            terms: (0..self.parameters.len()).map(|parameter| vec![parameter]).collect(),
            intercept: false,
            curve_inputs: Some(self.inputs.iter().map(|input| resolver.variable(input, None)).collect::<Result<_>>()?),
            ..formula
        })
    }
}

/// Adds advice to the error of a linear formula that looks like a curve. `names` are the table's, if they are known.
pub(super) fn with_advice(error: Error, text: &str, names: Option<&Names<'_>>) -> Error {
    let mut parser = Parser::new(text.split_once('~').map_or("", |(_, right)| right));
    let Some(body) = parser.arithmetic(ABOVE_OR).ok().filter(|_| parser.rest().is_empty()) else { return error };
    let mut unknown: Vec<&str> = Vec::new();
    for name in body.columns().into_iter().filter(|name| name.constant.is_none() && !name.pattern) {
        let is_new = names.is_none_or(|names| !names.has(&name.text)) && !unknown.contains(&name.text.as_str());
        unknown.extend(is_new.then_some(name.text.as_str()));
    }
    // One unknown name in a sum or a product is more likely a misspelt column.
    let is_curved = |part: &Expression<Name>| {
        let is_like_terms = match part {
            Expression::Binary(Operator::Multiply | Operator::Divide, ..) => unknown.len() < 2,
            Expression::Binary(operator, ..) => matches!(operator, Operator::Add | Operator::Subtract),
            _ => false,
        };
        let columns = part.columns();
        !is_like_terms && columns.len() > 1 && columns.iter().any(|name| unknown.contains(&name.text.as_str()))
    };
    match names {
        _ if !body.parts().any(is_curved) => error,
        Some(_) => error.and(message!(
            "This looks like a curve. To fit one, name its parameters with {}: {}",
            opt("parameters"),
            crate::base::text::printable(&unknown.join(","), 200)
        )),
        None => error.and(message!("If this is a curve, name its parameters with {}", opt("parameters"))),
    }
}
