//! Permutation tests as the CPU's and the GPU's kernel see them: in f32, sixteen side by side.
//!
//! A strand is some tests of one family that share a basis. A tile puts up to 16 strands side by
//! side, one in each lane, and has a plane for each test of its longest. So many targets, many
//! terms and many groups fill the lanes alike.

pub(crate) mod cpu;
mod shuffles;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
pub(crate) use shuffles::{Shuffle, Shuffles};

pub(crate) const LANES: usize = 16;
pub(crate) type Lanes = [f32; LANES];

/// The most columns of a basis in one pass over the rows: with four shuffles, all their sums fit
/// the registers of AVX-512 and of a GPU's thread.
pub(crate) const MOST_COLUMNS: usize = 6;

/// One row of a tile, on a cache line of its own.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub Lanes);

/// Where a tile's orthonormal basis and its tested directions are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Layout {
    /// Each lane has its own basis, whose first column is the tested direction.
    Own,
    /// All lanes have one such basis.
    Shared,
    /// All lanes have one basis, and each its own direction. That costs a column more, and lets
    /// hundreds of tested terms share one copy of the design.
    Directed,
}

pub(crate) struct Tile {
    pub planes: Range<usize>,
    /// Unit residuals, by plane and row.
    pub residuals: Vec<Line>,
    /// The lanes' bases or their directions, as the layout says.
    pub own: Vec<Line>,
    /// Which of the pack's bases it shares, if any.
    pub basis: usize,
    /// For each row, a bit for each lane that misses it. Residuals and bases are zero there. Empty
    /// if no lane misses any.
    pub gaps: Vec<u16>,
}

pub(crate) struct Pack {
    pub rows: usize,
    /// A basis has `passes * columns` columns, the last ones zero if need be. It lies by pass, row
    /// and column.
    pub passes: usize,
    pub columns: usize,
    pub layout: Layout,
    pub keeps_maxima: bool,
    pub tiles: Vec<Tile>,
    pub bases: Vec<Vec<f32>>,
    /// By plane: the partial r² from which a shuffle counts. Above 1 in a lane that holds no test.
    pub thresholds: Vec<Lanes>,
}

/// What a kernel found for some shuffles.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// By plane and lane: shuffles that are surely at least as extreme.
    pub counts: Vec<u32>,
    /// The comparisons that f32 cannot decide: an index into `counts`, and a shuffle.
    pub doubtful: Vec<[u32; 2]>,
    /// By tile, then shuffle: lower and upper bounds on each strand's largest partial r², if the
    /// pack keeps them.
    pub maxima: Vec<[Lanes; 2]>,
}

impl Pack {
    /// How far an entry of QᵀPe may be off in f32, and how far a sum of their squares. A dot
    /// product of two unit vectors loses at most one rounding for each row; the rest covers the
    /// inputs, the division and the threshold.
    pub fn doubts(&self) -> (f32, f32) {
        let entry = (self.rows + 16) as f32 * f32::EPSILON * 0.51;
        let (rank, apart) = ((self.passes * self.columns) as f32, f32::from(self.layout == Layout::Directed));
        (entry, 2.0 * entry * (rank.sqrt() + apart) + (rank + apart) * (entry * entry + f32::EPSILON))
    }

    /// The multiplications for one plane and one shuffle.
    pub fn plane_products(&self) -> usize {
        LANES * self.rows * self.passes * self.columns
    }

    /// The tiles for which a tally has maxima.
    pub fn tiles_with_maxima(&self) -> usize {
        if self.keeps_maxima { self.tiles.len() } else { 0 }
    }

    pub fn tile_of(&self, plane: usize) -> usize {
        self.tiles.partition_point(|tile| tile.planes.end <= plane)
    }
}
