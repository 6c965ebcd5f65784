//! The tests of whether a figure has the promised 9 digits, given a bound on its error.
//!
//! Each works on one fit or on a fit in each SIMD lane, and fails on NaN. `Outcome::verify_accuracy` acts on the result.

use super::tolerances::{TOLERANCE, VARIANCE_TOLERANCE, negligible_length};
use crate::base::lanes::Lane;

/// `error_bound` ≤ `TOLERANCE`·max(|`estimate`|, `std_error`), and the estimate is finite. A standard error of NaN is ignored.
#[inline(always)]
pub(crate) fn is_accurate_estimate<V: Lane>(error_bound: V, estimate: V, std_error: V) -> V::Mask {
    let (size, needed) = (estimate.abs(), error_bound * (1.0 / TOLERANCE));
    (needed.at_most(size) | needed.at_most(std_error)) & size.below(size.splat(f64::INFINITY))
}

/// `error_bound` ≤ `TOLERANCE`·`length`, for a positive figure that is reported as it is, such as a standard error.
#[inline(always)]
pub(crate) fn is_accurate_length<V: Lane>(error_bound: V, length: V) -> V::Mask {
    error_bound.at_most(length * TOLERANCE)
}

/// `error_bound` ≤ `VARIANCE_TOLERANCE`·`variance`, for a variance or a sum of squares, whose root is reported.
#[inline(always)]
pub(crate) fn is_accurate_variance<V: Lane>(error_bound: V, variance: V) -> V::Mask {
    error_bound.at_most(variance * VARIANCE_TOLERANCE)
}

/// `rss` + `rss_error` ≤ 0.8·L², where L is the length of the residuals that `input_rounding` could leave by the rank rule.
///
/// The reference calls a fit perfect up to L². Between this test and [`is_surely_imperfect_fit`] only it can decide.
#[inline(always)]
pub(crate) fn is_surely_perfect_fit<V: Lane>(rss: V, rss_error: V, input_rounding: V) -> V::Mask {
    (rss + rss_error).at_most(negligible_length(input_rounding).squared() * 0.8)
}

/// `rss` > 1.2·L², with L as in [`is_surely_perfect_fit`]. `rss` must have passed [`is_accurate_variance`].
#[inline(always)]
pub(crate) fn is_surely_imperfect_fit<V: Lane>(rss: V, input_rounding: V) -> V::Mask {
    (negligible_length(input_rounding).squared() * 1.2).below(rss)
}
