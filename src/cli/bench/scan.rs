//! Times a scan on one device.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    measure::{Benchmark, CHECKED_PRODUCTS, Measurement, measurement},
    timing::{median, once},
};
use crate::{
    AdapterChoice, Batch, Columns, Device, Result, Solver, Spec,
    base::parallel::spread,
    numeric::drivers::scans::{ScanProblem, ScanRequest},
};

/// The limit on the p-value.
const MAX_P: f64 = 1e-5;

/// Seeded columns of values between -1 and 1, one after another.
fn noise(columns: usize, rows: usize) -> Vec<f32> {
    let column = |seed: usize| {
        let mut random = Xoshiro256PlusPlus::seed_from_u64((columns + seed) as u64 ^ (columns as u64) << 32);
        (0..rows).map(move |_| random.random_range(-1.0..1.0))
    };
    spread(0..columns).map(|at| Vec::from_iter(column(at))).concat()
}

/// Times the whole scan, and compares the first candidates' pairs with the reference's.
pub(super) fn measure(
    shape: Benchmark,
    runs: usize,
    device: Device,
    choice: &AdapterChoice,
) -> Result<Vec<Measurement>> {
    let Benchmark { rows, targets, candidates, .. } = shape;
    let (values, ones) = (noise(shape.columns, rows), vec![1.0; rows]);
    let columns: Vec<&[f32]> = values.chunks(rows).collect();
    let (targets, rest) = columns.split_at(targets);
    let (candidates, covariates) = rest.split_at(candidates);
    let batch = Batch::new([covariates, &[&ones[..]]].concat(), targets.to_vec())?;
    let first = |count: usize| ScanProblem::of_slices(batch.clone(), Columns::from(candidates[..count].to_vec()));

    let problem = first(candidates.len());
    let (solver, spec) = (Solver::with_adapter(device, choice.clone()), Spec::default());
    let request = ScanRequest { solver: &solver, spec: &spec, max_p: Some(MAX_P), check: false, whole: None };
    let (_, cold) = once(|| problem.scan(request))?;
    let warm = median(runs, || problem.scan(request))?;

    // A looser limit leaves enough hits to compare.
    let checked = (CHECKED_PRODUCTS / (64 * rows * targets.len())).clamp(1, candidates.len());
    let check =
        first(checked).scan(ScanRequest { max_p: Some(0.01), check: true, ..request })?.check.unwrap_or_default();
    let record = |(mode, time)| measurement(shape, device, mode, time, None, (check.worst, check.fits));
    Ok([("cold", cold), ("warm", warm)].map(record).into())
}
