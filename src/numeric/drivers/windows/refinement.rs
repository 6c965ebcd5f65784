//! Perfect, nearly perfect and collinear windows, whose own moments have too few digits. A second set of sliding
//! moments holds the residuals of [`PilotFits`], so that these windows need no pass over their rows either.

use std::ops::Range;

use super::{
    correction::Corrector,
    history::History,
    pilot::PilotFits,
    rows::WindowRows,
    sliding::{DecayedMoments, SlidingMoments},
};
use crate::{
    base::error::Result,
    numeric::{fits::OutputBlock, moments::Moments},
};

/// Residual rows that are made before a window needs them.
const AHEAD_ROWS: usize = 32;

/// Refines those windows of one part that it is asked for.
pub(super) struct WindowRefiner<'a> {
    corrector: Corrector<'a>,
    pilots: Option<PilotFits>,
    sums: ResidualMoments<'a>,
    /// Exponential backoff: the windows to skip before the next search for pilots, and the number to skip after the
    /// next failure. So data that no pilot helps pays little.
    waiting: usize,
    pause: usize,
}

/// The windows' moments of the pilots' residual rows.
struct ResidualMoments<'a> {
    history: &'a History<'a>,
    original: &'a WindowRows,
    rows: WindowRows,
    sliding: SlidingMoments,
}

impl ResidualMoments<'_> {
    /// Starts at `window`. `earlier` sums those of its rows that come before the loaded ones.
    fn restart(&mut self, pilots: &PilotFits, window: &Range<usize>, earlier: Option<&DecayedMoments>) {
        pilots.begin(window.start.max(self.original.span.start), &mut self.rows);
        self.sliding.restart(&self.rows, earlier);
    }

    fn of(&mut self, pilots: &PilotFits, window: &Range<usize>) -> Result<&Moments> {
        if !(self.rows.span.start..=self.rows.span.end).contains(&window.start.max(self.original.span.start)) {
            self.restart(pilots, window, None);
        }
        if window.end > self.rows.span.end {
            pilots.extend(self.original, self.original.span.end.min(window.end + AHEAD_ROWS), &mut self.rows);
        }
        let History { decay, batch, .. } = self.history;
        self.sliding.slide(decay, &self.rows, window.clone(), &batch.progress).map(|moments| &*moments)
    }
}

impl<'a> WindowRefiner<'a> {
    /// `original` holds the part's rows, from the first that no checkpoint of `history` has summed.
    pub fn new(
        mut corrector: Corrector<'a>,
        history: &'a History<'a>,
        original: &'a WindowRows,
        output: &mut OutputBlock<'_>,
    ) -> Result<Self> {
        let mut sums =
            ResidualMoments { history, original, rows: WindowRows::default(), sliding: SlidingMoments::default() };
        let inherited = history.residuals_before(original.span.start, &mut corrector, output)?;
        inherited.inspect(|(pilots, earlier)| sums.restart(pilots, &original.span, Some(earlier)));
        Ok(Self { corrector, pilots: inherited.map(|(pilots, _)| pilots.clone()), sums, waiting: 0, pause: 0 })
    }

    /// Writes the fits of a window that has these `moments`, and tells whether they are accurate.
    pub fn try_fit(&mut self, window: &Range<usize>, moments: &Moments, output: &mut OutputBlock<'_>) -> Result<bool> {
        let Self { corrector, sums, .. } = self;
        if let Some(pilots) = &self.pilots
            && corrector.try_fit(moments, pilots, sums.of(pilots, window)?, output)
        {
            return Ok(true);
        }
        if self.waiting > 0 {
            self.waiting -= 1;
            return Ok(false);
        }
        let (unloaded, targets) = (window.start..window.start.max(sums.original.span.start), corrector.part.targets);
        self.pilots = corrector.search(moments, output, |pilots| {
            let earlier = (!unloaded.is_empty()).then(|| sums.history.sum(targets, Some(pilots), unloaded.clone()));
            sums.restart(pilots, window, earlier.transpose()?.as_ref());
            sums.of(pilots, window).cloned()
        })?;
        (self.waiting, self.pause) = if self.pilots.is_some() { (0, 0) } else { (self.pause, 2 * self.pause + 1) };
        Ok(self.pilots.is_some())
    }
}
