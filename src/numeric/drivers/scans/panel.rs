//! Whole columns of one group, aligned and padded for vector instructions.

use bytemuck::{Pod, Zeroable};

use crate::numeric::linalg::products::{ColumnView, SEGMENT};

/// Columns are padded with zeros to a multiple of this.
pub(super) const LINE: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f64; LINE]);

/// Padded columns of one length.
#[derive(Default)]
pub(super) struct ColumnPanel {
    lines: Vec<Line>,
    stride: usize,
}

impl ColumnPanel {
    pub fn new(rows: usize, columns: usize) -> Self {
        let stride = rows.div_ceil(LINE).max(1);
        Self { lines: bytemuck::zeroed_vec(stride * columns), stride }
    }

    /// Makes it zeros of another shape.
    pub fn reset(&mut self, rows: usize, columns: usize) {
        self.stride = rows.div_ceil(LINE).max(1);
        self.lines.clear();
        self.lines.resize(self.stride * columns, Line::zeroed());
    }

    /// The length of a column with its padding.
    pub fn height(&self) -> usize {
        self.stride * LINE
    }

    #[inline]
    pub fn column(&self, column: usize) -> &[f64] {
        bytemuck::cast_slice(&self.lines[column * self.stride..][..self.stride])
    }

    #[inline]
    pub fn column_mut(&mut self, column: usize) -> &mut [f64] {
        bytemuck::cast_slice_mut(&mut self.lines[column * self.stride..][..self.stride])
    }

    /// `count` columns from `first` on.
    #[inline]
    pub fn view(&self, first: usize, count: usize) -> ColumnView<'_> {
        ColumnView::contiguous(bytemuck::cast_slice(&self.lines[first * self.stride..]), self.height(), count)
    }

    /// All columns, one after another.
    pub fn values_mut(&mut self) -> &mut [f64] {
        bytemuck::cast_slice_mut(&mut self.lines)
    }
}

/// Replaces each value of a padded column with `change` of it and its partner, and returns the sum of their squares.
#[inline(always)]
pub(super) fn rewrite(values: &mut [f64], partners: &[f64], change: impl Fn(f64, f64) -> f64) -> f64 {
    let mut total = 0.0;
    for (values, partners) in values.chunks_mut(4 * SEGMENT).zip(partners.chunks(4 * SEGMENT)) {
        let mut sums = [0.0; LINE];
        for (line, partners) in values.as_chunks_mut::<LINE>().0.iter_mut().zip(partners.as_chunks::<LINE>().0) {
            let mut changed = [0.0; LINE];
            for lane in 0..LINE {
                changed[lane] = change(line[lane], partners[lane]);
                sums[lane] += changed[lane] * changed[lane];
            }
            *line = changed;
        }
        total += sums.iter().sum::<f64>();
    }
    total
}
