//! Finding the machine's GPUs and choosing one.

use std::fmt;

use super::Gpu;
use crate::base::error::{Error, Result};

/// What to do about a missing GPU on this operating system.
pub(crate) const DRIVER_ADVICE: &str = if cfg!(windows) {
    "Install the driver from your GPU's maker, which brings DX12 and Vulkan"
} else if cfg!(target_vendor = "apple") {
    "Metal is part of macOS, but a virtual machine or a sandbox may hide it: run outside that"
} else {
    "Install your GPU's Vulkan driver (on Debian or Ubuntu: `apt install mesa-vulkan-drivers`, or NVIDIA's driver)"
};

/// A graphics API through which a GPU is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// Linux and Windows
    Vulkan,
    /// macOS
    Metal,
    /// Windows
    Dx12,
    /// OpenGL, for GPUs that have none of the others
    Gl,
}

impl Backend {
    const ALL: [(Self, &str, wgpu::Backends); 4] = [
        (Self::Vulkan, "vulkan", wgpu::Backends::VULKAN),
        (Self::Metal, "metal", wgpu::Backends::METAL),
        (Self::Dx12, "dx12", wgpu::Backends::DX12),
        (Self::Gl, "gl", wgpu::Backends::GL),
    ];
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::ALL[*self as usize].1)
    }
}

/// One GPU as one backend sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adapter {
    /// The name that the driver gives.
    pub name: String,
    /// The API that reaches it.
    pub backend: Backend,
    /// `discrete`, `integrated`, `virtual`, `software` or `other`.
    pub kind: &'static str,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it can run the f64 kernel.
    pub float64: bool,
}

impl Adapter {
    /// Whether it is a CPU that imitates a GPU: right for tests, and far too slow for work.
    pub fn is_software(&self) -> bool {
        self.kind == "software"
    }

    /// Whether it works in the host's own memory.
    pub(super) fn shares_memory(&self) -> bool {
        self.kind == "integrated" || self.is_software()
    }

    fn describe(adapter: &wgpu::Adapter) -> Option<Self> {
        let info = adapter.get_info();
        let (backend, ..) = Backend::ALL.into_iter().find(|(.., flag)| *flag == info.backend.into())?;
        let computes = adapter.get_downlevel_capabilities().flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS);
        computes.then(|| Self {
            name: info.name,
            backend,
            kind: match info.device_type {
                wgpu::DeviceType::DiscreteGpu => "discrete",
                wgpu::DeviceType::IntegratedGpu => "integrated",
                wgpu::DeviceType::VirtualGpu => "virtual",
                wgpu::DeviceType::Cpu => "software",
                wgpu::DeviceType::Other => "other",
            },
            driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
            float64: adapter.features().contains(wgpu::Features::SHADER_F64),
        })
    }
}

/// An adapter that can be opened.
pub(super) struct Found {
    pub adapter: Adapter,
    pub(super) handle: wgpu::Adapter,
}

/// Narrows the choice of a GPU. What is left open falls to `WGPU_ADAPTER_NAME` and `WGPU_BACKEND`.
#[derive(Clone, Debug, Default)]
pub struct AdapterChoice {
    /// A part of the adapter's name, in any case.
    pub name: Option<String>,
    /// The only backend to look at.
    pub backend: Option<Backend>,
}

impl AdapterChoice {
    /// The adapters that fit this choice, the one that would be used first.
    pub fn adapters(&self) -> Vec<Adapter> {
        self.candidates(true).into_iter().map(|found| found.adapter).collect()
    }

    /// Opens the best adapter that does open. It is an error if some were tried and none did.
    pub(crate) fn open(&self, takes_software: bool) -> Result<Option<Gpu>> {
        // OpenGL is started only if no other backend has hardware, or if that does not open.
        let first = self.candidates(false);
        let tried = Vec::from_iter(first.iter().map(|found| found.adapter.clone()));
        let (hardware, software): (Vec<_>, Vec<_>) = first.into_iter().partition(|found| !found.adapter.is_software());
        let has_more = !hardware.is_empty();
        let more = std::iter::once(()).filter(|()| has_more).flat_map(|()| self.candidates(true));
        let all = hardware.into_iter().chain(more.filter(|found| !tried.contains(&found.adapter))).chain(software);
        first_success(all.filter(|found| takes_software || !found.adapter.is_software()).map(Found::open))
    }

    /// The error for when no adapter fits this choice.
    pub(crate) fn not_found(&self) -> Error {
        let named = self.wanted_name().map(|name| format!(" named like `{name}`")).unwrap_or_default();
        let on = self.backend.map(|backend| format!(" on {backend}")).unwrap_or_default();
        Error::Gpu(format!(
            "no usable GPU{named}{on}. {DRIVER_ADVICE}, or use the device `cpu`. `manyfit devices` lists what is there"
        ))
    }

    fn wanted_name(&self) -> Option<String> {
        self.name.clone().or_else(|| std::env::var("WGPU_ADAPTER_NAME").ok())
    }

    pub(super) fn candidates(&self, exhaustive: bool) -> Vec<Found> {
        let name = self.wanted_name().unwrap_or_default().to_lowercase();
        let mut found: Vec<Found> = Vec::new();
        // Starting OpenGL takes long, and it is only the last resort.
        for tier in [wgpu::Backends::PRIMARY, wgpu::Backends::GL] {
            let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
            let allowed = self.backend.map_or(descriptor.backends, |backend| Backend::ALL[backend as usize].2);
            descriptor.backends = tier & allowed;
            if descriptor.backends.is_empty() || (!exhaustive && found.iter().any(|found| !found.adapter.is_software()))
            {
                continue;
            }
            let adapters = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(tier));
            let described =
                adapters.into_iter().filter_map(|handle| Some(Found { adapter: Adapter::describe(&handle)?, handle }));
            found.extend(described.filter(|found| found.adapter.name.to_lowercase().contains(&name)));
        }
        let favourite = match wgpu::PowerPreference::from_env() {
            Some(wgpu::PowerPreference::LowPower) => "integrated",
            _ => "discrete",
        };
        found.sort_by_key(|Found { adapter, .. }| {
            (adapter.is_software(), adapter.backend == Backend::Gl, adapter.kind != favourite)
        });
        found
    }
}

/// Makes attempts until one succeeds. If none does, the error is the first one's.
pub(super) fn first_success<T>(attempts: impl Iterator<Item = Result<T>>) -> Result<Option<T>> {
    let mut failure = None;
    for attempt in attempts {
        match attempt {
            Ok(success) => return Ok(Some(success)),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    failure.map_or(Ok(None), Err)
}
