//! Runs `shaders/permute.wgsl` on a pack of tests that is uploaded once, and checks its counts.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast_slice};

use super::{
    Gpu,
    launch::{Binding, Launch, PendingLaunch},
    submission::DeviceBuffer,
};
use crate::{
    base::{error::Result, parallel::spread, progress::Progress},
    numeric::{
        batch::segments,
        device::permute::{BasisLayout, LANES, MAX_PLANES, PermutationCounts, Shuffles, TestPack, cpu},
    },
};

/// Mesa's software drivers silently end a thread's loops after 65,535 iterations in all.
const MAX_SOFTWARE_ITERATIONS: usize = 60_000;

/// Rows in one running sum of the tested direction.
const BLOCK_ROWS: usize = 32;

/// For each so many multiplications of a launch, the CPU recomputes the maxima of four shuffles.
const CHECKED_PRODUCTS: usize = 1 << 34;

const SHUFFLES_IN_WORKGROUP: usize = 64;
const COUNTS_START: usize = 2;

pub(super) fn source(columns: usize, shared: bool) -> String {
    let main = include_str!("../../../../shaders/permute.wgsl");
    format!(
        "const COLUMNS = {columns}u;\nconst SHARED = {shared};\nconst BLOCK_ROWS = {BLOCK_ROWS}u;\n\
         const MAX_PLANES = {MAX_PLANES}u;\n{main}"
    )
}

/// The fields that follow the nonce in the shader's `Parameters`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    rows: u32,
    passes: u32,
    shuffles: u32,
    directed: u32,
    keeps_maxima: u32,
    entry_error: f32,
    square_error: f32,
    max_undecided: u32,
    thresholds_start: u32,
    maxima_start: u32,
    undecided_start: u32,
}

/// A pack in the GPU's memory.
pub(crate) struct PermutationKernel<'a> {
    gpu: &'a Gpu,
    pack: &'a TestPack,
    data: DeviceBuffer,
}

/// Some shuffles of a pack that the GPU is working on.
pub(crate) struct PendingCounts<'a> {
    kernel: &'a PermutationKernel<'a>,
    parameters: Parameters,
    launch: PendingLaunch<'a>,
}

impl<'a> PermutationKernel<'a> {
    /// Uploads the pack. `None` if it has missing rows, or if its loops are too long for a software driver.
    pub fn new(gpu: &'a Gpu, pack: &'a TestPack) -> Result<Option<Self>> {
        let iterations = (pack.passes + 1) * (pack.rows + 2 * pack.rows.div_ceil(BLOCK_ROWS) + 2);
        let too_long = gpu.adapter.is_software() && iterations > MAX_SOFTWARE_ITERATIONS;
        if too_long || pack.tiles.iter().any(|tile| !tile.gaps.is_empty()) {
            return Ok(None);
        }
        // The buffer holds each plane's offsets, the thresholds, the tiles, and last the shared bases. The shader
        // addresses the bases in units of 4 bytes, and the rest in units of 16.
        let mut parts = vec![&[][..], cast_slice(&pack.thresholds)];
        let mut end = pack.thresholds.len() * size_of::<[u32; 4]>() + parts[1].len();
        let mut append = |part: &'a [u8]| {
            parts.push(part);
            end += part.len();
            (end - part.len()) as u32
        };
        let tiles: Vec<_> = pack
            .tiles
            .iter()
            .map(|tile| [&tile.residuals, &tile.lane_columns].map(|lines| append(cast_slice(lines)) / 16))
            .collect();
        let bases: Vec<u32> = pack.bases.iter().map(|basis| append(cast_slice(basis)) / 4).collect();
        let mut planes = Vec::new();
        for ((number, tile), [residuals, lane_columns]) in pack.tiles.iter().enumerate().zip(tiles) {
            let basis = bases.get(tile.basis).copied().unwrap_or_default();
            planes.extend((0..tile.planes.len()).map(|at| {
                [(number * MAX_PLANES + at) as u32, residuals + (4 * at * pack.rows) as u32, lane_columns, basis]
            }));
        }
        parts[0] = cast_slice(&planes);

        Ok(Some(Self { gpu, pack, data: gpu.upload_parts(&parts)? }))
    }

    /// Submits the shuffles, and returns without waiting.
    pub fn launch(&'a self, shuffles: &Shuffles) -> Result<PendingCounts<'a>> {
        let Self { gpu, pack, .. } = *self;
        // WGSL fixes no rounding mode, so a rounding may cost a whole unit in the last place.
        let depth = pack.rows.min(BLOCK_ROWS + pack.rows / BLOCK_ROWS);
        let (planes, (entry_error, square_error)) = (pack.thresholds.len(), pack.error_bounds(1.0, depth));
        let maxima_start = COUNTS_START + planes * LANES;
        let parameters = Parameters {
            rows: pack.rows as u32,
            passes: pack.passes as u32,
            shuffles: shuffles.len() as u32,
            directed: (pack.layout == BasisLayout::Directed).into(),
            keeps_maxima: pack.keeps_maxima.into(),
            entry_error,
            square_error,
            max_undecided: (planes * LANES * shuffles.len() / 16).clamp(1 << 14, 1 << 19) as u32,
            thresholds_start: planes as u32,
            maxima_start: maxima_start as u32,
            undecided_start: (maxima_start + pack.tiles_with_maxima() * shuffles.len() * 3 * LANES) as u32,
        };
        let launch = gpu.launch(Launch {
            shader: &source(pack.columns, pack.layout != BasisLayout::PerLane),
            bindings: &[Binding::Parameters, Binding::Data, Binding::Data, Binding::Results],
            workgroups: [shuffles.len().div_ceil(SHUFFLES_IN_WORKGROUP), planes],
            parameters: &[bytemuck::bytes_of(&parameters), cast_slice(&shuffles.table)],
            data: &self.data,
            result_words: (parameters.undecided_start + 2 * parameters.max_undecided) as usize,
            zeroed_words: parameters.undecided_start as usize,
            nonce_words: (0..1).step_by(1),
        })?;
        Ok(PendingCounts { kernel: self, parameters, launch })
    }
}

impl PendingCounts<'_> {
    /// Waits for the counts and checks them. `None` if too many comparisons are undecided to list, as with many ties.
    pub fn counts(self, shuffles: &Shuffles, progress: &Progress) -> Result<Option<PermutationCounts>> {
        let Self { kernel: PermutationKernel { gpu, pack, .. }, parameters, launch } = self;
        let Parameters { maxima_start, undecided_start, max_undecided, .. } = parameters;
        let plane = launch.nonce.sample(pack.thresholds.len());
        let read = |bytes: &[u8]| {
            let (head, rest) = bytes.split_at(4 * maxima_start as usize);
            let (maxima, undecided) = rest.split_at(4 * (undecided_start - maxima_start) as usize);
            let head: Vec<u32> = bytemuck::pod_collect_to_vec(head);
            (head[1] <= max_undecided).then(|| {
                let results = PermutationCounts {
                    counts: head[COUNTS_START..].iter().map(|both| both & 0xffff).collect(),
                    maxima: bytemuck::pod_collect_to_vec(maxima),
                    undecided: bytemuck::pod_collect_to_vec(&undecided[..8 * head[1] as usize]),
                };
                (head, results)
            })
        };
        let Some((head, results)) = launch.read(progress, read)? else { return Ok(None) };
        if !is_complete(pack, &results, &head[COUNTS_START..], shuffles.len())
            || !agrees_with_cpu(pack, shuffles, &results, plane, progress)?
        {
            return Err(gpu.fail("its permutation counts do not pass their checks"));
        }
        Ok(Some(results))
    }
}

/// Whether each test was compared exactly once under every shuffle: as more extreme, less extreme or undecided.
fn is_complete(pack: &TestPack, results: &PermutationCounts, counts: &[u32], shuffles: usize) -> bool {
    let mut compared: Vec<usize> = counts.iter().map(|both| (both & 0xffff) as usize + (both >> 16) as usize).collect();
    let is_test = |index: usize| pack.thresholds.as_flattened().get(index).is_some_and(|threshold| *threshold <= 1.0);
    let mut note = |&[index, shuffle]: &[u32; 2]| {
        is_test(index as usize) && (shuffle as usize) < shuffles && {
            compared[index as usize] += 1;
            true
        }
    };
    results.undecided.iter().all(&mut note) && compared.iter().all(|&compared| compared == shuffles)
}

/// The spot check: recomputes the counts of `plane`, and a few of its tile's maxima, on the CPU. Both kernels give
/// intervals that hold the true values, so the intervals must overlap.
fn agrees_with_cpu(
    pack: &TestPack,
    shuffles: &Shuffles,
    results: &PermutationCounts,
    plane: usize,
    progress: &Progress,
) -> Result<bool> {
    let tile = pack.tile_of(plane);
    let recompute = |some| cpu::run(pack, shuffles, plane..plane + 1, some, progress);
    let cpu_counts = spread(segments(0..shuffles.len(), 128)).try_map(recompute)?;
    // For each lane, the lower and upper bound on its count.
    let range = |pack_counts: &[PermutationCounts], first: usize| {
        let lower: [u32; LANES] = from_fn(|lane| pack_counts.iter().map(|results| results.counts[first + lane]).sum());
        let mut upper = lower;
        for &[index, _] in pack_counts.iter().flat_map(|results| &results.undecided) {
            upper[index as usize % LANES] += u32::from(index as usize / LANES == plane);
        }
        [lower, upper]
    };
    let ([lows, highs], [gpu_lows, gpu_highs]) =
        (range(&cpu_counts, 0), range(std::slice::from_ref(results), plane * LANES));
    let mut agrees = (0..LANES).all(|lane| lows[lane] <= gpu_highs[lane] && gpu_lows[lane] <= highs[lane]);
    let products = shuffles.len() * pack.thresholds.len() * pack.plane_products();
    let checked = if pack.keeps_maxima { shuffles.len().min(4 * products.div_ceil(CHECKED_PRODUCTS)) } else { 0 };
    // No plane may lie above the bound that the GPU gives for it, and one must reach the GPU's lower bound.
    let (found, mut reached) = (results.maxima.iter().skip(tile * shuffles.len()), vec![[false; LANES]; checked]);
    for (at, plane) in pack.tiles[tile].planes.clone().enumerate().take_while(|_| checked > 0) {
        let own = cpu::run(pack, shuffles, plane..plane + 1, 0..checked, progress)?.maxima;
        for ((own, found), reached) in own.iter().zip(found.clone()).zip(&mut reached) {
            for (lane, reached) in reached.iter_mut().enumerate() {
                agrees &= own.low[lane] <= if found.plane(lane) == at { found.high[lane] } else { found.second[lane] };
                *reached |= found.low[lane] <= own.high[lane];
            }
        }
    }
    Ok(agrees && reached.as_flattened().iter().all(|&reached| reached))
}
