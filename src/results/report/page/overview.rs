//! The top of the page: a line for each term and hypothesis.

use super::{
    listing::Listing,
    names::{Naming, joined},
    paragraph,
};
use crate::results::report::{
    Estimates, Report,
    digest::{FEW, Kind, Outcome, Topic},
    draw::text::{count, digits, label, labels, listed, number, setting},
};

impl Report<'_> {
    /// The tables that are shown, each with what its rows are of. A hypothesis is what its owner came for.
    pub(super) fn tables(&self) -> impl Iterator<Item = (&'static str, &Estimates<'_>)> {
        self.tests.iter().map(|tests| ("hypothesis", tests)).chain([("term", &self.coefficients)])
    }

    /// Whether there is one fit, so that the top of the page can say all.
    pub(super) fn is_single(&self) -> bool {
        self.summary.fits() == 1 && !self.about.is_scan
    }

    pub(super) fn overview(&self) -> String {
        let mut inside = String::new();
        for (noun, table) in self.tables().filter(|(_, table)| !table.topics.is_empty()) {
            inside += &if self.is_single() {
                let rows = table.topics.iter().flat_map(|topic| &topic.first).collect();
                Listing { about: self.about, naming: Naming::of_terms(noun), rows, are_alike: false, gap: None }.table()
            } else {
                glance(noun, table)
            };
            inside += &paragraph("note", [left_out(table)]);
        }
        if self.tables().flat_map(|(_, table)| &table.topics).all(|topic| topic.shown().rows == 0) {
            return String::new();
        }
        let together = !self.coefficients.are_targets_apart();
        let notes = [
            self.passing().filter(|_| !self.is_single()),
            together.then(|| format!("The estimates of all {} targets are shown together.", count(self.about.targets))),
        ];
        format!(r#"<section class="card" id="results"><h2>Results</h2>{inside}{}</section>"#, paragraph("note", notes))
    }

    /// What it takes for a test to pass.
    fn passing(&self) -> Option<String> {
        let topics = self.tables().flat_map(|(_, table)| &table.topics);
        let mut kinds: Vec<Kind> = topics.filter_map(|topic| Some(topic.usable.tests().next()?.0)).collect();
        kinds.sort();
        kinds.dedup();
        let (first, others) = kinds.split_first()?;
        let others: String = others.iter().map(|kind| format!(", or where it has none its {}", kind.name())).collect();
        let plain = if *first == Kind::Plain { " That does not allow for the number of tests." } else { "" };
        let overlap =
            if self.about.time.is_some() { " Windows overlap, so their tests are not independent." } else { "" };
        Some(format!(
            r#"A test passes if its {}{others}{} is at most {}: <span class="key below"></span>below zero, or <span class="key above"></span>above.{plain}{overlap}"#,
            first.name(),
            if others.is_empty() { "" } else { "," },
            setting(self.about.alpha()),
        ))
    }
}

/// Each topic's title, as HTML.
pub(super) fn titles(table: &Estimates<'_>) -> Vec<String> {
    let subjects = labels(&Vec::from_iter(table.topics.iter().map(|topic| Some(topic.subject.as_str()))));
    let targets = labels(&Vec::from_iter(table.topics.iter().map(|topic| topic.target.as_deref())));
    let title = |((subject, target), topic): ((String, String), &Topic)| {
        joined([subject].into_iter().chain(topic.target.is_some().then_some(target)))
    };
    subjects.into_iter().zip(targets).zip(&table.topics).map(title).collect()
}

fn glance(noun: &str, table: &Estimates<'_>) -> String {
    let is_few = table.topics.iter().all(|topic| topic.shown().rows <= FEW);
    let (range, shares) = if is_few { ("range", [0.0, 0.5, 1.0]) } else { ("middle 90%", [0.05, 0.5, 0.95]) };
    let is_tested = table.topics.iter().any(|topic| topic.usable.tests().next().is_some());
    let row = |(index, (topic, title)): (usize, (&Topic, String))| {
        let figures = topic.shown().estimates.distribution().map(|values| {
            let [low, median, high] = shares.map(|share| values.quantile(share));
            let [low, median, high] = [low, median, high].map(|value| number(value, digits([low, high])));
            (median, format!("{low} to {high}"))
        });
        let (median, range) = figures.unwrap_or_default();
        let passed = match topic.usable.tests().next() {
            Some((_, outcome)) => {
                format!("<td>{} of {}</td>{}", count(outcome.passed), count(outcome.tests), bar(outcome))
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
        if is_tested { r#"<th>tests that pass</th><th class="share"></th>"# } else { "<th>estimates</th>" },
        table.topics.iter().zip(titles(table)).enumerate().map(row).collect::<String>(),
    )
}

/// The shares of the tests that pass: below zero on the left, and above on the right.
fn bar(Outcome { tests, passed, signs: [below, above] }: Outcome) -> String {
    let parts = [("below", below), ("pooled", passed - below - above), ("none", tests - passed), ("above", above)];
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
    let name = |(subject, target): &(String, Option<String>)| {
        joined([subject].into_iter().chain(target).map(|part| label(part)))
    };
    Some(format!(
        "{}{} more {} left out of this page{} {}.",
        if is_all { "" } else { "At least " },
        count(more),
        if more == 1 { "is" } else { "are" },
        if more > table.left_out.len() { ", beginning with" } else { ":" },
        listed(&Vec::from_iter(table.left_out.iter().map(name))),
    ))
}
