//! Cross products, permutation counts and screens on a GPU. No wgpu type leaves this folder.
//!
//! `submission` holds the staging buffers and the readback that all kernels use. For cross products, `stream` runs the
//! pipeline: `plan` cuts a batch into submissions, `send`, `pack` and `writer` fill them, and `unpack` checks the results.
//! `permute` and `screen` upload their data once, and run on it through `launch`.

mod adapter;
mod curve;
#[cfg(all(test, feature = "faults"))]
pub(crate) mod fault_injection;
mod job;
mod kernel;
mod kernel_choice;
mod launch;
mod narrow;
mod pace;
mod pack;
mod permute;
mod plan;
mod resident;
mod screen;
mod send;
mod stream;
mod submission;
#[cfg(test)]
pub(crate) mod tests;
mod unpack;
mod writer;

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

pub(crate) use adapter::DRIVER_ADVICE;
use adapter::Found;
pub use adapter::{Adapter, AdapterChoice, Backend};
pub(crate) use curve::{CurveKernel, CurvePack, CurvePlan};
pub(crate) use kernel::Kernel;
pub(crate) use pace::{Pace, SUBMISSION_SECONDS};
pub(crate) use permute::{PendingCounts, PermutationKernel};
pub(crate) use plan::Upload;
pub(crate) use resident::Uploaded;
pub(crate) use screen::{ScreenForm, ScreenKernel};
pub use stream::Stages;
pub(crate) use submission::MAX_IN_FLIGHT;

use crate::base::error::{Error, Result};

/// A submission takes a fraction of a second, so a device that does not answer for this long counts as lost.
const TIMEOUT: Duration = Duration::from_secs(120);

/// An open device with its pipelines and buffer pool. After one fault, every operation returns an error.
pub(crate) struct Gpu {
    pub adapter: Adapter,
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// Compiled shaders, by their WGSL source.
    pipelines: Mutex<HashMap<String, wgpu::ComputePipeline>>,
    pool: Arc<submission::BufferPool>,
    /// The number of launches so far, which is the latest one's nonce.
    launches: AtomicU32,
    /// The number of submissions so far.
    submissions: AtomicU32,
    timeout: Duration,
    fault: Arc<OnceLock<String>>,
    faster_kernel: OnceLock<Kernel>,
    matrix_form: Option<ScreenForm>,
    /// Which form screens faster, and its products a second.
    pub faster_screen: OnceLock<(ScreenForm, f64)>,
}

impl Found {
    fn open(self) -> Result<Gpu> {
        let unified = self.adapter.shares_memory();
        self.open_with(unified)
    }

    /// With `unified` memory, shaders work on the very buffers that the host maps, if the backend lets them.
    fn open_with(self, unified: bool) -> Result<Gpu> {
        let Self { adapter, handle } = self;
        let mut wanted = wgpu::Features::SHADER_F64 | wgpu::Features::TIMESTAMP_QUERY;
        wanted.set(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS, unified);
        let mut descriptor = wgpu::DeviceDescriptor {
            required_features: handle.features() & wanted,
            required_limits: wgpu::Limits::downlevel_defaults(),
            ..Default::default()
        };
        let matrix_form = ScreenForm::matrix(&handle);
        if matrix_form.is_some() {
            descriptor.required_features |= ScreenForm::FEATURES;
            descriptor.required_limits.max_compute_workgroup_storage_size = ScreenForm::WORKGROUP_BYTES;
            // SAFETY: the only experimental feature is cooperative matrices. Their one shader loads and stores them
            // within its workgroup's arrays, and its results are checked before they are used.
            descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let (device, queue) = pollster::block_on(handle.request_device(&descriptor))
            .map_err(|error| Error::Gpu(format!("the GPU {} did not open: {error}", adapter.name)))?;

        // wgpu's default handlers panic, so these record the fault instead.
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&fault), Arc::clone(&fault));
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| _ = on_error.set(error.to_string())));
        device.set_device_lost_callback(move |_, why| _ = on_loss.set(format!("the device was lost. {why}")));
        Ok(Gpu {
            adapter,
            device,
            queue,
            pipelines: Default::default(),
            pool: Arc::default(),
            launches: AtomicU32::new(0),
            submissions: AtomicU32::new(0),
            timeout: TIMEOUT,
            fault,
            faster_kernel: OnceLock::new(),
            matrix_form,
            faster_screen: OnceLock::new(),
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

    /// The pipeline of a shader, which is compiled on its first use.
    fn pipeline(&self, source: &str) -> wgpu::ComputePipeline {
        let mut pipelines = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        pipelines.entry(source.to_owned()).or_insert_with(|| self.compile(source)).clone()
    }

    /// Whether the driver takes a shader. If not, that is no fault of the device.
    fn compiles(&self, source: &str) -> bool {
        let mut pipelines = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        let scopes =
            [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::Internal].map(|kind| self.device.push_error_scope(kind));
        pipelines.entry(source.to_owned()).or_insert_with(|| self.compile(source));
        let errors = Vec::from_iter(scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())));
        if !errors.is_empty() {
            pipelines.remove(source);
        }
        errors.is_empty()
    }

    /// Workgroup memory is not zeroed, which on Metal one thread would do alone.
    fn compile(&self, source: &str) -> wgpu::ComputePipeline {
        let source = wgpu::ShaderSource::Wgsl(source.into());
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &self.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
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

    /// Polls the device, which runs wgpu's callbacks, until `done` returns true, an error occurs or the timeout passes.
    /// It waits for the submission with this `number`.
    fn wait_until(&self, number: u32, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        // `wgpu::Device::poll` panics on a lost device; the layer below returns an error.
        let core = self.device.as_core().ok_or_else(|| self.fail("it is not a native device"))?;
        let start = Instant::now();
        loop {
            // Measured before the poll, so that time which `done` spends on other work does not cause a timeout.
            let waited = start.elapsed();
            core.poll(wgpu::wgt::PollType::Poll).map_err(|error| self.fail(error))?;
            self.healthy()?;
            if done()? {
                return Ok(());
            } else if waited > self.timeout {
                // Dropping a queue waits without limit for it to go idle, so this one is never dropped.
                std::mem::forget((self.device.clone(), self.queue.clone()));
                return Err(self.fail("it stopped answering"));
            } else if waited > Duration::from_micros(100) {
                // Waking late costs nothing while a later submission keeps the GPU busy.
                let is_last = self.submissions.load(Ordering::Relaxed) == number;
                std::thread::sleep((waited / if is_last { 16 } else { 1 }).min(Duration::from_millis(50)));
            } else {
                // Sleeping overshoots by more than the shortest submissions take.
                std::thread::yield_now();
            }
        }
    }
}
