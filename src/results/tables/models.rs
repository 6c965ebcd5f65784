//! The table `models`: how good each fit is.

use super::{Entry, PerFit, builder::TableBuilder};
use crate::numeric::{
    fits::{Fit, Route},
    spec::Family,
};

type Figure = fn(&Fit<'_>) -> f64;

const FIGURES: [(&str, Figure); 10] = [
    ("r_squared", |fit| fit.r_squared()),
    ("adj_r_squared", |fit| fit.adj_r_squared()),
    ("sigma", |fit| fit.sigma()),
    ("rss", |fit| fit.rss()),
    ("mse", |fit| fit.rss() / fit.n() as f64),
    ("f_statistic", |fit| fit.f_statistic()),
    ("f_p_value", |fit| fit.f_p_value()),
    ("log_likelihood", |fit| fit.log_likelihood()),
    ("aic", |fit| fit.aic()),
    ("bic", |fit| fit.bic()),
];

/// The statistics of a GLM. Its count of iterations follows them.
const OF_FAMILY: [(&str, Figure); 6] = [
    ("deviance", |fit| fit.deviance()),
    ("null_deviance", |fit| fit.null_deviance()),
    ("dispersion", |fit| fit.dispersion()),
    ("log_likelihood", |fit| fit.log_likelihood()),
    ("aic", |fit| fit.aic()),
    ("bic", |fit| fit.bic()),
];

impl PerFit<'_> {
    pub(super) fn models(&self, frame: &mut TableBuilder, entries: &[Entry<'_>]) {
        let fits = || entries.iter().map(|entry| entry.fit);
        frame.counts("n", fits().map(|fit| Some(fit.n())));
        frame.counts("n_dropped", entries.iter().map(|entry| Some(entry.rows - entry.fit.n())));
        if !self.design.plan.clusters.is_empty() {
            frame.counts("n_clusters", fits().map(|fit| fit.clusters()));
        }
        frame.counts("rank", fits().map(|fit| fit.rank()));
        frame.counts("df_resid", fits().map(|fit| fit.df_resid()));
        let add = |frame: &mut TableBuilder, figures: &[(&str, Figure)]| {
            figures.iter().for_each(|(name, figure)| frame.floats(name, fits().map(|fit| figure(&fit)).collect()));
        };
        match (self.design.plan.roles.family, self.reporting.loss_column) {
            (_, Some(name)) => {
                add(frame, &[(name, |fit| fit.named()[0])]);
                frame.counts("iterations", fits().map(|fit| fit.iterations()));
            }
            (None, None) => add(frame, &FIGURES),
            (Some(family), _) => {
                add(frame, &OF_FAMILY);
                if family == Family::NegativeBinomial {
                    add(frame, &[("theta", |fit| fit.theta())]);
                }
                frame.counts("iterations", fits().map(|fit| fit.iterations()));
            }
        }
        if !self.design.plan.formula.effects.is_empty() {
            add(frame, &[("within_r_squared", |fit| fit.within_r_squared())]);
        }
        if self.design.plan.formula.instrumenting.is_some() {
            add(frame, &[("first_stage_f", |fit| fit.first_stage_f())]);
        }
        add(frame, &[("condition", |fit| fit.condition())]);
        frame.words("route", &Route::ALL.map(Route::name), fits().map(|fit| fit.route() as usize));
        frame.statuses(fits().map(|fit| fit.status()));
    }
}
