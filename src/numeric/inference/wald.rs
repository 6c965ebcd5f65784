//! Wald's test that some estimates b with the covariance C are all zero: F = bᵀC⁻¹b / q, for q estimates.

use nalgebra::DMatrix;

use crate::{
    base::lanes::Lane,
    numeric::linalg::{cholesky, tolerances::MIN_RELATIVE_PIVOT},
};

/// F has a relative error of about u·max Cᵢⱼ / min Lⱼⱼ², so it has 9 digits if min Lⱼⱼ² ≥ this·max Cᵢⱼ. That holds a factor
/// of 90 in reserve, since the least pivot can exceed the least eigenvalue of C.
pub(crate) const MIN_ACCURATE_PIVOT: f64 = 1e-5;

pub(crate) struct WaldTest<V = f64> {
    /// F, or NaN if C is singular.
    pub statistic: V,
    /// The least Lⱼⱼ² of the Cholesky factor of C, or NaN if C is singular.
    pub min_pivot: V,
}

impl WaldTest {
    /// Reads only the lower triangle of `covariance`.
    pub fn of(mut covariance: DMatrix<f64>, estimates: &[f64]) -> Self {
        let mut scratch = vec![0.0; covariance.len() + estimates.len()];
        Self::in_place(covariance.as_mut_slice(), &mut estimates.to_vec(), estimates.len(), |_| 1.0, &mut scratch, 1.0)
    }
}

impl<V: Lane> WaldTest<V> {
    /// Tests the first `tested` of the `estimates`. The others count only towards `min_pivot`.
    ///
    /// `covariance` and `kept` are as in [`cholesky::factorise`]. The inputs are overwritten, and `scratch` must be as
    /// long as both together. `one` is 1 in every lane.
    #[inline(always)]
    pub fn in_place(
        covariance: &mut [V],
        estimates: &mut [V],
        tested: usize,
        kept: impl Fn(usize) -> V,
        scratch: &mut [V],
        one: V,
    ) -> Self {
        let (size, zero, nan) = (estimates.len(), one.splat(0.0), one.splat(f64::NAN));
        let (variances, inverse_root) = scratch[..size * (size + 1)].split_at_mut(size);
        for j in 0..size {
            variances[j] = covariance[j * (size + 1)];
        }
        cholesky::factorise(covariance, inverse_root, size, &kept);
        cholesky::substitute(covariance, inverse_root, estimates);
        let (mut chi_square, mut count, mut min_pivot, mut is_regular) =
            (zero, zero, one.splat(f64::INFINITY), zero.is_zero());
        for j in 0..size {
            let pivot = covariance[j * (size + 1)].squared();
            is_regular = is_regular & (variances[j] * MIN_RELATIVE_PIVOT).below(pivot);
            min_pivot = V::select(pivot.below(min_pivot) & !kept(j).is_zero(), pivot, min_pivot);
            if j < tested {
                (chi_square, count) = (chi_square + estimates[j].squared(), count + kept(j));
            }
        }
        Self {
            statistic: V::select(is_regular, chi_square / count, nan),
            min_pivot: V::select(is_regular, min_pivot, nan),
        }
    }
}
