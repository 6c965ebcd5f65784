//! Targets that share a basis, and their scan.

use std::ops::Range;

use rayon::prelude::*;

use super::{
    Found, Problem, Request, Test,
    basis::{Basis, Gaps},
    candidates::{Candidates, Multipliers},
    pair::{Candidate, Pairs, Target},
    panel::{Panel, products},
    robust::Robust,
    rows::{Rows, Staged},
    screening::Screening,
};
use crate::{
    base::{distributions::StudentT, error::Result, vectors::vectorised},
    numeric::{
        batch::{Part, segments},
        device::{Device, screen::Pack},
        fits::{Estimate, Status},
        inference::robust::Scheme,
    },
};

/// Values that are worth a task of their own.
pub(super) const TASK_VALUES: usize = 1 << 16;

/// Values in a block of candidates, which stays in the second cache.
const BLOCK_VALUES: usize = 32 << 10;

/// With fewer targets, a candidate's exact products take less time than packing it for the screen.
const SCREENED_TARGETS: usize = 24;

/// With more columns to a candidate, or a higher limit on the p-value, too many pairs would pass.
const SCREENED_COLUMNS: usize = 3;
const SCREENED_P: f64 = 0.2;

/// Takes a candidate and those of the targets whose pairs with it need the plain fit.
type Rest<'a> = &'a mut dyn FnMut(usize, &[u32], &mut Found) -> Result<()>;

/// Some of a problem's targets, ready for any candidates on any thread.
pub(crate) struct Cohort {
    targets: Vec<u32>,
    /// `None` if every pair needs the plain fit.
    shared: Option<Shared>,
    screening: Option<Screening>,
}

/// What all of a cohort's pairs share.
pub(super) struct Shared {
    pub rows: Rows,
    pub basis: Basis,
    pub multipliers: Multipliers,
    pub coefficients: usize,
    residuals: Panel,
    pub targets: Vec<Residual>,
    /// No pair with a smaller t statistic is a hit.
    pub least: Option<f64>,
}

pub(super) struct Residual {
    staged: Staged,
    pub gaps: Vec<u32>,
    pub leverage: f64,
}

impl Shared {
    fn new(problem: &Problem<'_>, request: Request<'_>, weights: &[f64], targets: &[u32]) -> Option<Self> {
        let (batch, rows) = (&problem.batch, Rows::new(weights));
        let (first, coefficients) = (usize::from(batch.intercept), batch.coefficients());
        (rows.usable > coefficients).then_some(())?;
        let stage = |columns: &crate::numeric::batch::Columns<'_>, column: usize, out: &mut [f64], gaps: &mut _| {
            columns.0.read(column..column + 1, problem.rows(), &mut out[..rows.all]);
            let shift = if batch.intercept { rows.shift(out) } else { 0.0 };
            rows.stage(out, shift, None, columns.0.epsilon(column), gaps)
        };
        let (mut axes, mut staged) = (Panel::new(rows.all, first + problem.covariates.len()), Vec::new());
        staged.extend(batch.intercept.then(|| Basis::intercept(&rows, axes.column_mut(0))));
        for (at, &term) in problem.covariates.iter().enumerate() {
            staged.push(stage(&batch.terms, term, axes.column_mut(first + at), &mut Vec::new()));
        }
        let basis = Basis::new(axes, &staged, &batch.progress)?;

        let mut residuals = Panel::new(rows.all, targets.len());
        let height = residuals.height();
        let residual = |(scratch, shares): &mut (Gaps, Vec<f64>), (values, &target): (&mut [f64], &u32)| {
            let mut gaps = Vec::new();
            let mut staged = stage(&batch.targets, target as usize, values, &mut gaps);
            match scratch.set(&basis, &gaps) {
                true => staged.square = basis.residualise(values, scratch, shares),
                false => staged.length = f64::NAN,
            }
            // Its own gaps magnify what its residuals lose.
            staged.length /= (1.0 - scratch.leverage).sqrt();
            Residual { staged, gaps, leverage: scratch.leverage }
        };
        let each =
            residuals.values_mut().par_chunks_mut(height).zip(targets).with_min_len(TASK_VALUES.div_ceil(height));
        let targets = each.map_init(Default::default, residual).collect();

        let multipliers = Multipliers::new(problem, &rows);
        let df = (rows.usable - basis.rank - multipliers.len()) as f64;
        let least = request.max_p.map(|max_p| least_statistic(StudentT::new(df), max_p));
        Some(Self { rows, basis, multipliers, coefficients, residuals, targets, least })
    }

    #[inline]
    pub fn target(&self, at: usize) -> Target<'_> {
        let Residual { staged, gaps, .. } = &self.targets[at];
        Target { values: self.residuals.column(at), staged: *staged, gaps }
    }
}

/// A little less than the t whose p-value is `max_p`. Fewer degrees of freedom need a greater one.
fn least_statistic(student: StudentT, max_p: f64) -> f64 {
    let (mut low, mut high) = (1e-3_f64, 1e6);
    for _ in 0..16 {
        let middle = (low * high).sqrt();
        *(if student.two_sided(middle) > max_p { &mut low } else { &mut high }) = middle;
    }
    (low - 1e-3) * (1.0 - 1e-6)
}

impl Cohort {
    pub(super) fn plain(targets: Vec<u32>) -> Self {
        Self { targets, shared: None, screening: None }
    }

    /// `weights` are zero on the rows that none of the targets can use.
    pub(super) fn new(problem: &Problem<'_>, request: Request<'_>, weights: &[f64], targets: Vec<u32>) -> Result<Self> {
        let (shared, progress) = (Shared::new(problem, request, weights, &targets), &problem.batch.progress);
        let wants_gpu = matches!(request.solver.device, Device::Gpu | Device::GpuPortable);
        let pays = (wants_gpu || targets.len() >= SCREENED_TARGETS)
            && problem.multipliers.len() <= SCREENED_COLUMNS
            && request.max_p.is_some_and(|max_p| max_p <= SCREENED_P)
            && !request.spec.is_robust();
        let screening = shared.as_ref().filter(|_| pays);
        let screening = screening.map(|shared| shared.screening(request, problem.candidates.width(), progress));
        Ok(Self { targets, screening: screening.transpose()?, shared })
    }

    pub fn targets(&self) -> usize {
        self.targets.len()
    }

    /// How many candidates make a few milliseconds' work.
    pub fn appetite(&self, problem: &Problem<'_>, request: Request<'_>) -> usize {
        let (rows, width, targets) = (problem.rows().len() + 64, problem.batch.coefficients(), self.targets.len());
        let products = match (&self.screening, &self.shared) {
            (Some(screening), _) => return screening.screen.appetite().div_ceil(problem.multipliers.len()),
            (_, Some(_)) if request.spec.is_robust() => 2 * rows * width * targets,
            (_, Some(_)) => rows * (width + targets),
            _ => 4 * rows * width * width * targets,
        };
        ((1 << 26) / products).max(1).next_multiple_of(if self.shared.is_some() { 6 } else { 1 })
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
        let mut work =
            Work { cohort: self, shared, problem, request, found, rest, staged, scratch: Scratch::default() };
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
        let passed = screening.screen.run(request.solver, &pack, progress, &mut work.found.warning)?;
        let (mut partners, status) =
            (Vec::new(), if shared.basis.is_collinear { Status::Collinear } else { Status::Ok });
        for (at, candidate) in candidates.enumerate() {
            passed.partners(at * width..(at + 1) * width, &mut partners);
            let is_wanted = !partners.is_empty() || request.check;
            let theirs = if is_wanted { work.fit(candidate..candidate + 1, &partners)? } else { 0 };
            progress.advance(count - partners.len())?;
            work.found.count(status, count - partners.len(), dropped_rows[at] - theirs);
            problem.terms.iter().for_each(|&term| work.found.count_unlisted(term, count - partners.len()));
        }
        Ok(())
    }
}

/// One thread's scan of some candidates.
struct Work<'a, 'b> {
    cohort: &'a Cohort,
    shared: &'a Shared,
    problem: &'a Problem<'a>,
    request: Request<'a>,
    found: &'a mut Found,
    rest: Rest<'b>,
    staged: Candidates,
    scratch: Scratch,
}

#[derive(Default)]
struct Scratch {
    products: Vec<f64>,
    cross: Vec<f64>,
    doubtful: Vec<u32>,
    pairs: Pairs,
    robust: Robust,
}

impl Work<'_, '_> {
    /// Fits a block of candidates with the cohort's targets at some `places`. Returns the rows that those fits lack.
    fn fit(&mut self, block: Range<usize>, places: &[u32]) -> Result<usize> {
        let Self { cohort, shared, problem, request, .. } = *self;
        let Scratch { products: all, cross, doubtful, pairs, robust } = &mut self.scratch;
        let (Shared { rows, basis, multipliers, .. }, width) = (shared, shared.multipliers.len());
        self.staged.stage(problem, rows, multipliers, block.clone());
        let (staged, before, found) = (&self.staged, self.found.dropped_rows, &mut *self.found);
        let right = |at: usize| match at.checked_sub(basis.rank) {
            None => basis.axis(at),
            Some(at) => shared.residuals.column(places[at] as usize),
        };
        let is_void = staged.staged.iter().all(|column| column.length == 0.0) && width == 1;
        let stride = if is_void { 0 } else { basis.rank + places.len() };
        products((staged.staged.len(), &|at| staged.panel.column(at)), (stride, &right), all);

        for (at, number) in block.enumerate() {
            let (first, listed) = (at * width, found.tests.len());
            let own = |j: usize| staged.panel.column(first + j);
            products((if width > 1 { width } else { 0 }, &own), (width, &own), cross);
            let (products, columns) = (&all[first * stride..][..width * stride], &staged.staged[first..][..width]);
            let x = Candidate {
                number,
                panel: &staged.panel,
                first,
                staged: columns,
                gaps: staged.gaps(at),
                products,
                cross,
            };
            doubtful.clear();
            vectorised(
                #[inline(always)]
                || {
                    for (at, &place) in places.iter().enumerate() {
                        let (y, target) = (shared.target(place as usize), cohort.targets[place as usize]);
                        let mut solved = pairs.fit(basis, (rows.usable, shared.coefficients), &x, y, at);
                        if request.spec.is_robust() && !x.is_void() && y.staged.length != 0.0 {
                            let part = Part { group: 0, targets: &[0], gaps: false };
                            let scheme = || Scheme::new(request.spec.errors, &problem.plain(number, &[target]), part);
                            solved = solved.and_then(|own| robust.apply((rows, basis), pairs, (&x, y), own, scheme));
                        }
                        let Some(solved) = solved else {
                            doubtful.push(target);
                            continue;
                        };
                        let (n, status, group, candidate) =
                            (solved.n, solved.status, problem.group as u32, number as u32);
                        found.count(status, 1, rows.all - n);
                        for (j, &term) in problem.terms.iter().enumerate() {
                            let estimate =
                                Estimate { value: pairs.estimates[j], std_error: pairs.std_errors[j], df: solved.df };
                            found.add(Test { estimate, n, group, candidate, target, term, status }, shared.least);
                        }
                    }
                },
            );
            problem.batch.progress.advance(places.len() - doubtful.len())?;
            if request.check {
                let mut sure = cohort.targets.clone();
                sure.retain(|target| doubtful.binary_search(target).is_err());
                if !sure.is_empty() {
                    found.note(problem.check(request, number, &sure, &found.tests[listed..])?);
                }
            }
            if !doubtful.is_empty() {
                (self.rest)(number, doubtful, found)?;
            }
        }
        Ok(found.dropped_rows - before)
    }
}
