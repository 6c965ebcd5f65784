//! Weights, robust errors and the tables that go beyond single fits.

use arrow_array::RecordBatch;
use manyfit::{Options, Table};
use serde_json::json;

use crate::{
    common::{Random, assert_close, fitted, floats, numbers, options, rows, table, texts, words},
    exact::{
        Errors, {self},
    },
};

/// `twin` is collinear, and most columns have gaps of their own.
fn awkward(length: usize) -> RecordBatch {
    let random = &mut Random::new(1);
    let x = random.gappy(length, 0.05);
    let spoil = |values: Vec<f64>, step: usize, by: f64| {
        numbers(values.into_iter().enumerate().map(|(row, value)| if row % step == 3 { by } else { value }))
    };
    table([
        ("g", numbers(random.codes(length, 2))),
        ("twin", numbers(x.iter().map(|x| 3.0 * x - 1.0))),
        ("x", numbers(x)),
        ("z", numbers(random.normals(length))),
        ("y0", numbers(random.gappy(length, 0.1))),
        ("y1", numbers(random.normals(length))),
        ("w", spoil(random.weights(length), 17, 0.0)),
        ("a", spoil(random.codes(length, 9), 19, f64::NAN)),
        ("b", numbers(random.codes(length, 6))),
        ("t", spoil((0..length).map(|row| -(row as f64)).collect(), 23, f64::NAN)),
    ])
}

fn pick(data: &RecordBatch, name: &str, rows: &[usize]) -> Vec<f64> {
    let values = floats(data, name);
    rows.iter().map(|&row| values[row]).collect()
}

/// The rows of group 1 that have all of `needed`, and a weight.
fn usable(data: &RecordBatch, needed: &[&str]) -> Vec<usize> {
    let (columns, g, w): (Vec<_>, _, _) =
        (needed.iter().map(|name| floats(data, name)).collect(), floats(data, "g"), floats(data, "w"));
    (0..data.num_rows())
        .filter(|&row| g[row] == 1.0 && w[row] > 0.0 && columns.iter().all(|column| !column[row].is_nan()))
        .collect()
}

on_every_device! {
    fn every_kind_of_error_combines_with_weights_gaps_targets_and_a_dropped_term(solver) {
        let data = awkward(1300);
        let kinds = [
            (json!({}), "z"), (json!({ "se": "hc0" }), "z"), (json!({ "se": "hc1" }), "z"), (json!({ "se": "hc2" }), "z"), (json!({ "se": "hc3" }), "z"),
            (json!({ "cluster": ["a"] }), "a"), (json!({ "cluster": ["a", "b"] }), "a"),
            (json!({ "se": "newey-west", "order": "t", "lags": 4 }), "t"), (json!({ "se": "newey-west", "order": "t", "lags": 5000 }), "t"),
        ];
        for (kind, (json, needed)) in kinds.into_iter().enumerate() {
            let options = Options { weights: Some("w".into()), by: vec!["g".into()], ..options(json) };
            for (dropped, intercept) in [("twin", true), ("I(0 * z + 2)", true), ("I(0 * z)", false)] {
                let formula = format!("y0 + y1 ~ x + {dropped} + z + {}", u8::from(intercept));
                let fit = solver.fit_table(&data, &formula, &options).unwrap().table(Table::Coefficients).unwrap();
                for (place, target) in ["y0", "y1"].into_iter().enumerate() {
                    let own: Vec<usize> = usable(&data, &["x", target, needed]).into_iter().rev().collect();
                    let codes = [pick(&data, "a", &own), pick(&data, "b", &own)];
                    let errors = match kind {
                        0 => Errors::Classical,
                        1..=4 => Errors::White(kind as u8 - 1),
                        5 | 6 => Errors::Clustered(&codes[..kind - 4]),
                        _ => Errors::NeweyWest(options.lags.unwrap()),
                    };
                    let design: Vec<_> = intercept.then(|| vec![1.0; own.len()]).into_iter().chain(["x", "z"].map(|name| pick(&data, name, &own))).collect();
                    let mut wanted = exact::fit(&design, &pick(&data, target, &own), Some(&pick(&data, "w", &own)), &errors);
                    [&mut wanted.estimates, &mut wanted.std_errors].into_iter().for_each(|values| values.insert(design.len() - 1, f64::NAN));
                    let got = fit.slice((2 + place) * (design.len() + 1), design.len() + 1);
                    assert!(wanted.error(&floats(&got, "estimate"), &floats(&got, "std_error")) < 1e-9, "{formula} under kind {kind}");
                    assert_eq!((floats(&got, "n")[0], texts(&got, "status")[0].as_str()), (own.len() as f64, "collinear"));
                }
            }
        }
    }

    fn an_error_that_does_not_exist_is_empty(solver) {
        let data = table([
            ("y", numbers([1.0, 3.0, 2.0, 6.0, 4.0])),
            ("lone", numbers([0.0, 0.0, 0.0, 0.0, 1.0])),
            ("far", numbers([1.0, 2.0, 3.0, 4.0, 1e7])),
            ("firm", words(["a"; 5])),
        ]);
        let fit = |formula, json| solver.fit_table(&data, formula, &options(json)).unwrap().table(Table::Coefficients).unwrap();
        for kind in ["hc2", "hc3"] {
            assert_eq!(texts(&fit("y ~ lone", json!({ "se": kind })), "status"), ["ok", "no_errors"]);
        }
        let one_cluster = fit("y ~ far", json!({ "cluster": ["firm"] }));
        assert_eq!(texts(&one_cluster, "status"), ["no_errors"; 2]);
        assert!(floats(&one_cluster, "estimate").iter().all(|value| value.is_finite()) && floats(&one_cluster, "std_error").iter().all(|value| value.is_nan()));
        // A leverage of 1 - 5e-14 is not 1.
        let (near, wanted) = (fit("y ~ far", json!({ "se": "hc3" })), exact::fit(&[vec![1.0; 5], floats(&data, "far")], &floats(&data, "y"), None, &Errors::White(3)));
        assert!(wanted.error(&floats(&near, "estimate"), &floats(&near, "std_error")) < 1e-9);
    }
}

#[test]
fn with_one_term_the_wald_statistic_is_the_square_of_t() {
    for (formula, json) in
        [("y0 ~ x", json!({ "se": "hc3" })), ("y0 ~ x - 1", json!({ "cluster": ["b"], "device": "reference" }))]
    {
        let [coefficients, models] =
            [Table::Coefficients, Table::Models].map(|table| fitted(&awkward(200), formula, json.clone(), table));
        let last = |name| floats(&coefficients, name).pop().unwrap();
        assert_close(
            &[floats(&models, "f_statistic")[0], floats(&models, "f_p_value")[0]],
            &[last("statistic").powi(2), last("p_value")],
        );
    }
}

#[test]
fn fitted_values_keep_their_digits_on_timestamps() {
    let data = table([
        ("t", numbers((0..5).map(|row| 1.7e12 + f64::from(row)))),
        ("y", numbers([1.0, 3.0, 2.0, 6.0, f64::NAN])),
    ]);
    let own = fitted(&data, "y ~ t", json!({}), Table::Rows);
    assert_close(&floats(&own, "fitted"), &[0.9, 2.3, 3.7, 5.1, 6.5]);
    assert_close(&floats(&own, "residual"), &[0.1, 0.7, -1.7, 0.9, f64::NAN]);
}

#[test]
fn each_target_sees_only_the_levels_of_its_own_rows() {
    let nan = f64::NAN;
    let data = table([
        ("g", numbers([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 2.0])),
        ("s", words(["a", "a", "b", "b", "c", "c", "c", "c"])),
        ("y", numbers([1.0, 3.0, 4.0, 6.0, 8.0, 10.0, 7.0, 8.0])),
        ("z", numbers([nan, nan, 4.0, 6.0, 1.0, 3.0, nan, nan])),
    ]);
    let model = manyfit::fit(&data, "y + z ~ s", &Options::by(["g"])).unwrap();
    let wide = model.table(Table::Wide).unwrap();
    assert_close(&floats(&wide, "Intercept"), &[2.0, 5.0, 7.5, nan]);
    assert_close(&floats(&wide, "s[c vs a]"), &[7.0, nan, nan, nan]);
    assert_close(&floats(&wide, "s[c vs b]"), &[nan, -3.0, nan, nan]);
    assert_eq!(texts(&model.table(Table::Average).unwrap(), "status")[..2], ["not_estimable", "saturated"]);

    // The keys are text here, and one group and one level are new.
    let new = table([("s", words(["a", "c", "d", "a", "c"])), ("g", words(["1", "1", "1", "2", "3"]))]);
    assert_close(&floats(&model.predict(new).unwrap(), "fitted"), &[2.0, nan, 9.0, 2.0, nan, nan, nan, nan, nan, nan]);
}

#[test]
fn the_average_is_over_the_full_rank_fits_in_key_order() {
    let slopes = [1.0, 4.0, 2.0, 9.0, f64::NAN];
    let x = |row: usize| if slopes[row / 2].is_nan() { 1.0 } else { (row % 2) as f64 };
    let column = |value: &dyn Fn(usize) -> f64| numbers((0..10).map(value));
    let data = table([
        ("t", column(&|row| (row / 2) as f64)),
        ("x", column(&x)),
        ("y", column(&|row| slopes[row / 2].max(0.0) * x(row))),
    ]);
    let average = |lags: Option<usize>| {
        fitted(
            &rows(&data, [6, 2, 9, 0, 4, 1, 8, 3, 5, 7]),
            "y ~ x",
            json!({ "by": ["t"], "lags": lags }),
            Table::Average,
        )
        .slice(1, 1)
    };
    // The deviations are -3, 0, -2 and 5.
    assert_close(
        &["estimate", "std_error", "n"].map(|name| floats(&average(None), name)[0]),
        &[4.0, (38.0_f64 / 3.0 / 4.0).sqrt(), 4.0],
    );
    assert_close(&floats(&average(Some(1)), "std_error"), &[(38.0_f64 - 10.0).sqrt() / 4.0]);
}

#[test]
fn a_name_that_a_table_has_already_gets_an_underscore() {
    let data = table([("status", numbers([1.0; 3])), ("n", numbers([0.0, 1.0, 2.0])), ("y", numbers([1.0, 3.0, 5.0]))]);
    let wide = fitted(&data, "y ~ n", json!({ "by": ["status"] }), Table::Wide);
    assert_close(&["status_", "n_", "n"].map(|name| floats(&wide, name)[0]), &[1.0, 2.0, 3.0]);
}

#[test]
fn a_table_without_rows_gives_tables_without_rows() {
    for json in [
        json!({ "by": ["g"] }),
        json!({ "by": ["g", "b"], "order": "t", "window": "3" }),
        json!({ "by": ["g"], "permutations": 9, "check": true }),
    ] {
        for table in [Table::Coefficients, Table::Wide, Table::Models, Table::Rows] {
            assert_eq!(fitted(&awkward(0), "y0 ~ x + C(a)", json.clone(), table).num_rows(), 0);
        }
    }
}
