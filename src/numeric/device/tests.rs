//! A GPU that misbehaves, and the choices of `auto`.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use super::{auto::Workload, link::Opened, *};
use crate::{
    Options, Panel, Table,
    numeric::{
        batch::{Columns, Source},
        device::gpu::tests::open,
        spec::PLAIN,
    },
};

/// A solver that holds a GPU, even if that is software.
fn solver(device: Device, trusted: bool) -> (Solver, Arc<Opened>) {
    let solver = Solver { device, link: Arc::default() };
    let gpu = solver.link.state().hold(open());
    if trusted {
        gpu.skip_self_test();
    }
    (solver, gpu)
}

/// Enough rows for more submissions than the ring has slots.
fn columns() -> [Vec<f64>; 3] {
    [0.7, 1.9, 2.3].map(|step| (0..3_000_000_u64).map(|row| (step * (row * row % 100_003) as f64).sin()).collect())
}

fn batch([a, b, y]: &[Vec<f64>; 3]) -> Batch<'_> {
    Batch::new([a, b], y).unwrap().groups(vec![1000; 3000]).unwrap()
}

/// What `auto` does once it has chosen the GPU.
fn as_auto(solver: &Solver, gpu: &Opened, batch: &Batch<'_>) -> Fits {
    let (mut fits, ladder) = (Fits::new(batch, &PLAIN), Ladder::new(batch, &PLAIN));
    let attempt = |sheets: &mut &mut [Sheet<'_>]| {
        on_gpu(gpu, batch, Feed::Everything(solver.kernel(gpu, false)?), &ladder, sheets, false)
            .map(|_| *sheets = &mut [])
    };
    fits.warning = auto::or_on_cpu(solver, &ladder, &mut fits.sheets(batch.blocks()), attempt);
    fits
}

/// The fault must be an error under `gpu`, and one warning and the CPU's answer under `auto`.
fn assert_caught(trusted: bool, cause: &str, harm: impl Fn(&Opened)) {
    let columns = columns();
    let (required, gpu) = solver(Device::Gpu, trusted);
    harm(&gpu);
    let (mut fits, batch) = (Fits::new(&batch(&columns), &PLAIN), batch(&columns));
    let run = |kernel| {
        on_gpu(
            &gpu,
            &batch,
            Feed::Everything(kernel),
            &Ladder::new(&batch, &PLAIN),
            &mut fits.sheets(batch.blocks()),
            false,
        )
    };
    assert!(matches!(required.kernel(&gpu, false).and_then(run), Err(Error::Gpu(message)) if message.contains(cause)));

    let (auto, gpu) = solver(Device::Auto, trusted);
    harm(&gpu);
    let fits = as_auto(&auto, &gpu, &batch);
    assert!(
        fits.warning().is_some_and(|warning| warning.contains(cause) && warning.contains("CPU")),
        "{:?}",
        fits.warning()
    );
    assert_eq!(fits.estimates(), Solver::new(Device::Cpu).fit(&batch).unwrap().estimates());
    assert!(fits.iter().all(|fit| fit.route() == Route::Cpu));
    assert!(auto.link.optional().unwrap().is_none(), "auto must not try again");
}

#[test]
#[ignore = "needs a GPU"]
fn one_slightly_corrupt_product_fails_the_checksum() {
    // A billionth of one entry, in one segment among thousands.
    let faulty = "entries[4u * tile] = entry(sums, 0u); if tile == 4000u { entries[4u * tile].middle += 1000; }";
    assert_caught(true, "checksum", |gpu| gpu.sabotage("entries[4u * tile] = entry(sums, 0u);", faulty));
}

#[test]
#[ignore = "needs a GPU"]
fn a_stale_buffer_fails_the_checksum() {
    // Each slot is right the first time, and then keeps its old numbers.
    let faulty = "if tile >= job.tile_count || entries[4u * tile].low != 0 {";
    assert_caught(true, "checksum", |gpu| gpu.sabotage("if tile >= job.tile_count {", faulty));
}

#[test]
#[ignore = "needs a GPU"]
fn a_miscompiled_kernel_fails_the_self_test() {
    assert_caught(false, "failed", |gpu| gpu.sabotage("sums.order2 + a0 * b2 + a1 * b1", "sums.order2 + a0 * b2"));
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_allocation_is_no_panic() {
    assert_caught(true, "size", |gpu| assert!(gpu.allocate_too_much().is_err()));
}

/// A column that loses the device once it has been read so many times.
struct Fuse<'a>(Columns<'a>, Arc<Opened>, AtomicUsize);

impl Source for Fuse<'_> {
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
    let fused = batch(&columns).targets(Columns::new(Fuse((&columns[2]).into(), gpu, AtomicUsize::new(400)))).unwrap();
    assert!(matches!(required.fit(&fused), Err(Error::Gpu(_))));
    assert_eq!(required.fit(&batch(&columns)).unwrap().get(0, 0).route(), Route::Gpu, "the next call opens it anew");
}

#[test]
#[ignore = "needs a GPU"]
fn wrong_permutation_counts_are_caught() {
    let table = Panel { groups: 3, targets: 4, ..Panel::default() }.batch().unwrap();
    let options = Options { permutations: Some(99), ..Options::by(["group"]) };
    for (original, faulty) in
        [("abs(projection.first)", "abs(projection.first) * 1.5"), ("atomicStore(&tally[0], job.nonce);", "")]
    {
        let (required, gpu) = solver(Device::Gpu, false);
        gpu.sabotage(original, faulty);
        let outcome = required.fit_table(&table, "y* ~ .", &options).and_then(|model| model.table(Table::Coefficients));
        assert!(matches!(outcome, Err(Error::Gpu(message)) if message.contains("permutation")));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_f64_kernel_agrees_with_the_reference() {
    let (columns, (_, gpu)) = (columns(), solver(Device::Gpu, false));
    let batch = batch(&columns).head(20_500);
    if !gpu.adapter.float64 {
        return assert_eq!(gpu.faster_kernel().unwrap(), Kernel::Integer);
    }
    gpu.self_test(Kernel::Float64).unwrap();
    let (design, weights) = (
        gpu.upload(&batch, Kernel::Float64).unwrap(),
        columns[0].iter().map(|value| value * value).collect::<Vec<_>>(),
    );
    let weighted = Batch { weights: Some((&weights).into()), ..batch.clone() };
    for (batch, feed) in [(&batch, Feed::Everything(Kernel::Float64)), (&weighted, Feed::Weights(&design))] {
        let mut fits = Fits::new(batch, &PLAIN);
        on_gpu(&gpu, batch, feed, &Ladder::new(batch, &PLAIN), &mut fits.sheets(batch.blocks()), false).unwrap();
        assert!(fits.iter().all(|fit| fit.route() == Route::Gpu) && Check::new(batch, &fits).unwrap().worst < 1e-12);
    }
}

#[test]
fn auto_tries_a_gpu_only_where_it_could_pay() {
    let job = |values: f64, terms: f64, threads: f64| Workload { values, terms, threads, start_seconds: 0.4 };
    // However large, a narrow job is read faster than it could be sent.
    assert!(!job(1e11, 8.0, 2.0).is_worth_timing() && !job(1e11, 8.0, 64.0).is_worth_timing());
    assert!(!job(1e6, 500.0, 2.0).is_worth_timing());
    assert!(job(2e8, 256.0, 4.0).is_worth_timing() && !job(2e8, 256.0, 64.0).is_worth_timing());
    assert!(job(2e8, 256.0, 4.0).could_pay(1.0) && !job(2e8, 256.0, 4.0).could_pay(0.45));
}

#[test]
fn a_small_job_opens_no_device() {
    let solver = Solver::default();
    let table = Panel { terms: 40, rows: 100, groups: 50, ..Panel::default() }.batch().unwrap();
    solver.fit_table(table, "y ~ .", &Options { permutations: Some(9), ..Options::by(["group"]) }).unwrap();
    solver.upload(&Batch::new(&[1.0, 2.0, 4.0], Columns::none()).unwrap()).unwrap();
    assert!(!solver.has_loaded_driver());
}
