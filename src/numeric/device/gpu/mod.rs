//! Moments, permutation counts, screens and steps from a GPU. wgpu's types go no further than this folder.
//!
//! `stream` drives a batch through the `ring` of buffers: `plan` cuts it into submissions, `send`
//! and `pack` fill them, and `unpack` checks what comes back. `permute`, `screen` and `step` use the same ring.

mod adapter;
mod job;
mod kernel;
mod narrow;
mod pack;
mod permute;
mod plan;
mod race;
mod resident;
mod ring;
#[cfg(all(test, feature = "faults"))]
pub(crate) mod sabotage;
mod screen;
mod send;
mod step;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod unpack;

use std::{
    sync::{Arc, Mutex, OnceLock, atomic::AtomicU32},
    time::{Duration, Instant},
};

pub(crate) use adapter::Found;
pub use adapter::{Adapter, AdapterChoice, Backend};
pub(crate) use kernel::Kernel;
use kernel::Shader;
pub(crate) use permute::{Launched, Permuter};
pub(crate) use plan::Feed;
pub(crate) use resident::Uploaded;
pub(crate) use ring::RING;
pub(crate) use screen::Screener;
pub(crate) use step::MOST_WIDTH;
pub use stream::Stages;

use crate::{
    base::error::{Error, Result},
    numeric::device::tally::MOST_COLUMNS,
};

/// A submission takes a fraction of a second; a device that is silent for this long is gone.
const PATIENCE: Duration = Duration::from_secs(120);

/// An open device with its pipelines and spare buffers. After one fault it refuses all work.
pub(crate) struct Gpu {
    pub adapter: Adapter,
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// By kernel and shader.
    pipelines: [[OnceLock<wgpu::ComputePipeline>; 3]; 2],
    /// By the number of columns less one, and by whether the basis is shared.
    permuters: [[OnceLock<wgpu::ComputePipeline>; 2]; MOST_COLUMNS],
    screener: OnceLock<wgpu::ComputePipeline>,
    stepper: OnceLock<wgpu::ComputePipeline>,
    spare_ports: Mutex<Vec<ring::Port>>,
    /// Launches so far of the kernels that stamp their results.
    launches: AtomicU32,
    patience: Duration,
    fault: Arc<OnceLock<String>>,
    faster_kernel: OnceLock<Kernel>,
}

impl Found {
    pub fn open(self) -> Result<Gpu> {
        let unified = self.adapter.shares_memory();
        self.open_with(unified)
    }

    /// With `unified` memory, shaders work on the very buffers that the host maps, if the backend lets them.
    fn open_with(self, unified: bool) -> Result<Gpu> {
        let Self { adapter, handle } = self;
        let mut wanted = wgpu::Features::SHADER_F64 | wgpu::Features::TIMESTAMP_QUERY;
        wanted.set(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS, unified);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: handle.features() & wanted,
            required_limits: wgpu::Limits::downlevel_defaults(),
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(handle.request_device(&descriptor))
            .map_err(|error| Error::Gpu(format!("the GPU {} did not open: {error}", adapter.name)))?;

        // wgpu's own handlers panic.
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&fault), Arc::clone(&fault));
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| _ = on_error.set(error.to_string())));
        device.set_device_lost_callback(move |_, why| _ = on_loss.set(format!("the device was lost. {why}")));
        Ok(Gpu {
            adapter,
            device,
            queue,
            pipelines: Default::default(),
            permuters: Default::default(),
            screener: OnceLock::new(),
            stepper: OnceLock::new(),
            spare_ports: Mutex::default(),
            launches: AtomicU32::new(0),
            patience: PATIENCE,
            fault,
            faster_kernel: OnceLock::new(),
        })
    }
}

impl Gpu {
    /// Records a fault, and returns the error for the first one.
    pub fn fail(&self, why: impl ToString) -> Error {
        let first = self.fault.get_or_init(|| why.to_string());
        Error::Gpu(format!("the GPU {} failed: {}", self.adapter.name, first.trim()))
    }

    pub fn healthy(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(self.fail(fault)))
    }

    fn pipeline(&self, kernel: Kernel, shader: Shader) -> &wgpu::ComputePipeline {
        self.pipelines[kernel as usize][shader as usize].get_or_init(|| self.compile(&kernel.source(shader)))
    }

    fn compile(&self, source: &str) -> wgpu::ComputePipeline {
        let source = wgpu::ShaderSource::Wgsl(source.into());
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &self.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: Some("main"),
            compilation_options: Default::default(),
            cache: None,
        })
    }

    /// A buffer that the host can write starts out mapped.
    fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        // A binding must hold at least one element of any array.
        let (size, mapped_at_creation) = (bytes.max(64) as u64, usage.contains(wgpu::BufferUsages::MAP_WRITE));
        let buffer =
            self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation });
        self.healthy().map(|()| buffer)
    }

    /// Runs wgpu's callbacks until `done`, an error or the end of our patience.
    fn wait_until(&self, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        // `wgpu::Device::poll` panics on a lost device; the layer below returns an error.
        let core = self.device.as_core().ok_or_else(|| self.fail("it is not a native device"))?;
        let start = Instant::now();
        loop {
            // Read before the poll, so that time which `done` spends on other work is not held against the GPU.
            let waited = start.elapsed();
            core.poll(wgpu::wgt::PollType::Poll).map_err(|error| self.fail(error))?;
            self.healthy()?;
            if done()? {
                return Ok(());
            } else if waited > self.patience {
                // Dropping a queue waits without limit for it to go idle, so this one is never dropped.
                std::mem::forget((self.device.clone(), self.queue.clone()));
                return Err(self.fail("it stopped answering"));
            } else if waited > Duration::from_millis(2) {
                // Sleeping overshoots by more than a short submission takes.
                std::thread::sleep(Duration::from_micros(200));
            } else {
                std::thread::yield_now();
            }
        }
    }
}
