//! Random terms in lme4's notation: `(1 + x | subject)`, `(x || g)`, `(1 | a/b)` and `(1 | a:b)`.

use std::ops::Range;

use super::{
    Expression, Formula,
    lexer::{Parser, error_at},
    parser::{Atom, TermSyntax},
    resolver::Resolver,
};
use crate::base::{error::Result, text::quote};

const FACTOR: &str =
    "a random term's factor is a column, or several joined by `:` or `/`, as in (1 + x | school/class)";

#[derive(Clone, Debug)]
pub(super) struct RandomSyntax {
    pub span: Range<usize>,
    pub terms: TermSyntax,
    /// The categories that each of its factors combines. `a/b` has two factors.
    pub factors: Vec<Vec<Atom>>,
    is_correlated: bool,
}

/// Coefficients that vary by the levels of one factor.
#[derive(Clone, Debug)]
pub(crate) struct RandomPart {
    /// The factor's, such as `a:b`.
    pub name: String,
    pub intercept: bool,
    /// As the formula's own are.
    pub terms: Vec<Vec<usize>>,
    pub is_correlated: bool,
}

impl Formula {
    /// A random term as it could be written, such as `(1 + x | subject)`.
    pub fn label_of_random(&self, part: &RandomPart) -> String {
        let label =
            |term: &Vec<usize>| Vec::from_iter(term.iter().map(|&own| self.variables[own].label.as_str())).join(":");
        let slopes: String = part.terms.iter().map(|term| format!(" + {}", label(term))).collect();
        format!("({}{slopes} {} {})", u8::from(part.intercept), if part.is_correlated { "|" } else { "||" }, part.name)
    }
}

impl Parser<'_> {
    /// The rest of a random term that began at `start`, from the `|` after its `terms`.
    pub(super) fn random(&mut self, start: usize, terms: TermSyntax) -> Result<TermSyntax> {
        let is_correlated = !self.eat("||") && self.eat("|");
        let mut factors = vec![vec![self.grouping()?]];
        while let Some(nests) =
            [(":", false), ("/", true)].into_iter().find_map(|(sign, nests)| self.eat(sign).then_some(nests))
        {
            self.enter_nesting()?;
            let (last, category) = (factors.len() - 1, self.grouping()?);
            factors.extend(nests.then(|| factors[last].clone()));
            factors.last_mut().expect("there is a first").push(category);
        }
        self.depth -= factors[factors.len() - 1].len() - 1;
        if !self.eat(")") {
            let why = if self.rest().is_empty() { "expected `)` at the end of the random term" } else { FACTOR };
            return Err(self.error(why));
        }
        self.has_random = true;
        Ok(TermSyntax::Random(RandomSyntax { span: start..self.at, terms, factors, is_correlated }.into()))
    }

    fn grouping(&mut self) -> Result<Atom> {
        let (start, word) = (self.start(), self.word());
        if word.parse::<f64>().is_ok_and(f64::is_finite) || (word.is_empty() && !self.rest().starts_with('`')) {
            return Err(self.error(FACTOR));
        }
        let atom = self.factor()?;
        match &atom.expression {
            Expression::Column(name) if !name.pattern => Ok(atom),
            _ => Err(self.error_from(start, FACTOR)),
        }
    }
}

impl Resolver<'_> {
    /// Adds a random term for each of the syntax's factors. It is `added` to the model, and stands `alone`, or is refused.
    pub(super) fn add_random(&mut self, syntax: &RandomSyntax, added: bool, alone: bool) -> Result<()> {
        let text = self.text;
        let error = |why: &str| error_at(text, syntax.span.clone(), why);
        if !(added && alone) {
            return Err(error("a random term can only be added to the fixed terms, as in y ~ x + (1 + x | subject)"));
        }
        let of_fixed = std::mem::replace(&mut self.intercept, true);
        let mut terms = self.terms(&syntax.terms, true, false)?;
        terms.sort_by_key(Vec::len);
        let intercept = std::mem::replace(&mut self.intercept, of_fixed);
        if terms.is_empty() && !intercept {
            return Err(error("a random term needs an intercept or a slope before its `|`, as in (1 | subject)"));
        }
        for atoms in &syntax.factors {
            let (mut columns, mut names) = (Vec::new(), Vec::new());
            for atom in atoms {
                let why = || error_at(text, atom.span.clone(), "a random term's factor must be a column of the table");
                let column = self.named(atom)?.pop().ok_or_else(why)?;
                if columns.contains(&column) {
                    return Err(error_at(text, atom.span.clone(), "a random term's factor names this column twice"));
                }
                columns.push(column);
                names.push(self.variable(atom, None).map(|own| own.aliases.into_iter().next().unwrap_or(own.label))?);
            }
            let part = RandomPart {
                name: names.join(":"),
                intercept,
                terms: terms.clone(),
                is_correlated: syntax.is_correlated,
            };
            let is_same =
                |other: &[usize]| other.len() == columns.len() && other.iter().all(|own| columns.contains(own));
            let repeats = |other: &RandomPart| {
                (other.intercept && intercept) || other.terms.iter().any(|own| terms.contains(own))
            };
            if self.random.iter().any(|(other, own)| is_same(other) && repeats(own)) {
                return Err(error(&format!(
                    "{} already has one of these random effects; a slope alone is written (0 + x | factor)",
                    quote(&part.name)
                )));
            }
            self.random.push((columns, part));
        }
        Ok(())
    }
}
