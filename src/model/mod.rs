//! The way in for tables: [`fit`], and the [`Model`] that it returns.

mod fitted;
pub(crate) mod generate;
pub(crate) mod options;
mod outline;
mod report;
pub(crate) mod spill;
mod windows;

use std::{
    fmt,
    io::Write,
    sync::{Arc, OnceLock},
};

use arrow_array::RecordBatch;
pub(crate) use fitted::Fitted;

use crate::{
    base::{
        error::{Result, refuse},
        memory::Limit,
        parallel::pipeline,
    },
    data::{
        design::{Context, Plan, Values},
        formula::Parsed,
        input::{Data, Input},
    },
    model::{
        options::{Options, Settings},
        spill::{Large, Loaded, load, load_new},
    },
    numeric::device::Solver,
    results::{
        output::{Format, Writer},
        summary::Summary,
        tables::{Average, Chunks, Consumer, RowValues, Table},
    },
};

/// Fits `formula` to each group of a table.
///
/// ```
/// use std::sync::Arc;
///
/// use manyfit::arrow_array::{ArrayRef, Float64Array, RecordBatch, StringArray};
/// use manyfit::{Options, Table};
///
/// let sales = RecordBatch::try_from_iter([
///     ("store", Arc::new(StringArray::from(vec!["a", "b", "a", "b", "a", "b"])) as ArrayRef),
///     ("price", Arc::new(Float64Array::from(vec![1.0, 1.0, 2.0, 2.0, 3.0, 3.0]))),
///     ("units", Arc::new(Float64Array::from(vec![9.0, 5.0, 6.0, 4.0, 5.0, 1.0]))),
/// ])?;
/// let model = manyfit::fit(sales, "log(units) ~ log(price)", &Options::by(["store"]))?;
/// assert_eq!(model.table(Table::Coefficients)?.num_rows(), 4);
/// # Ok::<(), manyfit::Error>(())
/// ```
pub fn fit(data: impl Into<Data>, formula: &str, options: &Options) -> Result<Model> {
    options.solver().fit_table(data, formula, options)
}

/// The columns among `names` that a fit needs, so that a lazy source need make no others.
pub fn columns_used(names: &[String], formula: &str, options: &Options) -> Result<Vec<usize>> {
    Ok(options.outline(names, 0, formula)?.columns)
}

impl Solver {
    /// Like [`fit`] on this solver's device, whatever the options name. A GPU then stays open between calls.
    pub fn fit_table(&self, data: impl Into<Data>, formula: &str, options: &Options) -> Result<Model> {
        options.worded(self.model(data.into(), formula, Options { device: self.device, ..options.clone() }))
    }

    fn model(&self, data: Data, formula: &str, options: Options) -> Result<Model> {
        let (settings, parsed) = (Arc::new(options.resolve()?), Parsed::new(formula)?);
        let wanted: Vec<&str> = parsed.mentioned().chain(settings.roles.columns()).collect();
        let input = Input::open(data.clone(), &wanted, &settings.reading)?;
        let plan = Plan::new(&parsed, &settings.roles, &input)?;
        let held = match load(self, data, input, &plan, &settings)? {
            Loaded::Large(large) => Held::Large(large),
            Loaded::Whole(pieces, notes) => {
                settings.progress.begin("grouping", None);
                let values = Values::new(&plan, pieces, Context::Alone)?;
                let mut fitted = Fitted::new(self, plan, values, &settings)?;
                notes
                    .into_iter()
                    .chain(settings.notes_on(&fitted.design.values.groups))
                    .for_each(|note| fitted.summary.warn(note));
                Held::Whole(fitted.into())
            }
        };
        let summary = match &held {
            Held::Whole(fitted) if settings.windowing.is_none() => fitted.summary.clone().into(),
            _ => OnceLock::new(),
        };
        Ok(Model { formula: formula.to_owned(), options, settings, held, summary })
    }
}

/// The fits of a table, from which any [`Table`] is made when it is asked for.
///
/// Windows, and data that is larger than memory, are fitted anew for each table.
pub struct Model {
    formula: String,
    options: Options,
    settings: Arc<Settings>,
    held: Held,
    summary: OnceLock<Summary>,
}

enum Held {
    Whole(Box<Fitted>),
    Large(Box<Large>),
}

/// A table of a model's own, or its predictions for new data.
#[derive(Clone, Debug)]
pub enum Output {
    /// One of the tables.
    Table(Table),
    /// The table `rows` for other data, which needs no target.
    Predictions(Data),
}

impl From<Table> for Output {
    fn from(table: Table) -> Self {
        Self::Table(table)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model({:?}, by: {:?})", self.formula, self.options.by)
    }
}

impl Model {
    /// A table, as one batch.
    pub fn table(&self, output: impl Into<Output>) -> Result<RecordBatch> {
        let batches = self.batches(output)?;
        Ok(arrow_select::concat::concat_batches(batches[0].schema_ref(), &batches)?)
    }

    /// The table `rows` for new data. A row that has no value has a `status` that says why.
    pub fn predict(&self, data: impl Into<Data>) -> Result<RecordBatch> {
        self.table(Output::Predictions(data.into()))
    }

    /// A table in the batches that it is made in, of which there is at least one. This saves a copy.
    pub fn batches(&self, output: impl Into<Output>) -> Result<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        self.emit(output.into(), &mut |Chunks { schema, jobs }| {
            pipeline(
                jobs,
                |job| job(),
                |chunk| {
                    batches.push(chunk.batch);
                    Ok(())
                },
            )?;
            batches.extend(batches.is_empty().then(|| RecordBatch::new_empty(schema)));
            Ok(())
        })?;
        Ok(batches)
    }

    /// Writes a table as it is made. `out` needs no buffer.
    pub fn write(&self, output: impl Into<Output>, format: Format, out: impl Write + Send) -> Result<()> {
        self.write_summarised(output.into(), format, out).map(drop)
    }

    /// Like [`Self::write`], and returns what became of the table's fits and rows.
    pub(crate) fn write_summarised(
        &self,
        output: Output,
        format: Format,
        mut out: impl Write + Send,
    ) -> Result<Summary> {
        self.emit(output, &mut |Chunks { schema, jobs }| {
            let mut writer =
                Writer::new(format, &schema, std::io::BufWriter::new(&mut out as &mut (dyn Write + Send)))?;
            writer.write(jobs, |job| Ok(job()?.batch), &Limit::new(self.settings.reading.memory))?;
            writer.finish()
        })
    }

    /// Whether the table fitted in memory. If not, the model holds temporary files and a device.
    pub fn is_in_memory(&self) -> bool {
        matches!(self.held, Held::Whole(_))
    }

    /// Statuses, dropped rows, and the outcome of a check.
    pub fn summary(&self) -> Result<&Summary> {
        if self.known_summary().is_none() {
            self.emit(Table::Models.into(), &mut |chunks| pipeline(chunks.jobs, |job| job().map(drop), Ok))?;
        }
        Ok(self.summary.get_or_init(Summary::default))
    }

    /// The summary, unless it would take fitting windows or parts to find it.
    pub fn known_summary(&self) -> Option<&Summary> {
        self.summary.get()
    }

    /// The summary's notes, as far as they are known without fitting anything.
    pub fn known_notes(&self) -> &[String] {
        match (self.known_summary(), &self.held) {
            (Some(summary), _) => &summary.notes,
            (None, Held::Whole(fitted)) => &fitted.summary.notes,
            (None, Held::Large(_)) => &[],
        }
    }

    /// Visits the fits of each part with all their rows, with `None` wherever all that came before is to be forgotten.
    pub(crate) fn each_part(&self, visit: &mut (dyn FnMut(Option<&Fitted>) -> Result<()> + Send)) -> Result<()> {
        self.tour(&mut |part| {
            part.map_or(Ok(()), |fitted| fitted.design.values.verify(None)).and_then(|()| visit(part))
        })
        .map(drop)
    }

    /// Like [`Self::each_part`], where the rows may have changed. Returns the notes that no part has.
    fn tour(&self, visit: &mut (dyn FnMut(Option<&Fitted>) -> Result<()> + Send)) -> Result<Vec<String>> {
        match &self.held {
            Held::Whole(fitted) => visit(Some(fitted)).map(|()| Vec::new()),
            Held::Large(large) => Ok(large.each_part(false, &mut |part| visit(part.map(|part| part.fitted)))?.notes),
        }
    }

    fn emit(&self, output: Output, consume: Consumer<'_>) -> Result<Summary> {
        // Forecasts come from other windows than the fits.
        let speaks_for_all = match output {
            Output::Table(Table::Rows) => self.settings.windowing.is_none(),

            Output::Table(_) => true,
            Output::Predictions(_) => false,
        };
        let summary = self.options.worded(self.make(output, consume))?;
        if speaks_for_all {
            self.summary.get_or_init(|| summary.of_fits_alone());
        }
        Ok(summary)
    }

    fn make(&self, output: Output, consume: Consumer<'_>) -> Result<Summary> {
        Ok(match (output, &self.held) {
            (Output::Predictions(data), _) => self.emit_predictions(data, consume)?,
            (Output::Table(table), held) => match (self.options.validate_table(table).map(|()| table)?, held) {
                (table, Held::Large(large)) => large.emit(table, consume)?,
                (Table::Average, Held::Whole(fitted)) => {
                    let mut average = Average::default();
                    average.add(&fitted.design, fitted.entries(0..fitted.len()), 0)?;
                    let (groups, Settings { lags, level, .. }) = (&fitted.design.values.groups, &*self.settings);
                    consume(Chunks::whole(average.finish(groups, |group| group, *lags, *level)?))?;
                    fitted.summary.clone()
                }
                (table, Held::Whole(fitted)) => fitted.emit(table, &|row| row, consume)?,
            },
        })
    }

    fn emit_predictions(&self, data: Data, consume: Consumer<'_>) -> Result<Summary> {
        if self.options.window.is_some() {
            refuse!("predictions for new data do not combine with --window; the table `rows` has each row's forecast");
        }
        let new: OnceLock<(Plan, Values)> = OnceLock::new();
        let (mut rows, mut summary): (Option<RowValues<'_>>, _) = (None, Summary::default());
        let notes = self.tour(&mut |fitted| {
            let Some(Fitted { design, fits, lines, summary: own, .. }) = fitted else {
                (rows, summary) = (None, Summary::default());
                return Ok(());
            };
            let (plan, values) = match new.get() {
                Some(new) => new,
                None => self.read_new(data.clone(), design).map(|read| new.get_or_init(|| read))?,
            };
            let found = RowValues::fitted(design, fits, lines, plan, values)?;
            match &mut rows {
                Some(rows) => rows.fill_from(&found),
                None => rows = Some(found),
            }
            summary.absorb(own.clone());
            Ok(())
        })?;
        summary.absorb(rows.expect("a table has at least one part").emit(&|row| row, consume)?);
        notes
            .into_iter()
            .chain(new.get().into_iter().flat_map(|(_, values)| values.warnings.clone()))
            .for_each(|note| summary.warn(note));
        Ok(summary)
    }

    fn read_new(&self, data: Data, design: &crate::data::design::Design) -> Result<(Plan, Values)> {
        let (name, held) = (data.prefix(), matches!(data, Data::Batches(..)));
        let (input, levels) =
            (Input::open(data, &design.plan.name_list(), &self.settings.reading)?, &design.values.levels);
        let plan = design
            .plan
            .for_new_data(levels, &input)
            .map_err(|why| crate::base::error::Error::Input(format!("{name}{why}")))?;
        let (pieces, notes) = load_new(input, &plan, &self.settings, held)?;
        let mut values = Values::new(&plan, pieces, Context::New(levels))?;
        values.warnings = notes;
        Ok((plan, values))
    }
}
