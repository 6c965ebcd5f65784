//! What replacing a file needs of the operating system.

#[cfg(not(unix))]
mod other;
#[cfg(unix)]
mod unix;

#[cfg(not(unix))]
pub(super) use other::{copy_owner_and_mode, create, descriptor};
#[cfg(unix)]
pub(super) use unix::{copy_owner_and_mode, create, descriptor};
