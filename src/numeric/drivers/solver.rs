//! The way in for slices: one fit for each group and target of a batch.

use std::{fmt, time::Instant};

use crate::{
    base::error::Result,
    numeric::{
        batch::Batch,
        device::{
            Device, Executor, cpu,
            gpu::{AdapterChoice, Stages},
        },
        estimators::{
            self,
            ols::{LeastSquares, MomentSolver},
        },
        fits::Fits,
        spec::{PLAIN, Spec},
    },
};

/// Fits batches on a device. A GPU is opened on first use, and clones share it.
#[derive(Clone, Default)]
pub struct Solver {
    pub(crate) executor: Executor,
}

impl fmt::Debug for Solver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Solver({})", self.device())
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
        Self { executor: Executor::new(device, choice) }
    }

    /// The device that it was made for.
    pub fn device(&self) -> Device {
        self.executor.device
    }

    /// A solver for another device, which costs nothing to make.
    pub(crate) fn on(&self, device: Device) -> Self {
        Self { executor: self.executor.on(device) }
    }

    /// The same GPU, with the f64 kernel whether or not that is the faster.
    #[cfg(any(feature = "cli", feature = "internals"))]
    #[doc(hidden)]
    pub fn with_float64(&self) -> Self {
        Self { executor: self.executor.with_float64() }
    }

    /// Whether it has loaded a GPU driver. Drivers do not survive `fork`, so a child of this process
    /// must then keep to the CPU.
    pub fn has_loaded_driver(&self) -> bool {
        self.executor.has_loaded_driver()
    }

    /// Fits each target in each group. Only a missing or failing GPU that was asked for is an
    /// error; a group that cannot be fitted gets a [`Status`](crate::Status).
    pub fn fit(&self, batch: &Batch<'_>) -> Result<Fits> {
        self.fit_with(batch, &PLAIN)
    }

    /// Like [`Self::fit`], with robust errors or another estimator.
    pub fn fit_with(&self, batch: &Batch<'_>, spec: &Spec) -> Result<Fits> {
        let spec = spec.projected(batch.is_projected());
        spec.accept(batch)?;
        let mut fits = Fits::new(batch, &spec);
        estimators::fit(&self.executor, batch, &mut fits).map(|()| fits)
    }

    /// Like [`Self::fit`], and tells where the time went. On the CPU the stages take turns on each
    /// group, so the rows are read once more to time them alone.
    pub fn profile(&self, batch: &Batch<'_>) -> Result<(Fits, Stages)> {
        let start = Instant::now();
        let (fits, stages) =
            if batch.is_projected() || batch.target_weights.is_some() || self.device() == Device::Reference {
                (self.fit(batch)?, None)
            } else {
                let mut fits = PLAIN.accept(batch).map(|()| Fits::new(batch, &PLAIN))?;
                let stages =
                    MomentSolver::new(batch, &PLAIN, &LeastSquares).fit_batch(&self.executor, &mut fits, true)?;
                (batch.progress.proceed().map(|()| fits)?, stages)
            };
        let whole = start.elapsed();
        let stages = stages.unwrap_or_else(|| {
            let rows = cpu::time_moments(batch).min(whole);
            Stages { rows, solve: whole - rows, ..Stages::default() }
        });
        Ok((fits, stages))
    }
}
