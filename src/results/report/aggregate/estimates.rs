//! Reads the table `coefficients` or `tests`, and sorts its rows by what they estimate.

use arrow_array::Array;
use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::{
    FEW, ListedRow, PValueKind, Path, TopicStatistics, keep::TopK, rows::EstimateBatch, unusable::UnusableFits,
};
use crate::{
    base::{error::Result, parallel::pipeline},
    numeric::fits::Status,
    results::{
        report::About,
        tables::{ChunkJob, Chunks},
    },
};

/// With more targets than this, their estimates are shown together.
const MAX_TARGETS_APART: usize = 4;
const MAX_TOPICS: usize = 36;

/// The most topics that are counted among those left off the page.
const MAX_COUNTED: usize = 100_000;

/// A term or hypothesis, of one target or of all.
#[derive(Default)]
pub(crate) struct Topic {
    pub subject: String,
    /// The target's name, if several targets are shown separately.
    pub target: Option<String>,
    pub rows: usize,
    /// Its first few rows, usable or not.
    pub first: Vec<ListedRow>,
    pub usable: TopicStatistics,
    /// The estimates without a usable standard error or test.
    pub apart: TopicStatistics,
    /// The windows of some fits at random.
    pub paths: TopK<u64, Path, 6>,
}

impl Topic {
    /// What its charts show: the usable estimates, unless there are none.
    pub fn shown(&self) -> &TopicStatistics {
        if self.usable.rows > 0 { &self.usable } else { &self.apart }
    }

    pub fn is_intercept(&self) -> bool {
        self.subject == "Intercept"
    }
}

pub(crate) struct Estimates<'a> {
    about: &'a About,
    /// Those that a reader is likeliest to want come first.
    pub topics: Vec<Topic>,
    /// By hash, the place of each topic, if it has one.
    places: HashMap<u64, Option<usize>, FixedState>,
    /// The first few topics that are left out, with their targets.
    pub left_out: Vec<(String, Option<String>)>,
    /// By status, the first few fits that have it.
    pub examples: [TopK<usize, ListedRow, 3>; Status::ALL.len()],
    pub unusable: UnusableFits,
    pub rows: usize,
}

impl<'a> Estimates<'a> {
    pub fn new(about: &'a About) -> Self {
        let (topics, places, left_out, examples, unusable) = Default::default();
        Self { about, topics, places, left_out, examples, unusable, rows: 0 }
    }

    pub fn are_targets_apart(&self) -> bool {
        self.about.targets <= MAX_TARGETS_APART
    }

    /// How many topics are left out, and whether that is all of them.
    pub fn count_left_out(&self) -> (usize, bool) {
        (self.places.len() - self.topics.len(), self.places.len() < MAX_COUNTED)
    }

    /// Reads a whole table, whose column `subject` says what each row estimates.
    pub fn read(&mut self, chunks: Chunks<'_>, subject: &str) -> Result<()> {
        let (about, apart) = (self.about, self.are_targets_apart());
        pipeline(
            chunks.jobs,
            |job: ChunkJob<'_>| EstimateBatch::new(job()?.batch, about, subject, apart),
            |rows| self.add(&rows),
        )?;
        self.topics.iter_mut().flat_map(|topic| topic.paths.iter_mut()).for_each(Path::thin);
        // Terms that were picked for permutation tests come before the others.
        let kind = |topic: &Topic| topic.usable.tests().map(|own| own.0).find(|kind| *kind != PValueKind::Adjusted);
        let is_picked = |topic: &Topic| kind(topic).is_some_and(|kind| kind != PValueKind::Plain);
        self.topics.sort_by_key(|topic| (topic.shown().rows == 0, topic.is_intercept(), !is_picked(topic)));
        Ok(())
    }

    fn add(&mut self, rows: &EstimateBatch<'_>) -> Result<()> {
        let (limits, is_windowed) = ([self.about.alpha(), self.about.max_p.unwrap_or(1.0)], self.about.time.is_some());
        for row in 0..rows.topics.len() {
            let (figures, place) = (rows.get(row), self.rows + row);
            let listed = || ListedRow::new(figures, row);
            let is_waiting = self.unusable.add(rows, row, &figures, is_windowed);
            if let Some(status) = figures.status.filter(|status| *status != Status::Ok && !is_waiting) {
                self.examples[status as usize].offer(place, figures.fit, listed);
            }
            let Some(topic) = self.topic(rows, row) else { continue };
            topic.rows += 1;
            if topic.rows <= FEW {
                topic.first.push(listed());
            }
            if figures.is_usable {
                topic.usable.add(&figures, row, limits);
            } else if figures.estimate.is_finite() {
                topic.apart.add(&figures, row, limits);
            }
            if is_windowed {
                if figures.is_usable && figures.estimate.is_finite() {
                    topic.paths.offer(figures.fit, figures.fit, || Path::new(listed(), place));
                }
                topic.paths.of(figures.fit).into_iter().for_each(|path| path.add(&figures, row));
            }
        }
        self.rows += rows.topics.len();
        for Topic { first, usable, apart, paths, .. } in &mut self.topics {
            first.iter_mut().chain(usable.listed()).chain(apart.listed()).try_for_each(|listed| rows.name(listed))?;
            paths.iter_mut().try_for_each(|path| path.read(rows))?;
        }
        self.examples.iter_mut().flat_map(TopK::iter_mut).try_for_each(|listed| rows.name(listed))
    }

    #[inline]
    fn topic(&mut self, rows: &EstimateBatch<'_>, row: usize) -> Option<&mut Topic> {
        let place = self.places.get(&rows.topics[row]).copied().unwrap_or_else(|| self.open(rows, row))?;
        self.topics.get_mut(place)
    }

    /// Adds a new topic and returns its index, unless its target already has the most topics allowed.
    fn open(&mut self, rows: &EstimateBatch<'_>, row: usize) -> Option<usize> {
        if rows.subjects.is_null(row) || self.places.len() == MAX_COUNTED {
            return None;
        }
        let targets = if self.are_targets_apart() { self.about.targets } else { 1 };
        let (subject, target) =
            (rows.subjects.value(row).to_owned(), (targets > 1).then(|| rows.targets.value(row).to_owned()));
        let has_room = self.topics.iter().filter(|topic| topic.target == target).count() < MAX_TOPICS / targets;
        let place = has_room.then_some(self.topics.len());
        self.places.insert(rows.topics[row], place);
        if has_room {
            self.topics.push(Topic { subject, target, ..Topic::default() });
        } else if self.left_out.len() < 3 {
            self.left_out.push((subject, target));
        }
        place
    }
}

impl About {
    /// The largest p-value that passes. It is rounded, as 1 - 0.9 would be just under 0.1.
    pub(in crate::results::report) fn alpha(&self) -> f64 {
        ((1.0 - self.level) * 1e15).round() / 1e15
    }
}
