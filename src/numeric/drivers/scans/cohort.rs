//! Targets that share a basis, and their scan.

use std::ops::Range;

use super::{
    Found, Problem, Request,
    basis::Gaps,
    candidates::Candidates,
    glance::Glance,
    screening::Screening,
    shared::Shared,
    work::{Rest, Work},
};
use crate::{
    base::error::Result,
    numeric::{batch::segments, device::screen::Pack},
};

/// Values in a block of candidates, which stays in the second cache.
const BLOCK_VALUES: usize = 32 << 10;

/// With fewer targets, a candidate's exact products take less time than packing it for the screen.
const SCREENED_TARGETS: usize = 24;

/// With more columns to a candidate, or a higher limit on the p-value, too many pairs would pass.
const SCREENED_COLUMNS: usize = 3;
const SCREENED_P: f64 = 0.2;

/// Some of a problem's targets, ready for any candidates on any thread.
pub(crate) struct Cohort {
    targets: Vec<usize>,
    /// `None` if every pair needs the plain fit.
    shared: Option<Shared>,
    screening: Option<Screening>,
    glance: Option<Glance>,
}

impl Cohort {
    pub(super) fn plain(targets: Vec<usize>) -> Self {
        Self { targets, shared: None, screening: None, glance: None }
    }

    /// `weights` are zero on the rows that none of the targets can use.
    pub(super) fn new(
        problem: &Problem<'_>,
        request: Request<'_>,
        weights: &[f64],
        targets: Vec<usize>,
    ) -> Result<Self> {
        let (shared, progress) = (Shared::new(problem, request, weights, &targets), &problem.batch.progress);
        let pays = (request.solver.device().needs_gpu() || targets.len() >= SCREENED_TARGETS)
            && problem.multipliers.len() <= SCREENED_COLUMNS
            && request.max_p.is_some_and(|max_p| max_p <= SCREENED_P)
            && !request.spec.is_robust();
        let screening = shared.as_ref().filter(|_| pays);
        let screening = screening.map(|shared| shared.screening(request, problem.candidates.width(), progress));
        let glance = shared.as_ref().filter(|_| !pays && !request.spec.is_robust());
        let glance = glance.and_then(|shared| Glance::new(shared, progress));
        Ok(Self { targets, screening: screening.transpose()?, glance, shared })
    }

    pub fn targets(&self) -> usize {
        self.targets.len()
    }

    /// How many candidates make a job of some milliseconds.
    pub fn appetite(&self, problem: &Problem<'_>, request: Request<'_>) -> usize {
        let (rows, width, targets) = (problem.rows().len() + 64, problem.batch.coefficients(), self.targets.len());
        let products = match (&self.screening, &self.shared) {
            (Some(screening), _) => return screening.screen.appetite().div_ceil(problem.multipliers.len()),
            (_, Some(_)) if request.spec.is_robust() => 2 * rows * width * targets,
            (_, Some(_)) => rows * (width + targets),
            _ => 4 * rows * width * width * targets,
        };
        // Where that leaves every thread many, longer ones give the table fewer and fuller chunks.
        let (least, even) =
            (((1 << 26) / products).max(1), problem.candidates.width() / (24 * rayon::current_num_threads()));
        even.clamp(least, 16 * least).next_multiple_of(if self.shared.is_some() { 6 } else { 1 })
    }

    /// Adds the tests of some candidates to `found`, but for the pairs that it hands to `rest`.
    pub fn scan(
        &self,
        problem: &Problem<'_>,
        request: Request<'_>,
        candidates: Range<usize>,
        found: &mut Found,
        rest: Rest<'_>,
    ) -> Result<()> {
        let Some(shared) = &self.shared else {
            return candidates.into_iter().try_for_each(|candidate| rest(candidate, &self.targets, found));
        };
        let (width, count, progress) = (shared.multipliers.len(), self.targets.len(), &problem.batch.progress);
        let most = (BLOCK_VALUES / (width * shared.rows.all.max(count / 8))).clamp(1, 48).next_multiple_of(3);
        let most = if self.screening.is_some() { 1 } else { most.min(candidates.len()) };
        let staged = Candidates::new(&shared.rows, most * width);
        let mut work = Work {
            targets: &self.targets,
            glance: self.glance.as_ref(),
            shared,
            problem,
            request,
            found,
            rest,
            staged,
            scratch: Default::default(),
        };
        let Some(screening) = &self.screening else {
            let all: Vec<u32> = (0..count as u32).collect();
            return segments(candidates, most).try_for_each(|block| work.fit(block, &all).map(drop));
        };

        let (mut pack, mut gaps) = (Pack::new(shared.rows.all, candidates.len() * width), Gaps::default());
        let (mut strips, mut dropped_rows) = (pack.strips_mut(), Vec::new());
        for (at, candidate) in candidates.clone().enumerate() {
            progress.proceed()?;
            work.staged.stage(problem, &shared.rows, &shared.multipliers, candidate..candidate + 1);
            dropped_rows.push(screening.dropped_rows(work.staged.gaps(0), count));
            shared.pack(&mut work.staged, &mut gaps, &mut strips, at * width);
        }
        work.found.warning = work.found.warning.take().or(screening.screen.warning.clone());
        let passed = screening.screen.run(&request.solver.executor, &pack, progress, &mut work.found.warning)?;
        let mut partners = Vec::new();
        for (at, candidate) in candidates.enumerate() {
            passed.partners(at * width..(at + 1) * width, &mut partners);
            let is_wanted = !partners.is_empty() || request.check;
            let theirs = if is_wanted { work.fit(candidate..candidate + 1, &partners)? } else { 0 };
            shared.rule_out(problem, count - partners.len(), dropped_rows[at] - theirs, work.found)?;
        }
        Ok(())
    }
}
