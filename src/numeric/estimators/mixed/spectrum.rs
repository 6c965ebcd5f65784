//! A short cut for many targets that share one random effect: their profiled deviance as a function of one number.
//!
//! Let Z̃ and ỹ be the residuals from the fixed terms, Z̃ᵀWZ̃ = Q·diag(λ)·Qᵀ and c = QᵀZ̃ᵀWỹ. With d = 1/(1 + ψλ), the sum of
//! squares is r = ỹᵀWỹ − ψ·Σ c²d, and −∂r = Σ c²d² (Kang et al. 2008). The log determinant has the slope a = Σ μ/(1 + ψμ),
//! where μ is λ under REML and otherwise each level's ZᵀWZ. The deviance rises where a·r / (ν·Σ c²d²) is above 1, and that
//! ratio is linear in ψ if the design is balanced.
//!
//! It only proposes a minimum, and only where it sees no second one. The search then verifies it.

use nalgebra::DMatrix;

use super::{evaluation::packed, fast::FastRoute};
use crate::{
    base::vectors::{add_multiple, dot, vectorised},
    numeric::linalg::cholesky,
};

/// The values of ψ at which the slope is tried: 0, and the powers of 2 from 1/32.
const GRID: usize = 24;

fn grid(at: usize) -> f64 {
    if at == 0 { 0.0 } else { f64::from(1 << at) / 64.0 }
}

pub(super) struct Spectrum {
    freedom: f64,
    eigenvalues: Vec<f64>,
    /// μ.
    sizes: Vec<f64>,
    /// Q by column, and U with U·Uᵀ = (XᵀWX)⁻¹.
    eigenvectors: Vec<f64>,
    inverse_root: Vec<f64>,
    /// The columns of ZᵀWX·U.
    explained: Vec<f64>,
    /// For each eigenvalue, ψ·d and d² over the grid; and a over the grid.
    tables: Vec<[[f64; GRID]; 2]>,
    slopes: [f64; GRID],
    /// Scratch space for Uᵀ·XᵀWy, Z̃ᵀWỹ and c².
    scratch: [Vec<f64>; 3],
}

impl Spectrum {
    /// `None` unless there is one random effect, and so many `targets` pay for the eigenvectors of its levels.
    pub fn new(route: &FastRoute<'_>, targets: usize, freedom: f64, is_restricted: bool) -> Option<Self> {
        let (tree, rank) = (route.sums.tree, route.sums.tree.dense - 1);
        let levels = tree.homes.len();
        (tree.width() == 1 && targets > 1 && levels <= 256 && levels.pow(3) <= 2000 * targets).then_some(())?;
        let (column, mut inverse_root) = (|column: usize| route.sums.of_leaves(column), vec![0.0; rank * rank]);
        let mut gram = DMatrix::from_fn(rank, rank, |i, j| route.gram[packed(i.max(j), i.min(j))]);
        cholesky::factorise(gram.as_mut_slice(), &mut inverse_root, rank, |_| 1.0);
        let (mut explained, mut matrix) = (vec![0.0; rank * levels], DMatrix::zeros(levels, levels));
        column(0).iter().enumerate().for_each(|(level, &size)| matrix[(level, level)] = size);
        for (at, out) in explained.chunks_exact_mut(levels).enumerate() {
            (0..=at).for_each(|term| add_multiple(out, inverse_root[at * rank + term], column(1 + term)));
            let columns = matrix.as_mut_slice().chunks_exact_mut(levels).zip(&*out);
            columns.for_each(|(column, entry)| add_multiple(column, -entry, out));
        }
        let eigen = matrix.try_symmetric_eigen(f64::EPSILON, 30 * levels)?;
        let eigenvalues = Vec::from_iter(eigen.eigenvalues.iter().map(|value| value.max(0.0)));
        let sizes = if is_restricted { eigenvalues.clone() } else { column(0).to_vec() };
        let table = |value: &f64| {
            let shrinkage: [f64; GRID] = std::array::from_fn(|at| 1.0 / (1.0 + grid(at) * value));
            [std::array::from_fn(|at| grid(at) * shrinkage[at]), shrinkage.map(|own| own * own)]
        };
        Some(Self {
            freedom,
            tables: eigenvalues.iter().map(table).collect(),
            slopes: std::array::from_fn(|at| sizes.iter().map(|size| size / (1.0 + grid(at) * size)).sum()),
            eigenvalues,
            sizes,
            eigenvectors: eigen.eigenvectors.data.into(),
            inverse_root,
            explained,
            scratch: Default::default(),
        })
    }

    /// ψ at the only minimum for the route's target.
    pub fn minimum(&mut self, route: &FastRoute<'_>) -> Option<f64> {
        vectorised(
            #[inline(always)]
            || {
                let (rank, levels) = (route.sums.tree.dense - 1, self.eigenvalues.len());
                let [coordinates, residuals, squares] = &mut self.scratch;
                route.gram[packed(rank, 0)..][..rank].clone_into(coordinates);
                cholesky::whiten(&self.inverse_root, coordinates);
                route.sums.of_leaves(1 + rank).clone_into(residuals);
                for (coordinate, column) in coordinates.iter().zip(self.explained.chunks_exact(levels)) {
                    add_multiple(residuals, -coordinate, column);
                }
                let rss = route.gram[packed(rank, rank)] - dot(coordinates, coordinates);
                let (mut sums, mut falls) = ([rss; GRID], [0.0; GRID]);
                squares.clear();
                for (vector, [shrunk, squared]) in self.eigenvectors.chunks_exact(levels).zip(&self.tables) {
                    let square = dot(vector, residuals).powi(2);
                    add_multiple(&mut sums, -square, shrunk);
                    add_multiple(&mut falls, square, squared);
                    squares.push(square);
                }
                let mut excess = [0.0; GRID];
                for at in 0..GRID {
                    excess[at] = self.slopes[at] * sums[at] / (self.freedom * falls[at]) - 1.0;
                }
                let rises_from = excess.iter().position(|own| *own >= 0.0)?;
                excess[rises_from..].iter().all(|own| *own >= 0.0).then_some(())?;
                let Some(before) = rises_from.checked_sub(1) else { return Some(0.0) };

                // The secant method.
                let [mut old, mut new] = [before, rises_from].map(|at| (grid(at), excess[at]));
                for _ in 0..12 {
                    let step = new.1 * (new.0 - old.0) / (old.1 - new.1);
                    let ratio = new.0 + step;
                    // The next error is about the product of the last two.
                    if (step * (ratio - old.0)).abs() <= 1e-12 * ratio * ratio || new.1.abs() < 1e-14 {
                        return Some(ratio).filter(|ratio| (grid(before)..=grid(rises_from)).contains(ratio));
                    }
                    let (mut sum, mut fall, mut slope) = (rss, 0.0, 0.0);
                    for ((square, value), size) in squares.iter().zip(&self.eigenvalues).zip(&self.sizes) {
                        let shrinkage = 1.0 / (1.0 + ratio * value);
                        (sum, fall) = (sum - ratio * square * shrinkage, fall + square * shrinkage * shrinkage);
                        slope += size / (1.0 + ratio * size);
                    }
                    (old, new) = (new, (ratio, slope * sum / (self.freedom * fall) - 1.0));
                }
                None
            },
        )
    }
}
