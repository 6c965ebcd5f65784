//! Satterthwaite's degrees of freedom for a CR2 error (Bell and McCaffrey 2002).
//!
//! Let Z be the design in an orthonormal basis, Bg = ZgᵀZg for the rows of cluster g, and Fg = Bg·(I − Bg)^(−1/2). Under
//! independent errors of one variance, the CR2 variance of a combination c is a quadratic form whose matrix P has
//! Pgg = cᵀBg·c and Pgh = −(Fg·c)ᵀ(Fh·c). Its degrees of freedom are (tr P)² / tr P².

use nalgebra::DMatrix;

use crate::base::vectors::{add_multiple, dot, length, vectorised};

/// What the degrees of freedom of any combination of a fit's coefficients follow from.
#[derive(Clone, Debug)]
pub(crate) struct Satterthwaite {
    /// The columns of Z that belong to the coefficients. They come first.
    pub rank: usize,
    /// All columns of Z. The others span fixed effects.
    pub width: usize,
    /// For each cluster and each of the first `rank` columns: so many entries of Bg, and then the column of Fg.
    pub blocks: Vec<f64>,
    /// Takes a combination from the basis of the stored covariance to Z, if those differ.
    pub rotation: Option<DMatrix<f64>>,
}

impl Satterthwaite {
    /// The degrees of freedom of a combination that is given in the orthonormal basis.
    pub fn freedom(&self, whitened: &[f64]) -> f64 {
        let (rank, width, unit) = (self.rank, self.width, length(whitened));
        let mut combination = DMatrix::from_iterator(rank, 1, whitened[..rank].iter().map(|value| value / unit));
        if let Some(rotation) = &self.rotation {
            combination = rotation * combination;
        }
        let combination = combination.as_slice();
        // `earlier` sums the outer products of Fh·c over the clusters h before g, so that nothing is subtracted.
        let (mut products, mut earlier) = (vec![0.0; rank + width], vec![0.0; width * width]);
        let (mut trace, mut squares) = (0.0, 0.0);
        vectorised(
            #[inline(always)]
            || {
                for block in self.blocks.chunks_exact(rank * (rank + width)) {
                    products.fill(0.0);
                    for (&weight, column) in combination.iter().zip(block.chunks_exact(rank + width)) {
                        add_multiple(&mut products, weight, column);
                    }
                    let (own, adjusted) = (dot(&products, combination), &products[rank..]);
                    (trace, squares) = (trace + own, squares + own * own);
                    for (&value, column) in adjusted.iter().zip(earlier.chunks_exact_mut(width)) {
                        squares += 2.0 * value * dot(column, adjusted);
                        add_multiple(column, value, adjusted);
                    }
                }
            },
        );
        trace * trace / squares
    }
}
