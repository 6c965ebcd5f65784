//! Step 1: the Cholesky factor of a design's moments, and what it can tell about its own error.

use nalgebra::{Cholesky, DefaultAllocator, Dim, OMatrix, OVector, U1, allocator::Allocator};

use super::{Ladder, MOST_DOUBT, RANK_MARGIN, TOLERANCE};
use crate::{
    base::vectors::{add_multiple, dot},
    numeric::{
        batch::TEXT_EPSILON,
        moments::{Column, HUGE, Moments},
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
pub(crate) struct Factor<D: Dim>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    pub level: Level,
    /// L, with L·Lᵀ = C, in the lower triangle.
    pub lower: OMatrix<f64, D, D>,
    /// U, with U·Uᵀ = C⁻¹: upper triangular, and zero for a term that is left out.
    pub inverse: OMatrix<f64, D, D>,
    pub mean: OVector<f64, D>,
    /// The error of each column's products, as in [`Moments`].
    pub error: OVector<f64, D>,
    /// How far rounding in the input may have moved each column.
    pub rounding: OVector<f64, D>,
    /// The same for a column of ones.
    pub level_rounding: f64,
    /// Each estimate's standard error over sigma; zero for a term that is left out.
    pub spread: OVector<f64, D>,
    pub level_spread: f64,
    /// Each column's sum of squares, as the condition number counts it.
    squares: OVector<f64, D>,
    pub rows: usize,
    pub weight: f64,
    pub rank: usize,
    pub condition: f64,
    /// The relative error of any variance taken from `inverse`.
    pub doubt: f64,
}

impl<D: Dim> Factor<D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    /// `None` where a Gram matrix cannot answer: its range or its rank is in doubt.
    #[inline(always)]
    pub fn new(moments: &Moments, ladder: &Ladder<'_>) -> Option<Self> {
        let terms = D::from_usize(moments.terms);
        let columns = &moments.columns[..terms.value()];
        let epsilons = &ladder.term_epsilons[..terms.value()];
        let weight = moments.counts.weight;
        if !(1.0 / HUGE..HUGE).contains(&weight) || !columns.iter().all(|column| column.square < HUGE) {
            return None;
        }
        let mean = vector(terms, |i| columns[i].mean());
        let uncentred = vector(terms, |i| columns[i].square + weight * mean[i] * mean[i]);
        let rounding = vector(terms, |i| epsilons[i] * uncentred[i].sqrt());
        // Half the limit on collinearity, so that the reference would surely agree.
        let constant = |i: usize| columns[i].square + columns[i].error <= (RANK_MARGIN / 2.0 * rounding[i]).powi(2);

        let level = match ladder.batch.intercept {
            true => Level::Intercept,
            false => match (0..terms.value()).find(|&i| constant(i) && mean[i] != 0.0) {
                Some(i) if columns[i].error == 0.0 => Level::Term(i),
                Some(_) => return None,
                None => Level::None,
            },
        };
        // Without a level, the Gram matrix gets back the part that centring took out.
        let pull = if level == Level::None { weight } else { 0.0 };
        let kept = vector(terms, |i| if constant(i) { 0.0 } else { 1.0 });
        let mut gram = OMatrix::<f64, D, D>::identity_generic(terms, terms);
        for j in (0..terms.value()).filter(|&j| kept[j] != 0.0) {
            gram[(j, j)] = columns[j].square + pull * mean[j] * mean[j];
            for i in 0..j {
                gram[(j, i)] = kept[i] * (moments.product(i, j) + pull * mean[i] * mean[j]);
            }
        }
        // Cholesky's rounding does not depend on the columns' units, so they need no scaling.
        let lower = Cholesky::new(gram)?.unpack_dirty();
        let level_epsilon = match level {
            Level::None => 0.0,
            Level::Intercept => TEXT_EPSILON,
            Level::Term(i) => epsilons[i],
        };
        let mut factor = Self {
            level,
            inverse: invert(&lower, &kept),
            lower,
            error: vector(terms, |i| columns[i].error + uncentring_error(pull, mean[i])),
            level_rounding: level_epsilon * weight.sqrt(),
            spread: vector(terms, |_| 0.0),
            level_spread: 0.0,
            squares: vector(terms, |i| if ladder.batch.intercept { columns[i].square } else { uncentred[i] }),
            mean,
            rounding,
            rows: moments.counts.rows,
            weight,
            rank: kept.sum() as usize + usize::from(level != Level::None),
            condition: 0.0,
            doubt: 0.0,
        };
        factor.measure();
        factor.doubt = factor.sensitivity(&factor.error);

        // A term is collinear only if the columns' rounding, magnified by the inverse, reaches
        // 1 / RANK_MARGIN. Anything within half of that is the reference's to decide.
        let reach = |i: usize| factor.rounding[i] + factor.level_rounding * factor.mean[i].abs();
        let magnified: f64 = (0..terms.value()).map(|i| reach(i) * factor.spread[i]).sum();
        (magnified * RANK_MARGIN < 0.5 && factor.doubt < MOST_DOUBT).then_some(factor)
    }

    /// Derives the spreads and the condition number from `inverse`.
    #[inline(always)]
    pub fn measure(&mut self) {
        let terms = self.mean.len();
        let mut level_variance = 1.0 / self.weight;
        self.spread.fill(0.0);
        for (j, column) in self.inverse.as_slice().chunks_exact(terms.max(1)).enumerate() {
            for (variance, entry) in self.spread.iter_mut().zip(&column[..=j]) {
                *variance += entry * entry;
            }
            level_variance += dot(&column[..=j], self.mean.as_slice()).powi(2);
        }
        // Each term's variance inflation factor is at least 1, and their sum brackets the
        // reciprocal of the smallest eigenvalue.
        let inflation = |variance: f64, square: f64| (variance * square - 1.0).max(0.0);
        let mut excess: f64 = (0..terms).map(|i| inflation(self.spread[i], self.squares[i])).sum();
        if let Level::Term(_) = self.level {
            excess += inflation(level_variance, self.weight);
        }
        self.condition = (1.0 + excess).sqrt();
        self.level_spread = level_variance.sqrt();
        self.spread.apply(|variance| *variance = variance.sqrt());
    }

    /// The relative error of a variance, if column i's products are off by `error[i]`. Errors in
    /// different entries are taken as independent; summing their sizes would evict every wide fit.
    #[inline(always)]
    pub fn sensitivity(&self, error: &OVector<f64, D>) -> f64 {
        (0..error.len()).map(|i| error[i] * self.spread[i] * self.spread[i]).sum()
    }

    /// Whether the standard errors taken from this factor keep their digits.
    #[inline(always)]
    pub fn is_accurate(&self) -> bool {
        self.doubt <= TOLERANCE
    }

    /// The weight with which means enter the products: zero where those stay centred.
    #[inline(always)]
    pub fn pull(&self) -> f64 {
        if self.level == Level::None { self.weight } else { 0.0 }
    }

    /// What is subtracted from one of the moments' columns before the factor applies to it.
    pub fn centre(&self, moments: &Moments, column: usize) -> Column {
        if self.level == Level::None { Column::default() } else { moments.columns[column] }
    }

    /// Replaces `right` with L⁻¹·`right`. Substitution is backward stable where a product with
    /// the inverse is not.
    #[inline(always)]
    pub fn substitute(&self, right: &mut OVector<f64, D>) {
        let (terms, right) = (right.len(), right.as_mut_slice());
        for j in 0..terms {
            let value = right[j] * self.inverse[(j, j)];
            right[j] = value;
            add_multiple(&mut right[j + 1..], -value, &self.lower.as_slice()[j * terms + j + 1..]);
        }
    }

    /// U·`right`.
    #[inline(always)]
    pub fn unwhiten(&self, right: &OVector<f64, D>) -> OVector<f64, D> {
        let terms = right.len();
        let mut out = right.map(|_| 0.0);
        for j in 0..terms {
            add_multiple(&mut out.as_mut_slice()[..=j], right[j], &self.inverse.as_slice()[j * terms..]);
        }
        out
    }
}

#[inline(always)]
pub(super) fn vector<D: Dim>(length: D, mut entry: impl FnMut(usize) -> f64) -> OVector<f64, D>
where
    DefaultAllocator: Allocator<D>,
{
    OVector::from_fn_generic(length, U1, |i, _| entry(i))
}

/// The error that putting a mean back adds to a column's products.
#[inline(always)]
pub(super) fn uncentring_error(pull: f64, mean: f64) -> f64 {
    4.0 * crate::numeric::moments::ROUNDOFF * pull * mean * mean
}

/// L⁻ᵀ, with zero columns where `kept` is zero. Unlike a general solve it skips the known zeros,
/// which are two thirds of the work.
#[inline(always)]
fn invert<D: Dim>(lower: &OMatrix<f64, D, D>, kept: &OVector<f64, D>) -> OMatrix<f64, D, D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    let terms = kept.len();
    let mut inverse = lower.map(|_| 0.0);
    for j in 0..terms {
        let (earlier, rest) = inverse.as_mut_slice().split_at_mut(j * terms);
        let reciprocal = kept[j] / lower[(j, j)];
        // Four earlier columns at a time, so that a wide one is read and written a quarter as often.
        for i in (0..j - j % 4).step_by(4) {
            let factors: [f64; 4] = std::array::from_fn(|at| -lower[(j, i + at)] * reciprocal);
            let [a, b, c, d]: [&[f64]; 4] = std::array::from_fn(|at| &earlier[(i + at) * terms..][..i + 4]);
            for (row, sum) in rest[..i + 4].iter_mut().enumerate() {
                *sum += (factors[0] * a[row] + factors[1] * b[row]) + (factors[2] * c[row] + factors[3] * d[row]);
            }
        }
        for i in j - j % 4..j {
            add_multiple(&mut rest[..=i], -lower[(j, i)] * reciprocal, &earlier[i * terms..]);
        }
        rest[j] = reciprocal;
    }
    inverse
}
