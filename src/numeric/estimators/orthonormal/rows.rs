//! A fit's usable rows in a basis where the design is nearly orthonormal, and the sums over them.
//!
//! There a step's length is what it does to the fitted values, and a standard error is about one residual.

use crate::{
    base::{progress::Progress, vectors::dot},
    numeric::linalg::{
        cholesky,
        gram::{gram_matrix, transpose_times, write_combination},
        products::{ColumnView, SEGMENT},
    },
};

/// The rows that stay in the L1 cache while all their columns are used.
pub(crate) const BAND: usize = SEGMENT;

/// With weights of at most 1, a direction that keeps less than this of its square is only rounding.
const LEAST_PIVOT: f64 = 1e-13;

pub(crate) struct OrthonormalRows<'a> {
    pub rows: usize,
    pub rank: usize,
    /// The weighted design, by column.
    pub columns: Vec<f64>,
    /// The weighted residuals at the origin.
    pub targets: Vec<f64>,
    /// The relative error of a row of the design, and of its product with a point.
    pub relative_error: f64,
    /// A residual below this is nothing beside the rounding of the input.
    pub negligible: f64,
    pub progress: &'a Progress,
}

impl OrthonormalRows<'_> {
    #[inline(always)]
    pub fn column(&self, index: usize) -> &[f64] {
        &self.columns[index * self.rows..][..self.rows]
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = f64> {
        self.columns[row..].iter().step_by(self.rows).copied()
    }

    /// The root mean square of the rows' lengths.
    pub fn row_length(&self) -> f64 {
        (self.rank as f64 / self.rows as f64).sqrt()
    }

    /// The sum of each row's sizes.
    pub fn lengths(&self) -> Vec<f64> {
        let mut lengths = vec![0.0; self.rows];
        for (first, sums) in (0..).step_by(BAND).zip(lengths.chunks_mut(BAND)) {
            for index in 0..self.rank {
                sums.iter_mut().zip(&self.column(index)[first..]).for_each(|(sum, value)| *sum += value.abs());
            }
        }
        lengths
    }

    fn design(&self) -> ColumnView<'_> {
        ColumnView::contiguous(&self.columns, self.rows, self.rank)
    }

    /// Writes the design times `point`.
    pub fn combine(&self, point: &[f64], out: &mut [f64]) {
        write_combination(self.design(), point, out);
    }

    pub fn write_residuals(&self, point: &[f64], out: &mut [f64]) {
        self.combine(point, out);
        out.iter_mut().zip(&self.targets).for_each(|(out, target)| *out = target - *out);
    }

    /// Each column's product with `scores`.
    pub fn project(&self, scores: &[f64]) -> Vec<f64> {
        transpose_times(self.design(), &scores[..self.rows], self.progress)
    }

    /// The factor of the Gram matrix under these weights.
    pub fn factor(&self, weights: Option<&[f64]>) -> GramFactor {
        GramFactor::new(gram_matrix(self.design(), weights, self.progress).data.into(), self.rank, self.progress)
    }
}

/// The factor of a Gram matrix, without the directions in which that is not definite.
pub(crate) struct GramFactor {
    /// L and L⁻ᵀ, square and by column.
    pub lower: Vec<f64>,
    pub root: Vec<f64>,
    pub is_definite: bool,
    width: usize,
}

impl GramFactor {
    /// From the lower triangle of a matrix whose diagonal is about 1 at most. After cancelling it keeps no direction.
    pub fn new(mut gram: Vec<f64>, width: usize, progress: &Progress) -> Self {
        let mut kept = vec![1.0; width];
        // Each direction that is dropped costs another factorisation, and sums that were cut short have none to keep.
        while progress.proceed().is_ok() {
            let (mut lower, mut root) = (gram.clone(), vec![0.0; width * width]);
            cholesky::factorise(&mut lower, &mut root, width, |at| kept[at]);
            let is_sound = |at: usize| kept[at] == 0.0 || lower[at * (width + 1)].powi(2) > LEAST_PIVOT;
            let Some(flat) = (0..width).find(|&at| !is_sound(at)) else {
                return Self { lower, root, is_definite: !kept.contains(&0.0), width };
            };
            (0..width).for_each(|other| gram[other.min(flat) * width + other.max(flat)] = f64::from(other == flat));
            kept[flat] = 0.0;
        }
        Self { root: vec![0.0; gram.len()], lower: gram, is_definite: false, width }
    }

    pub fn solve(&self, right: &[f64]) -> Vec<f64> {
        let mut solution = right[..self.width].to_vec();
        cholesky::whiten(&self.root, &mut solution);
        cholesky::unwhiten(&self.root, &mut solution);
        solution
    }

    /// About the norm of the matrix's inverse.
    pub fn inflation(&self) -> f64 {
        self.root.chunks_exact(self.width).map(|column| dot(column, column)).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_factorised_after_cancelling() {
        let (progress, identity) = (Progress::default(), vec![1.0, 0.0, 0.0, 1.0]);
        assert_eq!(GramFactor::new(identity.clone(), 2, &progress).root, identity);
        progress.cancel();
        assert_eq!(GramFactor::new(identity, 2, &progress).root, [0.0; 4]);
    }
}
