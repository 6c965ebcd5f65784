//! A family's likelihood on a sample, as a function of each row's linear predictor.

use pulp::{Simd, WithSimd};

use super::super::{FamilyLink, likelihood::saturated, pass::Total, reference::ReferenceRow, theta};
use crate::{
    base::{
        lanes::{MAX_LANES, Vector},
        vectors::Vectors,
    },
    numeric::batch::{Sample, map_columns},
};

/// The rows that are evaluated at a time.
const CHUNK: usize = 1024;
/// The null model's deviance is flat at its minimum, so a step of this size no longer shows in it.
const NULL_TOLERANCE: f64 = 1e-7;
/// Each step moves its predictor by at most 1, and the exponential of f64 spans 1,400.
const MAX_NULL_STEPS: usize = 1500;
/// A row's weight is at least this times its score, and at least the second. That keeps the working residuals finite, and
/// changes the information by less than its rounding wherever the scores sum to zero.
const MIN_WEIGHT_PER_SCORE: f64 = 1e-14;
const MIN_WEIGHT: f64 = 1e-280;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hessian {
    Observed,
    Expected,
}

/// What IRLS needs at one point.
#[derive(Clone)]
pub(super) struct WorkingValues {
    /// Each row's Hessian, and its score over that.
    pub weights: Vec<f64>,
    pub residuals: Vec<f64>,
    pub half_deviance: f64,
    pub pearson: f64,
}

pub(super) struct Likelihood<'a> {
    family_link: FamilyLink,
    sample: &'a Sample,
    targets: &'a [f64],
    prior_weights: Vec<f64>,
    pub total_weight: f64,
    /// The weighted mean of the targets.
    mean: f64,
    /// Whether the rows are evaluated by the reference's own formulas.
    is_reference: bool,
}

impl<'a> Likelihood<'a> {
    pub fn new(family_link: FamilyLink, sample: &'a Sample, is_reference: bool) -> Self {
        let (targets, prior_weights) = (&sample.targets[0][..], sample.prior_weights());
        let total_weight: f64 = prior_weights.iter().sum();
        let mean =
            targets.iter().zip(&prior_weights).map(|(target, weight)| target * weight).sum::<f64>() / total_weight;
        Self { family_link, sample, targets, prior_weights, total_weight, mean, is_reference }
    }

    /// For each row, a linear predictor whose mean is near its target.
    pub fn guess(&self) -> Vec<f64> {
        let guess = |&target: &f64| match self.family_link {
            FamilyLink::Gamma => target.ln(),
            family_link if family_link.is_binomial() => 2.0 * target - 1.0,
            _ => (target + self.mean.min(1.0) / 2.0).ln(),
        };
        map_columns(self.targets.chunks(16 * CHUNK), self.targets.len(), |targets| {
            Vec::from_iter(targets.iter().map(guess))
        })
        .concat()
    }

    /// The predictor without its offset, plus the working residuals.
    pub fn working_response(&self, predictor: &[f64], residuals: &[f64]) -> Vec<f64> {
        let mut response =
            Vec::from_iter(predictor.iter().zip(residuals).map(|(predictor, residual)| predictor + residual));
        response.iter_mut().zip(&self.sample.offsets).for_each(|(response, offset)| *response -= offset);
        response
    }

    /// `alpha` is the negative binomial's 1 / θ.
    pub fn evaluate(&self, predictor: &[f64], alpha: f64, hessian: Hessian) -> WorkingValues {
        let (rows, vectors) = (predictor.len(), Vectors::default());
        let (mut weights, mut residuals) = (vec![0.0; rows], vec![0.0; rows]);
        let family_link = if self.family_link == FamilyLink::NegativeBinomial && alpha == 0.0 {
            FamilyLink::Poisson
        } else {
            self.family_link
        };
        let chunks = (0..rows).step_by(CHUNK).zip(weights.chunks_mut(CHUNK).zip(residuals.chunks_mut(CHUNK)));
        let totals = map_columns(chunks, rows, |(start, (weights, residuals))| {
            let rows = start..start + weights.len();
            let chunk =
                Chunk { family_link, alpha, predictor: &predictor[rows.clone()], targets: &self.targets[rows.clone()] };
            let [scores, curvatures, informations, losses] =
                if self.is_reference { chunk.by_reference() } else { vectors.dispatch(chunk) };
            let hessians = if hessian == Hessian::Expected { &informations } else { &curvatures };
            let (mut half_deviance, mut pearson) = (0.0, 0.0);
            for (row, prior) in self.prior_weights[rows].iter().enumerate() {
                let weight = hessians[row].max(MIN_WEIGHT_PER_SCORE * scores[row].abs()).max(MIN_WEIGHT);
                (weights[row], residuals[row]) = (prior * weight, scores[row] / weight);
                half_deviance += prior * losses[row];
                pearson += prior * scores[row] * (scores[row] / informations[row].max(MIN_WEIGHT));
            }
            [half_deviance, pearson]
        });
        let [half_deviance, pearson] = [0, 1].map(|index| totals.iter().map(|totals| totals[index]).sum());
        WorkingValues { weights, residuals, half_deviance, pearson }
    }

    pub fn half_deviance(&self, predictor: &[f64], alpha: f64) -> f64 {
        self.evaluate(predictor, alpha, Hessian::Observed).half_deviance
    }

    /// The log-likelihood of a model that meets every target, as far as it is a sum over the rows.
    pub fn saturated(&self, alpha: f64) -> f64 {
        let of_row = |(row, (&target, &weight)): (usize, (&f64, &f64))| {
            let trials = self.sample.trials.get(row).copied().unwrap_or(weight);
            weight * saturated(self.family_link, target, [trials, weight], alpha)
        };
        self.targets.iter().zip(&self.prior_weights).enumerate().map(of_row).sum()
    }

    /// The fitted predictor of the model with only an intercept and the offset, by Newton's method.
    pub fn null_predictor(&self, alpha: f64) -> Vec<f64> {
        let offsets = &self.sample.offsets;
        let intercept = self.family_link.start(self.mean, 1.0 - self.mean, 1.0);
        let mut predictor =
            vec![intercept - offsets.iter().sum::<f64>() / self.targets.len() as f64; self.targets.len()];
        predictor.iter_mut().zip(offsets).for_each(|(predictor, offset)| *predictor += offset);
        // Without an offset the start is the answer, except that the probit's is approximate.
        for _ in 0..if offsets.is_empty() && self.family_link != FamilyLink::Probit { 0 } else { MAX_NULL_STEPS } {
            let WorkingValues { weights, residuals, .. } = self.evaluate(&predictor, alpha, Hessian::Observed);
            let step = weights.iter().zip(residuals).map(|(weight, residual)| weight * residual).sum::<f64>()
                / weights.iter().sum::<f64>();
            predictor.iter_mut().for_each(|predictor| *predictor += step.clamp(-1.0, 1.0));
            if step.is_nan() || step.abs() <= NULL_TOLERANCE {
                break;
            }
        }
        predictor
    }

    /// Newton's step in ln θ, with the predictor held.
    pub fn theta_step(&self, predictor: &[f64], alpha: f64) -> f64 {
        let [slope, curvature, _] = self.sum(predictor, |eta, target| {
            ReferenceRow::new(self.family_link, eta.into(), target, alpha).theta_derivatives(target, alpha)
        });
        slope / curvature.max(slope.abs() / theta::MAX_LOG_THETA_STEP)
    }

    /// From Poisson's fit: the ln θ to start from, and whether the likelihood rises as θ falls from infinity.
    pub fn initial_log_theta(&self, predictor: &[f64]) -> (f64, bool) {
        let [excess, mean_square, relative] = self.sum(predictor, |eta, target| {
            let mean = eta.exp();
            [
                (target - mean).powi(2) - target,
                mean * mean,
                if target == 0.0 { 1.0 } else { (target / mean - 1.0).powi(2) },
            ]
        });
        let total = |total: Total| match total {
            Total::Excess => excess,
            Total::MeanSquare => mean_square,
            _ => relative,
        };
        (theta::initial_log_theta(total, self.total_weight), excess > 0.0)
    }

    /// The weighted sums of three functions of a row's predictor and target.
    fn sum(&self, predictor: &[f64], of_row: impl Fn(f64, f64) -> [f64; 3]) -> [f64; 3] {
        let mut sums = [0.0; 3];
        for ((&eta, &target), weight) in predictor.iter().zip(self.targets).zip(&self.prior_weights) {
            sums.iter_mut().zip(of_row(eta, target)).for_each(|(sum, value)| *sum += weight * value);
        }
        sums
    }
}

/// Some rows, of which each one's score, curvature, expected information and half deviance are wanted.
struct Chunk<'a> {
    family_link: FamilyLink,
    alpha: f64,
    predictor: &'a [f64],
    targets: &'a [f64],
}

impl Chunk<'_> {
    fn by_reference(self) -> [Vec<f64>; 4] {
        let mut columns: [Vec<f64>; 4] = Default::default();
        for (&eta, &target) in self.predictor.iter().zip(self.targets) {
            let row = ReferenceRow::new(self.family_link, eta.into(), target, self.alpha);
            columns
                .iter_mut()
                .zip([row.score, row.curvature, row.information, row.loss])
                .for_each(|(column, value)| column.push(value));
        }
        columns
    }
}

impl WithSimd for Chunk<'_> {
    type Output = [Vec<f64>; 4];

    /// The columns are padded to whole vectors.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let (family_link, length) = (self.family_link, self.targets.len().next_multiple_of(MAX_LANES));
        let (alpha, mut columns) = (Vector::from_fn(simd, |_| self.alpha), [(); 4].map(|()| vec![1.0; length]));
        columns[0][..self.targets.len()].copy_from_slice(self.predictor);
        columns[1][..self.targets.len()].copy_from_slice(self.targets);
        for start in (0..length).step_by(S::F64_LANES) {
            let (eta, target) = (alpha.with_lanes(&columns[0][start..]), alpha.with_lanes(&columns[1][start..]));
            let row = family_link.derivatives([eta, family_link.exponential(eta)], target, alpha);
            let loss = family_link.half_deviance(target, row.means, alpha, false);
            for (column, value) in columns.iter_mut().zip([row.score, row.curvature, row.information, loss]) {
                S::as_mut_simd_f64s(&mut column[start..]).0[0] = value.raw();
            }
        }
        columns
    }
}
