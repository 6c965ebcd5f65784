//! From a sandwich's sums to standard errors: which of them exist, and whether they have their digits.

use nalgebra::{Cholesky, DMatrix, DVector};

use super::essential::{Essential, NEAR_ONE, NEGLIGIBLE_SHARE};
use crate::numeric::linalg::tolerances::{MIN_RELATIVE_PIVOT, SCORE_ROUNDING, TOLERANCE};

/// What a sandwich found.
pub(crate) struct Variances {
    /// Column j is estimate j in the basis.
    pub(super) influence: DMatrix<f64>,
    /// For each estimate. Only a two-way variance can be negative.
    pub(super) variances: Vec<f64>,
    /// The same with all parts added.
    pub(super) magnitudes: Vec<f64>,
    /// The root of the largest entry of the meat that was summed in the basis.
    pub scale: f64,
    /// The least 1 - h by which a score was divided.
    pub least_slack: f64,
    /// Its lower triangle.
    pub meat: DMatrix<f64>,
    /// With clusters in two ways, the meat of each.
    pub(super) ways: Vec<DMatrix<f64>>,
    /// Of the meat. The sums of the clusters of one way add up to zero, so it is less than their number.
    pub(super) most_rank: usize,
    /// An orthonormal basis of the directions to which a unit is essential, if there are any.
    pub essential: Option<DMatrix<f64>>,
    /// Whether only the reference can tell if there are more.
    pub is_doubtful: bool,
}

/// The size up to which a sum of scores is only rounding, where a typical score has the size `sigma`.
///
/// The arithmetic may have moved the sum by `error`, and the input's rounding by `input`. The input counts only where
/// the sum is so small that the fast routes hand the fit to the reference, so that all routes agree.
pub(crate) fn rounding_of_scores(sigma: f64, error: f64, input: f64) -> f64 {
    (10.0 * error.max(SCORE_ROUNDING * sigma)).max(input.min(1e-7 * sigma))
}

impl Variances {
    /// Whether some unit could be essential. All sums of scores are zero in such a direction, so the meat is singular.
    pub(super) fn may_have_essential(&self) -> bool {
        let is_singular = |meat: &DMatrix<f64>| {
            let (mut shifted, shift) = (meat.clone(), 100.0 * MIN_RELATIVE_PIVOT * meat.trace());
            (0..meat.nrows()).for_each(|at| shifted[(at, at)] -= shift);
            Cholesky::new(shifted).is_none()
        };
        let meats = if self.ways.is_empty() { std::slice::from_ref(&self.meat) } else { &self.ways };
        self.least_slack < NEAR_ONE || meats.iter().any(is_singular)
    }

    pub fn with(self, essential: &Essential) -> Self {
        Self { essential: essential.basis(self.meat.nrows()), is_doubtful: essential.is_doubtful, ..self }
    }

    /// Hands each estimate's standard error to `write`, or NaN where it does not exist. Tells whether all that exist
    /// have 9 digits, if each sum of scores may be off by `error`.
    ///
    /// A sum up to `rounding` counts as zero, and gives no error. Only a fit's last route may pass more than 0.
    pub fn std_errors(&mut self, error: f64, rounding: f64, mut write: impl FnMut(usize, f64)) -> bool {
        let mut is_accurate = true;
        for (at, influence) in self.influence.column_iter().enumerate() {
            let (variance, spread) = (self.variances[at], influence.norm());
            // How far the variance moves with the sums of scores.
            let slope = spread * self.magnitudes[at].sqrt();
            let is_rounding = rounding > 0.0 && variance.abs() <= rounding * slope;
            let is_essential = |basis: &DMatrix<f64>| basis.tr_mul(&influence).norm() > NEGLIGIBLE_SHARE * spread;
            let exists = !is_rounding && !self.essential.as_ref().is_some_and(is_essential);
            is_accurate &= !exists || (variance.is_normal() && error * slope <= TOLERANCE * variance.abs());
            write(at, if exists { variance.sqrt() } else { f64::NAN });
        }
        // No hypothesis may use rounding either.
        let floor = if self.essential.is_some() { rounding.max(10.0 * error) } else { rounding };
        self.meat.iter_mut().filter(|entry| entry.abs() <= floor * floor).for_each(|entry| *entry = 0.0);
        is_accurate
    }

    /// The Wald F statistic that the last coordinates of the fitted values, which are given, are zero.
    pub fn wald(&self, tested: &[f64]) -> f64 {
        let first = self.meat.nrows() - tested.len();
        let meat = self.meat.view_range(first.., first..);
        let exists = tested.len() <= self.most_rank && self.essential.is_none();
        let Some(factor) = Cholesky::new(meat.into_owned()).filter(|_| exists) else { return f64::NAN };
        let lower = factor.l_dirty();
        if (0..tested.len()).any(|j| lower[(j, j)].powi(2) < MIN_RELATIVE_PIVOT * meat[(j, j)]) {
            return f64::NAN;
        }
        let mut whitened = DVector::from_column_slice(tested);
        lower.solve_lower_triangular_mut(&mut whitened);
        whitened.norm_squared() / tested.len() as f64
    }
}
