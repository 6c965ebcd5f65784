//! The rows of a part, laid out one after another so that they can be summed one at a time.

use std::ops::Range;

use crate::numeric::{
    batch::{Batch, Reader, segments},
    moments::{Moments, Row},
};

/// Each row has its weight, zero if it is not usable, then the terms, then the other columns.
#[derive(Default)]
pub(super) struct WindowRows {
    pub span: Range<usize>,
    pub terms: usize,
    /// The columns beside the weight.
    pub width: usize,
    pub values: Vec<f64>,
    /// If there are any, each stands in for a row, and `span` numbers them from zero.
    pub blocks: Vec<Moments>,
}

impl WindowRows {
    /// Copies `span` of the terms and of `targets`, which miss the same rows.
    pub fn load(&mut self, batch: &Batch<'_>, targets: &[usize], span: Range<usize>) {
        let (terms, width) = (batch.terms.width(), batch.terms.width() + targets.len());
        let (mut reader, mut usable) = (Reader::new(batch, targets[0]..targets[targets.len() - 1] + 1), Vec::new());
        self.values.resize(span.len() * (1 + width), 0.0);
        for (segment, out) in segments(span.clone(), 512).zip(self.values.chunks_mut(512 * (1 + width))) {
            reader.load(segment.clone());
            reader.usable(targets[0], segment.clone(), &mut usable);
            let weights = reader.weights(segment.start);
            for (at, out) in out.chunks_exact_mut(1 + width).enumerate() {
                out[0] = if usable[at] { weights.map_or(1.0, |weights| weights[at]) } else { 0.0 };
            }
            let columns = (0..terms).map(|term| reader.term(term, segment.start));
            let columns = columns.chain(targets.iter().map(|&target| reader.target(target, segment.start)));
            for (index, column) in columns.enumerate() {
                out.chunks_exact_mut(1 + width).zip(column).for_each(|(out, &value)| out[1 + index] = value);
            }
        }
        (self.span, self.terms, self.width) = (span, terms, width);
    }

    #[inline]
    pub fn get(&self, row: usize) -> Row<'_> {
        let values = &self.values[(row - self.span.start) * (1 + self.width)..][..=self.width];
        Row { weight: values[0], decay: 0.0, values: &values[1..] }
    }
}
