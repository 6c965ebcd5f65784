//! Iteratively reweighted least squares (IRLS), with the MAD scale taken anew at each step, as in MASS's `rlm`.
//!
//! IRLS may have several fixed points, and the estimate is the one that it reaches from least squares. So plain steps
//! are taken until their limit is clear. Newton's method, on the point and the scale together, then finishes, and is
//! accepted only if it ends within the distance that IRLS had left to go.
//!
//! Under the bisquare, IRLS may run along a ridge between two fixed points, as when only two rows bear on a term and so
//! have equal and opposite scores. Rounding alone then decides which is reached, and the fit is not unique.

use super::loss::{Mad, NORMAL_MAD, huber_sigma};
use crate::{
    base::vectors::{add_multiple, distance, dot, length, vectorised},
    numeric::{
        estimators::orthonormal::{GramFactor, OrthonormalRows, SearchResult, pseudo_random},
        spec::Loss,
    },
};

/// IRLS ends within this many scales of the fixed point. In an orthonormal basis a scale is about a standard error.
const CONVERGED: f64 = 2e-12;

/// A scale below this many rounding errors of a residual is left to a search from a nearer origin.
const UNRESOLVED: f64 = 1e4;

/// How a route iterates.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct IrlsLimits {
    /// Newton's method is tried once the fitted values have this many scales left to go.
    newton_distance: f64,
    max_iterations: usize,
}

pub(super) const FAST: IrlsLimits = IrlsLimits { newton_distance: 1e-2, max_iterations: 200 };
pub(super) const REFERENCE: IrlsLimits = IrlsLimits { newton_distance: 1e-7, max_iterations: 20_000 };

/// After this many iterations, steps that oscillate without shrinking are damped.
const DAMP_AFTER: usize = 100;

/// After this many, every 32nd step is extrapolated to cover this fraction of the geometric series of the steps.
const EXTRAPOLATE_AFTER: usize = 1_000;
const EXTRAPOLATED_FRACTION: f64 = 0.02;

/// To detect a tie, IRLS is run twice more, with each step perturbed by this many scales in opposite directions. There
/// is a tie if the two runs end more than `TIE_DISTANCE` scales apart.
const PERTURBATION: f64 = 1e-10;
const TIE_DISTANCE: f64 = 1e-3;

/// Within this many shrinking steps, rounding cannot grow enough to decide between two fixed points.
const FEW_ITERATIONS: usize = 30;

/// The bisquare has ψ′ ≥ 2.5·w − 1.6, where w is the weight. So there can be a ridge, where the Hessian is not positive
/// definite, only if the rows that bear on some direction have a mean weight below 1.6/2.5.
const RIDGE_WEIGHT: f64 = 0.64;

/// How IRLS ended.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// A few shrinking steps, far from any ridge, led to an attracting fixed point.
    Direct,
    Indirect,
    /// The scale became too small for the precision of the rows.
    Unresolved,
}

/// The fixed point that IRLS reaches from `start`. `gram` is the factor without weights.
pub(super) fn solve(
    rows: &OrthonormalRows<'_>,
    loss: Loss,
    start: &[f64],
    gram: &GramFactor,
    limits: IrlsLimits,
) -> Option<SearchResult> {
    let run = |start: &[f64], perturbation| Irls::new(rows, loss, gram, start).run(limits, perturbation);
    let plain = run(start, 0.0);
    if loss == Loss::Huber || matches!(plain, Some((_, Ending::Direct))) {
        return Some(plain?.0);
    }
    let Some(((up, up_ending), (down, down_ending))) = run(start, PERTURBATION).zip(run(start, -PERTURBATION)) else {
        // Leaving a nearly flat ridge takes more iterations than the fast route allows.
        return Some(plain.filter(|_| limits == REFERENCE)?.0);
    };
    let gap = distance(&up.point, &down.point);
    let is_unresolved = [up_ending, down_ending].contains(&Ending::Unresolved);
    let scales = if is_unresolved { (rows.count() as f64).sqrt() / TIE_DISTANCE } else { TIE_DISTANCE };
    if gap > scales * up.scale.max(down.scale) + (up.error_bound + down.error_bound) / TIE_DISTANCE {
        let (result, _) = run(&up.point, 0.0)?;
        let iterations = up.iterations + result.iterations;
        return Some(SearchResult { gap_to_other: result.gap_to_other.max(gap), iterations, ..result });
    }
    Some(plain?.0)
}

/// The state of IRLS at one point.
struct Irls<'a> {
    rows: &'a OrthonormalRows<'a>,
    loss: Loss,
    gram: &'a GramFactor,
    point: Vec<f64>,
    residuals: Vec<f64>,
    mad: Mad,
    /// For each row, with u its residual over the scale: ψ(u)/u, ψ′(u), and scale·ψ(u).
    weights: Vec<f64>,
    derivatives: Vec<f64>,
    scores: Vec<f64>,
    sort_keys: Vec<i64>,
    iterations: usize,
}

impl<'a> Irls<'a> {
    fn new(rows: &'a OrthonormalRows<'a>, loss: Loss, gram: &'a GramFactor, start: &[f64]) -> Self {
        let [residuals, weights, derivatives, scores] = [(); 4].map(|()| vec![0.0; rows.count()]);
        let (point, mad, sort_keys) = (start.to_vec(), Mad::default(), Vec::new());
        Self { rows, loss, gram, point, residuals, mad, weights, derivatives, scores, sort_keys, iterations: 0 }
    }

    /// Iterates to a fixed point, with each step perturbed by `perturbation` scales in a fixed direction.
    fn run(mut self, limits: IrlsLimits, perturbation: f64) -> Option<(SearchResult, Ending)> {
        let (rows, mut newton_distance, mut damping) = (self.rows, limits.newton_distance, 1.0);
        let (mut last_step, mut last_size, mut last_rate) = (Vec::new(), f64::NAN, f64::NAN);
        let mut may_be_tied = false;
        self.evaluate();
        while self.iterations < limits.max_iterations && rows.progress.proceed().is_ok() {
            if self.is_unresolved() {
                return Some((self.finish(0.0, true), Ending::Unresolved));
            }
            let factor = rows.factor(Some(&self.weights));
            let mut gradient = rows.transpose_times(&self.scores);
            if perturbation != 0.0 {
                let size = (perturbation.abs() * self.mad.scale).max(16.0 * self.step_error()).copysign(perturbation);
                gradient.iter_mut().enumerate().for_each(|(at, entry)| *entry += size * pseudo_random(at));
            }
            let step = factor.solve(&gradient);
            let (size, inverse_norm) = (length(&step), factor.inverse_norm());
            let rate = size / last_size;
            may_be_tied |= rate > 1.0 || !factor.is_definite || inverse_norm * RIDGE_WEIGHT > 1.0;
            // IRLS converges linearly, so the steps that remain form a geometric series.
            let remaining = if rate < 1.0 { size / (1.0 - rate) } else { f64::INFINITY };
            if remaining <= CONVERGED * self.mad.scale || size <= self.step_error() * inverse_norm.sqrt() {
                return Some((self.finish(remaining.min(10.0 * size), factor.is_definite), Ending::Indirect));
            } else if !size.is_finite() {
                return None;
            }
            let is_slow = self.iterations > EXTRAPOLATE_AFTER && self.iterations.is_multiple_of(32);
            let extrapolates = is_slow && dot(&step, &last_step) > 0.0;
            let multiple =
                if extrapolates { (EXTRAPOLATED_FRACTION / (1.0 - rate).abs()).clamp(1.0, 1e5) } else { 1.0 };
            add_multiple(&mut self.point, damping * multiple, &step);
            self.evaluate();

            // Where the scale shrinks to zero with the steps, the limit is never near in scales, but the rate is steady.
            let is_near = remaining <= newton_distance * self.mad.scale * (rows.count() as f64).sqrt();
            let is_steady = (rate - last_rate).abs() < 0.1 * newton_distance * (1.0 - rate);
            if rate < 1.0 && factor.is_definite && (is_near || is_steady) {
                if let Some(remaining) = self.newton(1.1 * remaining) {
                    let ending = match may_be_tied || self.iterations > FEW_ITERATIONS {
                        _ if self.is_unresolved() => Ending::Unresolved,
                        true => Ending::Indirect,
                        false => Ending::Direct,
                    };
                    return Some((self.finish(remaining, true), ending));
                }
                newton_distance /= 8.0;
            }
            if self.iterations > DAMP_AFTER && rate > 0.99 && dot(&step, &last_step) < 0.0 {
                damping = f64::max(damping / 2.0, 1.0 / 16.0);
            }
            (last_step, last_size, last_rate) = (step, size, rate);
        }
        None
    }

    /// Computes the residuals, the scale, the weights, ψ′ and the scores at the point.
    fn evaluate(&mut self) {
        self.iterations += 1;
        self.rows.write_residuals(&self.point, &mut self.residuals);
        self.mad = Mad::of(&self.residuals, &mut self.sort_keys);
        let (count, loss, per_scale) = (self.residuals.len(), self.loss, 1.0 / self.mad.scale);
        let (residuals, weights) = (&self.residuals[..count], &mut self.weights[..count]);
        let (derivatives, scores) = (&mut self.derivatives[..count], &mut self.scores[..count]);
        vectorised(
            #[inline(always)]
            || {
                for row in 0..count {
                    [weights[row], derivatives[row]] = loss.weight_and_derivative(residuals[row] * per_scale);
                    scores[row] = weights[row] * residuals[row];
                }
            },
        );
    }

    /// The rounding error of a step: the rows' relative error times ‖point‖ for the fitted values, and times 4·scale·√k
    /// for the k sums of scores.
    fn step_error(&self) -> f64 {
        self.rows.relative_error * (length(&self.point) + 4.0 * self.mad.scale * (self.rows.rank() as f64).sqrt())
    }

    fn is_unresolved(&self) -> bool {
        self.mad.scale <= self.rows.negligible.max(UNRESOLVED * self.step_error() * self.rows.typical_norm())
    }

    /// Goes by Newton's method to a fixed point within `radius`, and returns the distance that remains. If it finds
    /// none, it restores the point.
    fn newton(&mut self, radius: f64) -> Option<f64> {
        let start = self.point.clone();
        for _ in 0..8 {
            if self.is_unresolved() {
                return Some(0.0);
            }
            let Some(step) = self.newton_step() else { break };
            if length(&step) <= CONVERGED * self.mad.scale + self.step_error() {
                return Some(length(&step));
            }
            add_multiple(&mut self.point, 1.0, &step);
            if !distance(&self.point, &start).le(&radius) {
                break;
            }
            self.evaluate();
        }
        self.point = start;
        self.evaluate();
        None
    }

    /// Newton's step for the point and the scale together. `None` if the fixed point ahead would repel IRLS.
    ///
    /// The Hessian at a fixed scale is H = Zᵀ·diag(ψ′)·Z. The scale follows the middle rows, which adds a term of rank
    /// one to H, and the Sherman-Morrison formula takes that into account. It overwrites the weights.
    fn newton_step(&mut self) -> Option<Vec<f64>> {
        let rows = self.rows;
        let hessian = Some(rows.factor(Some(&self.derivatives))).filter(|factor| factor.is_definite)?;
        let mut step = hessian.solve(&rows.transpose_times(&self.scores));
        // The derivatives of the scores, and then of the solution, with respect to the logarithm of the scale.
        for (((out, score), derivative), residual) in
            self.weights.iter_mut().zip(&self.scores).zip(&self.derivatives).zip(&self.residuals)
        {
            *out = score - derivative * residual;
        }
        let per_log_scale = hessian.solve(&rows.transpose_times(&self.weights));
        // How far the logarithm of the scale falls along each of those two vectors.
        let (mut along_step, mut feedback) = (0.0, 0.0);
        for size in self.mad.middle {
            let row = self.residuals.iter().position(|residual| residual.abs() == size)?;
            let factor = self.residuals[row].signum() / (2.0 * NORMAL_MAD * self.mad.scale);
            for ((value, step), change) in rows.row(row).zip(&step).zip(&per_log_scale) {
                (along_step, feedback) = (along_step + factor * value * step, feedback + factor * value * change);
            }
        }
        add_multiple(&mut step, -along_step / (1.0 + feedback), &per_log_scale);
        (1.0 + feedback > 0.0).then_some(step)
    }

    /// `remaining` is the distance that is left to the fixed point.
    fn finish(mut self, remaining: f64, is_unique: bool) -> SearchResult {
        let sigma = huber_sigma(&self.scores, &self.derivatives, self.rows.rank());
        // R's `bread.rlm` weights the rows by |ψ′|.
        self.derivatives.iter_mut().for_each(|derivative| *derivative = derivative.abs());
        SearchResult {
            error_bound: self.step_error() + remaining,
            gap_to_other: if is_unique { 0.0 } else { f64::INFINITY },
            point: self.point,
            scale: self.mad.scale,
            sigma,
            root: self.gram.inverse_root.clone(),
            is_inaccurate: false,
            figure: self.mad.scale,
            iterations: self.iterations,
            scores: self.scores,
            bread_weights: self.derivatives,
        }
    }
}
