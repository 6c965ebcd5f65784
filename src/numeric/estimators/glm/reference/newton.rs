//! The reference's Newton method, with step halving on the objective and all sums in double-double.

use super::sums::{ReferenceModel, ReferencePoint, WorkingWeights};
use crate::{
    base::error::Result,
    numeric::{
        estimators::{
            glm::{
                likelihood,
                pass::{PassSums, Total},
                theta,
            },
            penalty::{PenalisedStep, QuadraticModel},
        },
        linalg::{
            cholesky_update::inverse_root,
            double_double::{DoubleDouble, Real},
        },
        spec::Penalty,
    },
};

/// Where a mean is far too large, each step lowers η by only 1, and the range of f64 spans 1,400 of those.
const MAX_STEPS: usize = 3000;

/// The most that one step may move a linear predictor, as a multiple of one more than its size.
const MAX_RELATIVE_MOVE: f64 = 4.0;

/// What to minimise: half the deviance, and any penalty.
#[derive(Clone, Copy)]
pub(super) struct ReferenceNewton<'a> {
    pub model: ReferenceModel<'a>,
    pub firth: bool,
    /// With l1 and l2 for each column.
    pub penalty: Option<(Penalty, &'a [(DoubleDouble, DoubleDouble)])>,
    /// If θ is estimated too, the 1 / θ below which the steps stop if θ still rises.
    pub theta: Option<f64>,
    /// The sum of the weights.
    pub weight: f64,
}

/// A point, with its sums and the Newton step from it.
pub(super) struct NewtonIterate {
    pub point: ReferencePoint,
    pub sums: PassSums<DoubleDouble>,
    pub objective: f64,
    /// In the coefficients, and in ln θ.
    step: (Vec<DoubleDouble>, f64),
    /// The most that the last step moved a linear predictor, relative to 1 + |η|.
    moved: f64,
    pub steps: usize,
    /// Whether rounding stopped the steps short of 9 digits.
    pub is_inaccurate: bool,
}

impl<'a> ReferenceNewton<'a> {
    /// Least squares on a guess at each linear predictor.
    pub fn guess(&self, mean: f64, alpha: f64) -> Result<ReferencePoint> {
        let ReferenceModel { rows, columns, .. } = self.model;
        let zeros = vec![DoubleDouble::default(); columns.len()];
        let point = ReferencePoint {
            coefficients: zeros.clone(),
            centre: columns.iter().map(|&column| rows.shifts[column]).collect(),
            alpha,
        };
        let (sums, _) = self.model.sum(&point, &zeros, WorkingWeights::Guess(mean))?;
        let step = match self.shrink(&point, &sums)? {
            Some(penalised) => penalised.step,
            None => solve(&self.root(&sums), sums.gradient()),
        };
        Ok(ReferencePoint { coefficients: self.model.recentred(&step, &point.centre, -1.0), ..point })
    }

    /// The optimum, unless the steps do not reach one or θ stops.
    pub fn run(&self, start: ReferencePoint) -> Result<Option<NewtonIterate>> {
        let zeros = vec![DoubleDouble::default(); start.coefficients.len()];
        let (mut current, mut length, mut stalls) = (self.evaluate(start, &zeros, 0.0)?, 1.0, 0);
        let converges_linearly = self.firth || (self.penalty.is_some() && self.theta.is_some());
        current.moved = f64::INFINITY;
        for steps in 1..=MAX_STEPS {
            let last: Vec<DoubleDouble> = current.step.0.iter().map(|&change| change * length.into()).collect();
            if !last.iter().all(|change| change.high.is_finite()) || length < 1e-290 {
                break;
            }
            let coefficients = current
                .point
                .coefficients
                .iter()
                .zip(&last)
                .map(|(&coefficient, &change)| coefficient + change)
                .collect();
            let (change, centre) = (length * current.step.1, self.centre(&current));
            let next = self.evaluate(
                ReferencePoint { coefficients, centre, alpha: current.point.alpha * (-change).exp() },
                &last,
                change,
            )?;
            let is_lower = next.objective <= current.objective + 1e-12 * current.objective.abs();
            if !(next.objective.is_finite() && (next.moved <= 1e-6 || (is_lower && next.moved <= MAX_RELATIVE_MOVE))) {
                length *= (0.75 * MAX_RELATIVE_MOVE / next.moved).clamp(1e-30, 0.5);
                continue;
            }
            stalls += usize::from(next.moved <= 1e-6 && next.moved >= current.moved);
            let has_converged = length == 1.0 && next.moved <= if converges_linearly { 1e-14 } else { 1e-10 };
            (current, length) = (NewtonIterate { steps, ..next }, 1.0);
            if has_converged || stalls == 8 {
                return Ok(Some(NewtonIterate { is_inaccurate: current.moved > 1e-10, ..current }));
            } else if self.theta.is_some_and(|min_alpha| current.point.alpha < min_alpha && current.step.1 > 0.0) {
                break;
            }
        }
        Ok(None)
    }

    /// The columns' means under an iterate's working weights.
    pub fn centre(&self, NewtonIterate { point, sums, .. }: &NewtonIterate) -> Vec<f64> {
        let shift = |index: usize| match index > 0 && self.model.has_intercept() {
            true => (sums.gram()[index] / sums.gram()[0]).high,
            false => 0.0,
        };
        point.centre.iter().enumerate().map(|(index, centre)| centre + shift(index)).collect()
    }

    pub fn root(&self, sums: &PassSums<DoubleDouble>) -> Vec<DoubleDouble> {
        inverse_root(sums.gram(), sums.width, || self.model.rows.may_proceed())
    }

    pub fn shrink(
        &self,
        point: &ReferencePoint,
        sums: &PassSums<DoubleDouble>,
    ) -> Result<Option<PenalisedStep<'a, DoubleDouble>>> {
        let Some((penalty, strengths)) = self.penalty.filter(|_| sums.width > 0) else { return Ok(None) };
        let (gram, gradient, intercept) = (sums.gram(), sums.gradient(), self.model.has_intercept());
        let loss = QuadraticModel { gram, gradient, point: &point.coefficients, strengths, intercept };
        penalty.step(&loss, &self.model.rows.batch.progress).map(Some)
    }

    fn evaluate(&self, point: ReferencePoint, last: &[DoubleDouble], last_of_theta: f64) -> Result<NewtonIterate> {
        let (mut sums, moved) = self.model.sum(&point, last, WorkingWeights::Curvature)?;
        let total = |sums: &PassSums<DoubleDouble>, total: Total| sums.total(total).high;
        let mut objective = total(&sums, Total::Loss);
        if self.model.family_link == super::FamilyLink::NegativeBinomial {
            objective -= total(&sums, Total::Saturated) + self.weight * likelihood::theta_term(point.alpha);
        }
        if self.firth {
            // The penalty is not a sum over rows, so it does not scale with their weights by itself.
            let (root, scale) = (self.root(&sums), libm::ldexp(1.0, -self.model.power()));
            objective += scale * root.iter().step_by(sums.width + 1).map(|entry| entry.high.ln()).sum::<f64>();
            let root: Vec<DoubleDouble> = root.iter().map(|entry| entry.scaled(-self.model.power() / 2)).collect();
            sums = self.model.sum(&point, last, WorkingWeights::Firth(&root))?.0;
        }
        for ((l1, l2), coefficient) in
            self.penalty.iter().flat_map(|(_, strengths)| *strengths).zip(&point.coefficients)
        {
            objective += coefficient.high.abs() * (l1.high + l2.high * coefficient.high.abs() / 2.0);
        }
        let is_sound =
            objective.is_finite() && sums.gram().iter().chain(sums.gradient()).all(|sum| sum.high.is_finite());
        let (mut step, response) = match if is_sound { self.shrink(&point, &sums)? } else { None } {
            Some(penalised) => (penalised.step, Vec::new()),
            None => {
                let root = self.root(&sums);
                (solve(&root, sums.gradient()), solve(&root, sums.cross()))
            }
        };
        let mut change = 0.0;
        if self.theta.is_some() {
            let slope = total(&sums, Total::ThetaScore) + DoubleDouble::dot(sums.cross(), &step).high;
            let curvature = total(&sums, Total::ThetaCurvature) - DoubleDouble::dot(sums.cross(), &response).high;
            change = slope / curvature.max(slope.abs() / theta::MAX_LOG_THETA_STEP);
            DoubleDouble::add_multiple(&mut step, change.into(), &response);
        }
        let (step, objective) =
            ((self.model.recentred(&step, &point.centre, -1.0), change), if is_sound { objective } else { f64::NAN });
        Ok(NewtonIterate {
            point,
            sums,
            objective,
            step,
            moved: moved.max(last_of_theta.abs()),
            steps: 0,
            is_inaccurate: false,
        })
    }
}

/// U·Uᵀ·`right`.
fn solve(root: &[DoubleDouble], right: &[DoubleDouble]) -> Vec<DoubleDouble> {
    let mut solution = vec![DoubleDouble::default(); right.len()];
    for column in root.chunks_exact(right.len().max(1)) {
        DoubleDouble::add_multiple(&mut solution, DoubleDouble::dot(column, right), column);
    }
    solution
}
