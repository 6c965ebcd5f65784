//! Work on all threads.
//!
//! Rayon's iterators are compiled anew for each closure, at some 30 kB of code each. So work that
//! comes in pieces goes through [`spread`], which compiles them once. They remain for sorts and for single values.

use std::{
    ops::Range,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rayon::prelude::*;

use crate::base::error::Result;

/// Items to process in parallel. Taking an item costs a lock, so each should be more work than that.
pub(crate) struct ParallelItems<A> {
    items: Vec<A>,
    /// The fewest and the most items that one thread takes in a row.
    grain: [usize; 2],
}

pub(crate) fn spread<A: Send>(items: impl IntoIterator<Item = A>) -> ParallelItems<A> {
    ParallelItems { items: items.into_iter().collect(), grain: [1, usize::MAX] }
}

impl<A: Send> ParallelItems<A> {
    /// Makes a thread take at least `items` items at a time, which suits cheap items.
    pub fn at_least(self, items: usize) -> Self {
        Self { grain: [items, usize::MAX], ..self }
    }

    /// Makes a thread take one item at a time, which balances expensive items of unequal size.
    pub fn singly(self) -> Self {
        Self { grain: [1, 1], ..self }
    }

    pub fn for_each(self, work: impl Fn(A) + Sync) {
        self.map(work);
    }

    pub fn try_for_each(self, work: impl Fn(A) -> Result<()> + Sync) -> Result<()> {
        self.try_map(work).map(drop)
    }

    pub fn map<B: Send>(self, work: impl Fn(A) -> B + Sync) -> Vec<B> {
        self.map_with(|| (), |(), item| work(item))
    }

    pub fn try_map<B: Send>(self, work: impl Fn(A) -> Result<B> + Sync) -> Result<Vec<B>> {
        self.try_map_with(|| (), |(), item| work(item))
    }

    /// Maps the items in order. `scratch` is called once for each consecutive run that a thread takes.
    pub fn map_with<S, B: Send>(self, scratch: impl Fn() -> S + Sync, work: impl Fn(&mut S, A) -> B + Sync) -> Vec<B> {
        self.map_until(|_| false, scratch, work)
    }

    /// The results in order, or the error of the earliest item that fails.
    pub fn try_map_with<S, B: Send>(
        self,
        scratch: impl Fn() -> S + Sync,
        work: impl Fn(&mut S, A) -> Result<B> + Sync,
    ) -> Result<Vec<B>> {
        self.map_until(Result::is_err, scratch, work).into_iter().collect()
    }

    /// Maps the items in order, and starts no item that comes after one whose result `fails`.
    fn map_until<S, B: Send>(
        self,
        fails: impl Fn(&B) -> bool + Sync,
        scratch: impl Fn() -> S + Sync,
        work: impl Fn(&mut S, A) -> B + Sync,
    ) -> Vec<B> {
        let slots: Vec<_> = self.items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
        let failed = AtomicUsize::new(usize::MAX);
        in_runs(slots.len(), self.grain, &|run| {
            let mut scratch = scratch();
            for place in run.take_while(|&place| place < failed.load(Relaxed)) {
                let (item, result) = &mut *slots[place].lock().unwrap_or_else(PoisonError::into_inner);
                *result = item.take().map(|item| work(&mut scratch, item));
                if result.as_ref().is_some_and(&fails) {
                    failed.fetch_min(place, Relaxed);
                }
            }
        });
        slots.into_iter().filter_map(|slot| slot.into_inner().unwrap_or_else(PoisonError::into_inner).1).collect()
    }
}

/// Cuts `0..count` into runs as idle threads ask for them.
fn in_runs(count: usize, [least, most]: [usize; 2], work: &(dyn Fn(Range<usize>) + Sync)) {
    let places = (0..count).into_par_iter().with_min_len(least).with_max_len(most);
    let runs = places.fold(|| count..0, |run, place| run.start.min(place)..place + 1);
    runs.filter(|run| !run.is_empty()).for_each(work);
}

/// [`rayon::join`], compiled once.
pub(crate) fn join<A: Send, B: Send>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B + Send) -> (A, B) {
    type Job<'a> = Box<dyn FnOnce() + Send + 'a>;
    let (mut a, mut b) = (None, None);
    rayon::join::<Job<'_>, Job<'_>, _, _>(Box::new(|| a = Some(first())), Box::new(|| b = Some(second())));
    a.zip(b).expect("both jobs have run")
}

/// A parallel sum in a fixed order, so that the number of threads changes no bit.
///
/// It halves `range` until no piece is longer than `max_length`, and combines what `map` makes of the pieces. Each cut
/// is a multiple of `step` from the start, and `step` must be at most `max_length`.
pub(crate) fn reduce_in_order<T: Send>(
    range: Range<usize>,
    max_length: usize,
    step: usize,
    map: &(dyn Fn(Range<usize>) -> T + Sync),
    combine: &(dyn Fn(T, T) -> T + Sync),
) -> T {
    if range.len() <= max_length {
        return map(range);
    }
    let middle = range.start + (range.len() / 2).next_multiple_of(step);
    let half = |range| reduce_in_order(range, max_length, step, map, combine);
    let (first, second) = join(|| half(range.start..middle), || half(middle..range.end));
    combine(first, second)
}

/// The number of items that a [`pipeline`] transforms in parallel at a time (a wave).
fn wave() -> usize {
    3 * rayon::current_num_threads()
}

/// The most results that a pipeline holds at once.
pub(crate) fn items_held() -> usize {
    2 * wave()
}

/// Passes each item through `transform` to `sink`, in order, and stops at the first error.
///
/// Items go in waves, and one wave is transformed while the last is used and the next is made, so
/// a few for each thread are in memory at once.
pub(crate) fn pipeline<A: Send, B: Send>(
    items: impl Iterator<Item = A> + Send,
    transform: impl Fn(A) -> Result<B> + Sync,
    sink: impl FnMut(B) -> Result<()> + Send,
) -> Result<()> {
    narrow_pipeline(usize::MAX, items, transform, sink)
}

/// A [`pipeline`] for large items, with at most `most` in a wave.
pub(crate) fn narrow_pipeline<A: Send, B: Send>(
    most: usize,
    mut items: impl Iterator<Item = A> + Send,
    transform: impl Fn(A) -> Result<B> + Sync,
    mut sink: impl FnMut(B) -> Result<()> + Send,
) -> Result<()> {
    let transform = |wave: Vec<A>| spread(wave).singly().map(&transform);
    let size = wave().min(most).max(1);
    let mut wave: Vec<A> = items.by_ref().take(size).collect();
    let mut done: Vec<Result<B>> = Vec::new();
    while wave.len() == size {
        let ends = || done.into_iter().try_for_each(|item| sink(item?)).map(|()| items.by_ref().take(size).collect());
        let (next, transformed) = join(ends, || transform(wave));
        (wave, done) = (next?, transformed);
    }
    done.into_iter().try_for_each(|item| sink(item?))?;
    transform(wave).into_iter().try_for_each(|item| sink(item?))
}

/// Cuts `values` into consecutive slices of these lengths, for threads to fill.
pub(crate) fn split_mut<T>(mut values: &mut [T], lengths: impl Iterator<Item = usize>) -> Vec<&mut [T]> {
    lengths
        .map(|length| values.split_off_mut(..length).expect("the lengths add up to no more than the values"))
        .collect()
}
