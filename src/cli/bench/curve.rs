//! Times the search for a curve without starts on one device.

use super::{
    measure::{Benchmark, Measurement, measurement},
    timing::{median, once},
};
use crate::{
    AdapterChoice, Check, Device, Result, Solver, Spec,
    cli::seeded_curves::{PEAK, SeededCurves},
};

const CHECKED_GROUPS: usize = 200;

/// Times all the fits, and compares the first with the reference's.
pub(super) fn measure(
    shape: Benchmark,
    runs: usize,
    device: Device,
    choice: &AdapterChoice,
) -> Result<Vec<Measurement>> {
    let data = SeededCurves::new(PEAK, shape.groups, shape.rows)?;
    let (batch, spec, solver) = (data.batch()?, Spec::curve(None)?, Solver::with_adapter(device, choice.clone()));
    let (fits, cold) = once(|| solver.fit_with(&batch, &spec))?;
    let warm = median(runs, || solver.fit_with(&batch, &spec))?;
    let check = Check::of_first_groups(&batch.head(CHECKED_GROUPS.min(shape.groups) * shape.rows), &fits)?;
    let record = |(mode, time)| measurement(shape, device, mode, time, None, (check.worst, check.fits));
    Ok([("cold", cold), ("warm", warm)].map(record).into())
}
