//! Batches made of some columns, or of some ranges of rows, of another. Nothing is copied until it is read.

use std::{ops::Range, sync::Arc};

use super::{Batch, Columns, Effects, Instruments, RandomTerm, Source, TEXT_EPSILON};

impl<'a> Batch<'a> {
    /// The same batch with only these targets.
    pub(crate) fn select_targets(&self, targets: &'a [usize]) -> Self {
        if targets.iter().copied().eq(0..self.targets.width()) {
            return self.clone();
        }
        let select = |all: &Columns<'a>| Columns::new(Selected { all: all.clone(), columns: targets });
        let [trials, target_weights] = [&self.trials, &self.target_weights].map(|all| all.as_ref().map(select));
        Self { targets: select(&self.targets), trials, target_weights, start: None, ..self.clone() }
    }

    /// A batch with one target, and a group for each of `count` fits of this one, whose group and target `fit` gives.
    /// Each keeps at most `max_rows` of its first rows. The target's own weights become those of the rows.
    pub(crate) fn with_fits_as_groups(
        &self,
        count: usize,
        fit: impl Fn(usize) -> [usize; 2] + Copy + Send + Sync + 'a,
        max_rows: usize,
    ) -> Batch<'_> {
        let ends = (0..count).scan(0, |end, index| {
            *end += self.rows_of(fit(index)[0]).len().min(max_rows);
            Some(*end)
        });
        let start = move |index| self.offsets[fit(index)[0]];
        let whole: &Batch<'_> = self;
        let stacked = whole.restacked([0].into_iter().chain(ends).collect(), start);
        let own_column = |all: &Columns<'a>| {
            let (all, epsilon) = (all.clone(), all.epsilons().into_iter().fold(TEXT_EPSILON, f64::max));
            let read = move |index, _, rows, out: &mut [f64]| all.0.read(fit(index)[1]..fit(index)[1] + 1, rows, out);
            Columns::stacked(&stacked.offsets, start, vec![epsilon], read)
        };
        let weights = match (self.target_weights.as_ref().map(own_column), stacked.weights.clone()) {
            (Some(own), Some(of_rows)) => Some(Columns::new(WeightProduct([own, of_rows]))),
            (own, of_rows) => own.or(of_rows),
        };
        let (targets, trials) = (own_column(&self.targets), self.trials.as_ref().map(own_column));
        Batch { targets, trials, weights, target_weights: None, start: None, ..stacked }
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
            start_columns: self.start_columns.as_ref().map(stack),
            target_weights: self.target_weights.as_ref().map(stack),
            effects: self.effects.clone().map(|effects| Effects { codes: stack(&effects.codes), ..effects }),
            instruments: self
                .instruments
                .clone()
                .map(|instruments| Instruments { columns: stack(&instruments.columns), ..instruments }),
            random: Vec::from_iter(self.random.iter().map(|term| RandomTerm {
                codes: stack(&term.codes),
                slopes: stack(&term.slopes),
                ..*term
            })),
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

/// The product of two columns of weights. It is negative if either is.
struct WeightProduct<'a>([Columns<'a>; 2]);

impl Source for WeightProduct<'_> {
    fn width(&self) -> usize {
        1
    }

    fn rows(&self, _: usize) -> usize {
        self.0[0].0.rows(0)
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        let mut factors = vec![0.0; out.len()];
        self.0[0].0.read(columns.clone(), rows.clone(), out);
        self.0[1].0.read(columns, rows, &mut factors);
        out.iter_mut().zip(factors).for_each(|(out, factor)| *out = (*out * factor).copysign(out.min(factor)));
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
