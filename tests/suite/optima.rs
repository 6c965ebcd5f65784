//! Objectives with several local optima: the answer must not depend on the device or on the order of the rows.

use arrow_array::RecordBatch;
use manyfit::{Device, Solver, Table};
use serde_json::json;

use crate::common::{Random, fit_on, fitted, floats, numbers, problems, table, texts};

/// Small weighted groups, with a heavy-tailed term `x` and a rare dummy `d`. The target `b` is 0 or 1, and `y` has outliers.
fn small_groups(random: &mut Random, groups: u64) -> RecordBatch {
    let mut rows = Vec::new();
    for group in 0..groups {
        let (slope, carriers, is_weighted) = (2.0 * random.normal(), 2 + random.below(2), random.chance(0.7));
        for row in 0..8 + random.below(9) {
            let x = random.normal() / random.uniform(0.02, 1.0);
            let b = f64::from(slope * x + 1.5 * random.normal() > 0.0);
            let y = slope * x + random.normal() / random.uniform(0.05, 1.0);
            let weight = if is_weighted && row > 1 { random.normal().exp() } else { 1.0 };
            rows.push([group as f64, x, f64::from(row < carriers), b, y, weight]);
        }
    }
    let names = ["g", "x", "d", "b", "y", "w"].into_iter().enumerate();
    table(names.map(|(at, name)| (name, numbers(rows.iter().map(|row| row[at])))))
}

/// Holds the solver, on shuffled rows, to the CPU on the rows as they are. Returns the statuses.
fn assert_agrees(solver: &Solver, formula: &str, json: serde_json::Value) -> Vec<String> {
    let (random, cpu) = (&mut Random::new(1), Solver::new(Device::Cpu));
    let data = small_groups(random, problems(2000));
    let [wanted, got] = [(&cpu, &data), (solver, &random.shuffled(&data))]
        .map(|(solver, data)| fit_on(solver, data, formula, &json).table(Table::Coefficients).unwrap());
    let [statuses, own_statuses] = [&wanted, &got].map(|table| texts(table, "status"));
    let [groups, errors, estimates] = ["g", "std_error", "estimate"].map(|name| floats(&wanted, name));
    let mut faults = Vec::new();
    for (at, own) in floats(&got, "estimate").into_iter().enumerate() {
        let (estimate, status, own_status) = (estimates[at], &statuses[at], &own_statuses[at]);
        let is_near = (own - estimate).abs() <= 1e-9 * estimate.abs().max(errors[at]);
        if own_status != status || !(is_near || (own.is_nan() && estimate.is_nan())) {
            faults.push(format!("group {}: {own} ({own_status}) is not {estimate} ({status})", groups[at]));
        }
    }
    assert!(faults.is_empty(), "{} faults: {:#?}", faults.len(), &faults[..faults.len().min(12)]);
    statuses
}

fn share_of(statuses: &[String], status: &str) -> f64 {
    statuses.iter().filter(|own| *own == status).count() as f64 / statuses.len() as f64
}

/// Firth's objective for an intercept and one term, from its definition.
fn penalised_likelihood(x: &[f64], y: &[f64], [intercept, slope]: [f64; 2]) -> f64 {
    let odds = |x: &f64| (-(intercept + slope * x).abs()).exp();
    let weights = Vec::from_iter(x.iter().map(|x| odds(x) / (1.0 + odds(x)).powi(2)));
    let (mut likelihood, mut determinant) = (0.0, 0.0);
    for (at, (own, y)) in x.iter().zip(y).enumerate() {
        let eta = intercept + slope * own;
        likelihood += y * eta - eta.max(0.0) - odds(own).ln_1p();
        determinant += (0..at).map(|other| weights[at] * weights[other] * (own - x[other]).powi(2)).sum::<f64>();
    }
    likelihood + 0.5 * determinant.ln()
}

on_every_device! {
    fn firth_ignores_the_device_and_the_order_of_rows(solver) {
        let json = json!({ "by": ["g"], "weights": "w", "family": "binomial", "firth": true });
        assert!(share_of(&assert_agrees(solver, "b ~ x + d", json), "ok") > 0.8);
    }

    fn bisquare_ignores_the_device_and_the_order_of_rows(solver) {
        let statuses = assert_agrees(solver, "y ~ x + d", json!({ "by": ["g"], "weights": "w", "loss": "bisquare" }));
        assert!(share_of(&statuses, "ok") > 0.6 && share_of(&statuses, "not_unique") > 0.02);
    }

    fn mirror_images_of_firths_maximum_are_not_unique(solver) {
        let x = [-2.0, -1.0, 1.0, 2.0, -2.0, -1.0, 1.0, 2.0, -9.0, 9.0];
        let columns = [("x", x), ("y", x.map(|x| f64::from(x > 0.0))), ("d", x.map(|x| f64::from(x * x > 9.0)))];
        let data = table(columns.map(|(name, values)| (name, numbers(values))));
        let model = fit_on(solver, &data, "y ~ x + d", &json!({ "family": "binomial", "firth": true }));
        let coefficients = model.table(Table::Coefficients).unwrap();
        assert_eq!(texts(&coefficients, "status"), ["not_unique"; 3]);
        assert!(floats(&coefficients, "estimate")[2].abs() > 1.0);
    }
}

#[test]
fn no_point_of_a_grid_is_higher_than_firths_estimate() {
    let json = json!({ "by": ["g"], "family": "binomial", "firth": true });
    let data = small_groups(&mut Random::new(2), 150);
    let estimates = floats(&fitted(&data, "b ~ x", json, Table::Coefficients), "estimate");
    let ([groups, x, b], mut first) = (["g", "x", "b"].map(|name| floats(&data, name)), 0);
    for (group, &estimate) in groups.chunk_by(f64::eq).zip(estimates.as_chunks().0) {
        let height = |point| penalised_likelihood(&x[first..][..group.len()], &b[first..][..group.len()], point);
        let slopes = |intercept: f64| (-60..=60).map(move |at| [intercept, (f64::from(at) / 12.0).sinh() / 8.0]);
        let grid = (-15..=15).flat_map(|at| slopes(f64::from(at) / 5.0));
        assert!(grid.map(height).fold(f64::MIN, f64::max) <= height(estimate) + 1e-9, "group {}", group[0]);
        first += group.len();
    }
}

#[test]
fn firth_needs_no_reference_on_many_separated_rows() {
    let x = Random::new(3).normals(100_000);
    let data = table([("y", numbers(x.iter().map(|&x| f64::from(x > 0.0)))), ("x", numbers(x))]);
    let models = fitted(&data, "y ~ x", json!({ "family": "binomial", "firth": true, "device": "cpu" }), Table::Models);
    assert_eq!([texts(&models, "status"), texts(&models, "route")], [["ok"], ["cpu"]]);
    assert!(floats(&models, "iterations")[0] < 80.0);
}

/// Twice the restricted log-likelihood of τ, from its definition.
fn restricted_likelihood(estimates: &[f64], errors: &[f64], tau: f64) -> f64 {
    let weights = Vec::from_iter(errors.iter().map(|error| 1.0 / (error * error + tau * tau)));
    let total: f64 = weights.iter().sum();
    let mean = estimates.iter().zip(&weights).map(|(y, w)| w * y).sum::<f64>() / total;
    estimates.iter().zip(&weights).map(|(y, w)| w.ln() - w * (y - mean).powi(2)).sum::<f64>() - total.ln()
}

#[test]
fn no_tau_of_a_fine_grid_is_likelier_than_the_pooled_one() {
    let (random, mut with_several) = (&mut Random::new(4), 0);
    for problem in 0..problems(400) {
        // Groups of very unlike precision, each of two rows that give it this estimate and this error.
        let errors = Vec::from_iter((0..3 + random.below(6)).map(|_| (3.0 * random.normal()).exp()));
        let estimates =
            Vec::from_iter(errors.iter().map(|error| 2.0 * error * random.normal() * random.normal().exp()));
        let y = estimates.iter().zip(&errors).flat_map(|(estimate, error)| [estimate - error, estimate + error]);
        let data = table([("y", numbers(y)), ("g", numbers((0..2 * errors.len()).map(|row| (row / 2) as f64)))]);
        let average = fitted(&data, "y ~ 1", json!({ "by": ["g"], "pool": true, "device": "cpu" }), Table::Average);
        let height = |tau| restricted_likelihood(&estimates, &errors, tau);
        let grid = Vec::from_iter((-1500..1500).map(|at| height((f64::from(at) / 100.0).exp())));
        let own = height(floats(&average, "tau")[0]);
        assert!(grid.iter().all(|&other| other <= own + 1e-9), "problem {problem}: {estimates:?} {errors:?}");
        with_several += usize::from(grid.windows(3).filter(|own| own[1] > own[0].max(own[2]) + 1e-9).count() > 1);
    }
    assert!(with_several >= 5, "{with_several}");
}
