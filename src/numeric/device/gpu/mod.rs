//! Moments from a GPU. wgpu's types go no further than this folder.
//!
//! `stream` drives a batch through the `ring` of buffers: `plan` cuts it into submissions, `pack`
//! fills them, and `unpack` checks what comes back.

mod adapter;
mod job;
mod kernel;
mod pack;
mod permute;
mod plan;
mod race;
mod resident;
mod ring;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod unpack;

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

pub(crate) use adapter::Found;
pub use adapter::{Adapter, AdapterChoice, Backend};
pub(crate) use kernel::Kernel;
use kernel::Shader;
pub(crate) use permute::Permuter;
pub(crate) use plan::Feed;
pub(crate) use resident::Uploaded;
pub use stream::Stages;

use crate::{
    base::error::{Error, Result},
    numeric::inference::permutation::MOST_COLUMNS,
};

/// A submission takes a fraction of a second; a device that is silent for this long is gone.
const PATIENCE: Duration = Duration::from_secs(120);

/// An open device with its pipelines and spare buffers. After one fault it refuses all work.
pub(crate) struct Gpu {
    pub adapter: Adapter,
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// By kernel and shader.
    pipelines: [[OnceLock<wgpu::ComputePipeline>; 2]; 2],
    /// By the number of columns, less one.
    permuters: [OnceLock<wgpu::ComputePipeline>; MOST_COLUMNS],
    spare_slots: Mutex<Vec<ring::Slot>>,
    fault: Arc<OnceLock<String>>,
    faster_kernel: OnceLock<Kernel>,
}

impl Found {
    pub fn open(self) -> Result<Gpu> {
        let Self { adapter, handle } = self;
        let descriptor = wgpu::DeviceDescriptor {
            required_features: handle.features() & (wgpu::Features::SHADER_F64 | wgpu::Features::TIMESTAMP_QUERY),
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
            spare_slots: Mutex::default(),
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

    /// Runs a pipeline on four buffers, in the order of their bindings.
    fn dispatch(
        &self,
        pass: &mut wgpu::ComputePass<'_>,
        pipeline: &wgpu::ComputePipeline,
        buffers: [&wgpu::Buffer; 4],
        [x, y]: [usize; 2],
    ) {
        let entries: [_; 4] = std::array::from_fn(|binding| wgpu::BindGroupEntry {
            binding: binding as u32,
            resource: buffers[binding].as_entire_binding(),
        });
        let layout = &pipeline.get_bind_group_layout(0);
        pass.set_pipeline(pipeline);
        pass.set_bind_group(
            0,
            &self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries }),
            &[],
        );
        pass.dispatch_workgroups(x as u32, y as u32, 1);
    }

    fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages, mapped_at_creation: bool) -> Result<wgpu::Buffer> {
        // A binding must hold at least one element of any array.
        let size = bytes.max(64) as u64;
        let buffer =
            self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation });
        self.healthy().map(|()| buffer)
    }

    /// Runs wgpu's callbacks until `done`, a fault or the end of our patience.
    fn wait_until(&self, done: impl Fn() -> bool) -> Result<()> {
        // `wgpu::Device::poll` panics on a lost device; the layer below returns an error.
        let core = self.device.as_core().ok_or_else(|| self.fail("it is not a native device"))?;
        let start = Instant::now();
        loop {
            core.poll(wgpu::wgt::PollType::Poll).map_err(|error| self.fail(error))?;
            self.healthy()?;
            match start.elapsed() {
                _ if done() => return Ok(()),
                waited if waited > PATIENCE => return Err(self.fail("it stopped answering")),
                // Sleeping overshoots by more than a short submission takes.
                waited if waited > Duration::from_millis(2) => std::thread::sleep(Duration::from_micros(200)),
                _ => std::thread::yield_now(),
            }
        }
    }
}
