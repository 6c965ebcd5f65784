//! The work over all fits: adjusting, moderating, pooling and averaging.

use arrow_array::RecordBatch;
use manyfit::Table;
use serde_json::json;

use crate::common::{
    Random, assert_close, assert_same_table, fitted, floats, numbers, only, options, table, texts, with, words,
};

/// Groups of `length` rows, in which `draw` gives each one's slope and the size of its noise.
fn panel(
    random: &mut Random,
    groups: usize,
    length: usize,
    draw: impl Fn(&mut Random, usize) -> (f64, f64),
) -> (RecordBatch, Vec<f64>) {
    let (truths, x): (Vec<_>, _) =
        ((0..groups).map(|group| draw(random, group)).collect(), random.normals(groups * length));
    let y: Vec<f64> = x
        .iter()
        .enumerate()
        .map(|(row, x)| truths[row / length].0 * x + truths[row / length].1 * random.normal())
        .collect();
    let keys = numbers((0..groups * length).map(|row| (row / length) as f64));
    (table([("g", keys), ("x", numbers(x)), ("y", numbers(y))]), truths.into_iter().map(|(slope, _)| slope).collect())
}

fn slopes(table: &RecordBatch, name: &str) -> Vec<f64> {
    floats(&only(table, "term", |term| term == "x"), name)
}

#[test]
fn adjusted_p_values_follow_their_definitions_and_count_the_tests_that_are_not_listed() {
    // The first groups fit perfectly, and so have no tests.
    let (data, _) = panel(&mut Random::new(1), 60, 8, |random, group| (random.normal(), f64::from(group > 4)));
    for method in ["bh", "by", "holm", "bonferroni"] {
        let json = json!({ "by": ["g"], "adjust": method });
        let all = fitted(&data, "y ~ x", json.clone(), Table::Coefficients);
        let (p_values, tests) = (slopes(&all, "p_value"), 55.0);
        let rank = |p: f64| p_values.iter().filter(|other| **other <= p).count() as f64;
        let harmonic: f64 = if method == "by" { (1..=55).map(|k| 1.0 / f64::from(k)).sum() } else { 1.0 };
        let adjust = |&p: &f64| match method {
            _ if p.is_nan() => p,
            "bonferroni" => (tests * p).min(1.0),
            "holm" => {
                p_values.iter().filter(|q| **q <= p).map(|&q| (tests + 1.0 - rank(q)) * q).fold(0.0, f64::max).min(1.0)
            }
            _ => p_values.iter().filter(|q| **q >= p).map(|&q| harmonic * tests / rank(q) * q).fold(1.0, f64::min),
        };
        assert_close(&slopes(&all, "adjusted_p_value"), &p_values.iter().map(adjust).collect::<Vec<_>>());
        let tested =
            fitted(&data, "y ~ x", with(json.clone(), json!({ "hypothesis": ["x", "Intercept, x"] })), Table::Tests);
        assert_close(
            &floats(&tested, "adjusted_p_value").into_iter().step_by(2).collect::<Vec<_>>(),
            &slopes(&all, "adjusted_p_value"),
        );

        let listed = fitted(&data, "y ~ x", with(json, json!({ "max_p": 0.01 })), Table::Coefficients);
        let kept: Vec<f64> = p_values.iter().copied().filter(|p| *p <= 0.01).collect();
        assert!(kept.len() > 5 && slopes(&listed, "p_value") == kept);
        let largest = kept.iter().copied().fold(0.0, f64::max);
        let own = slopes(&listed, "adjusted_p_value")[kept.iter().position(|p| *p == largest).unwrap()];
        let wanted = if method.starts_with("b") && method.len() == 2 {
            harmonic * tests / rank(largest) * largest
        } else {
            adjust(&largest)
        };
        assert_close(&[own], &[wanted]);
    }
}

#[test]
fn the_false_discovery_rate_holds() {
    let mut random = Random::new(2);
    let share = |_| {
        let (data, truths) = panel(&mut random, 400, 10, |_, group| (if group % 4 == 0 { 1.5 } else { 0.0 }, 1.0));
        let adjusted = slopes(
            &fitted(&data, "y ~ x", json!({ "by": ["g"], "adjust": "bh" }), Table::Coefficients),
            "adjusted_p_value",
        );
        let found: Vec<f64> =
            truths.into_iter().zip(adjusted).filter(|(_, p)| *p <= 0.2).map(|(truth, _)| truth).collect();
        found.iter().filter(|truth| **truth == 0.0).count() as f64 / found.len() as f64
    };
    // It is the level times the share of true nulls, and this mean has an error of 0.006.
    let rate = (0..40).map(share).sum::<f64>() / 40.0;
    assert!((rate - 0.15).abs() < 0.02, "{rate}");
}

#[test]
fn moderated_errors_find_the_prior_and_hold_their_level() {
    // Variances from a scaled inverse chi-squared with 6 degrees of freedom; the first group fits perfectly.
    let noise = |random: &mut Random| 2.0 / (random.normals(6).iter().map(|z| z * z).sum::<f64>() / 6.0).sqrt();
    let (data, _) = panel(&mut Random::new(3), 6000, 5, |random, group| (0.0, noise(random) * f64::from(group > 0)));
    let json = json!({ "by": ["g"], "moderate": true, "hypothesis": ["x"] });
    let model = manyfit::fit(&data, "y ~ x", &options(json)).unwrap();
    let [moderated, models, tests] =
        [Table::Coefficients, Table::Models, Table::Tests].map(|table| model.table(table).unwrap());
    let plain = fitted(&data, "y ~ x", json!({ "by": ["g"] }), Table::Coefficients);
    // Each posterior variance is (3 s² + 6 x 4) / 9.
    let (own, errors, sigmas) =
        (slopes(&plain, "std_error"), slopes(&moderated, "std_error"), floats(&models, "sigma"));
    let point = |group: usize| (sigmas[group].powi(2), (sigmas[group] * errors[group] / own[group]).powi(2));
    let slope = (point(1).1 - point(2).1) / (point(1).0 - point(2).0);
    assert!((slope - 3.0 / 9.0).abs() < 0.04 && (point(1).1 - slope * point(1).0 - 24.0 / 9.0).abs() < 0.2, "{slope}");
    let p_values = slopes(&moderated, "p_value");
    assert!(errors[0] > 0.0 && (p_values.iter().filter(|p| **p < 0.1).count() as f64 / 6000.0 - 0.1).abs() < 0.012);
    assert_close(&floats(&tests, "p_value"), &p_values);
    assert_close(&floats(&models, "f_p_value"), &p_values);
}

#[test]
fn pooling_maximises_the_restricted_likelihood_and_beats_the_groups_own_estimates() {
    for (seed, tau) in [(1, 0.3), (2, 0.0), (3, 0.02), (4, 50.0)] {
        let (data, truths) =
            panel(&mut Random::new(seed), 200, 30, |random, _| (2.0 + tau * random.normal(), random.normal().exp()));
        let model = manyfit::fit(&data, "y ~ x", &options(json!({ "by": ["g"], "pool": true }))).unwrap();
        let [pooled, average] = [Table::Coefficients, Table::Average].map(|table| model.table(table).unwrap());
        let (estimates, errors, found) =
            (slopes(&pooled, "estimate"), slopes(&pooled, "std_error"), slopes(&average, "tau")[0]);
        let at = |tau: f64| {
            let weights: Vec<f64> = errors.iter().map(|error| 1.0 / (error * error + tau * tau)).collect();
            let total: f64 = weights.iter().sum();
            let mean = weights.iter().zip(&estimates).map(|(w, y)| w * y).sum::<f64>() / total;
            (
                weights.iter().zip(&estimates).map(|(w, y)| w.ln() - w * (y - mean).powi(2)).sum::<f64>() - total.ln(),
                mean,
                total,
            )
        };
        for other in [0.0, found * 0.9999, found * 1.0001, found + 1e-3, 2.0 * tau] {
            assert!(at(other).0 <= at(found).0, "{other} is likelier than {found}");
        }
        assert_close(
            &[slopes(&average, "estimate")[0], slopes(&average, "std_error")[0]],
            &[at(found).1, at(found).2.sqrt().recip()],
        );
        let loss =
            |estimates: &[f64]| estimates.iter().zip(&truths).map(|(own, truth)| (own - truth).powi(2)).sum::<f64>();
        assert!(tau > 1.0 || loss(&slopes(&pooled, "pooled_estimate")) < 0.6 * loss(&estimates));
    }
}

#[test]
fn a_group_without_an_estimate_gets_the_pooled_mean_and_is_counted() {
    let (data, _) = panel(&mut Random::new(1), 20, 10, |random, _| (random.normal(), 1.0));
    // The first group is left with one row.
    let model = manyfit::fit(data.slice(9, 191), "y ~ x", &options(json!({ "by": ["g"], "pool": true }))).unwrap();
    let (pooled, (average, summary)) =
        (model.table(Table::Coefficients).unwrap(), model.batches_summarised(Table::Average.into()).unwrap());
    let [mean, error, tau] = ["estimate", "std_error", "tau"].map(|name| slopes(&average[0], name)[0]);
    assert_close(
        &[slopes(&pooled, "pooled_estimate")[0], slopes(&pooled, "pooled_std_error")[0]],
        &[mean, error.hypot(tau)],
    );
    assert_eq!([texts(&average[0], "n"), texts(&average[0], "n_dropped")], [["19"; 2], ["1"; 2]]);
    assert!(summary.to_string().contains("1 group left out"), "{summary}");
}

#[test]
fn differing_baselines_spoil_only_the_terms_that_depend_on_them() {
    let mut random = Random::new(1);
    let arms = (0..120).map(|row| if row < 30 { ["b", "c"][row % 2] } else { ["a", "b", "c"][row % 3] });
    let columns = [("g", numbers((0..120).map(|row| f64::from(row / 30)))), ("arm", words(arms))];
    let data = table(columns.into_iter().chain(["x", "z", "y"].map(|name| (name, numbers(random.normals(120))))));
    for pool in [false, true] {
        let model = manyfit::fit(&data, "y ~ x + z * arm", &options(json!({ "by": ["g"], "pool": pool }))).unwrap();
        let (average, summary) = model.batches_summarised(Table::Average.into()).unwrap();
        let known = texts(&average[0], "term")
            .into_iter()
            .zip(texts(&average[0], "status"))
            .filter(|(_, status)| status != "not_estimable");
        assert_eq!(known.collect::<Vec<_>>(), [("x".to_owned(), "ok".to_owned())]);
        assert_eq!(floats(&average[0], "estimate").iter().filter(|own| !own.is_nan()).count(), 1);
        assert!(summary.notes[0].contains("ref="));
        let agreed = fitted(&data, "y ~ x + z * C(arm, ref='b')", json!({ "by": ["g"], "pool": pool }), Table::Average);
        assert!(floats(&agreed, "estimate").iter().all(|own| own.is_finite()));
        assert_close(&slopes(&agreed, "estimate"), &slopes(&average[0], "estimate"));
    }
}

#[test]
fn a_table_in_parts_gives_the_same_figures() {
    let mut random = Random::new(5);
    let (data, _) = panel(&mut random, 1500, 12, |random, _| (random.normal(), random.normal().exp()));
    let data = random.shuffled(&data);
    let json = json!({ "by": ["g"], "moderate": true, "pool": true, "adjust": "holm", "max_p": 0.5, "hypothesis": ["x = 1"],
        "interval": "confidence", "diagnostics": true, "keep": ["x"] });
    let [whole, parts] = [json.clone(), with(json, json!({ "memory": "1MB" }))]
        .map(|json| manyfit::fit(&data, "y ~ x", &options(json)).unwrap());
    assert!(!parts.is_in_memory());
    for table in [Table::Coefficients, Table::Tests, Table::Average, Table::Covariance, Table::Rows, Table::Scores] {
        assert_same_table(&parts.table(table).unwrap(), &whole.table(table).unwrap());
    }
    assert_same_table(&parts.predict(data.slice(0, 500)).unwrap(), &whole.predict(data.slice(0, 500)).unwrap());
}
