//! The distribution of one term's or hypothesis's estimates over many fits, and the counts of its significant tests.

use super::{
    EstimateRow, Histogram, ListedRow, PValueKind,
    keep::{Reservoir, TopK},
};

/// Up to so many rows are listed one by one. More get charts.
pub(crate) const FEW: usize = 20;

/// The tests that have one kind of p-value.
#[derive(Clone, Copy, Default)]
pub(crate) struct TestCounts {
    pub tests: usize,
    pub passed: usize,
    /// The numbers of significant tests with a negative and with a positive estimate.
    pub signs: [usize; 2],
}

/// A point of a volcano plot.
#[derive(Clone, Copy)]
pub(crate) struct Dot {
    pub estimate: f64,
    pub p_values: [f64; 4],
}

#[derive(Default)]
pub(crate) struct TopicStatistics {
    pub rows: usize,
    pub estimates: Histogram,
    pub zeros: usize,
    pub lowest: TopK<f64, ListedRow, 5>,
    pub highest: TopK<f64, ListedRow, 5>,
    /// Some fits at random.
    pub typical: TopK<u64, ListedRow, 6>,
    pub hits: TopK<[f64; 5], ListedRow, 25>,
    /// By [`PValueKind`].
    pub outcomes: [TestCounts; 4],
    /// A histogram of the unadjusted p-values, in equal bins from zero to the largest that is listed.
    pub p_values: [usize; 20],
    /// One sample for each order of magnitude of the p-value, so that only the many points near 1 are thinned.
    pub volcano: Vec<Reservoir<Dot, 400>>,
    pub pooled: Histogram,
    /// Errors, estimates and pooled estimates.
    pub shrunk: Reservoir<[f64; 3], 150>,
}

impl TopicStatistics {
    /// A test passes with a p-value up to `alpha`, and none is over `most`.
    #[inline]
    pub fn add(&mut self, figures: &EstimateRow, row: usize, [alpha, most]: [f64; 2]) {
        let (&EstimateRow { fit, estimate, p_values, pooled, .. }, listed) =
            (figures, || ListedRow::new(*figures, row));
        self.rows += 1;
        if estimate.is_finite() {
            self.estimates.push(estimate);
            self.zeros += usize::from(estimate == 0.0);
            self.lowest.offer(estimate, fit, listed);
            self.highest.offer(-estimate, fit, listed);
        }
        self.typical.offer(fit, fit, listed);
        if pooled.is_finite() {
            self.pooled.push(pooled);
            self.shrunk.push([figures.std_error, estimate, pooled]);
        }
        let plain = p_values[PValueKind::Plain as usize];
        if plain.is_nan() {
            return;
        }
        for (outcome, p) in self.outcomes.iter_mut().zip(p_values) {
            outcome.tests += usize::from(!p.is_nan());
            outcome.passed += usize::from(p <= alpha);
            outcome.signs[0] += usize::from(p <= alpha && estimate < 0.0);
            outcome.signs[1] += usize::from(p <= alpha && estimate > 0.0);
        }
        self.hits.offer(figures.significance(), fit, listed);
        let bins = self.p_values.len();
        self.p_values[((plain / most * bins as f64) as usize).min(bins - 1)] += 1;
        let halvings = 1023_usize.saturating_sub((plain.abs().to_bits() >> 52) as usize);
        let layer = if halvings < 32 { halvings / 2 } else { 11 + halvings.isqrt() };
        self.volcano.resize_with(self.volcano.len().max(layer + 1), Default::default);
        self.volcano[layer].push(Dot { estimate, p_values });
    }

    pub fn listed(&mut self) -> impl Iterator<Item = &mut ListedRow> {
        let extremes = self.lowest.iter_mut().chain(self.highest.iter_mut());
        extremes.chain(self.typical.iter_mut()).chain(self.hits.iter_mut())
    }

    /// The kinds of p-value that it has, each with its outcome. The first decides.
    pub fn tests(&self) -> impl Iterator<Item = (PValueKind, TestCounts)> {
        PValueKind::ALL.into_iter().zip(self.outcomes).filter(|(_, outcome)| outcome.tests > 0)
    }
}
