//! From moments to fits. Each fit estimates its own error and climbs alone: one Gram matrix, a
//! second one, the reference.

use super::{
    factor::{Factor, Level},
    lanes, second_gram,
    solution::Solution,
};
use nalgebra::{Const, DefaultAllocator, Dim, Dyn, allocator::Allocator};

use crate::{
    base::{
        error::Result,
        vectors::{Vectors, vectorised},
    },
    numeric::{
        batch::{Batch, Part},
        device::{Device, Executor, cpu::each_part, gpu::Stages},
        fits::{Fits, OutputBlock, Route, Status},
        inference::sandwich::Scheme,
        moments::Moments,
        reference::{self, ScaledRows},
        spec::{Depth, Spec},
    },
};

/// An estimator whose fits start from a part's moments.
pub(crate) trait MomentEstimator: Sync {
    /// Writes the fits that surely have 9 digits, from the task's moments and, if the task allows
    /// it, further passes over the rows. Returns the positions in the part of the other targets.
    fn try_fit(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize>;

    /// Writes the fits of all the rows' targets, in extra precision. Only cancelling makes it fail.
    fn fit_by_reference(
        &self,
        rows: &ScaledRows<'_>,
        scheme: Option<&Scheme>,
        output: &mut OutputBlock<'_>,
    ) -> Result<()>;
}

/// Answers the parts of one batch from their moments.
pub(crate) struct MomentSolver<'a> {
    pub batch: &'a Batch<'a>,
    pub spec: &'a Spec,
    pub estimator: &'a dyn MomentEstimator,
    min_rows: usize,
    pub(super) term_epsilons: Vec<f64>,
    pub(super) target_epsilons: Vec<f64>,
    pub(super) takes_lanes: bool,
    pub(super) vectors: Vectors,
}

/// One part on its way up the ladder.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub(super) solver: &'a MomentSolver<'a>,
    pub part: Part<'a>,
    pub moments: &'a Moments,
    scheme: Option<&'a Scheme>,
    /// Where the moments came from.
    pub route: Route,
    /// Whether the batch holds the rows behind the moments.
    pub reads_rows: bool,
}

/// A factorised design, which may be kept for targets that come later.
pub(crate) trait Factorised: Send + Sync {
    /// The number of usable rows.
    fn rows(&self) -> usize;

    /// Answers what step 1 can, and returns the positions in the part of the other targets.
    fn answer(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize>;
}

impl<D: Dim> Factorised for Factor<D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
    Self: Send + Sync,
{
    fn rows(&self) -> usize {
        self.rows as usize
    }

    #[inline(always)]
    fn answer(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        let mut doubtful = Vec::new();
        for position in 0..task.part.targets.len() {
            if !task.settle(self, &self.solve(task.moments, task.moments.terms + position), position, output) {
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

impl<'a> MomentSolver<'a> {
    pub fn new(batch: &'a Batch<'a>, spec: &'a Spec, estimator: &'a dyn MomentEstimator) -> Self {
        let (term_epsilons, target_epsilons) = (batch.terms.epsilons(), batch.targets.epsilons());
        let takes_lanes = lanes::can_serve(spec, term_epsilons.len());
        let min_rows = spec.min_rows(batch.coefficients());
        Self {
            batch,
            spec,
            estimator,
            min_rows,
            term_epsilons,
            target_epsilons,
            takes_lanes,
            vectors: Vectors::default(),
        }
    }

    /// Writes all the batch's fits, from moments that the executor sums. Returns the stages' times if a GPU did that.
    pub fn fit_batch(&self, executor: &Executor, fits: &mut Fits, timed: bool) -> Result<Option<Stages>> {
        if executor.device == Device::Reference {
            let mut outputs = fits.outputs(self.batch.blocks());
            each_part(self.batch, &mut outputs, |_, _, part, output| self.by_reference(part, output));
            return Ok(None);
        }
        executor.moments(self.batch, fits, &|| self.sink(), timed)
    }

    /// Writes the part's fits by the estimator's reference. If the batch is cancelled it stops short.
    pub fn by_reference(&self, part: Part<'_>, output: &mut OutputBlock<'_>) {
        let fit = |rows: &ScaledRows<'_>, scheme: Option<&Scheme>, output: &mut OutputBlock<'_>| {
            self.estimator.fit_by_reference(rows, scheme, output)
        };
        reference::fit_part(self.batch, part, (self.spec.errors, self.min_rows), output, &fit);
    }

    /// Writes the part's fits. `route` says where its moments came from.
    #[inline]
    pub fn answer(&self, part: Part<'_>, moments: &Moments, route: Route, output: &mut OutputBlock<'_>) {
        let scheme = Scheme::new(self.spec.errors, self.batch, part);
        let task = Task { solver: self, part, moments, scheme: scheme.as_ref(), route, reads_rows: true };
        if let Some(status) = self.refusal(moments) {
            return output.refuse(part, status, moments.counts.rows, route, task.scheme);
        }
        let rest = self.estimator.try_fit(task, output);
        if !rest.is_empty() {
            let targets: Vec<usize> = rest.into_iter().map(|position| part.targets[position]).collect();
            self.by_reference(Part { targets: &targets, ..part }, output);
        }
    }

    /// Answers the part if its moments are all that it takes, and tells whether they were.
    #[inline]
    pub fn answer_without_rows(&self, part: Part<'_>, moments: &Moments, output: &mut OutputBlock<'_>) -> bool {
        let task = Task { solver: self, part, moments, scheme: None, route: Route::Cpu, reads_rows: false };
        match self.refusal(moments) {
            _ if self.spec.is_robust() => return false,
            Some(status) => output.refuse(part, status, moments.counts.rows, task.route, None),
            None => return self.estimator.try_fit(task, output).is_empty(),
        }
        true
    }

    #[inline]
    fn refusal(&self, moments: &Moments) -> Option<Status> {
        Status::of_counts(moments.counts, self.min_rows)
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
        output: &mut OutputBlock<'_>,
    ) -> bool {
        // A target with gaps of its own has another design.
        if factor.rows() != moments.counts.rows || !self.spec.is_least_squares() {
            return false;
        }
        let scheme = Scheme::new(self.spec.errors, self.batch, part);
        factor
            .answer(Task { solver: self, part, moments, scheme: scheme.as_ref(), route, reads_rows: true }, output)
            .is_empty()
    }
}

impl<'a> Task<'a> {
    pub fn batch(self) -> &'a Batch<'a> {
        self.solver.batch
    }

    /// Of all the part's targets.
    pub fn positions(self) -> std::ops::Range<usize> {
        0..self.part.targets.len()
    }

    /// The relative rounding of the input behind one of the moments' columns.
    pub fn epsilon(self, column: usize) -> f64 {
        match column.checked_sub(self.moments.terms) {
            None => self.solver.term_epsilons[column],
            Some(position) => self.solver.target_epsilons[self.part.targets[position]],
        }
    }

    /// The terms that least squares leaves out, unless only the reference can tell.
    pub fn left_out(self) -> Option<Vec<usize>> {
        sized!(self.moments.terms, left_out(self))
    }

    /// Answers what one Gram matrix can, and returns the positions of the other targets; `None` if
    /// it cannot even be factorised.
    pub fn first_step(self, output: &mut OutputBlock<'_>) -> Option<Vec<usize>> {
        sized!(self.moments.terms, first_step(self, output))
    }

    /// Answers what a second Gram matrix can of the targets at `positions`, and returns the others.
    #[cold]
    pub fn second_step(self, positions: Vec<usize>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        let Some((factor, solutions)) = second_gram::refine(self, &positions) else { return positions };
        let second = Task { route: Route::SecondGram, ..self };
        let open = positions.into_iter().zip(solutions).filter(|(at, own)| !second.settle(&factor, own, *at, output));
        open.map(|(position, _)| position).collect()
    }

    /// Writes the fit of the target at `position`, and tells whether it keeps its digits.
    #[inline(always)]
    fn settle<D: Dim>(
        self,
        factor: &Factor<D>,
        solution: &Solution<D>,
        position: usize,
        output: &mut OutputBlock<'_>,
    ) -> bool
    where
        DefaultAllocator: Allocator<D, D> + Allocator<D>,
    {
        let Self { solver, part, moments, .. } = self;
        let (target, column) = (part.targets[position], moments.terms + position);
        let mut slot = output.slot(part.group, target);
        let verdict = factor.judge(solution, solver.target_epsilons[target], solver.spec.depth == Depth::Covariance);
        let mut outcome = factor.write(solution, &verdict, 0, (moments, column), &mut slot);
        if let (Some(scheme), Some(classical)) = (self.scheme, outcome.filter(|outcome| outcome.residual > 0.0)) {
            outcome = factor.solved(solution, moments, column).robust(
                solver.batch,
                part.group,
                target,
                scheme,
                classical,
                &mut slot,
            );
        }
        outcome.map(|outcome| slot.finish(outcome, self.route, self.scheme)).is_some()
    }
}

#[inline(always)]
fn left_out<D: Dim>(task: Task<'_>) -> Option<Vec<usize>>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    let factor = Factor::<D>::new(task.moments, task.solver)?;
    Some((0..task.moments.terms).filter(|&i| factor.spread[i] == 0.0 && factor.level() != Level::Term(i)).collect())
}

#[inline(always)]
fn first_step<D: Dim>(task: Task<'_>, output: &mut OutputBlock<'_>) -> Option<Vec<usize>>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
    Factor<D>: Send + Sync,
{
    Some(Factor::<D>::new(task.moments, task.solver)?.answer(task, output))
}

fn boxed<D: Dim>(solver: &MomentSolver<'_>, moments: &Moments) -> Option<Box<dyn Factorised>>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
    Factor<D>: Send + Sync,
{
    Some(Box::new(Factor::<D>::new(moments, solver).filter(Factor::is_accurate)?))
}
