//! A penalised Newton step for any smooth loss: the exact optimum of its quadratic model with the penalty.

use super::{
    Penalty,
    search::{Found, Objective, Term},
};
use crate::{
    base::{error::Result, progress::Progress},
    numeric::linalg::double_double::Real,
};

/// A loss near a point. Each slice has an entry for each coefficient, the intercept's first if there is one.
pub(crate) struct Quadratic<'a, T> {
    /// The lower triangle of its curvature, square and by column. A column that is zero stays out.
    pub gram: &'a [T],
    /// Its downhill slope.
    pub gradient: &'a [T],
    pub point: &'a [T],
    /// l1 and l2, as from [`Penalty::strengths`].
    pub strengths: &'a [(T, T)],
    pub intercept: bool,
}

pub(crate) struct Shrunk<'a, T> {
    /// All of it leaves exact zeros.
    pub step: Vec<T>,
    objective: Objective<'a, T>,
    found: Found<T>,
}

impl Penalty {
    pub(crate) fn step<'a, T: Real>(&self, loss: &Quadratic<'_, T>, progress: &'a Progress) -> Result<Shrunk<'a, T>> {
        let Quadratic { gram, gradient, point, strengths, intercept } = *loss;
        let (width, first) = (point.len(), usize::from(intercept));
        let (count, slopes) = (width - first, &point[first..]);
        // The intercept is free, so it is solved out.
        let means: Vec<T> = (0..width).map(|j| if intercept { gram[j] / gram[0] } else { T::default() }).collect();
        let centred = |i: usize, j: usize| gram[i.min(j) * width + i.max(j)] - means[i.min(j)] * gram[i.max(j)];
        let products: Vec<T> = (0..count * count).map(|at| centred(first + at / count, first + at % count)).collect();
        let pull = |j: usize| {
            gradient[first + j] - means[first + j] * gradient[0] + T::dot(&products[j * count..][..count], slopes)
        };
        let cross: Vec<T> = (0..count).map(pull).collect();
        let term = |j: usize| {
            let ((l1, l2), length) = (strengths[j], centred(j, j).rough().max(0.0).sqrt());
            Term { l1, l2, length, mean: means[j].rough() }
        };
        let terms: Vec<Term<T>> = (first..width).map(term).collect();
        let lengths = terms.iter().zip(&cross).map(|(term, cross)| cross.rough().abs() / term.length);
        let objective =
            Objective { length: lengths.fold(0.0, f64::max), terms, non_negative: self.non_negative, progress };
        let found = objective.search(&products, &cross)?;

        let mut step = vec![T::default(); first];
        step.extend(found.point.coefficients.iter().zip(slopes).map(|(&new, &old)| new - old));
        if intercept {
            step[0] = gradient[0] / gram[0] - T::dot(&means[1..], &step[1..]);
        }
        if !found.converged {
            step.fill(f64::NAN.into());
        }
        Ok(Shrunk { step, objective, found })
    }
}

impl<T: Real> Shrunk<'_, T> {
    /// For each slope, the root of its entry in the inverse of the active terms' system, or zero.
    pub fn spreads(&self) -> &[f64] {
        &self.found.spreads
    }

    pub fn condition(&self) -> f64 {
        self.objective.condition(self.spreads())
    }

    /// Whether the step ends with the optimum's zeros and 9 digits of its slopes, if the loss is known to within
    /// `doubt`, as a length of the weighted linear predictor.
    pub fn is_certain(&self, doubt: f64) -> bool {
        self.objective.is_certain(&self.found.point, self.spreads(), doubt, |_| 0.0)
    }

    /// The length to which the search's own rounding is relative.
    pub fn length(&self) -> f64 {
        let slopes = self.found.point.coefficients.iter().zip(&self.objective.terms);
        self.objective.length + slopes.map(|(slope, term)| slope.rough().abs() * term.length).sum::<f64>()
    }
}
