//! One thread's exact fits of some candidates.

use std::ops::Range;

use super::{
    Found, Problem, Request, Test,
    candidates::Candidates,
    glance::Glance,
    pair::{Candidate, Pairs, Solved},
    robust::Robust,
    shared::Shared,
};
use crate::{
    base::{error::Result, vectors::vectorised},
    numeric::{
        batch::Part,
        fits::Estimate,
        inference::sandwich::Scheme,
        linalg::products::{ColumnView, dot_products},
    },
};

/// Takes a candidate and those of the targets whose pairs with it need the plain fit.
pub(super) type Rest<'a> = &'a mut dyn FnMut(usize, &[usize], &mut Found) -> Result<()>;

pub(super) struct Work<'a, 'b> {
    /// The cohort's.
    pub targets: &'a [usize],
    pub shared: &'a Shared,
    pub glance: Option<&'a Glance>,
    pub problem: &'a Problem<'a>,
    pub request: Request<'a>,
    pub found: &'a mut Found,
    pub rest: Rest<'b>,
    pub staged: Candidates,
    pub scratch: Scratch,
}

#[derive(Default)]
pub(super) struct Scratch {
    /// Those of the candidates with the basis and the targets, and of one candidate's columns with each other.
    products: [Vec<f64>; 2],
    doubtful: Vec<usize>,
    pairs: Pairs,
    robust: Robust,
}

impl Work<'_, '_> {
    /// Fits a block of candidates with the cohort's targets at some `places`. Returns the rows that those fits lack.
    pub fn fit(&mut self, block: Range<usize>, places: &[u32]) -> Result<usize> {
        let Self { targets, shared, problem, request, .. } = *self;
        let (Shared { rows, basis, multipliers, .. }, width) = (shared, shared.multipliers.len());
        let (Scratch { products: [all, cross], .. }, before) = (&mut self.scratch, self.found.dropped_rows);
        self.staged.stage(problem, rows, multipliers, block.clone());
        let (staged, mut open) = (&self.staged, Vec::from_iter(0..block.len()));
        self.glance.inspect(|glance| glance.dismiss(shared, staged, &mut open, [all, cross]));
        let right = |at: usize| match at.checked_sub(basis.rank) {
            None => basis.axis(at),
            Some(at) => shared.residuals.column(places[at] as usize),
        };
        let is_void = staged.staged.iter().all(|column| column.length == 0.0) && width == 1;
        let stride = if is_void { 0 } else { basis.rank + places.len() };
        let left = |at: usize| staged.panel.column(open[at / width] * width + at % width);
        dot_products(ColumnView::from_fn(stride, &right), ColumnView::from_fn(open.len() * width, &left), all);

        for (at, number) in block.enumerate() {
            let listed = self.found.tests.len();
            self.scratch.doubtful.clear();
            match open.binary_search(&at) {
                Ok(slot) => self.settle(number, at, slot * width * stride..(slot + 1) * width * stride, places)?,
                Err(_) => {
                    shared.rule_out(problem, places.len(), places.len() * (rows.all - rows.usable), self.found)?
                }
            }
            let doubtful = &self.scratch.doubtful;
            if request.check && doubtful.len() < targets.len() {
                let mut sure = targets.to_vec();
                sure.retain(|target| doubtful.binary_search(target).is_err());
                self.found.note(problem.check(request, number, &sure, &self.found.tests[listed..])?);
            }
            if !doubtful.is_empty() {
                (self.rest)(number, doubtful, self.found)?;
            }
        }
        Ok(self.found.dropped_rows - before)
    }

    /// Fits the pairs of the candidate that is staged `at` some place, and notes the targets of those that are in doubt.
    fn settle(&mut self, number: usize, at: usize, own_products: Range<usize>, places: &[u32]) -> Result<()> {
        let Self { targets, shared, problem, request, .. } = *self;
        let Scratch { products: [all, cross], doubtful, pairs, robust } = &mut self.scratch;
        let (Shared { rows, basis, .. }, width, found) = (shared, shared.multipliers.len(), &mut *self.found);
        let (panel, first, gaps) = (&self.staged.panel, at * width, self.staged.gaps(at));
        dot_products(panel.view(first, width), panel.view(first, if width > 1 { width } else { 0 }), cross);
        let staged = &self.staged.staged[first..][..width];
        let x = Candidate { number, panel, first, staged, gaps, products: &all[own_products], cross };
        let (group, candidate) = (problem.group as u32, number as u32);
        vectorised(
            #[inline(always)]
            || {
                for (at, &place) in places.iter().enumerate() {
                    let (y, target) = (shared.target(place as usize), targets[place as usize]);
                    let mut solved = pairs.fit(basis, (rows.usable, shared.coefficients), &x, y, at);
                    if request.spec.is_robust() && !x.is_void() && y.staged.length != 0.0 {
                        let part = Part::ONLY;
                        let scheme = || Scheme::new(request.spec.errors, &problem.plain(number, &[target]), part);
                        solved = solved.and_then(|own| robust.apply((rows, basis), pairs, (&x, y), own, scheme));
                    }
                    let Some(Solved { status, n, df, .. }) = solved else {
                        doubtful.push(target);
                        continue;
                    };
                    found.count(status, 1, rows.all - n);
                    for (j, &term) in problem.terms.iter().enumerate() {
                        let estimate = Estimate { value: pairs.estimates[j], std_error: pairs.std_errors[j], df };
                        found.add(
                            Test { estimate, n, group, candidate, target: target as u32, term, status },
                            shared.least,
                        );
                    }
                }
            },
        );
        problem.batch.progress.advance(places.len() - doubtful.len())
    }
}
