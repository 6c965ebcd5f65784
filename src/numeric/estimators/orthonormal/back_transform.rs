//! From a point in the orthonormal basis to a fit in the input's columns and units, on either route.

use libm::ldexp;
use nalgebra::DMatrix;

use super::{OrthonormalRows, SearchResult, Weighting, sandwich};
use crate::{
    base::vectors::{dot, length},
    numeric::{
        fits::{Outcome, Route, Slot, Status},
        inference::sandwich::{ResidualSize, Scheme, ScoreError},
        linalg::{
            accuracy::{is_accurate_estimate, is_accurate_length},
            double_double::DoubleDouble,
            tolerances::ROUNDOFF,
        },
        moments::Counts,
    },
};

/// A residual below this fraction of the input's rounding is not worth resolving.
pub(super) const NEGLIGIBLE: f64 = 1e-4;

/// The fast route leaves a decision to the reference if the figure is within this factor of its threshold.
const BORDERLINE: f64 = 1e3;

/// How the orthonormal basis relates to the input's columns. The lists have an entry for each kept column.
pub(super) struct BackTransform {
    pub weighting: Weighting,
    pub mean_weight: f64,
    pub intercept: bool,
    pub kept: Vec<usize>,
    pub centre: Vec<f64>,
    /// The coefficients at the origin of the basis. The value at the centre takes the place of the intercept.
    pub origin: Vec<DoubleDouble>,
    /// R⁻¹ by row: what each coordinate of a point adds to each of those coefficients.
    pub influence: Vec<f64>,
    /// The powers of two by which the columns, the target and the roots of the weights were divided.
    pub exponents: Vec<i32>,
    pub target_exponent: i32,
    pub root_exponent: i32,
    /// How far the input's rounding may have moved each column, and a typical residual at the origin.
    pub column_roundings: Vec<f64>,
    pub input_rounding: f64,
    pub condition: f64,
}

impl BackTransform {
    /// What multiplies a row that has this weight.
    #[inline(always)]
    pub fn row_factor(&self, weight: f64) -> f64 {
        match self.weighting {
            Weighting::Root => weight.sqrt(),
            Weighting::Linear => weight / self.mean_weight.sqrt(),
        }
    }

    /// Puts the origin where all slopes are zero and the fit has this value.
    pub fn reset_origin(&mut self, value_at_centre: f64) {
        self.origin.fill(DoubleDouble::default());
        self.origin[0] = value_at_centre.into();
    }

    /// Moves the origin to a point in the basis.
    pub fn move_origin(&mut self, point: &[f64]) {
        for (coefficient, influence) in self.origin.iter_mut().zip(self.influence.chunks_exact(point.len())) {
            *coefficient = *coefficient + dot(influence, point).into();
        }
    }

    /// The estimates at the origin and their influences, with the intercept in place of the value at the centre.
    fn uncentred(&self) -> (Vec<f64>, Vec<f64>) {
        let mut estimates = Vec::from_iter(self.origin.iter().map(|coefficient| coefficient.high));
        let (mut influence, rank) = (self.influence.clone(), self.kept.len());
        if self.intercept {
            let centre = self.centre.iter().map(|&value| value.into());
            estimates[0] = (self.origin[0] - DoubleDouble::dot_of(self.origin.iter().copied(), centre)).high;
            for (centre, of_slope) in self.centre.iter().zip(self.influence.chunks_exact(rank)).skip(1) {
                influence.iter_mut().zip(of_slope).for_each(|(out, value)| *out -= centre * value);
            }
        }
        (estimates, influence)
    }

    /// Writes the fit at the origin, which must be at the `result`. Any route but the reference gives `None` if the fit
    /// could have under 9 digits, or if its status could differ from the reference's.
    pub fn write(
        &self,
        rows: &OrthonormalRows<'_>,
        mut result: SearchResult,
        (scheme, route): (Option<&Scheme>, Route),
        mut slot: Slot<'_>,
    ) -> Option<()> {
        let (rank, root_count, is_last_route) = (rows.rank(), (rows.count() as f64).sqrt(), route == Route::Reference);
        let (rounding_length, has_zero_scale) = (self.input_rounding * root_count, result.scale <= self.input_rounding);
        let bread = scheme.map(|_| rows.factor(Some(&result.bread_weights)));
        let has_errors = !has_zero_scale && bread.as_ref().is_none_or(|bread| bread.is_definite);
        let sigma = if has_errors { result.sigma } else { f64::NAN };
        bread.iter().for_each(|bread| result.root.clone_from(&bread.inverse_root));

        // A point that is off by e moves a typical residual, and so the scale, by e·√(k/n).
        let is_scale_accurate = is_accurate_length(result.error_bound * rows.typical_norm(), result.scale);
        let mut is_accurate = has_zero_scale || (is_scale_accurate && !result.is_inaccurate);
        let error_bound = result.error_bound + if has_zero_scale { 100.0 * NEGLIGIBLE * rounding_length } else { 0.0 };
        let (estimates, influence) = self.uncentred();
        let whitened = DMatrix::from_fn(rank, rank, |column, at| {
            dot(&influence[at * rank..][..rank], &result.root[column * rank..][..rank])
        });
        slot.estimates.fill(f64::NAN);
        slot.std_errors.fill(f64::NAN);
        for (at, (estimate, influence)) in estimates.into_iter().zip(influence.chunks_exact(rank)).enumerate() {
            let (unit_error, std_error) =
                (length(influence), sigma * length(&whitened.as_slice()[at * rank..][..rank]));
            is_accurate &= has_zero_scale || is_accurate_estimate(error_bound * unit_error, estimate, std_error);
            // On tied data a slope is often exactly zero, and should be reported so.
            let is_zero = is_accurate && estimate.abs() <= (error_bound + ROUNDOFF * rounding_length) * unit_error;
            let (column, exponent) = (self.kept[at], self.target_exponent - self.exponents[at]);
            slot.estimates[column] = if is_zero { 0.0 } else { ldexp(estimate, exponent) };
            slot.std_errors[column] = ldexp(std_error, exponent);
        }
        self.write_about_centre(&result.root, sigma, &mut slot);
        if let Some((scheme, bread)) = scheme.zip(bread).filter(|_| !sigma.is_nan()) {
            let bound = ScoreError {
                fitted: error_bound * bread.inverse_norm().sqrt(),
                bread: 4.0 * rows.relative_error * bread.inverse_norm(),
                last_route: is_last_route.then_some(ResidualSize { sigma, input_rounding: rounding_length }),
            };
            let mut variances = sandwich::variances(rows, &result, scheme, whitened, &self.column_roundings);
            is_accurate &= slot.write_sandwich(variances.as_mut(), scheme, bound, sigma);
        }
        let unit = self.target_exponent + self.root_exponent;
        slot.figures[0] = match self.weighting {
            _ if result.figure <= self.input_rounding => 0.0,
            Weighting::Root => ldexp(result.figure, unit),
            Weighting::Linear => ldexp(result.figure * self.mean_weight.sqrt(), unit + self.root_exponent),
        };
        slot.figures[1] = result.iterations as f64;

        // Two solutions count as one if they are no further apart than rounding could put them.
        let (gap, resolution) = (result.gap_to_other, 16.0 * error_bound + rounding_length);
        let is_borderline = result.scale <= BORDERLINE * self.input_rounding
            || (gap > resolution / BORDERLINE && gap < resolution * BORDERLINE);
        if !is_last_route && (is_borderline || sigma.is_nan() || gap.is_infinite()) {
            return None;
        }
        let known_status =
            (gap > resolution).then_some(Status::NotUnique).or(sigma.is_nan().then_some(Status::NoErrors));
        let counts = Counts { rows: rows.count(), ..Counts::default() };
        let outcome = Outcome { known_status, ..Outcome::new(counts, rank, f64::NAN, f64::NAN, self.condition) };
        outcome.verify_accuracy(is_accurate, is_last_route).map(|outcome| slot.finish(outcome, route, scheme))
    }

    /// Writes the linear predictor and the covariance sigma²·root·rootᵀ about the centre, if the slot keeps them.
    fn write_about_centre(&self, root: &[f64], sigma: f64, slot: &mut Slot<'_>) {
        let (rank, first) = (self.kept.len(), usize::from(self.intercept));
        if let Some((value_at_centre, centre)) = slot.predictor.split_first_chunk_mut() {
            let value = if self.intercept { self.origin[0].scaled(self.target_exponent) } else { 0.0.into() };
            *value_at_centre = [value.high, value.low];
            centre.fill(0.0);
            (first..rank).for_each(|at| centre[self.kept[at] - first] = ldexp(self.centre[at], self.exponents[at]));
        }
        let columns = slot.root(ldexp(sigma, self.target_exponent + self.root_exponent));
        for (out, column) in columns.filter(|_| !sigma.is_nan()).into_iter().flatten().zip(root.chunks_exact(rank)) {
            for (at, influence) in self.influence.chunks_exact(rank).enumerate() {
                out[self.kept[at]] = ldexp(dot(influence, column), -self.exponents[at] - self.root_exponent);
            }
        }
    }
}
