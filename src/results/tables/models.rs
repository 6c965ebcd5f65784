//! The table `models`: how good each fit is.

use super::{Entry, PerFit, builder::TableBuilder};
use crate::numeric::fits::{Fit, Route};

type Figure = fn(&Fit<'_>) -> f64;

const FIGURES: [(&str, Figure); 11] = [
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
    ("condition", |fit| fit.condition()),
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
        FIGURES.into_iter().for_each(|(name, figure)| frame.floats(name, fits().map(|fit| figure(&fit)).collect()));
        frame.words("route", &Route::ALL.map(Route::name), fits().map(|fit| fit.route() as usize));
        frame.statuses(fits().map(|fit| fit.status()));
    }
}
