//! What made terms collinear. A fit says nothing about a row, or a hypothesis, for which that does not hold.

use nalgebra::{Cholesky, DMatrix};

use crate::numeric::moments::Moments;

/// A row satisfies Σ aⱼxⱼ = 0 if |Σ aⱼxⱼ| ≤ this·Σ |aⱼ|·(|xⱼ| + sⱼ), for centred terms with the standard deviations sⱼ. This is
/// the tolerance of R's `lm` for rank.
const DEPENDENCE_TOLERANCE: f64 = 1e-7;

/// So many roundings of the input are allowed as well: twice the margin of the rank rule.
const ROUNDINGS: f64 = 8.0;

/// For each term: its mean, the root of its mean square about the centre, and its relative rounding. Then for each
/// term without an estimate, a combination of the centred terms that is zero in all of the fit's rows; none if the
/// others are too nearly collinear themselves to tell.
#[derive(Clone, Debug)]
pub(crate) struct Dependences {
    terms: usize,
    intercept: bool,
    pub values: Vec<f64>,
}

impl Dependences {
    /// Fits each term that has no estimate on the others. `epsilon` gives each term's relative rounding.
    pub fn new(estimates: &[f64], moments: &Moments, epsilon: impl Fn(usize) -> f64) -> Self {
        let (terms, columns, weight) = (moments.terms, &moments.columns, moments.counts.weight);
        let (intercept, slopes) = (estimates.len() > terms, &estimates[estimates.len() - terms..]);
        let product = |i: usize, j: usize| moments.gram(i, j, intercept);
        let statistics =
            |term: usize| [columns[term].mean(), (product(term, term).max(0.0) / weight).sqrt(), epsilon(term)];
        let mut values: Vec<f64> = (0..terms).flat_map(statistics).collect();

        let (dropped, kept): (Vec<usize>, Vec<usize>) = (0..terms).partition(|&term| slopes[term].is_nan());
        let mut coefficients = DMatrix::zeros(kept.len(), dropped.len());
        let mut solved = dropped.iter().all(|&term| product(term, term) == 0.0);
        if !solved
            && let Some(factor) =
                Cholesky::new(DMatrix::from_fn(kept.len(), kept.len(), |i, j| product(kept[i], kept[j])))
        {
            coefficients =
                factor.solve(&DMatrix::from_fn(kept.len(), dropped.len(), |i, j| product(kept[i], dropped[j])));
            // With a pivot below the square of the tolerance, the Gram matrix's rounding would exceed that tolerance.
            let has_pivot = |at: usize| factor.l_dirty()[(at, at)].powi(2) > 1e-14 * product(kept[at], kept[at]);
            solved = (0..kept.len()).all(has_pivot) && dropped.iter().all(|&term| product(term, term).is_finite());
        }
        for (j, &dependent) in dropped.iter().enumerate().filter(|_| solved) {
            let coefficient =
                |term: usize| kept.binary_search(&term).map_or(f64::from(term == dependent), |i| -coefficients[(i, j)]);
            values.extend((0..terms).map(coefficient));
        }
        Self { terms, intercept, values }
    }

    /// From its `values`, if they suit a fit with these estimates.
    pub fn restored(values: &[f64], estimates: &[f64], intercept: bool) -> Option<Self> {
        let (terms, dropped) =
            (estimates.len() - usize::from(intercept), estimates.iter().filter(|estimate| estimate.is_nan()));
        let suits = terms > 0 && [3 * terms, (3 + dropped.count()) * terms].contains(&values.len());
        suits.then(|| Self { terms, intercept, values: values.to_vec() })
    }

    pub fn mean(&self, term: usize) -> f64 {
        self.values[3 * term]
    }

    /// Whether a term is zero in every row.
    pub fn is_zero(&self, term: usize) -> bool {
        self.values[3 * term..][..2] == [0.0; 2]
    }

    /// Whether a row satisfies every dependence; `None` if that cannot be told.
    pub fn hold_for_row(&self, term: impl Fn(usize) -> f64) -> Option<bool> {
        Some(
            self.combinations()?
                .all(|coefficients| self.satisfies(coefficients, f64::from(self.intercept), &term, 1.0)),
        )
    }

    /// For each term without an estimate, whether a combination of the coefficients satisfies its dependence.
    pub fn hold_for_weights(&self, weights: &[f64]) -> Option<impl Iterator<Item = bool>> {
        let (intercept, weights) = if self.intercept { (weights[0], &weights[1..]) } else { (0.0, weights) };
        // The weights are tested like a row that lies so many standard deviations from the centre.
        let statistics =
            self.values.as_chunks::<3>().0.iter().zip(weights).filter(|([_, deviation, _], _)| *deviation > 0.0);
        let distance = statistics
            .map(|([mean, deviation, _], weight)| (weight - intercept * mean).abs() / deviation)
            .fold(intercept.abs(), f64::max);
        Some(
            self.combinations()?
                .map(move |coefficients| self.satisfies(coefficients, intercept, &|term| weights[term], distance)),
        )
    }

    /// For each term without an estimate, its dependence; `None` if those cannot be told.
    pub fn combinations(&self) -> Option<impl Iterator<Item = &[f64]>> {
        Some(&self.values[3 * self.terms..])
            .filter(|values| !values.is_empty())
            .map(|values| values.chunks_exact(self.terms))
    }

    fn satisfies(&self, coefficients: &[f64], intercept: f64, value: &impl Fn(usize) -> f64, distance: f64) -> bool {
        let (mut residual, mut allowed) = (0.0, 0.0);
        let terms = coefficients.iter().zip(self.values.as_chunks::<3>().0).enumerate();
        for (term, (coefficient, [mean, deviation, epsilon])) in
            terms.filter(|(_, (coefficient, _))| **coefficient != 0.0)
        {
            let (value, deviation) = (value(term), distance * deviation);
            let centred = value - intercept * mean;
            residual += coefficient * centred;
            allowed += coefficient.abs()
                * (DEPENDENCE_TOLERANCE * (centred.abs() + deviation)
                    + ROUNDINGS * epsilon * (value.abs() + deviation));
        }
        f64::abs(residual) <= allowed
    }
}
