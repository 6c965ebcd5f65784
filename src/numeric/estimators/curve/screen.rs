//! The screen: each start gets its best linear parameters, and the most promising of them are kept.

use std::cell::Cell;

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
        lanes::{Lane, MAX_LANES, Vector},
        vectors::compiled_for,
    },
    numeric::{expression::Registers, spec::MAX_PARAMETERS},
};

/// How hard the search tries. It depends on the curve alone.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    /// The starts that are screened.
    pub starts: usize,
    /// The best of those, from which it descends.
    pub rivals: usize,
    /// The further ones that it tries unless all those end at one minimum.
    pub reserves: usize,
}

pub(super) fn knob(name: &str, default: f64) -> f64 {
    static ALL: std::sync::LazyLock<Vec<(String, String)>> =
        std::sync::LazyLock::new(|| std::env::vars().filter(|v| v.0.starts_with("K_")).collect());
    ALL.iter().find(|v| v.0 == name).map_or(default, |v| v.1.parse().unwrap())
}

impl CurveModel {
    pub fn effort(&self) -> Effort {
        let [starts, rivals, reserves] = match self.width() - self.linear {
            0 => [1, 1, 0],
            1 => [24, 2, 2],
            2 => [96, 3, 5],
            3 => [192, 4, 12],
            nonlinear => [128 * nonlinear, 2 * nonlinear, 8 * nonlinear],
        };
        let [starts, rivals, reserves] =
            [("K_N", starts), ("K_R", rivals), ("K_S", reserves)].map(|(n, d)| knob(n, d as f64) as usize);
        Effort { starts: if self.starts.is_periodic { 16 * starts } else { starts }, rivals, reserves }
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

impl<S: Simd> CurveLanes<'_, S> {
    /// For each fit its most promising starts, the best first. The starts that come with a fit are kept unless NaN.
    #[inline(never)]
    pub fn screen(&mut self, fits: &[(usize, Parameters)]) -> Vec<CurvePoint> {
        if fits.is_empty() {
            return Vec::new();
        }
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || self.screen_inline(fits),
        )
    }

    #[inline(always)]
    fn screen_inline(&mut self, fits: &[(usize, Parameters)]) -> Vec<CurvePoint> {
        let (model, rows, zero, simd) = (self.model, self.rows, self.zero, self.zero.simd());
        let (width, linear, places, effort) = (model.width(), model.linear, model.screen.places, model.effort());
        let (count, nonlinear) = (effort.starts.next_multiple_of(MAX_LANES), width - linear);
        let uniforms = model.uniforms(count);
        let inputs = Vec::from_iter(
            uniforms.chunks(S::F64_LANES).map(|values| Cell::new(Vector::from_fn(simd, |lane| values[lane]))),
        );
        let (rule, registers) =
            (Registers::new(simd, &model.starts.program), Registers::new(simd, &model.screen.program));
        let (mut step, mut sums) = (BoundedStep::new(model, zero), vec![zero; places.count]);
        let mut point = Vec::from_iter((0..width).map(|at| Vector::from_fn(simd, |_| model.origin(at))));
        let (mut values, mut losses, mut kept) = (vec![0.0; width * count], vec![0.0; count], Vec::new());
        let (mut numbers, mut sorted, mut last) = (Vec::new(), Vec::new(), None);
        for &(fit, given) in fits.iter().take_while(|_| self.progress.proceed().is_ok()) {
            // Neighbouring fits mostly have the same features.
            let features = |fit: usize| rows.columns(fit).take(model.columns() - 2);
            if !last.is_some_and(|(last, _)| features(last).eq(features(fit))) {
                numbers.clear();
                features(fit).for_each(|values| feature_statistics(values, &mut sorted, &mut numbers));
                last = Some((fit, numbers.len()));
            }
            numbers.truncate(last.map_or(0, |(_, length)| length));
            statistics(&rows.fits[fit], &given[linear..width], &mut numbers);
            rule.set_parameters(simd, &Vec::from_iter(numbers.iter().map(|&number| Vector::from_fn(simd, |_| number))));
            self.load(None, fit);
            let tried = if given[linear..width].iter().any(|start| start.is_nan()) { count } else { 1 };
            losses.fill(f64::INFINITY);
            for first in (0..tried).step_by(self.capacity()) {
                let (inputs, stride) = (inputs.get(first / S::F64_LANES..).unwrap_or_default(), count / S::F64_LANES);
                rule.run(simd, inputs, stride, 1);
                for at in 0..nonlinear {
                    let starts = rule.output(at, inputs, stride, 1)[0].get();
                    point[linear + at] =
                        if self.is_across { zero.splat(starts.get(first % S::F64_LANES)) } else { starts };
                }
                self.sum(&model.screen, &registers, &point, &mut sums);
                let loss = sums[places.loss]
                    - step.solve(Quadratic { sums: &sums, places, moving: linear, is_newton: None }, &point, &[]);
                for lane in 0..self.capacity().min(tried) {
                    losses[first + lane] = if loss.get(lane).is_finite() { loss.get(lane) } else { f64::INFINITY };
                    (0..width).for_each(|at| values[at * count + first + lane] = step.point[at].get(lane));
                }
            }

            // Each start that is kept rules out its neighbours, which would end at the same minimum.
            let radius = knob("K_RAD", 1.2) * (count as f64).powf(-1.0 / nonlinear as f64);
            for _ in 0..effort.rivals + effort.reserves {
                let best = (1..count).fold(0, |best, at| if losses[at] < losses[best] { at } else { best });
                if losses[best] == f64::INFINITY {
                    break;
                }
                let mut parameters = [0.0; MAX_PARAMETERS];
                (0..width).for_each(|at| parameters[at] = values[at * count + best]);
                kept.push(CurvePoint { fit, parameters, loss: losses[best], passes: 0 });
                sorted.clear();
                sorted.resize(count, 0.0);
                for (uniforms, _) in
                    uniforms.chunks_exact(count).zip(&given[linear..]).filter(|(_, start)| start.is_nan())
                {
                    let centre = uniforms[best];
                    sorted.iter_mut().zip(uniforms).for_each(|(square, own)| *square += (own - centre).powi(2));
                }
                for (loss, square) in losses.iter_mut().zip(&sorted) {
                    *loss = if *square <= radius * radius { f64::INFINITY } else { *loss };
                }
            }
        }
        kept
    }
}
