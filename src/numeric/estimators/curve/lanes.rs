//! Rows in SIMD lanes, and the pass that sums them.
//!
//! Short fits have a lane each, and are padded with rows of weight zero, so that no fit's sums depend on its
//! neighbours. A long fit lies across all lanes, and then each lane gets the whole sums.

use pulp::Simd;

use super::{CurveModel, CurveRows, model::RowSums};
use crate::{
    base::{
        lanes::{Lane, MAX_LANES, Vector},
        progress::Progress,
        vectors::compiled_for,
    },
    numeric::expression::{Registers, TILE, VectorTile},
};

/// A fit with more rows lies across the lanes. Up to this, the rows of all lanes stay in the L2 cache.
const MAX_SHORT_ROWS: usize = 512;

pub(super) struct CurveLanes<'a, S: Simd> {
    pub model: &'a CurveModel,
    pub rows: &'a CurveRows,
    pub progress: &'a Progress,
    pub zero: Vector<S>,
    pub is_across: bool,
    /// A tile of each of the model's columns, then the next tile of each, and so on.
    values: Vec<VectorTile<S>>,
    /// The vectors that the longest fit takes.
    longest: usize,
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
        let (longest, zero) =
            (longest.div_ceil(if is_across { S::F64_LANES } else { 1 }), Vector::from_fn(simd, |_| 0.0));
        let (values, held) =
            (VectorTile::many(zero, model.columns() * longest.div_ceil(TILE)), [(usize::MAX, 0); MAX_LANES]);
        Self { model, rows, progress, zero, is_across, values, longest, held }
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
        let (count, columns) = (self.rows.fits[fit].counts.rows, self.model.columns());
        let has_design = |held: &(usize, usize)| {
            self.rows.fits.get(held.0).is_some_and(|held| held.design == self.rows.fits[fit].design)
        };
        let has_design = self.held[places.clone()].iter().all(has_design);
        for (column, from) in self.rows.columns(fit).enumerate().filter(|(at, _)| !has_design || *at == columns - 2) {
            let padding = if column == columns - 1 { 0.0 } else { from[0] };
            let value = |row: usize| from.get(row).copied().unwrap_or(padding);
            for (first, tile) in (0..).step_by(TILE).zip(self.values[column..].iter_mut().step_by(columns)) {
                let tile = (first..self.longest).zip(&mut tile.0);
                match place {
                    _ if self.is_across => {
                        for (at, out) in tile {
                            out.set(Vector::from_fn(self.zero.simd(), |lane| value(at * S::F64_LANES + lane)));
                        }
                    }
                    Some(lane) => tile.for_each(|(row, out)| out.get_mut().set(lane, value(row))),
                    None => {
                        for (row, out) in tile {
                            out.set(self.zero.splat(value(row)));
                        }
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
    pub fn sum(&self, sums: &RowSums, registers: &Registers<'_, S>, parameters: &[Vector<S>], out: &mut [Vector<S>]) {
        let (simd, zero) = (self.zero.simd(), self.zero);
        let vectors = self.held.iter().map(|held| held.1).max().unwrap_or(0);

        compiled_for(
            simd,
            #[inline(always)]
            || {
                out.fill(zero);
                registers.set_parameters(simd, parameters);
                for (start, inputs) in (0..vectors).step_by(TILE).zip(self.values.chunks_exact(self.model.columns())) {
                    let length = TILE.min(vectors - start);
                    registers.run(simd, inputs, length);
                    // Several sums at a time hide the latency of their additions.
                    let (fives, rest) = sums.products.as_chunks::<5>();
                    let (twos, rest) = rest.as_chunks::<2>();
                    for products in fives {
                        add_products(products, registers, inputs, length, out);
                    }
                    for products in twos {
                        add_products(products, registers, inputs, length, out);
                    }
                    if let &[product] = rest {
                        add_products(&[product], registers, inputs, length, out);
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

#[inline(always)]
fn add_products<S: Simd, const COUNT: usize>(
    products: &[[usize; 3]; COUNT],
    registers: &Registers<'_, S>,
    inputs: &[VectorTile<S>],
    length: usize,
    out: &mut [Vector<S>],
) {
    let (mut factors, mut totals) = ([[&inputs[0].0; 2]; COUNT], [out[0].splat(0.0); COUNT]);
    for at in 0..COUNT {
        factors[at] = [registers.output(products[at][0], inputs), registers.output(products[at][1], inputs)];
    }
    for row in 0..length.min(TILE) {
        for (total, [left, right]) in totals.iter_mut().zip(&factors) {
            *total = left[row].get().mul_add(right[row].get(), *total);
        }
    }
    for at in 0..COUNT {
        out[products[at][2]] += totals[at];
    }
}
