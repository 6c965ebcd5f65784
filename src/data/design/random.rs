//! A design's random terms. Each is coded like a formula of its own, with a layout for each of the main design's.

use super::{
    Design, Values,
    coding::Coding,
    sources::{CodedTerms, Plain},
};
use crate::{
    data::formula::{Formula, RandomPart},
    numeric::batch::{Columns, RandomTerm, Source},
};

pub(super) struct RandomCoding {
    formula: Formula,
    coding: Coding,
}

impl Design {
    /// Codes the random terms, once the fixed ones are.
    pub(super) fn code_random_terms(&mut self) {
        for RandomPart { terms, intercept, .. } in self.plan.formula.random.clone() {
            let targets = std::mem::take(&mut self.plan.formula.targets);
            let formula = Formula { terms, intercept, ..self.plan.formula.clone() };
            self.plan.formula.targets = targets;
            let seen = self.coding.layouts.iter().map(|layout| layout.seen.clone()).collect();
            let coding = Coding::new(&formula, &self.values.levels, seen);
            for (_, main) in coding.layouts.iter().zip(&mut self.coding.layouts).filter(|(own, _)| own.overfull) {
                (main.overfull, main.columns) = (true, Vec::new());
            }
            self.random.push(RandomCoding { formula, coding });
        }
    }

    /// A layout's slopes of one random term.
    fn random_slopes(&self, term: usize, layout: usize) -> CodedTerms<'_> {
        let RandomCoding { formula, coding } = &self.random[term];
        CodedTerms { coding, formula, values: &self.values, columns: &coding.layouts[layout].columns }
    }

    /// The number of effects that each random term has in a level.
    pub fn random_widths(&self, layout: usize) -> Vec<usize> {
        let width = |own: &RandomCoding| usize::from(own.formula.intercept) + own.coding.layouts[layout].columns.len();
        self.random.iter().map(width).collect()
    }

    /// The names of one random term's effects.
    pub fn random_names(&self, term: usize, layout: usize) -> Vec<String> {
        let RandomCoding { formula, coding } = &self.random[term];
        let slopes = coding.layouts[layout]
            .columns
            .iter()
            .map(|&column| coding.columns[column].name(formula, &self.values.levels));
        formula.intercept.then(|| "Intercept".to_owned()).into_iter().chain(slopes).collect()
    }

    /// Writes the columns of all random terms in some rows of `values`, which are the design's own or new ones that have
    /// this `planned` formula.
    pub fn read_random(
        &self,
        (values, planned): (&Values, &Formula),
        layout: usize,
        rows: std::ops::Range<usize>,
        out: &mut Vec<f64>,
    ) {
        out.clear();
        for (term, RandomCoding { formula, .. }) in self.random.iter().enumerate() {
            let formula = &Formula { variables: planned.variables.clone(), ..formula.clone() };
            let slopes = CodedTerms { values, formula, ..self.random_slopes(term, layout) };
            let start = out.len() + usize::from(formula.intercept) * rows.len();
            out.resize(start + slopes.width() * rows.len(), 1.0);
            slopes.read(0..slopes.width(), rows.clone(), &mut out[start..]);
        }
    }

    /// The random terms of a batch. `slopes` makes a term's from those in each layout.
    pub(super) fn random_terms<'a>(
        &'a self,
        slopes: impl Fn(Box<dyn Fn(usize) -> CodedTerms<'a> + Send + Sync + 'a>) -> Columns<'a>,
    ) -> Vec<RandomTerm<'a>> {
        let (formula, mut variables) = (&self.plan.formula, &self.effects[..]);
        let terms = formula.random.iter().zip(&formula.effects).enumerate().map(|(term, (part, needs))| {
            let variables = variables.split_off(..needs.len()).unwrap_or_default();
            RandomTerm {
                codes: Columns::new(Plain { values: &self.values, variables, targets: false }),
                intercept: part.intercept,
                slopes: slopes(Box::new(move |layout| self.random_slopes(term, layout))),
                is_correlated: part.is_correlated,
            }
        });
        terms.collect()
    }
}
