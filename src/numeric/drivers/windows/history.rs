//! The rows before a chunk, which its expanding windows hold too. They are summed once for all chunks.

use std::{ops::Range, sync::OnceLock};

use super::{
    correction::Corrector,
    decay::Decay,
    pilot::PilotFits,
    rows::WindowRows,
    sliding::{DecayedMoments, RunningMoments},
};
use crate::{
    base::{
        error::{Error, Result},
        parallel::spread,
    },
    numeric::{
        batch::{Batch, segments},
        fits::OutputBlock,
    },
};

/// Values that are read at a time.
const SEGMENT_VALUES: usize = 1 << 15;

/// After so many half-lives, nothing is left of any finite weight.
const MAX_HALF_LIVES: f64 = 2200.0;

/// Pilots that fit the rows up to a checkpoint, and the moments of their residual rows, if any were needed and found.
type PilotCheckpoint = Option<(PilotFits, DecayedMoments)>;

/// One target's sums from the start of one group up to some rows.
pub(crate) struct Checkpoints {
    /// The group's first row, then each sum's end.
    ends: Vec<usize>,
    sums: Vec<DecayedMoments>,
    /// The same for pilots, made once a window needs them; `None` if the job was cancelled meanwhile.
    residual_sums: OnceLock<Option<Vec<PilotCheckpoint>>>,
}

/// The rows of one part before those that are loaded.
pub(super) struct History<'a> {
    pub decay: Decay<'a>,
    pub batch: &'a Batch<'a>,
    pub checkpoints: Option<&'a Checkpoints>,
}

impl Checkpoints {
    /// `ends` has the group's first row, and then the end of each sum.
    pub fn new(batch: &Batch<'_>, decay: Decay<'_>, target: usize, ends: Vec<usize>) -> Result<Self> {
        let history = History { decay, batch, checkpoints: None };
        let pieces = spread(ends.windows(2)).try_map(|ends| history.sum(&[target], None, ends[0]..ends[1]));
        let (mut sums, mut running) = (pieces?, RunningMoments::default());
        for sum in &mut sums {
            running.fold(&history.decay, sum.clone());
            running.total(&history.decay, sum);
        }
        Ok(Self { ends, sums, residual_sums: OnceLock::new() })
    }

    fn ending_at(&self, end: usize) -> Option<usize> {
        self.ends[1..].binary_search(&end).ok()
    }
}

impl<'a> History<'a> {
    /// The sum of all rows before `end`, if there is a checkpoint.
    pub fn before(&self, end: usize) -> Option<&'a DecayedMoments> {
        self.checkpoints.and_then(|checkpoints| checkpoints.sums.get(checkpoints.ending_at(end)?))
    }

    /// Like [`Self::before`], for the residuals of pilots that `corrector` accepts. `output` is overwritten.
    pub fn residuals_before(
        &self,
        end: usize,
        corrector: &mut Corrector<'_>,
        output: &mut OutputBlock<'_>,
    ) -> Result<Option<&'a (PilotFits, DecayedMoments)>> {
        let Some((checkpoints, index)) =
            self.checkpoints.and_then(|checkpoints| Some((checkpoints, checkpoints.ending_at(end)?)))
        else {
            return Ok(None);
        };
        let all = checkpoints.residual_sums.get_or_init(|| self.sum_residuals(checkpoints, corrector, output).ok());
        Ok(all.as_ref().ok_or(Error::Cancelled)?[index].as_ref())
    }

    /// Pilots are kept for as long as they give accurate fits. A longer window's fit moves less, so new ones get ever
    /// rarer.
    fn sum_residuals(
        &self,
        checkpoints: &Checkpoints,
        corrector: &mut Corrector<'_>,
        output: &mut OutputBlock<'_>,
    ) -> Result<Vec<PilotCheckpoint>> {
        let (mut all, targets) = (Vec::<PilotCheckpoint>::new(), corrector.part.targets);
        for (ends, DecayedMoments { moments, .. }) in checkpoints.ends.windows(2).zip(&checkpoints.sums) {
            let mut kept = all.last().cloned().flatten();
            if let Some((pilots, sum)) = &mut kept {
                sum.merge(&self.decay, &self.sum(targets, Some(pilots), ends[0]..ends[1])?);
            }
            if !kept.as_ref().is_some_and(|(pilots, sum)| corrector.try_fit(moments, pilots, &sum.moments, output)) {
                let mut sum = DecayedMoments::default();
                let found = corrector.search(moments, output, |pilots| {
                    sum = self.sum(targets, Some(pilots), checkpoints.ends[0]..ends[1])?;
                    Ok(sum.moments.clone())
                })?;
                kept = found.map(|pilots| (pilots, sum));
            }
            all.push(kept);
        }
        Ok(all)
    }

    /// Reads and sums some rows, or their residual rows. The counts of the latter may lack rows that have no weight
    /// left.
    pub fn sum(&self, targets: &[usize], pilots: Option<&PilotFits>, span: Range<usize>) -> Result<DecayedMoments> {
        let [mut original, mut residuals]: [WindowRows; 2] = Default::default();
        let (mut running, mut sum) = (None, DecayedMoments::default());
        let has_weight = |rows: &Range<usize>| {
            pilots.is_none() || rows.is_empty() || self.decay.half_lives(rows.end - 1, span.end - 1) < MAX_HALF_LIVES
        };
        for segment in segments(span.clone(), SEGMENT_VALUES.div_ceil(self.batch.coefficients() + 1)).filter(has_weight)
        {
            self.batch.progress.proceed()?;
            original.load(self.batch, targets, segment.clone());
            if let Some(pilots) = pilots {
                pilots.begin(segment.start, &mut residuals);
                pilots.extend(&original, segment.end, &mut residuals);
            }
            let rows = if pilots.is_some() { &residuals } else { &original };
            let running = running.get_or_insert_with(|| RunningMoments::new(rows, segment.start));
            segment.for_each(|row| running.push(&self.decay, rows, row));
        }
        running.inspect(|running| running.total(&self.decay, &mut sum));
        Ok(sum)
    }
}
