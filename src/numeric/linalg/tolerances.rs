//! The limits against which fits compare their rounding errors.
//!
//! The notation is that of Higham (2002), Accuracy and Stability of Numerical Algorithms.

/// The unit roundoff u of f64: fl(a ∘ b) = (a ∘ b)(1 + δ) with |δ| ≤ u = 2⁻⁵³ (Higham 2002, section 2.2).
pub(crate) const ROUNDOFF: f64 = f64::EPSILON / 2.0;

/// The promise of 9 digits: |computed − exact| ≤ `PROMISED_ERROR`·max(|exact|, its standard error).
pub(crate) const PROMISED_ERROR: f64 = 1e-9;

/// A fast route keeps an estimate whose relative error bound is at most this. The bounds are of first order, so a
/// factor of 4 is held in reserve.
pub(crate) const TOLERANCE: f64 = PROMISED_ERROR / 4.0;

/// The same for a variance. A standard error has half its relative error: √(1 + δ) ≈ 1 + δ/2.
pub(crate) const VARIANCE_TOLERANCE: f64 = 7.5e-10;

/// The largest relative error δ of an inverse that a second pass over the rows can correct. The design that it
/// whitens has a Gram matrix with a condition number of at most (1 + δ)/(1 − δ) (CholeskyQR2: Yamamoto et al. 2015).
pub(crate) const MAX_CORRECTABLE_ERROR: f64 = 0.01;

/// The condition number κ above which a fit is reported as ill-conditioned. Rounding the input alone moves the
/// estimates by about κ·u (Higham 2002, theorem 20.1), which here is a tenth of the promised error.
pub(crate) const MAX_CONDITION: f64 = 1e6;

/// Rounding the target moves an estimate by up to 8u·s, where s is its sensitivity ‖y‖·√(XᵀX)⁻¹ⱼⱼ. So its error is
/// measured against no less than this fraction f of s, for which `PROMISED_ERROR`·f·s = 8u·s.
pub(crate) const MIN_SENSITIVITY_FRACTION: f64 = 8.0 * ROUNDOFF / PROMISED_ERROR;

/// The relative rounding error of the scores in a sandwich, which are formed and summed in f64: about 9u.
pub(crate) const SCORE_ROUNDING: f64 = 1e-15;

/// A covariance matrix C is singular for a Wald test if a pivot of its Cholesky factor has Lⱼⱼ² < this·Cⱼⱼ. The pivot's
/// own rounding error is a few u·Cⱼⱼ (Higham 2002, theorem 10.3), so it would have under four digits.
pub(crate) const MIN_RELATIVE_PIVOT: f64 = 1e-12;

/// A component of a vector below this fraction of its length is rounding: its square is under `MIN_RELATIVE_PIVOT`.
pub(crate) const NEGLIGIBLE_FRACTION: f64 = 1e-6;

/// The rank rule: a column a is collinear with the columns xⱼ, or a target is fitted perfectly, if
/// ‖a − Σ bⱼxⱼ‖ ≤ `RANK_MARGIN`·(r(a) + Σ |bⱼ|·r(xⱼ)), where r is how far rounding of the input may have moved a column.
pub(crate) const RANK_MARGIN: f64 = 4.0;

/// The length below which a residual counts as zero, given the bracket on the right of the rank rule.
#[inline(always)]
pub(crate) fn negligible_length<V: std::ops::Mul<f64, Output = V>>(input_rounding: V) -> V {
    input_rounding * RANK_MARGIN
}

/// Half of [`negligible_length`]. A fast route drops a column only below this, where the reference surely would too.
#[inline(always)]
pub(crate) fn surely_negligible_length<V: std::ops::Mul<f64, Output = V>>(input_rounding: V) -> V {
    input_rounding * (RANK_MARGIN / 2.0)
}

/// Whether the rank rule surely keeps every column. It can drop one only if Σ r(xⱼ)·√(XᵀX)⁻¹ⱼⱼ ≥ 1/`RANK_MARGIN`.
/// `magnified_rounding` is an estimate of that sum, which may be a factor of 4 too low.
#[inline(always)]
pub(crate) fn is_surely_full_rank(magnified_rounding: f64) -> bool {
    magnified_rounding < 0.25 / RANK_MARGIN
}

/// The error of a Gram matrix of so many `terms`, relative to its diagonal, if each running sum has so many
/// `additions`.
///
/// The worst case is `additions`·u (Higham 2002, section 3.1). A sum of one repeated value, which is the worst that
/// data bring about, is off by a quarter of that. The rest covers the shift, the centring and the factorisation.
#[inline(always)]
pub(crate) fn summation_error(additions: usize, terms: usize) -> f64 {
    ROUNDOFF * f64::from((6 + additions / 4 + terms / 32) as u32)
}

/// The overflow guard: the m with m^`degree` ≤ 2¹⁰⁰⁰. A product of `degree` factors between 1/m and m is a normal
/// f64, with a factor of 2²² to spare for sums.
pub(crate) const fn max_magnitude(degree: u64) -> f64 {
    f64::from_bits((1023 + 1000 / degree) << 52)
}

/// Whether a product of `degree` factors of this positive size stays within the range of f64.
#[inline(always)]
pub(crate) fn is_safe_factor(size: f64, degree: u64) -> bool {
    (1.0 / max_magnitude(degree)..max_magnitude(degree)).contains(&size)
}

/// The guard for sums of squares and of weights, of which a solve multiplies two.
pub(crate) const HUGE: f64 = max_magnitude(2);

/// Below this, a sum of squares may have lost digits to underflow, and its reciprocal is above [`HUGE`].
pub(crate) const TINY: f64 = 1.0 / HUGE;
