//! The way in for tables: [`fit`], and the [`Model`] that it returns.

mod curve;
mod emit;
mod fitted;
pub(crate) mod generate;
pub(crate) mod options;
#[cfg(feature = "internals")]
mod outline;
mod predict;
mod report;
mod sample_id;
mod saved;
mod scan;
pub(crate) mod spill;
mod windows;

use crate::{
    base::{error::Result, parallel::pipeline},
    data::{
        design::{Context, Plan, Values},
        formula::{Names, Parsed},
        hypothesis::ParsedHypothesis,
        input::{Data, Input},
    },
    model::{
        options::{Options, Settings},
        spill::{InMemoryTable, LoadedTable, SpilledTable, load, load_with_matrices},
    },
    numeric::drivers::Solver,
    results::{output::Format, summary::Summary, tables::Table},
};
use std::{
    collections::BTreeSet,
    fmt,
    io::Write,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use arrow_array::RecordBatch;
use emit::write;
pub(crate) use fitted::Fitted;
#[cfg(feature = "cli")]
pub(crate) use saved::predict_saved;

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
    let (parsed, plan) = options.plan_for_names(names, 0, formula)?;
    Ok(columns_named(&plan, &parsed, names))
}

/// The columns among `names` that a plan reads or its formula names, in order.
fn columns_named(plan: &Plan, parsed: &Parsed<'_>, names: &[String]) -> Vec<usize> {
    let (all, read) = (Names::new(names), plan.needs.iter().map(|need| need.column));
    let named = parsed.mentioned().filter_map(|name| all.find(name).ok()).chain(plan.formula.matched.iter().copied());
    BTreeSet::from_iter(read.chain(named)).into_iter().collect()
}

impl Options {
    /// Plans a fit from the names of a table's columns alone. The last `indexes` of them are those of its index.
    fn plan_for_names<'a>(&self, names: &[String], indexes: usize, formula: &'a str) -> Result<(Parsed<'a>, Plan)> {
        let (parsed, input) = (self.spelled(self.parse(formula))?, Input::of_names(names, indexes));
        let plan = self
            .resolve(Some(&parsed))
            .and_then(|settings| Plan::new(&parsed, &settings.roles, &input)?.keeping(&self.keep, &input));
        Ok((parsed, self.spelled(plan)?))
    }
}

impl Solver {
    /// Like [`fit`] on this solver's device, whatever the options name. A GPU then stays open between calls.
    pub fn fit_table(&self, data: impl Into<Data>, formula: &str, options: &Options) -> Result<Model> {
        let own = Options { device: self.device(), ..options.clone() };
        options.spelled(sample_id::with_id(data.into(), formula, own, |data, own| self.model(data, formula, own)))
    }

    fn model(&self, data: Data, formula: &str, options: Options) -> Result<Model> {
        let parsed = options.parse(formula)?;
        let settings = Arc::new(options.resolve(Some(&parsed))?);
        options.validate_formula(&parsed)?;

        let input = Input::open(data.clone(), &options.wanted(&parsed, &settings), &settings.reading)?;
        let plan = Plan::new(&parsed, &settings.roles, &input)?;
        let columns = columns_named(&plan, &parsed, &input.names).into_iter();
        let origin = Origin {
            formula: formula.to_owned(),
            columns: columns.map(|column| input.names[column].clone()).collect(),
            files: options.files(&data)?,
            grid: None,
        };
        let plan = plan.keeping(&options.keep, &input)?;

        // A hypothesis is checked before any row is read, unless it may name the variables of a matrix.
        let check_hypotheses = |plan: &Plan| {
            options.hypothesis.iter().try_for_each(|text| ParsedHypothesis::new(text, &plan.formula).map(drop))
        };
        let read = if options.matrix.is_empty() {
            check_hypotheses(&plan)?;
            load(self, data, input, &plan, &settings)?
        } else {
            let whole = load_with_matrices(&data, input, &parsed, &plan, &options.matrix, &settings)?;
            check_hypotheses(&whole.plan)?;
            LoadedTable::InMemory(whole.into())
        };
        let storage = match read {
            LoadedTable::InMemory(whole) => Storage::InMemory(self.fit_whole(*whole, &settings)?.into()),
            LoadedTable::Spilled(large) => Storage::Spilled(large),
        };
        Ok(Model::new(origin, options, settings, storage))
    }

    fn fit_whole(
        &self,
        InMemoryTable { plan, pieces, notes }: InMemoryTable,
        settings: &Arc<Settings>,
    ) -> Result<Fitted> {
        settings.progress.begin("grouping", None);
        let values = Values::new(&plan, pieces, Context::Alone)?;
        let mut fitted = Fitted::new(self, plan, values, settings)?;
        let of_groups = settings.notes_on(&fitted.design.values.groups);
        notes.into_iter().chain(of_groups).for_each(|note| fitted.summary.warn(note));
        Ok(fitted)
    }
}

/// The fits of a table, from which any [`Table`] is made when it is asked for.
///
/// Windows, scans with many rows, and data that is larger than memory, are fitted anew for each table. Clones share
/// their fits.
#[derive(Clone)]
pub struct Model {
    origin: Arc<Origin>,
    options: Options,
    settings: Arc<Settings>,
    storage: Arc<Storage>,
    summary: Arc<OnceLock<Summary>>,
}

/// What a model was made from.
#[derive(Clone)]
struct Origin {
    formula: String,
    columns: Vec<String>,
    /// The files that were read, which saving must not replace.
    files: Vec<PathBuf>,
    /// The cells of an xarray Dataset, as the Python package describes them.
    grid: Option<serde_json::Value>,
}

enum Storage {
    InMemory(Box<Fitted>),
    Spilled(Box<SpilledTable>),
}

/// A table of a model's own, or its predictions for new data.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Output {
    /// One of the tables.
    Table(Table),
    /// The table `rows` for other data, which needs no target.
    Predictions(Data),
    /// The table `scores` for other data.
    Scores(Data),
}

impl From<Table> for Output {
    fn from(table: Table) -> Self {
        Self::Table(table)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model({:?}, by: {:?})", self.origin.formula, self.options.by)
    }
}

impl Model {
    fn new(origin: Origin, options: Options, settings: Arc<Settings>, storage: Storage) -> Self {
        let summary = match &storage {
            Storage::InMemory(fitted) if fitted.is_made() => {
                let mut summary = fitted.summary.clone();
                summary.note_cautions(options.interface());
                summary.into()
            }
            _ => OnceLock::new(),
        };
        Self { origin: origin.into(), options, settings, storage: storage.into(), summary: summary.into() }
    }

    /// The formula, as it was given.
    pub fn formula(&self) -> &str {
        &self.origin.formula
    }

    /// The input's columns that the formula and the options use.
    pub fn columns(&self) -> &[String] {
        &self.origin.columns
    }

    /// The columns of new data that it may read: its own, and the matrices' variables that are its terms or targets.
    #[cfg(feature = "internals")]
    pub fn names_read(&self) -> Vec<&str> {
        let plan = self.plan();
        plan.name_list().into_iter().chain(plan.expressions().filter_map(|own| plan.variable_in(own))).collect()
    }

    /// The options that its tables follow.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The same fits, reported in another way. Of `options`, only those count that change no fit: `level`,
    /// `hypothesis`, `adjust`, `max_p`, `pool`, `exponentiate`, `interval` and `diagnostics`, and for new data `keep`, `decimal`,
    /// `dates`, `encoding` and `na`, whose marks are added to those of the fit.
    ///
    /// ```
    /// use manyfit::{Options, Table};
    ///
    /// let model = manyfit::fit("examples/sales.csv", "log(units) ~ log(price)", &Options::by(["store"]))?;
    /// let unit_elastic = Options { hypothesis: vec!["log(price) = -1".into()], ..Options::default() };
    /// let tests = model.reporting(&unit_elastic)?.table(Table::Tests)?;
    /// assert_eq!(tests.num_rows(), model.table(Table::Models)?.num_rows());
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn reporting(&self, options: &Options) -> Result<Self> {
        let options = self.options.reported_as(options);
        let parsed = options.spelled(options.parse(self.formula()))?;
        options.spelled(options.validate_formula(&parsed))?;
        let settings = options.spelled(options.resolve(Some(&parsed)))?.into();
        Ok(Self { options, settings, ..self.clone() })
    }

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
        self.batches_summarised(output.into()).map(|(batches, _)| batches)
    }

    /// Like [`Self::batches`], with what became of the table's fits and rows.
    pub fn batches_summarised(&self, output: Output) -> Result<(Vec<RecordBatch>, Summary)> {
        let mut batches = Vec::new();
        let summary = self.emit(output, &mut |chunks| chunks.collect().map(|all| batches = all))?;
        Ok((batches, summary))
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
        self.emit(output, &mut |chunks| write(chunks, format, &mut out, &self.settings))
    }

    /// Whether its terms may depend on the levels that its rows have.
    #[cfg(feature = "internals")]
    pub fn has_levels(&self) -> bool {
        !matches!(&*self.storage, Storage::InMemory(fitted) if fitted.design.values.levels.iter().all(Option::is_none))
    }

    /// The columns of the categories whose baseline is their first level, each with whether the names of terms depend
    /// on which that is. It knows none if the table did not fit in memory.
    #[cfg(feature = "internals")]
    pub fn categories_without_ref(&self) -> Vec<(String, bool)> {
        let Storage::InMemory(fitted) = &*self.storage else { return Vec::new() };
        fitted.design.categories_without_ref()
    }

    /// Whether the table fitted in memory. If not, the model holds temporary files and a device.
    pub fn is_in_memory(&self) -> bool {
        matches!(*self.storage, Storage::InMemory(_))
    }

    /// Statuses, dropped rows, and the outcome of a check.
    pub fn summary(&self) -> Result<&Summary> {
        if self.known_summary().is_none() {
            let table = if self.is_scan() { Table::Coefficients } else { Table::Models };
            self.emit(table.into(), &mut |chunks| pipeline(chunks.jobs, |job| job().map(drop), Ok))?;
        }
        Ok(self.summary.get_or_init(Summary::default))
    }

    fn plan(&self) -> &Plan {
        match &*self.storage {
            Storage::InMemory(fitted) => &fitted.design.plan,
            Storage::Spilled(large) => &large.plan,
        }
    }

    fn is_scan(&self) -> bool {
        self.plan().formula.each.is_some()
    }

    /// The summary, unless it would take fitting windows, parts or a long scan to find it.
    pub fn known_summary(&self) -> Option<&Summary> {
        self.summary.get()
    }

    /// The summary's notes, as far as they are known without fitting anything.
    pub fn known_notes(&self) -> &[String] {
        match (self.known_summary(), &*self.storage) {
            (Some(summary), _) => &summary.notes,
            (None, Storage::InMemory(fitted)) => &fitted.summary.notes,
            (None, Storage::Spilled(_)) => &[],
        }
    }
}
