//! Minimises ½·bᵀGb − cᵀb + Σ l1ⱼ·|bⱼ| + ½·Σ l2ⱼ·bⱼ² within bounds on each bⱼ, in f64 or in double-double.
//!
//! This is the active-set method of Lawson and Hanson (1974), with signs and with Stark and Parker's (1995) bounds. With
//! the scores s = c − G·b, the KKT condition of an active term is sⱼ = l2ⱼ·bⱼ + l1ⱼ·sign(bⱼ). Any other term rests at zero
//! or on a bound, and no move from there may lower the objective. The term that violates this most joins the active set.
//! A Newton step then solves for that set exactly, but stops wherever a coefficient reaches zero or a bound, and drops
//! it. Each change lowers the objective, so the search ends at the optimum however correlated the terms are.

use crate::{
    base::{error::Result, progress::Progress},
    numeric::{
        linalg::{accuracy::is_accurate_length, cholesky_update::UpdatableCholesky, double_double::Real},
        spec::UNBOUNDED,
    },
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
    /// The least and the greatest coefficient, which may be infinite.
    pub bounds: [f64; 2],
    /// The length of its column; zero if the term is to stay where it starts.
    pub length: f64,
    /// Its column's mean, by which a slope of 1 lowers the intercept.
    pub mean: f64,
}

impl<T: Real> PenalisedTerm<T> {
    /// The nearest coefficient within the bounds.
    pub fn clamp(&self, value: T) -> T {
        match self.bounds {
            [lower, _] if value.to_f64() < lower => lower.into(),
            [_, upper] if value.to_f64() > upper => upper.into(),
            _ => value,
        }
    }

    /// Whether it has an l1 penalty or a bound, at which it can rest.
    fn can_rest(&self) -> bool {
        self.l1.to_f64() > 0.0 || self.bounds != UNBOUNDED
    }

    /// The coefficients that it may take while it is active with this sign.
    #[inline]
    pub fn range(&self, sign: f64) -> [f64; 2] {
        match self.bounds {
            bounds if self.l1.to_f64() == 0.0 => bounds,
            [lower, upper] if sign > 0.0 => [lower.max(0.0), upper],
            [lower, upper] => [lower, upper.min(0.0)],
        }
    }

    /// The directions in which it may leave a resting `value`, each with the sign that it would then have.
    #[inline]
    pub fn moves(&self, value: f64) -> impl Iterator<Item = (f64, f64)> {
        let allowed = [(1.0, value < self.bounds[1]), (-1.0, value > self.bounds[0])].into_iter().filter(|own| own.1);
        allowed.map(move |(direction, _)| (direction, if value == 0.0 { direction } else { value.signum() }))
    }

    /// By how much it violates its KKT condition at a resting `value`, which is negative if it meets it; and the sign
    /// with which it would join.
    #[inline]
    pub fn kkt_violation(&self, value: T, score: T) -> (f64, f64) {
        let (mut worst, slope) = ((f64::NEG_INFINITY, 0.0), score - self.l2 * value);
        for (direction, sign) in self.moves(value.to_f64()) {
            let violation = direction * (slope - self.l1 * sign.into()).to_f64();
            worst = if violation > worst.0 { (violation, sign) } else { worst };
        }
        worst
    }
}

pub(super) struct PenalisedObjective<'a, T> {
    pub terms: Vec<PenalisedTerm<T>>,
    /// The length of the target.
    pub length: f64,
    pub progress: &'a Progress,
}

/// A candidate for the optimum. Each vector has an entry for every term.
#[derive(Clone)]
pub(super) struct ActiveSetPoint<T> {
    pub coefficients: Vec<T>,
    /// For an active term that can rest, the side of zero to which an l1 penalty holds it. Zero for any other.
    pub signs: Vec<f64>,
    /// c − G·b: each term's product with the residuals.
    pub scores: Vec<T>,
}

#[derive(Clone)]
pub(super) struct ActiveSetSolution<T> {
    pub point: ActiveSetPoint<T>,
    /// The Cholesky factor of the active terms' G, with the ridge.
    pub factor: UpdatableCholesky<T>,
    /// The roots of the diagonal of its inverse, and zero for the other terms.
    pub unit_errors: Vec<f64>,
    pub converged: bool,
}

impl<T: Real> PenalisedObjective<'_, T> {
    /// `gram` is G in full, and `right_side` is c.
    pub fn search(&self, gram: &[T], right_side: &[T]) -> Result<ActiveSetSolution<T>> {
        let mut solution = self.start(gram)?;
        self.descend(gram, right_side, &mut solution)?;
        solution.unit_errors = solution.factor.unit_errors(self.terms.len(), || self.progress.proceed().is_ok());
        self.progress.proceed().map(|()| solution)
    }

    /// The point nearest to zero. The terms that have no reason to rest there are active.
    pub fn start(&self, gram: &[T]) -> Result<ActiveSetSolution<T>> {
        let count = self.terms.len();
        let coefficients = self.terms.iter().map(|term| term.clamp(T::default())).collect();
        let mut point = ActiveSetPoint { coefficients, signs: vec![0.0; count], scores: vec![T::default(); count] };
        let mut factor = UpdatableCholesky::with_capacity(count);
        for index in self.free() {
            let term @ PenalisedTerm { l1, bounds: [lower, upper], .. } = self.terms[index];
            if l1.to_f64() == 0.0 && lower < 0.0 && upper > 0.0 {
                self.join(gram, &mut factor, index)?;
                point.signs[index] = f64::from(term.can_rest());
            }
        }
        Ok(ActiveSetSolution { point, factor, unit_errors: Vec::new(), converged: false })
    }

    fn join(&self, gram: &[T], factor: &mut UpdatableCholesky<T>, term: usize) -> Result<()> {
        let column = &gram[term * self.terms.len()..][..self.terms.len()];
        factor.push(term, column, column[term] + self.terms[term].l2);
        self.progress.proceed()
    }

    /// Factorises the same active terms anew.
    pub fn refactorise(&self, gram: &[T], factor: &mut UpdatableCholesky<T>) -> Result<()> {
        let terms = std::mem::replace(factor, UpdatableCholesky::with_capacity(self.terms.len())).terms;
        terms.into_iter().try_for_each(|term| self.join(gram, factor, term))
    }

    /// Takes a solution's point and factor to the optimum, from any point within the bounds. It leaves the unit errors.
    pub fn descend(&self, gram: &[T], right_side: &[T], solution: &mut ActiveSetSolution<T>) -> Result<()> {
        let (ActiveSetSolution { point, factor, converged, .. }, count) = (solution, self.terms.len());
        let column = |term: usize| &gram[term * count..][..count];
        let (mut kkt_residual, mut candidates, mut change) =
            (Vec::with_capacity(count), Vec::new(), Vec::with_capacity(count));
        // Whether a term has left since the factor was made, and whether the last round only refined the active set.
        let (mut has_downdates, mut is_refined) = (false, false);
        for _ in 0..MAX_ROUNDS * (count + 1) {
            point.scores.copy_from_slice(right_side);
            for (term, &value) in point.coefficients.iter().enumerate().filter(|(_, value)| value.to_f64() != 0.0) {
                T::add_multiple(&mut point.scores, -value, column(term));
            }
            let rounding_error = self.rounding_error(point);
            candidates.clear();
            for term in self.free().filter(|&term| point.signs[term] == 0.0 && self.terms[term].can_rest()) {
                let (violation, length) = (self.kkt_violation(point, term).0, self.terms[term].length);
                if violation > rounding_error * length {
                    candidates.push((violation / length, term));
                }
            }
            *converged = candidates.is_empty() && is_refined;
            if *converged {
                break;
            }
            if candidates.is_empty() && std::mem::take(&mut has_downdates) {
                self.refactorise(gram, factor)?;
            }
            kkt_residual.clear();
            kkt_residual.extend(factor.terms.iter().map(|&term| self.kkt_residual(point, term)));
            if candidates.is_empty() {
                has_downdates = self.newton_steps(point, factor, &mut kkt_residual, &mut change);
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
                let (violation, sign) = self.kkt_violation(point, term);
                if tried == 0 || violation / self.terms[term].length > rounding_error.max(candidates[0].0 / 4.0) {
                    self.join(gram, factor, term)?;
                    point.signs[term] = sign;
                    kkt_residual.push(self.kkt_residual(point, term));
                    has_downdates |= self.newton_steps(point, factor, &mut kkt_residual, &mut change);
                }
            }
            is_refined = false;
        }
        Ok(())
    }

    /// Takes Newton steps on the active terms until one has its full length, which leaves `kkt_residual` zero. Tells
    /// whether any term left on the way.
    fn newton_steps(
        &self,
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
                let end = self.terms[term].range(point.signs[term])[usize::from(change.to_f64() > 0.0)];
                let room = T::from(end) - point.coefficients[term];
                if end.is_finite()
                    && change.to_f64() != 0.0
                    && (length * change - room).to_f64() * change.to_f64().signum() >= 0.0
                {
                    (length, blocking) = (room / change, Some((at, end)));
                }
            }
            for ((&term, &change), kkt_residual) in factor.terms.iter().zip(&*change).zip(&mut *kkt_residual) {
                point.coefficients[term] = point.coefficients[term] + length * change;
                *kkt_residual = *kkt_residual * (T::from(1.0) - length);
            }
            let Some((at, end)) = blocking else { return factor.terms.len() < before };
            (point.coefficients[factor.terms[at]], point.signs[factor.terms[at]]) = (end.into(), 0.0);
            factor.remove(at);
            kkt_residual.remove(at);
        }
    }

    /// The terms that may have a coefficient.
    pub fn free(&self) -> impl Iterator<Item = usize> {
        (0..self.terms.len()).filter(|&term| self.terms[term].length > 0.0)
    }

    /// Whether every term that may have a coefficient is always active, as under a ridge. The factor is then the same
    /// for any target.
    pub fn is_smooth(&self) -> bool {
        !self.terms.iter().any(PenalisedTerm::can_rest)
    }

    /// Whether the bounds keep some slope from zero, so that the fit may be worse than a constant.
    pub fn excludes_zero(&self) -> bool {
        self.terms.iter().any(|term| term.clamp(T::default()).to_f64() != 0.0)
    }

    /// The rounding error of a score, for a column of unit length.
    pub fn rounding_error(&self, point: &ActiveSetPoint<T>) -> f64 {
        let sizes = point.coefficients.iter().zip(&self.terms).map(|(value, term)| value.to_f64().abs() * term.length);
        JOIN_MARGIN * T::ROUNDOFF * (self.length + sizes.sum::<f64>())
    }

    /// [`PenalisedTerm::kkt_violation`] of a term that rests.
    #[inline]
    pub fn kkt_violation(&self, point: &ActiveSetPoint<T>, term: usize) -> (f64, f64) {
        self.terms[term].kkt_violation(point.coefficients[term], point.scores[term])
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
                self.kkt_violation(point, term).0 <= -MARGIN * error_bound
            }
            (unit_error, value) => {
                let [low, high] = self.terms[term].range(point.signs[term]);
                is_accurate_length(fitted_error * unit_error, value.abs()) && (low..=high).contains(&value)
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
