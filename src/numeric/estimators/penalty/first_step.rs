//! Step 1 for a penalised fit: the search on the moments, and an estimate of its error.

use super::{
    Penalty, constant_limit, outcome,
    search::{Found, Objective, Term},
};
use crate::numeric::{
    batch::TEXT_EPSILON,
    estimators::ols::Task,
    fits::Slot,
    linalg::tolerances::{HUGE, MAX_CORRECTABLE_ERROR, ROUNDOFF, TOLERANCE, VARIANCE_TOLERANCE, negligible_length},
};

/// One of the moments' columns, centred only if there is an intercept.
#[derive(Clone, Copy)]
struct Measured {
    square: f64,
    error: f64,
    /// How far rounding in the input may have moved it.
    rounding: f64,
    is_constant: bool,
}

/// What the targets of one part share.
pub(super) struct System<'a> {
    penalty: &'a Penalty,
    task: Task<'a>,
    columns: Vec<Measured>,
    gram: Vec<f64>,
    /// The terms that least squares leaves out, if there is only a bound.
    pub left_out: Vec<usize>,
    /// The weight with which means enter the products.
    pull: f64,
}

/// An optimum of the moments, close enough to that of the rows for a second pass to reach it.
pub(super) struct Candidate<'a> {
    pub found: Found<f64>,
    objective: Objective<'a, f64>,
    cross: Vec<f64>,
    /// The relative error of the active terms' inverse.
    doubt: f64,
}

impl<'a> System<'a> {
    /// `None` where the moments are out of range, or leave in doubt which terms take part.
    pub fn new(penalty: &'a Penalty, task: Task<'a>) -> Option<Self> {
        let (moments, terms, intercept) = (task.moments, task.moments.terms, task.batch().intercept);
        let weight = Some(moments.counts.weight).filter(|weight| (1.0 / HUGE..HUGE).contains(weight))?;
        let pull = if intercept { 0.0 } else { weight };
        let measure = |index: usize| {
            let column = moments.columns[index];
            let uncentred = column.square + weight * column.mean().powi(2);
            let rounding = task.epsilon(index) * uncentred.sqrt();
            let limit = constant_limit(rounding).powi(2);
            let is_constant = column.square + column.error <= 0.8 * limit;
            let varies = column.square - column.error > 1.2 * limit && column.error < 1e-11 * column.square;
            let (square, error) = match intercept {
                true if is_constant => (0.0, 0.0),
                true => (column.square, column.error),
                false => (uncentred, column.error + 4.0 * ROUNDOFF * uncentred),
            };
            (uncentred < HUGE && (is_constant || varies)).then_some(Measured { square, error, rounding, is_constant })
        };
        let columns = (0..moments.columns.len()).map(measure).collect::<Option<Vec<_>>>()?;
        let left_out = if penalty.shrinks() { Vec::new() } else { task.left_out()? };
        let mut system = Self { penalty, task, columns, gram: vec![0.0; terms * terms], left_out, pull };
        for j in 0..terms {
            system.gram[j * terms + j] = system.columns[j].square;
            for i in 0..j {
                let product = system.product(i, j);
                (system.gram[j * terms + i], system.gram[i * terms + j]) = (product, product);
            }
        }
        Some(system)
    }

    #[inline]
    fn product(&self, term: usize, column: usize) -> f64 {
        let moments = self.task.moments;
        moments.product(term, column) + self.pull * moments.columns[term].mean() * moments.columns[column].mean()
    }

    /// `None` if the search fails, or its system is too ill-conditioned for one Gram matrix.
    pub fn search(&self, column: usize) -> Option<Candidate<'a>> {
        let (moments, target) = (self.task.moments, self.columns[column]);
        let term = |index: usize| {
            let (own, centred) = (self.columns[index], moments.columns[index]);
            let (l1, l2) = self.penalty.strengths(moments.counts.weight, (!own.is_constant).then_some(centred.square));
            let length = if self.left_out.contains(&index) { 0.0 } else { own.square.sqrt() };
            (l1 < HUGE && l2 < HUGE).then_some(Term { l1, l2, length, mean: centred.mean() })
        };
        let objective = Objective {
            terms: (0..moments.terms).map(term).collect::<Option<_>>()?,
            non_negative: self.penalty.non_negative,
            length: target.square.sqrt(),
            progress: &self.task.batch().progress,
        };
        let cross: Vec<f64> = (0..moments.terms)
            .map(|term| if target.square == 0.0 { 0.0 } else { self.product(term, column) })
            .collect();
        let found = objective.search(&self.gram, &cross).ok()?;
        let doubt = (0..moments.terms).map(|term| self.error(&objective, term) * found.spreads[term].powi(2)).sum();
        (found.converged && doubt < MAX_CORRECTABLE_ERROR).then_some(Candidate { found, objective, cross, doubt })
    }

    /// The error of a term's products, with that of its penalty and of the factor.
    fn error(&self, objective: &Objective<'_, f64>, term: usize) -> f64 {
        let (own, centred, l2) = (self.columns[term], self.task.moments.columns[term], objective.terms[term].l2);
        let of_variance = if own.is_constant { 0.0 } else { centred.error / centred.square };
        own.error + 4.0 * ROUNDOFF * own.square + (4.0 * ROUNDOFF + of_variance) * l2
    }

    /// Writes the fit if the moments are enough for its active terms and for 9 digits, and tells whether they are.
    pub fn settle(&self, candidate: &Candidate<'_>, column: usize, mut slot: Slot<'_>) -> bool {
        let Candidate { found: Found { point, spreads, .. }, objective, cross, doubt } = candidate;
        let (moments, target, intercept) = (self.task.moments, self.columns[column], self.task.batch().intercept);
        let sum = |part: &dyn Fn(usize, f64) -> f64| {
            point.coefficients.iter().enumerate().map(|(term, &slope)| part(term, slope)).sum::<f64>()
        };
        let explained = sum(&|term, slope| slope * (cross[term] + point.pulls[term])).max(0.0);
        let rss = target.square - explained;
        let rss_doubt = target.error + sum(&|term, slope| slope * self.error(objective, term) * slope);
        let fitted_doubt = ((doubt + 4.0 * ROUNDOFF) * rss_doubt).sqrt();
        let level = moments.columns[column].mean() - sum(&|term, slope| slope * objective.terms[term].mean);

        let root_weight = moments.counts.weight.sqrt();
        let level_doubt = fitted_doubt * (1.0 / root_weight + objective.level_spread(spreads));
        let level_scale = level.abs().max((rss / moments.counts.rows as f64).sqrt() / root_weight);
        let of_level = if intercept { level.abs() * TEXT_EPSILON * root_weight } else { 0.0 };
        let perfect = negligible_length(
            target.rounding + of_level + sum(&|term, slope| slope.abs() * self.columns[term].rounding),
        );
        // Unlike that of least squares, this residual sum changes in step with the fitted values.
        let accurate = rss_doubt + 2.0 * rss.sqrt() * fitted_doubt <= VARIANCE_TOLERANCE * rss
            && (self.penalty.shrinks() || rss > 1.2 * perfect * perfect)
            && (!intercept || level_doubt <= TOLERANCE * level_scale)
            && objective.is_certain(point, spreads, fitted_doubt, |term| (self.columns[term].error * rss_doubt).sqrt());
        if accurate {
            let estimates = intercept.then_some(level).into_iter().chain(point.coefficients.iter().copied());
            slot.estimates.iter_mut().zip(estimates).for_each(|(out, estimate)| *out = estimate);
            slot.pass_through(&moments.columns[..moments.terms], &moments.columns[column]);
            let outcome = outcome(moments.counts, rss.sqrt(), explained.sqrt(), objective.condition(spreads));
            super::finish(slot, intercept, &self.left_out, outcome, self.task.route);
        }
        accurate
    }
}
