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
    numeric::batch::segments,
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

/// Four rows of one column.
pub(crate) type Quad = [f32; 4];

/// The columns that follow the design: the target, the weight and the offset.
pub(crate) const EXTRAS: usize = 3;

/// The formulas that the shader has for a row's score and curvature.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RowFormula {
    Logit,
    Probit,
    Cloglog,
    Gamma,
    Poisson,
}

/// A fit whose gradient and Hessian the GPU sums, and which takes the steps itself.
pub(crate) trait IteratedFit: Send {
    /// Four rows of every column, then the next four. A row that is left out has a weight of zero.
    fn quads(&self) -> &[Quad];

    /// Whether it needs another step.
    fn is_active(&self) -> bool;

    fn coefficients(&self) -> impl Iterator<Item = f32>;

    /// A row's score and curvature at a weight of 1, in f64, for the spot check.
    fn row_derivatives(&self, eta: f64, target: f64) -> [f64; 2];

    /// Takes a step. `hessian` is a lower triangle, square and by column.
    fn advance(&mut self, hessian: &[f64], gradient: &[f64]);
}

pub(super) fn source() -> String {
    let constant = |formula| format!("const {} = {}u;\n", format!("{formula:?}").to_uppercase(), formula as u32);
    let formulas =
        [RowFormula::Logit, RowFormula::Probit, RowFormula::Cloglog, RowFormula::Gamma].map(constant).concat();
    let (terms, series) = (SCALED_ERFC.len(), SCALED_ERFC.map(|term| format!("{term:e}f")).join(", "));
    format!(
        "const QUADS = {QUADS}u;\n{formulas}const ERFC_TERMS = {terms}u;\nconst SCALED_ERFC = array({series});\n{}",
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

    /// The Hessian's lower triangle and the gradient, summed over some chunks.
    fn total<'a>(self, chunks: impl IntoIterator<Item = &'a [f32]>) -> (Vec<f64>, Vec<f64>) {
        let (mut hessian, mut gradient) = (vec![0.0; self.width * self.width], vec![0.0; self.width]);
        chunks.into_iter().for_each(|sums| self.add(sums, &mut hessian, &mut gradient));
        (hessian, gradient)
    }

    fn add(self, sums: &[f32], gram: &mut [f64], gradient: &mut [f64]) {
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
        fits: &mut [&mut impl IteratedFit],
        formula: RowFormula,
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
                sums.push(self.sum_chunks(slab, chunks, fits, (formula, layout), progress)?);
            }
            let all = active.iter().flatten().zip(sums.iter().flat_map(|sums| sums.chunks_exact(layout.length())));
            let all: Vec<(usize, &[f32])> = all.map(|(chunk, sums)| (chunk.fit, sums)).collect();
            if all.is_empty() {
                break;
            }
            let by_fit = fits.iter_mut().filter(|fit| fit.is_active()).zip(all.chunk_by(|a, b| a.0 == b.0));
            spread(by_fit).for_each(|(fit, chunks)| {
                let (hessian, gradient) = layout.total(chunks.iter().map(|&(_, sums)| sums));
                fit.advance(&hessian, &gradient);
            });
        }
        Ok(())
    }

    fn send_rows(&self, fits: &[&mut impl IteratedFit], width: usize) -> Result<Vec<Slab>> {
        let (mut slabs, mut start) = (Vec::<Vec<Chunk>>::new(), 0);
        for (fit, iterated) in fits.iter().enumerate() {
            for quads in segments(0..iterated.quads().len(), QUADS * (width + EXTRAS)) {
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
                chunks.iter().map(|chunk| cast_slice(&fits[chunk.fit].quads()[chunk.quads.clone()])).collect();
            Ok(Slab { data: self.upload_parts(&parts)?, chunks })
        };
        slabs.into_iter().map(send).collect()
    }

    /// The sums of some of a slab's chunks, one after another.
    fn sum_chunks(
        &self,
        slab: &Slab,
        chunks: &[&Chunk],
        fits: &[&mut impl IteratedFit],
        (formula, layout): (RowFormula, Layout),
        progress: &Progress,
    ) -> Result<Vec<f32>> {
        let width = layout.width;
        let (header, mut table) = ([width as u32, formula as u32, 4 * (1 + chunks.len()) as u32], Vec::new());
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
        let sampled = launch.nonce.sample(chunks.len());
        let checksums = checksums(&*fits[chunks[sampled].fit], chunks[sampled].quads.clone());
        let sums = launch.read(progress, bytemuck::pod_collect_to_vec::<u8, f32>)?;
        let (hessian, gradient) = layout.total([&sums[sampled * layout.length()..]]);
        let diagonal: f64 = hessian.iter().step_by(width + 1).sum();
        let totals = [2.0 * hessian.iter().sum::<f64>() - diagonal, gradient.iter().sum()];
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

/// For some of a fit's quads: the sum of the Hessian's entries and that of the gradient's, each with a bound on its
/// error in f32. `None` if the linear predictors are so large that no useful bound holds.
fn checksums(fit: &impl IteratedFit, quads: Range<usize>) -> Option<[[f64; 2]; 2]> {
    let coefficients: Vec<f64> = fit.coefficients().map(f64::from).collect();
    let (width, mut sums) = (coefficients.len(), [[0.0; 2]; 2]);
    let steepness = 1.0 + coefficients.iter().map(|coefficient| coefficient.abs()).sum::<f64>();
    for (quads, row) in
        fit.quads()[quads].chunks_exact(width + EXTRAS).flat_map(|quads| (0..4).map(move |row| (quads, row)))
    {
        let value = |index: usize| f64::from(quads[index][row]);
        let eta = value(width + 2) + (0..width).map(|index| coefficients[index] * value(index)).sum::<f64>();
        let (sum, size): (f64, f64) = ((0..width).map(value).sum(), (0..width).map(|index| value(index).abs()).sum());
        if !(eta.abs() < 20.0 && steepness < 100.0) {
            return None;
        }
        let weight = value(width + 1);
        let [score, curvature] = fit.row_derivatives(eta, value(width)).map(|derivative| weight * derivative);
        // With a steepness under 100, f32 has η to about 1e-5. That leaves a factor of 100 for a GPU's `exp`.
        let error_bound = 1e-3 * (score.abs() + curvature + 1e-2 * weight);
        sums[0] = [sums[0][0] + curvature * sum * sum, sums[0][1] + error_bound * size * size];
        sums[1] = [sums[1][0] + score * sum, sums[1][1] + error_bound * size];
    }
    Some(sums)
}
