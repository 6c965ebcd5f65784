//! The values at some ranks of a sample, from a few passes over it and little memory.

use super::{
    Sample,
    sample::{Extent, HELD_ROWS},
};

/// With more, the counts would leave the first level of cache.
const MOST_BINS: usize = 4096;

/// Cuts an extent into equal bins. What lies outside is in one more.
#[derive(Clone, Copy)]
struct Bins {
    extent: Extent,
    count: usize,
    per_half: f64,
}

impl Bins {
    fn new(extent: Extent) -> Self {
        let count = extent.count.clamp(2, MOST_BINS);
        // The whole range may be too large for a number.
        Self { extent, count, per_half: count as f64 / (extent.high / 2.0 - extent.low / 2.0) }
    }

    #[inline(always)]
    fn of(self, value: f64) -> usize {
        let Extent { low, high, .. } = self.extent;
        let place = (value / 2.0 - low / 2.0) * self.per_half;
        // The highest is never with the lowest, so that every pass narrows the search.
        let bin = if value < high { (place as u32).min(self.count as u32 - 1) } else { self.count as u32 - 1 };
        if (low..=high).contains(&value) { bin as usize } else { self.count }
    }

    fn members(self, values: &[f64], wanted: impl Fn(usize) -> bool) -> Vec<f64> {
        values.iter().copied().filter(|&value| wanted(self.of(value))).collect()
    }
}

/// Appends the value at each of the `ranks`, which rise and count from zero among the sample's values in `extent`.
pub(super) fn select(sample: &Sample<'_>, extent: Extent, ranks: &[usize], out: &mut Vec<f64>) {
    if extent.low >= extent.high {
        return out.extend(ranks.iter().map(|_| extent.low));
    }
    let bins = Bins::new(extent);
    let count = |values: &[f64]| {
        let mut counts = vec![0_usize; bins.count + 1];
        values.iter().for_each(|&value| counts[bins.of(value)] += 1);
        counts
    };
    let counts = sample.fold(&count, &|a, b| a.into_iter().zip(b).map(|(a, b)| a + b).collect());

    // Each rank's bin and its place there. The bins that are small enough go into one pool.
    let (mut pooled, mut places) = (vec![false; bins.count + 1], Vec::with_capacity(ranks.len()));
    let (mut bin, mut below) = (0, 0);
    for &rank in ranks {
        while bin < bins.count && below + counts[bin] <= rank {
            (bin, below) = (bin + 1, below + counts[bin]);
        }
        pooled[bin] = bin < bins.count && counts[bin] <= HELD_ROWS;
        places.push((bin, rank - below));
    }
    let mut pool = sample.fold(&|values| bins.members(values, |bin| pooled[bin]), &|mut all, more| {
        all.extend(more);
        all
    });
    let mut rest = &mut pool[..];
    for same in places.chunk_by(|a, b| a.0 == b.0) {
        let (bin, ranks) = (same[0].0, same.iter().map(|&(_, rank)| rank));
        if !pooled[bin] {
            let inner = sample.fold(&|values| Extent::of(&bins.members(values, |own| own == bin)), &Extent::join);
            select(sample, inner, &ranks.collect::<Vec<_>>(), out);
            continue;
        }
        if counts[bin] > rest.len() {
            // The work was cancelled between the passes.
            out.extend(ranks.map(|_| f64::NAN));
            continue;
        }
        rest.select_nth_unstable_by(counts[bin] - 1, f64::total_cmp);
        let own;
        (own, rest) = rest.split_at_mut(counts[bin]);
        out.extend(ranks.map(|rank| *own.select_nth_unstable_by(rank, f64::total_cmp).1));
    }
}
