//! Arranges tests in lanes, tiles and packs, and writes them in f32 for the kernels.

use super::exact::{PatternDesign, PermutationTest};
use crate::{
    base::{
        error::Result,
        parallel::spread,
        progress::Progress,
        vectors::{dot, vectorised},
    },
    numeric::{
        device::permute::{BasisLayout, LANES, LaneRow, LaneValues, MAX_COLUMNS, MAX_PLANES, TestPack, TestTile},
        linalg::products::{ColumnView, add_combination},
    },
};

/// Beyond this many rows, f32 leaves so many comparisons undecided that f64 alone is as fast.
const MAX_F32_ROWS: usize = 16_384;

/// The most values in a pack of several tiles, and in one tile's residuals.
const PACK_VALUES: usize = 4 << 20;

/// The most values in one tile's own bases: half of WebGPU's default limit on a binding.
const MAX_PER_LANE_VALUES: usize = 16 << 20;

/// A threshold that no test reaches, for a lane that holds none.
const UNREACHABLE: f32 = 2.0;

/// Consecutive tests of one family that share a design. A lane holds one such run.
#[derive(Clone, Copy)]
pub(super) struct TestRun<'a> {
    pub design: &'a PatternDesign,
    /// The family's number in the round, and the first test's number in the family.
    pub family: usize,
    pub first: usize,
    pub tests: &'a [PermutationTest],
    /// Whether the family has other tests, so that maxima matter.
    pub needs_maxima: bool,
}

/// The runs that will fill the lanes of one tile.
pub(super) struct TilePlan<'a> {
    layout: BasisLayout,
    pub runs: Vec<TestRun<'a>>,
}

impl<'a> TestRun<'a> {
    fn rank(&self) -> usize {
        self.design.axes().len()
    }

    /// Cuts it into runs of at most `depth` tests.
    fn cut(self, depth: usize) -> impl Iterator<Item = Self> {
        let starts = (self.first..).step_by(depth);
        self.tests.chunks(depth).zip(starts).map(move |(tests, first)| Self { first, tests, ..self })
    }

    /// What the tiles of a pack must have in common.
    fn kind(&self) -> (usize, bool, bool) {
        (self.rank(), self.design.places.is_some(), self.needs_maxima)
    }
}

/// Gathers whole `runs` of tests into packs of tiles, each of which takes at most `products`
/// multiplications a shuffle if it can. Also returns the runs that no kernel takes.
pub(super) fn arrange<'a>(
    mut runs: Vec<TestRun<'a>>,
    rows: usize,
    products: usize,
) -> (Vec<Vec<TilePlan<'a>>>, Vec<TestRun<'a>>) {
    let (mut plans, mut loose, mut rest) = (Vec::new(), Vec::new(), Vec::new());
    let tiles = |layout, runs: &[TestRun<'a>]| -> Vec<TilePlan<'a>> {
        runs.chunks(LANES).map(|runs| TilePlan { layout, runs: runs.to_vec() }).collect()
    };
    runs.sort_by_key(|run| std::ptr::from_ref(run.design));
    for alike in runs.chunk_by(|a, b| std::ptr::eq(a.design, b.design)) {
        let (design, rank, targets) = (alike[0].design, alike[0].rank(), alike[0].tests.len());
        let deepest = (PACK_VALUES.min(products / rank) / (LANES * rows)).clamp(1, MAX_PLANES);
        let even = |planes: usize| planes.div_ceil(planes.div_ceil(deepest));
        let depth = even(targets.div_ceil(LANES));
        // The kernels also go over the rows that a target misses.
        if rows > MAX_F32_ROWS || 2 * design.rows < rows {
            rest.extend(alike);
        } else if rank > MAX_COLUMNS && alike.len() > 1 && alike.len() * targets >= LANES / 2 {
            plans
                .extend(tiles(BasisLayout::Directed, &alike.iter().flat_map(|run| run.cut(depth)).collect::<Vec<_>>()));
        } else if targets >= LANES {
            plans.extend(alike.iter().flat_map(|run| tiles(BasisLayout::Shared, &run.cut(depth).collect::<Vec<_>>())));
        } else if LANES * rows * rank.next_multiple_of(MAX_COLUMNS) > MAX_PER_LANE_VALUES {
            rest.extend(alike);
        } else {
            // A few runs still have to fill the lanes.
            let depth = even(targets.min((targets * runs.len()).div_ceil(LANES)));
            loose.extend(alike.iter().flat_map(|run| run.cut(depth)));
        }
    }
    loose.sort_by_key(|run| (run.kind(), usize::MAX - run.tests.len()));
    plans.extend(loose.chunk_by(|a, b| a.kind() == b.kind()).flat_map(|runs| tiles(BasisLayout::PerLane, runs)));
    plans.sort_by_key(TilePlan::kind);

    let (mut packs, mut values, mut planes) = (Vec::<Vec<TilePlan<'_>>>::new(), 0, 0);
    for plan in plans {
        let (depth, rank) = (plan.depth(), plan.runs[0].rank());
        // Few rows must not make more planes than one dispatch can take.
        let size = rows.max(16)
            * (LANES * depth + if plan.layout == BasisLayout::PerLane { LANES * rank } else { LANES + rank });
        (values, planes) = (values + size, planes + depth);
        let fits = values <= PACK_VALUES && planes * LANES * rows * rank <= products;
        match packs.last_mut() {
            Some(pack) if fits && pack[0].kind() == plan.kind() => pack.push(plan),
            _ => {
                (values, planes) = (size, depth);
                packs.push(vec![plan]);
            }
        }
    }
    (packs, rest)
}

impl TilePlan<'_> {
    fn kind(&self) -> (BasisLayout, usize, bool, bool) {
        let (rank, has_gaps, _) = self.runs[0].kind();
        (self.layout, rank, has_gaps, self.runs.iter().any(|run| run.needs_maxima))
    }

    fn depth(&self) -> usize {
        self.runs.iter().map(|run| run.tests.len()).max().unwrap_or_default()
    }

    fn shares_basis_with(&self, other: &Self) -> bool {
        let (first, second) = (&self.runs[0], &other.runs[0]);
        std::ptr::eq(first.design, second.design)
            && (self.layout == BasisLayout::Directed || first.family == second.family)
    }
}

/// Writes one of the packs that [`arrange`] gathered.
pub(super) fn pack(plans: &[TilePlan<'_>], rows: usize, progress: &Progress) -> Result<TestPack> {
    let (layout, rank, _, keeps_maxima) = plans[0].kind();
    let passes = rank.div_ceil(MAX_COLUMNS);
    let shape = Shape { rows, passes, columns: rank.div_ceil(passes) };
    let written = spread(plans).try_map(|plan| shape.tile(plan, progress))?;
    let (mut tiles, mut bases, mut thresholds) = (Vec::new(), Vec::new(), Vec::new());
    for (at, (plan, (tile, more))) in plans.iter().zip(written).enumerate() {
        if layout != BasisLayout::PerLane && (at == 0 || !plan.shares_basis_with(&plans[at - 1])) {
            let mut basis = vec![0.0; passes * rows * shape.columns];
            shape.write_basis(&plan.runs[0], layout == BasisLayout::Shared, |at, value| basis[at] = value);
            bases.push(basis);
        }
        let planes = thresholds.len()..thresholds.len() + more.len();
        tiles.push(TestTile { planes, basis: bases.len().saturating_sub(1), ..tile });
        thresholds.extend(more);
    }
    Ok(TestPack { rows, passes, columns: shape.columns, layout, keeps_maxima, tiles, bases, thresholds })
}

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    passes: usize,
    columns: usize,
}

impl Shape {
    /// A tile that does not yet know its place in the pack, and its planes' thresholds.
    fn tile(self, plan: &TilePlan<'_>, progress: &Progress) -> Result<(TestTile, Vec<LaneValues>)> {
        let (TilePlan { layout, runs }, rows) = (plan, self.rows);
        let column_count = match layout {
            BasisLayout::PerLane => self.passes * self.columns,
            BasisLayout::Shared => 0,
            BasisLayout::Directed => 1,
        };
        let (mut lane_columns, mut gaps) = (vec![LaneRow::default(); column_count * rows], Vec::new());
        for (lane, run) in runs.iter().enumerate() {
            let design = run.design;
            match layout {
                BasisLayout::PerLane => self.write_basis(run, true, |at, value| lane_columns[at].0[lane] = value),
                BasisLayout::Shared => {}
                BasisLayout::Directed => {
                    let direction = &design.directions[run.tests[0].direction].values;
                    lay_out(design, direction, |row, value| lane_columns[row].0[lane] = value as f32);
                }
            }
            if let Some(places) = &design.places {
                gaps.resize(rows, 0);
                gaps.iter_mut().zip(places).for_each(|(gaps, place)| *gaps |= u16::from(place.is_none()) << lane);
            }
        }
        let mut residuals = Vec::with_capacity(plan.depth() * rows);
        let (mut thresholds, mut values) = (vec![[UNREACHABLE; LANES]; plan.depth()], Vec::new());
        for (plane, thresholds) in thresholds.iter_mut().enumerate() {
            residuals.resize((plane + 1) * rows, LaneRow::default());
            let out = &mut residuals[plane * rows..];
            for (lane, TestRun { design, tests, .. }) in runs.iter().enumerate() {
                let Some(test) = tests.get(plane) else { continue };
                let square = vectorised(
                    #[inline(always)]
                    || {
                        design.reduced_residuals(test, &mut values);
                        dot(&values, &values)
                    },
                );
                let scale = square.sqrt().recip();
                lay_out(design, &values, |row, value| out[row].0[lane] = (value * scale) as f32);
                thresholds[lane] = (test.threshold / (test.threshold + design.df)) as f32;
            }
        }
        progress.proceed().map(|()| (TestTile { planes: 0..0, residuals, lane_columns, basis: 0, gaps }, thresholds))
    }

    /// Passes each entry of a run's basis to `put`, with its index. If `reflect`, a Householder reflection first makes
    /// the tested direction its first column.
    fn write_basis(self, run: &TestRun<'_>, reflect: bool, mut put: impl FnMut(usize, f32)) {
        let (Self { rows, columns, .. }, design) = (self, run.design);
        let mut reflector = design.directions[run.tests[0].direction].coordinates.clone();
        reflector[0] += 1.0_f64.copysign(reflector[0]);
        let scale = if reflect { 2.0 / dot(&reflector, &reflector) } else { 0.0 };
        let (mut image, mut values) = (vec![0.0; design.rows], Vec::new());
        add_combination(
            &mut image,
            1.0,
            ColumnView::contiguous(&design.basis, design.rows, reflector.len()),
            &reflector,
        );
        for (column, axis) in design.axes().enumerate() {
            values.clear();
            values.extend(axis.iter().zip(&image).map(|(value, image)| value - image * (scale * reflector[column])));
            let start = column / columns * rows * columns + column % columns;
            lay_out(design, &values, |row, value| put(start + row * columns, value as f32));
        }
    }
}

/// Gives `put` the value of each of a model's usable rows, with the row's number in its group.
#[inline(always)]
fn lay_out(design: &PatternDesign, values: &[f64], mut put: impl FnMut(usize, f64)) {
    match &design.places {
        None => values.iter().enumerate().for_each(|(row, &value)| put(row, value)),
        Some(places) => {
            let usable = places.iter().enumerate().filter_map(|(row, place)| Some((row, (*place)?)));
            usable.for_each(|(row, place)| put(row, values[place as usize]));
        }
    }
}
