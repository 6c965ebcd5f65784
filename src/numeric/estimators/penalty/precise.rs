//! Steps 2 and 3 for a penalised fit, both in double-double on the reference's scaled rows.
//!
//! Step 2 keeps the active terms and the factor of step 1, and corrects the slopes by their exact
//! residuals. The reference takes nothing from step 1: it searches anew, on its own Gram matrix.

use libm::{frexp, ldexp};

use super::{
    Penalty, outcome,
    search::{Found, Objective, Point, Term},
};
use crate::{
    base::error::Result,
    numeric::{
        batch::TEXT_EPSILON,
        fits::{OutputBlock, Route, Slot, Status},
        linalg::{
            double_double::DoubleDouble,
            tolerances::{MIN_SENSITIVITY_FRACTION, ROUNDOFF, TOLERANCE, negligible_length},
        },
        moments::ColumnMoments,
        reference::{Centred, Qr, RESOLUTION, ScaledRows},
    },
};

/// The largest power of two by which a penalty is scaled. A term under a heavier one moves no other,
/// and the rest of the power is taken from its estimate.
const HEAVIEST: i32 = 300;

/// Each turn of step 2 gains at least two digits, and most gain ten.
const MOST_TURNS: usize = 8;

/// One target's problem in the rows' units.
struct Problem<'a> {
    penalty: &'a Penalty,
    centred: &'a Centred<'a>,
    /// The target's column in `centred`.
    column: usize,
    left_out: &'a [usize],
    objective: Objective<'a, DoubleDouble>,
    /// For each term, the power of two that gives its estimate the input's units.
    exponents: Vec<i32>,
}

/// Step 3: writes the fits of all the rows' targets.
pub(super) fn reference(penalty: &Penalty, rows: &ScaledRows<'_>, output: &mut OutputBlock<'_>) -> Result<()> {
    let (centred, terms, first) = (Centred::new(rows)?, rows.batch.terms.width(), usize::from(rows.batch.intercept));
    let design = (!penalty.shrinks()).then(|| Qr::new(rows)).transpose()?;
    let is_left_out = |term: &usize| design.as_ref().is_some_and(|design| !design.kept.contains(&(first + term)));
    let (left_out, products) = ((0..terms).filter(is_left_out).collect::<Vec<_>>(), centred.products()?);
    for (column, &target) in (terms..).zip(rows.part.targets) {
        let problem = Problem::new(penalty, &centred, column, &left_out);
        let (objective, slot) = (&problem.objective, output.slot(rows.part.group, target));
        let cross =
            if objective.length > 0.0 { &products[column * terms..][..terms] } else { &vec![0.0.into(); terms] };
        let Found { mut point, spreads, converged, .. } = objective.search(&products[..terms * terms], cross)?;
        for ((slope, term), spread) in point.coefficients.iter_mut().zip(&objective.terms).zip(&spreads) {
            if slope.high.abs() <= RESOLUTION * objective.length * spread * (term.length * spread).min(1.0) {
                *slope = DoubleDouble::default();
            }
        }
        let rss = centred.residuals(column, &point.coefficients)?.1;
        let noise = objective.noise(&point);
        // Under a penalty too light to tell from rounding, dependent terms could trade places unseen.
        let is_unresolved = |index: usize| {
            let Term { l1, l2, length, .. } = objective.terms[index];
            let is_tied =
                point.coefficients[index].high == 0.0 && objective.excess(index, point.pulls[index]) > -noise * length;
            let penalty = (l1.high + l2.high * objective.length / length) / length;
            is_tied && noise > ROUNDOFF * penalty.min(rss.high.sqrt())
        };
        let trouble = match converged {
            true => (penalty.shrinks() && objective.free().any(is_unresolved)).then_some(Status::IllConditioned),
            false => Some(Status::NotConverged),
        };
        if !slot.sensitivities.is_empty() {
            problem.write_sensitivities(&point, &spreads, rss, design.as_ref(), slot.sensitivities);
        }
        problem.write(point, &spreads, rss, trouble, Route::Reference, slot);
    }
    Ok(())
}

/// Step 2: writes the fit of a column if the active terms that step 1 found are right, and tells whether they are.
pub(super) fn confirm(
    penalty: &Penalty,
    centred: &Centred<'_>,
    column: usize,
    left_out: &[usize],
    Found { point, factor, spreads, .. }: Found<f64>,
    slot: Slot<'_>,
) -> Result<bool> {
    let (problem, rows) = (Problem::new(penalty, centred, column, left_out), centred.rows);
    let (objective, exponent) = (&problem.objective, |term: usize| centred.exponent(term) + rows.root_exponent);
    let terms = 0..spreads.len();
    if terms.clone().any(|term| problem.exponents[term] != centred.exponent(column) - centred.exponent(term)) {
        return Ok(false);
    }
    let spreads: Vec<f64> = terms.clone().map(|term| ldexp(spreads[term], exponent(term))).collect();
    let coefficients = terms.map(|term| ldexp(point.coefficients[term], -problem.exponents[term]).into()).collect();
    let mut point = Point { coefficients, signs: point.signs, pulls: Vec::new() };
    for _ in 0..MOST_TURNS {
        let rss;
        (point.pulls, rss) = centred.residuals(column, &point.coefficients)?;
        let downhill = |&term: &usize| ldexp(objective.downhill(&point, term).high, exponent(term));
        let mut change: Vec<f64> = factor.terms.iter().map(downhill).collect();
        factor.solve(&mut change);
        let gain: f64 = factor.terms.iter().zip(&change).map(|(term, change)| downhill(term) * change).sum();
        // Rounding leaves even an exact step this much to gain.
        let noise = objective.noise(&point) * objective.condition(&spreads);
        let (fitted_doubt, residual) = (4.0 * gain.abs().sqrt() + noise, rss.high.sqrt());

        let (perfect, trace) = (problem.perfect(&point), problem.trace());
        let is_clear = penalty.shrinks() || !(0.9 * perfect..=1.1 * perfect).contains(&residual);
        let level_scale = problem.level(&point).abs().max(problem.level_error(rss));
        let accurate = objective.is_certain(&point, &spreads, fitted_doubt, |_| 0.0)
            && (fitted_doubt <= TOLERANCE * residual || (!penalty.shrinks() && residual < perfect))
            && (!rows.batch.intercept || fitted_doubt * objective.level_spread(&spreads) <= TOLERANCE * level_scale);
        // A fit that leaves only rounding cannot be bettered, whichever terms that rounding pulls.
        let in_bounds = |(slope, term): (&DoubleDouble, &Term<DoubleDouble>)| slope.high * term.length >= -trace;
        let is_exact = !penalty.shrinks()
            && residual <= trace
            && fitted_doubt <= 1e-3 * trace
            && point.coefficients.iter().zip(&objective.terms).all(in_bounds);
        if is_clear && (accurate || is_exact) {
            problem.write(point, &spreads, rss, None, Route::SecondGram, slot);
            return Ok(true);
        }
        if fitted_doubt <= 2.0 * noise {
            break;
        }
        for (&term, change) in factor.terms.iter().zip(change) {
            point.coefficients[term] = point.coefficients[term] + ldexp(change, exponent(term)).into();
        }
    }
    Ok(false)
}

impl<'a> Problem<'a> {
    fn new(penalty: &'a Penalty, centred: &'a Centred<'a>, column: usize, left_out: &'a [usize]) -> Self {
        let batch = centred.rows.batch;
        let varies = |column: usize| Penalty::varies(centred, column);
        let length = |column: usize| match left_out.contains(&column) || (batch.intercept && !varies(column)) {
            true => 0.0,
            false => centred.total(column).high.sqrt(),
        };
        // The powers of two are kept apart, since their product could overflow.
        let ((l1, l1_power), (l2, l2_power)) = (frexp(penalty.l1), frexp(penalty.l2));
        let of_weights = if penalty.per_weight { 0 } else { 2 * centred.rows.root_exponent };
        let term = |term: usize| {
            let square = varies(term).then_some(centred.squares[term]);
            let (l1, l2) = Penalty { l1, l2, ..*penalty }.strengths(centred.weight, square);
            let of_term = if penalty.standardize && varies(term) { 0 } else { centred.exponent(term) };
            let l1_power = l1_power - of_weights - of_term - centred.exponent(column);
            let l2_power = if penalty.l2 > 0.0 { l2_power - of_weights - 2 * of_term } else { 0 };
            let [l1, l2] = [(l1, l1_power), (l2, l2_power)].map(|(own, power)| own.scaled(power.min(HEAVIEST)));
            let exponent = centred.exponent(column) - centred.exponent(term) - (l2_power - HEAVIEST).max(0);
            (Term { l1, l2, length: length(term), mean: centred.mean(term).high }, exponent)
        };
        let (terms, exponents) = (0..batch.terms.width()).map(term).unzip();
        let objective =
            Objective { terms, non_negative: penalty.non_negative, length: length(column), progress: &batch.progress };
        Self { penalty, centred, column, left_out, objective, exponents }
    }

    fn level(&self, point: &Point<DoubleDouble>) -> f64 {
        let means = (0..point.coefficients.len()).map(|term| self.centred.mean(term));
        (self.centred.mean(self.column) - DoubleDouble::dot_of(means, point.coefficients.iter().copied())).high
    }

    /// The standard error of the residuals' mean. The intercept is measured against no less.
    fn level_error(&self, rss: DoubleDouble) -> f64 {
        (rss.high / self.centred.rows.counts.rows as f64 / self.centred.weight.high).sqrt()
    }

    /// The longest residual that the input's rounding could leave.
    fn perfect(&self, point: &Point<DoubleDouble>) -> f64 {
        let Self { centred, column, .. } = *self;
        let of_terms = point.coefficients.iter().enumerate().map(|(term, b)| b.high.abs() * centred.rounding(term));
        let of_level =
            if centred.rows.batch.intercept { self.level(point).abs() * centred.rows.roundings[0] } else { 0.0 };
        negligible_length(centred.rounding(column) + of_level + of_terms.sum::<f64>())
    }

    /// A share of the fitted values that a target written in f64 cannot show.
    fn trace(&self) -> f64 {
        let Self { centred, column, .. } = *self;
        TEXT_EPSILON * (centred.squares[column].high + centred.weight.high * centred.mean(column).high.powi(2)).sqrt()
    }

    /// Whether there is only a bound, and the fit within it is perfect.
    fn is_perfect(&self, point: &Point<DoubleDouble>, rss: DoubleDouble) -> bool {
        !self.penalty.shrinks() && rss.high.sqrt() <= self.perfect(point)
    }

    fn write(
        &self,
        mut point: Point<DoubleDouble>,
        spreads: &[f64],
        mut rss: DoubleDouble,
        mut trouble: Option<Status>,
        route: Route,
        mut slot: Slot<'_>,
    ) {
        let (rows, objective) = (self.centred.rows, &self.objective);
        let first = usize::from(rows.batch.intercept);
        if self.is_perfect(&point, rss) {
            let slopes = point.coefficients.iter_mut().zip(&objective.terms);
            slopes.filter(|(slope, term)| slope.high * term.length <= self.trace()).for_each(|own| *own.0 = 0.0.into());
            let rank = first + point.coefficients.iter().filter(|slope| slope.high != 0.0).count();
            trouble = Some(if rank == rows.counts.rows { Status::Saturated } else { Status::PerfectFit });
            rss = DoubleDouble::default();
        }
        let exponent = self.centred.exponent(self.column);
        slot.estimates[..first].fill(ldexp(self.level(&point), exponent));
        for ((out, slope), &exponent) in slot.estimates[first..].iter_mut().zip(point.coefficients).zip(&self.exponents)
        {
            *out = ldexp(slope.high, exponent);
        }
        let terms: Vec<ColumnMoments> = (0..self.exponents.len()).map(|term| self.centred.column(term)).collect();
        slot.pass_through(&terms, &self.centred.column(self.column));
        let [residual, explained] = [rss, self.centred.total(self.column) - rss].map(|square| match objective.length {
            0.0 => 0.0,
            _ => ldexp(square.high.max(0.0).sqrt(), exponent + rows.root_exponent),
        });
        let mut outcome = outcome(rows.counts, residual, explained, objective.condition(spreads));
        outcome.trouble = trouble;
        super::finish(slot, rows.batch.intercept, self.left_out, outcome, route);
    }

    /// Slopes are measured against themselves alone, unless the fit is perfect and so rounding picks its terms.
    fn write_sensitivities(
        &self,
        point: &Point<DoubleDouble>,
        spreads: &[f64],
        rss: DoubleDouble,
        design: Option<&Qr>,
        out: &mut [f64],
    ) {
        let (first, exponent) = (usize::from(self.centred.rows.batch.intercept), self.centred.exponent(self.column));
        let spread = 1.0 / self.centred.weight.high.sqrt() + self.objective.level_spread(spreads);
        out[..first].fill(ldexp(
            (self.objective.length * spread).max(self.level_error(rss) / MIN_SENSITIVITY_FRACTION),
            exponent,
        ));
        if let Some(design) = design.filter(|_| self.is_perfect(point, rss)) {
            let length = self.trace() * (2 + spreads.len()) as f64 / (MIN_SENSITIVITY_FRACTION * TOLERANCE);
            for (&at, influence) in design.kept.iter().zip(design.influence.column_iter()) {
                out[at] = ldexp(length * influence.norm(), exponent - self.centred.rows.exponents[at]);
            }
        }
    }
}
