//! Chosen penalties and bounds: against plain fits of each fold, the reference, and the conditions of an optimum.

use arrow_array::RecordBatch;
use manyfit::{Device, Model, Solver, Table};
use serde_json::{Value, json};

use crate::common::*;

const FORMULA: &str = "y ~ a + b + c + stamp";

/// One group with correlated terms, a timestamp, gaps, weights `w`, folds `f`, times `t` and `counts`.
fn sample(seed: u64) -> RecordBatch {
    let mut random = Random::new(seed);
    let count = 20 + random.below(40);
    let (a, own, c) = (random.normals(count), random.normals(count), random.gappy(count, 0.05));
    let b = Vec::from_iter(a.iter().zip(own).map(|(a, own)| 30.0 * (a + 0.3 * own)));
    let noise = [0.01, 1.0, 5.0][random.below(3)];
    let y = Vec::from_iter((0..count).map(|row| 100.0 + a[row] - 0.01 * b[row] + noise * random.normal()));
    let counts = Vec::from_iter(a.iter().map(|a| (0.5 * a + 0.5 * random.normal()).exp().floor()));
    let stamps = random.normals(count).into_iter().map(|value| 1.7e9 + (3.0 * value).round());
    let (weights, folds) = (random.weights(count), random.codes(count, 4));
    let named = [("a", a), ("b", b), ("c", c), ("y", y), ("counts", counts), ("w", weights), ("f", folds)];
    let more = [("stamp", numbers(stamps)), ("t", numbers((0..count).map(|row| row as f64)))];
    table(named.map(|(name, values)| (name, numbers(values))).into_iter().chain(more))
}

/// Each penalty's name, its formula, and the other options of its plain fit.
fn models() -> Vec<(&'static str, &'static str, Value)> {
    vec![
        ("ridge", FORMULA, json!({})),
        ("ridge", FORMULA, json!({"weights": "w", "standardize": true})),
        ("lasso", FORMULA, json!({"weights": "w"})),
        ("lasso", FORMULA, json!({"standardize": true, "non_negative": true})),
        ("elastic_net", FORMULA, json!({"l1_ratio": 0.3, "upper": [["a", 0.4]]})),
        ("lasso", "counts ~ a + b + c", json!({"family": "poisson"})),
    ]
}

fn figure(model: &Model, name: &str) -> f64 {
    floats(&model.table(Table::Models).unwrap(), name)[0]
}

fn estimates(model: &Model) -> Vec<f64> {
    floats(&model.table(Table::Coefficients).unwrap(), "estimate")
}

on_every_device! {
    fn a_chosen_fit_is_the_plain_fit_at_its_strength(solver) {
        for (seed, (penalty, formula, rest)) in (0..).zip(models()) {
            let data = sample(seed);
            let fit = |strength: Value| fit_on(solver, &data, formula, &with(rest.clone(), json!({penalty: strength})));
            let chosen = fit(json!("cv"));
            assert_eq!(texts(&chosen.table(Table::Models).unwrap(), "status"), ["ok"], "{penalty} {rest}");
            assert_close(&estimates(&chosen), &estimates(&fit(json!(figure(&chosen, "penalty")))));
        }
    }
}

#[test]
fn the_choice_has_the_least_loss_of_the_folds_plain_fits() {
    let strengths = [30.0, 2.0, 0.1, 0.003];
    for seed in 0..problems(4) {
        for (penalty, formula, rest) in models().into_iter().filter(|model| model.1 == FORMULA) {
            let (data, solver) = (sample(seed), Solver::new(Device::Cpu));
            let losses = strengths.map(|strength| {
                let (mut loss, mut total) = (0.0, 0.0);
                for fold in ["0", "1", "2", "3"] {
                    let [held_out, others] =
                        [true, false].map(|is_in| only(&data, "f", |own| own.starts_with(fold) == is_in));
                    let plain = fit_on(&solver, &others, formula, &with(rest.clone(), json!({penalty: strength})));
                    let residuals = floats(&plain.predict(&held_out).unwrap(), "residual");
                    for (residual, weight) in
                        residuals.into_iter().zip(floats(&held_out, "w")).filter(|own| !own.0.is_nan())
                    {
                        let weight = if rest.get("weights").is_some() { weight } else { 1.0 };
                        (loss, total) = (loss + weight * residual * residual, total + weight);
                    }
                }
                loss / total
            });
            let least = losses.into_iter().fold(f64::INFINITY, f64::min);
            let best = losses.iter().position(|loss| *loss <= least * (1.0 + 1e-12)).unwrap();
            let chosen = fit_on(&solver, &data, formula, &with(rest, json!({penalty: strengths, "folds": "f"})));
            assert_close(&[figure(&chosen, "penalty"), figure(&chosen, "cv_error")], &[strengths[best], least]);
        }
    }
}

#[test]
fn neither_the_order_of_the_rows_nor_the_route_changes_a_choice() {
    let [cpu, reference] = [Device::Cpu, Device::Reference].map(Solver::new);
    let foldings =
        [json!({}), json!({"folds": 3, "seed": 5}), json!({"folds": 4, "order": "t"}), json!({"folds": "f"})];
    for seed in 0..problems(4) {
        for (penalty, formula, rest) in models() {
            let json = with(with(rest, json!({penalty: "cv"})), foldings[seed as usize % 4].clone());
            let choice = |solver, data: &RecordBatch| {
                let model = fit_on(solver, data, formula, &json);
                [vec![figure(&model, "penalty"), figure(&model, "cv_error")], estimates(&model)].concat()
            };
            let (data, wanted) = (sample(seed), choice(&reference, &sample(seed)));
            assert_close(&choice(&cpu, &data), &wanted);
            assert_close(&choice(&cpu, &Random::new(seed).shuffled(&data)), &wanted);
        }
    }
}

#[test]
fn a_slope_is_inside_its_bounds_with_no_gradient_or_is_pressed_against_one() {
    let mut pressed = 0;
    for seed in 0..problems(40) {
        let (data, mut random) = (sample(seed), Random::new(seed));
        let bounds = ["a", "b", "c"].map(|name| {
            let lower = random.uniform(-1.0, 0.5) / if name == "b" { 30.0 } else { 1.0 };
            (name, lower, lower + random.uniform(0.0, 1.5))
        });
        let json = json!({"lower": bounds.map(|own| (own.0, own.1)), "upper": bounds.map(|own| (own.0, own.2))});
        let model = manyfit::fit(&data, FORMULA, &options(json)).unwrap();
        let residuals = floats(&model.table(Table::Rows).unwrap(), "residual");
        for ((name, lower, upper), &slope) in bounds.into_iter().zip(&estimates(&model)[1..]) {
            let column = floats(&data, name);
            let products = || column.iter().zip(&residuals).map(|(x, r)| x * r).filter(|own| !own.is_nan());
            let pull = products().sum::<f64>() / products().map(f64::abs).sum::<f64>();
            assert!((lower..=upper).contains(&slope), "{seed}: {name} is {slope}");
            assert!((pull < 1e-8 || slope == upper) && (pull > -1e-8 || slope == lower), "{seed}: {name} has {pull}");
            pressed += usize::from(pull.abs() > 1e-8);
        }
    }
    assert!(pressed > 10);
}

#[test]
fn a_saved_model_keeps_each_strength() {
    for (penalty, formula, rest) in models() {
        let (data, mut bytes) = (sample(9), Vec::new());
        let model = manyfit::fit(&data, formula, &options(with(rest, json!({penalty: "cv", "by": ["f"]})))).unwrap();
        model.save_to(&mut bytes).unwrap();
        let saved = Model::from_bytes(bytes).unwrap();
        assert_eq!(saved.table(Table::Models).unwrap(), model.table(Table::Models).unwrap());
        assert_eq!(saved.predict(&data).unwrap(), model.predict(&data).unwrap());
    }
}

#[test]
fn a_group_with_one_fold_has_too_few_rows() {
    let models = fitted(&sample(1), FORMULA, json!({"lasso": "cv", "folds": "f", "by": ["f"]}), Table::Models);
    assert_eq!(texts(&models, "status"), ["too_few_rows"; 4]);
}

#[test]
fn what_makes_no_sense_is_refused() {
    for (json, words) in [
        (json!({"lower": [["nobody", 0.0]]}), "nobody"),
        (json!({"lower": [["Intercept", 0.0]]}), "ntercept"),
        (json!({"lower": [["a", 2.0]], "upper": [["a", 1.0]]}), "above its upper bound"),
        (json!({"lower": [["a", 0.0]], "se": "hc1"}), "does not combine"),
        (json!({"lower": [["a", 0.0]], "family": "poisson"}), "does not combine"),
        (json!({"ridge": [1.0, 0.0]}), "above zero"),
        (json!({"ridge": []}), "from 1 to"),
        (json!({"ridge": 1.0, "folds": 5}), "needs"),
        (json!({"ridge": "cv", "folds": 1}), "at least 2"),
        (json!({"ridge": "cv", "folds": "nobody"}), "nobody"),
        (json!({"ridge": "cv", "seed": 1}), "needs"),
    ] {
        let why = refusal(manyfit::fit(sample(0), FORMULA, &options(json.clone())));
        assert!(why.contains(words), "{json}: {why}");
    }
}
