//! The screen of a scan, as the CPU's and the GPU's kernel see it: one product of unit residuals in 16-bit
//! integers, and a test that passes every pair that could be a hit.
//!
//! A candidate x and a target y are each residualised on their own rows, and are zero in their gaps. Their fit lacks
//! the rows S that either lacks. Let those have the joint leverage λ = 1 − h, and hold the shares p of x's squares and
//! q of y's. Taking them out leaves at least 1 − p/h and 1 − q/h of the squares. It moves xᵀy by at most λ√(pq)/h,
//! since x or y is zero in each such row. So a pair whose partial r² reaches θ has
//!
//! (h·(|xᵀy| + doubt) + λ√(pq))² ≥ θ·(h − p)·(h − q).
//!
//! Any m rows hold at most m·τ + Σ max(xᵢ² − τ, 0) of the squares, whatever τ is. That bounds p and q.

mod choice;
pub(crate) mod cpu;

use std::ops::Range;

pub(crate) use choice::Screen;

use crate::base::vectors::{dot, vectorised};

/// Candidates and targets that lie side by side, and so make one tile.
pub(crate) const QUAD: usize = 4;
pub(crate) const PANEL: usize = 16;

/// Rows whose products cannot overflow 32 bits, since no column is longer there than [`LENGTH`].
pub(crate) const SEGMENT: usize = 512;
const LENGTH: f64 = 32_000.0;

/// τ times the rows. It gives the least bound where normal values lack one row in 40.
const LEVEL: f64 = 5.0;

/// Taken from h − p and h − q. It covers the test's own rounding, and keeps any pair that is near to losing its rank.
pub(crate) const MARGIN: f32 = 0.01;

/// What the test knows of a column: the places of its fields in a [`Pack`]. `shaders/screen.wgsl` gets them as constants.
pub(crate) mod field {
    /// What turns its integers into a unit vector.
    pub const SCALE: usize = 0;
    /// How far that vector may be off.
    pub const DOUBT: usize = 1;
    /// θ, for its own degrees of freedom.
    pub const THRESHOLD: usize = 2;
    /// Its gaps' part of λ.
    pub const LEVERAGE: usize = 3;
    /// Its gaps' m·τ.
    pub const REACH: usize = 4;
    /// Its Σ max(xᵢ² − τ, 0).
    pub const EXCESS: usize = 5;
    pub const COUNT: usize = 6;
}

/// What a column's owner says of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    pub threshold: f64,
    pub leverage: f64,
    /// Its gaps, as a share of the rows.
    pub gaps: f64,
    pub excess: f64,
}

/// So that no vector is loaded from two cache lines.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u32; PANEL]);

/// Columns in strips of `WIDTH`. A strip has each pair of rows of all its columns together, and then their fields.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pack<const WIDTH: usize> {
    /// Pairs of rows, padded to a multiple of four.
    pub pairs: usize,
    pub columns: usize,
    lines: Vec<Line>,
}

/// One strip of a [`Pack`].
pub(crate) struct Strip<'a, const WIDTH: usize>(&'a mut [[u32; WIDTH]]);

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
                let (scale, mut whole) = (LENGTH / longest.sqrt(), [[0_u16; 2]; SEGMENT / 2]);
                for (pairs, values) in pairs.chunks_mut(SEGMENT / 2).zip(values.chunks(SEGMENT)) {
                    for (whole, value) in whole.as_flattened_mut().iter_mut().zip(values) {
                        *whole = (value * scale + ROUNDING).to_bits() as u16;
                    }
                    pairs.iter_mut().zip(&whole).for_each(|(pair, whole)| pair[lane] = bytemuck::cast(*whole));
                }
                1.0 / (scale * square.sqrt())
            },
        );
        // Half a unit in each row, its product with the partner's, and the rounding of the segments' sums in f32.
        let moved = 0.5 * scale * (values.len() as f64).sqrt();
        let rounding = (values.len().div_ceil(SEGMENT) + 8) as f64 * f64::from(f32::EPSILON);
        let doubt = moved * (1.0 + moved) + rounding;
        let Profile { threshold, leverage, gaps, excess } = profile;
        for (field, value) in fields.iter_mut().zip([scale, doubt, threshold, leverage, gaps * LEVEL, excess]) {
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
    let level = LEVEL * square / rows as f64;
    let sums = vectorised(
        #[inline(always)]
        || {
            let mut sums = [0.0; 16];
            for line in values.as_chunks::<16>().0 {
                for (sum, value) in sums.iter_mut().zip(line) {
                    *sum += if value * value > level { value * value - level } else { 0.0 };
                }
            }
            sums
        },
    );
    sums.iter().sum::<f64>() / square
}

/// The pairs that pass: by strip of candidates and then of targets, 16 bits for each of the four candidates.
/// The padding's bits mean nothing.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Passed {
    pub tiles: Vec<[u16; QUAD]>,
    pub targets: usize,
}

impl Passed {
    pub fn none(candidates: &Pack<QUAD>, targets: &Pack<PANEL>) -> Self {
        Self { tiles: vec![[0; QUAD]; candidates.strips() * targets.strips()], targets: targets.columns }
    }

    /// Lists the targets that pass with any of some candidates' columns.
    pub fn partners(&self, columns: Range<usize>, out: &mut Vec<u32>) {
        let panels = self.targets.div_ceil(PANEL);
        out.clear();
        for column in columns.clone() {
            for (panel, tile) in self.tiles[column / QUAD * panels..][..panels].iter().enumerate() {
                let mut bits = tile[column % QUAD];
                while bits != 0 {
                    let target = panel * PANEL + bits.trailing_zeros() as usize;
                    out.extend((target < self.targets).then_some(target as u32));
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
