//! Threads and devices, kept between calls and made anew after a fork.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{RecvTimeoutError, channel},
    },
    time::Duration,
};

use manyfit::{Backend, Device, Error, Options, Progress, Solver};
use pyo3::{
    exceptions::{PyKeyboardInterrupt, PyRuntimeError, PyValueError},
    prelude::*,
};
use rayon::{ThreadPool, ThreadPoolBuilder};

#[derive(Default)]
struct Runtime {
    process: u32,
    /// By their number of threads; 0 is one for each core.
    pools: HashMap<usize, Arc<ThreadPool>>,
    solvers: HashMap<(Device, Option<String>, Option<Backend>), Solver>,
    /// Whether an ancestor of this process had loaded a GPU driver when it forked.
    inherited_driver: bool,
}

/// Runs `use_it` on this process's runtime. The lock is only ever taken under the GIL, which
/// `fork` holds too, so a child never finds it locked.
fn with_runtime<T>(_: Python<'_>, use_it: impl FnOnce(&mut Runtime) -> T) -> T {
    static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);
    let mut guard = RUNTIME.lock().unwrap_or_else(PoisonError::into_inner);
    let runtime = guard.get_or_insert_default();
    if runtime.process != std::process::id() {
        let inherited_driver = runtime.inherited_driver || runtime.solvers.values().any(Solver::has_loaded_driver);
        // The parent's threads do not exist here, and dropping its pools or devices would wait for them.
        std::mem::forget(std::mem::replace(
            runtime,
            Runtime { process: std::process::id(), inherited_driver, ..Runtime::default() },
        ));
    }
    use_it(runtime)
}

pub fn options(json: &str) -> PyResult<Options> {
    let value: serde_json::Value =
        serde_json::from_str(json).map_err(|error| PyValueError::new_err(error.to_string()))?;
    // Read one by one first, so that a message can name its option.
    for (name, value) in value.as_object().into_iter().flatten() {
        serde_json::from_value::<Options>(serde_json::json!({ name: value }))
            .map_err(|error| PyValueError::new_err(format!("{name}: {error}")))?;
    }
    serde_json::from_value(value).map_err(|error| PyValueError::new_err(error.to_string()))
}

/// The solver that the options name. Its GPU stays open for later calls.
pub fn solver(py: Python<'_>, options: &Options) -> PyResult<Solver> {
    with_runtime(py, |runtime| match options.device {
        Device::Auto if runtime.inherited_driver => Ok(Solver::new(Device::Cpu)),
        Device::Gpu | Device::GpuPortable if runtime.inherited_driver => Err(PyRuntimeError::new_err(
            "a forked process cannot use the GPU once its parent has; start workers with multiprocessing's 'spawn', or use device='cpu'",
        )),
        device => Ok(runtime
            .solvers
            .entry((device, options.adapter.clone(), options.backend))
            .or_insert_with(|| options.solver())
            .clone()),
    })
}

pub fn exception(error: Error) -> PyErr {
    match error {
        Error::Input(message) => PyValueError::new_err(message),
        Error::Output(error) => error.into(),
        Error::Cancelled => PyKeyboardInterrupt::new_err(()),
        other => PyRuntimeError::new_err(other.to_string()),
    }
}

/// The progress of one object, on which several threads may call at once.
pub struct Watch {
    progress: Progress,
    /// It changes only under the GIL.
    calls: AtomicUsize,
}

impl Watch {
    pub fn new(progress: &Progress) -> Self {
        Self { progress: progress.clone(), calls: AtomicUsize::new(0) }
    }
}

/// Runs `work` on a pool of `threads` without the GIL. A signal such as Ctrl-C stops all calls under `watch`.
pub fn run<T: Send>(
    py: Python<'_>,
    threads: usize,
    watch: &Watch,
    work: impl FnOnce() -> manyfit::Result<T> + Send,
) -> PyResult<T> {
    let pool = with_runtime(py, |runtime| match runtime.pools.get(&threads) {
        Some(pool) => Ok(Arc::clone(pool)),
        None => ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .map(|pool| Arc::clone(runtime.pools.entry(threads).or_insert(Arc::new(pool)))),
    });
    let pool = pool.map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
    let (mut outcome, mut interruption) = (None, None);
    watch.calls.fetch_add(1, Relaxed);
    py.detach(|| {
        let (running, ended) = channel::<()>();
        pool.in_place_scope(|scope| {
            scope.spawn(|_| {
                let _running = running;
                outcome = Some(work());
            });
            while interruption.is_none()
                && ended.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout)
            {
                interruption =
                    Python::try_attach(|py| py.check_signals().err()).flatten().inspect(|_| watch.progress.cancel());
            }
        });
    });
    // A call that has passed over work must still find itself cancelled when it ends.
    if watch.calls.fetch_sub(1, Relaxed) == 1 {
        watch.progress.resume();
    }
    if let Some(interruption) = interruption {
        return Err(interruption);
    }
    outcome.expect("the scope waits for the work").map_err(exception)
}

/// A value that may hold a device or files, and so must be neither used nor dropped after a fork.
pub struct Unforked<T> {
    process: u32,
    value: Option<T>,
}

impl<T> Unforked<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Some(value) }
    }

    /// The value, and whether this is still the process that made it.
    pub fn get(&self) -> (&T, bool) {
        (self.value.as_ref().expect("only dropping takes the value"), self.process == std::process::id())
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}

pub fn warn(py: Python<'_>, warning: Option<&str>) -> PyResult<()> {
    let category = py.get_type::<pyo3::exceptions::PyRuntimeWarning>();
    warning.map_or(Ok(()), |warning| py.import("warnings")?.call_method1("warn", (warning, category, 2)).map(drop))
}
