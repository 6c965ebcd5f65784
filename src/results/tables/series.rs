//! Each coefficient's estimates over the groups, as they are collected for averaging or pooling: from one design,
//! from each part of a large table, or from a table that other processes made.

use std::{collections::BTreeMap, hash::BuildHasher, iter::repeat_n, ops::Range};

use arrow_array::{RecordBatch, cast::AsArray, types::Int64Type};
use arrow_schema::DataType;
use hashbrown::{HashMap, HashSet};

use super::{Entry, Reporting, TableBuilder, per_fit::listed, read, read_floats, read_words};
use crate::{
    base::error::Result,
    data::{
        design::{Design, TermColumn},
        store::{ByteRange, Store},
    },
};

type Hasher = foldhash::fast::FixedState;

/// What a series takes beside its estimates, here and in the table.
const SERIES_BYTES: usize = 500;

/// Identifies what a coefficient measures. Two groups' estimates are comparable only if their tags are equal.
#[derive(Clone, Copy)]
struct Tag {
    /// The formula's term, from 1; zero for the intercept.
    source: usize,
    /// A hash of the baseline levels that the coefficient is measured from or at.
    baselines: usize,
}

/// Finds the tags of a design's coefficients.
pub(super) struct Tags<'a> {
    design: &'a Design,
    by_layout: HashMap<u32, Vec<Tag>, Hasher>,
}

impl<'a> Tags<'a> {
    /// The columns that [`Table::Series`](super::Table) ends in.
    pub const COLUMNS: [&'static str; 3] = ["source term", "baseline digest", "full rank"];

    pub fn new(design: &'a Design) -> Self {
        Self { design, by_layout: HashMap::default() }
    }

    fn of(&mut self, layout: u32) -> &[Tag] {
        let Design { plan, coding, values, .. } = self.design;
        self.by_layout.entry(layout).or_insert_with(|| {
            let (formula, own) = (&plan.formula, &coding.layouts[layout as usize]);
            // `x` beside `x:arm` is the slope at the baseline of `arm`, and the intercept is the value there.
            let tag = |term: Option<usize>| {
                let inner = term.map_or(&[][..], |term| &formula.terms[term]);
                let mut names = BTreeMap::new();
                for (wider, contrasts) in formula.terms.iter().zip(&coding.contrasts) {
                    let parts = || wider.iter().zip(contrasts);
                    if inner.iter().all(|part| wider.contains(part))
                        && parts().all(|(part, contrast)| *contrast || inner.contains(part))
                    {
                        let name = |variable: usize| {
                            let levels = values.levels[variable].as_ref().filter(|levels| !levels.truth)?;
                            Some((variable, &levels.names[levels.baseline_among(&own.seen[variable])? as usize]))
                        };
                        names.extend(
                            parts().filter(|(_, contrast)| **contrast).filter_map(|(&variable, _)| name(variable)),
                        );
                    }
                }
                let hash = foldhash::quality::FixedState::default().hash_one(names);
                Tag { source: term.map_or(0, |term| term + 1), baselines: hash as usize >> 1 }
            };
            let columns = own.columns.iter().map(|&column| &coding.columns[column]);
            let mut tags: Vec<Tag> = Vec::new();
            for term in formula.intercept.then_some(None).into_iter().chain(columns.map(|column| Some(column.term))) {
                tags.push(
                    tags.last()
                        .copied()
                        .filter(|last| Some(last.source) == term.map(|term| term + 1))
                        .unwrap_or_else(|| tag(term)),
                );
            }
            tags
        })
    }

    pub fn columns(mut self, frame: &mut TableBuilder, entries: &[Entry<'_>]) {
        let mut tags = Vec::new();
        for entry in entries {
            match self.design.coefficients(entry.layout as usize).next().is_none() {
                true => tags.push(None),
                false => tags.extend(self.of(entry.layout).iter().copied().map(Some)),
            }
        }
        frame.counts(Self::COLUMNS[0], tags.iter().map(|tag| tag.map(|tag| tag.source)));
        frame.counts(Self::COLUMNS[1], tags.iter().map(|tag| tag.map(|tag| tag.baselines)));
        let is_full_rank = |Entry { fit, .. }: &Entry<'_>| repeat_n(Some(fit.is_full_rank().into()), listed(fit));
        frame.counts(Self::COLUMNS[2], Vec::from_iter(entries.iter().flat_map(is_full_rank)).into_iter());
    }
}

/// One target's estimates of one coefficient.
#[derive(Default)]
pub(super) struct Series {
    pub target: usize,
    pub name: String,
    source: usize,
    /// The distinct baseline hashes among its estimates. Two are enough to show a conflict.
    baselines: Vec<usize>,
    /// Each usable estimate with its standard error or, with lags, its group's number.
    pub estimates: Vec<[f64; 2]>,
    /// Estimates that were moved to the store.
    pub spilled: Vec<ByteRange>,
    /// The number of groups that have the coefficient but no usable estimate.
    pub dropped: usize,
}

pub(crate) struct AllSeries<'a> {
    pub(super) reporting: &'a Reporting,
    pub(super) targets: Vec<String>,
    /// The index in `series` of each coefficient, in the table's order: by target, then by column or else by name.
    places: BTreeMap<(usize, Option<TermColumn>, String), usize>,
    pub(super) series: Vec<Series>,
    pub(super) store: Option<Store>,
    /// The number of groups so far with a fit that is left out.
    pub left_out: usize,
}

impl<'a> AllSeries<'a> {
    pub fn new(reporting: &'a Reporting) -> Self {
        Self { reporting, targets: Vec::new(), places: BTreeMap::new(), series: Vec::new(), store: None, left_out: 0 }
    }

    fn place(&mut self, target: usize, column: Option<TermColumn>, name: &str, tag: Tag) -> usize {
        *self.places.entry((target, column, name.to_owned())).or_insert_with(|| {
            self.series.push(Series { target, name: name.to_owned(), source: tag.source, ..Series::default() });
            self.series.len() - 1
        })
    }

    /// Adds an estimate to a series, and returns whether it is usable.
    #[inline]
    fn push(
        &mut self,
        place: usize,
        tag: Tag,
        group: usize,
        is_full_rank: bool,
        [estimate, std_error]: [f64; 2],
    ) -> bool {
        let (series, pool) = (&mut self.series[place], self.reporting.pool);
        // A standard error of zero would give this group an infinite weight in the pooled mean.
        let counts = if pool { std_error > 0.0 && std_error.is_finite() } else { is_full_rank };
        if counts && series.baselines.len() < 2 && !series.baselines.contains(&tag.baselines) {
            series.baselines.push(tag.baselines);
        }
        series.estimates.extend(counts.then_some([estimate, if pool { std_error } else { group as f64 }]));
        series.dropped += usize::from(!counts);
        counts
    }

    /// Adds some fits, whose groups are numbered from `first_group`.
    pub fn add<'e>(&mut self, design: &Design, entries: impl Iterator<Item = Entry<'e>>, first_group: usize) {
        let (formula, names, mut tags) = (&design.plan.formula, design.term_names(), Tags::new(design));
        self.targets = formula.targets.iter().map(|target| target.label.clone()).collect();
        let (mut known, mut places) = (HashMap::<_, Range<usize>, Hasher>::default(), Vec::new());
        let mut last_left_out = None;
        for Entry { fit, group, target, layout, .. } in entries {
            let own = known.entry((target, layout)).or_insert_with(|| {
                let start = places.len();
                for (term, &tag) in design.coefficients(layout as usize).zip(tags.of(layout)) {
                    let column =
                        term.checked_sub(formula.intercept.into()).map(|own| design.coding.columns[own].clone());
                    places.push((self.place(target as usize, column, &names[term], tag), tag));
                }
                start..places.len()
            });
            let (mut counts, is_full_rank) = (fit.status().has_estimates(), fit.is_full_rank());
            for ((&(place, tag), &estimate), &error) in
                places[own.clone()].iter().zip(fit.estimates()).zip(fit.std_errors())
            {
                counts &= self.push(place, tag, first_group + group as usize, is_full_rank, [estimate, error]);
            }
            self.left_out += usize::from(!counts && last_left_out.replace(group) != Some(group));
        }
    }

    /// Adds a batch of [`Table::Series`](super::Table). Its rows stand for groups that are numbered from `first_group`.
    pub fn add_table(&mut self, batch: &RecordBatch, first_group: usize) -> Result<()> {
        let [targets, terms] = ["target", "term"].map(|name| read_words(batch, name));
        let [sources, baselines, ranks] = Tags::COLUMNS.map(|name| read(batch, name, &DataType::Int64));
        let (estimates, errors) = (read_floats(batch, "estimate")?, read_floats(batch, "std_error")?);
        let (targets, terms, tags) = (targets?, terms?, [sources?, baselines?, ranks?]);
        let mut numbers: HashMap<String, usize, Hasher> = self.targets.iter().cloned().zip(0..).collect();
        let mut known = HashMap::<_, usize, Hasher>::default();
        for ((row, term), group) in terms.iter().enumerate().zip(first_group..) {
            let Some(term) = term else { continue };
            let [source, baselines, is_full_rank] =
                tags.each_ref().map(|own| own.as_primitive::<Int64Type>().value(row) as usize);
            let (target, tag) = (targets.value(row), Tag { source, baselines });
            let place = *known.entry((target, term)).or_insert_with(|| {
                let number = *numbers.entry_ref(target).or_insert_with(|| {
                    self.targets.push(target.to_owned());
                    self.targets.len() - 1
                });
                self.place(number, None, term, tag)
            });
            self.push(place, tag, group, is_full_rank == 1, [estimates[row], errors[row]]);
        }
        Ok(())
    }

    /// The memory that it takes to finish.
    pub fn bytes(&self) -> usize {
        self.series.iter().map(|own| SERIES_BYTES + 48 * own.estimates.len() + 56 * own.spilled.len()).sum()
    }

    /// Moves the estimates so far to a temporary file, if a plain mean is all that is wanted of them.
    pub fn spill(&mut self) -> Result<()> {
        let is_plain = self.reporting.lags.is_none() && !self.reporting.pool;
        for series in self.series.iter_mut().filter(|series| is_plain && !series.estimates.is_empty()) {
            let values: Vec<f64> = std::mem::take(&mut series.estimates).into_iter().map(|[value, _]| value).collect();
            series
                .spilled
                .push(self.store.get_or_insert_with(|| Store::new(1 << 20)).append(bytemuck::cast_slice(&values))?);
        }
        Ok(())
    }

    /// Puts the series in the table's order. For each, tells whether its groups all measure from the same baselines.
    pub(super) fn reconcile_terms(&mut self) -> Vec<bool> {
        let mut all = std::mem::take(&mut self.series);
        self.series =
            std::mem::take(&mut self.places).into_values().map(|place| std::mem::take(&mut all[place])).collect();
        let (mut first, mut mixed) = (HashMap::<_, usize, Hasher>::default(), HashSet::<_, Hasher>::default());
        for Series { target, source, baselines, .. } in &self.series {
            let key = (*target, *source);
            mixed.extend(baselines.iter().filter(|own| *first.entry(key).or_insert(**own) != **own).map(|_| key));
        }
        self.series.iter().map(|own| !mixed.contains(&(own.target, own.source))).collect()
    }

    /// A note for the user about the series that are not `comparable`.
    pub(super) fn note(&self, comparable: &[bool]) -> Option<String> {
        let (series, _) = self.series.iter().zip(comparable).rfind(|(_, comparable)| !**comparable)?;
        Some(format!(
            "the groups have different baselines: terms such as {} mean different things in them, and are not {}; pick a level that all have, as in C(column, ref=\"level\")",
            crate::base::text::quote(&series.name),
            if self.reporting.pool { "pooled" } else { "averaged" }
        ))
    }
}
