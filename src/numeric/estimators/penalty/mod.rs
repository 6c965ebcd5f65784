//! Ridge, lasso, elastic net and non-negative fits, from the moments alone.

mod descent;

use descent::Problem;
use nalgebra::{DMatrix, DVector};

use crate::numeric::{
    batch::Part,
    fits::{Outcome, Route, Sheet, Slot, Status},
    moments::{Counts, HUGE, Moments},
    reference::RANK_MARGIN,
};

/// How many roundings of the target a constrained estimate may be off.
const COARSENESS: f64 = 1e3;

/// A penalty on the slopes, or a bound. The objectives are scikit-learn's, and the intercept is free.
#[derive(Clone, Copy, Debug, Default)]
pub struct Penalty {
    /// The objective is ½·Σ w·r² + l1·Σ|b| + ½·l2·Σb².
    pub(crate) l1: f64,
    pub(crate) l2: f64,
    /// Whether both are multiplied by the sum of the weights, as in scikit-learn's lasso but not its ridge.
    pub(crate) per_weight: bool,
    pub(crate) non_negative: bool,
    /// Whether they apply to the coefficients of terms scaled to unit variance.
    pub(crate) standardize: bool,
}

/// A part's moments in a form that no scale can overflow. The columns are the terms, then the targets.
pub(crate) struct Standardised {
    pub counts: Counts,
    pub root_weight: f64,
    pub means: Vec<f64>,
    /// About the mean; zero for a column that is constant to the rounding of the input.
    pub lengths: Vec<f64>,
    /// Of each term with each column; zero where either is constant.
    pub correlations: DMatrix<f64>,
}

impl Standardised {
    /// Whether a column with this centred length is constant, given how far rounding may have moved it.
    pub fn is_constant(length: f64, rounding: f64) -> bool {
        length <= 2.0 * RANK_MARGIN * rounding
    }

    /// `product` is the centred product of a term with a later column.
    pub fn correlations(terms: usize, lengths: &[f64], product: impl Fn(usize, usize) -> f64) -> DMatrix<f64> {
        DMatrix::from_fn(terms, lengths.len(), |i, j| match lengths[i] * lengths[j] {
            0.0 => 0.0,
            _ if i == j => 1.0,
            both => product(i.min(j), i.max(j)) / both,
        })
    }

    /// `None` where the moments are out of range, or too coarse to tell whether a column is constant.
    pub fn of(moments: &Moments, epsilons: impl Iterator<Item = f64>) -> Option<Self> {
        let weight = moments.counts.weight;
        let mut lengths = Vec::with_capacity(moments.columns.len());
        for (column, epsilon) in moments.columns.iter().zip(epsilons) {
            let uncentred = (column.square + weight * column.mean().powi(2)).sqrt();
            if Self::is_constant((column.square + column.error).sqrt(), epsilon * uncentred) && uncentred < HUGE {
                lengths.push(0.0);
            } else if column.square < HUGE && column.error < 1e-11 * column.square {
                lengths.push(column.square.sqrt());
            } else {
                return None;
            }
        }
        (1.0 / HUGE..HUGE).contains(&weight).then(|| Self {
            counts: moments.counts,
            root_weight: weight.sqrt(),
            means: moments.columns.iter().map(|column| column.mean()).collect(),
            correlations: Self::correlations(moments.terms, &lengths, |i, j| moments.product(i, j)),
            lengths,
        })
    }
}

impl Penalty {
    /// No penalty: least squares, for use with [`Self::non_negative`].
    pub fn none() -> Self {
        Self::default()
    }

    /// Minimises Σ w·r² + `alpha`·Σ b².
    pub fn ridge(alpha: f64) -> Self {
        Self { l2: alpha, ..Self::none() }
    }

    /// Minimises Σ w·r² / 2W + `alpha`·Σ |b|, where W is the sum of the weights.
    pub fn lasso(alpha: f64) -> Self {
        Self::elastic_net(alpha, 1.0)
    }

    /// Minimises Σ w·r² / 2W + `alpha`·(`l1_ratio`·Σ |b| + (1 - `l1_ratio`)·Σ b² / 2).
    pub fn elastic_net(alpha: f64, l1_ratio: f64) -> Self {
        Self { l1: alpha * l1_ratio, l2: alpha * (1.0 - l1_ratio), per_weight: true, ..Self::none() }
    }

    /// Keeps every slope at or above zero.
    pub fn non_negative(self) -> Self {
        Self { non_negative: true, ..self }
    }

    /// Penalises the terms scaled to unit variance. The estimates stay in their own units.
    pub fn standardized(self) -> Self {
        Self { standardize: true, ..self }
    }

    /// Whether there is a penalty, and not only a bound.
    pub(crate) fn shrinks(&self) -> bool {
        self.l1 > 0.0 || self.l2 > 0.0
    }

    /// Writes the part's fits. Without a penalty, `sheet` must hold their least-squares answers:
    /// a term that those leave out stays out, and one that is within the bounds stands.
    pub(crate) fn answer(
        &self,
        moments: &Standardised,
        intercept: bool,
        part: Part<'_>,
        route: Route,
        sheet: &mut Sheet<'_>,
    ) {
        for (column, &target) in (moments.correlations.nrows()..).zip(part.targets) {
            let mut slot = sheet.slot(part.group, target);
            let out_of_bounds =
                self.non_negative && slot.estimates[usize::from(intercept)..].iter().any(|estimate| *estimate < 0.0);
            slot.std_errors.fill(f64::NAN);
            if self.shrinks() || out_of_bounds {
                let outcome = self.fit(moments, column, intercept, &mut slot);
                slot.finish(outcome, route, None);
            }
        }
    }

    fn fit(&self, moments: &Standardised, column: usize, intercept: bool, slot: &mut Slot<'_>) -> Outcome {
        let (terms, first) = (moments.correlations.nrows(), usize::from(intercept));
        let left_out = |term: usize| !self.shrinks() && slot.estimates[first + term].is_nan();
        // Each column as a unit vector: so much of it along its centred part, and so much along the constant.
        let split = |column: usize| {
            let constant = if intercept { 0.0 } else { moments.means[column] * moments.root_weight };
            match moments.lengths[column].hypot(constant) {
                length if length == 0.0 || (column < terms && left_out(column)) => (0.0, 0.0, 0.0),
                length => (length, moments.lengths[column] / length, constant / length),
            }
        };
        let (columns, target): (Vec<_>, _) = ((0..terms).map(split).collect(), split(column));
        let cosine = |i: usize, j: usize, other: (f64, f64, f64)| {
            moments.correlations[(i, j)] * columns[i].1 * other.1 + columns[i].2 * other.2
        };
        let root = if self.per_weight { moments.root_weight } else { 1.0 };
        // What the penalty sees of a coefficient of 1 on the unit vector.
        let reach = |term: usize| {
            let deviation = moments.lengths[term] / moments.root_weight;
            root * if self.standardize && deviation > 0.0 { deviation } else { 1.0 } / columns[term].0
        };
        let capped = |penalty: f64, factor: f64| if penalty == 0.0 { 0.0 } else { (penalty * factor).min(HUGE) };
        let problem = Problem {
            gram: DMatrix::from_fn(terms, terms, |i, j| cosine(i, j, columns[j])),
            cross: DVector::from_fn(terms, |i, _| cosine(i, column, target)),
            l1: DVector::from_fn(terms, |i, _| capped(self.l1, reach(i) * (root / target.0))),
            l2: DVector::from_fn(terms, |i, _| capped(self.l2, reach(i).powi(2))),
            non_negative: self.non_negative,
        };
        let solution = problem.solve();

        let mut level = moments.means[column];
        let mut dropped = false;
        for (term, &share) in solution.coefficients.iter().enumerate() {
            let estimate = &mut slot.estimates[first + term];
            if !self.shrinks() && estimate.is_nan() {
                dropped = true;
            } else {
                *estimate = if share == 0.0 { 0.0 } else { share * (target.0 / columns[term].0) };
                level -= *estimate * moments.means[term];
            }
        }
        if intercept {
            slot.estimates[0] = level;
        }
        // An estimate just off zero is a difference of large numbers, so it is checked on the target's scale.
        let mut scales = columns.iter().map(|column| if column.0 == 0.0 { 0.0 } else { target.0 / column.0 });
        let level_scale = || {
            moments.means[column].abs()
                + target.0 / moments.root_weight
                + scales.clone().zip(&moments.means).map(|(scale, mean)| scale * mean.abs()).sum::<f64>()
        };
        if let Some((for_level, for_terms)) = slot.sensitivities.split_at_mut_checked(first) {
            for_level.fill_with(|| COARSENESS * level_scale());
            for_terms.fill_with(|| COARSENESS * scales.next().unwrap_or_default());
        }
        let explained = solution.explained.clamp(0.0, 1.0);
        let rank = first + solution.coefficients.iter().filter(|share| **share != 0.0).count();
        let (residual, explained) = (target.0 * (1.0 - explained).sqrt(), target.0 * explained.sqrt());
        let trouble =
            if dropped { Some(Status::Collinear) } else { (!solution.converged).then_some(Status::NotConverged) };
        Outcome {
            constrained: true,
            trouble,
            ..Outcome::new(moments.counts, rank, residual, explained, solution.condition)
        }
    }
}
