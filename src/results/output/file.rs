//! Replaces a file only once its new content is whole.

use std::{
    fs::{
        File, {self},
    },
    io,
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use crate::base::error::{Error, Result, refuse};

/// A file that is being written. Dropped before [`Self::commit`], it leaves the old one as it was.
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
    target: Target,
}

#[derive(Debug)]
enum Target {
    Draft(NamedTempFile),
    /// A pipe or device, which can only be written in place.
    Stream(File),
}

impl Destination {
    /// Starts a draft beside `path`, which must not be one of `inputs`.
    pub fn new(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        let shown = crate::base::text::printable(&path.to_string_lossy(), 1000);
        let unwritable = |error: io::Error| Error::Input(format!("cannot write {shown}: {}", error.kind()));
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            let target = Target::Stream(File::options().write(true).open(path).map_err(unwritable)?);
            return Ok(Self { path: path.to_owned(), target });
        }
        if let Ok(handle) = same_file::Handle::from_path(path) {
            let open = |input: &PathBuf| match input.to_str() {
                Some("-") => same_file::Handle::stdin().ok(),
                _ => same_file::Handle::from_path(Some(input).filter(|input| input.is_file())?).ok(),
            };
            if inputs.iter().filter_map(open).any(|input| input == handle) {
                refuse!("{shown} is the input, and would be lost; write the results to another file");
            }
        }
        // A link stays, and its file is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(unwritable)?;
        let create = |draft: &Path| File::create_new(draft);
        let draft = tempfile::Builder::new()
            .prefix(".manyfit-")
            .make_in(path.parent().unwrap_or(&path), create)
            .map_err(unwritable)?;
        if let Some(permissions) = existing.map(|existing| existing.permissions()) {
            if permissions.readonly() {
                return Err(unwritable(io::ErrorKind::PermissionDenied.into()));
            }
            draft.as_file().set_permissions(permissions)?;
        }
        Ok(Self { path, target: Target::Draft(draft) })
    }

    /// Where to write.
    pub fn file(&self) -> &File {
        match &self.target {
            Target::Draft(draft) => draft.as_file(),
            Target::Stream(file) => file,
        }
    }

    /// The draft's path, for a program that has to remove it when it is interrupted.
    pub fn draft(&self) -> Option<&Path> {
        match &self.target {
            Target::Draft(draft) => Some(draft.path()),
            Target::Stream(_) => None,
        }
    }

    /// Puts the draft in the file's place.
    pub fn commit(self) -> Result<()> {
        if let Target::Draft(draft) = self.target {
            draft.persist(self.path).map_err(|error| error.error)?;
        }
        Ok(())
    }
}
