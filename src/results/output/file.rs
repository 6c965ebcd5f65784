//! Replaces a file only once its new content is whole, and changes nothing else about it.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use same_file::Handle;
use tempfile::NamedTempFile;

use super::system;
use crate::{
    base::{
        error::{Error, Result, refuse},
        text::printable,
    },
    data::input::Data,
};

/// The longest chain of links, as on Linux.
const MAX_LINKS: usize = 40;

/// A file that is being written. Dropped before [`Self::commit`], it leaves the old one as it was.
#[derive(Debug)]
pub struct Destination {
    /// The path with all symbolic links resolved.
    path: PathBuf,
    /// The path as it was given, for messages.
    shown: String,
    target: Target,
}

/// A writer whose errors are prefixed with its name.
pub(crate) struct NamedWriter<'a, W>(pub &'a str, pub W);

impl<W: Write> Write for NamedWriter<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes).map_err(naming(self.0))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush().map_err(naming(self.0))
    }
}

fn naming(name: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{name}: {error}"))
}

#[derive(Debug)]
enum Target {
    /// A draft that takes the name of the old file, if there is one. That is not held open, since Windows would then
    /// refuse the rename.
    Renamed(NamedTempFile),
    /// A draft that is copied into the old file, because a new file could not have the same owner, links or access
    /// list.
    Copied(NamedTempFile, File),
    /// A pipe, a device or a descriptor that is open already, which can only be written in place.
    Stream(File),
}

impl Destination {
    /// Starts a draft beside `path`, which must not be one of `inputs`. Where an input is a folder or a glob, `path`
    /// must not become one of its files.
    pub fn new(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        let shown = printable(&path.to_string_lossy(), 1000);
        if let Some(handle) = regular(path) {
            let open = |input: &PathBuf| if input == Path::new("-") { Handle::stdin().ok() } else { regular(input) };
            if inputs.iter().filter_map(open).any(|input| input == handle) {
                refuse!("{shown} is the input, and would be lost; write the results to another file");
            }
        }
        let (path, target) =
            Self::open(path).map_err(|error| Error::Input(format!("cannot write {shown}: {error}")))?;
        if !matches!(target, Target::Stream(_))
            && let Some(input) = inputs.iter().find(|&input| Data::Path(input.clone()).would_read(&path))
        {
            let input = printable(&input.to_string_lossy(), 1000);
            refuse!(
                "{shown} would become part of the input {input}, and spoil the next fit; write it elsewhere, or start its name with `_`"
            );
        }
        Ok(Self { path, shown, target })
    }

    fn open(given: &Path) -> io::Result<(PathBuf, Target)> {
        let is_stream = fs::metadata(given).is_ok_and(|existing| !existing.is_file());
        let mut path = std::path::absolute(given)?;
        // Follow symbolic links, so that the link is kept and its target is replaced or created.
        for _ in 0..MAX_LINKS {
            if let Some(file) = system::descriptor(&path) {
                return Ok((path, Target::Stream(file?)));
            }
            let Ok(next) = fs::read_link(&path) else { break };
            path.pop();
            path.push(next);
        }
        if is_stream {
            return Ok((path, Target::Stream(File::options().write(true).open(given)?)));
        }
        let (Some(folder), Some(name), false) = (path.parent(), path.file_name(), ends_in_separator(&path)) else {
            return Err(io::ErrorKind::IsADirectory.into());
        };
        let folder = fs::canonicalize(folder)?;
        let target = match File::options().write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Target::Renamed(draft(&folder, false)?),
            Err(error) => return Err(error),
            Ok(old) if old.metadata()?.permissions().readonly() => return Err(io::ErrorKind::PermissionDenied.into()),
            Ok(old) => match draft(&folder, true) {
                Ok(draft) if system::copy_owner_and_mode(draft.as_file(), &old)? => Target::Renamed(draft),
                Ok(draft) => Target::Copied(draft, old),
                Err(_) => Target::Copied(draft(&std::env::temp_dir(), true)?, old),
            },
        };
        Ok((folder.join(name), target))
    }

    /// Where to write. Its failures name the path.
    pub fn writer(&self) -> impl Write + Send {
        NamedWriter(&self.shown, self.file())
    }

    /// The file behind [`Self::writer`].
    pub fn file(&self) -> &File {
        match &self.target {
            Target::Renamed(draft) | Target::Copied(draft, _) => draft.as_file(),
            Target::Stream(file) => file,
        }
    }

    /// The draft's path, for a program that has to remove it when it is interrupted.
    pub fn draft(&self) -> Option<&Path> {
        match &self.target {
            Target::Renamed(draft) | Target::Copied(draft, _) => Some(draft.path()),
            Target::Stream(_) => None,
        }
    }

    /// Whether committing one of the two would undo what is written to the other.
    #[cfg(feature = "cli")]
    pub(crate) fn clashes_with(&self, other: &Self) -> bool {
        let same = self.path == other.path
            || regular(&self.path).is_some_and(|own| Some(own) == regular(&other.path))
            || are_one_name(&self.path, &other.path);
        same && self.draft().or(other.draft()).is_some()
    }

    /// Puts the draft in the file's place.
    pub fn commit(self) -> Result<()> {
        let committed = match self.target {
            // A file that is mounted on its own, as in a container, cannot be renamed over.
            Target::Renamed(draft) => draft.persist(&self.path).map(drop).or_else(|failed| {
                let old = self.path.is_file().then(|| File::options().write(true).open(&self.path).ok()).flatten();
                overwrite(&old.ok_or(failed.error)?, failed.file.as_file())
            }),
            Target::Copied(draft, old) => overwrite(&old, draft.as_file()),
            Target::Stream(_) => Ok(()),
        };
        Ok(committed.map_err(naming(&self.shown))?)
    }
}

/// Whether two paths, which need not exist, differ only in what their file system ignores: case, or how accents are
/// encoded. Each folder may have its own rule, so a temporary file is made under one name and sought under the other.
#[cfg(feature = "cli")]
fn are_one_name(first: &Path, second: &Path) -> bool {
    use unicode_normalization::UnicodeNormalization;

    let [Some((folder, name)), Some((other_folder, other_name))] =
        [first, second].map(|path| path.parent().zip(path.file_name()))
    else {
        return false;
    };
    let folded =
        |name: &std::ffi::OsStr| name.to_string_lossy().to_lowercase().to_uppercase().nfd().collect::<String>();
    if folded(name) != folded(other_name) {
        return false;
    }
    let probe = tempfile::Builder::new().prefix(".manyfit-").tempdir_in(folder);
    let is_found = |probe: tempfile::TempDir| {
        let twin = other_folder.join(probe.path().file_name().unwrap_or_default()).join(other_name);
        File::create_new(probe.path().join(name)).is_ok() && twin.exists()
    };
    probe.is_ok_and(is_found)
}

/// A handle for the file's identity, if it is a regular file. Opening anything else could block for ever.
fn regular(path: &Path) -> Option<Handle> {
    path.is_file().then(|| Handle::from_path(path).ok())?
}

fn ends_in_separator(path: &Path) -> bool {
    path.to_string_lossy().ends_with(std::path::is_separator)
}

fn draft(folder: &Path, private: bool) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().prefix(".manyfit-").make_in(folder, |path| system::create(path, private))
}

/// Copies `new` over `old`. The bytes past the old end are written first, so that a full disk leaves the old content
/// intact.
fn overwrite(mut old: &File, mut new: &File) -> io::Result<()> {
    let (before, after) = (old.metadata()?.len(), new.metadata()?.len());
    let mut copy = |start: u64, end: u64| {
        old.seek(SeekFrom::Start(start))?;
        new.seek(SeekFrom::Start(start))?;
        io::copy(&mut new.take(end.saturating_sub(start)), &mut old)
    };
    match copy(before, after) {
        Ok(_) => copy(0, before).and_then(|_| old.set_len(after)),
        Err(error) => old.set_len(before).and(Err(error)),
    }
}
