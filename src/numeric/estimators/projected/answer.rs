//! From a fit between absorbed columns to that of the whole model, in the input's units.

use std::f64::consts::TAU;

use nalgebra::DMatrix;

use super::{
    absorb::Column,
    essential::Search,
    levels,
    sample::Sample,
    stages::{Linear, Stages, reach},
};
use crate::{
    base::{
        progress::Progress,
        vectors::{add_multiple, dot, vectorised},
    },
    numeric::{
        batch::segments,
        fits::{Outcome, Route, Slot, Status},
        inference::sandwich::{Sandwich, Scheme, Scores, Sink, Variances, essential::Essential, rounding_of_scores},
        linalg::{
            double_double::DoubleDouble,
            tolerances::{RANK_MARGIN, ROUNDOFF, SCORE_ROUNDING},
        },
    },
};

/// What the fits of a part share.
pub(super) struct Answer<'a> {
    sample: &'a Sample,
    stages: &'a Stages<'a>,
    /// 1 if the only effect is an intercept, which is listed.
    first: usize,
    /// The degrees of freedom that the unlisted effects cost, and those among them that robust errors count.
    absorbed: usize,
    counted: usize,
    scheme: Option<&'a Scheme>,
    progress: &'a Progress,
    searches: Vec<Search<'a>>,
    /// What the searches found, and the basis in which they did. Targets mostly share theirs.
    essential: Option<(Vec<Vec<f64>>, Essential)>,
}

impl<'a> Answer<'a> {
    pub fn new(
        sample: &'a Sample,
        stages: &'a Stages<'a>,
        intercept: bool,
        spent: usize,
        scheme: Option<&'a Scheme>,
        searches: Vec<Search<'a>>,
        progress: &'a Progress,
    ) -> Self {
        let first = usize::from(intercept);
        let (absorbed, mut counted) = (spent - first, spent - first);
        if let (Some(Scheme::Clustered(clusterings)), 1..) = (scheme, absorbed) {
            let is_apart =
                |effect: &&levels::Effect| !clusterings.iter().take(2).any(|own| effect.is_nested_in(&own.of_row));
            counted = super::rank::rank(sample.effects.iter().filter(is_apart)).clamp(1, absorbed);
        }
        Self { sample, stages, first, absorbed, counted, scheme, progress, searches, essential: None }
    }

    /// A row for each coefficient, with the level in the intercept's place, and a column for each vector of the basis.
    fn root(&self, linear: &Linear) -> DMatrix<f64> {
        let (Stages { order, actual, .. }, first) = (self.stages, self.first);
        let mut root = DMatrix::zeros(first + order.len(), first + linear.basis.len());
        for (own, column) in linear.basis.iter().zip(first..) {
            order.iter().zip(own).for_each(|(term, &entry)| root[(first + term, column)] = entry);
            if first == 1 {
                root[(0, column)] = -actual.iter().zip(own).map(|(term, entry)| term.effects[0] * entry).sum::<f64>();
            }
        }
        if first == 1 {
            root[(0, 0)] = self.sample.counts.weight.sqrt().recip();
        }
        root
    }

    /// `slopes` are the fit's, in the batch's order.
    pub fn write(
        &mut self,
        linear: &Linear,
        slopes: &[f64],
        target: &Column,
        mut slot: Slot<'_>,
    ) -> Result<(), Status> {
        let (&Self { sample, stages, first, .. }, root) = (&*self, self.root(linear));
        let (rank, unit) = (root.ncols(), target.unit * sample.root_unit);
        let df = (sample.counts.rows - rank - self.absorbed) as f64;
        let residual = if df > 0.0 { linear.residual } else { 0.0 };
        let (sigma, mut units, mut influence) = (residual / df.sqrt(), vec![1.0; root.nrows()], root.transpose());

        // The line passes through the shifts, but for the effects. An intercept's is added here.
        let (mut level, mut origin) = (target.effects[..first].iter().sum::<f64>(), DoubleDouble::from(target.shift));
        for (&term, column) in stages.order.iter().zip(&stages.actual) {
            units[first + term] = column.unit;
            slot.line.get_mut(2 + term).into_iter().for_each(|centre| *centre = column.shift * column.unit);
            if first == 1 && !slopes[term].is_nan() {
                level -= slopes[term] * column.effects[0];
                origin = origin - DoubleDouble::from(slopes[term]) * column.shift.into();
                (0..rank).for_each(|row| influence[(row, 0)] -= column.shift * root[(1 + term, row)]);
            }
        }
        slot.line.iter_mut().zip([target.shift, level]).for_each(|(own, part)| *own = part * target.unit);
        if let Some(columns) = (!units.is_empty()).then(|| slot.root(sigma * unit)).flatten() {
            for (out, own) in columns.zip(root.column_iter()) {
                out.iter_mut()
                    .zip(&own)
                    .zip(&units)
                    .for_each(|((out, own), unit)| *out = own / unit / sample.root_unit);
            }
        }

        let mut outcome = Outcome::new(sample.counts, rank, residual * unit, linear.explained * unit, linear.condition);
        outcome.absorbed = self.absorbed;
        let spreads: Vec<f64> = influence.column_iter().map(|own| own.norm()).collect();
        let mut errors: Vec<f64> = spreads.iter().map(|spread| sigma * spread).collect();
        // What the columns still hold of the effects is orthogonal to the residuals, but not to their squares.
        let [size, error] = [|own: &Column| own.length, |own: &Column| own.error]
            .map(|figure: fn(&Column) -> f64| figure(target) + reach(&stages.actual, &linear.slopes, figure));
        let mut doubt = ROUNDOFF * size / residual + (error / residual).powi(2);
        if let Some(scheme) = self.scheme.filter(|_| residual > 0.0 && rank > 0) {
            doubt += error / residual;
            errors.fill(f64::NAN);
            let negligible = 1e-7 * sigma + 100.0 * doubt * residual;
            let mut robust = self.sandwich(scheme, linear, target, influence, negligible)?;
            if let Some((variances, projection)) = &mut robust {
                let noise = SCORE_ROUNDING * variances.scale + (SCORE_ROUNDING + doubt) * sigma;
                let input = target.rounding + reach(&stages.actual, &linear.slopes, |own| own.rounding);
                let rounding = rounding_of_scores(sigma, noise, RANK_MARGIN * input);
                if !variances.std_errors(noise / 4.0, rounding, |at, std_error| errors[at] = std_error) {
                    outcome.trouble = Some(Status::IllConditioned);
                }
                outcome.wald = variances.wald(projection);
            }
            slot.sandwich(robust.as_ref().map(|(variances, _)| variances), sigma);
        }
        if residual > 0.0 && doubt > 1e-9 {
            outcome.trouble = Some(Status::IllConditioned);
        }

        let estimates = [(origin + level.into()).high].into_iter().take(first).chain(slopes.iter().copied());
        for (at, estimate) in estimates.enumerate() {
            let unscale = |value: f64| if estimate.is_nan() { f64::NAN } else { value * target.unit / units[at] + 0.0 };
            (slot.estimates[at], slot.std_errors[at]) = (unscale(estimate), unscale(errors[at]));
            slot.sensitivities.get_mut(at).into_iter().for_each(|own| *own = unscale(target.total * spreads[at]));
        }
        slot.named.copy_from_slice(&self.figures(target, residual, df));
        slot.finish(outcome, if linear.is_reference { Route::Reference } else { Route::Cpu }, self.scheme);
        Ok(())
    }

    /// In the order of the [declaration](super::declaration).
    fn figures(&self, target: &Column, residual: f64, df: f64) -> [f64; 6] {
        let Sample { counts, effects, root_unit, .. } = self.sample;
        let (rows, has_level) = (counts.rows as f64, !effects.is_empty());
        let unexplained = (residual / target.total).powi(2);
        let adjusted = unexplained * (rows - f64::from(has_level)) / df;
        let log_residual = if residual > 0.0 { residual.ln() + target.unit.ln() + root_unit.ln() } else { f64::NAN };
        let (deviance, parameters) =
            (rows * (2.0 * log_residual + 1.0 + (TAU / rows).ln()) - counts.log_weight, rows - df + 1.0);
        let within = if self.absorbed > 0 { 1.0 - (residual / target.length).powi(2) } else { f64::NAN };
        let [aic, bic] = [2.0, rows.ln()].map(|price| deviance + price * parameters);
        [1.0 - unexplained, 1.0 - adjusted, aic, bic, within, self.stages.first_stage_f]
    }

    /// The robust variances, and the fitted values in the basis of the slopes. A residual up to `negligible` may be zero.
    fn sandwich(
        &mut self,
        scheme: &Scheme,
        linear: &Linear,
        target: &Column,
        influence: DMatrix<f64>,
        negligible: f64,
    ) -> Result<Option<(Variances, Vec<f64>)>, Status> {
        let (&Self { sample, stages, first, progress, .. }, design) = (&*self, self.stages.design());
        let (rank, level) = (influence.nrows(), sample.counts.weight.sqrt().recip());
        let mut sandwich = Sandwich::new(scheme, influence).beside(self.counted);
        let (mut scores, mut roots, mut projection) = (Scores::default(), Vec::new(), vec![0.0; rank - first]);
        let mut feed = |add: &mut Sink<'_>| {
            projection.fill(0.0);
            for rows in segments(0..sample.counts.rows, 512) {
                progress.proceed().ok()?;
                vectorised(
                    #[inline(always)]
                    || {
                        let add = |sum: &mut [f64], sign: f64, columns: &[&Column], factors: &[f64]| {
                            for (column, factor) in columns.iter().zip(factors).filter(|own| own.1.abs() > 0.0) {
                                add_multiple(sum, sign * factor, &column.values[rows.clone()]);
                            }
                        };
                        roots.clear();
                        roots
                            .extend(sample.weights.get(rows.clone()).into_iter().flatten().map(|weight| weight.sqrt()));
                        let weigh =
                            |values: &mut [f64]| values.iter_mut().zip(&roots).for_each(|(own, root)| *own *= root);
                        scores.basis.clear();
                        scores.basis.resize(first * rows.len(), level);
                        scores.basis.resize(rank * rows.len(), 0.0);
                        weigh(&mut scores.basis[..first * rows.len()]);
                        target.values[rows.clone()].clone_into(&mut scores.residuals);
                        weigh(&mut scores.residuals);
                        let columns = scores.basis.chunks_exact_mut(rows.len()).skip(first);
                        for ((column, own), projection) in columns.zip(&linear.basis).zip(&mut projection) {
                            add(column, 1.0, &design, own);
                            weigh(column);
                            *projection += dot(column, &scores.residuals);
                        }
                        scores.residuals.copy_from_slice(&target.values[rows.clone()]);
                        add(&mut scores.residuals, -1.0, &stages.actual, &linear.slopes);
                        weigh(&mut scores.residuals);
                    },
                );
                add(&mut scores, &[]);
            }
            Some(())
        };
        let known = self.essential.take().filter(|(basis, _)| *basis == linear.basis);
        let (searches, mut seen) = (if known.is_some() { &mut [] } else { &mut self.searches[..] }, 0);
        feed(&mut |scores, _| {
            vectorised(
                #[inline(always)]
                || {
                    for search in &mut *searches {
                        search.see(seen, scores, negligible);
                    }
                    sandwich.add(scores);
                },
            );
            seen += scores.residuals.len();
        });
        progress.proceed().map_err(|_| Status::NotConverged)?;
        let Some(variances) = sandwich.finish() else { return Ok(None) };
        let (_, essential) =
            self.essential.insert(known.unwrap_or_else(|| (linear.basis.clone(), Essential::default())));
        searches.iter().try_for_each(|search| search.finish((stages, linear, first), &mut feed, essential))?;
        Ok(Some((variances.with(essential), projection)))
    }
}
