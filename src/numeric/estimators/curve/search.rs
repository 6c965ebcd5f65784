//! The way from starts, or from none, to each fit's solution.

use pulp::{Simd, WithSimd};

use super::{
    CurveModel, CurveRows, Parameters,
    certificate::{CurveSolution, Verdict},
    lanes::CurveLanes,
    marquardt::{CurvePoint, Descent},
    reference,
    screen::knob,
};
use crate::{
    base::progress::Progress,
    numeric::{
        fits::Route,
        linalg::tolerances::ROUNDOFF,
        spec::{CurveLoss, MAX_PARAMETERS},
    },
};

/// Far enough to rank the minima that different starts lead to.
const RANKING: Descent = Descent { is_newton: false, tolerance: 1e-4, max_passes: 40 };

/// Near enough for Newton's method to take over.
const APPROACH: Descent = Descent { is_newton: false, tolerance: 1e-4, max_passes: 400 };

/// The step after this one is below the rounding.
const FINISH: Descent = Descent { is_newton: true, tolerance: 1e-13, max_passes: 200 };

/// Two losses that differ by less than this fraction are taken for one minimum.
const SAME_LOSS: f64 = 2e-4;

const NO_STARTS: Parameters = [f64::NAN; MAX_PARAMETERS];

/// Solves those of a block's fits that are long, or those that are short.
pub(super) struct CurveSearch<'a> {
    pub model: &'a CurveModel,
    pub rows: &'a CurveRows,
    pub is_long: bool,
    /// The relative rounding of each target.
    pub epsilons: &'a [f64],
    /// For each of the block's fits, the parameters at which a device's search ended, or NaN. It may be empty.
    pub proposals: &'a [f64],
    pub progress: &'a Progress,
}

impl WithSimd for CurveSearch<'_> {
    type Output = Vec<CurveSolution>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        self.solve(&mut CurveLanes::new(simd, self.model, self.rows, self.is_long, self.progress))
    }
}

impl CurveSearch<'_> {
    /// A fit takes these ways in turn, until one ends at a minimum: a device's proposal, its own starts with a search
    /// for the other parameters, and a search for all.
    #[inline(never)]
    fn solve<S: Simd>(&self, lanes: &mut CurveLanes<'_, S>) -> Vec<CurveSolution> {
        let (fits, width) = (&self.rows.fits, self.model.width());
        let own = (0..fits.len()).filter(|&fit| fits[fit].refusal.is_none() && self.rows.is_long(fit) == self.is_long);
        let (mut solutions, mut open) = (Vec::new(), Vec::from_iter(own));
        let point = |fit: usize, parameters: Parameters| CurvePoint { fit, parameters, loss: f64::INFINITY, passes: 0 };
        let mut is_solved = vec![false; fits.len()];
        if !self.proposals.is_empty() {
            let proposed = open.iter().filter_map(|&fit| {
                let (mut parameters, values) = (NO_STARTS, &self.proposals[fit * width..][..width]);
                (0..width).for_each(|at| parameters[at] = self.model.clamp(at, values[at]));
                values.iter().all(|value| value.is_finite()).then_some(point(fit, parameters))
            });
            solutions = self.finish(lanes, proposed.collect());
            solutions.retain(|solution| solution.verdict == Verdict::Certified);
            solutions
                .iter_mut()
                .filter(|solution| solution.route == Route::Cpu)
                .for_each(|solution| solution.route = Route::Gpu);
            solutions.iter().for_each(|solution| is_solved[solution.point.fit] = true);
            open.retain(|&fit| !is_solved[fit]);
        }

        let given = |fit: usize| fits[fit].given[..width].iter().filter(|start| !start.is_nan()).count();
        let mut points =
            Vec::from_iter(open.iter().filter(|&&fit| given(fit) == width).map(|&fit| point(fit, fits[fit].given)));
        lanes.descend(&mut points, APPROACH);
        let searched =
            Vec::from_iter(open.iter().filter(|&&fit| given(fit) < width).map(|&fit| (fit, fits[fit].given)));
        points.extend(self.search(lanes, &searched));
        let first = solutions.len();
        solutions.extend(self.finish(lanes, points));

        let was_confined =
            |fit: usize| given(fit) == width || fits[fit].given[self.model.linear..width].iter().any(|s| !s.is_nan());
        let failed = |index: &usize| {
            solutions[*index].verdict != Verdict::Certified && was_confined(solutions[*index].point.fit)
        };
        let failed = Vec::from_iter((first..solutions.len()).filter(failed));
        let points =
            self.search(lanes, &Vec::from_iter(failed.iter().map(|&index| (solutions[index].point.fit, NO_STARTS))));
        for (index, solution) in failed.into_iter().zip(self.finish(lanes, points)) {
            if !self.is_higher(&solution.point, solutions[index].point.loss) {
                solutions[index] = solution;
            }
        }
        solutions
    }

    /// Whether a point's loss is clearly above another of the same fit.
    fn is_higher(&self, point: &CurvePoint, loss: f64) -> bool {
        point.loss > loss + SAME_LOSS * loss.abs() + 1e6 * ROUNDOFF * ROUNDOFF * self.rows.fits[point.fit].raw_squares
    }

    /// The lowest point that is found for each fit.
    fn search<S: Simd>(&self, lanes: &mut CurveLanes<'_, S>, fits: &[(usize, Parameters)]) -> Vec<CurvePoint> {
        let (starts, effort) = (lanes.screen(fits), self.model.effort());
        let unsolved = |fit: usize| CurvePoint { fit, parameters: NO_STARTS, loss: f64::INFINITY, passes: 0 };
        let mut best = Vec::from_iter((0..self.rows.fits.len()).map(unsolved));
        let mut is_disputed = vec![false; best.len()];
        for is_reserve in [false, true] {
            let mut points = Vec::new();
            for own in starts.chunk_by(|a, b| a.fit == b.fit).filter(|own| is_disputed[own[0].fit] || !is_reserve) {
                let (rivals, reserves) = own.split_at(effort.rivals.min(own.len()));
                points.extend(if is_reserve { reserves } else { rivals });
            }
            let ranking = Descent {
                tolerance: knob("K_TOL", RANKING.tolerance),
                max_passes: knob("K_P", 40.0) as usize,
                ..RANKING
            };
            lanes.descend(&mut points, ranking);
            if self.model.loss == CurveLoss::Poisson {
                // Least squares may have given a start a mean below zero.
                let mut retried = Vec::from_iter(points.extract_if(.., |point| point.loss == f64::INFINITY));
                for (at, point) in
                    retried.iter_mut().flat_map(|point| point.parameters[..self.model.linear].iter_mut().enumerate())
                {
                    *point = self.model.clamp(at, point.abs());
                }
                lanes.descend(&mut retried, ranking);
                points.append(&mut retried);
            }
            for point in &points {
                if point.loss < best[point.fit].loss {
                    best[point.fit] = *point;
                }
            }
            for point in &points {
                is_disputed[point.fit] |= !point.loss.is_finite()
                    || point.passes >= ranking.max_passes
                    || self.is_higher(point, best[point.fit].loss);
            }
        }
        fits.iter().map(|&(fit, _)| best[fit]).collect()
    }

    /// Newton's steps from the canonical form of each point, and the certificate.
    fn finish<S: Simd>(&self, lanes: &mut CurveLanes<'_, S>, mut points: Vec<CurvePoint>) -> Vec<CurveSolution> {
        lanes.descend(&mut points, Descent { tolerance: knob("K_F", FINISH.tolerance), ..FINISH });
        let originals = points.clone();
        let canonicalise =
            |point: &mut CurvePoint| self.model.canonicalise(&mut point.parameters, &self.rows.fits[point.fit].given);
        let was_changed = Vec::from_iter(points.iter_mut().map(canonicalise));
        let mut solutions = lanes.certify(&points, self.epsilons);
        for ((solution, original), was_changed) in solutions.iter_mut().zip(originals).zip(was_changed) {
            // A symmetry was found at arbitrary points, and may not hold beyond a threshold in the formula.
            if was_changed && (solution.point.loss.is_nan() || self.is_higher(&solution.point, original.loss)) {
                *solution = lanes.certify(&[original], self.epsilons).remove(0);
            }
            if solution.verdict == Verdict::Inexact {
                reference::refine(self.model, self.rows, solution, false, self.progress);
            }
        }
        solutions
    }
}
