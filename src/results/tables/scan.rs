//! The table `coefficients` of a scan.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Chunk, Reporting, TableBuilder, adjusted};
use crate::{
    base::error::Result,
    data::design::Design,
    numeric::{
        drivers::scans::ScanTest,
        fits::{Estimate, Status},
    },
};

/// The names of the terms that hold `each(...)`, numbered as they are met. Each is a family of tests.
#[derive(Default)]
pub(crate) struct Families(Mutex<Vec<String>>);

impl Families {
    fn names(&self) -> MutexGuard<'_, Vec<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn number(&self, name: String) -> u32 {
        let mut names = self.names();
        let known = names.iter().position(|known| *known == name);
        known.unwrap_or_else(|| {
            names.push(name);
            names.len() - 1
        }) as u32
    }
}

pub(crate) struct ScanTable<'a> {
    design: &'a Design,
    families: &'a Families,
    reporting: &'a Reporting,
    targets: Vec<&'a str>,
}

impl<'a> ScanTable<'a> {
    pub fn new(design: &'a Design, families: &'a Families, reporting: &'a Reporting) -> Self {
        let targets = design.plan.formula.target_labels();
        Self { design, families, reporting, targets }
    }

    /// The rows of some tests. `unlisted` counts by family those up to the end of `group` that have no row.
    pub fn chunk(&self, tests: &[ScanTest], unlisted: &[usize], group: usize) -> Result<Chunk> {
        let (design, reporting, families) = (self.design, self.reporting, self.families.names().clone());
        // The counts of unlisted tests are added as rows without a p-value, so that they survive spilling and merging
        // until the adjustment.
        let counts = (0..).zip(unlisted).filter(|(_, count)| **count > 0 && reporting.adjust.is_some());
        let estimate = Estimate::NONE;
        let blank =
            ScanTest { estimate, n: 0, group: group as u32, candidate: 0, target: 0, term: 0, status: Status::Ok };
        let counters: Vec<ScanTest> = counts.clone().map(|(term, _)| ScanTest { term, ..blank }).collect();
        let (rows, length) = (tests.iter().chain(&counters), tests.len() + counters.len());

        let (mut names, mut places, mut first) = (Vec::<(&ScanTest, String)>::new(), Vec::with_capacity(length), 0);
        for test in rows.clone() {
            if names.last().is_some_and(|(last, _)| last.candidate != test.candidate) {
                first = names.len();
            }
            let known = names[first..].iter().position(|(known, _)| known.term == test.term);
            places.push(known.map_or(names.len(), |at| first + at));
            if known.is_none() {
                let candidate = design.candidate_name(test.candidate as usize);
                names.push((test, families[test.term as usize].replacen(design.candidate_mark(), candidate, 1)));
            }
        }

        let mut frame = TableBuilder::default();
        frame.keys(&design.values.groups, rows.clone().map(|test| test.group as usize))?;
        frame.words("target", &self.targets, rows.clone().map(|test| test.target as usize));
        frame.words("term", &names.iter().map(|(_, name)| name).collect::<Vec<_>>(), places.into_iter());
        frame.estimates(&Vec::from_iter(rows.clone().map(|test| test.estimate)), reporting);
        frame.freedoms("df", rows.clone().map(|test| test.estimate.df), reporting);
        frame.counts("n", rows.clone().map(|test| Some(test.n)));
        frame.statuses(rows.clone().map(|test| test.status));
        if reporting.families {
            frame.words("family", &families, rows.clone().map(|test| test.term as usize));
        }
        if reporting.adjust.is_some() {
            frame.words(adjusted::FAMILY, &families, rows.clone().map(|test| test.term as usize));
            let counts = std::iter::repeat_n(0, tests.len()).chain(counts.map(|(_, count)| *count));
            frame.counts(adjusted::UNLISTED, counts.map(Some));
        }
        Ok(Chunk {
            batch: reporting.exponentiated(frame.finish()?)?,
            ranks: rows.map(|test| test.group as usize).collect(),
        })
    }
}
