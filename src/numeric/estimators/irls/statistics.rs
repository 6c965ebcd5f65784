//! The range and the totals of a fit's usable rows, before any step.

use pulp::Simd;

use super::RowTile;
use crate::base::lanes::{Lane, Vector};

/// The least and the greatest of some values, and their plain sum.
#[derive(Clone, Copy)]
pub(crate) struct ColumnRange<S: Simd> {
    pub low: Vector<S>,
    pub high: Vector<S>,
    pub sum: Vector<S>,
}

impl<S: Simd> ColumnRange<S> {
    #[inline(always)]
    fn empty(any: Vector<S>) -> Self {
        Self { low: any.splat(f64::INFINITY), high: any.splat(f64::NEG_INFINITY), sum: any.splat(0.0) }
    }

    #[inline(always)]
    fn join(&mut self, other: Self) {
        *self = Self { low: self.low.min(other.low), high: self.high.max(other.high), sum: self.sum + other.sum };
    }

    /// Takes in the values whose weight is not zero.
    #[inline(always)]
    fn add(&mut self, values: &[Vector<S>], weights: &[Vector<S>]) {
        let (mut range, empty) = (Self::empty(self.sum), Self::empty(self.sum));
        for (&value, weight) in values.iter().zip(weights) {
            let is_out = weight.is_zero();
            let [low, high] = [Vector::select(is_out, empty.low, value), Vector::select(is_out, empty.high, value)];
            range.join(Self { low, high, sum: value.only(!is_out) });
        }
        self.join(range);
    }

    /// The same for a tile's own weights.
    #[inline(always)]
    fn add_usable(&mut self, values: &[Vector<S>], tile: &RowTile<S>) {
        if !tile.is_whole {
            return self.add(values, tile.weights());
        }
        let mut range = Self::empty(self.sum);
        for &value in values {
            range.join(Self { low: value, high: value, sum: value });
        }
        self.join(range);
    }

    /// The largest magnitude in one lane.
    #[inline]
    pub fn size(&self, lane: usize) -> f64 {
        self.high.get(lane).max(-self.low.get(lane)).max(0.0)
    }
}

#[derive(Clone)]
pub(crate) struct ColumnStatistics<S: Simd> {
    pub columns: Vec<ColumnRange<S>>,
    pub targets: ColumnRange<S>,
    /// Of the targets that are neither 0 nor 1.
    pub fractions: ColumnRange<S>,
    pub weights: ColumnRange<S>,
    pub offsets: ColumnRange<S>,
    pub rows: Vector<S>,
    /// The weighted sums of the target, and of one less it.
    pub successes: Vector<S>,
    pub failures: Vector<S>,
}

impl<S: Simd> ColumnStatistics<S> {
    #[inline(always)]
    pub(super) fn new(zero: Vector<S>, width: usize, mut columns: Vec<ColumnRange<S>>) -> Self {
        let empty = ColumnRange::empty(zero);
        columns.clear();
        columns.resize(width, empty);
        let [targets, fractions, weights, offsets] = [empty; 4];
        Self { columns, targets, fractions, weights, offsets, rows: zero, successes: zero, failures: zero }
    }

    /// Adds a tile that is masked, but not yet centred.
    #[inline(always)]
    pub(super) fn add(&mut self, tile: &RowTile<S>, scratch: &mut [Vector<S>]) {
        let (weights, one) = (tile.weights(), self.rows.splat(1.0));
        for (index, extent) in self.columns.iter_mut().enumerate() {
            extent.add_usable(tile.column(index), tile);
        }
        let (mut rows, mut successes, mut failures) = (self.rows, self.successes, self.failures);
        for ((&target, &weight), fraction) in tile.targets().iter().zip(weights).zip(&mut *scratch) {
            let is_in = !weight.is_zero();
            let target = target.only(is_in);
            rows += one.only(is_in);
            (successes, failures) = (weight.mul_add(target, successes), weight.mul_add(one - target, failures));
            *fraction = target * (one - target);
        }
        (self.rows, self.successes, self.failures) = (rows, successes, failures);
        self.targets.add_usable(tile.targets(), tile);
        self.fractions.add(tile.targets(), scratch);
        self.weights.add_usable(weights, tile);
        self.offsets.add_usable(tile.offsets().unwrap_or_default(), tile);
    }

    #[inline(always)]
    fn parts(&mut self) -> (impl Iterator<Item = &mut ColumnRange<S>>, [&mut Vector<S>; 3]) {
        let named = [&mut self.targets, &mut self.fractions, &mut self.weights, &mut self.offsets];
        (self.columns.iter_mut().chain(named), [&mut self.rows, &mut self.successes, &mut self.failures])
    }

    pub(super) fn join(mut self, mut other: Self) -> Self {
        let ((extents, totals), (other_extents, other_totals)) = (self.parts(), other.parts());
        extents.zip(other_extents).for_each(|(total, other)| total.join(*other));
        totals.into_iter().zip(other_totals).for_each(|(total, other)| *total += *other);
        self
    }

    /// Combines the lanes, and gives each the result.
    #[inline(always)]
    pub(super) fn fold(&mut self) {
        let (extents, totals) = self.parts();
        for extent in extents {
            *extent =
                ColumnRange { low: -(-extent.low).greatest(), high: extent.high.greatest(), sum: extent.sum.total() };
        }
        for total in totals {
            *total = total.total();
        }
    }
}
