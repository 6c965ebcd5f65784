//! Proximal Newton steps for a ridge or lasso (Lee, Sun and Saunders 2014). Each is the exact optimum of the penalised
//! quadratic model, and is found one lane at a time.

use pulp::Simd;

use super::{GlmJob, GlmSolver, refine};
use crate::{
    base::lanes::{Lane, Vector},
    numeric::{
        estimators::{
            irls::FitIndex,
            penalty::{PenalisedStep, QuadraticModel},
        },
        linalg::double_double::DoubleDouble,
    },
};

impl<'a, S: Simd> GlmSolver<'a, S> {
    /// Finds each coefficient's l1 and l2. To standardise, the sums must be those of `Purpose::Moments`. A column whose
    /// variance cancels there gets NaN, which leaves the fit to the reference.
    #[inline(never)]
    pub(super) fn find_strengths(&mut self) {
        let width = self.reaches.len();
        for (lane, strengths) in self.strengths.iter_mut().enumerate().take(S::F64_LANES) {
            let (penalty, weight) = (self.penalties[lane], self.rows.statistics.weights.sum.get(lane));
            let of_column = |index: usize| {
                let (sum, square) =
                    (self.sums.gradient()[index].get(lane), self.sums.gram()[index * (width + 1)].get(lane));
                let centred = square - sum * sum / weight;
                match self.rows.kept[index].get(lane) == 0.0 || (index == 0 && self.job.batch.intercept) {
                    true => (0.0, 0.0),
                    false => penalty.strengths(weight, Some(if centred > 1e-3 * square { centred } else { f64::NAN })),
                }
            };
            strengths.clear();
            strengths.extend((0..width).map(of_column));
        }
    }

    /// Finds each lane's penalised step, and takes the penalty's slope out of the gradient.
    #[inline(never)]
    pub(super) fn shrink(&mut self) -> Vector<S> {
        let (GlmJob { batch, glm, .. }, width, mut decrement) = (self.job, self.reaches.len(), self.zero);
        for lane in 0..if self.rows.is_along { 1 } else { S::F64_LANES } {
            let of_lane = |vectors: &[Vector<S>]| Vec::from_iter(vectors.iter().map(|vector| vector.get(lane)));
            let (gram, gradient, point) =
                (of_lane(self.sums.gram()), of_lane(self.sums.gradient()), of_lane(&self.control.point[..width]));
            let strengths = &self.strengths[lane];
            let loss = QuadraticModel {
                gram: &gram,
                gradient: &gradient,
                point: &point,
                strengths,
                intercept: batch.intercept,
            };
            let is_sound =
                gram.iter().chain(&gradient).chain(strengths.iter().map(|(l1, _)| l1)).all(|sum| sum.is_finite());
            let is_wanted = is_sound && (self.control.active.get(lane) || self.control.converged.get(lane));
            self.penalised[lane] =
                glm.penalty.filter(|_| is_wanted).and_then(|penalty| penalty.step(&loss, &batch.progress).ok());
            let step = |index: usize| self.penalised[lane].as_ref().map_or(f64::NAN, |penalised| penalised.step[index]);
            let mut lbfgs_decrement = 0.0;
            let lanes = if self.rows.is_along { 0..S::F64_LANES } else { lane..lane + 1 };
            for (index, (l1, l2)) in strengths.iter().enumerate() {
                let below: f64 = (index + 1..width).map(|other| gram[index * width + other] * step(other)).sum();
                lbfgs_decrement += step(index) * ((gram[index * (width + 1)] + l2) * step(index) + 2.0 * below);
                let slope = gradient[index] - l2 * point[index] - l1.copysign(point[index]);
                for lane in lanes.clone() {
                    self.control.step[index].set(lane, step(index));
                    self.control.gradient[index].set(lane, if point[index] == 0.0 { 0.0 } else { slope });
                }
            }
            lanes.for_each(|lane| decrement.set(lane, lbfgs_decrement));
        }
        decrement
    }

    /// After a closing pass, replaces one lane's step with one from a gradient in double-double.
    #[cold]
    pub(super) fn refine_penalised(&mut self, lane: usize, place: FitIndex) -> Option<PenalisedStep<'a, DoubleDouble>> {
        let (GlmJob { batch, glm, .. }, width) = (self.job, self.reaches.len());
        let of_lane = |vectors: &[Vector<S>]| Vec::from_iter(vectors.iter().map(|vector| vector.get(lane)));
        let point = of_lane(&self.control.point[..width]);
        let mut gradient =
            refine::gradient(batch, place, (glm.family_link(), 0.0), &of_lane(&self.rows.centres), &point);
        gradient.iter_mut().zip(of_lane(&self.rows.kept)).for_each(|(slope, kept)| *slope = *slope * kept.into());
        let [gram, point] =
            [of_lane(self.sums.gram()), point].map(|values| Vec::from_iter(values.into_iter().map(DoubleDouble::from)));
        let strengths = Vec::from_iter(self.strengths[lane].iter().map(|&(l1, l2)| (l1.into(), l2.into())));
        let loss = QuadraticModel {
            gram: &gram,
            gradient: &gradient,
            point: &point,
            strengths: &strengths,
            intercept: batch.intercept,
        };
        let penalised = glm.penalty?.step(&loss, &batch.progress).ok()?;
        self.control.step.iter_mut().zip(&penalised.step).for_each(|(step, value)| step.set(lane, value.high));
        Some(penalised)
    }
}
