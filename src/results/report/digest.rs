//! What a report shows, gathered in bounded memory from any number of fits.

use std::collections::BTreeMap;

use super::thinned::{Thinned, one_from_each_stretch};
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

struct OpenPaths {
    /// Among the samples.
    place: usize,
    /// The rows whose windows are shown, in order.
    rows: Vec<usize>,
    title: String,
    paths: Paths,
}

#[derive(Default)]
pub(crate) struct Digest {
    /// Of the intervals.
    pub(super) level: f64,
    /// By group and target, the fits drawn from the part whose windows are being added.
    open_paths: BTreeMap<(u32, u32), OpenPaths>,
    pub summary: Summary,
    pub(super) spreads: BTreeMap<(usize, Option<TermColumn>), Spread>,
    /// Whether there are coefficients that the report leaves out.
    pub(super) more_coefficients: bool,
    /// For a family, the share of the null deviance that a fit explains.
    pub(super) r_squared: Thinned<f64, MOST_VALUES>,
    /// What stands in for R squared, if anything does.
    pub(super) measure: Option<&'static str>,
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
        Some(entry.fit.freedom()).filter(|df| *df > 0.0).map_or(f64::NAN, |df| StudentT::new(df).critical_value(level));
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
        let names = design.term_names();
        for (place, entry) in self.samples.draw(entries().filter(|entry| entry.fit.rank().is_some())) {
            let terms: Vec<usize> =
                design.coefficients(entry.layout as usize).skip(design.plan.formula.intercept.into()).collect();
            self.samples.put(
                place,
                Sample::Points {
                    title: label(design, &entry, false)?,
                    target: design.plan.formula.targets[entry.target as usize].label.clone(),
                    term: if let [only] = terms[..] { Some(names[only].clone()) } else { None },
                    points: sample(design, &entry, MOST_POINTS),
                },
            );
        }
        Ok(())
    }

    /// Draws the fits whose windows are shown, before the first of a design's windows.
    pub fn begin_windows(&mut self, design: &Design) {
        let groups = &design.values.groups;
        let fits = (0..groups.len()).flat_map(|group| (0..design.targets()).map(move |target| (group, target)));
        for (place, (group, target)) in self.samples.draw(fits) {
            let rows = one_from_each_stretch(groups.rows_of(group), MOST_POINTS);
            let blank = OpenPaths { place, rows, title: String::new(), paths: Vec::new() };
            self.open_paths.insert((group as u32, target as u32), blank);
        }
    }

    /// Adds the next of a design's windows. [`Self::end_windows`] follows the last.
    pub fn add_windows<'a, I: Iterator<Item = Entry<'a>>>(
        &mut self,
        design: &Design,
        entries: impl Fn() -> I,
    ) -> Result<()> {
        let names = design.term_names();
        self.summary.absorb(Summary::of(design, entries()));
        self.add_fits(design, entries())?;
        for entry in entries() {
            let open = self.open_paths.get_mut(&(entry.group, entry.target));
            let Some(open) = open.filter(|open| open.rows.binary_search(&(entry.origin as usize)).is_ok()) else {
                continue;
            };
            if open.paths.is_empty() {
                let terms = design.coefficients(entry.layout as usize).take(MOST_PATHS);
                open.title = label(design, &entry, false)?;
                open.paths = terms.map(|term| (names[term].clone(), Vec::new())).collect();
            }
            let time = time(design, &entry)?.unwrap_or_default();
            for (place, (_, path)) in open.paths.iter_mut().enumerate() {
                path.push(interval(self.level, &entry, place, time.clone()));
            }
        }
        Ok(())
    }

    pub fn end_windows(&mut self) {
        let mut drawn: Vec<OpenPaths> = std::mem::take(&mut self.open_paths).into_values().collect();
        drawn.sort_by_key(|open| open.place);
        for OpenPaths { place, title, paths, .. } in drawn {
            self.samples.put(place, Sample::Paths { title, paths });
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
            let of_deviance = entry.fit.family().map(|_| 1.0 - entry.fit.deviance() / entry.fit.null_deviance());
            let own = of_deviance.map(|own| ("deviance explained", own)).or(entry.fit.misfit());
            self.r_squared.push(own.map_or_else(|| entry.fit.r_squared(), |(_, value)| value));
            self.measure = own.map(|(name, _)| name);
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
