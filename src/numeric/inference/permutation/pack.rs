//! Tests laid out in f32 for the CPU's and the GPU's kernel.
//!
//! A strand is some tests of one family that share a basis. A tile puts 16 strands side by side,
//! one in each lane, and has a plane for each test of its longest. So many targets of one group and
//! one target each of many groups fill the lanes alike.

use std::ops::Range;

use rayon::prelude::*;

use super::exact::{Group, Test};
use crate::base::{parallel::split_mut, vectors::dot};

pub(crate) const LANES: usize = 16;
pub(crate) type Lanes = [f32; LANES];

/// The most columns of a basis in one pass over the rows: with four shuffles, all their sums fit
/// the registers of AVX-512 and of a GPU's thread.
pub(crate) const MOST_COLUMNS: usize = 6;

/// A threshold that no test reaches, for a lane that holds none.
const UNREACHABLE: f32 = 2.0;

#[derive(Clone)]
pub(super) struct Strand<'a> {
    pub group: &'a Group,
    /// The family's number in the round, and the tests' numbers in the family.
    pub family: usize,
    pub numbers: Range<usize>,
    pub tests: &'a [Test],
    /// Whether the family has other tests, so that maxima matter.
    pub shared: bool,
}

pub(crate) struct Tile {
    pub planes: Range<usize>,
    pub keeps_maxima: bool,
    /// The basis once more with one value for all lanes, if they share it. So it fits the L1 cache.
    pub common_basis: Option<Vec<f32>>,
}

pub(crate) struct Pack {
    pub rows: usize,
    /// A basis has `passes * columns` columns, the last ones zero if need be.
    pub passes: usize,
    pub columns: usize,
    pub tiles: Vec<Tile>,
    /// Unit residuals, by plane and row.
    pub residuals: Vec<Lanes>,
    /// By tile, pass, row and column; the very first column is the tested term's.
    pub bases: Vec<Lanes>,
    /// By plane: the partial r² from which a shuffle counts.
    pub thresholds: Vec<Lanes>,
}

/// What a kernel found for some shuffles.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// By plane and lane: shuffles that are surely at least as extreme.
    pub counts: Vec<u32>,
    /// The comparisons that f32 cannot decide: an index into `counts`, and a shuffle.
    pub doubtful: Vec<[u32; 2]>,
    /// By tile, then shuffle: lower and upper bounds on each strand's largest partial r². Tiles
    /// that keep none come last, and are left off.
    pub maxima: Vec<[Lanes; 2]>,
}

impl Pack {
    /// `strands` have the same numbers of rows and columns, those that are `shared` first.
    pub(super) fn new(strands: &[Strand<'_>]) -> Self {
        let (rows, rank) = strands[0].group.models[strands[0].tests[0].model].basis.shape();
        let passes = rank.div_ceil(MOST_COLUMNS);
        let columns = rank.div_ceil(passes);
        let mut planes = 0;
        let tile = |strands: &[Strand<'_>]| {
            let start = planes;
            planes += strands.iter().map(|strand| strand.tests.len()).max().unwrap_or_default();
            Tile { planes: start..planes, keeps_maxima: strands[0].shared, common_basis: None }
        };
        let mut tiles: Vec<Tile> = strands.chunks(LANES).map(tile).collect();
        let (mut residuals, mut thresholds) = (vec![[0.0; LANES]; planes * rows], vec![[UNREACHABLE; LANES]; planes]);
        let mut bases = vec![[0.0; LANES]; tiles.len() * passes * rows * columns];

        let depths = || tiles.iter().map(|tile| tile.planes.len());
        let outputs =
            (split_mut(&mut residuals, depths().map(|depth| depth * rows)), split_mut(&mut thresholds, depths()));
        let work = strands.par_chunks(LANES).zip(outputs).zip(bases.par_chunks_mut(passes * rows * columns));
        work.for_each_init(Vec::new, |values, ((strands, (residuals, thresholds)), bases)| {
            for (lane, strand) in strands.iter().enumerate() {
                let model = &strand.group.models[strand.tests[0].model];
                // A reflection turns the basis so that its first column is the tested direction.
                let mut mirror =
                    nalgebra::DVector::from_column_slice(&model.directions[strand.tests[0].direction].coordinates);
                mirror[0] += 1.0_f64.copysign(mirror[0]);
                let image = &model.basis * &mirror * (2.0 / mirror.norm_squared());
                for (column, axis) in model.basis.column_iter().enumerate() {
                    let out = bases[column / columns * rows * columns + column % columns..].iter_mut().step_by(columns);
                    out.zip(axis.iter().zip(&image))
                        .for_each(|(out, (value, image))| out[lane] = (value - image * mirror[column]) as f32);
                }
                for ((test, residuals), thresholds) in
                    strand.tests.iter().zip(residuals.chunks_exact_mut(rows)).zip(&mut *thresholds)
                {
                    model.reduced_residuals(test, values);
                    let scale = dot(values, values).sqrt().recip();
                    residuals.iter_mut().zip(&*values).for_each(|(out, value)| out[lane] = (value * scale) as f32);
                    thresholds[lane] = (test.threshold / (test.threshold + model.df)) as f32;
                }
            }
        });
        for ((tile, strands), basis) in
            tiles.iter_mut().zip(strands.chunks(LANES)).zip(bases.chunks(passes * rows * columns))
        {
            // A family's strands in kernels all have the one model without gaps.
            if strands.iter().all(|strand| strand.family == strands[0].family) {
                tile.common_basis = Some(basis.iter().map(|lanes| lanes[0]).collect());
            }
        }
        Self { rows, passes, columns, tiles, residuals, bases, thresholds }
    }

    /// How far an entry of QᵀPe may be off in f32, and how far a sum of their squares. A dot
    /// product of two unit vectors loses at most one rounding for each row; the rest covers the
    /// inputs, the division and the threshold.
    pub fn doubts(&self) -> (f32, f32) {
        let entry = (self.rows + 16) as f32 * f32::EPSILON * 0.51;
        let rank = (self.passes * self.columns) as f32;
        (entry, 2.0 * entry * rank.sqrt() + rank * (entry * entry + f32::EPSILON))
    }

    /// The multiplications for one shuffle.
    pub fn products(&self) -> usize {
        self.residuals.len() * LANES * self.passes * self.columns
    }

    pub fn tiles_with_maxima(&self) -> usize {
        self.tiles.partition_point(|tile| tile.keeps_maxima)
    }
}
