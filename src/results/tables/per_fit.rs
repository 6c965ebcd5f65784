//! The tables `coefficients`, `wide` and `models`.

use super::{Chunk, Table, builder::TableBuilder};
use crate::{
    base::error::Result,
    data::{design::Design, groups::Groups},
    numeric::{
        fits::{Fit, Inference, Route, Status},
        inference::permutation::PValues,
    },
};

/// One fit and what it is of.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub fit: Fit<'a>,
    pub group: u32,
    pub target: u32,
    pub layout: u32,
    /// The batch that `fit` came from or, for a window, the grouped row at which it ends.
    pub origin: u32,
    /// Its rows, usable or not.
    pub rows: usize,
}

/// Makes the tables that have rows for each fit.
pub(crate) struct PerFit<'a> {
    pub design: &'a Design,
    /// For each batch, if there are permutation tests.
    pub p_values: &'a [PValues],
    level: f64,
    terms: Vec<String>,
    targets: Vec<&'a str>,
}

impl<'a> PerFit<'a> {
    pub fn new(design: &'a Design, p_values: &'a [PValues], level: f64) -> Self {
        let targets = design.plan.formula.targets.iter().map(|target| target.label.as_str()).collect();
        Self { design, p_values, level, terms: design.term_names(), targets }
    }

    /// About how many cells each fit takes.
    pub fn cells(&self, table: Table) -> usize {
        let widest = self.design.coding.layouts.iter().map(|layout| layout.columns.len() + 1).max().unwrap_or(1);
        match table {
            Table::Coefficients => 10 * widest,
            Table::Wide => self.terms.len() + 5,
            _ => 20,
        }
    }

    /// A chunk of one of the three tables.
    pub fn chunk(&self, table: Table, entries: &[Entry<'_>]) -> Result<Chunk> {
        let mut repeated = Vec::new();
        if table == Table::Coefficients {
            entries.iter().for_each(|entry| repeated.extend(std::iter::repeat_n(*entry, listed(&entry.fit))));
        }
        let (design, rows) = (self.design, if table == Table::Coefficients { &repeated } else { entries });
        let mut frame = TableBuilder::default();
        frame.keys(&design.values.groups, rows.iter().map(|entry| entry.group as usize))?;
        if let (Some(order), Some(need), true) = (&design.values.order, design.plan.order, design.plan.roles.windowed) {
            frame.key(
                &design.plan.names[need],
                order.typed(&design.values.groups, rows.iter().map(|entry| entry.origin as usize))?,
            );
        }
        frame.words("target", &self.targets, rows.iter().map(|entry| entry.target as usize));
        let figure = |figure: fn(&Fit<'_>) -> f64| entries.iter().map(|entry| figure(&entry.fit)).collect();
        let n = rows.iter().map(|entry| Some(entry.fit.n()));
        match table {
            Table::Coefficients => {
                // A fit with too many terms has one row, which names none.
                let terms = |entry: &Entry<'_>| {
                    let layout = entry.layout as usize;
                    design.coefficients(layout).chain(design.is_overfull(layout).then_some(self.terms.len()))
                };
                frame.words("term", &self.terms, entries.iter().flat_map(terms));
                frame.inference(entries.iter().map(|entry| entry.fit), self.level);
                if !self.p_values.is_empty() {
                    let column = |pick: fn(&PValues) -> &[f64]| {
                        entries
                            .iter()
                            .flat_map(|entry| {
                                let own = entry.fit.share(pick(&self.p_values[entry.origin as usize]));
                                own.iter().copied().chain([f64::NAN]).take(listed(&entry.fit))
                            })
                            .collect()
                    };
                    frame.floats("permutation_p_value", column(|p_values| &p_values.own));
                    frame.floats("family_p_value", column(|p_values| &p_values.family));
                }
                frame.counts("n", n);
            }
            Table::Wide => {
                let mut columns = vec![vec![f64::NAN; entries.len()]; self.terms.len()];
                for (row, entry) in entries.iter().enumerate() {
                    design
                        .coefficients(entry.layout as usize)
                        .zip(entry.fit.estimates())
                        .for_each(|(term, &estimate)| columns[term][row] = estimate);
                }
                self.terms.iter().zip(columns).for_each(|(name, column)| frame.term(name, column));
                frame.counts("n", n);
                frame.floats("r_squared", figure(|fit| fit.r_squared()));
            }
            _ => {
                frame.counts("n", n);
                frame.counts("n_dropped", entries.iter().map(|entry| Some(entry.rows - entry.fit.n())));
                if !design.plan.clusters.is_empty() {
                    frame.counts("n_clusters", entries.iter().map(|entry| entry.fit.clusters()));
                }
                frame.counts("rank", entries.iter().map(|entry| entry.fit.rank()));
                frame.counts("df_resid", entries.iter().map(|entry| entry.fit.df_resid()));
                MODEL_FIGURES.into_iter().for_each(|(name, compute)| frame.floats(name, figure(compute)));
                frame.words(
                    "route",
                    &Route::ALL.map(Route::name),
                    entries.iter().map(|entry| entry.fit.route() as usize),
                );
            }
        }
        frame.statuses(rows.iter().map(|entry| entry.fit.status()));
        Ok(Chunk { batch: frame.finish()?, ranks: rows.iter().map(|entry| entry.group as usize).collect() })
    }
}

/// A fit's rows in the table `coefficients`.
#[inline]
fn listed(fit: &Fit<'_>) -> usize {
    if fit.status() == Status::TooManyTerms { 1 } else { fit.estimates().len() }
}

type Figure = fn(&Fit<'_>) -> f64;

const MODEL_FIGURES: [(&str, Figure); 11] = [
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

impl TableBuilder {
    /// The keys of some groups.
    pub(super) fn keys(&mut self, all: &Groups, groups: impl Iterator<Item = usize> + Clone) -> Result<()> {
        for key in &all.keys {
            self.key(&key.name, key.values(groups.clone())?);
        }
        Ok(())
    }

    pub(super) fn statuses(&mut self, statuses: impl Iterator<Item = Status>) {
        self.words("status", &Status::ALL.map(Status::name), statuses.map(|status| status as usize));
    }

    /// Estimate, error, test and interval, for each coefficient of each fit.
    pub(super) fn inference<'a>(&mut self, fits: impl Iterator<Item = Fit<'a>> + Clone, level: f64) {
        let Inference { statistics, p_values, conf_low, conf_high } = Inference::of_first(fits.clone(), level, listed);
        let [mut estimates, mut std_errors] = [(); 2].map(|()| Vec::with_capacity(p_values.len()));
        for fit in fits {
            estimates.extend_from_slice(&fit.estimates()[..listed(&fit)]);
            std_errors.extend_from_slice(&fit.std_errors()[..listed(&fit)]);
        }
        let columns = [estimates, std_errors, statistics, p_values, conf_low, conf_high];
        let names = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"];
        names.into_iter().zip(columns).for_each(|(name, column)| self.floats(name, column));
    }
}
