//! Eliminates the random effects of a front above the leaves, whose Gram matrix G already depends on earlier parameters.
//!
//! With its own columns z and the later ones a, let K = τ·(I + τ·G_zz·τ)⁻¹·τ, N = I − G_zz·K and B = K·G_za. It leaves
//! G_aa − G_az·B. By an earlier parameter, the derivative of that is [−Bᵀ I]·∂G·[−Bᵀ I]ᵀ, with ∂B = K·J and
//! J = ∂G_za − ∂G_zz·B. By its own parameters all is as for [leaves](super::leaves), with S = N·G_zz and F = N·G_za.

use nalgebra::DMatrix;

use super::{
    evaluation::{first, packed, second},
    iterate::Iterate,
    tree::{Front, Tree},
};
use crate::numeric::linalg::{
    cholesky,
    products::{ColumnView, dot_products},
};

type Dense = DMatrix<f64>;

/// AᵀB.
fn cross(a: &Dense, b: &Dense) -> Dense {
    if a.nrows() < 16 {
        let column = |matrix: &'_ Dense, at: usize| at * matrix.nrows()..(at + 1) * matrix.nrows();
        let entry = |i, j| a.as_slice()[column(a, i)].iter().zip(&b.as_slice()[column(b, j)]).map(|(a, b)| a * b).sum();
        return Dense::from_fn(a.ncols(), b.ncols(), entry);
    }
    let ([left, right], mut out) =
        ([a, b].map(|own| ColumnView::contiguous(own.as_slice(), own.nrows(), own.ncols())), Vec::new());
    dot_products(left, right, &mut out);
    Dense::from_vec(a.ncols(), b.ncols(), out)
}

/// Takes the `jets` of triangles that the front's children left, and adds what remains to those of its `parent`.
pub(super) fn eliminate(
    (tree, front): (&Tree, &Front),
    at: &Iterate,
    (sums, jets): (&[f64], &mut [f64]),
    parent: &mut [f64],
    log_determinant: &mut [f64],
) {
    let (own, later, width) = (front.own, front.size - front.own, at.pivots.len());
    let (earlier, all) = (tree.earlier_parameters[front.layer], tree.earlier_parameters[front.layer + 1]);
    let (length, parent_length) = (packed(front.size, 0), parent.len() / first(all));
    for j in 0..own {
        (j..front.size).for_each(|i| jets[packed(i, j)] += sums[front.address(j, i)]);
    }
    let blocks = front.own_levels().map(|(component, position)| (tree.components[component].places.clone(), position));
    // Cᵀ times a matrix that has a row for each own column, and an entry for each of `columns`.
    let rebased = |columns: usize, entry: &dyn Fn(usize, usize) -> f64| {
        let mut out = Dense::zeros(own, columns);
        for (column, out) in out.as_mut_slice().chunks_exact_mut(own).enumerate() {
            for (places, position) in blocks.clone() {
                for (out, place) in out[position..].iter_mut().zip(places.clone()) {
                    let basis = &at.basis[place * width..][places.clone()];
                    *out = basis.iter().zip(position..).map(|(factor, row)| factor * entry(row, column)).sum();
                }
            }
        }
        out
    };
    let split = |place: usize| {
        let entry = |i: usize, j: usize| jets[place * length + packed(i.max(j), i.min(j))];
        let half = rebased(own, &entry);
        (rebased(own, &|i, j| half[(j, i)]), rebased(later, &|i, j| entry(i, own + j)))
    };
    // E times such a matrix, for one of its own parameters.
    let directed = |a: usize, matrix: &Dense| {
        let ([i, j], mut out) = (tree.parameters[a], Dense::zeros(own, matrix.ncols()));
        for (out, column) in out.as_mut_slice().chunks_exact_mut(own).zip(matrix.as_slice().chunks_exact(own)) {
            for (places, position) in blocks.clone().filter(|(places, _)| places.contains(&i)) {
                let [i, j] = [i, j].map(|place| position + place - places.start);
                out[i] += column[j];
                out[j] += column[i];
            }
        }
        out
    };
    // Adds `factor` times the symmetric part of a matrix to one of the parent's triangles.
    let mut add = |place: usize, factor: f64, matrix: &Dense, kept: Option<usize>| {
        for (x, &row) in front.places.iter().enumerate() {
            for (y, &column) in front.places[..=x].iter().enumerate() {
                let kept = kept.map_or(0.0, |place| jets[place * length + packed(own + x, own + y)]);
                parent[place * parent_length + packed(row, column)] +=
                    kept + factor * 0.5 * (matrix[(x, y)] + matrix[(y, x)]);
            }
        }
    };

    let (gram, products) = split(0);
    let ratios = Vec::from_iter(blocks.clone().flat_map(|(places, _)| &at.ratios[places]).copied());
    let mut lower = Dense::from_fn(own, own, |i, j| f64::from(i == j) + ratios[i] * ratios[j] * gram[(i, j)]);
    let mut inverse_root = lower.clone();
    cholesky::factorise(lower.as_mut_slice(), inverse_root.as_mut_slice(), own, |_| 1.0);
    log_determinant[0] += (0..own).map(|j| 2.0 * lower[(j, j)].ln()).sum::<f64>();
    let root = Dense::from_fn(own, own, |i, j| inverse_root[(j, i)] * ratios[j]);
    let inverse = cross(&root, &root);
    let shrinkage = Dense::identity(own, own) - cross(&inverse, &gram);
    let (coefficients, shrunk, scores) =
        (cross(&inverse, &products), cross(&shrinkage, &gram), cross(&shrinkage, &products));
    add(0, -1.0, &cross(&products, &coefficients), Some(0));

    // For each parameter: J or E·F, its product with K or S, and the transpose of K·∂G_zz or E·S.
    let mut parts: Vec<[Dense; 3]> = Vec::with_capacity(all);
    // For each earlier one: N·J, and N·∂G_zz·Nᵀ.
    let mut shrunk_parts: Vec<[Dense; 2]> = Vec::with_capacity(earlier);
    for a in 0..all {
        let square = if a < earlier {
            let mut change = None;
            for place in (first(a)..=second(a, a)).rev() {
                let (gram, products) = split(place);
                let residuals = &products - cross(&gram, &coefficients);
                add(place, -1.0, &cross(&coefficients, &(products + &residuals)), Some(place));
                log_determinant[place] += inverse.dot(&gram);
                change = Some((gram, residuals));
            }
            let (gram, residuals) = change.expect("the first derivative comes last");
            shrunk_parts.push([cross(&shrinkage, &residuals), cross(&shrinkage, &cross(&gram, &shrinkage))]);
            let (product, square) = (-cross(&inverse, &residuals), cross(&inverse, &gram));
            parts.push([residuals, product, square.transpose()]);
            square
        } else {
            let (direction, square) = (directed(a, &scores), directed(a, &shrunk));
            add(first(a), -1.0, &cross(&scores, &direction), None);
            log_determinant[first(a)] += square.trace();
            let product = cross(&shrunk, &direction);
            parts.push([direction, product, square.transpose()]);
            square
        };
        for (b, [_, product, other_square]) in parts.iter().enumerate() {
            let (factor, product, trace) = match shrunk_parts.get(b).filter(|_| a >= earlier) {
                Some([product, change]) => (-2.0, product, directed(a, change).trace()),
                None => (2.0, product, -square.dot(other_square)),
            };
            add(second(a, b), factor, &cross(&parts[a][0], product), None);
            log_determinant[second(a, b)] += trace;
        }
    }
}
