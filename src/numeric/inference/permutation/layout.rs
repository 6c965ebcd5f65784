//! Cuts tests into strands, tiles and packs, and writes them in f32 for the kernels.

use super::exact::{Model, Test, combine};
use crate::{
    base::{
        error::Result,
        parallel::spread,
        progress::Progress,
        vectors::{dot, vectorised},
    },
    numeric::device::tally::{LANES, Lanes, Layout, Line, MOST_COLUMNS, Pack, Tile},
};

/// Beyond this many rows, f32 leaves so many comparisons in doubt that f64 alone is as fast.
const MOST_F32_ROWS: usize = 16_384;

/// The most tests in a strand. Longer ones send back fewer maxima; shorter ones are cheaper to
/// redo when a maximum is in doubt.
const STRAND_TESTS: usize = 128;

/// The most values in a pack of several tiles, and in one tile's residuals.
const PACK_VALUES: usize = 4 << 20;

/// The most values in one tile's own bases: half of WebGPU's default limit on a binding.
const MOST_OWN_VALUES: usize = 16 << 20;

/// A threshold that no test reaches, for a lane that holds none.
const UNREACHABLE: f32 = 2.0;

/// Consecutive tests of one family that have one model.
#[derive(Clone, Copy)]
pub(super) struct Strand<'a> {
    pub model: &'a Model,
    /// The family's number in the round, and the first test's number in the family.
    pub family: usize,
    pub first: usize,
    pub tests: &'a [Test],
    /// Whether the family has other tests, so that maxima matter.
    pub has_kin: bool,
}

/// A tile before it is written.
pub(super) struct Draft<'a> {
    layout: Layout,
    pub strands: Vec<Strand<'a>>,
}

impl<'a> Strand<'a> {
    fn rank(&self) -> usize {
        self.model.axes().len()
    }

    /// Cuts it into strands of at most `depth` tests.
    fn cut(self, depth: usize) -> impl Iterator<Item = Self> {
        let starts = (self.first..).step_by(depth);
        self.tests.chunks(depth).zip(starts).map(move |(tests, first)| Self { first, tests, ..self })
    }

    /// What the tiles of a pack must have in common.
    fn kind(&self) -> (usize, bool, bool) {
        (self.rank(), self.model.places.is_some(), self.has_kin)
    }
}

/// Gathers whole `runs` of tests into packs of tiles, each of which takes at most `products`
/// multiplications a shuffle if it can. Also returns the runs that no kernel takes.
pub(super) fn arrange<'a>(
    mut runs: Vec<Strand<'a>>,
    rows: usize,
    products: usize,
) -> (Vec<Vec<Draft<'a>>>, Vec<Strand<'a>>) {
    let (mut drafts, mut loose, mut rest) = (Vec::new(), Vec::new(), Vec::new());
    let tiles = |layout, strands: &[Strand<'a>]| -> Vec<Draft<'a>> {
        strands.chunks(LANES).map(|strands| Draft { layout, strands: strands.to_vec() }).collect()
    };
    runs.sort_by_key(|run| std::ptr::from_ref(run.model));
    for alike in runs.chunk_by(|a, b| std::ptr::eq(a.model, b.model)) {
        let (model, rank, targets) = (alike[0].model, alike[0].rank(), alike[0].tests.len());
        let deepest = (PACK_VALUES.min(products / rank) / (LANES * rows)).clamp(1, STRAND_TESTS);
        let even = |planes: usize| planes.div_ceil(planes.div_ceil(deepest));
        let depth = even(targets.div_ceil(LANES));
        // The kernels also go over the rows that a target misses.
        if rows > MOST_F32_ROWS || 2 * model.rows < rows {
            rest.extend(alike);
        } else if rank > MOST_COLUMNS && alike.len() > 1 && alike.len() * targets >= LANES / 2 {
            drafts.extend(tiles(Layout::Directed, &alike.iter().flat_map(|run| run.cut(depth)).collect::<Vec<_>>()));
        } else if targets >= LANES {
            drafts.extend(alike.iter().flat_map(|run| tiles(Layout::Shared, &run.cut(depth).collect::<Vec<_>>())));
        } else if LANES * rows * rank.next_multiple_of(MOST_COLUMNS) > MOST_OWN_VALUES {
            rest.extend(alike);
        } else {
            // A few runs still have to fill the lanes.
            let depth = even(targets.min((targets * runs.len()).div_ceil(LANES)));
            loose.extend(alike.iter().flat_map(|run| run.cut(depth)));
        }
    }
    loose.sort_by_key(|strand| (strand.kind(), usize::MAX - strand.tests.len()));
    drafts.extend(loose.chunk_by(|a, b| a.kind() == b.kind()).flat_map(|strands| tiles(Layout::Own, strands)));
    drafts.sort_by_key(Draft::kind);

    let (mut packs, mut values, mut planes) = (Vec::<Vec<Draft<'_>>>::new(), 0, 0);
    for draft in drafts {
        let (depth, rank) = (draft.depth(), draft.strands[0].rank());
        // Few rows must not make more planes than one dispatch can take.
        let size =
            rows.max(16) * (LANES * depth + if draft.layout == Layout::Own { LANES * rank } else { LANES + rank });
        (values, planes) = (values + size, planes + depth);
        let fits = values <= PACK_VALUES && planes * LANES * rows * rank <= products;
        match packs.last_mut() {
            Some(pack) if fits && pack[0].kind() == draft.kind() => pack.push(draft),
            _ => {
                (values, planes) = (size, depth);
                packs.push(vec![draft]);
            }
        }
    }
    (packs, rest)
}

impl Draft<'_> {
    fn kind(&self) -> (Layout, usize, bool, bool) {
        let (rank, has_gaps, _) = self.strands[0].kind();
        (self.layout, rank, has_gaps, self.strands.iter().any(|strand| strand.has_kin))
    }

    fn depth(&self) -> usize {
        self.strands.iter().map(|strand| strand.tests.len()).max().unwrap_or_default()
    }

    fn shares_basis_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.strands[0], &other.strands[0]);
        std::ptr::eq(ours.model, theirs.model) && (self.layout == Layout::Directed || ours.family == theirs.family)
    }
}

/// Writes one of the packs that [`arrange`] gathered.
pub(super) fn pack(drafts: &[Draft<'_>], rows: usize, progress: &Progress) -> Result<Pack> {
    let (layout, rank, _, keeps_maxima) = drafts[0].kind();
    let passes = rank.div_ceil(MOST_COLUMNS);
    let shape = Shape { rows, passes, columns: rank.div_ceil(passes) };
    let written = spread(drafts).try_map(|draft| shape.tile(draft, progress))?;
    let (mut tiles, mut bases, mut thresholds) = (Vec::new(), Vec::new(), Vec::new());
    for (at, (draft, (tile, more))) in drafts.iter().zip(written).enumerate() {
        if layout != Layout::Own && (at == 0 || !draft.shares_basis_with(&drafts[at - 1])) {
            let mut basis = vec![0.0; passes * rows * shape.columns];
            shape.write_basis(&draft.strands[0], layout == Layout::Shared, |at, value| basis[at] = value);
            bases.push(basis);
        }
        let planes = thresholds.len()..thresholds.len() + more.len();
        tiles.push(Tile { planes, basis: bases.len().saturating_sub(1), ..tile });
        thresholds.extend(more);
    }
    Ok(Pack { rows, passes, columns: shape.columns, layout, keeps_maxima, tiles, bases, thresholds })
}

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    passes: usize,
    columns: usize,
}

impl Shape {
    /// A tile that does not yet know its place in the pack, and its planes' thresholds.
    fn tile(self, draft: &Draft<'_>, progress: &Progress) -> Result<(Tile, Vec<Lanes>)> {
        let (Draft { layout, strands }, rows) = (draft, self.rows);
        let own_columns = match layout {
            Layout::Own => self.passes * self.columns,
            Layout::Shared => 0,
            Layout::Directed => 1,
        };
        let (mut own, mut gaps) = (vec![Line::default(); own_columns * rows], Vec::new());
        for (lane, strand) in strands.iter().enumerate() {
            let model = strand.model;
            match layout {
                Layout::Own => self.write_basis(strand, true, |at, value| own[at].0[lane] = value),
                Layout::Shared => {}
                Layout::Directed => {
                    let direction = &model.directions[strand.tests[0].direction].values;
                    lay_out(model, direction, |row, value| own[row].0[lane] = value as f32);
                }
            }
            if let Some(places) = &model.places {
                gaps.resize(rows, 0);
                gaps.iter_mut().zip(places).for_each(|(gaps, place)| *gaps |= u16::from(place.is_none()) << lane);
            }
        }
        let mut residuals = Vec::with_capacity(draft.depth() * rows);
        let (mut thresholds, mut values) = (vec![[UNREACHABLE; LANES]; draft.depth()], Vec::new());
        for (plane, thresholds) in thresholds.iter_mut().enumerate() {
            residuals.resize((plane + 1) * rows, Line::default());
            let out = &mut residuals[plane * rows..];
            for (lane, Strand { model, tests, .. }) in strands.iter().enumerate() {
                let Some(test) = tests.get(plane) else { continue };
                let square = vectorised(
                    #[inline(always)]
                    || {
                        model.reduced_residuals(test, &mut values);
                        dot(&values, &values)
                    },
                );
                let scale = square.sqrt().recip();
                lay_out(model, &values, |row, value| out[row].0[lane] = (value * scale) as f32);
                thresholds[lane] = (test.threshold / (test.threshold + model.df)) as f32;
            }
        }
        progress.proceed().map(|()| (Tile { planes: 0..0, residuals, own, basis: 0, gaps }, thresholds))
    }

    /// Gives `put` each entry of a strand's basis with its place. If `turned`, a reflection first
    /// makes the tested direction its first column.
    fn write_basis(self, strand: &Strand<'_>, turned: bool, mut put: impl FnMut(usize, f32)) {
        let (Self { rows, columns, .. }, model) = (self, strand.model);
        let mut mirror = model.directions[strand.tests[0].direction].coordinates.clone();
        mirror[0] += 1.0_f64.copysign(mirror[0]);
        let scale = if turned { 2.0 / dot(&mirror, &mirror) } else { 0.0 };
        let (image, mut values) = (combine(model.axes(), &mirror), Vec::new());
        for (column, axis) in model.axes().enumerate() {
            values.clear();
            values.extend(axis.iter().zip(&image).map(|(value, image)| value - image * (scale * mirror[column])));
            let start = column / columns * rows * columns + column % columns;
            lay_out(model, &values, |row, value| put(start + row * columns, value as f32));
        }
    }
}

/// Gives `put` the value of each of a model's usable rows, with the row's number in its group.
#[inline(always)]
fn lay_out(model: &Model, values: &[f64], mut put: impl FnMut(usize, f64)) {
    match &model.places {
        None => values.iter().enumerate().for_each(|(row, &value)| put(row, value)),
        Some(places) => {
            let usable = places.iter().enumerate().filter_map(|(row, place)| Some((row, (*place)?)));
            usable.for_each(|(row, place)| put(row, values[place as usize]));
        }
    }
}
