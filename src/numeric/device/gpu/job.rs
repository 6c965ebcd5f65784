//! The layout that `shaders/job.wgsl` reads, and the order of the products that come back.

use std::ops::AddAssign;

use bytemuck::{Pod, Zeroable};

use crate::numeric::moments::CrossProducts;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GramHeader {
    pub segment_count: u32,
    pub tile_count: u32,
    pub terms: u32,
    pub held_terms: u32,
    pub sent_terms: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Segment {
    pub first_tile: u32,
    pub rows: u32,
    pub stride: u32,
    pub targets: u32,
    pub start: u32,
    pub design_start: u32,
    pub sent_start: u32,
    pub narrow: u32,
}

/// Values from one column of a segment to the next. Rows are read in twos, and columns that lie a
/// multiple of 256 bytes apart would conflict in AMD's memory channels.
#[inline]
pub(super) fn stride(rows: usize) -> usize {
    let even = rows.next_multiple_of(2);
    if even > 0 && even.is_multiple_of(32) { even + 2 } else { even }
}

/// How a segment's products are laid out in 2x2 tiles, as `shaders/gram.wgsl` describes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub terms: usize,
    pub wanted: CrossProducts,
}

impl Tiling {
    /// The number of terms that are also right factors of a product: all for XᵀX, and none for XᵀY alone.
    #[inline]
    pub fn held_terms(self) -> usize {
        self.terms - self.wanted.first_column(self.terms)
    }

    /// The tiles ahead of those whose right columns are the pair `pair`.
    #[inline]
    fn tiles_before(self, pair: usize) -> usize {
        let in_triangle = pair.min(self.held_terms() / 2);
        in_triangle * (in_triangle + 1) / 2 + (pair - in_triangle) * self.terms.div_ceil(2)
    }

    #[inline]
    pub fn tiles(self, targets: usize) -> usize {
        self.tiles_before((self.held_terms() + targets).div_ceil(2))
    }

    /// The index, among a segment's entries, of the product of term `i` with column `j >= i`. Those of one `j` are adjacent.
    #[inline]
    pub fn entry(self, i: usize, j: usize) -> usize {
        let right = j - self.wanted.first_column(self.terms);
        2 * (self.tiles_before(right / 2) + self.tiles_before(right.div_ceil(2))) + i
    }
}

/// Rows in a segment. Wide designs take longer ones, so that what comes back stays a tenth of what
/// was sent; narrow ones take shorter ones, so that a long group makes enough threads.
pub(super) fn segment_rows(terms: usize) -> usize {
    // The widest designs would otherwise pass `Load::LIMIT` in one segment.
    if terms > 512 { 512 } else { (16 * terms).clamp(256, 1024) }
}

/// What some segments need of each limited resource of a submission.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub segments: usize,
    /// Values sent, if none is narrow.
    pub sent: usize,
    /// Values that the shaders read: those sent, and the reweighted copy of a resident design.
    pub held: usize,
    pub tiles: usize,
    pub products: usize,
}

impl Load {
    /// The most in one of a run's first submissions. Each buffer is within WebGPU's default limits, and the products
    /// take a slow integrated GPU a tenth of the 2 s after which Windows resets it.
    pub const LIMIT: Self = Self { segments: 65_535, sent: 2 << 20, held: 8 << 20, tiles: 1 << 18, products: 1 << 29 };

    /// The most in a submission that is `size` times as large, up to the four times that still fit WebGPU's limits.
    pub fn limit(size: f64) -> Self {
        let (Self { segments, sent, held, tiles, products }, size) = (Self::LIMIT, (size as usize).clamp(1, 4));
        Self { segments, sent: size * sent, held: size.min(2) * held, tiles: size * tiles, products: size * products }
    }

    /// How many times [`Self::LIMIT`] it sends or multiplies, whichever is more.
    pub fn size(self) -> f64 {
        (self.sent as f64 / Self::LIMIT.sent as f64).max(self.products as f64 / Self::LIMIT.products as f64)
    }

    fn amounts(self) -> [usize; 5] {
        [self.segments, self.sent, self.held, self.tiles, self.products]
    }

    /// Whether `copies` of this load fit in `room`.
    pub fn fits(self, copies: usize, room: Self) -> bool {
        self.amounts().into_iter().zip(room.amounts()).all(|(amount, room)| amount * copies <= room)
    }

    pub fn plus(self, other: Self) -> Self {
        let (first, second) = (self.amounts(), other.amounts());
        let [segments, sent, held, tiles, products] = std::array::from_fn(|at| first[at] + second[at]);
        Self { segments, sent, held, tiles, products }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        *self = self.plus(other);
    }
}
