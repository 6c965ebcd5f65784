//! NumPy arrays of groups, rows and columns.

use manyfit::{Batch, Columns, Fits, Float, Inference, Resident, Status};
use numpy::{
    Element, IntoPyArray, PyArray1, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray3, PyUntypedArrayMethods,
};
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

type Floats<'py> = Bound<'py, PyArray1<f64>>;

/// Each fit's status code, its rows and the degrees of freedom of its tests.
type Figures<'py> = (Bound<'py, PyArray1<u8>>, Bound<'py, PyArray1<i64>>, Floats<'py>);

/// Estimates, standard errors and, if they are wanted, figures: each by group and then by target.
type Results<'py> = (Floats<'py>, Floats<'py>, Option<Figures<'py>>);

fn results(py: Python<'_>, fits: Fits, full: bool) -> PyResult<Results<'_>> {
    runtime::warn(py, fits.warning())?;
    let figures = full.then(|| {
        let all = fits.iter().map(|fit| (fit.status() as u8, fit.n() as i64, fit.freedom()));
        let (statuses, rows, freedom): (Vec<_>, Vec<_>, Vec<_>) = all.collect();
        (statuses.into_pyarray(py), rows.into_pyarray(py), freedom.into_pyarray(py))
    });
    let (estimates, std_errors) = fits.into_columns();
    Ok((estimates.into_pyarray(py), std_errors.into_pyarray(py), figures))
}

/// P-values, and the lower and upper ends of intervals.
#[pyfunction]
pub fn inference<'py>(
    py: Python<'py>,
    columns: [PyReadonlyArray1<'py, f64>; 3],
    level: f64,
) -> PyResult<[Floats<'py>; 3]> {
    let (estimates, std_errors, freedom) = (columns[0].as_slice()?, columns[1].as_slice()?, columns[2].as_slice()?);
    let found = py.detach(|| Inference::of_columns(estimates, std_errors, freedom, level)).map_err(exception)?;
    Ok([found.p_values, found.conf_low, found.conf_high].map(|column| column.into_pyarray(py)))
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
    full: bool,
    options: &str,
    threads: usize,
) -> PyResult<Results<'py>> {
    let options = runtime::options(options)?;
    let (solver, spec) = (runtime::solver(py, &options)?, options.spec_for_slices().map_err(exception)?);
    let batch = complete(terms.batch(terms.columns()?).map_err(exception)?, &targets, weights.as_ref())?
        .watched(&options.progress);
    results(py, run(py, threads, &Watch::new(&options.progress), || solver.fit_with(&batch, &spec))?, full)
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

    fn lstsq<'py>(
        &self,
        py: Python<'py>,
        targets: Array<'py>,
        weights: Option<Array<'py>>,
        full: bool,
    ) -> PyResult<Results<'py>> {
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
        results(py, fits, full)
    }

    #[getter]
    fn on_gpu(&self) -> bool {
        let (resident, same_process) = self.resident.get();
        same_process && resident.is_on_gpu()
    }
}
