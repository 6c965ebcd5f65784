//! Fits a window as its pilot fits plus the least-squares fits of their residuals, and verifies the accuracy.

use super::pilot::{InputRounding, PilotFit, PilotFits, uncentred_length};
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

/// How often guessed pilots are tried, with a step of refinement between each two tries.
const MAX_REFINEMENTS: usize = 3;

/// Corrects the pilot fits in the windows of one part.
pub(super) struct Corrector<'a> {
    solver: &'a MomentSolver<'a>,
    pub part: Part<'a>,
    rounding: InputRounding,
    /// The window's moments with dependent terms as zeros, and with residuals in place of targets.
    reduced: Moments,
    /// The fits of those residuals.
    corrections: Option<Fits>,
    best: PilotFit,
}

impl<'a> Corrector<'a> {
    pub fn new(solver: &'a MomentSolver<'a>, part: Part<'a>) -> Self {
        let (rounding, (reduced, corrections, best)) =
            (InputRounding::new(solver.batch, part.targets), Default::default());
        Self { solver, part, rounding, reduced, corrections, best }
    }

    /// Looks for pilots that give a window accurate fits, and writes those. `sum` gives the window's moments of their
    /// residual rows.
    pub fn search(
        &mut self,
        moments: &Moments,
        output: &mut OutputBlock<'_>,
        mut sum: impl FnMut(&PilotFits) -> Result<Moments>,
    ) -> Result<Option<PilotFits>> {
        let Some(mut pilots) = PilotFits::guess(moments, &self.rounding) else { return Ok(None) };
        for _ in 0..MAX_REFINEMENTS {
            let sums = sum(&pilots)?;
            if self.try_fit(moments, &pilots, &sums, output) {
                return Ok(Some(pilots));
            }
            pilots.refine(&sums, &self.rounding);
        }
        Ok(None)
    }

    /// Writes a window's fits, and tells whether they keep their digits and have the reference's statuses. `sums` are
    /// the window's moments of the pilots' residual rows.
    pub fn try_fit(
        &mut self,
        moments: &Moments,
        pilots: &PilotFits,
        sums: &Moments,
        output: &mut OutputBlock<'_>,
    ) -> bool {
        let (solver, part, terms) = (self.solver, self.part, moments.terms);
        let dependent = pilots.fits.partition_point(|pilot| pilot.column < terms);
        if !self.reduce(moments, pilots, sums) {
            return false;
        }
        // The pilots' bounds hold only if the solver drops no further term.
        let keeps_the_rest = |estimates: &[f64]| estimates.iter().filter(|value| value.is_nan()).count() == dependent;
        if pilots.fits.len() - dependent < part.targets.len()
            && !(solver.try_fit_without_rows(part, &self.reduced, output)
                && keeps_the_rest(output.slot(0, part.targets[0]).estimates))
        {
            return false;
        }
        if dependent == pilots.fits.len() {
            return true;
        }
        let mut corrections =
            self.corrections.take().unwrap_or_else(|| Fits::with_groups(solver.batch, solver.spec, 1, false));
        let block = Block { groups: 0..1, targets: 0..corrections.targets() };
        let is_accurate = solver.try_fit_without_rows(part, &self.reduced, &mut corrections.output(block))
            && pilots.fits.iter().zip(terms..).skip(dependent).all(|(pilot, residual)| {
                let target = part.targets[pilot.column - terms];
                let (correction, sum) = (corrections.get(0, target), (sums, residual));
                keeps_the_rest(correction.estimates())
                    && self.correct(moments, pilot, sum, correction, output.slot(0, target)).is_some()
            });
        self.corrections = Some(corrections);
        is_accurate
    }

    /// Fills `reduced`, and tells whether the reference would surely drop each dependent term.
    fn reduce(&mut self, moments: &Moments, pilots: &PilotFits, sums: &Moments) -> bool {
        let terms = moments.terms;
        self.reduced.copy(moments);
        // Targets come first, so that their products with dependent terms are cleared too.
        for (index, pilot) in pilots.fits.iter().enumerate().rev() {
            let (column, residual) = (pilot.column, terms + index);
            // The limit under the least-squares fit is below that under the pilot by less than half the residual, since
            // the solver keeps only terms that are well within their own limits.
            let is_rounding = max_residual((sums, residual)) <= 0.6 * self.rounding.negligible_residual(moments, pilot);
            let (reduced, cross) = (&mut self.reduced.columns[column], &mut self.reduced.cross);
            if column >= terms {
                *reduced = sums.columns[residual];
                cross[column * terms..][..terms].copy_from_slice(&sums.cross[residual * terms..][..terms]);
                // A perfect fit needs only its estimates. A larger sum of squares keeps the solver from rejecting the
                // fit for the rounding error of its residual sum.
                if is_rounding {
                    reduced.square =
                        2.0 * reduced.square + ROUNDOFF.powi(2) * self.rounding.product(moments, column, column);
                }
            } else if is_rounding && is_in_range(moments, column) {
                *reduced = ColumnMoments::default();
                cross[column * terms..][..terms].fill(0.0);
                cross.iter_mut().skip(column).step_by(terms).for_each(|product| *product = 0.0);
            } else {
                return false;
            }
        }
        true
    }

    /// Writes a target's fit: its pilot plus the `correction`, which is the fit of its residual `sum`. `None` if that
    /// is not surely accurate.
    fn correct(
        &mut self,
        moments: &Moments,
        pilot: &PilotFit,
        sum: (&Moments, usize),
        correction: Fit<'_>,
        mut slot: Slot<'_>,
    ) -> Option<()> {
        let (first, steps) = (usize::from(self.rounding.intercept), correction.estimates());
        let guesses = self.rounding.intercept.then_some(&pilot.intercept).into_iter().chain(&pilot.slopes);
        slot.estimates.iter_mut().zip(guesses).zip(steps).for_each(|((out, guess), step)| *out = guess + step);
        (self.best.column, self.best.intercept) = (pilot.column, if first == 1 { slot.estimates[0] } else { 0.0 });
        self.best.slopes.clear();
        self.best.slopes.extend(slot.estimates[first..].iter().map(|&slope| if slope.is_nan() { 0.0 } else { slope }));

        let (limit, total) = (
            self.rounding.negligible_residual(moments, &self.best),
            self.rounding.product(moments, pilot.column, pilot.column),
        );
        let (found, sigma, size) = (correction.rss().sqrt(), correction.sigma(), uncentred_length(sum.0, sum.1));
        let has_noise = self.reduced.columns[pilot.column].square != sum.0.columns[sum.1].square;
        // At the very limit, whether a fit is perfect is the reference's decision.
        let residual = match (has_noise, size <= 1e4 * found) {
            (true, _) if max_residual(sum) <= 0.9 * limit => 0.0,
            (false, true) if found < (1.0 - 1e-6) * limit => 0.0,
            (false, true) if found > (1.0 + 1e-6) * limit => found,
            _ => return None,
        };
        for (at, (&step, &error)) in steps.iter().zip(correction.std_errors()).enumerate() {
            let unit_error = error / sigma;
            slot.std_errors[at] = if residual == 0.0 { 0.0 * error } else { error };
            // error ≤ TOLERANCE·max(|step|, its standard error) + ROUNDOFF·‖residuals‖·unit_error: the step has its own
            // 9 digits, and rounding the residuals has moved it a little more.
            let error_bound = TOLERANCE * step.abs().max(error) + ROUNDOFF * size * unit_error;
            let allowed = 2.0 * TOLERANCE * slot.estimates[at].abs().max(slot.std_errors[at]);
            (step.is_nan() || error_bound <= allowed.max(4.0 * ROUNDOFF * total.sqrt() * unit_error)).then_some(())?;
        }
        // The explained sum of squares is a difference, which keeps its digits only where most is explained.
        let explained = Some(total - residual * residual)
            .filter(|explained| 2.0 * explained > total && is_in_range(moments, pilot.column))?;
        let outcome =
            Outcome::new(moments.counts, correction.rank()?, residual, explained.sqrt(), correction.condition());
        slot.write_predictor(&moments.columns[..moments.terms], &moments.columns[pilot.column]);
        slot.covariance.copy_from_slice(correction.details()[1]);
        slot.covariance.iter_mut().take(1).for_each(|scale| *scale *= f64::from(residual > 0.0));
        slot.finish(outcome, Route::Cpu, None);
        Some(())
    }
}

/// An upper bound on the length of the least-squares residual: that of the pilot's residual.
fn max_residual((sums, residual): (&Moments, usize)) -> f64 {
    uncentred_length(sums, residual) + sums.columns[residual].error.sqrt()
}

/// Whether a column's length has neither overflowed nor underflowed.
fn is_in_range(moments: &Moments, column: usize) -> bool {
    let summed = &moments.columns[column];
    (summed.square == 0.0 && summed.mean() == 0.0) || (TINY..HUGE).contains(&uncentred_length(moments, column).powi(2))
}
