//! The tests and counts of some pairs of a scan.

use crate::numeric::{
    drivers::Check,
    fits::{Caution, Estimate, Inference, Status},
};

/// One of a candidate's terms in its fit of one target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScanTest {
    pub estimate: Estimate,
    pub n: usize,
    pub group: u32,
    pub candidate: u32,
    pub target: u32,
    /// One of the problem's [`terms`](super::Problem::terms).
    pub term: u32,
    pub status: Status,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ScanResults {
    pub tests: Vec<ScanTest>,
    /// The fits with each status, listed or not.
    pub statuses: [usize; Status::ALL.len()],
    /// The fits with each reason why their tests may reject too often.
    pub cautions: [usize; Caution::ALL.len()],
    /// Summed over the fits.
    pub dropped_rows: usize,
    /// For each term, its tests that have a p-value but are not listed.
    pub unlisted: Vec<usize>,
    /// Its `worst_at` has the group and the target.
    pub check: Option<Check>,
    pub warning: Option<String>,
}

impl ScanResults {
    /// Counts so many fits with one status, which together lack `dropped_rows`.
    #[inline]
    pub(super) fn count(&mut self, status: Status, fits: usize, dropped_rows: usize) {
        self.statuses[status as usize] += fits;
        self.dropped_rows += dropped_rows;
    }

    #[inline]
    pub fn count_unlisted(&mut self, term: u32, tests: usize) {
        if self.unlisted.len() <= term as usize {
            self.unlisted.resize(term as usize + 1, 0);
        }
        self.unlisted[term as usize] += tests;
    }

    /// Lists a test, unless its |t| is surely below `min_statistic`.
    #[inline]
    pub(super) fn add(&mut self, test: ScanTest, min_statistic: Option<f64>) {
        let Estimate { value, std_error, df } = test.estimate;
        match min_statistic.is_none_or(|min_statistic| value.abs() >= min_statistic * std_error) {
            true => self.tests.push(test),
            false => self.count_unlisted(test.term, usize::from(std_error > 0.0 && df > 0.0)),
        }
    }

    pub(super) fn note(&mut self, check: Check) {
        self.check = Some(self.check.unwrap_or_default().join(check));
    }

    /// Puts the tests in order, and keeps those with a p-value up to any limit.
    pub fn finish(&mut self, max_p: Option<f64>) {
        if let Some(max_p) = max_p {
            let tests = std::mem::take(&mut self.tests);
            let p_values = Inference::of_estimates(tests.iter().map(|test| test.estimate), tests.len(), 0.5).p_values;
            for (test, p_value) in tests.into_iter().zip(p_values) {
                match p_value <= max_p {
                    true => self.tests.push(test),
                    false => self.count_unlisted(test.term, usize::from(!p_value.is_nan())),
                }
            }
        }
        self.tests.sort_by_key(|test| (test.group, test.candidate, test.target));
    }
}
