//! Where a table goes, and in what format.

use std::{
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use super::drafts::destination;
use crate::{Destination, Error, Format, Result, base::error::refuse, results::output::NamedWriter};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct OutputArgs {
    /// Write to this file, which is replaced only on success
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// By default the file's ending decides; without one, table on a terminal and csv in a pipe
    #[arg(long, value_name = "F", value_enum)]
    pub format: Option<Format>,
}

pub(super) struct OpenOutput {
    format: Format,
    pub destination: Option<Destination>,
}

impl OutputArgs {
    /// Makes sure, before any work, that the results can be written without harm to `inputs`.
    pub fn open(self, inputs: &[PathBuf]) -> Result<OpenOutput> {
        let path = self.output.filter(|path| path != Path::new("-"));
        let on_terminal = path.is_none() && io::stdout().is_terminal();
        let ending = path.as_deref().and_then(Path::extension).map(|ending| ending.to_string_lossy().to_lowercase());
        let format = match (self.format.or(path.as_deref().and_then(Format::of_path)), ending.as_deref()) {
            (Some(Format::Parquet | Format::Arrow), _) if on_terminal => {
                refuse!("that format is binary; give a file with -o, or a pipe")
            }
            (Some(format), _) => format,
            (None, Some(ending @ ("tsv" | "xlsx" | "xls" | "gz" | "zst" | "zip" | "html" | "jsonl"))) => {
                refuse!("manyfit writes no .{ending} tables; use .csv, .json, .parquet or .arrow, or give --format")
            }
            (None, _) if on_terminal => Format::Table,
            (None, _) => Format::Csv,
        };
        Ok(OpenOutput { format, destination: path.map(|path| destination(&path, inputs)).transpose()? })
    }
}

impl OpenOutput {
    pub fn is_terminal(&self) -> bool {
        self.destination.as_ref().map_or_else(|| io::stdout().is_terminal(), |named| named.file().is_terminal())
    }

    /// Calls `write` on the destination, and returns `false` if the reader closed the pipe early. A file is replaced
    /// only when the destination is committed.
    pub fn write(&self, write: impl FnOnce(Format, &mut (dyn Write + Send)) -> Result<()>) -> Result<bool> {
        ignore_closed_pipe(match &self.destination {
            Some(destination) => write(self.format, &mut destination.writer()),
            None => write(self.format, &mut standard_output()),
        })
    }
}

pub(super) fn standard_output() -> impl Write + Send {
    NamedWriter("standard output", io::stdout())
}

/// Turns a broken pipe into `Ok(false)` and success into `Ok(true)`, so that the run's other outputs are still written.
pub(super) fn ignore_closed_pipe(written: Result<()>) -> Result<bool> {
    match written {
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true),
    }
}

/// Refuses two outputs that name the same file. Each output is paired with the flag that named it.
pub(super) fn refuse_same_file(outputs: &[(&str, &Option<Destination>)]) -> Result<()> {
    let named = || outputs.iter().filter_map(|(flag, output)| Some((flag, output.as_ref()?)));
    for (count, (flag, output)) in named().enumerate() {
        if let Some((earlier, _)) = named().take(count).find(|(_, earlier)| earlier.clashes_with(output)) {
            refuse!("{flag} and {earlier} name the same file");
        }
    }
    Ok(())
}
