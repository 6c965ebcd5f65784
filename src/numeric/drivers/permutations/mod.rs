//! Permutation tests by Freedman and Lane (1983), with the max-T family-wise p-value of Westfall and Young (1993) over
//! a group's targets.
//!
//! The kernels work in f32 and bound their own error. One f64 routine on the host decides each comparison that those
//! bounds leave open, so every device gives the same counts.

mod exact;
#[cfg(all(test, feature = "faults"))]
mod faults;
mod layout;
mod round;
mod rows;

use std::{sync::Arc, time::Instant};

use exact::{GroupTests, PermutationTest};
use round::{Exceedances, PermutationRound};

use crate::{
    base::{error::Result, parallel::spread},
    numeric::{
        batch::Batch,
        device::{Contest, Device, Opened, Workload, gpu::Gpu},
        drivers::Solver,
        fits::Fits,
    },
};

/// Values of the groups that are prepared at one time.
const CHUNK_VALUES: usize = 8 << 20;

/// Residuals in the packs of one round, unless one family has more.
const ROUND_VALUES: usize = 8 << 20;

/// What one multiplication and addition in f32 takes of a core with AVX2.
const PRODUCT_SECONDS: f64 = 0.025e-9;

/// Shuffles with which `auto` times both devices.
const TRIAL_SHUFFLES: usize = 256;

#[derive(Clone, Copy)]
enum Engine<'a> {
    /// f64 for every comparison.
    Exact,
    Cpu,
    Gpu(&'a Gpu),
}

/// The permutation and family-wise p-values of each estimate of some fits; NaN where there is no test.
#[derive(Clone, Debug, Default)]
pub(crate) struct PValues {
    pub per_test: Vec<f64>,
    pub family: Vec<f64>,
    pub warning: Option<String>,
}

/// What to test.
pub(crate) struct PermutationRequest<'a> {
    pub batch: &'a Batch<'a>,
    pub fits: &'a Fits,
    /// For a group, the indices of its tested coefficients.
    pub tested: &'a (dyn Fn(usize) -> Vec<usize> + Sync),
    pub shuffles: usize,
    pub seed: u64,
}

impl PermutationRequest<'_> {
    pub fn run(&self, solver: &Solver) -> Result<PValues> {
        let tests: usize = (0..self.fits.groups()).map(|group| (self.tested)(group).len()).sum();
        self.batch.progress.begin("shuffling", Some((tests * self.fits.targets()).saturating_mul(self.shuffles)));
        if solver.device() == Device::Reference {
            return self.on(Engine::Exact);
        }
        let values = self.batch.rows() as f64 * (tests * self.fits.targets()) as f64 / self.fits.groups().max(1) as f64;
        let mut job = PermutationJob { request: self, values, first_chunk: None, p_values: PValues::default() };
        let warning = solver.executor.perform(&mut job)?;
        Ok(PValues { warning, ..job.p_values })
    }

    /// Prepares the groups in order of length, in chunks that bound the memory.
    fn chunks(&self) -> impl Iterator<Item = Result<Vec<GroupTests>>> {
        let (batch, width) = (self.batch, self.batch.terms.width() + self.batch.targets.width());
        let mut order: Vec<usize> = (0..self.fits.groups()).collect();
        order.sort_by_key(|&group| self.fits.get(group, 0).n());
        let mut start = 0;
        std::iter::from_fn(move || {
            let mut values = 0;
            let fits = |&&group: &&usize| {
                let size = (batch.rows_of(group).len() + 16) * width * (self.tested)(group).len().max(1);
                values += size;
                values - size < CHUNK_VALUES
            };
            let chunk = &order[start..][..order[start..].iter().take_while(fits).count()];
            start += chunk.len();
            let prepared =
                spread(chunk).try_map(|&group| GroupTests::new(batch, self.fits, group, &(self.tested)(group)));
            let ready = |mut groups: Vec<GroupTests>| {
                groups.retain(|group| !group.families.is_empty());
                groups.sort_by_key(|group| group.rows);
                groups
            };
            (!chunk.is_empty()).then(|| prepared.map(ready))
        })
    }

    fn on(&self, engine: Engine<'_>) -> Result<PValues> {
        let (untested, progress) = (vec![f64::NAN; self.fits.estimates().len()], &self.batch.progress);
        let mut p_values = PValues { per_test: untested.clone(), family: untested, warning: None };
        let p_value = |count: u32| (1.0 + f64::from(count)) / (1.0 + self.shuffles as f64);
        let count = |groups: &[GroupTests]| {
            let mut all = Vec::new();
            for families in rounds(groups) {
                let round = PermutationRound::new(&families, engine, progress)?;
                let tests = round.tests().count();
                let counts = round.count(self.seed, self.shuffles, |shuffles| progress.advance(shuffles * tests))?;
                all.extend(round.tests().map(|test| test.estimate).zip(counts));
            }
            Ok(all)
        };
        for chunk in self.chunks() {
            let counts = spread(chunk?.chunk_by(|a, b| a.rows == b.rows)).try_map(count)?;
            for (estimate, Exceedances { per_test, family }) in counts.into_iter().flatten() {
                (p_values.per_test[estimate], p_values.family[estimate]) = (p_value(per_test), p_value(family));
            }
        }
        Ok(p_values)
    }
}

/// The families of some groups of one length, in rounds that bound the memory of their packs.
fn rounds(groups: &[GroupTests]) -> Vec<Vec<(&GroupTests, &[PermutationTest])>> {
    let (mut rounds, mut values) = (Vec::<Vec<_>>::new(), 0);
    for group in groups {
        // Wide models make more packs, each with a copy of the basis.
        let weight = group.rows * group.designs[0].axes().len().div_ceil(64);
        for tests in &group.families {
            values += tests.len() * weight;
            match rounds.last_mut() {
                Some(round) if values <= ROUND_VALUES => round.push((group, &tests[..])),
                _ => {
                    values = tests.len() * weight;
                    rounds.push(vec![(group, &tests[..])]);
                }
            }
        }
    }
    rounds
}

/// A request, as a job for either device.
struct PermutationJob<'a> {
    request: &'a PermutationRequest<'a>,
    /// The approximate number of residuals over all tests.
    values: f64,
    first_chunk: Option<Vec<GroupTests>>,
    p_values: PValues,
}

impl Contest for PermutationJob<'_> {
    fn workload(&self) -> Workload {
        let products = self.values * self.request.batch.terms.width() as f64 * self.request.shuffles as f64;
        Workload { core_seconds: products * PRODUCT_SECONDS, values: self.values, divisible: false }
    }

    /// Times two small numbers of shuffles on the first groups, and extrapolates the fixed and the marginal cost.
    fn time(&mut self, gpu: Option<&Arc<Opened>>) -> Result<f64> {
        let PermutationRequest { batch, shuffles, seed, .. } = *self.request;
        if self.first_chunk.is_none() {
            self.first_chunk = self.request.chunks().next().transpose()?;
        }
        let alike = self.first_chunk.as_deref().unwrap_or_default().chunk_by(|a, b| a.rows == b.rows);
        let Some(groups) = alike.max_by_key(|groups| groups.len()) else { return Ok(0.0) };
        let round = PermutationRound::new(
            &rounds(groups)[0],
            gpu.map_or(Engine::Cpu, |gpu| Engine::Gpu(gpu)),
            &batch.progress,
        )?;
        let time = |shuffles| {
            let start = Instant::now();
            round.count(seed, shuffles, |_| Ok(())).map(|_| start.elapsed().as_secs_f64())
        };
        // The first run compiles the shader.
        let (start, trial) = (time(4)?.min(time(4)?), TRIAL_SHUFFLES.min(shuffles / 32).max(8));
        let seconds = start + (time(trial)? - start).max(0.0) * shuffles as f64 / (trial - 4) as f64;
        Ok(seconds * self.values / (round.tests().count() * groups[0].rows) as f64)
    }

    fn finish(&mut self, gpu: Option<&Arc<Opened>>) -> Result<()> {
        self.first_chunk = None;
        self.p_values = self.request.on(gpu.map_or(Engine::Cpu, |gpu| Engine::Gpu(gpu)))?;
        Ok(())
    }
}
