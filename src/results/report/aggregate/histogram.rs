//! A histogram of any number of values in bounded memory. Values are rounded only as far as needed, and the result does
//! not depend on their order.

use hashbrown::HashMap;

/// Up to so many distinct values are kept exactly. More keep about three digits, or three of their differences.
const MAX_DISTINCT: usize = 1 << 14;

#[derive(Default)]
pub(crate) struct Histogram {
    /// The counts, keyed by a value's bit pattern without its last `dropped` bits.
    counts: HashMap<u64, usize, foldhash::fast::FixedState>,
    dropped: u32,
    /// The lowest and highest, exactly.
    ends: Option<[f64; 2]>,
}

impl Histogram {
    /// Counts a value, if it is finite.
    #[inline]
    pub fn push(&mut self, value: f64) {
        if !value.is_finite() {
            return;
        }
        let [low, high] = self.ends.unwrap_or([value; 2]);
        self.ends = Some([low.min(value), high.max(value)]);
        // Adding zero turns -0.0 into 0.0.
        *self.counts.entry((value + 0.0).to_bits() >> self.dropped).or_default() += 1;
        if self.counts.len() > 3 * MAX_DISTINCT / 2 {
            let (counts, dropped) = self.rounded();
            self.counts.clear();
            self.counts.extend(counts);
            self.dropped = dropped;
        }
    }

    /// Drops the fewest low bits that leave at most [`MAX_DISTINCT`] bins. Returns the bins and the number of bits
    /// dropped.
    fn rounded(&self) -> (Vec<(u64, usize)>, u32) {
        let mut counts: Vec<(u64, usize)> = self.counts.iter().map(|(&bits, &count)| (bits, count)).collect();
        counts.sort_unstable();
        let mut dropped = self.dropped;
        while counts.len() > MAX_DISTINCT {
            counts.iter_mut().for_each(|(bits, _)| *bits >>= 1);
            counts.dedup_by(|next, kept| {
                kept.1 += if next.0 == kept.0 { next.1 } else { 0 };
                next.0 == kept.0
            });
            dropped += 1;
        }
        (counts, dropped)
    }

    /// `None` if nothing was counted.
    pub fn distribution(&self) -> Option<Distribution> {
        let (ends @ [low, high], (counts, dropped)) = (self.ends?, self.rounded());
        let middle = |bits: u64| if bits == 0 { 0.0 } else { f64::from_bits(bits << dropped | 1 << dropped >> 1) };
        let mut counts: Vec<(f64, usize)> =
            counts.into_iter().map(|(bits, count)| (middle(bits).clamp(low, high), count)).collect();
        counts.sort_by(|a, b| a.0.total_cmp(&b.0));
        Some(Distribution { total: counts.iter().map(|own| own.1).sum(), counts, ends, is_rounded: dropped > 0 })
    }
}

impl FromIterator<f64> for Histogram {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut histogram = Self::default();
        values.into_iter().for_each(|value| histogram.push(value));
        histogram
    }
}

pub(crate) struct Distribution {
    /// Rising values, each with its count.
    pub counts: Vec<(f64, usize)>,
    pub total: usize,
    pub ends: [f64; 2],
    pub is_rounded: bool,
}

impl Distribution {
    /// The quantile by linear interpolation, as R's default (type 7).
    pub fn quantile(&self, probability: f64) -> f64 {
        let value = |place: f64| {
            let mut seen = 0;
            let found = self.counts.iter().find(|(_, count)| {
                seen += count;
                seen > place as usize
            });
            found.map_or(self.ends[1], |own| own.0)
        };
        let place = probability * (self.total - 1) as f64;
        value(place) * (1.0 - place.fract()) + value(place.ceil()) * place.fract()
    }

    /// The range of all but far outliers, which would squeeze the rest of a chart.
    pub fn bulk(&self) -> [f64; 2] {
        let (low, high) = (self.quantile(0.05), self.quantile(0.95));
        if low < high {
            [self.ends[0].max(low - (high - low)), self.ends[1].min(high + (high - low))]
        } else {
            self.ends
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Histogram;
    use crate::base::vectors::scattered;

    #[test]
    fn many_values_keep_their_quantiles_in_any_order() {
        for (middle, width) in [(0.0, 2.0), (1000.0, 1e-6), (-3e300, 1e300)] {
            let values = || (0..60_000).map(|index| middle + width * (scattered(index) - 0.5));
            let [forth, back] = [Histogram::from_iter(values()), Histogram::from_iter(values().rev())]
                .map(|own| own.distribution().unwrap());
            assert!(forth.is_rounded && forth.total == 60_000 && forth.counts == back.counts);
            for probability in [0.05, 0.5, 0.7] {
                assert!((forth.quantile(probability) - (middle + width * (probability - 0.5))).abs() < 3e-4 * width);
            }
        }
    }
}
