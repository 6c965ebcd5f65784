//! Where a table goes, and in what format.

use std::{
    io::{
        IsTerminal, Write, {self},
    },
    path::{Path, PathBuf},
    sync::{Mutex, Once, PoisonError},
};

use crate::{Destination, Format, Result, base::error::refuse};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct Outlet {
    /// Write to this file, which is replaced only on success
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// By default the file's ending decides; without one, table on a terminal and csv in a pipe
    #[arg(long, value_name = "F", value_enum)]
    pub format: Option<Format>,
}

pub(super) struct Opened {
    format: Format,
    destination: Option<Destination>,
}

impl Outlet {
    /// Makes sure, before any work, that the results can be written without harm to `inputs`.
    pub fn open(self, inputs: &[PathBuf]) -> Result<Opened> {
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
        Ok(Opened { format, destination: path.map(|path| destination(&path, inputs)).transpose()? })
    }
}

impl Opened {
    pub fn is_terminal(&self) -> bool {
        self.destination.is_none() && io::stdout().is_terminal()
    }

    /// Lets `write` write the table. The file is replaced once the result is committed.
    pub fn draft(
        self,
        write: impl FnOnce(Format, &mut (dyn Write + Send)) -> Result<()>,
    ) -> Result<Option<Destination>> {
        match &self.destination {
            Some(destination) => write(self.format, &mut destination.file())?,
            None => write(self.format, &mut io::stdout())?,
        }
        Ok(self.destination)
    }

    pub fn write(self, write: impl FnOnce(Format, &mut (dyn Write + Send)) -> Result<()>) -> Result<()> {
        self.draft(write)?.map_or(Ok(()), Destination::commit)
    }
}

/// A destination whose draft is removed if the user interrupts the program.
pub(super) fn destination(path: &Path, inputs: &[PathBuf]) -> Result<Destination> {
    static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    static HANDLER: Once = Once::new();
    let lock = || DRAFTS.lock().unwrap_or_else(PoisonError::into_inner);
    HANDLER.call_once(|| {
        _ = ctrlc::set_handler(move || {
            let drafts = lock();
            drafts.iter().for_each(|draft| _ = std::fs::remove_file(draft));
            std::process::exit(130);
        });
    });
    let mut drafts = lock();
    Destination::new(path, inputs).inspect(|destination| drafts.extend(destination.draft().map(Path::to_owned)))
}
