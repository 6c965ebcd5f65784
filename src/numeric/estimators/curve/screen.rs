//! The screen: each start gets its best linear parameters, and the most promising of them are kept.

use pulp::Simd;

use super::{
    CurveModel, Parameters,
    draws::{feature_statistics, statistics},
    lanes::CurveLanes,
    marquardt::CurvePoint,
    step::{BoundedStep, Quadratic},
};
use crate::{
    base::{
        lanes::{Lane, MAX_LANES},
        vectors::compiled_for,
    },
    numeric::{
        expression::{Registers, TILE, VectorTile},
        spec::MAX_PARAMETERS,
    },
};

/// How hard the search tries.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    /// The starts that are screened.
    pub starts: usize,
    /// The best of those, from which it descends.
    pub rivals: usize,
    /// The further ones that it tries unless all those end at one minimum.
    pub reserves: usize,
}

impl CurveModel {
    /// For so many nonlinear parameters without a start. More rows leave room for more waves, and for narrower peaks.
    pub fn effort_for(&self, open: usize, rows: usize) -> Effort {
        let has_places = self.starts.is_rugged;
        let [starts, rivals, reserves] = match (open, has_places) {
            (0, _) => return Effort { starts: 1, rivals: 1, reserves: 0 },
            (1, false) => [16, 2, 2],
            (1, true) => [32, 2, 4],
            (2, false) => [40, 2, 4],
            (2, true) => [64, 3, 5],
            (3, _) => [96, 3, 9],
            _ => [64 * open, open + 1, 4 * open],
        };
        let multiple = match (self.starts.is_periodic, has_places) {
            (true, _) => 8 * rows.div_ceil(64).clamp(1, 64),
            (false, true) => rows.div_ceil(256).clamp(1, 4),
            (false, false) => 1,
        };
        Effort { starts: starts * multiple, rivals, reserves }
    }

    /// The distance between uniform numbers within which two of so many starts are neighbours.
    pub fn radius(starts: usize, open: usize) -> f64 {
        1.2 * (starts as f64).powf(-1.0 / open as f64)
    }

    /// The uniform numbers of each start, for one nonlinear parameter after another: the Kronecker sequence of the
    /// generalised golden ratio, which covers a cube of any dimension evenly (Roberts 2018).
    pub fn uniforms(&self, starts: usize) -> Vec<f64> {
        let dimensions = (self.width() - self.linear) as i32;
        let ratio = (0..40).fold(2.0_f64, |root, _| (1.0 + root).powf(1.0 / f64::from(dimensions + 1)));
        let steps = (1..=dimensions).map(|dimension| ratio.powi(-dimension));
        steps.flat_map(|step| (0..starts).map(move |index| (0.5 + index as f64 * step).fract())).collect()
    }
}

/// A fit that is to be searched.
#[derive(Clone, Copy)]
pub(super) struct OpenFit {
    pub fit: usize,
    /// The nonlinear ones that are not NaN are part of every start.
    pub given: Parameters,
    /// The row at which a peak is most likely.
    pub extreme: usize,
}

impl<S: Simd> CurveLanes<'_, S> {
    fn effort_of(&self, OpenFit { fit, given, .. }: &OpenFit) -> (Effort, usize) {
        let open = given[self.model.linear..self.model.width()].iter().filter(|start| start.is_nan()).count();
        (self.model.effort_for(open, self.rows.fits[*fit].counts.rows), open)
    }

    /// The fits' most promising starts: the rivals, and the reserves.
    #[inline(never)]
    pub fn screen(&mut self, fits: &[OpenFit]) -> [Vec<CurvePoint>; 2] {
        let Some(most) = fits.iter().map(|fit| self.effort_of(fit).0.starts).max() else { return Default::default() };
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || self.screen_inline(fits, most.next_multiple_of(MAX_LANES)),
        )
    }

    #[inline(always)]
    fn screen_inline(&mut self, fits: &[OpenFit], most: usize) -> [Vec<CurvePoint>; 2] {
        let (model, rows, zero, simd) = (self.model, self.rows, self.zero, self.zero.simd());
        let (width, linear, places) = (model.width(), model.linear, model.screen.places);
        let (uniforms, nonlinear, vectors) = (model.uniforms(most), width - linear, most / S::F64_LANES);
        let inputs = VectorTile::many(zero, nonlinear * vectors.div_ceil(TILE));
        for (index, values) in uniforms.chunks(S::F64_LANES).enumerate() {
            let (dimension, at) = (index / vectors, index % vectors);
            inputs[at / TILE * nonlinear + dimension].0[at % TILE].set(zero.with_lanes(values));
        }
        let (rule, registers) =
            (Registers::new(zero, &model.starts.program), Registers::new(zero, &model.screen.program));
        let (mut step, mut sums) = (BoundedStep::new(model, zero), vec![zero; places.count]);
        let mut point = Vec::from_iter((0..width).map(|at| zero.splat(model.origin(at))));
        let (mut values, mut losses, mut kept) = (vec![0.0; width * most], vec![0.0; most], [Vec::new(), Vec::new()]);
        let (mut numbers, mut scratch, mut design, mut shared) = (Vec::new(), Vec::new(), None, 0);
        for own @ &OpenFit { fit, given, extreme } in fits.iter().take_while(|_| self.progress.proceed().is_ok()) {
            if design.replace(rows.fits[fit].design) != design {
                numbers.clear();
                rows.columns(fit)
                    .take(model.columns() - 2)
                    .for_each(|values| feature_statistics(values, &mut scratch, &mut numbers));
                shared = numbers.len();
            }
            numbers.truncate(shared);
            statistics(rows, fit, extreme, &given[linear..width], &mut numbers);
            rule.set_parameters(simd, &Vec::from_iter(numbers.iter().map(|&number| zero.splat(number))));
            self.load(None, fit);
            let (effort, open) = self.effort_of(own);
            let losses = &mut losses[..effort.starts];
            for first in (0..effort.starts).step_by(self.capacity()).take_while(|_| self.progress.proceed().is_ok()) {
                let vector = first / S::F64_LANES;
                let inputs = &inputs[vector / TILE * nonlinear..];
                if first % (TILE * S::F64_LANES) == 0 {
                    rule.run(simd, inputs, TILE.min(vectors - vector));
                }
                for at in 0..nonlinear {
                    let starts = rule.output(at, inputs)[vector % TILE].get();
                    point[linear + at] =
                        if self.is_across { zero.splat(starts.get(first % S::F64_LANES)) } else { starts };
                }
                self.sum(&model.screen, &registers, &point, &mut sums);
                let quadratic = Quadratic { sums: &sums, places, moving: linear, is_newton: None };
                let loss = sums[places.loss] - step.solve(quadratic, &point, &[]);
                for (lane, out) in losses[first..].iter_mut().take(self.capacity()).enumerate() {
                    *out = if loss.get(lane).is_finite() { loss.get(lane) } else { f64::INFINITY };
                    (0..width).for_each(|at| values[at * most + first + lane] = step.point[at].get(lane));
                }
            }

            // Each start that is kept rules out its neighbours, which would end at the same minimum.
            let radius = CurveModel::radius(effort.starts, open.max(1));
            for rank in 0..effort.rivals + effort.reserves {
                let (best, loss) = losses
                    .iter()
                    .enumerate()
                    .fold((0, f64::INFINITY), |best, (at, &own)| if own < best.1 { (at, own) } else { best });
                if loss == f64::INFINITY {
                    break;
                }
                let mut parameters = [0.0; MAX_PARAMETERS];
                (0..width).for_each(|at| parameters[at] = values[at * most + best]);
                kept[usize::from(rank >= effort.rivals)].push(CurvePoint { fit, parameters, loss, passes: 0 });
                scratch.clear();
                scratch.resize(losses.len(), 0.0);
                for (uniforms, _) in
                    uniforms.chunks_exact(most).zip(&given[linear..]).filter(|(_, start)| start.is_nan())
                {
                    let centre = uniforms[best];
                    scratch.iter_mut().zip(uniforms).for_each(|(square, own)| *square += (own - centre).powi(2));
                }
                for (loss, square) in losses.iter_mut().zip(&scratch) {
                    *loss = if *square <= radius * radius { f64::INFINITY } else { *loss };
                }
            }
        }
        kept
    }
}
