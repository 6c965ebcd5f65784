//! Tables in and out, through Arrow's C stream interface.

use std::{ffi::CStr, path::PathBuf};

use arrow_array::{
    RecordBatch, RecordBatchIterator, RecordBatchReader,
    ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader},
};
use manyfit::{Data, Destination, Options, Output, Progress, Table};
use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
    types::{PyBytes, PyCapsule, PyDict},
};
use serde_json::{Map, json};

use crate::{
    matrices::{self, Matrix},
    runtime::{
        Unforked, Watch, exception, run, {self},
    },
};

const STREAM: &CStr = c"arrow_array_stream";

/// A path, or the batches of anything with `__arrow_c_stream__`.
pub fn data(source: &Bound<'_, PyAny>) -> PyResult<Data> {
    if let Ok(path) = source.extract::<PathBuf>() {
        return Ok(Data::Path(path));
    }
    let capsule = source.call_method0("__arrow_c_stream__")?.cast_into::<PyCapsule>()?;
    // SAFETY: by the Arrow PyCapsule interface, a capsule of this name holds an ArrowArrayStream.
    // Moving it out leaves a released one for the capsule's destructor.
    let stream = unsafe { FFI_ArrowArrayStream::from_raw(capsule.pointer_checked(Some(STREAM))?.as_ptr().cast()) };
    let mut reader = RecordBatchStreamReader::try_new(stream).map_err(|error| exception(error.into()))?;
    let mut batches = Vec::new();
    // The producer may be running a query, or Python code on threads of its own.
    while let Some(batch) = source.py().detach(|| reader.next()) {
        batches.push(batch.map_err(|error| exception(error.into()))?);
        source.py().check_signals()?;
    }
    Ok(Data::Batches(reader.schema(), batches))
}

/// A table of at least one batch, for any Arrow library to take.
#[pyclass(frozen)]
pub struct Stream {
    batches: Vec<RecordBatch>,
    /// What making it showed, for its owner.
    #[pyo3(get)]
    notes: Vec<String>,
}

#[pymethods]
impl Stream {
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // The interface lets a producer pass over the request.
        drop(requested_schema);
        let reader = RecordBatchIterator::new(self.batches.clone().into_iter().map(Ok), self.batches[0].schema());
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), STREAM)
    }

    fn names(&self) -> Vec<String> {
        self.batches[0].schema_ref().fields().iter().map(|field| field.name().clone()).collect()
    }

    /// For each leading column, its name in the input.
    fn keys(&self) -> Vec<String> {
        self.batches[0]
            .schema_ref()
            .fields()
            .iter()
            .map_while(|field| field.metadata().get(manyfit::KEY_MARK).cloned())
            .collect()
    }
}

/// The fields of the crate's `Outline`, in their order.
type Outline = (Vec<usize>, Vec<usize>, Vec<(usize, String)>, Vec<(usize, bool)>, Option<usize>);

#[pyfunction]
#[pyo3(signature = (names, indexes, formula, options, matrices = Vec::new()))]
pub fn outline(
    names: Vec<String>,
    indexes: usize,
    formula: &str,
    options: &str,
    matrices: Vec<PyRef<'_, Matrix>>,
) -> PyResult<Outline> {
    let outline = matrices::options(options, &matrices)?.outline(&names, indexes, formula).map_err(exception)?;
    Ok((outline.columns, outline.unread, outline.named_levels, outline.outcomes, outline.measured))
}

fn table(name: &str) -> PyResult<Table> {
    serde_json::from_value(name.into()).map_err(|error| PyValueError::new_err(error.to_string()))
}

/// The batches of a table in memory, of which there is at least one.
pub fn batches(source: &Bound<'_, PyAny>) -> PyResult<Vec<RecordBatch>> {
    match data(source)? {
        Data::Batches(schema, batches) if batches.is_empty() => Ok(vec![RecordBatch::new_empty(schema)]),
        Data::Batches(_, batches) => Ok(batches),
        Data::Path(_) => Err(PyValueError::new_err("expected a table, not a path")),
    }
}

/// Averages, pools or adjusts some rows of a table that was made in parts.
#[pyfunction]
pub fn finish(source: &Bound<'_, PyAny>, name: &str, options: &str) -> PyResult<Stream> {
    let (table, batches, options) = (table(name)?, batches(source)?, runtime::options(options)?);
    let batches = run(source.py(), 1, &Watch::new(&options.progress), || options.finish(table, batches))?;
    Ok(Stream { batches, notes: Vec::new() })
}

/// The prior of moderated errors as JSON, from the table `models`.
#[pyfunction]
pub fn prior(source: &Bound<'_, PyAny>) -> PyResult<String> {
    let batches = batches(source)?;
    run(source.py(), 1, &Watch::new(&Progress::default()), || Options::prior_of(&batches))
        .map(|prior| json!(prior).to_string())
}

/// Saves as one the models in some files.
#[pyfunction]
pub fn join(py: Python<'_>, parts: Vec<PathBuf>, path: PathBuf) -> PyResult<()> {
    run(py, 0, &Watch::new(&Progress::default()), || {
        let destination = Destination::new(&path, &[])?;
        manyfit::Model::join(parts.iter().map(|part| Ok(std::fs::read(part)?)), destination.writer())?;
        destination.commit()
    })
}

/// Whether the first column of a table has the level with this name.
#[pyfunction]
pub fn has_level(source: &Bound<'_, PyAny>, name: &str, options: &str) -> PyResult<bool> {
    let (batches, options) = (batches(source)?, runtime::options(options)?);
    let columns = batches.iter().flat_map(|batch| batch.columns().first()).cloned().collect::<Vec<_>>();
    run(source.py(), 1, &Watch::new(&options.progress), || {
        columns.into_iter().try_fold(false, |found, column| Ok(found || options.has_level(column, name)?))
    })
}

/// What the numbers in the first column of a table spell as an order, if it has any.
#[pyfunction]
pub fn digits(source: &Bound<'_, PyAny>, options: &str) -> PyResult<Option<String>> {
    let (batches, options) = (batches(source)?, runtime::options(options)?);
    let columns = batches.iter().flat_map(|batch| batch.columns().first()).cloned().collect::<Vec<_>>();
    let digits = run(source.py(), 1, &Watch::new(&options.progress), || options.digits_of(&columns))?;
    Ok(json!(digits).as_str().map(str::to_owned))
}

/// The levels of a binomial's target, from a table of one batch whose first column has them all.
#[pyfunction]
pub fn outcomes(source: &Bound<'_, PyAny>, options: &str) -> PyResult<Vec<String>> {
    let (batch, options) = (batches(source)?.swap_remove(0), runtime::options(options)?);
    let Some(column) = batch.columns().first() else { return Ok(Vec::new()) };
    let name = batch.schema_ref().field(0).name();
    run(source.py(), 1, &Watch::new(&options.progress), || options.outcomes_of(name, column.clone()))
}

/// The name of a category's first level, from a table of one batch whose first column has them all.
#[pyfunction]
pub fn first_level(source: &Bound<'_, PyAny>, options: &str) -> PyResult<Option<String>> {
    let (batch, options) = (batches(source)?.swap_remove(0), runtime::options(options)?);
    let Some(column) = batch.columns().first() else { return Ok(None) };
    run(source.py(), 1, &Watch::new(&options.progress), || options.first_level_of(column))
}

#[pyclass(frozen)]
pub struct Model {
    model: Unforked<manyfit::Model>,
    threads: usize,
    watch: Watch,
}

impl Model {
    fn changed(&self, changes: &str) -> PyResult<Options> {
        let (mut options, changes) = (json!(self.model.get().0.options()), serde_json::from_str::<Map<_, _>>(changes));
        changes.into_iter().flatten().for_each(|(name, value)| options[name] = value);
        runtime::options(&options.to_string())
    }

    fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&manyfit::Model) -> manyfit::Result<T> + Send,
    ) -> PyResult<T> {
        match self.model.get() {
            (model, false) if !model.is_in_memory() => {
                Err(PyRuntimeError::new_err("a fit that uses temporary files does not survive a fork"))
            }
            (model, _) => run(py, self.threads, &self.watch, || work(model)),
        }
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(
        source: &Bound<'_, PyAny>,
        formula: &str,
        options: &str,
        threads: usize,
        matrices: Vec<PyRef<'_, Matrix>>,
    ) -> PyResult<Self> {
        let (py, options, data) = (source.py(), matrices::options(options, &matrices)?, data(source)?);
        let options = Options { guarded: matches!(data, Data::Batches(..)) || !matrices.is_empty(), ..options };
        let solver = runtime::solver(py, &options)?;
        let model = run(py, threads, &Watch::new(&options.progress), || solver.fit_table(data, formula, &options))?;
        Ok(Self { model: Unforked::new(model), threads, watch: Watch::new(&options.progress) })
    }

    /// A saved model: its bytes, or its file.
    #[staticmethod]
    fn load(source: &Bound<'_, PyAny>, threads: usize) -> PyResult<Self> {
        let saved = match source.cast::<PyBytes>() {
            Ok(bytes) => Ok(bytes.as_bytes().to_vec()),
            Err(_) => Err(source.extract::<PathBuf>()?),
        };
        let load = || saved.map_or_else(manyfit::Model::load, manyfit::Model::from_bytes);
        let model = run(source.py(), threads, &Watch::new(&Progress::default()), load)?;
        Ok(Self { watch: Watch::new(&model.options().progress), model: Unforked::new(model), threads })
    }

    /// `grid` is JSON that describes the cells of a Dataset.
    fn save(&self, py: Python<'_>, path: PathBuf, grid: Option<&str>) -> PyResult<()> {
        let grid = grid.map(serde_json::from_str).transpose().map_err(|why| PyValueError::new_err(why.to_string()))?;
        self.run(py, |model| grid.map_or_else(|| model.clone(), |grid| model.with_grid(grid)).save(path))
    }

    /// The `grid` that it was saved with.
    fn grid(&self) -> Option<String> {
        self.model.get().0.grid().map(ToString::to_string)
    }

    fn to_bytes(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let mut bytes = Vec::new();
        self.run(py, |model| model.save_to(&mut bytes)).map(|()| bytes)
    }

    fn formula(&self) -> &str {
        self.model.get().0.formula()
    }

    /// The panel or else the keys, if the order of their rows matters.
    fn ordered_by(&self) -> Option<Vec<String>> {
        let options = self.model.get().0.options();
        options.order.as_ref().map(|_| options.panel.clone().map_or_else(|| options.by.clone(), |panel| vec![panel]))
    }

    fn names_read(&self) -> Vec<&str> {
        self.model.get().0.names_read()
    }

    /// One of its tables, or one of fitted values for new data. `changes` are to the options that change no fit.
    #[pyo3(signature = (name, changes = "{}", source = None))]
    fn table(&self, py: Python<'_>, name: &str, changes: &str, source: Option<&Bound<'_, PyAny>>) -> PyResult<Stream> {
        let output = match (table(name)?, source.map(data).transpose()?) {
            (table, None) => Output::Table(table),
            (Table::Scores, Some(data)) => Output::Scores(data),
            (_, Some(data)) => Output::Predictions(data),
        };
        let options = (changes != "{}").then(|| self.changed(changes)).transpose()?;
        let (batches, summary) = self.run(py, |model| match &options {
            Some(options) => model.reporting(options)?.batches_summarised(output),
            None => model.batches_summarised(output),
        })?;
        Ok(Stream { batches, notes: summary.notes })
    }

    /// Whether its terms depend on the levels that its rows have.
    fn has_levels(&self) -> bool {
        self.model.get().0.has_levels()
    }

    /// The columns of the categories that have no `ref`, each with whether the names of terms depend on its first level.
    fn categories_without_ref(&self) -> Vec<(String, bool)> {
        self.model.get().0.categories_without_ref()
    }

    fn is_in_memory(&self) -> bool {
        self.model.get().0.is_in_memory()
    }

    /// The columns of new data that predictions keep, unless they are told others.
    fn kept(&self) -> Vec<String> {
        self.model.get().0.options().keep.clone()
    }

    fn preview(&self, py: Python<'_>) -> PyResult<String> {
        let mut text = Vec::new();
        self.run(py, |model| model.write(manyfit::Table::Coefficients, manyfit::Format::Table, &mut text))?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    fn report(&self, py: Python<'_>, path: Option<PathBuf>) -> PyResult<String> {
        self.run(py, |model| path.map_or_else(|| model.report(), |path| model.save_report(path)))
    }

    fn summary<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (summary, fields) = (self.run(py, |model| model.summary().cloned())?, PyDict::new(py));
        fields.set_item("text", summary.to_string())?;
        fields.set_item("fits", summary.fits())?;
        fields
            .set_item("statuses", summary.statuses().map(|(status, fits)| (status.name(), fits)).collect::<Vec<_>>())?;
        fields.set_item("notes", &summary.notes)?;
        fields.set_item("dropped_rows", summary.dropped_rows)?;
        fields.set_item("worst_difference", summary.check.filter(|check| check.fits > 0).map(|check| check.worst))?;
        fields.set_item("compared_fits", summary.check.map(|check| check.fits))?;
        fields.set_item("skipped_fits", summary.check.map(|check| check.skipped))?;
        fields.set_item(
            "failure",
            summary.check.filter(|check| !check.passed()).map(|check| format!("{check}, for {}", summary.worst_fit)),
        )?;
        Ok(fields)
    }

    /// Why a GPU was given up, if one was, and the notes on the data. It must not make a lazy model fit anything.
    fn warnings(&self) -> (Option<String>, Vec<String>) {
        let model = self.model.get().0;
        (model.known_summary().and_then(|summary| summary.warning.clone()), model.known_notes().to_vec())
    }
}
