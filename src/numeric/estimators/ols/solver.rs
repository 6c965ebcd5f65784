//! From moments to fits. Each fit bounds its own error, and if that is too large goes on alone to the next route.

use super::{cholesky_qr2, factor::Factor, lanes, solution::Solution};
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

/// Fits the parts of one batch from their moments.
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

/// One part to be fitted from its moments.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub(super) solver: &'a MomentSolver<'a>,
    pub part: Part<'a>,
    pub moments: &'a Moments,
    pub scheme: Option<&'a Scheme>,
    /// Where the moments came from.
    pub route: Route,
    /// Whether the batch holds the rows behind the moments.
    pub reads_rows: bool,
}

/// A design's Cholesky factor, kept for targets that come later. It tells whether it could write all of a task's fits.
pub(crate) type StoredFactor = Box<dyn Fn(Task<'_>, &mut OutputBlock<'_>) -> bool + Send + Sync>;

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
    pub fn fit_part(&self, part: Part<'_>, moments: &Moments, route: Route, output: &mut OutputBlock<'_>) {
        let scheme = Scheme::new(self.spec.errors, self.batch, part);
        let task = Task { solver: self, part, moments, scheme: scheme.as_ref(), route, reads_rows: true };
        if let Some(status) = Status::of_counts(moments.counts, self.min_rows) {
            return output.write_status(part, status, moments.counts.rows, route, task.scheme);
        }
        let rest = self.estimator.try_fit(task, output);
        if !rest.is_empty() {
            let targets: Vec<usize> = rest.into_iter().map(|position| part.targets[position]).collect();
            self.by_reference(Part { targets: &targets, ..part }, output);
        }
    }

    /// Writes the part's fits if that needs no pass over the rows, and tells whether it did.
    #[inline]
    pub fn try_fit_without_rows(&self, part: Part<'_>, moments: &Moments, output: &mut OutputBlock<'_>) -> bool {
        let task = Task { solver: self, part, moments, scheme: None, route: Route::Cpu, reads_rows: false };
        match Status::of_counts(moments.counts, self.min_rows) {
            _ if self.spec.is_robust() => return false,
            Some(status) => output.write_status(part, status, moments.counts.rows, task.route, None),
            None => return self.estimator.try_fit(task, output).is_empty(),
        }
        true
    }

    /// The design's factor, unless it has under 9 digits.
    pub fn factorise(&self, moments: &Moments) -> Option<StoredFactor> {
        if Status::of_counts(moments.counts, self.min_rows).is_some() {
            return None;
        }
        sized!(moments.terms, store(self, moments))
    }

    /// Least squares with a factor made earlier, so that `moments` need no XᵀX. Tells whether that
    /// gave every fit 9 digits.
    pub fn reuse(
        &self,
        factor: &StoredFactor,
        part: Part<'_>,
        moments: &Moments,
        route: Route,
        output: &mut OutputBlock<'_>,
    ) -> bool {
        let scheme = Scheme::new(self.spec.errors, self.batch, part);
        let task = Task { solver: self, part, moments, scheme: scheme.as_ref(), route, reads_rows: true };
        self.spec.is_least_squares() && factor(task, output)
    }
}

impl<'a> Task<'a> {
    pub fn batch(self) -> &'a Batch<'a> {
        self.solver.batch
    }

    /// The positions of all the part's targets.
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

    /// The terms that least squares leaves out as collinear. `None` if only the reference can tell.
    pub fn left_out(self) -> Option<Vec<usize>> {
        self.left_out_and_condition().map(|(left_out, _)| left_out)
    }

    /// The same, with the condition number of the others.
    pub fn left_out_and_condition(self) -> Option<(Vec<usize>, f64)> {
        sized!(self.moments.terms, left_out(self))
    }

    /// Writes the fits that Cholesky on the moments gives to 9 digits, and returns the positions of the other targets.
    /// `None` if CholeskyQR2 could not help those either.
    pub fn try_cholesky(self, output: &mut OutputBlock<'_>) -> Option<Vec<usize>> {
        sized!(self.moments.terms, fit_by_cholesky(self, output))
    }

    /// Writes the fits at `positions` that CholeskyQR2 gives to 9 digits, and returns the others.
    #[cold]
    pub fn try_cholesky_qr2(self, mut positions: Vec<usize>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        let Some((factor, solutions)) = cholesky_qr2::solve(self, &positions) else { return positions };
        let (task, mut solutions) = (Task { route: Route::SecondGram, ..self }, solutions.iter());
        positions.retain(|&at| !solutions.next().is_some_and(|solution| factor.try_write(task, solution, at, output)));
        positions
    }
}

impl<D: Dim> Factor<D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    /// Writes the task's fits that have 9 digits, and returns the positions of the other targets.
    #[inline(always)]
    fn try_fit(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        let mut inaccurate = Vec::new();
        for position in task.positions() {
            if !self.try_write(task, &self.solve(task.moments, task.moments.terms + position), position, output) {
                inaccurate.push(position);
            }
        }
        inaccurate
    }

    /// Writes the fit of the target at `position`, and tells whether it has 9 digits.
    #[inline(always)]
    fn try_write(&self, task: Task<'_>, solution: &Solution<D>, position: usize, output: &mut OutputBlock<'_>) -> bool {
        let Task { solver, part, moments, .. } = task;
        let (target, column) = (part.targets[position], moments.terms + position);
        let mut slot = output.slot(part.group, target);
        let figures = self.verify(solution, solver.target_epsilons[target], solver.spec.depth == Depth::Covariance);
        let mut outcome = self.write(solution, &figures, 0, (moments, column), &mut slot);
        if let (Some(scheme), Some(classical)) = (task.scheme, outcome.filter(|outcome| outcome.residual > 0.0)) {
            outcome = self.whitened(solution).write_sandwich((task, position), scheme, classical, &mut slot);
        }
        outcome.map(|outcome| slot.finish(outcome, task.route, task.scheme)).is_some()
    }
}

#[inline(always)]
fn left_out<D: Dim>(task: Task<'_>) -> Option<(Vec<usize>, f64)>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    let Factor { unit_errors, centring, condition, .. } = Factor::<D>::correctable(task.moments, task.solver)?;
    let left_out = (0..task.moments.terms).filter(|&i| unit_errors[i] == 0.0 && centring.constant_term != i as f64);
    Some((left_out.collect(), condition))
}

#[inline(always)]
fn fit_by_cholesky<D: Dim>(task: Task<'_>, output: &mut OutputBlock<'_>) -> Option<Vec<usize>>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    Some(Factor::<D>::correctable(task.moments, task.solver)?.try_fit(task, output))
}

fn store<D: Dim>(solver: &MomentSolver<'_>, moments: &Moments) -> Option<StoredFactor>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
    Factor<D>: Send + Sync,
{
    let (factor, rows) = (Some(Factor::<D>::of(moments, solver)).filter(Factor::is_accurate)?, moments.counts.rows);
    // A target with missing values of its own has another design.
    Some(Box::new(move |task, output| task.moments.counts.rows == rows && factor.try_fit(task, output).is_empty()))
}
