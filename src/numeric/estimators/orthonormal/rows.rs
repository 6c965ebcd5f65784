//! A fit's usable rows in a basis Z = X·R⁻¹ where the design is nearly orthonormal, and the sums over them.
//!
//! There a step's length is the length of its change to the fitted values, and a standard error is about one residual.

use crate::{
    base::{progress::Progress, vectors::dot},
    numeric::linalg::{
        cholesky,
        gram::{gram_matrix, transpose_times, write_combination},
        products::{ColumnView, SEGMENT},
    },
};

/// The rows that stay in the L1 cache while all their columns are used.
pub(super) const BAND: usize = SEGMENT;

/// A squared pivot of a Gram matrix whose diagonal is at most 1 has an error of a few u (Higham 2002, theorem 10.3).
/// Below this it has under three digits, and its direction is dropped.
const MIN_PIVOT: f64 = 1e-13;

pub(crate) struct OrthonormalRows<'a> {
    /// The weighted design Z.
    pub columns: Vec<Vec<f64>>,
    /// The weighted residuals at the origin of the basis.
    pub targets: Vec<f64>,
    /// The relative error of a row of Z, and of its product with a point.
    pub relative_error: f64,
    /// A residual below this is negligible beside the rounding of the input.
    pub negligible: f64,
    pub progress: &'a Progress,
}

impl OrthonormalRows<'_> {
    pub fn count(&self) -> usize {
        self.columns[0].len()
    }

    pub fn rank(&self) -> usize {
        self.columns.len()
    }

    pub fn design(&self) -> ColumnView<'_> {
        ColumnView::of(&self.columns)
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = f64> {
        self.columns.iter().map(move |column| column[row])
    }

    /// The root mean square of the rows' lengths, which is the root of the mean leverage.
    pub fn typical_norm(&self) -> f64 {
        (self.rank() as f64 / self.count() as f64).sqrt()
    }

    /// Each row's 1-norm.
    pub fn norms(&self) -> Vec<f64> {
        let mut norms = vec![0.0; self.count()];
        for (first, sums) in (0..).step_by(BAND).zip(norms.chunks_mut(BAND)) {
            for column in &self.columns {
                sums.iter_mut().zip(&column[first..]).for_each(|(sum, value)| *sum += value.abs());
            }
        }
        norms
    }

    pub fn write_residuals(&self, point: &[f64], out: &mut [f64]) {
        write_combination(self.design(), point, out);
        out.iter_mut().zip(&self.targets).for_each(|(out, target)| *out = target - *out);
    }

    /// Zᵀ·`values`.
    pub fn transpose_times(&self, values: &[f64]) -> Vec<f64> {
        transpose_times(self.design(), values, self.progress)
    }

    /// The factor of Zᵀ·diag(`weights`)·Z.
    pub fn factor(&self, weights: Option<&[f64]>) -> GramFactor {
        GramFactor::new(gram_matrix(self.design(), weights, self.progress).data.into(), self.rank(), self.progress)
    }
}

/// The Cholesky factor of a Gram matrix, without the directions in which that is not positive definite.
pub(crate) struct GramFactor {
    /// L and L⁻ᵀ, square and by column.
    pub lower: Vec<f64>,
    pub inverse_root: Vec<f64>,
    pub is_definite: bool,
    width: usize,
}

impl GramFactor {
    /// From the lower triangle of a matrix whose diagonal is about 1 at most. After cancelling it keeps no direction.
    pub fn new(mut gram: Vec<f64>, width: usize, progress: &Progress) -> Self {
        let mut kept = vec![1.0; width];
        // The factorisation leaves the upper triangle as it is.
        (0..width).for_each(|column| gram[column * width..][..column].fill(0.0));
        // Each direction that is dropped costs another factorisation, so cancelling is checked before each.
        while progress.proceed().is_ok() {
            let (mut lower, mut inverse_root) = (gram.clone(), vec![0.0; width * width]);
            cholesky::factorise(&mut lower, &mut inverse_root, width, |at| kept[at]);
            let has_pivot = |at: usize| kept[at] == 0.0 || lower[at * (width + 1)].powi(2) > MIN_PIVOT;
            let Some(dropped) = (0..width).find(|&at| !has_pivot(at)) else {
                return Self { lower, inverse_root, is_definite: !kept.contains(&0.0), width };
            };
            (0..width).for_each(|at| gram[at.min(dropped) * width + at.max(dropped)] = f64::from(at == dropped));
            kept[dropped] = 0.0;
        }
        Self { inverse_root: vec![0.0; gram.len()], lower: gram, is_definite: false, width }
    }

    pub fn solve(&self, right: &[f64]) -> Vec<f64> {
        let mut solution = right.to_vec();
        cholesky::whiten(&self.inverse_root, &mut solution);
        cholesky::unwhiten(&self.inverse_root, &mut solution);
        solution
    }

    /// An estimate of the 2-norm of the matrix's inverse. It is too low by a factor of `width` at most.
    pub fn inverse_norm(&self) -> f64 {
        self.inverse_root.chunks_exact(self.width).map(|column| dot(column, column)).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_factorised_after_cancelling() {
        let (progress, identity) = (Progress::default(), vec![1.0, 0.0, 0.0, 1.0]);
        assert_eq!(GramFactor::new(identity.clone(), 2, &progress).inverse_root, identity);
        progress.cancel();
        assert_eq!(GramFactor::new(identity, 2, &progress).inverse_root, [0.0; 4]);
    }
}
