//! Fitted values of rows, with their bands and diagnostics, or why they have none.

use crate::{
    base::vectors::dot,
    data::{
        design::Design,
        formula::{Expression, Operator},
    },
    numeric::{
        batch::Source as _,
        expression::Program,
        fits::{Dependences, Fit, RowDiagnosis, Students},
    },
};
use std::ops::Range;

use super::{
    Entry, Interval,
    score::{RowRequest, RowStatus, Score, ScoreBlock},
};

/// A leverage h with 1 - h up to this counts as 1. Such a row is fitted exactly, and has no studentised residual.
const MIN_ONE_MINUS_LEVERAGE: f64 = 1e-10;

/// Holds a few rows' terms under one layout, and applies fits to them.
pub(crate) struct RowScorer<'a> {
    design: &'a Design,
    pub(super) source: RowRequest<'a>,
    /// Whether the rows are those that the fits were made from.
    own: bool,
    students: Students,
    layout: usize,
    pub(super) rows: Range<usize>,
    /// This buffer and the next are stored column by column.
    pub(super) terms: Vec<f64>,
    pub(super) targets: Vec<f64>,
    offsets: Vec<f64>,
    /// By target, where they are needed: each row's weight, or NaN if the fit leaves it out.
    pub(super) weights: Vec<f64>,
    /// By row, the codes of its absorbed effects.
    codes: Vec<u32>,
    /// By column, those of the random terms, and the number that each of these has.
    random: Vec<f64>,
    random_widths: Vec<usize>,
    /// Each row's status as far as its categories decide it, such as `unseen_level`.
    statuses: Vec<RowStatus>,
    /// Each row's linear predictor less its value at the centre. The next two buffers hold one row, centred and in the
    /// fit's basis.
    centred_predictors: Vec<f64>,
    pub(super) centred: Vec<f64>,
    whitened: Vec<f64>,
    /// For a curve, what gives its value and, if the request needs it, its gradient.
    pub(super) curve: Option<Program>,
    /// Scratch space for reading one column, and for a curve's outputs.
    pub(super) column: Vec<f64>,
}

impl<'a> RowScorer<'a> {
    pub fn new(design: &'a Design, source: RowRequest<'a>) -> Self {
        let [terms, targets, offsets, weights, centred_predictors, centred, whitened, column] = Default::default();
        let own = std::ptr::eq(source.values, &design.values) && !design.plan.roles.windowed;
        let (students, statuses) = (Students::new(source.interval.map_or(0.5, |(_, level)| level)), Vec::new());
        Self {
            design,
            source,
            own,
            students,
            layout: 0,
            rows: 0..0,
            terms,
            targets,
            offsets,
            weights,
            codes: Vec::new(),
            random: Vec::new(),
            random_widths: Vec::new(),
            statuses,
            centred_predictors,
            centred,
            whitened,
            curve: design.plan.roles.curve.as_ref().map(|curve| curve.program(source.more().count() > 0)),
            column,
        }
    }

    fn load(&mut self, layout: usize, rows: Range<usize>) {
        let (design, length) = (self.design, rows.len());
        let (formula, values) = (&self.source.plan.formula, self.source.values);
        if let Some(inputs) = &formula.curve_inputs {
            self.terms.resize(inputs.len() * length, 0.0);
            for (input, out) in inputs.iter().zip(self.terms.chunks_exact_mut(length)) {
                values.read(&input.expression, rows.clone(), out);
            }
        } else {
            let terms = design.terms(values, formula, layout);
            self.terms.resize(terms.width() * length, 0.0);
            terms.read(0..terms.width(), rows.clone(), &mut self.terms);
        }
        self.load_levels(layout, rows.clone());
        design.read_random((values, formula), layout, rows.clone(), &mut self.random);
        self.random_widths = design.random_widths(layout);

        self.targets.resize(formula.targets.len() * length, 0.0);
        for (target, out) in formula.targets.iter().zip(self.targets.chunks_exact_mut(length)) {
            values.read(&target.expression, rows.clone(), out);
        }
        if self.source.diagnostics || self.source.only_usable {
            self.load_weights(layout, rows.clone());
        }
        self.offsets.resize(length, 0.0);
        values.read_offset(rows.clone(), &mut self.offsets);
        (self.layout, self.rows) = (layout, rows);
    }

    /// Sets the rows' statuses from their categories, and finds the codes of their fixed effects.
    fn load_levels(&mut self, layout: usize, rows: Range<usize>) {
        let (formula, values, column) = (&self.source.plan.formula, self.source.values, &mut self.column);
        column.resize(rows.len(), 0.0);
        self.statuses.clear();
        self.statuses.resize(rows.len(), RowStatus::Ok);
        let is_category = |&index: &usize| values.levels[index].is_some() && !formula.is_instrument(index);
        for index in (0..formula.variables.len()).filter(is_category) {
            values.read(&formula.variables[index].expression, rows.clone(), column);
            let seen = &self.design.coding.layouts[layout].seen[index];
            for (status, code) in self.statuses.iter_mut().zip(&*column) {
                *status = match *status {
                    RowStatus::Ok if code.is_nan() => RowStatus::MissingTerm,
                    _ if !code.is_nan() && seen.binary_search(&(*code as u32)).is_err() => RowStatus::UnseenLevel,
                    status => status,
                };
            }
        }

        let absorbed = formula.effects.concat();
        self.codes.resize(absorbed.len() * rows.len(), 0);
        for (index, &need) in absorbed.iter().enumerate() {
            values.read(&Expression::Column(need), rows.clone(), column);
            let rows = self.codes.chunks_exact_mut(absorbed.len()).zip(&mut self.statuses);
            for ((codes, status), &code) in rows.zip(&*column) {
                codes[index] = code as u32;
                *status = if *status == RowStatus::Ok && code.is_nan() { RowStatus::MissingTerm } else { *status };
            }
        }
    }

    /// Reads the weights. Call it only for the rows that were fitted.
    fn load_weights(&mut self, layout: usize, rows: Range<usize>) {
        let (batch, targets, column) = (self.design.batch_of(layout), 0..self.design.targets(), &mut self.column);
        self.weights.resize(self.targets.len(), 0.0);
        batch.targets.0.read(targets.clone(), rows.clone(), &mut self.weights);
        column.clear();
        column.resize(rows.len(), 1.0);
        batch.weights.inspect(|weights| weights.0.read(0..1, rows.clone(), column));
        for (own, &weight) in self.weights.iter_mut().zip(column.iter().cycle()) {
            *own = if own.is_finite() && weight > 0.0 && weight.is_finite() { weight } else { f64::NAN };
        }
        if let Some(trials) = batch.trials {
            column.resize(self.weights.len(), 0.0);
            trials.0.read(targets, rows, column);
            Operator::Multiply.apply(&mut self.weights, column);
        }
    }

    /// A term's value in a row that has just been scored.
    #[inline]
    pub fn term(&self, term: usize, row: usize) -> f64 {
        self.terms[term * self.rows.len() + row - self.rows.start]
    }

    /// Scores `rows` with one fit. If they are not loaded yet, it loads all rows up to `ahead` at once.
    #[inline]
    pub fn score(
        &mut self,
        entry: &Entry<'_>,
        dependences: Option<&Dependences>,
        rows: Range<usize>,
        ahead: usize,
        out: &mut ScoreBlock<'_>,
    ) {
        if self.layout != entry.layout as usize || rows.start < self.rows.start || self.rows.end < rows.end {
            self.load(entry.layout as usize, rows.start..ahead);
        }
        if self.curve.is_some() {
            return self.score_curve(entry, rows, out);
        }
        let (Entry { fit, .. }, target, length) = (entry, entry.target as usize, self.rows.len());
        let (line, inverse_link, absorbed, ways) =
            (fit.line(), fit.inverse_link(), fit.absorbed(), self.codes.len() / length);
        self.centred_predictors.clear();
        self.centred_predictors.resize(rows.len(), 0.0);
        for (term, values) in self.terms.chunks_exact(length).enumerate() {
            // A term without an estimate gets a zero slope, so that a missing value in it still makes the row missing.
            let (slope, centre) = line
                .filter(|line| !line.slopes[term].is_nan())
                .map_or((0.0, 0.0), |line| (line.slopes[term], line.centre[term]));
            self.centred_predictors
                .iter_mut()
                .zip(&values[rows.start - self.rows.start..])
                .for_each(|(centred_predictor, value)| *centred_predictor += slope * (value - centre));
        }
        if let Some(random) = fit.random() {
            for (at, centred_predictor) in (rows.start - self.rows.start..).zip(&mut self.centred_predictors) {
                let (codes, value) =
                    (&self.codes[at * ways..][..ways], |column: usize| self.random[column * length + at]);
                *centred_predictor += random.effect(codes, &self.random_widths, value);
            }
        }
        let more = out.more.len() / out.scores.len();
        for row in rows.clone() {
            let (at, place) = (row - self.rows.start, (row - out.first_row) * out.targets + target);
            let (centred_predictor, offset, value) =
                (self.centred_predictors[row - rows.start], self.offsets[at], self.targets[target * length + at]);
            let is_complete = (centred_predictor + offset).is_finite() && self.statuses[at] != RowStatus::MissingTerm;
            let Some(line) = line else {
                out.scores[place] = if is_complete { RowStatus::NoFit } else { RowStatus::MissingTerm }.into();
                continue;
            };
            let weight = self.weights.get(target * length + at).copied().unwrap_or(1.0);
            let levels = absorbed.map(|own| own.find(&self.codes[at * ways..][..ways]));
            let centred_predictor = centred_predictor + levels.flatten().map_or(0.0, |levels| levels.effect);
            let [predictor, fitted, residual] = line.evaluate(centred_predictor, offset, value, inverse_link);
            let residual = if self.source.only_usable && weight.is_nan() { f64::NAN } else { residual };
            // The rows that were fitted satisfy the fit's linear dependences by construction.
            let holds = || match absorbed.zip(levels.flatten()) {
                Some((own, levels)) => own.determines(levels, |term| self.term(term, row) - line.centre[term]),
                None => dependences.map_or(Some(true), |own| own.hold_for_row(|term| self.term(term, row))),
            };
            out.scores[place] = match self.statuses[at] {
                RowStatus::UnseenLevel => RowStatus::UnseenLevel.into(),
                _ if !is_complete || !predictor.is_finite() => RowStatus::MissingTerm.into(),
                _ if matches!(levels, Some(None)) => RowStatus::UnseenLevel.into(),
                _ if !holds().unwrap_or(self.own && !residual.is_nan()) => RowStatus::NotEstimable.into(),
                status => {
                    if more > 0 {
                        self.centred.clear();
                        self.centred.resize(fit.estimates().len() - line.centre.len(), 1.0);
                        let terms = self.terms.iter().skip(at).step_by(length);
                        self.centred.extend(terms.zip(line.centre).map(|(value, centre)| value - centre));
                        let out = &mut out.more[place * more..][..more];
                        self.write_diagnostics(fit, [predictor, value, residual, weight], out);
                    }
                    Score { fitted, residual, status }
                }
            };
        }
    }

    /// Writes what [`RowRequest::more`] names, for a row that has a fitted value. `centred` holds its design.
    pub(super) fn write_diagnostics(
        &mut self,
        fit: &Fit<'_>,
        [predictor, value, residual, weight]: [f64; 4],
        mut out: &mut [f64],
    ) {
        let Some(covariance) = fit.covariance() else { return };
        self.whitened.resize(self.centred.len(), 0.0);
        covariance.whiten(&self.centred, &mut self.whitened);

        if let (Some((interval, _)), Some(ends)) =
            (self.source.interval, self.source.interval.and_then(|_| out.split_off_mut(..2)))
        {
            let variance = covariance.variance(&self.whitened) + f64::from(interval == Interval::Prediction);
            let critical = self.students.with(fit.freedom()).map_or(f64::NAN, |(_, critical)| *critical);
            let margin = critical * covariance.scale * variance.sqrt();
            ends.copy_from_slice(
                &[predictor - margin, predictor + margin].map(fit.inverse_link().unwrap_or(|own| own)),
            );
        }
        if let [leverage, std_residual, cooks_distance] = out {
            let RowDiagnosis { information, deviance_residual, pearson_residual, sigma } =
                fit.diagnose(predictor, value, residual);
            let own = weight * information * dot(&self.whitened, &self.whitened);
            let one_minus_leverage = if 1.0 - own < MIN_ONE_MINUS_LEVERAGE { 0.0 } else { 1.0 - own };
            let scale = if one_minus_leverage > 0.0 && sigma > 0.0 {
                weight.sqrt() / sigma / one_minus_leverage.sqrt()
            } else {
                f64::NAN
            };
            (*leverage, *std_residual) = (if one_minus_leverage == 0.0 { 1.0 } else { own }, scale * deviance_residual);
            *cooks_distance =
                (scale * pearson_residual).powi(2) * *leverage / (one_minus_leverage * fit.rank().unwrap_or(0) as f64);
        }
    }
}
