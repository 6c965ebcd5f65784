//! A scan of one group of slices, with no table, for the command's benchmark and its test of devices.

use super::{Found, Problem, Request, cohorts};
use crate::{
    base::{error::Result, parallel::spread},
    numeric::batch::{Batch, Columns, segments},
};

impl<'a> Problem<'a> {
    /// A batch of one group, whose last term is a column of ones that stands for the candidate.
    pub fn alone(batch: Batch<'a>, candidates: Columns<'a>) -> Self {
        let last = batch.terms.width() - 1;
        let (covariates, multipliers) = ((0..last).collect(), vec![last]);
        Self { group: 0, batch, covariates, multipliers, terms: vec![0], candidates, overruled: None, start: None }
    }

    /// The tests of all its pairs and any check, cohort by cohort.
    pub fn scan(&self, request: Request<'_>) -> Result<Found> {
        let mut all = Found::default();
        for cohort in cohorts(self, request, (0..self.batch.targets.width()).collect())? {
            let scan = |block| {
                let mut found = Found::default();
                let mut rest =
                    |candidate, targets: &[usize], found: &mut _| self.fit(request, candidate, targets, found);
                cohort.scan(self, request, block, &mut found, &mut rest)?;
                found.finish(request.max_p);
                Ok(found)
            };
            let blocks = segments(0..self.candidates.width(), cohort.appetite(self, request));
            for found in spread(blocks).try_map(scan)? {
                all.tests.extend(found.tests);
                found.check.into_iter().for_each(|check| all.note(check));
                all.warning = all.warning.or(found.warning);
            }
        }
        Ok(all)
    }
}
