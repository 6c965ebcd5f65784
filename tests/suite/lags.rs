//! `lag` in formulas.

use std::sync::Arc;

use arrow_array::{ArrayRef, Date32Array, DictionaryArray, RecordBatch, types::Int32Type};
use arrow_schema::{Field, Schema};
use manyfit::Table;
use serde_json::json;

use crate::common::{
    Random, assert_close, assert_same_table, fitted, floats, numbers, options, rows, table, texts, words,
};

/// For each row, the row that `lag` finds, counted from one; zero for none.
fn found(order: ArrayRef, lag: &str) -> manyfit::Result<Vec<f64>> {
    let place = numbers((1..=order.len()).map(|row| row as f64));
    let ordered = Field::new("t", order.data_type().clone(), true).with_dict_is_ordered(true);
    let schema = Schema::new(vec![ordered, Field::new("x", place.data_type().clone(), true)]);
    let data = RecordBatch::try_new(schema.into(), vec![order, place])?;
    let rows = manyfit::fit(data, &format!("{lag} ~ 1"), &options(json!({"order": "t"})))?.table(Table::Rows)?;
    let sums = floats(&rows, "fitted").into_iter().zip(floats(&rows, "residual")).map(|(a, b)| (a + b).round());
    Ok(sums.map(|sum| if sum.is_nan() { 0.0 } else { sum }).collect())
}

fn ordered(labels: [&str; 4]) -> ArrayRef {
    Arc::new(DictionaryArray::<Int32Type>::from_iter(labels))
}

#[test]
fn a_lag_counts_true_steps_and_only_rows_cross_a_gap() {
    let days = || Arc::new(Date32Array::from(vec![17, 3, 10, 11, 24])) as ArrayRef;
    let cases: [(ArrayRef, &str, &[f64]); 14] = [
        (numbers([5.0, 1.0, 2.0, f64::NAN, 4.0]), "lag(x)", &[5.0, 0.0, 2.0, 0.0, 0.0]),
        (numbers([5.0, 1.0, 2.0, f64::NAN, 4.0]), "lag(x, 3)", &[3.0, 0.0, 0.0, 0.0, 2.0]),
        (numbers([5.0, 1.0, 2.5, f64::NAN, 4.0]), "lag(x, rows=1)", &[5.0, 0.0, 2.0, 0.0, 3.0]),
        (numbers([1.0, 2.0, 3.0, 4.0]), "lag(lag(x))", &[0.0, 0.0, 1.0, 2.0]),
        (words(["9", "10", "12", "13"]), "lag(x)", &[0.0, 1.0, 0.0, 3.0]),
        (words(["Dec-2023", "Jan-2024", "Mar-2024", "Apr-2024"]), "lag(x)", &[0.0, 1.0, 0.0, 3.0]),
        (words(["2023Q3", "2023Q4", "2024Q3", "2024Q4"]), "lag(x, 4)", &[0.0, 0.0, 1.0, 2.0]),
        (words(["2019-W52", "2020-W01", "2020-W52", "2021-W01", "2021-W02"]), "lag(x)", &[0.0, 1.0, 0.0, 0.0, 4.0]),
        (words(["2020-W52", "2020-W53", "2021-W01"]), "lag(x)", &[0.0, 1.0, 2.0]),
        (
            words(["2024-01-01/2024-01-07", "2024-01-08/2024-01-14", "2024-01-15/2024-01-21"]),
            "lag(x)",
            &[0.0, 1.0, 2.0],
        ),
        (ordered(["low", "mid", "high", "top"]), "lag(x)", &[0.0, 1.0, 2.0, 3.0]),
        (ordered(["2023-12", "2024-01", "2024-03", "2024-04"]), "lag(x)", &[0.0, 1.0, 0.0, 3.0]),
        (days(), "lag(x, '7d')", &[3.0, 0.0, 2.0, 0.0, 1.0]),
        (words(["2024-02-28 23:00", "2024-02-29 01:00", "2024-02-29 03:00"]), "lag(x, '2h')", &[0.0, 1.0, 2.0]),
    ];
    for (order, lag, wanted) in cases {
        assert_eq!(found(order.clone(), lag).unwrap(), wanted, "{lag} along {order:?}");
    }
    let refused = [
        (days(), "lag(x, 2)", r#"lag(x, "2d") for a length of time, or lag(x, rows=2)"#),
        (numbers([1.0, 1.5]), "lag(x)", "whole numbers or periods"),
        (words(["2023-W53", "2024-W01"]), "lag(x)", "ISO"),
        (numbers([1.0, 2.0]), "lag(x, '1d')", "needs dates or times"),
        (numbers([1.0, 2.0, 2.0]), "lag(x)", "two rows have the value"),
    ];
    for (order, lag, cause) in refused {
        let message = found(order, lag).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// Groups of rising times with gaps, and their lags made by hand.
fn series(groups: usize, length: usize) -> RecordBatch {
    let (random, count) = (&mut Random::new(7), groups * length);
    let mut times = vec![0.0; count];
    for row in (0..count).filter(|row| row % length > 0) {
        times[row] = times[row - 1] + if random.chance(0.1) { 2.0 } else { 1.0 };
    }
    let (y, x, state) = (random.gappy(count, 0.03), random.gappy(count, 0.03), random.codes(count, 3));
    let lagged = |values: &[f64], steps: f64| {
        let earlier = |row: usize| (row - (row % length).min(2)..row).find(|&other| times[other] == times[row] - steps);
        numbers((0..count).map(|row| earlier(row).map_or(f64::NAN, |other| values[other])))
    };
    table([
        ("g", numbers((0..count).map(|row| (row / length) as f64))),
        ("y1", lagged(&y, 1.0)),
        ("x2", lagged(&x, 2.0)),
        ("state1", lagged(&state, 1.0)),
        ("t", numbers(times)),
        ("y", numbers(y)),
        ("x", numbers(x)),
        ("state", numbers(state)),
    ])
}

#[test]
fn a_lag_is_the_column_made_by_hand_in_memory_and_spilled() {
    let (lagged, by_hand) = ("I(y - lag(y)) ~ lag(exp(x), 2) + poly(lag(y), 2)", "I(y - y1) ~ exp(x2) + poly(y1, 2)");
    let (panel, long) = (series(400, 50), series(1, 40_000));
    for data in [Random::new(8).shuffled(&panel), panel, long.clone()] {
        let wanted = fitted(&data, by_hand, json!({"by": ["g"]}), Table::Coefficients);
        for memory in ["1GB", "1MB"] {
            let model =
                manyfit::fit(&data, lagged, &options(json!({"by": ["g"], "order": "t", "memory": memory}))).unwrap();
            assert_eq!(model.is_in_memory(), memory == "1GB");
            let got = model.table(Table::Coefficients).unwrap();
            ["estimate", "n"].iter().for_each(|name| assert_close(&floats(&got, name), &floats(&wanted, name)));
        }
    }
    let model = manyfit::fit(Random::new(9).shuffled(&long), lagged, &options(json!({"order": "t", "memory": "1MB"})));
    assert!(model.unwrap().table(Table::Models).unwrap_err().to_string().contains("rising order"));
}

#[test]
fn lags_serve_categories_windows_and_new_rows() {
    let data = Random::new(10).shuffled(&series(3, 60));
    let (lagged, by_hand) = ("y ~ lag(x, 2) + C(lag(state))", "y ~ x2 + C(state1)");
    let json = json!({"by": ["g"], "order": "t", "window": "30", "min_rows": 10});
    assert_same_table(&fitted(&data, lagged, json.clone(), Table::Rows), &fitted(&data, by_hand, json, Table::Rows));

    let model = manyfit::fit(&data, lagged, &options(json!({"by": ["g"], "order": "t"}))).unwrap();
    assert_same_table(&model.predict(&data).unwrap(), &fitted(&data, by_hand, json!({"by": ["g"]}), Table::Rows));
    assert_eq!(texts(&model.predict(rows(&data, [0])).unwrap(), "status"), ["missing_term"]);
    let without_order = data.project(&[0, 6, 7]).unwrap();
    assert!(model.predict(without_order).unwrap_err().to_string().contains("no column `t`"));
}
