//! The reference's own view of a part's usable rows: scaled by powers of two, and shifted exactly.

use std::{borrow::Cow, ops::Range};

use libm::{frexp, ldexp};

use crate::{
    base::{error::Result, parallel::reduce_in_order},
    numeric::{
        batch::{Batch, Part, Reader, TEXT_EPSILON, segments},
        linalg::double_double::DoubleDouble,
        moments::Counts,
    },
};

/// A group with more values than this, and several chunks, is read again for each pass, so that it may be of any size.
const MAX_CACHED_VALUES: usize = 1 << 20;

/// The columns are a column of ones if there is an intercept, the terms, then the targets.
pub(crate) struct ScaledRows<'a> {
    pub batch: &'a Batch<'a>,
    pub part: Part<'a>,
    ranges: Vec<Range<usize>>,
    /// A chunk for each range, or none.
    cached: Vec<RowChunk>,
    pub counts: Counts,
    /// Column `j` is the input over 2^`exponents[j]`, and the weights are over 4^`root_exponent`.
    pub exponents: Vec<i32>,
    pub root_exponent: i32,
    /// What [`Self::cell`] subtracts: about each column's mean if there is an intercept, else zero.
    pub shifts: Vec<f64>,
    /// How far rounding in the input may have moved each column: its ε times its weighted length.
    pub roundings: Vec<f64>,
}

/// The usable ones among some rows.
#[derive(Clone)]
pub(crate) struct RowChunk {
    pub index: usize,
    width: usize,
    /// Row after row.
    values: Vec<f64>,
    pub weights: Vec<f64>,
    /// Both are empty unless the batch has them, and are not scaled. The trials are the first target's.
    pub offsets: Vec<f64>,
    pub trials: Vec<f64>,
}

impl RowChunk {
    pub fn len(&self) -> usize {
        self.weights.len()
    }

    /// One value before its shift.
    #[inline]
    pub fn value(&self, row: usize, column: usize) -> f64 {
        self.values[row * self.width + column]
    }

    #[inline]
    pub fn trials(&self, row: usize) -> f64 {
        self.trials.get(row).copied().unwrap_or(1.0)
    }

    /// Each row's values and its weight.
    fn rows(&self) -> impl Iterator<Item = (&[f64], f64)> {
        self.values.chunks_exact(self.width).zip(self.weights.iter().copied())
    }

    fn scale(&mut self, exponents: &[i32], root_exponent: i32) {
        // 2^-exponent can overflow, so it is applied as two factors.
        let halves = |exponent: i32| [exponent / 2, exponent - exponent / 2].map(|half| ldexp(1.0, -half));
        let ([first, second], factors) =
            (halves(2 * root_exponent), exponents.iter().copied().map(halves).collect::<Vec<_>>());
        self.weights.iter_mut().for_each(|weight| *weight = *weight * first * second);
        for row in self.values.chunks_exact_mut(self.width) {
            row.iter_mut().zip(&factors).for_each(|(value, [first, second])| *value = *value * first * second);
        }
    }
}

/// The elementwise combination of two vectors.
pub(super) fn elementwise<T: Copy>(combine: impl Fn(T, T) -> T) -> impl Fn(Vec<T>, Vec<T>) -> Vec<T> {
    move |first, second| first.into_iter().zip(second).map(|(a, b)| combine(a, b)).collect()
}

impl<'a> ScaledRows<'a> {
    pub fn new(batch: &'a Batch<'a>, part: Part<'a>) -> Result<Self> {
        let (width, group_rows) = (batch.coefficients() + part.targets.len(), batch.rows_of(part.group));
        let targets = part.targets.iter().map(|&target| batch.targets.0.epsilon(target));
        let mut rows = Self {
            batch,
            part,
            ranges: segments(group_rows.clone(), 512.max(4 * batch.coefficients())).collect(),
            cached: Vec::new(),
            counts: Counts::default(),
            exponents: vec![0; width],
            root_exponent: 0,
            shifts: vec![0.0; width],
            roundings: batch
                .intercept
                .then_some(TEXT_EPSILON)
                .into_iter()
                .chain(batch.terms.epsilons())
                .chain(targets)
                .collect(),
        };
        if group_rows.len() * width <= MAX_CACHED_VALUES || rows.ranges.len() == 1 {
            rows.cached = (0..rows.ranges.len()).map(|index| rows.read(index)).collect();
        }
        rows.count()?;
        rows.scale()?;
        rows.shift()?;
        Ok(rows)
    }

    fn read(&self, index: usize) -> RowChunk {
        let (batch, targets, range) = (self.batch, self.part.targets, self.ranges[index].clone());
        let mut reader = Reader::new(batch, targets[0]..targets[targets.len() - 1] + 1);
        reader.load(range.clone());
        let terms = (0..batch.terms.width()).map(|term| reader.term(term, range.start));
        let columns: Vec<&[f64]> =
            terms.chain(targets.iter().map(|&target| reader.target(target, range.start))).collect();
        let width = self.shifts.len();
        let mut usable = Vec::new();
        reader.usable(targets[0], range.clone(), &mut usable);
        let kept: Vec<usize> = (0..range.len()).filter(|&row| usable[row]).collect();
        let weights = kept.iter().map(|&row| reader.weights(range.start).map_or(1.0, |weights| weights[row])).collect();
        let mut values = vec![1.0; kept.len() * width];
        // A few rows at a time, so that both sides stay in cache.
        for (kept, values) in kept.chunks(16).zip(values.chunks_mut(16 * width)) {
            for (at, column) in (usize::from(batch.intercept)..).zip(&columns) {
                kept.iter().zip(values.chunks_exact_mut(width)).for_each(|(&row, values)| values[at] = column[row]);
            }
        }
        let pick =
            |column: Option<&[f64]>| column.map_or(Vec::new(), |column| kept.iter().map(|&row| column[row]).collect());
        let (offsets, trials) = (pick(reader.offsets(range.start)), pick(reader.trials(targets[0], range.start)));
        RowChunk { index, width, values, weights, offsets, trials }
    }

    fn count(&mut self) -> Result<()> {
        let count = |chunk: &RowChunk| Counts {
            rows: chunk.len(),
            weight: chunk.weights.iter().sum(),
            log_weight: chunk.weights.iter().filter(|weight| **weight != 1.0).map(|weight| weight.ln()).sum(),
            negative_weight: chunk.weights.iter().any(|weight| *weight < 0.0),
        };
        self.counts = self.reduce(count, Counts::plus)?;
        Ok(())
    }

    fn scale(&mut self) -> Result<()> {
        let largest = |chunk: &RowChunk| {
            let mut largest = vec![0.0; chunk.width + 1];
            for (values, weight) in chunk.rows() {
                largest.iter_mut().zip(values).for_each(|(largest, value)| *largest = value.abs().max(*largest));
                largest[chunk.width] = weight.max(largest[chunk.width]);
            }
            largest
        };
        self.exponents =
            self.reduce(largest, elementwise(f64::max))?.into_iter().map(|largest| frexp(largest).1).collect();
        self.root_exponent = self.exponents.pop().unwrap_or_default() / 2;
        self.exponents[..usize::from(self.batch.intercept)].fill(0);
        self.cached.iter_mut().for_each(|chunk| chunk.scale(&self.exponents, self.root_exponent));
        Ok(())
    }

    fn shift(&mut self) -> Result<()> {
        // Measured from its first value, the mean of a constant column is exact.
        let Some(first) = self.chunks().find(|chunk| chunk.len() > 0).map(|chunk| chunk.values[..chunk.width].to_vec())
        else {
            return Ok(());
        };
        let sums = |chunk: &RowChunk| {
            let mut sums = vec![[0.0; 3]; chunk.width];
            for (values, weight) in chunk.rows() {
                for (([total, sum, square], value), first) in sums.iter_mut().zip(values).zip(&first) {
                    *total += weight;
                    *sum += weight * (value - first);
                    *square += weight * value * value;
                }
            }
            sums
        };
        let sums = self.reduce(sums, elementwise(|a: [f64; 3], b| [a[0] + b[0], a[1] + b[1], a[2] + b[2]]))?;
        for (column, [total, sum, square]) in sums.into_iter().enumerate() {
            self.roundings[column] *= square.sqrt();
            if self.batch.intercept && column > 0 {
                self.shifts[column] = first[column] + sum / total;
            }
        }
        Ok(())
    }

    fn chunk(&self, index: usize) -> Cow<'_, RowChunk> {
        self.cached.get(index).map(Cow::Borrowed).unwrap_or_else(|| {
            let mut chunk = self.read(index);
            chunk.scale(&self.exponents, self.root_exponent);
            Cow::Owned(chunk)
        })
    }

    pub fn chunks(&self) -> impl Iterator<Item = Cow<'_, RowChunk>> {
        (0..self.ranges.len()).map(|index| self.chunk(index))
    }

    /// One shifted value, without rounding.
    #[inline(always)]
    pub fn cell(&self, chunk: &RowChunk, row: usize, column: usize) -> DoubleDouble {
        DoubleDouble::sum(chunk.values[row * chunk.width + column], -self.shifts[column])
    }

    /// Writes a row's first shifted values.
    #[inline(always)]
    pub fn first_cells(&self, chunk: &RowChunk, row: usize, out: &mut [DoubleDouble]) {
        for ((out, &value), &shift) in out.iter_mut().zip(&chunk.values[row * chunk.width..]).zip(&self.shifts) {
            *out = DoubleDouble::sum(value, -shift);
        }
    }

    /// The first target as it is in the input.
    #[inline]
    pub fn target(&self, chunk: &RowChunk, row: usize) -> f64 {
        let column = self.batch.coefficients();
        ldexp(chunk.value(row, column), self.exponents[column])
    }

    /// A row's shifted values in `columns`.
    #[inline(always)]
    pub fn row(&self, chunk: &RowChunk, row: usize, columns: &[usize]) -> impl Iterator<Item = DoubleDouble> {
        columns.iter().map(move |&column| self.cell(chunk, row, column))
    }

    /// Whether to go on with one chunk's work, which takes seconds if the rows are wide. Work that
    /// stops short inside [`Self::reduce`] may return anything, since that then fails.
    #[inline]
    pub fn may_proceed(&self) -> bool {
        self.batch.progress.proceed().is_ok()
    }

    /// Maps the chunks and combines the results in a fixed tree, so that neither the length of a
    /// group nor the number of threads costs digits. Fails if the batch is cancelled.
    pub fn reduce<T: Send>(
        &self,
        map: impl Fn(&RowChunk) -> T + Sync,
        combine: impl Fn(T, T) -> T + Sync,
    ) -> Result<T> {
        let progress = &self.batch.progress;
        let map = |chunks: Range<usize>| progress.proceed().map(|()| map(&self.chunk(chunks.start)));
        let value = reduce_in_order(0..self.ranges.len(), 1, 1, &map, &|first, second| {
            progress.proceed()?;
            Ok(combine(first?, second?))
        });
        progress.proceed().and(value)
    }
}
