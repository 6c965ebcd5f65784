//! `scale`, `poly` and `ns`.

use std::sync::Arc;

use arrow_array::{RecordBatch, TimestampNanosecondArray};
use manyfit::Table;
use serde_json::json;

use crate::common::{Random, assert_close, assert_same_table, fitted, floats, numbers, options, rows, table, texts};

fn estimates(data: &RecordBatch, terms: &str) -> Vec<f64> {
    floats(&fitted(data, &format!("y ~ {terms}"), json!({}), Table::Coefficients), "estimate")
}

#[test]
fn the_columns_are_r_s_in_memory_and_on_disk() {
    // From R's lm.
    let cases: [(usize, &str, &[f64]); 10] = [
        (40, "poly(x, 3)", &[1.06732745618, 3.01602654511, -1.08165792745, -0.0953260624767]),
        (40, "scale(x)", &[1.06732745618, 0.482950762495]),
        (40, "0 + scale(x, center = FALSE)", &[1.18000641325]),
        (40, "ns(x, 1)", &[0.197303782821, 2.06996453496]),
        (40, "ns(x, 2)", &[-0.121361634445, 2.74697636672, 0.889681215263]),
        (40, "ns(x, 3)", &[-0.0617082229528, 1.40558497631, 2.36912421569, 1.04609787914]),
        (
            40,
            "ns(x, df = 5)",
            &[-0.0118335241105, 1.00699569707, 1.88441000691, 0.767728023298, 1.88781875486, 1.50298833618],
        ),
        (90000, "ns(x, 4)", &[-0.00601992066724, 1.01176953598, 1.3169044729, 2.2640119801, 1.70399727733]),
        (90000, "poly(x, 2)", &[0.999972934162, 166.830768914, 0.146755452447]),
        (
            90000,
            "ns(pmin(pmax(x, 10), 50) + pmax(x - 90, 0), 3)",
            &[0.150493574682, 0.928867562187, 2.08220973742, 1.8273748656],
        ),
    ];
    for (count, terms, wanted) in cases {
        let column =
            |value: fn(f64, f64) -> f64| numbers((0..count).map(|i| value(i as f64, (i * i * 7 % 101) as f64)));
        let data = table([("x", column(|i, k| k + i % 13.0 / 16.0)), ("y", column(|i, k| i.sin() + k / 50.0))]);
        assert_close(&estimates(&data, terms), wanted);
        let spilled = manyfit::fit(&data, &format!("y ~ {terms}"), &options(json!({"memory": "1MB"}))).unwrap();
        assert_eq!(spilled.is_in_memory(), count < 1000);
        assert_close(&floats(&spilled.table(Table::Coefficients).unwrap(), "estimate"), wanted);
    }
}

const FORMULA: &str = "scale(y) ~ poly(x, 2) * I(z > 0) + ns(z, 3) + I(scale(log(w))^2) + offset(scale(w))";

fn panel(count: usize, groups: usize) -> RecordBatch {
    let random = &mut Random::new(3);
    table([
        ("g", numbers(random.codes(count, groups))),
        ("y", numbers(random.gappy(count, 0.05))),
        ("x", numbers(random.gappy(count, 0.05))),
        ("z", numbers(random.normals(count))),
        ("w", numbers(random.weights(count))),
    ])
}

#[test]
fn each_group_has_its_own_and_keeps_them_for_predictions() {
    let data = panel(30_000, 300);
    let keys = floats(&data, "g");
    let own: Vec<usize> = (0..keys.len()).filter(|&row| keys[row] == 7.0).collect();
    let alone = fitted(&rows(&data, own.clone()), FORMULA, json!({}), Table::Rows);
    for json in [json!({"by": ["g"]}), json!({"by": ["g"], "memory": "1MB"})] {
        let model = manyfit::fit(&data, FORMULA, &options(json)).unwrap();
        let (all, new) = (model.table(Table::Rows).unwrap(), model.predict(rows(&data, own[..5].to_vec())).unwrap());
        for name in ["fitted", "residual"] {
            assert_close(&floats(&rows(&all, own.clone()), name), &floats(&alone, name));
            assert_close(&floats(&new, name), &floats(&alone, name)[..5]);
        }
    }
}

#[test]
fn a_spline_is_straight_beyond_its_rows() {
    let model = manyfit::fit(panel(200, 1), "y ~ ns(z, 4)", &options(json!({}))).unwrap();
    let predict = |z: [f64; 3]| floats(&model.predict(table([("z", numbers(z))])).unwrap(), "fitted");
    let z = floats(&panel(200, 1), "z");
    for (end, way) in [(z.iter().copied().fold(0.0, f64::max), 1.0), (z.iter().copied().fold(0.0, f64::min), -1.0)] {
        let (far, near) = (predict([0.0, 1.0, 5.0].map(|step| end + way * step)), predict([end - way * 1e-4; 3]));
        assert_close(&[(far[2] - far[0]) / 5.0], &[far[1] - far[0]]);
        assert!(((far[0] - near[0]) / 1e-4 / (far[1] - far[0]) - 1.0).abs() < 1e-6);
    }
}

#[test]
fn timestamps_keep_their_digits() {
    let random = &mut Random::new(4);
    let millis = random.codes(200, 5000);
    let nanos = millis.iter().map(|&millis| 1_700_000_000_000_000_123 + millis as i64 * 1_000_000);
    let data = table([
        ("y", numbers(random.normals(200))),
        ("epoch", numbers(millis.iter().map(|millis| 1.7e12 + millis))),
        ("time", Arc::new(TimestampNanosecondArray::from_iter_values(nanos)) as _),
        ("plain", numbers(millis)),
    ]);
    for term in ["scale(@)", "poly(@, 5)", "ns(@, 5)"] {
        for column in ["epoch", "time"] {
            assert_close(&estimates(&data, &term.replace('@', column)), &estimates(&data, &term.replace('@', "plain")));
        }
    }
}

#[test]
fn polynomials_stay_orthonormal_beside_an_outlier_and_at_any_scale() {
    let random = &mut Random::new(5);
    for (outlier, unit) in [(3.0, 1.0), (30.0, 1e-200), (1e3, 1e200), (1e4, 1.0)] {
        let x = random.normals(99).into_iter().chain([outlier]).map(|x| x * unit);
        let data = table([("x", numbers(x)), ("y", numbers(random.normals(100)))]);
        let model = manyfit::fit(&data, "y ~ poly(x, 5)", &options(json!({}))).unwrap();
        let (all, sigma) =
            (model.table(Table::Coefficients).unwrap(), floats(&model.table(Table::Models).unwrap(), "sigma"));
        assert_close(&floats(&all, "std_error")[1..], &[sigma[0]; 5]);
        assert_close(&floats(&all, "estimate")[..3], &estimates(&data, "poly(x, 2)"));
    }
}

#[test]
fn too_few_distinct_values_are_collinear() {
    let y = numbers(Random::new(6).normals(60));
    for (term, levels, rank) in [
        ("scale(x)", 1, 1.0),
        ("poly(x, 4)", 3, 3.0),
        ("poly(x, 2)", 1, 1.0),
        ("ns(x, 4)", 1, 1.0),
        ("ns(x, 5)", 3, 3.0),
        ("ns(x, 3)", 2, 2.0),
    ] {
        let data = table([("y", y.clone()), ("x", numbers((0..60).map(|row| 0.1 * f64::from(1 + row % levels))))]);
        let model = manyfit::fit(&data, &format!("y ~ {term}"), &options(json!({}))).unwrap();
        let models = model.table(Table::Models).unwrap();
        assert_eq!(
            (texts(&models, "status"), floats(&models, "rank")),
            (vec!["collinear".to_owned()], vec![rank]),
            "{term}"
        );
        let new = model.predict(table([("x", numbers([0.1, 0.17]))])).unwrap();
        assert_eq!(texts(&new, "status"), ["ok", "not_estimable"], "{term}");
    }
    let data = panel(100, 1);
    for (terms, spanned) in [("poly(z, 3)", "I(z^2)"), ("ns(z, 5)", "z"), ("scale(z)", "z")] {
        assert!(estimates(&data, &format!("{terms} + {spanned}")).last().unwrap().is_nan(), "{terms}");
    }
}

#[test]
fn raw_powers_go_with_windows() {
    let rows =
        |formula| fitted(&panel(80, 1), formula, json!({"order": "w", "window": "30", "min_rows": 9}), Table::Rows);
    assert_same_table(&rows("y ~ poly(x, 2, raw = TRUE)"), &rows("y ~ x + I(x^2)"));
}
