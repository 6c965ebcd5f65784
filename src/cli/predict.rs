//! `manyfit predict`.

use std::path::PathBuf;

use super::{drafts::commit, output::OutputArgs, say, warn};
use crate::{
    Bytes, Data, DateOrder, Decimal, Interval, Options, Result, Table, base::error::refuse, model::predict_saved,
};

pub(super) const EXAMPLES: &str = "\
Examples:
  manyfit fit sales.csv 'log(units) ~ log(price) + promo' --by store --save model.parquet
  manyfit predict model.parquet plan.csv --interval prediction --keep week
  manyfit predict model.parquet friday.csv --table scores";

#[derive(clap::Args)]
pub(super) struct Predict {
    /// A file that `manyfit fit --save` wrote
    model: PathBuf,
    /// The new rows: a CSV, TSV, Parquet or Arrow file, a folder or glob of them, or - for standard input
    data: PathBuf,
    /// `rows` for the predictions, or `scores` for how well they meet the targets
    #[arg(long, value_name = "T", value_enum, default_value = "rows", hide_possible_values = true)]
    table: Table,
    #[command(flatten)]
    output: OutputArgs,
    /// Give each fitted value a band
    #[arg(long, value_name = "KIND", value_enum)]
    interval: Option<Interval>,
    /// The confidence level of the bands; by default that of the fit
    #[arg(long, value_name = "P", requires = "interval")]
    level: Option<f64>,
    /// List these input columns beside the fitted values
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    keep: Vec<String>,
    /// A mark for a missing value beside those of the fit, such as -9; may be repeated
    #[arg(long, value_name = "MARK", allow_hyphen_values = true)]
    na: Vec<String>,
    /// The decimal mark, where the file leaves it open
    #[arg(long, value_name = "MARK", value_enum, help_heading = "Text files")]
    decimal: Option<Decimal>,
    /// What comes first in 03/04/2024, where the file leaves it open
    #[arg(long, value_name = "ORDER", value_enum, help_heading = "Text files")]
    dates: Option<DateOrder>,
    /// The file's encoding if it is not UTF-8, such as windows-1252
    #[arg(long, value_name = "NAME", help_heading = "Text files")]
    encoding: Option<String>,
    /// Work within this, such as 256MB; by default half of what is free
    #[arg(long, value_name = "SIZE", help_heading = "Machine")]
    pub memory: Option<Bytes>,
}

impl Predict {
    pub fn run(self, quiet: bool) -> Result<u8> {
        let Self { model, data, table, output, interval, level, keep, na, decimal, dates, encoding, memory } = self;
        if !table.reads_rows() {
            refuse!("`manyfit predict` prints the table `rows` or `scores`; `manyfit fit` prints the others");
        }
        let given = Options { interval, keep, na, decimal, dates, encoding, flags: true, ..Options::default() };
        given.validate_for(table)?;
        let data = Data::Path(data);
        let output = output.open(&[data.paths()?, vec![model.clone()]].concat())?;
        let adapt = |stored: &Options| Options {
            level: level.unwrap_or(stored.level),
            memory,
            flags: true,
            ..stored.reported_as(&given)
        };
        let mut summary = None;
        output.write(|format, out| {
            predict_saved(&model, adapt, data, table, format, out).map(|own| summary = Some(own))
        })?;
        summary.iter().flat_map(|summary| &summary.notes).for_each(warn);
        summary.filter(|_| !quiet).into_iter().for_each(say);
        commit(output.destination).map(|()| 0)
    }
}
