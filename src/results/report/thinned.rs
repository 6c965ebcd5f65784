//! Samples that fall in step with nothing. Taking every so many would, wherever a key repeats its
//! levels. They are drawn with a fixed seed, so a report is the same each time.

use std::{collections::BTreeMap, ops::Range};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

/// At most `MOST` of some items, each as likely as any other (Waterman's reservoir).
pub(super) struct Thinned<T, const MOST: usize> {
    pub kept: Vec<T>,
    pub seen: usize,
    random: Xoshiro256PlusPlus,
}

impl<T, const MOST: usize> Default for Thinned<T, MOST> {
    fn default() -> Self {
        Self { kept: Vec::new(), seen: 0, random: Xoshiro256PlusPlus::seed_from_u64(1) }
    }
}

impl<T, const MOST: usize> Thinned<T, MOST> {
    /// Counts an item, and gives its place if it is kept.
    fn offer(&mut self) -> Option<usize> {
        self.seen += 1;
        let place = if self.seen <= MOST { self.seen - 1 } else { self.random.random_range(0..self.seen) };
        (place < MOST).then_some(place)
    }

    pub fn push(&mut self, item: T) {
        if let Some(place) = self.offer() {
            self.put(place, item);
        }
    }

    /// For items that are dear to make: those of `candidates` to keep, by place. Each must then be
    /// [put](Self::put), in that order.
    pub fn draw<C>(&mut self, candidates: impl Iterator<Item = C>) -> BTreeMap<usize, C> {
        let mut drawn = BTreeMap::new();
        drawn.extend(candidates.filter_map(|candidate| Some((self.offer()?, candidate))));
        drawn
    }

    pub fn put(&mut self, place: usize, item: T) {
        match self.kept.get_mut(place) {
            Some(kept) => *kept = item,
            None => self.kept.push(item),
        }
    }
}

/// One row from each of at most `most` equal stretches, in order, and the last row.
pub(super) fn one_from_each_stretch(rows: Range<usize>, most: usize) -> Vec<usize> {
    let (mut random, stride) = (Xoshiro256PlusPlus::seed_from_u64(1), rows.len().div_ceil(most).max(1));
    let pick =
        |start: usize| if start + stride < rows.end { start + random.random_range(0..stride) } else { rows.end - 1 };
    rows.clone().step_by(stride).map(pick).collect()
}
