//! Batches made of some columns, or of some ranges of rows, of another. Nothing is copied until it is read.

use std::{ops::Range, sync::Arc};

use super::{Batch, Columns, Effects, Instruments, Source};

impl<'a> Batch<'a> {
    /// The same batch with only these targets.
    pub(crate) fn select_targets(&self, targets: &'a [usize]) -> Self {
        if targets.iter().copied().eq(0..self.targets.width()) {
            return self.clone();
        }
        let select = |all: &Columns<'a>| Columns::new(Selected { all: all.clone(), columns: targets });
        Self { targets: select(&self.targets), trials: self.trials.as_ref().map(select), start: None, ..self.clone() }
    }

    /// A batch whose group `g` is the rows from `start(g)` of this one, as many as `offsets` gives it. The groups may
    /// overlap.
    pub(crate) fn restacked(
        &self,
        offsets: Arc<[usize]>,
        start: impl Fn(usize) -> usize + Copy + Send + Sync + 'a,
    ) -> Self {
        let stack = |all: &Columns<'a>| {
            let (all, epsilons) = (all.clone(), all.epsilons());
            let read = move |_, columns, rows, out: &mut [f64]| all.0.read(columns, rows, out);
            Columns::stacked(&offsets, start, epsilons, read)
        };
        Self {
            terms: stack(&self.terms),
            targets: stack(&self.targets),
            weights: self.weights.as_ref().map(stack),
            clusters: self.clusters.as_ref().map(stack),
            offset: self.offset.as_ref().map(stack),
            trials: self.trials.as_ref().map(stack),
            effects: self.effects.clone().map(|effects| Effects { codes: stack(&effects.codes), ..effects }),
            instruments: self
                .instruments
                .clone()
                .map(|instruments| Instruments { columns: stack(&instruments.columns), ..instruments }),
            offsets,
            ..self.clone()
        }
    }
}

impl<'a> Columns<'a> {
    /// Columns over the groups of [`Batch::restacked`], with a relative rounding for each. `read` is like
    /// [`Source::read`], for a group and some of the original rows.
    pub(crate) fn stacked(
        offsets: &Arc<[usize]>,
        start: impl Fn(usize) -> usize + Send + Sync + 'a,
        epsilons: Vec<f64>,
        read: impl Fn(usize, Range<usize>, Range<usize>, &mut [f64]) + Send + Sync + 'a,
    ) -> Self {
        Self::new(Stacked { offsets: Arc::clone(offsets), start: Box::new(start), epsilons, read: Box::new(read) })
    }
}

/// Some columns of another source.
struct Selected<'a> {
    all: Columns<'a>,
    columns: &'a [usize],
}

impl Source for Selected<'_> {
    fn width(&self) -> usize {
        self.columns.len()
    }

    fn rows(&self, column: usize) -> usize {
        self.all.0.rows(self.columns[column])
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, mut out: &mut [f64]) {
        for run in self.columns[columns].chunk_by(|a, b| a + 1 == *b) {
            let (front, rest) = out.split_at_mut(run.len() * rows.len());
            self.all.0.read(run[0]..run[0] + run.len(), rows.clone(), front);
            out = rest;
        }
    }

    fn borrow(&self, column: usize, rows: Range<usize>) -> Option<&[f64]> {
        self.all.0.borrow(self.columns[column], rows)
    }

    fn epsilon(&self, column: usize) -> f64 {
        self.all.0.epsilon(self.columns[column])
    }
}

type ReadGroup<'a> = dyn Fn(usize, Range<usize>, Range<usize>, &mut [f64]) + Send + Sync + 'a;

/// Ranges of another source's rows, one after another.
struct Stacked<'a> {
    offsets: Arc<[usize]>,
    start: Box<dyn Fn(usize) -> usize + Send + Sync + 'a>,
    epsilons: Vec<f64>,
    read: Box<ReadGroup<'a>>,
}

impl Source for Stacked<'_> {
    fn width(&self) -> usize {
        self.epsilons.len()
    }

    fn rows(&self, _: usize) -> usize {
        self.offsets[self.offsets.len() - 1]
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        let (offsets, mut buffer, mut next) = (&self.offsets, Vec::new(), rows.start);
        while next < rows.end {
            let group = offsets.partition_point(|&offset| offset <= next) - 1;
            let (first, length) =
                ((self.start)(group) + (next - offsets[group]), rows.end.min(offsets[group + 1]) - next);
            if length == rows.len() {
                return (self.read)(group, columns, first..first + length, out);
            }
            buffer.resize(columns.len() * length, 0.0);
            (self.read)(group, columns.clone(), first..first + length, &mut buffer);
            for (values, out) in buffer.chunks_exact(length).zip(out.chunks_exact_mut(rows.len())) {
                out[next - rows.start..][..length].copy_from_slice(values);
            }
            next += length;
        }
    }

    fn epsilon(&self, column: usize) -> f64 {
        self.epsilons[column]
    }
}
