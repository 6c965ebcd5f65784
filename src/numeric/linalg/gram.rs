//! XᵀWX, Xᵀv and X·b for columns of any length. Long ones are shared between threads, whose number changes no bit.
//!
//! Once `progress` is cancelled the sums stop short, so the caller must ask it before using a result.

use std::ops::Range;

use nalgebra::DMatrix;

use super::products::{ColumnView, Entries, SEGMENT, add_combination, add_dot_products};
use crate::base::{
    parallel::{reduce_in_order, spread},
    progress::Progress,
    vectors::{add_multiple, vectorised},
};

/// The most rows that one thread takes at a time.
const TASK_ROWS: usize = 32 * SEGMENT;

/// The Gram matrix Xᵀ·diag(`weights`)·X, with both triangles. Weights may have either sign.
pub(crate) fn gram_matrix(columns: ColumnView<'_>, weights: Option<&[f64]>, progress: &Progress) -> DMatrix<f64> {
    let count = columns.count;
    let sums = sum_over_segments(columns.rows, count * count, progress, &|rows, sums, weighted| {
        let segment = columns.on_rows(rows.clone());
        let Some(weights) = weights else { return add_dot_products(segment, segment, Entries::UpperTriangle, sums) };
        weighted.resize(count * rows.len(), 0.0);
        vectorised(
            #[inline(always)]
            || {
                for (index, out) in weighted.chunks_exact_mut(rows.len()).enumerate() {
                    for ((out, value), weight) in out.iter_mut().zip(segment.column(index)).zip(&weights[rows.clone()])
                    {
                        *out = value * weight;
                    }
                }
            },
        );
        add_dot_products(ColumnView::contiguous(weighted, rows.len(), count), segment, Entries::UpperTriangle, sums);
    });
    let mut gram = DMatrix::from_vec(count, count, sums);
    gram.fill_lower_triangle_with_upper_triangle();
    gram
}

/// Xᵀ·`values`.
pub(crate) fn transpose_times(columns: ColumnView<'_>, values: &[f64], progress: &Progress) -> Vec<f64> {
    sum_over_segments(values.len(), columns.count, progress, &|rows, sums, _| {
        add_dot_products(columns.on_rows(rows.clone()), ColumnView::single(&values[rows]), Entries::All, sums);
    })
}

/// Writes X·`coefficients` to `out`.
pub(crate) fn write_combination(columns: ColumnView<'_>, coefficients: &[f64], out: &mut [f64]) {
    let write = |(task, out): (usize, &mut [f64])| {
        for (start, out) in (task * TASK_ROWS..).step_by(SEGMENT).zip(out.chunks_mut(SEGMENT)) {
            out.fill(0.0);
            add_combination(out, 1.0, columns.on_rows(start..start + out.len()), coefficients);
        }
    };
    if out.len() <= TASK_ROWS { write((0, out)) } else { spread(out.chunks_mut(TASK_ROWS).enumerate()).for_each(write) }
}

/// Adds one segment's contribution to the sums. The last argument is scratch space, which segments hand on.
type AddSegment<'a> = dyn Fn(Range<usize>, &mut [f64], &mut Vec<f64>) + Sync + 'a;

/// `length` sums over all the rows.
fn sum_over_segments(rows: usize, length: usize, progress: &Progress, add: &AddSegment<'_>) -> Vec<f64> {
    let sum = |rows: Range<usize>| {
        let (mut sums, mut scratch) = (vec![0.0; length], Vec::new());
        for start in rows.clone().step_by(SEGMENT).take_while(|_| progress.proceed().is_ok()) {
            add(start..rows.end.min(start + SEGMENT), &mut sums, &mut scratch);
        }
        sums
    };
    reduce_in_order(0..rows, TASK_ROWS, SEGMENT, &sum, &|mut first, second| {
        add_multiple(&mut first, 1.0, &second);
        first
    })
}
