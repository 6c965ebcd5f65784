//! Rows in SIMD lanes, and the pass that sums them.
//!
//! Short fits have a lane each, and are padded with rows of weight zero, so that no fit's sums depend on its
//! neighbours. A long fit lies across all lanes, and then each lane gets the whole sums.

use std::cell::Cell;

use pulp::Simd;

use super::{CurveModel, CurveRows, model::RowSums};
use crate::{
    base::{
        lanes::{Lane, MAX_LANES, Vector},
        progress::Progress,
        vectors::compiled_for,
    },
    numeric::expression::{Registers, TILE},
};

/// A fit with more rows lies across the lanes. Up to this, the rows of all lanes stay in the L2 cache.
const MAX_SHORT_ROWS: usize = 512;

pub(super) struct CurveLanes<'a, S: Simd> {
    pub model: &'a CurveModel,
    pub rows: &'a CurveRows,
    pub progress: &'a Progress,
    pub zero: Vector<S>,
    pub is_across: bool,
    /// The model's columns, `stride` vectors apart.
    values: Vec<Vector<S>>,
    stride: usize,
    /// The fit in each lane, and the vectors that its rows take.
    held: [(usize, usize); MAX_LANES],
}

impl CurveRows {
    pub(super) fn is_long(&self, fit: usize) -> bool {
        self.fits[fit].counts.rows > MAX_SHORT_ROWS
    }
}

impl<'a, S: Simd> CurveLanes<'a, S> {
    /// For the long fits among the rows if `is_across`, and otherwise for the short ones.
    #[inline(always)]
    pub fn new(simd: S, model: &'a CurveModel, rows: &'a CurveRows, is_across: bool, progress: &'a Progress) -> Self {
        let own = (0..rows.fits.len()).filter(|&fit| rows.is_long(fit) == is_across);
        let longest = own.map(|fit| rows.fits[fit].counts.rows).max().unwrap_or(0);
        let (stride, zero) =
            (longest.div_ceil(if is_across { S::F64_LANES } else { 1 }), Vector::from_fn(simd, |_| 0.0));
        let (values, held) = (vec![zero; model.columns() * stride], [(usize::MAX, 0); MAX_LANES]);
        Self { model, rows, progress, zero, is_across, values, stride, held }
    }

    /// The number of fits that it holds at a time.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        if self.is_across { 1 } else { S::F64_LANES }
    }

    /// The lanes that serve one of those fits.
    #[inline(always)]
    pub fn lanes_of(&self, place: usize) -> std::ops::Range<usize> {
        if self.is_across { 0..S::F64_LANES } else { place..place + 1 }
    }

    /// Puts a fit at one place, or with `None` at all places.
    #[inline(always)]
    pub fn load(&mut self, place: Option<usize>, fit: usize) {
        let places = place.map_or(0..self.capacity(), |place| place..place + 1);
        if self.held[places.clone()].iter().all(|held| held.0 == fit) {
            return;
        }
        let (count, last) = (self.rows.fits[fit].counts.rows, self.model.columns() - 1);
        for (column, (from, out)) in self.rows.columns(fit).zip(self.values.chunks_exact_mut(self.stride)).enumerate() {
            let padding = if column == last { 0.0 } else { from[0] };
            match place {
                _ if self.is_across => {
                    for (out, from) in out.iter_mut().zip(from.chunks(S::F64_LANES)) {
                        *out = Vector::from_fn(self.zero.simd(), |lane| from.get(lane).copied().unwrap_or(padding));
                    }
                }
                Some(lane) => {
                    out.iter_mut().zip(from).for_each(|(out, &value)| out.set(lane, value));
                    out[count..].iter_mut().for_each(|out| out.set(lane, padding));
                }
                None => {
                    for (row, out) in out.iter_mut().enumerate() {
                        *out = self.zero.splat(from.get(row).copied().unwrap_or(padding));
                    }
                }
            }
        }
        self.held[places].fill((fit, if self.is_across { count.div_ceil(S::F64_LANES) } else { count }));
    }

    /// The most additions in one of a fit's running sums.
    pub fn additions(&self, rows: usize) -> usize {
        if self.is_across { TILE + rows / (TILE * S::F64_LANES) + 4 } else { rows.min(TILE) + rows / TILE }
    }

    /// Writes the sums at these `parameters`. `registers` must be those of the sums' program.
    #[inline(never)]
    pub fn sum(
        &mut self,
        sums: &RowSums,
        registers: &Registers<'_, S>,
        parameters: &[Vector<S>],
        out: &mut [Vector<S>],
    ) {
        let (simd, zero, stride) = (self.zero.simd(), self.zero, self.stride);
        let vectors = self.held.iter().map(|held| held.1).max().unwrap_or(0);
        let values = Cell::from_mut(&mut self.values[..]).as_slice_of_cells();
        compiled_for(
            simd,
            #[inline(always)]
            || {
                out.fill(zero);
                registers.set_parameters(simd, parameters);
                for start in (0..vectors).step_by(TILE) {
                    let (inputs, length) = (&values[start..], TILE.min(vectors - start));
                    registers.run(simd, inputs, stride, length);
                    // Four sums at a time hide the latency of their additions.
                    for products in sums.products.chunks(4) {
                        let mut factors = [[&inputs[..length]; 2]; 4];
                        for (factors, &[a, b, _]) in factors.iter_mut().zip(products) {
                            factors[0] = registers.output(a, inputs, stride, length);
                            factors[1] = registers.output(b, inputs, stride, length);
                        }
                        let mut totals = [zero; 4];
                        for row in 0..length {
                            for (total, [a, b]) in totals.iter_mut().zip(factors) {
                                *total = a[..length][row].get().mul_add(b[..length][row].get(), *total);
                            }
                        }
                        for (total, &[_, _, place]) in totals.into_iter().zip(products) {
                            out[place] += total;
                        }
                    }
                }
                if self.is_across {
                    for sum in out {
                        *sum = sum.total();
                    }
                }
            },
        );
    }
}
