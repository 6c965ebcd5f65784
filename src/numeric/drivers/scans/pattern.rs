//! Targets that lack nearly the same rows and so share a basis, and their scan.

use std::ops::Range;

use super::{
    ScanProblem, ScanRequest, ScanResults,
    candidates::CandidateBlock,
    fitter::{PairFitter, PlainFallback},
    prescreen::Prescreen,
    residuals::ResidualTargets,
    screening::{PairScreen, ScreenedBlock},
};
use crate::{base::error::Result, numeric::batch::segments};

/// Values in a block of candidates, which stays in the L2 cache.
const BLOCK_VALUES: usize = 32 << 10;

/// Absorbing effects from one value takes about as long as so many products.
const ABSORBING_PRODUCTS: usize = 100;

/// With fewer targets, a candidate's exact products take less time than packing it for the screen.
const SCREENED_TARGETS: usize = 24;

/// With more columns to a candidate, or a higher limit on the p-value, too many pairs would pass.
const SCREENED_COLUMNS: usize = 3;
const SCREENED_P: f64 = 0.2;

/// Some of a problem's targets, ready for any candidates on any thread.
pub(crate) struct MissingnessPattern {
    targets: Vec<usize>,
    /// `None` if every pair needs the plain fit.
    shared: Option<ResidualTargets>,
    screening: Option<PairScreen>,
    prescreen: Option<Prescreen>,
}

impl MissingnessPattern {
    pub(super) fn plain(targets: Vec<usize>) -> Self {
        Self { targets, shared: None, screening: None, prescreen: None }
    }

    /// `weights` are zero on the rows that none of the targets can use.
    pub(super) fn new(
        problem: &ScanProblem<'_>,
        request: ScanRequest<'_>,
        weights: &mut [f64],
        targets: Vec<usize>,
    ) -> Result<Self> {
        let (shared, progress) = (ResidualTargets::new(problem, request, weights, &targets), &problem.batch.progress);
        let pays = (request.solver.device().needs_gpu() || targets.len() >= SCREENED_TARGETS)
            && problem.multipliers.len() <= SCREENED_COLUMNS
            && request.max_p.is_some_and(|max_p| max_p <= SCREENED_P)
            && !request.spec.is_robust();
        let screening = shared.as_ref().filter(|_| pays);
        let screening = screening.map(|shared| shared.screening(problem, request));
        let prescreen = shared.as_ref().filter(|_| !pays && !request.spec.is_robust());
        let prescreen = prescreen.and_then(|shared| Prescreen::new(shared, progress));
        Ok(Self { targets, screening: screening.transpose()?, prescreen, shared })
    }

    pub fn targets(&self) -> usize {
        self.targets.len()
    }

    /// How many candidates make a job of some milliseconds.
    pub fn candidates_per_job(&self, problem: &ScanProblem<'_>, request: ScanRequest<'_>) -> usize {
        let (rows, width, targets) = (problem.rows().len() + 64, problem.batch.coefficients(), self.targets.len());
        let products = match (&self.screening, &self.shared) {
            (Some(screening), _) => return screening.screen.candidates_per_job(),
            (_, Some(_)) if request.spec.is_robust() => 2 * rows * width * targets,
            (_, Some(shared)) => {
                rows * (width + targets + if shared.effects.is_some() { ABSORBING_PRODUCTS } else { 0 })
            }
            _ => 4 * rows * width * width * targets,
        };
        // Where that leaves every thread many, longer ones give the table fewer and fuller chunks.
        let (fewest, even) =
            (((1 << 26) / products).max(1), problem.candidates.width() / (24 * rayon::current_num_threads()));
        even.clamp(fewest, 16 * fewest).next_multiple_of(if self.shared.is_some() { 6 } else { 1 })
    }

    /// Screens some candidates, if this pattern has a screen.
    pub fn screen(
        &self,
        problem: &ScanProblem<'_>,
        request: ScanRequest<'_>,
        candidates: Range<usize>,
    ) -> Result<Option<ScreenedBlock>> {
        let both = self.screening.as_ref().zip(self.shared.as_ref());
        both.map(|(screening, shared)| screening.run(shared, problem, request, candidates)).transpose()
    }

    /// Adds the tests of some candidates to `results`, except for the pairs that it hands to `fallback`. Any `screened`
    /// block must hold those candidates.
    pub fn scan(
        &self,
        problem: &ScanProblem<'_>,
        request: ScanRequest<'_>,
        candidates: Range<usize>,
        screened: Option<&ScreenedBlock>,
        results: &mut ScanResults,
        fallback: PlainFallback<'_>,
    ) -> Result<()> {
        let Some(shared) = &self.shared else {
            return candidates.into_iter().try_for_each(|candidate| fallback(candidate, &self.targets, results));
        };
        let (width, count, progress) = (shared.multipliers.len(), self.targets.len(), &problem.batch.progress);
        let block_length = (BLOCK_VALUES / (width * shared.rows.all.max(count / 8))).clamp(1, 48).next_multiple_of(3);
        let block_length = if screened.is_some() { 1 } else { block_length.min(candidates.len()) };
        let block = CandidateBlock::new(shared, block_length * width, progress);
        let mut fitter = PairFitter {
            targets: &self.targets,
            prescreen: self.prescreen.as_ref(),
            shared,
            problem,
            request,
            results,
            fallback,
            block,
            scratch: Default::default(),
        };
        let Some(screened) = screened else {
            let all: Vec<u32> = (0..count as u32).collect();
            return segments(candidates, block_length).try_for_each(|block| fitter.fit(block, &all).map(drop));
        };

        fitter.results.warning = fitter.results.warning.take().or(screened.warning.clone());
        let mut partners = Vec::new();
        for candidate in candidates {
            let dropped_rows = screened.partners(candidate, &mut partners);
            let is_wanted = !partners.is_empty() || request.check;
            let of_fitted = if is_wanted { fitter.fit(candidate..candidate + 1, &partners)? } else { 0 };
            // With effects, the plain fits of a candidate with gaps lack more rows than were counted for it.
            if partners.len() < count {
                shared.rule_out(problem, count - partners.len(), dropped_rows - of_fitted, fitter.results)?;
            }
        }
        Ok(())
    }
}
