//! A category's baseline: in hypotheses, where its columns are collinear, and in `i(...)`.

use arrow_array::RecordBatch;
use arrow_schema::DataType;
use manyfit::{Model, Table};
use serde_json::{Value, json};

use crate::common::{
    Random, assert_close, assert_same_table, fitted, floats, numbers, only, options, refusal, table, texts, with, words,
};

/// Even groups have the arms a, b and c, and odd ones lack a. In the target `z`, no row of arm a is usable.
fn trials(groups: usize) -> RecordBatch {
    let (mut random, rows) = (Random::new(1), 0..24 * groups);
    let arm = |row: usize| if (row / 24).is_multiple_of(2) { row % 3 } else { 1 + row % 2 };
    let y = random.normals(rows.len());
    table([
        ("g", numbers(rows.clone().map(|row| (row / 24) as f64))),
        ("t", numbers(rows.clone().map(|row| (row % 24) as f64))),
        ("arm", words(rows.clone().map(|row| ["a", "b", "c"][arm(row)]))),
        ("x", numbers(random.normals(rows.len()))),
        ("z", numbers(rows.map(|row| if arm(row) == 0 { f64::NAN } else { y[row] }))),
        ("y", numbers(y)),
    ])
}

fn tested(model: &Model, hypothesis: &str) -> RecordBatch {
    model.reporting(&options(json!({ "hypothesis": [hypothesis] }))).unwrap().table(Table::Tests).unwrap()
}

fn reopened(model: &Model) -> Model {
    let mut bytes = Vec::new();
    model.save_to(&mut bytes).unwrap();
    Model::from_bytes(bytes).unwrap()
}

#[test]
fn a_fit_without_the_baseline_answers_only_where_that_cancels() {
    let (data, by) = (trials(2), options(json!({ "by": ["g"] })));
    let model = manyfit::fit(&data, "y ~ x * arm", &by).unwrap();
    let cells = manyfit::fit(&data, "y ~ 0 + arm + x:arm", &by).unwrap();
    for (hypothesis, in_cells) in [
        ("arm[c]", "arm[c] - arm[a]"),
        ("arm[b]", "arm[b] - arm[a]"),
        ("x:arm[c]", "x:arm[c] - x:arm[a]"),
        ("arm[c] - x:arm[c]", "arm[c] - arm[a] - x:arm[c] + x:arm[a]"),
        ("arm[b], arm[c]", "arm[b] = arm[c] = arm[a]"),
        ("Intercept + arm[c] - arm[b]", "arm[a] + arm[c] - arm[b]"),
        ("arm[c] - arm[b]", "arm[c] - arm[b]"),
        ("0.1*arm[c] + 0.2*arm[c] - 0.3*arm[b]", "0.3*arm[c] - 0.3*arm[b]"),
        ("Intercept + arm[c]", "arm[c]"),
        ("x + x:arm[b]", "x:arm[b]"),
    ] {
        let (got, wanted) = (tested(&model, hypothesis), tested(&cells, in_cells));
        assert_eq!(texts(&got, "status"), ["ok", if in_cells.contains("[a]") { "not_estimable" } else { "ok" }]);
        ["estimate", "p_value"].iter().for_each(|name| assert_close(&floats(&got, name), &floats(&wanted, name)));
    }
    assert_eq!(texts(&tested(&model, "arm"), "status"), ["ok", "ok"]);
}

#[test]
fn the_baseline_is_the_same_however_the_fits_are_held() {
    let (data, by) = (trials(600), json!({ "by": ["g"] }));
    let fit = |formula, more| manyfit::fit(&data, formula, &options(with(by.clone(), more))).unwrap();
    let (whole, parts) = (fit("y ~ x + arm", json!({})), fit("y ~ x + arm", json!({ "memory": "1MB" })));
    let wanted = tested(&whole, "arm[c]");
    assert!(!parts.is_in_memory() && texts(&wanted, "status") == ["ok", "not_estimable"].repeat(300));
    for model in [reopened(&whole), reopened(&parts), parts] {
        assert_same_table(&tested(&model, "arm[c]"), &wanted);
    }
    // No fit of these has seen the baseline.
    for formula in ["z ~ arm", "z ~ C(arm, ref='a')"] {
        let live = fit(formula, json!({}));
        for model in [reopened(&reopened(&live)), live] {
            assert_eq!(texts(&tested(&model, "arm[c]"), "status"), ["not_estimable"; 600]);
            assert_eq!(texts(&tested(&model, "arm[c vs b]"), "status"), ["ok"; 600]);
        }
    }
    let odd = only(&data, "g", |group| group == "1.0");
    let part = options(json!({ "partial": true, "first_levels": { "arm": "a" } }));
    let part = manyfit::fit(&odd, "y ~ arm", &part).unwrap();
    assert_eq!(texts(&tested(&reopened(&part), "arm[c]"), "status"), ["not_estimable"]);
}

#[test]
fn a_window_without_the_baseline_has_no_effect_against_it() {
    let arms = words("abcabcbcbcbcbc".chars().map(String::from));
    let data =
        table([("t", numbers((0..14).map(f64::from))), ("arm", arms), ("y", numbers(Random::new(2).normals(14)))]);
    let model = manyfit::fit(&data, "y ~ arm", &options(json!({ "order": "t", "window": "6" }))).unwrap();
    let known = |hypothesis| {
        Vec::from_iter(floats(&tested(&model, hypothesis), "estimate")[5..].iter().map(|own| !own.is_nan()))
    };
    assert_eq!(known("arm[b]"), [[true; 4].as_slice(), &[false; 5]].concat());
    assert_eq!(known("arm[c] - arm[b]"), [true; 9]);
}

#[test]
fn a_hypothesis_finds_a_category_by_its_column() {
    let data = trials(2);
    let fit = |formula| manyfit::fit(&data, formula, &Default::default()).unwrap();
    let wanted = floats(&tested(&fit("y ~ arm"), "arm[c vs b]"), "estimate");
    for term in ["C(arm, ref='b')", "relevel(arm, ref='b')", "i(arm, ref='b')"] {
        let model = manyfit::fit(&data, &format!("y ~ {term}"), &Default::default()).unwrap();
        for name in ["arm", term] {
            assert_close(&floats(&tested(&model, &format!("{name}[c]")), "estimate"), &wanted);
        }
    }
    let both = fit("y ~ C(arm, ref='a') + C(arm, ref='b'):x").reporting(&options(json!({ "hypothesis": ["arm[c]"] })));
    assert!(refusal(both.and_then(|model| model.table(Table::Tests))).contains("no term `arm[c]`"));
}

/// Twelve units in five periods, with the event study's columns `d0` to `d4` made by hand.
fn events() -> RecordBatch {
    let (mut random, rows) = (Random::new(3), 0..60);
    let column = |value: &dyn Fn(usize) -> usize| numbers(rows.clone().map(|row| value(row) as f64));
    let treated = |row: usize| usize::from(row / 5 % 2 == 1);
    let dummies = ["d0", "d1", "d2", "d3", "d4"].into_iter().enumerate();
    let columns = [
        ("unit", column(&|row| row / 5)),
        ("period", column(&|row| row % 5)),
        ("treated", column(&treated)),
        ("flag", arrow_cast::cast(&column(&treated), &DataType::Boolean).unwrap()),
        ("arm", words(rows.clone().map(|row| ["no", "yes"][treated(row)]))),
        ("x", numbers(random.normals(60))),
        ("y", numbers(random.codes(60, 30))),
    ];
    table(
        columns
            .into_iter()
            .chain(dummies.map(|(period, name)| (name, column(&|row| treated(row) * usize::from(row % 5 == period))))),
    )
}

/// A fit's estimates and errors for the terms that have one and whose names contain `part`.
fn figures(formula: &str, json: &Value, part: &str) -> Vec<f64> {
    let all = only(&fitted(&events(), formula, json.clone(), Table::Coefficients), "term", |term| term.contains(part));
    [floats(&all, "estimate"), floats(&all, "std_error")].concat().into_iter().filter(|own| !own.is_nan()).collect()
}

#[test]
fn the_reference_period_is_the_one_left_out() {
    let kinds = [
        ("| unit + period", json!({ "cluster": ["unit"] })),
        ("+ C(unit) + C(period)", json!({})),
        ("+ C(unit) + C(period)", json!({ "device": "reference" })),
        ("+ C(unit)", json!({ "family": "poisson" })),
        ("+ C(unit)", json!({ "loss": "huber" })),
    ];
    for (rest, json) in kinds {
        let wanted = figures(&format!("y ~ x + I(d0) + I(d1) + I(d3) + I(d4) {rest}"), &json, "(d");
        assert_eq!(wanted.len(), 8);
        for (term, part) in [
            ("i(period, treated, ref=2)", "i("),
            ("i(period, flag, 2)", "i("),
            ("i(period, ref = 2, var = arm == 'yes')", "i("),
            ("C(period, ref=2):treated", ":"),
        ] {
            assert_close(&figures(&format!("y ~ x + {term} {rest}"), &json, part), &wanted);
        }
    }
}

#[test]
fn indicators_are_named_tested_and_predicted() {
    let data = events();
    for (formula, wanted) in [
        (
            "i(period,flag, ref=2) + x",
            "Intercept i(period, flag)[0] i(period, flag)[1] i(period, flag)[3] i(period, flag)[4] x",
        ),
        ("i(arm, x)", "Intercept i(arm, x)[no] i(arm, x)[yes]"),
        ("i(arm) * x", "Intercept i(arm)[yes] x i(arm)[yes]:x"),
        ("i(arm, ref='yes') | period", "i(arm)[no]"),
        ("0 + i(arm)", "i(arm)[no] i(arm)[yes]"),
        ("0 + i(arm, ref='no')", "i(arm)[yes]"),
        ("x + i(arm, x) - i(arm,x)", "Intercept x"),
    ] {
        let table = fitted(&data, &format!("y ~ {formula}"), json!({}), Table::Coefficients);
        assert_eq!(texts(&table, "term").join(" "), wanted);
    }
    let terms = texts(&fitted(&trials(2), "y ~ i(arm)", json!({ "by": ["g"] }), Table::Coefficients), "term");
    assert_eq!(terms, ["Intercept", "i(arm)[b]", "i(arm)[c]", "Intercept", "i(arm)[c vs b]"]);

    let [model, by_hand] = ["i(period, flag, ref=2)", "d0 + d1 + d3 + d4"]
        .map(|terms| manyfit::fit(&data, &format!("y ~ x + {terms} | unit + period"), &Default::default()).unwrap());
    for model in [reopened(&model), model] {
        assert_same_table(&model.predict(&data).unwrap(), &by_hand.predict(&data).unwrap());
        for (hypothesis, same) in [
            ("i(period, flag)[3]", "d3"),
            ("i(period,flag,ref=2)[4] - i(period, flag)[2]", "d4"),
            ("i(period, flag)", "d0, d1, d3, d4"),
        ] {
            assert_close(&floats(&tested(&model, hypothesis), "p_value"), &floats(&tested(&by_hand, same), "p_value"));
        }
    }
    for (term, cause) in [
        ("i(period, treated, ref=9)", "no level `9`"),
        ("i(period, treated, ref=c(1, 2))", "one level"),
        ("i(period, treated, keep=1)", "expected i(column)"),
        ("i(period, 2)", "expected i(column)"),
        ("i(log(period))", "expected i(column)"),
        ("i(period, arm)", "`arm`"),
    ] {
        let why = refusal(manyfit::fit(&data, &format!("y ~ {term}"), &Default::default()));
        assert!(why.contains(cause), "{why}");
    }
}
