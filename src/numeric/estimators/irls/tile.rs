//! Some rows of a fit, or of a fit in each lane, by column.

use std::ops::Range;

use pulp::Simd;

use crate::{
    base::lanes::{Lane, Vector},
    numeric::batch::Reader,
};

/// Vectors in a column. With about ten columns, a tile and what is made of it stay in the L1 cache.
pub(crate) const TILE: usize = 64;

/// Columns for whatever a pass makes of one tile.
pub(crate) type TileScratch<S> = [[Vector<S>; TILE]; 9];

/// After the design come these columns.
const TARGET: usize = 0;
const WEIGHT: usize = 1;
const OFFSET: usize = 2;
const TRIALS: usize = 3;
pub(super) const EXTRAS: usize = 4;

/// A row that is left out has a weight of 0, a target of 1, and zeros elsewhere.
pub(crate) struct RowTile<S: Simd> {
    values: Vec<Vector<S>>,
    /// The design's columns, of which the first is the intercept's if there is one.
    pub width: usize,
    pub length: usize,
    has_offset: bool,
    has_trials: bool,
    /// Whether no row is left out.
    pub(super) is_whole: bool,
}

impl<S: Simd> Default for RowTile<S> {
    fn default() -> Self {
        Self { values: Vec::new(), width: 0, length: 0, has_offset: false, has_trials: false, is_whole: false }
    }
}

impl<S: Simd> RowTile<S> {
    /// An odd stride spreads the columns over the cache's sets.
    #[inline(always)]
    fn place(&self, index: usize) -> Range<usize> {
        index * (self.length | 1)..index * (self.length | 1) + self.length
    }

    #[inline(always)]
    pub fn column(&self, index: usize) -> &[Vector<S>] {
        &self.values[self.place(index)]
    }

    #[inline(always)]
    fn column_mut(&mut self, index: usize) -> &mut [Vector<S>] {
        let place = self.place(index);
        &mut self.values[place]
    }

    #[inline(always)]
    pub fn targets(&self) -> &[Vector<S>] {
        self.column(self.width + TARGET)
    }

    /// Each row's weight times its trials.
    #[inline(always)]
    pub fn weights(&self) -> &[Vector<S>] {
        self.column(self.width + WEIGHT)
    }

    #[inline(always)]
    pub fn offsets(&self) -> Option<&[Vector<S>]> {
        if self.has_offset { Some(self.column(self.width + OFFSET)) } else { None }
    }

    #[inline(always)]
    pub fn trials(&self) -> Option<&[Vector<S>]> {
        if self.has_trials { Some(self.column(self.width + TRIALS)) } else { None }
    }

    /// Writes a combination of the first columns, added to `base` if there is one.
    #[inline(always)]
    pub fn combine(&self, base: Option<&[Vector<S>]>, factors: &[Vector<S>], out: &mut [Vector<S>]) {
        let (out, rest) = (&mut out[..self.length], factors.len() % 4);
        match base {
            Some(base) => out.copy_from_slice(base),
            None if factors.is_empty() => out.fill(out[0].splat(0.0)),
            None => {}
        }
        match rest {
            1 => self.add_columns::<1>(0, factors, base.is_none(), out),
            2 => self.add_columns::<2>(0, factors, base.is_none(), out),
            3 => self.add_columns::<3>(0, factors, base.is_none(), out),
            _ => {}
        }
        for first in (rest..factors.len()).step_by(4) {
            self.add_columns::<4>(first, factors, first == 0 && base.is_none(), out);
        }
    }

    /// `N` columns from `first` on, cut to a length that the caller's loop has too.
    #[inline(always)]
    pub(super) fn columns<const N: usize>(&self, first: usize, length: usize) -> [&[Vector<S>]; N] {
        let mut columns = [&[][..]; N];
        for (index, column) in columns.iter_mut().enumerate() {
            *column = &self.column(first + index)[..length];
        }
        columns
    }

    #[inline(always)]
    fn add_columns<const N: usize>(
        &self,
        first: usize,
        factors: &[Vector<S>],
        overwrites: bool,
        out: &mut [Vector<S>],
    ) {
        let (columns, mut group_factors) = (self.columns::<N>(first, out.len()), [factors[first]; N]);
        group_factors.copy_from_slice(&factors[first..][..N]);
        for (at, out) in out.iter_mut().enumerate() {
            let mut sum = columns[0][at] * group_factors[0];
            for index in 1..N {
                sum = columns[index][at].mul_add(group_factors[index], sum);
            }
            *out = if overwrites { sum } else { *out + sum };
        }
    }

    /// Adds the products of the first columns with `values`.
    #[inline(always)]
    pub fn add_gradient(&self, values: &[Vector<S>], sums: &mut [Vector<S>]) {
        let (fours, last) = values[..self.length].as_chunks::<4>();
        for (index, sum) in sums.iter_mut().enumerate() {
            let (mut parts, (column, column_last)) = ([sum.splat(0.0); 4], self.column(index).as_chunks::<4>());
            for (column, values) in column.iter().zip(fours) {
                for part in 0..4 {
                    parts[part] = column[part].mul_add(values[part], parts[part]);
                }
            }
            for part in 0..3 {
                if part < last.len() {
                    parts[part] = column_last[part].mul_add(last[part], parts[part]);
                }
            }
            *sum += (parts[0] + parts[1]) + (parts[2] + parts[3]);
        }
    }

    /// Makes room for `length` vectors of the batch's columns, in rows that all lack a target.
    #[inline(always)]
    pub(super) fn begin(&mut self, simd: S, reader: &Reader<'_>, length: usize) {
        let (batch, one) = (reader.batch, Vector::from_fn(simd, |_| 1.0));
        (self.width, self.length) = (batch.coefficients(), length);
        (self.has_offset, self.has_trials) = (batch.offset.is_some(), batch.trials.is_some());
        self.values.resize(self.values.len().max((self.width + EXTRAS) * (length | 1)), one);
        self.column_mut(self.width + TARGET).fill(one.splat(f64::NAN));
        self.column_mut(self.width + WEIGHT).fill(one);
        if batch.intercept {
            self.column_mut(0).fill(one);
        }
    }

    /// Copies some loaded rows into one lane, or else into all in turn.
    #[inline(always)]
    pub(super) fn copy(&mut self, reader: &Reader<'_>, target: usize, rows: Range<usize>, lane: Option<usize>) {
        let (first, width, from) = (usize::from(reader.batch.intercept), self.width, rows.start);
        for index in first..width + EXTRAS {
            let values = match index.checked_sub(width) {
                None => Some(reader.term(index - first, from)),
                Some(TARGET) => Some(reader.target(target, from)),
                Some(WEIGHT) => reader.weights(from),
                Some(OFFSET) => reader.offsets(from),
                Some(_) => reader.trials(target, from),
            };
            let (Some(values), out) = (values, self.column_mut(index)) else { continue };
            let values = &values[..rows.len()];
            if let Some(lane) = lane {
                for (out, &value) in out.iter_mut().zip(values) {
                    out.set(lane, value);
                }
                continue;
            }
            let whole = values.chunks_exact(S::F64_LANES);
            for (lane, &value) in whole.remainder().iter().enumerate() {
                out[whole.len()].set(lane, value);
            }
            for (out, values) in out.iter_mut().zip(whole) {
                *out = out.with_lanes(values);
            }
        }
    }

    /// Leaves a weight only to the usable rows, and multiplies it by their trials.
    #[inline(always)]
    pub(super) fn mask(&mut self, scratch: &mut [Vector<S>]) {
        let (width, zero, flags) = (self.width, scratch[0].splat(0.0), &mut scratch[..self.length]);
        // Zero times a value is zero only if that is finite.
        flags.fill(zero);
        for index in 0..width + EXTRAS {
            if (index != width + OFFSET || self.has_offset) && (index != width + TRIALS || self.has_trials) {
                for (flag, value) in flags.iter_mut().zip(self.column(index)) {
                    *flag = value.mul_add(zero, *flag);
                }
            }
        }
        for (flag, &weight) in flags.iter_mut().zip(self.weights()) {
            *flag = weight.only(flag.is_zero());
        }
        for (weight, &trials) in flags.iter_mut().zip(self.trials().unwrap_or_default()) {
            // Underflow must not drop a row, nor two signs cancel.
            let product = (*weight * trials).abs().max(zero.splat(f64::MIN_POSITIVE));
            let signed = Vector::select(weight.min(trials).below(zero), -product, product);
            *weight = signed.only(!(weight.is_zero() | trials.is_zero()));
        }
        let mut is_out = !zero.is_zero();
        for (weight, &flag) in self.column_mut(width + WEIGHT).iter_mut().zip(&*flags) {
            (*weight, is_out) = (flag, is_out | flag.is_zero());
        }
        self.is_whole = !is_out.any();
    }

    /// After [`Self::mask`], takes each column from its centre, and clears those that are not kept.
    #[inline(always)]
    pub(super) fn centre(&mut self, centres: &[Vector<S>], kept: &[Vector<S>], scratch: &mut [Vector<S>]) {
        let (width, zero, weights) = (self.width, scratch[0].splat(0.0), &mut scratch[..self.length]);
        if self.is_whole {
            for index in 0..width {
                let (centre, is_kept) = (centres[index], !kept[index].is_zero());
                for value in self.column_mut(index) {
                    *value = (*value - centre).only(is_kept);
                }
            }
            return;
        }
        weights.copy_from_slice(self.weights());
        for index in 0..width {
            let (centre, is_kept) = (centres[index], !kept[index].is_zero());
            for (value, weight) in self.column_mut(index).iter_mut().zip(&*weights) {
                *value = (*value - centre).only(is_kept & !weight.is_zero());
            }
        }
        for (extra, filler) in
            [(TARGET, zero.splat(1.0)), (OFFSET, zero)].into_iter().take(1 + usize::from(self.has_offset))
        {
            for (value, weight) in self.column_mut(width + extra).iter_mut().zip(&*weights) {
                *value = Vector::select(weight.is_zero(), filler, *value);
            }
        }
    }

    /// Multiplies the design by an upper triangle, which is given square and by column.
    #[inline(always)]
    pub(super) fn transform(&mut self, triangle: &[Vector<S>], scratch: &mut [Vector<S>]) {
        let length = self.length;
        for index in (0..self.width).rev() {
            self.combine(None, &triangle[index * self.width..][..=index], scratch);
            self.column_mut(index).copy_from_slice(&scratch[..length]);
        }
    }
}
