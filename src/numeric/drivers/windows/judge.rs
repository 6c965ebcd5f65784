//! Fits a window from its moments in another basis, if those can vouch for the answer.

use super::basis::{Basis, Line, Ruler, length};
use crate::{
    base::error::Result,
    numeric::{
        batch::{Block, Part},
        estimators::ols::MomentSolver,
        fits::{Fit, Fits, Outcome, OutputBlock, Route, Slot},
        linalg::tolerances::{HUGE, ROUNDOFF, TINY, TOLERANCE},
        moments::{ColumnMoments, Moments},
    },
};

/// How often a guessed basis is tried, with a refinement between each two.
const MOST_TURNS: usize = 3;

/// Answers the windows of one part.
pub(super) struct Judge<'a> {
    solver: &'a MomentSolver<'a>,
    pub part: Part<'a>,
    ruler: Ruler,
    /// The window's moments with dependent terms as zeros, and with residuals in place of targets.
    reduced: Moments,
    /// The fits of those residuals.
    corrections: Option<Fits>,
    best: Line,
}

impl<'a> Judge<'a> {
    pub fn new(solver: &'a MomentSolver<'a>, part: Part<'a>) -> Self {
        let (ruler, (reduced, corrections, best)) = (Ruler::new(solver.batch, part.targets), Default::default());
        Self { solver, part, ruler, reduced, corrections, best }
    }

    /// Looks for a basis that answers a window. `sum` gives the window's moments in a basis.
    pub fn search(
        &mut self,
        moments: &Moments,
        output: &mut OutputBlock<'_>,
        mut sum: impl FnMut(&Basis) -> Result<Moments>,
    ) -> Result<Option<Basis>> {
        let Some(mut basis) = Basis::guess(moments, &self.ruler) else { return Ok(None) };
        for _ in 0..MOST_TURNS {
            let sums = sum(&basis)?;
            if self.answer(moments, &basis, &sums, output) {
                return Ok(Some(basis));
            }
            basis.refine(&sums, &self.ruler);
        }
        Ok(None)
    }

    /// Writes a window's fits, and tells whether they keep their digits and have the reference's
    /// statuses. `sums` are its moments in `basis`.
    pub fn answer(&mut self, moments: &Moments, basis: &Basis, sums: &Moments, output: &mut OutputBlock<'_>) -> bool {
        let (solver, part, terms) = (self.solver, self.part, moments.terms);
        let dependent = basis.lines.partition_point(|line| line.column < terms);
        if !self.reduce(moments, basis, sums) {
            return false;
        }
        // The lines' bounds hold only if step 1 leaves out no term of its own.
        let keeps_the_rest = |estimates: &[f64]| estimates.iter().filter(|value| value.is_nan()).count() == dependent;
        if basis.lines.len() - dependent < part.targets.len()
            && !(solver.answer_without_rows(part, &self.reduced, output)
                && keeps_the_rest(output.slot(0, part.targets[0]).estimates))
        {
            return false;
        }
        if dependent == basis.lines.len() {
            return true;
        }
        let mut fits =
            self.corrections.take().unwrap_or_else(|| Fits::with_groups(solver.batch, solver.spec, 1, false));
        let block = Block { groups: 0..1, targets: 0..fits.targets() };
        let answered = solver.answer_without_rows(part, &self.reduced, &mut fits.output(block))
            && basis.lines.iter().zip(terms..).skip(dependent).all(|(line, residual)| {
                let target = part.targets[line.column - terms];
                let (correction, sum) = (fits.get(0, target), (sums, residual));
                keeps_the_rest(correction.estimates())
                    && self.correct(moments, line, sum, correction, output.slot(0, target)).is_some()
            });
        self.corrections = Some(fits);
        answered
    }

    /// Fills `reduced`, and tells whether the reference would surely drop each dependent term.
    fn reduce(&mut self, moments: &Moments, basis: &Basis, sums: &Moments) -> bool {
        let terms = moments.terms;
        self.reduced.copy(moments);
        // Targets come first, so that their products with dependent terms are cleared too.
        for (index, line) in basis.lines.iter().enumerate().rev() {
            let (column, residual) = (line.column, terms + index);
            // The best line's limit is below this line's by under half the residual, since step 1
            // takes only terms that are well within their own limits.
            let is_rounding = bound((sums, residual)) <= 0.6 * self.ruler.rounding(moments, line);
            let (own, cross) = (&mut self.reduced.columns[column], &mut self.reduced.cross);
            if column >= terms {
                *own = sums.columns[residual];
                cross[column * terms..][..terms].copy_from_slice(&sums.cross[residual * terms..][..terms]);
                // A perfect fit needs only its estimates. Added noise keeps the residual sum out of doubt.
                if is_rounding {
                    own.square = 2.0 * own.square + ROUNDOFF.powi(2) * self.ruler.product(moments, column, column);
                }
            } else if is_rounding && is_in_range(moments, column) {
                *own = ColumnMoments::default();
                cross[column * terms..][..terms].fill(0.0);
                cross.iter_mut().skip(column).step_by(terms).for_each(|product| *product = 0.0);
            } else {
                return false;
            }
        }
        true
    }

    /// Writes a target's fit: its line plus the `correction`, which is the fit of its residual `sum`.
    fn correct(
        &mut self,
        moments: &Moments,
        line: &Line,
        sum: (&Moments, usize),
        correction: Fit<'_>,
        mut slot: Slot<'_>,
    ) -> Option<()> {
        let (first, steps) = (usize::from(self.ruler.intercept), correction.estimates());
        let guesses = self.ruler.intercept.then_some(&line.level).into_iter().chain(&line.slopes);
        slot.estimates.iter_mut().zip(guesses).zip(steps).for_each(|((out, guess), step)| *out = guess + step);
        (self.best.column, self.best.level) = (line.column, if first == 1 { slot.estimates[0] } else { 0.0 });
        self.best.slopes.clear();
        self.best.slopes.extend(slot.estimates[first..].iter().map(|&slope| if slope.is_nan() { 0.0 } else { slope }));

        let (limit, total) =
            (self.ruler.rounding(moments, &self.best), self.ruler.product(moments, line.column, line.column));
        let (found, sigma, size) = (correction.rss().sqrt(), correction.sigma(), length(sum.0, sum.1));
        let has_noise = self.reduced.columns[line.column].square != sum.0.columns[sum.1].square;
        // At the very limit, whether a fit is perfect is the reference's decision.
        let residual = match (has_noise, size <= 1e4 * found) {
            (true, _) if bound(sum) <= 0.9 * limit => 0.0,
            (false, true) if found < (1.0 - 1e-6) * limit => 0.0,
            (false, true) if found > (1.0 + 1e-6) * limit => found,
            _ => return None,
        };
        for (at, (&step, &error)) in steps.iter().zip(correction.std_errors()).enumerate() {
            let spread = error / sigma;
            slot.std_errors[at] = if residual == 0.0 { 0.0 * error } else { error };
            // The step has its own 9 digits, and rounding the residuals has moved it a little more.
            let doubt = TOLERANCE * step.abs().max(error) + ROUNDOFF * size * spread;
            let allowed = 2.0 * TOLERANCE * slot.estimates[at].abs().max(slot.std_errors[at]);
            (step.is_nan() || doubt <= allowed.max(4.0 * ROUNDOFF * total.sqrt() * spread)).then_some(())?;
        }
        // Only where most is explained does this difference keep its digits.
        let explained = Some(total - residual * residual)
            .filter(|explained| 2.0 * explained > total && is_in_range(moments, line.column))?;
        let outcome =
            Outcome::new(moments.counts, correction.rank()?, residual, explained.sqrt(), correction.condition());
        slot.pass_through(&moments.columns[..moments.terms], &moments.columns[line.column]);
        slot.covariance.copy_from_slice(correction.details()[1]);
        slot.covariance.iter_mut().take(1).for_each(|scale| *scale *= f64::from(residual > 0.0));
        slot.finish(outcome, Route::Cpu, None);
        Some(())
    }
}

/// An upper bound on the length of a line's best residual: that of the one that it has.
fn bound((sums, residual): (&Moments, usize)) -> f64 {
    length(sums, residual) + sums.columns[residual].error.sqrt()
}

/// Whether a column's length has neither overflowed nor underflowed.
fn is_in_range(moments: &Moments, column: usize) -> bool {
    let own = &moments.columns[column];
    (own.square == 0.0 && own.mean() == 0.0) || (TINY..HUGE).contains(&length(moments, column).powi(2))
}
