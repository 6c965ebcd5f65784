//! From a fit between absorbed columns to that of the whole model, in the input's units.

use std::f64::consts::TAU;

use nalgebra::DMatrix;

use super::{
    essential::Search,
    irls::WorkingProblem,
    regression::{Regression, propagated},
    sandwich::{AbsorbedSandwich, TargetFit},
    two_stages::TwoStages,
};
use crate::{
    base::vectors::dot,
    numeric::{
        fits::{Outcome, Route, Slot, Status},
        inference::sandwich::{ResidualSize, Scheme, ScoreError},
        linalg::{
            double_double::DoubleDouble,
            tolerances::{PROMISED_ERROR, RANK_MARGIN, ROUNDOFF, SCORE_ROUNDING},
        },
        moments::Counts,
        projection::{AbsorbedColumn, Projection},
    },
};

/// What the absorbed columns do not show of a model.
#[derive(Clone, Copy)]
pub(super) struct WholeModel<'a> {
    /// Whether the only effect is an intercept, which is listed.
    pub intercept: bool,
    pub is_penalised: bool,
    /// The rank of the effects' dummies, with any intercept.
    pub absorbed: usize,
    /// The sum of the weights' logarithms.
    pub log_weight: f64,
    /// If the columns are those of the last step of IRLS.
    pub working: Option<&'a WorkingProblem>,
}

/// Writes the fits of one part.
pub(super) struct ResultWriter<'a> {
    projection: &'a Projection<'a>,
    stages: &'a TwoStages<'a>,
    model: WholeModel<'a>,
    /// The place of the first slope among the coefficients.
    first: usize,
    sandwich: Option<AbsorbedSandwich<'a>>,
}

impl<'a> ResultWriter<'a> {
    pub fn new(
        projection: &'a Projection<'a>,
        stages: &'a TwoStages<'a>,
        model: WholeModel<'a>,
        scheme: Option<&'a Scheme>,
        searches: Vec<Search<'a>>,
    ) -> Self {
        let first = usize::from(model.intercept);
        let sandwich = scheme
            .map(|scheme| AbsorbedSandwich::new(scheme, projection, stages, [first, model.absorbed - first], searches));
        Self { projection, stages, model, first, sandwich }
    }

    /// `slopes` are the fit's, in the batch's order.
    pub fn write(
        &mut self,
        regression: &Regression,
        slopes: &[f64],
        target: &AbsorbedColumn,
        mut slot: Slot<'_>,
    ) -> Result<(), Status> {
        let (&Self { projection, stages, model, first, .. }, weights) = (&*self, &self.projection.weights);
        let (inverse_root, unit) = (self.inverse_root(regression), target.unit * weights.root_unit);
        let df = weights.rows as f64 - (regression.basis.len() + model.absorbed) as f64;
        let residual = if df > 0.0 || model.is_penalised { regression.residual } else { 0.0 };
        let sigma = match model.working {
            _ if model.is_penalised => f64::NAN,
            Some(working) if residual > 0.0 || working.has_fixed_scale || working.scale.is_nan() => {
                working.scale / unit
            }
            _ => residual / df.sqrt(),
        };

        // The linear predictor is held about the columns' shifts. An intercept is its value where all terms are zero.
        let (mut units, mut influence) = (vec![1.0; inverse_root.nrows()], inverse_root.transpose());
        let (mut at_centre, mut at_zero) =
            (target.effects[..first].iter().sum::<f64>(), DoubleDouble::from(target.shift));
        for (&term, column) in stages.order.iter().zip(&stages.actual) {
            units[first + term] = column.unit;
            slot.predictor.get_mut(2 + term).into_iter().for_each(|centre| *centre = column.shift * column.unit);
            if model.intercept && !slopes[term].is_nan() {
                at_centre -= slopes[term] * column.effects[0];
                at_zero = at_zero - DoubleDouble::from(slopes[term]) * column.shift.into();
                influence.column_mut(0).axpy(-column.shift, &inverse_root.row(1 + term).transpose(), 1.0);
            }
        }
        slot.predictor.iter_mut().zip([target.shift, at_centre]).for_each(|(out, part)| *out = part * target.unit);
        if let Some(columns) = (!units.is_empty()).then(|| slot.root(sigma * unit)).flatten() {
            for (out, column) in columns.zip(inverse_root.column_iter()) {
                out.iter_mut()
                    .zip(&column)
                    .zip(&units)
                    .for_each(|((out, entry), unit)| *out = entry / unit / weights.root_unit);
            }
        }

        let mut outcome = self.outcome(regression, slopes, residual, unit);
        let unit_errors: Vec<f64> = influence.column_iter().map(|column| column.norm()).collect();
        let estimates = [(at_zero + at_centre.into()).high].into_iter().take(first).chain(slopes.iter().copied());
        for (at, estimate) in estimates.enumerate() {
            let unscale = |value: f64| if estimate.is_nan() { f64::NAN } else { value * target.unit / units[at] + 0.0 };
            (slot.estimates[at], slot.std_errors[at]) = (unscale(estimate), unscale(sigma * unit_errors[at]));
            slot.sensitivities.get_mut(at).into_iter().for_each(|out| *out = unscale(target.total * unit_errors[at]));
        }

        // The residuals' length has the relative error u·size/residual + (error/residual)²: what is left of the effects in
        // the columns is orthogonal to the residuals. It is not orthogonal to their squares, so it counts whole in a sandwich.
        let total = |figure: fn(&AbsorbedColumn) -> f64| {
            figure(target) + propagated(&stages.actual, &regression.slopes, figure)
        };
        let absorbing_error = total(|column| column.error) / residual;
        let mut residual_error = ROUNDOFF * total(|column| column.length) / residual + absorbing_error.powi(2);
        let mut is_accurate = true;
        if let Some(sandwich) =
            self.sandwich.as_mut().filter(|_| residual > 0.0 && sigma > 0.0 && !influence.is_empty())
        {
            residual_error += absorbing_error;
            let typical = residual / df.sqrt();
            let negligible = 1e-7 * typical + 100.0 * residual_error * residual;
            let estimated = Vec::from_iter((0..influence.ncols()).filter(|&at| !slot.estimates[at].is_nan()));
            let bread = model.working.and_then(|working| working.bread.as_deref());
            let fit = TargetFit { regression, target };
            let mut variances = sandwich.variances(fit, influence.select_columns(&estimated), negligible, bread)?;
            let last_route =
                Some(ResidualSize { sigma: typical, input_rounding: RANK_MARGIN * total(|column| column.rounding) });
            let bound =
                ScoreError { fitted: (SCORE_ROUNDING + residual_error) * typical, bread: SCORE_ROUNDING, last_route };
            is_accurate = slot.write_sandwich(variances.as_mut(), sandwich.scheme, bound, sigma);
            if let Some(variances) = variances.filter(|_| model.working.is_none()) {
                let again = |influence| sandwich.variances(fit, influence, negligible, None).ok().flatten();
                outcome.wald = variances.wald(&coordinates(projection, self.stages, fit), again);
            }
        }
        is_accurate &= residual == 0.0 || outcome.has_fixed_scale || residual_error <= PROMISED_ERROR;
        outcome.known_status = outcome.known_status.or((!is_accurate).then_some(Status::IllConditioned));

        if let Some(caution) = model.working.and_then(|working| working.caution).filter(|_| self.sandwich.is_none()) {
            *slot.caution = caution;
        }
        let figures = self.figures(target, residual, df);
        slot.figures.copy_from_slice(model.working.map_or(&figures[..], |working| &working.figures));
        let route = if regression.is_reference || projection.is_reference { Route::Reference } else { Route::Cpu };
        slot.finish(outcome, route, self.sandwich.as_ref().map(|sandwich| sandwich.scheme));
        Ok(())
    }

    /// A row for each coefficient, with the value at the centre in the intercept's place, and a column for each vector
    /// of the basis.
    fn inverse_root(&self, regression: &Regression) -> DMatrix<f64> {
        let (TwoStages { order, actual, .. }, first) = (self.stages, self.first);
        let mut root = DMatrix::zeros(first + order.len(), first + regression.basis.len());
        for (vector, column) in regression.basis.iter().zip(first..) {
            order.iter().zip(vector).for_each(|(term, &entry)| root[(first + term, column)] = entry);
            if self.model.intercept {
                root[(0, column)] =
                    -actual.iter().zip(vector).map(|(term, entry)| term.effects[0] * entry).sum::<f64>();
            }
        }
        if self.model.intercept {
            root[(0, 0)] = self.projection.weights.total.sqrt().recip();
        }
        root
    }

    /// `unit` takes a weighted length to the input's units.
    fn outcome(&self, regression: &Regression, slopes: &[f64], residual: f64, unit: f64) -> Outcome {
        let WholeModel { is_penalised, absorbed, log_weight, working, .. } = self.model;
        let counts = Counts { rows: self.projection.weights.rows, log_weight, ..Counts::default() };
        let rank =
            if is_penalised { slopes.iter().filter(|slope| slope.abs() > 0.0).count() } else { regression.basis.len() };
        let has_fixed_scale = working.is_some_and(|working| working.has_fixed_scale) && self.sandwich.is_none();
        let [residual, explained] = match working {
            None => [residual * unit, regression.explained * unit],
            // A working response's sums of squares are not the model's, but that they are zero shows a perfect fit.
            Some(working) if residual == 0.0 && !has_fixed_scale && !working.scale.is_nan() => [0.0, f64::NAN],
            Some(_) => [f64::NAN; 2],
        };
        Outcome {
            absorbed: absorbed - self.first,
            constrained: is_penalised,
            has_left_out: slopes.iter().any(|slope| slope.is_nan()),
            has_fixed_scale,
            known_status: working.and_then(|working| working.status).or(regression.status),
            ..Outcome::new(counts, self.first + rank, residual, explained, regression.condition)
        }
    }

    /// Those that [`FIGURES`](super::FIGURES) names. A penalised fit has no degrees of freedom, and so lacks some.
    fn figures(&self, target: &AbsorbedColumn, residual: f64, df: f64) -> [f64; 6] {
        let Projection { weights, effects, .. } = self.projection;
        let (rows, df) = (weights.rows as f64, if self.model.is_penalised { f64::NAN } else { df });
        let unexplained = (residual / target.total).powi(2);
        let adjusted = unexplained * (rows - f64::from(!effects.is_empty())) / df;
        let log_residual =
            if residual > 0.0 { residual.ln() + target.unit.ln() + weights.root_unit.ln() } else { f64::NAN };
        let deviance = rows * (2.0 * log_residual + 1.0 + (TAU / rows).ln()) - self.model.log_weight;
        let [aic, bic] = [2.0, rows.ln()].map(|price| deviance + price * (rows - df + 1.0));
        let within = if self.model.absorbed > self.first { 1.0 - (residual / target.length).powi(2) } else { f64::NAN };
        [1.0 - unexplained, 1.0 - adjusted, aic, bic, within, self.stages.first_stage_f]
    }
}

/// The target's coordinates in the basis of the slopes.
fn coordinates(projection: &Projection<'_>, stages: &TwoStages<'_>, fit: TargetFit<'_>) -> Vec<f64> {
    let product = |term: &AbsorbedColumn| projection.weights.product(&term.values, &fit.target.values);
    let products: Vec<f64> = stages.design().into_iter().map(product).collect();
    fit.regression.basis.iter().map(|vector| dot(vector, &products)).collect()
}
