//! One group's counts, and the choice of the genes that have enough of them (Chen, Lun and Smyth 2016).

use super::super::orthonormal::{order_statistics, sort_key};
use crate::{
    base::vectors::{add_multiple, sift},
    numeric::batch::{Batch, Columns, Part, Sample, TEXT_EPSILON},
};

/// The defaults of edgeR's `filterByExpr`. A gene needs the first count, at the median library size, in as many samples as
/// the smallest arm has, and the second in all samples together.
const MIN_COUNT: f64 = 10.0;
const MIN_TOTAL: f64 = 15.0;

/// Of an arm's samples beyond the first number, only this fraction need the count.
const LARGE_ARM: f64 = 10.0;
const MIN_FRACTION: f64 = 0.7;

pub(super) struct GroupCounts {
    /// The design of the usable rows.
    pub sample: Sample,
    pub intercept: bool,
    pub epsilons: Vec<f64>,
    pub targets: usize,
    /// One target's after another's.
    pub counts: Vec<f64>,
    /// Each sample's sum.
    pub totals: Vec<f64>,
}

/// Why a group's targets are not counts. Samples are numbered from 1 among the group's rows.
pub(crate) enum BadCount {
    Value { target: usize, sample: usize, value: f64 },
    EmptySample(usize),
}

impl BadCount {
    /// `group` follows the sample's number, as " of group 3" would.
    pub fn describe(&self, name: impl Fn(usize) -> String, group: &str) -> String {
        match *self {
            Self::Value { target, sample, value } if value.is_nan() => {
                format!("{} is missing in sample {sample}{group}", name(target))
            }
            Self::Value { target, sample, value } => format!("{} is {value} in sample {sample}{group}", name(target)),
            Self::EmptySample(sample) => format!("sample {sample}{group} has none; leave it out"),
        }
    }
}

/// The first group whose targets are not counts, with the reason.
pub(crate) fn find_bad_count(batch: &Batch<'_>) -> Option<(usize, BadCount)> {
    (0..batch.group_count()).find_map(|group| Some((group, GroupCounts::read(batch, group).err()?)))
}

impl GroupCounts {
    pub fn read(batch: &Batch<'_>, group: usize) -> Result<Self, BadCount> {
        let (rows, targets) = (batch.rows_of(group), batch.targets.width());
        // One missing count must not make its row unusable, so the design is read with a target of zeros.
        let zeros = Columns::stacked(&batch.offsets, |_| 0, vec![TEXT_EPSILON], |_, _, _, out| out.fill(0.0));
        let mut sample = Sample::read(&Batch { targets: zeros, ..batch.clone() }, Part::new(group, &[0]));
        let mut counts = vec![0.0; targets * rows.len() * usize::from(sample.rows() > 0)];
        if sample.rows() > 0 {
            batch.targets.0.read(0..targets, rows.clone(), &mut counts);
            sample.has_row.iter().for_each(|has_row| sift(&mut counts, has_row));
        }
        // A row that lacks a label has every target missing, as has a sample that was not sequenced.
        let has_count = |row: usize| counts[row..].iter().step_by(sample.rows()).any(|count| !count.is_nan());
        let is_counted = Vec::from_iter((0..sample.rows()).map(has_count));
        if is_counted.contains(&false) {
            sift(&mut counts, &is_counted);
            sample.retain(&is_counted);
        }
        let (samples, mut totals) = (sample.rows(), vec![0.0; sample.rows()]);
        counts.chunks_exact(samples.max(1)).for_each(|own| add_multiple(&mut totals, 1.0, own));
        let number = |at: usize| {
            let mut usable =
                (1..=rows.len()).filter(|row| sample.has_row.as_ref().is_none_or(|has_row| has_row[row - 1]));
            usable.nth(at).unwrap_or_default()
        };
        if let Some(at) = counts.iter().position(|count| !(0.0..f64::INFINITY).contains(count)) {
            return Err(BadCount::Value { target: at / samples, sample: number(at % samples), value: counts[at] });
        } else if let Some(at) = totals.iter().position(|total| *total == 0.0) {
            return Err(BadCount::EmptySample(number(at)));
        }
        Ok(Self { sample, intercept: batch.intercept, epsilons: batch.terms.epsilons(), targets, counts, totals })
    }

    /// Keeps the counts of the genes that have enough, and returns those genes. The smallest arm has 1 / `max_leverage`
    /// samples.
    pub fn keep_expressed(&mut self, max_leverage: f64) -> Vec<usize> {
        let (samples, arm) = (self.totals.len(), 1.0 / max_leverage);
        // The leverage has a rounding error, which must not raise a whole number of samples.
        let needed = arm.min(LARGE_ARM + (arm - LARGE_ARM) * MIN_FRACTION) - 1e-9;
        let cutoff = MIN_COUNT / quantile(self.totals.iter().copied(), 0.5) * 1e6;
        let is_expressed = |counts: &[f64]| {
            let enough =
                counts.iter().zip(&self.totals).filter(|(count, total)| *count * 1e6 / *total >= cutoff).count();
            enough as f64 >= needed && counts.iter().sum::<f64>() >= MIN_TOTAL
        };
        let kept =
            Vec::from_iter((0..self.targets).filter(|&gene| is_expressed(&self.counts[gene * samples..][..samples])));
        self.totals.fill(0.0);
        for (place, &gene) in kept.iter().enumerate() {
            self.counts.copy_within(gene * samples..(gene + 1) * samples, place * samples);
            add_multiple(&mut self.totals, 1.0, &self.counts[place * samples..]);
        }
        self.counts.truncate(kept.len() * samples);
        kept
    }
}

/// R's default quantile of at least one value.
pub(super) fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut keys = Vec::from_iter(values.map(sort_key));
    let place = share * (keys.len() - 1) as f64;
    let [below, above] = order_statistics(&mut keys, place as usize);
    below + place.fract() * (above - below)
}
