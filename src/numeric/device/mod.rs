//! One front for the three routes: GPU, CPU and reference.

mod auto;
mod backlog;
mod check;
pub(crate) mod cpu;
#[cfg(all(test, feature = "faults"))]
mod faults;
mod fitting;
pub(crate) mod gpu;
mod link;
mod resident;
pub(crate) mod screen;
mod stepping;
pub(crate) mod tally;

use std::{fmt, sync::Arc, time::Instant};

pub(crate) use auto::{Contest, Workload};
pub use check::Check;
use cpu::on_cpu;
use fitting::Fitting;
use link::Link;
pub(crate) use link::Opened;
pub use resident::Resident;

use crate::{
    base::error::Result,
    numeric::{
        batch::Batch,
        device::gpu::{AdapterChoice, Feed, Gpu, Kernel, Stages},
        estimators::{family::Job, within},
        fits::{Fits, Sheet},
        moments::Wanted,
        reference,
        solve::Ladder,
        spec::{PLAIN, Spec},
    },
};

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

/// Fits batches on a device. A GPU is opened on first use, and clones share it.
#[derive(Clone, Default)]
pub struct Solver {
    pub(crate) device: Device,
    link: Arc<Link>,
    /// The kernel to use for all sums, if that is not left to the solver.
    kernel: Option<Kernel>,
}

impl fmt::Debug for Solver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Solver({})", self.device)
    }
}

impl From<Device> for Solver {
    fn from(device: Device) -> Self {
        Self::new(device)
    }
}

impl Solver {
    /// A solver for `device`. This opens nothing yet.
    pub fn new(device: Device) -> Self {
        Self::with_adapter(device, AdapterChoice::default())
    }

    /// Like [`Self::new`], where a GPU must fit `choice`.
    pub fn with_adapter(device: Device, choice: AdapterChoice) -> Self {
        let kernel = (device == Device::GpuPortable).then_some(Kernel::Integer);
        Self { device, link: Arc::new(Link::new(choice, auto::Policy::default())), kernel }
    }

    /// A solver for another device, which costs nothing to make.
    pub(crate) fn on(&self, device: Device) -> Self {
        Self { device, ..self.clone() }
    }

    /// The same GPU, with the f64 kernel whether or not that is the faster.
    #[doc(hidden)]
    pub fn with_float64(&self) -> Self {
        Self { kernel: Some(Kernel::Float64), ..self.clone() }
    }

    /// Whether it has loaded a GPU driver. Drivers do not survive `fork`, so a child of this process
    /// must then keep to the CPU.
    pub fn has_loaded_driver(&self) -> bool {
        self.link.touched.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Fits each target in each group. Only a missing or failing GPU that was asked for is an
    /// error; a group that cannot be fitted gets a [`Status`](crate::Status).
    pub fn fit(&self, batch: &Batch<'_>) -> Result<Fits> {
        self.fit_with(batch, &PLAIN)
    }

    /// Like [`Self::fit`], with robust errors, a penalty or a family.
    pub fn fit_with(&self, batch: &Batch<'_>, spec: &Spec) -> Result<Fits> {
        Ok(self.run(batch, spec, false)?.0)
    }

    /// Like [`Self::fit`], and tells where the time went. On the CPU the stages take turns on each
    /// group, so the rows are read once more to time them alone.
    pub fn profile(&self, batch: &Batch<'_>) -> Result<(Fits, Stages)> {
        let start = Instant::now();
        let (fits, stages) = self.run(batch, &PLAIN, true)?;
        let whole = start.elapsed();
        let stages = stages.unwrap_or_else(|| {
            let rows = cpu::time_moments(batch, Wanted::All).min(whole);
            Stages { rows, solve: whole - rows, ..Stages::default() }
        });
        Ok((fits, stages))
    }

    fn run(&self, batch: &Batch<'_>, spec: &Spec, timed: bool) -> Result<(Fits, Option<Stages>)> {
        let spec = &spec.within(batch.is_within());
        spec.accept(batch)?;
        if spec.is_within() {
            let mut fits = self.require_device().map(|()| Fits::new(batch, spec))?;
            within::fit(batch, &mut fits, self.device == Device::Reference);
            return batch.progress.proceed().map(|()| (fits, None));
        }
        let mut fits = Fits::new(batch, spec);
        let mut sheets = fits.sheets(if spec.family().is_some() { stepping::blocks(batch) } else { batch.blocks() });
        let mut stages = None;
        if self.device == Device::Reference {
            on_reference(batch, spec, &mut sheets);
        } else if let Some(glm) = spec.family() {
            fits.warning = self.perform(&mut stepping::Stepping::new(&Job::new(batch, spec, glm), &mut sheets))?;
        } else {
            let ladder = Ladder::new(batch, spec);
            let mut job = Fitting::new(self, &ladder, &mut sheets, timed);
            (fits.warning, stages) = (self.perform(&mut job)?, job.stages);
        }
        batch.progress.proceed().map(|()| (fits, stages))
    }

    /// Fails if a GPU was asked for and there is none, for work that has no use for one.
    pub(crate) fn require_device(&self) -> Result<()> {
        if self.device.needs_gpu() { self.link.required().map(drop) } else { Ok(()) }
    }

    /// The kernel to use, tested. f64 comes into question only where arithmetic is the limit.
    fn kernel(&self, gpu: &Opened, arithmetic_bound: bool) -> Result<Kernel> {
        let kernel = match self.kernel {
            Some(kernel) => kernel,
            None if arithmetic_bound => gpu.faster_kernel()?,
            None => Kernel::Integer,
        };
        gpu.self_test(kernel).map(|()| kernel)
    }
}

fn on_reference(batch: &Batch<'_>, spec: &Spec, sheets: &mut [Sheet<'_>]) {
    cpu::each_part(batch, sheets, |_, _, part, sheet| reference::answer(batch, spec, part, sheet));
}

fn on_gpu(
    gpu: &Gpu,
    batch: &Batch<'_>,
    feed: Feed<'_>,
    ladder: &Ladder<'_>,
    sheets: &mut [Sheet<'_>],
    timed: bool,
) -> Result<Option<Stages>> {
    // A mean has no products for a GPU to form.
    if batch.terms.width() == 0 {
        on_cpu(batch, ladder, sheets);
        return Ok(None);
    }
    gpu.moments(batch, feed, sheets, timed, gpu::Answer::Ladder(ladder)).map(Some)
}
