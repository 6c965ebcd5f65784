//! The `manyfit` command.

// The system allocators return large blocks to the kernel at once, and fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    manyfit::cli::run(std::env::args_os()).into()
}
