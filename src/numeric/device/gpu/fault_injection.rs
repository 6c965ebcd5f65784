//! Lets tests inject faults into a GPU, and inspect its state.

use super::{AdapterChoice, Gpu, Kernel, job::Tiling, kernel::Shader, pack::coefficient, permute};
use crate::numeric::moments::CrossProducts;

/// A GPU that copies through staging buffers as a discrete one does, even if it has unified memory.
pub(crate) fn open_as_discrete() -> Gpu {
    AdapterChoice::default()
        .candidates(false)
        .into_iter()
        .next()
        .expect("this test needs a GPU")
        .open_with(false)
        .unwrap()
}

/// Statements that change the squares of the first two terms, by amounts that cancel in the checksum.
pub(crate) fn fault_that_passes_the_checksum() -> String {
    let change = |term: usize, amount: f64| {
        let (at, amount) = (Tiling { terms: 2, wanted: CrossProducts::All }.entry(term, term), (amount * 1e16) as i64);
        let (middle, low) = (amount >> 30, amount & ((1 << 30) - 1));
        format!("entries[4u * tile + {at}u].middle += {middle}; entries[4u * tile + {at}u].low += {low};")
    };
    let changes = change(0, coefficient(1).powi(2)) + &change(1, -coefficient(0).powi(2));
    format!("if tile == segment.first_tile {{ {changes} }}")
}

impl Gpu {
    /// Replaces a piece of source in the integer Gram shader, the screens and the permutation shaders of two
    /// columns. It must be called before they first run.
    pub(crate) fn inject_fault(&self, original: &str, faulty: &str) {
        let sources = [Kernel::Integer.source(Shader::Gram), permute::source(2, false), permute::source(2, true)];
        self.inject_into(sources.into_iter().chain(self.screen_forms().map(|form| form.source())), original, faulty);
    }

    /// The same for any shaders.
    pub(crate) fn inject_into(&self, sources: impl IntoIterator<Item = String>, original: &str, faulty: &str) {
        let sources = Vec::from_iter(sources);
        assert!(sources.iter().any(|source| source.contains(original)), "no shader holds {original}");
        for source in sources.into_iter().filter(|source| source.contains(original)) {
            let pipeline = self.compile(&source.replace(original, faulty));
            assert!(self.pipelines.lock().unwrap().insert(source, pipeline).is_none(), "the shader has already run");
        }
    }

    /// The number of idle buffers in the pool.
    pub(crate) fn idle_buffers(&self) -> usize {
        self.pool.idle_count()
    }

    pub(crate) fn launches(&self) -> u32 {
        self.launches.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub(crate) fn lose(&self) {
        // Destroys the device below wgpu's top layer, which like a real loss leaves that layer unaware.
        self.device.as_core().unwrap().destroy();
    }

    pub(crate) fn allocate_too_much(&self) -> crate::base::error::Result<()> {
        self.buffer(1 << 40, wgpu::BufferUsages::STORAGE).map(drop)
    }
}
