//! A section for each term and hypothesis: what its fits found, in words, charts and lists.

use super::{listing::RowListing, names::NameParts, overview::titles, paragraph};
use crate::{
    base::error::Result,
    results::{
        report::{
            About, Report,
            aggregate::{Distribution, FEW, ListedRow, PValueKind, TestCounts, Topic, TopicStatistics},
            draw::{
                charts,
                text::{Rounding, count, counted, listed, number, p_value, setting},
            },
        },
        tables::{read_floats, read_words},
    },
};

/// The number of sections that start unfolded.
const MAX_OPEN: usize = 4;

/// So many hits are listed, or all that pass if those are kept.
const HITS: usize = 10;

impl Report<'_> {
    pub(super) fn sections(&self) -> Result<String> {
        let mut sections = String::new();
        for (noun, table) in self.tables().filter(|_| !self.is_single() && self.has_results()) {
            let is_test = noun == "hypothesis";
            for (index, (topic, title)) in table.topics.iter().zip(titles(table)).enumerate() {
                let mean = if is_test { None } else { self.mean(topic)? };
                let section =
                    Section { about: self.about, topic, is_test, knows_target: table.are_targets_apart(), mean };
                let is_open =
                    index < MAX_OPEN && (is_test || self.tests.is_none()) && (index == 0 || !topic.is_intercept());
                sections += &format!(
                    "<details class=\"card\" id=\"{noun}-{index}\"{}><summary><h2>{title}</h2></summary>{}</details>\n",
                    if is_open { " open" } else { "" },
                    section.inside()?,
                );
            }
        }
        Ok(sections)
    }

    /// A term's row of the table `average`: its estimate, and a sentence.
    fn mean(&self, topic: &Topic) -> Result<Option<(f64, String)>> {
        let Some(average) = &self.average else { return Ok(None) };
        let (terms, targets) = (read_words(average, "term")?, read_words(average, "target")?);
        let is_own = |&row: &usize| {
            terms.value(row) == topic.subject && topic.target.as_ref().is_none_or(|own| own == targets.value(row))
        };
        let Some(row) = (0..average.num_rows()).find(is_own) else { return Ok(None) };
        let cell = |name: &str| read_floats(average, name).map_or(f64::NAN, |column| column[row]);
        let [mean, low, high, tau] = ["estimate", "conf_low", "conf_high", "tau"].map(cell);
        let [shown, from, to] = [mean, low, high].map(|value| Rounding::between([low, high]).show(value));
        let (level, groups) = (setting(100.0 * self.about.level), counted(cell("n") as usize, "group"));
        let figures = format!(
            "is <strong>{shown}</strong> ({level}% interval {from} to {to}; p-value {})",
            p_value(cell("p_value"))
        );
        let sentence = match tau.is_nan() {
            true => format!("The mean over {groups} {figures}."),
            false => format!("The pooled mean {figures}, with a spread of τ&nbsp;=&nbsp;{}.", number(tau, 3)),
        };
        Ok(low.is_finite().then_some((mean, sentence)))
    }
}

struct Section<'a> {
    about: &'a About,
    topic: &'a Topic,
    /// Whether it is of a hypothesis.
    is_test: bool,
    knows_target: bool,
    mean: Option<(f64, String)>,
}

impl Section<'_> {
    fn inside(&self) -> Result<String> {
        let (topic, spread) = (self.topic, self.topic.shown());
        let values = spread.estimates.distribution();
        let sizes = [
            (spread.rows == 0).then(|| "No fit has an estimate of this.".to_owned()),
            values.as_ref().map(|values| self.middle(values)),
            (spread.zeros > 0 && !self.about.has_errors).then(|| format!("Exactly zero: {}.", count(spread.zeros))),
        ];
        let overall = [
            self.mean.as_ref().map(|mean| mean.1.clone()),
            spread.pooled.distribution().map(|pooled| format!("After pooling, {}.", range(&pooled))),
        ];
        let mut lead = [paragraph("lead", sizes), paragraph("lead", [self.outcome()]), paragraph("lead", overall)];
        lead.swap(0, usize::from(self.is_screen()));
        let lists = if topic.rows <= FEW { self.all() } else { self.selections() };
        Ok([lead.concat(), self.caveats(values.as_ref()), self.paths()?, self.charts(values.as_ref()), lists].concat())
    }

    fn middle(&self, values: &Distribution) -> String {
        let median = median(values);
        let listed = if self.about.max_p.is_some() { "listed estimate" } else { "estimate" };
        match values.total {
            1 => format!("The one {listed} is <strong>{median}</strong>."),
            total => {
                format!("The median of {} is <strong>{median}</strong>, and {}.", counted(total, listed), range(values))
            }
        }
    }

    fn outcome(&self) -> Option<String> {
        let mut tests = self.topic.usable.tests();
        let ((kind, TestCounts { tests: all, passed, signs }), alpha) = (tests.next()?, self.about.alpha());
        let side = |(own, side): (usize, &str)| match own {
            0 => None,
            1 if passed == 1 => Some(format!("{side} zero")),
            _ if own == passed => Some(format!("all {side} zero")),
            _ => Some(format!("{} {side} zero", count(own))),
        };
        let signs = listed(&Vec::from_iter(signs.into_iter().zip(["below", "above"]).filter_map(side)));
        let mut text = format!(
            "<strong>{} of {}</strong> {} significant at {}&nbsp;≤&nbsp;{}{}.",
            count(passed),
            counted(all, if self.about.max_p.is_some() { "listed test" } else { "test" }),
            if passed == 1 { "is" } else { "are" },
            kind.name(),
            setting(alpha),
            if signs.is_empty() { signs } else { format!(" ({signs})") },
        );
        // With `max_p` only small p-values are listed, so they cannot be compared with what chance would give.
        if self.about.max_p.is_none() {
            let name = |kind: PValueKind| if kind == PValueKind::Plain { "plain p" } else { kind.name() };
            let others =
                listed(&Vec::from_iter(tests.map(|(kind, own)| format!("{} by {}", count(own.passed), name(kind)))));
            text += &match (others.is_empty(), (alpha * all as f64).round() as usize) {
                (true, 0) => String::new(),
                (true, chance) => format!(" Chance alone gives about {}.", count(chance)),
                (false, 0) => format!(" It would be {others}."),
                (false, chance) => format!(" It would be {others}, where chance alone gives about {}.", count(chance)),
            };
        }
        Some(text)
    }

    fn caveats(&self, values: Option<&Distribution>) -> String {
        let Topic { usable, apart, .. } = self.topic;
        let why = "no error to judge by, as from a line through two points";
        let apart = apart.estimates.distribution().map(|own| match usable.rows {
            0 => format!("All have {why}."),
            _ => format!(
                "Kept apart from these figures: {} (median {}) with {why}.",
                counted(own.total, "estimate"),
                median(&own)
            ),
        });
        let rounded = values.filter(|values| values.is_rounded).map(|_| {
            "All estimates are counted, rounded to about three digits for the median and the histogram.".to_owned()
        });
        paragraph("note", [apart, rounded])
    }

    fn paths(&self) -> Result<String> {
        let mut paths = Vec::from_iter(self.topic.paths.iter());
        if paths.is_empty() {
            return Ok(String::new());
        }
        paths.sort_by_key(|path| path.place);
        let names = Vec::from_iter(paths.iter().map(|path| &path.first.name));
        let (naming, mut figures) = (NameParts::of_fits(self.about, self.knows_target), String::new());
        for (path, name) in paths.iter().zip(naming.names(&names)) {
            figures += &charts::history(path, &name, self.about)?;
        }
        let is_sample = paths.iter().map(|path| path.seen).sum::<usize>() < self.topic.usable.rows;
        let notes = [
            is_sample.then(|| format!("These are {} at random.", paths.len())),
            self.about.has_errors.then(|| format!("Bands are {}% intervals.", setting(100.0 * self.about.level))),
        ];
        Ok(format!(
            r#"<h3>Over time, by {}</h3>{}<div class="charts paths">{figures}</div>"#,
            naming.heading(),
            paragraph("note", notes)
        ))
    }

    fn charts(&self, values: Option<&Distribution>) -> String {
        let (spread, about) = (self.topic.shown(), self.about);
        let (kind, mut figures) = (spread.tests().next().map(|own| own.0), String::new());
        let (is_many, noun) = (spread.rows > FEW, if about.time.is_some() { "windows" } else { "fits" });
        figures.extend(
            values.filter(|_| is_many).map(|values| charts::histogram(values, "Estimates", ["estimate", noun])),
        );
        figures.extend(self.shrinkage(spread).filter(|_| is_many));
        let is_crowd = about.time.is_none() && (is_many || (spread.rows > 1 && (about.is_scan || !self.knows_target)));
        let volcano = |(values, kind)| charts::volcano(spread, values, kind, about.alpha());
        figures.extend(values.zip(kind).filter(|_| is_crowd).map(volcano));
        figures.extend(kind.filter(|_| is_many).map(|_| charts::p_values(spread, about)));
        let count = figures.matches("<figure>").count();
        if count == 0 { figures } else { format!(r#"<div class="charts of-{count}">{figures}</div>"#) }
    }

    fn shrinkage(&self, spread: &TopicStatistics) -> Option<String> {
        (spread.shrunk.seen > 0).then(|| charts::shrinkage(spread, self.mean.as_ref().map_or(f64::NAN, |mean| mean.0)))
    }

    /// Whether the fit is a screen, whose purpose is to find hits and not to estimate each effect.
    fn is_screen(&self) -> bool {
        let kind = self.topic.usable.tests().next().map(|own| own.0);
        kind.is_some_and(|kind| kind != PValueKind::Plain || self.is_test || self.about.is_scan || !self.knows_target)
    }

    fn listing(&self, rows: Vec<&ListedRow>, gap: Option<usize>) -> String {
        RowListing {
            about: self.about,
            naming: NameParts::of_rows(self.about, self.knows_target),
            rows,
            are_alike: true,
            gap,
        }
        .table()
    }

    fn all(&self) -> String {
        let (mut rows, is_screen) = (Vec::from_iter(&self.topic.first), self.is_screen());
        let rank =
            |row: &ListedRow| (!row.figures.is_usable, if is_screen { row.figures.significance() } else { [0.0; 5] });
        rows.sort_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(std::cmp::Ordering::Equal));
        self.listing(rows, None)
    }

    /// The extremes and the hits. The one that is less likely to be wanted is folded.
    fn selections(&self) -> String {
        let spread = self.topic.shown();
        let is_windowed = self.about.time.is_some();
        let once = if is_windowed { " (one window of each series)" } else { "" };
        let mut extremes = Vec::from_iter(spread.highest.iter());
        let gap = Some(extremes.len()).filter(|highest| is_windowed || spread.rows > 2 * highest);
        let is_new = |row: &&ListedRow| {
            spread
                .highest
                .iter()
                .all(|known| (known.figures.fit, &known.name.time) != (row.figures.fit, &row.name.time))
        };
        extremes.extend(spread.lowest.iter().rev().filter(is_new));
        let mut lists = vec![(format!("Highest and lowest{once}"), extremes, gap)];
        if let Some((kind, TestCounts { passed, .. })) = spread.tests().next() {
            let mut hits = Vec::from_iter(spread.hits.iter());
            hits.truncate(if passed <= hits.len() { passed.max(HITS) } else { HITS });
            let title = format!("Most significant, by {}{once}", kind.name());
            lists.insert(usize::from(!self.is_screen()), (title, hits, None));
        }
        lists.retain(|list| !list.1.is_empty());
        let list = |(index, (title, rows, gap))| {
            let open = if index == 0 { " open" } else { "" };
            format!("<details{open}><summary><h3>{title}</h3></summary>{}</details>", self.listing(rows, gap))
        };
        lists.into_iter().enumerate().map(list).collect()
    }
}

/// The 5% and 95% quantiles, or the minimum and maximum if there are few values.
fn ends(values: &Distribution) -> [f64; 2] {
    if values.total > FEW { [0.05, 0.95].map(|probability| values.quantile(probability)) } else { values.ends }
}

fn median(values: &Distribution) -> String {
    Rounding::between(ends(values)).show(values.quantile(0.5))
}

fn range(values: &Distribution) -> String {
    let [low, high] = ends(values).map(|end| Rounding::between(ends(values)).show(end));
    format!("{} lie from {low} to {high}", if values.total > FEW { "the middle 90%" } else { "all" })
}
