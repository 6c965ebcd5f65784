//! The rows before a chunk, which its expanding windows hold too. They are summed once for all chunks.

use std::{ops::Range, sync::OnceLock};

use super::{
    basis::Basis,
    decay::Decay,
    judge::Judge,
    rows::Rows,
    slider::{Running, Stamped},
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
const FORGOTTEN: f64 = 2200.0;

/// A sum in a basis that answers it, if one was needed and found.
type InBasis = Option<(Basis, Stamped)>;

/// One target's sums from the start of one group up to some rows.
pub(crate) struct Checkpoints {
    /// The group's first row, then each sum's end.
    ends: Vec<usize>,
    sums: Vec<Stamped>,
    /// The same sums, made once a window needs one; `None` if the job was cancelled meanwhile.
    rebased: OnceLock<Option<Vec<InBasis>>>,
}

/// One part's way to its earlier rows.
pub(super) struct History<'a> {
    pub decay: Decay<'a>,
    pub batch: &'a Batch<'a>,
    pub checkpoints: Option<&'a Checkpoints>,
}

impl Checkpoints {
    /// `ends` has the group's first row, and then the end of each sum.
    pub fn new(batch: &Batch<'_>, decay: Decay<'_>, target: usize, ends: Vec<usize>) -> Result<Self> {
        let history = History { decay, batch, checkpoints: None };
        let own = spread(ends.windows(2)).try_map(|ends| history.sum(&[target], None, ends[0]..ends[1]));
        let (mut sums, mut running) = (own?, Running::default());
        for sum in &mut sums {
            running.fold(&history.decay, sum.clone());
            running.total(&history.decay, sum);
        }
        Ok(Self { ends, sums, rebased: OnceLock::new() })
    }

    fn ending_at(&self, end: usize) -> Option<usize> {
        self.ends[1..].binary_search(&end).ok()
    }
}

impl<'a> History<'a> {
    /// The sum of all rows before `end`, if there is a checkpoint.
    pub fn before(&self, end: usize) -> Option<&'a Stamped> {
        self.checkpoints.and_then(|own| own.sums.get(own.ending_at(end)?))
    }

    /// Like [`Self::before`], in a basis that `judge` accepts. `output` is written over.
    pub fn rebased(
        &self,
        end: usize,
        judge: &mut Judge<'_>,
        output: &mut OutputBlock<'_>,
    ) -> Result<Option<&'a (Basis, Stamped)>> {
        let Some((own, index)) = self.checkpoints.and_then(|own| Some((own, own.ending_at(end)?))) else {
            return Ok(None);
        };
        let all = own.rebased.get_or_init(|| self.rebase(own, judge, output).ok());
        Ok(all.as_ref().ok_or(Error::Cancelled)?[index].as_ref())
    }

    /// A basis is kept as long as it answers. A longer window's line moves less, so new ones get ever rarer.
    fn rebase(&self, own: &Checkpoints, judge: &mut Judge<'_>, output: &mut OutputBlock<'_>) -> Result<Vec<InBasis>> {
        let (mut all, targets) = (Vec::<InBasis>::new(), judge.part.targets);
        for (ends, Stamped { moments, .. }) in own.ends.windows(2).zip(&own.sums) {
            let mut kept = all.last().cloned().flatten();
            if let Some((basis, sum)) = &mut kept {
                sum.absorb(&self.decay, &self.sum(targets, Some(basis), ends[0]..ends[1])?);
            }
            if !kept.as_ref().is_some_and(|(basis, sum)| judge.answer(moments, basis, &sum.moments, output)) {
                let mut sum = Stamped::default();
                let found = judge.search(moments, output, |basis| {
                    sum = self.sum(targets, Some(basis), own.ends[0]..ends[1])?;
                    Ok(sum.moments.clone())
                })?;
                kept = found.map(|basis| (basis, sum));
            }
            all.push(kept);
        }
        Ok(all)
    }

    /// Reads and sums some rows. In a `basis`, the counts may lack rows that have no weight left.
    pub fn sum(&self, targets: &[usize], basis: Option<&Basis>, span: Range<usize>) -> Result<Stamped> {
        let [mut real, mut rebased]: [Rows; 2] = Default::default();
        let (mut running, mut sum) = (None, Stamped::default());
        let counts = |rows: &Range<usize>| {
            basis.is_none() || rows.is_empty() || self.decay.half_lives(rows.end - 1, span.end - 1) < FORGOTTEN
        };
        for segment in segments(span.clone(), SEGMENT_VALUES.div_ceil(self.batch.coefficients() + 1)).filter(counts) {
            self.batch.progress.proceed()?;
            real.load(self.batch, targets, segment.clone());
            if let Some(basis) = basis {
                basis.begin(segment.start, &mut rebased);
                basis.extend(&real, segment.end, &mut rebased);
            }
            let rows = if basis.is_some() { &rebased } else { &real };
            let running = running.get_or_insert_with(|| Running::new(rows, segment.start));
            segment.for_each(|row| running.push(&self.decay, rows, row));
        }
        running.inspect(|running| running.total(&self.decay, &mut sum));
        Ok(sum)
    }
}
