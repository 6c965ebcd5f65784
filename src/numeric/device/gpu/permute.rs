//! Runs `shaders/permute.wgsl` on a pack that is sent once, and checks what it counts.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU32, Ordering},
};

use bytemuck::{Pod, Zeroable, cast_slice};
use wgpu::BufferUsages as Usage;

use super::Gpu;
use crate::{
    base::error::Result,
    numeric::inference::permutation::{LANES, Lanes, Pack, Shuffles, Tally, tally_on_cpu},
};

/// Mesa's software drivers silently end a thread's loops after 65,535 turns in all.
const MOST_TURNS: usize = 60_000;

const SHUFFLES_IN_WORKGROUP: usize = 64;
const COUNTS_START: usize = 2;

pub(super) fn source(columns: usize) -> String {
    format!("const COLUMNS = {columns}u;\n{}", include_str!("../../../../shaders/permute.wgsl"))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Launch {
    rows: u32,
    passes: u32,
    shuffles: u32,
    planes: u32,
    entry_doubt: f32,
    square_doubt: f32,
    nonce: u32,
    most_doubtful: u32,
    bases_start: u32,
    thresholds_start: u32,
    table_start: u32,
    maxima_start: u32,
    doubtful_start: u32,
}

/// A pack in the GPU's memory.
pub(crate) struct Permuter<'a> {
    gpu: &'a Gpu,
    inputs: wgpu::Buffer,
    submissions: AtomicU32,
}

impl Gpu {
    /// A buffer that holds `parts`, one after another.
    fn filled(&self, parts: &[&[u8]], usage: Usage) -> Result<wgpu::Buffer> {
        let buffer = self.buffer(parts.iter().map(|part| part.len()).sum(), usage, true)?;
        let mut view = buffer.get_mapped_range_mut(..).map_err(|error| self.fail(error))?;
        let mut rest = view.slice(..);
        parts.iter().for_each(|part| super::stream::take(&mut rest, part.len()).copy_from_slice(part));
        drop(view);
        buffer.unmap();
        Ok(buffer)
    }
}

impl<'a> Permuter<'a> {
    /// `None` if the pack's loops are too long for a shader.
    pub fn new(gpu: &'a Gpu, pack: &Pack) -> Result<Option<Self>> {
        if pack.passes * (pack.rows + 8) * (pack.columns + 2) > MOST_TURNS {
            return Ok(None);
        }
        let parts = [&pack.residuals, &pack.bases, &pack.thresholds].map(|part| cast_slice(part));
        Ok(Some(Self { gpu, inputs: gpu.filled(&parts, Usage::STORAGE)?, submissions: AtomicU32::new(1) }))
    }

    /// `None` if too many comparisons are in doubt to list, as with many ties.
    pub fn tally(&self, pack: &Pack, shuffles: &Shuffles) -> Result<Option<Tally>> {
        let (planes, (entry_doubt, square_doubt)) = (pack.thresholds.len(), pack.doubts());
        let maxima_start = COUNTS_START + planes * LANES;
        let job = Launch {
            rows: pack.rows as u32,
            passes: pack.passes as u32,
            shuffles: shuffles.len() as u32,
            planes: planes as u32,
            entry_doubt,
            square_doubt,
            nonce: self.submissions.fetch_add(1, Ordering::Relaxed),
            most_doubtful: (planes * LANES * shuffles.len() / 16).clamp(1 << 14, 1 << 19) as u32,
            bases_start: (pack.residuals.len() * LANES / 4) as u32,
            thresholds_start: ((pack.residuals.len() + pack.bases.len()) * LANES / 4) as u32,
            table_start: planes as u32,
            maxima_start: maxima_start as u32,
            doubtful_start: (maxima_start + pack.tiles_with_maxima() * shuffles.len() * 2 * LANES) as u32,
        };
        let words = self.run(pack, shuffles, &job)?;
        let doubtful = words[1] as usize;
        if words[0] == job.nonce && doubtful > job.most_doubtful as usize {
            return Ok(None);
        }
        let counts = &words[COUNTS_START..maxima_start];
        let tally = Tally {
            counts: counts.iter().map(|both| both & 0xffff).collect(),
            maxima: cast_slice(&words[maxima_start..job.doubtful_start as usize]).to_vec(),
            doubtful: cast_slice(&words[job.doubtful_start as usize..]).iter().take(doubtful).copied().collect(),
        };
        if words[0] != job.nonce
            || !is_complete(pack, &tally, counts, shuffles.len())
            || !agrees_with_cpu(pack, shuffles, &tally, job.nonce)
        {
            return Err(self.gpu.fail("its permutation counts do not pass their checks"));
        }
        Ok(Some(tally))
    }

    fn run(&self, pack: &Pack, shuffles: &Shuffles, job: &Launch) -> Result<Vec<u32>> {
        let gpu = self.gpu;
        let owners = pack
            .tiles
            .iter()
            .zip(0..)
            .flat_map(|(tile, index)| tile.planes.clone().map(move |_| [index, tile.keeps_maxima.into(), 0, 0]));
        let quads = shuffles.len().div_ceil(4);
        let table = (0..pack.rows)
            .flat_map(|row| (0..quads).map(move |quad| std::array::from_fn(|at| shuffles.get(4 * quad + at)[row])));
        let numbers: Vec<[u32; 4]> = owners.chain(table).collect();
        let bytes = 4 * (job.doubtful_start + 2 * job.most_doubtful) as usize;
        // New buffers hold zeros.
        let tally = gpu.buffer(bytes, Usage::STORAGE | Usage::COPY_SRC, false)?;
        let readback = gpu.buffer(bytes, Usage::MAP_READ | Usage::COPY_DST, false)?;
        let buffers = [
            &gpu.filled(&[bytemuck::bytes_of(job)], Usage::UNIFORM)?,
            &self.inputs,
            &gpu.filled(&[cast_slice(&numbers)], Usage::STORAGE)?,
            &tally,
        ];

        let pipeline = gpu.permuters[pack.columns - 1].get_or_init(|| gpu.compile(&source(pack.columns)));
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        let workgroups = [shuffles.len().div_ceil(SHUFFLES_IN_WORKGROUP), job.planes as usize];
        gpu.dispatch(&mut encoder.begin_compute_pass(&Default::default()), pipeline, buffers, workgroups);
        encoder.copy_buffer_to_buffer(&tally, 0, &readback, 0, bytes as u64);
        gpu.queue.submit([encoder.finish()]);

        let mapped = Arc::new(OnceLock::new());
        let signal = Arc::clone(&mapped);
        readback.map_async(wgpu::MapMode::Read, .., move |outcome| _ = signal.set(outcome));
        gpu.wait_until(|| mapped.get().is_some())?;
        let view = readback.get_mapped_range(..).map_err(|error| gpu.fail(error))?;
        Ok(bytemuck::pod_collect_to_vec(&view))
    }
}

/// Whether each test has been compared under every shuffle, once.
fn is_complete(pack: &Pack, tally: &Tally, counts: &[u32], shuffles: usize) -> bool {
    let mut compared: Vec<usize> = counts.iter().map(|both| (both & 0xffff) as usize + (both >> 16) as usize).collect();
    let is_test = |index: usize| pack.thresholds.as_flattened().get(index).is_some_and(|threshold| *threshold <= 1.0);
    let mut note = |&[index, shuffle]: &[u32; 2]| {
        is_test(index as usize) && (shuffle as usize) < shuffles && {
            compared[index as usize] += 1;
            true
        }
    };
    tally.doubtful.iter().all(&mut note) && compared.iter().all(|&compared| compared == shuffles)
}

/// Redoes one plane's counts and a few of its tile's maxima on the CPU, others for each submission.
/// Both kernels bound the truth, so their bounds must overlap.
fn agrees_with_cpu(pack: &Pack, shuffles: &Shuffles, tally: &Tally, turn: u32) -> bool {
    let plane = (turn as usize * 7919) % pack.thresholds.len();
    let tile = pack.tiles.partition_point(|tile| tile.planes.end <= plane);
    let own = tally_on_cpu(pack, shuffles, tile, plane..plane + 1, 0..shuffles.len());
    let doubtful = |tally: &Tally| {
        let mut counts = [0; LANES];
        tally
            .doubtful
            .iter()
            .filter(|[index, _]| *index as usize / LANES == plane)
            .for_each(|[index, _]| counts[*index as usize % LANES] += 1);
        counts
    };
    let (our_doubts, their_doubts, theirs) = (doubtful(&own), doubtful(tally), &tally.counts[plane * LANES..]);
    let overlap = |lane: usize| {
        own.counts[lane] <= theirs[lane] + their_doubts[lane] && theirs[lane] <= own.counts[lane] + our_doubts[lane]
    };
    let first = tally_on_cpu(pack, shuffles, tile, pack.tiles[tile].planes.clone(), 0..shuffles.len().min(4));
    let below = |[lows, _]: &[Lanes; 2], [_, highs]: &[Lanes; 2]| lows.iter().zip(highs).all(|(low, high)| low <= high);
    let mut maxima = first.maxima.iter().zip(tally.maxima.iter().skip(tile * shuffles.len()));
    (0..LANES).all(overlap) && maxima.all(|(ours, theirs)| below(ours, theirs) && below(theirs, ours))
}
