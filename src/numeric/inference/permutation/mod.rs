//! Freedman-Lane permutation tests, with the family-wise p-value over a group's targets.
//!
//! The kernels work in f32 and bound their own error. Whatever that leaves open is settled in f64
//! by one routine on the host, so every device gives the same counts.

mod cpu;
mod exact;
mod pack;
mod round;
mod shuffles;

use std::time::Instant;

pub(crate) use cpu::run as tally_on_cpu;
use exact::Group;
pub(crate) use pack::{LANES, Lanes, MOST_COLUMNS, Pack, Tally};
use rayon::prelude::*;
use round::{Counts, Round};
pub(crate) use shuffles::Shuffles;

use crate::{
    base::{error::Result, progress::Progress},
    numeric::{
        batch::Batch,
        device::{Device, Solver, gpu::Gpu},
        fits::Fits,
    },
};

/// Values of the groups that are prepared at one time.
const WAVE_VALUES: usize = 8 << 20;

/// Multiplications for each thread from which `auto` tries a GPU: about a second with AVX2.
const WORTH_A_GPU: f64 = 4e10;

/// Shuffles with which `auto` times both devices.
const TRIAL_SHUFFLES: usize = 256;

#[derive(Clone, Copy)]
enum Engine<'a> {
    /// f64 for every comparison.
    Exact,
    Cpu,
    Gpu(&'a Gpu),
}

/// For each estimate of some fits; NaN where there is no test.
#[derive(Clone, Debug)]
pub(crate) struct PValues {
    pub own: Vec<f64>,
    pub family: Vec<f64>,
    pub warning: Option<String>,
}

/// What to test.
pub(crate) struct Request<'a> {
    pub batch: &'a Batch<'a>,
    pub fits: &'a Fits,
    /// A group's tested places among its coefficients.
    pub tested: &'a (dyn Fn(usize) -> Vec<usize> + Sync),
    pub shuffles: usize,
    pub seed: u64,
}

impl Request<'_> {
    pub fn run(&self, solver: &Solver) -> Result<PValues> {
        match solver.device {
            Device::Reference => self.on(Engine::Exact),
            Device::Cpu => self.on(Engine::Cpu),
            Device::Gpu | Device::GpuPortable => solver.with_gpu(|gpu| self.on(Engine::Gpu(gpu))),
            Device::Auto => {
                let tests = self.batch.targets.width()
                    * (0..self.fits.groups().min(1)).map(|group| (self.tested)(group).len()).sum::<usize>();
                let products =
                    (self.batch.rows() * self.batch.terms.width()) as f64 * tests as f64 * self.shuffles as f64;
                let worth = products / rayon::current_num_threads() as f64 > WORTH_A_GPU;
                let on_gpu =
                    |gpu: &Gpu| if self.is_faster_on(gpu)? { self.on(Engine::Gpu(gpu)).map(Some) } else { Ok(None) };
                match if worth { solver.with_hardware(on_gpu) } else { Ok(None) } {
                    Ok(Some(Some(p_values))) => Ok(p_values),
                    outcome => Ok(PValues { warning: outcome.err(), ..self.on(Engine::Cpu)? }),
                }
            }
        }
    }

    /// The groups, those of equal length together, in waves that bound the memory.
    fn waves(&self) -> impl Iterator<Item = Vec<Group>> {
        let (batch, width) = (self.batch, self.batch.terms.width() + self.batch.targets.width());
        let mut order: Vec<usize> = (0..self.fits.groups()).collect();
        order.sort_by_key(|&group| self.fits.get(group, 0).n());
        let mut start = 0;
        std::iter::from_fn(move || {
            let mut values = 0;
            let fits = |&&group: &&usize| {
                let size = (batch.rows_of(group).len() + 16) * width * (self.tested)(group).len().max(1);
                values += size;
                values - size < WAVE_VALUES
            };
            let wave = &order[start..][..order[start..].iter().take_while(fits).count()];
            start += wave.len();
            let prepared = wave.par_iter().map(|&group| Group::new(batch, self.fits, group, &(self.tested)(group)));
            let mut groups: Vec<Group> = prepared.filter(|group| !group.families.is_empty()).collect();
            groups.sort_by_key(|group| group.rows);
            (!wave.is_empty()).then_some(groups)
        })
    }

    fn on(&self, engine: Engine<'_>) -> Result<PValues> {
        let tests: usize = (0..self.fits.groups()).map(|group| (self.tested)(group).len()).sum();
        self.batch.progress.begin("shuffling", Some((tests * self.fits.targets()).saturating_mul(self.shuffles)));
        let untested = vec![f64::NAN; self.fits.estimates().len()];
        let mut p_values = PValues { own: untested.clone(), family: untested, warning: None };
        let p_value = |count: u32| (1.0 + f64::from(count)) / (1.0 + self.shuffles as f64);
        for wave in self.waves() {
            let rounds = wave.par_chunk_by(|a, b| a.rows == b.rows).map(|groups| {
                let round = Round::new(groups, !matches!(engine, Engine::Exact));
                let counts = round.count(engine, self.seed, self.shuffles, &self.batch.progress)?;
                Ok(round.tests().map(|test| test.estimate).zip(counts).collect())
            });
            for (estimate, Counts { own, family }) in rounds.collect::<Result<Vec<Vec<_>>>>()?.into_iter().flatten() {
                (p_values.own[estimate], p_values.family[estimate]) = (p_value(own), p_value(family));
            }
        }
        Ok(p_values)
    }

    /// Times a few shuffles of the first groups on both devices, beyond what any run costs to start.
    fn is_faster_on(&self, gpu: &Gpu) -> Result<bool> {
        let wave = self.waves().next().unwrap_or_default();
        let Some(groups) = wave.chunk_by(|a, b| a.rows == b.rows).max_by_key(|groups| groups.len()) else {
            return Ok(false);
        };
        let round = Round::new(groups, true);
        let time = |engine, shuffles| {
            let start = Instant::now();
            round.count(engine, self.seed, shuffles, &Progress::default()).map(|_| start.elapsed().as_secs_f64())
        };
        let trial = TRIAL_SHUFFLES.min(self.shuffles / 32).max(8);
        // The first run compiles the shader.
        time(Engine::Gpu(gpu), 4)?;
        let projected = |engine| {
            let start = time(engine, 4)?;
            Ok::<_, crate::base::error::Error>(
                start + (time(engine, trial)? - start) * self.shuffles as f64 / (trial - 4) as f64,
            )
        };
        Ok(projected(Engine::Gpu(gpu))? < projected(Engine::Cpu)?)
    }
}
