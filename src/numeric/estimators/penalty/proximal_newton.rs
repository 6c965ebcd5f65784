//! The proximal Newton step for any smooth loss: the exact optimum of its quadratic model plus the penalty (Lee, Sun and
//! Saunders 2014).

use super::{
    Penalty,
    active_set::{ActiveSetSolution, PenalisedObjective, PenalisedTerm},
};
use crate::{
    base::{error::Result, progress::Progress},
    numeric::linalg::double_double::Real,
};

/// The quadratic model of a loss at a point. Each slice has an entry for each coefficient, the intercept's first if there is one.
pub(crate) struct QuadraticModel<'a, T> {
    /// The lower triangle of its Hessian, square and by column. A column that is zero stays out.
    pub gram: &'a [T],
    /// The negative gradient of the loss.
    pub gradient: &'a [T],
    pub point: &'a [T],
    /// l1 and l2, as from [`Penalty::strengths`].
    pub strengths: &'a [(T, T)],
    pub intercept: bool,
}

pub(crate) struct PenalisedStep<'a, T> {
    /// The full step takes the inactive terms exactly to zero.
    pub step: Vec<T>,
    objective: PenalisedObjective<'a, T>,
    solution: ActiveSetSolution<T>,
}

impl Penalty {
    pub(crate) fn step<'a, T: Real>(
        &self,
        loss: &QuadraticModel<'_, T>,
        progress: &'a Progress,
    ) -> Result<PenalisedStep<'a, T>> {
        let QuadraticModel { gram, gradient, point, strengths, intercept } = *loss;
        let (width, first) = (point.len(), usize::from(intercept));
        let (count, slopes) = (width - first, &point[first..]);
        // The intercept is free, so it is solved out.
        let means: Vec<T> = (0..width).map(|j| if intercept { gram[j] / gram[0] } else { T::default() }).collect();
        let centred = |i: usize, j: usize| gram[i.min(j) * width + i.max(j)] - means[i.min(j)] * gram[i.max(j)];
        let products: Vec<T> = (0..count * count).map(|at| centred(first + at / count, first + at % count)).collect();
        let score = |j: usize| {
            gradient[first + j] - means[first + j] * gradient[0] + T::dot(&products[j * count..][..count], slopes)
        };
        let right_side: Vec<T> = (0..count).map(score).collect();
        let term = |j: usize| {
            let ((l1, l2), length) = (strengths[j], centred(j, j).to_f64().max(0.0).sqrt());
            PenalisedTerm { l1, l2, bounds: self.bounds(&[], j), length, mean: means[j].to_f64() }
        };
        let terms: Vec<PenalisedTerm<T>> = (first..width).map(term).collect();
        let lengths = terms.iter().zip(&right_side).map(|(term, right_side)| right_side.to_f64().abs() / term.length);
        let objective = PenalisedObjective { length: lengths.fold(0.0, f64::max), terms, progress };
        let solution = objective.search(&products, &right_side)?;

        let mut step = vec![T::default(); first];
        step.extend(solution.point.coefficients.iter().zip(slopes).map(|(&new, &old)| new - old));
        if intercept {
            step[0] = gradient[0] / gram[0] - T::dot(&means[1..], &step[1..]);
        }
        if !solution.converged {
            step.fill(f64::NAN.into());
        }
        Ok(PenalisedStep { step, objective, solution })
    }
}

impl<T: Real> PenalisedStep<'_, T> {
    /// For each slope, the root of its entry in the inverse of the active terms' system, or zero.
    pub fn unit_errors(&self) -> &[f64] {
        &self.solution.unit_errors
    }

    pub fn condition(&self) -> f64 {
        self.objective.condition(self.unit_errors())
    }

    /// Whether the step ends with the optimum's zeros and 9 digits of its slopes, if the loss is known to within
    /// `error_bound`, as a length of the weighted linear predictor.
    pub fn is_accurate(&self, error_bound: f64) -> bool {
        self.objective.is_accurate(&self.solution.point, self.unit_errors(), error_bound, |_| 0.0)
    }

    /// The length to which the search's own rounding is relative.
    pub fn length(&self) -> f64 {
        let slopes = self.solution.point.coefficients.iter().zip(&self.objective.terms);
        self.objective.length + slopes.map(|(slope, term)| slope.to_f64().abs() * term.length).sum::<f64>()
    }
}
