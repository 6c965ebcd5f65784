//! Two ways to keep a few of many items: the best, and some at random.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

/// The `MAX` items with the lowest rank, in rising order, and at most one for each owner. A tie keeps the earlier
/// item.
pub(crate) struct TopK<R, T, const MAX: usize>(Vec<(R, u64, T)>);

impl<R, T, const MAX: usize> Default for TopK<R, T, MAX> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<R: PartialOrd, T, const MAX: usize> TopK<R, T, MAX> {
    #[inline]
    pub fn offer(&mut self, rank: R, owner: u64, item: impl FnOnce() -> T) {
        if self.0.get(MAX - 1).is_some_and(|worst| worst.0 <= rank)
            || self.0.iter().any(|kept| kept.1 == owner && kept.0 <= rank)
        {
            return;
        }
        self.0.retain(|kept| kept.1 != owner);
        self.0.insert(self.0.partition_point(|kept| kept.0 <= rank), (rank, owner, item()));
        self.0.truncate(MAX);
    }

    pub fn of(&mut self, owner: u64) -> Option<&mut T> {
        self.0.iter_mut().find(|kept| kept.1 == owner).map(|kept| &mut kept.2)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.0.iter().map(|kept| &kept.2)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|kept| &mut kept.2)
    }
}

/// A uniform random sample of at most `MAX` items (reservoir sampling, Waterman's Algorithm R). Taking every n-th item
/// could alias with a periodic key. The seed is fixed, so a report is the same each time.
pub(crate) struct Reservoir<T, const MAX: usize> {
    pub kept: Vec<T>,
    pub seen: usize,
    random: Xoshiro256PlusPlus,
}

impl<T, const MAX: usize> Default for Reservoir<T, MAX> {
    fn default() -> Self {
        Self { kept: Vec::new(), seen: 0, random: Xoshiro256PlusPlus::seed_from_u64(1) }
    }
}

impl<T, const MAX: usize> Reservoir<T, MAX> {
    #[inline]
    pub fn push(&mut self, item: T) {
        self.seen += 1;
        if self.seen <= MAX {
            self.kept.push(item);
        } else if let Some(kept) = self.kept.get_mut(self.random.random_range(0..self.seen)) {
            *kept = item;
        }
    }
}
