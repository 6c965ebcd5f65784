//! What made terms collinear. A fit says nothing about a row, or a hypothesis, for which that does not hold.

use nalgebra::{Cholesky, DMatrix};

use crate::numeric::moments::Moments;

/// How far a row may stray from a dependence, beside the spread of the terms in it.
const SLACK: f64 = 1e-7;

/// The same in roundings of the input: twice what makes a term collinear.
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
        let extent =
            |term: usize| [columns[term].mean(), (product(term, term).max(0.0) / weight).sqrt(), epsilon(term)];
        let mut values: Vec<f64> = (0..terms).flat_map(extent).collect();

        let (dropped, kept): (Vec<usize>, Vec<usize>) = (0..terms).partition(|&term| slopes[term].is_nan());
        let mut shares = DMatrix::zeros(kept.len(), dropped.len());
        let mut solved = dropped.iter().all(|&term| product(term, term) == 0.0);
        if !solved
            && let Some(factor) =
                Cholesky::new(DMatrix::from_fn(kept.len(), kept.len(), |i, j| product(kept[i], kept[j])))
        {
            shares = factor.solve(&DMatrix::from_fn(kept.len(), dropped.len(), |i, j| product(kept[i], dropped[j])));
            // Beyond this, the rounding of the Gram matrix outweighs the slack.
            let is_clear = |at: usize| factor.l_dirty()[(at, at)].powi(2) > 1e-14 * product(kept[at], kept[at]);
            solved = (0..kept.len()).all(is_clear) && dropped.iter().all(|&term| product(term, term).is_finite());
        }
        for (j, &own) in dropped.iter().enumerate().filter(|_| solved) {
            let share = |term: usize| kept.binary_search(&term).map_or(f64::from(term == own), |i| -shares[(i, j)]);
            values.extend((0..terms).map(share));
        }
        Self { terms, intercept, values }
    }

    /// From its `values`, if they suit a fit with these estimates.
    pub fn restored(values: &[f64], estimates: &[f64], intercept: bool) -> Option<Self> {
        let (terms, dropped) = (estimates.len() - usize::from(intercept), estimates.iter().filter(|own| own.is_nan()));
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

    /// Whether a row keeps every dependence; `None` if that cannot be told.
    pub fn hold_for_row(&self, term: impl Fn(usize) -> f64) -> Option<bool> {
        Some(self.combinations()?.all(|shares| self.keeps(shares, f64::from(self.intercept), &term, 1.0)))
    }

    /// For each term without an estimate, whether a combination of the coefficients keeps its dependence.
    pub fn hold_for_weights(&self, weights: &[f64]) -> Option<impl Iterator<Item = bool>> {
        let (level, weights) = if self.intercept { (weights[0], &weights[1..]) } else { (0.0, weights) };
        // It is like a row that lies so many spreads from the centre.
        let extents = self.values.as_chunks::<3>().0.iter().zip(weights).filter(|([_, spread, _], _)| *spread > 0.0);
        let reach =
            extents.map(|([mean, spread, _], own)| (own - level * mean).abs() / spread).fold(level.abs(), f64::max);
        Some(self.combinations()?.map(move |shares| self.keeps(shares, level, &|term| weights[term], reach)))
    }

    /// For each term without an estimate, its dependence; `None` if those cannot be told.
    pub fn combinations(&self) -> Option<impl Iterator<Item = &[f64]>> {
        Some(&self.values[3 * self.terms..]).filter(|all| !all.is_empty()).map(|all| all.chunks_exact(self.terms))
    }

    fn keeps(&self, shares: &[f64], level: f64, value: &impl Fn(usize) -> f64, reach: f64) -> bool {
        let (mut gap, mut allowed) = (0.0, 0.0);
        let terms = shares.iter().zip(self.values.as_chunks::<3>().0).enumerate();
        for (term, (share, [mean, spread, epsilon])) in terms.filter(|(_, (share, _))| **share != 0.0) {
            let (value, spread) = (value(term), reach * spread);
            let centred = value - level * mean;
            gap += share * centred;
            allowed += share.abs() * (SLACK * (centred.abs() + spread) + ROUNDINGS * epsilon * (value.abs() + spread));
        }
        f64::abs(gap) <= allowed
    }
}
