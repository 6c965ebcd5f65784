//! From a sandwich's sums to standard errors: which of them exist, and whether they have 9 digits.

use std::sync::Arc;

use nalgebra::{Cholesky, DMatrix, DVector};

use super::{
    Scheme,
    essential::{Essential, NEAR_ONE},
};
use crate::numeric::{
    fits::{Caution, Satterthwaite, Slot},
    inference::wald::{MIN_ACCURATE_PIVOT, WaldTest},
    linalg::{
        accuracy::is_accurate_length,
        tolerances::{MIN_RELATIVE_PIVOT, NEGLIGIBLE_FRACTION, PROMISED_ERROR, SCORE_ROUNDING, TOLERANCE},
    },
};

/// The robust variances of one fit's estimates.
#[derive(Default)]
pub(crate) struct Variances {
    /// Column j is estimate j in the basis.
    pub(super) influence: DMatrix<f64>,
    /// For each estimate. Only a two-way variance can be negative.
    pub(super) variances: Vec<f64>,
    /// The same, if the intersection of two clusterings were added and not subtracted.
    pub(super) magnitudes: Vec<f64>,
    /// The square root of the largest entry of the meat that was summed in the basis.
    pub(super) scale: f64,
    /// The least 1 − h by which a score was divided.
    pub(super) min_one_minus_leverage: f64,
    /// Its lower triangle.
    pub(super) meat: DMatrix<f64>,
    /// With clusters in two ways, the meat of each.
    pub(super) one_way_meats: Vec<DMatrix<f64>>,
    /// Of the meat. The sums of the clusters of one way add up to zero, so it is less than their number.
    pub(super) max_rank: usize,
    /// An orthonormal basis of the directions to which a row or cluster is essential, if there are any.
    pub(super) essential: Option<DMatrix<f64>>,
    /// Whether only the reference can tell if there are more such directions.
    pub(super) is_borderline: bool,
    /// Whether CR2 has left out a direction, which is right only if a cluster is essential to it.
    pub(super) expects_essential: bool,
    /// What multiplies the error of a sum of scores, on every route.
    pub(super) error_factor: f64,
    pub(super) freedom: Freedom,
    /// Whether some error rests on a handful of rows or clusters.
    pub is_concentrated: bool,
}

/// The degrees of freedom of the tests.
#[derive(Default)]
pub(super) enum Freedom {
    /// They follow from the numbers of rows or clusters.
    #[default]
    Counted,
    OfFit(f64),
    ByCombination(Satterthwaite),
}

/// What bounds the error of a sum of scores in the basis.
#[derive(Clone, Copy)]
pub(crate) struct ScoreError {
    /// The length of the error of the fitted values, and so of the residuals.
    pub fitted: f64,
    /// The relative error of the bread, and so of the basis.
    pub bread: f64,
    /// Given only on a fit's last route, where a leverage near 1 must be exact.
    pub last_route: Option<ResidualSize>,
}

/// What tells a sum of scores from zero.
#[derive(Clone, Copy)]
pub(crate) struct ResidualSize {
    /// The size of a typical residual.
    pub sigma: f64,
    /// The length of the residuals that the rounding of the input could leave.
    pub input_rounding: f64,
}

impl Variances {
    /// Whether some unit could be essential. All sums of scores are zero in such a direction, so the meat is singular.
    pub(super) fn may_have_essential(&self) -> bool {
        let is_singular = |meat: &DMatrix<f64>| {
            let (mut shifted, shift) = (meat.clone(), 100.0 * MIN_RELATIVE_PIVOT * meat.trace());
            (0..meat.nrows()).for_each(|at| shifted[(at, at)] -= shift);
            Cholesky::new(shifted).is_none()
        };
        let meats = if self.one_way_meats.is_empty() { std::slice::from_ref(&self.meat) } else { &self.one_way_meats };
        self.expects_essential || self.min_one_minus_leverage < NEAR_ONE || meats.iter().any(is_singular)
    }

    pub fn with(self, essential: &Essential) -> Self {
        Self { essential: essential.basis(self.meat.nrows()), is_borderline: essential.is_borderline, ..self }
    }

    /// Hands each estimate's standard error to `write`, or NaN where it does not exist. Tells whether all that exist
    /// have 9 digits.
    ///
    /// A sum of scores is off by at most (fitted + bread·scale) / min(1 − h). The last route has 1 − h exactly, so that
    /// only the first term is divided, and it is held to the promise itself, with no reserve.
    pub fn verify_std_errors(&mut self, bound: ScoreError, mut write: impl FnMut(usize, f64)) -> bool {
        let (bread_error, divisor) = (bound.bread * self.scale, self.min_one_minus_leverage);
        let (error, rounding, mut is_accurate) = match bound.last_route {
            None => ((bound.fitted + bread_error) / divisor, 0.0, divisor > 0.0 && !self.is_borderline),
            Some(ResidualSize { sigma, input_rounding }) => {
                // A sum of scores up to `rounding` counts as zero. The input's rounding counts only where the sum is so
                // small that the fast routes hand the fit to the last, so that all routes agree.
                let of_arithmetic = 10.0 * (bound.fitted + bread_error).max(SCORE_ROUNDING * sigma);
                let rounding = of_arithmetic.max(input_rounding.min(1e-7 * sigma));
                ((bound.fitted / divisor + bread_error) * (TOLERANCE / PROMISED_ERROR), rounding, true)
            }
        };
        let error = error * self.error_factor;
        is_accurate &= !self.expects_essential || (self.essential.is_some() && !self.is_borderline);
        for (at, influence) in self.influence.column_iter().enumerate() {
            let (variance, unit_error) = (self.variances[at], influence.norm());
            // Half the derivative of the variance with respect to the sums of scores.
            let slope = unit_error * self.magnitudes[at].sqrt();
            let is_rounding = rounding > 0.0 && variance.abs() <= rounding * slope;
            let is_essential =
                |basis: &DMatrix<f64>| basis.tr_mul(&influence).norm() > NEGLIGIBLE_FRACTION * unit_error;
            let exists = !is_rounding && !self.essential.as_ref().is_some_and(is_essential);
            is_accurate &= !exists || (variance.is_normal() && is_accurate_length(error * slope, variance.abs()));
            write(at, if exists { variance.sqrt() } else { f64::NAN });
        }
        // Entries of the meat that are only rounding become zero, so that no hypothesis test uses them.
        let floor = if self.essential.is_some() { rounding.max(10.0 * error) } else { rounding };
        self.meat.iter_mut().filter(|entry| entry.abs() <= floor * floor).for_each(|entry| *entry = 0.0);
        is_accurate
    }

    /// Wald's F for the hypothesis that the last coordinates of the fitted values in the basis, which are given, are zero.
    ///
    /// `sum_again` gives the variances for another influence matrix. It is called only if the meat M is nearly singular.
    /// Then bᵀM⁻¹b is taken as the maximum of (xᵀb)² / xᵀMx, at x = M⁻¹b: the error of x counts only by its square, and
    /// xᵀMx is summed from the scores.
    pub fn wald(&self, tested: &[f64], sum_again: impl FnOnce(DMatrix<f64>) -> Option<Self>) -> f64 {
        let first = self.meat.nrows() - tested.len();
        if tested.len() > self.max_rank || self.essential.is_some() {
            return f64::NAN;
        }
        let meat = self.meat.view_range(first.., first..);
        let test = WaldTest::of(meat.into_owned(), tested);
        if !test.min_pivot.lt(&(MIN_ACCURATE_PIVOT * meat.amax())) {
            return test.statistic;
        }
        let refined = Cholesky::new(meat.into_owned()).and_then(|factor| {
            let estimates = DVector::from_column_slice(tested);
            let best = factor.solve(&estimates).try_normalize(0.0)?;
            let mut influence = DMatrix::zeros(self.meat.nrows(), 1);
            influence.rows_range_mut(first..).copy_from(&best);
            Some(best.dot(&estimates).powi(2) / sum_again(influence)?.variances[0] / tested.len() as f64)
        });
        refined.unwrap_or(test.statistic)
    }
}

impl Slot<'_> {
    /// Replaces the classical errors and covariance, which must be written, with a sandwich's. Tells whether they have
    /// 9 digits.
    ///
    /// The influence matrix must have a column for each estimate that is not NaN, in order. Its unit does not matter,
    /// since each error is scaled by the ratio of robust to classical. `sigma` is the classical errors' scale.
    pub fn write_sandwich(
        &mut self,
        variances: Option<&mut Variances>,
        scheme: &Scheme,
        bound: ScoreError,
        sigma: f64,
    ) -> bool {
        let Some(variances) = variances else {
            self.meat(None, sigma);
            self.std_errors.fill(f64::NAN);
            self.freedoms.fill(f64::NAN);
            // Only the last route can tell whether a leverage is 1 or only near it.
            return !scheme.needs_leverage() || bound.last_route.is_some();
        };
        let unit_errors = Vec::from_iter(variances.influence.column_iter().map(|column| column.norm()));
        let mut estimated = self.std_errors.iter_mut().zip(&*self.estimates).filter(|(_, estimate)| !estimate.is_nan());
        let is_accurate = variances.verify_std_errors(bound, |at, robust| {
            estimated.next().into_iter().for_each(|(std_error, _)| *std_error *= robust / unit_errors[at] / sigma);
        });
        // A term that rests on a single unit has no error, and needs no caution.
        let is_concentrated = variances.is_concentrated && variances.essential.is_none();
        *self.caution = if is_concentrated { Caution::FewEffectiveUnits } else { Caution::None };
        let rotation = self.rotated_meat(variances, sigma);
        self.write_freedom(variances, rotation);
        is_accurate
    }

    fn write_freedom(&mut self, variances: &mut Variances, rotation: Option<DMatrix<f64>>) {
        match std::mem::take(&mut variances.freedom) {
            Freedom::Counted => {}
            Freedom::OfFit(freedom) => self.freedoms.fill(freedom),
            Freedom::ByCombination(satterthwaite) => {
                let estimated =
                    self.freedoms.iter_mut().zip(&*self.estimates).filter(|(_, estimate)| !estimate.is_nan());
                for ((freedom, _), influence) in
                    estimated.zip(variances.influence.as_slice().chunks(satterthwaite.rank))
                {
                    *freedom = satterthwaite.freedom(influence);
                }
                if let Some(kept) = &mut self.satterthwaite {
                    **kept = Some(Arc::new(Satterthwaite { rotation, ..satterthwaite }));
                }
            }
        }
    }

    /// After [`Self::root`], writes a sandwich's meat over `sigma`².
    ///
    /// If a row or cluster is essential to some directions, the basis is rotated so that those come first. It
    /// returns that rotation.
    fn rotated_meat(&mut self, variances: &Variances, sigma: f64) -> Option<DMatrix<f64>> {
        let width = self.estimates.len();
        let Variances { meat, essential: Some(essential), .. } = variances else {
            self.meat(Some(&variances.meat), sigma);
            return None;
        };
        let root = self.covariance.get_mut(1..1 + width * meat.nrows())?;
        let (rotation, mut meat) = (essential.clone().qr(), meat.clone());
        let mut transposed = DMatrix::from_row_slice(meat.nrows(), width, root);
        rotation.q_tr_mul(&mut transposed);
        root.copy_from_slice(transposed.transpose().as_slice());
        meat.fill_upper_triangle_with_lower_triangle();
        rotation.q_tr_mul(&mut meat);
        meat.transpose_mut();
        rotation.q_tr_mul(&mut meat);
        for at in 0..essential.ncols() {
            meat.column_mut(at).fill(0.0);
            meat[(at, at)] = f64::NAN;
        }
        self.meat(Some(&meat), sigma);
        meat.fill_with_identity();
        rotation.q_tr_mul(&mut meat);
        Some(meat.transpose())
    }
}
