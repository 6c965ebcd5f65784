//! The bounds on single terms of a linear model, and how an option names a term.

use std::sync::Arc;

use super::Design;
use crate::{
    base::{
        error::{Result, refuse},
        text::{first_few, quote},
    },
    numeric::spec::UNBOUNDED,
};

impl Design {
    /// The coded columns that an option names: one by its name, or all of a term's by the term's. `None` if there is no
    /// such column or term. A part of a larger table may lack a term's level, and then has none.
    pub fn columns_named(&self, wanted: &str) -> Option<Vec<usize>> {
        // Commas separate the items of an option, so a name may be written without its own.
        let bare = |name: &str| name.replace(|c: char| c.is_whitespace() || c == '`' || c == ',', "");
        let (formula, wanted) = (&self.plan.formula, bare(wanted));
        let labels = Vec::from_iter(formula.term_labels().iter().map(|label| bare(label)));
        let is_wanted = |&column: &usize| {
            let column = &self.coding.columns[column];
            labels[column.term] == wanted || bare(&column.name(formula, &self.values.levels)) == wanted
        };
        let columns = Vec::from_iter((0..self.coding.columns.len()).filter(is_wanted));
        let is_of_term = labels.iter().any(|label| wanted.split('[').next() == Some(label));
        (!columns.is_empty() || (is_of_term && (self.plan.roles.partial || !wanted.contains('[')))).then_some(columns)
    }

    /// Gives each coded column the tightest of the bounds that name it.
    pub(super) fn code_bounds(&mut self) {
        let mut bounds = vec![UNBOUNDED; if self.plan.roles.bounds.is_empty() { 0 } else { self.coding.columns.len() }];
        for (name, [lower, upper]) in &self.plan.roles.bounds {
            for column in self.columns_named(name).unwrap_or_default() {
                bounds[column] = [bounds[column][0].max(*lower), bounds[column][1].min(*upper)];
            }
        }
        self.bounds = bounds;
    }

    pub(super) fn check_bounds(&self) -> Result<()> {
        if let Some((name, _)) = self.plan.roles.bounds.iter().find(|(name, _)| self.columns_named(name).is_none()) {
            if name == "Intercept" {
                refuse!("the intercept cannot be bounded; write `- 1` in the formula, and bound a column of ones");
            }
            let names = &self.term_names()[usize::from(self.plan.formula.intercept)..];
            refuse!("there is no term {} to bound; the terms are {}", quote(name), first_few(names, 12));
        }
        if let Some((column, [lower, upper])) =
            self.coding.columns.iter().zip(&self.bounds).find(|(_, own)| own[0] > own[1])
        {
            let name = column.name(&self.plan.formula, &self.values.levels);
            refuse!("the lower bound of {}, {lower}, is above its upper bound, {upper}", quote(&name));
        }
        Ok(())
    }

    /// The bounds of a layout's columns, or none.
    pub(super) fn bounds_of(&self, layout: usize) -> Arc<[[f64; 2]]> {
        self.coding.layouts[layout].columns.iter().filter_map(|&column| self.bounds.get(column).copied()).collect()
    }
}
