//! A family's fits, as a job for either device.

use std::sync::Arc;

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::{Contest, Opened, Workload};
use crate::{
    base::{error::Result, vectors::Vectors},
    numeric::{
        batch::Reader,
        estimators::{
            family::{Climber, Job},
            steps::Place,
        },
        fits::{Route, Sheet},
    },
};

pub(super) struct Stepping<'a, 'b> {
    job: &'a Job<'a>,
    /// Those that are still to be filled.
    sheets: &'a mut [Sheet<'b>],
}

impl<'a, 'b> Stepping<'a, 'b> {
    pub fn new(job: &'a Job<'a>, sheets: &'a mut [Sheet<'b>]) -> Self {
        Self { job, sheets }
    }
}

impl Contest for Stepping<'_, '_> {
    fn workload(&self) -> Workload {
        Workload { core_seconds: 0.0, values: 0.0, divisible: false }
    }

    fn time(&mut self, _: Option<&Arc<Opened>>) -> Result<f64> {
        Ok(0.0)
    }

    fn finish(&mut self, _: Option<&Arc<Opened>>) -> Result<()> {
        Vectors::default().dispatch(OnCpu { job: self.job, sheets: self.sheets });
        Ok(())
    }
}

struct OnCpu<'a, 'b, 'c> {
    job: &'a Job<'a>,
    sheets: &'c mut [Sheet<'b>],
}

impl WithSimd for OnCpu<'_, '_, '_> {
    type Output = ();

    fn with_simd<S: Simd>(self, simd: S) {
        let (job, batch) = (self.job, self.job.batch);
        let width = batch.coefficients();
        let starts = |place: Place| Some((&batch.start?[place.target * width..][..width], Route::Cpu));
        let scratch = || (Climber::new(simd, job), Reader::new(batch, 0..0));
        self.sheets.par_iter_mut().for_each_init(scratch, |(climber, reader), sheet| {
            // Only cancelling stops it, which the caller asks about.
            _ = batch.progress.advance(sheet.block.fits()).and_then(|()| climber.fill(reader, sheet, &starts));
        });
    }
}
