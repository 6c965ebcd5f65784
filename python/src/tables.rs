//! Tables in and out, through Arrow's C stream interface.

use std::{ffi::CStr, path::PathBuf};

use arrow_array::{
    RecordBatch, RecordBatchIterator, RecordBatchReader,
    ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader},
};
use manyfit::{Data, Options, Output, Status};
use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
    types::{PyCapsule, PyDict},
};

use crate::runtime::{
    Unforked, Watch, exception, run, {self},
};

const STREAM: &CStr = c"arrow_array_stream";

/// A path, or the batches of anything with `__arrow_c_stream__`.
fn data(source: &Bound<'_, PyAny>) -> PyResult<Data> {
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
pub struct Stream(Vec<RecordBatch>);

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
        let reader = RecordBatchIterator::new(self.0.clone().into_iter().map(Ok), self.0[0].schema());
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), STREAM)
    }

    /// For each leading column, its name in the input.
    fn keys(&self) -> Vec<String> {
        self.0[0]
            .schema_ref()
            .fields()
            .iter()
            .map_while(|field| field.metadata().get(manyfit::KEY_MARK).cloned())
            .collect()
    }
}

/// The columns that a fit needs, those among them that it does not read, and the levels that it names, each after its column.
type Outline = (Vec<usize>, Vec<usize>, Vec<(usize, String)>);

#[pyfunction]
pub fn outline(names: Vec<String>, indexes: usize, formula: &str, options: &str) -> PyResult<Outline> {
    let outline = runtime::options(options)?.outline(&names, indexes, formula).map_err(exception)?;
    Ok((outline.columns, outline.unread, outline.named_levels))
}

#[pyfunction]
pub fn full_rank_statuses() -> Vec<&'static str> {
    Status::ALL.into_iter().filter(|status| status.is_full_rank()).map(Status::name).collect()
}

/// Whether the first column of a table has the level with this name.
#[pyfunction]
pub fn has_level(source: &Bound<'_, PyAny>, name: &str, options: &str) -> PyResult<bool> {
    let (Data::Batches(_, batches), options) = (data(source)?, runtime::options(options)?) else { return Ok(false) };
    let columns = batches.iter().flat_map(|batch| batch.columns().first()).cloned().collect::<Vec<_>>();
    run(source.py(), 1, &Watch::new(&options.progress), || {
        columns.into_iter().try_fold(false, |found, column| Ok(found || options.has_level(column, name)?))
    })
}

#[pyclass(frozen)]
pub struct Model {
    model: Unforked<manyfit::Model>,
    threads: usize,
    watch: Watch,
}

impl Model {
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
    fn new(source: &Bound<'_, PyAny>, formula: &str, options: &str, threads: usize) -> PyResult<Self> {
        let (py, options, data) = (source.py(), runtime::options(options)?, data(source)?);
        let options = Options { guarded: matches!(data, Data::Batches(..)), ..options };
        let solver = runtime::solver(py, &options)?;
        let model = run(py, threads, &Watch::new(&options.progress), || solver.fit_table(data, formula, &options))?;
        Ok(Self { model: Unforked::new(model), threads, watch: Watch::new(&options.progress) })
    }

    fn table(&self, py: Python<'_>, name: &str) -> PyResult<Stream> {
        let table = serde_json::from_value(name.into()).map_err(|error| PyValueError::new_err(error.to_string()))?;
        self.run(py, |model| model.batches(Output::Table(table))).map(Stream)
    }

    fn predict(&self, source: &Bound<'_, PyAny>) -> PyResult<Stream> {
        let data = data(source)?;
        self.run(source.py(), |model| model.batches(Output::Predictions(data))).map(Stream)
    }

    fn preview(&self, py: Python<'_>) -> PyResult<String> {
        let mut text = Vec::new();
        self.run(py, |model| model.write(manyfit::Table::Coefficients, manyfit::Format::Table, &mut text))?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    fn report(&self, py: Python<'_>) -> PyResult<String> {
        self.run(py, manyfit::Model::report)
    }

    fn summary<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (summary, fields) = (self.run(py, |model| model.summary().cloned())?, PyDict::new(py));
        fields.set_item("text", summary.to_string())?;
        fields.set_item("fits", summary.fits())?;
        fields
            .set_item("statuses", summary.statuses().map(|(status, fits)| (status.name(), fits)).collect::<Vec<_>>())?;
        fields.set_item("notes", &summary.notes)?;
        fields.set_item("dropped_rows", summary.dropped_rows)?;
        fields.set_item("worst_difference", summary.check.map(|check| check.worst))?;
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
