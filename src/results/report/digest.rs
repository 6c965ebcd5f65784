//! What a report shows, gathered in bounded memory from any number of fits.

use std::collections::BTreeMap;

use crate::{
    base::{distributions::StudentT, error::Result},
    data::{
        design::{Design, TermColumn},
        labels::display,
    },
    results::{
        summary::Summary,
        tables::{Entry, Point, sample},
    },
};

/// With more targets than this, their estimates are shown together.
const MOST_TARGETS_APART: usize = 4;
const MOST_COEFFICIENTS: usize = 36;
const MOST_VALUES: usize = 100_000;
const MOST_POINTS: usize = 300;
const MOST_PATHS: usize = 6;
pub(super) const EXTREMES: usize = 5;
pub(super) const SAMPLES: usize = 8;

/// Every so many of some items, the stride doubling to keep them within `MOST`.
pub(super) struct Thinned<T, const MOST: usize> {
    pub kept: Vec<T>,
    pub seen: usize,
    stride: usize,
}

impl<T, const MOST: usize> Default for Thinned<T, MOST> {
    fn default() -> Self {
        Self { kept: Vec::new(), seen: 0, stride: 1 }
    }
}

impl<T, const MOST: usize> Thinned<T, MOST> {
    fn push(&mut self, item: T) {
        if self.kept.len() == MOST && self.seen.is_multiple_of(self.stride) {
            self.kept = std::mem::take(&mut self.kept).into_iter().step_by(2).collect();
            self.stride *= 2;
        }
        if self.seen.is_multiple_of(self.stride) {
            self.kept.push(item);
        }
        self.seen += 1;
    }
}

#[derive(Clone)]
pub(super) struct Interval {
    pub label: String,
    pub estimate: f64,
    /// Half the interval's width; NaN if there is none.
    pub margin: f64,
    pub n: usize,
}

/// One coefficient over all fits.
#[derive(Default)]
pub(super) struct Spread {
    pub title: String,
    pub values: Thinned<f64, MOST_VALUES>,
    /// Each with the most extreme first.
    pub lowest: Vec<Interval>,
    pub highest: Vec<Interval>,
}

/// For each coefficient, its name and its windows.
pub(super) type Paths = Vec<(String, Vec<Interval>)>;

/// One fit in detail.
pub(super) enum Sample {
    /// The term is named if it is the only one.
    Points {
        title: String,
        target: String,
        term: Option<String>,
        points: Vec<Point>,
    },
    Paths {
        title: String,
        paths: Paths,
    },
}

#[derive(Default)]
pub(crate) struct Digest {
    /// Of the intervals.
    pub(super) level: f64,
    /// By group, the paths of the part whose windows are being added.
    open_paths: BTreeMap<u32, (String, Paths)>,
    pub summary: Summary,
    pub(super) spreads: BTreeMap<(usize, Option<TermColumn>), Spread>,
    /// Whether there are coefficients that the report leaves out.
    pub(super) more_coefficients: bool,
    pub(super) r_squared: Thinned<f64, MOST_VALUES>,
    pub(super) rows: Thinned<f64, MOST_VALUES>,
    pub(super) samples: Thinned<Sample, SAMPLES>,
}

/// The fit's group, window and target, as far as there is more than one.
fn label(design: &Design, entry: &Entry<'_>, with_time: bool) -> Result<String> {
    let mut parts = design.values.groups.label(entry.group as usize)?;
    parts.extend(with_time.then(|| time(design, entry)).transpose()?.flatten());
    parts.extend(
        (design.targets() > 1 || parts.is_empty())
            .then(|| design.plan.formula.targets[entry.target as usize].label.clone()),
    );
    Ok(parts.join(" · "))
}

fn time(design: &Design, entry: &Entry<'_>) -> Result<Option<String>> {
    let Some(order) = design.values.order.as_ref().filter(|_| design.plan.roles.windowed) else { return Ok(None) };
    Ok(display(&order.typed(&design.values.groups, [entry.origin as usize].into_iter())?)?
        .iter()
        .next()
        .flatten()
        .map(str::to_owned))
}

fn interval(level: f64, entry: &Entry<'_>, place: usize, label: String) -> Interval {
    let critical =
        entry.fit.df_tests().filter(|df| *df > 0).map_or(f64::NAN, |df| StudentT::new(df as f64).critical_value(level));
    Interval {
        label,
        estimate: entry.fit.estimates()[place],
        margin: critical * entry.fit.std_errors()[place],
        n: entry.fit.n(),
    }
}

impl Digest {
    pub fn new(level: f64) -> Self {
        Self { level, ..Self::default() }
    }

    /// Adds all fits of a design that has one for each group and target.
    pub fn add_groups<'a, I: Iterator<Item = Entry<'a>>>(
        &mut self,
        design: &Design,
        entries: impl Fn() -> I,
    ) -> Result<()> {
        self.add_fits(design, entries())?;
        let usable = || entries().filter(|entry| entry.fit.rank().is_some());
        let names = design.term_names();
        for entry in usable().step_by(usable().count().div_ceil(SAMPLES).max(1)) {
            let terms: Vec<usize> =
                design.coefficients(entry.layout as usize).skip(design.plan.formula.intercept.into()).collect();
            self.samples.push(Sample::Points {
                title: label(design, &entry, false)?,
                target: design.plan.formula.targets[entry.target as usize].label.clone(),
                term: if let [only] = terms[..] { Some(names[only].clone()) } else { None },
                points: sample(design, &entry, MOST_POINTS),
            });
        }
        Ok(())
    }

    /// Adds the next of a design's windows. [`Self::end_windows`] follows the last.
    pub fn add_windows<'a, I: Iterator<Item = Entry<'a>>>(
        &mut self,
        design: &Design,
        entries: impl Fn() -> I,
    ) -> Result<()> {
        let groups = &design.values.groups;
        let (names, stride) = (design.term_names(), groups.len().div_ceil(SAMPLES).max(1));
        self.summary.absorb(Summary::of(design, entries()));
        self.add_fits(design, entries())?;
        for entry in entries().filter(|entry| entry.target == 0 && (entry.group as usize).is_multiple_of(stride)) {
            let rows = groups.rows_of(entry.group as usize);
            if (rows.end - 1 - entry.origin as usize).is_multiple_of(rows.len().div_ceil(MOST_POINTS)) {
                let terms = design.coefficients(entry.layout as usize).take(MOST_PATHS);
                let (title, time) = (label(design, &entry, false)?, time(design, &entry)?.unwrap_or_default());
                let blank = || (title, terms.map(|term| (names[term].clone(), Vec::new())).collect());
                for (place, (_, path)) in
                    self.open_paths.entry(entry.group).or_insert_with(blank).1.iter_mut().enumerate()
                {
                    path.push(interval(self.level, &entry, place, time.clone()));
                }
            }
        }
        Ok(())
    }

    pub fn end_windows(&mut self) {
        for (title, paths) in std::mem::take(&mut self.open_paths).into_values() {
            self.samples.push(Sample::Paths { title, paths });
        }
    }

    fn add_fits<'a>(&mut self, design: &Design, entries: impl Iterator<Item = Entry<'a>>) -> Result<()> {
        let (formula, names) = (&design.plan.formula, design.term_names());
        let apart = if design.targets() > MOST_TARGETS_APART { 1 } else { design.targets() };
        // The spreads are taken out by target and term, so that no fit has to search for its own.
        let key = |target: usize, term: usize| {
            (target, term.checked_sub(formula.intercept.into()).map(|column| design.coding.columns[column].clone()))
        };
        let keys: Vec<_> = (0..apart).flat_map(|target| (0..names.len()).map(move |term| (target, term))).collect();
        let mut room = MOST_COEFFICIENTS - self.spreads.len();
        let mut open = |&(target, term): &(usize, usize)| {
            self.spreads.remove(&key(target, term)).or_else(|| {
                room = room.checked_sub(1)?;
                let title = if apart > 1 {
                    format!("{} ({})", names[term], formula.targets[target].label)
                } else {
                    names[term].clone()
                };
                Some(Spread { title, ..Spread::default() })
            })
        };
        let mut spreads: Vec<Option<Spread>> = keys.iter().map(&mut open).collect();
        self.more_coefficients |= spreads.iter().any(Option::is_none);

        for entry in entries.filter(|entry| entry.fit.status().has_estimates()) {
            self.rows.push(entry.fit.n() as f64);
            self.r_squared.push(entry.fit.r_squared());
            for (place, term) in design.coefficients(entry.layout as usize).enumerate() {
                let estimate = entry.fit.estimates()[place];
                let Some(spread) = spreads[entry.target as usize % apart * names.len() + term]
                    .as_mut()
                    .filter(|_| estimate.is_finite())
                else {
                    continue;
                };
                spread.values.push(estimate);
                for (extremes, sign) in [(&mut spread.lowest, 1.0), (&mut spread.highest, -1.0)] {
                    if extremes.len() < EXTREMES || sign * estimate < sign * extremes[EXTREMES - 1].estimate {
                        let at = extremes.partition_point(|other| sign * other.estimate <= sign * estimate);
                        extremes.insert(at, interval(self.level, &entry, place, label(design, &entry, true)?));
                        extremes.truncate(EXTREMES);
                    }
                }
            }
        }
        self.spreads.extend(
            keys.into_iter().zip(spreads).filter_map(|((target, term), spread)| Some((key(target, term), spread?))),
        );
        Ok(())
    }
}
