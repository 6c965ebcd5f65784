//! Hypotheses, covariances, bands and diagnostics: all that reads a fit's covariance.

use arrow_array::RecordBatch;
use manyfit::{Model, Solver, Table};
use serde_json::{Value, json};

use crate::common::{
    Random, assert_close, assert_same_table, fit_on, fitted, floats, numbers, only, options, refusal, rows, table,
    texts, with, words,
};

/// Three groups with weights, clusters, a time and gaps. Only the first has the level `a`.
fn sample(seed: u64) -> RecordBatch {
    let (mut random, count) = (Random::new(seed), 150);
    let arms: Vec<&str> =
        (0..count).map(|row| ["b", "c", "d", "a"][row / 3 % (3 + usize::from(row % 3 == 0))]).collect();
    let (x, z) = (random.normals(count), random.gappy(count, 0.05));
    let y: Vec<f64> = x.iter().map(|x| 1.0 + 2.0 * x + random.normal() * (0.5 + x.abs())).collect();
    table([
        ("g", numbers((0..count).map(|row| (row % 3) as f64))),
        ("t", numbers((0..count).map(|row| (row / 3) as f64))),
        ("firm", numbers(random.codes(count, 12))),
        ("w", numbers(random.weights(count))),
        ("arm", words(arms)),
        ("x", numbers(x)),
        ("z", numbers(z)),
        ("y", numbers(y)),
        ("u", numbers(random.gappy(count, 0.1))),
    ])
}

fn kinds() -> [Value; 6] {
    let newey_west = json!({ "se": "newey-west", "order": "t" });
    let window = json!({ "window": "20", "min_rows": 12, "order": "t" });
    [
        json!({}),
        json!({ "weights": "w" }),
        json!({ "se": "hc3" }),
        json!({ "cluster": ["firm"], "weights": "w" }),
        newey_west,
        window,
    ]
    .map(|kind| with(kind, json!({ "by": ["g"] })))
}

fn test(model: &Model, hypothesis: &str) -> manyfit::Result<RecordBatch> {
    model.reporting(&options(json!({ "hypothesis": [hypothesis] })))?.table(Table::Tests)
}

/// The figures of one term in each fit.
fn of_term(model: &Model, term: &str) -> RecordBatch {
    let all = model.table(Table::Coefficients).unwrap();
    let own = only(&all, "term", |own| own == term);
    assert!(own.num_rows() > 0, "no {term}");
    table(
        ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high", "n"]
            .map(|name| (name, own[name].clone())),
    )
}

on_every_device! {
    fn a_contrast_is_the_coefficient_of_the_reparametrised_fit(solver) {
        for (seed, kind) in (0..).zip(kinds()) {
            let data = sample(seed);
            let pairs = [
                ("y + u ~ x + z", "x - z", "y + u ~ x + I(x + z)", "x"),
                ("y ~ x + z", "(4*x + z) / 2 = 1 + 0*z", "I(y - x/2) ~ I(x/2) + I(z - x/4)", "I(x/2)"),
                ("y ~ x", "Intercept + 3*x", "y ~ I(x - 3)", "Intercept"),
                ("y ~ 0 + x + z", "z = x", "y ~ 0 + z + I(x + z)", "z"),
                ("y ~ 0 + x + I(0*x + 2)", "x + I(0*x+2)", "y ~ 0 + x + I(2 - x)", "x"),
            ];
            for (formula, hypothesis, other, term) in pairs {
                let wanted = of_term(&fit_on(solver, &data, other, &kind), term);
                assert_same_table(&test(&fit_on(solver, &data, formula, &kind), hypothesis).unwrap(), &wanted);
                let at_once = fit_on(solver, &data, formula, &with(kind.clone(), json!({ "hypothesis": [hypothesis] })));
                assert_same_table(&at_once.table(Table::Tests).unwrap(), &wanted);
            }
        }
    }

    fn a_joint_test_of_all_terms_is_the_models_own(solver) {
        for (seed, kind) in (0..).zip(kinds()) {
            let model = fit_on(solver, &sample(seed), "y ~ poly(x, 2, raw=TRUE) + z", &kind);
            let models = model.table(Table::Models).unwrap();
            for hypothesis in ["z, poly(x,2,raw=TRUE)", "poly(x, 2, raw=TRUE)[1] = poly(x, 2, raw=TRUE)[2] = z = 0, 2*z"] {
                let tests = test(&model, hypothesis).unwrap();
                assert_close(&floats(&tests, "statistic"), &floats(&models, "f_statistic"));
                assert_close(&floats(&tests, "p_value"), &floats(&models, "f_p_value"));
                assert!(texts(&tests, "df").iter().all(|df| df == "3" || df.is_empty()));
            }
        }
    }

    fn a_timestamp_costs_contrasts_and_bands_no_digits(solver) {
        const START: f64 = 1_700_000_000_000.0;
        for (seed, kind) in (0..).zip(kinds()) {
            let (data, kind) = (sample(seed), with(kind, json!({ "interval": "prediction" })));
            let [near, far] = ["y ~ t + x".to_owned(), format!("y ~ I(t + {START}) + x")].map(|formula| fit_on(solver, &data, &formula, &kind));
            let slope = format!("I(t + {START})");
            let pairs = [
                ("Intercept + 20*t - x".to_owned(), format!("Intercept + {}*{slope} - x", START + 20.0)),
                ("Intercept, t".to_owned(), format!("Intercept, {slope}")),
            ];
            for (plain, shifted) in pairs {
                let mut wanted = test(&near, &plain).unwrap();
                wanted.remove_column(wanted.schema().index_of("hypothesis").unwrap());
                assert_same_table(&test(&far, &shifted).unwrap(), &wanted);
            }
            assert_same_table(&far.table(Table::Rows).unwrap(), &near.table(Table::Rows).unwrap());
        }
    }

    fn covariances_give_the_variance_of_a_sum(solver) {
        for (seed, kind) in (0..).zip(kinds()) {
            let model = fit_on(solver, &sample(seed), "y ~ x + z", &kind);
            let pairs = floats(&model.table(Table::Covariance).unwrap(), "covariance");
            let sums: Vec<f64> = pairs.chunks(9).map(|matrix| matrix.iter().sum::<f64>().sqrt()).collect();
            assert_close(&sums, &floats(&test(&model, "Intercept + x + z").unwrap(), "std_error"));
        }
    }

    fn diagnostics_tell_what_leaving_a_row_out_does(solver) {
        let (data, kind) = (sample(1), json!({ "weights": "w", "diagnostics": true, "se": "hc1" }));
        let model = fit_on(solver, &data, "y ~ x + z", &kind);
        let (all, sigma) = (model.table(Table::Rows).unwrap(), floats(&model.table(Table::Models).unwrap(), "sigma")[0]);
        let [fitted, residuals, leverages, cooks] = ["fitted", "residual", "leverage", "cooks_distance"].map(|name| floats(&all, name));
        let weights = floats(&data, "w");
        assert_close(&[leverages.iter().filter(|own| !own.is_nan()).sum()], &[3.0]);
        for row in (0..20).filter(|&row| !residuals[row].is_nan()) {
            let without = fit_on(solver, &rows(&data, (0..150).filter(|&other| other != row)), "y ~ x + z", &kind).predict(&data).unwrap();
            assert_close(&[floats(&without, "residual")[row] * (1.0 - leverages[row])], &[residuals[row]]);
            let moves = floats(&without, "fitted").into_iter().zip(&fitted).zip(&weights).map(|((own, all), weight)| weight * (own - all).powi(2));
            assert_close(&[moves.filter(|own| !own.is_nan()).sum::<f64>() / (3.0 * sigma * sigma)], &[cooks[row]]);
        }
    }
}

#[test]
fn a_level_means_the_same_whatever_the_baseline() {
    let (solver, data, by) = (Solver::default(), sample(0), json!({ "by": ["g"] }));
    let (model, rebased) =
        (fit_on(&solver, &data, "y ~ x * arm", &by), fit_on(&solver, &data, "y ~ x * C(arm, ref='b')", &by));
    for hypothesis in ["arm[c] - arm[b]", "arm[c vs b]", "ARM['c'] = arm[ b ]"] {
        assert_same_table(&test(&model, hypothesis).unwrap(), &of_term(&rebased, "C(arm)[c vs b]"));
    }
    assert_same_table(&test(&model, "x + arm[b]:x").unwrap(), &of_term(&rebased, "x"));
    assert_eq!(texts(&test(&model, "arm[a] - arm[b]").unwrap(), "status"), ["ok", "not_estimable", "not_estimable"]);
    let (whole, same) = (test(&model, "x:arm").unwrap(), test(&rebased, "x:C(arm)").unwrap());
    assert_eq!(texts(&whole, "df"), ["3", "2", "2"]);
    assert_close(&floats(&whole, "statistic"), &floats(&same, "statistic"));
}

#[test]
fn a_collinear_fit_tests_only_what_it_can_estimate() {
    let (solver, data) = (Solver::default(), sample(0));
    let (model, plain) = (
        fit_on(&solver, &data, "y ~ x + z + I(x + z) + w + I(0*x)", &json!({})),
        fit_on(&solver, &data, "y ~ x + z + w", &json!({})),
    );
    for (hypothesis, same) in
        [("x - z", "x - z"), ("w", "w"), ("x + I(x + z)", "x"), ("Intercept", "Intercept"), ("w, x - z", "w, x - z")]
    {
        let found = test(&model, hypothesis).unwrap();
        assert_close(&floats(&found, "statistic"), &floats(&test(&plain, same).unwrap(), "statistic"));
        assert_eq!(texts(&found, "status"), ["collinear"]);
    }
    for hypothesis in ["x", "I(x + z)", "I(0*x)", "w, z", "w = 1, w = 2"] {
        let found = test(&model, hypothesis).unwrap();
        assert!(texts(&found, "status") == ["not_estimable"] && floats(&found, "p_value")[0].is_nan(), "{hypothesis}");
    }
    let few = fit_on(&solver, &data, "y ~ x + z + w", &json!({ "cluster": ["g"] }));
    assert_eq!(texts(&test(&few, "x, z, w").unwrap(), "status"), ["no_errors"]);
}

#[test]
fn a_bad_hypothesis_is_refused_with_its_cause() {
    let model = fit_on(&Solver::default(), &sample(0), "y ~ x + log(w) + arm + poly(z, 2)", &json!({}));
    let causes = [
        ("x - log(ww)", "nearest is `log(w)`"),
        ("arm[bb]", "nearest is `b`"),
        ("exp(arm)", "several columns"),
        ("sinh(x)", "no term `sinh(x)`"),
        ("I(x + 1)", "no term `I(x + 1)`"),
        ("x > 0", "equality"),
        ("x:arm", "no term `x:arm`"),
        ("arm - x", "several columns"),
        ("x[1]", "no levels"),
        ("poly(z, 2)[3]", "[1] to [2]"),
        ("1 = 2", "must name a term"),
        ("x / 0", "finite"),
        ("(x + 1", "expected `)`"),
        ("x,", "missing"),
    ];
    for (hypothesis, cause) in causes {
        let why = refusal(test(&model, hypothesis));
        assert!(why.contains(cause), "{hypothesis}: {why}");
    }
    let (pieces, mut random) = (
        ["x", "arm", "[", "]", "b", " vs ", "(", ")", "`", ":", ",", "=", "-", "*", "1e9", "é", " ", "log(w)"],
        Random::new(1),
    );
    let text =
        |random: &mut Random| (0..random.below(7)).map(|_| pieces[random.below(pieces.len())]).collect::<String>();
    assert!((0..3000).filter(|_| test(&model, &text(&mut random)).is_ok()).count() > 50);
}

#[test]
fn bands_and_intervals_cover_at_their_level() {
    const GROUPS: usize = 4000;
    let (mut random, count) = (Random::new(1), GROUPS * 7);
    let (x, noise) = (random.normals(count), random.normals(count));
    let truth: Vec<f64> = x.iter().map(|x| 1.0 + 2.0 * x).collect();
    let y: Vec<f64> = truth.iter().zip(noise).map(|(truth, noise)| truth + noise).collect();
    // Each group's last row is held out.
    let seen = y.iter().enumerate().map(|(row, &y)| if row % 7 == 6 { f64::NAN } else { y });
    let data = table([("g", numbers((0..count).map(|row| (row / 7) as f64))), ("x", numbers(x)), ("y", numbers(seen))]);
    let covers = |[low, high]: [Vec<f64>; 2], values: &[f64], step: usize| {
        let share = (step - 1..values.len())
            .step_by(step)
            .filter(|&row| low[row] <= values[row] && values[row] <= high[row])
            .count() as f64
            / GROUPS as f64;
        // Three standard errors.
        assert!((share - 0.8).abs() < 0.019, "{share}");
    };
    for (interval, values) in [("confidence", &truth), ("prediction", &y)] {
        let bands = fitted(&data, "y ~ x", json!({ "by": ["g"], "level": 0.8, "interval": interval }), Table::Rows);
        covers(["fitted_low", "fitted_high"].map(|name| floats(&bands, name)), values, 7);
    }
    let tests =
        fitted(&data, "y ~ x", json!({ "by": ["g"], "level": 0.8, "hypothesis": ["Intercept + x"] }), Table::Tests);
    covers(["conf_low", "conf_high"].map(|name| floats(&tests, name)), &[3.0; GROUPS], 1);
}

#[test]
fn scores_sum_up_the_rows_of_each_fit_or_new_ones() {
    let data = sample(0);
    let model = fit_on(&Solver::default(), &data, "y + u ~ x + z", &json!({ "by": ["g"], "weights": "I(t > 9)" }));
    let (own, models) = (model.table(Table::Scores).unwrap(), model.table(Table::Models).unwrap());
    assert_eq!(texts(&own, "n"), texts(&models, "n"));
    assert_close(&floats(&own, "rmse").iter().map(|root| root * root).collect::<Vec<_>>(), &floats(&models, "mse"));

    let new = rows(&sample(1), (0..30).map(|row| 3 * row + 1));
    let scores = model.table(manyfit::Output::Scores((&new).into())).unwrap();
    let sizes: Vec<f64> = floats(&model.predict(&new).unwrap(), "residual")
        .iter()
        .step_by(2)
        .filter(|own| !own.is_nan())
        .map(|own| own.abs())
        .collect();
    assert_eq!(texts(&scores, "g"), ["1.0", "1.0"]);
    assert_close(&floats(&scores, "mae")[..1], &[sizes.iter().sum::<f64>() / sizes.len() as f64]);
    assert!(refusal(model.table(manyfit::Output::Scores(new.project(&[0, 5, 6]).unwrap().into()))).contains("`y`"));
}

#[test]
fn kept_columns_follow_their_rows_and_change_no_fit() {
    let data = Random::new(1).shuffled(&sample(0)).project(&[0, 4, 5, 7]).unwrap();
    let model = fit_on(&Solver::default(), &data, "y ~ .", &json!({ "by": ["g"], "keep": ["x", "g", "arm"] }));
    assert_same_table(
        &model.table(Table::Wide).unwrap(),
        &fitted(&data, "y ~ arm + x", json!({ "by": ["g"] }), Table::Wide),
    );
    for listed in [model.table(Table::Rows).unwrap(), model.predict(&data).unwrap()] {
        assert_eq!(listed.num_columns(), 8);
        assert_same_table(&listed, &data.project(&[0, 1, 2]).unwrap());
    }
}

#[test]
fn a_robust_band_is_empty_where_only_one_row_bears_on_it() {
    let (mut random, count) = (Random::new(1), 400);
    let data = table([
        ("g", numbers((0..count).map(|row| (row / 20) as f64))),
        ("arm", words((0..count).map(|row| if row % 20 == 0 { "lone" } else { ["a", "b"][row % 2] }))),
        ("x", numbers(random.normals(count))),
        ("y", numbers(random.normals(count))),
    ]);
    for device in ["cpu", "reference"] {
        let json = json!({ "by": ["g"], "se": "hc1", "interval": "confidence", "device": device });
        let lone = rows(&fitted(&data, "y ~ x + arm", json, Table::Rows), (0..count).step_by(20));
        for end in ["fitted_low", "fitted_high"] {
            assert!(floats(&lone, end).iter().all(|end| end.is_nan()));
            assert!(floats(&lone, "fitted").iter().all(|value| value.is_finite()));
        }
    }
}

#[test]
fn there_is_no_f_with_as_many_slopes_as_clusters() {
    let (mut random, count) = (Random::new(1), 12 * 1000);
    let labels = [("g", 12, count), ("firm", 1, 4)]
        .map(|(name, run, levels)| (name, numbers((0..count).map(|row| (row / run % levels) as f64))));
    let weights = ("w", numbers(random.weights(count).iter().map(|weight| weight.powi(3))));
    let columns = ["a", "b", "c", "d", "y"].map(|name| (name, numbers(random.normals(count))));
    let json = json!({ "by": ["g"], "cluster": ["firm"], "weights": "w" });
    let models = fitted(&table(labels.into_iter().chain(columns).chain([weights])), "y ~ .", json, Table::Models);
    assert!(floats(&models, "f_statistic").iter().all(|wald| wald.is_nan()));
}

#[test]
fn clusters_that_the_terms_explain_leave_no_test() {
    let (mut random, count) = (Random::new(1), 6 * 200);
    let labels = [("g", 6, count), ("arm", 3, 2), ("site", 3, 2), ("offer", 3, 2)]
        .map(|(name, run, levels)| (name, numbers((0..count).map(|row| (row / run % levels) as f64))));
    let data = table(labels.into_iter().chain([("y", numbers(random.normals(count)))]));
    let json = json!({ "by": ["g"], "cluster": ["site"], "hypothesis": ["arm", "Intercept, arm"] });
    for formula in ["y ~ arm", "y ~ 1 | arm ~ offer"] {
        for (listed, name) in
            [(Table::Coefficients, "p_value"), (Table::Tests, "p_value"), (Table::Models, "f_p_value")]
        {
            let p_values = floats(&fitted(&data, formula, json.clone(), listed), name);
            assert!(
                p_values.len() >= 200 && p_values.iter().all(|p| p.is_nan()),
                "{formula}, {listed:?}: {p_values:?}"
            );
        }
    }
}
