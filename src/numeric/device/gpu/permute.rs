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
        device::permute::{BasisLayout, LANES, PermutationCounts, Shuffles, TestPack, cpu},
    },
};

/// Mesa's software drivers silently end a thread's loops after 65,535 iterations in all.
const MAX_SOFTWARE_ITERATIONS: usize = 60_000;

const SHUFFLES_IN_WORKGROUP: usize = 64;
const COUNTS_START: usize = 2;

pub(super) fn source(columns: usize, shared: bool) -> String {
    let main = include_str!("../../../../shaders/permute.wgsl");
    format!("const COLUMNS = {columns}u;\nconst SHARED = {shared};\n{main}")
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
        let too_long = gpu.adapter.is_software() && (pack.passes + 1) * (pack.rows + 2) > MAX_SOFTWARE_ITERATIONS;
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
        for ((number, tile), [residuals, lane_columns]) in (0..).zip(&pack.tiles).zip(tiles) {
            let basis = bases.get(tile.basis).copied().unwrap_or_default();
            planes.extend(
                (0..tile.planes.len()).map(|at| [number, residuals + (4 * at * pack.rows) as u32, lane_columns, basis]),
            );
        }
        parts[0] = cast_slice(&planes);

        Ok(Some(Self { gpu, pack, data: gpu.upload_parts(&parts)? }))
    }

    /// Submits the shuffles, and returns without waiting.
    pub fn launch(&'a self, shuffles: &Shuffles) -> Result<PendingCounts<'a>> {
        let Self { gpu, pack, .. } = *self;
        let (planes, (entry_error, square_error)) = (pack.thresholds.len(), pack.error_bounds());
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
            undecided_start: (maxima_start + pack.tiles_with_maxima() * shuffles.len() * 2 * LANES) as u32,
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
    let (tile, fours): (_, Vec<_>) = (pack.tile_of(plane), segments(0..shuffles.len(), 4).collect());
    let recompute = |some| cpu::run(pack, shuffles, plane..plane + 1, some, progress);
    let cpu_counts = spread(fours).at_least(16).try_map(recompute)?;
    // For each lane, the lower and upper bound on its count.
    let range = |pack_counts: &[PermutationCounts], first: usize| {
        let lower: [u32; LANES] = from_fn(|lane| pack_counts.iter().map(|results| results.counts[first + lane]).sum());
        let mut upper = lower;
        for &[index, _] in pack_counts.iter().flat_map(|results| &results.undecided) {
            upper[index as usize % LANES] += u32::from(index as usize / LANES == plane);
        }
        [lower, upper]
    };
    let counts_agree = overlap(&range(&cpu_counts, 0), &range(std::slice::from_ref(results), plane * LANES));
    let checked = if pack.keeps_maxima { shuffles.len().min(4) } else { 0 };
    let first = cpu::run(pack, shuffles, pack.tiles[tile].planes.clone(), 0..checked, progress)?;
    let mut maxima = first.maxima.iter().zip(results.maxima.iter().skip(tile * shuffles.len()));
    Ok(counts_agree && maxima.all(|(cpu_bounds, gpu_bounds)| overlap(cpu_bounds, gpu_bounds)))
}

/// Whether two sets of lower and upper bounds can both hold.
fn overlap<T: PartialOrd>([other_lows, other_highs]: &[[T; LANES]; 2], [lows, highs]: &[[T; LANES]; 2]) -> bool {
    (0..LANES).all(|lane| other_lows[lane] <= highs[lane] && lows[lane] <= other_highs[lane])
}
