//! The table `models`: how good each fit is.

use super::{Entry, PerFit, builder::TableBuilder};
use crate::numeric::fits::{FitStatistic, Route};

const FIRST_STAGE_F: FitStatistic = FitStatistic::stored("first_stage_f");
const CONDITION: FitStatistic = FitStatistic::derived("condition", |fit| fit.condition());

impl PerFit<'_> {
    pub(super) fn models(&self, frame: &mut TableBuilder, entries: &[Entry<'_>]) {
        let (declaration, formula) = (&self.reporting.declaration, &self.design.plan.formula);
        let fits = || entries.iter().map(|entry| entry.fit);
        frame.counts("n", fits().map(|fit| Some(fit.n())));
        frame.counts("n_dropped", entries.iter().map(|entry| Some(entry.rows - entry.fit.n())));
        if !self.design.plan.roles.cluster.is_empty() {
            frame.counts("n_clusters", fits().map(|fit| fit.clusters()));
        }
        frame.counts("rank", fits().map(|fit| fit.rank()));
        if formula.random.is_empty() {
            frame.counts("df_resid", fits().map(|fit| fit.df_resid()));
        }
        let of_effects = declaration.statistics_with_effects.iter().filter(|_| formula.absorbs());
        let of_instruments = formula.instrumenting.is_some().then_some(&FIRST_STAGE_F);
        for statistic in declaration.statistics.iter().chain(of_effects).chain(of_instruments).chain([&CONDITION]) {
            frame.statistic(statistic, entries);
        }
        frame.words("route", &Route::ALL.map(Route::name), fits().map(|fit| fit.route() as usize));
        frame.statuses(fits().map(|fit| fit.status()));
    }
}

impl TableBuilder {
    pub(super) fn statistic(&mut self, statistic: &FitStatistic, entries: &[Entry<'_>]) {
        let values = entries.iter().map(|entry| statistic.of(&entry.fit));
        if statistic.is_count {
            self.counts(statistic.name, values.map(|value| (!value.is_nan()).then_some(value as usize)));
        } else {
            self.floats(statistic.name, values.collect());
        }
    }
}
