//! A scan on a GPU with injected faults.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{
    Batch, Bytes, Device, Error, Options, Panel, Result, Solver, Table,
    numeric::{
        device::gpu::tests::open,
        drivers::{
            faults::{auto_with_margin, launches, solver},
            scans::{ScanProblem, ScanRequest},
        },
        spec::PLAIN,
    },
};

/// A target and a candidate.
type Pair = (u32, u32);

/// Columns of noise. With a limit of 0.05, each candidate has some pairs just above the threshold.
fn noise(rows: usize, columns: usize) -> Vec<Vec<f64>> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    (0..columns).map(|_| (0..rows).map(|_| random.random()).collect()).collect()
}

/// The hits of the second half of the columns with the first half, and any warning.
fn hits(solver: &Solver, columns: &[Vec<f64>], max_p: f64) -> Result<(Vec<Pair>, Option<String>)> {
    let (ones, columns) = (vec![1.0; columns[0].len()], Vec::from_iter(columns.iter().map(Vec::as_slice)));
    let (targets, candidates) = columns.split_at(columns.len() / 2);
    let problem = ScanProblem::of_slices(Batch::new(&ones, targets.to_vec())?, candidates.to_vec().into());
    let results = problem.scan(ScanRequest { solver, spec: &PLAIN, max_p: Some(max_p), check: false, whole: None })?;
    Ok((results.tests.iter().map(|test| (test.candidate, test.target)).collect(), results.warning))
}

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_screen_is_caught() {
    let columns = noise(80, 300);
    // Under the lower limit no pair of the data is near the threshold, so only planted ones can show that it is wrong.
    for (original, faulty, max_p, cause) in [
        ("dot(sums * vec4(1.0)", "dot(sums * vec4(0.99)", 0.05, "checksum"),
        ("atomicStore(&results[at + 1u], parameters.nonce);", "", 0.05, "nonce"),
        (
            "if bits != 0u {",
            "if bits != 0u && (quad + 1u == parameters.quads || four % 2u == 0u) {",
            0.05,
            "other pairs",
        ),
        ("(four << 16u) | bits", "(four << 24u) | bits", 0.05, "do not exist"),
        ("upper * upper >= lower", "upper * upper >= 1.02 * lower", 1e-9, "planted"),
        ("max(x.threshold, vec4(y.threshold[j]))", "vec4(y.threshold[j])", 1e-9, "planted"),
    ] {
        let (wanted, _) = hits(&Solver::new(Device::Cpu), &columns, max_p).unwrap();
        for form in open().screen_forms() {
            let [required, auto] = [Device::Gpu, Device::Auto].map(|device| {
                let (solver, gpu) = solver(device, true);
                gpu.inject_fault(original, faulty);
                gpu.faster_screen.get_or_init(|| (form, 0.0));
                hits(&solver, &columns, max_p)
            });
            assert!(
                matches!(&required, Err(Error::Gpu(why)) if why.contains(cause)),
                "{faulty}, {form:?}: {required:?}"
            );
            let (results, warning) = auto.unwrap();
            assert!(results == wanted && warning.is_some_and(|warning| warning.contains(cause)), "{faulty}, {form:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_form_of_the_screen_keeps_the_hits_at_the_threshold() {
    // Few hits; so many that their list overflows; and columns whose large values f16 all rounds towards zero.
    let mut even = noise(500, 120);
    for (number, column) in even.iter_mut().enumerate() {
        let flips = if number < 60 { 0 } else { number - 60 + 70 };
        let sign = |row: usize| if row.is_multiple_of(2) == (row < 2 * flips) { 1.0 } else { -1.0 };
        column.iter_mut().enumerate().for_each(|(row, value)| *value = sign(row) * (1.0 + 1e-3 * *value));
    }
    for (columns, max_p) in [(noise(333, 280), 0.01), (noise(17, 1600), 0.2), (even, 1e-4)] {
        let (wanted, _) = hits(&Solver::new(Device::Cpu), &columns, max_p).unwrap();
        for form in open().screen_forms() {
            let (solver, gpu) = solver(Device::Gpu, true);
            gpu.faster_screen.get_or_init(|| (form, 0.0));
            assert!(hits(&solver, &columns, max_p).unwrap().0 == wanted && !wanted.is_empty(), "{form:?}, {max_p}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_matrix_screen_that_is_wrong_loses_the_race() {
    let (solver, gpu) = solver(Device::Gpu, true);
    if gpu.screen_forms().count() == 1 {
        return assert!(std::env::var_os("MANYFIT_MATRICES").is_none(), "this GPU has no cooperative matrices");
    }
    gpu.inject_fault("c33 = coopMultiplyAdd(x3, y3, c33);", "");
    let columns = noise(80, 300);
    assert_eq!(hits(&solver, &columns, 0.05).unwrap(), hits(&Solver::new(Device::Cpu), &columns, 0.05).unwrap());
    assert_eq!(Some(gpu.faster_screen().unwrap().0), gpu.screen_forms().next());
}

#[test]
#[ignore = "needs a GPU"]
fn a_limit_on_memory_does_not_shorten_the_screen_and_auto_holds_one_trial_for_all_groups() {
    let scan = |solver: &Solver, groups, terms, memory| {
        let table = Panel { groups, rows: 64, terms, targets: 600, noise: 1e6, ..Panel::default() }.batch().unwrap();
        let options = Options { max_p: Some(0.01), memory, ..Options::by(["group"]) };
        let [ours, theirs] = [solver, &Solver::new(Device::Cpu)].map(|solver| {
            solver.fit_table(&table, "y* ~ each(x*)", &options).unwrap().table(Table::Coefficients).unwrap()
        });
        assert!(ours == theirs && ours.num_rows() > 0);
        launches(solver) as usize
    };
    let unraced = |solver: Solver| {
        solver.executor.gpu().map(|gpu| *gpu.faster_screen.get_or_init(|| (gpu.screen_forms().next().unwrap(), 0.0)));
        solver
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(16).build().unwrap();
    // A job may hold the rows of only 7 candidates.
    let limited = pool.install(|| scan(&unraced(solver(Device::Gpu, true).0), 1, 900, Some(Bytes(600_000_000))));
    assert!((1..=2).contains(&limited), "{limited}");

    // A trial is two calls for each thread, and a GPU that loses gets a second only if the first was short.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let [won, lost] =
        [f64::INFINITY, 0.0].map(|margin| pool.install(|| scan(&unraced(auto_with_margin(margin)), 6, 100, None)));
    assert_eq!([won, lost], [2 + 6, 2]);
}
