//! The plain fits between absorbed columns: one, or with instruments two stages.

use nalgebra::DMatrix;

use super::{absorb::Column, sample::Sample};
use crate::{
    base::{progress::Progress, vectors::dot},
    numeric::{
        batch::{Batch, Block, Columns, Part, Reader, Slices, TEXT_EPSILON},
        estimators::ols::{LeastSquares, MomentSolver},
        fits::{Dependences, Fits, Route, Status},
        linalg::{
            double_double::Real,
            tolerances::{RANK_MARGIN, ROUNDOFF},
        },
        moments::{Accumulator, Wanted},
        spec::{Depth, PLAIN},
    },
};

/// Absorbed columns, whose rounding is that of the larger ones which they are left of.
fn left<'a>(columns: &[&'a Column]) -> Columns<'a> {
    let epsilon = |own: &&Column| if own.length > 0.0 { own.rounding / own.length } else { TEXT_EPSILON };
    let values = columns.iter().map(|own| &own.values[..]).collect();
    Columns::new(Slices::new(values).rounded_to(columns.iter().map(epsilon).collect()))
}

/// A least-squares fit without an intercept.
#[derive(Default)]
pub(super) struct Linear {
    /// NaN for a collinear term.
    pub slopes: Vec<f64>,
    /// As many combinations of the terms as the fit's rank, which are orthonormal.
    pub basis: Vec<Vec<f64>>,
    /// The lengths of the residuals, zero for a perfect fit, and of the fitted values.
    pub residual: f64,
    pub explained: f64,
    pub condition: f64,
    pub is_reference: bool,
}

/// Adds `sign` times each column times its factor, where that is known.
pub(super) fn combine(mut sum: Vec<f64>, sign: f64, columns: &[&Column], factors: &[f64]) -> Vec<f64> {
    for (column, factor) in columns.iter().zip(factors).filter(|(_, factor)| !factor.is_nan()) {
        f64::add_multiple(&mut sum, sign * factor, &column.values);
    }
    sum
}

/// The sum of some figure of each column, times the size of its factor where that is known.
pub(super) fn reach(columns: &[&Column], factors: &[f64], figure: impl Fn(&Column) -> f64) -> f64 {
    columns.iter().zip(factors).filter(|own| !own.1.is_nan()).map(|(column, own)| own.abs() * figure(column)).sum()
}

/// Fits columns of one sample on each other.
pub(super) struct Regressor<'a> {
    pub sample: &'a Sample,
    pub gram: &'a mut Accumulator,
    pub progress: &'a Progress,
    pub reference: bool,
}

impl<'a> Regressor<'a> {
    fn batch<'b>(&self, terms: &[&'b Column], targets: &[&'b Column]) -> Result<Batch<'b>, Status>
    where
        'a: 'b,
    {
        let mut batch = Batch::new(left(terms), left(targets)).map_err(|_| Status::TooManyTerms)?;
        batch.weights = Some(&self.sample.weights).filter(|weights| !weights.is_empty()).map(Columns::from);
        Ok(batch.without_intercept().watched(self.progress))
    }

    fn fit(&mut self, terms: &[&Column], targets: &[&Column]) -> Result<Vec<Linear>, Status> {
        if terms.is_empty() {
            let alone = |target: &&Column| Linear { residual: target.length, condition: 1.0, ..Linear::default() };
            return Ok(targets.iter().map(alone).collect());
        }
        let (batch, mut spec, all) = (self.batch(terms, targets)?, PLAIN, Vec::from_iter(0..targets.len()));
        spec.depth = Depth::Covariance;
        let (mut fits, part) = (Fits::new(&batch, &spec), Part::new(0, &all));
        let mut output = fits.output(Block { groups: 0..1, targets: 0..all.len() });
        let solver = MomentSolver::new(&batch, &spec, &LeastSquares);
        if self.reference {
            solver.by_reference(part, &mut output);
        } else {
            let moments = self.gram.of(&mut Reader::new(&batch, 0..all.len()), part, Wanted::All);
            self.progress.proceed().map_err(|_| Status::NotConverged)?;
            solver.answer(part, moments, Route::Cpu, &mut output);
        }
        let linear = |fit: crate::numeric::fits::Fit<'_>| {
            let [residual, explained, condition, ..] = fit.record().figures;
            let basis = fit.covariance()?.root().take(fit.rank()?).map(<[_]>::to_vec).collect();
            let (slopes, is_reference) = (fit.estimates().to_vec(), fit.route() == Route::Reference);
            Some(Linear { slopes, basis, residual, explained, condition, is_reference })
        };
        // Only cancelling leaves one without estimates.
        fits.iter().map(linear).collect::<Option<_>>().ok_or(Status::NotConverged)
    }

    /// Corrects a fit on `design` once, so that the target less the `actual` terms is orthogonal to that design.
    fn refine(
        &self,
        linear: &mut Linear,
        design: &[&Column],
        actual: &[&Column],
        target: &Column,
    ) -> Result<(), Status> {
        self.progress.proceed().map_err(|_| Status::NotConverged)?;
        let residuals = combine(target.values.clone(), -1.0, actual, &linear.slopes);
        let gaps: Vec<f64> = design.iter().map(|column| self.sample.product(&column.values, &residuals)).collect();
        linear.basis.iter().for_each(|own| f64::add_multiple(&mut linear.slopes, dot(own, &gaps), own));
        Ok(())
    }

    /// What made some of the terms collinear, beside the effects.
    pub fn dependences(&mut self, terms: &[Column], slopes: &[f64]) -> Result<Dependences, Status> {
        let terms = Vec::from_iter(terms);
        let (batch, part) = (self.batch(&terms, &terms[..1])?, Part::ONLY);
        let moments = self.gram.of(&mut Reader::new(&batch, 0..1), part, Wanted::All);
        self.progress.proceed().map_err(|_| Status::NotConverged)?;
        Ok(Dependences::new(slopes, moments, |term| batch.terms.0.epsilon(term)))
    }
}

/// The design of the last stage.
pub(super) struct Stages<'a> {
    /// The batch's index of each term, the instrumented ones last.
    pub order: Vec<usize>,
    /// In that order.
    pub actual: Vec<&'a Column>,
    /// What the first stage explains of each instrumented term.
    explained: Vec<Column>,
    /// The instruments' degrees of freedom in the first stage, and its residual ones.
    first_stage_df: [usize; 2],
    /// Known after [`Self::solve`].
    pub first_stage_f: f64,
    condition: f64,
}

impl<'a> Stages<'a> {
    /// The effects have `spent` so many degrees of freedom.
    pub fn new(
        regressor: &mut Regressor<'_>,
        terms: &'a [Column],
        instrumented: &[usize],
        instruments: &[Column],
        spent: usize,
    ) -> Result<Self, Status> {
        let own = (0..terms.len()).filter(|term| !instrumented.contains(term));
        let order: Vec<usize> = own.chain(instrumented.iter().copied()).collect();
        let actual: Vec<&Column> = order.iter().map(|&term| &terms[term]).collect();
        let (given, wanted) = actual.split_at(terms.len() - instrumented.len());
        let (mut explained, mut first_stage_df, mut condition) = (Vec::new(), [0; 2], 1.0);
        if !wanted.is_empty() {
            let design: Vec<&Column> = given.iter().copied().chain(instruments).collect();
            let mut first = regressor.fit(&design, wanted)?;
            for (linear, term) in first.iter_mut().zip(wanted) {
                regressor.refine(linear, &design, &design, term)?;
                let values = match linear.residual {
                    0.0 => term.values.clone(),
                    _ => combine(vec![0.0; term.values.len()], 1.0, &design, &linear.slopes),
                };
                let rounding = term.rounding
                    + reach(&design, &linear.slopes, |own| own.rounding)
                    + ROUNDOFF * linear.condition * linear.residual;
                let length = regressor.sample.product(&values, &values).sqrt();
                let mut column = Column { values, length, rounding, ..Column::default() };
                column.vanishes();
                explained.push(column);
                condition = linear.condition.max(condition);
            }
            let tested = first[0].slopes[given.len()..].iter().filter(|slope| !slope.is_nan()).count();
            first_stage_df = [tested, regressor.sample.counts.rows - spent - first[0].basis.len()];
        }
        Ok(Self { order, actual, explained, first_stage_df, first_stage_f: f64::NAN, condition })
    }

    /// The terms that the targets are fitted on.
    pub fn design(&self) -> Vec<&Column> {
        self.actual[..self.actual.len() - self.explained.len()].iter().copied().chain(&self.explained).collect()
    }

    /// A fit's slopes in the batch's order.
    pub fn slopes(&self, linear: &Linear) -> Vec<f64> {
        let mut slopes = vec![0.0; self.order.len()];
        self.order.iter().zip(&linear.slopes).for_each(|(&term, &slope)| slopes[term] = slope);
        slopes
    }

    /// The fit of each target, whose residuals are from the actual terms.
    pub fn solve(&mut self, regressor: &mut Regressor<'_>, targets: &[Column]) -> Result<Vec<Linear>, Status> {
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
        for (linear, target) in all.iter_mut().zip(targets) {
            regressor.refine(linear, &design, &self.actual, target)?;
            let residuals = combine(target.values.clone(), -1.0, &self.actual, &linear.slopes);
            let length = regressor.sample.product(&residuals, &residuals).sqrt();
            let rounding = target.rounding + reach(&self.actual, &linear.slopes, |own| own.rounding);
            linear.residual = if length <= RANK_MARGIN * rounding { 0.0 } else { length };
            linear.condition = linear.condition.max(weakest);
        }
        self.first_stage_f = self.cragg_donald(regressor.sample, &all[0]);
        Ok(all)
    }

    /// Cragg and Donald's (1993) statistic: the least F of the instruments in any combination of the instrumented terms.
    ///
    /// The `second_stage`'s last basis vectors are the combinations whose explained parts are orthonormal, beside the
    /// exogenous terms. So the least ratio of explained to residual squares is one over the largest eigenvalue of the
    /// Gram matrix of their first-stage residuals.
    fn cragg_donald(&self, sample: &Sample, second_stage: &Linear) -> f64 {
        let exogenous = self.actual.len() - self.explained.len();
        let (actual, explained) = (&self.actual[exogenous..], Vec::from_iter(&self.explained));
        let combinations = second_stage.basis.iter().map(|vector| &vector[exogenous..]);
        let residuals: Vec<Vec<f64>> = combinations
            .filter(|factors| factors.iter().any(|factor| *factor != 0.0))
            .map(|factors| {
                combine(combine(vec![0.0; sample.counts.rows], 1.0, actual, factors), -1.0, &explained, factors)
            })
            .collect();
        let gram =
            DMatrix::from_fn(residuals.len(), residuals.len(), |i, j| sample.product(&residuals[i], &residuals[j]));
        let [tested, df] = self.first_stage_df.map(|df| df as f64);
        if gram.is_empty() || !gram.sum().is_finite() {
            f64::NAN
        } else {
            df / tested / gram.symmetric_eigenvalues().max()
        }
    }
}
