//! A fit's first steps, on sums in f32 from elsewhere. Newton's method corrects itself, so they need no accuracy.

use pulp::{Scalar, Simd};

use super::{FamilyLink, GlmSolver, StartingValues};
use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::{compiled_for, dot},
    },
    numeric::{
        batch::Reader,
        estimators::irls::{HessianFactor, Place, StepControl},
        fits::Route,
    },
};

/// Four rows of one column.
pub(crate) type Quad = [f32; 4];

/// After the design come the target, the weight and the offset.
pub(crate) const EXTRAS: usize = 3;

/// A step of this size leaves an error near the rounding of f32.
const ARRIVAL: f64 = 1e-3;

type Number = Vector<Scalar>;

fn number(value: f64) -> Number {
    Vector::from_fn(Scalar::new(), |_| value)
}

/// One fit, with columns that reach from -1 to 1, and weights and counts that average 1.
pub(crate) struct WarmStart {
    /// Four rows of every column, then the next four. Rows that are left out have no weight.
    pub quads: Vec<Quad>,
    /// For each column, what was taken from it, and what then multiplied it: zero if it takes no part.
    centres: Vec<f64>,
    scales: Vec<f64>,
    /// The part of the intercept that is in the offset.
    level: f64,
    control: StepControl<Scalar>,
}

impl<S: Simd> GlmSolver<'_, S> {
    /// `None` if the fit can have no steps, or none in f32.
    pub fn warm_start(&mut self, reader: &mut Reader<'_>, place: Place) -> Option<WarmStart> {
        let (batch, glm, width) = (self.job.batch, self.job.glm, self.reaches.len());
        reader.select(place.target..place.target + 1);
        self.rows.load(reader, &[place], true, None);
        if self.refusal(0).is_some() || !self.is_in_range(0) {
            return None;
        }
        let (statistics, level) = (&self.rows.statistics, if batch.intercept { self.null_start(0) } else { 0.0 });
        let centres: Vec<f64> = self.rows.centres.iter().map(|centre| centre.get(0)).collect();
        let scale = |index: usize| {
            let (extent, centre) = (&statistics.columns[index], centres[index]);
            let reach = (extent.high.get(0) - centre).max(centre - extent.low.get(0));
            if self.rows.kept[index].get(0) == 0.0 { 0.0 } else { 1.0 / reach }
        };
        let (scales, weight) = (Vec::from_iter((0..width).map(scale)), statistics.weights.sum.get(0));
        let mean = if glm.family_link().is_binomial() { 1.0 } else { statistics.successes.get(0) / weight };
        let (extras, shift) = ([1.0 / mean, statistics.rows.get(0) / weight], level - mean.ln());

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
        Some(WarmStart { quads, centres, scales, level, control })
    }
}

/// What a thread needs to advance any fit of one width.
pub(crate) struct Stepper {
    /// For the caller to fill: the lower triangle of the Gram matrix, square and by column, and the gradient.
    pub gram: Vec<f64>,
    pub gradient: Vec<f64>,
    hessian: HessianFactor<Scalar>,
    numbers: [Vec<Number>; 4],
}

impl Stepper {
    pub fn new(width: usize) -> Self {
        let (gram, gradient) = (vec![0.0; width * width], vec![0.0; width]);
        Self { gram, gradient, hessian: HessianFactor::new(number(0.0), width), numbers: Default::default() }
    }
}

impl WarmStart {
    pub fn is_active(&self) -> bool {
        self.control.active.any()
    }

    pub fn coefficients(&self) -> impl Iterator<Item = f32> {
        self.control.point.iter().map(|coefficient| coefficient.get(0) as f32)
    }

    /// Takes the step that the stepper's sums give.
    pub fn advance(&mut self, Stepper { gram, gradient, hessian, numbers }: &mut Stepper) {
        let kept: Vec<f64> = self.scales.iter().map(|&scale| f64::from(scale != 0.0)).collect();
        for (out, values) in numbers.iter_mut().zip([&*gram, gradient, &kept, &kept]) {
            out.clear();
            out.extend(values.iter().copied().map(number));
        }
        let [gram, gradient, kept, step] = numbers;
        hessian.factor(gram, kept, true);
        let decrement = hessian.solve(gradient, step);
        let size = step.iter().map(|change| change.get(0).abs()).sum();
        self.control.advance(gradient, step, decrement, number(size), number(size).at_most(number(ARRIVAL)));
    }

    /// Where the exact steps start, if these have arrived.
    pub fn start(&self, intercept: bool) -> Option<StartingValues> {
        let unscaled = self.control.point.iter().zip(&self.scales).map(|(own, scale)| own.get(0) * scale);
        let mut coefficients: Vec<f64> = self.control.converged.any().then(|| unscaled.collect())?;
        if intercept {
            coefficients[0] += self.level - dot(&coefficients, &self.centres);
        }
        Some(StartingValues { coefficients, steps: self.control.steps.get(0), route: Route::Gpu })
    }

    /// For some of the quads: the sum of the Gram matrix's entries and that of the gradient's, each with how far f32
    /// may miss it. `None` if the fit is so steep there that f32 could be anywhere.
    pub fn checksums(&self, family_link: FamilyLink, quads: &[Quad]) -> Option<[[f64; 2]; 2]> {
        let (width, mut sums) = (self.scales.len(), [[0.0; 2]; 2]);
        let coefficients: Vec<f64> = self.coefficients().map(f64::from).collect();
        let steepness = 1.0 + coefficients.iter().map(|own| own.abs()).sum::<f64>();
        for (quads, row) in quads.chunks_exact(width + EXTRAS).flat_map(|quads| (0..4).map(move |row| (quads, row))) {
            let value = |index: usize| f64::from(quads[index][row]);
            let [eta, sum, size] =
                coefficients.iter().enumerate().fold([value(width + 2), 0.0, 0.0], |all, (index, own)| {
                    [all[0] + own * value(index), all[1] + value(index), all[2] + value(index).abs()]
                });
            if !(eta.abs() < 20.0 && steepness < 100.0) {
                return None;
            }
            let eta = [number(eta), family_link.exponential(number(eta))];
            let (local, weight) = (family_link.derivatives(eta, number(value(width)), number(0.0)), value(width + 1));
            let (score, curvature) = (weight * local.score.get(0), weight * local.curvature.get(0));
            let error_bound = 1e-3 * (score.abs() + curvature + 1e-2 * weight);
            sums[0] = [sums[0][0] + curvature * sum * sum, sums[0][1] + error_bound * size * size];
            sums[1] = [sums[1][0] + score * sum, sums[1][1] + error_bound * size];
        }
        Some(sums)
    }
}
