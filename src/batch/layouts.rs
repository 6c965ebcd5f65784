//! The ways in which a caller's columns may lie in memory.

use std::ops::Range;

use super::{Float, Source};

pub(super) struct Slices<'a, T>(pub Vec<&'a [T]>);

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

/// An array of groups, rows and columns with any strides.
pub(super) struct Strided<'a, T> {
    pub values: &'a [T],
    pub origin: usize,
    pub shape: [usize; 3],
    pub strides: [isize; 3],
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
        let mut row = rows.start;
        while row < rows.end {
            let run = (length - row % length).min(rows.end - row);
            let start =
                self.origin as isize + (row / length) as isize * group_stride + (row % length) as isize * row_stride;
            for (column, out) in columns.clone().zip(out.chunks_exact_mut(rows.len())) {
                let (start, out) = (start + column as isize * column_stride, &mut out[row - rows.start..][..run]);
                if row_stride == 1 {
                    out.iter_mut().zip(&self.values[start as usize..]).for_each(|(out, &value)| *out = value.into());
                } else {
                    out.iter_mut()
                        .zip(0..)
                        .for_each(|(out, step)| *out = self.values[(start + step * row_stride) as usize].into());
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
