//! The top of the page: a line for each term and hypothesis.

use std::collections::BTreeSet;

use super::{listing::RowListing, names::NameParts, paragraph};
use crate::results::report::{
    Estimates, Report,
    aggregate::{FEW, PValueKind, TestCounts, Topic},
    draw::text::{Rounding, count, label, labels, listed, setting},
};

impl Report<'_> {
    /// The tables that are shown, each with the noun for its rows. Hypotheses come first, since the user asked for
    /// them.
    pub(super) fn tables(&self) -> impl Iterator<Item = (&'static str, &Estimates<'_>)> {
        self.tests.iter().map(|tests| ("hypothesis", tests)).chain([("term", &self.coefficients)])
    }

    /// Whether there is one fit, so that the top of the page can say all.
    pub(super) fn is_single(&self) -> bool {
        self.summary.fits() == 1 && !self.about.is_scan
    }

    pub(super) fn has_results(&self) -> bool {
        self.tables().flat_map(|(_, table)| &table.topics).any(|topic| topic.shown().rows > 0)
    }

    pub(super) fn overview(&self) -> String {
        if !self.has_results() {
            return String::new();
        }
        let mut inside = String::new();
        for (noun, table) in self.tables().filter(|(_, table)| !table.topics.is_empty()) {
            inside += &if self.is_single() {
                let rows = table.topics.iter().flat_map(|topic| &topic.first).collect();
                RowListing { about: self.about, naming: NameParts::of_terms(noun), rows, are_alike: false, gap: None }
                    .table()
            } else {
                overview_table(noun, table, self.about.max_p.is_some(), self.kinds().len() > 1)
            };
            inside += &paragraph("note", [left_out(table)]);
        }

        let together = !self.coefficients.are_targets_apart();
        let notes = [
            self.passing().filter(|_| !self.is_single()),
            together.then(|| format!("The estimates of all {} targets are shown together.", count(self.about.targets))),
        ];
        format!(r#"<section class="card" id="results"><h2>Results</h2>{inside}{}</section>"#, paragraph("note", notes))
    }

    /// The kinds of p-value by which some topic's significance is decided.
    fn kinds(&self) -> Vec<PValueKind> {
        let topics = self.tables().flat_map(|(_, table)| &table.topics);
        let kinds: BTreeSet<PValueKind> = topics.filter_map(|topic| Some(topic.usable.tests().next()?.0)).collect();
        kinds.into_iter().collect()
    }

    /// A sentence that says when a test counts as significant.
    fn passing(&self) -> Option<String> {
        let kinds = self.kinds();
        let (first, name) = (kinds.first()?, if let [only] = kinds[..] { only.name() } else { "p-value" });
        let plain = if *first == PValueKind::Plain { " That does not allow for the number of tests." } else { "" };
        let overlap =
            if self.about.time.is_some() { " Windows overlap, so their tests are not independent." } else { "" };
        Some(format!(
            r#"A test is significant if its {name} is at most {}: <span class="key below">below zero</span>, or <span class="key above">above</span>.{plain}{overlap}"#,
            setting(self.about.alpha()),
        ))
    }
}

/// Each topic's title, as HTML.
pub(super) fn titles(table: &Estimates<'_>) -> Vec<String> {
    let subjects = labels(&Vec::from_iter(table.topics.iter().map(|topic| Some(topic.subject.as_str()))));
    let targets = labels(&Vec::from_iter(table.topics.iter().map(|topic| topic.target.as_deref())));
    let own = |((subject, target), topic): ((String, String), &Topic)| {
        title(subject, topic.target.is_some().then_some(target))
    };
    subjects.into_iter().zip(targets).zip(&table.topics).map(own).collect()
}

fn title(subject: String, target: Option<String>) -> String {
    target.map_or(subject.clone(), |target| format!(r#"{subject} <span class="for">for</span> {target}"#))
}

/// The overview of one table. `is_sifted` says that `max_p` left rows out, and `is_mixed` that the topics' significance
/// is decided by different kinds of p-value.
fn overview_table(noun: &str, table: &Estimates<'_>, is_sifted: bool, is_mixed: bool) -> String {
    let is_few = table.topics.iter().all(|topic| topic.shown().rows <= FEW);
    let (range, probabilities) = if is_few { ("range", [0.0, 0.5, 1.0]) } else { ("middle 90%", [0.05, 0.5, 0.95]) };
    let is_tested = table.topics.iter().any(|topic| topic.usable.tests().next().is_some());
    let row = |(index, (topic, title)): (usize, (&Topic, String))| {
        let figures = topic.shown().estimates.distribution().map(|values| {
            let [low, median, high] = probabilities.map(|probability| values.quantile(probability));
            let [low, median, high] = [low, median, high].map(|value| Rounding::between([low, high]).show(value));
            (median, format!("{low} to {high}"))
        });
        let (median, range) = figures.unwrap_or_default();
        let passed = match topic.usable.tests().next() {
            Some((kind, outcome)) => {
                let by =
                    if is_mixed { format!(r#"<div class="note">by {}</div>"#, kind.name()) } else { String::new() };
                format!("<td>{} of {}{by}</td>{}", count(outcome.passed), count(outcome.tests), bar(outcome))
            }
            None if is_tested => r#"<td></td><td class="share"></td>"#.to_owned(),
            None => format!("<td>{}</td>", count(topic.shown().rows)),
        };
        format!(
            r##"<tr><td class="name"><a href="#{noun}-{index}">{title}</a></td><td class="main">{median}</td><td>{range}</td>{passed}</tr>"##
        )
    };
    format!(
        r#"<table class="glance"><thead><tr><th class="name">{noun}</th><th>median</th><th>{range}</th>{}</tr></thead>{}</table>"#,
        match (is_tested, is_sifted) {
            (false, _) => "<th>estimates</th>",
            (true, false) => r#"<th>significant</th><th class="share"></th>"#,
            (true, true) => r#"<th>significant, of those listed</th><th class="share"></th>"#,
        },
        table.topics.iter().zip(titles(table)).enumerate().map(row).collect::<String>(),
    )
}

/// A bar with the fractions of significant tests: negative estimates on the left, and positive ones on the right.
fn bar(TestCounts { tests, passed, signs: [below, above] }: TestCounts) -> String {
    let parts = [("below", below), ("data", passed - below - above), ("none", tests - passed), ("above", above)];
    let part = |(class, count): (&str, usize)| {
        format!(r#"<span class="{class}" style="flex:{:.4}"></span>"#, 100.0 * count as f64 / tests as f64)
    };
    format!(
        r#"<td class="share"><div>{}</div></td>"#,
        parts.into_iter().filter(|part| part.1 > 0).map(part).collect::<String>()
    )
}

fn left_out(table: &Estimates<'_>) -> Option<String> {
    let (more, is_all) = Some(table.count_left_out()).filter(|(more, _)| *more > 0)?;
    let name = |(subject, target): &(String, Option<String>)| title(label(subject), target.as_deref().map(label));
    Some(format!(
        "{}{} more {} left out of this page{} {}.",
        if is_all { "" } else { "At least " },
        count(more),
        if more == 1 { "is" } else { "are" },
        if more > table.left_out.len() { ", beginning with" } else { ":" },
        listed(&Vec::from_iter(table.left_out.iter().map(name))),
    ))
}
