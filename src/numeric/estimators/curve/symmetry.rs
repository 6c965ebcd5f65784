//! The changes of sign and exchanges of parameters that leave a curve as it is, and the choice among the solutions that
//! they relate.
//!
//! A change of the nonlinear parameters is a symmetry if the linear ones can make up for it, as A and B change places
//! when a logistic's scale changes its sign. That is tested at arbitrary points.

use std::cmp::Ordering;

use nalgebra::DMatrix;

use super::{CurveModel, Parameters};
use crate::{
    base::vectors::scattered,
    numeric::expression::{Graph, NodeId, Program},
};

/// The most nonlinear parameters in a part that is exchanged with another.
const MAX_PART: u32 = 4;

/// The most changes that are tested.
const MAX_TESTS: usize = 4096;

/// For each parameter, its new value as a sum of multiples of the old ones.
type Symmetry = Vec<Vec<(usize, f64)>>;

pub(crate) struct Symmetries {
    generators: Vec<Symmetry>,
    /// The nonlinear parameters whose sign alone can change, a bit for each.
    pub unsigned: u64,
}

impl Symmetries {
    pub fn find(graph: &mut Graph, root: NodeId, [width, features]: [usize; 2], linear: usize) -> Self {
        let mut outputs = Vec::from_iter((0..linear).map(|at| graph.derivative(root, at)));
        outputs.push(root);
        let (program, rows) = (Program::new(graph, [width, features], &outputs), 2 * linear + 6);
        // The squares keep the points of one sequence from lying on a lattice.
        let arbitrary = |index: usize| scattered(index * index + 1);
        let inputs = Vec::from_iter((0..features * rows).map(|at| 0.2 + 3.0 * arbitrary(at + 100)));
        let inputs = Vec::from_iter(inputs.chunks_exact(rows));
        let evaluate = |point: &[f64]| {
            let mut values = Vec::new();
            program.evaluate(point, &inputs, rows, &mut values);
            DMatrix::from_vec(rows, linear + 1, values)
        };
        let point = Vec::from_iter((0..width).map(|at| if at < linear { 0.0 } else { 0.4 + 2.0 * arbitrary(at) }));
        let before = evaluate(&point);

        let (mut generators, mut unsigned) = (Vec::new(), 0);
        let changes = changes(graph, root, linear, width);
        for change in changes.into_iter().take(if before.sum().is_finite() { MAX_TESTS } else { 0 }) {
            let flipped = (0..width).map(|at| u64::from(change[at].1 < 0.0) << at).sum::<u64>();
            if flipped & unsigned != 0 {
                continue;
            }
            let after = evaluate(&Vec::from_iter(change.iter().map(|&(from, sign)| sign * point[from])));
            let Some(mixing) = mixing(&before, &after) else { continue };
            let mut symmetry = Vec::from_iter(change.into_iter().map(|entry| vec![entry]));
            for (at, row) in mixing.row_iter().enumerate() {
                symmetry[at] = row.iter().copied().enumerate().filter(|(_, factor)| *factor != 0.0).collect();
            }
            unsigned |= if flipped.count_ones() == 1 { flipped } else { 0 };
            generators.push(symmetry);
        }
        Self { generators, unsigned }
    }
}

/// The matrix of whole numbers that takes the linear parameters from before a change to after it, if there is one. The
/// columns are the curve's derivatives by those, and then the rest of the curve.
fn mixing(before: &DMatrix<f64>, after: &DMatrix<f64>) -> Option<DMatrix<f64>> {
    let linear = before.ncols() - 1;
    let is_same = |a: f64, b: f64| (a - b).abs() <= 1e-11 * a.abs().max(b.abs()) + 1e-14;
    let same_columns = |from: usize, to: usize, sign: f64| {
        before.column(from).iter().zip(after.column(to)).all(|(a, b)| is_same(*a, sign * b))
    };
    same_columns(linear, linear, 1.0).then_some(())?;
    let mut mixing = DMatrix::zeros(linear, linear);
    for from in 0..linear {
        // A column becomes another, or the sum or difference of two, as 1 − p does from a constant and p.
        let signed = || (0..linear).flat_map(|to| [(to, 1.0), (to, -1.0)]);
        if let Some((to, sign)) = signed().find(|&(to, sign)| same_columns(from, to, sign)) {
            mixing[(to, from)] = sign;
            continue;
        }
        let is_sum = |&((a, s), (b, t)): &((usize, f64), (usize, f64))| {
            (0..before.nrows()).all(|row| is_same(before[(row, from)], s * after[(row, a)] + t * after[(row, b)]))
        };
        let (first, second) = signed().flat_map(|first| signed().map(move |second| (first, second))).find(is_sum)?;
        [first, second].into_iter().for_each(|(to, sign)| mixing[(to, from)] += sign);
    }
    Some(mixing)
}

/// The changes to try, as each parameter's source and sign: of one, two or three signs, and then exchanges of the
/// parameters of two subexpressions.
fn changes(graph: &Graph, root: NodeId, linear: usize, width: usize) -> Vec<Vec<(usize, f64)>> {
    let members = |set: u64| Vec::from_iter((linear..width).filter(|at| set >> at & 1 == 1));
    let sets = graph.needed(&[root], &[]).into_iter().map(|id| graph.parameters_of(id) >> linear << linear);
    let mut parts = Vec::from_iter(sets.filter(|set| (1..=2 * MAX_PART).contains(&set.count_ones())));
    parts.sort_by_key(|set| (set.count_ones(), *set));
    parts.dedup();
    let identity = Vec::from_iter((0..width).map(|at| (at, 1.0)));
    let mut changes = Vec::new();
    for part in parts.iter().filter(|part| part.count_ones() <= MAX_PART).map(|&part| members(part)) {
        for signs in 1..1_usize << part.len() {
            let mut change = identity.clone();
            part.iter().enumerate().filter(|(bit, _)| signs >> bit & 1 == 1).for_each(|(_, &at)| change[at].1 = -1.0);
            changes.extend((!changes.contains(&change)).then_some(change));
        }
    }
    let mut pairs = Vec::from_iter(parts.iter().flat_map(|a| parts.iter().map(move |b| (a & !b, b & !a))));
    pairs.retain(|(a, b)| a < b && a.count_ones() == b.count_ones() && a.count_ones() <= MAX_PART);
    pairs.sort_unstable();
    pairs.dedup();
    for (first, second) in pairs.into_iter().map(|(a, b)| (members(a), members(b))) {
        // Each permutation is a number in the factorial system.
        for mut code in 0..(1..=first.len()).product() {
            let (mut change, mut left) = (identity.clone(), second.clone());
            for &at in &first {
                let choice = code % left.len();
                code /= left.len();
                change.swap(at, left.remove(choice));
            }
            changes.push(change);
        }
    }
    changes
}

impl CurveModel {
    /// Replaces a solution with the best of those that are the same curve, and tells whether that is another.
    pub(super) fn canonicalise(&self, point: &mut Parameters, given: &Parameters) -> bool {
        let (generators, original) = (&self.symmetries.generators, *point);
        for _ in 0..if generators.is_empty() { 0 } else { 4 * self.width().pow(2) } {
            let others = generators.iter().map(|symmetry| {
                let mut other = *point;
                for (out, terms) in other.iter_mut().zip(symmetry) {
                    *out = terms.iter().map(|&(from, factor)| factor * point[from]).sum();
                }
                other
            });
            let mut allowed = others.filter(|other| (0..self.width()).all(|at| self.clamp(at, other[at]) == other[at]));
            let Some(better) = allowed.find(|other| self.preference(other, point, given).is_lt()) else { break };
            *point = better;
        }
        point[..self.width()] != original[..self.width()]
    }

    /// The nearer to the starts comes first: in the locations, then in the other nonlinear parameters, and then in the
    /// linear ones. After that it is the one with fewer negative scales, and then the one whose parameters rise.
    fn preference(&self, first: &Parameters, second: &Parameters, given: &Parameters) -> Ordering {
        let (locations, linear) = (self.starts.locations, (1_u64 << self.linear) - 1);
        let members = |set: u64| (0..self.width()).filter(move |at| set >> at & 1 == 1);
        let scales = !(locations | linear);
        for set in [locations, scales, linear] {
            let moved = || members(set).filter(|&at| !given[at].is_nan() && first[at] != second[at]);
            let [a, b] = [first, second].map(|point| moved().map(|at| (point[at] - given[at]).powi(2)).sum::<f64>());
            if (a - b).abs() > 1e-12 * (a + b) {
                return a.total_cmp(&b);
            }
        }
        let negatives = |point: &Parameters| members(scales).filter(|&at| point[at] < 0.0).count();
        let differing = members(locations).chain(members(scales)).find(|&at| first[at] != second[at]);
        negatives(first)
            .cmp(&negatives(second))
            .then(differing.map_or(Ordering::Equal, |at| first[at].total_cmp(&second[at])))
    }
}
