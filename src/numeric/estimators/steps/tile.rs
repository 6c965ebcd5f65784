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
pub(crate) type Scratch<S> = [[Vector<S>; TILE]; 9];

/// After the design come these columns.
const TARGET: usize = 0;
const WEIGHT: usize = 1;
const OFFSET: usize = 2;
const TRIALS: usize = 3;
pub(super) const EXTRAS: usize = 4;

/// A row that is left out has a weight of 0, a target of 1, and zeros elsewhere.
pub(crate) struct Tile<S: Simd> {
    values: Vec<Vector<S>>,
    /// The design's columns, of which the first is the intercept's if there is one.
    pub width: usize,
    pub length: usize,
    has_offset: bool,
    has_trials: bool,
}

impl<S: Simd> Default for Tile<S> {
    fn default() -> Self {
        Self { values: Vec::new(), width: 0, length: 0, has_offset: false, has_trials: false }
    }
}

impl<S: Simd> Tile<S> {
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
        let out = &mut out[..self.length];
        match base {
            Some(base) => out.copy_from_slice(base),
            None => out.fill(factors[0].splat(0.0)),
        }
        let (fours, rest) = factors.as_chunks::<4>();
        for (index, factors) in fours.iter().enumerate() {
            let (a, b) = (self.column(4 * index), self.column(4 * index + 1));
            let (c, d) = (self.column(4 * index + 2), self.column(4 * index + 3));
            for ((((out, a), b), c), d) in out.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                *out = d.mul_add(factors[3], c.mul_add(factors[2], b.mul_add(factors[1], a.mul_add(factors[0], *out))));
            }
        }
        for (index, &factor) in (4 * fours.len()..).zip(rest) {
            for (out, value) in out.iter_mut().zip(self.column(index)) {
                *out = value.mul_add(factor, *out);
            }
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
        self.column_mut(width + WEIGHT).copy_from_slice(flags);
    }

    /// After [`Self::mask`], takes each column from its centre, and clears those that are not kept.
    #[inline(always)]
    pub(super) fn centre(&mut self, centres: &[Vector<S>], kept: &[Vector<S>], scratch: &mut [Vector<S>]) {
        let (width, zero, weights) = (self.width, scratch[0].splat(0.0), &mut scratch[..self.length]);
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
