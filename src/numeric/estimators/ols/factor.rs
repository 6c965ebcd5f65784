//! Step 1: the Cholesky factor of a design's moments, and what it can tell about its own error.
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
        moments::{ColumnMoments, Moments, Summed},
    },
};

/// What takes up a design's mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Level {
    /// Nothing: the columns are not centred.
    None,
    Intercept,
    /// The caller's own constant column, which is solved for as if it were an intercept.
    Term(usize),
}

/// All that the fits of one design share. C is its Gram matrix, centred unless the level is
/// [`Level::None`], without the terms that are left out.
///
/// `D` is a fixed size for a few terms, so that a fit unrolls and allocates nothing.
pub(crate) struct Factor<D: Dim, V: Lane = f64>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    pub intercept: bool,
    /// The term that is the level, or -1, and its value.
    pub level_term: V,
    pub level_value: V,
    /// The weight with which means enter the products: zero where those stay centred.
    pub pull: V,
    /// L, with L·Lᵀ = C, in the lower triangle.
    lower: OMatrix<V, D, D>,
    /// U, with U·Uᵀ = C⁻¹: upper triangular, and zero for a term that is left out.
    pub inverse: OMatrix<V, D, D>,
    pub mean: OVector<V, D>,
    /// The error of each column's products, as in [`Moments`].
    pub error: OVector<V, D>,
    /// How far rounding in the input may have moved each column.
    pub rounding: OVector<V, D>,
    /// The same for a column of ones.
    pub level_rounding: V,
    /// Each estimate's standard error over sigma; zero for a term that is left out.
    pub spread: OVector<V, D>,
    pub level_spread: V,
    /// Each column's sum of squares, as the condition number counts it.
    squares: OVector<V, D>,
    pub rows: V,
    pub weight: V,
    pub rank: V,
    pub condition: V,
    /// The relative error of any variance taken from `inverse`; infinite where a Gram matrix cannot
    /// answer, because its range or its rank is in doubt.
    pub doubt: V,
}

impl<D: Dim, V: Lane> Factor<D, V>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    #[inline(always)]
    pub fn of(moments: &impl Summed<V>, solver: &MomentSolver<'_>) -> Self {
        let (size, intercept, weight) =
            (D::from_usize(solver.term_epsilons.len()), solver.batch.intercept, moments.weight());
        let (terms, zero, one) = (size.value(), weight.splat(0.0), weight.splat(1.0));
        let (vector, matrix) = (filled(size, U1, zero), filled(size, size, zero));
        let (mut kept, mut level_epsilon) = (vector.clone(), zero.splat(if intercept { TEXT_EPSILON } else { 0.0 }));
        let mut factor = Self {
            intercept,
            level_term: zero - one,
            level_value: one,
            pull: if intercept { zero } else { weight },
            lower: matrix.clone(),
            inverse: matrix,
            mean: vector.clone(),
            error: vector.clone(),
            rounding: vector.clone(),
            level_rounding: zero,
            spread: vector.clone(),
            level_spread: zero,
            squares: vector,
            rows: moments.rows(),
            weight,
            rank: zero,
            condition: zero,
            doubt: zero,
        };
        let mut sound = zero.splat(1.0 / HUGE).at_most(weight) & weight.below(zero.splat(HUGE));
        for i in 0..terms {
            let (column, epsilon) = (moments.column(i), solver.term_epsilons[i]);
            let (mean, square) = (column.mean(), column.square);
            let uncentred = square + weight * mean * mean;
            let rounding = uncentred.sqrt() * epsilon;
            // Half the limit on collinearity, so that the reference would surely agree.
            let constant = (square + column.error).at_most(surely_negligible_length(rounding).squared());
            sound = sound & square.below(zero.splat(HUGE));
            if !intercept {
                let is_level = constant & !mean.is_zero() & factor.level_term.below(zero);
                sound = sound & (!is_level | column.error.is_zero());
                factor.level_term = V::select(is_level, zero.splat(i as f64), factor.level_term);
                factor.level_value = V::select(is_level, mean, factor.level_value);
                factor.pull = factor.pull.only(!is_level);
                level_epsilon = V::select(is_level, zero.splat(epsilon), level_epsilon);
            }
            (factor.mean[i], factor.error[i], factor.rounding[i]) = (mean, column.error, rounding);
            (factor.squares[i], factor.lower[(i, i)]) = (if intercept { square } else { uncentred }, square);
            kept[i] = one.only(!constant);
            factor.rank = factor.rank + kept[i];
        }
        factor.rank = factor.rank + one.only(factor.pull.is_zero());
        factor.level_rounding = level_epsilon * weight.sqrt();

        // Without a level, the Gram matrix gets back the part that centring took out.
        for j in 0..terms {
            let (pulled, is_kept) = (factor.pull * factor.mean[j], !kept[j].is_zero());
            factor.error[j] = factor.error[j] + uncentring_error(factor.pull, factor.mean[j]);
            factor.lower[(j, j)] = V::select(is_kept, factor.lower[(j, j)] + pulled * factor.mean[j], one);
            for i in 0..j {
                factor.lower[(j, i)] = (kept[i] * (moments.product(i, j) + pulled * factor.mean[i])).only(is_kept);
            }
        }
        // Cholesky's rounding does not depend on the columns' units, so they need no scaling.
        cholesky::factorise(factor.lower.as_mut_slice(), factor.inverse.as_mut_slice(), terms, |j| kept[j]);
        factor.measure();

        // A term is collinear only if the columns' rounding, magnified by the inverse, reaches
        // 1 / RANK_MARGIN. Anything within half of that is the reference's to decide.
        let mut magnified = zero;
        for i in 0..terms {
            magnified =
                magnified + (factor.rounding[i] + factor.level_rounding * factor.mean[i].abs()) * factor.spread[i];
        }
        sound = sound & magnified.below(zero.splat(0.5 / RANK_MARGIN));
        factor.doubt = V::select(sound, factor.sensitivity(&factor.error), zero.splat(f64::INFINITY));
        factor
    }

    #[inline(always)]
    pub fn level_in(&self, lane: usize) -> Level {
        match self.level_term.get(lane) {
            _ if self.intercept => Level::Intercept,
            term @ 0.0.. => Level::Term(term as usize),
            _ => Level::None,
        }
    }

    /// Derives the spreads and the condition number from `inverse`.
    #[inline(always)]
    pub fn measure(&mut self) {
        let (terms, zero, one) = (self.mean.len(), self.weight.splat(0.0), self.weight.splat(1.0));
        let mut level_variance = one / self.weight;
        self.spread.as_mut_slice().fill(zero);
        for j in 0..terms {
            let column = &self.inverse.as_slice()[j * terms..][..=j];
            for (variance, entry) in self.spread.as_mut_slice().iter_mut().zip(column) {
                *variance = *variance + entry.squared();
            }
            level_variance = level_variance + dot(zero, column, self.mean.as_slice()).squared();
        }
        // Each term's variance inflation factor is at least 1, and their sum brackets the
        // reciprocal of the smallest eigenvalue.
        let of_level = level_variance * self.weight - one;
        let mut inflation = one + of_level.only(zero.below(of_level) & zero.at_most(self.level_term));
        for i in 0..terms {
            let excess = self.spread[i] * self.squares[i] - one;
            inflation = inflation + excess.only(zero.below(excess));
            self.spread[i] = self.spread[i].sqrt();
        }
        (self.condition, self.level_spread) = (inflation.sqrt(), level_variance.sqrt());
    }

    /// The relative error of a variance, if column i's products are off by `error[i]`. Errors in
    /// different entries are taken as independent; summing their sizes would evict every wide fit.
    #[inline(always)]
    pub fn sensitivity(&self, error: &OVector<V, D>) -> V {
        weighted_squares(self.weight.splat(0.0), error.as_slice(), self.spread.as_slice())
    }

    /// Whether the standard errors taken from this factor keep their digits.
    #[inline(always)]
    pub fn is_accurate(&self) -> V::Mask {
        self.doubt.at_most(self.doubt.splat(TOLERANCE))
    }

    /// Replaces `right` with L⁻¹·`right`.
    #[inline(always)]
    pub fn substitute(&self, right: &mut OVector<V, D>) {
        cholesky::substitute(self.lower.as_slice(), self.inverse.as_slice(), right.as_mut_slice());
    }

    /// U·`right`.
    #[inline(always)]
    pub fn unwhiten(&self, right: &OVector<V, D>) -> OVector<V, D> {
        let mut product = right.clone();
        cholesky::unwhiten(self.inverse.as_slice(), product.as_mut_slice());
        product
    }
}

impl<D: Dim> Factor<D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    /// `None` where neither this Gram matrix nor a second one can answer.
    #[inline(always)]
    pub fn new(moments: &Moments, solver: &MomentSolver<'_>) -> Option<Self> {
        let factor = Self::of(moments, solver);
        if factor.doubt < MAX_CORRECTABLE_ERROR { Some(factor) } else { None }
    }

    pub fn level(&self) -> Level {
        self.level_in(0)
    }

    /// What is subtracted from one of the moments' columns before the factor applies to it.
    pub fn centre(&self, moments: &Moments, column: usize) -> ColumnMoments {
        if self.level() == Level::None { ColumnMoments::default() } else { moments.columns[column] }
    }
}

#[inline(always)]
pub(super) fn filled<V: Lane, R: Dim, C: Dim>(rows: R, columns: C, value: V) -> OMatrix<V, R, C>
where
    DefaultAllocator: Allocator<R, C>,
{
    OMatrix::from_element_generic(rows, columns, value)
}

/// The error that putting a mean back adds to a column's products.
#[inline(always)]
pub(super) fn uncentring_error<V: Lane>(pull: V, mean: V) -> V {
    pull * (4.0 * ROUNDOFF) * mean * mean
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
