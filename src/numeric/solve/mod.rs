//! From moments to fits. Each fit estimates its own error and climbs alone: one Gram matrix, a
//! second one, the reference.

mod combination;
mod factor;
mod robust;
mod second_gram;
mod solution;

use factor::Factor;
use nalgebra::{Const, DefaultAllocator, Dim, Dyn, allocator::Allocator};
use solution::Solution;

use crate::{
    base::vectors::vectorised,
    numeric::{
        batch::{Batch, Part},
        estimators::penalty::{Penalty, Standardised},
        fits::{Route, Sheet, Status},
        inference::robust::Scheme,
        moments::Moments,
        reference::{
            RANK_MARGIN, {self},
        },
        spec::{Estimator, Spec},
    },
};

/// The largest estimated relative error with which an estimate stays on its step. The estimates of
/// error lean high, so 9 digits are safe.
const TOLERANCE: f64 = 2.5e-10;

/// The same for a variance, whose root has half its error.
const VARIANCE_TOLERANCE: f64 = 7.5e-10;

/// Answers the parts of one batch from their moments.
pub(crate) struct Ladder<'a> {
    pub batch: &'a Batch<'a>,
    pub spec: &'a Spec,
    term_epsilons: Vec<f64>,
    target_epsilons: Vec<f64>,
}

/// One part on its way up the ladder.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    ladder: &'a Ladder<'a>,
    part: Part<'a>,
    moments: &'a Moments,
    scheme: Option<&'a Scheme>,
    route: Route,
}

/// A factorised design, which may be kept for targets that come later.
pub(crate) trait Factorised: Send + Sync {
    /// The number of usable rows.
    fn rows(&self) -> usize;

    /// Answers what step 1 can, and returns the positions in the part of the other targets.
    fn answer(&self, task: Task<'_>, sheet: &mut Sheet<'_>) -> Vec<usize>;
}

impl<D: Dim> Factorised for Factor<D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
    Self: Send + Sync,
{
    fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    fn answer(&self, task: Task<'_>, sheet: &mut Sheet<'_>) -> Vec<usize> {
        let mut doubtful = Vec::new();
        for position in 0..task.part.targets.len() {
            if !task.settle(self, &self.solve(task.moments, task.moments.terms + position), position, sheet) {
                doubtful.push(position);
            }
        }
        doubtful
    }
}

/// Calls `$function::<D>` with a fixed size for a few terms and a dynamic one for more.
macro_rules! sized {
    ($terms:expr, $function:ident $arguments:tt) => {
        match $terms {
            1 => $function::<Const<1>> $arguments,
            2 => $function::<Const<2>> $arguments,
            3 => $function::<Const<3>> $arguments,
            4 => $function::<Const<4>> $arguments,
            5 => $function::<Const<5>> $arguments,
            6 => $function::<Const<6>> $arguments,
            7 => $function::<Const<7>> $arguments,
            8 => $function::<Const<8>> $arguments,
            _ => vectorised(#[inline(always)] || $function::<Dyn> $arguments),
        }
    };
}

impl<'a> Ladder<'a> {
    pub fn new(batch: &'a Batch<'a>, spec: &'a Spec) -> Self {
        Self { batch, spec, term_epsilons: batch.terms.epsilons(), target_epsilons: batch.targets.epsilons() }
    }

    /// Writes the part's fits. `route` says where its moments came from.
    #[inline]
    pub fn answer(&self, part: Part<'_>, moments: &Moments, route: Route, sheet: &mut Sheet<'_>) {
        let scheme = Scheme::new(self.spec.errors, self.batch, part);
        let task = Task { ladder: self, part, moments, scheme: scheme.as_ref(), route };
        if let Some(status) = self.refusal(moments) {
            return sheet.refuse(part, status, moments.counts.rows, route, task.scheme);
        }
        match &self.spec.estimator {
            Estimator::Penalised(penalty) => task.constrained(penalty, sheet),
            Estimator::LeastSquares => task.least_squares(sheet),
        }
    }

    /// Answers the part if its moments are all that it takes, and tells whether they were.
    #[inline]
    pub fn answer_without_rows(&self, part: Part<'_>, moments: &Moments, sheet: &mut Sheet<'_>) -> bool {
        let task = Task { ladder: self, part, moments, scheme: None, route: Route::Cpu };
        match (&self.spec.estimator, self.refusal(moments)) {
            _ if self.spec.is_robust() => return false,
            (_, Some(status)) => sheet.refuse(part, status, moments.counts.rows, task.route, None),
            (Estimator::LeastSquares, _) => return task.first_step(sheet).is_some_and(|rest| rest.is_empty()),
            (Estimator::Penalised(penalty), _) => {
                let answered = |sheet: &mut Sheet<'_>| task.first_step(sheet).is_some_and(|rest| rest.is_empty());
                let Some(standardised) = task.standardised().filter(|_| penalty.shrinks() || answered(sheet)) else {
                    return false;
                };
                penalty.answer(&standardised, self.batch.intercept, part, task.route, sheet);
            }
        }
        true
    }

    #[inline]
    fn refusal(&self, moments: &Moments) -> Option<Status> {
        self.spec.refusal(moments.counts, self.batch.coefficients())
    }

    /// The design's factor, unless it needs more than step 1.
    pub fn factorise(&self, moments: &Moments) -> Option<Box<dyn Factorised>> {
        if self.refusal(moments).is_some() {
            return None;
        }
        sized!(moments.terms, boxed(self, moments))
    }

    /// Least squares with a factor made earlier, so that `moments` need no XᵀX. Tells whether that
    /// answered every target.
    pub fn reuse(
        &self,
        factor: &dyn Factorised,
        part: Part<'_>,
        moments: &Moments,
        route: Route,
        sheet: &mut Sheet<'_>,
    ) -> bool {
        // A target with gaps of its own has another design.
        if factor.rows() != moments.counts.rows || self.spec.penalty().is_some() {
            return false;
        }
        let scheme = Scheme::new(self.spec.errors, self.batch, part);
        factor.answer(Task { ladder: self, part, moments, scheme: scheme.as_ref(), route }, sheet).is_empty()
    }
}

impl Task<'_> {
    /// Answers what one Gram matrix can, and returns the positions of the other targets; `None` if
    /// it cannot even be factorised.
    fn first_step(self, sheet: &mut Sheet<'_>) -> Option<Vec<usize>> {
        sized!(self.moments.terms, first_step(self, sheet))
    }

    #[inline]
    fn least_squares(self, sheet: &mut Sheet<'_>) {
        match self.first_step(sheet) {
            Some(doubtful) if doubtful.is_empty() => {}
            Some(doubtful) => self.climb(&doubtful, sheet),
            None => reference::answer(self.ladder.batch, self.ladder.spec, self.part, sheet),
        }
    }

    /// Steps 2 and 3, for the part's targets at `positions`.
    #[cold]
    fn climb(self, positions: &[usize], sheet: &mut Sheet<'_>) {
        let (refined, second) = (second_gram::refine(self, positions), Task { route: Route::SecondGram, ..self });
        let mut rest = Vec::new();
        for (index, &position) in positions.iter().enumerate() {
            if !refined
                .as_ref()
                .is_some_and(|(factor, solutions)| second.settle(factor, &solutions[index], position, sheet))
            {
                rest.push(self.part.targets[position]);
            }
        }
        if !rest.is_empty() {
            reference::answer(self.ladder.batch, self.ladder.spec, Part { targets: &rest, ..self.part }, sheet);
        }
    }

    /// Writes the fit of the target at `position`, and tells whether it keeps its digits.
    #[inline(always)]
    fn settle<D: Dim>(self, factor: &Factor<D>, solution: &Solution<D>, position: usize, sheet: &mut Sheet<'_>) -> bool
    where
        DefaultAllocator: Allocator<D, D> + Allocator<D>,
    {
        let Self { ladder, part, moments, .. } = self;
        let (target, column) = (part.targets[position], moments.terms + position);
        let mut slot = sheet.slot(part.group, target);
        let mut outcome = factor.report(solution, moments, column, ladder.target_epsilons[target], &mut slot);
        if let (Some(scheme), Some(classical)) = (self.scheme, outcome.filter(|outcome| outcome.residual > 0.0)) {
            outcome = factor.solved(solution, moments, column).robust(
                ladder.batch,
                part.group,
                target,
                scheme,
                classical,
                &mut slot,
            );
        }
        outcome.map(|outcome| slot.finish(outcome, self.route, self.scheme)).is_some()
    }

    fn standardised(self) -> Option<Standardised> {
        let targets = self.part.targets.iter().map(|&target| self.ladder.target_epsilons[target]);
        Standardised::of(self.moments, self.ladder.term_epsilons.iter().copied().chain(targets))
    }

    fn constrained(self, penalty: &Penalty, sheet: &mut Sheet<'_>) {
        let Self { ladder, part, .. } = self;
        let Some(standardised) = self.standardised() else {
            return reference::answer(ladder.batch, ladder.spec, part, sheet);
        };
        if !penalty.shrinks() {
            self.least_squares(sheet);
        }
        penalty.answer(&standardised, ladder.batch.intercept, part, self.route, sheet);
    }
}

#[inline(always)]
fn first_step<D: Dim>(task: Task<'_>, sheet: &mut Sheet<'_>) -> Option<Vec<usize>>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
    Factor<D>: Send + Sync,
{
    Some(Factor::<D>::new(task.moments, task.ladder)?.answer(task, sheet))
}

fn boxed<D: Dim>(ladder: &Ladder<'_>, moments: &Moments) -> Option<Box<dyn Factorised>>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
    Factor<D>: Send + Sync,
{
    Some(Box::new(Factor::<D>::new(moments, ladder).filter(Factor::is_accurate)?))
}
