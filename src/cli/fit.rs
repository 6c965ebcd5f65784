//! `manyfit fit`.

use std::{
    io::{
        IsTerminal, Write, {self},
    },
    path::PathBuf,
};

use super::{
    outlet::{Outlet, destination},
    say,
    watch::watched,
};
use crate::{Data, Destination, Options, Output, Result, Table, base::error::refuse};

pub(super) const EXAMPLES: &str = "\
Examples:
  manyfit fit sales.csv 'log(units) ~ log(price) + promo' --by store,sku -o elasticities.csv
  manyfit fit returns.parquet 'ret ~ mkt + smb' --by ticker --order date --window 60 --table wide
  manyfit fit returns.parquet 'ret ~ beta + size' --by month --table average --lags 6
  manyfit fit genes.csv 'gene_* ~ age + sex' --permutations 9999 --test age
  manyfit fit exports/ 'y ~ x * C(region)' --cluster firm --memory 2GB --report fit.html";

#[derive(clap::Args)]
pub(super) struct Fit {
    /// A CSV, TSV, Parquet or Arrow file, a folder or glob of them, or - for standard input
    data: PathBuf,
    /// The model, as in R: 'y ~ a + log(b)', or 'y1 + y2 ~ .' for several targets
    formula: String,
    /// The table to print
    #[arg(long, value_name = "T", value_enum)]
    table: Option<Table>,
    /// Print the table `rows` for this file's rows, which need no target
    #[arg(long, value_name = "FILE")]
    predict: Option<PathBuf>,
    #[command(flatten)]
    outlet: Outlet,
    /// Also write a page of charts that sums up the fits
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

impl Fit {
    pub fn run(self, quiet: bool) -> Result<u8> {
        let Self { data, formula, table, predict, outlet, report, options } = self;
        if predict.is_some() && table.is_some_and(|table| table != Table::Rows) {
            refuse!("--predict prints the table `rows`, and does not combine with another --table");
        }
        if predict.is_some() && options.window.is_some() {
            refuse!("--predict does not combine with --window; --table rows has each row's forecast");
        }
        if report.is_some()
            && report.as_ref().map(std::path::absolute).transpose()?
                == outlet.output.as_ref().map(std::path::absolute).transpose()?
        {
            refuse!("--report and -o name the same file");
        }
        let table = table.unwrap_or(if predict.is_some() { Table::Rows } else { Table::Coefficients });
        options.validate_for(table)?;
        let (data, new) = (Data::Path(data), predict.map(Data::Path));
        let inputs = [data.files()?, new.as_ref().map(Data::files).transpose()?.unwrap_or_default()].concat();
        let (outlet, report) = (outlet.open(&inputs)?, report.map(|path| destination(&path, &inputs)).transpose()?);

        let shown = !quiet && io::stderr().is_terminal();
        let model = watched(&options.progress, shown, || crate::fit(data, &formula, &options))?;
        if let Some(report) = &report {
            report.file().write_all(watched(&options.progress, shown, || model.report())?.as_bytes())?;
        }
        // A bar must not run through a table on the same terminal.
        let (output, shown) = (new.map_or(table.into(), Output::Predictions), shown && !outlet.is_terminal());
        let results =
            watched(&options.progress, shown, || outlet.draft(|format, out| model.write(output, format, out)))?;

        let summary = model.summary()?;
        summary.warning.iter().for_each(|warning| say(format_args!("warning: {warning}")));
        if !quiet {
            say(summary);
        }
        if let Some(check) = summary.check.filter(|check| !quiet || !check.passed()) {
            say(format_args!(
                "check: {check}{}{}",
                if summary.worst_fit.is_empty() { "" } else { ", for " },
                summary.worst_fit
            ));
            if !check.passed() {
                return Ok(3);
            }
        }
        results.into_iter().chain(report).try_for_each(Destination::commit).map(|()| 0)
    }
}
