//! The closing pass in f64: whether a point is a strict local minimum, and whether its figures have 9 digits.
//!
//! With H the Hessian of half the loss, the minimum is at θ + H⁻¹·Jᵀr if H is positive definite and J hardly changes on
//! the way there. That is the condition of Kantorovich's theorem, to first order.

use pulp::Simd;

use super::{
    CurveModel,
    lanes::CurveLanes,
    marquardt::CurvePoint,
    model::Places,
    step::{is_pressed, restrict},
};
use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::compiled_for,
    },
    numeric::{
        expression::Registers,
        fits::{Route, Status},
        linalg::{
            accuracy::{is_accurate_estimate, is_accurate_variance, is_surely_imperfect_fit, is_surely_perfect_fit},
            cholesky,
            tolerances::{MAX_CONDITION, MAX_CORRECTABLE_ERROR, RANK_MARGIN, ROUNDOFF, max_magnitude, summation_error},
        },
        spec::CurveLoss,
    },
};

/// Newton's steps that the closing pass may take itself.
const MAX_ROUNDS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Certified,
    /// Probably a minimum, but only the reference can give it 9 digits.
    Inexact,
    Failed(Status),
}

pub(super) struct CurveSolution {
    pub point: CurvePoint,
    pub verdict: Verdict,
    pub route: Route,
    /// The parameters that rest on a bound, a bit for each.
    pub held: u64,
    /// U with U·Uᵀ = (JᵀJ)⁻¹, by column. The rows and columns of held parameters are zero.
    pub inverse_root: Vec<f64>,
    pub condition: f64,
    pub is_perfect: bool,
    /// The length of the residuals that the rounding of the input could leave.
    pub input_rounding: f64,
    /// Bounds on the length of the error of the residuals, and on the relative error of (JᵀJ)⁻¹.
    pub residual_error: f64,
    pub inverse_error: f64,
    /// From the reference: the columns of J·U and then r, for a sandwich.
    pub basis: Vec<f64>,
}

/// How far J moves if each parameter moves by up to `moves`: Σᵢ `weights`ᵢ·Σⱼ ‖∂Jᵢ/∂θⱼ‖·|`moves`ⱼ|.
#[inline(always)]
pub(super) fn jacobian_change<V: Lane>(bends: &[V], moves: &[V], weights: &[V]) -> V {
    let (width, mut change) = (moves.len(), moves[0].splat(0.0));
    for i in 0..width {
        for j in 0..width {
            let factor = weights[i] * moves[j].abs();
            change = change + (bends[i.min(j) * width + i.max(j)] * factor).only(!factor.is_zero());
        }
    }
    change
}

impl<S: Simd> CurveLanes<'_, S> {
    /// `epsilons` has the relative rounding of each target.
    #[inline(never)]
    pub fn certify(&mut self, points: &[CurvePoint], epsilons: &[f64]) -> Vec<CurveSolution> {
        let (model, zero, capacity) = (self.model, self.zero, self.capacity());
        let registers = Registers::new(zero, &model.closing.program);
        let (mut judge, mut solutions) =
            (Judge::new(model, zero), Vec::from_iter(points.iter().map(|&point| unsolved(point))));
        let mut open = Vec::from_iter((0..points.len()).filter(|&index| points[index].loss.is_finite()));
        for round in 1..=MAX_ROUNDS {
            for indices in std::mem::take(&mut open).chunks(capacity).take_while(|_| self.progress.proceed().is_ok()) {
                let [mut target_rounding, mut sum_error] = [zero; 2];
                compiled_for(
                    zero.simd(),
                    #[inline(always)]
                    || {
                        for (place, &index) in indices.iter().enumerate() {
                            let (point, fit) = (&solutions[index].point, &self.rows.fits[points[index].fit]);
                            self.load(Some(place), point.fit);
                            for lane in self.lanes_of(place) {
                                judge
                                    .point
                                    .iter_mut()
                                    .zip(point.parameters)
                                    .for_each(|(out, value)| out.set(lane, value));
                                let epsilon = if model.loss == CurveLoss::Squares { epsilons[fit.target] } else { 0.0 };
                                target_rounding.set(lane, epsilon * fit.raw_squares.sqrt());
                                sum_error.set(lane, summation_error(self.additions(fit.counts.rows), model.width()));
                            }
                        }
                        self.sum(&model.closing, &registers, &judge.point, &mut judge.sums);
                        let mut rows = zero;
                        for (lane, &index) in indices.iter().enumerate() {
                            rows.set(lane, self.rows.fits[points[index].fit].counts.rows as f64);
                        }
                        judge.examine([target_rounding, sum_error, rows], |lane, examined, is_unsettled| {
                            let Some(&index) = indices.get(lane) else { return };
                            examined(&mut solutions[index]);
                            open.extend((is_unsettled && round < MAX_ROUNDS).then_some(index));
                        });
                    },
                );
            }
        }
        solutions
    }
}

fn unsolved(point: CurvePoint) -> CurveSolution {
    CurveSolution {
        point,
        verdict: Verdict::Failed(Status::NotConverged),
        route: Route::Cpu,
        held: 0,
        inverse_root: Vec::new(),
        condition: f64::NAN,
        is_perfect: false,
        input_rounding: f64::NAN,
        residual_error: f64::NAN,
        inverse_error: f64::NAN,
        basis: Vec::new(),
    }
}

struct Judge<'a, S: Simd> {
    model: &'a CurveModel,
    point: Vec<Vector<S>>,
    sums: Vec<Vector<S>>,
    lists: [Vec<Vector<S>>; 8],
    matrices: [Vec<Vector<S>>; 4],
}

impl<'a, S: Simd> Judge<'a, S> {
    fn new(model: &'a CurveModel, zero: Vector<S>) -> Self {
        let (width, sums) = (model.width(), vec![zero; model.closing.places.count]);
        let (lists, matrices) = ([(); 8].map(|()| vec![zero; width]), [(); 4].map(|()| vec![zero; width * width]));
        Self { model, point: vec![zero; width], sums, lists, matrices }
    }

    /// Calls `report` for each lane with what writes its solution, and whether another step would help.
    #[inline(always)]
    fn examine(
        &mut self,
        [target_rounding, sum_error, rows]: [Vector<S>; 3],
        mut report: impl FnMut(usize, &dyn Fn(&mut CurveSolution), bool),
    ) {
        let (model, point, zero, one) = (self.model, &self.point, rows.splat(0.0), rows.splat(1.0));
        let Places { width, gradient, loss, curvature, bends, roundings, .. } = model.closing.places;
        for sum in &mut self.sums[bends..] {
            *sum = sum.sqrt();
        }
        let (sums, [free, over_length, unit_errors, step, plain_step, column, slack, errors]) =
            (&self.sums, &mut self.lists);
        let [lower, root, hessian, hessian_root] = &mut self.matrices;
        let (bends, residual, loss) = (&sums[bends..roundings], sums[roundings + width + 1], sums[loss]);
        let residual_error = sums[roundings + width] * ROUNDOFF;
        let input_rounding = target_rounding + residual_error;

        let (mut rank, mut is_in_range) = (zero, zero.is_zero());
        for at in 0..width {
            let (is_free, length) =
                (!is_pressed(model, at, point[at], sums[gradient + at]), sums[at * (width + 1)].sqrt());
            (free[at], over_length[at]) = (one.only(is_free), length.recip().only(is_free));
            (step[at], plain_step[at]) = (sums[gradient + at].only(is_free), sums[gradient + at].only(is_free));
            // The error of the gradient from that of J, and from its own sum.
            slack[at] = ((sums[roundings + at] * ROUNDOFF + sum_error * length) * residual).only(is_free);
            is_in_range = is_in_range & over_length[at].below(one.splat(max_magnitude(3)));
            rank += free[at];
        }
        restrict(sums, free, lower);
        cholesky::factorise(lower, root, width, |at| free[at]);
        for at in 0..width * width {
            hessian_root[at] = sums[at] - sums[curvature + at];
        }
        restrict(hessian_root, free, hessian);
        cholesky::factorise(hessian, hessian_root, width, |at| free[at]);
        for (inverse_root, step) in [(&*hessian_root, &mut *step), (&*root, &mut *plain_step)] {
            cholesky::whiten(inverse_root, step);
            cholesky::unwhiten(inverse_root, step);
        }

        // The minimum moves by H⁻¹·(Jᵀ·δr + δJᵀ·r), and ‖J·H⁻¹·eⱼ‖ = ‖Lᵀ·H⁻¹·eⱼ‖ with L·Lᵀ = JᵀJ.
        let (mut inflation, mut jacobian_error, mut moved) = (zero, zero, zero);
        for j in 0..width {
            column.fill(zero);
            column[j] = one;
            cholesky::whiten(hessian_root, column);
            cholesky::unwhiten(hessian_root, column);
            let (mut variance, mut reach, mut of_slack) = (zero, zero, zero);
            for i in 0..width {
                let mut coordinate = zero;
                for row in i..width {
                    coordinate += lower[i * width + row] * column[row];
                }
                (variance, reach) = (variance + root[i * width + j].squared(), reach + coordinate.squared());
                of_slack += column[i].abs() * slack[i];
            }
            (unit_errors[j], errors[j]) = (variance.sqrt(), step[j].abs() + reach.sqrt() * residual_error + of_slack);
            inflation += variance * sums[j * (width + 1)];
            jacobian_error += (unit_errors[j] * sums[roundings + j] * ROUNDOFF).only(!free[j].is_zero());
            moved += plain_step[j] * sums[gradient + j];
        }
        let condition = (inflation - rank + one).abs().sqrt();

        // (JᵀJ)⁻¹ is off by 2·‖δJ·U‖ from an error δJ, and by Σ VIF times the relative error of the sums.
        let inverse_error =
            (jacobian_error + jacobian_change(bends, errors, unit_errors)) * 2.0 + sum_error * inflation;
        let is_squares = if model.loss == CurveLoss::Squares { zero.is_zero() } else { !zero.is_zero() };
        let is_perfect = is_squares & is_surely_perfect_fit(loss, zero, input_rounding);
        let loss_error = residual * residual_error * 2.0 + moved.abs() + sum_error * loss;
        let has_loss =
            !is_squares | (is_accurate_variance(loss_error, loss) & is_surely_imperfect_fit(loss, input_rounding));
        let mut is_accurate = is_perfect | (has_loss & is_accurate_variance(inverse_error, one));
        let sigma = Vector::select(is_squares, (loss / (rows - rank)).sqrt().only(!is_perfect), one);
        for at in 0..width {
            is_accurate = is_accurate & is_accurate_estimate(errors[at], point[at], sigma * unit_errors[at]);
            // A parameter that the step would take past its bound, or to within rounding of it, has yet to be held.
            let (end, margin) =
                (point[at] + step[at], (unit_errors[at] * input_rounding * RANK_MARGIN).only(!free[at].is_zero()));
            is_accurate = is_accurate
                & one.splat(model.lower[at]).at_most(end - margin)
                & (end + margin).at_most(one.splat(model.upper[at]));
        }

        // The parameters are not identified if rounding the input could change J out of recognition.
        let is_determined =
            (jacobian_change(bends, unit_errors, over_length) * input_rounding).below(one.splat(1.0 / RANK_MARGIN));
        let is_near = jacobian_change(bends, step, over_length).below(one.splat(MAX_CORRECTABLE_ERROR));
        let is_minimum = is_in_range & is_determined & is_near & (inflation * sum_error).below(one);
        // Otherwise a Gauss-Newton step that leaves J as it is shows a minimum that was missed, as at a kink.
        let is_regular = is_in_range & is_determined & condition.below(one.splat(MAX_CONDITION));
        let was_missed = is_regular & jacobian_change(bends, plain_step, over_length).below(one.splat(0.1));
        let is_unsettled = is_minimum & !is_accurate & (residual_error.squared() * 0.01).below(moved.abs());

        // Columns that never change may be too nearly dependent for f64, as a timestamp and a constant are.
        let mut has_poor_columns = !zero.is_zero();
        if model.fixed_columns.count_ones() > 1 && (!is_minimum).any() {
            for (at, out) in column.iter_mut().enumerate() {
                *out = free[at] * (model.fixed_columns >> at & 1) as f64;
            }
            restrict(sums, column, hessian);
            cholesky::factorise(hessian, hessian_root, width, |at| column[at]);
            for at in 0..width {
                let inflation = hessian_root[at * (width + 1)].squared() * sums[at * (width + 1)];
                has_poor_columns = has_poor_columns | !inflation.below(one.splat(MAX_CONDITION * 1e3));
            }
        }

        for lane in 0..S::F64_LANES {
            let verdict = match is_minimum.get(lane) {
                _ if !loss.get(lane).is_finite() => Verdict::Failed(Status::NotConverged),
                true if is_accurate.get(lane) => Verdict::Certified,
                true => Verdict::Inexact,
                false if has_poor_columns.get(lane) => Verdict::Inexact,
                false if was_missed.get(lane) => Verdict::Failed(Status::NotConverged),
                false => Verdict::Failed(Status::NotIdentified),
            };
            let (takes_step, is_perfect) = (is_minimum.get(lane), is_perfect.get(lane));
            let write = |solution: &mut CurveSolution| {
                let mut end = CurvePoint { loss: loss.get(lane), passes: solution.point.passes + 1, ..solution.point };
                for at in (0..width).filter(|_| takes_step) {
                    end.parameters[at] = model.clamp(at, end.parameters[at] + step[at].get(lane));
                }
                *solution = CurveSolution {
                    verdict,
                    held: (0..width).map(|at| u64::from(free[at].get(lane) == 0.0) << at).sum(),
                    inverse_root: root.iter().map(|entry| entry.get(lane)).collect(),
                    condition: condition.get(lane),
                    is_perfect,
                    input_rounding: input_rounding.get(lane),
                    residual_error: residual_error.get(lane) * 2.0,
                    inverse_error: inverse_error.get(lane),
                    ..unsolved(end)
                };
            };
            report(lane, &write, is_unsettled.get(lane));
        }
    }
}
