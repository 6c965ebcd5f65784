//! The screen of a scan, as the CPU's and the GPU's kernels share it: the dot products of unit residual vectors in
//! 16-bit integers, and a test that passes every pair that could be a hit.
//!
//! A candidate x and a target y are each residualised on their own rows, and are zero in their missing rows. Their
//! joint fit omits the rows S that either misses. Let S have the leverage λ = 1 − h, and hold the fractions p of x's
//! sum of squares and q of y's. Removing S leaves at least 1 − p/h and 1 − q/h of those sums. It moves xᵀy by at most
//! λ√(pq)/h, since x or y is zero in each row of S. So a pair whose partial r² reaches θ has
//!
//! (h·(|xᵀy| + error) + λ√(pq))² ≥ θ·(h − p)·(h − q).
//!
//! Any m rows hold at most m·τ + Σ max(xᵢ² − τ, 0) of the squares, whatever τ is. That bounds p and q.

mod choice;
pub(crate) mod cpu;

use std::ops::Range;

pub(crate) use choice::{Screen, WholeScan};

use crate::base::vectors::{dot, vectorised};

/// The columns in a strip of candidates and in a strip of targets. One of each makes a tile of products.
pub(crate) const QUAD: usize = 4;
pub(crate) const PANEL: usize = 16;

/// Rows that are summed in 32-bit integers. Over these, each column's norm is at most about [`MAX_NORM`], so |xᵀy| ≤
/// ‖x‖·‖y‖ < 2³¹.
pub(crate) const SEGMENT: usize = 512;
const MAX_NORM: f64 = 32_000.0;

/// τ times the number of rows. It gives the tightest bound for normal values with one row in 40 missing.
const CUTOFF: f64 = 5.0;

/// Subtracted from h − p and h − q. It covers the test's own rounding, and passes any pair that is nearly rank
/// deficient.
pub(crate) const MARGIN: f32 = 0.01;

/// What the test knows of a column: the places of its fields in a [`Pack`]. `shaders/pairs.wgsl` gets them as constants.
pub(crate) mod field {
    /// The factor that turns its integers into a unit vector.
    pub const SCALE: usize = 0;
    /// A bound on the error that this column causes in a product of unit vectors.
    pub const ERROR: usize = 1;
    /// θ, for its own degrees of freedom.
    pub const THRESHOLD: usize = 2;
    /// The leverage of its missing rows, which is its part of λ.
    pub const LEVERAGE: usize = 3;
    /// m·τ for its m missing rows.
    pub const GAP_BOUND: usize = 4;
    /// Its Σ max(xᵢ² − τ, 0).
    pub const EXCESS: usize = 5;
    pub const COUNT: usize = 6;
}

/// The inputs of the test for one column. [`field`] describes them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    pub threshold: f64,
    pub leverage: f64,
    /// The fraction of its rows that are missing.
    pub gaps: f64,
    pub excess: f64,
}

/// Aligned storage, so that no vector load spans two cache lines.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u32; PANEL]);

/// Columns in strips of `WIDTH`. A strip has each pair of rows of all its columns together, and then their fields.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pack<const WIDTH: usize> {
    /// Pairs of rows, padded to a multiple of four.
    pub pairs: usize,
    pub columns: usize,
    lines: Vec<CacheLine>,
}

/// One strip of a [`Pack`].
pub(crate) struct Strip<'a, const WIDTH: usize>(pub &'a mut [[u32; WIDTH]]);

impl<const WIDTH: usize> Pack<WIDTH> {
    /// Columns of zeros, which no test passes.
    pub fn new(rows: usize, columns: usize) -> Self {
        let pairs = rows.div_ceil(2).next_multiple_of(4);
        let words = columns.next_multiple_of(WIDTH) * (pairs + field::COUNT);
        let mut pack = Self { pairs, columns, lines: bytemuck::zeroed_vec(words.div_ceil(PANEL)) };
        pack.strips_mut().into_iter().for_each(|strip| strip.0[pairs + field::THRESHOLD] = [1_f32.to_bits(); WIDTH]);
        pack
    }

    pub fn strips(&self) -> usize {
        self.columns.div_ceil(WIDTH)
    }

    #[inline(always)]
    pub fn some_strips(&self, strips: Range<usize>) -> &[[u32; WIDTH]] {
        let length = self.pairs + field::COUNT;
        &bytemuck::cast_slice(&self.lines)[strips.start * length..strips.end * length]
    }

    /// A strip's integers and its fields.
    #[inline(always)]
    pub fn strip(&self, strip: usize) -> (&[[u32; WIDTH]], &[[f32; WIDTH]]) {
        let (pairs, fields) = self.some_strips(strip..strip + 1).split_at(self.pairs);
        (pairs, bytemuck::cast_slice(fields))
    }

    pub fn strips_mut(&mut self) -> Vec<Strip<'_, WIDTH>> {
        bytemuck::cast_slice_mut(&mut self.lines).chunks_exact_mut(self.pairs + field::COUNT).map(Strip).collect()
    }
}

impl<const WIDTH: usize> Strip<'_, WIDTH> {
    /// Writes residuals whose squares sum to `square`. They are padded with zeros to the pack's rows at least.
    pub fn put(&mut self, lane: usize, values: &[f64], square: f64, profile: Profile) {
        // Adding this rounds to a whole number, which it leaves in the lowest bits.
        const ROUNDING: f64 = (3_u64 << 51) as f64;
        let (pairs, fields) = self.0.split_at_mut(self.0.len() - field::COUNT);
        let scale = vectorised(
            #[inline(always)]
            || {
                let longest = values.chunks(SEGMENT).map(|values| dot(values, values)).fold(0.0, f64::max);
                let (scale, mut whole) = (MAX_NORM / longest.sqrt(), [[0_u16; 2]; SEGMENT / 2]);
                for (pairs, values) in pairs.chunks_mut(SEGMENT / 2).zip(values.chunks(SEGMENT)) {
                    for (whole, value) in whole.as_flattened_mut().iter_mut().zip(values) {
                        *whole = (value * scale + ROUNDING).to_bits() as u16;
                    }
                    pairs.iter_mut().zip(&whole).for_each(|(pair, whole)| pair[lane] = bytemuck::cast(*whole));
                }
                1.0 / (scale * square.sqrt())
            },
        );
        // Rounding to integers moves the unit vector by d ≤ scale·√n / 2, and so xᵀy by at most dx + dy + dx·dy ≤ dx·(1
        // + dx) + dy·(1 + dy). Adding the segments in f32 costs one more ε for each.
        let moved = 0.5 * scale * (values.len() as f64).sqrt();
        let rounding = (values.len().div_ceil(SEGMENT) + 8) as f64 * f64::from(f32::EPSILON);
        let error_bound = moved * (1.0 + moved) + rounding;
        let Profile { threshold, leverage, gaps, excess } = profile;
        for (field, value) in fields.iter_mut().zip([scale, error_bound, threshold, leverage, gaps * CUTOFF, excess]) {
            field[lane] = (value as f32).to_bits();
        }
    }

    /// Makes a column pass with every partner.
    pub fn exempt(&mut self, lane: usize) {
        self.0[self.0.len() - field::COUNT + field::LEVERAGE][lane] = 1_f32.to_bits();
    }
}

/// [`Profile::excess`] of padded residuals on so many `rows`, whose squares sum to `square`.
pub(crate) fn excess(values: &[f64], square: f64, rows: usize) -> f64 {
    let cutoff = CUTOFF * square / rows as f64;
    let sums = vectorised(
        #[inline(always)]
        || {
            let mut sums = [0.0; 16];
            for line in values.as_chunks::<16>().0 {
                for (sum, value) in sums.iter_mut().zip(line) {
                    *sum += if value * value > cutoff { value * value - cutoff } else { 0.0 };
                }
            }
            sums
        },
    );
    sums.iter().sum::<f64>() / square
}

/// The pairs that pass among a strip of candidates and four targets. Candidate i with target j is bit 4i + j.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PassedBlock {
    /// The first target's number, over 4.
    pub four: u32,
    pub bits: u16,
}

/// For each strip of candidates, the blocks in which a pair passes, in order. The padding's bits mean nothing.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Passed {
    pub by_quad: Vec<Vec<PassedBlock>>,
    targets: usize,
}

impl Passed {
    pub fn none(candidates: &Pack<QUAD>, targets: &Pack<PANEL>) -> Self {
        Self { by_quad: vec![Vec::new(); candidates.strips()], targets: targets.columns }
    }

    pub fn bits(&self, quad: usize, four: u32) -> u16 {
        let blocks = &self.by_quad[quad];
        blocks.binary_search_by_key(&four, |block| block.four).map_or(0, |at| blocks[at].bits)
    }

    /// At least the number of [`Self::partners`].
    pub fn count(&self, columns: Range<usize>) -> usize {
        let of_column = |column: usize| {
            self.by_quad[column / QUAD].iter().map(move |block| (block.bits >> (4 * (column % QUAD)) & 15).count_ones())
        };
        columns.flat_map(of_column).sum::<u32>() as usize
    }

    /// Lists the targets that pass with any of some candidates' columns.
    pub fn partners(&self, columns: Range<usize>, out: &mut Vec<u32>) {
        out.clear();
        for column in columns.clone() {
            for block in &self.by_quad[column / QUAD] {
                let mut bits = block.bits >> (4 * (column % QUAD)) & 15;
                while bits != 0 {
                    let target = 4 * block.four + bits.trailing_zeros();
                    out.extend(((target as usize) < self.targets).then_some(target));
                    bits &= bits - 1;
                }
            }
        }
        if columns.len() > 1 {
            out.sort_unstable();
            out.dedup();
        }
    }
}
