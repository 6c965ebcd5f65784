//! An executor's hold on a GPU, which is opened once and tested before it is used.

use std::{
    ops::Deref,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use super::{auto::Policy, sink_of};
use crate::{
    base::error::Result,
    numeric::{
        batch::{Batch, Columns, Reader},
        device::gpu::{AdapterChoice, Gpu, Kernel, Upload},
        fits::Fits,
        moments::{Accumulator, CrossProducts, Moments},
    },
};

#[derive(Default)]
pub(super) struct GpuHandle {
    choice: AdapterChoice,
    pub policy: Policy,
    state: Mutex<State>,
    /// Whether any driver has been loaded.
    pub touched: AtomicBool,
}

#[derive(Default)]
pub(super) enum State {
    #[default]
    Closed,
    Open(Arc<Opened>),
    /// `auto` found no hardware, or has already warned that it failed.
    Absent,
}

impl GpuHandle {
    pub fn new(choice: AdapterChoice, policy: Policy) -> Self {
        Self { choice, policy, ..Self::default() }
    }

    /// Nothing that uses the thread pool may run under this lock: a waiting thread takes up other
    /// work, which may be another call that wants it.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open(&self, takes_software: bool) -> Result<Option<Gpu>> {
        self.touched.store(true, Ordering::Relaxed);
        self.choice.open(takes_software)
    }

    /// Any GPU, opened anew after a fault.
    pub fn required(&self) -> Result<Arc<Opened>> {
        let mut state = self.state();
        match &*state {
            State::Open(gpu) if gpu.healthy().is_ok() => Ok(Arc::clone(gpu)),
            _ => Ok(state.hold(self.open(true)?.ok_or_else(|| self.choice.not_found())?)),
        }
    }

    /// A hardware GPU, if there is one that has not been given up.
    pub fn optional(&self) -> Result<Option<Arc<Opened>>> {
        let mut state = self.state();
        match &*state {
            State::Open(gpu) => Ok(Some(Arc::clone(gpu))),
            State::Absent => Ok(None),
            State::Closed => {
                *state = State::Absent;
                Ok(self.open(self.policy.takes_software)?.map(|gpu| state.hold(gpu)))
            }
        }
    }

    /// Stops `auto` from using the GPU, and words the one warning about it.
    pub fn give_up(&self, error: &crate::base::error::Error) -> String {
        *self.state() = State::Absent;
        format!("{error}; the CPU answered instead")
    }
}

impl State {
    pub fn hold(&mut self, gpu: Gpu) -> Arc<Opened> {
        let opened = Arc::new(Opened { gpu, tested: Default::default() });
        *self = Self::Open(Arc::clone(&opened));
        opened
    }
}

/// A GPU, and which of its kernels have passed their test.
pub(crate) struct Opened {
    gpu: Gpu,
    /// By kernel.
    tested: [AtomicBool; 2],
}

impl Deref for Opened {
    type Target = Gpu;

    fn deref(&self) -> &Gpu {
        &self.gpu
    }
}

impl Opened {
    /// Once for each kernel, sums a few awkward groups and compares their moments with the CPU's.
    pub fn self_test(&self, kernel: Kernel) -> Result<()> {
        if self.tested[kernel as usize].load(Ordering::Relaxed) {
            return Ok(());
        }
        let lengths = [9, 64, 301];
        let column = |step: f64, offset: f64, scale: f64| -> Vec<f64> {
            (0..lengths.iter().sum()).map(|row: usize| offset + scale * (step * (row * row) as f64).sin()).collect()
        };
        let terms = [column(0.7, 0.0, 1.0), column(1.9, 1.7e9, 1e3), column(2.3, -5e-20, 1e-20)];
        let targets = [column(0.3, 0.0, 1e12), column(2.9, 4.0, 1.0)];
        let batch = Batch::new(terms.each_ref(), Columns::from(targets.each_ref()))?.groups(lengths)?;
        let agreeing = AtomicUsize::new(0);
        let new_sink = || {
            sink_of(|part, moments, _| {
                let agrees =
                    agree(moments, Accumulator::default().of(&mut Reader::new(&batch, 0..2), part, CrossProducts::All));
                agreeing.fetch_add(usize::from(agrees), Ordering::Relaxed);
            })
        };
        let mut fits = Fits::placeholder(&batch);
        self.moments(&batch, Upload::Everything(kernel), &mut fits.outputs(batch.blocks()), false, &new_sink)?;
        if agreeing.into_inner() != lengths.len() {
            return Err(self.fail("its sums in a small test differ from the CPU's"));
        }
        self.tested[kernel as usize].store(true, Ordering::Relaxed);
        Ok(())
    }

    #[cfg(all(test, feature = "faults"))]
    pub fn skip_self_test(&self) {
        self.tested.iter().for_each(|tested| tested.store(true, Ordering::Relaxed));
    }
}

/// Whether all means and products agree to 12 digits of the columns' own spreads.
fn agree(found: &Moments, wanted: &Moments) -> bool {
    let length = |column: usize| wanted.columns[column].square.sqrt();
    let is_near = |difference: f64, scale: f64| difference.abs() <= 1e-12 * scale;
    found.counts.rows == wanted.counts.rows
        && found.columns.iter().zip(&wanted.columns).enumerate().all(|(j, (column, exact))| {
            let has_product =
                |i: usize| is_near(found.gram(i, j, true) - wanted.gram(i, j, true), length(i) * length(j));
            is_near(exact.deviation(column.shift) + column.offset, length(j))
                && (0..j.min(wanted.terms)).chain([j]).all(has_product)
        })
}
