//! Permutation tests on a GPU with injected faults, and their choice of device.

use super::PermutationRequest;
use crate::{
    Batch, Device, Error, Options, Panel, Solver, Table,
    numeric::drivers::faults::{auto_with_margin, batch, columns, launches, solver},
};

/// The per-test p-values of the first term, as bits.
fn p_values(solver: &Solver, batch: &Batch<'_>, shuffles: usize) -> Vec<u64> {
    let fits = Solver::new(Device::Cpu).fit(batch).unwrap();
    let p_values =
        PermutationRequest { batch, fits: &fits, tested: &|_| vec![1], shuffles, seed: 0 }.run(solver).unwrap();
    assert_eq!(p_values.warning, None);
    p_values.per_test.into_iter().map(f64::to_bits).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn inexact_division_changes_no_count() {
    // A fit so close that its partial r² is 1 in f32. One shuffle in 120 leaves it as it is.
    let (x, z) = ([1.0, 2.0, 4.0, 8.0, 3.0], [0.5, -1.0, 0.0, 2.0, 7.0]);
    let batch = Batch::new([&x[..], &z[..]], &[1.0, 2.00001, 4.0, 8.00002, 3.0]).unwrap();
    let (solver, gpu) = solver(Device::Gpu, true);
    gpu.inject_fault("return above / below;", "return above / below * (1.0 - 3e-7);");
    assert_eq!(p_values(&solver, &batch, 999), p_values(&Solver::new(Device::Reference), &batch, 999));
    assert!(gpu.launches() > 0);
}

#[test]
#[ignore = "needs a GPU"]
fn wrong_permutation_counts_are_caught() {
    let table = Panel { groups: 3, terms: 2, targets: 40, ..Panel::default() }.batch().unwrap();
    let options = Options { permutations: Some(99), ..Options::by(["group"]) };
    for (original, faulty, cause) in [
        ("abs(along)", "abs(along) * 1.5", "permutation"),
        ("min(highest, named)", "0u", "permutation"),
        ("+ plane % MAX_PLANES", "", "permutation"),
        ("atomicStore(&results[0], parameters.nonce);", "", "nonce"),
    ] {
        let (required, gpu) = solver(Device::Gpu, false);
        gpu.inject_fault(original, faulty);
        let outcome = required.fit_table(&table, "y* ~ .", &options).and_then(|model| model.table(Table::Coefficients));
        assert!(matches!(outcome, Err(Error::Gpu(message)) if message.contains(cause)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn later_runs_make_no_new_buffers() {
    let (columns, (solver, gpu)) = (columns(), solver(Device::Gpu, true));
    let batch = batch(&columns).head(4000);
    let run = || (solver.fit(&batch).is_ok(), p_values(&solver, &batch, 99), gpu.idle_buffers());
    let first = run();
    assert!(first.0 && (1..9).contains(&first.2));
    assert_eq!(run(), first);
}

#[test]
#[ignore = "needs a GPU"]
fn auto_hands_permutations_to_a_gpu_that_wins_and_to_no_other() {
    let columns = columns();
    let batch = batch(&columns).head(20_000);
    for (margin, wins) in [(f64::INFINITY, true), (0.0, false)] {
        let solver = auto_with_margin(margin);
        assert_eq!(p_values(&solver, &batch, 99), p_values(&Solver::new(Device::Cpu), &batch, 99));
        // A trial takes three launches.
        assert_eq!(launches(&solver) > 3, wins);
    }
}
