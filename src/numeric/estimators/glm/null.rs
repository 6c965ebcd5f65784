//! The model without terms: where the steps start, and what a fit's deviance is compared with.

use pulp::Simd;

use super::{
    Climber, Curve,
    pass::{Pass, Purpose, Sums, Total},
};
use crate::{
    base::lanes::{Lane, Mask, Vector},
    numeric::estimators::irls::Walk,
};

/// The deviance is flat at its least, so what is left after a step of this size does not show.
const ARRIVAL: f64 = 1e-5;

/// A fit whose null model takes more is left to the reference.
const MOST_STEPS: usize = 60;

impl<S: Simd> Climber<'_, S> {
    pub(super) fn null_start(&self, lane: usize) -> f64 {
        let census = &self.rows.census;
        let [successes, failures, weight, offsets, rows] =
            [&census.successes, &census.failures, &census.weights.sum, &census.offsets.sum, &census.rows]
                .map(|sum| sum.get(lane));
        self.job.glm.curve().start(successes, failures, weight) - offsets / rows
    }

    /// The targets' mean, and one less it, if that is the null model's fit and a pass is needed for its deviance.
    #[inline(always)]
    pub(super) fn null_means(&self) -> Option<[Vector<S>; 2]> {
        let (batch, census) = (self.job.batch, &self.rows.census);
        let is_wanted = batch.intercept && batch.offset.is_none() && (!self.is_binary()).any();
        is_wanted.then_some([census.successes / census.weights.sum, census.failures / census.weights.sum])
    }

    /// The lanes of a binomial whose targets are all 0 or 1.
    #[inline(always)]
    fn is_binary(&self) -> Mask<S> {
        let fractions = self.rows.census.fractions;
        fractions.high.below(fractions.low) & self.all(self.job.glm.curve().is_binomial())
    }

    #[inline(always)]
    fn all(&self, truth: bool) -> Mask<S> {
        !self.zero.splat(f64::from(truth)).is_zero()
    }

    /// After the first closing pass: the deviance with only the intercept, if there is one, and the offset.
    #[inline(always)]
    pub(super) fn null_deviance(&mut self) -> Vector<S> {
        let (batch, zero, census) = (self.job.batch, self.zero, &self.rows.census);
        let (successes, failures, weight) = (census.successes, census.failures, census.weights.sum);
        let plain = self.pass(Purpose::Step, &[]);
        let is_bound = (successes.is_zero() | (failures.is_zero() & self.all(plain.curve.is_binomial())))
            & self.all(batch.intercept);
        if batch.intercept && batch.offset.is_none() {
            let of_binary = successes * weight.ln_over(successes) + failures * weight.ln_over(failures);
            return (Vector::select(self.is_binary(), of_binary, self.sums.total(Total::NullLoss)) * 2.0)
                .only(!is_bound);
        }
        let (mut sums, mut walk) = (Sums::new(zero, 1), Walk::new(zero, 1));
        if batch.intercept {
            walk.point[0] = Vector::from_fn(zero.simd(), |lane| self.null_start(lane));
            walk.begin(self.walk.arrived & !is_bound);
            for _ in 0..MOST_STEPS {
                if !walk.going.any() {
                    break;
                }
                let pass = Pass { point: &walk.point, ..plain };
                self.rows.sum(&mut sums.values, &|tile, scratch, sums, next| pass.add(tile, scratch, sums, next));
                let (slope, bend) = (sums.gradient()[0], sums.gram()[0]);
                // Poisson's step is exact, unless its sum cancels.
                let exact = (slope + bend).max(bend * 1e-9).ln_over(bend);
                let step = if self.job.glm.curve() == Curve::Poisson { exact } else { slope / bend };
                walk.advance(&[slope], &[step], slope * step, step.abs(), step.abs().at_most(zero.splat(ARRIVAL)));
            }
            self.walk.arrived = self.walk.arrived & (walk.arrived | is_bound);
        }
        let pass = Pass { purpose: Purpose::Loss, point: &walk.point, ..plain };
        self.rows.sum(&mut sums.values, &|tile, scratch, sums, next| pass.add(tile, scratch, sums, next));
        (sums.total(Total::Loss) * 2.0).only(!is_bound)
    }
}
