//! The strengths among which each fit chooses, from the strongest down.

use super::{Candidate, Chooser, FoldedRows};
use crate::{
    base::{error::Result, vectors::dot},
    numeric::{
        batch::{Batch, Columns},
        fits::Status,
        linalg::tolerances::negligible_length,
        spec::Glm,
    },
};

/// The size of each grid, and its weakest strength as a fraction of its strongest. The lasso's are scikit-learn's.
const LASSO: (usize, f64) = (100, 1e-3);
const RIDGE: (usize, f64) = (33, 1e-8);

/// A ridge's strongest penalty, as a multiple of the Gram matrix's mean diagonal.
const STRONGEST_RIDGE: f64 = 100.0;

/// A lasso's grid begins this far above the least strength at which all slopes are zero, so that rounding leaves them so.
const MARGIN: f64 = 1.0 + 1e-11;

/// The only strength where none changes the fit, as for a constant target. It is scikit-learn's.
const ANY_STRENGTH: f64 = 1e-15;

impl Chooser<'_> {
    /// Each target's candidates, whose losses are pending. A family has none if it has no fit without its terms.
    pub(super) fn grids(self, rows: &FoldedRows<'_>) -> Result<Result<Vec<Vec<Candidate>>, Status>> {
        let candidate = |strength| Candidate { strength, loss: 0.0, error: f64::INFINITY, status: Status::Ok };
        let (sample, penalty) = (&rows.sample, self.model.penalty);
        if !self.batch.strengths.is_empty() {
            let mut strengths = self.batch.strengths.to_vec();
            strengths.sort_by(|a, b| b.total_cmp(a));
            strengths.dedup();
            return Ok(Ok(vec![strengths.into_iter().map(candidate).collect(); sample.targets.len()]));
        }
        let geometric = |strongest: f64, (count, range): (usize, f64)| {
            let ratio = range.powf(1.0 / (count - 1) as f64);
            let strengths = std::iter::successors(Some(strongest), |strength| Some(strength * ratio));
            match strongest.is_normal() {
                true => strengths.take(count).map(candidate).collect(),
                false => vec![candidate(ANY_STRENGTH)],
            }
        };

        let weights = sample.prior_weights();
        let total: f64 = weights.iter().sum();
        let (mut terms, mut scratch) = (Vec::new(), vec![0.0; weights.len()]);
        for (values, &epsilon) in sample.terms.iter().zip(&rows.epsilons) {
            let (centred, square) = centre(values, &weights, total, epsilon, &mut scratch);
            let (l1, l2) = penalty.strengths(total, square);
            terms.push(match self.batch.intercept {
                true => (centred, square.unwrap_or(0.0), l1, l2),
                false => {
                    (values.clone(), values.iter().zip(&weights).map(|(own, weight)| weight * own * own).sum(), l1, l2)
                }
            });
        }
        if penalty.l1 == 0.0 {
            let diagonal = terms.iter().map(|(_, square, _, l2)| square / l2).sum::<f64>() / terms.len() as f64;
            return Ok(Ok(vec![geometric(STRONGEST_RIDGE * diagonal, RIDGE); sample.targets.len()]));
        }
        let mut grids = Vec::new();
        for (target, &epsilon) in sample.targets.iter().zip(&rows.epsilons[terms.len()..]) {
            let mut scores = match self.model.glm {
                Some(glm) => match self.null_scores(rows, glm)? {
                    Ok(scores) => scores,
                    Err(status) => return Ok(Err(status)),
                },
                None if self.batch.intercept => centre(target, &weights, total, epsilon, &mut scratch).0,
                None => target.clone(),
            };
            scores.iter_mut().zip(&weights).for_each(|(score, weight)| *score *= weight);
            let strongest = terms.iter().map(|(values, _, l1, _)| dot(values, &scores).abs() / l1).fold(0.0, f64::max);
            grids.push(geometric(MARGIN * strongest, LASSO));
        }
        Ok(Ok(grids))
    }

    /// Each row's score in a family's fit without terms.
    fn null_scores(self, rows: &FoldedRows<'_>, glm: Glm) -> Result<Result<Vec<f64>, Status>> {
        let (mut intercept, mut theta) = (0.0, f64::INFINITY);
        if self.batch.intercept {
            let fits = self.fit_plainly(&Batch { terms: Columns::none(), ..rows.whole() }, 1.0)?;
            let fit = fits.at(0);
            if !fit.status().has_estimates() {
                return Ok(Err(fit.status()));
            }
            (intercept, theta) = (fit.estimates()[0], fit.theta().unwrap_or(theta));
        }
        let predictor = |row: usize| intercept + rows.sample.offsets.get(row).copied().unwrap_or(0.0);
        let score = |(row, &target): (usize, &f64)| glm.score_and_deviance(predictor(row), target, theta)[0];
        Ok(Ok(rows.sample.targets[0].iter().enumerate().map(score).collect()))
    }
}

/// A column less its weighted mean, and its sum of squares. If it varies only by its relative rounding `epsilon`, it
/// becomes zeros and has none. `total` is the sum of the weights.
fn centre(values: &[f64], weights: &[f64], total: f64, epsilon: f64, scratch: &mut [f64]) -> (Vec<f64>, Option<f64>) {
    let mut centred = Vec::from_iter(values.iter().map(|value| value - values[0]));
    let offset = dot(&centred, weights) / total;
    for ((value, weighted), weight) in centred.iter_mut().zip(&mut *scratch).zip(weights) {
        *value -= offset;
        *weighted = *value * weight;
    }
    let (square, rounding) = (dot(&centred, scratch), epsilon * total.sqrt() * (values[0] + offset).abs());
    let varies = square.sqrt() > negligible_length(rounding);
    if !varies {
        centred.fill(0.0);
    }
    (centred, varies.then_some(square))
}
