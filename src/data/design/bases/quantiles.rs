//! Selects order statistics by repeated histogram passes, in little memory.

use super::{
    GroupValues,
    sample::{HELD_ROWS, ValueRange},
};
use crate::base::vectors::vectorised;

/// The most bins whose counts fit in the L1 cache.
const MAX_BINS: usize = 4096;

/// Up to this many values are sorted, which is faster than another pass.
const SORTED: usize = 64;

/// Equal bins over a range of values, and one extra bin for the values outside it.
#[derive(Clone, Copy)]
struct Bins {
    extent: ValueRange,
    count: usize,
}

impl Bins {
    fn new(extent: ValueRange) -> Self {
        Self { extent, count: (extent.count / 2).clamp(2, MAX_BINS) }
    }

    /// The bin of each value. The highest and the lowest value are always in different bins, so every pass narrows the
    /// range.
    fn of(self, values: &[f64]) -> Vec<u32> {
        // Adding 2⁵² rounds a small non-negative number to an integer, which is left in the low bits.
        const WHOLE: f64 = (1_u64 << 52) as f64;
        let (ValueRange { low, high, .. }, last, mut bins) =
            (self.extent, (self.count - 1) as f64, vec![0; values.len()]);
        // Halve the ends before subtracting, since `high - low` could overflow.
        let per_half = (last / (high / 2.0 - low / 2.0)).min(f64::MAX);
        vectorised(
            #[inline(always)]
            || {
                for (bin, &value) in bins.iter_mut().zip(values) {
                    let place = if value < high { (value / 2.0 - low / 2.0) * per_half } else { last };
                    *bin = (if (low <= value) & (value <= high) { place } else { last + 1.0 } + WHOLE).to_bits() as u32;
                }
            },
        );
        bins
    }

    fn members(self, values: &[f64], wanted: impl Fn(usize) -> bool) -> Vec<f64> {
        let bins = self.of(values);
        let mut members = Vec::with_capacity(SORTED);
        // Select without branches: few values are wanted, but a branch on each would be mispredicted.
        for (values, bins) in values.chunks(SORTED).zip(bins.chunks(SORTED)) {
            let (mut found, mut count) = ([0.0; SORTED], 0);
            for (&value, &bin) in values.iter().zip(bins) {
                found[count % SORTED] = value;
                count += usize::from(wanted(bin as usize));
            }
            members.extend_from_slice(&found[..count]);
        }
        members
    }
}

/// Appends the value at each of the `ranks`, which rise and count from zero among the sample's values in `extent`.
pub(super) fn select(sample: &GroupValues<'_>, extent: ValueRange, ranks: &[usize], out: &mut Vec<f64>) {
    if extent.low >= extent.high {
        return out.extend(ranks.iter().map(|_| extent.low));
    }
    let bins = Bins::new(extent);
    let count = |values: &[f64]| {
        let mut counts = vec![0_usize; bins.count + 1];
        bins.of(values).into_iter().for_each(|bin| counts[bin as usize] += 1);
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
    let is_sorted = pool.len() <= SORTED;
    if is_sorted {
        pool.sort_unstable_by(f64::total_cmp);
    }
    let mut rest = &mut pool[..];
    for same in places.chunk_by(|a, b| a.0 == b.0) {
        let (bin, ranks) = (same[0].0, same.iter().map(|&(_, rank)| rank));
        if !pooled[bin] {
            let inner =
                sample.fold(&|values| ValueRange::of(&bins.members(values, |own| own == bin)), &ValueRange::join);
            select(sample, inner, &ranks.collect::<Vec<_>>(), out);
            continue;
        }
        if counts[bin] > rest.len() {
            // The work was cancelled between the passes.
            out.extend(ranks.map(|_| f64::NAN));
            continue;
        }
        let nth = |values: &mut [f64], rank: usize| {
            if is_sorted { values[rank] } else { *values.select_nth_unstable_by(rank, f64::total_cmp).1 }
        };
        nth(rest, counts[bin] - 1);
        let own;
        (own, rest) = rest.split_at_mut(counts[bin]);
        out.extend(ranks.map(|rank| nth(own, rank)));
    }
}
