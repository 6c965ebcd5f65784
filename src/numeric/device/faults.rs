//! A GPU that misbehaves, and the choices of `auto`.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    auto::Policy,
    gpu::{
        sabotage::{fault_that_passes_the_checksum, open_as_discrete},
        tests::open,
    },
    *,
};
use crate::{
    Error, Options, Panel, Table,
    numeric::{
        batch::{Columns, Source},
        fits::Route,
        inference::permutation::Request,
        scan::{self, Problem},
    },
};

/// Under this, `auto` takes every one of its steps, and any GPU wins any job.
const EAGER: Policy = Policy { start_seconds: f64::NEG_INFINITY, margin: f64::INFINITY, takes_software: true };

fn with_policy(device: Device, policy: Policy) -> Solver {
    Solver { link: Arc::new(Link::new(AdapterChoice::default(), policy)), ..Solver::new(device) }
}

/// A solver that holds a GPU, even if that is software.
fn solver(device: Device, trusted: bool) -> (Solver, Arc<Opened>) {
    let solver = with_policy(device, EAGER);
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

/// The fault must be an error under `gpu`, and one warning and the CPU's answer under `auto`.
fn assert_caught(trusted: bool, cause: &str, harm: impl Fn(&Opened)) {
    let columns = columns();
    let (required, gpu) = solver(Device::Gpu, trusted);
    harm(&gpu);
    let (batch, mut fits) = (batch(&columns), Fits::new(&batch(&columns), &PLAIN));
    // Not through `fit`, which would open a device that has already failed anew.
    let outcome = Fitting::new(&required, &Ladder::new(&batch, &PLAIN), &mut fits.sheets(batch.blocks()), false)
        .finish(Some(&gpu));
    assert!(matches!(&outcome, Err(Error::Gpu(message)) if message.contains(cause)), "{outcome:?}");

    let (auto, gpu) = solver(Device::Auto, trusted);
    harm(&gpu);
    let fits = auto.fit(&batch).unwrap();
    assert!(
        fits.warning().is_some_and(|warning| warning.contains(cause) && warning.contains("CPU")),
        "{:?}",
        fits.warning()
    );
    // What the GPU got right before it failed may stay.
    let cpu = Solver::new(Device::Cpu).fit(&batch).unwrap();
    assert!(fits.estimates().iter().zip(cpu.estimates()).all(|(ours, theirs)| (ours - theirs).abs() < 1e-13));
    assert_eq!(fits.iter().last().unwrap().route(), Route::Cpu);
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
    let last = "entries[4u * tile + 3u] = entry(sums, 3u);";
    let harm = |gpu: &Opened| gpu.sabotage(last, &format!("{last} {}", fault_that_passes_the_checksum()));
    assert_caught(false, "differ from the reference's", harm);

    // Nothing else would have seen it.
    let (columns, (untested, gpu)) = (columns(), solver(Device::Gpu, true));
    harm(&gpu);
    let batch = batch(&columns).head(5000);
    assert!(!Check::new(&batch, &untested.fit(&batch).unwrap()).unwrap().passed());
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
    let table = Panel { groups: 3, terms: 2, targets: 4, ..Panel::default() }.batch().unwrap();
    let options = Options { permutations: Some(99), ..Options::by(["group"]) };
    for (original, faulty) in [("abs(along)", "abs(along) * 1.5"), ("atomicStore(&tally[0], launch.nonce);", "")] {
        let (required, gpu) = solver(Device::Gpu, false);
        gpu.sabotage(original, faulty);
        let outcome = required.fit_table(&table, "y* ~ .", &options).and_then(|model| model.table(Table::Coefficients));
        assert!(matches!(outcome, Err(Error::Gpu(message)) if message.contains("permutation")));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_screen_is_caught() {
    // Noise, so that each candidate has some pairs just above the threshold.
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let values: Vec<f64> = (0..24_000).map(|_| random.random()).collect();
    let (columns, ones): (Vec<&[f64]>, _) = (values.chunks(80).collect(), [1.0; 80]);
    let problem = Problem::alone(Batch::new(&ones, columns[..150].to_vec()).unwrap(), columns[150..].to_vec().into());
    let hits = |solver: &Solver| {
        let found = problem.scan(scan::Request { solver, spec: &PLAIN, max_p: Some(0.05), check: false })?;
        Ok((found.tests.iter().map(|test| (test.candidate, test.target)).collect::<Vec<_>>(), found.warning))
    };
    let (wanted, _) = hits(&Solver::new(Device::Reference)).unwrap();
    let (auto, gpu) = solver(Device::Auto, true);
    let (found, warning) = hits(&auto).unwrap();
    assert_eq!((found.len(), warning), (wanted.len(), None));
    assert!(found == wanted && !wanted.is_empty() && gpu.launches() > 1);
    for (original, faulty, cause) in [
        ("staged[y + 16u]", "staged[y + 16u] * 0.99", "checksum"),
        ("passed[at] = vec2(bitcast<u32>(sum), launch.nonce);", "", "checksum"),
        ("abs(sums)", "abs(sums) * 0.9", "other pairs"),
    ] {
        let [required, auto] = [Device::Gpu, Device::Auto].map(|device| solver(device, true));
        [&required.1, &auto.1].into_iter().for_each(|gpu| gpu.sabotage(original, faulty));
        let outcome = hits(&required.0).map(|(found, _)| found.len());
        assert!(matches!(&outcome, Err(Error::Gpu(message)) if message.contains(cause)), "{original}: {outcome:?}");
        let (found, warning) = hits(&auto.0).unwrap();
        assert!(found == wanted && warning.is_some_and(|warning| warning.contains(cause)), "{original}");
    }
}

/// The own p-values of the first term, as bits.
fn p_values(solver: &Solver, batch: &Batch<'_>, shuffles: usize) -> Vec<u64> {
    let fits = Solver::new(Device::Cpu).fit(batch).unwrap();
    let p_values = Request { batch, fits: &fits, tested: &|_| vec![1], shuffles, seed: 0 }.run(solver).unwrap();
    assert_eq!(p_values.warning, None);
    p_values.own.into_iter().map(f64::to_bits).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn inexact_division_changes_no_count() {
    // A fit so close that its partial r² is 1 in f32. One shuffle in 120 leaves it as it is.
    let (x, z) = ([1.0, 2.0, 4.0, 8.0, 3.0], [0.5, -1.0, 0.0, 2.0, 7.0]);
    let batch = Batch::new([&x[..], &z[..]], &[1.0, 2.00001, 4.0, 8.00002, 3.0]).unwrap();
    let (solver, gpu) = solver(Device::Gpu, true);
    gpu.sabotage("return above / below;", "return above / below * (1.0 - 3e-7);");
    assert_eq!(p_values(&solver, &batch, 999), p_values(&Solver::new(Device::Reference), &batch, 999));
    assert!(gpu.launches() > 0);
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
        let float64 = integer.link.state().hold(gpu()).adapter.float64.then(|| integer.with_float64());
        for solver in [integer].into_iter().chain(float64) {
            let design = solver.upload(&plain).unwrap();
            let resident = |batch| design.run(batch, &PLAIN, true).unwrap().0;
            for (fits, case) in [(solver.fit(&plain).unwrap(), 0), (resident(&plain), 0), (resident(&weighted), 1)] {
                assert!(fits.iter().all(|fit| fit.route() == Route::Gpu));
                assert!(
                    fits.estimates()
                        .iter()
                        .zip(cpu[case].estimates())
                        .all(|(ours, theirs)| (ours - theirs).abs() < 1e-13)
                );
                assert!(Check::of_first_groups(&[&plain, &weighted][case].head(20_000), &fits).unwrap().worst < 1e-12);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn later_runs_make_no_new_buffers() {
    let (columns, (solver, gpu)) = (columns(), solver(Device::Gpu, true));
    let batch = batch(&columns).head(4000);
    let run = || (solver.fit(&batch).is_ok(), p_values(&solver, &batch, 99), gpu.spare_buffers());
    let first = run();
    assert!(first.0 && (1..9).contains(&first.2));
    assert_eq!(run(), first);
}

#[test]
#[ignore = "needs a GPU"]
fn auto_hands_every_kind_of_job_to_a_gpu_that_wins_and_to_no_other() {
    let columns = columns();
    let (many, long) = (batch(&columns), Batch::new([&columns[0], &columns[1]], &columns[2]).unwrap().head(100_000));
    let (few, cpu) = (many.head(20_000), Solver::new(Device::Cpu));
    for (margin, route) in [(f64::INFINITY, Route::Gpu), (0.0, Route::Cpu)] {
        let solver = with_policy(Device::Auto, Policy { margin, ..EAGER });
        // The first job opens the device, and the CPU may finish it meanwhile.
        for (batch, is_open) in [(&many, false), (&many, true), (&long, true)] {
            let (fits, wanted) = (solver.fit(batch).unwrap(), cpu.fit(batch).unwrap());
            assert!(
                fits.estimates().iter().zip(wanted.estimates()).all(|(ours, theirs)| (ours - theirs).abs() < 1e-13)
            );
            assert!(fits.warning().is_none() && (!is_open || fits.iter().last().unwrap().route() == route));
        }
        assert_eq!(solver.upload(&few).unwrap().is_on_gpu(), route == Route::Gpu);
        assert_eq!(p_values(&solver, &few, 99), p_values(&cpu, &few, 99));
        // A trial takes three launches.
        assert_eq!(solver.link.required().unwrap().launches() > 3, route == Route::Gpu);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_family_takes_its_steps_on_the_gpu_and_wrong_sums_are_caught() {
    let [a, b, y] = columns().map(|column| column[..400_000].to_vec());
    let shares: Vec<f64> = a.iter().zip(y).map(|(a, y)| 0.5 + 0.2 * a + 0.3 * y).collect();
    let batch = Batch::new([&a, &b], &shares).unwrap().groups([vec![100; 3000], vec![100_000]].concat()).unwrap();
    let logit = Spec::glm(crate::Glm::new(crate::Family::Binomial), crate::Errors::Classical).unwrap();
    let cpu = Solver::new(Device::Cpu).fit_with(&batch, &logit).unwrap();
    let agrees = |fits: &Fits| fits.estimates().iter().zip(cpu.estimates()).all(|(a, b)| (a - b).abs() < 1e-10);
    let fits = solver(Device::Auto, true).0.fit_with(&batch, &logit).unwrap();
    assert!(agrees(&fits) && fits.warning().is_none() && fits.iter().last().unwrap().route() == Route::Gpu);

    for (original, faulty) in [("left * own.score", "left * own.curvature"), ("vec4(launch.nonce)", "vec4(0u)")] {
        let [required, auto] = [Device::Gpu, Device::Auto].map(|device| {
            let (solver, gpu) = solver(device, true);
            gpu.sabotage(original, faulty);
            solver.fit_with(&batch, &logit)
        });
        assert!(matches!(required, Err(Error::Gpu(why)) if why.contains("checksum")));
        assert!(auto.is_ok_and(|fits| agrees(&fits) && fits.warning().is_some()));
    }
}
