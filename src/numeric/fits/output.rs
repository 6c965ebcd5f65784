//! The places to which solvers write their results.

use std::sync::Arc;

use super::{Caution, Extra, Figures, Fits, Lengths, RandomFit, Route, Satterthwaite, Status, UNKNOWN};
use crate::numeric::{
    batch::{Block, Part, Scheme},
    linalg::tolerances::MAX_CONDITION,
    moments::Counts,
};

/// A block and the place for its results. The columns that a batch does not need are empty.
pub(crate) struct OutputBlock<'a> {
    pub block: Block,
    lengths: Lengths,
    estimates: &'a mut [f64],
    std_errors: &'a mut [f64],
    sensitivities: &'a mut [f64],
    summaries: &'a mut [Figures],
    extras: &'a mut [Extra],
    figures: &'a mut [f64],
    lines: &'a mut [f64],
    covariances: &'a mut [f64],
    freedoms: &'a mut [f64],
    satterthwaites: &'a mut [Option<Arc<Satterthwaite>>],
    random: &'a mut [Option<Box<RandomFit>>],
    cautions: &'a mut [Caution],
}

impl Fits {
    /// One output block for all fits, which it numbers as `block` does.
    pub(crate) fn output(&mut self, block: Block) -> OutputBlock<'_> {
        OutputBlock {
            block,
            lengths: self.lengths,
            estimates: &mut self.estimates,
            std_errors: &mut self.std_errors,
            sensitivities: &mut self.sensitivities,
            summaries: &mut self.summaries,
            extras: &mut self.extras,
            figures: &mut self.figures,
            lines: &mut self.lines,
            covariances: &mut self.covariances,
            freedoms: &mut self.freedoms,
            satterthwaites: &mut self.satterthwaites,
            random: &mut self.random,
            cautions: &mut self.cautions,
        }
    }

    /// Gives each of the batch's `blocks` its own stretch of the results.
    pub(crate) fn outputs(&mut self, blocks: Vec<Block>) -> Vec<OutputBlock<'_>> {
        let mut rest = self.output(Block { groups: 0..0, targets: 0..0 });
        blocks.into_iter().map(|block| rest.split_off(block)).collect()
    }
}

/// The first `length` of `values`, or nothing of a column that is empty.
fn front<'a, T>(values: &mut &'a mut [T], length: usize) -> &'a mut [T] {
    values.split_off_mut(..length).unwrap_or_default()
}

impl<'a> OutputBlock<'a> {
    /// Takes the first fits off this output block, as the output block of `block`.
    pub fn split_off(&mut self, block: Block) -> Self {
        let (fits, lengths @ Lengths { width, figures, line, covariance, freedoms }) = (block.fits(), self.lengths);
        Self {
            block,
            lengths,
            estimates: front(&mut self.estimates, fits * width),
            std_errors: front(&mut self.std_errors, fits * width),
            sensitivities: front(&mut self.sensitivities, fits * width),
            summaries: front(&mut self.summaries, fits),
            extras: front(&mut self.extras, fits),
            figures: front(&mut self.figures, fits * figures),
            lines: front(&mut self.lines, fits * line),
            covariances: front(&mut self.covariances, fits * covariance),
            freedoms: front(&mut self.freedoms, fits * freedoms),
            satterthwaites: front(&mut self.satterthwaites, fits),
            random: front(&mut self.random, fits),
            cautions: front(&mut self.cautions, fits),
        }
    }

    #[inline(always)]
    pub fn slot(&mut self, group: usize, target: usize) -> Slot<'_> {
        let index = self.block.index(group, target);
        let range = |length: usize| index * length..(index + 1) * length;
        let terms = range(self.lengths.width);
        Slot {
            estimates: &mut self.estimates[terms.clone()],
            std_errors: &mut self.std_errors[terms.clone()],
            sensitivities: self.sensitivities.get_mut(terms).unwrap_or_default(),
            summary: &mut self.summaries[index],
            extra: self.extras.get_mut(index),
            figures: &mut self.figures[range(self.lengths.figures)],
            predictor: &mut self.lines[range(self.lengths.line)],
            covariance: &mut self.covariances[range(self.lengths.covariance)],
            freedoms: &mut self.freedoms[range(self.lengths.freedoms)],
            satterthwaite: self.satterthwaites.get_mut(index),
            random: self.random.get_mut(index),
            caution: &mut self.cautions[index],
        }
    }

    /// Records that the part's targets have no fit.
    pub fn write_status(&mut self, part: Part<'_>, status: Status, rows: usize, route: Route, scheme: Option<&Scheme>) {
        for &target in part.targets {
            let slot = self.slot(part.group, target);
            for values in [&mut *slot.estimates, slot.std_errors, slot.figures, slot.predictor, slot.covariance] {
                values.fill(f64::NAN);
            }
            let outcome = Outcome::new(Counts { rows, ..Counts::default() }, 0, f64::NAN, f64::NAN, f64::NAN);
            slot.finish(Outcome { constrained: true, known_status: Some(status), ..outcome }, route, scheme);
        }
    }
}

/// The place for one fit.
pub(crate) struct Slot<'a> {
    pub estimates: &'a mut [f64],
    pub std_errors: &'a mut [f64],
    pub sensitivities: &'a mut [f64],
    /// In the order of the estimator's names for them.
    pub figures: &'a mut [f64],
    /// The value at the centre in two parts, then the centre; empty if no [`LinearPredictor`](super::LinearPredictor) is kept.
    pub predictor: &'a mut [f64],
    /// The scale, then the matrices; empty if no [`Covariance`](super::Covariance) is kept.
    pub covariance: &'a mut [f64],
    /// Empty unless the degrees of freedom of its tests are estimated.
    pub freedoms: &'a mut [f64],
    pub satterthwaite: Option<&'a mut Option<Arc<Satterthwaite>>>,
    pub random: Option<&'a mut Option<Box<RandomFit>>>,
    pub caution: &'a mut Caution,
    summary: &'a mut Figures,
    extra: Option<&'a mut Extra>,
}

impl Slot<'_> {
    /// Completes a fit whose estimates and errors are written.
    #[inline(always)]
    pub fn finish(self, outcome: Outcome, route: Route, scheme: Option<&Scheme>) {
        let Outcome { count, rank, residual, explained, condition, log_weight, wald, .. } = outcome;
        let lacks_error = |(estimate, error): (&f64, &f64)| error.is_nan() && !estimate.is_nan();
        let lacks_errors = scheme.is_some() && self.estimates.iter().zip(&*self.std_errors).any(lacks_error);
        let status = outcome.status(self.estimates.len(), lacks_errors);
        let used_df = if outcome.constrained { UNKNOWN } else { (rank + outcome.absorbed) as u32 };
        *self.summary = Figures { count, residual, explained, condition, used_df, rank: rank as u16, status, route };
        if let Some(extra) = self.extra {
            *extra = Extra {
                log_weight,
                wald,
                clusters: scheme.and_then(Scheme::clusters).map_or(0, |clusters| clusters + 1),
            };
        }
    }
}

/// What a solver found for one fit, beside its coefficients.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outcome {
    pub count: usize,
    pub log_weight: f64,
    pub rank: usize,
    /// The degrees of freedom that absorbed effects cost.
    pub absorbed: usize,
    /// Zero for a perfect fit.
    pub residual: f64,
    pub explained: f64,
    pub condition: f64,
    pub wald: f64,
    /// Whether rank and residual say nothing about the status, since this is no least-squares fit.
    pub constrained: bool,
    /// Whether such a fit has left out a term. For the others the rank says so.
    pub has_left_out: bool,
    /// Whether its errors need no residuals, so that it may have as many coefficients as rows.
    pub has_fixed_scale: bool,
    /// A status that the estimator has already found.
    pub known_status: Option<Status>,
}

impl Outcome {
    /// A classical least-squares fit.
    #[inline(always)]
    pub fn new(counts: Counts, rank: usize, residual: f64, explained: f64, condition: f64) -> Self {
        let Counts { rows: count, log_weight, .. } = counts;
        Self {
            count,
            log_weight,
            rank,
            residual,
            explained,
            condition,
            absorbed: 0,
            wald: f64::NAN,
            constrained: false,
            has_left_out: false,
            has_fixed_scale: false,
            known_status: None,
        }
    }

    /// Every route ends here, with the result of the tests in `linalg::accuracy`: is each error bound at most
    /// `TOLERANCE`·max(|figure|, its standard error)? If not, this is `None` and the next route must fit it. After the
    /// last route the fit stands, and is ill-conditioned.
    #[inline(always)]
    pub fn verify_accuracy(self, is_accurate: bool, is_last_route: bool) -> Option<Self> {
        let known_status = self.known_status.or((!is_accurate).then_some(Status::IllConditioned));
        (is_accurate || is_last_route).then_some(Self { known_status, ..self })
    }

    /// The residual standard error of a fit that has absorbed nothing.
    #[inline(always)]
    pub fn sigma(&self) -> f64 {
        self.residual / ((self.count - self.rank) as f64).sqrt()
    }

    /// Every estimator and route decides a fit's status here.
    ///
    /// Of the statuses that can apply together, the one that withdraws most comes first: another solution may differ
    /// in any digit, an ill-conditioned one in the later digits, and missing errors or terms show as empty cells.
    #[inline(always)]
    fn status(&self, coefficients: usize, lacks_errors: bool) -> Status {
        let is_collinear = if self.constrained { self.has_left_out } else { self.rank < coefficients };
        let exact = match self.known_status {
            Some(status @ (Status::Saturated | Status::PerfectFit)) => Some(status),
            _ if self.constrained => None,
            _ if !self.has_fixed_scale && self.rank + self.absorbed == self.count => Some(Status::Saturated),
            _ => (self.residual == 0.0).then_some(Status::PerfectFit),
        };
        match (self.known_status, exact) {
            (Some(known_status), _) if !known_status.has_estimates() || known_status == Status::AtBound => known_status,
            (_, Some(exact)) if !is_collinear => exact,
            (Some(known_status @ (Status::NotUnique | Status::IllConditioned)), _) => known_status,
            _ if self.condition > MAX_CONDITION => Status::IllConditioned,
            (known_status, None) if lacks_errors || known_status == Some(Status::NoErrors) => Status::NoErrors,
            _ if is_collinear => Status::Collinear,
            _ => Status::Ok,
        }
    }
}
