//! Minimises the profiled deviance over the covariances: Fisher scoring to come near, and Newton's steps to finish.
//!
//! In the coordinates of an [`Iterate`] a variance of zero is stationary for any data. But the Hessian there is the
//! gradient in the variance itself, so a positive definite one certifies the bound, and any other shows the way off it.

use nalgebra::DMatrix;

use super::{
    evaluation::{Evaluation, first, second},
    iterate::Iterate,
    tree::Tree,
};
use crate::{
    base::{progress::Progress, vectors::add_multiple},
    numeric::{
        fits::Status,
        linalg::{cholesky, double_double::Real, tolerances::TOLERANCE},
    },
};

const MAX_STEPS: usize = 300;

/// The search ends where Newton's step would change the covariances by this fraction of I + Ψ.
const CONVERGED: f64 = TOLERANCE / 10.0;

/// Newton's step is tried before Fisher's if it is this short. No step multiplies a deviation by more than e to the next.
const SHORT_STEP: f64 = 0.5;
const LONGEST_STEP: f64 = 2.0;

/// A search that would come within this fraction of a known minimum is taken to end there.
const NEAR: f64 = 0.1;

/// The standard deviations that all components start from, in the units of their columns.
const STARTS: [f64; 3] = [2.0, 0.0, 50.0];

/// An error of this fraction in the sums leaves the search without a direction.
const MAX_ERROR: f64 = 1e-4;

/// Variances that rounding could change by this fraction are not identified. That is so where the likelihood is highest
/// with no residual variance, and so levels off as the others run away.
const MAX_VARIANCE_ERROR: f64 = 1e-2;

pub(super) struct Minimum {
    pub at: Iterate,
    pub evaluation: Evaluation,
    /// U with U·Uᵀ = H⁻¹, for the Hessian H in δ.
    pub inverse_root: Vec<f64>,
    /// An estimate of the relative error of the covariances, and of all that follows from them.
    pub error: f64,
    pub steps: usize,
}

pub(super) struct VarianceSearch<'a> {
    pub tree: &'a Tree,
    /// Those of σ²: the rows, less the rank under REML.
    pub freedom: f64,
    pub evaluate: &'a mut dyn FnMut(&Iterate) -> Evaluation,
    pub progress: &'a Progress,
}

/// Replaces `values` with the solution of a system, and returns U with U·Uᵀ the inverse, if that is positive definite.
fn solve(mut matrix: Vec<f64>, values: &mut [f64]) -> Option<Vec<f64>> {
    let mut inverse_root = vec![0.0; matrix.len()];
    cholesky::factorise(&mut matrix, &mut inverse_root, values.len(), |_| 1.0);
    cholesky::whiten(&inverse_root, values);
    cholesky::unwhiten(&inverse_root, values);
    inverse_root.iter().all(|entry| entry.is_finite()).then_some(inverse_root)
}

impl VarianceSearch<'_> {
    /// The lowest minimum that a fixed set of starts leads to.
    fn run(&mut self) -> Result<Minimum, Status> {
        let tree = self.tree;
        let together = STARTS.iter().map(|&deviation| Iterate::diagonal(tree, |_| deviation));
        let columns = (0..tree.width()).filter(|_| tree.width() > 1);
        let alone = columns.map(|own| Iterate::diagonal(tree, |column| if column == own { STARTS[2] } else { 0.0 }));
        let mut best: Option<Minimum> = None;
        for start in together.chain(alone) {
            let evaluation = (self.evaluate)(&start);
            if best.is_none() && !self.is_identified(&evaluation) {
                return Err(Status::NotIdentified);
            }
            let found = self.descend(start, evaluation, best.as_ref().map(|best| &best.at));
            best = Some(match (best, found) {
                (None, found) => found?,
                (Some(best), Ok(found)) if self.rise(&best.evaluation, &found.evaluation) < -1.0 => found,
                (Some(best), _) => best,
            });
        }
        best.ok_or(Status::NotConverged)
    }

    /// The minimum that is reached from near one, or else the lowest of all.
    pub fn refine(&mut self, from: Option<Iterate>) -> Result<Minimum, Status> {
        let found = from.and_then(|at| {
            let evaluation = (self.evaluate)(&at);
            self.descend(at, evaluation, None).ok().filter(|found| self.is_identified(&found.evaluation))
        });
        found.map_or_else(|| self.run(), Ok)
    }

    /// The fit with these covariances, as if they were known.
    pub fn held_at(&mut self, at: Iterate) -> Minimum {
        let inverse_root = vec![0.0; self.tree.parameters.len().pow(2)];
        Minimum { evaluation: (self.evaluate)(&at), at, inverse_root, error: 0.0, steps: 0 }
    }

    /// How far the deviance rises from one evaluation to another, in units of its rounding.
    fn rise(&self, from: &Evaluation, to: &Evaluation) -> f64 {
        let size = from.log_determinant[0].abs() + self.freedom * (1.0 + from.log_rss[0].abs());
        let rounding = 1e-14 * size + self.freedom * from.error;
        let rise = (to.deviance(0, self.freedom) - from.deviance(0, self.freedom)) / rounding;
        if to.is_finite() && to.error <= MAX_ERROR { rise } else { f64::INFINITY }
    }

    /// Twice the expected information about ψ, with σ² unknown. The second derivatives of the log determinants are
    /// −tr(P·∂ₐV·P·∂ᵦV), and their first tr(P·∂ₐV) (Harville 1977).
    fn information(&self, Evaluation { log_determinant: jet, .. }: &Evaluation) -> Vec<f64> {
        self.symmetric(|a, b| -jet[second(a, b)] - jet[first(a)] * jet[first(b)] / self.freedom)
    }

    fn symmetric(&self, entry: impl Fn(usize, usize) -> f64) -> Vec<f64> {
        let count = self.tree.parameters.len();
        let mut matrix = vec![0.0; count * count];
        for a in 0..count {
            for b in 0..=a {
                matrix[a * count + b] = entry(a, b);
                matrix[b * count + a] = matrix[a * count + b];
            }
        }
        matrix
    }

    /// Whether each pivot of the information is above its rounding. Otherwise some variances can be traded for others,
    /// for σ² or for the fixed effects, whatever the targets are.
    fn is_identified(&self, evaluation: &Evaluation) -> bool {
        let count = self.tree.parameters.len();
        solve(self.information(evaluation), &mut vec![0.0; count]).is_some_and(|root| {
            let rounding = |a| (1e-13 + 100.0 * evaluation.error) * (1.0 - evaluation.log_determinant[second(a, a)]);
            (0..count).all(|a| root[a * (count + 1)].powi(2) * rounding(a) < 1.0)
        })
    }

    /// Where Fisher scoring in σ² and σ²·Ψ leads. That is the minimum itself if the design is balanced.
    fn scoring(&self, at: &Iterate, evaluation: &Evaluation) -> Option<Iterate> {
        let parameters = 0..self.tree.parameters.len();
        let mut step = Vec::from_iter(parameters.map(|a| -evaluation.deviance(first(a), self.freedom)));
        solve(self.information(evaluation), &mut step)?;
        let explained: f64 = step.iter().enumerate().map(|(a, step)| evaluation.log_determinant[first(a)] * step).sum();
        // σ² falls by this factor. Where the linear model takes it below zero, it falls far.
        let variance = Some(1.0 - explained / self.freedom).filter(|ratio| *ratio > 0.0).unwrap_or(0.01);
        step.iter_mut().for_each(|step| *step /= variance);
        step.iter().all(|step| step.is_finite()).then(|| at.projected(self.tree, &step))
    }

    /// The gradient and the Hessian in δ, by the chain rule.
    fn derivatives(&self, at: &Iterate, evaluation: &Evaluation) -> (Vec<f64>, Vec<f64>) {
        let (parameters, by) = (&self.tree.parameters, |place: usize| evaluation.deviance(place, self.freedom));
        let gradient = parameters.iter().enumerate().map(|(a, &[_, j])| at.ratios[j] * by(first(a))).collect();
        let hessian = self.symmetric(|a, b| {
            let ([i, j], [k, l]) = (parameters[a], parameters[b]);
            // A row's parameters are in the order of their columns, so (i, k) comes k − j after (i, j).
            let of_product = if j == l { by(first(a + k - j)) } else { 0.0 };
            let of_sinh = if a == b && i == j { at.ratios[j].powi(2) * by(first(a)) } else { 0.0 };
            // A gradient of zero at a bound, to within its rounding, counts as positive.
            let at_bound = a == b && at.pivots[j] == 0.0;
            let margin = if at_bound {
                (1e-11 + evaluation.error) * evaluation.log_determinant[first(a + i - j)].abs()
            } else {
                0.0
            };
            at.ratios[j] * at.ratios[l] * by(second(a, b)) + of_product + of_sinh + margin
        });
        (gradient, hessian)
    }

    /// Goes down to a minimum. It stops short with an error if it heads for the `known` one.
    fn descend(
        &mut self,
        mut at: Iterate,
        mut evaluation: Evaluation,
        known: Option<&Iterate>,
    ) -> Result<Minimum, Status> {
        let (tree, mut last_change, mut may_score) = (self.tree, f64::INFINITY, true);
        let is_known = |next: &Iterate| known.is_some_and(|known| next.is_near(known, tree, NEAR));
        for steps in 0..MAX_STEPS {
            if !evaluation.is_finite() || self.progress.proceed().is_err() {
                break;
            } else if evaluation.error > MAX_ERROR / 100.0 {
                // Where the random effects fit the targets exactly, the variances run off until no digit is left.
                return Err(Status::NotIdentified);
            }
            let (gradient, hessian) = self.derivatives(&at, &evaluation);
            let mut step = Vec::from_iter(gradient.iter().map(|slope| -slope));
            let inverse_root = solve(hessian.clone(), &mut step);
            let is_short = inverse_root.is_some() && step.iter().all(|step| step.abs() <= SHORT_STEP);
            if let Some(inverse_root) = inverse_root.as_ref().filter(|_| is_short) {
                let steps_by_entry = || tree.parameters.iter().zip(&step);
                let change = steps_by_entry().map(|(&[_, j], step)| step.abs() * at.ratios[j]).fold(0.0, f64::max);
                let nears_bound = steps_by_entry().any(|(&[i, j], step)| i == j && step.abs() > 0.1 * at.pivots[j]);
                let error = self.error(&at, &evaluation, inverse_root);
                let is_rounding = change <= error.min(1e-3) && change > 0.5 * last_change;
                if error > MAX_VARIANCE_ERROR {
                    return Err(Status::NotIdentified);
                } else if (change <= CONVERGED || is_rounding) && !nears_bound {
                    let inverse_root = inverse_root.clone();
                    return Ok(Minimum { at, evaluation, inverse_root, error: error + 2.0 * change, steps });
                }
                last_change = change;
            }

            let is_close = is_short && (steps > 0 || step.iter().all(|step| step.abs() <= 0.01));
            if let Some(next) = (may_score && !is_close).then(|| self.scoring(&at, &evaluation)).flatten() {
                if is_known(&next) {
                    break;
                }
                let found = (self.evaluate)(&next);
                // Scoring converges only linearly, so it goes on only while it gains much.
                may_score = found.deviance(0, self.freedom) < evaluation.deviance(0, self.freedom) - 0.1;
                if self.rise(&evaluation, &found) < 0.0 {
                    (at, evaluation) = (next, found);
                    continue;
                }
                may_score = false;
            }
            if inverse_root.is_none() {
                step = downhill(&gradient, hessian);
            }
            let on_diagonal = tree.parameters.iter().zip(&step).filter(|([i, j], _)| i == j);
            let longest = LONGEST_STEP / on_diagonal.fold(LONGEST_STEP, |longest, (_, step)| step.abs().max(longest));
            let mut fraction = longest;
            (at, evaluation) = loop {
                let next = at.stepped(tree, &step, fraction);
                if fraction < 1e-9 * longest || is_known(&next) {
                    return Err(Status::NotConverged);
                }
                let found = (self.evaluate)(&next);
                if self.rise(&evaluation, &found) <= 1.0 {
                    break (next, found);
                }
                fraction /= 3.0;
            };
        }
        Err(Status::NotConverged)
    }

    /// The gradient in ψ is a difference of two terms of the size of the log determinant's, each with the evaluation's
    /// relative error e. So ψₐ is off by about e·τₐ²·H⁻¹ₐₐ times that size.
    fn error(&self, at: &Iterate, evaluation: &Evaluation, inverse_root: &[f64]) -> f64 {
        let count = self.tree.parameters.len();
        let magnified = self.tree.parameters.iter().enumerate().map(|(a, &[i, j])| {
            let variance: f64 = inverse_root.iter().skip(a).step_by(count).map(|entry| entry * entry).sum();
            at.ratios[j].powi(2) * variance * evaluation.log_determinant[first(a + i - j)].abs()
        });
        evaluation.error * magnified.fold(1.0, f64::max)
    }
}

/// Newton's step with the sizes of the Hessian's eigenvalues, and a fair way along any direction of negative curvature
/// (Nocedal and Wright 2006, section 3.4).
fn downhill(gradient: &[f64], hessian: Vec<f64>) -> Vec<f64> {
    let (count, mut step) = (gradient.len(), vec![0.0; gradient.len()]);
    let eigen = DMatrix::from_vec(count, count, hessian).symmetric_eigen();
    let floor = 1e-14 * eigen.eigenvalues.amax() + f64::MIN_POSITIVE;
    for (&value, vector) in eigen.eigenvalues.iter().zip(eigen.eigenvectors.as_slice().chunks_exact(count)) {
        let slope = f64::dot(vector, gradient);
        let length = slope.abs() / value.abs().max(floor);
        let length = if value < 0.0 { length.clamp(SHORT_STEP, LONGEST_STEP) } else { length };
        add_multiple(&mut step, -length.copysign(slope), vector);
    }
    step
}
