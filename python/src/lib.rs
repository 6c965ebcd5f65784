//! The native half of the Python package. `manyfit/_native.pyi` describes what it exports.

mod arrays;
mod matrices;
mod runtime;
mod tables;

use pyo3::prelude::*;

// glibc returns large blocks to the kernel at once, and faults them in again for the next call.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        arrays::{Design, inference, lstsq, status_names},
        matrices::Matrix,
        tables::{Model, Stream, digits, finish, first_level, has_level, join, outcomes, outline, prior},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn command(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| manyfit::cli::run(arguments))
    }
}
