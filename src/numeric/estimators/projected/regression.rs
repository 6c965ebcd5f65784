//! Least squares between absorbed columns, perhaps with a penalty, by the solver of plain fits.

use std::sync::Arc;

use crate::{
    base::vectors::{dot, length},
    numeric::{
        batch::{Batch, Block, Columns, Part, Reader, Sample, Slices, TEXT_EPSILON},
        estimators::ols::{LeastSquares, MomentEstimator, MomentSolver},
        fits::{Dependences, Fit, Fits, Route, Status},
        linalg::{double_double::Real, tolerances::RANK_MARGIN},
        moments::{Accumulator, CrossProducts},
        projection::{AbsorbedColumn, Projection},
        spec::{Depth, PLAIN, Penalty, Spec},
    },
};

/// Absorbed columns keep the absolute rounding of the input, so their relative rounding is larger.
fn as_columns<'a>(columns: &[&'a AbsorbedColumn]) -> Columns<'a> {
    let epsilon = |own: &&AbsorbedColumn| if own.length > 0.0 { own.rounding / own.length } else { TEXT_EPSILON };
    let values = columns.iter().map(|own| &own.values[..]).collect();
    Columns::new(Slices::new(values).rounded_to(columns.iter().map(epsilon).collect()))
}

/// A least-squares fit without an intercept.
#[derive(Default)]
pub(super) struct Regression {
    /// NaN for a collinear term.
    pub slopes: Vec<f64>,
    /// As many combinations of the terms as the fit's rank, which are orthonormal.
    pub basis: Vec<Vec<f64>>,
    /// The lengths of the residuals, zero for a perfect fit, and of the fitted values.
    pub residual: f64,
    pub explained: f64,
    pub condition: f64,
    pub is_reference: bool,
    /// What the solver of a penalised fit found amiss.
    pub status: Option<Status>,
}

/// Adds `sign` times each column times its factor, where that is known.
pub(super) fn combine(mut sum: Vec<f64>, sign: f64, columns: &[&AbsorbedColumn], factors: &[f64]) -> Vec<f64> {
    for (column, factor) in columns.iter().zip(factors).filter(|(_, factor)| !factor.is_nan()) {
        f64::add_multiple(&mut sum, sign * factor, &column.values);
    }
    sum
}

/// Σ |factor|·figure(column), which bounds that figure of their combination. Factors that are NaN count as zero.
pub(super) fn propagated(columns: &[&AbsorbedColumn], factors: &[f64], figure: impl Fn(&AbsorbedColumn) -> f64) -> f64 {
    columns.iter().zip(factors).filter(|own| !own.1.is_nan()).map(|(column, own)| own.abs() * figure(column)).sum()
}

/// Fits columns of one sample on each other.
pub(super) struct Regressor<'a> {
    pub projection: &'a Projection<'a>,
    pub accumulator: &'a mut Accumulator,
    pub penalty: Option<&'a ScaledPenalty>,
}

impl<'a> Regressor<'a> {
    fn batch<'b>(&self, terms: &[&'b AbsorbedColumn], targets: &[&'b AbsorbedColumn]) -> Result<Batch<'b>, Status>
    where
        'a: 'b,
    {
        let mut batch = Batch::new(as_columns(terms), as_columns(targets)).map_err(|_| Status::TooManyTerms)?;
        batch.weights = Some(&self.projection.weights.values).filter(|weights| !weights.is_empty()).map(Columns::from);
        batch.bounds = self.penalty.map(|penalty| Arc::clone(&penalty.bounds)).unwrap_or_default();
        Ok(batch.without_intercept().watched(self.projection.progress))
    }

    /// The fit of each target. An error means that the batch was cancelled, or that a penalised search did not end.
    pub fn fit(&mut self, terms: &[&AbsorbedColumn], targets: &[&AbsorbedColumn]) -> Result<Vec<Regression>, Status> {
        if terms.is_empty() {
            let alone = |target: &&AbsorbedColumn| Regression {
                residual: target.length,
                condition: 1.0,
                ..Regression::default()
            };
            return Ok(targets.iter().map(alone).collect());
        }
        let Some(ScaledPenalty { penalty, scales, .. }) = self.penalty else {
            let mut spec = PLAIN;
            spec.depth = Depth::Covariance;
            return self.solve(terms, targets, spec, &LeastSquares);
        };
        // A penalty depends on the units, so the columns go back to those in which it is stated.
        let restated = |column: &AbsorbedColumn, scale: f64| column.times(column.unit / scale);
        let stated_terms = Vec::from_iter(terms.iter().zip(scales).map(|(term, &scale)| restated(term, scale)));
        let stated_targets = Vec::from_iter(targets.iter().map(|target| restated(target, 1.0)));
        let [l1, l2] = [penalty.l1, penalty.l2].map(|strength| strength / self.projection.weights.root_unit.powi(2));
        let penalty = Penalty { l1, l2, ..*penalty };
        let spec = Spec::penalised(penalty).map_err(|_| Status::NotConverged)?;
        let mut regressions =
            self.solve(&Vec::from_iter(&stated_terms), &Vec::from_iter(&stated_targets), spec, &penalty)?;
        for (regression, target) in regressions.iter_mut().zip(targets) {
            for ((slope, term), scale) in regression.slopes.iter_mut().zip(terms).zip(scales) {
                *slope *= term.unit / scale / target.unit;
            }
            regression.residual /= target.unit;
            regression.explained /= target.unit;
        }
        Ok(regressions)
    }

    fn solve(
        &mut self,
        terms: &[&AbsorbedColumn],
        targets: &[&AbsorbedColumn],
        spec: Spec,
        estimator: &dyn MomentEstimator,
    ) -> Result<Vec<Regression>, Status> {
        let (batch, all) = (self.batch(terms, targets)?, Vec::from_iter(0..targets.len()));
        let (mut fits, part) = (Fits::new(&batch, &spec), Part::new(0, &all));
        let mut output = fits.output(Block { groups: 0..1, targets: 0..all.len() });
        let solver = MomentSolver::new(&batch, &spec, estimator);
        if self.projection.is_reference {
            solver.by_reference(part, &mut output);
        } else {
            let moments = self.accumulator.of(&mut Reader::new(&batch, 0..all.len()), part, CrossProducts::All);
            self.projection.progress.proceed().map_err(|_| Status::NotConverged)?;
            solver.fit_part(part, moments, Route::Cpu, &mut output);
        }
        let regression = |fit: Fit<'_>| {
            let ([residual, explained, condition, ..], rank) = (fit.record().figures, fit.rank()?);
            let basis = fit
                .covariance()
                .iter()
                .flat_map(|covariance| covariance.root().take(rank))
                .map(<[_]>::to_vec)
                .collect();
            let (slopes, is_reference) = (fit.estimates().to_vec(), fit.route() == Route::Reference);
            let status = Some(fit.status()).filter(|status| {
                self.penalty.is_some() && matches!(status, Status::IllConditioned | Status::PerfectFit)
            });
            Some(Regression { slopes, basis, residual, explained, condition, is_reference, status })
        };
        fits.iter().map(regression).collect::<Option<_>>().ok_or(Status::NotConverged)
    }

    /// Corrects a fit on `design` once, so that the target less the `actual` terms is orthogonal to that design.
    pub fn refine(
        &self,
        regression: &mut Regression,
        design: &[&AbsorbedColumn],
        actual: &[&AbsorbedColumn],
        target: &AbsorbedColumn,
    ) -> Result<(), Status> {
        self.projection.progress.proceed().map_err(|_| Status::NotConverged)?;
        let residuals = combine(target.values.clone(), -1.0, actual, &regression.slopes);
        let gaps: Vec<f64> =
            design.iter().map(|column| self.projection.weights.product(&column.values, &residuals)).collect();
        regression.basis.iter().for_each(|own| f64::add_multiple(&mut regression.slopes, dot(own, &gaps), own));
        Ok(())
    }

    /// What made some of the terms collinear, beside the effects.
    pub fn dependences(&mut self, terms: &[AbsorbedColumn], slopes: &[f64]) -> Result<Dependences, Status> {
        let terms = Vec::from_iter(terms);
        let (batch, part) = (self.batch(&terms, &terms[..1])?, Part::ONLY);
        let moments = self.accumulator.of(&mut Reader::new(&batch, 0..1), part, CrossProducts::All);
        self.projection.progress.proceed().map_err(|_| Status::NotConverged)?;
        Ok(Dependences::new(slopes, moments, |term| batch.terms.0.epsilon(term)))
    }
}

/// A penalty in a form that does not depend on the weights of the fit that it is applied to.
pub(crate) struct ScaledPenalty {
    /// It is neither multiplied by the sum of the weights, nor standardised.
    pub penalty: Penalty,
    /// It applies to each slope times this: 1, or the term's standard deviation before any effect is absorbed.
    scales: Vec<f64>,
    /// The batch's bounds, on each slope times its scale.
    bounds: Arc<[[f64; 2]]>,
}

impl ScaledPenalty {
    pub fn new(penalty: Penalty, sample: &Sample, batch: &Batch<'_>) -> Self {
        let epsilons = &batch.terms.epsilons();
        let weights = sample.prior_weights();
        let total: f64 = weights.iter().sum();
        let scale = |(values, epsilon): (&Vec<f64>, &f64)| {
            let mean = values[0]
                + values.iter().zip(&weights).map(|(value, weight)| weight / total * (value - values[0])).sum::<f64>();
            let deviations =
                values.iter().zip(&weights).map(|(value, weight)| (weight / total).sqrt() * (value - mean));
            Some(length(&Vec::from_iter(deviations)))
                .filter(|deviation| *deviation > RANK_MARGIN * epsilon * mean.abs())
                .unwrap_or(1.0)
        };
        let scales: Vec<f64> = if penalty.standardize {
            sample.terms.iter().zip(epsilons).map(scale).collect()
        } else {
            vec![1.0; epsilons.len()]
        };
        let (l1, l2) = penalty.strengths(total, None);
        let bounds = batch.bounds.iter().zip(&scales).map(|(bounds, scale)| bounds.map(|own| own * scale)).collect();
        Self { penalty: Penalty { l1, l2, per_weight: false, standardize: false, ..penalty }, scales, bounds }
    }

    /// What it adds to half the deviance.
    pub fn value(&self, slopes: &[f64]) -> f64 {
        let sizes =
            slopes.iter().zip(&self.scales).map(|(slope, scale)| (slope * scale).abs()).filter(|size| !size.is_nan());
        sizes.map(|size| size * (self.penalty.l1 + self.penalty.l2 * size / 2.0)).sum()
    }
}
