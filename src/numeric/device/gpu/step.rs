//! Runs `shaders/step.wgsl` on fits whose rows are uploaded once. Each IRLS step uploads only the coefficients, and
//! reads back the Hessians and gradients.

use std::ops::Range;

use bytemuck::cast_slice;

use super::{
    Gpu,
    launch::{Binding, Launch},
    submission::DeviceBuffer,
};
use crate::{
    base::{elementary::SCALED_ERFC, error::Result, parallel::spread, progress::Progress},
    numeric::{
        batch::segments,
        estimators::glm::{EXTRAS, FamilyLink, Quad, Stepper, WarmStart},
    },
};

/// Beyond this many coefficients, Mesa's software drivers would end a thread's loops early.
pub(crate) const MOST_WIDTH: usize = 512;

/// The rows in a chunk, in fours. Their weights and scores take half of the workgroup memory that every GPU has.
const QUADS: usize = 256;

/// The most in one binding, and in one dispatch.
const SLAB_BYTES: usize = 32 << 20;
const SLAB_CHUNKS: usize = 65_535;

/// A fit that has not converged after this many steps is left to the CPU.
const MAX_STEPS: usize = 24;

pub(super) fn source() -> String {
    let curves = [
        ("LOGIT", FamilyLink::Logit),
        ("PROBIT", FamilyLink::Probit),
        ("CLOGLOG", FamilyLink::Cloglog),
        ("GAMMA", FamilyLink::Gamma),
    ];
    let curves = curves.map(|(name, family_link)| format!("const {name} = {}u;\n", family_link as u32)).concat();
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
    data: DeviceBuffer,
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
    /// Takes IRLS steps until each fit has converged or failed. The fits have `width` coefficients.
    pub fn step(
        &self,
        fits: &mut [&mut WarmStart],
        family_link: FamilyLink,
        width: usize,
        progress: &Progress,
    ) -> Result<()> {
        let (slabs, layout) = (self.send_rows(fits, width)?, Layout { width });
        for _ in 0..MAX_STEPS {
            let active: Vec<Vec<&Chunk>> = slabs
                .iter()
                .map(|slab| slab.chunks.iter().filter(|chunk| fits[chunk.fit].is_active()).collect())
                .collect();
            let mut sums = Vec::new();
            for (slab, chunks) in slabs.iter().zip(&active).filter(|(_, chunks)| !chunks.is_empty()) {
                sums.push(self.sum_chunks(slab, chunks, fits, (family_link, layout), progress)?);
            }
            let all = active.iter().flatten().zip(sums.iter().flat_map(|sums| sums.chunks_exact(layout.length())));
            let all: Vec<(usize, &[f32])> = all.map(|(chunk, sums)| (chunk.fit, sums)).collect();
            if all.is_empty() {
                break;
            }
            let by_fit = fits.iter_mut().filter(|fit| fit.is_active()).zip(all.chunk_by(|a, b| a.0 == b.0));
            spread(by_fit).map_with(
                || Stepper::new(width),
                |stepper, (fit, chunks)| {
                    [&mut stepper.gram, &mut stepper.gradient].into_iter().for_each(|sums| sums.fill(0.0));
                    chunks.iter().for_each(|(_, sums)| layout.add(sums, stepper));
                    fit.advance(stepper);
                },
            );
        }
        Ok(())
    }

    fn send_rows(&self, fits: &[&mut WarmStart], width: usize) -> Result<Vec<Slab>> {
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
            Ok(Slab { data: self.upload_parts(&parts)?, chunks })
        };
        slabs.into_iter().map(send).collect()
    }

    /// The sums of some of a slab's chunks, one after another.
    fn sum_chunks(
        &self,
        slab: &Slab,
        chunks: &[&Chunk],
        fits: &[&mut WarmStart],
        (family_link, layout): (FamilyLink, Layout),
        progress: &Progress,
    ) -> Result<Vec<f32>> {
        let width = layout.width;
        let (header, mut table) = ([width as u32, family_link as u32, 4 * (1 + chunks.len()) as u32], Vec::new());
        let mut coefficients = Vec::with_capacity(width * chunks.len());
        for chunk in chunks {
            table.push(
                [chunk.start, chunk.quads.len() / (width + EXTRAS), coefficients.len(), 0].map(|word| word as u32),
            );
            coefficients.extend(fits[chunk.fit].coefficients());
        }
        let result_words = layout.length() * chunks.len();
        let launch = self.launch(Launch {
            shader: &source(),
            bindings: &[Binding::Parameters, Binding::Parameters, Binding::Data, Binding::Results],
            workgroups: [chunks.len(), 1],
            parameters: &[cast_slice(&header), cast_slice(&table), cast_slice(&coefficients)],
            data: &slab.data,
            result_words,
            zeroed_words: 0,
            nonce_words: (0..result_words).step_by(layout.length()),
        })?;

        // The spot check: while the GPU runs, the CPU sums one chunk, a different one for each launch.
        let (sampled, mut found) = (launch.nonce.sample(chunks.len()), Stepper::new(width));
        let (fit, quads) = (&fits[chunks[sampled].fit], chunks[sampled].quads.clone());
        let checksums = fit.checksums(family_link, &fit.quads[quads]);
        let sums = launch.read(progress, bytemuck::pod_collect_to_vec::<u8, f32>)?;
        layout.add(&sums[sampled * layout.length()..], &mut found);
        let diagonal: f64 = found.gram.iter().step_by(width + 1).sum();
        let totals = [2.0 * found.gram.iter().sum::<f64>() - diagonal, found.gradient.iter().sum()];
        let agrees = checksums
            .iter()
            .flatten()
            .zip(totals)
            .all(|([exact, error_bound], total)| (total - exact).abs() <= *error_bound);
        if !agrees {
            return Err(self.fail("the sums of a family's step do not pass their checksum"));
        }
        Ok(sums)
    }
}
