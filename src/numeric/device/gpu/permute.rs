//! Runs `shaders/permute.wgsl` on a pack that is sent once, and checks what it counts.

use std::{array::from_fn, sync::atomic::Ordering};

use bytemuck::{Pod, Zeroable, cast_slice};

use super::{
    Gpu,
    ring::{Flight, Port},
};
use crate::{
    base::{error::Result, parallel::spread, progress::Progress},
    numeric::{
        batch::segments,
        device::tally::{LANES, Layout, Pack, Shuffles, Tally, cpu},
    },
};

/// Mesa's software drivers silently end a thread's loops after 65,535 turns in all.
const MOST_SOFTWARE_TURNS: usize = 60_000;

const SHUFFLES_IN_WORKGROUP: usize = 64;
const COUNTS_START: usize = 2;

pub(super) fn source(columns: usize, shared: bool) -> String {
    let main = include_str!("../../../../shaders/permute.wgsl");
    format!("const COLUMNS = {columns}u;\nconst SHARED = {shared};\n{main}")
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Launch {
    rows: u32,
    passes: u32,
    shuffles: u32,
    directed: u32,
    keeps_maxima: u32,
    entry_doubt: f32,
    square_doubt: f32,
    nonce: u32,
    most_doubtful: u32,
    thresholds_start: u32,
    maxima_start: u32,
    doubtful_start: u32,
}

/// A pack in the GPU's memory.
pub(crate) struct Permuter<'a> {
    gpu: &'a Gpu,
    pack: &'a Pack,
    /// Only taken when it is given back.
    inputs: Option<Port>,
}

/// Some shuffles of a pack that the GPU is working on.
pub(crate) struct Launched<'a> {
    permuter: &'a Permuter<'a>,
    launch: Launch,
    flight: Flight<'a>,
}

impl Drop for Permuter<'_> {
    fn drop(&mut self) {
        self.gpu.keep(self.inputs.take());
    }
}

impl<'a> Permuter<'a> {
    /// `None` if the shader cannot take the pack: it has gaps, or loops too long for software.
    pub fn new(gpu: &'a Gpu, pack: &'a Pack) -> Result<Option<Self>> {
        let too_long = gpu.adapter.is_software() && (pack.passes + 1) * (pack.rows + 2) > MOST_SOFTWARE_TURNS;
        if too_long || pack.tiles.iter().any(|tile| !tile.gaps.is_empty()) {
            return Ok(None);
        }
        // After the planes' places come the thresholds, the tiles, and last the shared bases, which
        // alone are addressed by single values.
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
            .map(|tile| [&tile.residuals, &tile.own].map(|lines| append(cast_slice(lines)) / 16))
            .collect();
        let bases: Vec<u32> = pack.bases.iter().map(|basis| append(cast_slice(basis)) / 4).collect();
        let mut planes = Vec::new();
        for ((number, tile), [residuals, own]) in (0..).zip(&pack.tiles).zip(tiles) {
            let basis = bases.get(tile.basis).copied().unwrap_or_default();
            planes
                .extend((0..tile.planes.len()).map(|at| [number, residuals + (4 * at * pack.rows) as u32, own, basis]));
        }
        parts[0] = cast_slice(&planes);

        let (inputs, mut trip) = (gpu.borrow(end)?, gpu.trip());
        let sent = trip.send_parts(&parts)?;
        trip.encoder.copy_buffer_to_buffer(&sent, 0, &inputs.device, 0, end as u64);
        trip.submit(&[], false)?.finish()?;
        Ok(Some(Self { gpu, pack, inputs: Some(inputs) }))
    }

    /// Sets the GPU to work, and returns at once.
    pub fn launch(&'a self, shuffles: &Shuffles) -> Result<Launched<'a>> {
        let Self { gpu, pack, .. } = *self;
        let (planes, (entry_doubt, square_doubt)) = (pack.thresholds.len(), pack.doubts());
        let maxima_start = COUNTS_START + planes * LANES;
        let launch = Launch {
            rows: pack.rows as u32,
            passes: pack.passes as u32,
            shuffles: shuffles.len() as u32,
            directed: (pack.layout == Layout::Directed).into(),
            keeps_maxima: pack.keeps_maxima.into(),
            entry_doubt,
            square_doubt,
            nonce: gpu.launches.fetch_add(1, Ordering::Relaxed).wrapping_add(1),
            most_doubtful: (planes * LANES * shuffles.len() / 16).clamp(1 << 14, 1 << 19) as u32,
            thresholds_start: planes as u32,
            maxima_start: maxima_start as u32,
            doubtful_start: (maxima_start + pack.tiles_with_maxima() * shuffles.len() * 2 * LANES) as u32,
        };
        let mut trip = gpu.trip();
        let sent = trip.send_parts(&[bytemuck::bytes_of(&launch), cast_slice(&shuffles.table)])?;
        let tally = trip.result(4 * (launch.doubtful_start + 2 * launch.most_doubtful) as usize)?;
        trip.encoder.clear_buffer(&tally, 0, Some(4 * u64::from(launch.doubtful_start)));

        let (columns, shared) = (pack.columns, pack.layout != Layout::Own);
        let pipeline =
            gpu.permuters[columns - 1][usize::from(shared)].get_or_init(|| gpu.compile(&source(columns, shared)));
        let inputs = &self.inputs.as_ref().expect("it is held until the drop").device;
        let workgroups = [shuffles.len().div_ceil(SHUFFLES_IN_WORKGROUP), planes];
        let flight = trip.submit(&[(pipeline, vec![&sent, inputs, inputs, &tally], workgroups)], false)?;
        Ok(Launched { permuter: self, launch, flight })
    }
}

impl Launched<'_> {
    /// Waits for the counts. `None` if too many comparisons are in doubt to list, as with many ties.
    pub fn tally(self, shuffles: &Shuffles, progress: &Progress) -> Result<Option<Tally>> {
        let (Permuter { gpu, pack, .. }, launch) = (self.permuter, self.launch);
        let read = |bytes: &[u8]| {
            let (head, rest) = bytes.split_at(4 * launch.maxima_start as usize);
            let (maxima, doubtful) = rest.split_at(4 * (launch.doubtful_start - launch.maxima_start) as usize);
            let head: Vec<u32> = bytemuck::pod_collect_to_vec(head);
            let tally = Tally {
                counts: head[COUNTS_START..].iter().map(|both| both & 0xffff).collect(),
                maxima: bytemuck::pod_collect_to_vec(maxima),
                doubtful: bytemuck::pod_collect_to_vec(&doubtful[..8 * head[1].min(launch.most_doubtful) as usize]),
            };
            (head, tally)
        };
        let ((head, tally), _) = self.flight.land(|| progress.proceed(), read)?;
        if head[0] == launch.nonce && head[1] > launch.most_doubtful {
            return Ok(None);
        }
        if head[0] != launch.nonce
            || !is_complete(pack, &tally, &head[COUNTS_START..], shuffles.len())
            || !agrees_with_cpu(pack, shuffles, &tally, launch.nonce, progress)?
        {
            return Err(gpu.fail("its permutation counts do not pass their checks"));
        }
        Ok(Some(tally))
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
fn agrees_with_cpu(pack: &Pack, shuffles: &Shuffles, tally: &Tally, turn: u32, progress: &Progress) -> Result<bool> {
    let plane = (turn as usize * 7919) % pack.thresholds.len();
    let (tile, fours): (_, Vec<_>) = (pack.tile_of(plane), segments(0..shuffles.len(), 4).collect());
    let redo = |some| cpu::run(pack, shuffles, plane..plane + 1, some, progress);
    let own = spread(fours).at_least(16).try_map(redo)?;
    // For each lane, the least and the most that its count can be.
    let range = |tallies: &[Tally], first: usize| {
        let least: [u32; LANES] = from_fn(|lane| tallies.iter().map(|tally| tally.counts[first + lane]).sum());
        let mut most = least;
        for &[index, _] in tallies.iter().flat_map(|tally| &tally.doubtful) {
            most[index as usize % LANES] += u32::from(index as usize / LANES == plane);
        }
        [least, most]
    };
    let counts_agree = overlap(&range(&own, 0), &range(std::slice::from_ref(tally), plane * LANES));
    let checked = if pack.keeps_maxima { shuffles.len().min(4) } else { 0 };
    let first = cpu::run(pack, shuffles, pack.tiles[tile].planes.clone(), 0..checked, progress)?;
    let mut maxima = first.maxima.iter().zip(tally.maxima.iter().skip(tile * shuffles.len()));
    Ok(counts_agree && maxima.all(|(ours, theirs)| overlap(ours, theirs)))
}

/// Whether two sets of lower and upper bounds can both hold.
fn overlap<T: PartialOrd>([our_lows, our_highs]: &[[T; LANES]; 2], [lows, highs]: &[[T; LANES]; 2]) -> bool {
    (0..LANES).all(|lane| our_lows[lane] <= highs[lane] && lows[lane] <= our_highs[lane])
}
