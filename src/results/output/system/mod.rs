//! What replacing a file needs of the operating system.

#[cfg(not(unix))]
mod other;
#[cfg(unix)]
mod unix;

#[cfg(not(unix))]
pub(super) use other::{create, descriptor, impersonate};
#[cfg(unix)]
pub(super) use unix::{create, descriptor, impersonate};
