//! R's `ns`. Its parameters are the knots: the lowest value, the quantiles, and the highest.
//!
//! R takes the cubic B-splines but the first, and reflects them twice, so that all but two combinations
//! have no curvature at the ends. Here that is done to their polynomials, once for each group.

use super::{GroupValues, Out, quantiles::select, zero_if_within};
use crate::base::vectors::vectorised;

pub(super) fn learn(sample: &GroupValues<'_>, knots: &mut [f64]) {
    let (extent, columns) = (sample.extent, knots.len() - 1);
    let (low, high) = (extent.low, extent.high);
    if high - low <= sample.rounding() {
        // A last knot below the first marks a constant.
        knots.fill(low);
        return knots[columns] = low - 2.0 * sample.rounding();
    }
    let place = |knot: usize| ((extent.count - 1) * knot / columns, (extent.count - 1) * knot % columns);
    let mut ranks: Vec<usize> = (1..columns).flat_map(|knot| [place(knot).0, place(knot).0 + 1]).collect();
    ranks.sort_unstable();
    ranks.dedup();
    let mut values = Vec::with_capacity(ranks.len());
    if columns > 1 {
        select(sample, extent, &ranks, &mut values);
    }
    (knots[0], knots[columns]) = (low, high);
    for (knot, out) in knots.iter_mut().enumerate().take(columns).skip(1) {
        let (rank, excess) = place(knot);
        let at = ranks.partition_point(|&known| known < rank);
        *out = values[at] + (values[at + 1] - values[at]) * (excess as f64 / columns as f64);
    }
    // As R does since 4.3.2, move a quantile that is an end an eighth of the way to the next knot.
    let above = knots.iter().copied().find(|&knot| knot > low).unwrap_or(high);
    knots[1..columns].iter_mut().filter(|knot| **knot == low).for_each(|knot| *knot += (above - low) / 8.0);
    let below = knots.iter().copied().rfind(|&knot| knot < high).unwrap_or(low);
    knots[1..columns].iter_mut().filter(|knot| **knot == high).for_each(|knot| *knot -= (high - below) / 8.0);
}

/// The coefficients of 1, s, s² and s³, where s goes from 0 to 1 over a piece.
type Cubic = [f64; 4];

/// Columns that are evaluated together, in one vector.
const BLOCK: usize = 4;

/// One group's spline columns as piecewise cubics, with linear pieces beyond the boundary knots.
#[derive(Default)]
pub(super) struct Pieces {
    /// Where each piece starts, and the reciprocal of its length.
    spans: Vec<[f64; 2]>,
    /// By block of columns, then by piece: for each power, each column's coefficient.
    blocks: Vec<[[f64; BLOCK]; 4]>,
    /// The piece that each row falls in.
    pieces: Vec<u64>,
    rows: Vec<[f64; BLOCK]>,
    splines: Vec<Cubic>,
}

impl Pieces {
    /// Evaluates the columns at `values`. Call [`Self::make`] with the same knots first.
    pub fn write(&mut self, knots: &[f64], values: &[f64], out: &mut Out<'_>) {
        let (columns, width) = (knots.len() - 1, out.width());
        if knots[columns] <= knots[0] {
            let tolerance = knots[0] - knots[columns];
            out.column(0)
                .iter_mut()
                .zip(values)
                .for_each(|(out, value)| *out = zero_if_within(value - knots[0], tolerance));
            return (1..width).for_each(|column| out.column(column).fill(0.0));
        }
        vectorised(
            #[inline(always)]
            || {
                self.pieces.clear();
                self.pieces.resize(values.len(), 0);
                for knot in knots {
                    for (piece, value) in self.pieces.iter_mut().zip(values) {
                        *piece += u64::from(value >= knot);
                    }
                }
                for (first, block) in (0..width).step_by(BLOCK).zip(self.blocks.chunks_exact(columns + 2)) {
                    self.rows.resize(values.len(), [0.0; BLOCK]);
                    for ((sums, &piece), value) in self.rows.iter_mut().zip(&self.pieces).zip(values) {
                        let ([start, scale], [c0, c1, c2, c3]) = (self.spans[piece as usize], block[piece as usize]);
                        let s = (value - start) * scale;
                        for lane in 0..BLOCK {
                            sums[lane] = c0[lane] + s * (c1[lane] + s * (c2[lane] + s * c3[lane]));
                        }
                    }
                    for lane in 0..BLOCK.min(width - first) {
                        for (cell, sums) in out.column(first + lane).iter_mut().zip(&self.rows) {
                            *cell = sums[lane];
                        }
                    }
                }
            },
        );
    }

    pub fn make(&mut self, knots: &[f64]) {
        vectorised(
            #[inline(always)]
            || self.make_pieces(knots),
        );
    }

    #[inline(always)]
    fn make_pieces(&mut self, knots: &[f64]) {
        let (columns, [first, second]) = (knots.len() - 1, reflections(knots));
        self.spans.clear();
        self.blocks.clear();
        self.blocks.resize(columns.div_ceil(BLOCK) * (columns + 2), Default::default());
        for piece in 0..columns + 2 {
            let inner = piece.clamp(1, columns) - 1;
            let (start, length) = (knots[piece.max(1) - 1], knots[inner + 1] - knots[inner]);
            self.spans.push([start, length.recip()]);
            self.splines.clear();
            self.splines.resize(columns + 3, [0.0; 4]);
            self.splines[inner..inner + 4].copy_from_slice(&match piece {
                0 => [[1.0, -3.0, 0.0, 0.0], [0.0, 3.0, 0.0, 0.0], [0.0; 4], [0.0; 4]],
                _ if piece > columns => [[0.0; 4], [0.0; 4], [0.0, -3.0, 0.0, 0.0], [1.0, 3.0, 0.0, 0.0]],
                _ => b_splines(knots, inner),
            });
            first.apply(&mut self.splines);
            second.apply(&mut self.splines);
            for (column, cubic) in self.splines[3..].iter().enumerate() {
                for (power, &coefficient) in cubic.iter().enumerate() {
                    self.blocks[column / BLOCK * (columns + 2) + piece][power][column % BLOCK] = coefficient;
                }
            }
        }
    }
}

/// The four B-splines that are not zero between a knot and the next, by de Boor's recurrence.
#[inline(always)]
fn b_splines(knots: &[f64], at: usize) -> [Cubic; 4] {
    let (start, length) = (knots[at], knots[at + 1] - knots[at]);
    let mut splines = [[1.0, 0.0, 0.0, 0.0], [0.0; 4], [0.0; 4], [0.0; 4]];
    for degree in 1..4 {
        let mut next = [[0.0; 4]; 4];
        for r in 0..degree {
            let (left, right) = (knots[(at + 1 + r).saturating_sub(degree)], knots[(at + 1 + r).min(knots.len() - 1)]);
            let inverse_span = (right - left).recip();
            let (rising, falling, slope) =
                ((start - left) * inverse_span, (right - start) * inverse_span, length * inverse_span);
            let [c0, c1, c2, _] = splines[r];
            for (power, raised) in [0.0, c0, c1, c2].into_iter().enumerate() {
                next[r][power] += falling * splines[r][power] - slope * raised;
                next[r + 1][power] += rising * splines[r][power] + slope * raised;
            }
        }
        splines = next;
    }
    splines
}

/// A Householder reflection of the B-splines, with the few entries of its vector that are not zero.
/// The first is the pivot.
#[derive(Clone, Copy)]
struct Reflection([(usize, f64); 4]);

impl Reflection {
    /// The reflection that LINPACK, and so R, chooses for this vector.
    #[inline(always)]
    fn new(mut entries: [(usize, f64); 4]) -> Self {
        let length = entries.iter().map(|(_, value)| value * value).sum::<f64>().sqrt();
        let scale = if entries[0].1 < 0.0 { -length } else { length }.recip();
        entries.iter_mut().for_each(|(_, value)| *value *= scale);
        entries[0].1 += 1.0;
        let scale = entries[0].1.sqrt().recip();
        Self(entries.map(|(at, value)| (at, value * scale)))
    }

    #[inline(always)]
    fn apply(self, splines: &mut [Cubic]) {
        let mut along = [0.0; 4];
        for (at, value) in self.0 {
            along = std::array::from_fn(|power| along[power] + value * splines[at][power]);
        }
        for (at, value) in self.0 {
            splines[at] = std::array::from_fn(|power| splines[at][power] - value * along[power]);
        }
    }
}

/// The two reflections that gather the curvatures at the ends in the second and third B-spline.
#[inline(always)]
fn reflections(knots: &[f64]) -> [Reflection; 2] {
    let columns = knots.len() - 1;
    // The second derivatives of the three B-splines at a boundary are in the ratio 1 : -(1 + ratio) : ratio.
    let left = (knots[1] - knots[0]) / (knots[2.min(columns)] - knots[0]);
    let right = (knots[columns] - knots[columns - 1]) / (knots[columns] - knots[columns.saturating_sub(2)]);
    let first = Reflection::new([(1, -1.0 - left), (2, left), (0, 0.0), (0, 0.0)]);
    let bend = |at: usize| [right, -1.0 - right, 1.0].get(at.wrapping_sub(columns)).copied().unwrap_or(0.0);
    let pivot = bend(2) - first.0[1].1 * (first.0[0].1 * bend(1) + first.0[1].1 * bend(2));
    let entry = |at: usize| (at, if at > 2 { bend(at) } else { 0.0 });
    [first, Reflection::new([(2, pivot), entry(columns), entry(columns + 1), entry(columns + 2)])]
}
