//! The Cholesky factor L of a Gram matrix C = L·Lᵀ, and its inverse root U = L⁻ᵀ, for which U·Uᵀ = C⁻¹.
//!
//! All matrices are square and stored by column. A wide matrix is factorised by nalgebra. nalgebra cannot hold a fit in
//! each SIMD lane, so the lanes have a body of their own, which with one lane also serves narrow matrices.

use std::hint::black_box;

use nalgebra::{Cholesky, DMatrix, DMatrixViewMut};
use pulp::{Arch, Simd, WithSimd};

use super::products::{ColumnView, add_combination};
use crate::base::lanes::{Lane, Vector};

/// From this many terms on, nalgebra's blocks are clearly the faster. On an AMD Zen 5 core they take 2.5 times as long as
/// the lanes' body at 31 terms, about as long at 127, and half as long at 255.
const MIN_BLOCKED_TERMS: usize = 160;

/// The columns in one of those blocks.
const BLOCK: usize = 16;

/// Replaces the lower triangle of C with L, and writes U. A matrix that is not positive definite leaves NaN or infinity
/// from its first bad pivot on.
///
/// `kept` gives 1 for a term, or 0 to leave it out. Its row and column in C must then be those of the identity, and
/// they are zero in U.
#[inline(always)]
pub(crate) fn factorise<V: Lane>(lower: &mut [V], inverse_root: &mut [V], terms: usize, kept: impl Fn(usize) -> V) {
    let Some(first) = lower.first() else { return };
    inverse_root.fill(first.splat(0.0));
    if terms >= MIN_BLOCKED_TERMS
        && let (Some(lower), Some(inverse_root)) = (V::as_scalars(lower), V::as_scalars(inverse_root))
    {
        factorise_in_blocks(lower, inverse_root, terms);
        return (0..terms).for_each(|j| inverse_root[j * (terms + 1)] *= kept(j).get(0));
    }
    // The left-looking algorithm (Golub and Van Loan 2013, section 4.2.5). The same column operations turn the identity
    // into U. They skip its known zeros, which are two thirds of a general solve's work.
    for j in 0..terms {
        let (earlier_lower, lower_column) = lower.split_at_mut(j * terms);
        let (earlier_root, root_column) = inverse_root.split_at_mut(j * terms);
        let lower_column = &mut lower_column[j..terms];
        for four in 0..j / 4 {
            let (i, earlier) = (4 * four, &earlier_lower[4 * four * terms + j..]);
            let factors = [earlier[0], earlier[terms], earlier[2 * terms], earlier[3 * terms]];
            subtract_four(lower_column, factors, earlier, terms);
            subtract_four(&mut root_column[..i + 4], factors, &earlier_root[i * terms..], terms);
        }
        for i in j - j % 4..j {
            let factor = earlier_lower[i * terms + j] * -1.0;
            add_multiple(lower_column, factor, &earlier_lower[i * terms + j..]);
            add_multiple(&mut root_column[..=i], factor, &earlier_root[i * terms..]);
        }
        lower_column[0] = lower_column[0].sqrt();
        let reciprocal = kept(j) / lower_column[0];
        root_column[j] = reciprocal;
        for value in &mut lower_column[1..] {
            *value = *value * reciprocal;
        }
        for value in &mut root_column[..j] {
            *value = *value * reciprocal;
        }
    }
}

/// The left-looking algorithm on blocks of columns, as in LAPACK's `dpotrf` and `dtrtri`. `inverse_root` starts as zeros.
#[inline(never)]
fn factorise_in_blocks(lower: &mut [f64], inverse_root: &mut [f64], terms: usize) {
    let mut root = DMatrixViewMut::from_slice(inverse_root, terms, terms);
    for start in (0..terms).step_by(BLOCK) {
        let (width, end) = (BLOCK.min(terms - start), terms.min(start + BLOCK));
        let mut matrix = DMatrixViewMut::from_slice(lower, terms, terms);
        let block_rows = matrix.view((start, 0), (width, start)).transpose();
        let (earlier, mut block) = matrix.columns_range_pair_mut(..start, start..end);
        block.rows_range_mut(start..).gemm(-1.0, &earlier.rows_range(start..), &block_rows, 1.0);
        let diagonal = Cholesky::new_unchecked(block.rows(start, width).into_owned()).unpack();
        block.rows_mut(start, width).copy_from(&diagonal);

        // The rows below come by substitution, which is backward stable where a product with the inverse is not.
        for j in 0..width {
            let (solved, column) = lower[start * terms..].split_at_mut(j * terms);
            let (solved, column) = (ColumnView::contiguous(solved, terms, j), &mut column[end..terms]);
            add_combination(
                column,
                -1.0,
                solved.on_rows(end..terms),
                diagonal.view((j, 0), (1, j)).transpose().as_slice(),
            );
            let reciprocal = 1.0 / diagonal[(j, j)];
            column.iter_mut().for_each(|value| *value *= reciprocal);
        }

        // U₂₂ = L₂₂⁻ᵀ and U₁₂ = −U₁₁·L₂₁ᵀ·U₂₂. Both skip most of the zeros in their triangles.
        let mut diagonal_root = DMatrix::identity(width, width);
        for j in 0..width {
            let mut column = diagonal_root.view_range_mut(j.., j);
            diagonal.view_range(j.., j..).solve_lower_triangular_unchecked_mut(&mut column);
        }
        diagonal_root.transpose_mut();
        let mut product = DMatrix::zeros(start, width);
        for first in (0..start).step_by(8 * BLOCK) {
            let band = first..start.min(first + 8 * BLOCK);
            let root_band = root.view_range(band.clone(), first..start);
            product.rows_range_mut(band).gemm(1.0, &root_band, &block_rows.rows_range(first..), 0.0);
        }
        root.view_range_mut(..start, start..end).gemm(-1.0, &product, &diagonal_root, 0.0);
        root.view_range_mut(start..end, start..end).copy_from(&diagonal_root);
    }
}

/// Subtracts multiples of four columns at once, so that `sum` is read and written a quarter as often.
#[inline(always)]
fn subtract_four<V: Lane>(sum: &mut [V], factors: [V; 4], columns: &[V], stride: usize) {
    let length = sum.len();
    let (a, b) = (&columns[..length], &columns[stride..][..length]);
    let (c, d) = (&columns[2 * stride..][..length], &columns[3 * stride..][..length]);
    for row in 0..length {
        sum[row] =
            sum[row] - ((factors[0] * a[row] + factors[1] * b[row]) + (factors[2] * c[row] + factors[3] * d[row]));
    }
}

/// Replaces `values` with L⁻¹·`values`. Forward substitution is backward stable, which [`whiten`] is not.
#[inline(always)]
pub(crate) fn substitute<V: Lane>(lower: &[V], inverse_root: &[V], values: &mut [V]) {
    let terms = values.len();
    for j in 0..terms {
        let value = values[j] * inverse_root[j * (terms + 1)];
        values[j] = value;
        add_multiple(&mut values[j + 1..], value * -1.0, &lower[j * terms + j + 1..]);
    }
}

/// Replaces `values` with Uᵀ·`values`: from the products Xᵀy to the coordinates of y in the orthonormal basis X·U.
#[inline(always)]
pub(crate) fn whiten<V: Lane>(inverse_root: &[V], values: &mut [V]) {
    let terms = values.len();
    for j in (0..terms).rev() {
        let column = &inverse_root[j * terms..][..=j];
        let mut sum = column[j] * values[j];
        for i in 0..j {
            sum = sum + column[i] * values[i];
        }
        values[j] = sum;
    }
}

/// Replaces `values` with U·`values`: from coordinates in the basis X·U to coefficients of X.
#[inline(always)]
pub(crate) fn unwhiten<V: Lane>(inverse_root: &[V], values: &mut [V]) {
    let terms = values.len();
    for j in 0..terms {
        // Starting from +0 keeps a coefficient of zero from being −0.
        let value = values[j];
        values[j] = value.splat(0.0);
        add_multiple(&mut values[..=j], value, &inverse_root[j * terms..]);
    }
}

/// For benchmarks beside nalgebra: finds L and U of `gram` so many times, in every lane, and returns the number of lanes.
pub fn factorise_in_lanes(gram: &[f64], repeats: usize) -> usize {
    struct Repeated<'a>(&'a [f64], usize);
    impl WithSimd for Repeated<'_> {
        type Output = usize;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> usize {
            let (Self(gram, repeats), one) = (self, Vector::from_fn(simd, |_| 1.0));
            let matrix = Vec::from_iter(gram.iter().map(|&entry| one.splat(entry)));
            let (mut lower, mut inverse_root) = (matrix.clone(), matrix.clone());
            for _ in 0..repeats {
                lower.copy_from_slice(black_box(&matrix));
                factorise(&mut lower, &mut inverse_root, gram.len().isqrt(), |_| one);
                black_box(&inverse_root);
            }
            S::F64_LANES
        }
    }
    Arch::new().dispatch(Repeated(gram, repeats))
}

#[inline(always)]
fn add_multiple<V: Lane>(sum: &mut [V], factor: V, values: &[V]) {
    for (sum, &value) in sum.iter_mut().zip(values) {
        *sum = *sum + factor * value;
    }
}
