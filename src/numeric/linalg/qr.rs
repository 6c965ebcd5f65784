//! Orthonormal bases by classical Gram-Schmidt, done twice. The second pass leaves a residual orthogonal to the basis
//! to its own precision, however short it is (Giraud, Langou and Rozložník 2005).
//!
//! Unlike nalgebra's QR it takes a column at a time, so that a caller can drop a collinear one, or be cancelled.

use super::products::{ColumnView, add_combination, dot_products};
use crate::base::vectors::add_multiple;

/// Replaces `values` with their residual v − Q·Qᵀv from the orthonormal columns Q, and returns the coordinates Qᵀv.
pub(crate) fn orthogonalise(values: &mut [f64], basis: ColumnView<'_>) -> Vec<f64> {
    let (mut coordinates, mut correction) = (Vec::new(), Vec::new());
    for pass in [&mut coordinates, &mut correction].into_iter().filter(|_| basis.count > 0) {
        dot_products(basis, ColumnView::single(values), pass);
        add_combination(values, -1.0, basis, pass);
    }
    add_multiple(&mut coordinates, 1.0, &correction);
    coordinates
}
