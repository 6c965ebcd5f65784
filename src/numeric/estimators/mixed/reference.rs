//! The reference's deviance: Gaussian elimination on the mixed model equations, in double-double, from its own sums.
//!
//! It has no formula for any derivative. Each entry is a jet, and the product rule carries those along.

use super::{
    evaluation::{Evaluation, first, second},
    iterate::Iterate,
    modes::whiten_rows,
    results::Frame,
    sums::{LevelSums, unit_of},
    tree::{Front, Tree},
};
use crate::{
    base::progress::Progress,
    numeric::{
        batch::Sample,
        linalg::{
            double_double::{DoubleDouble, Real},
            tolerances::negligible_length,
        },
    },
};

const ZERO: DoubleDouble = DoubleDouble { high: 0.0, low: 0.0 };

pub(super) struct ReferenceRoute<'a> {
    pub sums: LevelSums<'a, DoubleDouble>,
    pub frame: Frame,
    sample: &'a Sample,
    /// The dense columns, with `None` for the intercept, and their Gram matrix.
    columns: Vec<Option<&'a [f64]>>,
    gram: Vec<DoubleDouble>,
    /// The product rule: entry k of a product of jets is the sum over these [k, x, y] of left[x]·right[y].
    rule: Vec<[usize; 3]>,
    is_restricted: bool,
}

/// A square matrix of jets, by row, then by place in the jet, then by column.
#[derive(Default)]
struct Jets {
    size: usize,
    length: usize,
    values: Vec<DoubleDouble>,
}

impl Jets {
    fn reset(&mut self, size: usize, length: usize) {
        (self.size, self.length) = (size, length);
        self.values.clear();
        self.values.resize(size * length * size, ZERO);
    }

    fn row(&mut self, row: usize, place: usize) -> &mut [DoubleDouble] {
        &mut self.values[(row * self.length + place) * self.size..][..self.size]
    }
}

impl<'a> ReferenceRoute<'a> {
    /// For the `kept` terms. The target is still to be [set](Self::set_target).
    pub fn new(tree: &'a Tree, sample: &'a Sample, kept: &[usize], is_restricted: bool) -> Self {
        let (dense, mut rule) = (tree.dense, vec![[0; 3]]);
        for a in 0..tree.parameters.len() {
            rule.extend([[first(a), 0, first(a)], [first(a), first(a), 0]]);
            for (b, both) in (0..=a).map(|b| (b, second(a, b))) {
                rule.extend([[both, 0, both], [both, first(a), first(b)], [both, first(b), first(a)], [both, both, 0]]);
            }
        }
        let mut columns = vec![None; dense - 1 - kept.len()];
        columns.extend(kept.iter().map(|&term| Some(&sample.terms[term][..])).chain([Some(&[][..])]));
        let (sums, gram) = (LevelSums::new(tree, &sample.weights), vec![ZERO; dense * dense]);
        let frame = Frame { centres: vec![0.0; dense], units: vec![1.0; dense] };
        let mut route = Self { sums, frame, sample, columns, gram, rule, is_restricted };
        (0..dense - 1).for_each(|at| route.sum_column(at));
        route
    }

    /// Takes the part's target at this `position`.
    pub fn set_target(&mut self, position: usize) {
        let last = self.columns.len() - 1;
        self.columns[last] = Some(&self.sample.targets[position]);
        self.sum_column(last);
    }

    /// Whether the fixed terms alone fit the target by the rank rule, given each kept term's relative rounding and then
    /// the target's. If so, it raises the residuals' sum of squares. That keeps M regular, and changes no coefficient.
    pub fn lift_perfect_fit(&mut self, epsilons: impl Iterator<Item = f64>) -> bool {
        let dense = self.columns.len();
        let square = self.gram[dense * dense - 1];
        self.gram[dense * dense - 1] = square + square + f64::from(square.high == 0.0).into();
        let (lift, root) = (self.gram[dense * dense - 1] - square, inverse_root(&self.gram));
        let (last, weight) = (&root[(dense - 1) * dense..], self.sample.prior_weights().iter().sum::<f64>());
        let rss = (DoubleDouble::from(1.0) / (last[dense - 1] * last[dense - 1]) - lift).high;
        let rounding = (usize::from(self.columns[0].is_none())..).zip(epsilons).map(|(at, epsilon)| {
            let mean = self.frame.centres[at] * self.frame.units[at] * weight.sqrt();
            (last[at].high / last[dense - 1].high).abs() * epsilon * self.gram[at * (dense + 1)].high.sqrt().hypot(mean)
        });
        let is_perfect = rss.max(0.0).sqrt() <= negligible_length(rounding.sum::<f64>());
        if !is_perfect {
            self.gram[dense * dense - 1] = square;
        }
        is_perfect
    }

    fn sum_column(&mut self, at: usize) {
        let Self { sums, frame, sample, columns, gram, .. } = self;
        let dense = columns.len();
        let weight_unit = libm::ldexp(1.0, libm::ilogb(unit_of(&sample.weights)) / 2);
        frame.units[at] = columns[at].map_or(1.0, unit_of) * weight_unit;
        if let (None, Some(values)) = (columns[0], columns[at]) {
            frame.centres[at] =
                values.iter().map(|value| (value - values[0]) / values.len() as f64).sum::<f64>() + values[0];
        }
        let value = |column: usize, row: usize| {
            let unit = frame.units[column];
            DoubleDouble::sum(columns[column].map_or(1.0, |values| values[row]) * unit, -frame.centres[column] * unit)
        };
        sums.set_dense(at, |row| value(at, row));
        let weight = |row: usize| DoubleDouble::from(sample.weights.get(row).copied().unwrap_or(1.0));
        let weighted = Vec::from_iter((0..sample.rows()).map(|row| weight(row) * value(at, row)));
        for other in 0..=at {
            let product =
                DoubleDouble::dot(&weighted, &Vec::from_iter((0..sample.rows()).map(|row| value(other, row))));
            (gram[at * dense + other], gram[other * dense + at]) = (product, product);
        }
    }

    /// Not finite if it is cancelled.
    pub fn evaluate(&self, at: &Iterate, progress: &Progress) -> Evaluation {
        let (tree, dense) = (self.sums.tree, self.sums.tree.dense);
        let (mut log_determinant, mut growth) = (vec![ZERO; first(tree.parameters.len())], 1.0_f64);
        let (mut pending, mut matrix) =
            (Vec::from_iter(tree.earlier_parameters.iter().map(|_| Jets::default())), Jets::default());
        for (index, front) in tree.fronts.iter().enumerate() {
            let length = first(tree.earlier_parameters[front.layer + 1]);
            let (earlier, later) = pending.split_at_mut(front.layer + 1);
            let (children, parent) = (&mut earlier[front.layer], &mut later[0]);
            if parent.values.is_empty() {
                parent
                    .reset(if index + 1 == tree.fronts.len() { dense } else { tree.fronts[front.parent].size }, length);
            }
            for member in 0..front.members {
                matrix.reset(front.size, length);
                let rows = matrix.values.chunks_exact_mut(length * front.size);
                for (row, given) in rows.zip(children.values.chunks_exact((children.length * front.size).max(1))) {
                    row[..given.len()].copy_from_slice(given);
                }
                growth = growth.max(self.assemble(&mut matrix, front, member, at));
                for pivot in (0..front.own).take_while(|_| front.own < 64 || progress.proceed().is_ok()) {
                    self.eliminate(&mut matrix, pivot, &mut log_determinant);
                }
                for (row, &out) in (front.own..).zip(&front.places) {
                    for place in 0..length {
                        let (out, values) = (parent.row(out, place), &matrix.row(row, place)[front.own..]);
                        front.places.iter().zip(values).for_each(|(&column, &value)| out[column] = out[column] + value);
                    }
                }
            }
            children.values.clear();
        }

        let mut matrix = pending.pop().unwrap_or_default();
        for (row, products) in self.gram.chunks_exact(dense).enumerate() {
            DoubleDouble::add_multiple(matrix.row(row, 0), 1.0.into(), products);
        }
        let (root, whitened) = whiten(&mut matrix, tree.parameters.len());
        let (mut log_rss, mut unused) = (vec![ZERO; log_determinant.len()], log_determinant.clone());
        for pivot in 0..dense - 1 {
            self.eliminate(&mut matrix, pivot, if self.is_restricted { &mut log_determinant } else { &mut unused });
        }
        self.eliminate(&mut matrix, dense - 1, &mut log_rss);
        let [log_determinant, log_rss, inverse_root, whitened] = [log_determinant, log_rss, root, whitened]
            .map(|all| Vec::from_iter(all.into_iter().map(|own| own.high + own.low)));
        // As on the fast route, but for the last rounding to f64.
        let entries = inverse_root.iter().enumerate();
        growth += entries.map(|(at, entry)| entry * self.gram[at % dense * (dense + 1)].high * entry).sum::<f64>();
        let error = 16.0 * (f64::ROUNDOFF + DoubleDouble::ROUNDOFF * growth);
        let error = if progress.proceed().is_ok() { error } else { f64::NAN };
        Evaluation { log_determinant, log_rss, inverse_root, whitened, error }
    }

    /// Adds a member's sums G, and turns that into the matrix whose own rows are I + Ψ·G, in the iterate's basis. Returns
    /// the largest entry that its own sums bring to the diagonal.
    fn assemble(&self, matrix: &mut Jets, front: &Front, member: usize, at: &Iterate) -> f64 {
        let (tree, width, size, length) = (self.sums.tree, at.pivots.len(), matrix.size, matrix.length);
        let sum = |own: usize, column: usize| self.sums.values[front.address(own, column) + member];
        for (own, column) in (0..front.own).flat_map(|own| (own..size).map(move |column| (own, column))) {
            let total = matrix.row(own, 0)[column] + sum(own, column);
            (matrix.row(own, 0)[column], matrix.row(column, 0)[own]) = (total, total);
        }
        let (mut growth, mut copy) = (0.0_f64, Vec::new());
        for (component, position) in front.own_levels() {
            let places = tree.components[component].places.clone();
            let basis = |column: usize| at.basis[column * width..][places.clone()].iter().map(|&entry| entry.into());
            let scale: f64 = places.clone().map(|column| 1.0 + at.pivots[column].powi(2)).sum();
            growth = (position..position + places.len()).fold(growth, |most, own| most.max(scale * sum(own, own).high));
            for row in matrix.values.chunks_exact_mut(size) {
                row[position..][..places.len()].clone_into(&mut copy);
                for (out, column) in row[position..].iter_mut().zip(places.clone()) {
                    *out = DoubleDouble::dot_of(copy.iter().copied(), basis(column));
                }
            }
            let rows = &mut matrix.values[position * length * size..][..places.len() * length * size];
            copy.clear();
            copy.resize(rows.len(), ZERO);
            for (out, column) in copy.chunks_exact_mut(length * size).zip(places.clone()) {
                let terms = rows.chunks_exact(length * size).zip(basis(column));
                terms.for_each(|(row, factor)| DoubleDouble::add_multiple(out, factor, row));
            }
            rows.fill(ZERO);
            let mut add = |[i, j]: [usize; 2], entry: usize, factor: DoubleDouble| {
                let row = |own: usize, place: usize| ((own - places.start) * length + place) * size;
                for &[place, _, y] in self.rule.iter().filter(|term| term[1] == entry && term[0] < length) {
                    DoubleDouble::add_multiple(&mut rows[row(i, place)..][..size], factor, &copy[row(j, y)..]);
                }
            };
            places.clone().for_each(|i| add([i, i], 0, DoubleDouble::from(at.ratios[i]) * at.ratios[i].into()));
            for (a, &[i, j]) in tree.parameters.iter().enumerate().filter(|(_, [i, _])| places.contains(i)) {
                [[i, j], [j, i]].into_iter().for_each(|entry| add(entry, first(a), 1.0.into()));
            }
        }
        (0..front.own).for_each(|own| matrix.row(own, 0)[own] = matrix.row(own, 0)[own] + 1.0.into());
        growth
    }

    /// Subtracts multiples of the pivot's row from the later ones, and adds the pivot's logarithm to a jet.
    fn eliminate(&self, matrix: &mut Jets, pivot: usize, logarithms: &mut [DoubleDouble]) {
        let (size, length) = (matrix.size, matrix.length);
        let rule = &self.rule[..self.rule.partition_point(|term| term[0] < length)];
        let (earlier, later) = matrix.values.split_at_mut((pivot + 1) * length * size);
        let own = |place: usize| &earlier[(pivot * length + place) * size..][pivot..size];
        let reciprocal = DoubleDouble::from(1.0) / own(0)[0];
        logarithms[0] = logarithms[0] + own(0)[0].high.ln().into();
        for a in (0..).take_while(|&a| first(a) < length) {
            let slope = |a: usize| own(first(a))[0] * reciprocal;
            logarithms[first(a)] = logarithms[first(a)] + slope(a);
            for (b, place) in (0..=a).map(|b| (b, second(a, b))) {
                logarithms[place] = logarithms[place] + own(place)[0] * reciprocal - slope(a) * slope(b);
            }
        }
        // The rule's last term for an entry has that entry of the multiple, which is then the only one still unknown.
        let mut multiple = vec![ZERO; length];
        for row in later.chunks_exact_mut(length * size) {
            for &[place, x, y] in rule {
                let row = &mut row[place * size..][pivot..size];
                if y == 0 {
                    multiple[x] = row[0] * reciprocal;
                }
                if multiple[x].high != 0.0 {
                    DoubleDouble::add_multiple(row, -multiple[x], own(y));
                }
            }
        }
    }
}

/// The upper triangle U with U·Uᵀ the inverse of a matrix, by column.
fn inverse_root(matrix: &[DoubleDouble]) -> Vec<DoubleDouble> {
    let (size, mut rows) = (matrix.len().isqrt(), Vec::new());
    for (row, values) in matrix.chunks_exact(size).enumerate() {
        rows.extend(values.iter().copied().chain((0..size).map(|column| f64::from(column == row).into())));
    }
    whiten_rows(&mut rows, size);
    rows.chunks_exact(2 * size).flat_map(|row| &row[size..]).copied().collect()
}

/// U with U·Uᵀ = M⁻¹, and Uᵀ·∂M·U for each parameter.
fn whiten(matrix: &mut Jets, parameters: usize) -> (Vec<DoubleDouble>, Vec<DoubleDouble>) {
    let (size, mut whitened) = (matrix.size, Vec::new());
    let root = inverse_root(&Vec::from_iter((0..size).flat_map(|row| matrix.row(row, 0).to_vec())));
    for (a, left) in (0..parameters).flat_map(|a| root.chunks_exact(size).map(move |left| (a, left))) {
        let product = Vec::from_iter((0..size).map(|row| DoubleDouble::dot(matrix.row(row, first(a)), left)));
        whitened.extend(root.chunks_exact(size).map(|right| DoubleDouble::dot(&product, right)));
    }
    (root, whitened)
}
