//! Two ways to keep a few of many items: the best, and some at random.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

/// The `MOST` items of the lowest rank, in that order, with at most one of each owner. Of equals, the first stays.
pub(crate) struct TopK<R, T, const MOST: usize>(Vec<(R, u64, T)>);

impl<R, T, const MOST: usize> Default for TopK<R, T, MOST> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<R: PartialOrd, T, const MOST: usize> TopK<R, T, MOST> {
    #[inline]
    pub fn offer(&mut self, rank: R, owner: u64, item: impl FnOnce() -> T) {
        if self.0.get(MOST - 1).is_some_and(|worst| worst.0 <= rank)
            || self.0.iter().any(|kept| kept.1 == owner && kept.0 <= rank)
        {
            return;
        }
        self.0.retain(|kept| kept.1 != owner);
        self.0.insert(self.0.partition_point(|kept| kept.0 <= rank), (rank, owner, item()));
        self.0.truncate(MOST);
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

/// At most `MOST` of some items, each as likely as any other (Waterman's reservoir). Taking every so many would fall
/// in step with a key that repeats its levels. The seed is fixed, so a report is the same each time.
pub(crate) struct Reservoir<T, const MOST: usize> {
    pub kept: Vec<T>,
    pub seen: usize,
    random: Xoshiro256PlusPlus,
}

impl<T, const MOST: usize> Default for Reservoir<T, MOST> {
    fn default() -> Self {
        Self { kept: Vec::new(), seen: 0, random: Xoshiro256PlusPlus::seed_from_u64(1) }
    }
}

impl<T, const MOST: usize> Reservoir<T, MOST> {
    #[inline]
    pub fn push(&mut self, item: T) {
        self.seen += 1;
        if self.seen <= MOST {
            self.kept.push(item);
        } else if let Some(kept) = self.kept.get_mut(self.random.random_range(0..self.seen)) {
            *kept = item;
        }
    }
}
