//! The model without terms: where the steps start, and what a fit's deviance is compared with.

use pulp::Simd;

use super::{
    FamilyLink, GlmSolver,
    pass::{Pass, PassSums, Purpose, Total},
};
use crate::{
    base::lanes::{Lane, Mask, Vector},
    numeric::estimators::irls::StepControl,
};

/// The deviance is flat at its least, so what is left after a step of this size does not show.
const ARRIVAL: f64 = 1e-5;

/// A fit whose null model takes more is left to the reference.
const MAX_STEPS: usize = 60;

impl<S: Simd> GlmSolver<'_, S> {
    pub(super) fn null_start(&self, lane: usize) -> f64 {
        let statistics = &self.rows.statistics;
        let [successes, failures, weight, offsets, rows] = [
            &statistics.successes,
            &statistics.failures,
            &statistics.weights.sum,
            &statistics.offsets.sum,
            &statistics.rows,
        ]
        .map(|sum| sum.get(lane));
        self.job.glm.family_link().start(successes, failures, weight) - offsets / rows
    }

    /// The targets' mean, and one less it, if that is the null model's fit and a pass is needed for its deviance.
    #[inline(always)]
    pub(super) fn null_means(&self) -> Option<[Vector<S>; 2]> {
        let (batch, statistics) = (self.job.batch, &self.rows.statistics);
        let is_wanted = batch.intercept && batch.offset.is_none() && (!self.is_binary()).any();
        is_wanted
            .then_some([statistics.successes / statistics.weights.sum, statistics.failures / statistics.weights.sum])
    }

    /// The lanes of a binomial whose targets are all 0 or 1.
    #[inline(always)]
    fn is_binary(&self) -> Mask<S> {
        let fractions = self.rows.statistics.fractions;
        fractions.high.below(fractions.low) & self.all(self.job.glm.family_link().is_binomial())
    }

    #[inline(always)]
    fn all(&self, truth: bool) -> Mask<S> {
        !self.zero.splat(f64::from(truth)).is_zero()
    }

    /// After the first closing pass: the deviance with only the intercept, if there is one, and the offset.
    #[inline(always)]
    pub(super) fn null_deviance(&mut self) -> Vector<S> {
        let (batch, zero, statistics) = (self.job.batch, self.zero, &self.rows.statistics);
        let (successes, failures, weight) = (statistics.successes, statistics.failures, statistics.weights.sum);
        let plain = self.pass(Purpose::Step, &[]);
        let is_bound = (successes.is_zero() | (failures.is_zero() & self.all(plain.family_link.is_binomial())))
            & self.all(batch.intercept);
        if batch.intercept && batch.offset.is_none() {
            let of_binary = successes * weight.ln_over(successes) + failures * weight.ln_over(failures);
            return (Vector::select(self.is_binary(), of_binary, self.sums.total(Total::NullLoss)) * 2.0)
                .only(!is_bound);
        }
        let (mut sums, mut control) = (PassSums::new(zero, 1), StepControl::new(zero, 1));
        if batch.intercept {
            control.point[0] = Vector::from_fn(zero.simd(), |lane| self.null_start(lane));
            control.begin(self.control.converged & !is_bound);
            for _ in 0..MAX_STEPS {
                if !control.active.any() {
                    break;
                }
                let pass = Pass { point: &control.point, ..plain };
                self.rows.sum(&mut sums.values, &|tile, scratch, sums, next| pass.add(tile, scratch, sums, next));
                let (slope, curvature) = (sums.gradient()[0], sums.gram()[0]);
                // Poisson's step is exact, unless its sum cancels.
                let exact = (slope + curvature).max(curvature * 1e-9).ln_over(curvature);
                let step = if self.job.glm.family_link() == FamilyLink::Poisson { exact } else { slope / curvature };
                control.advance(&[slope], &[step], slope * step, step.abs(), step.abs().at_most(zero.splat(ARRIVAL)));
            }
            self.control.converged = self.control.converged & (control.converged | is_bound);
        }
        let pass = Pass { purpose: Purpose::Loss, point: &control.point, ..plain };
        self.rows.sum(&mut sums.values, &|tile, scratch, sums, next| pass.add(tile, scratch, sums, next));
        (sums.total(Total::Loss) * 2.0).only(!is_bound)
    }
}
