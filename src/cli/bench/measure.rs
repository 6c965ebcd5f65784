//! Times one shape on one device.

use std::time::Duration;

use arrow_array::{cast::AsArray, types::Float64Type};
use rayon::prelude::*;
use serde::Serialize;

use super::timing::{Timing, median, once};
use crate::{
    AdapterChoice, Batch, Check, Device, Errors, Family, Fits, Glm, Panel, Result, Solver, Spec, Stages,
    base::{parallel::spread, vectors},
    numeric::drivers::permutations::{PValues, PermutationRequest},
};

/// Multiplications that the comparison with the reference may take; it checks the first groups.
pub(super) const CHECKED_PRODUCTS: usize = 1 << 26;

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Benchmark {
    pub name: &'static str,
    pub groups: usize,
    pub rows: usize,
    /// The terms, the targets and any candidates.
    pub columns: usize,
    pub targets: usize,
    /// The shuffles of a permutation test of the first term. If there are any, that test is timed.
    pub shuffles: usize,
    /// The candidates of a scan. If there are any, the scan is timed.
    pub candidates: usize,
    /// Whether the target is 0 or 1, and a logit is what is timed.
    pub logit: bool,
    /// Whether the search for a peak without starts is what is timed.
    pub curve: bool,
}

impl Benchmark {
    pub const fn fits(name: &'static str, groups: usize, rows: usize, columns: usize) -> Self {
        Self { name, groups, rows, columns, targets: 1, shuffles: 0, candidates: 0, logit: false, curve: false }
    }

    /// The same terms, with so many targets and candidates.
    pub fn with(self, targets: usize, candidates: usize) -> Self {
        Self { targets, candidates, columns: self.terms() - self.candidates + targets + candidates, ..self }
    }

    fn terms(self) -> usize {
        self.columns - self.targets
    }

    pub fn bytes(self) -> usize {
        self.groups.saturating_mul(self.rows).saturating_mul(self.columns).saturating_mul(if self.candidates > 0 {
            4
        } else {
            8
        })
    }
}

/// One way to run a shape. Times are in milliseconds.
#[derive(Serialize)]
pub(super) struct Measurement {
    pub device: String,
    /// `cold` opens the device first, `warm` starts from host memory, and `resident` sends only a new target.
    pub mode: &'static str,
    pub ms: f64,
    /// The CPU time of the host's threads.
    pub host_ms: f64,
    /// For a GPU, the CPU's `host_ms` over its own: the speed-up if the GPU took no time at all.
    pub ceiling: Option<f64>,
    pub rows_ms: Option<f64>,
    pub wait_ms: Option<f64>,
    pub solve_ms: Option<f64>,
    pub kernel_ms: Option<f64>,
    pub fits_per_second: f64,
    pub gb_per_second: f64,
    pub worst_difference: f64,
    pub checked_fits: usize,
}

/// A shape's columns in memory.
pub(super) struct BenchmarkData {
    shape: Benchmark,
    columns: Vec<arrow_buffer::ScalarBuffer<f64>>,
    runs: usize,
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl BenchmarkData {
    pub fn new(shape: Benchmark, runs: usize) -> Result<Self> {
        // Scale the noise with the generator's coefficients, which grow with the terms, so that R squared stays
        // moderate.
        let noise = ((shape.terms() + 1) as f64).powf(1.5) / 4.0;
        let Benchmark { groups, rows, targets, .. } = shape;
        let table = Panel { groups, rows, terms: shape.terms(), targets, noise, ..Panel::default() }.batch()?;
        let mut columns: Vec<arrow_buffer::ScalarBuffer<f64>> =
            table.columns()[1..].iter().map(|column| column.as_primitive::<Float64Type>().values().clone()).collect();
        if shape.logit {
            let (terms, slope) = (&columns[..shape.terms()], 0.7 / (shape.terms() as f64).sqrt());
            let eta = |row: usize| slope * terms.iter().map(|column| column[row]).sum::<f64>() - 0.5;
            let draw = |row: usize| f64::from(vectors::scattered(row) * (1.0 + (-eta(row)).exp()) < 1.0);
            let target: Vec<f64> = (0..groups * rows).into_par_iter().map(draw).collect();
            columns[shape.terms()] = target.into();
        }
        Ok(Self { shape, columns, runs })
    }

    fn target(&self) -> &[f64] {
        &self.columns[self.shape.columns - 1]
    }

    fn batch(&self) -> Result<Batch<'_>> {
        self.first_targets(self.shape.targets)
    }

    fn first_targets(&self, targets: usize) -> Result<Batch<'_>> {
        let mut terms: Vec<&[f64]> =
            self.columns[..self.shape.terms() + targets].iter().map(|column| &column[..]).collect();
        let targets = terms.split_off(self.shape.terms());
        Batch::new(terms, targets)?.groups(std::iter::repeat_n(self.shape.rows, self.shape.groups))
    }

    /// GB/s at which all threads can just read the data, in four streams each.
    pub fn read_limit(&self) -> Result<f64> {
        let read = |values: &[f64]| {
            let quarters: [&[[f64; 8]]; 4] = std::array::from_fn(|quarter| {
                &values.as_chunks().0[quarter * (values.len() / 32)..][..values.len() / 32]
            });
            vectors::vectorised(
                #[inline(always)]
                || {
                    let mut sums = [0.0; 8];
                    for (((a, b), c), d) in quarters[0].iter().zip(quarters[1]).zip(quarters[2]).zip(quarters[3]) {
                        sums = std::array::from_fn(|lane| sums[lane] + ((a[lane] + b[lane]) + (c[lane] + d[lane])));
                    }
                    sums.iter().sum::<f64>()
                },
            )
        };
        let all = || {
            Ok(std::hint::black_box(
                spread(self.columns.iter().flat_map(|column| column.chunks(1 << 18))).map(read).iter().sum::<f64>(),
            ))
        };
        Ok(self.shape.bytes() as f64 / 1e9 / median(self.runs.max(3), all)?.wall.as_secs_f64())
    }

    pub fn measure(&self, device: Device, choice: &AdapterChoice) -> Result<Vec<Measurement>> {
        if self.shape.shuffles > 0 {
            return self.measure_shuffling(device, choice);
        }
        let (batch, solver) = (self.batch()?, Solver::with_adapter(device, choice.clone()));
        let logit = Spec::glm(Glm::new(Family::Binomial), Errors::Classical)?;
        let (fits, time) = once(|| solver.fit_with(&batch, &if self.shape.logit { logit } else { Spec::default() }))?;
        let cold = self.record(device, "cold", time, &fits, None)?;
        if self.shape.logit {
            let time = median(self.runs, || solver.fit_with(&batch, &logit))?;
            return Ok(vec![cold, self.record(device, "warm", time, &fits, None)?]);
        }
        drop(fits);

        let (time, (fits, stages)) = (median(self.runs, || solver.fit(&batch))?, solver.profile(&batch)?);
        let warm = self.record(device, "warm", time, &fits, Some(stages))?;
        drop(fits);

        let design = solver.upload(&batch)?;
        let ((fits, stages), time) = (design.profile(self.target())?, median(self.runs, || design.fit(self.target()))?);
        Ok(vec![cold, warm, self.record(device, "resident", time, &fits, stages)?])
    }

    /// Times the tests alone, after the fits, and compares the first few p-values with the reference's.
    fn measure_shuffling(&self, device: Device, choice: &AdapterChoice) -> Result<Vec<Measurement>> {
        let Benchmark { groups, rows, targets, shuffles, .. } = self.shape;
        let run = |solver: &Solver, batch: &Batch<'_>, fits: &Fits| {
            PermutationRequest { batch, fits, tested: &|_| vec![1], shuffles, seed: 0 }.run(solver)
        };
        let (cpu, batch) = (Solver::new(Device::Cpu), self.batch()?);
        let (fits, solver) = (cpu.fit(&batch)?, Solver::with_adapter(device, choice.clone()));
        let (PValues { per_test: own, .. }, cold) = once(|| run(&solver, &batch, &fits))?;
        let warm = median(self.runs, || run(&solver, &batch, &fits))?;

        let checked = (CHECKED_PRODUCTS / (rows * self.shape.terms() * shuffles)).clamp(1, groups * targets);
        let first = self.first_targets(checked.min(targets))?.head(checked.div_ceil(targets) * rows);
        let theirs = run(&Solver::new(Device::Reference), &first, &cpu.fit(&first)?)?.per_test;
        let worst = own.iter().zip(theirs).map(|(ours, theirs)| (ours / theirs - 1.0).abs()).fold(0.0, f64::max);
        let record = |(mode, time)| measurement(self.shape, device, mode, time, None, (worst, checked));
        Ok([("cold", cold), ("warm", warm)].map(record).into())
    }

    fn record(
        &self,
        device: Device,
        mode: &'static str,
        time: Timing,
        fits: &Fits,
        stages: Option<Stages>,
    ) -> Result<Measurement> {
        let Benchmark { groups, rows, columns, .. } = self.shape;
        let checked = (CHECKED_PRODUCTS / (rows * columns * (columns + 64))).clamp(1, groups);
        let check = Check::of_first_groups(&self.batch()?.head(checked * rows), fits)?;
        Ok(measurement(self.shape, device, mode, time, stages, (check.worst, check.fits)))
    }
}

pub(super) fn measurement(
    shape: Benchmark,
    device: Device,
    mode: &'static str,
    Timing { wall: time, host }: Timing,
    stages: Option<Stages>,
    (worst_difference, checked_fits): (f64, usize),
) -> Measurement {
    let Benchmark { groups, targets, shuffles, candidates, .. } = shape;
    Measurement {
        device: device.to_string(),
        mode,
        ms: milliseconds(time),
        host_ms: milliseconds(host),
        ceiling: None,
        rows_ms: stages.map(|stages| milliseconds(stages.rows)),
        wait_ms: stages.map(|stages| milliseconds(stages.wait)).filter(|wait| *wait > 0.0),
        solve_ms: stages.map(|stages| milliseconds(stages.solve)),
        kernel_ms: stages.and_then(|stages| stages.kernel).map(milliseconds),
        fits_per_second: (groups * targets) as f64 * shuffles.max(candidates).max(1) as f64 / time.as_secs_f64(),
        gb_per_second: shape.bytes() as f64 / 1e9 / time.as_secs_f64(),
        worst_difference,
        checked_fits,
    }
}
