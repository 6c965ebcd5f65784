//! Whole numbers that spell months or dates, windows that need their span, and new data of another quantity.

use std::sync::Arc;

use arrow_array::{ArrayRef, Date32Array, DurationSecondArray, Int32Array, RecordBatch};
use chrono::{Datelike, Days, NaiveDate};
use manyfit::{Model, Output, Table};
use serde_json::json;

use crate::common::{
    Random, assert_close, assert_same_table, fails, fitted, floats, folder, manyfit, numbers, options, refusal,
    succeeds, table, texts, with, words,
};

/// Rows along an order `t`, whose `x` and `y` depend only on their number.
fn along(order: ArrayRef) -> RecordBatch {
    let (random, rows) = (&mut Random::new(1), order.len());
    table([("t", order), ("x", numbers(random.normals(rows))), ("y", numbers(random.normals(rows)))])
}

/// The same numbers as integers, floats and text.
fn held(values: &[i32]) -> [ArrayRef; 3] {
    let floats = numbers(values.iter().map(|&value| value.into()));
    [Arc::new(Int32Array::from(values.to_vec())), floats, words(values.iter().map(i32::to_string))]
}

fn yyyymm(month: i32) -> i32 {
    200_001 + month / 12 * 100 + month % 12
}

fn saved(model: &Model) -> Model {
    let mut bytes = Vec::new();
    model.save_to(&mut bytes).unwrap();
    Model::from_bytes(bytes).unwrap()
}

#[test]
fn six_digits_are_months_and_eight_are_dates() {
    let months: Vec<i32> = (0..40).filter(|month| month % 7 != 3).collect();
    let lagged = |order| fitted(&along(order), "y ~ lag(x) + lag(x, 12)", json!({ "order": "t" }), Table::Rows);
    for order in held(&Vec::from_iter(months.iter().copied().map(yyyymm))) {
        assert_same_table(&lagged(order), &lagged(Arc::new(Int32Array::from(months.clone()))));
    }

    let first = NaiveDate::from_ymd_opt(2023, 12, 20).unwrap();
    let dates: Vec<NaiveDate> = (0..90).filter(|day| day % 5 != 2).map(|day| first + Days::new(day)).collect();
    let digits: Vec<i32> =
        dates.iter().map(|date| date.year() * 10_000 + (date.month() * 100 + date.day()) as i32).collect();
    let json = json!({ "order": "t", "window": "20d", "half_life": "9d" });
    let forecasts = |order| floats(&fitted(&along(order), "y ~ lag(x, '1d')", json.clone(), Table::Rows), "fitted");
    let wanted = forecasts(words(dates.iter().map(NaiveDate::to_string)));
    assert!(wanted.iter().filter(|value| value.is_finite()).count() > 30);
    held(&digits).into_iter().for_each(|order| assert_close(&forecasts(order), &wanted));
}

#[test]
fn counters_stay_counters() {
    let counters: [(&[i32], &str, f64); 4] = [
        (&[202_311, 202_312, 202_313, 202_401], "lag(x)", 2.0),
        (&[300_001, 400_001, 500_001], "lag(x, 100000)", 2.0),
        (&[20_230_227, 20_230_228, 20_230_229], "lag(x)", 2.0),
        (&[202_311, 202_312, 202_401, 20_240_201], "lag(x)", 1.0),
    ];
    for (values, lag, rows) in counters {
        for order in held(values) {
            let models = fitted(&along(order), &format!("{lag} ~ 1"), json!({ "order": "t" }), Table::Models);
            assert_eq!(floats(&models, "n"), [rows], "{values:?}");
        }
    }
}

#[test]
fn all_parts_of_a_spilled_table_read_the_digits_alike() {
    const GROUPS: usize = 8000;
    let random = &mut Random::new(2);
    for (last, pairs) in [(200_012, 23.0), (200_013, 22.0)] {
        let mut text = "g,t,x,y\n".to_owned();
        for (group, month) in (0..GROUPS).flat_map(|group| (0..24).map(move |month| (group, month))) {
            let t = if (group, month) == (GROUPS - 1, 11) { last } else { yyyymm(month) };
            text += &format!("{group},{t},{:.3},{:.3}\n", random.normal(), random.normal());
        }
        let files = folder(&[("all.csv", text.as_bytes())]);
        let fit = |more| {
            let options = options(with(json!({ "by": ["g"], "order": "t" }), more));
            manyfit::fit(files.path().join("all.csv").as_path(), "y ~ lag(x)", &options).unwrap()
        };
        let (whole, spilled) = (fit(json!({})), fit(json!({ "memory": "16MB" })));
        assert!(!spilled.is_in_memory());
        let models = spilled.table(Table::Models).unwrap();
        assert_eq!(floats(&models, "n")[0], pairs);
        assert_same_table(&models, &whole.table(Table::Models).unwrap());

        // New data is read as the table was, whatever its own numbers could spell.
        let new = table([("g", words(["0", "0"])), ("t", numbers([200_012.0, 200_101.0])), ("x", numbers([1.0, 2.0]))]);
        let january = if last == 200_012 { "ok" } else { "missing_term" };
        for model in [&whole, &spilled, &saved(&spilled)] {
            assert_eq!(texts(&model.predict(&new).unwrap(), "status"), ["missing_term", january]);
        }
    }
}

#[test]
fn a_window_by_time_needs_its_whole_span() {
    let data = along(Arc::new(Date32Array::from_iter_values((0..40).map(|row| 19_000 + 3 * row))));
    for device in ["cpu", "reference"] {
        let json = json!({ "order": "t", "window": "30d", "device": device });
        let lenient = with(json.clone(), json!({ "min_rows": 3 }));
        // The first row leaves at the eleventh, whose fit forecasts the twelfth.
        for (kind, short, status) in [(Table::Wide, 10, "too_few_rows"), (Table::Rows, 11, "no_fit")] {
            let [strict, lenient] = [&json, &lenient].map(|json| fitted(&data, "y ~ x", json.clone(), kind));
            assert_eq!(texts(&strict, "status")[..short], vec![status; short]);
            assert_eq!(texts(&lenient, "status")[3..], ["ok"; 37]);
            assert_same_table(&strict.slice(short, 40 - short), &lenient.slice(short, 40 - short));
        }
    }
    let model = manyfit::fit(&data, "y ~ x", &options(json!({ "order": "t", "window": "90d" }))).unwrap();
    assert!(model.summary().unwrap().to_string().contains("whole span, and `min_rows`"));
}

#[test]
fn new_data_must_hold_what_was_fitted() {
    let quantities: [(&str, ArrayRef); 3] = [
        ("numbers", numbers((0..8).map(f64::from))),
        ("dates", Arc::new(Date32Array::from_iter_values(0..8))),
        ("lengths of time", Arc::new(DurationSecondArray::from_iter_values(0..8))),
    ];
    let uses = [
        ("y ~ t", json!({})),
        ("t ~ x", json!({})),
        ("y ~ poly(t, 2)", json!({})),
        ("y ~ x + offset(t)", json!({})),
        ("y ~ C(t)", json!({})),
        ("y ~ x | t", json!({})),
        ("y ~ 1", json!({ "by": ["t"] })),
        ("y ~ lag(x, rows=1)", json!({ "order": "t" })),
    ];
    for ((formula, json), (was, old)) in uses.iter().flat_map(|own| quantities.iter().map(move |old| (own, old))) {
        let model = manyfit::fit(along(old.clone()), formula, &options(json.clone())).unwrap();
        for model in [saved(&model), model] {
            for (is, new) in &quantities {
                for output in [Output::Predictions, Output::Scores].map(|output| output(along(new.clone()).into())) {
                    match was == is {
                        true => drop(model.table(output).unwrap()),
                        false => assert!(
                            refusal(model.table(output)).starts_with(&format!(
                                "column `t`: it held {was} when it was fitted, but holds {is} in the new data"
                            )),
                            "{formula}"
                        ),
                    }
                }
            }
        }
    }
}

#[test]
fn the_command_refuses_a_day_number_for_a_date() {
    let old = b"day,month,y\n2025-01-06,2024-11,1\n2025-01-13,2024-12,3\n2025-01-20,2025-01,2\n2025-01-27,2025-02,6\n";
    let files = folder(&[("old.csv", old), ("new.csv", b"day,month,y\n45663,2024Q4,1\n45670,2025Q1,2\n")]);
    let cases: [(&[&str], &str); 3] = [
        (&["y ~ day"], "`day`: it held dates"),
        (&["y ~ I(day == '2025-01-06')"], "`day`: it held dates"),
        (&["y ~ lag(y)", "--order=month"], "`month`: it held months"),
    ];
    for (arguments, cause) in cases {
        let fit = |more: &[&str]| manyfit(files.path(), &[&["fit", "old.csv"], arguments, more].concat());
        fails(&mut fit(&["--predict=new.csv"]), 2, &[cause]);
        succeeds(&mut fit(&["--save=model.parquet"]));
        fails(&mut manyfit(files.path(), &["predict", "model.parquet", "new.csv"]), 2, &[cause]);
    }
}
