//! Windows that step 1 cannot answer from their own moments: perfect, nearly perfect and collinear
//! ones. A second slider sums them in another [`Basis`], so that they need no pass over their rows.

use std::ops::Range;

use super::{
    basis::Basis,
    history::History,
    judge::Judge,
    rows::Rows,
    slider::{Slider, Stamped},
};
use crate::{
    base::error::Result,
    numeric::{fits::OutputBlock, moments::Moments},
};

/// Rows that are brought into the basis before a window needs them.
const AHEAD_ROWS: usize = 32;

/// Follows the windows of one part, as far as it is asked to.
pub(super) struct Rebased<'a> {
    judge: Judge<'a>,
    basis: Option<Basis>,
    sums: Sums<'a>,
    /// The windows that are to go by before the next search, and the number after the next failure.
    /// It doubles, so that data which no basis helps pays little.
    waiting: usize,
    pause: usize,
}

/// The windows' moments in a basis.
struct Sums<'a> {
    history: &'a History<'a>,
    real: &'a Rows,
    rows: Rows,
    slider: Slider,
}

impl Sums<'_> {
    /// Starts at `window`. `earlier` sums those of its rows that come before the loaded ones.
    fn restart(&mut self, basis: &Basis, window: &Range<usize>, earlier: Option<&Stamped>) {
        basis.begin(window.start.max(self.real.span.start), &mut self.rows);
        self.slider.restart(&self.rows, earlier);
    }

    fn of(&mut self, basis: &Basis, window: &Range<usize>) -> Result<&Moments> {
        if window.start > self.rows.span.end {
            self.restart(basis, window, None);
        }
        if window.end > self.rows.span.end {
            basis.extend(self.real, self.real.span.end.min(window.end + AHEAD_ROWS), &mut self.rows);
        }
        let History { decay, batch, .. } = self.history;
        self.slider.slide(decay, &self.rows, window.clone(), &batch.progress).map(|moments| &*moments)
    }
}

impl<'a> Rebased<'a> {
    /// `real` holds the part's rows, from the first that no checkpoint of `history` has summed.
    pub fn new(
        mut judge: Judge<'a>,
        history: &'a History<'a>,
        real: &'a Rows,
        output: &mut OutputBlock<'_>,
    ) -> Result<Self> {
        let mut sums = Sums { history, real, rows: Rows::default(), slider: Slider::default() };
        let inherited = history.rebased(real.span.start, &mut judge, output)?;
        inherited.inspect(|(basis, earlier)| sums.restart(basis, &real.span, Some(earlier)));
        Ok(Self { judge, basis: inherited.map(|(basis, _)| basis.clone()), sums, waiting: 0, pause: 0 })
    }

    /// Answers a window that has these `moments`, and tells whether it could.
    pub fn answer(&mut self, window: &Range<usize>, moments: &Moments, output: &mut OutputBlock<'_>) -> Result<bool> {
        let Self { judge, sums, .. } = self;
        if let Some(basis) = &self.basis
            && judge.answer(moments, basis, sums.of(basis, window)?, output)
        {
            return Ok(true);
        }
        if self.waiting > 0 {
            self.waiting -= 1;
            return Ok(false);
        }
        let (unloaded, targets) = (window.start..window.start.max(sums.real.span.start), judge.part.targets);
        self.basis = judge.search(moments, output, |basis| {
            let earlier = (!unloaded.is_empty()).then(|| sums.history.sum(targets, Some(basis), unloaded.clone()));
            sums.restart(basis, window, earlier.transpose()?.as_ref());
            sums.of(basis, window).cloned()
        })?;
        (self.waiting, self.pause) = if self.basis.is_some() { (0, 0) } else { (self.pause, 2 * self.pause + 1) };
        Ok(self.basis.is_some())
    }
}
