//! A value of the covariances Ψ of the random effects, over σ², with the coordinates in which to move from it.
//!
//! Ψ = C·diag(τ²)·Cᵀ comes from a pivoted Cholesky factor Λ = C·diag(τ). Where that has sinh t on its diagonal, C has
//! cosh t, and τ = tanh t. So the columns Z·C have effects of about unit size, or of none.
//!
//! Derivatives are by ψ in Ψ = C·(diag(τ²) + Σ ψᵢⱼ·(eᵢeⱼᵀ + eⱼeᵢᵀ))·Cᵀ, in which the targets' covariance is linear.
//! Newton's steps δ change the factor: C·δᵢⱼ below the diagonal, and t on it. That is lme4's θ where a variance is small,
//! so that zero needs no bound, and its logarithm where it is large.

use nalgebra::DMatrix;

use super::tree::Tree;
use crate::{
    base::vectors::{add_multiple, dot},
    numeric::linalg::cholesky,
};

/// A pivot of the factor below this is zero. It adds under 1e-12 to the variance of an average level's mean.
const NEGLIGIBLE_PIVOT: f64 = 1e-6;

/// Its matrices are square, by column, with a block on the diagonal for each component.
#[derive(Clone)]
pub(super) struct Iterate {
    /// C.
    pub basis: Vec<f64>,
    /// sinh t, which is the factor's pivot, and τ.
    pub pivots: Vec<f64>,
    pub ratios: Vec<f64>,
}

impl Iterate {
    /// Independent effects with these standard deviations.
    pub fn diagonal(tree: &Tree, deviation: impl Fn(usize) -> f64) -> Self {
        let mut rows = vec![0.0; tree.width().pow(2)];
        rows.iter_mut().step_by(tree.width() + 1).enumerate().for_each(|(at, entry)| *entry = deviation(at));
        Self::of_factor(tree, rows)
    }

    /// From the rows of any Λ with Ψ = Λ·Λᵀ, by Gram-Schmidt with the longest row first.
    fn of_factor(tree: &Tree, mut rows: Vec<f64>) -> Self {
        let width = tree.width();
        let (mut basis, mut pivots, mut ratios) = (vec![0.0; width * width], vec![0.0; width], vec![0.0; width]);
        let mut direction = vec![0.0; width];
        for places in tree.components.iter().map(|component| component.places.clone()) {
            let mut left = Vec::from_iter(places.clone());
            for column in places {
                let square = |row: usize| dot(&rows[row * width..][..width], &rows[row * width..][..width]);
                let longest = (0..left.len()).rev().max_by(|&a, &b| square(left[a]).total_cmp(&square(left[b])));
                let row = left.remove(longest.unwrap_or(0));
                let pivot = Some(square(row).sqrt()).filter(|pivot| *pivot >= NEGLIGIBLE_PIVOT).unwrap_or(0.0);
                let scale = (1.0 + pivot * pivot).sqrt();
                (basis[column * width + row], pivots[column], ratios[column]) = (scale, pivot, pivot / scale);
                direction.copy_from_slice(&rows[row * width..][..width]);
                for &other in left.iter().filter(|_| pivot > 0.0) {
                    let values = &mut rows[other * width..][..width];
                    let multiple = dot(values, &direction) / (pivot * pivot);
                    add_multiple(values, -multiple, &direction);
                    basis[column * width + other] = multiple * scale;
                }
            }
        }
        Self { basis, pivots, ratios }
    }

    /// The iterate whose factor is C·`local`.
    fn of_local_factor(&self, tree: &Tree, local: &[f64]) -> Self {
        let (width, mut rows) = (tree.width(), vec![0.0; local.len()]);
        for (at, entry) in rows.iter_mut().enumerate() {
            let (row, column) = (at / width, &local[at % width * width..][..width]);
            *entry = column.iter().enumerate().map(|(k, entry)| self.basis[k * width + row] * entry).sum();
        }
        Self::of_factor(tree, rows)
    }

    /// After this `fraction` of a step in δ.
    pub fn stepped(&self, tree: &Tree, step: &[f64], fraction: f64) -> Self {
        let mut local = vec![0.0; self.basis.len()];
        for (&[i, j], step) in tree.parameters.iter().zip(step) {
            let step = fraction * step;
            local[j * tree.width() + i] = if i == j { self.ratios[j] * step.cosh() + step.sinh() } else { step };
        }
        self.of_local_factor(tree, &local)
    }

    /// After a step in ψ, with any negative eigenvalues set to zero.
    pub fn projected(&self, tree: &Tree, step: &[f64]) -> Self {
        let (width, mut local) = (tree.width(), vec![0.0; self.basis.len()]);
        for (&[i, j], &step) in tree.parameters.iter().zip(step) {
            local[j * width + i] = if i == j { self.ratios[j].powi(2) + 2.0 * step } else { step };
        }
        let (mut factor, mut inverse_root) = (local.clone(), local.clone());
        cholesky::factorise(&mut factor, &mut inverse_root, width, |_| 1.0);
        if inverse_root.iter().all(|entry| entry.is_finite()) {
            return self.of_local_factor(tree, &factor);
        }
        let mut local = DMatrix::from_vec(width, width, local);
        for places in tree.components.iter().map(|component| component.places.clone()) {
            let mut block = local.view_range_mut(places.clone(), places);
            let eigen = block.clone_owned().symmetric_eigen();
            let roots = eigen.eigenvalues.map(|value| value.max(0.0).sqrt());
            block.copy_from(&(eigen.eigenvectors * DMatrix::from_diagonal(&roots)));
        }
        self.of_local_factor(tree, local.as_slice())
    }

    /// An entry of Λ.
    #[inline]
    pub fn factor(&self, row: usize, column: usize) -> f64 {
        self.basis[column * self.pivots.len() + row] * self.ratios[column]
    }

    /// Whether a variance is zero or a correlation ±1.
    pub fn is_singular(&self) -> bool {
        self.pivots.contains(&0.0)
    }

    /// Whether every entry of Ψ is within this `fraction` of another's, on the scale of I + Ψ.
    pub fn is_near(&self, other: &Self, tree: &Tree, fraction: f64) -> bool {
        let entry = |own: &Self, i, j| (0..tree.width()).map(|k| own.factor(i, k) * own.factor(j, k)).sum::<f64>();
        tree.parameters.iter().all(|&[i, j]| {
            let scale = (1.0 + entry(other, i, i)) * (1.0 + entry(other, j, j));
            (entry(self, i, j) - entry(other, i, j)).powi(2) <= fraction * fraction * scale
        })
    }
}
