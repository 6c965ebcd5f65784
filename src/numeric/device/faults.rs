//! Lets tests choose an executor's GPU and the policy of `auto`.

use std::sync::Arc;

use super::{
    Device, Executor, GpuHandle, Opened,
    auto::Policy,
    gpu::{AdapterChoice, Gpu},
};

impl Executor {
    /// One for which `auto` times any GPU on any job. The GPU wins if it takes under `margin` times the CPU's time.
    pub fn with_margin(device: Device, margin: f64) -> Self {
        let policy = Policy { start_seconds: f64::NEG_INFINITY, margin, takes_software: true };
        Self {
            gpu: Arc::new(GpuHandle::new(AdapterChoice::default(), policy)),
            ..Self::new(device, AdapterChoice::default())
        }
    }

    /// Makes it use this GPU.
    pub fn hold(&self, gpu: Gpu) -> Arc<Opened> {
        self.gpu.state().hold(gpu)
    }

    /// The GPU that `auto` would use, unless it has given up.
    pub fn gpu(&self) -> Option<Arc<Opened>> {
        self.gpu.optional().unwrap()
    }
}
