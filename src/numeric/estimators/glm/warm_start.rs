//! A warm start from a GPU: the first IRLS steps, on sums in f32. Newton's method corrects their rounding later.

use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::{compiled_for, dot},
    },
    numeric::{
        batch::Reader,
        device::gpu::{EXTRAS, IteratedFit, Quad, RowFormula},
        estimators::irls::{FitIndex, HessianFactor, ProposedStep, StepControl},
        fits::Route,
    },
};
use pulp::{Scalar, Simd};

use super::{FamilyLink, GlmSolver, StartingValues};

/// A step of this size leaves an error near the rounding of f32.
const STEP_TOLERANCE: f64 = 1e-3;

type Number = Vector<Scalar>;

fn number(value: f64) -> Number {
    Vector::from_fn(Scalar::new(), |_| value)
}

/// One fit, scaled so that its columns lie between -1 and 1, and its weights and counts average 1.
pub(super) struct WarmStart {
    family_link: FamilyLink,
    quads: Vec<Quad>,
    /// For each column, what was subtracted and what it was then multiplied by, which is zero if it is left out.
    centres: Vec<f64>,
    scales: Vec<f64>,
    /// The part of the intercept that is in the offset.
    null_intercept: f64,
    control: StepControl<Scalar>,
}

impl<S: Simd> GlmSolver<'_, S> {
    /// `None` if the fit can have no steps, or none in f32.
    pub(super) fn warm_start(&mut self, reader: &mut Reader<'_>, place: FitIndex) -> Option<WarmStart> {
        let (batch, glm, width) = (self.job.batch, self.job.glm, self.reaches.len());
        reader.select(place.target..place.target + 1);
        self.rows.load(reader, &[place], true, None);
        if self.early_status(0).is_some() || !self.is_in_range(0) {
            return None;
        }
        let (statistics, null_intercept) =
            (&self.rows.statistics, if batch.intercept { self.null_start(0) } else { 0.0 });
        let centres: Vec<f64> = self.rows.centres.iter().map(|centre| centre.get(0)).collect();
        let scale = |index: usize| {
            let (extent, centre) = (&statistics.columns[index], centres[index]);
            let reach = (extent.high.get(0) - centre).max(centre - extent.low.get(0));
            if self.rows.kept[index].get(0) == 0.0 { 0.0 } else { 1.0 / reach }
        };
        let (scales, weight) = (Vec::from_iter((0..width).map(scale)), statistics.weights.sum.get(0));
        let mean = if glm.family_link().is_binomial() { 1.0 } else { statistics.successes.get(0) / weight };
        let (extras, shift) = ([1.0 / mean, statistics.rows.get(0) / weight], null_intercept - mean.ln());

        let (stride, mut rows) = (width + EXTRAS, 0);
        let length = batch.rows_of(place.group).len().next_multiple_of(S::F64_LANES);
        let mut quads = vec![[0.0; 4]; length.div_ceil(4) * stride];
        self.rows.visit(&mut |tile, _| {
            compiled_for(
                self.zero.simd(),
                #[inline(always)]
                || {
                    for index in 0..stride {
                        let (values, scale, shift) = match index.checked_sub(width) {
                            None => (tile.column(index), scales[index], 0.0),
                            Some(0) => (tile.targets(), extras[0], 0.0),
                            Some(1) => (tile.weights(), extras[1], 0.0),
                            Some(_) => {
                                (tile.offsets().unwrap_or(tile.weights()), tile.offsets().map_or(0.0, |_| 1.0), shift)
                            }
                        };
                        for (at, &value) in values.iter().enumerate() {
                            let value = value * scale + shift;
                            for (lane, row) in (rows + at * S::F64_LANES..).take(S::F64_LANES).enumerate() {
                                // The bound is for a row that is left out, whose target is not scaled.
                                quads[row / 4 * stride + index][row % 4] = (value.get(lane) as f32).min(1e12);
                            }
                        }
                    }
                    rows += tile.length * S::F64_LANES;
                },
            );
        });
        let mut control = StepControl::new(number(0.0), width);
        control.begin(number(0.0).is_zero());
        Some(WarmStart { family_link: glm.family_link(), quads, centres, scales, null_intercept, control })
    }
}

impl FamilyLink {
    /// The negative binomial starts from Poisson's fit.
    pub(super) fn in_shader(self) -> RowFormula {
        match self {
            Self::Logit => RowFormula::Logit,
            Self::Probit => RowFormula::Probit,
            Self::Cloglog => RowFormula::Cloglog,
            Self::Gamma => RowFormula::Gamma,
            Self::Poisson | Self::NegativeBinomial => RowFormula::Poisson,
        }
    }
}

impl IteratedFit for WarmStart {
    fn quads(&self) -> &[Quad] {
        &self.quads
    }

    fn is_active(&self) -> bool {
        self.control.active.any()
    }

    fn coefficients(&self) -> impl Iterator<Item = f32> {
        self.control.point.iter().map(|coefficient| coefficient.get(0) as f32)
    }

    fn row_derivatives(&self, eta: f64, target: f64) -> [f64; 2] {
        let eta = [number(eta), self.family_link.exponential(number(eta))];
        let row = self.family_link.derivatives(eta, number(target), number(0.0));
        [row.score.get(0), row.curvature.get(0)]
    }

    fn advance(&mut self, hessian: &[f64], gradient: &[f64]) {
        let kept = Vec::from_iter(self.scales.iter().map(|&scale| number(f64::from(scale != 0.0))));
        let (control, mut factor) = (&mut self.control, HessianFactor::new(number(0.0), kept.len()));
        factor.factor(&Vec::from_iter(hessian.iter().copied().map(number)), &kept, true);
        control.gradient.iter_mut().zip(gradient).for_each(|(out, &entry)| *out = number(entry));
        let decrement = factor.solve(&control.gradient, &mut control.step);
        let size = number(control.step.iter().map(|change| change.get(0).abs()).sum());
        control.advance(ProposedStep { decrement, size, is_last: size.at_most(number(STEP_TOLERANCE)) });
    }
}

impl WarmStart {
    /// The coefficients of the input's columns, if the steps have converged.
    pub fn start(&self, intercept: bool) -> Option<StartingValues> {
        let unscaled = self.control.point.iter().zip(&self.scales).map(|(scaled, scale)| scaled.get(0) * scale);
        let mut coefficients: Vec<f64> = self.control.converged.any().then(|| unscaled.collect())?;
        if intercept {
            coefficients[0] += self.null_intercept - dot(&coefficients, &self.centres);
        }
        Some(StartingValues { coefficients, steps: self.control.steps.get(0), route: Route::Gpu })
    }
}
