//! Runs `shaders/screen.wgsl` on targets that are sent once, and checks what it passes.

use std::{ops::Range, sync::atomic::Ordering};

use bytemuck::{Pod, Zeroable, cast_slice};

use super::{Gpu, ring::Port};
use crate::{
    base::{error::Result, progress::Progress, vectors::vectorised},
    numeric::{
        batch::segments,
        device::screen::{MARGIN, PANEL, Pack, Passed, QUAD, cpu, field},
    },
};

/// Beyond this a sum in f32 would widen the test too much, and Mesa's software drivers would end its loop early.
const MOST_ROWS: usize = 40_000;

/// The targets in one binding: their bytes, and their strips, which bound what comes back.
const SLAB_BYTES: usize = 64 << 20;
const SLAB_PANELS: usize = 4096;

/// The strips of candidates and of targets in a workgroup.
const QUADS: usize = 32;
const PANELS: usize = 8;

pub(super) fn source() -> String {
    use field::{COUNT, DOUBT, EXCESS, LEVERAGE, REACH, SCALE, THRESHOLD};
    format!(
        "const SCALE = {SCALE}u;\nconst DOUBT = {DOUBT}u;\nconst THRESHOLD = {THRESHOLD}u;\nconst LEVERAGE = {LEVERAGE}u;\n\
         const REACH = {REACH}u;\nconst EXCESS = {EXCESS}u;\nconst FIELDS = {COUNT}u;\nconst MARGIN = {MARGIN}f;\n{}",
        include_str!("../../../../shaders/screen.wgsl")
    )
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Launch {
    pairs: u32,
    quads: u32,
    panels: u32,
    doubt: f32,
    nonce: u32,
    padding: [u32; 3],
}

/// Targets in the GPU's memory.
pub(crate) struct Screener {
    slabs: Vec<(Range<usize>, Port)>,
    /// For each strip, the sum of its columns, and that of their lengths.
    totals: Vec<(Vec<i32>, f64)>,
}

impl Screener {
    /// `None` if the shader cannot take so many rows.
    pub fn new(gpu: &Gpu, targets: &Pack<PANEL>) -> Result<Option<Self>> {
        if 2 * targets.pairs > MOST_ROWS {
            return Ok(None);
        }
        let send = |panels: Range<usize>| {
            let bytes: &[u8] = cast_slice(targets.some_strips(panels.clone()));
            let (slab, mut trip) = (gpu.borrow(bytes.len())?, gpu.trip());
            let sent = trip.send_parts(&[bytes])?;
            trip.encoder.copy_buffer_to_buffer(&sent, 0, &slab.device, 0, bytes.len() as u64);
            trip.submit(&[], false)?.finish().map(|()| (panels, slab))
        };
        let length = (SLAB_BYTES / size_of_val(targets.some_strips(0..1))).min(SLAB_PANELS);
        let slabs = segments(0..targets.strips(), length).map(send).collect::<Result<_>>()?;
        Ok(Some(Self { slabs, totals: (0..targets.strips()).map(|panel| total(targets, panel)).collect() }))
    }

    pub fn run(
        &self,
        gpu: &Gpu,
        candidates: &Pack<QUAD>,
        targets: &Pack<PANEL>,
        progress: &Progress,
    ) -> Result<Passed> {
        // A GPU may round towards zero, and so lose a whole unit in each product and sum.
        let doubt = (2 * targets.pairs + 32) as f32 * f32::EPSILON;
        let (mut passed, quads) = (Passed::none(candidates, targets), candidates.strips());
        let nonce = gpu.launches.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        let totals: Vec<_> = (0..quads).map(|quad| total(candidates, quad)).collect();
        for (panels, slab) in &self.slabs {
            let (tiles, workgroups) = (quads * panels.len(), [quads.div_ceil(QUADS), panels.len().div_ceil(PANELS)]);
            let (pairs, length) = (targets.pairs as u32, 8 * (tiles + workgroups[0] * workgroups[1]));
            let launch =
                Launch { pairs, quads: quads as u32, panels: panels.len() as u32, doubt, nonce, padding: [0; 3] };
            let mut trip = gpu.trip();
            let sent = trip.send_parts(&[bytemuck::bytes_of(&launch), cast_slice(candidates.some_strips(0..quads))])?;
            let result = trip.result(length)?;
            let pipeline = gpu.screener.get_or_init(|| gpu.compile(&source()));
            let flight = trip.submit(&[(pipeline, vec![&sent, &slab.device, &result], workgroups)], false)?;
            let read = |bytes: &[u8]| -> Vec<[u32; 2]> {
                for (out, own) in passed.tiles.chunks_mut(targets.strips()).zip(bytes.chunks(8 * panels.len())) {
                    bytemuck::cast_slice_mut(&mut out[panels.clone()]).copy_from_slice(own);
                }
                bytemuck::pod_collect_to_vec(&bytes[8 * tiles..])
            };
            let (witnesses, _) = flight.land(|| progress.proceed(), read)?;
            let is_true = |(at, &[sum, stamp]): (usize, &[u32; 2])| {
                let (x, y) = (at % workgroups[0], at / workgroups[0]);
                let thread = (nonce as usize + x + 37 * y) % (QUADS * PANELS);
                let (left, right) = (
                    &totals[(QUADS * x + thread / PANELS).min(quads - 1)],
                    &self.totals[(panels.start + PANELS * y + thread % PANELS).min(panels.end - 1)],
                );
                let exact: i64 = left.0.iter().zip(&right.0).map(|(&x, &y)| i64::from(x) * i64::from(y)).sum();
                let error = (f64::from(f32::from_bits(sum)) - exact as f64).abs();
                stamp == nonce && error <= f64::from(doubt) * left.1 * right.1
            };
            if !witnesses.iter().enumerate().all(is_true) {
                return Err(gpu.fail("the products of its screen do not pass their checksum"));
            }
        }
        // One strip is redone on the CPU, another for each submission. Both kernels bound the truth.
        let quad = nonce as usize * 7919 % quads;
        let redo = |doubt| cpu::screen(candidates, quad..quad + 1, targets, doubt, progress);
        let (least, most) = (redo(-doubt / 4.0)?, redo(3.0 * doubt)?);
        let strip = quad * targets.strips()..(quad + 1) * targets.strips();
        let [least, found, most] = [&least, &passed, &most].map(|all| all.tiles[strip.clone()].as_flattened());
        if least.iter().zip(found).zip(most).any(|((least, found), most)| least & !found != 0 || found & !most != 0) {
            return Err(gpu.fail("its screen passes other pairs than the CPU's"));
        }
        Ok(passed)
    }
}

/// The sum of a strip's columns, and at least that of their lengths.
fn total<const WIDTH: usize>(pack: &Pack<WIDTH>, strip: usize) -> (Vec<i32>, f64) {
    let (pairs, fields) = pack.strip(strip);
    let mut sums = vec![[0; 2]; pairs.len()];
    vectorised(
        #[inline(always)]
        || {
            for (sum, words) in sums.iter_mut().zip(pairs) {
                for &word in words {
                    *sum = [sum[0] + i32::from(word as i16), sum[1] + (word as i32 >> 16)];
                }
            }
        },
    );
    let length = |(&scale, &doubt): (&f32, &f32)| if scale > 0.0 { f64::from((1.0 + doubt) / scale) } else { 0.0 };
    (sums.into_flattened(), fields[field::SCALE].iter().zip(&fields[field::DOUBT]).map(length).sum())
}
