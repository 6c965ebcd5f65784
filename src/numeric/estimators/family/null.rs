//! The model without terms: where the steps start, and what a fit's deviance is compared with.

use pulp::Simd;

use super::{
    Climber, Curve,
    pass::{Pass, Purpose, Sums, Total},
};
use crate::{
    base::lanes::{Lane, Vector},
    numeric::estimators::steps::Walk,
};

impl<S: Simd> Climber<'_, S> {
    pub(super) fn null_start(&self, lane: usize) -> f64 {
        let census = &self.rows.census;
        let [successes, failures, weight, offsets, rows] =
            [&census.successes, &census.failures, &census.weights.sum, &census.offsets.sum, &census.rows]
                .map(|sum| sum.get(lane));
        self.job.glm.curve().start(successes, failures, weight) - offsets / rows
    }

    /// The deviance with only the intercept, if there is one, and the offset.
    #[inline(always)]
    pub(super) fn null_deviance(&mut self) -> Vector<S> {
        let (batch, zero, census) = (self.job.batch, self.zero, &self.rows.census);
        let (totals, weight) = ([census.successes, census.failures], census.weights.sum);
        let means = (batch.intercept && batch.offset.is_none()).then_some([totals[0] / weight, totals[1] / weight]);
        let (plain, is_binary) = (self.pass(Purpose::Step, &[]), census.fractions.high.below(census.fractions.low));
        let all = |truth: bool| !zero.splat(f64::from(truth)).is_zero();
        let is_plain = is_binary & all(means.is_some() && plain.curve.is_binomial());
        let is_bound = totals[0].is_zero() | (totals[1].is_zero() & all(plain.curve.is_binomial()));
        let mut loss = totals[0] * weight.ln_over(totals[0]) + totals[1] * weight.ln_over(totals[1]);
        if (self.walk.arrived & !is_plain).any() {
            let (mut sums, mut walk) = (Sums::new(zero, 1), Walk::new(zero, 1));
            if batch.intercept && means.is_none() {
                walk.point[0] = Vector::from_fn(zero.simd(), |lane| self.null_start(lane));
                walk.begin(self.walk.arrived & !is_bound);
                for _ in 0..60 {
                    if !walk.going.any() {
                        break;
                    }
                    let pass = Pass { point: &walk.point, ..plain };
                    self.rows.sum(&mut sums.0, &|tile, scratch, sums| pass.add(tile, scratch, sums));
                    let (slope, bend) = (sums.gradient()[0], sums.gram()[0]);
                    // Poisson's step is exact, unless its sum cancels.
                    let exact = (slope + bend).max(bend * 1e-9).ln_over(bend);
                    let step = if plain.curve == Curve::Poisson { exact } else { slope / bend };
                    walk.advance(&[slope], &[step], slope * step, step.abs(), step.abs().at_most(zero.splat(1e-5)));
                }
                self.walk.arrived = self.walk.arrived & (walk.arrived | is_bound);
            }
            let pass = Pass { purpose: Purpose::Loss(means), point: &walk.point, ..plain };
            self.rows.sum(&mut sums.0, &|tile, scratch, sums| pass.add(tile, scratch, sums));
            loss = Vector::select(is_plain, loss, sums.total(Total::Loss));
        }
        if batch.intercept { (loss * 2.0).only(!is_bound) } else { loss * 2.0 }
    }
}
