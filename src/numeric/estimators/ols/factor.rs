//! The Cholesky factor of a design's Gram matrix, with a bound on its error.
//!
//! Nothing here branches on a value, so that each lane of a vector can hold another design.

use nalgebra::{DefaultAllocator, Dim, OMatrix, OVector, U1, allocator::Allocator};

use super::MomentSolver;
use crate::{
    base::lanes::Lane,
    numeric::{
        batch::TEXT_EPSILON,
        linalg::{
            cholesky,
            tolerances::{HUGE, MAX_CORRECTABLE_ERROR, RANK_MARGIN, ROUNDOFF, TOLERANCE, surely_negligible_length},
        },
        moments::{ColumnMoments, MomentAccess, Moments},
    },
};

/// A design's constant column, if it has one. That is the intercept or, failing that, the first term that is constant
/// and not zero. The other columns are then centred, and the constant's estimate follows from their means.
#[derive(Clone, Copy)]
pub(super) struct Centring<V> {
    pub intercept: bool,
    /// The term that is the constant, or −1.
    pub constant_term: V,
    pub constant_value: V,
    /// How far rounding in the input may have moved the constant, over its value.
    pub constant_rounding: V,
    /// The sum of the rows' weights.
    pub weight: V,
    /// What multiplies two means to undo the centring of a product: zero with a constant, and `weight` without.
    pub uncentring_weight: V,
}

impl<V: Lane> Centring<V> {
    #[inline(always)]
    pub fn is_centred(&self) -> V::Mask {
        self.uncentring_weight.is_zero()
    }

    /// Whether the constant is one of the terms.
    #[inline(always)]
    pub fn has_constant_term(&self) -> V::Mask {
        self.weight.splat(0.0).at_most(self.constant_term)
    }

    /// The constant's index among one lane's coefficients.
    #[inline(always)]
    pub fn constant_index(&self, lane: usize) -> Option<usize> {
        usize::try_from(if self.intercept { 0 } else { self.constant_term.get(lane) as i32 }).ok()
    }

    /// The error that undoing the centring adds to a column's products: four roundings of the term that it adds.
    #[inline(always)]
    pub fn uncentring_error(&self, mean: V) -> V {
        self.uncentring_weight * (4.0 * ROUNDOFF) * mean * mean
    }
}

impl Centring<f64> {
    /// What is subtracted from each of the moments' columns before the factor applies to it.
    pub fn centres(&self, moments: &Moments) -> Vec<ColumnMoments> {
        moments
            .columns
            .iter()
            .map(|&column| if self.is_centred() { column } else { ColumnMoments::default() })
            .collect()
    }
}

/// All that the fits of one design share. C is its Gram matrix, centred if it has a constant, and without the terms
/// that are left out.
///
/// `D` is a fixed size for a few terms, so that a fit unrolls and allocates nothing.
pub(super) struct Factor<D: Dim, V: Lane = f64>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    pub centring: Centring<V>,
    /// L, with L·Lᵀ = C, in the lower triangle.
    pub lower: OMatrix<V, D, D>,
    /// U, with U·Uᵀ = C⁻¹: upper triangular, and zero for a term that is left out.
    pub inverse_root: OMatrix<V, D, D>,
    pub means: OVector<V, D>,
    /// The error of each column's products, as in [`ColumnMoments`].
    pub product_errors: OVector<V, D>,
    /// How far rounding in the input may have moved each column.
    pub input_rounding: OVector<V, D>,
    /// Each estimate's standard error at σ = 1; zero for a term that is left out.
    pub unit_errors: OVector<V, D>,
    /// The same for the coefficient of a column of ones.
    pub constant_unit_error: V,
    /// Each column's sum of squares, centred only beside an intercept.
    squares: OVector<V, D>,
    pub rows: V,
    pub rank: V,
    pub condition: V,
    /// Of any variance taken from `inverse_root`. It is infinite if the sums may have overflowed, or the rank is unclear.
    pub relative_error: V,
}

impl<D: Dim, V: Lane> Factor<D, V>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    #[inline(always)]
    pub fn of(moments: &impl MomentAccess<V>, solver: &MomentSolver<'_>) -> Self {
        let (size, intercept, weight) =
            (D::from_usize(solver.term_epsilons.len()), solver.batch.intercept, moments.weight());
        let (terms, zero, one) = (size.value(), weight.splat(0.0), weight.splat(1.0));
        let (vector, matrix) = (filled(size, U1, zero), filled(size, size, zero));
        let (mut kept, mut constant_epsilon) = (vector.clone(), zero.splat(if intercept { TEXT_EPSILON } else { 0.0 }));
        let mut factor = Self {
            centring: Centring {
                intercept,
                constant_term: zero - one,
                constant_value: one,
                constant_rounding: zero,
                weight,
                uncentring_weight: if intercept { zero } else { weight },
            },
            lower: matrix.clone(),
            inverse_root: matrix,
            means: vector.clone(),
            product_errors: vector.clone(),
            input_rounding: vector.clone(),
            unit_errors: vector.clone(),
            constant_unit_error: zero,
            squares: vector,
            rows: moments.rows(),
            rank: zero,
            condition: zero,
            relative_error: zero,
        };
        let centring = &mut factor.centring;
        let mut is_usable = zero.splat(1.0 / HUGE).at_most(weight) & weight.below(zero.splat(HUGE));
        for i in 0..terms {
            let (column, epsilon) = (moments.column(i), solver.term_epsilons[i]);
            let (mean, square) = (column.mean(), column.square);
            let uncentred = square + weight * mean * mean;
            let rounding = uncentred.sqrt() * epsilon;
            let is_constant = (square + column.error).at_most(surely_negligible_length(rounding).squared());
            is_usable = is_usable & square.below(zero.splat(HUGE));
            if !intercept {
                let is_first_constant = is_constant & !mean.is_zero() & !centring.has_constant_term();
                is_usable = is_usable & (!is_first_constant | column.error.is_zero());
                centring.constant_term = V::select(is_first_constant, zero.splat(i as f64), centring.constant_term);
                centring.constant_value = V::select(is_first_constant, mean, centring.constant_value);
                centring.uncentring_weight = centring.uncentring_weight.only(!is_first_constant);
                constant_epsilon = V::select(is_first_constant, zero.splat(epsilon), constant_epsilon);
            }
            (factor.means[i], factor.product_errors[i], factor.input_rounding[i]) = (mean, column.error, rounding);
            (factor.squares[i], factor.lower[(i, i)]) = (if intercept { square } else { uncentred }, square);
            kept[i] = one.only(!is_constant);
            factor.rank = factor.rank + kept[i];
        }
        factor.rank = factor.rank + one.only(centring.is_centred());
        centring.constant_rounding = constant_epsilon * weight.sqrt();
        let centring = *centring;

        // The moments are centred. Without a constant, the Gram matrix gets the products of the means back.
        for j in 0..terms {
            let (sum, is_kept) = (centring.uncentring_weight * factor.means[j], !kept[j].is_zero());
            factor.product_errors[j] = factor.product_errors[j] + centring.uncentring_error(factor.means[j]);
            factor.lower[(j, j)] = V::select(is_kept, factor.lower[(j, j)] + sum * factor.means[j], one);
            for i in 0..j {
                factor.lower[(j, i)] = (kept[i] * (moments.product(i, j) + sum * factor.means[i])).only(is_kept);
            }
        }
        // Cholesky's rounding does not depend on the columns' units, so they need no scaling.
        cholesky::factorise(factor.lower.as_mut_slice(), factor.inverse_root.as_mut_slice(), terms, |j| kept[j]);
        factor.find_unit_errors();

        // The rank rule can drop a term only if Σ r(xⱼ)·√C⁻¹ⱼⱼ ≥ 1/RANK_MARGIN. From half of that on, the reference decides.
        let mut magnified = zero;
        for i in 0..terms {
            let rounding = factor.input_rounding[i] + centring.constant_rounding * factor.means[i].abs();
            magnified = magnified + rounding * factor.unit_errors[i];
        }
        is_usable = is_usable & magnified.below(zero.splat(0.5 / RANK_MARGIN));
        factor.relative_error = V::select(is_usable, factor.magnify(&factor.product_errors), zero.splat(f64::INFINITY));
        factor
    }

    /// Derives the unit errors and the condition number from `inverse_root`.
    #[inline(always)]
    pub fn find_unit_errors(&mut self) {
        let weight = self.centring.weight;
        let (terms, zero, one) = (self.means.len(), weight.splat(0.0), weight.splat(1.0));
        let mut constant_variance = one / weight;
        self.unit_errors.as_mut_slice().fill(zero);
        for j in 0..terms {
            let column = &self.inverse_root.as_slice()[j * terms..][..=j];
            for (variance, entry) in self.unit_errors.as_mut_slice().iter_mut().zip(column) {
                *variance = *variance + entry.squared();
            }
            constant_variance = constant_variance + dot(zero, column, self.means.as_slice()).squared();
        }
        // The condition number is estimated as √(1 + Σ (VIFⱼ − 1)). Each variance inflation factor is at least 1, and
        // their sum is within a factor of p of the reciprocal of the correlation matrix's least eigenvalue.
        let excess = constant_variance * weight - one;
        let mut inflation = one + excess.only(zero.below(excess) & self.centring.has_constant_term());
        for i in 0..terms {
            let excess = self.unit_errors[i] * self.squares[i] - one;
            inflation = inflation + excess.only(zero.below(excess));
            self.unit_errors[i] = self.unit_errors[i].sqrt();
        }
        (self.condition, self.constant_unit_error) = (inflation.sqrt(), constant_variance.sqrt());
    }

    /// Σ eⱼ·C⁻¹ⱼⱼ: the relative error of a variance, if Cᵢⱼ is off by √(eᵢ·eⱼ). The entries' errors are taken as
    /// independent. Their worst case is p times as large, and no wide fit would pass it.
    #[inline(always)]
    pub fn magnify(&self, errors: &OVector<V, D>) -> V {
        weighted_squares(self.rows.splat(0.0), errors.as_slice(), self.unit_errors.as_slice())
    }

    /// Whether the standard errors taken from this factor have 9 digits.
    #[inline(always)]
    pub fn is_accurate(&self) -> V::Mask {
        self.relative_error.at_most(self.rows.splat(TOLERANCE))
    }

    /// U·`coordinates`.
    #[inline(always)]
    pub fn unwhiten(&self, coordinates: &OVector<V, D>) -> OVector<V, D> {
        let mut product = coordinates.clone();
        cholesky::unwhiten(self.inverse_root.as_slice(), product.as_mut_slice());
        product
    }
}

impl<D: Dim> Factor<D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    /// The factor, unless it is too inaccurate even for CholeskyQR2 to correct.
    #[inline(always)]
    pub fn correctable(moments: &Moments, solver: &MomentSolver<'_>) -> Option<Self> {
        let factor = Self::of(moments, solver);
        if factor.relative_error < MAX_CORRECTABLE_ERROR { Some(factor) } else { None }
    }
}

#[inline(always)]
pub(super) fn filled<V: Lane, R: Dim, C: Dim>(rows: R, columns: C, value: V) -> OMatrix<V, R, C>
where
    DefaultAllocator: Allocator<R, C>,
{
    OMatrix::from_element_generic(rows, columns, value)
}

#[inline(always)]
pub(super) fn dot<V: Lane>(mut sum: V, left: &[V], right: &[V]) -> V {
    for (&left, &right) in left.iter().zip(right) {
        sum = sum + left * right;
    }
    sum
}

#[inline(always)]
pub(super) fn weighted_squares<V: Lane>(mut sum: V, weights: &[V], values: &[V]) -> V {
    for (&weight, &value) in weights.iter().zip(values) {
        sum = sum + value * weight * value;
    }
    sum
}
