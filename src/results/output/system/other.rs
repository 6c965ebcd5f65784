//! Systems without descriptors by name, whose files take their permissions from their folder.

use std::{fs::File, io, path::Path};

pub fn descriptor(_: &Path) -> Option<io::Result<File>> {
    None
}

pub fn create(path: &Path, _private: bool) -> io::Result<File> {
    File::create_new(path)
}

pub fn impersonate(draft: &File, old: &File) -> io::Result<bool> {
    draft.set_permissions(old.metadata()?.permissions()).map(|()| true)
}
