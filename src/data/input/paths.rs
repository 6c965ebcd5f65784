//! The files behind a path: itself, all in a folder, or all that match a glob.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use super::Data;
use crate::base::error::{Error, Result, refuse};

/// One file of a table, and the values that its `key=value` folders give to all of its rows.
pub(super) struct Member {
    pub path: PathBuf,
    pub partitions: Vec<Partition>,
}

pub(super) struct Partition {
    pub key: String,
    pub value: Option<String>,
    /// Whether the folder is in the path that was asked for, and so says nothing about the table's rows.
    pub above: bool,
}

/// The endings of the files that a folder's table is made of, before any `.gz` or `.zst`.
const ENDINGS: [&str; 10] = ["csv", "tsv", "txt", "psv", "parquet", "pq", "arrow", "arrows", "feather", "ipc"];

const WILDCARDS: [char; 3] = ['*', '?', '['];

const VISIBLE: glob::MatchOptions =
    glob::MatchOptions { case_sensitive: true, require_literal_separator: false, require_literal_leading_dot: true };

/// What a folder or a glob holds.
#[derive(Default)]
struct Listing {
    files: Vec<PathBuf>,
    /// The real paths of the folders whose tables are all taken.
    folders: Vec<PathBuf>,
}

fn is_glob(path: &Path) -> bool {
    path.to_string_lossy().contains(WILDCARDS) && !path.exists()
}

/// `None` if the path is neither a folder nor a glob.
fn list(path: &Path) -> Result<Option<Listing>> {
    let mut listing = Listing::default();
    if path.is_dir() {
        walk(path, &mut Vec::new(), &mut listing)?;
    } else if is_glob(path) {
        for found in glob::glob_with(&path.to_string_lossy(), VISIBLE).map_err(input)? {
            match found.map_err(input)? {
                found if is_bookkeeping(&found) => {}
                folder if folder.is_dir() => walk(&folder, &mut Vec::new(), &mut listing)?,
                file => listing.files.push(file),
            }
        }
    } else {
        return Ok(None);
    }
    Ok(Some(listing))
}

impl Data {
    /// The files that would be read, and the folder or glob that they are found by.
    pub(crate) fn paths(&self) -> Result<Vec<PathBuf>> {
        let mut paths = self.files()?;
        if let Self::Path(path) = self
            && !paths.contains(path)
        {
            paths.push(path.clone());
        }
        Ok(paths)
    }

    /// Whether a `new` file, given by its real path, would be among the files of a folder or a glob once it is written.
    pub(crate) fn would_read(&self, new: &Path) -> bool {
        let Self::Path(table) = self else { return false };
        let (Some(folder), Some(name), false) = (new.parent(), new.file_name(), is_bookkeeping(new)) else {
            return false;
        };
        let Ok(Some(listing)) = list(table) else { return false };
        let is_matched = || {
            let pattern = glob::Pattern::new(table.file_name()?.to_str().filter(|last| *last != "**")?).ok()?;
            // `a/**` finds the folders below `a`, but `a/**/*.csv` also finds the files in `a` itself.
            let parent = table.parent()?;
            let itself = parent.ancestors().find(|step| !step.ends_with("**"))?;
            let folders = [parent, itself].into_iter().flat_map(|own| match own.to_str() {
                Some("") => vec![PathBuf::from(".")],
                own => own.and_then(|own| glob::glob_with(own, VISIBLE).ok()).into_iter().flatten().flatten().collect(),
            });
            let mut folders = folders.filter_map(|found| found.canonicalize().ok());
            Some(pattern.matches(name.to_str()?) && folders.any(|found| found == folder))
        };
        (has_table_name(new) && listing.folders.iter().any(|own| own == folder))
            || (is_glob(table) && is_matched() == Some(true))
    }
}

pub(super) fn members(path: &Path) -> Result<Vec<Member>> {
    let Some(Listing { mut files, .. }) = list(path)? else {
        return Ok(vec![Member { path: path.to_owned(), partitions: Vec::new() }]);
    };
    let is_folder = path.is_dir();
    let steps = path.iter().filter(|name| *name != ".");
    let given = steps.take_while(|name| is_folder || !name.to_string_lossy().contains(WILDCARDS)).count();
    if files.is_empty() {
        refuse!("no CSV, Parquet or Arrow file is there");
    }
    // A file that links lead to more than once is read once, under the path with the fewest of them.
    files.sort_by_cached_key(|file| (file.ancestors().filter(|step| step.is_symlink()).count(), file.clone()));
    let (mut real, mut folders) = (HashSet::new(), HashSet::new());
    files.retain(|file| real.insert(file.canonicalize().unwrap_or_else(|_| file.clone())));
    real.iter()
        .flat_map(|file| file.ancestors().skip(1))
        .filter(|folder| folders.insert(*folder))
        .try_for_each(refuse_logged)?;
    files.sort();
    Ok(files.into_iter().map(|path| Member { partitions: partitions(&path, given), path }).collect())
}

fn input(error: impl ToString) -> Error {
    Error::Input(error.to_string())
}

/// Refuses a folder with a transaction log, such as a Delta table, since only the log says which files are current.
fn refuse_logged(folder: &Path) -> Result<()> {
    let is_snapshot = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().contains(".metadata.json");
    let (format, example) = if folder.join("_delta_log").is_dir() {
        ("a Delta", "deltalake.DeltaTable(path).to_pyarrow_table()")
    } else if folder.join(".hoodie/hoodie.properties").is_file() {
        ("a Hudi", "pyarrow.Table.from_batches(hudi.HudiTable(path).read_snapshot())")
    } else if folder.join("metadata").read_dir().is_ok_and(|entries| entries.flatten().any(is_snapshot)) {
        ("an Iceberg", "table.scan().to_arrow()")
    } else {
        return Ok(());
    };
    refuse!(
        "it is {format} table, whose folder also holds rows that were removed; pass it through Arrow, as in manyfit.fit({example}, ...) in Python, or as an Arrow stream on standard input"
    )
}

/// What Spark and others leave beside the data, such as `_SUCCESS` and `.crc` files.
fn is_bookkeeping(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '_']) && !(name.contains('=') && path.is_dir())
}

/// Whether a file in a table's folder is named like a part of the table.
fn has_table_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let ending = name.trim_end_matches(".gz").trim_end_matches(".zst").rsplit_once('.').map(|(_, ending)| ending);
    ending.is_none_or(|ending| ENDINGS.contains(&ending)) && !name.starts_with("readme")
}

/// Lists a folder recursively. `entered` has the canonical paths of its ancestors, to detect a cycle of links.
fn walk(folder: &Path, entered: &mut Vec<PathBuf>, listing: &mut Listing) -> Result<()> {
    let real = folder.canonicalize().map_err(input)?;
    if entered.contains(&real) {
        return Ok(());
    }
    refuse_logged(&real)?;
    listing.folders.push(real.clone());
    entered.push(real);
    for entry in folder.read_dir().map_err(input)? {
        let path = entry.map_err(input)?.path();
        if is_bookkeeping(&path) {
            continue;
        } else if path.is_dir() {
            walk(&path, entered, listing)?;
        } else if has_table_name(&path) {
            listing.files.push(path);
        }
    }
    entered.pop();
    Ok(())
}

/// The first `given` folders are those of the path that was asked for.
fn partitions(path: &Path, given: usize) -> Vec<Partition> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let folders = path.parent().into_iter().flat_map(Path::iter).filter(|name| *name != ".").enumerate();
    let partition = |(depth, folder): (usize, &std::ffi::OsStr)| {
        let (key, value) = folder.to_str()?.split_once('=')?;
        let value = (value != "__HIVE_DEFAULT_PARTITION__").then(|| decode(value));
        Some(Partition { key: decode(key), value, above: depth < given })
    };
    folders.filter_map(partition).collect()
}
