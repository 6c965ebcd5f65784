//! Keeps the allocator and the threads within the limit on memory.

use crate::{Bytes, base::memory::Limit};

/// Below this memory limit, the freed pages that mimalloc keeps for reuse could take the process over the limit.
const MIN_BYTES_FOR_DEFAULT_PURGE: usize = 4 << 30;

/// From this limit on, freed memory is kept for a millisecond. That halves the time of a spilled run, and
/// adds some tens of MB to its peak.
const MIN_BYTES_FOR_DELAYED_PURGE: usize = 256_000_000;

/// Sets how soon the allocator returns freed memory, and returns the thread count: `wanted`, or fewer if their buffers
/// would exceed the memory limit.
pub(super) fn apply_limit(memory: Option<Bytes>, wanted: Option<usize>) -> Option<usize> {
    let limit = Limit::new(memory.map(|memory| memory.0));
    if memory.is_some() || limit.get() < MIN_BYTES_FOR_DEFAULT_PURGE {
        let delay = (limit.get() >= MIN_BYTES_FOR_DELAYED_PURGE).into();
        // SAFETY: the option is only a number, and no other thread runs yet.
        unsafe { libmimalloc_sys::mi_option_set_default(libmimalloc_sys::mi_option_purge_delay, delay) };
    }
    let threads = wanted.or_else(|| std::thread::available_parallelism().ok().map(usize::from));
    if threads > Some(limit.most_threads()) { Some(limit.most_threads()) } else { wanted }
}
