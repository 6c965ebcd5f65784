//! Two-stage least squares (2SLS) between absorbed columns. Without instruments, only the second stage is left.

use nalgebra::DMatrix;

use super::regression::{Regression, Regressor, combine, propagated};
use crate::numeric::{
    fits::Status,
    linalg::tolerances::{RANK_MARGIN, ROUNDOFF},
    projection::{AbsorbedColumn, Projection},
};

/// The design of the last stage.
pub(super) struct TwoStages<'a> {
    /// The batch's index of each term, the instrumented ones last.
    pub order: Vec<usize>,
    /// In that order.
    pub actual: Vec<&'a AbsorbedColumn>,
    /// What the first stage explains of each instrumented term.
    explained: Vec<AbsorbedColumn>,
    /// The instruments' degrees of freedom in the first stage, and its residual ones.
    first_stage_df: [usize; 2],
    /// Known after [`Self::solve`].
    pub first_stage_f: f64,
    condition: f64,
}

impl<'a> TwoStages<'a> {
    /// Fits the first stage. The effects have `absorbed` so many degrees of freedom.
    pub fn new(
        regressor: &mut Regressor<'_>,
        terms: &'a [AbsorbedColumn],
        instrumented: &[usize],
        instruments: &[AbsorbedColumn],
        absorbed: usize,
    ) -> Result<Self, Status> {
        let own = (0..terms.len()).filter(|term| !instrumented.contains(term));
        let order: Vec<usize> = own.chain(instrumented.iter().copied()).collect();
        let actual: Vec<&AbsorbedColumn> = order.iter().map(|&term| &terms[term]).collect();
        let (given, wanted) = actual.split_at(terms.len() - instrumented.len());
        let (mut explained, mut first_stage_df, mut condition) = (Vec::new(), [0; 2], 1.0);
        if !wanted.is_empty() {
            let design: Vec<&AbsorbedColumn> = given.iter().copied().chain(instruments).collect();
            let mut first = regressor.fit(&design, wanted)?;
            for (regression, term) in first.iter_mut().zip(wanted) {
                regressor.refine(regression, &design, &design, term)?;
                let values = match regression.residual {
                    0.0 => term.values.clone(),
                    _ => combine(vec![0.0; term.values.len()], 1.0, &design, &regression.slopes),
                };
                let rounding = term.rounding
                    + propagated(&design, &regression.slopes, |own| own.rounding)
                    + ROUNDOFF * regression.condition * regression.residual;
                let length = regressor.projection.weights.length(&values);
                let mut column = AbsorbedColumn::derived(values, length, rounding);
                column.vanishes();
                explained.push(column);
                condition = regression.condition.max(condition);
            }
            let tested = first[0].slopes[given.len()..].iter().filter(|slope| !slope.is_nan()).count();
            first_stage_df = [tested, regressor.projection.weights.rows - absorbed - first[0].basis.len()];
        }
        Ok(Self { order, actual, explained, first_stage_df, first_stage_f: f64::NAN, condition })
    }

    /// The second stage's terms: the exogenous ones, then the first stage's fitted values.
    pub fn design(&self) -> Vec<&AbsorbedColumn> {
        self.actual[..self.actual.len() - self.explained.len()].iter().copied().chain(&self.explained).collect()
    }

    /// A fit's slopes in the batch's order.
    pub fn slopes(&self, regression: &Regression) -> Vec<f64> {
        let mut slopes = vec![0.0; self.order.len()];
        self.order.iter().zip(&regression.slopes).for_each(|(&term, &slope)| slopes[term] = slope);
        slopes
    }

    /// The fit of each target, whose residuals are from the actual terms.
    pub fn solve(
        &mut self,
        regressor: &mut Regressor<'_>,
        targets: &[AbsorbedColumn],
    ) -> Result<Vec<Regression>, Status> {
        let (design, targets) = (self.design(), Vec::from_iter(targets));
        let mut all = regressor.fit(&design, &targets)?;
        if self.explained.is_empty() {
            return Ok(all);
        }
        // A term that is collinear as it stands is no fault of the instruments.
        let rank = all[0].basis.len();
        if rank < design.len() && regressor.fit(&self.actual, &targets[..1])?[0].basis.len() > rank {
            return Err(Status::NotIdentified);
        }
        // The less of a term its instruments explain, the more their rounding counts.
        let inflation = |term: usize| all[0].basis.iter().map(|own| own[term].powi(2)).sum::<f64>().sqrt();
        let weakest =
            (0..design.len()).map(|term| self.actual[term].length * inflation(term)).fold(self.condition, f64::max);
        for (regression, target) in all.iter_mut().zip(targets) {
            regressor.refine(regression, &design, &self.actual, target)?;
            let residuals = combine(target.values.clone(), -1.0, &self.actual, &regression.slopes);
            let length = regressor.projection.weights.length(&residuals);
            let rounding = target.rounding + propagated(&self.actual, &regression.slopes, |own| own.rounding);
            regression.residual = if length <= RANK_MARGIN * rounding { 0.0 } else { length };
            regression.condition = regression.condition.max(weakest);
        }
        self.first_stage_f = self.cragg_donald(regressor.projection, &all[0]);
        Ok(all)
    }

    /// Cragg and Donald's (1993) statistic: the least F of the instruments in any combination of the instrumented terms.
    ///
    /// The `second_stage`'s last basis vectors are the combinations whose explained parts are orthonormal, beside the
    /// exogenous terms. So the least ratio of explained to residual squares is one over the largest eigenvalue of the
    /// Gram matrix of their first-stage residuals.
    fn cragg_donald(&self, projection: &Projection<'_>, second_stage: &Regression) -> f64 {
        let exogenous = self.actual.len() - self.explained.len();
        let (actual, explained) = (&self.actual[exogenous..], Vec::from_iter(&self.explained));
        let combinations = second_stage.basis.iter().map(|vector| &vector[exogenous..]);
        let residuals: Vec<Vec<f64>> = combinations
            .filter(|factors| factors.iter().any(|factor| *factor != 0.0))
            .map(|factors| {
                combine(combine(vec![0.0; projection.weights.rows], 1.0, actual, factors), -1.0, &explained, factors)
            })
            .collect();
        let gram = DMatrix::from_fn(residuals.len(), residuals.len(), |i, j| {
            projection.weights.product(&residuals[i], &residuals[j])
        });
        let [tested, df] = self.first_stage_df.map(|df| df as f64);
        if df == 0.0 || gram.is_empty() || !gram.sum().is_finite() {
            f64::NAN
        } else {
            df / tested / gram.symmetric_eigenvalues().max()
        }
    }
}
