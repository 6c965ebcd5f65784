//! The way from starts, or from none, to each fit's solution.

use pulp::{Simd, WithSimd};

use super::{
    CurveModel, CurveRows, Parameters,
    certificate::{CurveSolution, Verdict},
    lanes::CurveLanes,
    marquardt::{CurvePoint, Descent},
    reference,
    rows::largest,
    screen::OpenFit,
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
pub(super) const RANKING: Descent = Descent { is_newton: false, tolerance: 1e-4, max_passes: 40 };

/// Near enough for Newton's method to take over.
const APPROACH: Descent = Descent { is_newton: false, tolerance: 1e-4, max_passes: 400 };

/// The step after this one is below the rounding.
const FINISH: Descent = Descent { is_newton: true, tolerance: 1e-13, max_passes: 200 };

/// Two losses that differ by less than this fraction are taken for one minimum.
pub(super) const SAME_LOSS: f64 = 2e-4;

/// The most times that each part of a sum is searched again.
const MAX_CYCLES: usize = 3;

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
        let (fits, width, linear) = (&self.rows.fits, self.model.width(), self.model.linear);
        let own = (0..fits.len()).filter(|&fit| fits[fit].refusal.is_none() && self.rows.is_long(fit) == self.is_long);
        let (mut solutions, mut open) = (Vec::new(), Vec::from_iter(own));
        if !self.proposals.is_empty() {
            let mut points = Vec::from_iter(open.iter().filter_map(|&fit| {
                let (mut parameters, values) = (NO_STARTS, &self.proposals[fit * width..][..width]);
                (0..width).for_each(|at| parameters[at] = self.model.clamp(at, values[at]));
                values.iter().all(|value| value.is_finite()).then_some(CurvePoint::new(fit, parameters))
            }));
            if !self.model.starts.parts.is_empty() {
                lanes.descend(&mut points, RANKING);
                self.search_parts(lanes, &mut points, |fit| fits[fit].given);
            }
            solutions = self.finish(lanes, points);
            solutions.retain(|solution| solution.verdict == Verdict::Certified);
            for solution in solutions.iter_mut().filter(|solution| solution.route == Route::Cpu) {
                solution.route = Route::Gpu;
            }
            open.retain(|fit| solutions.binary_search_by_key(fit, |solution| solution.point.fit).is_err());
        }

        let has_start = |start: &f64| !start.is_nan();
        let (started, searched): (Vec<_>, Vec<_>) =
            open.iter().partition(|&&fit| fits[fit].given[..width].iter().all(has_start));
        let mut points = Vec::from_iter(started.iter().map(|&fit| CurvePoint::new(fit, fits[fit].given)));
        lanes.descend(&mut points, APPROACH);
        points.extend(self.search(lanes, &searched, |fit| fits[fit].given));
        let first = solutions.len();
        solutions.extend(self.finish(lanes, points));

        let failed = Vec::from_iter((first..solutions.len()).filter(|&index| {
            let CurveSolution { verdict, point, .. } = &solutions[index];
            *verdict != Verdict::Certified && fits[point.fit].given[linear..width].iter().any(has_start)
        }));
        let points =
            self.search(lanes, &Vec::from_iter(failed.iter().map(|&index| solutions[index].point.fit)), |_| NO_STARTS);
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

    /// The lowest point that is found for each fit, from starts that share its `given` parameters.
    pub fn search<S: Simd>(
        &self,
        lanes: &mut CurveLanes<'_, S>,
        fits: &[usize],
        given: impl Fn(usize) -> Parameters,
    ) -> Vec<CurvePoint> {
        let extreme = |fit: usize| if self.model.starts.locations == 0 { 0 } else { self.rows.extreme(fit) };
        let open = Vec::from_iter(fits.iter().map(|&fit| OpenFit { fit, given: given(fit), extreme: extreme(fit) }));
        let mut points = self.descend_from_best(lanes, &open);
        self.search_parts(lanes, &mut points, given);
        points
    }

    /// Searches again for each part of a sum in turn, with the others where they are, until none finds a lower minimum.
    fn search_parts<S: Simd>(
        &self,
        lanes: &mut CurveLanes<'_, S>,
        points: &mut [CurvePoint],
        given: impl Fn(usize) -> Parameters,
    ) {
        let (model, parts, mut outputs) = (self.model, &self.model.starts.parts, Vec::new());
        let mut unchanged = vec![0; if parts.is_empty() { 0 } else { points.len() }];
        for part in parts.iter().cycle().take(MAX_CYCLES * parts.len()) {
            let (mut open, mut indices) = (Vec::new(), Vec::new());
            for (index, point) in
                points.iter().enumerate().filter(|(at, point)| unchanged[*at] < parts.len() && point.loss.is_finite())
            {
                let (fit, own, mut given) = (point.fit, given(point.fit), point.parameters);
                (0..model.width())
                    .filter(|&at| part >> at & 1 == 1 && own[at].is_nan())
                    .for_each(|at| given[at] = f64::NAN);
                if given[..model.width()].iter().any(|start| start.is_nan()) {
                    // A peak that no part has found shows in the residuals.
                    let (columns, count) = (Vec::from_iter(self.rows.columns(fit)), self.rows.fits[fit].counts.rows);
                    model.gauss_newton.program.evaluate(
                        &point.parameters[..model.width()],
                        &columns,
                        count,
                        &mut outputs,
                    );
                    let extreme = largest(outputs[model.width() * count..][..count].iter().copied());
                    open.push(OpenFit { fit, given, extreme });
                    indices.push(index);
                }
            }
            unchanged.iter_mut().for_each(|count| *count += 1);
            for (index, found) in indices.into_iter().zip(self.descend_from_best(lanes, &open)) {
                if self.is_higher(&points[index], found.loss) {
                    (points[index], unchanged[index]) = (found, 1);
                }
            }
        }
    }

    /// Screens each fit's starts, descends from its rivals, and from its reserves too if the rivals disagree.
    fn descend_from_best<S: Simd>(&self, lanes: &mut CurveLanes<'_, S>, fits: &[OpenFit]) -> Vec<CurvePoint> {
        let mut best = Vec::from_iter(fits.iter().map(|open| CurvePoint::new(open.fit, NO_STARTS)));
        let (mut places, mut is_disputed) = (vec![0; self.rows.fits.len()], vec![false; fits.len()]);
        fits.iter().enumerate().for_each(|(place, open)| places[open.fit] = place);
        for (is_reserve, mut points) in [false, true].into_iter().zip(lanes.screen(fits)) {
            points.retain(|point| !is_reserve || is_disputed[places[point.fit]]);
            lanes.descend(&mut points, RANKING);
            if self.model.loss == CurveLoss::Poisson {
                // Least squares may have given a start a mean below zero.
                let mut retried = Vec::from_iter(points.extract_if(.., |point| point.loss == f64::INFINITY));
                for (at, value) in
                    retried.iter_mut().flat_map(|point| point.parameters[..self.model.linear].iter_mut().enumerate())
                {
                    *value = self.model.clamp(at, value.abs());
                }
                lanes.descend(&mut retried, RANKING);
                points.append(&mut retried);
            }
            for point in &points {
                if point.loss < best[places[point.fit]].loss {
                    best[places[point.fit]] = *point;
                }
            }
            for point in &points {
                let is_unfinished = !point.loss.is_finite() || point.passes >= RANKING.max_passes;
                is_disputed[places[point.fit]] |= is_unfinished || self.is_higher(point, best[places[point.fit]].loss);
            }
        }
        best
    }

    /// Newton's steps from the canonical form of each point, and the certificate.
    fn finish<S: Simd>(&self, lanes: &mut CurveLanes<'_, S>, mut points: Vec<CurvePoint>) -> Vec<CurveSolution> {
        lanes.descend(&mut points, FINISH);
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
