//! The weights that define a projection's inner product.

use std::ops::Range;

use crate::numeric::{batch::segments, linalg::double_double::Real};

#[derive(Clone)]
pub(crate) struct RowWeights {
    /// Divided by the square of `root_unit`; empty if all are 1.
    pub values: Vec<f64>,
    pub root_unit: f64,
    pub rows: usize,
    pub total: f64,
}

impl RowWeights {
    /// `values` is empty if all `rows` have the weight 1.
    pub fn new(mut values: Vec<f64>, rows: usize) -> Self {
        let root_unit = normalise(&mut values).sqrt();
        Self { total: if values.is_empty() { rows as f64 } else { values.iter().sum() }, values, root_unit, rows }
    }

    #[inline(always)]
    pub fn at(&self, row: usize) -> f64 {
        self.values.get(row).copied().unwrap_or(1.0)
    }

    /// Σ w·left·right.
    pub fn product(&self, left: &[f64], right: &[f64]) -> f64 {
        let mut weighted = Vec::new();
        let of_rows = |rows: Range<usize>| {
            let Some(weights) = self.values.get(rows.clone()) else {
                return f64::dot(&left[rows.clone()], &right[rows]);
            };
            weighted.clear();
            weighted.extend(left[rows.clone()].iter().zip(weights).map(|(value, weight)| value * weight));
            f64::dot(&weighted, &right[rows])
        };
        segments(0..left.len(), 1024).map(of_rows).sum()
    }

    /// √(Σ w·value²).
    pub fn length(&self, values: &[f64]) -> f64 {
        self.product(values, values).sqrt()
    }
}

/// Divides the values by a power of four that brings the largest near 1, and returns that unit. It is 1 if their
/// squares are far from overflow and underflow as they are.
pub(super) fn normalise(values: &mut [f64]) -> f64 {
    let exponent = values.iter().fold(0, |largest, value| largest.max((value.to_bits() >> 52) as i32 & 0x7ff)) - 1023;
    if exponent.abs() < 64 || values.iter().all(|value| *value == 0.0) {
        return 1.0;
    }
    let unit = libm::ldexp(1.0, exponent.max(-1022) & !1);
    values.iter_mut().for_each(|value| *value /= unit);
    unit
}
