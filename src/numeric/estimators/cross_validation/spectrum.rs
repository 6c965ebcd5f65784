//! One decomposition that solves a ridge at every strength, for every target.
//!
//! With D the diagonal of the penalty and U·Uᵀ = (G + λ₀D)⁻¹, let UᵀDU = Q·diag(μ)·Qᵀ and W = U·Q. Then
//! (G + λD)⁻¹ = W·diag(1 / (1 + (λ − λ₀)·μ))·Wᵀ. The eigenvalues of G itself would lose the digits of any term in small
//! units, which a Cholesky factor keeps.

use nalgebra::{DMatrix, DVector, SymmetricEigen};

use super::Candidate;
use crate::numeric::{
    estimators::penalty::NormalEquations,
    linalg::{
        cholesky,
        tolerances::{MAX_CORRECTABLE_ERROR, ROUNDOFF},
    },
    spec::Penalty,
};

/// The implicit QR algorithm takes about two steps for each eigenvalue.
const MAX_STEPS: usize = 30;

pub(super) struct RidgeSpectrum {
    /// W, whose rows are zero for constant terms.
    pub basis: DMatrix<f64>,
    /// For each strength, a column of the factors 1 / (1 + (λ − λ₀)·μ).
    pub factors: DMatrix<f64>,
    /// For each strength, the error of its system relative to itself.
    pub errors: Vec<f64>,
}

impl RidgeSpectrum {
    /// For `penalty` times each of the `grid`'s strengths. `None` if it has too few digits.
    pub fn new(equations: &NormalEquations<'_>, penalty: &Penalty, grid: &[Candidate]) -> Option<Self> {
        // From the middle of the grid, both ends lose the same digits.
        let (terms, anchor) = (equations.moments.terms, grid[0].strength.sqrt() * grid[grid.len() - 1].strength.sqrt());
        let diagonal = Vec::from_iter((0..terms).map(|term| equations.strengths(penalty, term).1));
        let (mut lower, mut root) = (equations.gram.clone(), DMatrix::zeros(terms, terms));
        let varies = |term: usize| equations.columns[term].square > 0.0;
        (0..terms)
            .for_each(|term| lower[term * (terms + 1)] += if varies(term) { anchor * diagonal[term] } else { 1.0 });
        cholesky::factorise(&mut lower, root.as_mut_slice(), terms, |term| f64::from(varies(term)));
        let of_term = |term: usize| equations.error(term, anchor * diagonal[term]) * root.row(term).norm_squared();
        let of_factor = Some((0..terms).map(of_term).sum::<f64>()).filter(|error| *error < MAX_CORRECTABLE_ERROR)?;

        let matrix = DMatrix::from_fn(terms, terms, |i, j| root[(j, i)] * diagonal[j]) * &root;
        let SymmetricEigen { eigenvectors, eigenvalues } =
            SymmetricEigen::try_new(matrix.clone(), f64::EPSILON, MAX_STEPS * terms)?;
        let mut residual = matrix * &eigenvectors;
        for ((mut out, vector), value) in residual.column_iter_mut().zip(eigenvectors.column_iter()).zip(&eigenvalues) {
            out.axpy(-value, &vector, 1.0);
        }
        let of_eigenvalues = residual.norm() + 4.0 * ROUNDOFF * eigenvalues.amax();

        let factors =
            DMatrix::from_fn(terms, grid.len(), |j, at| 1.0 / (1.0 + (grid[at].strength - anchor) * eigenvalues[j]));
        let error = |(at, own): (usize, &Candidate)| {
            let error = (of_factor + (own.strength - anchor).abs() * of_eigenvalues) * factors.column(at).amax();
            if error < MAX_CORRECTABLE_ERROR { error + 16.0 * ROUNDOFF } else { f64::INFINITY }
        };
        Some(Self { basis: root * eigenvectors, errors: grid.iter().enumerate().map(error).collect(), factors })
    }

    /// Wᵀ·Xᵀy, for the target in this column.
    pub fn coordinates(&self, equations: &NormalEquations<'_>, column: usize) -> DVector<f64> {
        self.basis.tr_mul(&DVector::from_vec(equations.right_side(column)))
    }

    /// Writes the slopes in the basis W, with a column for each strength.
    pub fn shrink(&self, coordinates: &DVector<f64>, out: &mut [f64]) {
        let terms = coordinates.len();
        for (out, factors) in out.chunks_exact_mut(terms).zip(self.factors.as_slice().chunks_exact(terms)) {
            out.iter_mut()
                .zip(factors)
                .zip(coordinates.as_slice())
                .for_each(|((out, factor), own)| *out = factor * own);
        }
    }
}
