//! `manyfit fit`.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use super::{
    drafts::{commit, destination},
    output::{OutputArgs, ignore_closed_pipe, refuse_same_file},
    progress_bar::with_progress_bar,
    say, warn,
};
use crate::{Data, Error, Options, Output, Result, Summary, Table, model::options::Outputs};

pub(super) const EXAMPLES: &str = "\
Examples:
  manyfit fit sales.csv 'log(units) ~ log(price) + promo' --by store,sku -o elasticities.csv
  manyfit fit returns.parquet 'ret ~ mkt + smb' --by ticker --order date --window 60 --table wide
  manyfit fit returns.parquet 'ret ~ beta + size' --by month --table average --lags 6
  manyfit fit trials.csv 'spend ~ arm + age' --by test --hypothesis 'arm[b] - arm[a]' --adjust bh
  manyfit fit visits.csv 'bought ~ price + promo' --by sku --family binomial --save model.parquet
  manyfit fit samples.csv 'genes ~ arm + age' --matrix genes=log-cpm.tsv --moderate --adjust bh
  manyfit fit wells.csv 'signal ~ a * exp(-k * t) + c' --by well --parameters a,k,c --hypothesis 'log(2) / k'
  manyfit fit exports/ 'y ~ x | firm + year' --by region --cluster firm --memory 2GB --report fit.html";

#[derive(clap::Args)]
pub(super) struct FitCommand {
    /// A CSV, TSV, Parquet or Arrow file, a folder or glob of them, or - for standard input
    data: PathBuf,
    /// The model, as in R: 'y ~ a + log(b)', or 'y1 + y2 ~ .' for several targets
    ///
    /// 'y ~ a * C(b) + poly(c, 2)'   products, categories and polynomials
    /// 'y ~ a | firm + year'         absorbed effects
    /// 'y ~ a | price ~ cost'        instruments
    /// 'y ~ each(rs*) + age'         a scan: one fit for each matching column
    /// 'y ~ a * exp(-k * t) + c'     a curve, with --parameters a,k,c
    #[arg(verbatim_doc_comment)]
    formula: String,
    /// The table to print
    #[arg(long, value_name = "T", value_enum)]
    table: Option<Table>,
    #[command(flatten)]
    table_output: OutputArgs,
    /// Also write a page of charts that sums up the fits
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    pub options: Options,
    /// Print the table `rows` for this file's rows, which need no target; or with --table scores, how well they are predicted
    #[arg(long, value_name = "FILE", help_heading = "Predictions")]
    predict: Option<PathBuf>,
    /// Also save the fits, for `manyfit predict`
    #[arg(long, value_name = "FILE", help_heading = "Predictions")]
    save: Option<PathBuf>,
}

impl FitCommand {
    pub fn run(self, quiet: bool) -> Result<u8> {
        let Self { data, formula, table, predict, table_output, save, report, mut options } = self;
        let table = table.unwrap_or(match () {
            _ if predict.is_some() => Table::Rows,
            _ if options.hypothesis.is_empty() => Table::Coefficients,
            _ => Table::Tests,
        });
        let outputs = Outputs { table, predict: predict.is_some(), save: save.is_some() };
        options.validate_outputs(outputs, &options.parse(&formula)?)?;
        options.covariances = outputs.save || table == Table::Covariance;
        let (data, new) = (Data::Path(data), predict.map(Data::Path));
        let inputs = [options.files(&data)?, new.as_ref().map(Data::paths).transpose()?.unwrap_or_default()].concat();
        let open = |path: Option<PathBuf>| path.map(|path| destination(&path, &inputs)).transpose();
        let (table_output, save, report) = (table_output.open(&inputs)?, open(save)?, open(report)?);
        refuse_same_file(&[("-o", &table_output.destination), ("--save", &save), ("--report", &report)])?;

        let shown = !quiet && io::stderr().is_terminal();
        // With `--predict`, `--keep` names columns of the new data, so the fit does not read them.
        let fitting =
            Options { keep: if new.is_some() { Vec::new() } else { options.keep.clone() }, ..options.clone() };
        let model = with_progress_bar(&options.progress, shown, || crate::fit(data, &formula, &fitting))?;
        if let Some(report) = &report {
            let page = with_progress_bar(&options.progress, shown, || model.report())?;
            ignore_closed_pipe(report.writer().write_all(page.as_bytes()).map_err(Error::Output))?;
        }
        if let Some(save) = &save {
            ignore_closed_pipe(with_progress_bar(&options.progress, shown, || model.save_to(save.writer())))?;
        }
        let model = model.reporting(&options)?;
        let of_new = if table == Table::Rows { Output::Predictions } else { Output::Scores };
        // Hide the progress bar if the table is printed to the same terminal.
        let (output, shown) = (new.map_or(table.into(), of_new), shown && !table_output.is_terminal());
        let mut summary = None;
        let read = with_progress_bar(&options.progress, shown, || {
            table_output.write(|format, out| model.write_summarised(output, format, out).map(|own| summary = Some(own)))
        })?;

        // If the reader has closed the pipe, finish the remaining fits only for `--check`.
        let summary = match &summary {
            None if options.check => Some(model.summary()?),
            written => written.as_ref().or(model.known_summary()),
        };
        summary.map_or(model.known_notes(), |summary| &summary.notes).iter().for_each(warn);
        if summary.is_some_and(|summary| !print_summary(summary, quiet || !read)) {
            return Ok(3);
        }
        commit(table_output.destination.into_iter().chain(save).chain(report)).map(|()| 0)
    }
}

/// Prints the summary of the fits, and returns whether they passed any check.
fn print_summary(summary: &Summary, quiet: bool) -> bool {
    summary.warning.iter().for_each(warn);
    if !quiet {
        say(summary);
    }
    if let Some(check) = summary.check.filter(|check| !quiet || !check.passed()) {
        let separator = if summary.worst_fit.is_empty() { "" } else { ", for " };
        say(format_args!("check: {check}{separator}{}", summary.worst_fit));
    }
    summary.check.is_none_or(|check| check.passed())
}
