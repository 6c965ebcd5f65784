//! The data that the CPU's and the GPU's permutation kernels share. Both work in f32, on 16 tests at a time.
//!
//! A tile has 16 lanes. Each lane holds a run of tests of one family that share a basis. Plane i of a tile is the i-th
//! test of every lane. This fills the lanes whether there are many targets, many terms or many groups.

pub(crate) mod cpu;
mod shuffles;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
pub(crate) use shuffles::{Shuffle, Shuffles};

pub(crate) const LANES: usize = 16;
pub(crate) type LaneValues = [f32; LANES];

/// The most columns of a basis in one pass over the rows. With four shuffles, all their sums then fit in the registers
/// of AVX-512 and of a GPU's thread.
pub(crate) const MAX_COLUMNS: usize = 6;

/// The most planes in a tile. It is a power of two.
pub(crate) const MAX_PLANES: usize = 128;

/// One row of a tile, on a cache line of its own.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct LaneRow(pub LaneValues);

/// Where a tile's orthonormal basis and its tested directions are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BasisLayout {
    /// Each lane has its own basis, whose first column is the tested direction.
    PerLane,
    /// All lanes share one basis, whose first column is the tested direction.
    Shared,
    /// All lanes have one basis, and each its own direction. That costs a column more, and lets
    /// hundreds of tested terms share one copy of the design.
    Directed,
}

pub(crate) struct TestTile {
    pub planes: Range<usize>,
    /// Unit residuals, by plane and row.
    pub residuals: Vec<LaneRow>,
    /// The lanes' bases for [`BasisLayout::PerLane`], or their directions for [`BasisLayout::Directed`].
    pub lane_columns: Vec<LaneRow>,
    /// Which of the pack's bases it shares, if any.
    pub basis: usize,
    /// For each row, a bit for each lane that misses it. Residuals and bases are zero there. Empty
    /// if no lane misses any.
    pub gaps: Vec<u16>,
}

pub(crate) struct TestPack {
    pub rows: usize,
    /// A basis has `passes * columns` columns, the last ones zero if need be. It lies by pass, row
    /// and column.
    pub passes: usize,
    pub columns: usize,
    pub layout: BasisLayout,
    pub keeps_maxima: bool,
    pub tiles: Vec<TestTile>,
    pub bases: Vec<Vec<f32>>,
    /// By plane: the smallest partial r² that counts as at least the observed one. Above 1 in a lane that holds no
    /// test.
    pub thresholds: Vec<LaneValues>,
}

/// A kernel's results for some shuffles.
#[derive(Debug, Default)]
pub(crate) struct PermutationCounts {
    /// By plane and lane: the number of shuffles whose statistic is certainly at least the observed one.
    pub counts: Vec<u32>,
    /// The comparisons that f32 cannot decide: an index into `counts`, and a shuffle.
    pub undecided: Vec<[u32; 2]>,
    /// By tile, then shuffle, if the pack keeps them.
    pub maxima: Vec<Maxima>,
}

/// Bounds on each lane's partial r² under one shuffle.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Maxima {
    /// A lower bound on the largest.
    pub low: LaneValues,
    /// The highest upper bound. It is raised a little, so that its last bits name its plane in the tile.
    pub high: LaneValues,
    /// An upper bound for all other planes. So if the largest is in doubt, mostly only one test is redone.
    pub second: LaneValues,
}

impl Maxima {
    #[inline(always)]
    fn named(high: f32, plane: usize) -> f32 {
        f32::from_bits((high.to_bits() | (MAX_PLANES as u32 - 1)) + 1 + plane as u32)
    }

    /// The plane that a lane's highest bound names.
    pub fn plane(&self, lane: usize) -> usize {
        self.high[lane].to_bits() as usize % MAX_PLANES
    }
}

impl TestPack {
    /// Bounds on the f32 error of dᵀPe, whose sum is `depth` additions deep, and of a sum of squares of k entries of
    /// c = QᵀPe. One rounding errs by at most u, which is `ulps` times ε.
    ///
    /// A dot product of unit vectors over n rows is off by at most δ = n·u, to first order (Higham, 2002, section
    /// 3.1). Another 16 roundings cover the inputs, the division and the threshold. Since ‖c‖ ≤ 1, the sum of squares
    /// is off by at most 2δ√k + k·(δ² + 2u). A separate direction adds one more square.
    pub fn error_bounds(&self, ulps: f32, depth: usize) -> (f32, f32) {
        let unit = ulps * f32::EPSILON;
        let [along, entry] = [depth, self.rows].map(|additions| (additions + 16) as f32 * unit * 1.02);
        let (rank, directed) = ((self.passes * self.columns) as f32, f32::from(self.layout == BasisLayout::Directed));
        (along, 2.0 * entry * (rank.sqrt() + directed) + (rank + directed) * (entry * entry + 2.0 * unit))
    }

    /// The multiplications for one plane and one shuffle.
    pub fn plane_products(&self) -> usize {
        LANES * self.rows * self.passes * self.columns
    }

    /// The number of tiles for which the kernels return maxima.
    pub fn tiles_with_maxima(&self) -> usize {
        if self.keeps_maxima { self.tiles.len() } else { 0 }
    }

    pub fn tile_of(&self, plane: usize) -> usize {
        self.tiles.partition_point(|tile| tile.planes.end <= plane)
    }
}
