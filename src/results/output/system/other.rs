//! Windows, whose devices have reserved names and whose files take their permissions from their folder.

use std::{
    fs::File,
    io,
    path::{Component, Path, Prefix},
};

/// The device or pipe that an absolute `path` names. `NUL` is `\\.\NUL` by then, while `\\.\C:\a` is a file on a drive.
pub fn descriptor(path: &Path) -> Option<io::Result<File>> {
    let Some(Component::Prefix(prefix)) = path.components().next() else { return None };
    let is_device = matches!(prefix.kind(), Prefix::DeviceNS(name) if !name.to_string_lossy().ends_with(':'));
    is_device.then(|| File::options().write(true).open(path))
}

pub fn create(path: &Path, _private: bool) -> io::Result<File> {
    File::create_new(path)
}

pub fn copy_owner_and_mode(draft: &File, old: &File) -> io::Result<bool> {
    draft.set_permissions(old.metadata()?.permissions()).map(|()| true)
}
