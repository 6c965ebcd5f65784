//! The quantity that each column held when it was fitted, so that new data with another is refused.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Plan, about};
use crate::{
    base::error::Result,
    data::{formula::Names, labels::Quantity},
};

/// The quantity of each need, where it is known. For the order column it is that of its time line, where 202403 may be
/// a month.
#[derive(Clone, Debug, Default)]
pub(crate) struct Quantities(Vec<Option<Quantity>>);

/// The same by the columns' names, as a saved model holds it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct NamedQuantities {
    columns: BTreeMap<String, Quantity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    order: Option<Quantity>,
}

impl Quantities {
    pub fn get(&self, need: usize) -> Option<Quantity> {
        self.0.get(need).copied().flatten()
    }

    pub fn set(&mut self, need: usize, quantity: Option<Quantity>) {
        self.0.resize(self.0.len().max(need + 1), None);
        self.0[need] = quantity.or(self.0[need]);
    }

    /// Merges the quantities of another part of the table, which may have values in a column that was all missing so
    /// far.
    pub fn absorb(&mut self, other: &Self) {
        other.0.iter().enumerate().for_each(|(need, &quantity)| self.set(need, quantity));
    }

    /// The needs whose quantity is known, without the order and the parts of dates.
    fn columns<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = (usize, Quantity)> {
        (0..plan.needs.len())
            .filter(|&need| plan.order != Some(need) && plan.date_part(need).is_none())
            .filter_map(|need| Some((need, self.get(need)?)))
    }

    pub fn named(&self, plan: &Plan) -> NamedQuantities {
        NamedQuantities {
            columns: self.columns(plan).map(|(need, quantity)| (plan.names[need].clone(), quantity)).collect(),
            order: plan.order.and_then(|need| self.get(need)),
        }
    }

    /// Refuses these columns of new data unless they hold what the `fitted` ones did.
    pub fn require(&self, plan: &Plan, fitted: &Self, fitted_plan: &Plan) -> Result<()> {
        let (names, quantities): (Vec<String>, Vec<Quantity>) = self.named(plan).columns.into_iter().unzip();
        let index = Names::new(&names);
        for (name, wanted) in fitted.columns(fitted_plan).map(|(need, wanted)| (&fitted_plan.names[need], wanted)) {
            // New data need not have the targets, the weights or the clusters.
            if let Some(Ok(column)) = index.has(name).then(|| index.find(name)) {
                quantities[column].require(wanted).map_err(about(&names[column]))?;
            }
        }
        Ok(())
    }
}

impl NamedQuantities {
    pub fn by_need(&self, plan: &Plan) -> Quantities {
        let of = |(need, name)| if plan.order == Some(need) { self.order } else { self.columns.get(name).copied() };
        Quantities(plan.names.iter().enumerate().map(of).collect())
    }
}
