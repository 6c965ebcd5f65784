//! Fits on a GPU with injected faults, and the choices of `auto`.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use crate::{
    Batch, Check, Device, Error, Solver,
    numeric::{
        batch::{Columns, Source},
        device::{
            Executor, Opened,
            gpu::{
                Kernel, Upload,
                fault_injection::{fault_that_passes_the_checksum, open_as_discrete},
                tests::open,
            },
            sink_of,
        },
        fits::{Fits, Route},
        spec::PLAIN,
    },
};

/// A solver under `auto` for which a GPU wins if it takes under `margin` times the CPU's time.
pub(crate) fn auto_with_margin(margin: f64) -> Solver {
    Solver { executor: Executor::with_margin(Device::Auto, margin) }
}

/// The launches so far on a solver's GPU.
pub(crate) fn launches(solver: &Solver) -> u32 {
    solver.executor.gpu().unwrap().launches()
}

/// A solver that holds a GPU, even a software one. If `trusted`, the GPU's self-test is skipped.
pub(crate) fn solver(device: Device, trusted: bool) -> (Solver, Arc<Opened>) {
    let solver = Solver { executor: Executor::with_margin(device, f64::INFINITY) };
    let gpu = solver.executor.hold(open());
    if trusted {
        gpu.skip_self_test();
    }
    (solver, gpu)
}

/// Enough rows for more submissions than can be in flight at once.
pub(crate) fn columns() -> [Vec<f64>; 3] {
    [0.7, 1.9, 2.3].map(|step| (0..3_000_000_u64).map(|row| (step * (row * row % 100_003) as f64).sin()).collect())
}

pub(crate) fn batch([a, b, y]: &[Vec<f64>; 3]) -> Batch<'_> {
    Batch::new([a, b], y).unwrap().groups(vec![1000; 3000]).unwrap()
}

/// The fault must be an error under `gpu`, and one warning and the CPU's answer under `auto`.
fn assert_caught(trusted: bool, cause: &str, inject: impl Fn(&Opened)) {
    let columns = columns();
    let (required, gpu) = solver(Device::Gpu, trusted);
    inject(&gpu);
    let (batch, mut fits) = (batch(&columns), Fits::new(&batch(&columns), &PLAIN));
    // Not through `fit`, which would open a device that has already failed anew.
    let outcome = required.executor.kernel(&gpu, false).and_then(|kernel: Kernel| {
        let outputs = &mut fits.outputs(batch.blocks());
        gpu.moments(&batch, Upload::Everything(kernel), outputs, false, &|| sink_of(|_, _, _| {}))
    });
    assert!(matches!(&outcome, Err(Error::Gpu(message)) if message.contains(cause)), "{outcome:?}");

    let (auto, gpu) = solver(Device::Auto, trusted);
    inject(&gpu);
    let fits = auto.fit(&batch).unwrap();
    assert!(
        fits.warning().is_some_and(|warning| warning.contains(cause) && warning.contains("CPU")),
        "{:?}",
        fits.warning()
    );
    // What the GPU got right before it failed may stay.
    let cpu = Solver::new(Device::Cpu).fit(&batch).unwrap();
    assert!(fits.estimates().iter().zip(cpu.estimates()).all(|(found, wanted)| (found - wanted).abs() < 1e-13));
    assert_eq!(fits.iter().last().unwrap().route(), Route::Cpu);
    assert!(auto.executor.gpu().is_none(), "auto must not try again");
}

#[test]
#[ignore = "needs a GPU"]
fn one_slightly_corrupt_product_fails_the_checksum() {
    // A billionth of one entry, in one segment among thousands.
    let faulty = "entries[first] = entry(sums, 0u); if tile == 4000u { entries[first].middle += 1000; }";
    assert_caught(true, "checksum", |gpu| gpu.inject_fault("entries[first] = entry(sums, 0u);", faulty));
}

#[test]
#[ignore = "needs a GPU"]
fn a_stale_buffer_fails_the_checksum() {
    // Each buffer is right the first time, and then keeps its old numbers.
    let faulty = "if tile >= job.tile_count || entries[4u * tile].low != 0 {";
    assert_caught(true, "checksum", |gpu| gpu.inject_fault("if tile >= job.tile_count {", faulty));
}

#[test]
#[ignore = "needs a GPU"]
fn a_miscompiled_kernel_fails_the_self_test() {
    let last = "entries[second + 1u] = entry(sums, 3u);";
    let inject = |gpu: &Opened| gpu.inject_fault(last, &format!("{last} {}", fault_that_passes_the_checksum()));
    assert_caught(false, "differ from the CPU's", inject);

    // Nothing else would have seen it.
    let (columns, (untested, gpu)) = (columns(), solver(Device::Gpu, true));
    inject(&gpu);
    let batch = batch(&columns).head(5000);
    assert!(!Check::new(&batch, &untested.fit(&batch).unwrap()).unwrap().passed());
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_allocation_is_no_panic() {
    assert_caught(true, "size", |gpu| assert!(gpu.allocate_too_much().is_err()));
}

/// A column that loses the device once it has been read so many times.
struct DeviceLosingColumn<'a>(Columns<'a>, Arc<Opened>, AtomicUsize);

impl Source for DeviceLosingColumn<'_> {
    fn width(&self) -> usize {
        1
    }

    fn rows(&self, column: usize) -> usize {
        self.0.0.rows(column)
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        if self.2.fetch_sub(1, Ordering::Relaxed) == 0 {
            self.1.lose();
        }
        self.0.0.read(columns, rows, out);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_lost_device_is_no_panic_and_no_hang() {
    assert_caught(true, "failed", |gpu| gpu.lose());

    // Lost between submissions, with others still running.
    let (columns, (required, gpu)) = (columns(), solver(Device::Gpu, true));
    let fused = batch(&columns)
        .targets(Columns::new(DeviceLosingColumn((&columns[2]).into(), gpu, AtomicUsize::new(400))))
        .unwrap();
    assert!(matches!(required.fit(&fused), Err(Error::Gpu(_))));
    assert_eq!(required.fit(&batch(&columns)).unwrap().get(0, 0).route(), Route::Gpu, "the next call opens it anew");
}

#[test]
#[ignore = "needs a GPU"]
fn both_kernels_agree_with_the_reference_whether_or_not_buffers_are_copied() {
    let [a, b, y] = columns();
    // Narrow and whole segments take turns, and there is more than one submission.
    let single = |column: Vec<f64>| -> Vec<f64> {
        let round = |(row, value): (usize, f64)| if row / 9000 % 2 == 0 { f64::from(value as f32) } else { value };
        column.into_iter().enumerate().map(round).collect()
    };
    let (weights, columns) = (a.iter().map(|value| value * value).collect::<Vec<_>>(), [a, b, y].map(single));
    let plain = batch(&columns).head(1_100_500);
    let weighted = Batch { weights: Some((&weights).into()), ..plain.clone() };
    let cpu = [&plain, &weighted].map(|batch| Solver::new(Device::Cpu).fit(batch).unwrap());
    for gpu in [open, open_as_discrete] {
        let integer = Solver::new(Device::GpuPortable);
        let float64 = integer.executor.hold(gpu()).adapter.float64.then(|| integer.with_float64());
        for solver in [integer].into_iter().chain(float64) {
            let design = solver.upload(&plain).unwrap();
            let resident = |batch| design.run(batch, &PLAIN, true).unwrap().0;
            for (fits, case) in [(solver.fit(&plain).unwrap(), 0), (resident(&plain), 0), (resident(&weighted), 1)] {
                assert!(fits.iter().all(|fit| fit.route() == Route::Gpu));
                assert!(
                    fits.estimates()
                        .iter()
                        .zip(cpu[case].estimates())
                        .all(|(found, wanted)| (found - wanted).abs() < 1e-13)
                );
                assert!(Check::of_first_groups(&[&plain, &weighted][case].head(20_000), &fits).unwrap().worst < 1e-12);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn auto_hands_fits_and_resident_designs_to_a_gpu_that_wins_and_to_no_other() {
    let columns = columns();
    let (many, long) = (batch(&columns), Batch::new([&columns[0], &columns[1]], &columns[2]).unwrap().head(100_000));
    let (few, cpu) = (many.head(20_000), Solver::new(Device::Cpu));
    for (margin, route) in [(f64::INFINITY, Route::Gpu), (0.0, Route::Cpu)] {
        let solver = auto_with_margin(margin);
        // The first job opens the device, and the CPU may finish it meanwhile.
        for (batch, is_open) in [(&many, false), (&many, true), (&long, true)] {
            let (fits, wanted) = (solver.fit(batch).unwrap(), cpu.fit(batch).unwrap());
            assert!(
                fits.estimates().iter().zip(wanted.estimates()).all(|(found, wanted)| (found - wanted).abs() < 1e-13)
            );
            assert!(fits.warning().is_none() && (!is_open || fits.iter().last().unwrap().route() == route));
        }
        assert_eq!(solver.upload(&few).unwrap().is_on_gpu(), route == Route::Gpu);
    }
}
