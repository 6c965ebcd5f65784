//! The command line: arguments in, tables and messages out.

mod bench;
mod devices;
mod drafts;
mod fit;
mod memory;
mod output;
mod predict;
mod progress_bar;
mod seeded_curves;

use std::{
    ffi::OsString,
    io::{self, Write},
    num::NonZeroUsize,
    panic::{self, AssertUnwindSafe},
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use clap::{CommandFactory, Parser, Subcommand};
use output::{OutputArgs, refuse_same_file, standard_output};

use crate::{Error, Format, Panel, Result, base::message::Interface};

const EXAMPLES: &str = "\
Examples:
  manyfit fit sales.csv 'log(units) ~ log(price) + promo' --by store,sku -o elasticities.csv
  manyfit generate --groups 1000000 -o panel.parquet
  manyfit bench

Exit codes: 0 done, 1 the machine failed, 2 bad input or usage, 3 --check found a difference.";

/// Thousands to millions of regressions in one call, on any GPU or none.
#[derive(Parser)]
#[command(name = "manyfit", bin_name = "manyfit", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Threads to use; by default one for each core
    #[arg(long, global = true, value_name = "N", help_heading = "Machine")]
    threads: Option<NonZeroUsize>,
    /// Print only results, warnings and errors
    #[arg(short, long, global = true, display_order = 100)]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Fit one model to each group of a table
    #[command(after_help = fit::EXAMPLES)]
    Fit(Box<fit::FitCommand>),
    /// Apply a saved model to new rows
    #[command(after_help = predict::EXAMPLES)]
    Predict(predict::Predict),
    /// Time this machine's GPU against its CPU
    #[command(after_help = bench::EXAMPLES)]
    Bench(bench::Bench),
    /// Make a table with known coefficients: around 1 for the intercept, and around j for xj
    #[command(
        after_help = "Example:\n  manyfit generate --groups 1000000 -o panel.parquet\n  manyfit fit panel.parquet 'y ~ .' --by group --table average"
    )]
    Generate {
        #[command(flatten)]
        panel: Panel,
        #[command(flatten)]
        output: OutputArgs,
        /// Also write each group's true coefficients to this file
        #[arg(long, value_name = "FILE")]
        truth: Option<PathBuf>,
    },
    /// List the GPUs, and say which would be used
    Devices(devices::Choice),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  manyfit completions bash > ~/.local/share/bash-completion/completions/manyfit")]
    Completions { shell: clap_complete::Shell },
}

/// The most threads that `--threads` starts.
const MAX_THREADS: usize = 4096;

/// Runs the command with these arguments, the program's name first, and returns its exit code.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    static LAST_PANIC: Mutex<String> = Mutex::new(String::new());
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    // A decoder's panic on a damaged file becomes an ordinary error, and must not print a trace first.
    panic::set_hook(Box::new(|panic| *LAST_PANIC.lock().unwrap_or_else(PoisonError::into_inner) = panic.to_string()));
    let (message, code) = match panic::catch_unwind(AssertUnwindSafe(|| {
        cli.execute().map_err(|error| error.spelled(Interface::Command))
    })) {
        Ok(Ok(code)) => return code,
        Ok(Err(Error::Output(error))) if error.kind() == io::ErrorKind::BrokenPipe => return 0,
        Ok(Err(error @ Error::Input(_))) => (error.to_string(), 2),
        Ok(Err(error)) => (error.to_string(), 1),
        Err(_) => {
            (format!("this is a bug in manyfit: {}", LAST_PANIC.lock().unwrap_or_else(PoisonError::into_inner)), 1)
        }
    };
    say(format_args!("error: {message}"));
    code
}

/// Prints a line to standard error, which may be closed.
fn say(message: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "{message}");
}

fn warn(warning: impl std::fmt::Display) {
    say(format_args!("warning: {warning}"));
}

fn print(text: &str) -> Result<u8> {
    Ok(standard_output().write_all(text.as_bytes()).map(|()| 0)?)
}

impl Cli {
    fn execute(self) -> Result<u8> {
        let mut threads = self.threads.map(NonZeroUsize::get);
        if threads > Some(MAX_THREADS) {
            return Err(Error::Input(format!("--threads must be from 1 to {MAX_THREADS}")));
        }
        match &self.command {
            Command::Fit(fit) => threads = memory::apply_limit(fit.options.memory, threads),
            Command::Predict(predict) => threads = memory::apply_limit(predict.memory, threads),
            _ => {}
        }
        if let Some(threads) = threads {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().map_err(io::Error::other)?;
        }
        match self.command {
            Command::Fit(fit) => fit.run(self.quiet),
            Command::Predict(predict) => predict.run(self.quiet),
            Command::Bench(bench) => bench.run(self.quiet),
            Command::Devices(choice) => choice.run(),
            Command::Generate { panel, output, truth } => {
                panel.validate()?;
                let truth = truth.map(|path| OutputArgs { output: Some(path), format: None }.open(&[])).transpose()?;
                let output = output.open(&[])?;
                refuse_same_file(&[
                    ("-o", &output.destination),
                    ("--truth", truth.as_ref().map_or(&None, |truth| &truth.destination)),
                ])?;
                output.write(|format: Format, out| panel.write(format, out))?;
                truth.as_ref().map(|truth| truth.write(|format, out| panel.write_truth(format, out))).transpose()?;
                drafts::commit([output].into_iter().chain(truth).filter_map(|opened| opened.destination)).map(|()| 0)
            }
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "manyfit", &mut script);
                print(&String::from_utf8_lossy(&script))
            }
        }
    }
}
