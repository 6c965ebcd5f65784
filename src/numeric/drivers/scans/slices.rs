//! A scan of one group of slices, with no table, for the command's benchmark and its test of devices.

use super::{ScanProblem, ScanRequest, ScanResults, missingness_patterns};
use crate::{
    base::{error::Result, parallel::spread},
    numeric::batch::{Batch, Columns, segments},
};

impl<'a> ScanProblem<'a> {
    /// A batch of one group, whose last term is a column of ones that stands for the candidate.
    pub fn of_slices(batch: Batch<'a>, candidates: Columns<'a>) -> Self {
        let last = batch.terms.width() - 1;
        let (covariates, multipliers) = ((0..last).collect(), vec![last]);
        Self { group: 0, batch, covariates, multipliers, terms: vec![0], candidates, imposed_status: None, start: None }
    }

    /// The tests of all its pairs and any check, one missingness pattern after another.
    pub fn scan(&self, request: ScanRequest<'_>) -> Result<ScanResults> {
        let mut all = ScanResults::default();
        for pattern in missingness_patterns(self, request, (0..self.batch.targets.width()).collect())? {
            let scan = |block: std::ops::Range<usize>| {
                let mut results = ScanResults::default();
                let mut fallback =
                    |candidate, targets: &[usize], results: &mut _| self.fit(request, candidate, targets, results);
                let screened = pattern.screen(self, request, block.clone())?;
                pattern.scan(self, request, block, screened.as_ref(), &mut results, &mut fallback)?;
                results.finish(request.max_p);
                Ok(results)
            };
            let blocks = segments(0..self.candidates.width(), pattern.candidates_per_job(self, request));
            for results in spread(blocks).try_map(scan)? {
                all.tests.extend(results.tests);
                results.check.into_iter().for_each(|check| all.note(check));
                all.warning = all.warning.or(results.warning);
            }
        }
        Ok(all)
    }
}
