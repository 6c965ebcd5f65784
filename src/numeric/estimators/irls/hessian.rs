//! The Cholesky factor of a Hessian, and the Newton step that it gives.

use pulp::Simd;

use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::compiled_for,
    },
    numeric::linalg::cholesky,
};

/// From this width on, one fit's factor is made faster with vectors along its columns.
const WIDE: usize = 16;

pub(crate) struct HessianFactor<S: Simd> {
    width: usize,
    lower: Vec<Vector<S>>,
    /// U, with U·Uᵀ the Gram matrix's inverse: upper triangular, square and by column. It is zero for a column
    /// that is not kept, and not finite if the matrix is not definite.
    pub inverse_root: Vec<Vector<S>>,
}

impl<S: Simd> HessianFactor<S> {
    pub fn new(zero: Vector<S>, width: usize) -> Self {
        Self { width, lower: vec![zero; width * width], inverse_root: vec![zero; width * width] }
    }

    /// `is_along` says that all lanes are the same.
    #[inline(always)]
    pub fn factor(&mut self, gram: &[Vector<S>], kept: &[Vector<S>], is_along: bool) {
        self.lower.copy_from_slice(gram);
        for (index, &kept) in kept.iter().enumerate() {
            self.lower[index * (self.width + 1)] += kept.splat(1.0) - kept;
        }
        if is_along && self.width >= WIDE {
            let [lower, root] = factor_one(&self.lower, kept);
            for (at, (lower, root)) in lower.into_iter().zip(root).enumerate() {
                (self.lower[at], self.inverse_root[at]) = (kept[0].splat(lower), kept[0].splat(root));
            }
        } else {
            cholesky::factorise(&mut self.lower, &mut self.inverse_root, self.width, |j| kept[j]);
        }
    }

    /// Replaces the coefficients of some columns with those of the columns times the root.
    #[inline(always)]
    pub fn whiten(&self, point: &mut [Vector<S>]) {
        for (index, column) in self.lower.chunks_exact(self.width).enumerate() {
            let mut sum = point[0].splat(0.0);
            for (entry, &value) in column.iter().zip(&*point).skip(index) {
                sum = entry.mul_add(value, sum);
            }
            point[index] = sum;
        }
    }

    /// Writes H⁻¹·`right`, and returns `right`ᵀ·H⁻¹·`right`, which for a gradient is the Newton decrement.
    #[inline(always)]
    pub fn solve(&self, right: &[Vector<S>], out: &mut [Vector<S>]) -> Vector<S> {
        out.fill(right[0].splat(0.0));
        let out = &mut out[..self.width];
        out.copy_from_slice(&right[..self.width]);
        cholesky::whiten(&self.inverse_root, out);
        let mut decrement = right[0].splat(0.0);
        for &coordinate in &*out {
            decrement = coordinate.mul_add(coordinate, decrement);
        }
        cholesky::unwhiten(&self.inverse_root, out);
        decrement
    }
}

/// L and U of the first lane's matrix.
#[inline(never)]
fn factor_one<S: Simd>(gram: &[Vector<S>], kept: &[Vector<S>]) -> [Vec<f64>; 2] {
    let mut lower = Vec::from_iter(gram.iter().map(|vector| vector.get(0)));
    let mut inverse_root = vec![0.0; lower.len()];
    compiled_for(
        gram[0].simd(),
        #[inline(always)]
        || cholesky::factorise(&mut lower, &mut inverse_root, kept.len(), |j| kept[j].get(0)),
    );
    [lower, inverse_root]
}
