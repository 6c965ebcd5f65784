//! The fits themselves: which can be used, how good they are, and what some look like.

use super::{names::NameParts, paragraph};
use crate::{
    numeric::fits::Status,
    results::report::{
        ExampleFit, Report,
        aggregate::{FEW, Histogram},
        draw::{
            charts,
            text::{Rounding, count, counted, label, listed, measure, percent},
        },
    },
};

/// A one-line explanation of a status for the page.
fn meaning(status: Status) -> &'static str {
    match status {
        Status::Ok => "Nothing is amiss.",
        Status::IllConditioned => "The terms are nearly dependent, so there may be fewer than 9 correct digits.",
        Status::Collinear => "Other terms explain a term, which has no estimate. The rest are fitted without it.",
        Status::NotUnique => "There are several solutions, and the estimates are one.",
        Status::NoFamily => "The targets have different levels, so there is no family-wise p-value.",
        Status::Saturated => "There are as many rows as terms, so the fit passes through them all.",
        Status::PerfectFit => "The residuals are only rounding, as when the target never varies.",
        Status::NoErrors => {
            "A term has no error, as when it rests on one row or cluster. Terms that have one are used."
        }
        Status::TooFewRows => "There are fewer usable rows than the fit needs.",
        Status::NegativeWeight => "A weight is below zero.",
        Status::TooManyTerms => "A category has so many levels that the limit on terms is passed.",
        Status::InvalidTarget => "A target is outside its family’s range.",
        Status::Separated => "The terms separate the outcomes, or there is only one, so no estimate is finite.",
        Status::NotIdentified => {
            "The data does not determine the estimates: a curve is flat or runs off, the instruments have no hold, or a random term has too few levels or rows."
        }
        Status::AtBound => {
            "A curve’s parameter rests on its bound, and has no error. Or a variance is 0 or a correlation ±1, which is a valid fit."
        }
        Status::TooFewCounts => "The target has too few reads to be tested, and is left out.",
        Status::NotConverged => "The steps stopped short of the optimum.",
    }
}

impl Report<'_> {
    /// Each status with its number of fits, less the windows of the warm-up.
    fn counts(&self) -> impl Iterator<Item = (Status, usize)> {
        let warm_up = |status| if status == Status::TooFewRows { self.coefficients.unusable.warm_up } else { 0 };
        self.summary.statuses().map(move |(status, fits)| (status, fits - warm_up(status))).filter(|own| own.1 > 0)
    }

    /// The numbers of fits that are usable, that have only unusable estimates, and that have no estimates.
    fn classes(&self) -> [usize; 3] {
        let mut classes = [0; 3];
        self.counts().for_each(|(status, fits)| classes[self.class(status)] += fits);
        let ([usable, apart, failed], idle) =
            (classes, self.coefficients.unusable.idle.iter().sum::<usize>().min(classes[0]));
        [usable - idle, apart + idle, failed]
    }

    fn class(&self, status: Status) -> usize {
        usize::from(!self.about.is_usable(status)) + usize::from(!status.has_estimates())
    }

    fn noun(&self) -> &'static str {
        if self.about.time.is_some() { "window" } else { "fit" }
    }

    /// Whether the warm-up is among the windows with too few rows, as the table does not list it.
    fn hides_warm_up(&self) -> bool {
        self.about.time.is_some() && self.about.max_p.is_some()
    }

    pub(super) fn headline(&self) -> String {
        let ([usable, apart, failed], warm_up) = (self.classes(), self.coefficients.unusable.warm_up);
        let all = usable + apart + failed;
        let mut text = format!("<strong>{}</strong>", counted(all, self.noun()));
        text.extend((warm_up > 0).then(|| format!(" after a warm-up of {}", count(warm_up))));
        if usable == all {
            return text + if all > 1 { ", all usable" } else { "" };
        }
        let none = if self.hides_warm_up() { "in the warm-up or without estimates" } else { "without estimates" };
        let parts = [(usable, "usable"), (apart, "kept apart"), (failed, none)].into_iter().filter(|part| part.0 > 0);
        let parts = listed(&Vec::from_iter(parts.map(|(fits, what)| {
            format!("{} {what}", if fits == all && all > 1 { "all".to_owned() } else { count(fits) })
        })));
        format!(r##"{text}: {parts}. <a href="#statuses">See why</a>"##)
    }

    /// The explanation to show if no fit is usable.
    pub(super) fn failure(&self) -> Option<String> {
        let [usable, apart, _] = self.classes();
        let (status, _) = self.counts().max_by_key(|own| own.1).filter(|_| usable == 0)?;
        let what = if apart == 0 { "has an estimate" } else { "has an estimate that can be judged" };
        let whose = if self.counts().count() == 1 { "The status" } else { "The commonest status" };
        Some(format!(
            "<strong>No {} {what}.</strong> {whose} is <code>{}</code>. {}",
            self.noun(),
            status.name(),
            meaning(status)
        ))
    }

    pub(super) fn statuses(&self) -> String {
        let (all, naming) = (self.classes().iter().sum(), NameParts::of_rows(self.about, false));
        let mut counts = Vec::from_iter(self.counts());
        counts.sort_by_key(|(status, _)| self.class(*status));
        let row = |(status, fits): (Status, usize)| {
            let names = Vec::from_iter(self.coefficients.examples[status as usize].iter().map(|own| &own.name));
            let names = listed(&naming.names(&names));
            let idle = self.coefficients.unusable.idle[status as usize];
            let use_made = match idle {
                0 => ["used", "kept apart", "no estimates"][self.class(status)].to_owned(),
                _ => format!("{} kept apart", count(idle)),
            };
            let why = if idle > 0 { " Those with nothing left to test are kept apart." } else { "" };
            let examples = if names.is_empty() || all == 1 { String::new() } else { format!(" The first: {names}.") };
            format!(
                r#"<tr><td class="word"><code>{}</code></td><td>{}</td><td>{}</td><td class="word">{use_made}</td><td class="words">{}{why}{examples}</td></tr>"#,
                status.name(),
                count(fits),
                percent(fits, all),
                meaning(status),
            )
        };
        let (warm_up, dropped) = (self.coefficients.unusable.warm_up, self.summary.dropped_rows);
        let is_shared = self.about.targets > 1 || self.about.time.is_some() || self.about.is_scan;
        let notes = [
            (warm_up > 0).then(|| {
                let status = "The tables give it the status <code>too_few_rows</code>, but it is no failure";
                format!(
                    "The warm-up, {} in all, lasts until a series first has enough rows. {status}.",
                    counted(warm_up, "window")
                )
            }),
            self.hides_warm_up().then(|| "Too few rows are no failure before a series has filled a window.".to_owned()),
            Some(match dropped {
                0 => "No row was dropped.".to_owned(),
                _ => format!(
                    "Dropped{}: {} that cannot be used, as for a missing value or a weight of zero.",
                    if is_shared { ", summed over the fits" } else { "" },
                    counted(dropped, "row"),
                ),
            }),
        ];
        let table = match counts[..] {
            [(Status::Ok, _)] => format!(r#"<p class="lead">Every {} is <code>ok</code>.</p>"#, self.noun()),
            _ => format!(
                r#"<table class="statuses"><thead><tr><th class="word">status</th><th>{}s</th><th>share</th><th class="word">on this page</th><th class="words"></th></tr></thead>{}</table>"#,
                self.noun(),
                counts.into_iter().map(row).collect::<String>(),
            ),
        };
        format!(r#"<section class="card" id="statuses"><h2>Statuses</h2>{table}{}</section>"#, paragraph("note", notes))
    }

    pub(super) fn quality(&self) -> String {
        let (mut facts, mut figures) = (String::new(), Vec::new());
        let distribution = |(title, histogram): (_, &Histogram)| Some((title, histogram.distribution()?));
        for (title, values) in self.quality.measures().filter_map(distribution) {
            let [low, high] = values.ends;
            let shown = |value: f64| measure(value, Rounding { size: value.abs(), ..Rounding::between(values.ends) });
            let [low, median, high] = [low, values.quantile(0.5), high].map(shown);
            if values.total > FEW && low != high {
                figures.push(charts::histogram(&values, &format!("{title}: median {median}"), ["", "fits"]));
            } else if low == high {
                facts += &format!(
                    "<dt>{title}</dt><dd>{median}{}</dd>",
                    if values.total > 1 { " in every fit" } else { "" }
                );
            } else {
                facts += &format!("<dt>{title}</dt><dd>median {median}, from {low} to {high}</dd>");
            }
        }
        if facts.is_empty() && figures.is_empty() {
            return String::new();
        }
        format!(
            r#"<section class="card" id="quality"><h2>Quality of the {}</h2><dl>{facts}</dl><div class="charts of-{}">{}</div></section>"#,
            if self.is_single() { "fit" } else { "usable fits" },
            figures.len(),
            figures.concat(),
        )
    }

    pub(super) fn samples(&self) -> String {
        let Some(samples) = &self.samples else {
            return r#"<p class="note">A saved model holds no rows, so no fit is drawn with its data.</p>"#.to_owned();
        };
        let samples = Vec::from_iter(samples.iter().filter(|sample| sample.rows > 0));
        let Some(first) = samples.first() else { return String::new() };
        let naming = NameParts::of_fits(self.about, false);
        let names = naming.names(&Vec::from_iter(samples.iter().map(|sample| &sample.listed.name)));
        let heading = naming.heading();
        let one = |(sample, name): (&&ExampleFit, String)| {
            let rows = match sample.points.len() {
                drawn if drawn == sample.rows => counted(drawn, "row"),
                drawn => {
                    format!("{} of {} rows: the outermost, and others at random", count(drawn), count(sample.rows))
                }
            };
            let reason = if sample.reason.is_empty() { String::new() } else { format!("{}; ", sample.reason) };
            let figures = charts::rows(sample);
            format!(
                r#"<div class="sample"><h3><span class="for">{heading}:</span> {name}</h3><p class="note">{reason}{rows}</p><div class="charts">{figures}</div></div>"#
            )
        };
        let (usable, term) = (self.classes()[0], label(&first.listed.name.term));
        let picked = format!("{} of the {} usable fits, picked for {term}.", samples.len(), count(usable));
        format!(
            r#"<section class="card" id="samples"><h2>{} with {} data</h2>{}<div class="samples">{}</div></section>"#,
            if self.is_single() { "The fit" } else { "Fits" },
            if self.is_single() { "its" } else { "their" },
            paragraph("note", [(samples.len() < usable).then_some(picked)]),
            samples.iter().zip(names).map(one).collect::<String>(),
        )
    }
}
