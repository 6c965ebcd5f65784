//! Runs a shader on data that was uploaded once, and checks that the results come from this very launch.
//!
//! A new kernel needs its WGSL, which may be generated, a [`Launch`] that describes its buffers, and a check of its
//! results on the CPU, for which [`Nonce::sample`] picks a part.

use std::{iter::StepBy, ops::Range, sync::atomic::Ordering};

use super::{
    Gpu,
    submission::{DeviceBuffer, Readback},
};
use crate::base::{error::Result, progress::Progress, vectors::scattered};

/// The buffers that a shader can bind. It may bind one twice, to read it as two types.
#[derive(Clone, Copy)]
pub(super) enum Binding {
    Parameters,
    Data,
    Results,
}

/// One dispatch of a shader.
pub(super) struct Launch<'a> {
    pub shader: &'a str,
    /// In the order of the shader's binding numbers.
    pub bindings: &'a [Binding],
    pub workgroups: [usize; 2],
    /// What is uploaded for this launch alone. The shader finds the nonce, a `u32`, and then these one after another.
    pub parameters: &'a [&'a [u8]],
    pub data: &'a DeviceBuffer,
    /// The 32-bit words of the results, and how many of the first are zeroed before the shader runs.
    pub result_words: usize,
    pub zeroed_words: usize,
    /// The words of the results to which the shader must copy the nonce.
    pub nonce_words: StepBy<Range<usize>>,
}

/// A number that differs for each launch. A failed submission can look like a success and leave an earlier
/// launch's results in the buffer, which the nonce reveals.
#[derive(Clone, Copy)]
pub(super) struct Nonce(pub u32);

impl Nonce {
    /// Which of `count` parts of the results the CPU should recompute. Successive launches cover them evenly.
    pub fn sample(self, count: usize) -> usize {
        (scattered(self.0 as usize) * count as f64) as usize
    }
}

/// A launch that the GPU is working on.
pub(super) struct PendingLaunch<'a> {
    pub nonce: Nonce,
    pub nonce_words: StepBy<Range<usize>>,
    pub readback: Readback<'a>,
}

impl Gpu {
    pub(super) fn next_nonce(&self) -> Nonce {
        Nonce(self.launches.fetch_add(1, Ordering::Relaxed).wrapping_add(1))
    }

    /// Submits a launch, and returns without waiting for it.
    pub(super) fn launch(&self, launch: Launch<'_>) -> Result<PendingLaunch<'_>> {
        let (Nonce(nonce), mut submission) = (self.next_nonce(), self.submission());
        let parameters = submission.stage_parts(&[&[bytemuck::bytes_of(&nonce)], launch.parameters].concat())?;
        let results = submission.readback_buffer(4 * launch.result_words)?;
        submission.encoder.clear_buffer(&results, 0, Some(4 * launch.zeroed_words as u64));
        let buffers = launch.bindings.iter().map(|binding| match binding {
            Binding::Parameters => &parameters,
            Binding::Data => launch.data.buffer(),
            Binding::Results => &results,
        });
        let readback =
            submission.submit(&[(self.pipeline(launch.shader), buffers.collect(), launch.workgroups)], false)?;
        Ok(PendingLaunch { nonce: Nonce(nonce), nonce_words: launch.nonce_words, readback })
    }
}

impl PendingLaunch<'_> {
    /// Waits for the results and passes them to `read`. It is the GPU's fault if they lack the nonce.
    pub fn read<T>(self, progress: &Progress, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let Self { nonce: Nonce(nonce), mut nonce_words, readback } = self;
        let gpu = readback.gpu;
        let read_if_fresh =
            |bytes: &[u8]| nonce_words.all(|word| bytes[4 * word..][..4] == nonce.to_ne_bytes()).then(|| read(bytes));
        let (results, _) = readback.read(|| progress.proceed(), read_if_fresh)?;
        results.ok_or_else(|| gpu.fail("its results lack the nonce of their launch"))
    }
}
