//! Descriptors, owners and modes.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{BorrowedFd, RawFd},
        unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    },
    path::Path,
};

/// The open file that `path` names, if it is like `/dev/fd/1`. Opening such a name anew would lose
/// the descriptor's position, and that it appends.
pub fn descriptor(path: &Path) -> Option<io::Result<File>> {
    let number: RawFd = path.file_name()?.to_str()?.parse().ok()?;
    let folder = fs::canonicalize(path.parent()?).ok()?;
    if !folder.ends_with("fd") || !(folder.starts_with("/proc") || folder == Path::new("/dev/fd")) {
        return None;
    }
    if folder.starts_with("/proc") && !folder.starts_with(fs::canonicalize("/proc/self").ok()?) {
        return Some(File::options().append(true).open(path));
    }
    // SAFETY: these only read a descriptor's flags, and fail if it is not open.
    let [own, status] = [libc::F_GETFD, libc::F_GETFL].map(|command| unsafe { libc::fcntl(number, command) });
    // A descriptor with close-on-exec set was not inherited, but was opened by this program.
    if own != 0 || status & libc::O_ACCMODE == libc::O_RDONLY {
        return Some(Err(io::Error::other("the program was not given that descriptor to write to")));
    }
    // SAFETY: the descriptor is open, and nothing here closes one that was inherited.
    Some(unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().map(File::from))
}

/// A new file, which only its owner can open if it is `private`.
pub fn create(path: &Path, private: bool) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(if private { 0o600 } else { 0o666 }).open(path)
}

/// Gives `draft` the owner, group and mode of `old`, and tells whether it can then take its place.
pub fn copy_owner_and_mode(draft: &File, old: &File) -> io::Result<bool> {
    let wanted = old.metadata()?;
    Ok(wanted.nlink() <= 1
        && !has_access_list(old)
        && !has_access_list(draft)
        && fchown(draft, Some(wanted.uid()), Some(wanted.gid())).is_ok()
        && draft.set_permissions(wanted.permissions()).is_ok())
}

#[cfg(target_os = "linux")]
fn has_access_list(file: &File) -> bool {
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: the name ends in a zero, and with no room for the value only its length is returned.
    unsafe { libc::fgetxattr(descriptor, c"system.posix_acl_access".as_ptr(), std::ptr::null_mut(), 0) > 0 }
}

#[cfg(not(target_os = "linux"))]
fn has_access_list(_: &File) -> bool {
    false
}
