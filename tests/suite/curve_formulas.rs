//! Curves as users write them: formulas, options and their refusals, derived values, and slices.

use arrow_array::RecordBatch;
use manyfit::{Batch, Columns, Curve, Model, Solver, Spec, Table};
use serde_json::{Value, json};

use crate::common::{
    Random, assert_close, assert_same_table, fails, fitted, floats, folder, manyfit, numbers, options, refusal,
    succeeds, table, texts, with, words,
};

const DECAY: &str = "y ~ a * exp(-k * t) + c";

/// Two groups of twenty rows. `first` is constant in each.
fn decays() -> RecordBatch {
    let (mut random, rows) = (Random::new(1), || (0..40).map(|row| (f64::from(row / 20), f64::from(row % 20) / 4.0)));
    table([
        ("g", numbers(rows().map(|(group, _)| group))),
        ("t", numbers(rows().map(|(_, time)| time))),
        ("first", numbers(rows().map(|(group, _)| 8.0 + group))),
        ("arm", words((0..40).map(|row| ["a", "b"][row % 2]))),
        ("y", numbers(rows().map(|(group, time)| (9.0 + group) * (-0.7 * time).exp() + 2.0 + 0.1 * random.normal()))),
    ])
}

fn of_decay(more: Value) -> Value {
    with(json!({ "by": ["g"], "parameters": ["a", "k", "c"] }), more)
}

#[test]
fn bad_curves_are_refused_with_their_cause() {
    let many = Vec::from_iter((0..33).map(|at| format!("p{at}")));
    let nested = format!("y ~ {}t{}", "SSmicmen(".repeat(40), ", a, k)".repeat(40));
    let cases = [
        ("y ~ a * exp(-k * t)", json!({}), "does not use the parameter `c`"),
        (DECAY, json!({ "parameters": ["a", "k", "c", "t"] }), "`t` is both a parameter and a column"),
        (DECAY, json!({ "parameters": ["a", "k", "c", "k"] }), "names `k` twice"),
        (DECAY, json!({ "parameters": ["a", "k"] }), "no column `c`"),
        (
            DECAY,
            json!({ "parameters": [] }),
            "looks like a curve. To fit one, name its parameters with `parameters`: a,k,c",
        ),
        ("y ~ a * (1 - exp(-k * t))", json!({ "parameters": [] }), "looks like a curve"),
        (&format!("y ~ t * ({})", many.join(" + ")), json!({ "parameters": many }), "33 parameters"),
        (&nested, json!({ "parameters": [] }), "deep"),
        ("y ~ t", json!({ "parameters": [], "start": [["t", 0]] }), "`start` is for a curve"),
        (DECAY, json!({ "start": [["kk", 1]] }), "no parameter `kk`"),
        (DECAY, json!({ "start": [["k", -1]], "lower": [["k", 0]] }), "outside its bounds"),
        (DECAY, json!({ "start": [["a", "first"]], "upper": [["a", 8.5]] }), "outside its bounds"),
        (DECAY, json!({ "start": [["a", "t"]] }), "constant in each group"),
        (DECAY, json!({ "start": [["a", "frist"]] }), "nearest is `first`"),
        (DECAY, json!({ "lower": [["k", 1]], "upper": [["k", 1]] }), "below its upper"),
        ("y ~ a * exp(-k * t) + c * arm", json!({}), "must hold numbers"),
        ("y ~ a * exp(-k * t) + c | arm", json!({}), "absorbed effects"),
        ("y ~ a * exp(-k * t) + c + (1 | g)", json!({}), "random terms"),
        ("y ~ a * exp(-k * t) + c + (a | g)", json!({}), "random terms"),
        ("y ~ a * exp(-k * each(t)) + c", json!({}), "`each` does not combine"),
        ("y ~ a * scale(k * t) + c", json!({}), "cannot stand in `lag` or `scale`"),
        ("y ~ SSlogis(t, A, m)", json!({ "parameters": [] }), "SSlogis(x, Asym, xmid, scal)"),
        (DECAY, json!({ "family": "gamma" }), "poisson"),
        (DECAY, json!({ "family": "poisson", "link": "log" }), "does not combine"),
        (DECAY, json!({ "non_negative": true }), "`lower`"),
        (DECAY, json!({ "window": "10", "order": "t" }), "`window` does not combine with a curve"),
    ];
    for (formula, more, cause) in cases {
        let why = refusal(manyfit::fit(decays(), formula, &options(of_decay(more))));
        assert!(why.contains(cause), "{formula}: {why}");
    }
    let misspelt = refusal(manyfit::fit(decays(), "y ~ t * frist", &options(json!({}))));
    assert!(!misspelt.contains("curve"), "{misspelt}");
}

#[test]
fn a_self_starting_model_is_its_arithmetic() {
    let cases = [
        ("SSasymp(t, c, top, lrc)", "c + (top - c) * exp(-exp(lrc) * t)", json!(["c", "top", "lrc"])),
        ("SSasymp(t)", "Asym + (R0 - Asym) * exp(-exp(lrc) * t)", json!(["Asym", "R0", "lrc"])),
        ("SSfpl(2 * t, 20, B, m, s)", "20 + (B - 20) / (1 + exp((m - 2 * t) / s))", json!(["B", "m", "s"])),
    ];
    for (call, arithmetic, parameters) in cases {
        let fit = |right, json| fitted(&decays(), &format!("y ~ {right}"), json, Table::Coefficients);
        let wanted = fit(arithmetic, json!({ "parameters": parameters }));
        assert_eq!(texts(&wanted, "status"), ["ok"; 3]);
        assert_same_table(&fit(call, json!({})), &wanted);
    }
}

#[test]
fn a_derived_value_is_the_parameter_of_the_curve_that_has_it() {
    for more in [json!({}), json!({ "se": "hc3" })] {
        let tests = fitted(
            &decays(),
            DECAY,
            of_decay(with(json!({ "hypothesis": ["log(2) / k"] }), more.clone())),
            Table::Tests,
        );
        let direct = of_decay(with(json!({ "hypothesis": ["k"] }), more));
        let wanted = fitted(&decays(), "y ~ a * 2^(-t / k) + c", direct, Table::Tests);
        for name in ["estimate", "std_error", "conf_low", "conf_high"] {
            assert_close(&floats(&tests, name), &floats(&wanted, name));
        }
    }
}

#[test]
fn a_linear_model_has_derived_values_too() {
    let model = manyfit::fit(decays(), "y ~ log1p(t) + arm", &options(json!({}))).unwrap();
    let test =
        |text: &str| model.reporting(&options(json!({ "hypothesis": [text] }))).unwrap().table(Table::Tests).unwrap();
    let b = floats(&model.table(Table::Coefficients).unwrap(), "estimate");
    let ratio = test("log1p(t) / Intercept");
    let tangent = test(&format!("log1p(t) / {} - Intercept * {}", b[0], b[1] / b[0] / b[0]));
    assert_close(&floats(&ratio, "estimate"), &[b[1] / b[0]]);
    assert_close(&floats(&ratio, "std_error"), &floats(&tangent, "std_error"));
    assert_close(&floats(&test("log1p(arm[b]^2)"), "estimate"), &[(b[2] * b[2]).ln_1p()]);
    assert_eq!(texts(&test("log(log1p(t))"), "status"), ["not_estimable"]);
    let joint = test(&format!("exp(arm[b]) = {}, Intercept = 9", b[2].exp()));
    assert_close(
        &floats(&joint, "statistic"),
        &floats(&test(&format!("arm[b] = {}, Intercept = 9", b[2])), "statistic"),
    );
    let long = test(&format!("({}) / 1000", ["arm[b]"; 1000].join(" + ")));
    assert_close(&floats(&long, "estimate"), &[b[2]]);
}

#[test]
fn the_new_functions_serve_any_formula() {
    let pairs = [
        ("tan(t / 4)", "sin(t / 4) / cos(t / 4)"),
        ("atan(tan(t / 4))", "t / 4"),
        ("tanh(t)", "2 * plogis(2 * t) - 1"),
        ("t * (pnorm(t) + pnorm(-t))", "t"),
        (
            "ifelse(t > 1, log(t - 1), 0) + ifelse(arm == 'b', t, 0)",
            "(t > 1) * log(pmax(t - 1, 0.1)) + (arm == 'b') * t",
        ),
    ];
    for (new, old) in pairs {
        let [new, old] = [new, old].map(|term| fitted(&decays(), &format!("y ~ I({term})"), json!({}), Table::Models));
        assert_same_table(&new, &old);
    }
}

#[test]
fn slices_and_saved_models_give_the_tables_answers() {
    let data = decays();
    let model =
        manyfit::fit(&data, DECAY, &options(of_decay(json!({ "start": [["a", "first"], ["k", 0.5]] })))).unwrap();
    let (time, signal) = (floats(&data, "t"), floats(&data, "y"));
    let curve = Curve::new(&DECAY[4..], &["a", "k", "c"], &["t"]).unwrap().starting_at(&[f64::NAN, 0.5, 1.0]).unwrap();
    let batch = Batch::new(&time, &signal).unwrap().groups([20, 20]).unwrap().curve(&curve).unwrap();
    let fits = Solver::default().fit_detailed(&batch, &Spec::curve(None).unwrap()).unwrap();
    let (coefficients, rows) = (model.table(Table::Coefficients).unwrap(), model.table(Table::Rows).unwrap());
    assert_close(fits.estimates(), &floats(&coefficients, "estimate"));
    assert_close(fits.fitted().as_slice(), &floats(&rows, "fitted"));
    let new = Batch::new(&[0.25], Columns::none()).unwrap().groups([0, 1]).unwrap();
    assert_close(fits.predict(&new).unwrap().as_slice(), &floats(&rows, "fitted")[21..22]);
    assert!(refusal(curve.clone().within(&[0.0; 3], &[1.0; 2])).contains("for each"));
    assert!(refusal(curve.within(&[0.6; 3], &[9.0; 3])).contains("outside its bounds"));
    assert!(refusal(Curve::new("a * u", &["a"], &["t"])).contains("`u` is neither"));

    let mut bytes = Vec::new();
    model.save_to(&mut bytes).unwrap();
    let without_starts = data.project(&[0, 1, 4]).unwrap();
    assert_same_table(&Model::from_bytes(bytes).unwrap().predict(without_starts).unwrap(), &rows);
}

#[test]
fn the_command_takes_starts_and_bounds() {
    let folder = folder(&[("d.csv", b"t,y\n0,9.1\n1,4.4\n2,2.4\n3,1.1\n4,0.4\n5,0.3\n")]);
    let fit =
        |more: &[&str]| manyfit(folder.path(), &[&["fit", "d.csv", DECAY, "--parameters", "a,k,c"], more].concat());
    let printed =
        succeeds(&mut fit(&["--lower", "c=1,k=-inf", "--start", "k=1e-1", "--save", "m.parquet", "--format=csv"]));
    assert!(printed.contains("y,c,1,,") || printed.contains("y,c,1.0,,"), "{printed}");
    succeeds(&mut manyfit(folder.path(), &["predict", "m.parquet", "d.csv", "--interval", "prediction"]));
    fails(&mut fit(&["--lower", "c"]), 2, &["--lower", "k=0.1"]);
    fails(&mut fit(&["--upper", "c=nan"]), 2, &["`c`", "NaN"]);
    fails(&mut manyfit(folder.path(), &["fit", "d.csv", DECAY]), 2, &["--parameters"]);
}
