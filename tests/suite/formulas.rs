//! The formula language.

use std::sync::Arc;

use arrow_array::{BooleanArray, Date32Array, RecordBatch, TimestampSecondArray};
use manyfit::{Options, Table};
use serde_json::json;

use crate::common::{Random, assert_close, fitted, floats, numbers, table, texts, words};

fn data() -> RecordBatch {
    let random = &mut Random::new(1);
    table([
        ("y", numbers(random.normals(60))),
        ("x", numbers(random.weights(60))),
        ("z", numbers(random.weights(60))),
        ("a", words((0..60).map(|row| ["q", "p"][row % 2]))),
        ("b", words((0..60).map(|row| ["u", "w", "v"][row % 3]))),
        ("year", numbers((0..60).map(|row| f64::from(9 + row % 5 / 2)))),
        ("odd name", numbers(random.normals(60))),
    ])
}

#[test]
fn terms_have_r_s_order_and_coding() {
    let cases = [
        ("y ~ x:z + z + x", "Intercept, z, x, x:z"),
        ("y ~ x * a", "Intercept, x, a[q vs p], x:a[q vs p]"),
        ("y ~ x:a", "Intercept, x:a[p], x:a[q]"),
        ("y ~ a + x:a", "Intercept, a[q vs p], a[p]:x, a[q]:x"),
        ("y ~ a * b", "Intercept, a[q vs p], b[v vs u], b[w vs u], a[q vs p]:b[v vs u], a[q vs p]:b[w vs u]"),
        ("y ~ 0 + a:b", "a[p]:b[u], a[q]:b[u], a[p]:b[v], a[q]:b[v], a[p]:b[w], a[q]:b[w]"),
        ("y ~ x + a + b - 1", "x, a[p], a[q], b[v vs u], b[w vs u]"),
        ("y ~ (x + z) * a - z:a - x", "Intercept, z, a[q vs p], x:a[p], x:a[q]"),
        ("y ~ C(year)", "Intercept, C(year)[10 vs 9], C(year)[11 vs 9]"),
        (
            "y ~ C(b, ref=\"w\") + C(year, ref=10)",
            "Intercept, C(b)[u vs w], C(b)[v vs w], C(year)[9 vs 10], C(year)[11 vs 10]",
        ),
        ("y ~ . - a - b + log(x)", "Intercept, z, year, odd name, log(x)"),
        ("y ~ X + x + `odd name` + I(x ** 2)", "Intercept, X, odd name, I(x ** 2)"),
        ("y ~ -1 + 1", "Intercept"),
    ];
    for (formula, terms) in cases {
        assert_eq!(
            texts(&fitted(&data(), formula, json!({}), Table::Coefficients), "term").join(", "),
            terms,
            "{formula}"
        );
    }
}

#[test]
fn arithmetic_binds_as_in_r() {
    type Value = fn(f64, f64) -> f64;
    let cases: [(&str, Value); 7] = [
        ("I(-x^2 + z)", |x, z| z - x * x),
        ("I(x - z - 1)", |x, z| x - z - 1.0),
        ("I(x / z * 2)", |x, z| x / z * 2.0),
        ("I(2^-x^0.5)", |x, _| (-x.sqrt()).exp2()),
        ("log(x + 1e-1)", |x, _| (x + 0.1).ln()),
        ("I(log1p(x) + log2(z) * log10(x))", |x, z| x.ln_1p() + z.log2() * x.log10()),
        ("sqrt(abs(exp(-x) - z))", |x, z| ((-x).exp() - z).abs().sqrt()),
    ];
    let data = data();
    for (target, value) in cases {
        let mean = floats(&data, "x").into_iter().zip(floats(&data, "z")).map(|(x, z)| value(x, z)).sum::<f64>() / 60.0;
        let wide = fitted(&data, &format!("{target} ~ 1"), json!({}), Table::Wide);
        assert_close(&floats(&wide, "Intercept"), &[mean]);
        assert_eq!(texts(&wide, "target"), [target]);
    }
}

#[test]
fn patterns_take_the_unused_columns_that_match() {
    let random = &mut Random::new(2);
    let data = table(["gene_b", "gene_a", "gene_age", "other"].map(|name| (name, numbers(random.weights(9)))));
    assert_eq!(texts(&fitted(&data, "gene_* ~ gene_age", json!({}), Table::Wide), "target"), ["gene_b", "gene_a"]);
    assert_eq!(
        texts(&fitted(&data, "log(gene_?*) + other ~ gene_age", json!({}), Table::Wide), "target"),
        ["log(gene_b)", "log(gene_a)", "other"]
    );
}

#[test]
fn dates_count_days_and_truth_values_are_numbers() {
    let data = table([
        ("y", numbers([1.0, 3.0, 5.0, 7.0])),
        ("day", Arc::new(Date32Array::from(vec![10, 11, 12, 13])) as _),
        ("time", Arc::new(TimestampSecondArray::from(vec![0, 43_200, 86_400, 129_600])) as _),
        ("flag", Arc::new(BooleanArray::from(vec![false, false, true, true])) as _),
    ]);
    for (term, wanted) in [("day", [-19.0, 2.0]), ("time", [1.0, 4.0]), ("flag", [2.0, 4.0])] {
        assert_close(
            &floats(&fitted(&data, &format!("y ~ {term}"), json!({}), Table::Coefficients), "estimate"),
            &wanted,
        );
    }
}

#[test]
fn a_fault_is_named_and_pointed_at() {
    let deep = format!("y ~ I({}x{})", "(".repeat(5000), ")".repeat(5000));
    let cases = [
        ("y ~ x^2", "I(x^2)\n  y ~ x^2\n      ^^^"),
        ("y ~ x + yaer", "nearest is `year`"),
        ("y ~ x + yaer", "\n  y ~ x + yaer\n          ^^^^"),
        ("y x", "expected `~`"),
        ("y ~ x +", "expected a column's name"),
        ("y ~ ln(x)", "no function `ln`"),
        ("y ~ log(x", "expected `)`"),
        ("y ~ x > 2", "I(x > 2)"),
        ("y ~ 2 * x", "a number is not a column"),
        ("y ~ odd name", "back quotes"),
        ("y ~ 0", "no terms and no intercept"),
        ("a ~ x", "`a` must hold numbers"),
        ("y ~ log(b)", "`b` must hold numbers"),
        ("y ~ C(b, ref='k')", "no level `k`"),
        ("q* ~ x", "no unused column matches"),
        ("y ~ C(x):C(z)", "60 levels in one group"),
        (&deep, "nests more than"),
    ];
    for (formula, cause) in cases {
        let message = manyfit::fit(data(), formula, &Options::default()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
