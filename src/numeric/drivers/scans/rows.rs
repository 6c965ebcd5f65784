//! Prepares a column: shifts it, weights it, and finds its gaps.

use super::panel::{ColumnPanel, rewrite};
use crate::{
    base::vectors::vectorised,
    numeric::{
        linalg::tolerances::{is_safe_factor, max_magnitude},
        moments::median,
    },
};

/// A pair's fit multiplies up to so many lengths. Columns that could then overflow are left to the plain fit, which
/// scales them.
const DEGREE: u64 = 6;

/// The rows of a group that some fits can use.
pub(super) struct ScanRows {
    /// One column: each row's √weight over the largest, and zero where it is left out.
    roots: ColumnPanel,
    /// How many there are, usable or not.
    pub all: usize,
    pub usable: usize,
    /// The length of `roots`.
    pub root_weight: f64,
    /// Whether every root is 1.
    is_even: bool,
}

/// What is known of a shifted and weighted column.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ColumnNorms {
    /// The sum of its squares as it is now.
    pub square: f64,
    /// Its length before anything was projected out: zero if it is all zeros, and NaN if it is out of range.
    pub length: f64,
    /// How far rounding in the input may have moved it.
    pub rounding: f64,
}

impl ScanRows {
    /// `weights` are zero where a row is left out, and not negative.
    pub fn new(weights: &[f64]) -> Self {
        let (mut roots, largest) =
            (ColumnPanel::new(weights.len(), 1), weights.iter().copied().fold(0.0, f64::max).sqrt());
        let usable = weights.iter().filter(|weight| **weight > 0.0).count();
        for (root, weight) in roots.column_mut(0).iter_mut().zip(weights).filter(|(_, weight)| **weight > 0.0) {
            *root = (weight.sqrt() / largest).max(f64::MIN_POSITIVE);
        }
        let is_even = roots.column(0)[..weights.len()].iter().all(|root| *root == 1.0);
        let root_weight = roots.column(0).iter().map(|root| root * root).sum::<f64>().sqrt();
        Self { roots, all: weights.len(), usable, root_weight, is_even }
    }

    pub fn roots(&self) -> &[f64] {
        self.roots.column(0)
    }

    /// The median of three of a column's usable values. Subtracting it leaves whole numbers exact.
    pub fn shift(&self, values: &[f64]) -> f64 {
        let (values, roots) = (&values[..self.all], self.roots());
        let [a, b, c] = [1, 3, 5].map(|sixth| {
            let mut rows = (self.all * sixth / 6..self.all).chain(0..self.all);
            rows.find(|&row| roots[row] > 0.0 && values[row].is_finite()).map_or(0.0, |row| values[row])
        });
        median(a, b, c)
    }

    /// Turns a padded column into √weight·(value − shift), times a multiplier if `scales` has those products.
    /// It is zero in its gaps, whose rows are added to `gaps`. `epsilon` is the input's relative rounding.
    pub fn prepare(
        &self,
        values: &mut [f64],
        shift: f64,
        scales: Option<&[f64]>,
        epsilon: f64,
        gaps: &mut Vec<u32>,
    ) -> ColumnNorms {
        let roots = self.roots();
        values[self.all..].fill(shift);
        let square = vectorised(
            #[inline(always)]
            || {
                let square = match scales {
                    None if self.is_even => rewrite(values, roots, |value, _| value - shift),
                    _ => rewrite(values, scales.unwrap_or(roots), |value, scale| (value - shift) * scale),
                };
                if square.is_finite() {
                    return square;
                }
                for (start, run) in (0..).step_by(64).zip(values.chunks_mut(64)) {
                    let mut missing = 0_u64;
                    for (at, value) in run.iter().enumerate() {
                        missing |= u64::from(!value.is_finite()) << at;
                    }
                    while missing != 0 {
                        let at = missing.trailing_zeros() as usize;
                        gaps.extend((roots[start + at] > 0.0).then_some((start + at) as u32));
                        (run[at], missing) = (0.0, missing & (missing - 1));
                    }
                }
                rewrite(values, roots, |value, _| value)
            },
        );
        let is_accurate = is_safe_factor(square.sqrt(), DEGREE) || values.iter().all(|value| *value == 0.0);
        let length = if is_accurate && shift.abs() < max_magnitude(DEGREE) { square.sqrt() } else { f64::NAN };
        ColumnNorms { square, length, rounding: epsilon * (length + shift.abs() * self.root_weight) }
    }
}
