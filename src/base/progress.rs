//! Lets one thread watch, and stop, the work of others.

use std::sync::{
    Arc, Mutex, PoisonError,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use crate::base::error::{Error, Result};

/// A handle on a running job. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    shared: Arc<Shared>,
    /// Whether this handle only watches for cancelling, and adds nothing to the work done.
    is_uncounted: bool,
}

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
        let (name, total) = *self.shared.stage.lock().unwrap_or_else(PoisonError::into_inner);
        (name, self.shared.done.load(Relaxed), total)
    }

    /// Makes the job end soon, with [`Error::Cancelled`].
    pub fn cancel(&self) {
        self.shared.cancelled.store(true, Relaxed);
    }

    /// Undoes [`Self::cancel`] once the job has ended, so that later work can run.
    pub fn resume(&self) {
        self.shared.cancelled.store(false, Relaxed);
    }

    pub(crate) fn begin(&self, name: &'static str, total: Option<usize>) {
        *self.shared.stage.lock().unwrap_or_else(PoisonError::into_inner) = (name, total.map(|total| total as u64));
        self.shared.done.store(0, Relaxed);
    }

    /// A handle on the same job for a part of it whose work the caller counts in other units.
    pub(crate) fn uncounted(&self) -> Self {
        Self { is_uncounted: true, ..self.clone() }
    }

    /// Counts some work, and fails if the job was cancelled.
    pub(crate) fn advance(&self, work: usize) -> Result<()> {
        if !self.is_uncounted {
            self.shared.done.fetch_add(work as u64, Relaxed);
        }
        self.proceed()
    }

    /// Fails if the job was cancelled. It writes nothing, so any loop can afford it.
    #[inline]
    pub(crate) fn proceed(&self) -> Result<()> {
        if self.shared.cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}
