//! Eliminates the levels of the finest factor, with one in each SIMD lane.
//!
//! For a level with the columns Z·C and the later columns A, let G = (ZC)ᵀW·[ZC A], H = I + τ·G_zz·τ = L·Lᵀ and
//! Y = L⁻¹τ·G. Woodbury's identity gives [S F] = (ZC)ᵀV⁻¹[ZC A] = G − Y_zᵀY. The level adds −Y_aᵀY_a to M, and ln|H| to
//! ln|V|. For a direction E of Ψ, ∂M = −FᵀE·F and ∂ln|V| = tr(E·S), and in turn ∂F = −S·E·F and ∂S = −S·E·S.

use super::{
    evaluation::{first, packed},
    iterate::Iterate,
    tree::{Front, Tree},
};
use crate::{base::lanes::Lane, numeric::linalg::cholesky};

/// Adds what a front's members give to its parent's jets of triangles, and to the jet of ln|V|.
///
/// `load` reads the sums at an address for `lanes` members, and `total` adds up the lanes.
#[inline(always)]
#[allow(clippy::too_many_arguments, reason = "a struct would only rename them")]
pub(super) fn eliminate<V: Lane>(
    (tree, front, own): (&Tree, &Front, usize),
    at: &Iterate,
    (zero, lanes): (V, usize),
    load: impl Fn(usize) -> V,
    total: impl Fn(V) -> f64,
    scratch: &mut Vec<V>,
    parent: &mut [f64],
    log_determinant: &mut [f64],
) {
    let (size, width, one) = (front.size, at.pivots.len(), zero.splat(1.0));
    let (parameters, later) = (&tree.parameters[..tree.earlier_parameters[1]], size - own);
    let (jet, triangle) = (first(parameters.len()), packed(later, 0));
    scratch.clear();
    scratch.resize(jet * (1 + triangle) + own * (2 * size + 2 * own) + packed(own, 0) * triangle, zero);
    let (determinants, rest) = scratch.split_at_mut(jet);
    let (sums, rest) = rest.split_at_mut(jet * triangle);
    let (gram, rest) = rest.split_at_mut(own * size);
    let (whitened, rest) = rest.split_at_mut(own * size);
    let (lower, rest) = rest.split_at_mut(own * own);
    let (inverse_root, outer) = rest.split_at_mut(own * own);
    let (basis, ratios) = (|row: usize, column: usize| at.basis[column * width + row], &at.ratios[..own]);

    let mut reciprocal_root = 1.0;
    for member in (0..front.members).step_by(lanes) {
        for column in 0..size {
            let out = if column < own { &mut lower[column * own..][..own] } else { &mut gram[column * own..][..own] };
            out.fill(zero);
            for k in 0..own {
                let sum = load(front.address(k, column) + member);
                for (i, out) in out.iter_mut().enumerate() {
                    *out = *out + sum * basis(k, i);
                }
            }
        }
        for j in 0..own {
            for i in 0..own {
                let mut sum = zero;
                for k in 0..own {
                    sum = sum + lower[k * own + i] * basis(k, j);
                }
                gram[j * own + i] = sum;
            }
        }
        for j in 0..own {
            for i in 0..own {
                lower[j * own + i] = gram[j * own + i] * (ratios[i] * ratios[j]) + if i == j { one } else { zero };
            }
        }
        cholesky::factorise(lower, inverse_root, own, |_| one);
        let mut product = one;
        for j in 0..own {
            product = product * inverse_root[j * (own + 1)];
        }
        for lane in 0..lanes {
            reciprocal_root *= product.get(lane);
            if reciprocal_root < 1e-100 {
                log_determinant[0] -= 2.0 * std::mem::replace(&mut reciprocal_root, 1.0).ln();
            }
        }
        for column in 0..size {
            for i in 0..own {
                whitened[column * own + i] = gram[column * own + i] * ratios[i];
            }
            cholesky::whiten(inverse_root, &mut whitened[column * own..][..own]);
            for i in 0..own.min(column + 1) {
                for k in 0..own {
                    gram[column * own + i] =
                        gram[column * own + i] - whitened[i * own + k] * whitened[column * own + k];
                }
            }
        }

        // `outer` has Fᵢ·Fⱼᵀ + Fⱼ·Fᵢᵀ for each pair of the rows of F.
        for x in 0..later {
            let (left, whitened_left) = (&gram[(own + x) * own..][..own], &whitened[(own + x) * own..][..own]);
            for y in 0..=x {
                let (right, whitened_right) = (&gram[(own + y) * own..][..own], &whitened[(own + y) * own..][..own]);
                let entry = packed(x, y);
                for i in 0..own {
                    sums[entry] = sums[entry] - whitened_left[i] * whitened_right[i];
                    for j in 0..=i {
                        outer[packed(i, j) * triangle + entry] = left[i] * right[j] + left[j] * right[i];
                    }
                }
            }
        }
        let shrunk = |i: usize, j: usize| gram[i.max(j) * own + i.min(j)];
        let pair = |i: usize, j: usize| &outer[packed(i.max(j), i.min(j)) * triangle..][..triangle];
        for (a, &[i, j]) in parameters.iter().enumerate() {
            determinants[first(a)] = determinants[first(a)] + shrunk(i, j) * 2.0;
            for (sum, &product) in sums[first(a) * triangle..].iter_mut().zip(pair(i, j)) {
                *sum = *sum - product;
            }
            for (place, &[k, l]) in (first(a) + 1..).zip(&parameters[..=a]) {
                let [ik, il, jk, jl] = [shrunk(i, k), shrunk(i, l), shrunk(j, k), shrunk(j, l)];
                determinants[place] = determinants[place] - (ik * jl + il * jk) * 2.0;
                let (pairs, out) =
                    ([pair(j, l), pair(j, k), pair(i, l), pair(i, k)], &mut sums[place * triangle..][..triangle]);
                for entry in 0..triangle {
                    let sum =
                        (ik * pairs[0][entry] + il * pairs[1][entry]) + (jk * pairs[2][entry] + jl * pairs[3][entry]);
                    out[entry] = out[entry] + sum;
                }
            }
        }
    }

    log_determinant[0] -= 2.0 * reciprocal_root.ln();
    let length = packed(tree.fronts[front.parent].size, 0);
    for place in 0..jet {
        log_determinant[place] += total(determinants[place]);
        let (sums, parent) = (&sums[place * triangle..][..triangle], &mut parent[place * length..][..length]);
        for (x, &row) in front.places.iter().enumerate() {
            for (&sum, &column) in sums[packed(x, 0)..packed(x + 1, 0)].iter().zip(&front.places) {
                parent[packed(row, column)] += total(sum);
            }
        }
    }
}
