//! One group's part of a scan, and the plain fit of any of its pairs.

use std::{ops::Range, sync::Arc};

use super::{ScanRequest, ScanResults, ScanTest};
use crate::{
    base::error::Result,
    numeric::{
        batch::{Batch, Columns, Source},
        device::Device,
        drivers::{Check, Solver},
        fits::{Estimate, Fit, Status},
    },
};

#[derive(Clone)]
pub(crate) struct ScanProblem<'a> {
    pub group: usize,
    /// The group's rows alone. Its terms are the covariates and the multipliers, in any order.
    pub batch: Batch<'a>,
    pub covariates: Vec<usize>,
    /// A candidate's columns are its products with these terms. One that is all ones gives the candidate itself.
    pub multipliers: Vec<usize>,
    /// For each multiplier, the caller's number for the term.
    pub terms: Vec<u32>,
    /// Over the same rows as the batch's columns.
    pub candidates: Columns<'a>,
    /// A status that the caller imposes, which leaves every fit nothing but its count of rows.
    pub imposed_status: Option<Status>,
    /// For each of the batch's targets, the coefficients from which a family's iterations start.
    pub start: Option<Arc<[f64]>>,
}

impl ScanProblem<'_> {
    pub fn rows(&self) -> Range<usize> {
        self.batch.rows_of(0)
    }

    /// With a family, lets every pair start from its target's fit without a candidate, which is mostly close.
    pub fn with_warm_start(self, request: ScanRequest<'_>) -> Result<Self> {
        let (covariates, of_candidate) = (self.batch.coefficients() - self.multipliers.len(), self.multipliers.len());
        // Firth's likelihood can have several maxima, and the plain fit's start decides between them.
        if request.spec.family().is_none_or(|glm| glm.firth) || self.imposed_status.is_some() || covariates == 0 {
            return Ok(self);
        }
        let without = Self { multipliers: Vec::new(), ..self.clone() };
        let batch = Batch { terms: Columns::new(PlainTerms { problem: &without, candidate: 0 }), ..self.batch.clone() };
        let fits = request.solver.on(Device::Cpu).fit_with(&batch, request.spec)?;
        let start =
            fits.iter().flat_map(|fit| fit.estimates().iter().copied().chain(std::iter::repeat_n(0.0, of_candidate)));
        Ok(Self { start: Some(start.collect()), ..self })
    }

    pub fn has_gaps(&self, candidate: usize) -> bool {
        let mut values = vec![0.0; self.rows().len()];
        if !values.is_empty() {
            self.candidates.0.read(candidate..candidate + 1, self.rows(), &mut values);
        }
        values.iter().any(|value| !value.is_finite())
    }

    /// The fits of some targets, with one candidate's columns as the last terms.
    pub fn plain<'a>(&'a self, candidate: usize, targets: &'a [usize]) -> Batch<'a> {
        Batch { terms: Columns::new(PlainTerms { problem: self, candidate }), ..self.batch.select_targets(targets) }
    }

    /// Adds the tests of [`Self::plain`]. One candidate is too little work for a GPU.
    pub fn fit(
        &self,
        request: ScanRequest<'_>,
        candidate: usize,
        targets: &[usize],
        results: &mut ScanResults,
    ) -> Result<()> {
        let device = request.solver.device().without_gpu();
        let width = self.batch.coefficients();
        let start = self
            .start
            .as_ref()
            .map(|all| targets.iter().flat_map(|&target| &all[target * width..][..width]).copied().collect::<Vec<_>>());
        let batch = Batch { start: start.as_deref(), ..self.plain(candidate, targets) };
        let mut fits = request.solver.on(device).fit_with(&batch, request.spec)?;
        if request.check {
            let check = Check::new(&batch, &fits)?;
            results.note(Check { worst_at: (self.group, targets[check.worst_at.1]), ..check });
        }
        for (at, &target) in targets.iter().enumerate() {
            self.imposed_status.inspect(|status| fits.overrule(0, at, *status));
            let fit = fits.get(0, at);
            // A covariate's error is not listed, so it does not matter whether that exists.
            let statuses = self.tests(fit, candidate, target).map(|test| test.status);
            let status = statuses.min_by_key(|status| *status != Status::NoErrors).unwrap_or(fit.status());
            results.count(status, 1, self.rows().len() - fit.n());
            results.cautions[fit.caution() as usize] += 1;
            self.tests(fit, candidate, target).for_each(|test| results.add(test, None));
        }
        Ok(())
    }

    fn tests<'a>(&'a self, fit: Fit<'a>, candidate: usize, target: usize) -> impl Iterator<Item = ScanTest> + 'a {
        let first = fit.estimates().len() - self.terms.len();
        self.terms.iter().zip(first..).map(move |(&term, at)| ScanTest {
            estimate: Estimate {
                value: fit.estimates()[at],
                std_error: fit.std_errors()[at],
                df: fit.term_freedom(at),
            },
            n: fit.n(),
            group: self.group as u32,
            candidate: candidate as u32,
            target: target as u32,
            term,
            status: fit.term_status(at),
        })
    }

    /// Compares the `listed` tests of one candidate with the reference's of some targets. A test that is not
    /// among them must be no hit.
    pub(super) fn check(
        &self,
        request: ScanRequest<'_>,
        candidate: usize,
        targets: &[usize],
        listed: &[ScanTest],
    ) -> Result<Check> {
        let fits = Solver::new(Device::Reference).fit_with(&self.plain(candidate, targets), request.spec)?;
        let (mut check, mut listed) = (Check::default(), listed.iter().peekable());
        for (fit, &target) in fits.iter().zip(targets) {
            let (mut worst, p_values) = (0.0_f64, fit.p_values());
            for (reference, p_value) in
                self.tests(fit, candidate, target).zip(&p_values[p_values.len() - self.terms.len()..])
            {
                worst = worst.max(
                    match listed.next_if(|found| (found.target, found.term) == (reference.target, reference.term)) {
                        Some(found) if (found.n, found.status) == (reference.n, reference.status) => {
                            Check::between_estimates(found.estimate, reference.estimate)
                        }
                        // The condition number is only an estimate, and may fall on either side of its limit.
                        Some(found)
                            if (found.n, reference.status) == (reference.n, Status::IllConditioned)
                                && found.status.yields_to_ill_conditioned() =>
                        {
                            0.0
                        }
                        None if request.max_p.is_some_and(|max_p| p_value.is_nan() || *p_value > max_p) => 0.0,
                        _ => f64::INFINITY,
                    },
                );
            }
            let is_compared = fit.status() != Status::IllConditioned || worst > 0.0;
            check = check.join(Check::of_one(is_compared.then_some(worst), (self.group, target)));
        }
        Ok(check)
    }
}

/// The covariates, then one candidate's columns.
struct PlainTerms<'a> {
    problem: &'a ScanProblem<'a>,
    candidate: usize,
}

impl Source for PlainTerms<'_> {
    fn width(&self) -> usize {
        self.problem.covariates.len() + self.problem.multipliers.len()
    }

    fn rows(&self, _: usize) -> usize {
        self.problem.batch.rows()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        let (ScanProblem { batch, covariates, multipliers, candidates, .. }, mut values) = (self.problem, Vec::new());
        let terms = covariates.iter().chain(multipliers).enumerate().skip(columns.start);
        for ((column, &term), out) in terms.zip(out.chunks_exact_mut(rows.len())).take(columns.len()) {
            batch.terms.0.read(term..term + 1, rows.clone(), out);
            if column >= covariates.len() {
                if values.is_empty() {
                    values.resize(rows.len(), 0.0);
                    candidates.0.read(self.candidate..self.candidate + 1, rows.clone(), &mut values);
                }
                out.iter_mut().zip(&values).for_each(|(out, value)| *out *= value);
            }
        }
    }

    fn borrow(&self, column: usize, rows: Range<usize>) -> Option<&[f64]> {
        self.problem.batch.terms.0.borrow(*self.problem.covariates.get(column)?, rows)
    }

    fn epsilon(&self, column: usize) -> f64 {
        let ScanProblem { batch, covariates, multipliers, candidates, .. } = self.problem;
        match column.checked_sub(covariates.len()) {
            None => batch.terms.0.epsilon(covariates[column]),
            Some(at) => batch.terms.0.epsilon(multipliers[at]).max(candidates.0.epsilon(self.candidate)),
        }
    }
}
