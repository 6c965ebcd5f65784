//! The reference's Newton steps, each halved until it lowers the objective.

use super::sums::{ReferenceModel, ReferencePoint, Weighing};
use crate::{
    base::error::Result,
    numeric::{
        estimators::{
            glm::{
                likelihood,
                pass::{PassSums, Total},
                theta,
            },
            penalty::{Quadratic, Shrunk},
        },
        linalg::{
            cholesky_update::inverse_root,
            double_double::{DoubleDouble, Real},
        },
        spec::Penalty,
    },
};

/// Steps gain 1 at a time on a mean that is far too large, and f64 has room for 1,400 of those.
const MAX_STEPS: usize = 3000;

/// The most that one step may move a linear predictor, as a multiple of one more than its size.
const FARTHEST: f64 = 4.0;

/// What to minimise: half the deviance, and any penalty.
#[derive(Clone, Copy)]
pub(super) struct ReferenceNewton<'a> {
    pub model: ReferenceModel<'a>,
    pub firth: bool,
    /// With l1 and l2 for each column.
    pub penalty: Option<(Penalty, &'a [(DoubleDouble, DoubleDouble)])>,
    /// Whether θ climbs too, and the 1 / θ at which it may stop if it still rises.
    pub theta: Option<f64>,
    /// The sum of the weights.
    pub weight: f64,
}

/// A point, and the way on from it.
pub(super) struct Iterate {
    pub point: ReferencePoint,
    pub sums: PassSums<DoubleDouble>,
    pub objective: f64,
    /// In the coefficients, and in ln θ.
    step: (Vec<DoubleDouble>, f64),
    /// By the step that led here.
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
        let (sums, _) = self.model.sum(&point, &zeros, Weighing::Guess(mean))?;
        let step = match self.shrink(&point, &sums)? {
            Some(shrunk) => shrunk.step,
            None => solve(&self.root(&sums), sums.gradient()),
        };
        Ok(ReferencePoint { coefficients: self.model.recentred(&step, &point.centre, -1.0), ..point })
    }

    /// The optimum, unless the steps do not reach one or θ stops.
    pub fn run(&self, start: ReferencePoint) -> Result<Option<Iterate>> {
        let zeros = vec![DoubleDouble::default(); start.coefficients.len()];
        let (mut here, mut length, mut stalls) = (self.stand(start, &zeros, 0.0)?, 1.0, 0);
        let converges_linearly = self.firth || (self.penalty.is_some() && self.theta.is_some());
        here.moved = f64::INFINITY;
        for steps in 1..=MAX_STEPS {
            let last: Vec<DoubleDouble> = here.step.0.iter().map(|&change| change * length.into()).collect();
            if !last.iter().all(|change| change.high.is_finite()) || length < 1e-290 {
                break;
            }
            let coefficients = here.point.coefficients.iter().zip(&last).map(|(&own, &change)| own + change).collect();
            let (change, centre) = (length * here.step.1, self.centre(&here));
            let next = self.stand(
                ReferencePoint { coefficients, centre, alpha: here.point.alpha * (-change).exp() },
                &last,
                change,
            )?;
            let is_lower = next.objective <= here.objective + 1e-12 * here.objective.abs();
            if !(next.objective.is_finite() && (next.moved <= 1e-6 || (is_lower && next.moved <= FARTHEST))) {
                length *= (0.75 * FARTHEST / next.moved).clamp(1e-30, 0.5);
                continue;
            }
            stalls += usize::from(next.moved <= 1e-6 && next.moved >= here.moved);
            let has_arrived = length == 1.0 && next.moved <= if converges_linearly { 1e-14 } else { 1e-10 };
            (here, length) = (Iterate { steps, ..next }, 1.0);
            if has_arrived || stalls == 8 {
                return Ok(Some(Iterate { is_inaccurate: here.moved > 1e-10, ..here }));
            } else if self.theta.is_some_and(|least| here.point.alpha < least && here.step.1 > 0.0) {
                break;
            }
        }
        Ok(None)
    }

    /// The columns' means under the weights of a stand.
    pub fn centre(&self, Iterate { point, sums, .. }: &Iterate) -> Vec<f64> {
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
    ) -> Result<Option<Shrunk<'a, DoubleDouble>>> {
        let Some((penalty, strengths)) = self.penalty.filter(|_| sums.width > 0) else { return Ok(None) };
        let (gram, gradient, intercept) = (sums.gram(), sums.gradient(), self.model.has_intercept());
        let loss = Quadratic { gram, gradient, point: &point.coefficients, strengths, intercept };
        penalty.step(&loss, &self.model.rows.batch.progress).map(Some)
    }

    fn stand(&self, point: ReferencePoint, last: &[DoubleDouble], last_of_theta: f64) -> Result<Iterate> {
        let (mut sums, moved) = self.model.sum(&point, last, Weighing::Curvature)?;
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
            sums = self.model.sum(&point, last, Weighing::Firth(&root))?.0;
        }
        for ((l1, l2), own) in self.penalty.iter().flat_map(|(_, strengths)| *strengths).zip(&point.coefficients) {
            objective += own.high.abs() * (l1.high + l2.high * own.high.abs() / 2.0);
        }
        let is_sound =
            objective.is_finite() && sums.gram().iter().chain(sums.gradient()).all(|sum| sum.high.is_finite());
        let (mut step, answer) = match if is_sound { self.shrink(&point, &sums)? } else { None } {
            Some(shrunk) => (shrunk.step, Vec::new()),
            None => {
                let root = self.root(&sums);
                (solve(&root, sums.gradient()), solve(&root, sums.cross()))
            }
        };
        let mut change = 0.0;
        if self.theta.is_some() {
            let slope = total(&sums, Total::ThetaScore) + DoubleDouble::dot(sums.cross(), &step).high;
            let curvature = total(&sums, Total::ThetaCurvature) - DoubleDouble::dot(sums.cross(), &answer).high;
            change = slope / curvature.max(slope.abs() / theta::STRIDE);
            DoubleDouble::add_multiple(&mut step, change.into(), &answer);
        }
        let (step, objective) =
            ((self.model.recentred(&step, &point.centre, -1.0), change), if is_sound { objective } else { f64::NAN });
        Ok(Iterate {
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
