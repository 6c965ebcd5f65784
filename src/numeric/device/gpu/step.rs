//! Runs `shaders/step.wgsl` on fits whose rows are sent once. For each step only coefficients go, and sums come back.

use std::{ops::Range, sync::atomic::Ordering};

use bytemuck::cast_slice;

use super::{Gpu, ring::Port};
use crate::{
    base::{elementary::SCALED_ERFC, error::Result, parallel::spread, progress::Progress},
    numeric::{
        batch::segments,
        estimators::family::{Curve, EXTRAS, Quad, Rough, Stepper},
    },
};

/// Beyond this many coefficients, Mesa's software drivers would end a thread's loops early.
pub(crate) const MOST_WIDTH: usize = 512;

/// The rows in a chunk, in fours. Their weights and scores take half of the workgroup memory that every GPU has.
const QUADS: usize = 256;

/// The most in one binding, and in one dispatch.
const SLAB_BYTES: usize = 32 << 20;
const SLAB_CHUNKS: usize = 65_535;

/// A fit that has not arrived by then is left to the CPU.
const MOST_STEPS: usize = 24;

pub(super) fn source() -> String {
    let curves =
        [("LOGIT", Curve::Logit), ("PROBIT", Curve::Probit), ("CLOGLOG", Curve::Cloglog), ("GAMMA", Curve::Gamma)];
    let curves = curves.map(|(name, curve)| format!("const {name} = {}u;\n", curve as u32)).concat();
    let (terms, series) = (SCALED_ERFC.len(), SCALED_ERFC.map(|term| format!("{term:e}f")).join(", "));
    format!(
        "const QUADS = {QUADS}u;\n{curves}const ERFC_TERMS = {terms}u;\nconst SCALED_ERFC = array({series});\n{}",
        include_str!("../../../../shaders/step.wgsl")
    )
}

/// Some of one fit's rows.
struct Chunk {
    fit: usize,
    /// Among the fit's quads, and where they begin in their slab.
    quads: Range<usize>,
    start: usize,
}

/// Chunks in the GPU's memory, in the order of their fits.
struct Slab {
    port: Port,
    chunks: Vec<Chunk>,
}

/// How a chunk's sums lie, in floats.
#[derive(Clone, Copy)]
struct Layout {
    width: usize,
}

impl Layout {
    fn length(self) -> usize {
        let side = self.width.div_ceil(4);
        4 + 20 * (side * (side + 1) / 2)
    }

    /// Where the tile of the columns `i <= j` begins.
    fn tile(i: usize, j: usize) -> usize {
        4 + 20 * (j / 4 * (j / 4 + 1) / 2 + i / 4)
    }

    fn add(self, sums: &[f32], Stepper { gram, gradient, .. }: &mut Stepper) {
        for (i, (column, gradient)) in gram.chunks_exact_mut(self.width).zip(gradient).enumerate() {
            *gradient += f64::from(sums[Self::tile(i, i) + 16 + i % 4]);
            for (j, entry) in column.iter_mut().enumerate().skip(i) {
                *entry += f64::from(sums[Self::tile(i, j) + 4 * (j % 4) + i % 4]);
            }
        }
    }
}

impl Gpu {
    /// Takes the fits' steps until each has arrived or given up. They have `width` coefficients.
    pub fn step(&self, fits: &mut [&mut Rough], curve: Curve, width: usize, progress: &Progress) -> Result<()> {
        let (slabs, layout) = (self.send_rows(fits, width)?, Layout { width });
        for _ in 0..MOST_STEPS {
            let going: Vec<Vec<&Chunk>> = slabs
                .iter()
                .map(|slab| slab.chunks.iter().filter(|chunk| fits[chunk.fit].is_going()).collect())
                .collect();
            let mut sums = Vec::new();
            for (slab, chunks) in slabs.iter().zip(&going).filter(|(_, chunks)| !chunks.is_empty()) {
                sums.push(self.sum_chunks(slab, chunks, fits, (curve, layout), progress)?);
            }
            let all = going.iter().flatten().zip(sums.iter().flat_map(|sums| sums.chunks_exact(layout.length())));
            let all: Vec<(usize, &[f32])> = all.map(|(chunk, sums)| (chunk.fit, sums)).collect();
            if all.is_empty() {
                break;
            }
            let by_fit = fits.iter_mut().filter(|fit| fit.is_going()).zip(all.chunk_by(|a, b| a.0 == b.0));
            spread(by_fit).map_with(
                || Stepper::new(width),
                |stepper, (fit, chunks)| {
                    [&mut stepper.gram, &mut stepper.gradient].into_iter().for_each(|sums| sums.fill(0.0));
                    chunks.iter().for_each(|(_, sums)| layout.add(sums, stepper));
                    fit.advance(stepper);
                },
            );
        }
        self.keep(slabs.into_iter().map(|slab| slab.port));
        Ok(())
    }

    fn send_rows(&self, fits: &[&mut Rough], width: usize) -> Result<Vec<Slab>> {
        let (mut slabs, mut start) = (Vec::<Vec<Chunk>>::new(), 0);
        for (fit, rough) in fits.iter().enumerate() {
            for quads in segments(0..rough.quads.len(), QUADS * (width + EXTRAS)) {
                let has_room = (start + quads.len()) * size_of::<Quad>() <= SLAB_BYTES;
                if !slabs.last().is_some_and(|chunks| has_room && chunks.len() < SLAB_CHUNKS) {
                    start = 0;
                    slabs.push(Vec::new());
                }
                let (last, length) = (slabs.len() - 1, quads.len());
                slabs[last].push(Chunk { fit, quads, start });
                start += length;
            }
        }
        let send = |chunks: Vec<Chunk>| {
            let parts: Vec<&[u8]> =
                chunks.iter().map(|chunk| cast_slice(&fits[chunk.fit].quads[chunk.quads.clone()])).collect();
            let bytes = parts.iter().map(|part| part.len()).sum();
            let (port, mut trip) = (self.borrow(bytes)?, self.trip());
            let sent = trip.send_parts(&parts)?;
            trip.encoder.copy_buffer_to_buffer(&sent, 0, &port.device, 0, bytes as u64);
            trip.submit(&[], false)?.finish().map(|()| Slab { port, chunks })
        };
        slabs.into_iter().map(send).collect()
    }

    /// The sums of some of a slab's chunks, one after another.
    fn sum_chunks(
        &self,
        slab: &Slab,
        chunks: &[&Chunk],
        fits: &[&mut Rough],
        (curve, layout): (Curve, Layout),
        progress: &Progress,
    ) -> Result<Vec<f32>> {
        let (nonce, width) = (self.launches.fetch_add(1, Ordering::Relaxed).wrapping_add(1), layout.width);
        let mut table = vec![[width as u32, curve as u32, nonce, 4 * (1 + chunks.len()) as u32]];
        let mut coefficients = Vec::with_capacity(width * chunks.len());
        for chunk in chunks {
            table
                .push([chunk.start, chunk.quads.len() / (width + EXTRAS), coefficients.len(), 0].map(|own| own as u32));
            coefficients.extend(fits[chunk.fit].coefficients());
        }
        let mut trip = self.trip();
        let sent = trip.send_parts(&[cast_slice(&table), cast_slice(&coefficients)])?;
        let result = trip.result(4 * layout.length() * chunks.len())?;
        let pipeline = self.stepper.get_or_init(|| self.compile(&source()));
        let flight =
            trip.submit(&[(pipeline, vec![&sent, &sent, &slab.port.device, &result], [chunks.len(), 1])], false)?;

        // While it runs, the CPU sums one chunk, another for each submission.
        let (sampled, mut found) = (nonce as usize * 7919 % chunks.len(), Stepper::new(width));
        let (fit, quads) = (&fits[chunks[sampled].fit], chunks[sampled].quads.clone());
        let checksums = fit.checksums(curve, &fit.quads[quads]);
        let (sums, _) = flight.land(|| progress.proceed(), bytemuck::pod_collect_to_vec::<u8, f32>)?;
        layout.add(&sums[sampled * layout.length()..], &mut found);
        let diagonal: f64 = found.gram.iter().step_by(width + 1).sum();
        let totals = [2.0 * found.gram.iter().sum::<f64>() - diagonal, found.gradient.iter().sum()];
        let agrees =
            checksums.iter().flatten().zip(totals).all(|([exact, doubt], total)| (total - exact).abs() <= *doubt);
        if !(agrees && sums.iter().step_by(layout.length()).all(|stamp| stamp.to_bits() == nonce)) {
            return Err(self.fail("the sums of a family's step do not pass their checksum"));
        }
        Ok(sums)
    }
}
