//! Lets one thread watch, and stop, the work of others.

use std::sync::{
    Arc, Mutex, PoisonError,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use crate::base::error::{Error, Result};

/// A handle on a running job. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    /// The stage's name and, if known, its amount of work.
    stage: Mutex<(&'static str, Option<u64>)>,
    done: AtomicU64,
    cancelled: AtomicBool,
}

impl Progress {
    /// The current stage's name, the work done in it, and its total if that is known.
    pub fn read(&self) -> (&'static str, u64, Option<u64>) {
        let (name, total) = *self.0.stage.lock().unwrap_or_else(PoisonError::into_inner);
        (name, self.0.done.load(Relaxed), total)
    }

    /// Makes the job end soon, with [`Error::Cancelled`].
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Relaxed);
    }

    /// Undoes [`Self::cancel`] once the job has ended, so that later work can run.
    pub fn resume(&self) {
        self.0.cancelled.store(false, Relaxed);
    }

    pub(crate) fn begin(&self, name: &'static str, total: Option<usize>) {
        *self.0.stage.lock().unwrap_or_else(PoisonError::into_inner) = (name, total.map(|total| total as u64));
        self.0.done.store(0, Relaxed);
    }

    /// Counts some work, and fails if the job was cancelled.
    pub(crate) fn advance(&self, work: usize) -> Result<()> {
        self.0.done.fetch_add(work as u64, Relaxed);
        self.proceed()
    }

    /// Fails if the job was cancelled. It writes nothing, so any loop can afford it.
    #[inline]
    pub(crate) fn proceed(&self) -> Result<()> {
        if self.0.cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}
