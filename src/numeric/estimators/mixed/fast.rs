//! The fast route's deviance: a part's moments, less what the tree's fronts take from them.

use pulp::{Simd, WithSimd};

use super::{
    evaluation::{Evaluation, first, packed, second},
    fronts,
    iterate::Iterate,
    leaves,
    results::Frame,
    sums::LevelSums,
    tree::Tree,
};
use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::Vectors,
    },
    numeric::{
        batch::Sample,
        linalg::{cholesky, double_double::Real, tolerances::summation_error},
        moments::Moments,
    },
};

pub(super) struct FastRoute<'a> {
    pub sums: LevelSums<'a, f64>,
    pub frame: Frame,
    moments: &'a Moments,
    /// The moments' column of each dense one, or `None` for the intercept.
    columns: Vec<Option<usize>>,
    /// The triangle of AᵀWA, and the error of each column's products.
    pub gram: Vec<f64>,
    errors: Vec<f64>,
    /// The relative error of a level's sums, and each component's largest sum of squares in a level.
    summation_error: f64,
    largest: Vec<f64>,
    is_restricted: bool,
    /// For each layer, the jets of triangles that the children of its current front have left; and then those of M.
    pending: Vec<Vec<f64>>,
}

impl<'a> FastRoute<'a> {
    /// For the `kept` terms. The target is still to be [set](Self::set_target).
    pub fn new(tree: &'a Tree, sample: &'a Sample, moments: &'a Moments, kept: &[usize], is_restricted: bool) -> Self {
        let (sums, intercept) = (LevelSums::new(tree, &sample.weights), tree.dense > kept.len() + 1);
        let (mut largest, mut most_rows) = (Vec::new(), 0);
        for (component, keys) in tree.components.iter().zip(&tree.keys) {
            let squares = tree.homes[keys.clone()].iter().map(|home| {
                let (front, own) = (&tree.fronts[home.front as usize], home.position as usize);
                let square = |at: usize| sums.values[front.address(own + at, own + at) + home.member as usize];
                (0..component.columns.len()).map(square).sum()
            });
            largest.push(squares.fold(0.0, f64::max));
        }
        for factor in &tree.factors {
            let mut rows = vec![0; factor.count()];
            factor.of_row.iter().for_each(|&level| rows[level as usize] += 1);
            most_rows = rows.into_iter().fold(most_rows, usize::max);
        }
        let columns = intercept.then_some(None).into_iter().chain(kept.iter().copied().map(Some)).chain([None]);
        let mut route = Self {
            sums,
            frame: Frame { centres: vec![0.0; tree.dense], units: vec![1.0; tree.dense] },
            moments,
            columns: columns.collect(),
            gram: vec![0.0; packed(tree.dense, 0)],
            errors: vec![0.0; tree.dense],
            summation_error: summation_error(most_rows, tree.dense),
            largest,
            is_restricted,
            pending: vec![Vec::new(); tree.earlier_parameters.len()],
        };
        if intercept {
            route.sums.set_dense(0, |_| 1.0);
            route.gram[0] = moments.counts.weight;
            route.errors[0] = route.summation_error * moments.counts.weight;
        }
        for (at, &term) in (usize::from(intercept)..).zip(kept) {
            route.set_column(at, term, &sample.terms[term]);
        }
        route
    }

    /// Takes the part's target at this `position`.
    pub fn set_target(&mut self, position: usize, values: &[f64]) {
        self.set_column(self.columns.len() - 1, self.moments.terms + position, values);
    }

    fn set_column(&mut self, at: usize, column: usize, values: &[f64]) {
        let (moments, weight) = (self.moments, self.moments.counts.weight);
        self.columns[at] = Some(column);
        let centre = if self.columns[0].is_none() { moments.columns[column].mean() } else { 0.0 };
        self.frame.centres[at] = centre;
        self.sums.set_dense(at, |row| values[row] - centre);
        let mean = -moments.columns[column].deviation(centre);
        for (other, own) in self.columns[..=at].iter().enumerate() {
            self.gram[packed(at, other)] = match *own {
                None => weight * mean,
                Some(own) => {
                    moments.gram(own, column, true)
                        - weight * mean * moments.columns[own].deviation(self.frame.centres[other])
                }
            };
        }
        self.errors[at] = moments.columns[column].error + self.summation_error * self.gram[packed(at, at)];
    }

    pub fn evaluate(&mut self, at: &Iterate) -> Evaluation {
        let tree = self.sums.tree;
        let mut log_determinant = vec![0.0; first(tree.parameters.len())];
        Vectors::default().dispatch(Elimination { route: self, at, log_determinant: &mut log_determinant });
        let jets = self.pending.last_mut().expect("M comes last");
        jets.iter_mut().zip(&self.gram).for_each(|(sum, product)| *sum += product);
        let mut evaluation = profile(tree, jets, log_determinant, self.is_restricted);
        jets.clear();

        // A product that is off by √(eᵢ·eⱼ) moves a variance by Σ eⱼ·M⁻¹ⱼⱼ of itself, as in least squares. A level's S and F
        // are differences that are up to ‖C‖²·tr ZᵀWZ times smaller than their terms.
        let (dense, width) = (tree.dense, tree.width());
        let entries = evaluation.inverse_root.chunks_exact(dense).flat_map(|column| column.iter().zip(&self.errors));
        let of_dense: f64 = entries.map(|(entry, error)| entry * error * entry).sum();
        let growth = tree.components.iter().zip(&self.largest).map(|(component, largest)| {
            let columns = &at.basis[component.places.start * width..component.places.end * width];
            largest * f64::dot(columns, columns)
        });
        evaluation.error = of_dense + self.summation_error * growth.sum::<f64>();
        evaluation
    }
}

struct Elimination<'a, 'b> {
    route: &'a mut FastRoute<'b>,
    at: &'a Iterate,
    log_determinant: &'a mut [f64],
}

impl WithSimd for Elimination<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { route: FastRoute { sums: LevelSums { tree, values, .. }, pending, .. }, at, log_determinant } = self;
        let (zero, mut vectors, mut scalars) = (Vector::from_fn(simd, |_| 0.0), Vec::new(), Vec::new());
        for (index, front) in tree.fronts.iter().enumerate() {
            let (earlier, later) = pending.split_at_mut(front.layer + 1);
            let (jets, parent) = (&mut earlier[front.layer], &mut later[0]);
            if front.own == 0 {
                return std::mem::swap(jets, parent);
            }
            let size = if index + 1 == tree.fronts.len() { tree.dense } else { tree.fronts[front.parent].size };
            parent.resize(first(tree.earlier_parameters[front.layer + 1]) * packed(size, 0), 0.0);
            // A width that is known at compile time unrolls the loops.
            macro_rules! in_lanes {
                ($own:expr) => {
                    leaves::eliminate(
                        (tree, front, $own),
                        at,
                        (zero, S::F64_LANES),
                        #[inline(always)]
                        |address| zero.with_lanes(&values[address..][..S::F64_LANES]),
                        #[inline(always)]
                        |sum| sum.total().get(0),
                        &mut vectors,
                        parent,
                        log_determinant,
                    )
                };
            }
            match (front.layer, front.takes_lanes(), front.own) {
                (0, true, 1) => in_lanes!(1),
                (0, true, 2) => in_lanes!(2),
                (0, true, own) => in_lanes!(own),
                (0, false, _) => eliminate_singly((tree, index), at, values, &mut scalars, parent, log_determinant),
                _ => fronts::eliminate((tree, front), at, (values, jets), parent, log_determinant),
            }
            jets.clear();
        }
    }
}

#[inline(never)]
fn eliminate_singly(
    (tree, front): (&Tree, usize),
    at: &Iterate,
    sums: &[f64],
    scratch: &mut Vec<f64>,
    parent: &mut [f64],
    log_determinant: &mut [f64],
) {
    let (front, load) = (&tree.fronts[front], |address: usize| sums[address]);
    leaves::eliminate((tree, front, front.own), at, (0.0, 1), load, |sum| sum, scratch, parent, log_determinant);
}

/// Eliminates the fixed effects from the `jets` of M. With Aₐ = Uᵀ·∂ₐM·U, the logarithm of the determinant of a leading
/// block of M has the derivatives tr Aₐ and tr Aₐᵦ − tr(Aₐ·Aᵦ) over that block, and r = |M| / |XᵀV⁻¹X|.
fn profile(tree: &Tree, jets: &[f64], mut log_determinant: Vec<f64>, is_restricted: bool) -> Evaluation {
    let (dense, parameters, last) = (tree.dense, tree.parameters.len(), tree.dense - 1);
    let (square, length) = (dense * dense, packed(dense, 0));
    let unpack = |place: usize, out: &mut [f64]| {
        for (i, row) in out.chunks_exact_mut(dense).enumerate() {
            row.iter_mut().enumerate().for_each(|(j, out)| *out = jets[place * length + packed(i.max(j), i.min(j))]);
        }
    };
    let (mut scratch, mut inverse_root) = (vec![0.0; square + 2 * length], vec![0.0; square]);
    let (matrix, inverses) = scratch.split_at_mut(square);
    unpack(0, matrix);
    cholesky::factorise(matrix, &mut inverse_root, dense, |_| 1.0);
    let (mut log_rss, restricted) = (vec![0.0; log_determinant.len()], f64::from(is_restricted));
    log_rss[0] = 2.0 * matrix[square - 1].ln();
    log_determinant[0] += restricted * (0..last).map(|j| 2.0 * matrix[j * (dense + 1)].ln()).sum::<f64>();

    // The triangles of Σ u·uᵀ over the columns of U for X and for y, doubled off the diagonal, give the traces.
    for (j, column) in inverse_root.chunks_exact(dense).enumerate() {
        let out = &mut inverses[if j == last { length } else { 0 }..];
        for x in 0..=j {
            let row = &mut out[packed(x, 0)..packed(x + 1, 0)];
            row.iter_mut().zip(column).for_each(|(out, entry)| *out += 2.0 * column[x] * entry);
            row[x] -= column[x] * column[x];
        }
    }
    for (place, triangle) in jets.chunks_exact(length).enumerate().skip(1) {
        log_determinant[place] += restricted * f64::dot(triangle, &inverses[..length]);
        log_rss[place] = f64::dot(triangle, &inverses[length..]);
    }
    let mut whitened = vec![0.0; parameters * square];
    for a in 0..parameters {
        unpack(first(a), matrix);
        matrix.chunks_exact_mut(dense).for_each(|column| cholesky::whiten(&inverse_root, column));
        for (i, column) in whitened[a * square..][..square].chunks_exact_mut(dense).enumerate() {
            column.iter_mut().enumerate().for_each(|(j, entry)| *entry = matrix[j * dense + i]);
            cholesky::whiten(&inverse_root, column);
        }
        for b in 0..=a {
            let column = |own: usize, j: usize| &whitened[own * square + j * dense..][..dense];
            let product = |j: usize| f64::dot(&column(a, j)[..last], column(b, j));
            log_determinant[second(a, b)] -= restricted * (0..last).map(product).sum::<f64>();
            log_rss[second(a, b)] -= 2.0 * product(last) + column(a, last)[last] * column(b, last)[last];
        }
    }
    Evaluation { log_determinant, log_rss, inverse_root, whitened, error: 0.0 }
}
