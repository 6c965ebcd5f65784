//! Robust and clustered errors of M-estimates, against the definition of the sandwich.

use std::collections::BTreeMap;

use arrow_array::RecordBatch;
use manyfit::{
    Table,
    nalgebra::{DMatrix, DVector},
};
use serde_json::json;

use crate::common::{Random, assert_close, fit_on, floats, numbers, table, texts, with};

const ROWS: usize = 700;

/// Heavy tails, unequal variances, weights, and two clusterings. The term `first` is 1 in one firm alone.
fn panel() -> RecordBatch {
    let random = &mut Random::new(1);
    let (x, z, firm) = (random.normals(ROWS), random.normals(ROWS), random.codes(ROWS, 25));
    let noise = Vec::from_iter(x.iter().map(|x| (1.0 + x.abs()) * random.normal() / random.uniform(0.05, 1.0)));
    let columns = [
        ("y", (0..ROWS).map(|row| x[row] - z[row] + firm[row].sin() + noise[row]).collect()),
        ("first", firm.iter().map(|&firm| f64::from(firm == 0.0)).collect()),
        ("year", random.codes(ROWS, 12)),
        ("w", random.weights(ROWS)),
        ("x", x),
        ("z", z),
        ("firm", firm),
    ];
    table(columns.map(|(name, values)| (name, numbers(values))))
}

/// A⁻¹·B·A⁻¹ on the rows times the roots of their weights. Each of `ways` has its clusters' columns and its sign in B.
fn sandwich(
    data: &RecordBatch,
    terms: &[&str],
    loss: &str,
    fit: (&[f64], f64),
    ways: &[(&[&str], f64)],
) -> DMatrix<f64> {
    let ((estimates, scale), [y, w]) = (fit, ["y", "w"].map(|name| floats(data, name)));
    let (terms, k) = (Vec::from_iter(terms.iter().map(|name| floats(data, name))), terms.len() + 1);
    let (mut hessian, mut scores) = (DMatrix::zeros(k, k), Vec::new());
    for row in 0..ROWS {
        let x = DVector::from_fn(k, |j, _| if j == 0 { 1.0 } else { terms[j - 1][row] }) * w[row].sqrt();
        let u = (y[row] * w[row].sqrt() - x.dot(&DVector::from_column_slice(estimates))) / scale;
        let t = (u / 4.685).powi(2).min(1.0);
        let (psi, derivative) = match loss {
            "huber" => (u.clamp(-1.345, 1.345), f64::from(u.abs() <= 1.345)),
            _ => (u * (1.0 - t).powi(2), (1.0 - t) * (1.0 - 5.0 * t)),
        };
        hessian += &x * x.transpose() * derivative.abs() / scale;
        scores.push(x * psi);
    }
    let mut meat = DMatrix::zeros(k, k);
    if ways.is_empty() {
        scores.iter().for_each(|score| meat += score * score.transpose());
    }
    for (names, sign) in ways {
        let (codes, mut sums) = (Vec::from_iter(names.iter().map(|name| floats(data, name))), BTreeMap::new());
        for (row, score) in scores.iter().enumerate() {
            let cluster = Vec::from_iter(codes.iter().map(|codes| codes[row] as u32));
            *sums.entry(cluster).or_insert_with(|| DVector::zeros(k)) += score;
        }
        let factor = sign * sums.len() as f64 / (sums.len() - 1) as f64 * (ROWS - 1) as f64 / (ROWS - k) as f64;
        sums.values().for_each(|sum| meat += sum * sum.transpose() * factor);
    }
    let bread = hessian.try_inverse().unwrap();
    &bread * meat * &bread
}

on_every_device! {
    fn errors_and_hypotheses_are_those_of_the_sandwich(solver) {
        let data = panel();
        type SignedClusters<'a> = &'a [(&'a [&'a str], f64)];
        let kinds: [(_, SignedClusters<'_>, f64); 4] = [
            (json!({ "se": "hc0" }), &[], 1.0),
            (json!({ "se": "hc1" }), &[], ROWS as f64 / (ROWS - 3) as f64),
            (json!({ "cluster": ["firm"] }), &[(&["firm"], 1.0)], 1.0),
            (json!({ "cluster": ["firm", "year"] }), &[(&["firm"], 1.0), (&["year"], 1.0), (&["firm", "year"], -1.0)], 1.0),
        ];
        for loss in ["huber", "bisquare"] {
            for (errors, ways, factor) in &kinds {
                let json = with(json!({ "loss": loss, "weights": "w", "hypothesis": ["x + z = 0"] }), errors.clone());
                let model = fit_on(solver, &data, "y ~ x + z", &json);
                let [coefficients, models, tests] =
                    [Table::Coefficients, Table::Models, Table::Tests].map(|name| model.table(name).unwrap());
                let fit = (&floats(&coefficients, "estimate")[..], floats(&models, "scale")[0]);
                let wanted = sandwich(&data, &["x", "z"], loss, fit, ways) * *factor;
                assert_eq!(texts(&models, "status"), ["ok"]);
                assert_close(&floats(&coefficients, "std_error"), wanted.diagonal().map(f64::sqrt).as_slice());
                assert_close(&floats(&tests, "std_error"), &[wanted.view((1, 1), (2, 2)).sum().sqrt()]);
            }
        }
    }

    fn a_term_that_rests_on_one_cluster_has_no_error(solver) {
        let data = panel();
        for loss in ["huber", "bisquare"] {
            let json = json!({ "loss": loss, "weights": "w", "cluster": ["firm"] });
            let model = fit_on(solver, &data, "y ~ x + first", &json);
            let [coefficients, models] = [Table::Coefficients, Table::Models].map(|name| model.table(name).unwrap());
            let fit = (&floats(&coefficients, "estimate")[..], floats(&models, "scale")[0]);
            let wanted = sandwich(&data, &["x", "first"], loss, fit, &[(&["firm"], 1.0)]).diagonal().map(f64::sqrt);
            let errors = floats(&coefficients, "std_error");
            assert_eq!(texts(&models, "status"), ["no_errors"]);
            assert_close(&errors[..2], &wanted.as_slice()[..2]);
            assert!(errors[2].is_nan());
        }
    }

    fn absorbed_effects_give_the_errors_of_dummies(solver) {
        for loss in ["huber", "bisquare"] {
            let json = json!({ "loss": loss, "se": "hc0" });
            let [absorbed, dummies] = ["y ~ x + z | year", "y ~ x + z + C(year)"].map(|formula| {
                let coefficients = fit_on(solver, &panel(), formula, &json).table(Table::Coefficients).unwrap();
                floats(&coefficients, "std_error")
            });
            assert_close(&absorbed, &dummies[1..3]);
        }
    }
}
