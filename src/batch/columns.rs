//! Columns of numbers, wherever and however their owner keeps them.

use std::{fmt, ops::Range, sync::Arc};

use nalgebra::{Dim, IsContiguous, Matrix, RawStorage};

use crate::error::{Result, refuse};

/// The least relative rounding assumed of any column: spreadsheets write 15 digits.
pub(crate) const TEXT_EPSILON: f64 = 5e-15;

/// Supplies columns a few rows at a time, so that nothing has to build a whole design matrix.
pub(crate) trait Source: Send + Sync {
    fn width(&self) -> usize;

    fn rows(&self, column: usize) -> usize;

    /// Writes `rows` of each of `columns` to `out`, one column after another. Missing is NaN.
    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]);

    /// The same values without a copy, where they already lie side by side as f64.
    fn borrow(&self, _column: usize, _rows: Range<usize>) -> Option<&[f64]> {
        None
    }

    /// The relative rounding of the column's values, which decides rank and perfect fits.
    fn epsilon(&self, _column: usize) -> f64 {
        TEXT_EPSILON
    }
}

/// A float type that [`Columns`] can read: `f64` or `f32`.
pub trait Float: Copy + Into<f64> + Send + Sync {
    #[doc(hidden)]
    const EPSILON: f64;

    #[doc(hidden)]
    fn as_f64s(values: &[Self]) -> Option<&[f64]>;
}

impl Float for f64 {
    const EPSILON: f64 = TEXT_EPSILON;

    fn as_f64s(values: &[f64]) -> Option<&[f64]> {
        Some(values)
    }
}

impl Float for f32 {
    const EPSILON: f64 = f32::EPSILON as f64;

    fn as_f64s(_: &[f32]) -> Option<&[f64]> {
        None
    }
}

/// Borrowed columns of `f64` or `f32`.
///
/// They convert from a slice or `Vec` (one column), from an array or `Vec` of those (several), and
/// from a nalgebra matrix. [`Columns::row_major`] reads a C or NumPy layout.
#[derive(Clone)]
pub struct Columns<'a>(pub(crate) Arc<dyn Source + 'a>);

impl<'a> Columns<'a> {
    pub(crate) fn new(source: impl Source + 'a) -> Self {
        Self(Arc::new(source))
    }

    /// No columns: the terms of a model that has only an intercept.
    pub fn none() -> Self {
        Self::new(Slices::<f64>(Vec::new()))
    }

    /// Columns stored row after row, `width` values to a row.
    pub fn row_major<T: Float>(values: &'a [T], width: usize) -> Result<Self> {
        if width == 0 || !values.len().is_multiple_of(width) {
            refuse!("{} values do not make rows of {width}", values.len());
        }
        Ok(match width {
            1 => values.into(),
            _ => Self::new(RowMajor { values, width }),
        })
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.0.width()
    }

    pub(crate) fn epsilons(&self) -> Vec<f64> {
        (0..self.width()).map(|column| self.0.epsilon(column)).collect()
    }
}

impl fmt::Debug for Columns<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Columns({})", self.width())
    }
}

impl<'a, T: Float> From<Vec<&'a [T]>> for Columns<'a> {
    fn from(columns: Vec<&'a [T]>) -> Self {
        Self::new(Slices(columns))
    }
}

impl<'a, T: Float> From<&'a [T]> for Columns<'a> {
    fn from(column: &'a [T]) -> Self {
        vec![column].into()
    }
}

impl<'a, T: Float> From<&'a Vec<T>> for Columns<'a> {
    fn from(column: &'a Vec<T>) -> Self {
        column.as_slice().into()
    }
}

impl<'a, T: Float, const ROWS: usize> From<&'a [T; ROWS]> for Columns<'a> {
    fn from(column: &'a [T; ROWS]) -> Self {
        column.as_slice().into()
    }
}

impl<'a, T: Float, const WIDTH: usize> From<[&'a [T]; WIDTH]> for Columns<'a> {
    fn from(columns: [&'a [T]; WIDTH]) -> Self {
        columns.to_vec().into()
    }
}

impl<'a, T: Float, const WIDTH: usize> From<[&'a Vec<T>; WIDTH]> for Columns<'a> {
    fn from(columns: [&'a Vec<T>; WIDTH]) -> Self {
        columns.map(Vec::as_slice).into()
    }
}

impl<'a, T: Float, R: Dim, C: Dim, S> From<&'a Matrix<T, R, C, S>> for Columns<'a>
where
    S: RawStorage<T, R, C> + IsContiguous,
{
    fn from(matrix: &'a Matrix<T, R, C, S>) -> Self {
        let (rows, width) = matrix.shape();
        let columns = (0..width).map(|column| &matrix.as_slice()[column * rows..][..rows]);
        columns.collect::<Vec<_>>().into()
    }
}

struct Slices<'a, T>(Vec<&'a [T]>);

impl<T: Float> Source for Slices<'_, T> {
    fn width(&self) -> usize {
        self.0.len()
    }

    fn rows(&self, column: usize) -> usize {
        self.0[column].len()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        for (column, out) in self.0[columns].iter().zip(out.chunks_exact_mut(rows.len())) {
            for (out, &value) in out.iter_mut().zip(&column[rows.clone()]) {
                *out = value.into();
            }
        }
    }

    fn borrow(&self, column: usize, rows: Range<usize>) -> Option<&[f64]> {
        T::as_f64s(&self.0[column][rows])
    }

    fn epsilon(&self, _: usize) -> f64 {
        T::EPSILON
    }
}

struct RowMajor<'a, T> {
    values: &'a [T],
    width: usize,
}

impl<T: Float> Source for RowMajor<'_, T> {
    fn width(&self) -> usize {
        self.width
    }

    fn rows(&self, _: usize) -> usize {
        self.values.len() / self.width
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        // Eight rows at a time fill one cache line of each output column.
        const STEP: usize = 8;
        let (width, length) = (self.width, rows.len());
        let bands = self.values[rows.start * width..rows.end * width].chunks_exact(STEP * width);
        let rest = bands.remainder().chunks_exact(width);
        for (band, at) in bands.zip((0..).step_by(STEP)) {
            let lines: [&[T]; STEP] = std::array::from_fn(|row| &band[row * width + columns.start..][..columns.len()]);
            for column in 0..columns.len() {
                let values: [f64; STEP] = std::array::from_fn(|row| lines[row][column].into());
                out[column * length + at..][..STEP].copy_from_slice(&values);
            }
        }
        for (line, at) in rest.zip(length - length % STEP..) {
            for (column, &value) in line[columns.clone()].iter().enumerate() {
                out[column * length + at] = value.into();
            }
        }
    }

    fn epsilon(&self, _: usize) -> f64 {
        T::EPSILON
    }
}
