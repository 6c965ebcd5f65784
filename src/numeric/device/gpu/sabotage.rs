//! Ways for tests to harm a GPU, and to watch it.

use super::{AdapterChoice, Gpu, Kernel, job::Tiling, kernel::Shader, pack::coefficient, permute, screen, step};
use crate::numeric::moments::Wanted;

/// One that copies its buffers as a discrete GPU does, whatever it is.
pub(crate) fn open_as_discrete() -> Gpu {
    AdapterChoice::default().best().and_then(|found| found.open_with(false)).expect("this test needs a GPU")
}

/// Statements that change the squares of the first two terms, by amounts that cancel in the checksum.
pub(crate) fn fault_that_passes_the_checksum() -> String {
    let change = |term: usize, amount: f64| {
        let (at, amount) = (Tiling { terms: 2, wanted: Wanted::All }.entry(term, term), (amount * 1e16) as i64);
        let (middle, low) = (amount >> 30, amount & ((1 << 30) - 1));
        format!("entries[4u * tile + {at}u].middle += {middle}; entries[4u * tile + {at}u].low += {low};")
    };
    let changes = change(0, coefficient(1).powi(2)) + &change(1, -coefficient(0).powi(2));
    format!("if tile == segment.first_tile {{ {changes} }}")
}

impl Gpu {
    /// Makes the integer Gram kernel, the screen, the step and the permutation kernels of two columns run with one piece of their source replaced.
    pub(crate) fn sabotage(&self, original: &str, faulty: &str) {
        let gram =
            (&self.pipelines[Kernel::Integer as usize][Shader::Gram as usize], Kernel::Integer.source(Shader::Gram));
        let permuters = self.permuters[1].iter().zip([false, true].map(|shared| permute::source(2, shared)));
        let targets: Vec<_> = permuters
            .chain([gram, (&self.screener, screen::source()), (&self.stepper, step::source())])
            .filter(|(_, source)| source.contains(original))
            .collect();
        assert!(!targets.is_empty(), "no shader holds {original}");
        for (pipeline, source) in targets {
            pipeline.set(self.compile(&source.replace(original, faulty))).expect("it has not run yet");
        }
    }

    /// Buffers that are idle, and so have been made and can be used again.
    pub(crate) fn spare_buffers(&self) -> usize {
        self.spare_ports.lock().unwrap().len()
    }

    pub(crate) fn launches(&self) -> u32 {
        self.launches.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub(crate) fn lose(&self) {
        // Like a real loss, this goes behind the back of wgpu's own bookkeeping.
        self.device.as_core().unwrap().destroy();
    }

    pub(crate) fn allocate_too_much(&self) -> crate::base::error::Result<()> {
        self.buffer(1 << 40, wgpu::BufferUsages::STORAGE).map(drop)
    }
}
