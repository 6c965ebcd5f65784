//! An M-estimate: the point at which reweighting, with the scale taken anew each time, comes to rest.
//!
//! There may be several such points, and the one that is meant is where the plain steps lead from least squares. So
//! those are taken until it is clear where they are going. Newton's method, on the point and the scale together, then
//! leaps there, and is believed only if it lands where the steps pointed.

use super::{
    Found, Loss,
    frame::{Cholesky, Frame, key, neighbours},
    simplex::scatter,
};
use crate::base::vectors::{add_multiple, dot, length, vectorised};

const HUBER: f64 = 1.345;
const BISQUARE: f64 = 4.685;

/// The median size of a standard normal value, as MASS rounds it.
const NORMAL_MEDIAN: f64 = 0.6745;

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

/// Two rows that alone bear on a term pull equally, so under the bisquare only rounding would pick the one that wins. A
/// fixed nudge of so many scales picks the same on every route.
const NUDGE: f64 = 1e-7;

impl Loss {
    /// The weight of a residual of so many scales, and the slope of its pull.
    #[inline(always)]
    fn weigh(self, residual: f64) -> [f64; 2] {
        match self {
            Self::Huber if residual.abs() <= HUBER => [1.0, 1.0],
            Self::Huber => [HUBER / residual.abs(), 0.0],
            Self::Bisquare => {
                let square = (residual * (1.0 / BISQUARE)).powi(2);
                let square = if square < 1.0 { square } else { 1.0 };
                [(1.0 - square).powi(2), (1.0 - square) * (1.0 - 5.0 * square)]
            }
        }
    }
}

/// The rows at one point.
struct Search<'a> {
    frame: &'a Frame<'a>,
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
pub(super) fn find(frame: &Frame<'_>, loss: Loss, point: Vec<f64>, gram: Cholesky, is_patient: bool) -> Option<Found> {
    let [residuals, weights, slopes, pulls] = [(); 4].map(|()| vec![0.0; frame.rows]);
    let keys = vec![0; frame.rows];
    let mut search =
        Search { frame, loss, point, residuals, middle: [0.0; 2], scale: 0.0, weights, slopes, pulls, keys, steps: 0 };
    let (mut leap, mut damping) = (LEAP[usize::from(is_patient)], 1.0);
    let (mut last, mut last_size, mut last_rate) = (Vec::new(), f64::NAN, f64::NAN);
    search.evaluate();
    while search.steps < MOST_STEPS[usize::from(is_patient)] && frame.progress.proceed().is_ok() {
        if search.is_unresolved() {
            return Some(search.found(gram, 0.0, true));
        }
        let factor = frame.factor(Some(&search.weights));
        let step = factor.solve(&frame.project(&search.pulls));
        let size = length(&step);
        let (rate, noise) = (size / last_size, search.noise() * factor.inflation().sqrt());
        let way = if rate < 1.0 { size / (1.0 - rate) } else { f64::INFINITY };
        if way <= ARRIVED * search.scale || size <= noise {
            return Some(search.found(gram, way.min(10.0 * size), factor.is_definite));
        } else if !size.is_finite() {
            return None;
        }
        let crawls = search.steps > CRAWL && search.steps.is_multiple_of(32) && dot(&step, &last) > 0.0;
        let stride = if crawls { (STRIDE / (1.0 - rate).abs()).clamp(1.0, 1e5) } else { 1.0 };
        add_multiple(&mut search.point, damping * stride, &step);
        if search.steps == 1 && loss == Loss::Bisquare {
            add_multiple(&mut search.point, NUDGE * search.scale, &Vec::from_iter((0..frame.rank).map(scatter)));
        }
        search.evaluate();

        // A steady rate also shows the way where the scale shrinks with the steps, on its way to zero.
        let is_near = way <= leap * search.scale * (frame.rows as f64).sqrt();
        if rate < 1.0 && factor.is_definite && (is_near || (rate - last_rate).abs() < 0.1 * leap * (1.0 - rate)) {
            if let Some(rest) = search.leap(1.1 * way) {
                return Some(search.found(gram, rest, true));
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
        self.keys.iter_mut().zip(&self.residuals).for_each(|(out, residual)| *out = key(residual.abs()));
        let middle = neighbours(&mut self.keys, (rows - 1) / 2);
        self.middle = [middle[0], middle[1 - rows % 2]];
        self.scale = self.middle[0].midpoint(self.middle[1]) / NORMAL_MEDIAN;
        let (loss, per_scale) = (self.loss, 1.0 / self.scale);
        let (residuals, weights) = (&self.residuals[..rows], &mut self.weights[..rows]);
        let (slopes, pulls) = (&mut self.slopes[..rows], &mut self.pulls[..rows]);
        vectorised(
            #[inline(always)]
            || {
                for row in 0..rows {
                    [weights[row], slopes[row]] = loss.weigh(residuals[row] * per_scale);
                    pulls[row] = weights[row] * residuals[row];
                }
            },
        );
    }

    /// What rounding leaves of a step.
    fn noise(&self) -> f64 {
        self.frame.blur * (length(&self.point) + 4.0 * self.scale * (self.frame.rank as f64).sqrt())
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
            let share = self.residuals[row].signum() / (2.0 * NORMAL_MEDIAN * self.scale);
            for ((value, step), drift) in frame.row(row).zip(&step).zip(&drift) {
                (of_step, of_drift) = (of_step + share * value * step, of_drift + share * value * drift);
            }
        }
        add_multiple(&mut step, -of_step / (1.0 + of_drift), &drift);
        (1.0 + of_drift > 0.0).then_some(step)
    }

    /// `rest` is the way that is left to the fixed point.
    fn found(mut self, gram: Cholesky, rest: f64, is_unique: bool) -> Found {
        let (rows, rank) = (self.frame.rows as f64, self.frame.rank as f64);
        let mean = self.slopes.iter().sum::<f64>() / rows;
        self.slopes.iter_mut().for_each(|slope| *slope -= mean);
        let variance = dot(&self.slopes, &self.slopes) / (rows - 1.0);
        let sigma = length(&self.pulls) / (rows - rank).sqrt() * (1.0 + rank * variance / (rows * mean * mean)) / mean;
        Found {
            doubt: self.noise() + rest,
            leeway: if is_unique { 0.0 } else { f64::INFINITY },
            point: self.point,
            scale: self.scale,
            sigma: if sigma > 0.0 { sigma } else { f64::NAN },
            root: gram.root,
            is_rough: false,
            figure: self.scale,
            steps: self.steps,
        }
    }
}
