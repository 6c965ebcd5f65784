//! From a point in a frame to a fit in the input's columns and units, on whichever route.

use libm::ldexp;

use super::{SearchResult, Weighting};
use crate::{
    base::vectors::{dot, length},
    numeric::{
        fits::{Outcome, Route, Slot, Status},
        linalg::{
            double_double::DoubleDouble,
            tolerances::{ROUNDOFF, TOLERANCE},
        },
        moments::Counts,
    },
};

/// A residual below this share of the input's rounding is not worth resolving.
pub(super) const NEGLIGIBLE: f64 = 1e-4;

/// How a frame lies among the input's columns. The lists have an entry for each kept column.
pub(super) struct BackTransform {
    pub weighting: Weighting,
    pub intercept: bool,
    pub kept: Vec<usize>,
    pub centre: Vec<f64>,
    /// The frame's origin: the level at the centre, if there is an intercept, and the slopes.
    pub origin: Vec<DoubleDouble>,
    /// For each of those, what the frame's coordinates add to it.
    pub influence: Vec<f64>,
    /// The powers of two by which the columns, the target and the roots of the weights were divided.
    pub exponents: Vec<i32>,
    pub target_exponent: i32,
    pub root_exponent: i32,
    pub mean_weight: f64,
    pub rows: usize,
    pub condition: f64,
}

impl BackTransform {
    /// Moves the origin to a point of the frame.
    pub fn advance(&mut self, point: &[f64]) {
        for (own, influence) in self.origin.iter_mut().zip(self.influence.chunks_exact(point.len())) {
            *own = *own + dot(influence, point).into();
        }
    }

    /// The coefficients at the origin, with the intercept in place of the level.
    pub fn estimates(&self) -> Vec<f64> {
        let mut estimates = Vec::from_iter(self.origin.iter().map(|own| own.high));
        if self.intercept {
            let rise = DoubleDouble::dot_of(self.origin.iter().copied(), self.centre.iter().map(|&own| own.into()));
            estimates[0] = (self.origin[0] - rise).high;
        }
        estimates
    }

    /// Writes the fit at the origin, where the input's `rounding` is that of a typical residual. Declines if it could
    /// have under 9 digits, unless `route` is the last.
    pub fn write(&self, found: &SearchResult, rounding: f64, route: Route, mut slot: Slot<'_>) -> bool {
        let (rank, first, per_row) = (self.kept.len(), usize::from(self.intercept), (self.rows as f64).sqrt());
        let is_flat = found.scale <= rounding;
        let sigma = if is_flat { f64::NAN } else { found.sigma };
        let mut is_inaccurate = !is_flat
            && (found.is_inaccurate || found.error_bound * (rank as f64).sqrt() > TOLERANCE * found.scale * per_row);
        let error_bound = found.error_bound + if is_flat { 100.0 * NEGLIGIBLE * rounding * per_row } else { 0.0 };

        let mut influence = self.influence.clone();
        for (at, centre) in self.centre.iter().enumerate().skip(1).filter(|_| self.intercept) {
            (0..rank).for_each(|coordinate| influence[coordinate] -= centre * self.influence[at * rank + coordinate]);
        }
        slot.estimates.fill(f64::NAN);
        slot.std_errors.fill(f64::NAN);
        let mut parts = vec![0.0; rank];
        for (at, (estimate, own)) in self.estimates().into_iter().zip(influence.chunks_exact(rank)).enumerate() {
            parts.iter_mut().zip(found.root.chunks_exact(rank)).for_each(|(part, column)| *part = dot(own, column));
            let (spread, std_error) = (length(own), sigma * length(&parts));
            is_inaccurate |= !is_flat && error_bound * spread > TOLERANCE * estimate.abs().max(std_error);
            // On tied data a slope is often exactly zero, and should read so.
            let is_zero = estimate.abs() <= (error_bound + ROUNDOFF * rounding * per_row) * spread && !is_inaccurate;
            let (column, exponent) = (self.kept[at], self.target_exponent - self.exponents[at]);
            slot.estimates[column] = if is_zero { 0.0 } else { ldexp(estimate, exponent) };
            slot.std_errors[column] = ldexp(std_error, exponent);
        }
        let (gap_to_other, relative_error) = (found.gap_to_other, 16.0 * error_bound + rounding * per_row);
        let is_borderline = found.scale <= 1e3 * rounding
            || (gap_to_other > 1e-3 * relative_error && gap_to_other < 1e3 * relative_error);
        if route != Route::Reference && (is_inaccurate || is_borderline || sigma.is_nan() || gap_to_other.is_infinite())
        {
            return false;
        }

        if let Some((level, centre)) = slot.line.split_first_chunk_mut() {
            let own =
                if self.intercept { self.origin[0].scaled(self.target_exponent) } else { DoubleDouble::default() };
            *level = [own.high, own.low];
            centre.fill(0.0);
            (first..rank).for_each(|at| centre[self.kept[at] - first] = ldexp(self.centre[at], self.exponents[at]));
        }
        let unit = self.target_exponent + self.root_exponent;
        for (out, column) in slot.root(ldexp(sigma, unit)).into_iter().flatten().zip(found.root.chunks_exact(rank)) {
            for (at, own) in self.influence.chunks_exact(rank).enumerate().filter(|_| !sigma.is_nan()) {
                out[self.kept[at]] = ldexp(dot(own, column), -self.exponents[at] - self.root_exponent);
            }
        }
        slot.named[0] = match self.weighting {
            _ if found.figure <= rounding => 0.0,
            Weighting::Root => ldexp(found.figure, unit),
            Weighting::Linear => ldexp(found.figure * self.mean_weight.sqrt(), unit + self.root_exponent),
        };
        slot.named[1] = found.steps as f64;
        let troubles = [
            (gap_to_other > relative_error, Status::NotUnique),
            (sigma.is_nan(), Status::NoErrors),
            (is_inaccurate, Status::IllConditioned),
        ];
        let trouble = troubles.into_iter().find_map(|(applies, status)| applies.then_some(status));
        let counts = Counts { rows: self.rows, ..Counts::default() };
        slot.finish(Outcome { trouble, ..Outcome::new(counts, rank, f64::NAN, f64::NAN, self.condition) }, route, None);
        true
    }
}
