//! The reference's sums at one point, in double-double and in the scaled units of its rows.

use libm::ldexp;

use super::family::ReferenceRow;
use crate::{
    base::error::Result,
    numeric::{
        estimators::glm::{
            FamilyLink,
            likelihood::saturated,
            pass::{PassSums, TOTALS, Total},
        },
        linalg::double_double::{DoubleDouble, Real},
        reference::{RowChunk, ScaledRows},
    },
};

/// Keeps a column whose rows have all underflowed from having no length.
const MIN_WEIGHT: f64 = 1e-280;

/// A model of some of the rows' columns.
#[derive(Clone, Copy)]
pub(super) struct ReferenceModel<'a> {
    pub rows: &'a ScaledRows<'a>,
    pub family_link: FamilyLink,
    pub columns: &'a [usize],
    /// The weights are divided by two to this power once more, which is even.
    pub shrinkage: i32,
}

/// Coefficients, and the centre that is subtracted from the columns before they are summed.
#[derive(Clone)]
pub(super) struct ReferencePoint {
    pub coefficients: Vec<DoubleDouble>,
    pub centre: Vec<f64>,
    /// 1 / θ.
    pub alpha: f64,
}

#[derive(Clone, Copy)]
pub(super) enum WorkingWeights<'a> {
    /// Least squares on a guess from each row's own target, given the mean of all.
    Guess(f64),
    Curvature,
    Information,
    /// With the information's inverse root.
    Firth(&'a [DoubleDouble]),
}

/// One chunk at a point.
pub(super) struct Evaluated {
    /// Centred, by column.
    pub cells: Vec<Vec<DoubleDouble>>,
    pub etas: Vec<DoubleDouble>,
    pub rows: Vec<ReferenceRow>,
    pub weights: Vec<f64>,
}

impl Evaluated {
    /// A combination of the first centred columns.
    pub fn combine(&self, factors: &[DoubleDouble]) -> Vec<DoubleDouble> {
        let mut sum = vec![DoubleDouble::default(); self.weights.len()];
        factors
            .iter()
            .zip(&self.cells)
            .for_each(|(&factor, cells)| DoubleDouble::add_multiple(&mut sum, factor, cells));
        sum
    }

    /// The columns times an upper triangle, and each row's sum of squares there.
    pub fn whiten(&self, root: &[DoubleDouble]) -> (Vec<Vec<DoubleDouble>>, Vec<DoubleDouble>) {
        let width = self.cells.len();
        let basis: Vec<_> = (0..width).map(|index| self.combine(&root[index * width..][..=index])).collect();
        let square =
            |row: usize| basis.iter().fold(DoubleDouble::default(), |sum, column| sum + column[row] * column[row]);
        let squares = (0..self.weights.len()).map(square).collect();
        (basis, squares)
    }
}

impl ReferenceModel<'_> {
    pub fn has_intercept(&self) -> bool {
        self.rows.batch.intercept && !self.columns.is_empty()
    }

    /// Sums over rows are in the input's units after they are multiplied by two to this power.
    pub fn power(&self) -> i32 {
        2 * self.rows.root_exponent + self.shrinkage
    }

    /// Turns coefficients of the rows' columns into those of the centred ones, or with a `sign` of -1 back.
    pub fn recentred(&self, coefficients: &[DoubleDouble], centre: &[f64], sign: f64) -> Vec<DoubleDouble> {
        let mut recentred = coefficients.to_vec();
        if self.has_intercept() {
            recentred[0] = recentred[0]
                + DoubleDouble::dot_of(recentred.iter().copied(), centre.iter().map(|&centre| (sign * centre).into()));
        }
        recentred
    }

    pub fn evaluate(&self, chunk: &RowChunk, point: &ReferencePoint) -> Evaluated {
        let column = |(&column, &centre): (&usize, &f64)| {
            (0..chunk.len()).map(|row| DoubleDouble::sum(chunk.value(row, column), -centre)).collect()
        };
        let weights = (0..chunk.len()).map(|row| ldexp(chunk.weights[row] * chunk.trials(row), -self.shrinkage));
        let cells = self.columns.iter().zip(&point.centre).map(column).collect();
        let mut evaluated = Evaluated { cells, etas: Vec::new(), rows: Vec::new(), weights: weights.collect() };
        evaluated.etas = evaluated.combine(&self.recentred(&point.coefficients, &point.centre, 1.0));
        evaluated.etas.iter_mut().zip(&chunk.offsets).for_each(|(eta, &offset)| *eta = *eta + offset.into());
        let row = |(row, &eta): (usize, &DoubleDouble)| {
            ReferenceRow::new(self.family_link, eta, self.rows.target(chunk, row), point.alpha)
        };
        evaluated.rows = evaluated.etas.iter().enumerate().map(row).collect();
        evaluated
    }

    /// The sums at a point, and max |δη| / (1 + |η|) of `last`, the step that led there.
    pub fn sum(
        &self,
        point: &ReferencePoint,
        last: &[DoubleDouble],
        working_weights: WorkingWeights<'_>,
    ) -> Result<(PassSums<DoubleDouble>, f64)> {
        let (width, last) = (self.columns.len(), self.recentred(last, &point.centre, 1.0));
        let of_chunk = |chunk: &RowChunk| {
            let (evaluated, mut sums) = (self.evaluate(chunk, point), PassSums::new(DoubleDouble::default(), width));
            let leverages =
                if let WorkingWeights::Firth(root) = working_weights { evaluated.whiten(root).1 } else { Vec::new() };
            let [mut scores, mut crosses, mut weights] =
                [(); 3].map(|()| Vec::<DoubleDouble>::with_capacity(chunk.len()));
            for (at, (row, &weight)) in evaluated.rows.iter().zip(&evaluated.weights).enumerate() {
                let target = self.rows.target(chunk, at);
                let (score, curvature) = match working_weights {
                    WorkingWeights::Guess(mean) => (self.guess(target, mean) - evaluated.etas[at].high, 1.0),
                    WorkingWeights::Curvature => (row.score, row.curvature),
                    WorkingWeights::Information => (row.score, row.information),
                    WorkingWeights::Firth(_) => {
                        let extra_trials = leverages[at].high * row.curvature;
                        (row.score + extra_trials * (0.5 - row.mean), row.curvature * (1.0 + extra_trials))
                    }
                };
                let [theta_score, theta_curvature, cross] =
                    if point.alpha > 0.0 { row.theta_derivatives(target, point.alpha) } else { [0.0; 3] };
                scores.push((weight * score).into());
                crosses.push((weight * cross).into());
                weights.push((weight * curvature).max(MIN_WEIGHT).into());

                let trials = [chunk.trials(at), ldexp(weight, self.power())];
                let totals: [f64; TOTALS] = [
                    row.loss,
                    0.0,
                    if row.score == 0.0 { 0.0 } else { row.score * (row.score / row.information) },
                    saturated(self.family_link, target, trials, point.alpha),
                    row.information,
                    theta_score,
                    theta_curvature,
                    (target - row.mean).powi(2) - target,
                    row.mean.powi(2),
                    if target == 0.0 { 1.0 } else { (target / row.mean - 1.0).powi(2) },
                    0.0,
                ];
                sums.values.iter_mut().zip(totals).for_each(|(sum, term)| *sum = add(*sum, (weight * term).into()));
            }
            let (_, rest) = sums.values.split_at_mut(TOTALS);
            for (index, cells) in evaluated.cells.iter().enumerate().take_while(|_| self.rows.may_proceed()) {
                (rest[index], rest[width + index]) =
                    (DoubleDouble::dot(cells, &scores), DoubleDouble::dot(cells, &crosses));
                let weighted: Vec<DoubleDouble> =
                    cells.iter().zip(&weights).map(|(&cell, &weight)| cell * weight).collect();
                for later in index..width {
                    rest[(2 + index) * width + later] = DoubleDouble::dot(&weighted, &evaluated.cells[later]);
                }
            }
            let moves = evaluated.combine(&last).into_iter().zip(&evaluated.etas);
            (
                sums,
                moves.map(|(change, &eta)| change.high.abs() / (1.0 + (eta - change).high.abs())).fold(0.0, f64::max),
            )
        };
        self.rows.reduce(of_chunk, |(mut sums, moved), (other, more)| {
            sums.values.iter_mut().zip(other.values).for_each(|(sum, other)| *sum = add(*sum, other));
            (sums, moved.max(more))
        })
    }

    /// A linear predictor that suits a target.
    fn guess(&self, target: f64, mean: f64) -> f64 {
        match self.family_link {
            FamilyLink::Gamma => target.ln(),
            family_link if family_link.is_binomial() => 2.0 * target - 1.0,
            _ => (target + if mean > 0.0 { mean.min(1.0) / 2.0 } else { 1.0 }).ln(),
        }
    }

    /// One of the totals in the input's units.
    pub fn total(&self, sums: &PassSums<DoubleDouble>, total: Total) -> f64 {
        ldexp(sums.total(total).high, self.power())
    }
}

/// A sum in which infinity stays itself.
fn add(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble {
    if (a.high + b.high).is_finite() { a + b } else { (a.high + b.high).into() }
}
