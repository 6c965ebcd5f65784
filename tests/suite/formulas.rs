//! The formula language.

use std::{f64::consts::PI, sync::Arc};

use arrow_array::{BooleanArray, Date32Array, RecordBatch, StringArray, TimestampSecondArray};
use manyfit::{Options, Table};
use serde_json::json;

use crate::common::{Random, assert_close, assert_same_table, fitted, floats, numbers, options, table, texts, words};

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
        ("flag", Arc::new(BooleanArray::from_iter((0..60).map(|row| (row != 7).then_some(row % 7 < 3))))),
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
        ("y ~ . - a - b - flag + log(x)", "Intercept, z, year, odd name, log(x)"),
        ("y ~ X + x + `odd name` + I(x ** 2)", "Intercept, X, odd name, I(x ** 2)"),
        ("y ~ -1 + 1", "Intercept"),
        ("y ~ (x + z + year)^2", "Intercept, x, z, year, x:z, x:year, z:year"),
        ("y ~ .**2 - x:z - a - b - flag - `odd name`", "Intercept, x, z, year, x:year, z:year"),
        ("y ~ a / x", "Intercept, a[q vs p], a[p]:x, a[q]:x"),
        ("y ~ (x + z) / year", "Intercept, x, z, x:z:year"),
        ("y ~ as.factor(a) + np.log(x) + Q('odd name')", "Intercept, as.factor(a)[q vs p], np.log(x), Q('odd name')"),
        ("y ~ C(a, Treatment('q'))", "Intercept, C(a, Treatment('q'))[p vs q]"),
        ("y ~ relevel(factor(a), ref = 'q')", "Intercept, relevel(factor(a), ref = 'q')[p vs q]"),
        ("y ~ x * flag + I(z > 1)", "Intercept, x, flag, I(z > 1), x:flag"),
        ("y ~ x:flag", "Intercept, x:flag[false], x:flag[true]"),
        ("y ~ flag / x", "Intercept, flag, flag[false]:x, flag[true]:x"),
        ("y ~ 0 + I(z > 1) + a", "I(z > 1)[false], I(z > 1)[true], a[q vs p]"),
        ("y ~ x:as.numeric(flag)", "Intercept, x:as.numeric(flag)"),
        (
            "y ~ poly(x, 2):a + offset(z)",
            "Intercept, poly(x, 2)[1]:a[p], poly(x, 2)[2]:a[p], poly(x, 2)[1]:a[q], poly(x, 2)[2]:a[q]",
        ),
        ("y ~ ? - a - b + log(x)", "Intercept, x, z, log(x)"),
        ("y ~ log(ye* + 1) + x*fl*", "Intercept, log(year + 1), x, flag, x:flag"),
        ("y ~ I(ye*^2 - ye*)", "Intercept, I(year^2 - year)"),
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
    let cases: [(&str, Value); 13] = [
        ("I(-x^2 + z)", |x, z| z - x * x),
        ("I(x > 1 | z <= 1 & x != z)", |x, z| (x > 1.0 || z <= 1.0).into()),
        ("I(!x + 1 >= 2 * z)", |x, z| (x + 1.0 < 2.0 * z).into()),
        ("I(x* -z * (x<z))", |x, z| if x < z { -x * z } else { 0.0 }),
        ("I(sin(2 * pi * x) + np.cos(np.pi * z))", |x, z| (2.0 * PI * x).sin() + (PI * z).cos()),
        ("pmax(pmin(x, z), 0.5, x / 3)", |x, z| x.min(z).max(0.5).max(x / 3.0)),
        ("log(x, base = 3)", |x, _| x.log(3.0)),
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
fn comparisons_are_missing_where_an_operand_is() {
    let data = table([
        ("x", numbers([1.0, f64::NAN, 3.0, 4.0])),
        ("arm", Arc::new(StringArray::from(vec![Some("a"), Some("b"), None, Some("b")])) as _),
        ("day", Arc::new(Date32Array::from(vec![19_722, 19_723, 19_724, 19_725])) as _),
        ("pi", numbers([0.0, 0.0, 0.0, 8.0])),
    ]);
    let cases = [
        ("I(x > 2)", [3.0, 2.0 / 3.0]),
        ("I(arm != 'b')", [3.0, 1.0 / 3.0]),
        ("I(arm == 'b' | x == 1)", [2.0, 1.0]),
        ("pmax(x, 4)", [3.0, 4.0]),
        ("I(day >= '2024-01-01')", [4.0, 0.75]),
        ("I(day == '2024-01-02')", [4.0, 0.25]),
        ("I(pi)", [4.0, 2.0]),
    ];
    for (target, wanted) in cases {
        let mean = fitted(&data, &format!("{target} ~ 1"), json!({}), Table::Coefficients);
        assert_close(&[floats(&mean, "n"), floats(&mean, "estimate")].concat(), &wanted);
    }
}

#[test]
fn an_offset_is_taken_from_the_target_and_added_to_fitted_values() {
    let (data, with, without) = (data(), "y ~ x + b + offset(log(z)) + offset(flag)", "I(y - log(z) - flag) ~ x + b");
    let offsets = || floats(&data, "z").into_iter().zip(floats(&data, "flag")).map(|(z, flag)| z.ln() + flag);
    for json in [json!({"by": ["year"]}), json!({"ridge": 2.0}), json!({"order": "x", "window": "expanding"})] {
        let of = |formula, table| {
            let mut table = fitted(&data, formula, json.clone(), table);
            table.remove_column(table.schema().index_of("target").unwrap());
            table
        };
        [Table::Coefficients, Table::Models]
            .into_iter()
            .for_each(|own| assert_same_table(&of(with, own), &of(without, own)));
        let (got, less) = (of(with, Table::Rows), of(without, Table::Rows));
        let wanted: Vec<f64> = floats(&less, "fitted").into_iter().zip(offsets()).map(|(a, b)| a + b).collect();
        assert_close(&floats(&got, "fitted"), &wanted);
        assert_close(&floats(&got, "residual"), &floats(&less, "residual"));
    }
}

#[test]
fn weights_may_be_arithmetic() {
    let data = data();
    let column = |name| Arc::clone(&data[name]);
    let by_hand = table([
        ("y", column("y")),
        ("x", column("x")),
        ("1/z", numbers(floats(&data, "z").into_iter().map(f64::sqrt))),
    ]);
    let wanted = fitted(&by_hand, "y ~ x", json!({"weights": "1/z"}), Table::Coefficients);
    assert_same_table(&fitted(&data, "y ~ x", json!({"weights": "sqrt(z)"}), Table::Coefficients), &wanted);
    for (weights, cause) in
        [("sqrt(zz)", "no column `zz`"), ("z +", "expected a column"), ("no such", "no column `no such`")]
    {
        let message = manyfit::fit(&data, "y ~ x", &options(json!({"weights": weights}))).unwrap_err().to_string();
        assert!(message.contains(cause) && message.starts_with("`weights`"), "{message}");
    }
}

#[test]
fn spilled_parts_agree_on_labels_and_truth_values() {
    let (random, count) = (&mut Random::new(3), 30_000);
    let data = table([
        ("g", numbers((0..count).map(|row| (row / 100) as f64))),
        ("y", numbers(random.normals(count))),
        ("x", numbers(random.normals(count))),
        ("arm", words((0..count).map(|row| if row > 25_000 && row % 3 == 0 { "late" } else { "usual" }))),
        ("flag", Arc::new(BooleanArray::from_iter((0..count).map(|row| Some(row > 9000 && row % 2 == 0))))),
    ]);
    for (formula, by) in
        [("y ~ I(arm == 'late')", "g"), ("y ~ x:flag", "g"), ("y ~ x:flag + I(arm == 'late') + offset(x)", "")]
    {
        let by: Vec<&str> = by.split_terminator(',').collect();
        let spilled = manyfit::fit(&data, formula, &options(json!({"by": by, "memory": "1MB"}))).unwrap();
        assert!(!spilled.is_in_memory());
        assert_same_table(
            &spilled.table(Table::Wide).unwrap(),
            &fitted(&data, formula, json!({"by": by}), Table::Wide),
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
        ("y ~ (x)^2", "I((x)^2)"),
        ("y ~ (x + z)^0.5", "a whole number"),
        ("y ~ x:offset(z)", "can only be added"),
        ("y ~ x - offset(z)", "can only be added"),
        ("y ~ log(poly(x, 2))", "around a whole term"),
        ("poly(y, 2) ~ x", "on the right"),
        ("y ~ poly(x, 99)", "from 1 to 30"),
        ("y ~ ns(x, knots = 2)", "ns(x, df=4)"),
        ("y ~ ns(x, 40):ns(z, 40)", "more than 1024 terms"),
        ("y ~ lag(x)", "needs `order`"),
        ("y ~ lag(x, -1)", "a lag must be"),
        ("y ~ lag(x, '1 fortnight')", "7d"),
        ("y ~ I(1 < x < 2)", "do not chain"),
        ("y ~ I(a == 'Q')", "no level `Q`"),
        ("y ~ I(a > 'p')", "text has no order"),
        ("y ~ I(x? / z?)", "only one pattern"),
        ("y ~ x + k?", "no unused column matches"),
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
