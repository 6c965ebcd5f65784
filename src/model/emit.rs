//! Makes any of a model's tables, whether its fits are in memory or in parts.

use std::io::Write;

use super::{
    Model, Output, Storage,
    options::{Options, Settings},
    predict::{self, NewData, Visitor},
};
use crate::{
    base::{
        error::{Result, refuse},
        message::{message, opt},
    },
    data::{design::Design, input::Data},
    results::{
        output::{Format, Writer},
        summary::Summary,
        tables::{Chunks, Consumer, Overall, Table},
    },
};

impl Model {
    /// Calls `visit` with the fits of each part, or with `None` if the pass restarts and earlier parts must be
    /// discarded. Returns the notes on the table as a whole.
    pub(super) fn for_each_part(&self, settings: &Settings, visit: Visitor<'_>) -> Result<Vec<String>> {
        if self.is_scan() {
            self.options.validate_scan(Table::Rows)?;
        }
        match &*self.storage {
            Storage::InMemory(fitted) => visit(Some(fitted)).map(|()| Vec::new()),
            Storage::Spilled(large) => {
                Ok(large.each_part(settings, false, &mut |part| visit(part.map(|part| part.fitted)))?.notes)
            }
        }
    }

    pub(super) fn emit(&self, output: Output, consume: Consumer<'_>) -> Result<Summary> {
        // Forecasts use different windows from the fits, so their summary does not describe the model.
        let describes_model =
            matches!(output, Output::Table(table) if !table.reads_rows() || self.settings.windowing.is_none());
        let mut summary = self.options.spelled(match output {
            Output::Table(table) => self.emit_table(table, consume),
            Output::Predictions(data) => self.emit_for(data, Table::Rows, consume),
            Output::Scores(data) => self.emit_for(data, Table::Scores, consume),
        })?;
        if let Storage::InMemory(fitted) = &*self.storage {
            self.options.spelled(fitted.design.values.check_matrices())?;
        }
        if let Some(windowing) = self.settings.windowing.filter(|_| summary.mostly_too_few_rows()) {
            let advice = match windowing.needs_span {
                true => Some(message!(
                    "a window by time needs its whole span, and {} would fit those with a shorter history",
                    opt("min_rows")
                )),
                false => (windowing.min_rows > 0).then_some(message!(
                    "most windows have too few usable rows, and a lower {} would fit more of them",
                    opt("min_rows")
                )),
            };
            summary.advice = advice.map(|advice| advice.text(self.options.interface()).to_owned());
        }
        summary.note_cautions(self.options.interface());
        if describes_model {
            self.summary.get_or_init(|| summary.of_fits_alone());
        }
        Ok(summary)
    }

    fn emit_table(&self, table: Table, consume: Consumer<'_>) -> Result<Summary> {
        if self.is_scan() {
            self.options.validate_scan(table)?;
        }
        self.options.validate_table(table, &self.settings.spec)?;
        Options::validate_mixed_table(table, self.settings.spec.is_mixed())?;
        let (settings, limit) = (self.settings.for_table(table), self.settings.reading.limit());
        let fitted = match &*self.storage {
            Storage::Spilled(large) => return large.emit(table, &settings, consume),
            Storage::InMemory(fitted) => fitted,
        };
        let design = &fitted.design;
        if table.reads_rows() && design.plan.roles.matrices.iter().any(|matrix| !matrix.is_column) {
            let values = design.values.groups.rows().saturating_mul(design.targets());
            limit.require(values.saturating_mul(12), || format!("the {values} fitted values of a matrix"))?;
        }
        let (mut overall, mut notes) = (Overall::new(table, &settings.reporting, &limit), Summary::default());
        overall.add(fitted.solved(), 0);
        if table == Table::Average {
            let in_time = overall.is_lagged().then(|| fitted.design.values.groups.ranks_in_time()).transpose()?;
            return Ok(fitted.summary.clone().and(overall.finish(None, &in_time.unwrap_or_default(), consume)?));
        }
        let mut finish = |chunks: Chunks<'_>| overall.finish(Some(chunks), &[], consume).map(|own| notes = own);
        Ok(fitted.emit(table, &settings, &|row| row, &mut finish)?.and(notes))
    }

    /// Makes the table `rows` or `scores` for new data.
    fn emit_for(&self, data: Data, table: Table, consume: Consumer<'_>) -> Result<Summary> {
        if self.options.window.is_some() {
            refuse!(
                "predictions for new data do not combine with {}; the table `rows` has each row's forecast",
                opt("window")
            );
        }
        self.options.validate_table(table, &self.settings.spec)?;
        let settings = self.settings.for_table(table);
        let read = |design: &Design| NewData::read(data.clone(), design, table, &settings);
        predict::emit(&|visit| self.for_each_part(&settings, visit), &read, table, &settings, consume)
    }
}

/// Writes a table as it is made.
pub(super) fn write(
    chunks: Chunks<'_>,
    format: Format,
    out: &mut (dyn Write + Send),
    settings: &Settings,
) -> Result<()> {
    let mut writer = Writer::new(format, &chunks.schema, std::io::BufWriter::new(out))?;
    writer.write(chunks.jobs, |job| Ok(job()?.batch), &settings.reading.limit())?;
    writer.finish()
}
