//! What follows `|`: absorbed effects, as in `firm + firm^year`, and instruments, as in `price ~ cost + tax`.

use std::ops::Range;

use super::{
    Expression,
    lexer::{Parser, error_at},
    parser::{Atom, TermSyntax},
    resolver::Resolver,
};
use crate::base::error::Result;

const SHAPE: &str = "a formula has at most `y ~ terms | effects | instrumented ~ instruments`, in that order";

const EFFECTS: &str =
    "absorbed effects are columns joined by `+`, and combined by `^`, as in `y ~ x | firm + firm^year`";

#[derive(Default)]
pub(super) struct Bars {
    /// The categories that each effect combines.
    pub effects: Vec<Vec<Atom>>,
    /// The instrumented terms and their instruments, each with its place.
    pub stages: Option<[(TermSyntax, Range<usize>); 2]>,
}

/// The part of a formula that instruments bring. Both are terms, as the formula's own are.
#[derive(Clone, Debug, Default)]
pub(crate) struct Instrumenting {
    /// These are among the formula's terms too.
    pub instrumented: Vec<Vec<usize>>,
    /// Without the formula's other terms, which are their own instruments.
    pub instruments: Vec<Vec<usize>>,
}

impl Bars {
    pub fn atoms(&self, taken: bool) -> impl Iterator<Item = &Atom> {
        let stages = self.stages.iter().flatten().flat_map(move |(node, _)| node.atoms(taken));
        self.effects.iter().flatten().chain(stages)
    }
}

impl Parser<'_> {
    pub(super) fn bars(&mut self) -> Result<Bars> {
        let (mut bars, start) = (Bars::default(), self.start());
        if !self.eat("|") {
            return Ok(bars);
        }
        let inside = self.at;
        match self.effects() {
            Ok(effects) if self.rest().is_empty() || self.rest().starts_with('|') => bars.effects = effects,
            // A later `~` shows that these were instrumented terms, and not fixed effects.
            _ if self.text[inside..].split(" | ").next().is_some_and(|own| own.contains('~')) => self.at = start,
            Ok(_) => return Err(self.error(EFFECTS)),
            Err(error) => return Err(error),
        }
        if self.eat("|") {
            let instrumented = self.side()?;
            self.expect(
                "~",
                "expected `~` between the instrumented terms and their instruments; effects are joined by `+`",
            )?;
            bars.stages = Some([instrumented, self.side()?]);
        }
        if self.rest().starts_with(['|', '~']) {
            return Err(self.error(SHAPE));
        } else if self.listing.is_some() && bars.stages.is_some() {
            return Err(self.error_from(start, "each(...) does not combine with instruments: fit each candidate alone"));
        }
        Ok(bars)
    }

    fn side(&mut self) -> Result<(TermSyntax, Range<usize>)> {
        let start = self.start();
        Ok((self.sum()?, start..self.at))
    }

    /// Parses the fixed effects. `0` means that there are none.
    fn effects(&mut self) -> Result<Vec<Vec<Atom>>> {
        if self.word() == "0" && self.eat("0") {
            return Ok(Vec::new());
        }
        let mut effects = vec![vec![self.effect()?]];
        loop {
            match effects.last_mut() {
                Some(last) if self.eat("^") => last.push(self.effect()?),
                _ if self.eat("+") => effects.push(vec![self.effect()?]),
                _ => return Ok(effects),
            }
        }
    }

    fn effect(&mut self) -> Result<Atom> {
        let (start, depth) = (self.start(), self.depth);
        if self.word().is_empty() && !self.rest().starts_with('`') {
            return Err(self.error(EFFECTS));
        }
        let atom = self.factor()?;
        self.depth = depth;
        match &atom.expression {
            Expression::Column(name) if !name.pattern => Ok(atom),
            _ => Err(self.error_from(start, EFFECTS)),
        }
    }
}

impl Resolver<'_> {
    /// Each distinct effect's columns.
    pub(super) fn effects(&self, bars: &Bars) -> Result<Vec<Vec<usize>>> {
        let mut effects: Vec<Vec<usize>> = Vec::new();
        for atoms in &bars.effects {
            let column = |atom: &Atom| {
                let why = || error_at(self.text, atom.span.clone(), "an absorbed effect must be a column of the table");
                self.named(atom)?.pop().ok_or_else(why)
            };
            let mut columns = atoms.iter().map(column).collect::<Result<Vec<_>>>()?;
            columns.sort_unstable();
            columns.dedup();
            effects.extend((!effects.contains(&columns)).then_some(columns));
        }
        Ok(effects)
    }

    /// `terms` are those before the bar.
    pub(super) fn instrumenting(&mut self, bars: &Bars, terms: &[Vec<usize>]) -> Result<Option<Instrumenting>> {
        let Some([left, right]) = &bars.stages else { return Ok(None) };
        let (text, intercept) = (self.text, self.intercept);
        let mut side = |(node, span): &(TermSyntax, Range<usize>)| {
            let own = self.terms(node, true, false)?;
            match own.is_empty() || self.intercept != intercept {
                true => {
                    Err(error_at(text, span.clone(), "both sides of an instrument's `~` take terms, and no `0` or `1`"))
                }
                false => Ok(own),
            }
        };
        let (instrumented, mut instruments) = (side(left)?, side(right)?);
        if instrumented.iter().any(|term| terms.contains(term)) {
            return Err(error_at(text, left.1.clone(), "an instrumented term must not stand before the `|` as well"));
        }
        instruments.retain(|term| !terms.contains(term));
        Ok(Some(Instrumenting { instrumented, instruments }))
    }
}
