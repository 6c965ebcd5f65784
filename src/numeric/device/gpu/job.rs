//! The layout that `shaders/job.wgsl` reads, and the order of the products that come back.

use std::ops::AddAssign;

use bytemuck::{Pod, Zeroable};

use crate::numeric::moments::Wanted;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Job {
    pub segment_count: u32,
    pub tile_count: u32,
    pub terms: u32,
    pub triangle_tiles: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Segment {
    pub first_tile: u32,
    pub rows: u32,
    pub targets: u32,
    pub term_start: u32,
    pub target_start: u32,
    pub design_start: u32,
}

/// How a segment's products are laid out in 2x2 tiles, as `shaders/gram.wgsl` describes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub terms: usize,
    pub wanted: Wanted,
}

impl Tiling {
    #[inline]
    pub fn triangle_tiles(self) -> usize {
        let pairs = self.wanted.first_column(self.terms).abs_diff(self.terms) / 2;
        pairs * (pairs + 1) / 2
    }

    #[inline]
    pub fn tiles(self, targets: usize) -> usize {
        self.triangle_tiles() + self.terms.div_ceil(2) * (self.terms % 2 + targets).div_ceil(2)
    }

    /// The index, among a segment's entries, of the product of term `i` with column `j >= i`.
    #[inline]
    pub fn entry(self, i: usize, j: usize) -> usize {
        let (pair, whole_pairs) = (j / 2, self.terms / 2);
        let first_tile = match pair.checked_sub(whole_pairs) {
            None => pair * (pair + 1) / 2,
            Some(later) => self.triangle_tiles() + later * self.terms.div_ceil(2),
        };
        4 * (first_tile + i / 2) + 2 * (j % 2) + i % 2
    }
}

/// Rows in a segment. Wide designs take longer ones, so that what comes back stays a tenth of what
/// was sent; narrow ones take shorter ones, so that a long group makes enough threads.
pub(super) fn segment_rows(terms: usize) -> usize {
    // The widest designs would otherwise pass `Load::LIMIT` in one segment.
    if terms > 512 { 512 } else { (16 * terms).clamp(256, 1024) }
}

/// What some segments take up in a submission.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub segments: usize,
    /// Values sent.
    pub values: usize,
    /// Values of a resident design that are weighted anew.
    pub weighted: usize,
    pub tiles: usize,
    pub products: usize,
}

impl Load {
    /// The most in one submission. Each buffer is within WebGPU's default limits, and the products
    /// take a slow integrated GPU a tenth of the 2 s after which Windows resets it.
    pub const LIMIT: Self =
        Self { segments: 65_535, values: 2 << 20, weighted: 8 << 20, tiles: 1 << 18, products: 1 << 29 };

    fn amounts(self) -> [usize; 5] {
        [self.segments, self.values, self.weighted, self.tiles, self.products]
    }

    /// Whether `copies` of this load fit in `room`.
    pub fn fits(self, copies: usize, room: Self) -> bool {
        self.amounts().into_iter().zip(room.amounts()).all(|(amount, room)| amount * copies <= room)
    }

    pub fn with(self, other: Self, combine: impl Fn(usize, usize) -> usize) -> Self {
        let (ours, theirs) = (self.amounts(), other.amounts());
        let [segments, values, weighted, tiles, products] = std::array::from_fn(|at| combine(ours[at], theirs[at]));
        Self { segments, values, weighted, tiles, products }
    }

    pub fn plus(self, other: Self) -> Self {
        self.with(other, |ours, theirs| ours + theirs)
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        *self = self.plus(other);
    }
}
