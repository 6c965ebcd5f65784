//! The step that minimises a damped quadratic model of the loss within the bounds, for a fit in each lane.

use pulp::Simd;

use super::{CurveModel, model::Places};
use crate::{
    base::{
        lanes::{Lane, Mask, Vector},
        vectors::compiled_for,
    },
    numeric::linalg::{cholesky, tolerances::TINY},
};

/// Each diagonal entry grows by this fraction, which is above the rounding of the sums. So dependent columns share a
/// step, where they would have none.
const RIDGE: f64 = 4e-15;

pub(super) struct BoundedStep<'a, S: Simd> {
    model: &'a CurveModel,
    /// Where the step ends.
    pub point: Vec<Vector<S>>,
    step: Vec<Vector<S>>,
    /// 1 for a parameter that may move, and 0 for one that is held.
    free: Vec<Vector<S>>,
    solution: Vec<Vector<S>>,
    matrix: Vec<Vector<S>>,
    lower: Vec<Vector<S>>,
    inverse_root: Vec<Vector<S>>,
}

/// The quadratic model: a loss falls by 2·gᵀs − sᵀ·A·s along the step s.
#[derive(Clone, Copy)]
pub(super) struct Quadratic<'a, S: Simd> {
    pub sums: &'a [Vector<S>],
    pub places: Places,
    /// The number of parameters that move, from the first on.
    pub moving: usize,
    /// The lanes in which A is the Hessian, and not JᵀJ.
    pub is_newton: Option<Mask<S>>,
}

/// Whether the gradient presses a parameter against its bound.
#[inline(always)]
pub(super) fn is_pressed<S: Simd>(model: &CurveModel, at: usize, value: Vector<S>, gradient: Vector<S>) -> Mask<S> {
    let zero = value.splat(0.0);
    (value.at_most(value.splat(model.lower[at])) & gradient.at_most(zero))
        | (value.splat(model.upper[at]).at_most(value) & zero.at_most(gradient))
}

/// Copies the lower triangle of a matrix, with the identity's rows and columns where `free` is zero.
#[inline(always)]
pub(super) fn restrict<V: Lane>(matrix: &[V], free: &[V], out: &mut [V]) {
    let width = free.len();
    for j in 0..width {
        out[j * width + j] = V::select(free[j].is_zero(), free[j].splat(1.0), matrix[j * width + j]);
        for i in j + 1..width {
            out[j * width + i] = matrix[j * width + i].only(!(free[i] * free[j]).is_zero());
        }
    }
}

impl<'a, S: Simd> BoundedStep<'a, S> {
    pub fn new(model: &'a CurveModel, zero: Vector<S>) -> Self {
        let [point, step, free, solution] = [(); 4].map(|()| vec![zero; model.width()]);
        let [matrix, lower, inverse_root] = [(); 3].map(|()| vec![zero; model.width().pow(2)]);
        Self { model, point, step, free, solution, matrix, lower, inverse_root }
    }

    /// Writes `point`, and returns the fall in the loss that the model predicts, or NaN if it has no minimum. `damping`
    /// is added to the diagonal, as far as it goes.
    #[inline(never)]
    pub fn solve(&mut self, quadratic: Quadratic<'_, S>, from: &[Vector<S>], damping: &[Vector<S>]) -> Vector<S> {
        compiled_for(
            from[0].simd(),
            #[inline(always)]
            || self.solve_inline(quadratic, from, damping),
        )
    }

    /// An active-set method: it goes towards the minimum as far as the first bound, holds that parameter, and repeats.
    #[inline(always)]
    fn solve_inline(&mut self, quadratic: Quadratic<'_, S>, from: &[Vector<S>], damping: &[Vector<S>]) -> Vector<S> {
        let (Quadratic { sums, places, moving: width, is_newton }, model) = (quadratic, self.model);
        let (zero, one, gradient) = (from[0].splat(0.0), from[0].splat(1.0), &sums[places.gradient..][..width]);
        let (step, free, solution) = (&mut self.step[..width], &mut self.free[..width], &mut self.solution[..width]);
        let (matrix, lower) = (&mut self.matrix[..width * width], &mut self.lower[..width * width]);
        let inverse_root = &mut self.inverse_root[..width * width];
        for j in 0..width {
            for i in j..width {
                let at = j * places.width + i;
                let entry = if let Some(lanes) = is_newton {
                    sums[at] - sums[places.curvature + at].only(lanes)
                } else {
                    sums[at]
                };
                (matrix[j * width + i], matrix[i * width + j]) = (entry, entry);
            }
            let has_effect = zero.splat(TINY).below(sums[j * (places.width + 1)]);
            (step[j], free[j]) = (zero, one.only(has_effect & !is_pressed(model, j, from[j], gradient[j])));
        }
        for round in 0..=width {
            restrict(matrix, free, lower);
            for j in 0..width {
                let diagonal = &mut lower[j * (width + 1)];
                *diagonal = *diagonal * (1.0 + RIDGE) + damping.get(j).copied().unwrap_or(zero);
                solution[j] = gradient[j];
                for i in 0..if round > 0 { width } else { 0 } {
                    solution[j] = solution[j] - (matrix[j * width + i] * step[i]).only(free[i].is_zero());
                }
            }
            cholesky::factorise(lower, inverse_root, width, |at| free[at]);
            cholesky::whiten(inverse_root, solution);
            cholesky::unwhiten(inverse_root, solution);
            let mut fraction = one;
            for j in 0..width {
                solution[j] = Vector::select(free[j].is_zero(), step[j], solution[j]);
                if model.lower[j].is_finite() || model.upper[j].is_finite() {
                    let (own, _) = reach(model, j, from[j], step[j], solution[j]);
                    fraction = Vector::select(own.below(fraction), own, fraction);
                }
            }
            let is_cut = fraction.below(one);
            if !is_cut.any() {
                step.copy_from_slice(solution);
                break;
            }
            for j in 0..width {
                let (own, room) = reach(model, j, from[j], step[j], solution[j]);
                let (is_hit, partial) = (is_cut & own.at_most(fraction), step[j] + (solution[j] - step[j]) * fraction);
                step[j] = Vector::select(is_hit, room, Vector::select(is_cut, partial, solution[j]));
                free[j] = free[j].only(!is_hit);
            }
        }
        let mut fall = zero;
        self.point.copy_from_slice(from);
        for j in 0..width {
            let mut slope = gradient[j] + gradient[j];
            for i in 0..width {
                slope = slope - matrix[j * width + i] * step[i];
            }
            fall += slope * step[j];
            let (low, high) = (zero.splat(model.lower[j]), zero.splat(model.upper[j]));
            let inside = Vector::select((high - from[j]).at_most(step[j]), high, from[j] + step[j]);
            self.point[j] = Vector::select(step[j].at_most(low - from[j]), low, inside);
        }
        fall
    }
}

/// The fraction of the way from one step to another that stays within a parameter's bounds, and the step to that bound.
#[inline(always)]
fn reach<S: Simd>(
    model: &CurveModel,
    at: usize,
    from: Vector<S>,
    step: Vector<S>,
    wanted: Vector<S>,
) -> (Vector<S>, Vector<S>) {
    let (down, up) = (from.splat(model.lower[at]) - from, from.splat(model.upper[at]) - from);
    let room = Vector::select(wanted.below(down), down, up);
    (Vector::select(wanted.below(down) | up.below(wanted), (room - step) / (wanted - step), from.splat(2.0)), room)
}
