//! Products of a band of rows with a vector, on either side, four columns at a time.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

/// Some rows of a matrix that is stored by column.
#[derive(Clone)]
pub(super) struct Band<'a> {
    pub columns: &'a [f64],
    pub stride: usize,
    pub rows: Range<usize>,
}

impl Band<'_> {
    /// Adds each column's product with `values` to its sum.
    pub fn project(&self, values: &[f64], sums: &mut [f64]) {
        Arch::new().dispatch(Project(self, values, sums));
    }

    /// Writes the sum of the columns times their factors.
    pub fn combine(&self, factors: &[f64], out: &mut [f64]) {
        Arch::new().dispatch(Combine(self, factors, out));
    }

    /// Up to four columns from `first`, of which the last fills any places that are left.
    #[inline(always)]
    fn four<S: Simd>(&self, first: usize, count: usize) -> [(&[S::f64s], &[f64]); 4] {
        let column =
            |at: usize| S::as_simd_f64s(&self.columns[(first + at.min(count - 1)) * self.stride..][self.rows.clone()]);
        [column(0), column(1), column(2), column(3)]
    }
}

struct Project<'a>(&'a Band<'a>, &'a [f64], &'a mut [f64]);

impl WithSimd for Project<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (Self(band, values, sums), zero) = (self, simd.splat_f64s(0.0));
        let (values, rest) = S::as_simd_f64s(values);
        for (index, sums) in sums.chunks_mut(4).enumerate() {
            let (columns @ [(a, _), (b, _), (c, _), (d, _)], mut totals) =
                (band.four::<S>(4 * index, sums.len()), [zero; 4]);
            for ((((&value, &a), &b), &c), &d) in values.iter().zip(a).zip(b).zip(c).zip(d) {
                for (total, own) in totals.iter_mut().zip([a, b, c, d]) {
                    *total = simd.mul_add_e_f64s(own, value, *total);
                }
            }
            for ((sum, total), (_, own)) in sums.iter_mut().zip(totals).zip(columns) {
                *sum += simd.reduce_sum_f64s(total);
                for (own, value) in own.iter().zip(rest) {
                    *sum += own * value;
                }
            }
        }
    }
}

struct Combine<'a>(&'a Band<'a>, &'a [f64], &'a mut [f64]);

impl WithSimd for Combine<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(band, factors, out) = self;
        out.fill(0.0);
        let (out, rest) = S::as_mut_simd_f64s(out);
        for (index, factors) in factors.chunks(4).enumerate() {
            let (columns @ [(a, _), (b, _), (c, _), (d, _)], mut wide) =
                (band.four::<S>(4 * index, factors.len()), [simd.splat_f64s(0.0); 4]);
            for ((wide, &factor), (_, own)) in wide.iter_mut().zip(factors).zip(columns) {
                *wide = simd.splat_f64s(factor);
                for (out, own) in rest.iter_mut().zip(own) {
                    *out += factor * own;
                }
            }
            for ((((out, &a), &b), &c), &d) in out.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                for (factor, own) in wide.into_iter().zip([a, b, c, d]) {
                    *out = simd.mul_add_e_f64s(own, factor, *out);
                }
            }
        }
    }
}
