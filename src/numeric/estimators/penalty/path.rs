//! The optima of a penalty at falling strengths, each from the one before.
//!
//! A lasso's optimum is linear in the strength for as long as its active set stays the same (Efron et al. 2004). So only
//! the strengths at which that set has changed need a search.

use std::ops::Range;

use super::{
    NormalEquations, Penalty,
    active_set::{ActiveSetSolution, PenalisedObjective},
};
use crate::numeric::linalg::{cholesky_update::UpdatableCholesky, double_double::Real};

/// The optima at some consecutive strengths.
pub(crate) struct PathSegment<'a> {
    /// Their indices.
    pub strengths: Range<usize>,
    /// The slopes at the first, and how they change for each unit by which the strength falls.
    pub slopes: &'a [f64],
    pub direction: &'a [f64],
    /// The factor of the active terms' system.
    pub factor: &'a UpdatableCholesky<f64>,
}

impl NormalEquations<'_> {
    /// Visits the optima of `penalty` times each of the falling `strengths`, for the target in this column. `None` if a
    /// search fails.
    pub fn follow_path(
        &self,
        penalty: &Penalty,
        strengths: &[f64],
        column: usize,
        mut visit: impl FnMut(PathSegment<'_>),
    ) -> Option<()> {
        let (mut objective, right_side) = (self.objective(penalty, column)?, self.right_side(column));
        let units = Vec::from_iter(objective.terms.iter().map(|term| (term.l1, term.l2)));
        let [mut active, mut direction, mut falls] = [(); 3].map(|()| vec![0.0; units.len()]);
        let (mut solution, mut first) = (None::<ActiveSetSolution<f64>>, 0);
        while let Some(&strength) = strengths.get(first) {
            for (term, (l1, l2)) in objective.terms.iter_mut().zip(&units) {
                (term.l1, term.l2) = (l1 * strength, l2 * strength);
            }
            match &mut solution {
                None => solution = objective.start(&self.gram).ok(),
                Some(solution) if penalty.l2 > 0.0 => objective.refactorise(&self.gram, &mut solution.factor).ok()?,
                Some(_) => {}
            }
            let solution = solution.as_mut()?;
            objective.descend(&self.gram, &right_side, solution).ok().filter(|()| solution.converged)?;

            let mut reach = 0.0;
            if penalty.l2 == 0.0 {
                let ActiveSetSolution { point, factor, .. } = &*solution;
                active.clear();
                active.extend(factor.terms.iter().map(|&term| units[term].0 * point.signs[term]));
                factor.solve(&mut active);
                direction.fill(0.0);
                falls.fill(0.0);
                for (&term, &change) in factor.terms.iter().zip(&active) {
                    direction[term] = change;
                    f64::add_multiple(&mut falls, change, &self.gram[term * units.len()..][..units.len()]);
                }
                reach = objective.reach(solution, &direction, &falls, strength);
            }
            let end = first + 1 + strengths[first + 1..].iter().take_while(|&next| strength - next < reach).count();
            let (slopes, factor) = (&mut solution.point.coefficients, &solution.factor);
            visit(PathSegment { strengths: first..end, slopes, direction: &direction, factor });
            // The next search begins where the active set changes.
            for &term in &factor.terms {
                let [low, high] = objective.terms[term].range(solution.point.signs[term]);
                slopes[term] = (slopes[term] + reach * direction[term]).clamp(low, high);
            }
            first = end;
        }
        Some(())
    }
}

impl PenalisedObjective<'_, f64> {
    /// How far a lasso's `strength` can fall before the active set changes. For each unit of that, the slopes change by
    /// `direction`, and the scores by minus `falls`.
    fn reach(&self, solution: &ActiveSetSolution<f64>, direction: &[f64], falls: &[f64], strength: f64) -> f64 {
        let (point, mut reach) = (&solution.point, strength);
        let (rounding_error, per_strength) = (self.rounding_error(point), strength.recip());
        let mut limit = |room: f64, rate: f64| {
            if room < reach * rate {
                reach = (room / rate).max(0.0);
            }
        };
        for index in self.free() {
            let (term, value) = (&self.terms[index], point.coefficients[index]);
            if point.signs[index] != 0.0 {
                let end = term.range(point.signs[index])[usize::from(direction[index] > 0.0)];
                limit((end - value).abs(), direction[index].abs());
                continue;
            }
            for (way, sign) in term.moves(value) {
                let violation = way * (point.scores[index] - term.l1 * sign);
                let rate = way * (term.l1 * per_strength * sign - falls[index]);
                limit(rounding_error * term.length - violation, rate.max(0.0));
            }
        }
        reach
    }
}
