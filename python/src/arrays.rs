//! NumPy arrays of groups, rows and columns.

use manyfit::{Batch, Columns, Fits, Float, Resident, Status};
use numpy::{Element, IntoPyArray, PyArray1, PyArrayMethods, PyReadonlyArray3, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::runtime::{
    Unforked, Watch, exception, run, {self},
};

#[derive(FromPyObject)]
pub enum Array<'py> {
    Double(PyReadonlyArray3<'py, f64>),
    Single(PyReadonlyArray3<'py, f32>),
}

impl Array<'_> {
    fn columns(&self) -> PyResult<Columns<'_>> {
        match self {
            Self::Double(array) => borrow(array),
            Self::Single(array) => borrow(array),
        }
    }

    /// A batch of these terms, still without targets.
    fn batch<'a>(&self, terms: Columns<'a>) -> manyfit::Result<Batch<'a>> {
        let shape = match self {
            Self::Double(array) => array.shape(),
            Self::Single(array) => array.shape(),
        };
        Ok(Batch::new(terms, Columns::none())?.groups(std::iter::repeat_n(shape[1], shape[0]))?.without_intercept())
    }
}

fn borrow<'a, T: Element + Float>(array: &'a PyReadonlyArray3<'_, T>) -> PyResult<Columns<'a>> {
    let shape: [usize; 3] = std::array::from_fn(|axis| array.shape()[axis]);
    let strides: [isize; 3] = std::array::from_fn(|axis| array.strides()[axis] / size_of::<T>() as isize);
    if !array.is_empty() && !array.is_aligned() {
        return Err(pyo3::exceptions::PyValueError::new_err("the array is not aligned"));
    }
    // SAFETY: the elements are aligned and lie in one buffer, which the borrow keeps alive and marks
    // as being read. Any bits are a valid float.
    unsafe { Columns::from_raw_parts(array.data().cast_const(), shape, strides) }.map_err(exception)
}

/// Estimates, standard errors and status codes, each by group and then by target.
type Results<'py> = (Bound<'py, PyArray1<f64>>, Bound<'py, PyArray1<f64>>, Bound<'py, PyArray1<u8>>);

fn results(py: Python<'_>, fits: Fits) -> PyResult<Results<'_>> {
    runtime::warn(py, fits.warning())?;
    let statuses: Vec<u8> = fits.iter().map(|fit| fit.status() as u8).collect();
    let (estimates, std_errors) = fits.into_columns();
    Ok((estimates.into_pyarray(py), std_errors.into_pyarray(py), statuses.into_pyarray(py)))
}

fn complete<'a>(design: Batch<'a>, targets: &'a Array<'_>, weights: Option<&'a Array<'_>>) -> PyResult<Batch<'a>> {
    let batch = design.targets(targets.columns()?).map_err(exception)?;
    match weights {
        Some(weights) => batch.weights(weights.columns()?).map_err(exception),
        None => Ok(batch),
    }
}

#[pyfunction]
pub fn status_names() -> Vec<&'static str> {
    Status::ALL.map(Status::name).to_vec()
}

#[pyfunction]
pub fn lstsq<'py>(
    py: Python<'py>,
    terms: Array<'py>,
    targets: Array<'py>,
    weights: Option<Array<'py>>,
    options: &str,
    threads: usize,
) -> PyResult<Results<'py>> {
    let options = runtime::options(options)?;
    let solver = runtime::solver(py, &options)?;
    let batch = complete(terms.batch(terms.columns()?).map_err(exception)?, &targets, weights.as_ref())?
        .watched(&options.progress);
    results(py, run(py, threads, &Watch::new(&options.progress), || solver.fit(&batch))?)
}

#[pyclass(frozen)]
pub struct Design {
    resident: Unforked<Resident<'static>>,
    threads: usize,
    watch: Watch,
}

#[pymethods]
impl Design {
    #[new]
    fn new(py: Python<'_>, terms: Array<'_>, options: &str, threads: usize) -> PyResult<Self> {
        let options = runtime::options(options)?;
        let (solver, columns, progress) = (runtime::solver(py, &options)?, terms.columns()?, options.progress);
        let watch = Watch::new(&progress);
        // A copy, since the caller may change the array while its factors are still in use.
        let batch = terms.batch(run(py, threads, &watch, || columns.copied())?).map_err(exception)?.watched(&progress);
        let resident = run(py, threads, &watch, || solver.upload(&batch))?;
        runtime::warn(py, resident.warning())?;
        Ok(Self { resident: Unforked::new(resident), threads, watch })
    }

    fn lstsq<'py>(&self, py: Python<'py>, targets: Array<'py>, weights: Option<Array<'py>>) -> PyResult<Results<'py>> {
        let (resident, same_process) = self.resident.get();
        let fits = if resident.is_on_gpu() && !same_process {
            let batch = complete(resident.batch().clone(), &targets, weights.as_ref())?;
            run(py, self.threads, &self.watch, || manyfit::Solver::new(manyfit::Device::Cpu).fit(&batch))?
        } else {
            let (targets, weights) = (targets.columns()?, weights.as_ref().map(Array::columns).transpose()?);
            run(py, self.threads, &self.watch, || match weights {
                Some(weights) => resident.fit_weighted(targets, weights),
                None => resident.fit(targets),
            })?
        };
        results(py, fits)
    }

    #[getter]
    fn on_gpu(&self) -> bool {
        let (resident, same_process) = self.resident.get();
        same_process && resident.is_on_gpu()
    }
}
