//! The columns that several tables have: keys, estimates with their tests, and statuses.

use arrow_array::RecordBatch;

use super::{
    Reporting,
    builder::{TableBuilder, fill, read_floats},
    pooled,
};
use crate::{
    base::error::Result,
    data::{
        design::{Plan, Values},
        groups::Groups,
    },
    numeric::fits::{Estimate, Inference, Status},
};

impl TableBuilder {
    /// The keys of some groups.
    pub(crate) fn keys(&mut self, all: &Groups, groups: impl Iterator<Item = usize> + Clone) -> Result<()> {
        for key in &all.keys {
            self.key(&key.name, key.values(groups.clone())?);
        }
        Ok(())
    }

    /// If there are windows, the order's value in some grouped rows.
    pub(super) fn window_ends(
        &mut self,
        plan: &Plan,
        values: &Values,
        rows: impl Iterator<Item = usize>,
    ) -> Result<()> {
        if let (Some(order), Some(need), true) = (&values.order, plan.order, plan.roles.windowed) {
            self.key(&plan.names[need], order.typed(&values.groups, rows)?);
        }
        Ok(())
    }

    pub(crate) fn statuses(&mut self, statuses: impl Iterator<Item = Status>) {
        self.words("status", &Status::ALL.map(Status::name), statuses.map(|status| status as usize));
    }

    /// The same, where `None` stands for a figure that a fit cannot estimate.
    pub(super) fn statuses_or_none(&mut self, statuses: impl Iterator<Item = Option<Status>>) {
        let names: Vec<&str> = Status::ALL.into_iter().map(Status::name).chain(["not_estimable"]).collect();
        self.words("status", &names, statuses.map(|status| status.map_or(Status::ALL.len(), |status| status as usize)));
    }

    /// Each estimate with its error, test and interval.
    pub(super) fn estimates(&mut self, all: &[Estimate], reporting: &Reporting) {
        let figures = [all.iter().map(|own| own.value).collect(), all.iter().map(|own| own.std_error).collect()];
        let tests = Inference::of_estimates(all.iter().copied(), all.len(), reporting.level);
        self.inference(figures, tests, None, reporting.adjust.is_some());
    }

    /// The degrees of freedom of some tests, if they are estimated.
    pub(super) fn freedoms(&mut self, name: &str, all: impl Iterator<Item = f64>, reporting: &Reporting) {
        if reporting.spec.errors.estimates_freedom() || reporting.spec.is_mixed() {
            self.floats(name, all.collect());
        }
    }

    /// Estimates and errors with their tests, which may have degrees of freedom and be `adjusted` later.
    pub(crate) fn inference(
        &mut self,
        [estimates, std_errors]: [Vec<f64>; 2],
        tests: Inference,
        df: Option<Vec<Option<usize>>>,
        adjusted: bool,
    ) {
        let (Inference { statistics, p_values, conf_low, conf_high }, rows) = (tests, estimates.len());
        self.floats("estimate", estimates);
        self.floats("std_error", std_errors);
        self.floats("statistic", statistics);
        df.into_iter().for_each(|df| self.counts("df", df.into_iter()));
        self.floats("p_value", p_values);
        if adjusted {
            self.blank(super::adjusted::COLUMN, rows);
        }
        self.floats("conf_low", conf_low);
        self.floats("conf_high", conf_high);
    }
}

impl Reporting {
    /// Takes exp of a table's estimates and of the ends of their intervals, if that is wanted.
    pub(super) fn exponentiated(&self, mut batch: RecordBatch) -> Result<RecordBatch> {
        let pooled = Some(pooled::COLUMNS[0]).filter(|name| self.pool && batch.column_by_name(name).is_some());
        for name in ["estimate", "conf_low", "conf_high"].into_iter().chain(pooled).filter(|_| self.exponentiate) {
            let values = read_floats(&batch, name)?.iter().map(|value| value.exp()).collect();
            batch = fill(batch, name, values)?;
        }
        Ok(batch)
    }
}
