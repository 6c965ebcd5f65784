//! CR2: clustered errors without bias under independent errors of one variance (Bell and McCaffrey 2002). Fixed effects
//! are as in Pustejovsky and Tipton (2018).
//!
//! Each cluster's residuals are multiplied by (I − Hgg)^(−1/2), where Hgg = Zg·Zgᵀ is its block of the hat matrix. Since
//! Zgᵀ·f(Zg·Zgᵀ) = f(Bg)·Zgᵀ with Bg = ZgᵀZg, it is enough to multiply its sum of scores by (I − Bg)^(−1/2). So no matrix
//! grows with a cluster's rows.

use nalgebra::DMatrix;

use super::Scores;
use crate::{
    base::vectors::{add_multiple, dot, vectorised},
    numeric::{batch::Clustering, fits::Satterthwaite, linalg::tolerances::ROUNDOFF},
};

/// A fit has no CR2 errors if its clusters' matrices, or the dummies of its effects that cross them, have more values.
pub(crate) const MAX_CR2_VALUES: usize = 1 << 27;

/// An eigenvalue of Bg this near 1 is 1. The residuals have no component there, and the pseudo-inverse leaves it out.
const UNIT_EIGENVALUE: f64 = 1e-10;

/// The binomial series is given up for an eigendecomposition if a term is above this fraction of the last.
const MAX_SERIES_RATIO: f64 = 0.6;

/// A run of so many rows of one cluster is summed by column.
const LONG_RUN: usize = 16;

/// Each cluster's Bg and sum of scores, as a fit's rows arrive.
pub(super) struct ClusterMoments<'a> {
    clustering: &'a Clustering,
    /// The rest of Z: an orthonormal basis of the fixed effects that cross the clusters, over all rows.
    crossing: &'a [Vec<f64>],
    rank: usize,
    width: usize,
    /// For each cluster and each column of Z, the products with the later columns and then with the residuals. It is empty
    /// if it would be too large.
    sums: Vec<f64>,
}

/// What the adjustment of all clusters gives.
pub(super) struct AdjustedScores {
    /// Each cluster's sum, by column of the basis.
    pub sums: Vec<Vec<f64>>,
    pub satterthwaite: Satterthwaite,
    /// The least 1 − λ whose root was inverted.
    pub min_gap: f64,
    /// Whether an eigenvalue was taken to be 1 that no fixed effect can explain.
    pub has_unit_eigenvalue: bool,
}

impl<'a> ClusterMoments<'a> {
    pub fn new(clustering: &'a Clustering, rank: usize, crossing: &'a [Vec<f64>]) -> Self {
        let width = rank + crossing.len();
        let values = Some(clustering.count * width * (width + 1)).filter(|values| *values <= MAX_CR2_VALUES);
        Self { clustering, crossing, rank, width, sums: vec![0.0; values.unwrap_or(0)] }
    }

    /// Adds the rows from `first` on.
    #[inline(always)]
    pub fn add(&mut self, first: usize, scores: &Scores) {
        let (length, width, mut start) = (scores.residuals.len(), self.width, 0);
        let crossing = self.crossing.iter().map(|column| &column[first..][..length]);
        let columns = Vec::from_iter(scores.basis.chunks_exact(length).chain(crossing).chain([&scores.residuals[..]]));
        let mut values = vec![0.0; width + 1];
        for run in self.clustering.of_row[first..][..length].chunk_by(u32::eq) {
            let (rows, size) = (start..start + run.len(), width * (width + 1));
            let Some(sums) = self.sums.get_mut(run[0] as usize * size..(run[0] as usize + 1) * size) else { return };
            start = rows.end;
            if rows.len() >= LONG_RUN {
                for (j, sums) in sums.chunks_exact_mut(width + 1).enumerate() {
                    (j..=width).for_each(|i| sums[i] += dot(&columns[i][rows.clone()], &columns[j][rows.clone()]));
                }
                continue;
            }
            for row in rows {
                values.iter_mut().zip(&columns).for_each(|(value, column)| *value = column[row]);
                for (j, sums) in sums.chunks_exact_mut(width + 1).enumerate() {
                    add_multiple(&mut sums[j..], values[j], &values[j..]);
                }
            }
        }
    }

    /// `None` with one cluster, or too many values.
    pub fn adjust(self) -> Option<AdjustedScores> {
        let Self { clustering, rank, width, .. } = self;
        (clustering.count > 1 && !self.sums.is_empty()).then_some(())?;
        let mut sums = vec![Vec::with_capacity(clustering.count); rank];
        let mut blocks = Vec::with_capacity(clustering.count * rank * (rank + width));
        let (mut root, mut scores) = (InverseRoot::new(width, rank), vec![0.0; width]);
        vectorised(
            #[inline(always)]
            || {
                for own in self.sums.chunks_exact(width * (width + 1)) {
                    for (j, column) in own.chunks_exact(width + 1).enumerate() {
                        (j..width).for_each(|i| {
                            (root.gram[j * width + i], root.gram[i * width + j]) = (column[i], column[i])
                        });
                        scores[j] = column[width];
                    }
                    if !root.by_series() {
                        root.by_eigenvalues();
                    }
                    for (j, sums) in sums.iter_mut().enumerate() {
                        sums.push(dot(&root.root[j * width..][..width], &scores));
                        blocks.extend_from_slice(&root.gram[j * width..][..rank]);
                        blocks.extend_from_slice(&root.times_gram[j * width..][..width]);
                    }
                }
            },
        );
        Some(AdjustedScores {
            sums,
            satterthwaite: Satterthwaite { rank, width, blocks, rotation: None },
            min_gap: root.min_gap,
            has_unit_eigenvalue: root.has_unit_eigenvalue && self.crossing.is_empty(),
        })
    }
}

/// Finds the first columns of (I − B)^(−1/2), and of B times that, for one B after another. All are stored by column.
struct InverseRoot {
    width: usize,
    gram: Vec<f64>,
    root: Vec<f64>,
    times_gram: Vec<f64>,
    /// The first columns of two successive powers of B.
    powers: [Vec<f64>; 2],
    /// Over all matrices so far.
    min_gap: f64,
    has_unit_eigenvalue: bool,
}

impl InverseRoot {
    fn new(width: usize, columns: usize) -> Self {
        let [root, times_gram, power, next] = [(); 4].map(|()| vec![0.0; width * columns]);
        let (gram, min_gap) = (vec![0.0; width * width], 1.0 - MAX_SERIES_RATIO);
        Self { width, gram, root, times_gram, powers: [power, next], min_gap, has_unit_eigenvalue: false }
    }

    /// Sums the binomial series Σ cⱼ·Bʲ, with c₀ = 1 and cⱼ = cⱼ₋₁·(1 − 1/2j). With many clusters B is small, and a few terms
    /// are enough. Tells whether it converged.
    #[inline(always)]
    fn by_series(&mut self) -> bool {
        let Self { width, gram, root, times_gram, powers: [power, next], .. } = self;
        root.fill(0.0);
        root.iter_mut().step_by(*width + 1).for_each(|entry| *entry = 1.0);
        times_gram.fill(0.0);
        power.copy_from_slice(&gram[..root.len()]);
        let (mut coefficient, mut order, mut last_square) = (1.0, 1.0, f64::INFINITY);
        loop {
            add_multiple(times_gram, coefficient, power);
            coefficient *= 1.0 - 0.5 / order;
            add_multiple(root, coefficient, power);
            let square = dot(power, power);
            if square <= ROUNDOFF * ROUNDOFF || !square.le(&(MAX_SERIES_RATIO.powi(2) * last_square)) {
                return square <= ROUNDOFF * ROUNDOFF;
            }
            for (out, column) in next.chunks_exact_mut(*width).zip(power.chunks_exact(*width)) {
                out.iter_mut().zip(gram.chunks_exact(*width)).for_each(|(out, row)| *out = dot(row, column));
            }
            std::mem::swap(power, next);
            (order, last_square) = (order + 1.0, square);
        }
    }

    #[inline(never)]
    fn by_eigenvalues(&mut self) {
        let gram = DMatrix::from_column_slice(self.width, self.width, &self.gram);
        let Some(eigen) = gram.try_symmetric_eigen(f64::EPSILON, 100 * self.width) else {
            return self.root.fill(f64::NAN);
        };
        self.root.fill(0.0);
        self.times_gram.fill(0.0);
        for (&value, vector) in eigen.eigenvalues.iter().zip(eigen.eigenvectors.as_slice().chunks_exact(self.width)) {
            if 1.0 - value < UNIT_EIGENVALUE {
                self.has_unit_eigenvalue = true;
                continue;
            }
            self.min_gap = self.min_gap.min(1.0 - value);
            let columns = self.root.chunks_exact_mut(self.width).zip(self.times_gram.chunks_exact_mut(self.width));
            for ((root, times_gram), entry) in columns.zip(vector) {
                add_multiple(root, entry / (1.0 - value).sqrt(), vector);
                add_multiple(times_gram, value * entry / (1.0 - value).sqrt(), vector);
            }
        }
    }
}
