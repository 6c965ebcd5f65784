//! Runs `shaders/screen.wgsl` on targets that are uploaded once, and checks its results.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice};

use super::{
    Gpu,
    launch::{Binding, Launch},
    submission::DeviceBuffer,
};
use crate::{
    base::{error::Result, progress::Progress, vectors::vectorised},
    numeric::{
        batch::segments,
        device::screen::{MARGIN, PANEL, Pack, Passed, QUAD, cpu, field},
    },
};

/// Beyond this a sum in f32 would widen the test too much, and Mesa's software drivers would end its loop early.
const MAX_ROWS: usize = 40_000;

/// The most targets in one binding: in bytes, and in strips, which bounds the size of the results.
const SLAB_BYTES: usize = 64 << 20;
const SLAB_PANELS: usize = 4096;

/// The strips of candidates and of targets in a workgroup.
const QUADS: usize = 32;
const PANELS: usize = 8;

pub(super) fn source() -> String {
    use field::{COUNT, ERROR, EXCESS, GAP_BOUND, LEVERAGE, SCALE, THRESHOLD};
    format!(
        "const SCALE = {SCALE}u;\nconst ERROR = {ERROR}u;\nconst THRESHOLD = {THRESHOLD}u;\nconst LEVERAGE = {LEVERAGE}u;\n\
         const GAP_BOUND = {GAP_BOUND}u;\nconst EXCESS = {EXCESS}u;\nconst FIELDS = {COUNT}u;\nconst MARGIN = {MARGIN}f;\n{}",
        include_str!("../../../../shaders/screen.wgsl")
    )
}

/// The fields that follow the nonce in the shader's `Parameters`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    pairs: u32,
    quads: u32,
    panels: u32,
    error_bound: f32,
    padding: [u32; 3],
}

/// Targets in the GPU's memory.
pub(crate) struct ScreenKernel {
    slabs: Vec<(Range<usize>, DeviceBuffer)>,
    /// For each strip, the sum of its columns, and that of their lengths.
    totals: Vec<(Vec<i32>, f64)>,
}

impl ScreenKernel {
    /// `None` if the shader cannot take so many rows.
    pub fn new(gpu: &Gpu, targets: &Pack<PANEL>) -> Result<Option<Self>> {
        if 2 * targets.pairs > MAX_ROWS {
            return Ok(None);
        }
        let send =
            |panels: Range<usize>| Ok((panels.clone(), gpu.upload_parts(&[cast_slice(targets.some_strips(panels))])?));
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
        // |computed xᵀy − xᵀy| ≤ n·ε·‖x‖·‖y‖ over n rows (Higham, 2002, section 3.1), with ε a whole unit in the last
        // place because a GPU may round towards zero. The 32 covers the sums of the checksum.
        let error_bound = (2 * targets.pairs + 32) as f32 * f32::EPSILON;
        let (mut passed, quads) = (Passed::none(candidates, targets), candidates.strips());
        let mut quad = 0;
        let totals: Vec<_> = (0..quads).map(|strip| total(candidates, strip)).collect();
        for (panels, slab) in &self.slabs {
            let (tiles, workgroups) = (quads * panels.len(), [quads.div_ceil(QUADS), panels.len().div_ceil(PANELS)]);
            let (pairs, result_words) = (targets.pairs as u32, 2 * (tiles + workgroups[0] * workgroups[1]));
            let parameters =
                Parameters { pairs, quads: quads as u32, panels: panels.len() as u32, error_bound, padding: [0; 3] };
            let launch = gpu.launch(Launch {
                shader: &source(),
                bindings: &[Binding::Parameters, Binding::Data, Binding::Results],
                workgroups,
                parameters: &[bytemuck::bytes_of(&parameters), cast_slice(candidates.some_strips(0..quads))],
                data: slab,
                result_words,
                zeroed_words: 0,
                nonce_words: (2 * tiles + 1..result_words).step_by(2),
            })?;
            let nonce = launch.nonce;
            quad = nonce.sample(quads);
            let read = |bytes: &[u8]| -> Vec<[u32; 2]> {
                for (out, bits) in passed.tiles.chunks_mut(targets.strips()).zip(bytes.chunks(8 * panels.len())) {
                    bytemuck::cast_slice_mut(&mut out[panels.clone()]).copy_from_slice(bits);
                }
                bytemuck::pod_collect_to_vec(&bytes[8 * tiles..])
            };
            let checksums = launch.read(progress, read)?;
            let matches = |(at, &[sum, _]): (usize, &[u32; 2])| {
                let (x, y) = (at % workgroups[0], at / workgroups[0]);
                let thread = (nonce.0 as usize + x + 37 * y) % (QUADS * PANELS);
                let (left, right) = (
                    &totals[(QUADS * x + thread / PANELS).min(quads - 1)],
                    &self.totals[(panels.start + PANELS * y + thread % PANELS).min(panels.end - 1)],
                );
                let exact: i64 = left.0.iter().zip(&right.0).map(|(&x, &y)| i64::from(x) * i64::from(y)).sum();
                let error = (f64::from(f32::from_bits(sum)) - exact as f64).abs();
                error <= f64::from(error_bound) * left.1 * right.1
            };
            if !checksums.iter().enumerate().all(matches) {
                return Err(gpu.fail("the products of its screen do not pass their checksum"));
            }
        }
        // The spot check recomputes one strip on the CPU, with a stricter and with a looser test. The GPU must pass
        // every pair that the first passes, and none that the second rejects.
        let recompute = |error_bound| cpu::screen(candidates, quad..quad + 1, targets, error_bound, progress);
        let (lower, upper) = (recompute(-error_bound / 4.0)?, recompute(3.0 * error_bound)?);
        let strip = quad * targets.strips()..(quad + 1) * targets.strips();
        let [lower, found, upper] = [&lower, &passed, &upper].map(|all| all.tiles[strip.clone()].as_flattened());
        if lower.iter().zip(found).zip(upper).any(|((lower, found), upper)| lower & !found != 0 || found & !upper != 0)
        {
            return Err(gpu.fail("its screen passes other pairs than the CPU's"));
        }
        Ok(passed)
    }
}

/// The row sums of a strip's integer columns, and an upper bound on the sum of the columns' norms.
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
    let length =
        |(&scale, &error_bound): (&f32, &f32)| if scale > 0.0 { f64::from((1.0 + error_bound) / scale) } else { 0.0 };
    (sums.into_flattened(), fields[field::SCALE].iter().zip(&fields[field::ERROR]).map(length).sum())
}
