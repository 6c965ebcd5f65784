//! From a minimum to a fit, in the input's units.

use std::{f64::consts::TAU, sync::Arc};

use super::{evaluation::first, modes::Modes, search::Minimum, sums::LevelSums, tree::Tree};
use crate::{
    base::vectors::{add_multiple, length},
    numeric::{
        batch::Batch,
        fits::{FittedLevels, Outcome, RandomFit, Slot, Status, VarianceGradients},
        linalg::{
            double_double::{DoubleDouble, Real},
            tolerances::MAX_CONDITION,
        },
        moments::Counts,
    },
};

/// How a route holds the dense columns: each is the input's, less a centre and times a unit.
pub(super) struct Frame {
    pub centres: Vec<f64>,
    pub units: Vec<f64>,
}

/// What the fits of one part share.
pub(super) struct MixedPart<'a> {
    pub batch: &'a Batch<'a>,
    pub tree: &'a Tree,
    /// The terms that have estimates.
    pub kept: &'a [usize],
    pub counts: Counts,
    pub condition: f64,
    pub is_restricted: bool,
    /// If the effects of the levels are kept.
    pub levels: Option<Arc<FittedLevels>>,
}

impl MixedPart<'_> {
    fn rank(&self) -> usize {
        self.tree.dense - 1
    }

    /// Those of σ².
    pub fn freedom(&self) -> f64 {
        (self.counts.rows - if self.is_restricted { self.rank() } else { 0 }) as f64
    }

    /// The place of each dense column but the last among the coefficients.
    fn coefficients(&self) -> impl Iterator<Item = usize> + Clone {
        let first = usize::from(self.batch.intercept);
        (0..first).chain(self.kept.iter().map(move |term| first + term))
    }

    /// Writes the fit, and returns its outcome. A perfect one has errors of zero.
    pub fn write<T: Real>(
        &self,
        minimum: &Minimum,
        (sums, frame): (&LevelSums<'_, T>, &Frame),
        is_perfect: bool,
        slot: &mut Slot<'_>,
    ) -> Outcome {
        let (Minimum { at, evaluation, .. }, Frame { centres, units }) = (minimum, frame);
        let (rank, dense, width, freedom) = (self.rank(), self.tree.dense, slot.estimates.len(), self.freedom());
        let sigma = if is_perfect {
            0.0
        } else {
            1.0 / evaluation.inverse_root[dense * dense - 1] / units[rank] / freedom.sqrt()
        };
        let fixed = Vec::from_iter(evaluation.coefficients());
        let (slopes_from, gradients) = (usize::from(self.batch.intercept), self.gradients(minimum));
        let root = |row: usize, column: usize| evaluation.inverse_root[column * dense + row] * units[row];

        for values in [&mut *slot.estimates, slot.std_errors, slot.freedoms] {
            values.fill(f64::NAN);
        }
        slot.predictor.fill(0.0);
        let mut whitened = vec![0.0; rank];
        for (row, place) in self.coefficients().enumerate() {
            let estimate = |row: usize| fixed[row] * (units[row] / units[rank]);
            whitened.iter_mut().enumerate().for_each(|(column, out)| *out = root(row, column));
            slot.estimates[place] = estimate(row);
            if row < slopes_from {
                // The intercept is the value at the centre, less each slope times its term's centre.
                let mut at_zero = DoubleDouble::sum(centres[rank], estimate(0));
                slot.predictor.iter_mut().zip([at_zero.high, at_zero.low]).for_each(|(out, part)| *out = part);
                for (term, &centre) in centres[..rank].iter().enumerate().skip(1) {
                    at_zero = at_zero - DoubleDouble::from(estimate(term)) * centre.into();
                    whitened.iter_mut().enumerate().for_each(|(column, out)| *out -= centre * root(term, column));
                }
                slot.estimates[0] = at_zero.high;
            } else if let Some(centre) = slot.predictor.get_mut(2 + place - slopes_from) {
                *centre = centres[row];
            }
            slot.std_errors[place] = sigma * length(&whitened);
            slot.freedoms[place] = gradients.freedom(&whitened);
        }
        let keeps_covariance = !slot.covariance.is_empty();
        for (column, out) in (0..rank).zip((width > 0).then(|| slot.root(sigma)).flatten().into_iter().flatten()) {
            self.coefficients().enumerate().for_each(|(row, place)| out[place] = root(row, column));
        }

        let of_units: f64 =
            units[..rank].iter().filter(|unit| self.is_restricted && **unit != 1.0).map(|unit| unit.ln()).sum();
        let deviance = evaluation.log_determinant[0] - 2.0 * of_units - self.counts.log_weight
            + freedom * (1.0 + TAU.ln() + 2.0 * if is_perfect { f64::NAN } else { sigma.ln() });
        let (parameters, rows) = ((dense + self.tree.parameters.len()) as f64, self.counts.rows as f64);
        let criteria = [2.0, rows.ln()].map(|price| deviance + price * parameters);
        slot.figures.copy_from_slice(&[minimum.steps as f64, -deviance / 2.0, criteria[0], criteria[1]]);
        if let Some(out) = slot.random.as_deref_mut() {
            let modes = self.levels.as_ref().map(|_| self.effects(&Modes::new(sums, at, &fixed), sigma, units[rank]));
            *out = Some(Box::new(RandomFit {
                variances: self.variances(minimum, sigma),
                gradients: if keeps_covariance { gradients } else { VarianceGradients::default() },
                levels: self.levels.clone(),
                effects: modes.unwrap_or_default(),
            }));
        }

        // A variance of zero withdraws nothing, so it hides no status that does.
        let is_at_bound = at.is_singular() && !is_perfect && rank == width && self.condition <= MAX_CONDITION;
        let residual = sigma * (rows - rank as f64).sqrt();
        let outcome = Outcome::new(self.counts, rank, residual, f64::NAN, self.condition);
        Outcome { known_status: is_at_bound.then_some(Status::AtBound), ..outcome }
    }

    /// A combination's variance is σ²·wᵀ(XᵀV⁻¹X)⁻¹w, with σ² = r/ν. So its logarithm has the derivative ∂ln r − wᵀ·Uᵀ∂M·U·w
    /// for a whitened w of unit length. The parameters have the covariance 2·H⁻¹, and U_H turns them into independent ones.
    fn gradients(&self, Minimum { at, evaluation, inverse_root, .. }: &Minimum) -> VarianceGradients {
        let (rank, dense, count) = (self.rank(), self.tree.dense, self.tree.parameters.len());
        let mut values = vec![0.0; 1 + count * rank * rank];
        values[0] = self.freedom();
        for (out, column) in values[1..].chunks_exact_mut((rank * rank).max(1)).zip(inverse_root.chunks_exact(count)) {
            for (a, (entry, &[_, j])) in column.iter().zip(&self.tree.parameters).enumerate() {
                let (factor, whitened) = (entry * at.ratios[j], &evaluation.whitened[a * dense * dense..]);
                for (row, out) in out.chunks_exact_mut(rank).enumerate() {
                    add_multiple(out, -factor, &whitened[row * dense..]);
                    out[row] += factor * evaluation.log_rss[first(a)];
                }
            }
        }
        VarianceGradients { rank, values }
    }

    /// The covariances of each random term, in the order of [`RandomFit::variances`].
    fn variances(&self, Minimum { at, .. }: &Minimum, sigma: f64) -> Vec<f64> {
        let mut variances = Vec::with_capacity(self.tree.parameters.len());
        for term in 0..self.batch.random.len() {
            for component in self.tree.components.iter().filter(|component| component.term == term) {
                let (places, width) = (|| component.places.clone(), component.places.len());
                let factor = |row: usize, column: usize| {
                    let terms = places().zip(component.to_input.chunks_exact(width));
                    sigma * terms.map(|(place, to_input)| to_input[row] * at.factor(place, column)).sum::<f64>()
                };
                let pairs = (0..width).flat_map(|i| (i..width).map(move |j| (i, j)));
                variances.extend(pairs.map(|(i, j)| places().map(|k| factor(i, k) * factor(j, k)).sum::<f64>() + 0.0));
            }
        }
        variances
    }

    /// The levels' effects and errors, in the order of [`RandomFit::effects`]. The modes are in the target's `unit`.
    fn effects(&self, modes: &Modes, sigma: f64, unit: f64) -> Vec<f64> {
        let (tree, mut effects) = (self.tree, Vec::new());
        for (index, (term, factor)) in self.batch.random.iter().zip(&tree.factors).enumerate() {
            let (start, length) = (effects.len(), 2 * term.width());
            effects.resize(start + factor.count() * length, 0.0);
            for (component, keys) in tree.components.iter().zip(&tree.keys).filter(|(own, _)| own.term == index) {
                let width = component.places.len();
                for (home, out) in tree.homes[keys.clone()].iter().zip(effects[start..].chunks_exact_mut(length)) {
                    let (front, position) =
                        ((home.front as usize, &tree.fronts[home.front as usize]), home.position as usize);
                    for (at, out) in out[2 * component.first_in_term..].chunks_exact_mut(2).take(width).enumerate() {
                        let weight = |column: usize| component.to_input[column * width + at];
                        let (mut mode, mut variance) = (0.0, 0.0);
                        for i in at..width {
                            let row = modes.row(front, home.member as usize, position + i);
                            mode += weight(i) * row[row.len() - 1];
                            variance += weight(i) * (at..width).map(|j| weight(j) * row[position + j]).sum::<f64>();
                        }
                        out.copy_from_slice(&[
                            if sigma > 0.0 { mode / unit + 0.0 } else { 0.0 },
                            sigma * variance.max(0.0).sqrt(),
                        ]);
                    }
                }
            }
        }
        effects
    }
}
