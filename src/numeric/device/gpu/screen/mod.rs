//! Runs a scan's screen on targets that are uploaded once, and checks its results.

mod checks;
mod form;

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytemuck::{Pod, Zeroable, cast_slice};
use checks::{PlantedStrip, StripTotal, agrees_with_cpu};
pub(crate) use form::ScreenForm;

use super::{
    Gpu,
    launch::{Binding, Launch, Nonce},
    submission::DeviceBuffer,
};
use crate::{
    base::{error::Result, parallel::spread, progress::Progress},
    numeric::{
        batch::segments,
        device::screen::{PANEL, Pack, Passed, PassedBlock, QUAD},
    },
};

/// Beyond this a sum in f32 would widen the test too much, and Mesa's software drivers would end its loop early. They
/// end the matrix form's loops sooner.
const MAX_ROWS: usize = 40_000;
const MAX_SOFTWARE_MATRIX_ROWS: usize = 8_000;

/// The most targets in one binding: in bytes, and in strips, whose fours the shader numbers in 16 bits.
const SLAB_BYTES: usize = 64 << 20;
const SLAB_PANELS: usize = 4096;

/// The strips of candidates and of targets in a workgroup.
const QUADS: usize = 32;
const PANELS: usize = 8;

/// The fields that follow the nonce in the shader's `Parameters`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    pairs: u32,
    quads: u32,
    panels: u32,
    error_bound: f32,
    list_start: u32,
    capacity: u32,
    padding: u32,
}

/// Results, or the check that they fail.
type Checked<T> = std::result::Result<T, &'static str>;

/// Targets in the GPU's memory.
pub(crate) struct ScreenKernel {
    form: ScreenForm,
    slabs: Vec<(Range<usize>, DeviceBuffer)>,
    /// By strip.
    totals: Vec<StripTotal>,
    /// The longest list so far. All of a list's room is read back, so a launch gets little more than this.
    most_blocks: AtomicUsize,
}

impl ScreenKernel {
    /// With the form that is faster on this GPU. `None` if the shader cannot take so many rows.
    pub fn fastest(gpu: &Gpu, targets: &Pack<PANEL>) -> Result<Option<Self>> {
        let form = match 2 * targets.pairs {
            rows if rows > MAX_ROWS => return Ok(None),
            rows if rows > MAX_SOFTWARE_MATRIX_ROWS && gpu.adapter.is_software() => ScreenForm::Plain,
            _ => gpu.faster_screen()?.0,
        };
        Self::new(gpu, form, targets).map(Some)
    }

    fn new(gpu: &Gpu, form: ScreenForm, targets: &Pack<PANEL>) -> Result<Self> {
        let send =
            |panels: Range<usize>| Ok((panels.clone(), gpu.upload_parts(&[cast_slice(targets.some_strips(panels))])?));
        let length = (SLAB_BYTES / size_of_val(targets.some_strips(0..1))).min(SLAB_PANELS);
        let slabs = segments(0..targets.strips(), length).map(send).collect::<Result<_>>()?;
        let totals = spread(0..targets.strips()).at_least(64).map(|panel| StripTotal::new(targets, panel, form));
        Ok(Self { form, slabs, totals, most_blocks: AtomicUsize::new(0) })
    }

    /// The CPU recomputes `checked_strips` of the candidates.
    pub fn run(
        &self,
        gpu: &Gpu,
        candidates: &Pack<QUAD>,
        targets: &Pack<PANEL>,
        checked_strips: usize,
        progress: &Progress,
    ) -> Result<Passed> {
        self.checked(gpu, candidates, targets, checked_strips, progress)?.map_err(|why| gpu.fail(why))
    }

    fn checked(
        &self,
        gpu: &Gpu,
        candidates: &Pack<QUAD>,
        targets: &Pack<PANEL>,
        checked_strips: usize,
        progress: &Progress,
    ) -> Result<Checked<Passed>> {
        let (mut passed, quads) = (Passed::none(candidates, targets), candidates.strips());
        let totals: Vec<_> = (0..quads).map(|quad| StripTotal::new(candidates, quad, self.form)).collect();
        for slab in &self.slabs {
            match self.screen_slab(gpu, slab, (candidates, &totals), targets, progress)? {
                Ok(by_quad) => passed.by_quad.iter_mut().zip(by_quad).for_each(|(all, more)| all.extend(more)),
                Err(why) => return Ok(Err(why)),
            }
        }
        let first = Nonce(gpu.launches.load(Relaxed)).sample(quads.saturating_sub(checked_strips) + 1);
        let (some, error_bound) = (first..quads.min(first + checked_strips), self.form.error_bound(2 * targets.pairs));
        let agrees = agrees_with_cpu(&passed, (candidates, some), targets, error_bound, progress)?;
        Ok(if agrees { Ok(passed) } else { Err("its screen passes other pairs than the CPU's") })
    }

    /// Each quad's passing blocks in one slab, in order. The last quad is the planted one.
    fn screen_slab(
        &self,
        gpu: &Gpu,
        (panels, slab): &(Range<usize>, DeviceBuffer),
        (candidates, totals): (&Pack<QUAD>, &[StripTotal]),
        targets: &Pack<PANEL>,
        progress: &Progress,
    ) -> Result<Checked<Vec<Vec<PassedBlock>>>> {
        let (rows, held) = (2 * targets.pairs, PANEL * panels.start..targets.columns.min(PANEL * panels.end));
        let first = held.start + Nonce(gpu.launches.load(Relaxed)).sample(held.len());
        let planted = PlantedStrip::new(targets, (first..held.end).chain(held.start..first), self.form);
        let (quads, fours) = (candidates.strips() + 1, 4 * panels.len());
        let workgroups = [quads.div_ceil(QUADS), panels.len().div_ceil(PANELS)];
        let list_start = 1 + 2 * workgroups[0] * workgroups[1];

        // A list that overflows is made again, with room for every block.
        let mut capacity = (2 * self.most_blocks.load(Relaxed)).max(1 << 15).min(quads * fours);
        let (nonce, words) = loop {
            let parameters = Parameters {
                pairs: targets.pairs as u32,
                quads: quads as u32,
                panels: panels.len() as u32,
                error_bound: self.form.error_bound(rows),
                list_start: list_start as u32,
                capacity: capacity as u32,
                padding: 0,
            };
            let strips = [candidates, &planted.pack].map(|pack| cast_slice(pack.some_strips(0..pack.strips())));
            let launch = gpu.launch(Launch {
                shader: &self.form.source(),
                bindings: &[Binding::Parameters, Binding::Data, Binding::Results],
                workgroups,
                parameters: &[bytemuck::bytes_of(&parameters), strips[0], strips[1]],
                data: slab,
                result_words: list_start + 2 * capacity,
                zeroed_words: 1,
                nonce_words: (0..0).step_by(1),
            })?;
            let read = |bytes: &[u8]| {
                let count = bytemuck::pod_read_unaligned::<u32>(&bytes[..4]) as usize;
                bytes.get(..4 * list_start + 8 * count).map(bytemuck::pod_collect_to_vec::<u8, u32>)
            };
            match (launch.nonce.0, launch.read(progress, read)?) {
                (nonce, Some(words)) => break (nonce, words),
                _ if capacity < quads * fours => capacity = quads * fours,
                _ => return Ok(Err("its screen lists more pairs than there are")),
            }
        };
        self.most_blocks.fetch_max(words[0] as usize, Relaxed);

        for (at, &[sum, own_nonce]) in words[1..list_start].as_chunks().0.iter().enumerate() {
            let (x, y) = (at % workgroups[0], at / workgroups[0]);
            let tile = (nonce as usize + x + 37 * y) % (QUADS * PANELS);
            let left = totals.get(QUADS * x + tile / PANELS).unwrap_or(&planted.total);
            let right = &self.totals[(panels.start + PANELS * y + tile % PANELS).min(panels.end - 1)];
            if own_nonce != nonce {
                return Ok(Err("its screen's results lack the nonce of their launch"));
            } else if !left.multiplies_to(right, f32::from_bits(sum), self.form.summation_error(rows)) {
                return Ok(Err("the products of its screen do not pass their checksum"));
            }
        }
        let (mut by_quad, mut is_valid) = (vec![Vec::new(); quads], true);
        for &[quad, word] in words[list_start..].as_chunks().0 {
            let block = PassedBlock { four: 4 * panels.start as u32 + (word >> 16), bits: word as u16 };
            is_valid &= (quad as usize) < quads && ((word >> 16) as usize) < fours;
            by_quad[(quad as usize).min(quads - 1)].push(block);
        }
        by_quad.iter_mut().for_each(|blocks| blocks.sort_unstable_by_key(|block| block.four));
        Ok(if !is_valid || !by_quad.iter().all(|blocks| blocks.is_sorted_by(|a, b| a.four < b.four)) {
            Err("its screen lists pairs twice, or some that do not exist")
        } else if !planted.is_judged_right(&by_quad[quads - 1]) {
            Err("its screen misjudges the pairs that were planted at the threshold")
        } else {
            Ok(by_quad)
        })
    }
}
