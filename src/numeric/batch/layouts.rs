//! The ways in which a caller's columns may lie in memory.

use std::{marker::PhantomData, ops::Range};

use super::{Ahead, Float, Source, transpose::Transposition};

pub(super) struct Slices<'a, T>(pub Vec<&'a [T]>);

impl<T: Float> Source for Slices<'_, T> {
    fn width(&self) -> usize {
        self.0.len()
    }

    fn rows(&self, column: usize) -> usize {
        self.0[column].len()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        widen(&self.0[columns], rows, out);
    }

    fn borrow(&self, column: usize, rows: Range<usize>) -> Option<&[f64]> {
        T::as_f64s(&self.0[column][rows])
    }

    fn epsilon(&self, _: usize) -> f64 {
        T::EPSILON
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

/// A copy of other columns.
pub(super) struct Owned {
    pub columns: Vec<Vec<f64>>,
    pub epsilons: Vec<f64>,
}

impl Source for Owned {
    fn width(&self) -> usize {
        self.columns.len()
    }

    fn rows(&self, column: usize) -> usize {
        self.columns[column].len()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        for (column, out) in self.columns[columns].iter().zip(out.chunks_exact_mut(rows.len())) {
            out.copy_from_slice(&column[rows.clone()]);
        }
    }

    fn borrow(&self, column: usize, rows: Range<usize>) -> Option<&[f64]> {
        Some(&self.columns[column][rows])
    }

    fn epsilon(&self, column: usize) -> f64 {
        self.epsilons[column]
    }
}

/// Columns of whole numbers that name something.
pub(super) struct Codes<'a>(pub Vec<&'a [u32]>);

impl Source for Codes<'_> {
    fn width(&self) -> usize {
        self.0.len()
    }

    fn rows(&self, column: usize) -> usize {
        self.0[column].len()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        widen(&self.0[columns], rows, out);
    }
}

fn widen<T: Copy + Into<f64>>(columns: &[&[T]], rows: Range<usize>, out: &mut [f64]) {
    for (column, out) in columns.iter().zip(out.chunks_exact_mut(rows.len())) {
        out.iter_mut().zip(&column[rows.clone()]).for_each(|(out, &value)| *out = value.into());
    }
}
