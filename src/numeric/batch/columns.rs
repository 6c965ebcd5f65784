//! Columns of numbers, wherever and however their owner keeps them.

use std::{fmt, ops::Range, sync::Arc};

use nalgebra::{Dim, IsContiguous, Matrix, RawStorage};

use super::layouts::{RowMajor, Slices, Stored, Strided};
use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
    },
    numeric::linalg::prefetch::Ahead,
};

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

    /// All values without a copy, where they already lie row after row as f64.
    fn borrow_rows(&self) -> Option<&[f64]> {
        None
    }

    /// Tells `ahead` where some rows lie that will be read soon, if that is known.
    fn expect<'a>(&'a self, columns: Range<usize>, rows: Range<usize>, ahead: &mut Ahead<'a>) {
        columns
            .filter_map(|column| self.borrow(column, rows.clone()))
            .for_each(|values| ahead.push(bytemuck::cast_slice(values)));
    }

    /// The relative rounding of the column's values, which decides rank and perfect fits.
    fn epsilon(&self, _column: usize) -> f64 {
        TEXT_EPSILON
    }
}

/// A float type that [`Columns`] can read: `f64` or `f32`.
pub trait Float: Stored {}

impl Float for f64 {}
impl Float for f32 {}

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
        Self::new(Slices::<&[f64]>::new(Vec::new()))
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

    /// An array of `shape` groups, rows and columns, as NumPy describes one: the first element is
    /// `values[origin]`, and `strides` count elements. The groups' rows follow one another.
    pub fn strided<T: Float>(values: &'a [T], origin: usize, shape: [usize; 3], strides: [isize; 3]) -> Result<Self> {
        length_of(shape)?;
        if !lies_within(values.len(), origin, &[0, 1, 2].map(|axis| (shape[axis], strides[axis]))) {
            refuse!(
                "an array of the shape {shape:?} and the strides {strides:?} does not lie within {} values",
                values.len()
            );
        }
        // SAFETY: every element was just found to lie in `values`, which is borrowed for as long.
        unsafe { Self::from_raw_parts(values.as_ptr().wrapping_add(origin), shape, strides) }
    }

    /// Like [`Self::strided`], from the address of the first element. Only the elements are read, so
    /// others may write to the gaps between them.
    ///
    /// # Safety
    /// Every element must be an aligned `T` within one allocation, which stays alive for `'a`, and no
    /// element may be written to in that time.
    pub unsafe fn from_raw_parts<T: Float>(first: *const T, shape: [usize; 3], strides: [isize; 3]) -> Result<Self> {
        let (length, packed) = (length_of(shape)?, [shape[1].saturating_mul(shape[2]), shape[2], 1]);
        if length > 0 && (0..3).all(|axis| shape[axis] == 1 || strides[axis] == packed[axis] as isize) {
            // SAFETY: the elements leave no gaps, so the caller vouches for the whole slice.
            return Self::row_major(unsafe { std::slice::from_raw_parts(first, length) }, shape[2]);
        }
        // SAFETY: the caller vouches for the same.
        Ok(Self::new(unsafe { Strided::new(first, shape, strides) }))
    }

    /// A copy that borrows nothing, for a design that must outlive its source.
    pub fn copied(&self) -> Result<Columns<'static>> {
        const STEP: usize = 1024;
        let rows = if self.width() == 0 { 0 } else { self.0.rows(0) };
        super::check_rows("copied", self, rows)?;
        let mut columns: Vec<Vec<f64>> = (0..self.width()).map(|_| vec![0.0; rows]).collect();
        let mut chunks: Vec<_> = columns.iter_mut().map(|column| column.chunks_mut(STEP)).collect();
        let steps: Vec<Vec<&mut [f64]>> =
            (0..rows.div_ceil(STEP)).map(|_| chunks.iter_mut().flat_map(Iterator::next).collect()).collect();
        spread(steps.into_iter().enumerate()).map_with(Vec::new, |scratch, (step, outs)| {
            let length = outs[0].len();
            scratch.resize(outs.len() * length, 0.0);
            self.0.read(0..outs.len(), step * STEP..step * STEP + length, scratch);
            outs.into_iter().zip(scratch.chunks_exact(length)).for_each(|(out, values)| out.copy_from_slice(values));
        });
        Ok(Columns::new(Slices::new(columns).rounded_to(self.epsilons())))
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.0.width()
    }

    pub(crate) fn epsilons(&self) -> Vec<f64> {
        (0..self.width()).map(|column| self.0.epsilon(column)).collect()
    }
}

/// Whether every element of an array is among so many values. The first is at `origin`, and each axis has a length
/// and a stride.
pub(crate) fn lies_within(values: usize, origin: usize, axes: &[(usize, isize)]) -> bool {
    let extent = |&(length, stride): &(usize, isize)| (length as i128 - 1) * stride as i128;
    let end = |pick: fn(i128, i128) -> i128| {
        axes.iter().fold(origin as i128, |end, axis| end.saturating_add(pick(extent(axis), 0)))
    };
    let count = axes.iter().try_fold(1_usize, |count, axis| count.checked_mul(axis.0));
    count.is_some_and(|count| count == 0 || (end(i128::min) >= 0 && end(i128::max) < values as i128))
}

fn length_of(shape: [usize; 3]) -> Result<usize> {
    let Some(length) = shape.into_iter().try_fold(1, usize::checked_mul) else {
        refuse!("the shape {shape:?} is too large")
    };
    Ok(length)
}

impl fmt::Debug for Columns<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Columns({})", self.width())
    }
}

impl<'a, T: Float> From<Vec<&'a [T]>> for Columns<'a> {
    fn from(columns: Vec<&'a [T]>) -> Self {
        Self::new(Slices::new(columns))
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
