//! Minimises ½·bᵀGb − cᵀb + Σ l1ⱼ·|bⱼ| + ½·Σ l2ⱼ·bⱼ², in f64 or in double-double.
//!
//! This is the active-set method of Lawson and Hanson (1974), with signs. With the scores s = c − G·b, the KKT conditions
//! are sⱼ = l2ⱼ·bⱼ + l1ⱼ·sign(bⱼ) for an active term, and |sⱼ| ≤ l1ⱼ for one at zero. The term that violates them most
//! joins the active set. A Newton step then solves for that set exactly, but stops wherever a coefficient reaches zero,
//! and drops it. Each change lowers the objective, so the search ends at the optimum however correlated the terms are.

use crate::{
    base::{error::Result, progress::Progress},
    numeric::linalg::{accuracy::is_accurate_length, cholesky_update::UpdatableCholesky, double_double::Real},
};

/// A term joins only if its violation exceeds `JOIN_MARGIN`·u·‖xⱼ‖·(‖y‖ + Σ |bᵢ|·‖xᵢ‖), which bounds the rounding of its
/// score (Higham 2002, section 3.1). So a copy of an active term stays out.
const JOIN_MARGIN: f64 = 64.0;

/// A search that takes more rounds than this for each term is cycling because of rounding.
const MAX_ROUNDS: usize = 30;

/// What the objective knows of one term, beside its products with the others.
#[derive(Clone, Copy)]
pub(super) struct PenalisedTerm<T> {
    pub l1: T,
    pub l2: T,
    /// The length of its column; zero if the term is to stay at zero.
    pub length: f64,
    /// Its column's mean, by which a slope of 1 lowers the intercept.
    pub mean: f64,
}

pub(super) struct PenalisedObjective<'a, T> {
    pub terms: Vec<PenalisedTerm<T>>,
    pub non_negative: bool,
    /// The length of the target.
    pub length: f64,
    pub progress: &'a Progress,
}

/// A candidate for the optimum. Each vector has an entry for every term.
pub(super) struct ActiveSetPoint<T> {
    pub coefficients: Vec<T>,
    /// The side of zero to which an active coefficient is held; zero if it may cross.
    pub signs: Vec<f64>,
    /// c − G·b: each term's product with the residuals.
    pub scores: Vec<T>,
}

pub(super) struct ActiveSetSolution<T> {
    pub point: ActiveSetPoint<T>,
    /// The Cholesky factor of the active terms' G, with the ridge.
    pub factor: UpdatableCholesky<T>,
    /// The roots of the diagonal of its inverse, and zero for the other terms.
    pub unit_errors: Vec<f64>,
    pub converged: bool,
}

impl<T: Real> PenalisedObjective<'_, T> {
    /// `gram` is G in full, and `cross` is c.
    pub fn search(&self, gram: &[T], right_side: &[T]) -> Result<ActiveSetSolution<T>> {
        let count = self.terms.len();
        let column = |term: usize| &gram[term * count..][..count];
        let join = |factor: &mut UpdatableCholesky<T>, term: usize| {
            factor.push(term, column(term), column(term)[term] + self.terms[term].l2);
            self.progress.proceed()
        };
        let mut point = ActiveSetPoint {
            coefficients: vec![T::default(); count],
            signs: vec![0.0; count],
            scores: right_side.to_vec(),
        };
        let mut factor = UpdatableCholesky::with_capacity(count);
        self.free().filter(|&term| !self.is_signed(term)).try_for_each(|term| join(&mut factor, term))?;

        let (mut kkt_residual, mut candidates, mut change) = (Vec::new(), Vec::new(), Vec::new());
        // Whether a term has left since the factor was made, and whether the last round only refined the active set.
        let (mut has_downdates, mut is_refined, mut converged) = (false, false, false);
        for _ in 0..MAX_ROUNDS * (count + 1) {
            point.scores.copy_from_slice(right_side);
            for &term in &factor.terms {
                T::add_multiple(&mut point.scores, -point.coefficients[term], column(term));
            }
            let rounding_error = self.rounding_error(&point);
            let violation = |term: usize, score: T| self.kkt_violation(term, score) / self.terms[term].length;
            let outside = self.free().filter(|&term| self.is_signed(term) && point.signs[term] == 0.0);
            candidates.clear();
            candidates.extend(
                outside
                    .map(|term| (violation(term, point.scores[term]), term))
                    .filter(|&(size, _)| size > rounding_error),
            );
            converged = candidates.is_empty() && is_refined;
            if converged {
                break;
            }
            if candidates.is_empty() && std::mem::take(&mut has_downdates) {
                let terms = std::mem::replace(&mut factor, UpdatableCholesky::with_capacity(count)).terms;
                terms.into_iter().try_for_each(|term| join(&mut factor, term))?;
            }
            kkt_residual.clear();
            kkt_residual.extend(factor.terms.iter().map(|&term| self.kkt_residual(&point, term)));
            if candidates.is_empty() {
                has_downdates = newton_steps(&mut point, &mut factor, &mut kkt_residual, &mut change);
                is_refined = !has_downdates;
                continue;
            }
            // Computing every score costs more than a step, so a wide search tries several of the worst violators.
            candidates.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
            // Of terms that only rounding tells apart, the earlier joins.
            let are_tied = |a: &(f64, usize), b: &(f64, usize)| a.0 - b.0 <= rounding_error + 8.0 * f64::EPSILON * a.0;
            candidates.chunk_by_mut(are_tied).for_each(|tied| tied.sort_unstable_by_key(|&(_, term)| term));
            for (tried, &(_, term)) in candidates.iter().enumerate().take(1 + factor.terms.len() / 8) {
                if tried > 0 {
                    point.scores[term] = right_side[term] - T::dot(column(term), &point.coefficients);
                }
                if violation(term, point.scores[term]) > rounding_error.max(candidates[0].0 / 4.0) {
                    join(&mut factor, term)?;
                    point.signs[term] = point.scores[term].to_f64().signum();
                    kkt_residual.push(self.kkt_residual(&point, term));
                    has_downdates |= newton_steps(&mut point, &mut factor, &mut kkt_residual, &mut change);
                }
            }
            is_refined = false;
        }
        let unit_errors = factor.unit_errors(count, || self.progress.proceed().is_ok());
        self.progress.proceed().map(|()| ActiveSetSolution { point, factor, unit_errors, converged })
    }

    /// The terms that may have a coefficient.
    pub fn free(&self) -> impl Iterator<Item = usize> {
        (0..self.terms.len()).filter(|&term| self.terms[term].length > 0.0)
    }

    /// Whether the term has an l1 penalty or a bound, so that its sign matters.
    fn is_signed(&self, term: usize) -> bool {
        self.non_negative || self.terms[term].l1.to_f64() > 0.0
    }

    /// The rounding error of a score, for a column of unit length.
    pub fn rounding_error(&self, point: &ActiveSetPoint<T>) -> f64 {
        let sizes = point.coefficients.iter().zip(&self.terms).map(|(value, term)| value.to_f64().abs() * term.length);
        JOIN_MARGIN * T::ROUNDOFF * (self.length + sizes.sum::<f64>())
    }

    /// By how much a term at zero violates its KKT condition; negative if it meets it.
    pub fn kkt_violation(&self, term: usize, score: T) -> f64 {
        (if self.non_negative || score.to_f64() > 0.0 { score } else { -score } - self.terms[term].l1).to_f64()
    }

    /// The negative gradient of the objective along an active term, which its KKT condition sets to zero.
    pub fn kkt_residual(&self, point: &ActiveSetPoint<T>, term: usize) -> T {
        let PenalisedTerm { l1, l2, .. } = self.terms[term];
        point.scores[term] - l2 * point.coefficients[term] - l1 * point.signs[term].into()
    }

    /// Whether the true optimum has the point's active terms and 9 digits of its slopes, if the fitted
    /// values are within `fitted_error` of the best on those terms and each score is off by `score_error` besides.
    pub fn is_accurate(
        &self,
        point: &ActiveSetPoint<T>,
        unit_errors: &[f64],
        fitted_error: f64,
        score_error: impl Fn(usize) -> f64,
    ) -> bool {
        // The errors are estimates, not bounds, and a wrong active set would not be a small error.
        const MARGIN: f64 = 16.0;
        self.free().all(|term| match (unit_errors[term], point.coefficients[term].to_f64()) {
            (0.0, _) => {
                let error_bound = score_error(term) + self.terms[term].length * fitted_error;
                self.kkt_violation(term, point.scores[term]) <= -MARGIN * error_bound
            }
            (unit_error, value) => {
                is_accurate_length(fitted_error * unit_error, value.abs()) && value * point.signs[term] >= 0.0
            }
        })
    }

    /// How far the slopes move the intercept, at most, for each unit by which they move the fitted values.
    pub fn intercept_unit_error(&self, unit_errors: &[f64]) -> f64 {
        self.terms.iter().zip(unit_errors).map(|(term, unit_error)| term.mean.abs() * unit_error).sum()
    }

    /// The condition number of the active terms with their ridge, defined as for least squares.
    pub fn condition(&self, unit_errors: &[f64]) -> f64 {
        let inflation = |(term, unit_error): (&PenalisedTerm<T>, &f64)| {
            ((term.length.powi(2) + term.l2.to_f64()) * unit_error * unit_error - 1.0).max(0.0)
        };
        (1.0 + self.terms.iter().zip(unit_errors).map(inflation).sum::<f64>()).sqrt()
    }
}

/// Takes Newton steps on the active terms until one has its full length, which leaves `kkt_residual` zero. Tells
/// whether any term left on the way.
fn newton_steps<T: Real>(
    point: &mut ActiveSetPoint<T>,
    factor: &mut UpdatableCholesky<T>,
    kkt_residual: &mut Vec<T>,
    change: &mut Vec<T>,
) -> bool {
    let before = factor.terms.len();
    loop {
        change.clone_from(kkt_residual);
        factor.solve(change);
        let (mut length, mut blocking) = (T::from(1.0), None);
        for (at, (&term, &change)) in factor.terms.iter().zip(&*change).enumerate() {
            let (value, sign) = (point.coefficients[term], point.signs[term]);
            if change.to_f64() * sign < 0.0 && (value + length * change).to_f64() * sign <= 0.0 {
                (length, blocking) = (-value / change, Some(at));
            }
        }
        for ((&term, &change), kkt_residual) in factor.terms.iter().zip(&*change).zip(&mut *kkt_residual) {
            point.coefficients[term] = point.coefficients[term] + length * change;
            *kkt_residual = *kkt_residual * (T::from(1.0) - length);
        }
        let Some(at) = blocking else { return factor.terms.len() < before };
        (point.coefficients[factor.terms[at]], point.signs[factor.terms[at]]) = (T::default(), 0.0);
        factor.remove(at);
        kkt_residual.remove(at);
    }
}
