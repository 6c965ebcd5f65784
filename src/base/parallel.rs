//! An ordered pipeline: items are made and used one at a time, and transformed on all threads.

use rayon::prelude::*;

use crate::base::error::Result;

/// The items in a wave.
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
    let size = wave().min(most).max(1);
    let mut wave: Vec<A> = items.by_ref().take(size).collect();
    let mut done: Vec<Result<B>> = Vec::new();
    while wave.len() == size {
        let ends = || done.into_iter().try_for_each(|item| sink(item?)).map(|()| items.by_ref().take(size).collect());
        let (next, transformed) = rayon::join(ends, || wave.into_par_iter().with_max_len(1).map(&transform).collect());
        (wave, done) = (next?, transformed);
    }
    done.into_iter().try_for_each(|item| sink(item?))?;
    let last: Vec<Result<B>> = wave.into_par_iter().with_max_len(1).map(&transform).collect();
    last.into_iter().try_for_each(|item| sink(item?))
}

/// Cuts `values` into consecutive slices of these lengths, for threads to fill.
pub(crate) fn split_mut<T>(mut values: &mut [T], lengths: impl Iterator<Item = usize>) -> Vec<&mut [T]> {
    lengths
        .map(|length| values.split_off_mut(..length).expect("the lengths add up to no more than the values"))
        .collect()
}
