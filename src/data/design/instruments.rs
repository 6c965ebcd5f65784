//! A design's absorbed effects and instruments.

use std::collections::BTreeSet;

use super::{
    Design, Plan,
    coding::{Coding, ColumnLayout},
    sources::CodedTerms,
};
use crate::{
    base::error::{Result, refuse},
    data::formula::{Formula, Instrumenting},
};

/// The design of the first stage. It has a layout for each of the main design's.
pub(super) struct FirstStage {
    formula: Formula,
    /// Its layouts hold only the instruments, though those are coded beside the other terms.
    coding: Coding,
}

impl Plan {
    /// The needs that effects are made of.
    pub fn absorbed(&self) -> BTreeSet<usize> {
        self.formula.effects.iter().flatten().copied().collect()
    }
}

impl Design {
    /// Refuses too few instruments. Where categories are among them, only each group's levels can tell.
    pub(super) fn require_instruments(&self) -> Result<()> {
        let (formula, levels) = (&self.plan.formula, &self.values.levels);
        let Some(Instrumenting { instrumented, instruments }) = &formula.instrumenting else { return Ok(()) };
        let [needed, given] =
            [instrumented, instruments].map(|all| all.iter().map(|own| formula.width_of(own)).sum::<usize>());
        if given < needed && instruments.iter().flatten().all(|&variable| levels[variable].is_none()) {
            refuse!(
                "each instrumented term needs an instrument of its own, beside the terms before the `|`; the formula has {needed} of the first and {given} of the second"
            );
        }
        Ok(())
    }

    /// Codes the instruments, once the terms are.
    pub(super) fn code_instruments(&mut self) {
        let Some(Instrumenting { instrumented, instruments }) = &self.plan.formula.instrumenting else { return };
        let own = self.plan.formula.terms.iter().filter(|term| !instrumented.contains(term));
        let mut terms: Vec<Vec<usize>> = own.chain(instruments).cloned().collect();
        terms.sort_by_key(Vec::len);
        let formula = Formula { terms, targets: Vec::new(), ..self.plan.formula.clone() };
        let seen = self.coding.layouts.iter().map(|layout| layout.seen.clone()).collect();
        let mut coding = Coding::new(&formula, &self.values.levels, seen);
        for (ColumnLayout { columns, overfull, .. }, main) in coding.layouts.iter_mut().zip(&mut self.coding.layouts) {
            columns.retain(|&column| instruments.contains(&formula.terms[coding.columns[column].term]));
            if *overfull {
                (main.overfull, main.columns) = (true, Vec::new());
            }
        }
        self.first_stage = Some(FirstStage { formula, coding });
    }

    /// A layout's instruments, unless it has too many terms to be fitted.
    pub(super) fn instruments(&self, layout: usize) -> Option<CodedTerms<'_>> {
        let FirstStage { formula, coding } = self.first_stage.as_ref().filter(|_| !self.is_overfull(layout))?;
        Some(CodedTerms { coding, formula, values: &self.values, columns: &coding.layouts[layout].columns })
    }

    /// The places of the instrumented ones among a layout's columns.
    pub(super) fn instrumented(&self, layout: usize) -> Vec<usize> {
        let Formula { terms, instrumenting: Some(own), .. } = &self.plan.formula else { return Vec::new() };
        let columns = self.coding.layouts[layout].columns.iter().enumerate();
        let is_instrumented = |column: usize| own.instrumented.contains(&terms[self.coding.columns[column].term]);
        columns.filter(|&(_, &column)| is_instrumented(column)).map(|(place, _)| place).collect()
    }
}
