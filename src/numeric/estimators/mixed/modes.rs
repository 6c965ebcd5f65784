//! The conditional modes of the random effects and their conditional variances, given the fixed effects.
//!
//! Going up the tree, each front finds its effects b = c − B·a in terms of the later ones a, and their covariance K if
//! those were known. Going down, their covariance is K + B·Cov(a)·Bᵀ (Takahashi, Fagan and Chin 1973).

use super::{iterate::Iterate, sums::LevelSums, tree::Front};
use crate::numeric::linalg::double_double::Real;

/// Replaces the rows [H R], where H = L·Lᵀ has so many `rows`, with L⁻¹·[H R]. Unlike the lanes' Cholesky it takes
/// double-double numbers.
#[inline(always)]
pub(super) fn whiten_rows<T: Real>(values: &mut [T], rows: usize) {
    let length = values.len() / rows;
    for pivot in 0..rows {
        let (own, later) = values[pivot * length..].split_at_mut(length);
        let reciprocal = T::from(1.0) / own[pivot].sqrt();
        own[pivot..].iter_mut().for_each(|value| *value = *value * reciprocal);
        for (row, values) in (pivot + 1..).zip(later.chunks_exact_mut(length)) {
            T::add_multiple(&mut values[row..], -own[row], &own[row..]);
        }
    }
}

/// For each front, the distribution of each member's effects. Each effect has a row: its covariances over σ² with the
/// front's random columns, and then its mode.
pub(super) struct Modes {
    starts: Vec<usize>,
    values: Vec<f64>,
    dense: usize,
}

impl Modes {
    /// `coefficients` are those of the dense columns but the last.
    pub fn new<T: Real>(sums: &LevelSums<'_, T>, at: &Iterate, coefficients: &[f64]) -> Self {
        let mut modes = Self { starts: Vec::new(), values: Vec::new(), dense: sums.tree.dense };
        modes.go_up(sums, at, coefficients);
        // For each layer, the same rows for all the random columns of its current front.
        let mut known = vec![Vec::new(); sums.tree.earlier_parameters.len()];
        for (index, front) in sums.tree.fronts.iter().enumerate().rev().filter(|(_, front)| front.own > 0) {
            let (own, parents) = known[front.layer..].split_at_mut(1);
            let length = sums.tree.fronts.get(front.parent).map_or(0, |parent| modes.length(parent));
            modes.go_down((index, front), (&parents[0], length), &mut own[0]);
        }
        modes
    }

    fn length(&self, front: &Front) -> usize {
        front.size - self.dense + 1
    }

    /// The row of one of a member's own columns.
    #[inline]
    pub fn row(&self, (index, front): (usize, &Front), member: usize, column: usize) -> &[f64] {
        &self.values[self.starts[index] + (member * front.own + column) * self.length(front)..][..self.length(front)]
    }

    /// Writes [K B c] for each member.
    fn go_up<T: Real>(&mut self, sums: &LevelSums<'_, T>, at: &Iterate, coefficients: &[f64]) {
        let (tree, zero) = (sums.tree, T::default());
        let mut pending = vec![Vec::new(); tree.earlier_parameters.len()];
        let (mut gram, mut rows, mut product) = (Vec::new(), Vec::new(), Vec::new());
        for front in tree.fronts.iter().filter(|front| front.own > 0) {
            self.starts.push(self.values.len());
            let (own, length, (children, parent)) =
                (front.own, self.length(front), pending[front.layer..].split_at_mut(1));
            let (parent_length, wide) = (self.length(&tree.fronts[front.parent]), own + length);
            let later = &front.places[..length - own - 1];
            parent[0].resize(if later.is_empty() { 0 } else { parent_length * parent_length }, zero);
            for member in 0..front.members {
                // The residuals from the fixed effects take the place of the dense columns.
                gram.clear();
                for row in 0..own {
                    let sum = |column: usize| sums.values[front.address(row, column) + member];
                    let fitted = coefficients.iter().zip(length - 1..);
                    let residual = fitted.fold(sum(front.size - 1), |rest, (&slope, at)| rest - sum(at) * slope.into());
                    gram.extend((0..length - 1).map(sum).chain([residual]));
                }
                T::add_multiple(&mut gram, 1.0.into(), &children[0]);
                // The rows [I + ΛᵀG_zz·Λ, Λᵀ, ΛᵀG_za].
                rows.clear();
                rows.resize(own * wide, zero);
                let blocks =
                    front.own_levels().map(|(component, position)| (&tree.components[component].places, position));
                for (places, position) in blocks.clone() {
                    for (row, column) in (position..).zip(places.clone()) {
                        product.clear();
                        product.resize(length, zero);
                        let out = &mut rows[row * wide..][..wide];
                        for (other, place) in (position..).zip(places.clone()) {
                            out[own + other] = at.factor(place, column).into();
                            T::add_multiple(&mut product, out[own + other], &gram[other * length..]);
                        }
                        out[2 * own..].copy_from_slice(&product[own..]);
                        for (places, position) in blocks.clone() {
                            for (out, column) in out[position..].iter_mut().zip(places.clone()) {
                                let terms = product[position..].iter().zip(places.clone());
                                *out = terms
                                    .fold(zero, |sum, (&value, place)| sum + value * at.factor(place, column).into());
                            }
                        }
                        out[row] = out[row] + 1.0.into();
                    }
                }
                whiten_rows(&mut rows, own);
                for column in 0..length - 1 {
                    product.clear();
                    product.resize(length, zero);
                    let from = if column < own { 0 } else { own };
                    for row in rows.chunks_exact(wide).filter(|row| row[own + column].to_f64() != 0.0) {
                        T::add_multiple(&mut product[from..], row[own + column], &row[own + from..]);
                    }
                    let Some(place) = column.checked_sub(own).map(|at| later[at]) else {
                        self.values.extend(product.iter().map(|value| value.to_f64()));
                        continue;
                    };
                    let out = &mut parent[0][place * parent_length..][..parent_length];
                    for (&at, &value) in later.iter().chain([&(parent_length - 1)]).zip(&product[own..]) {
                        out[at] = out[at] - value;
                    }
                }
            }
            if front.layer > 0 {
                // What the children left for later columns goes on to the parent.
                for (&place, row) in later.iter().zip(children[0].chunks_exact(length).skip(own)) {
                    let out = &mut parent[0][place * parent_length..][..parent_length];
                    for (&at, &value) in later.iter().chain([&(parent_length - 1)]).zip(&row[own..]) {
                        out[at] = out[at] + value;
                    }
                }
            }
            children[0].clear();
        }
    }

    /// Turns a front's [K B c] into its distribution, from that of its `parent`, whose rows have a length. Writes the rows
    /// of all its columns to `known`, for its children.
    fn go_down(
        &mut self,
        (index, front): (usize, &Front),
        (parent, parent_length): (&[f64], usize),
        known: &mut Vec<f64>,
    ) {
        let (own, length) = (front.own, self.length(front));
        let (later, mut of_later) = (&front.places[..length - own - 1], Vec::new());
        for &place in later {
            let row = &parent[place * parent_length..][..parent_length];
            of_later.extend(later.iter().chain([&(parent_length - 1)]).map(|&column| row[column]));
        }
        let values = &mut self.values[self.starts[index]..][..front.members * own * length];
        let mut products = vec![0.0; if later.is_empty() { 0 } else { own * (length - own) }];
        for rows in values.chunks_exact_mut(own * length).filter(|_| !later.is_empty()) {
            products.fill(0.0);
            for (row, product) in rows.chunks_exact(length).zip(products.chunks_exact_mut(length - own)) {
                let terms = row[own..].iter().zip(of_later.chunks_exact(length - own));
                terms.for_each(|(&factor, values)| f64::add_multiple(product, factor, values));
            }
            for row in rows.chunks_exact_mut(length) {
                let (covariances, coefficients) = row[..length - 1].split_at_mut(own);
                let terms = covariances.iter_mut().zip(products.chunks_exact(length - own));
                terms.for_each(|(out, product)| *out += f64::dot(coefficients, &product[..later.len()]));
            }
            for (row, product) in rows.chunks_exact_mut(length).zip(products.chunks_exact(length - own)) {
                row[own..length - 1].fill(0.0);
                f64::add_multiple(&mut row[own..], -1.0, product);
            }
        }
        if front.layer > 0 {
            values.clone_into(known);
            for (at, row) in of_later.chunks_exact(length - own).enumerate() {
                known.extend((0..own).map(|column| values[column * length + own + at]).chain(row.iter().copied()));
            }
        }
    }
}
