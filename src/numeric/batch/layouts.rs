//! The ways in which a caller's columns may lie in memory.

use std::{
    marker::PhantomData,
    ops::{Deref, Range},
};

use super::{Float, Source, TEXT_EPSILON, transpose::Transposition};
use crate::numeric::linalg::prefetch::Ahead;

/// A type in which a caller's columns may be stored.
pub trait Stored: bytemuck::Pod + Into<f64> + Send + Sync {
    /// The relative rounding of its values.
    const EPSILON: f64 = TEXT_EPSILON;

    /// The same values, if they are f64 already.
    fn as_f64s(_: &[Self]) -> Option<&[f64]> {
        None
    }
}

impl Stored for f64 {
    fn as_f64s(values: &[f64]) -> Option<&[f64]> {
        Some(values)
    }
}

impl Stored for f32 {
    const EPSILON: f64 = f32::EPSILON as f64;
}

/// Codes of clusters or levels.
impl Stored for u32 {}

/// Columns that each lie in one piece, borrowed or owned.
pub(crate) struct Slices<Column> {
    columns: Vec<Column>,
    /// Each one's relative rounding; empty where that is their type's.
    epsilons: Vec<f64>,
}

impl<Column> Slices<Column> {
    pub fn new(columns: Vec<Column>) -> Self {
        Self { columns, epsilons: Vec::new() }
    }

    pub fn rounded_to(self, epsilons: Vec<f64>) -> Self {
        Self { epsilons, ..self }
    }
}

impl<T: Stored, Column: Deref<Target = [T]> + Send + Sync> Source for Slices<Column> {
    fn width(&self) -> usize {
        self.columns.len()
    }

    fn rows(&self, column: usize) -> usize {
        self.columns[column].len()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        for (column, out) in self.columns[columns].iter().zip(out.chunks_exact_mut(rows.len())) {
            out.iter_mut().zip(&column[rows.clone()]).for_each(|(out, &value)| *out = value.into());
        }
    }

    fn borrow(&self, column: usize, rows: Range<usize>) -> Option<&[f64]> {
        T::as_f64s(&self.columns[column][rows])
    }

    fn epsilon(&self, column: usize) -> f64 {
        self.epsilons.get(column).copied().unwrap_or(T::EPSILON)
    }
}

pub(super) struct RowMajor<'a, T> {
    pub values: &'a [T],
    pub width: usize,
}

impl<T: Float> Source for RowMajor<'_, T> {
    fn width(&self) -> usize {
        self.width
    }

    fn rows(&self, _: usize) -> usize {
        self.values.len() / self.width
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        Transposition { values: self.values, width: self.width, columns, rows, out }.run();
    }

    fn borrow_rows(&self) -> Option<&[f64]> {
        T::as_f64s(self.values)
    }

    fn expect<'b>(&'b self, columns: Range<usize>, rows: Range<usize>, ahead: &mut Ahead<'b>) {
        if columns.len() == self.width {
            ahead.push(bytemuck::cast_slice(&self.values[rows.start * self.width..rows.end * self.width]));
        }
    }

    fn epsilon(&self, _: usize) -> f64 {
        T::EPSILON
    }
}

/// An array of groups, rows and columns with any strides. It holds no slice, since that would also
/// claim the gaps between the elements.
pub(super) struct Strided<'a, T> {
    first: *const T,
    shape: [usize; 3],
    strides: [isize; 3],
    elements: PhantomData<&'a T>,
}

// SAFETY: it only reads its elements, as a shared reference to each would.
unsafe impl<T: Sync> Send for Strided<'_, T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Strided<'_, T> {}

impl<T> Strided<'_, T> {
    /// # Safety
    /// As for [`Columns::from_raw_parts`](super::Columns::from_raw_parts).
    pub unsafe fn new(first: *const T, shape: [usize; 3], strides: [isize; 3]) -> Self {
        Self { first, shape, strides, elements: PhantomData }
    }
}

impl<T: Float> Source for Strided<'_, T> {
    fn width(&self) -> usize {
        self.shape[2]
    }

    fn rows(&self, _: usize) -> usize {
        self.shape[0] * self.shape[1]
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        let (length, [group_stride, row_stride, column_stride]) = (self.shape[1], self.strides);
        assert!(columns.end <= self.width() && rows.end <= self.rows(0), "reading outside an array");
        let mut row = rows.start;
        while row < rows.end {
            let run = (length - row % length).min(rows.end - row);
            let start = (row / length) as isize * group_stride + (row % length) as isize * row_stride;
            for (column, out) in columns.clone().zip(out.chunks_exact_mut(rows.len())) {
                let (start, out) = (start + column as isize * column_stride, &mut out[row - rows.start..][..run]);
                // SAFETY: the group, the row and the column are within the shape, so this is an element.
                let element = |offset: isize| unsafe { self.first.offset(start + offset).read() }.into();
                if row_stride == 1 {
                    out.iter_mut().zip(0..).for_each(|(out, step)| *out = element(step));
                } else {
                    out.iter_mut().zip(0..).for_each(|(out, step)| *out = element(step * row_stride));
                }
            }
            row += run;
        }
    }

    fn epsilon(&self, _: usize) -> f64 {
        T::EPSILON
    }
}
