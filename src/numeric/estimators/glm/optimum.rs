//! A fit that has converged, on whichever route, and its way into the results.

use nalgebra::DMatrix;

use super::{Family, Glm, likelihood};
use crate::{
    base::{distributions::f_tail, vectors::dot},
    numeric::{
        fits::{Caution, Outcome, Route, Slot, Status},
        inference::sandwich::{Feed, ResidualSize, Scheme, ScoreError, sandwich},
        linalg::{accuracy::is_accurate_length, tolerances::negligible_length},
        moments::Counts,
    },
};

/// Only the negative binomial has the last.
pub(super) const FIGURES: [&str; 8] =
    ["deviance", "null_deviance", "dispersion", "log_likelihood", "aic", "bic", "iterations", "theta"];

/// A fit is overdispersed if its dispersion is above the first, and chance would give that less often than the second.
const OVERDISPERSED: f64 = 1.5;
const BY_CHANCE: f64 = 1e-4;

/// With fewer residual degrees of freedom, the negative binomial's z tests reject about twice as often as they should.
const FEW_FOR_THETA: usize = 20;

/// All in the input's units, with a dispersion of 1. Each vector has an entry for each coefficient.
#[derive(Default)]
pub(super) struct Optimum {
    pub intercept: bool,
    /// NaN for a term that is left out.
    pub estimates: Vec<f64>,
    /// Where the columns are centred, and the linear predictor there.
    pub centre: Vec<f64>,
    pub value_at_centre: f64,
    /// The upper triangular root of the centred information's inverse, square and by column.
    pub inverse_root: Vec<f64>,
    /// The standard errors that it gives, and zero for a term that is left out.
    pub unit_errors: Vec<f64>,
    pub condition: f64,
    pub rows: usize,
    /// The sums of the rows' weights, and of their information.
    pub weight: f64,
    pub information: f64,
    pub deviance: f64,
    pub null_deviance: f64,
    pub pearson: f64,
    pub saturated: f64,
    /// 1 / θ.
    pub alpha: f64,
    pub steps: f64,
    /// How far rounding in the input may have moved a linear predictor.
    pub rounding: f64,
    /// How far the weighted linear predictor may be off, as a length, and the relative error of the root.
    pub fitted_error: f64,
    pub inverse_root_error: f64,
    /// Whether the steps stopped short of 9 digits.
    pub is_inaccurate: bool,
    /// Whether another maximum is as high.
    pub is_tied: bool,
}

impl Optimum {
    /// How far a coordinate of the orthonormal basis moves a coefficient.
    #[inline]
    fn influence(&self, coordinate: usize, coefficient: usize) -> f64 {
        let column = &self.inverse_root[coordinate * self.estimates.len()..][..self.estimates.len()];
        if self.intercept && coefficient == 0 { column[0] - dot(column, &self.centre) } else { column[coefficient] }
    }

    /// Derives the unit errors and the condition number from the inverse root and the centred columns' weighted
    /// lengths.
    pub fn measure(&mut self, length: impl Fn(usize) -> f64) {
        let (width, mut inflation) = (self.estimates.len(), 1.0);
        self.unit_errors.clear();
        for index in 0..width {
            let parts = (index..width).map(|coordinate| self.influence(coordinate, index));
            let square: f64 = parts.clone().map(|part| part * part).sum();
            let unit_error =
                if (1e-290..1e290).contains(&square) { square.sqrt() } else { parts.fold(0.0, f64::hypot) };
            inflation += ((unit_error * length(index)).powi(2) - 1.0).max(0.0);
            self.unit_errors.push(unit_error);
        }
        self.condition = inflation.sqrt();
    }

    fn kept(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.estimates.len()).filter(|&index| !self.estimates[index].is_nan())
    }

    /// What multiplies the variances.
    pub fn dispersion(&self, glm: &Glm) -> f64 {
        if glm.has_z_tests() { 1.0 } else { self.pearson / (self.rows as f64 - self.kept().count() as f64) }
    }

    /// Writes the fit, unless it could have under 9 digits and `route` is not the last. `feed` must give each usable
    /// row's kept coordinates in the basis times its [`root_of_information`](super::sandwich::root_of_information), its
    /// score over that root, and one less its leverage.
    pub fn write(
        &self,
        glm: &Glm,
        scheme: Option<&Scheme>,
        feed: &mut Feed<'_>,
        route: Route,
        mut slot: Slot<'_>,
    ) -> bool {
        let (width, first, rank) = (self.estimates.len(), usize::from(self.intercept), self.kept().count());
        let needs_residuals = glm.penalty.is_none() && (scheme.is_some() || !glm.has_z_tests());
        let (residual, perfect) = (self.pearson.sqrt(), negligible_length(self.rounding * self.information.sqrt()));
        let mut is_inaccurate = self.is_inaccurate;
        let known_status = match needs_residuals {
            true if rank == self.rows => Some(Status::Saturated),
            true if route == Route::Reference && residual <= perfect => Some(Status::PerfectFit),
            _ => self.is_tied.then_some(Status::NotUnique),
        };
        is_inaccurate |= needs_residuals
            && known_status.is_none()
            && !(2.0 * perfect <= residual && is_accurate_length(self.fitted_error, residual));
        let (dispersion, scale) = match known_status {
            Some(Status::Saturated) => (if glm.has_z_tests() { 1.0 } else { f64::NAN }, f64::NAN),
            Some(Status::PerfectFit) => (f64::from(glm.has_z_tests()), 0.0),
            _ if glm.penalty.is_some() => (if glm.has_z_tests() { 1.0 } else { f64::NAN }, f64::NAN),
            _ => (self.dispersion(glm), self.dispersion(glm).sqrt()),
        };

        for (index, &estimate) in self.estimates.iter().enumerate() {
            // Adding zero turns -0 into 0, and keeps NaN.
            (slot.estimates[index], slot.std_errors[index]) =
                (estimate + 0.0, scale * self.unit_errors[index] + 0.0 * estimate.abs());
        }
        if let Some(([value_at_centre, rest], centre)) = slot.predictor.split_first_chunk_mut() {
            (*value_at_centre, *rest) = (self.value_at_centre, 0.0);
            centre.copy_from_slice(&self.centre[first..]);
        }
        if let Some(columns) = slot.root(scale).filter(|_| glm.penalty.is_none()) {
            columns
                .zip(self.kept())
                .for_each(|(out, index)| out.copy_from_slice(&self.inverse_root[index * width..][..width]));
        }
        if let Some(scheme) = scheme.filter(|_| known_status.is_none()) {
            let rounding = (route == Route::Reference).then_some(perfect);
            is_inaccurate |= !self.write_robust(scheme, feed, scale, rounding, &mut slot);
        }
        if is_inaccurate && route != Route::Reference {
            return false;
        }

        let is_exact = scale == 0.0 || (rank == self.rows && glm.penalty.is_none() && !glm.firth);
        self.write_figures(glm, if is_exact { 0.0 } else { self.deviance }, dispersion, slot.figures);
        if scheme.is_none() {
            *slot.caution = self.caution(glm);
        }
        let has_left_out = rank < width;
        let is_counted = |&index: &usize| glm.penalty.is_none() || index < first || self.estimates[index] != 0.0;
        let (counts, rank) = (Counts { rows: self.rows, ..Counts::default() }, self.kept().filter(is_counted).count());
        let outcome = Outcome {
            constrained: glm.penalty.is_some(),
            has_left_out,
            has_fixed_scale: !needs_residuals,
            known_status: known_status.or(is_inaccurate.then_some(Status::IllConditioned)),
            ..Outcome::new(counts, rank, f64::NAN, f64::NAN, self.condition)
        };
        slot.finish(outcome, route, scheme);
        true
    }

    /// Why tests on the classical errors may reject too often.
    pub fn caution(&self, glm: &Glm) -> Caution {
        let df = self.rows.saturating_sub(self.kept().count());
        // Pearson's statistic has a long tail where means are small, so the deviance must agree.
        let dispersion = self.pearson.min(self.deviance) / df as f64;
        let is_overdispersed =
            || dispersion > OVERDISPERSED && f_tail(dispersion, df as f64, f64::INFINITY) < BY_CHANCE;
        match glm.family {
            _ if glm.penalty.is_some() || df == 0 => Caution::None,
            Family::NegativeBinomial if df < FEW_FOR_THETA => Caution::ThetaFromFewRows,
            // Targets of only 0 and 1 cannot be overdispersed. Their saturated log-likelihood is zero.
            Family::Binomial if self.saturated == 0.0 => Caution::None,
            Family::Binomial | Family::Poisson if is_overdispersed() => Caution::Overdispersion,
            _ => Caution::None,
        }
    }

    /// Replaces the classical errors, and tells whether the new ones surely have their digits. The last route gives the
    /// length of the residuals that the input's `rounding` could leave.
    fn write_robust(
        &self,
        scheme: &Scheme,
        feed: &mut Feed<'_>,
        scale: f64,
        rounding: Option<f64>,
        slot: &mut Slot<'_>,
    ) -> bool {
        let kept: Vec<usize> = self.kept().collect();
        // Each column has unit length, so that no variance leaves the range of f64.
        let influence = |i: usize, j: usize| self.influence(kept[i], kept[j]) / self.unit_errors[kept[j]];
        let influence = DMatrix::from_fn(kept.len(), kept.len(), influence);
        let sigma = (self.pearson / self.rows as f64).sqrt();
        let last_route = rounding.map(|input_rounding| ResidualSize { sigma, input_rounding });
        let bound = ScoreError { fitted: self.fitted_error, bread: self.inverse_root_error, last_route };
        slot.write_sandwich(sandwich(scheme, influence, &|_| 0.0, feed).as_mut(), scheme, bound, scale)
    }

    pub fn write_figures(&self, glm: &Glm, deviance: f64, dispersion: f64, out: &mut [f64]) {
        let (likelihood, more_parameters) = match glm.family {
            _ if glm.penalty.is_some() => (f64::NAN, 0),
            Family::Quasibinomial | Family::Quasipoisson => (f64::NAN, 0),
            Family::Binomial | Family::Poisson => (self.saturated - deviance / 2.0, 0),
            Family::NegativeBinomial => {
                (self.saturated + self.weight * likelihood::theta_term(self.alpha) - deviance / 2.0, 1)
            }
            // As in R, the dispersion here is the mean deviance.
            Family::Gamma => {
                let shape = self.weight / deviance;
                (self.saturated + self.weight * (shape.ln() - likelihood::log_factorial_remainder(shape) - 0.5), 1)
            }
        };
        let parameters = (self.kept().count() + more_parameters) as f64;
        let [aic, bic] = [2.0, (self.rows as f64).ln()].map(|cost| cost * parameters - 2.0 * likelihood);
        let figures = [deviance, self.null_deviance, dispersion, likelihood, aic, bic, self.steps, 1.0 / self.alpha];
        out.iter_mut().zip(figures).for_each(|(out, figure)| *out = figure);
    }
}
