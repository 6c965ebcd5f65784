//! Variables that are stored as rows. An array comes as a table with one column: the memory that it spans.

use arrow_array::{ArrayRef, StringArray, cast::AsArray};
use manyfit::Options;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    runtime::{self, Watch, exception, run},
    tables::{batches, data},
};

#[pyclass(frozen)]
pub struct Matrix(manyfit::Matrix);

fn only_column(source: &Bound<'_, PyAny>) -> PyResult<ArrayRef> {
    match &batches(source)?[..] {
        [batch] if batch.num_columns() == 1 => Ok(batch.column(0).clone()),
        _ => Err(PyValueError::new_err("expected one column in one piece")),
    }
}

#[pymethods]
impl Matrix {
    #[staticmethod]
    fn table(name: String, source: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(manyfit::Matrix::table(name, data(source)?)))
    }

    #[staticmethod]
    fn array(name: String, values: &Bound<'_, PyAny>, origin: usize, axes: Vec<(usize, isize)>) -> PyResult<Self> {
        manyfit::Matrix::strided(name, &only_column(values)?, origin, &axes).map(Self).map_err(exception)
    }

    fn named(&self, variables: &Bound<'_, PyAny>, samples: Vec<String>) -> PyResult<Self> {
        let variables = only_column(variables)?.as_string_opt().cloned();
        let variables = variables.ok_or_else(|| PyValueError::new_err("expected names"))?;
        Ok(Self(self.0.clone().named(variables, StringArray::from(samples))))
    }

    /// The column of a table that names the samples of some matrices, unless it is the first.
    #[staticmethod]
    fn sample_column(
        source: &Bound<'_, PyAny>,
        formula: &str,
        json: &str,
        matrices: Vec<PyRef<'_, Matrix>>,
    ) -> PyResult<Option<String>> {
        let (table, options) = (data(source)?, options(json, &matrices)?);
        run(source.py(), 1, &Watch::new(&options.progress), || options.sample_column(table, formula))
    }

    fn as_column(&self) -> Self {
        Self(self.0.clone().into_column())
    }
}

/// The options in `json`, with matrices.
pub fn options(json: &str, matrices: &[PyRef<'_, Matrix>]) -> PyResult<Options> {
    Ok(Options { matrix: matrices.iter().map(|matrix| matrix.0.clone()).collect(), ..runtime::options(json)? })
}
