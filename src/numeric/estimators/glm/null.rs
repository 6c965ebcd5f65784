//! The null model, which has only the intercept and the offset. It gives the starting values and the null deviance.

use crate::{
    base::lanes::{Lane, Mask, Vector},
    numeric::estimators::irls::{Objective, ProposedStep, StagedRows, StepControl, iterate},
};
use pulp::Simd;

use super::{
    FamilyLink, GlmSolver,
    pass::{Pass, PassSums, Purpose, Total},
};

/// The deviance is flat at its minimum, so a step of this size leaves it with 10 digits.
const STEP_TOLERANCE: f64 = 1e-5;

/// A fit whose null model takes more steps is left to the reference.
const MAX_STEPS: usize = 60;

/// The log-likelihood as a function of the intercept alone, beside an offset.
struct NullModel<'r, 'a, S: Simd> {
    rows: &'r mut StagedRows<'a, S>,
    /// The pass of a step, without its point.
    pass: Pass<'r, S>,
    is_poisson: bool,
    sums: PassSums<Vector<S>>,
    control: StepControl<S>,
}

impl<S: Simd> Objective<S> for NullModel<'_, '_, S> {
    #[inline(always)]
    fn control(&mut self) -> &mut StepControl<S> {
        &mut self.control
    }

    #[inline(always)]
    fn propose(&mut self, _: usize) -> ProposedStep<S> {
        self.rows.sum(&mut self.sums.values, &Pass { point: &self.control.point, ..self.pass });
        let (score, curvature) = (self.sums.gradient()[0], self.sums.gram()[0]);
        // Poisson's intercept has the closed form ln(Σy / Σμ), unless score + curvature = Σy cancels.
        let step = if self.is_poisson {
            (score + curvature).max(curvature * 1e-9).ln_over(curvature)
        } else {
            score / curvature
        };
        (self.control.gradient[0], self.control.step[0]) = (score, step);
        ProposedStep {
            decrement: score * step,
            size: step.abs(),
            is_last: step.abs().at_most(step.splat(STEP_TOLERANCE)),
        }
    }
}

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

    /// The targets' mean μ and 1 − μ, if μ is the null model's fit and its deviance needs a pass over the rows.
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
        let (sums, mut control) = (PassSums::new(zero, 1), StepControl::new(zero, 1));
        let lanes = self.control.converged & !is_bound & self.all(batch.intercept);
        if batch.intercept {
            control.point[0] = Vector::from_fn(zero.simd(), |lane| self.null_start(lane));
        }
        let is_poisson = self.job.glm.family_link() == FamilyLink::Poisson;
        let mut null = NullModel { rows: &mut self.rows, pass: plain, is_poisson, sums, control };
        iterate(&mut null, lanes, MAX_STEPS, &batch.progress);
        let NullModel { mut sums, control, .. } = null;
        self.control.converged = self.control.converged & (control.converged | !lanes);
        self.rows.sum(&mut sums.values, &Pass { purpose: Purpose::Loss, point: &control.point, ..plain });
        (sums.total(Total::Loss) * 2.0).only(!is_bound)
    }
}
