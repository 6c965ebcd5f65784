//! One thread's exact fits of some candidates.

use std::ops::Range;

use super::{
    ScanProblem, ScanRequest, ScanResults, ScanTest,
    candidates::CandidateBlock,
    pair::{CandidateColumns, PairFit, PairSolver},
    prescreen::Prescreen,
    residuals::ResidualTargets,
    sandwich::PairSandwich,
};
use crate::{
    base::{error::Result, vectors::vectorised},
    numeric::{
        batch::Part,
        fits::{Caution, Estimate},
        inference::sandwich::Scheme,
        linalg::products::{ColumnView, dot_products},
    },
};

/// Takes a candidate and those of the targets whose pairs with it need the plain fit.
pub(super) type PlainFallback<'a> = &'a mut dyn FnMut(usize, &[usize], &mut ScanResults) -> Result<()>;

pub(super) struct PairFitter<'a, 'b> {
    /// The pattern's targets.
    pub targets: &'a [usize],
    pub shared: &'a ResidualTargets,
    pub prescreen: Option<&'a Prescreen>,
    pub problem: &'a ScanProblem<'a>,
    pub request: ScanRequest<'a>,
    pub results: &'a mut ScanResults,
    pub fallback: PlainFallback<'b>,
    pub block: CandidateBlock<'a>,
    pub scratch: PairWorkspace,
}

#[derive(Default)]
pub(super) struct PairWorkspace {
    /// The candidates' products with the basis and the targets, and those of one candidate's columns with each other.
    products: [Vec<f64>; 2],
    inaccurate: Vec<usize>,
    pairs: PairSolver,
    robust: PairSandwich,
}

impl PairFitter<'_, '_> {
    /// Fits a block of candidates with the pattern's targets at some `places`. Returns the rows that those fits lack.
    pub fn fit(&mut self, block: Range<usize>, places: &[u32]) -> Result<usize> {
        let Self { targets, shared, problem, request, .. } = *self;
        let (ResidualTargets { rows, basis, .. }, width) = (shared, shared.multipliers.len());
        let (PairWorkspace { products: [all, cross], .. }, before) = (&mut self.scratch, self.results.dropped_rows);
        self.block.prepare(problem, shared, block.clone());
        let (prepared, mut open) = (&self.block, Vec::from_iter(0..block.len()));
        self.prescreen.inspect(|prescreen| prescreen.rule_out(shared, prepared, &mut open, [all, cross]));
        let right = |at: usize| match at.checked_sub(basis.rank) {
            None => basis.axis(at),
            Some(at) => shared.residuals.column(places[at] as usize),
        };
        let is_zero = prepared.norms.iter().all(|column| column.length == 0.0) && width == 1;
        let stride = if is_zero { 0 } else { basis.rank + places.len() };
        let left = |at: usize| prepared.panel.column(open[at / width] * width + at % width);
        dot_products(ColumnView::from_fn(stride, &right), ColumnView::from_fn(open.len() * width, &left), all);

        for (at, number) in block.enumerate() {
            let listed = self.results.tests.len();
            self.scratch.inaccurate.clear();
            match open.binary_search(&at) {
                Ok(slot) => self.fit_pairs(number, at, slot * width * stride..(slot + 1) * width * stride, places)?,
                Err(_) => {
                    shared.rule_out(problem, places.len(), places.len() * (rows.all - rows.usable), self.results)?
                }
            }
            let inaccurate = &self.scratch.inaccurate;
            if request.check && inaccurate.len() < targets.len() {
                let mut fitted = targets.to_vec();
                fitted.retain(|target| inaccurate.binary_search(target).is_err());
                self.results.note(problem.check(request, number, &fitted, &self.results.tests[listed..])?);
            }
            if !inaccurate.is_empty() {
                (self.fallback)(number, inaccurate, self.results)?;
            }
        }
        Ok(self.results.dropped_rows - before)
    }

    /// Fits the pairs of the candidate at place `at` in the block, and notes the targets whose fits may be inaccurate.
    fn fit_pairs(&mut self, number: usize, at: usize, product_range: Range<usize>, places: &[u32]) -> Result<()> {
        let Self { targets, shared, problem, request, .. } = *self;
        let PairWorkspace { products: [all, cross], inaccurate, pairs, robust } = &mut self.scratch;
        let (ResidualTargets { rows, basis, .. }, width, results) =
            (shared, shared.multipliers.len(), &mut *self.results);
        let (panel, first, gaps) = (&self.block.panel, at * width, self.block.gaps(at));
        dot_products(panel.view(first, width), panel.view(first, if width > 1 { width } else { 0 }), cross);
        let norms = &self.block.norms[first..][..width];
        let x = CandidateColumns { number, panel, first, norms, gaps, products: &all[product_range], cross };
        let (group, candidate) = (problem.group as u32, number as u32);
        vectorised(
            #[inline(always)]
            || {
                for (at, &place) in places.iter().enumerate() {
                    let (y, target) = (shared.target(place as usize), targets[place as usize]);
                    let mut solved = pairs.fit(shared, &x, y, at);
                    if request.spec.is_robust() && !x.is_zero() && y.norms.length != 0.0 {
                        let part = Part::ONLY;
                        let scheme = || Scheme::new(request.spec.errors, &problem.plain(number, &[target]), part);
                        solved = solved.and_then(|fit| robust.apply((rows, basis), pairs, (&x, y), fit, scheme));
                        results.cautions[Caution::FewEffectiveUnits as usize] +=
                            usize::from(solved.is_some() && robust.is_concentrated);
                    }
                    let Some(PairFit { status, n, df, .. }) = solved else {
                        inaccurate.push(target);
                        continue;
                    };
                    results.count(status, 1, rows.all - n);
                    for (j, &term) in problem.terms.iter().enumerate() {
                        let estimate = Estimate { value: pairs.estimates[j], std_error: pairs.std_errors[j], df };
                        results.add(
                            ScanTest { estimate, n, group, candidate, target: target as u32, term, status },
                            shared.min_statistic,
                        );
                    }
                }
            },
        );
        problem.batch.progress.advance(places.len() - inaccurate.len())
    }
}
