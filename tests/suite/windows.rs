//! Rolling and expanding windows.

use std::sync::Arc;

use arrow_array::{Date32Array, RecordBatch};
use arrow_schema::DataType;
use manyfit::{Options, Table};
use serde_json::{Value, json};

use crate::common::{
    Random, assert_close, assert_same_table, fitted, floats, numbers, options, rows, table, texts, with, words,
};

/// One group in time order, with gaps in time and in the values, an outlier, and a stretch where `d` is constant.
fn series(random: &mut Random, length: usize, ties: bool) -> (Vec<i32>, RecordBatch) {
    let mut day = 19_000;
    let days: Vec<i32> = (0..length)
        .map(|_| random.below(3) as i32 + i32::from(!ties))
        .map(|step| {
            day += step;
            day
        })
        .collect();
    let mut x = random.gappy(length, 0.05);
    x[length / 3] = 1e12;
    let columns = [
        ("day", Arc::new(Date32Array::from(days.clone())) as _),
        ("x", numbers(x)),
        (
            "d",
            numbers(
                (0..length).map(|row| if row > 2 * length / 3 { 0.5 } else { random.normal() }).collect::<Vec<_>>(),
            ),
        ),
        ("y", numbers(random.gappy(length, 0.1))),
        ("z", numbers(random.normals(length))),
        ("w", numbers(random.weights(length))),
        ("count", numbers(random.gappy(length, 0.1).into_iter().map(|value| (value + 1.0).exp().floor()))),
        ("misses", numbers(random.codes(length, 5))),
        ("firm", numbers(random.codes(length, 6))),
    ];
    (days, table(columns))
}

/// Compares every window of several kinds with the plain fit of its rows, under each of the options in `methods`.
fn assert_windows_are_plain_fits(formula: &str, methods: &[Value]) {
    let windows = [
        ("9", None),
        ("14d", None),
        ("expanding", None),
        ("12", Some("4")),
        ("expanding", Some("20d")),
        ("25d", Some("6d")),
    ];
    for (seed, ((window, half_life), method)) in
        (0..).zip(windows.into_iter().flat_map(|window| methods.iter().map(move |method| (window, method))))
    {
        let (random, by_rows) = (&mut Random::new(seed), window.parse::<usize>().ok());
        let (days, data) = series(random, 50, by_rows.is_none());
        let method = with(json!({ "weights": "w" }), method.clone());
        let json =
            with(json!({ "order": "day", "window": window, "half_life": half_life, "min_rows": 1 }), method.clone());
        let model = manyfit::fit(random.shuffled(&data), formula, &options(json)).unwrap();
        for kind in [Table::Coefficients, Table::Models] {
            let all = model.table(kind).unwrap();
            let size = all.num_rows() / 50;
            for end in 0..50 {
                let inside = |&row: &usize| match (by_rows, window.strip_suffix('d')) {
                    (Some(length), _) => row <= end && end - row < length,
                    (_, span) => {
                        (0..span.map_or(i32::MAX, |span| span.parse().unwrap())).contains(&(days[end] - days[row]))
                    }
                };
                let age = |row: usize| match half_life.map(|life: &str| (life.strip_suffix('d'), life)) {
                    None => 0.0,
                    Some((Some(life), _)) => f64::from(days[end] - days[row]) / life.parse::<f64>().unwrap(),
                    Some((None, life)) => (end as f64 - row as f64) / life.parse::<f64>().unwrap(),
                };
                let mut columns = data.columns().to_vec();
                columns[5] = numbers(
                    floats(&data, "w").into_iter().enumerate().map(|(row, weight)| weight * 0.5_f64.powf(age(row))),
                );
                let own = rows(&RecordBatch::try_new(data.schema(), columns).unwrap(), (0..50).filter(inside));
                assert_same_table(&all.slice(end * size, size), &fitted(&own, formula, method.clone(), kind));
            }
        }
    }
}

#[test]
fn every_window_equals_fitting_its_rows_alone() {
    let methods = [
        json!({}),
        json!({ "se": "hc1" }),
        json!({ "ridge": 0.5 }),
        json!({ "device": "reference" }),
        json!({ "non_negative": true }),
    ];
    assert_windows_are_plain_fits("y + z ~ x + d", &methods);
}

#[test]
fn every_window_of_a_family_equals_fitting_its_rows_alone() {
    let methods = [json!({ "family": "poisson" }), json!({ "family": "quasipoisson", "cluster": ["firm"] })];
    assert_windows_are_plain_fits("count + misses ~ y + d + offset(z / 4)", &methods);
    assert_windows_are_plain_fits("cbind(count, misses) ~ z", &[json!({ "family": "binomial", "se": "hc0" })]);
}

#[test]
fn every_window_of_a_loss_or_a_quantile_equals_fitting_its_rows_alone() {
    assert_windows_are_plain_fits("y + z ~ d", &[json!({ "loss": "huber" }), json!({ "quantile": 0.3 })]);
}

#[test]
fn windows_of_any_estimator_forecast_test_hypotheses_and_pass_the_check() {
    let (_, data) = series(&mut Random::new(3), 120, false);
    for method in [json!({ "family": "poisson" }), json!({ "loss": "huber" }), json!({ "quantile": 0.4 })] {
        let (formula, method) = ("count ~ z + d + offset(w / 4)", with(method, json!({ "hypothesis": ["z = 0.1"] })));
        let json = with(json!({ "order": "day", "window": "30", "min_rows": 15, "check": true }), method.clone());
        let model = manyfit::fit(&data, formula, &options(json)).unwrap();
        let (tests, forecasts) = (model.table(Table::Tests).unwrap(), model.table(Table::Rows).unwrap());
        let check = model.summary().unwrap().check.unwrap();
        assert!(check.passed() && check.fits > 60, "{method}: {check}");
        assert_eq!(texts(&forecasts, "status")[..15], ["no_fit"; 15]);
        // In the last of these windows, `d` is constant.
        for end in [29, 60, 95, 118] {
            let alone = manyfit::fit(data.slice(end - 29, 30), formula, &options(method.clone())).unwrap();
            assert_same_table(&tests.slice(end, 1), &alone.table(Table::Tests).unwrap());
            let wanted = floats(&alone.predict(data.slice(end + 1, 1)).unwrap(), "fitted");
            assert!(wanted[0].is_finite());
            assert_close(&floats(&forecasts.slice(end + 1, 1), "fitted"), &wanted);
        }
    }
}

#[test]
fn a_long_group_is_the_same_across_its_chunks() {
    let (_, data) = series(&mut Random::new(1), 70_000, false);
    for (window, length) in [("1500", 1500), ("expanding", usize::MAX)] {
        let model =
            manyfit::fit(&data, "y + z ~ d", &options(json!({ "order": "day", "window": window, "min_rows": 5 })))
                .unwrap();
        let (wide, forecasts) = (model.table(Table::Wide).unwrap(), model.table(Table::Rows).unwrap());
        for end in [4_usize + 3, 1499, 1500, 32_767, 32_768, 32_769, 65_536, 69_998] {
            let start = (end + 1).saturating_sub(length);
            let alone = manyfit::fit(data.slice(start, end + 1 - start), "y + z ~ d", &Options::default()).unwrap();
            assert_same_table(&wide.slice(2 * end, 2), &alone.table(Table::Wide).unwrap());
            assert_close(
                &floats(&forecasts.slice(2 * end + 2, 2), "fitted"),
                &floats(&alone.predict(data.slice(end + 1, 1)).unwrap(), "fitted"),
            );
        }
    }
}

#[test]
fn the_check_covers_every_window() {
    let (_, data) = series(&mut Random::new(2), 400, false);
    let model = manyfit::fit(
        data,
        "y ~ x + d",
        &options(json!({ "order": "day", "window": "20", "min_rows": 4, "check": true })),
    )
    .unwrap();
    let check = model.summary().unwrap().check.unwrap();
    assert!(check.passed() && check.fits == 400 && check.worst > 0.0, "{check}");
}

#[test]
fn a_forecast_sees_neither_its_own_instant_nor_a_level_that_is_not_in_its_window() {
    let nan = f64::NAN;
    let data =
        table([("t", numbers([1.0, 2.0, 3.0, 3.0, 4.0, nan])), ("y", numbers([1.0, 3.0, 50.0, 70.0, 0.0, 9.0]))]);
    let json = json!({ "order": "t", "window": "expanding" });
    assert_close(
        &floats(&fitted(&data, "y ~ 1", json.clone(), Table::Rows), "fitted"),
        &[nan, 1.0, 2.0, 2.0, 31.0, nan],
    );
    assert_close(&floats(&fitted(&data, "y ~ 1", json, Table::Wide), "n"), &[1.0, 2.0, 4.0, 4.0, 5.0, 0.0]);

    let data = table([
        ("t", words(["2024-01", "2024-02", "2024-03", "2024-04", "2024-05", "2024-06", "2024-07", "2024-08"])),
        ("s", words(["a", "a", "a", "b", "b", "b", "a", "b"])),
        ("y", numbers([1.0, 2.0, 3.0, 10.0, 20.0, 30.0, 5.0, 0.0])),
    ]);
    let forecasts = fitted(&data, "y ~ s", json!({ "order": "t", "window": "3" }), Table::Rows);
    assert_close(&floats(&forecasts, "fitted"), &[nan, nan, nan, nan, 10.0, 15.0, nan, 25.0]);
    assert_eq!(texts(&forecasts, "t")[7], "2024-08");
}

/// Columns that explain each other exactly, nearly, or for a while, with gaps and an outlier.
fn tight(random: &mut Random, length: usize) -> RecordBatch {
    let (mut x, z, noise) = (random.gappy(length, 0.02), random.normals(length), random.normals(length));
    x[length / 2] = 1e7;
    let column = |value: &dyn Fn(usize) -> f64| numbers((0..length).map(value));
    let single = |value: &dyn Fn(usize) -> f64| arrow_cast::cast(&column(value), &DataType::Float32).unwrap();
    let regime = |row: usize| 7 * row / length % 3;
    let line = |row: usize| 0.7 + 0.3 * x[row] + 2.1 * z[row];
    table([
        ("t", column(&|row| row as f64)),
        ("stamp", column(&|row| 1.7e9 + 60.0 * row as f64)),
        ("x", column(&|row| x[row])),
        ("z", column(&|row| z[row])),
        ("other", numbers(random.normals(length))),
        ("sum", column(&|row| x[row] + 0.3 * z[row])),
        ("single", single(&line)),
        ("d", column(&|row| f64::from(regime(row) == 0))),
        ("s", words((0..length).map(|row| ["a", "b", "c"][regime(row)]))),
        ("y", column(&|row| z[row] + noise[row])),
        ("exact", column(&line)),
        ("near", column(&|row| line(row) + 1e-7 * noise[row])),
        ("edge", column(&|row| line(row) + 6e-14 * noise[row])),
        ("trend", column(&|row| 1e6 + 0.1 * row as f64 + 1e-5 * noise[row])),
        ("broken", column(&|row| line(row) + f64::from(regime(row) == 0) * 1.3 * z[row])),
        ("w", numbers(random.weights(length))),
    ])
}

const TIGHT: [&str; 13] = [
    "exact ~ x + z + other",
    "near ~ x + z + other",
    "edge ~ x + z",
    "single ~ x + z + other",
    "trend ~ stamp + z",
    "broken ~ x + z * d",
    "y ~ x + z + sum + other",
    "y ~ x + z + single",
    "y + near + exact ~ x + z + sum + d",
    "y ~ z * s",
    "y ~ 0 + z + d + I(1 - d) + I(3 * z)",
    "sum ~ 0 + x + z + other",
    "t ~ stamp",
];

fn share_from_sums(models: &RecordBatch) -> f64 {
    texts(models, "route").iter().filter(|route| *route == "cpu").count() as f64 / models.num_rows() as f64
}

#[test]
fn perfect_and_collinear_windows_agree_with_the_reference_and_read_no_rows() {
    let windows = [
        json!({ "window": "25" }),
        json!({ "window": "expanding" }),
        json!({ "window": "40", "weights": "w", "half_life": "15" }),
        json!({ "window": "expanding", "weights": "w", "half_life": "30" }),
    ];
    for (seed, (formula, window)) in
        (0..).zip(TIGHT.iter().flat_map(|formula| windows.iter().map(move |window| (formula, window))))
    {
        let json = with(json!({ "order": "t", "min_rows": 1, "check": true }), window.clone());
        let model = manyfit::fit(tight(&mut Random::new(seed), 300), formula, &options(json)).unwrap();
        let (models, check) = (model.table(Table::Models).unwrap(), model.summary().unwrap().check.unwrap());
        assert!(check.passed(), "{formula}, {window}: {check}");
        assert!(share_from_sums(&models) > 0.8, "{formula}, {window}: {}", share_from_sums(&models));
    }
}

#[test]
fn long_expanding_windows_of_that_kind_resume_in_each_chunk() {
    let data = tight(&mut Random::new(1), 90_000);
    for formula in ["near ~ x + z + other", "broken ~ x + z * d", "y + exact ~ x + z + sum", "trend ~ stamp + z"] {
        let models = fitted(&data, formula, json!({ "order": "t", "window": "expanding" }), Table::Models);
        assert!(share_from_sums(&models) > 0.9995, "{formula}: {}", share_from_sums(&models));
        let size = models.num_rows() / 90_000;
        for end in [9_000, 44_000, 89_999] {
            let alone = fitted(&data.slice(0, end + 1), formula, json!({ "device": "reference" }), Table::Models);
            assert_same_table(&models.slice(end * size, size), &alone);
        }
    }
}

#[test]
fn a_cancelled_job_stops_inside_a_chunk() {
    // Each of these chunks would take minutes.
    let data = tight(&mut Random::new(1), 200_000);
    let methods = [json!({ "se": "hc3" }), json!({ "device": "reference" }), json!({ "check": true })];
    for (method, table) in methods.into_iter().zip([Some(Table::Wide), Some(Table::Rows), None]) {
        let options = options(with(json!({ "order": "t", "window": "100000" }), method.clone()));
        let model = manyfit::fit(&data, "y ~ x + z", &options).unwrap();
        std::thread::scope(|scope| {
            let job =
                scope.spawn(|| table.map_or_else(|| model.report().map(drop), |table| model.table(table).map(drop)));
            while options.progress.read().0 != "fitting windows" {
                std::thread::yield_now();
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
            options.progress.cancel();
            assert!(matches!(job.join().unwrap(), Err(manyfit::Error::Cancelled)));
        });
    }
}
