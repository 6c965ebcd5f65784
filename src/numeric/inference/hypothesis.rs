//! Tests of linear hypotheses on a fit's own covariance: t or z for one constraint, and Wald's for several.
//!
//! Each constraint is taken to the fit's centre and then to its orthonormal basis, where a classical variance is a
//! sum of squares. Several are made orthonormal there, so no covariance matrix is ever inverted.

use nalgebra::DMatrix;

use super::wald::WaldTest;

use crate::{
    base::vectors::{add_multiple, dot, length},
    numeric::{
        fits::{Covariance, Dependences, Fit, LinearPredictor, Status},
        linalg::{
            products::ColumnView,
            qr::orthogonalise,
            tolerances::{MIN_RELATIVE_PIVOT, PROMISED_ERROR, ROUNDOFF},
        },
    },
};

/// A sum is off by up to 4u·Σ|terms|. So it has 9 digits if it is at least this fraction of Σ|terms|.
const MIN_SURVIVING_FRACTION: f64 = 4.0 * ROUNDOFF / PROMISED_ERROR;

/// Says that a combination of the coefficients, plus a constant, is zero.
#[derive(Clone, Debug)]
pub(crate) struct Constraint {
    pub weights: Vec<f64>,
    pub constant: f64,
    /// It is one column of a term that is tested whole, and counts only where that column has an estimate.
    pub of_whole_term: bool,
}

impl Constraint {
    /// Takes a multiple of `other` away, so that the weight at `pivot` becomes zero.
    fn eliminate(&mut self, other: &Self, pivot: usize) {
        let factor = self.weights[pivot] / other.weights[pivot];
        if factor != 0.0 {
            let other_weights = other.weights.iter().chain([&other.constant]);
            for (weight, other_weight) in self.weights.iter_mut().chain([&mut self.constant]).zip(other_weights) {
                let rest = *weight - factor * other_weight;
                *weight = if rest.abs() <= 16.0 * ROUNDOFF * weight.abs() { 0.0 } else { rest };
            }
        }
    }
}

/// Constraints that are tested together.
pub(crate) struct Hypothesis {
    /// Several are in reduced row echelon form, each with the index of its pivot.
    rows: Vec<(Constraint, usize)>,
    joint: bool,
    /// The weights of several, as they were given.
    given: Vec<Vec<f64>>,
}

/// What a fit says about a hypothesis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Test {
    /// These three are NaN for several constraints.
    pub estimate: f64,
    pub std_error: f64,
    /// The error without a sandwich, which exists where a robust one may not.
    pub classical_error: f64,
    /// Wald's F for several constraints, and NaN for one.
    pub wald: f64,
    pub constraints: usize,
    /// The degrees of freedom of its error.
    pub freedom: f64,
    /// Given if the test itself has no error, or could have under 9 digits, whatever the fit's status is.
    pub known_status: Option<Status>,
}

/// Allocations that one test hands on to the next.
#[derive(Default)]
pub(crate) struct Scratch {
    weights: Vec<f64>,
    whitened: Vec<f64>,
    /// For each constraint, its estimate and then the length that its whitened weights had.
    values: Vec<f64>,
}

impl Hypothesis {
    /// `None` if several constraints say nothing, or contradict each other.
    pub fn new(mut constraints: Vec<Constraint>) -> Option<Self> {
        if constraints.len() == 1 {
            return Some(Self { rows: vec![(constraints.pop()?, 0)], joint: false, given: Vec::new() });
        }
        let given = constraints.iter().map(|constraint| constraint.weights.clone()).collect();
        constraints.sort_by_key(|constraint| !constraint.of_whole_term);
        let mut rows: Vec<(Constraint, usize)> = Vec::new();
        for mut constraint in constraints {
            rows.iter().for_each(|(earlier, pivot)| constraint.eliminate(earlier, *pivot));
            match constraint.weights.iter().position(|weight| *weight != 0.0) {
                Some(pivot) => {
                    rows.iter_mut().for_each(|(earlier, _)| earlier.eliminate(&constraint, pivot));
                    rows.push((constraint, pivot));
                }
                None => (constraint.constant == 0.0).then_some(())?,
            }
        }
        (!rows.is_empty()).then_some(Self { rows, joint: true, given })
    }

    pub fn constraints(&self) -> usize {
        self.rows.len()
    }

    /// `None` if the fit cannot estimate it. The fit must hold its covariance, and if it is collinear have `dependences`.
    pub fn test(&self, fit: &Fit<'_>, dependences: Option<&Dependences>, scratch: &mut Scratch) -> Option<Test> {
        let (predictor, covariance, estimates) = (fit.line()?, fit.covariance()?, fit.estimates());
        let is_absent =
            |(row, pivot): &&(Constraint, usize)| self.joint && row.of_whole_term && estimates[*pivot].is_nan();
        let rows = || self.rows.iter().filter(|row| !is_absent(row));
        if let Some(dependences) = dependences {
            let is_excused = |term: usize| self.rows.iter().filter(is_absent).any(|(_, pivot)| *pivot == term);
            for (row, _) in rows() {
                let dropped = (0..estimates.len()).filter(|&term| estimates[term].is_nan());
                dependences
                    .hold_for_weights(&row.weights)?
                    .zip(dropped)
                    .all(|(holds, term)| holds || is_excused(term))
                    .then_some(())?;
            }
        }

        let (Scratch { weights, whitened, values }, width) = (scratch, estimates.len());
        whitened.resize(rows().count() * width, 0.0);
        values.clear();
        let mut has_cancelled = false;
        for ((row, _), out) in rows().zip(whitened.chunks_exact_mut(width)) {
            weights.clone_from(&row.weights);
            predictor.recentre(weights);
            let mut constant = row.constant;
            // Centring adds the intercept's weight times each mean to the slopes' weights. That would make this constraint
            // nearly parallel to those on the slopes, so multiples of them are subtracted again.
            for (other, pivot) in rows().filter(|(other, _)| row.weights[0] != 0.0 && other.weights[0] == 0.0) {
                let factor = weights[*pivot] / other.weights[*pivot];
                add_multiple(weights, -factor, &other.weights);
                constant -= factor * other.constant;
            }
            let (mut value, mut size) = about_centre(&predictor, weights, constant);
            let uncentred = sum(row.weights.iter().zip(estimates).map(|(weight, value)| weight * value), constant);
            if !self.joint && uncentred.1 < size {
                (value, size) = uncentred;
            }
            covariance.whiten(weights, out);
            let length = normalise(out);
            has_cancelled |=
                covariance.scale > 0.0 && value.abs().max(covariance.scale * length) < MIN_SURVIVING_FRACTION * size;
            values.extend([value, length]);
        }

        let mut test = Test {
            estimate: f64::NAN,
            std_error: f64::NAN,
            classical_error: f64::NAN,
            wald: f64::NAN,
            constraints: values.len() / 2,
            freedom: fit.freedom(),
            known_status: None,
        };
        let largest = covariance.largest();
        let min_fraction = match values[..] {
            [] => return None,
            [value, length] if !self.joint => {
                let variance = if length == 0.0 { 0.0 } else { covariance.variance(whitened) };
                (test.estimate, test.classical_error) = (value + 0.0, covariance.scale * length);
                test.std_error = test.classical_error * variance.sqrt();
                if let Some(satterthwaite) = fit.satterthwaite().filter(|_| test.std_error > 0.0) {
                    test.freedom = satterthwaite.freedom(whitened);
                } else if let Some(random) = fit.random().filter(|_| test.std_error > 0.0) {
                    test.freedom = random.gradients.freedom(whitened);
                }
                if length == 0.0 { 1.0 } else { variance / largest }
            }
            _ => {
                let min_fraction;
                (test.wald, min_fraction) = wald(&covariance, whitened, values, largest);
                if let Some(random) = fit.random() {
                    whitened.resize(self.given.len() * width, 0.0);
                    for (given, out) in self.given.iter().zip(whitened.chunks_exact_mut(width)) {
                        weights.clone_from(given);
                        predictor.recentre(weights);
                        covariance.whiten(weights, out);
                    }
                    test.freedom = random.gradients.joint_freedom(whitened, width, test.constraints);
                }
                min_fraction
            }
        };
        if covariance.scale > 0.0 {
            let has_none = test.wald.is_nan() && test.std_error.is_nan();
            test.known_status = has_none
                .then_some(Status::NoErrors)
                .or((has_cancelled || min_fraction < MIN_SURVIVING_FRACTION).then_some(Status::IllConditioned));
        }
        Some(test)
    }
}

/// The sum of `constant` and of those `terms` that are known, and the sum of their sizes.
fn sum(terms: impl Iterator<Item = f64>, constant: f64) -> (f64, f64) {
    terms.filter(|term| !term.is_nan()).fold((constant, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
}

/// [`sum`] for a combination of the value at the centre and the slopes.
fn about_centre(predictor: &LinearPredictor<'_>, weights: &[f64], constant: f64) -> (f64, f64) {
    let (intercept, slopes) = weights.split_at(weights.len() - predictor.slopes.len());
    let intercept = intercept.first().copied().unwrap_or(0.0);
    let slopes = slopes.iter().zip(predictor.slopes).map(|(weight, slope)| weight * slope);
    sum(slopes.chain([intercept * predictor.at_centre[1]]), constant + intercept * predictor.at_centre[0])
}

/// Scales a vector to unit length, unless it is zero, and returns its length.
fn normalise(values: &mut [f64]) -> f64 {
    let length = length(values);
    values.iter_mut().filter(|_| length > 0.0).for_each(|value| *value /= length);
    length
}

/// Wald's F, and the least fraction of a length or a pivot that survived cancellation on the way. `rows` have unit
/// length, and are made orthonormal. `values` is as in the scratch space.
fn wald(covariance: &Covariance<'_>, rows: &mut [f64], values: &mut [f64], largest: f64) -> (f64, f64) {
    let (count, mut min_fraction) = (values.len() / 2, 1.0_f64);
    let width = rows.len() / count;
    for index in 0..count {
        let (earlier, rest) = rows.split_at_mut(index * width);
        let (row, value) = (&mut rest[..width], values[2 * index] / values[2 * index + 1] / covariance.scale);
        let coordinates = orthogonalise(row, ColumnView::contiguous(earlier, width, index));
        let length = normalise(row);
        (values[index], min_fraction) = ((value - dot(&coordinates, values)) / length, min_fraction.min(length));
    }
    let mut statistic = dot(&values[..count], &values[..count]) / count as f64;
    if covariance.is_robust() {
        let row = |index: usize| &rows[index * width..][..width];
        if !(0..count).all(|index| covariance.has_variance(row(index))) {
            return (f64::NAN, min_fraction);
        }
        let meat = DMatrix::from_vec(width, count, (0..count).flat_map(|j| covariance.times_meat(row(j))).collect());
        let meat = DMatrix::from_fn(count, count, |i, j| dot(row(i), meat.column(j).as_slice()));
        let test = WaldTest::of(meat, &values[..count]);
        let pivot = test.min_pivot / largest;
        (statistic, min_fraction) =
            (if pivot < MIN_RELATIVE_PIVOT { f64::NAN } else { test.statistic }, min_fraction.min(pivot));
    }
    (Some(statistic).filter(|wald| wald.is_finite()).unwrap_or(f64::NAN), min_fraction)
}
