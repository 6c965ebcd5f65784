//! The tables that have rows for each fit: what they share, and `coefficients` and `wide`.

use std::{collections::BTreeMap, iter::repeat_n};

use super::{Chunk, Dependent, Reporting, Table, builder::TableBuilder, hypotheses::Hypotheses, series::Tags};
use crate::{
    base::error::Result,
    data::design::Design,
    numeric::{
        drivers::permutations::PValues,
        fits::{Estimate, Fit, Status},
    },
    results::saved,
};

/// One fit, with its group and target.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub fit: Fit<'a>,
    pub group: u32,
    pub target: u32,
    pub layout: u32,
    /// The batch that `fit` came from or, for a window, the grouped row at which it ends.
    pub origin: u32,
    /// The number of its rows, including those that were dropped.
    pub rows: usize,
}

/// Makes one of the tables.
pub(crate) struct PerFit<'a> {
    pub design: &'a Design,
    /// For each batch, if there are permutation tests.
    pub p_values: &'a [PValues],
    pub reporting: &'a Reporting,
    table: Table,
    /// Gives each row's place in the whole input.
    number: &'a (dyn Fn(usize) -> usize + Sync),
    pub(super) terms: Vec<String>,
    targets: Vec<&'a str>,
    hypotheses: Hypotheses<'a>,
    /// For the table `random`, the names of the levels of each need that a factor is made of.
    pub(super) level_names: BTreeMap<usize, Vec<String>>,
}

impl<'a> PerFit<'a> {
    pub fn new(
        table: Table,
        design: &'a Design,
        p_values: &'a [PValues],
        reporting: &'a Reporting,
        number: &'a (dyn Fn(usize) -> usize + Sync),
    ) -> Result<Self> {
        let targets = design.plan.formula.target_labels();
        let texts = if table == Table::Tests { &reporting.hypotheses[..] } else { &[] };
        let hypotheses = Hypotheses::new(texts, design, reporting)?;
        let factors = design.values.absorbed.iter().filter(|_| table == Table::Random);
        let level_names = factors.map(|(&need, labels)| Ok((need, labels.names()?))).collect::<Result<_>>()?;
        Ok(Self {
            design,
            p_values,
            reporting,
            table,
            number,
            terms: design.term_names(),
            targets,
            hypotheses,
            level_names,
        })
    }

    /// About how many rows each fit has, and how many cells beside their keys.
    pub fn size(&self) -> (usize, usize) {
        let widest = self.design.coding.layouts.iter().map(|layout| layout.columns.len() + 1).max().unwrap_or(1);
        let (rows, columns) = match self.table {
            Table::Coefficients | Table::Series => (widest, 10),
            Table::Tests => (self.reporting.hypotheses.len(), 12),
            Table::Covariance => (widest * widest, 6),
            Table::Wide | Table::WideByRow => (1, self.terms.len() + 5),
            Table::Variances => (self.variance_rows(0), 6),
            Table::Random => (self.random_effects(), 6),
            Table::Records => (1, 16 + widest * (widest + 3) + 3 * self.random_effects()),
            _ => (1, 20),
        };
        (rows, rows * columns)
    }

    /// `dependent` need only serve the tables that read a fit's covariance.
    pub fn chunk(&self, entries: &[Entry<'_>], dependent: &Dependent) -> Result<Chunk> {
        let (mut repeated, mut is_repeated) = (Vec::new(), true);
        let mut repeat = |count: &dyn Fn(&Entry<'_>) -> usize| {
            entries.iter().for_each(|entry| repeated.extend(repeat_n(*entry, count(entry))));
        };
        match self.table {
            Table::Coefficients | Table::Series => repeat(&|entry| listed(&entry.fit)),
            Table::Tests => repeat(&|_| self.reporting.hypotheses.len()),
            Table::Covariance => repeat(&|entry| listed(&entry.fit).pow(2)),
            Table::Variances => repeat(&|entry| self.variance_rows(entry.layout as usize)),
            Table::Random => repeat(&|entry| entry.fit.random().map_or(0, |random| random.effects.len() / 2)),
            _ => is_repeated = false,
        }
        let (design, rows) = (self.design, if is_repeated { &repeated } else { entries });
        let (groups, mut frame) = (&design.values.groups, TableBuilder::default());
        frame.keys(groups, rows.iter().map(|entry| entry.group as usize))?;
        let ends = || rows.iter().map(|entry| entry.origin as usize);
        frame.window_ends(&design.plan, &design.values, ends())?;
        frame.words("target", &self.targets, rows.iter().map(|entry| entry.target as usize));
        if self.table == Table::WideByRow {
            frame.counts(
                "row",
                groups.places(ends()).map(|(piece, row)| Some((self.number)(groups.starts[piece] + row) + 1)),
            );
        }
        match self.table {
            Table::Coefficients | Table::Series => self.coefficients(&mut frame, entries, rows),
            Table::Wide | Table::WideByRow => self.wide(&mut frame, entries),
            Table::Tests => self.hypotheses.columns(&mut frame, entries, dependent, self.reporting),
            Table::Covariance => self.covariance(&mut frame, entries),
            Table::Variances => self.variances(&mut frame, entries, rows),
            Table::Random => self.random(&mut frame, entries),
            Table::Records => saved::records(&mut frame, self, entries, dependent)?,
            _ => self.models(&mut frame, entries),
        }
        // Pooling reads the estimates as they are, and takes exp afterwards.
        let batch = match self.table {
            Table::Coefficients if !self.reporting.pool => self.reporting.exponentiated(frame.finish()?)?,
            Table::Tests => self.reporting.exponentiated(frame.finish()?)?,
            _ => frame.finish()?,
        };
        Ok(Chunk { batch, ranks: rows.iter().map(|entry| entry.group as usize).collect() })
    }

    /// A fit's terms, as indices into the term names. A fit with no terms or too many gets one row, without a term.
    pub(super) fn terms_of(&self, entry: &Entry<'_>) -> impl Iterator<Item = usize> + use<'a> {
        let (design, layout) = (self.design, entry.layout as usize);
        design.coefficients(layout).chain(design.coefficients(layout).next().is_none().then_some(self.terms.len()))
    }

    fn coefficients(&self, frame: &mut TableBuilder, entries: &[Entry<'_>], rows: &[Entry<'_>]) {
        frame.words("term", &self.terms, entries.iter().flat_map(|entry| self.terms_of(entry)));
        let mut estimates = Vec::with_capacity(rows.len());
        for Entry { fit, .. } in entries {
            estimates.extend(fit.coefficients().chain([Estimate::NONE]).take(listed(fit)));
        }
        frame.estimates(&estimates, self.reporting);
        frame.freedoms("df", estimates.iter().map(|estimate| estimate.df), self.reporting);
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
            frame.floats("permutation_p_value", column(|p_values| &p_values.per_test));
            frame.floats("family_p_value", column(|p_values| &p_values.family));
        }
        if self.reporting.pool {
            super::pooled::COLUMNS.iter().for_each(|name| frame.blank(name, rows.len()));
        }
        frame.counts("n", rows.iter().map(|entry| Some(entry.fit.n())));
        frame.statuses(entries.iter().flat_map(|Entry { fit, .. }| (0..listed(fit)).map(|term| fit.term_status(term))));
        if self.table == Table::Series {
            Tags::new(self.design).columns(frame, entries);
        }
    }

    fn wide(&self, frame: &mut TableBuilder, entries: &[Entry<'_>]) {
        let mut columns = vec![vec![f64::NAN; entries.len()]; self.terms.len()];
        for (row, entry) in entries.iter().enumerate() {
            let own = self.design.coefficients(entry.layout as usize).zip(entry.fit.estimates());
            own.for_each(|(term, &estimate)| columns[term][row] = estimate);
        }
        if self.reporting.exponentiate {
            columns.iter_mut().flatten().for_each(|estimate| *estimate = estimate.exp());
        }
        self.terms.iter().zip(columns).for_each(|(name, column)| frame.term(name, column));
        frame.counts("n", entries.iter().map(|entry| Some(entry.fit.n())));
        if let Some(statistic) = self.reporting.declaration.statistics.first() {
            frame.statistic(statistic, entries);
        }
        frame.statuses(entries.iter().map(|entry| entry.fit.status()));
    }
}

/// A fit's rows in the table `coefficients`.
#[inline]
pub(super) fn listed(fit: &Fit<'_>) -> usize {
    if fit.status() == Status::TooManyTerms { 1 } else { fit.estimates().len().max(1) }
}
