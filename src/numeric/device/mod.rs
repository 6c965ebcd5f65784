//! The CPU, a GPU, and the choice between them. A device offers operations, and knows no estimator.

mod auto;
mod blocks;
pub(crate) mod cpu;
#[cfg(all(test, feature = "faults"))]
mod faults;
pub(crate) mod gpu;
mod handle;
mod moments;
pub(crate) mod permute;
pub(crate) mod screen;

use std::{
    fmt,
    sync::{Arc, atomic::Ordering},
};

pub(crate) use auto::{Contest, Workload};
pub(crate) use blocks::BlockWork;
use gpu::{AdapterChoice, Kernel};
use handle::GpuHandle;
pub(crate) use handle::Opened;
pub(crate) use moments::{MomentSink, NewSink, sink_of};

use crate::base::error::{Error, Result};

/// Where the sums over rows are formed. Every device gives the same answers to 9 digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Device {
    /// The fastest for the job; a GPU is opened only if it could pay
    #[default]
    Auto,
    /// A GPU, or an error
    Gpu,
    /// A GPU, with only the integer kernel that every GPU can run
    GpuPortable,
    /// All cores, with SIMD
    Cpu,
    /// QR on the rows in extra precision: slow, and the standard for the others
    Reference,
}

impl Device {
    /// Whether it must have a GPU.
    pub(crate) fn needs_gpu(self) -> bool {
        matches!(self, Self::Gpu | Self::GpuPortable)
    }

    /// What takes its place for work that no GPU is to do.
    pub(crate) fn without_gpu(self) -> Self {
        if self == Self::Reference { self } else { Self::Cpu }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Gpu => "gpu",
            Self::GpuPortable => "gpu-portable",
            Self::Cpu => "cpu",
            Self::Reference => "reference",
        })
    }
}

/// Runs operations on a device. A GPU is opened on first use, and clones share it.
#[derive(Clone, Default)]
pub(crate) struct Executor {
    pub device: Device,
    gpu: Arc<GpuHandle>,
    /// The kernel to use for all moments, if that is not left to the executor.
    kernel: Option<Kernel>,
}

impl Executor {
    pub fn new(device: Device, choice: AdapterChoice) -> Self {
        let kernel = (device == Device::GpuPortable).then_some(Kernel::Integer);
        Self { device, gpu: Arc::new(GpuHandle::new(choice, auto::Policy::default())), kernel }
    }

    /// An executor for another device, which costs nothing to make.
    pub fn on(&self, device: Device) -> Self {
        Self { device, ..self.clone() }
    }

    /// The same GPU, with the f64 kernel whether or not that is the faster.
    pub fn with_float64(&self) -> Self {
        Self { kernel: Some(Kernel::Float64), ..self.clone() }
    }

    pub fn has_loaded_driver(&self) -> bool {
        self.gpu.touched.load(Ordering::Relaxed)
    }

    /// Fails if a GPU was asked for and there is none, for work that has no use for one.
    pub fn require_device(&self) -> Result<()> {
        if self.device.needs_gpu() { self.gpu.required().map(drop) } else { Ok(()) }
    }

    /// The GPU that the device `gpu` uses, which this opens.
    pub fn required_gpu(&self) -> Result<Arc<Opened>> {
        self.gpu.required()
    }

    /// Stops `auto` from using the GPU after an error, and returns the warning about it.
    pub fn give_up(&self, error: &Error) -> String {
        self.gpu.give_up(error)
    }

    /// The kernel to use for moments, tested. f64 comes into question only where arithmetic is the limit.
    pub fn kernel(&self, gpu: &Opened, arithmetic_bound: bool) -> Result<Kernel> {
        let kernel = match self.kernel {
            Some(kernel) => kernel,
            None if arithmetic_bound => gpu.faster_kernel()?,
            None => Kernel::Integer,
        };
        gpu.self_test(kernel).map(|()| kernel)
    }
}
