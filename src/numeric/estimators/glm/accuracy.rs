//! What comes before and after a fit's steps in f64: whether they may be tried, and whether they kept 9 digits.

use pulp::Simd;

use super::{
    GlmJob, GlmSolver,
    optimum::Optimum,
    pass::{Pass, Total},
    sandwich::feed,
};
use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::dot,
    },
    numeric::{
        batch::Part,
        estimators::{
            irls::{Place, StagedRows, ValueRange},
            penalty::Shrunk,
        },
        fits::{OutputBlock, Route, Status},
        inference::sandwich::{Scheme, Sink},
        linalg::{
            double_double::DoubleDouble,
            tolerances::{RANK_MARGIN, ROUNDOFF, TOLERANCE, VARIANCE_TOLERANCE},
        },
        moments::Counts,
    },
};

/// Within these powers of ten, no product in a pass leaves the range of f64.
const RANGE: f64 = 1e40;

/// A Pearson statistic this large may come from a mean that was too small for the vector exponential.
const OUT_OF_REACH: f64 = 1e50;

/// A point is near enough to a maximum to prove that there is one if a step from it, with all its rounding, moves no
/// linear predictor by more than this. The scores after that step sum to zero, and none has changed its sign.
const PROOF: f64 = 1e-4;

/// A closing pass, beside its sums.
pub(super) struct Closing<'a, S: Simd> {
    /// Of the step that would follow.
    pub decrement: Vector<S>,
    pub size: Vector<S>,
    pub null_deviance: Vector<S>,
    pub is_known_to_exist: bool,
    /// The pass, without its point.
    pub pass: Pass<'a, S>,
    /// The Gram matrix of the centred columns, if this pass is in another basis.
    pub first_gram: Option<&'a [Vector<S>]>,
}

#[derive(PartialEq)]
enum Verdict {
    Sure,
    /// Nothing is in doubt but the rounding of a penalised fit's last step.
    NeedsPolish,
    Doubtful,
}

/// What rounding can have done to one fit's closing pass.
struct RoundingErrors {
    /// The relative error of a sum over the rows.
    summing: f64,
    /// How far a linear predictor may be off, and the length of all those errors under the weights.
    drift: f64,
    noise: f64,
    /// How much the centred columns magnify rounding, and the columns of this pass.
    inflation: f64,
    own_inflation: f64,
    /// The most that a linear predictor moves with a change of unit length in the weighted ones.
    leverage: f64,
    /// About the largest standard error of a linear predictor that carries information.
    predictor_error: f64,
    /// How near the input's rounding comes to making a term collinear.
    magnified: f64,
}

impl<S: Simd> GlmSolver<'_, S> {
    /// The status of a fit whose census shows that it has no estimates.
    pub(super) fn refusal(&self, lane: usize) -> Option<Status> {
        let (GlmJob { batch, min_rows, glm, .. }, statistics) = (self.job, &self.rows.statistics);
        let (rows, negative_weight) = (statistics.rows.get(lane) as usize, statistics.weights.low.get(lane) < 0.0);
        let (low, high) = (statistics.targets.low.get(lane), statistics.targets.high.get(lane));
        match Status::of_counts(Counts { rows, negative_weight, ..Counts::default() }, *min_rows) {
            None if !glm.admits(low, high) => Some(Status::InvalidTarget),
            None if batch.intercept && !glm.firth && glm.is_at_bound(low, high) => Some(Status::Separated),
            status => status,
        }
    }

    /// Writes that status if there is one, and tells whether there is.
    pub(super) fn refuse(&self, lane: usize, place: Place, output: &mut OutputBlock<'_>) -> bool {
        let Some(status) = self.refusal(lane) else { return false };
        let (GlmJob { batch, spec, .. }, rows) = (self.job, self.rows.statistics.rows.get(lane) as usize);
        let part = Part { group: place.group, targets: &[place.target], gaps: false };
        output.refuse(part, status, rows, Route::Cpu, Scheme::new(spec.errors, batch, part).as_ref());
        true
    }

    pub(super) fn is_in_range(&self, lane: usize) -> bool {
        let statistics = &self.rows.statistics;
        let is_fine = |low: &Vector<S>, high: &Vector<S>| low.get(lane) >= 1.0 / RANGE && high.get(lane) <= RANGE;
        let is_column_fine = |(extent, kept): (&ValueRange<S>, &Vector<S>)| {
            kept.get(lane) == 0.0 || (1.0 / RANGE..=RANGE).contains(&extent.size(lane))
        };
        is_fine(&statistics.fractions.low, &statistics.targets.high)
            && is_fine(&statistics.weights.low, &statistics.weights.high)
            && statistics.columns.iter().zip(&self.rows.kept).all(is_column_fine)
            && self.rows.kept.iter().any(|kept| kept.get(lane) != 0.0)
    }

    /// Writes one lane's fit if it surely has 9 digits, and tells whether it does.
    #[inline(never)]
    pub(super) fn write_if_accurate(
        &mut self,
        lane: usize,
        place: Place,
        closing: &Closing<'_, S>,
        route: Route,
        output: &mut OutputBlock<'_>,
    ) -> bool {
        self.gather(lane, place, closing);
        let mut verdict = self.verify_accuracy(lane, closing, None);
        if verdict == Verdict::NeedsPolish
            && let Some(polished) = self.refine_penalised(lane, place)
        {
            self.gather(lane, place, closing);
            verdict = self.verify_accuracy(lane, closing, Some(&polished));
        }
        if verdict != Verdict::Sure {
            return false;
        }
        let (GlmJob { batch, spec, glm, .. }, width) = (self.job, self.reaches.len());
        let scheme =
            Scheme::new(spec.errors, batch, Part { group: place.group, targets: &[place.target], gaps: false });
        let pass = Pass { point: &self.control.point[..width], ..closing.pass };
        let mut feed = |add: &mut Sink<'_>| feed(&mut self.rows, &pass, &self.hessian.root, add);
        self.optimum.write(glm, scheme.as_ref(), &mut feed, route, output.slot(place.group, place.target))
    }

    /// Takes one lane's figures back to the input's columns.
    fn gather(&mut self, lane: usize, place: Place, closing: &Closing<'_, S>) {
        let (GlmJob { batch, glm, .. }, width) = (self.job, self.reaches.len());
        let (StagedRows { statistics, centres, kept, basis, .. }, optimum) = (&self.rows, &mut self.optimum);
        let extend = |out: &mut Vec<f64>, column: &[Vector<S>]| match basis.is_empty() {
            true => out.extend(column.iter().map(|entry| entry.get(lane))),
            false => out.extend(
                (0..width)
                    .map(|i| (i..width).map(|j| basis[j * width + i].get(lane) * column[j].get(lane)).sum::<f64>()),
            ),
        };
        [&mut optimum.estimates, &mut optimum.centre, &mut optimum.root].into_iter().for_each(Vec::clear);
        for (index, out) in self.spare.iter_mut().enumerate() {
            let step = if glm.final_step_is_newton() { self.control.step[index].get(lane) } else { 0.0 };
            out.set(lane, self.control.point[index].get(lane) + step);
        }
        extend(&mut optimum.estimates, &self.spare);
        self.hessian.root.chunks_exact(width).for_each(|column| extend(&mut optimum.root, column));
        optimum.centre.extend(centres.iter().map(|centre| centre.get(lane)));

        (optimum.intercept, optimum.level) =
            (batch.intercept, if batch.intercept { optimum.estimates[0] } else { 0.0 });
        optimum.estimates[0] -= dot(&optimum.estimates, &optimum.centre);
        optimum.rounding = self.job.target_epsilons[place.target];
        for (index, extent) in statistics.columns.iter().enumerate() {
            let size = extent.size(lane);
            optimum.rounding += optimum.estimates[index].abs() * self.job.column_epsilons[index] * size;
            if kept[index].get(lane) == 0.0 && !glm.shrinks() {
                optimum.estimates[index] = f64::NAN;
            }
        }
        let total = |total: Total| self.sums.total(total).get(lane);
        (optimum.rows, optimum.weight) = (statistics.rows.get(lane) as usize, statistics.weights.sum.get(lane));
        (optimum.deviance, optimum.null_deviance) = (2.0 * total(Total::Loss), closing.null_deviance.get(lane));
        (optimum.pearson, optimum.saturated) = (total(Total::Pearson), total(Total::Saturated));
        (optimum.information, optimum.alpha) = (total(Total::Information), closing.pass.alpha.get(lane));
        optimum.steps = self.control.steps.get(lane);
        optimum.is_tied = self.maxima[lane].as_ref().is_some_and(|own| own.is_tied);
    }

    /// Completes the optimum with its spreads and doubts, and tells whether its estimates and classical errors
    /// keep their digits, its rank is clear, and it is truly a maximum.
    fn verify_accuracy(
        &mut self,
        lane: usize,
        closing: &Closing<'_, S>,
        polished: Option<&Shrunk<'_, DoubleDouble>>,
    ) -> Verdict {
        let (GlmJob { batch, glm, .. }, width) = (self.job, self.reaches.len());
        let gram = Gram { entries: closing.first_gram.unwrap_or(self.sums.gram()), width, lane };
        self.optimum.measure(|index| match (batch.intercept, index) {
            (true, 0) => 0.0,
            (true, _) => (gram.square(index) - gram.mean(index) * gram.sum(index)).max(0.0).sqrt(),
            (false, _) => gram.square(index).max(0.0).sqrt(),
        });
        let errors = self.errors(gram);
        let is_sound = self.optimum.pearson + self.optimum.null_deviance < OUT_OF_REACH
            && (closing.is_known_to_exist || errors.magnified < 0.25 / RANK_MARGIN)
            && glm.family_link().steepness() * closing.size.get(lane) <= VARIANCE_TOLERANCE;
        if glm.penalty.is_none() {
            return if is_sound && self.is_unpenalised_accurate(lane, closing, &errors) {
                Verdict::Sure
            } else {
                Verdict::Doubtful
            };
        }
        let Some(shrunk) = &self.shrunk[lane] else { return Verdict::Doubtful };
        self.optimum.condition = shrunk.condition();
        let RoundingErrors { summing, noise, inflation, leverage, .. } = errors;
        let has_maximum =
            glm.shrinks() || closing.is_known_to_exist || (noise + summing * inflation.sqrt()) * leverage <= PROOF;
        match is_sound && has_maximum {
            true if self.is_certain(shrunk, polished, gram, &errors, closing.size.get(lane)) => Verdict::Sure,
            true if !glm.converges_linearly() => Verdict::NeedsPolish,
            _ => Verdict::Doubtful,
        }
    }

    /// `gram` is that of the centred columns.
    fn errors(&self, gram: Gram<'_, S>) -> RoundingErrors {
        let (GlmJob { batch, glm, column_epsilons, .. }, Gram { width, lane, .. }) = (self.job, gram);
        let (statistics, optimum, first) = (&self.rows.statistics, &self.optimum, usize::from(batch.intercept));
        let own_gram = Gram { entries: self.sums.gram(), ..gram };
        let [mut inflation, mut own_inflation, mut leverage, mut magnified, mut predictor_variance] = [0.0; 5];
        let mut extent = statistics.offsets.size(lane);
        for (index, column) in statistics.columns.iter().enumerate() {
            let variance: f64 = (index..width).map(|j| optimum.root[j * width + index].powi(2)).sum();
            let own: f64 = (index..width).map(|j| self.hessian.root[j * width + index].get(lane).powi(2)).sum();
            inflation += gram.square(index) * variance;
            own_inflation += own_gram.square(index) * own;
            let (rounding, reach) = (column_epsilons[index] * column.size(lane), self.reaches[index].get(lane));
            // Under a penalty only a term that is nearly constant has its rank in doubt.
            magnified += match glm.shrinks() {
                _ if index < first || reach == 0.0 => 0.0,
                true => rounding / reach * (optimum.rows as f64).sqrt(),
                false => rounding * (variance * optimum.information).sqrt(),
            };
            leverage += variance.sqrt() * reach;
            predictor_variance += variance * reach * reach;
            extent +=
                if index < first { optimum.level.abs() } else { (optimum.estimates[index].abs() * reach).max(0.0) };
        }
        let summing = ROUNDOFF * (6 + self.rows.additions(optimum.rows) / 4 + width / 32) as f64;
        let drift = ROUNDOFF * (4.0 + 2.0 * extent);
        let of_firth = if glm.firth { self.predictor_error().get(lane) } else { f64::INFINITY };
        RoundingErrors {
            predictor_error: predictor_variance.sqrt().min(of_firth),
            summing,
            drift,
            noise: drift * optimum.information.sqrt(),
            inflation,
            own_inflation,
            leverage,
            magnified,
        }
    }

    /// Whether a penalised fit has the right zeros, and 9 digits of its other estimates. `size` is its last step's.
    fn is_certain(
        &self,
        shrunk: &Shrunk<'_, f64>,
        polished: Option<&Shrunk<'_, DoubleDouble>>,
        gram: Gram<'_, S>,
        errors: &RoundingErrors,
        size: f64,
    ) -> bool {
        let (optimum, intercept) = (&self.optimum, self.job.batch.intercept);
        let slopes = || (usize::from(intercept)..gram.width).zip(shrunk.spreads());
        let magnifying = slopes().map(|(index, spread)| gram.square(index) * spread * spread).sum::<f64>().sqrt();
        let error_bound = if polished.is_none() {
            errors.noise + errors.summing * magnifying * (shrunk.length() + optimum.deviance.sqrt())
        } else {
            // What is left is the rounding of the scores and of the penalty's strength, and what the curvature's
            // error does to so short a step.
            let pulls: f64 =
                slopes().map(|(index, spread)| self.sums.gradient()[index].get(gram.lane).abs() * spread).sum();
            let moved: f64 = (0..gram.width)
                .map(|index| self.control.step[index].get(gram.lane).abs() * gram.square(index).sqrt())
                .sum();
            2.0 * ROUNDOFF * (optimum.information + optimum.pearson).sqrt()
                + errors.summing * pulls
                + (errors.summing + self.job.glm.family_link().steepness() * (errors.drift + size))
                    * (1.0 + magnifying)
                    * moved
        };
        // A polished step is judged by the other's spreads, so it must have the same terms.
        let is_certain = |own: &Shrunk<'_, DoubleDouble>| {
            own.is_certain(error_bound)
                && own.spreads().iter().zip(shrunk.spreads()).all(|(a, b)| (*a == 0.0) == (*b == 0.0))
        };
        let has_slopes = polished.map_or_else(|| shrunk.is_certain(error_bound), is_certain);
        if !intercept {
            return has_slopes;
        }
        let of_slopes: f64 =
            slopes().map(|(index, spread)| (optimum.centre[index] + gram.mean(index)).abs() * spread).sum();
        let own_spread = 1.0 / optimum.information.sqrt();
        let level_doubt = error_bound * (own_spread + of_slopes) + uncentring_error(optimum);
        has_slopes && level_doubt <= TOLERANCE * optimum.estimates[0].abs().max(own_spread)
    }

    /// The rest of [`Self::verify_accuracy`] for a fit without a penalty.
    fn is_unpenalised_accurate(&mut self, lane: usize, closing: &Closing<'_, S>, errors: &RoundingErrors) -> bool {
        let (GlmJob { batch, glm, .. }, optimum, size) = (self.job, &mut self.optimum, closing.size.get(lane));
        let of_columns = ROUNDOFF * (2.0 + (self.reaches.len() as f64).sqrt()) * errors.inflation.sqrt();
        // A row that the fit gets badly wrong has a large score and little information. Its score's rounding, over the
        // root of that information, is its part of Pearson's statistic.
        let of_scores = optimum.pearson.sqrt().min(errors.predictor_error * (optimum.weight + optimum.deviance));
        let of_gradient = of_columns * optimum.deviance.sqrt() + ROUNDOFF * of_scores;
        let rounding = errors.noise + of_gradient;
        let left = 2.0 * closing.decrement.get(lane).abs().sqrt();
        optimum.fitted_error = rounding + left;
        // The information is taken at linear predictors that are off by their rounding, by the step that is left, and by
        // what the gradient's rounding hides of that step. The last is large where the likelihood is nearly flat.
        let moved = errors.drift + size + of_gradient * errors.predictor_error;
        let steepness = glm.family_link().steepness_where(errors.predictor_error.powi(2) * optimum.weight);
        optimum.inverse_root_error = errors.summing * errors.own_inflation + 2.0 * of_columns + steepness * moved;

        let estimates_doubt = rounding + if glm.final_step_is_newton() { left * size } else { left };
        let scale = optimum.dispersion(glm).sqrt();
        let keeps_digits = |(index, (estimate, spread)): (usize, (&f64, &f64))| {
            let of_level = if batch.intercept && index == 0 { uncentring_error(optimum) } else { 0.0 };
            estimates_doubt * spread + of_level <= TOLERANCE * estimate.abs().max(scale * spread)
        };
        optimum.inverse_root_error <= VARIANCE_TOLERANCE
            && (closing.is_known_to_exist || optimum.fitted_error * errors.leverage <= PROOF)
            && optimum.estimates.iter().zip(&optimum.spreads).enumerate().all(keeps_digits)
    }
}

/// What the intercept loses on its way from the level.
fn uncentring_error(optimum: &Optimum) -> f64 {
    let parts = optimum.estimates.iter().zip(&optimum.centre).map(|(estimate, centre)| (estimate * centre).abs());
    2.0 * ROUNDOFF * parts.filter(|part| !part.is_nan()).sum::<f64>()
}

/// One lane of a Gram matrix.
#[derive(Clone, Copy)]
struct Gram<'a, S: Simd> {
    entries: &'a [Vector<S>],
    width: usize,
    lane: usize,
}

impl<S: Simd> Gram<'_, S> {
    fn square(self, index: usize) -> f64 {
        self.entries[index * (self.width + 1)].get(self.lane)
    }

    /// A column's product with the intercept's.
    fn sum(self, index: usize) -> f64 {
        self.entries[index].get(self.lane)
    }

    fn mean(self, index: usize) -> f64 {
        self.sum(index) / self.sum(0)
    }
}
