//! An M-estimate: the point at which reweighting, with the scale taken anew each time, comes to rest.
//!
//! There may be several such points, and the one that is meant is where the plain steps lead from least squares. So
//! those are taken until it is clear where they are going. Newton's method, on the point and the scale together, then
//! leaps there, and is believed only if it lands where the steps pointed.
//!
//! Under the bisquare the steps may run along a ridge between two such points, as when two rows alone bear on a term and
//! so pull equally. Only rounding then decides which way they fall, and the fit is not unique.

use super::loss::{Mad, NORMAL_MAD, huber_sigma};
use crate::{
    base::vectors::{add_multiple, dot, length, vectorised},
    numeric::{
        estimators::orthonormal::{GramFactor, OrthonormalRows, SearchResult, pseudo_random},
        spec::Loss,
    },
};

/// The search ends within this many standard errors of the fixed point.
const ARRIVED: f64 = 2e-12;

/// A scale within this many roundings is left to a frame with a nearer origin.
const UNRESOLVED: f64 = 1e4;

/// How many scales the fitted values may have still to go when Newton's method is tried, and how many plain steps
/// are allowed: on the quick route, and on the reference's.
const LEAP: [f64; 2] = [1e-2, 1e-7];
const MOST_STEPS: [usize; 2] = [200, 20_000];

/// After so many steps, those that swing to and fro without shrinking are shortened.
const PATIENCE: usize = 100;

/// After so many, steps that barely change are lengthened now and then, to cover this share of their way at once.
const CRAWL: usize = 1_000;
const STRIDE: f64 = 0.02;

/// To find a tie, every step is pushed by so many scales in a fixed direction, and then in the opposite one. There is one
/// if the two ends lie farther apart than the second figure.
const NUDGE: f64 = 1e-10;
const APART: f64 = 1e-3;

/// Rounding needs more steps than this to grow into a fall from a ridge without any step being longer than the last.
const FEW_STEPS: usize = 30;

/// The bisquare's ψ′ is at least 2.5·w - 1.6. So the steps can fall from a ridge only where the rows that bear on some
/// direction have a mean weight below this.
const RIDGE_WEIGHT: f64 = 0.64;

/// The rows at one point.
struct Search<'a> {
    frame: &'a OrthonormalRows<'a>,
    loss: Loss,
    point: Vec<f64>,
    residuals: Vec<f64>,
    /// The one or two middle sizes of a residual, and the scale that they give.
    middle: [f64; 2],
    scale: f64,
    weights: Vec<f64>,
    slopes: Vec<f64>,
    /// Each residual times its weight.
    pulls: Vec<f64>,
    keys: Vec<i64>,
    steps: usize,
}

/// `gram` is the factor without weights.
pub(super) fn find(
    frame: &OrthonormalRows<'_>,
    loss: Loss,
    start: &[f64],
    gram: &GramFactor,
    is_patient: bool,
) -> Option<SearchResult> {
    let reweight = |start: &[f64], nudge: f64| reweight(frame, loss, start.to_vec(), gram, is_patient, nudge);
    let plain = reweight(start, 0.0);
    if loss == Loss::Huber || plain.as_ref().is_some_and(|(_, end)| *end == End::Direct) {
        return Some(plain?.0);
    }
    if let (Some((up, up_end)), Some((down, down_end))) = (reweight(start, NUDGE), reweight(start, -NUDGE)) {
        let gap = length(&Vec::from_iter(up.point.iter().zip(&down.point).map(|(up, down)| up - down)));
        let scales =
            if [up_end, down_end].contains(&End::Unresolved) { (frame.rows as f64).sqrt() / APART } else { APART };
        if gap > scales * up.scale.max(down.scale) + (up.error_bound + down.error_bound) / APART {
            let (found, _) = reweight(&up.point, 0.0)?;
            return Some(SearchResult {
                gap_to_other: found.gap_to_other.max(gap),
                steps: up.steps + found.steps,
                ..found
            });
        }
    } else if !is_patient {
        // A fall from a nearly level ridge takes more steps than this route allows.
        return None;
    }
    Some(plain?.0)
}

/// How the steps ended.
#[derive(Clone, Copy, PartialEq)]
enum End {
    /// A few steps, each shorter than the last and far from any ridge, led to a point that attracts them from all sides.
    Direct,
    Indirect,
    /// The scale became too small for this frame.
    Unresolved,
}

/// Iteratively reweighted least squares from `point`, with each step pushed by `nudge` scales.
fn reweight(
    frame: &OrthonormalRows<'_>,
    loss: Loss,
    point: Vec<f64>,
    gram: &GramFactor,
    is_patient: bool,
    nudge: f64,
) -> Option<(SearchResult, End)> {
    let [residuals, weights, slopes, pulls] = [(); 4].map(|()| vec![0.0; frame.rows]);
    let keys = vec![0; frame.rows];
    let mut search =
        Search { frame, loss, point, residuals, middle: [0.0; 2], scale: 0.0, weights, slopes, pulls, keys, steps: 0 };
    let (mut leap, mut damping) = (LEAP[usize::from(is_patient)], 1.0);
    let (mut last, mut last_size, mut last_rate) = (Vec::new(), f64::NAN, f64::NAN);
    let mut may_be_tied = false;
    search.evaluate();
    while search.steps < MOST_STEPS[usize::from(is_patient)] && frame.progress.proceed().is_ok() {
        if search.is_unresolved() {
            return Some((search.found(gram, 0.0, true), End::Unresolved));
        }
        let factor = frame.factor(Some(&search.weights));
        let mut pulls = frame.project(&search.pulls);
        if nudge != 0.0 {
            let push = (nudge.abs() * search.scale).max(16.0 * search.noise()).copysign(nudge);
            pulls.iter_mut().enumerate().for_each(|(at, pull)| *pull += push * pseudo_random(at));
        }
        let step = factor.solve(&pulls);
        let size = length(&step);
        let (rate, noise) = (size / last_size, search.noise() * factor.inflation().sqrt());
        may_be_tied |= rate > 1.0 || !factor.is_definite || factor.inflation() * RIDGE_WEIGHT > 1.0;
        let way = if rate < 1.0 { size / (1.0 - rate) } else { f64::INFINITY };
        if way <= ARRIVED * search.scale || size <= noise {
            return Some((search.found(gram, way.min(10.0 * size), factor.is_definite), End::Indirect));
        } else if !size.is_finite() {
            return None;
        }
        let crawls = search.steps > CRAWL && search.steps.is_multiple_of(32) && dot(&step, &last) > 0.0;
        let stride = if crawls { (STRIDE / (1.0 - rate).abs()).clamp(1.0, 1e5) } else { 1.0 };
        add_multiple(&mut search.point, damping * stride, &step);
        search.evaluate();

        // A steady rate also shows the way where the scale shrinks with the steps, on its way to zero.
        let is_near = way <= leap * search.scale * (frame.rows as f64).sqrt();
        if rate < 1.0 && factor.is_definite && (is_near || (rate - last_rate).abs() < 0.1 * leap * (1.0 - rate)) {
            if let Some(rest) = search.leap(1.1 * way) {
                let end = if may_be_tied || search.steps > FEW_STEPS { End::Indirect } else { End::Direct };
                let end = if search.is_unresolved() { End::Unresolved } else { end };
                return Some((search.found(gram, rest, true), end));
            }
            leap /= 8.0;
        }
        if search.steps > PATIENCE && rate > 0.99 && dot(&step, &last) < 0.0 {
            damping = f64::max(damping / 2.0, 1.0 / 16.0);
        }
        (last, last_size, last_rate) = (step, size, rate);
    }
    None
}

impl Search<'_> {
    fn evaluate(&mut self) {
        let rows = self.frame.rows;
        self.steps += 1;
        self.frame.write_residuals(&self.point, &mut self.residuals);
        Mad { middle: self.middle, scale: self.scale } = Mad::of(&self.residuals, &mut self.keys);
        let (loss, per_scale) = (self.loss, 1.0 / self.scale);
        let (residuals, weights) = (&self.residuals[..rows], &mut self.weights[..rows]);
        let (slopes, pulls) = (&mut self.slopes[..rows], &mut self.pulls[..rows]);
        vectorised(
            #[inline(always)]
            || {
                for row in 0..rows {
                    [weights[row], slopes[row]] = loss.weight_and_derivative(residuals[row] * per_scale);
                    pulls[row] = weights[row] * residuals[row];
                }
            },
        );
    }

    /// What rounding leaves of a step.
    fn noise(&self) -> f64 {
        self.frame.relative_error * (length(&self.point) + 4.0 * self.scale * (self.frame.rank as f64).sqrt())
    }

    fn is_unresolved(&self) -> bool {
        self.scale <= self.frame.negligible.max(UNRESOLVED * self.noise() * self.frame.row_length())
    }

    /// Goes to a fixed point within `reach`, and returns how far off that still is; or else stays.
    fn leap(&mut self, reach: f64) -> Option<f64> {
        let start = self.point.clone();
        for _ in 0..8 {
            if self.is_unresolved() {
                return Some(0.0);
            }
            let Some(step) = self.newton() else { break };
            if length(&step) <= ARRIVED * self.scale + self.noise() {
                return Some(length(&step));
            }
            add_multiple(&mut self.point, 1.0, &step);
            let moved = Vec::from_iter(self.point.iter().zip(&start).map(|(now, then)| now - then));
            if !length(&moved).le(&reach) {
                break;
            }
            self.evaluate();
        }
        self.point = start;
        self.evaluate();
        None
    }

    /// Newton's step, unless the point that it aims at would repel the plain steps.
    fn newton(&mut self) -> Option<Vec<f64>> {
        let frame = self.frame;
        let factor = Some(frame.factor(Some(&self.slopes))).filter(|factor| factor.is_definite)?;
        let mut step = factor.solve(&frame.project(&self.pulls));
        // How the pulls follow the scale, and how that follows the middle rows. The weights are free to hold it.
        for (((out, pull), slope), residual) in
            self.weights.iter_mut().zip(&self.pulls).zip(&self.slopes).zip(&self.residuals)
        {
            *out = pull - slope * residual;
        }
        let drift = factor.solve(&frame.project(&self.weights));
        let (mut of_step, mut of_drift) = (0.0, 0.0);
        for size in self.middle {
            let row = self.residuals.iter().position(|residual| residual.abs() == size)?;
            let share = self.residuals[row].signum() / (2.0 * NORMAL_MAD * self.scale);
            for ((value, step), drift) in frame.row(row).zip(&step).zip(&drift) {
                (of_step, of_drift) = (of_step + share * value * step, of_drift + share * value * drift);
            }
        }
        add_multiple(&mut step, -of_step / (1.0 + of_drift), &drift);
        (1.0 + of_drift > 0.0).then_some(step)
    }

    /// `rest` is the way that is left to the fixed point.
    fn found(self, gram: &GramFactor, rest: f64, is_unique: bool) -> SearchResult {
        SearchResult {
            error_bound: self.noise() + rest,
            gap_to_other: if is_unique { 0.0 } else { f64::INFINITY },
            point: self.point,
            scale: self.scale,
            sigma: huber_sigma(&self.pulls, &self.slopes, self.frame.rank),
            root: gram.root.clone(),
            is_inaccurate: false,
            figure: self.scale,
            steps: self.steps,
        }
    }
}
