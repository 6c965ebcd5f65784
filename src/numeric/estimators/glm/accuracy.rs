//! The checks around a fit's steps in f64: whether they may be tried, and whether the result has 9 digits.
//!
//! The bounds are of first order in the unit roundoff u. A *length* is that of a change δη of the linear predictors under
//! the working weights, √(Σ wᵢ·δηᵢ²). A change of length ℓ moves an estimate by at most ℓ times its unit error.

use super::{
    GlmJob, GlmSolver,
    optimum::Optimum,
    pass::{Pass, Total},
    refine,
    sandwich::feed,
};
use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::dot,
    },
    numeric::{
        estimators::{
            irls::{ColumnRange, FitIndex, StagedRows},
            penalty::PenalisedStep,
        },
        fits::{OutputBlock, Route, Status},
        inference::sandwich::{Scheme, Sink},
        linalg::{
            accuracy::{is_accurate_estimate, is_accurate_variance},
            cholesky,
            double_double::DoubleDouble,
            tolerances::{
                MIN_SENSITIVITY_FRACTION, ROUNDOFF, VARIANCE_TOLERANCE, is_surely_full_rank, summation_error,
            },
        },
        moments::Counts,
    },
};
use pulp::Simd;

/// With inputs between 1 / this and this, no product in a pass leaves the range of f64.
const RANGE: f64 = 1e40;

/// A Pearson statistic this large may come from a mean that was too small for the vector exponential.
const MAX_PEARSON: f64 = 1e50;

/// A maximum surely exists if a Newton step, with all its rounding, moves no linear predictor by more than this. The
/// scores after that step are orthogonal to X and none has changed its sign, which is Stiemke's (1915) certificate.
const MAX_CERTIFYING_STEP: f64 = 1e-4;

/// What the closing pass, at the final point, gives beside its sums.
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

/// Bounds on what rounding has done to one fit's closing pass.
struct RoundingErrors {
    /// The relative error of a sum over the rows.
    of_sums: f64,
    /// The error of a linear predictor, u·(4 + 2·Σ |βⱼ|·max |xⱼ|), and the length of all those errors.
    of_predictor: f64,
    predictor_length: f64,
    /// Σ Hⱼⱼ·H⁻¹ⱼⱼ, the sum of the variance inflation factors, for the centred columns and for those of this pass.
    inflation: f64,
    pass_inflation: f64,
    /// The most that a linear predictor moves in a change of length 1.
    max_unit_error: f64,
    /// An estimate of the same, for the rows that carry information.
    predictor_error: f64,
    /// Σ r(xⱼ)·√H⁻¹ⱼⱼ of the rank rule.
    magnified_rounding: f64,
}

/// Bounds on how far the closing pass's point is from the exact optimum.
#[derive(Clone, Copy)]
struct Distance {
    length: f64,
    /// The most that one linear predictor is off.
    size: f64,
    /// The length that remains once the estimates have taken their last step.
    of_estimates: f64,
}

impl<S: Simd> GlmSolver<'_, S> {
    /// The status of a fit that the column statistics rule out before any step, such as one with a target outside the
    /// family's range.
    pub(super) fn early_status(&self, lane: usize) -> Option<Status> {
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
    pub(super) fn write_early_status(&self, lane: usize, place: FitIndex, output: &mut OutputBlock<'_>) -> bool {
        let Some(status) = self.early_status(lane) else { return false };
        let (GlmJob { batch, spec, .. }, rows) = (self.job, self.rows.statistics.rows.get(lane) as usize);
        let part = place.part();
        output.write_status(part, status, rows, Route::Cpu, Scheme::new(spec.errors, batch, part).as_ref());
        true
    }

    pub(super) fn is_in_range(&self, lane: usize) -> bool {
        let statistics = &self.rows.statistics;
        let is_fine = |low: &Vector<S>, high: &Vector<S>| low.get(lane) >= 1.0 / RANGE && high.get(lane) <= RANGE;
        let is_column_fine = |(extent, kept): (&ColumnRange<S>, &Vector<S>)| {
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
        place: FitIndex,
        closing: &Closing<'_, S>,
        output: &mut OutputBlock<'_>,
    ) -> bool {
        self.gather(lane, place, closing, &[]);
        let (errors, glm) = (self.rounding_errors(lane, closing), self.job.glm);
        let is_sound = self.optimum.pearson + self.optimum.null_deviance < MAX_PEARSON
            && (closing.is_known_to_exist || is_surely_full_rank(errors.magnified_rounding))
            && is_accurate_variance(glm.family_link().steepness() * closing.size.get(lane), 1.0);
        if !is_sound {
            return false;
        } else if glm.penalty.is_some() {
            return self.verify_penalised(lane, place, closing, &errors) && self.write(place, closing, output);
        }
        let distance = self.distance(lane, closing, &errors);
        if self.verify_unpenalised(closing, &errors, distance, 0.0) && self.write(place, closing, output) {
            return true;
        }
        // Refinement cannot help Firth's score, nor a Hessian that is itself too ill-conditioned.
        if glm.firth || !is_accurate_variance(errors.of_sums * errors.pass_inflation, 1.0) {
            return false;
        }
        let distance = self.refine_unpenalised(lane, place, closing, &errors);
        // The reference also rounds each score to f64, and the promise allows for that by this floor.
        let sensitivity = self.optimum.information.sqrt() + self.optimum.deviance.sqrt();
        self.verify_unpenalised(closing, &errors, distance, MIN_SENSITIVITY_FRACTION * sensitivity)
            && self.write(place, closing, output)
    }

    /// Writes the optimum, unless its dispersion or its robust errors may have under 9 digits.
    fn write(&mut self, place: FitIndex, closing: &Closing<'_, S>, output: &mut OutputBlock<'_>) -> bool {
        let (GlmJob { batch, spec, glm, .. }, width) = (self.job, self.reaches.len());
        let scheme = Scheme::new(spec.errors, batch, place.part());
        let pass = Pass { point: &self.control.point[..width], ..closing.pass };
        let mut feed = |add: &mut Sink<'_>| feed(&mut self.rows, &pass, &self.hessian.inverse_root, add);
        self.optimum.write(glm, scheme.as_ref(), &mut feed, Route::Cpu, output.slot(place.group, place.target))
    }

    /// Fills the optimum from one lane, in the input's columns. Any `correction` is added to the centred coefficients.
    fn gather(&mut self, lane: usize, place: FitIndex, closing: &Closing<'_, S>, correction: &[f64]) {
        let (GlmJob { batch, glm, .. }, width) = (self.job, self.reaches.len());
        let (StagedRows { statistics, centres, kept, basis, .. }, optimum) = (&self.rows, &mut self.optimum);
        let extend = |out: &mut Vec<f64>, column: &[Vector<S>]| match basis.is_empty() {
            true => out.extend(column.iter().map(|entry| entry.get(lane))),
            false => out.extend(
                (0..width)
                    .map(|i| (i..width).map(|j| basis[j * width + i].get(lane) * column[j].get(lane)).sum::<f64>()),
            ),
        };
        [&mut optimum.estimates, &mut optimum.centre, &mut optimum.inverse_root].into_iter().for_each(Vec::clear);
        for (index, out) in self.spare.iter_mut().enumerate() {
            let step = if glm.final_step_is_newton() { self.control.step[index].get(lane) } else { 0.0 };
            out.set(lane, self.control.point[index].get(lane) + step);
        }
        extend(&mut optimum.estimates, &self.spare);
        optimum.estimates.iter_mut().zip(correction).for_each(|(estimate, change)| *estimate += change);
        self.hessian.inverse_root.chunks_exact(width).for_each(|column| extend(&mut optimum.inverse_root, column));
        optimum.centre.extend(centres.iter().map(|centre| centre.get(lane)));

        (optimum.intercept, optimum.value_at_centre) =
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
        optimum.is_tied = self.maxima[lane].as_ref().is_some_and(|maximum| maximum.is_tied);
    }

    /// The Gram matrix of one lane's centred columns.
    fn centred_gram<'g>(&'g self, lane: usize, closing: &Closing<'g, S>) -> Gram<'g, S> {
        Gram { entries: closing.first_gram.unwrap_or(self.sums.gram()), width: self.reaches.len(), lane }
    }

    /// Completes the optimum with its unit errors and its condition number, and bounds the rounding of its pass.
    fn rounding_errors(&mut self, lane: usize, closing: &Closing<'_, S>) -> RoundingErrors {
        let (GlmJob { batch, glm, column_epsilons, .. }, width) = (self.job, self.reaches.len());
        let gram = Gram { entries: closing.first_gram.unwrap_or(self.sums.gram()), width, lane };
        self.optimum.measure(|index| match (batch.intercept, index) {
            (true, 0) => 0.0,
            (true, _) => (gram.square(index) - gram.mean(index) * gram.sum(index)).max(0.0).sqrt(),
            (false, _) => gram.square(index).max(0.0).sqrt(),
        });
        let (statistics, optimum, first) = (&self.rows.statistics, &self.optimum, usize::from(batch.intercept));
        let pass_gram = Gram { entries: self.sums.gram(), ..gram };
        let [mut inflation, mut pass_inflation, mut max_unit_error, mut magnified_rounding, mut predictor_variance] =
            [0.0; 5];
        let mut extent = statistics.offsets.size(lane);
        for (index, column) in statistics.columns.iter().enumerate() {
            let variance: f64 = (index..width).map(|j| optimum.inverse_root[j * width + index].powi(2)).sum();
            let pass_variance: f64 =
                (index..width).map(|j| self.hessian.inverse_root[j * width + index].get(lane).powi(2)).sum();
            inflation += gram.square(index) * variance;
            pass_inflation += pass_gram.square(index) * pass_variance;
            let (rounding, reach) = (column_epsilons[index] * column.size(lane), self.reaches[index].get(lane));
            // Under a penalty only a term that is nearly constant can be dropped.
            magnified_rounding += match glm.shrinks() {
                _ if index < first || reach == 0.0 => 0.0,
                true => rounding / reach * (optimum.rows as f64).sqrt(),
                false => rounding * (variance * optimum.information).sqrt(),
            };
            max_unit_error += variance.sqrt() * reach;
            predictor_variance += variance * reach * reach;
            extent += if index < first {
                optimum.value_at_centre.abs()
            } else {
                (optimum.estimates[index].abs() * reach).max(0.0)
            };
        }
        let of_predictor = ROUNDOFF * (4.0 + 2.0 * extent);
        let of_firth = if glm.firth { self.predictor_error().get(lane) } else { f64::INFINITY };
        RoundingErrors {
            predictor_error: predictor_variance.sqrt().min(of_firth),
            of_sums: summation_error(self.rows.additions(optimum.rows), width),
            of_predictor,
            predictor_length: of_predictor * optimum.information.sqrt(),
            inflation,
            pass_inflation,
            max_unit_error,
            magnified_rounding,
        }
    }

    /// Whether a penalised fit has 9 digits, if need be after its last step has been refined.
    fn verify_penalised(
        &mut self,
        lane: usize,
        place: FitIndex,
        closing: &Closing<'_, S>,
        errors: &RoundingErrors,
    ) -> bool {
        let (glm, Some(penalised)) = (self.job.glm, &self.penalised[lane]) else { return false };
        self.optimum.condition = penalised.condition();
        let step_error = errors.predictor_length + errors.of_sums * errors.inflation.sqrt();
        if !(glm.shrinks() || closing.is_known_to_exist || step_error * errors.max_unit_error <= MAX_CERTIFYING_STEP) {
            return false;
        } else if self.is_penalised_accurate(None, self.centred_gram(lane, closing), errors, closing.size.get(lane)) {
            return true;
        } else if glm.converges_linearly() {
            return false;
        }
        let Some(refined) = self.refine_penalised(lane, place) else { return false };
        self.gather(lane, place, closing, &[]);
        self.is_penalised_accurate(Some(&refined), self.centred_gram(lane, closing), errors, closing.size.get(lane))
    }

    /// Whether a penalised fit has the right zeros, and 9 digits of its other estimates. `size` is that of its last step.
    fn is_penalised_accurate(
        &self,
        refined: Option<&PenalisedStep<'_, DoubleDouble>>,
        gram: Gram<'_, S>,
        errors: &RoundingErrors,
        size: f64,
    ) -> bool {
        let Some(penalised) = &self.penalised[gram.lane] else { return false };
        let (optimum, intercept) = (&self.optimum, self.job.batch.intercept);
        let slopes = || (usize::from(intercept)..gram.width).zip(penalised.unit_errors());
        let magnifying =
            slopes().map(|(index, unit_error)| gram.square(index) * unit_error * unit_error).sum::<f64>().sqrt();
        let error_bound = if refined.is_none() {
            errors.predictor_length + errors.of_sums * magnifying * (penalised.length() + optimum.deviance.sqrt())
        } else {
            // What is left is the rounding of the scores and of the penalty's strength, and what the curvature's
            // error does to so short a step.
            let gradient_length: f64 =
                slopes().map(|(index, unit_error)| self.sums.gradient()[index].get(gram.lane).abs() * unit_error).sum();
            let moved: f64 = (0..gram.width)
                .map(|index| self.control.step[index].get(gram.lane).abs() * gram.square(index).sqrt())
                .sum();
            2.0 * ROUNDOFF * (optimum.information + optimum.pearson).sqrt()
                + errors.of_sums * gradient_length
                + (errors.of_sums + self.job.glm.family_link().steepness() * (errors.of_predictor + size))
                    * (1.0 + magnifying)
                    * moved
        };
        // The bound uses the unrefined step's unit errors, so both must have the same nonzero terms.
        let is_accurate = |refined: &PenalisedStep<'_, DoubleDouble>| {
            refined.is_accurate(error_bound)
                && refined.unit_errors().iter().zip(penalised.unit_errors()).all(|(a, b)| (*a == 0.0) == (*b == 0.0))
        };
        let has_slopes = refined.map_or_else(|| penalised.is_accurate(error_bound), is_accurate);
        if !intercept {
            return has_slopes;
        }
        let of_slopes: f64 =
            slopes().map(|(index, unit_error)| (optimum.centre[index] + gram.mean(index)).abs() * unit_error).sum();
        let intercept_unit_error = 1.0 / optimum.information.sqrt();
        let intercept_error = error_bound * (intercept_unit_error + of_slopes) + uncentring_error(optimum);
        has_slopes && is_accurate_estimate(intercept_error, optimum.estimates[0], intercept_unit_error)
    }

    /// The length by which rounding each score to f64 moves the optimum. A badly fitted row has a large score and little
    /// information, and its score over the root of that information is its part of Pearson's statistic.
    fn score_rounding(&self, errors: &RoundingErrors) -> f64 {
        let Optimum { pearson, weight, deviance, .. } = self.optimum;
        ROUNDOFF * pearson.sqrt().min(errors.predictor_error * (weight + deviance))
    }

    /// The relative error of a coordinate of the basis X·U, from rounding the centred columns: u·(2 + √p)·κ.
    fn basis_rounding(&self, errors: &RoundingErrors) -> f64 {
        ROUNDOFF * (2.0 + (self.reaches.len() as f64).sqrt()) * errors.inflation.sqrt()
    }

    /// The distance is at most twice the step that is left, whose length is the root of its decrement, plus what the
    /// rounding of the gradient can hide.
    fn distance(&self, lane: usize, closing: &Closing<'_, S>, errors: &RoundingErrors) -> Distance {
        let (left, size) = (2.0 * closing.decrement.get(lane).abs().sqrt(), closing.size.get(lane));
        let of_gradient = self.basis_rounding(errors) * self.optimum.deviance.sqrt() + self.score_rounding(errors);
        let rounding = errors.predictor_length + of_gradient;
        Distance {
            length: rounding + left,
            size: size + of_gradient * errors.predictor_error,
            of_estimates: rounding + if self.job.glm.final_step_is_newton() { left * size } else { left },
        }
    }

    /// Measures the distance by a step from a gradient in double-double, in place of bounding what rounding hides. Where
    /// the Hessian is exact, the estimates take that step too (iterative refinement: Higham 2002, chapter 12).
    #[cold]
    fn refine_unpenalised(
        &mut self,
        lane: usize,
        place: FitIndex,
        closing: &Closing<'_, S>,
        errors: &RoundingErrors,
    ) -> Distance {
        let (GlmJob { batch, glm, .. }, optimum) = (self.job, &self.optimum);
        let mut point =
            Vec::from_iter(optimum.estimates.iter().map(|&estimate| if estimate.is_nan() { 0.0 } else { estimate }));
        if batch.intercept {
            point[0] = optimum.value_at_centre;
        }
        let gradient = refine::gradient(batch, place, (glm.family_link(), optimum.alpha), &optimum.centre, &point);
        let mut step = Vec::from_iter(gradient.iter().map(|entry| entry.high));
        cholesky::whiten(&optimum.inverse_root, &mut step);
        let measured = 2.0 * dot(&step, &step).sqrt();
        cholesky::unwhiten(&optimum.inverse_root, &mut step);
        let measured_size =
            2.0 * step.iter().zip(&self.reaches).map(|(change, reach)| change.abs() * reach.get(lane)).sum::<f64>();

        let rounding = ROUNDOFF * optimum.information.sqrt() + self.score_rounding(errors);
        let length = 2.0 * closing.decrement.get(lane).abs().sqrt() + measured + rounding;
        let size = closing.size.get(lane) + measured_size + rounding * errors.predictor_error;
        let mut distance = Distance { length: errors.predictor_length + length, size, of_estimates: length };
        if glm.final_step_is_newton() {
            // The step is off by the relative error of the Hessian's inverse, which must be under `VARIANCE_TOLERANCE`.
            distance.of_estimates = rounding + measured * VARIANCE_TOLERANCE;
            self.gather(lane, place, closing, &step);
        }
        distance
    }

    /// Whether a fit without a penalty is at a maximum, and its estimates and classical errors have 9 digits. An estimate's
    /// error is measured against no less than `min_scale` times its unit error.
    fn verify_unpenalised(
        &mut self,
        closing: &Closing<'_, S>,
        errors: &RoundingErrors,
        distance: Distance,
        min_scale: f64,
    ) -> bool {
        let (GlmJob { batch, glm, .. }, of_basis) = (self.job, self.basis_rounding(errors));
        let optimum = &mut self.optimum;
        // The information is taken at linear predictors that are off by their rounding and by the distance.
        let steepness = glm.family_link().tail_steepness(errors.predictor_error.powi(2) * optimum.weight);
        let of_weights = steepness * (errors.of_predictor + distance.size);
        optimum.inverse_root_error = errors.of_sums * errors.pass_inflation + 2.0 * of_basis + of_weights;
        optimum.fitted_error = distance.length;

        let scale = optimum.dispersion(glm).sqrt().max(min_scale);
        let is_accurate = |(index, (&estimate, unit_error)): (usize, (&f64, &f64))| {
            let of_centring = if batch.intercept && index == 0 { uncentring_error(optimum) } else { 0.0 };
            let is_left_out = estimate.is_nan() && *unit_error == 0.0;
            is_left_out
                || is_accurate_estimate(distance.of_estimates * unit_error + of_centring, estimate, scale * unit_error)
        };
        is_accurate_variance(optimum.inverse_root_error, 1.0)
            && (closing.is_known_to_exist || distance.length * errors.max_unit_error <= MAX_CERTIFYING_STEP)
            && optimum.estimates.iter().zip(&optimum.unit_errors).enumerate().all(is_accurate)
    }
}

/// The rounding of the intercept as the value at the centre less Σ βⱼ·centreⱼ: 2u·Σ |βⱼ·centreⱼ|.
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
