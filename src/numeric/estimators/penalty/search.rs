//! Minimises ½·bᵀGb − cᵀb + Σ l1ⱼ·|bⱼ| + ½·Σ l2ⱼ·bⱼ², in f64 or in double-double.
//!
//! This is Lawson and Hanson's active-set method, with signs. The term that is pulled hardest joins
//! the active ones. A Newton step then solves for those exactly, but stops wherever one reaches
//! zero, and drops it. Each change lowers the objective, so the search ends on the exact optimum,
//! however correlated the terms are.

use crate::{
    base::{error::Result, progress::Progress},
    numeric::linalg::{cholesky_update::UpdatableCholesky, double_double::Real, tolerances::TOLERANCE},
};

/// How many roundings of its terms a pull must exceed for its term to join. A twin of an active term
/// is pulled by rounding alone, and stays out.
const NOISE: f64 = 64.0;

/// A search that takes more rounds than this for each term is going in circles on its rounding.
const MOST_ROUNDS: usize = 30;

/// What the objective knows of one term, beside its products with the others.
#[derive(Clone, Copy)]
pub(super) struct Term<T> {
    pub l1: T,
    pub l2: T,
    /// The length of its column; zero if the term is to stay at zero.
    pub length: f64,
    /// What a coefficient of 1 takes from the intercept.
    pub mean: f64,
}

pub(super) struct Objective<'a, T> {
    pub terms: Vec<Term<T>>,
    pub non_negative: bool,
    /// The length of the target.
    pub length: f64,
    pub progress: &'a Progress,
}

/// A candidate for the optimum. Each vector has an entry for every term.
pub(super) struct Point<T> {
    pub coefficients: Vec<T>,
    /// The side of zero to which an active coefficient is held; zero if it may cross.
    pub signs: Vec<f64>,
    /// c − G·b: each term's product with the residuals.
    pub pulls: Vec<T>,
}

pub(super) struct Found<T> {
    pub point: Point<T>,
    /// Of the active terms.
    pub factor: UpdatableCholesky<T>,
    /// The roots of the diagonal of its inverse, and zero for the other terms.
    pub spreads: Vec<f64>,
    pub converged: bool,
}

impl<T: Real> Objective<'_, T> {
    /// `gram` is G in full, and `cross` is c.
    pub fn search(&self, gram: &[T], cross: &[T]) -> Result<Found<T>> {
        let count = self.terms.len();
        let column = |term: usize| &gram[term * count..][..count];
        let join = |factor: &mut UpdatableCholesky<T>, term: usize| {
            factor.push(term, column(term), column(term)[term] + self.terms[term].l2);
            self.progress.proceed()
        };
        let mut point =
            Point { coefficients: vec![T::default(); count], signs: vec![0.0; count], pulls: cross.to_vec() };
        let mut factor = UpdatableCholesky::with_capacity(count);
        self.free().filter(|&term| !self.is_signed(term)).try_for_each(|term| join(&mut factor, term))?;

        let (mut downhill, mut candidates, mut change) = (Vec::new(), Vec::new(), Vec::new());
        // Whether a term has left since the factor was made, and whether the last round only polished.
        let (mut worn, mut polished, mut converged) = (false, false, false);
        for _ in 0..MOST_ROUNDS * (count + 1) {
            point.pulls.copy_from_slice(cross);
            for &term in &factor.terms {
                T::add_multiple(&mut point.pulls, -point.coefficients[term], column(term));
            }
            let noise = self.noise(&point);
            let urge = |term: usize, pull: T| self.excess(term, pull) / self.terms[term].length;
            let outside = self.free().filter(|&term| self.is_signed(term) && point.signs[term] == 0.0);
            candidates.clear();
            candidates.extend(outside.map(|term| (urge(term, point.pulls[term]), term)).filter(|own| own.0 > noise));
            converged = candidates.is_empty() && polished;
            if converged {
                break;
            }
            if candidates.is_empty() && std::mem::take(&mut worn) {
                let terms = std::mem::replace(&mut factor, UpdatableCholesky::with_capacity(count)).terms;
                terms.into_iter().try_for_each(|term| join(&mut factor, term))?;
            }
            downhill.clear();
            downhill.extend(factor.terms.iter().map(|&term| self.downhill(&point, term)));
            if candidates.is_empty() {
                worn = descend(&mut point, &mut factor, &mut downhill, &mut change);
                polished = !worn;
                continue;
            }
            // Finding every pull costs more than a step, so a wide search tries several of the best.
            candidates.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
            // Of terms that only rounding tells apart, the earlier joins.
            let are_tied = |a: &(f64, usize), b: &(f64, usize)| a.0 - b.0 <= noise + 8.0 * f64::EPSILON * a.0;
            candidates.chunk_by_mut(are_tied).for_each(|tied| tied.sort_unstable_by_key(|own| own.1));
            for (tried, &(_, term)) in candidates.iter().enumerate().take(1 + factor.terms.len() / 8) {
                if tried > 0 {
                    point.pulls[term] = cross[term] - T::dot(column(term), &point.coefficients);
                }
                if urge(term, point.pulls[term]) > noise.max(candidates[0].0 / 4.0) {
                    join(&mut factor, term)?;
                    point.signs[term] = point.pulls[term].rough().signum();
                    downhill.push(self.downhill(&point, term));
                    worn |= descend(&mut point, &mut factor, &mut downhill, &mut change);
                }
            }
            polished = false;
        }
        let spreads = factor.unit_errors(count, || self.progress.proceed().is_ok());
        self.progress.proceed().map(|()| Found { point, factor, spreads, converged })
    }

    /// The terms that may have a coefficient.
    pub fn free(&self) -> impl Iterator<Item = usize> {
        (0..self.terms.len()).filter(|&term| self.terms[term].length > 0.0)
    }

    /// Whether the objective has a corner or a wall where the term is zero.
    fn is_signed(&self, term: usize) -> bool {
        self.non_negative || self.terms[term].l1.rough() > 0.0
    }

    /// The rounding of a pull, for a column of unit length.
    pub fn noise(&self, point: &Point<T>) -> f64 {
        let sizes = point.coefficients.iter().zip(&self.terms).map(|(value, term)| value.rough().abs() * term.length);
        NOISE * T::ROUNDOFF * (self.length + sizes.sum::<f64>())
    }

    /// By how much a pull would move a term off zero; negative if it is held there.
    pub fn excess(&self, term: usize, pull: T) -> f64 {
        (if self.non_negative || pull.rough() > 0.0 { pull } else { -pull } - self.terms[term].l1).rough()
    }

    /// The downhill slope of the objective along an active term, which is zero at the optimum.
    pub fn downhill(&self, point: &Point<T>, term: usize) -> T {
        let Term { l1, l2, .. } = self.terms[term];
        point.pulls[term] - l2 * point.coefficients[term] - l1 * point.signs[term].into()
    }

    /// Whether the true optimum has the point's active terms and 9 digits of its slopes, if the fitted
    /// values are within `fitted_doubt` of the best on those terms and each pull has its own doubt too.
    pub fn is_certain(
        &self,
        point: &Point<T>,
        spreads: &[f64],
        fitted_doubt: f64,
        pull_doubt: impl Fn(usize) -> f64,
    ) -> bool {
        // The doubts are estimates, not bounds, and here a near miss would not be a small error.
        const MARGIN: f64 = 16.0;
        self.free().all(|term| match (spreads[term], point.coefficients[term].rough()) {
            (0.0, _) => {
                let doubt = pull_doubt(term) + self.terms[term].length * fitted_doubt;
                self.excess(term, point.pulls[term]) <= -MARGIN * doubt
            }
            (spread, value) => fitted_doubt * spread <= TOLERANCE * value.abs() && value * point.signs[term] >= 0.0,
        })
    }

    /// How far the slopes move the intercept, at most, for each unit by which they move the fitted values.
    pub fn level_spread(&self, spreads: &[f64]) -> f64 {
        self.terms.iter().zip(spreads).map(|(term, spread)| term.mean.abs() * spread).sum()
    }

    /// Of the active terms with their ridge, as for least squares.
    pub fn condition(&self, spreads: &[f64]) -> f64 {
        let inflation = |(term, spread): (&Term<T>, &f64)| {
            ((term.length.powi(2) + term.l2.rough()) * spread * spread - 1.0).max(0.0)
        };
        (1.0 + self.terms.iter().zip(spreads).map(inflation).sum::<f64>()).sqrt()
    }
}

/// Takes Newton steps on the active terms until one is whole, which leaves `downhill` zero. Tells
/// whether any term left on the way.
fn descend<T: Real>(
    point: &mut Point<T>,
    factor: &mut UpdatableCholesky<T>,
    downhill: &mut Vec<T>,
    change: &mut Vec<T>,
) -> bool {
    let before = factor.terms.len();
    loop {
        change.clone_from(downhill);
        factor.solve(change);
        let (mut length, mut blocking) = (T::from(1.0), None);
        for (at, (&term, &change)) in factor.terms.iter().zip(&*change).enumerate() {
            let (value, sign) = (point.coefficients[term], point.signs[term]);
            if change.rough() * sign < 0.0 && (value + length * change).rough() * sign <= 0.0 {
                (length, blocking) = (-value / change, Some(at));
            }
        }
        for ((&term, &change), downhill) in factor.terms.iter().zip(&*change).zip(&mut *downhill) {
            point.coefficients[term] = point.coefficients[term] + length * change;
            *downhill = *downhill * (T::from(1.0) - length);
        }
        let Some(at) = blocking else { return factor.terms.len() < before };
        (point.coefficients[factor.terms[at]], point.signs[factor.terms[at]]) = (T::default(), 0.0);
        factor.remove(at);
        downhill.remove(at);
    }
}
