//! The loop of Newton's method, and the two traits through which an estimator supplies its loss.

use pulp::Simd;

use super::{Prefetch, RowTile, StepControl, TileScratch};
use crate::base::{
    lanes::{Mask, Vector},
    progress::Progress,
};

/// A loss that is a sum over rows, at some coefficients.
pub(crate) trait RowLoss<S: Simd>: Sync {
    /// Finds each row's score and working weight, and adds the tile's part to `sums`. For a step that part is the
    /// gradient and the Hessian, which [`add_products`](super::add_products) forms from those.
    fn add(&self, tile: &RowTile<S>, scratch: &mut TileScratch<S>, sums: &mut [Vector<S>], next: Prefetch<'_, '_>);
}

/// A function to maximise, such as a penalised log-likelihood. Implementations must be `#[inline(always)]`.
pub(crate) trait Objective<S: Simd> {
    fn control(&mut self) -> &mut StepControl<S>;

    /// Writes the gradient and the step at the control's point into the control. `turn` counts from zero.
    fn propose(&mut self, turn: usize) -> ProposedStep<S>;

    /// Runs after each step, and may stop some lanes.
    #[inline(always)]
    fn stop_early(&mut self) {}
}

/// What step control needs to know of a step.
pub(crate) struct ProposedStep<S: Simd> {
    /// The Newton decrement gᵀH⁻¹g, which is the objective's directional derivative along the step.
    pub decrement: Vector<S>,
    /// A bound on how far the step moves any linear predictor.
    pub size: Vector<S>,
    /// The lanes that have converged once they take it.
    pub is_last: Mask<S>,
}

/// Iterates until each of `lanes` has converged or failed, for at most `max_steps`.
#[inline(always)]
pub(crate) fn iterate<S: Simd>(
    objective: &mut impl Objective<S>,
    lanes: Mask<S>,
    max_steps: usize,
    progress: &Progress,
) {
    objective.control().begin(lanes);
    for turn in 0..max_steps {
        if !objective.control().active.any() || progress.proceed().is_err() {
            break;
        }
        let proposed = objective.propose(turn);
        objective.control().advance(proposed);
        objective.stop_early();
    }
}
