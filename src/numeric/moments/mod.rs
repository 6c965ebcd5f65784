//! Sums of products over rows: everything that the normal equations need to know about a group.

mod cpu;
mod narrow;
mod row_major;
mod tile;
mod update;

pub(crate) use cpu::Accumulator;
pub(crate) use tile::{ColumnVisitor, Tile, median};
pub(crate) use update::Row;

use crate::base::{
    lanes::Lane,
    vectors::{add_multiple, vectorised},
};

/// Which cross products to form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CrossProducts {
    /// XᵀX and XᵀY.
    All,
    /// Only XᵀY, for a design that is already factorised.
    WithTargets,
}

impl CrossProducts {
    /// The first column whose products with the terms are needed.
    #[inline]
    pub fn first_column(self, terms: usize) -> usize {
        match self {
            Self::All => 0,
            Self::WithTargets => terms,
        }
    }
}

/// The weighted means and centred cross products of some rows, with an estimate of their error.
///
/// The columns are the terms, then the targets. Of YᵀY only the diagonal is kept.
#[derive(Clone, Debug, Default)]
pub(crate) struct Moments {
    pub terms: usize,
    pub counts: Counts,
    pub columns: Vec<ColumnMoments>,
    /// Column `j` with term `i` is at `j * terms + i`. Only `i < j` has a meaning.
    pub cross: Vec<f64>,
    /// One value for each column side by side, where vector instructions can reach them.
    scratch: Vec<f64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    /// Usable rows.
    pub rows: usize,
    /// The sum of their weights.
    pub weight: f64,
    /// The sum of the weights' logarithms.
    pub log_weight: f64,
    pub negative_weight: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ColumnMoments<V = f64> {
    /// A value of the column. The mean is `shift + offset`, which one f64 could not hold exactly
    /// enough to merge timestamps.
    pub shift: V,
    pub offset: V,
    /// The sum of squares about the mean; not finite where it would leave f64's range.
    pub square: V,
    /// The product of columns i and j is off by at most about √(errorᵢ·errorⱼ).
    pub error: V,
}

impl<V: Lane> ColumnMoments<V> {
    #[inline(always)]
    pub fn mean(&self) -> V {
        self.shift + self.offset
    }
}

impl ColumnMoments {
    /// How far a value lies above the mean, with more digits than [`Self::mean`] has.
    #[inline(always)]
    pub fn deviation(&self, value: f64) -> f64 {
        value - self.shift - self.offset
    }
}

/// What a solve reads of one part's moments, or of several parts' side by side.
pub(crate) trait MomentAccess<V> {
    fn rows(&self) -> V;

    fn weight(&self) -> V;

    fn column(&self, column: usize) -> ColumnMoments<V>;

    /// As [`Moments::product`].
    fn product(&self, i: usize, j: usize) -> V;
}

impl MomentAccess<f64> for Moments {
    #[inline(always)]
    fn rows(&self) -> f64 {
        // The signed conversion is one instruction.
        self.counts.rows as i64 as f64
    }

    #[inline(always)]
    fn weight(&self) -> f64 {
        self.counts.weight
    }

    #[inline(always)]
    fn column(&self, column: usize) -> ColumnMoments {
        self.columns[column]
    }

    #[inline(always)]
    fn product(&self, i: usize, j: usize) -> f64 {
        self.product(i, j)
    }
}

impl Moments {
    /// The centred product of column `j` with an earlier term `i`.
    #[inline]
    pub fn product(&self, i: usize, j: usize) -> f64 {
        self.cross[j * self.terms + i]
    }

    /// The product of two columns in either order, or of one with itself. One of two must be a term. It is centred
    /// only beside an `intercept`.
    #[inline]
    pub fn gram(&self, i: usize, j: usize, intercept: bool) -> f64 {
        let centred = if i == j { self.columns[i].square } else { self.product(i.min(j), i.max(j)) };
        if intercept { centred } else { centred + self.counts.weight * self.columns[i].mean() * self.columns[j].mean() }
    }

    /// Starts over from a tile's sums. The caller then writes the tile's products to `cross` and
    /// calls [`Self::centre`].
    #[inline(always)]
    pub fn begin(&mut self, terms: usize, counts: Counts, columns: impl Iterator<Item = ColumnMoments>) {
        (self.terms, self.counts) = (terms, counts);
        self.columns.clear();
        self.columns.extend(columns);
        self.cross.resize(terms * self.columns.len(), 0.0);
    }

    /// Turns sums about each column's shift, with the plain sum in `offset`, into sums about its mean.
    #[inline(always)]
    pub fn centre(&mut self, wanted: CrossProducts) {
        let reciprocal_weight = if self.counts.rows == 0 { 0.0 } else { 1.0 / self.counts.weight };
        self.scratch.resize(self.columns.len(), 0.0);
        for (j, column) in self.columns.iter_mut().enumerate() {
            let sum = column.offset;
            column.offset = sum * reciprocal_weight;
            column.square -= sum * column.offset;
            self.scratch[j] = column.offset;
            if j >= wanted.first_column(self.terms) {
                add_multiple(&mut self.cross[j * self.terms..][..j.min(self.terms)], -sum, &self.scratch);
            }
        }
    }
}

/// Merges a stream of [`Moments`] in pairs, so that the error grows with the logarithm of their number.
#[derive(Default)]
pub(crate) struct Pairwise {
    /// The first `pushed.count_ones()` hold ever shorter runs; the rest are spare allocations.
    stack: Vec<Moments>,
    pushed: usize,
}

impl Pairwise {
    /// The place to write the next moments, before [`Self::push`].
    #[inline]
    pub fn next(&mut self) -> &mut Moments {
        let depth = self.pushed.count_ones() as usize;
        if self.stack.len() == depth {
            self.stack.push(Moments::default());
        }
        &mut self.stack[depth]
    }

    #[inline]
    pub fn push(&mut self) {
        let depth = self.pushed.count_ones() as usize;
        self.pushed += 1;
        self.collapse(depth + 1, self.pushed.count_ones() as usize);
    }

    /// The sum of all that was pushed, which must be something. The next push starts a new sum.
    #[inline]
    pub fn total(&mut self) -> &Moments {
        let depth = std::mem::take(&mut self.pushed).count_ones() as usize;
        self.collapse(depth, 1);
        &self.stack[0]
    }

    /// Frees the spare allocations.
    pub fn release(&mut self) {
        self.stack.truncate(self.pushed.count_ones() as usize);
    }

    #[inline]
    fn collapse(&mut self, from: usize, to: usize) {
        for top in (to..from).rev() {
            let (below, above) = self.stack.split_at_mut(top);
            vectorised(
                #[inline(always)]
                || below[top - 1].merge(&above[0]),
            );
        }
    }
}
