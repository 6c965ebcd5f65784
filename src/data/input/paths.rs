//! The files behind a path: itself, all in a folder, or all that match a glob.

use std::path::{Path, PathBuf};

use crate::base::error::{Error, Result, refuse};

/// One file of a table, and the values that its `key=value` folders give to all of its rows.
pub(super) struct Member {
    pub path: PathBuf,
    pub partitions: Vec<(String, Option<String>)>,
}

/// The endings of the files that a folder's table is made of, before any `.gz` or `.zst`.
const ENDINGS: [&str; 10] = ["csv", "tsv", "txt", "psv", "parquet", "pq", "arrow", "arrows", "feather", "ipc"];

pub(super) fn members(path: &Path) -> Result<Vec<Member>> {
    let text = path.to_string_lossy();
    let mut files = Vec::new();
    if path.is_dir() {
        walk(path, &mut files)?;
    } else if path.exists() || !text.contains(['*', '?', '[']) {
        return Ok(vec![Member { path: path.to_owned(), partitions: Vec::new() }]);
    } else {
        let visible = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        for found in glob::glob_with(&text, visible).map_err(input)? {
            match found.map_err(input)? {
                found if is_bookkeeping(&found) => {}
                folder if folder.is_dir() => walk(&folder, &mut files)?,
                file => files.push(file),
            }
        }
    }
    if files.is_empty() {
        refuse!("no CSV, Parquet or Arrow file is there");
    }
    files.sort();
    files.dedup();
    Ok(files.into_iter().map(|path| Member { partitions: partitions(&path), path }).collect())
}

fn input(error: impl ToString) -> Error {
    Error::Input(error.to_string())
}

/// What Spark and others leave beside the data, such as `_SUCCESS` and `.crc` files.
fn is_bookkeeping(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '_']) && !(name.contains('=') && path.is_dir())
}

fn walk(folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in folder.read_dir().map_err(input)? {
        let path = entry.map_err(input)?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let ending = name.trim_end_matches(".gz").trim_end_matches(".zst").rsplit_once('.').map(|(_, ending)| ending);
        if is_bookkeeping(&path) {
            continue;
        } else if path.is_dir() {
            walk(&path, files)?;
        } else if ending.is_none_or(|ending| ENDINGS.contains(&ending)) && !name.starts_with("readme") {
            files.push(path);
        }
    }
    Ok(())
}

fn partitions(path: &Path) -> Vec<(String, Option<String>)> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let folders = path.parent().into_iter().flat_map(Path::iter);
    let pairs = folders.filter_map(|folder| folder.to_str()?.split_once('='));
    pairs.map(|(key, value)| (decode(key), (value != "__HIVE_DEFAULT_PARTITION__").then(|| decode(value)))).collect()
}
