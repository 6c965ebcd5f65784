//! The slow, plain route for a family. It decides the rank as least squares does, and by [`separation`] whether a
//! maximum exists. Its steps have a line search, and all but each row's own formula is in double-double.

mod family;
mod newton;
mod separation;
mod sums;

pub(crate) use family::ReferenceRow;
use libm::ldexp;
use newton::{NewtonIterate, ReferenceNewton};
pub(super) use separation::is_separated;
use sums::{ReferenceModel, ReferencePoint, WorkingWeights};

use super::{Family, FamilyLink, Glm, firth::LocalMaximum, optimum::Optimum, pass::Total, theta};
use crate::{
    base::error::Result,
    numeric::{
        fits::{OutputBlock, Route, Status},
        inference::sandwich::{Scheme, Scores, Sink},
        linalg::{
            double_double::DoubleDouble,
            tolerances::{MIN_SENSITIVITY_FRACTION, ROUNDOFF},
        },
        reference::{Centred, Qr, RowChunk, ScaledRows},
        spec::Penalty,
    },
};

/// A penalty that is heavier than this in the rows' units would overflow.
const MAX_PENALTY: f64 = 1e250;

/// Below this, one less a leverage is only rounding.
const MIN_ONE_MINUS_LEVERAGE: f64 = 1e-18;

/// The rows of one target, whose likelihood has a maximum.
pub(super) struct ReferenceDesign<'a> {
    glm: &'a Glm,
    rows: &'a ScaledRows<'a>,
    scheme: Option<&'a Scheme>,
    /// The columns that take part.
    pub kept: Vec<usize>,
    /// The least and the greatest target, and their mean.
    low: f64,
    high: f64,
    mean: f64,
    /// The sum of the scaled weights times the trials.
    weight: f64,
}

/// Writes the status of a fit that has no estimates, or else returns its design.
pub(super) fn check_existence<'a>(
    glm: &'a Glm,
    rows: &'a ScaledRows<'a>,
    scheme: Option<&'a Scheme>,
    output: &mut OutputBlock<'_>,
) -> Result<Option<ReferenceDesign<'a>>> {
    let join = |a: [f64; 5], b: [f64; 5]| [a[0].min(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3] + b[3], a[4] + b[4]];
    let (width, first) = (rows.batch.coefficients(), usize::from(rows.batch.intercept));
    let of_chunk = |chunk: &RowChunk| {
        let of_row = |row: usize| {
            let (target, weight) = (rows.target(chunk, row), chunk.weights[row] * chunk.trials(row));
            [target, target, chunk.trials(row), weight, weight * chunk.value(row, width)]
        };
        (0..chunk.len()).map(of_row).fold([f64::INFINITY, f64::NEG_INFINITY, f64::INFINITY, 0.0, 0.0], join)
    };
    let [low, high, min_trials, weight, total] = rows.reduce(of_chunk, join)?;
    let mut refuse = |status| {
        output.write_status(rows.part, status, rows.counts.rows, Route::Reference, scheme);
        Ok(None)
    };
    if min_trials < 0.0 {
        return refuse(Status::NegativeWeight);
    } else if !glm.admits(low, high) {
        return refuse(Status::InvalidTarget);
    }

    let (kept, is_separated) = if glm.shrinks() {
        let centred = Centred::new(rows)?;
        let takes_part = |&column: &usize| match column.checked_sub(first) {
            Some(term) if first == 1 => Penalty::varies(&centred, term),
            Some(term) => centred.total(term).high > 0.0,
            None => true,
        };
        ((0..width).filter(takes_part).collect(), first == 1 && glm.is_at_bound(low, high))
    } else {
        let kept = Qr::new(rows)?.kept;
        let side = |chunk: &RowChunk, row: usize| match rows.target(chunk, row) {
            0.0 => -1.0,
            target => f64::from(target == 1.0 && glm.family.is_binomial()),
        };
        let bounded = if glm.penalty.is_some_and(|penalty| penalty.non_negative) { first } else { width };
        let may_be = !glm.firth && (low == 0.0 || (high == 1.0 && glm.family.is_binomial()));
        let is_separated = may_be && separation::is_separated(rows, &kept, bounded, &side)?;
        (kept, is_separated)
    };
    if is_separated {
        return refuse(Status::Separated);
    }
    Ok(Some(ReferenceDesign {
        glm,
        rows,
        scheme,
        kept,
        low,
        high,
        mean: ldexp(total / weight, rows.exponents[width]),
        weight,
    }))
}

impl ReferenceDesign<'_> {
    /// Under Firth's penalty the steps start from the `highest` maximum, if there may be several.
    pub fn fit(&self, highest: Option<LocalMaximum>, output: &mut OutputBlock<'_>) -> Result<()> {
        let Self { glm, rows, scheme, .. } = *self;
        // Poisson's information grows with the counts.
        let shrinkage =
            if glm.family_link() == FamilyLink::Poisson { rows.exponents[rows.batch.coefficients()] & !1 } else { 0 };
        let model = ReferenceModel { rows, family_link: glm.family_link(), columns: &self.kept, shrinkage };
        let strengths = glm.penalty.map(|penalty| self.strengths(&penalty, model)).transpose()?.unwrap_or_default();
        let penalty = glm.penalty.map(|penalty| (penalty, &strengths[..]));
        let newton = ReferenceNewton { model, firth: glm.firth, penalty, theta: None, weight: self.weight };
        let mut start = newton.guess(self.mean, 0.0)?;
        if let Some(LocalMaximum { coefficients, .. }) = &highest {
            start.coefficients =
                self.kept.iter().map(|&at| ldexp(coefficients[at], rows.exponents[at]).into()).collect();
        }
        let found = match newton.run(start)? {
            Some(poisson) if glm.family == Family::NegativeBinomial => self.find_theta(newton, poisson)?,
            found => found,
        };
        let is_written = match found {
            Some(found) => self.write(newton, found, highest.is_some_and(|value| value.is_tied), output)?,
            None => false,
        };
        if !is_written {
            output.write_status(rows.part, Status::NotConverged, rows.counts.rows, Route::Reference, scheme);
        }
        Ok(())
    }

    /// Each kept column's l1 and l2, in the model's units.
    fn strengths(&self, penalty: &Penalty, model: ReferenceModel<'_>) -> Result<Vec<(DoubleDouble, DoubleDouble)>> {
        let (rows, width, first) = (self.rows, self.kept.len(), usize::from(self.rows.batch.intercept));
        let of_chunk = |chunk: &RowChunk| {
            let of_column = |&column: &usize| {
                let (mut sum, mut square) = (DoubleDouble::default(), DoubleDouble::default());
                for row in 0..chunk.len() {
                    let weighted = rows.cell(chunk, row, column) * (chunk.weights[row] * chunk.trials(row)).into();
                    (sum, square) = (sum + weighted, square + weighted * rows.cell(chunk, row, column));
                }
                [sum, square]
            };
            self.kept.iter().map(of_column).collect::<Vec<_>>()
        };
        let add = |a: Vec<[DoubleDouble; 2]>, b: Vec<[DoubleDouble; 2]>| {
            (0..width).map(|j| [a[j][0] + b[j][0], a[j][1] + b[j][1]]).collect()
        };
        let weights = |chunk: &RowChunk| {
            DoubleDouble::dot_of(
                chunk.weights.iter().map(|&value| value.into()),
                (0..chunk.len()).map(|row| chunk.trials(row).into()),
            )
        };
        let (sums, weight, centred) =
            (rows.reduce(of_chunk, add)?, rows.reduce(weights, |a, b| a + b)?, Centred::new(rows)?);
        let of_column = |(&column, [sum, square]): (&usize, [DoubleDouble; 2])| {
            let Some(term) = column.checked_sub(first) else { return Default::default() };
            let square = Penalty::varies(&centred, term).then(|| square - sum * sum / weight);
            let (l1, l2) = penalty.strengths(weight, square);
            let of_term = if penalty.standardize && square.is_some() { 0 } else { rows.exponents[column] };
            let of_weights = if penalty.per_weight { model.shrinkage } else { model.power() };
            let bounded = |value: DoubleDouble| if value.high < MAX_PENALTY { value } else { MAX_PENALTY.into() };
            (bounded(l1.scaled(-of_weights - of_term)), bounded(l2.scaled(-of_weights - 2 * of_term)))
        };
        Ok(self.kept.iter().zip(sums).map(of_column).collect())
    }

    /// The better of Poisson's fit and the maximum that Newton's method reaches from there with a finite θ.
    fn find_theta(&self, newton: ReferenceNewton<'_>, poisson: NewtonIterate) -> Result<Option<NewtonIterate>> {
        let total = |total: Total| poisson.sums.total(total).high;
        let is_overdispersed = total(Total::Excess) > 0.0;
        let min_alpha = if is_overdispersed { 0.0 } else { theta::NEARLY_POISSON / self.high.max(1.0) };
        let start =
            ReferencePoint { alpha: (-theta::initial_log_theta(total, self.weight)).exp(), ..poisson.point.clone() };
        Ok(match (ReferenceNewton { theta: Some(min_alpha), ..newton }).run(start)? {
            Some(mut found) if is_overdispersed || found.objective < poisson.objective => {
                found.steps += poisson.steps;
                Some(found)
            }
            _ => (!is_overdispersed && total(Total::Excess).is_finite()).then_some(poisson),
        })
    }

    fn null_deviance(&self, newton: ReferenceNewton<'_>, alpha: f64) -> Result<f64> {
        let (&Self { low, high, mean, .. }, intercept) = (self, self.rows.batch.intercept);
        if intercept && self.glm.is_at_bound(low, high) {
            return Ok(0.0);
        }
        let model = ReferenceModel { columns: &[0][..usize::from(intercept)], ..newton.model };
        let null = ReferenceNewton { model, firth: false, penalty: None, ..newton };
        Ok(null.run(null.guess(mean, alpha)?)?.map_or(f64::NAN, |found| 2.0 * model.total(&found.sums, Total::Loss)))
    }

    /// Tells whether the fit is within the range of f64, and so could be written.
    fn write(
        &self,
        newton: ReferenceNewton<'_>,
        found: NewtonIterate,
        is_tied: bool,
        output: &mut OutputBlock<'_>,
    ) -> Result<bool> {
        let (&Self { glm, rows, scheme, .. }, kept, model) = (self, &self.kept, newton.model);
        let (width, rank, first) = (rows.batch.coefficients(), kept.len(), usize::from(rows.batch.intercept));
        let point = ReferencePoint { centre: newton.centre(&found), ..found.point.clone() };
        let working_weights =
            if glm.penalty.is_some() { WorkingWeights::Curvature } else { WorkingWeights::Information };
        let (sums, _) = model.sum(&point, &vec![DoubleDouble::default(); rank], working_weights)?;
        let (root, penalised, half) = (newton.root(&sums), newton.shrink(&point, &sums)?, model.power() / 2);
        let total = |total: Total| model.total(&sums, total);
        let length = ldexp(sums.total(Total::Information).high.sqrt(), half);
        let is_heavy =
            newton.penalty.iter().flat_map(|(_, strengths)| *strengths).any(|(_, l2)| l2.high == MAX_PENALTY);
        let mut optimum = Optimum {
            intercept: rows.batch.intercept,
            estimates: vec![if glm.shrinks() { 0.0 } else { f64::NAN }; width],
            centre: vec![0.0; width],
            value_at_centre: model.recentred(&point.coefficients, &point.centre, 1.0)[..first]
                .first()
                .map_or(0.0, |intercept| intercept.high),
            inverse_root: vec![0.0; width * width],
            rows: rows.counts.rows,
            weight: ldexp(self.weight, 2 * rows.root_exponent),
            information: total(Total::Information),
            deviance: 2.0 * total(Total::Loss),
            null_deviance: self.null_deviance(newton, point.alpha)?,
            pearson: total(Total::Pearson),
            saturated: total(Total::Saturated),
            alpha: point.alpha,
            steps: found.steps as f64,
            rounding: rows.batch.targets.0.epsilon(rows.part.targets[0]),
            fitted_error: 2.0 * ROUNDOFF * length,
            inverse_root_error: 4.0 * ROUNDOFF,
            is_inaccurate: found.is_inaccurate || is_heavy,
            is_tied,
            ..Optimum::default()
        };
        let mut lengths = vec![0.0; width];
        for (at, &column) in kept.iter().enumerate() {
            let (exponent, coefficient) = (rows.exponents[column], point.coefficients[at].high);
            (optimum.estimates[column], optimum.centre[column]) =
                (ldexp(coefficient, -exponent), ldexp(point.centre[at], exponent));
            optimum.rounding +=
                coefficient.abs() * rows.roundings[column] / ldexp(rows.counts.weight, -2 * rows.root_exponent).sqrt();
            for (later, &other) in kept.iter().enumerate() {
                optimum.inverse_root[other * width + column] = ldexp(root[later * rank + at].high, -exponent - half);
            }
            let gram = sums.gram();
            let of_intercept = if first == 1 { gram[at] * gram[at] / gram[0] } else { DoubleDouble::default() };
            lengths[column] = if column < first {
                0.0
            } else {
                ldexp((gram[at * (rank + 1)] - of_intercept).high.max(0.0).sqrt(), exponent + half)
            };
        }
        optimum.measure(|column| lengths[column]);
        if let Some(penalised) = penalised {
            optimum.condition = penalised.condition();
            optimum.unit_errors.fill(0.0);
            for ((&column, &unit_error), scaled) in
                kept[first..].iter().zip(penalised.unit_errors()).zip(&point.coefficients[first..])
            {
                optimum.unit_errors[column] = ldexp(unit_error, -rows.exponents[column] - half);
                let unit_error = optimum.unit_errors[column];
                optimum.unit_errors[..first]
                    .iter_mut()
                    .for_each(|intercept| *intercept += optimum.centre[column].abs() * unit_error);
                // Only the rounding of the scores keeps such a slope from zero. Where the likelihood is flat that
                // bound is wide, so the slope must also move no linear predictor.
                let rounding_error = ROUNDOFF * length * unit_error * (lengths[column] * unit_error).min(1.0);
                if optimum.estimates[column].abs() <= rounding_error && scaled.high.abs() <= 64.0 * ROUNDOFF {
                    optimum.estimates[column] = 0.0;
                }
            }
            optimum.unit_errors[..first].iter_mut().for_each(|unit_error| *unit_error += 1.0 / length);
        }
        let scale = if glm.penalty.is_some() || rank == optimum.rows { 1.0 } else { optimum.dispersion(glm).sqrt() };
        let is_finite =
            |&column: &usize| (optimum.estimates[column].abs() + scale * optimum.unit_errors[column]).is_finite();
        if !kept.iter().all(is_finite) {
            return Ok(false);
        }

        let slot = output.slot(rows.part.group, rows.part.targets[0]);
        let residual = optimum.deviance.max(0.0).sqrt();
        slot.sensitivities
            .iter_mut()
            .zip(&optimum.unit_errors)
            .for_each(|(out, unit_error)| *out = (length + residual) * unit_error);
        if let Some(sensitivity) = slot.sensitivities[..].first_mut().filter(|_| first == 1 && glm.penalty.is_some()) {
            *sensitivity = sensitivity.max(1.0 / (length * MIN_SENSITIVITY_FRACTION));
        }
        let mut feed = |add: &mut Sink<'_>| {
            for chunk in rows.chunks().filter(|chunk| chunk.len() > 0).take_while(|_| rows.may_proceed()) {
                let evaluated = model.evaluate(&chunk, &point);
                let ((basis, squares), each) = (evaluated.whiten(&root), evaluated.rows.iter().zip(&evaluated.weights));
                let one_minus_leverage = |((row, weight), square): ((&ReferenceRow, &f64), DoubleDouble)| {
                    let one_minus_leverage =
                        (DoubleDouble::from(1.0) - square * (weight * row.information).into()).high;
                    if one_minus_leverage > MIN_ONE_MINUS_LEVERAGE { one_minus_leverage } else { 0.0 }
                };
                let roots = Vec::from_iter(
                    each.clone().map(|(row, weight)| super::sandwich::root_of_information(weight * row.information)),
                );
                add(
                    &mut Scores {
                        basis: basis
                            .iter()
                            .flatten()
                            .zip(roots.iter().cycle())
                            .map(|(value, root)| value.high * root)
                            .collect(),
                        residuals: each
                            .clone()
                            .zip(&roots)
                            .map(|((row, weight), root)| ldexp(weight * row.score, half) / root)
                            .collect(),
                        one_minus_leverages: each.zip(squares).map(one_minus_leverage).collect(),
                    },
                    &[],
                );
            }
            rows.may_proceed().then_some(())
        };
        Ok(optimum.write(glm, scheme, &mut feed, Route::Reference, slot))
    }
}
