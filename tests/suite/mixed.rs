//! Linear mixed models: against the analysis of variance, the reference, and their own level.

use arrow_array::RecordBatch;
use manyfit::{Batch, Check, Columns, Device, Mixed, Model, Route, Solver, Spec, Status, Table};
use serde_json::json;

use crate::common::*;

const FORMULAS: [&str; 9] = [
    "y ~ x + (1 | a)",
    "y ~ stamp + (stamp | a)",
    "y ~ x + (x || a)",
    "y ~ x + s + (s | a)",
    "y ~ x + (1 | b/a)",
    "y ~ x + (x | b) + (1 | a)",
    "y ~ x + (1 | a) + (1 | c)",
    "y ~ 0 + x + (x | a) + (0 + x | c)",
    "y ~ x + (1 | b) + (1 | a) + (1 | b:c) + (1 | s)",
];

/// Some groups `k` of unbalanced levels `a`, nested in `b` and crossed by `c`. Each has its own ratios of variances,
/// from 0 to 1e8.
fn unbalanced(seed: u64, groups: usize) -> RecordBatch {
    let (mut random, mut rows) = (Random::new(seed), Vec::new());
    for group in 0..groups {
        let deviations = [(); 4].map(|()| [0.0, 0.3, 1.0, 3.0, 100.0, 1e4][random.below(6)]);
        let [of_a, slopes, of_b, of_c] = [(); 4].map(|()| random.normals(14));
        for a in 0..8 + random.below(7) {
            for _ in 0..2 + random.below(12) {
                let (x, c, weight) = (random.normal(), random.below(4), random.normal().exp());
                let effects = [of_a[a], slopes[a] * x, of_b[a / 3], of_c[c]];
                let shared: f64 = effects.iter().zip(deviations).map(|(effect, size)| effect * size).sum();
                let y = x + shared + random.normal() / weight.sqrt();
                rows.push([group as f64, a as f64, (a / 3) as f64, c as f64, x, weight, y, random.below(3) as f64]);
            }
        }
    }
    let column = |at: usize| numbers(rows.iter().map(|row| row[at]));
    let named = ["k", "a", "b", "c", "x", "w", "y"].into_iter().enumerate().map(|(at, name)| (name, column(at)));
    let stamps = numbers(rows.iter().map(|row| 1.7e9 + (row[4] * 3600.0).round()));
    table(named.chain([("stamp", stamps), ("s", words(rows.iter().map(|row| ["p", "q", "r"][row[7] as usize])))]))
}

fn without_iterations(mut models: RecordBatch) -> RecordBatch {
    models.remove_column(models.schema().index_of("iterations").unwrap());
    models
}

on_every_device! {
    fn a_balanced_design_is_the_analysis_of_variance(solver) {
        let ([whole, plots, repeats], mut random) = ([7, 4, 3], Random::new(1));
        let count = whole * plots * repeats;
        for size in [1.0, 30.0, 1e4] {
            let (of_whole, of_plot) = (random.normals(whole), random.normals(whole * plots));
            let value = |row: usize| size * (3.0 * of_whole[row / (plots * repeats)] + of_plot[row / repeats]);
            let y = Vec::from_iter((0..count).map(|row| (1024.0 * (value(row) + random.normal())).round() / 1024.0));
            let mean = |row: usize, run: usize| y[row / run * run..][..run].iter().sum::<f64>() / run as f64;
            let square = |inner, outer, df: usize| (0..count).map(|row| (mean(row, inner) - mean(row, outer)).powi(2)).sum::<f64>() / df as f64;
            let within = square(1, repeats, whole * plots * (repeats - 1));
            let (between, top) = (square(repeats, plots * repeats, whole * (plots - 1)), square(plots * repeats, count, whole - 1));
            let level = |run: usize, levels: usize| numbers((0..count).map(|row| (row / run % levels) as f64));
            let data = table([("a", level(plots * repeats, whole)), ("b", level(repeats, plots)), ("y", numbers(y.clone()))]);

            let model = fit_on(solver, &data, "y ~ (1 | a/b)", &json!({}));
            let (variances, fixed) = (model.table(Table::Variances).unwrap(), model.table(Table::Coefficients).unwrap());
            assert_eq!(texts(&variances, "component"), ["a", "a:b", "Residual"]);
            let wanted = [(top - between) / (plots * repeats) as f64, (between - within) / repeats as f64, within];
            assert_close(&floats(&variances, "covariance"), &wanted);
            let found = ["estimate", "std_error", "df"].map(|name| floats(&fixed, name)[0]);
            assert_close(&found, &[mean(0, count), (top / count as f64).sqrt(), (whole - 1) as f64]);
        }
    }

    fn repeated_measures_have_the_classical_f_test(solver) {
        let ([subjects, arms], mut random) = ([9, 4], Random::new(2));
        let (of_subject, rows) = (random.normals(subjects), 0..subjects * arms);
        let data = table([
            ("subject", numbers(rows.clone().map(|row| (row / arms) as f64))),
            ("arm", words(rows.clone().map(|row| ["a", "b", "c", "d"][row % arms]))),
            ("y", numbers(rows.map(|row| 3.0 * of_subject[row / arms] + random.normal()))),
        ]);
        let tests = |formula| fit_on(solver, &data, formula, &json!({"hypothesis": ["arm", "arm[b] - arm[c]"]})).table(Table::Tests).unwrap();
        let mixed = tests("y ~ arm + (1 | subject)");
        assert_same_table(&mixed, &tests("y ~ arm | subject"));
        assert_close(&floats(&mixed, "df_resid"), &[24.0; 2]);
    }
}

#[test]
fn the_fast_route_has_the_digits_of_the_reference() {
    for (seed, formula) in (0..).zip(FORMULAS) {
        let data = unbalanced(seed, problems(12) as usize);
        let options = json!({"by": ["k"], "weights": "w", "ml": seed % 3 == 1});
        let [ours, theirs] =
            [Device::Cpu, Device::Reference].map(|device| fit_on(&device.into(), &data, formula, &options));
        let table = |model: &Model, table| model.table(table).unwrap();
        let models = table(&ours, Table::Models);
        assert!(texts(&models, "status").iter().all(|status| status == "ok" || status == "at_bound"), "{formula}");
        assert!(texts(&models, "route").contains(&"cpu".to_owned()), "{formula}");
        assert_same_table(&without_iterations(models), &without_iterations(table(&theirs, Table::Models)));
        for (name, column, error) in [
            (Table::Coefficients, "df", "df"),
            (Table::Coefficients, "estimate", "std_error"),
            (Table::Random, "estimate", "std_error"),
        ] {
            let [ours, theirs] = [&ours, &theirs]
                .map(|model| table(model, name))
                .map(|own| floats(&own, column).into_iter().zip(floats(&own, error)));
            for ((ours, our_error), (theirs, error)) in ours.zip(theirs) {
                assert!(
                    (ours - theirs).abs() <= 1e-9 * theirs.abs().max(error),
                    "{formula}: {column} {ours} is not {theirs}"
                );
                assert!((our_error - error).abs() <= 1e-9 * error, "{formula}: the error {our_error} is not {error}");
            }
        }
    }
}

#[test]
fn a_timestamp_is_as_good_a_slope_as_any() {
    let data = unbalanced(20, 8);
    let [raw, shifted] = ["stamp", "I(stamp - 1700000000)"].map(|term| {
        let model = manyfit::fit(&data, &format!("y ~ {term} + ({term} | a)"), &options(json!({"by": ["k"]}))).unwrap();
        let slopes = only(&model.table(Table::Coefficients).unwrap(), "term", |own| own == term);
        let likelihoods = floats(&model.table(Table::Models).unwrap(), "log_likelihood");
        [floats(&slopes, "std_error"), floats(&slopes, "df"), likelihoods].concat()
    });
    assert_close(&raw, &shifted);
}

#[test]
fn a_variance_of_zero_is_exact_and_leaves_least_squares() {
    let (y, level) = ([1.0, 5.0, 2.0, 4.5, 0.0, 6.0], [0, 0, 1, 1, 2, 2]);
    let plain = Batch::new(Columns::none(), &y).unwrap();
    let (batch, solver) = (plain.clone().random_effects(&level, Columns::none()).unwrap(), Solver::new(Device::Cpu));
    let (fits, least_squares) =
        (solver.fit_with(&batch, &Spec::mixed(Mixed::Reml)).unwrap(), solver.fit(&plain).unwrap());
    let fit = fits.get(0, 0);
    assert_eq!((fit.status(), fit.variances(), fit.route()), (Status::AtBound, &[0.0][..], Route::Cpu));
    assert_close(&[fit.std_errors()[0], fit.term_freedom(0)], &[least_squares.std_errors()[0], 5.0]);
    assert!(refusal(solver.fit(&batch)).contains("Spec::mixed"));
}

#[test]
fn tests_hold_their_level_where_least_squares_does_not() {
    let (targets, mut random) = (4000, Random::new(3));
    let donors = Vec::from_iter((0..12).flat_map(|donor| std::iter::repeat_n(donor, 2 + donor as usize % 5)));
    let sick = Vec::from_iter(donors.iter().map(|donor| f64::from(donor % 2)));
    let mut gene = || {
        let of_donor = random.normals(12);
        Vec::from_iter(donors.iter().map(|&donor| of_donor[donor as usize] + random.normal()))
    };
    let genes = Vec::from_iter((0..targets).map(|_| gene()));
    let (plain, solver) = (Batch::new(&sick, slices(&genes)).unwrap(), Solver::new(Device::Cpu));
    let batch = plain.clone().random_effects(&donors, Columns::none()).unwrap();
    let fits = solver.fit_with(&batch, &Spec::mixed(Mixed::Reml)).unwrap();
    let rejected =
        |fits: &manyfit::Fits| fits.iter().filter(|fit| fit.p_values()[1] < 0.05).count() as f64 / f64::from(targets);
    assert!((rejected(&fits) - 0.05).abs() < 0.012, "{}", rejected(&fits));
    assert!(rejected(&solver.fit(&plain).unwrap()) > 0.15);
    assert!(Check::new(&batch, &fits).unwrap().passed());
}

#[test]
fn slices_have_gaps_weights_and_predictions_as_tables_do() {
    let (data, mut random) = (unbalanced(4, 1), Random::new(4));
    let [x, y, weights] = ["x", "y", "w"].map(|name| floats(&data, name));
    let (mut levels, mut slope) =
        (Vec::from_iter(floats(&data, "a").iter().map(|&level| level as u32)), random.normals(x.len()));
    (levels[3], slope[7]) = (u32::MAX, f64::NAN);
    let batch = Batch::new(&x, &y).unwrap().random_effects(&levels, &slope).unwrap();
    let (solver, spec) = (Solver::new(Device::Cpu), Spec::mixed(Mixed::Ml));
    let fits = solver.fit_detailed(&batch.clone().weights(&weights).unwrap(), &spec).unwrap();
    let own_weights = solver.fit_with(&batch.target_weights(&weights).unwrap(), &spec).unwrap();
    assert_close(own_weights.get(0, 0).variances(), fits.get(0, 0).variances());

    let level = numbers(levels.iter().map(|&level| if level == u32::MAX { f64::NAN } else { level.into() }));
    let data = table([
        ("a", level),
        ("x", numbers(x.clone())),
        ("z", numbers(slope.clone())),
        ("y", numbers(y.clone())),
        ("w", numbers(weights.clone())),
    ]);
    let model = fit_on(&solver, &data, "y ~ x + (z | a)", &json!({"weights": "w", "ml": true}));
    assert_eq!(fits.get(0, 0).n(), x.len() - 2);
    assert_close(fits.fitted().as_slice(), &floats(&model.table(Table::Rows).unwrap(), "fitted"));
    let second = only(&model.table(Table::Random).unwrap(), "level", |level| level.starts_with('2'));
    let effects = fits.get(0, 0).random_effects(0, 2).unwrap();
    assert_close(&[effects[0][0], effects[1][0]], &floats(&second, "estimate"));
    assert_close(&[effects[0][1], effects[1][1]], &floats(&second, "std_error"));
}

#[test]
fn a_saved_model_has_every_table_and_predicts_new_levels() {
    let (data, new) = (unbalanced(5, 3), unbalanced(6, 3));
    for formula in FORMULAS {
        let model = manyfit::fit(&data, formula, &options(json!({"by": ["k"], "covariances": true}))).unwrap();
        let mut bytes = Vec::new();
        model.save_to(&mut bytes).unwrap();
        let term = if formula.contains("stamp") { "stamp" } else { "x" };
        let [model, saved] = [model, Model::from_bytes(bytes).unwrap()]
            .map(|own| own.reporting(&options(json!({"hypothesis": [term]}))).unwrap());
        for table in [Table::Coefficients, Table::Models, Table::Variances, Table::Random, Table::Tests] {
            assert_eq!(saved.table(table).unwrap(), model.table(table).unwrap(), "{formula}");
        }
        assert_eq!(saved.predict(&new).unwrap(), model.predict(&new).unwrap());
        assert!(texts(&saved.predict(&new).unwrap(), "status").iter().all(|status| status == "ok"));
    }
}

#[test]
fn a_group_that_cannot_support_the_model_stops_no_other() {
    let groups: [(&[f64], &[f64], &str); 6] = [
        (&[0.0, 0.0, 1.0, 1.0, 2.0, 2.0], &[1.0, 3.0, 6.0, 8.0, 2.0, 4.0], "ok"),
        (&[0.0; 4], &[1.0, 3.0, 6.0, 8.0], "not_identified"),
        (&[0.0, 1.0, 2.0], &[1.0, 3.0, 6.0], "not_identified"),
        (&[0.0, 0.0, 1.0, 1.0], &[0.1; 4], "perfect_fit"),
        (&[0.0, 0.0, 1.0, 1.0, 2.0], &[1.0, 1.0, 5.0, 5.0, 2.0], "not_identified"),
        (&[f64::NAN; 2], &[1.0, 2.0], "too_few_rows"),
    ];
    let data = table([
        ("k", numbers(groups.iter().enumerate().flat_map(|(at, group)| group.0.iter().map(move |_| at as f64)))),
        ("a", numbers(groups.iter().flat_map(|group| group.0.to_vec()))),
        ("y", numbers(groups.iter().flat_map(|group| group.1.to_vec()))),
    ]);
    let statuses = |formula| texts(&fitted(&data, formula, json!({"by": ["k"]}), Table::Models), "status");
    assert_eq!(statuses("y ~ (1 | a)"), groups.map(|group| group.2));
    assert_eq!(statuses("y ~ C(a) + (1 | a)")[0], "not_identified");
}

#[test]
fn what_makes_no_sense_is_refused() {
    let data = unbalanced(7, 1);
    let refused = |formula: &str, json| refusal(manyfit::fit(&data, formula, &options(json)));
    for (formula, words) in [
        ("y ~ x + (1 | )", "factor is a column"),
        ("y ~ x + (1 | a + b)", "factor is a column"),
        ("y ~ x + (1 | log(a))", "factor is a column"),
        ("y ~ x + (1 | a", "expected `)`"),
        ("y ~ x + (0 | a)", "an intercept or a slope"),
        ("y ~ x * (1 | a)", "can only be added"),
        ("y ~ x - (1 | a)", "can only be added"),
        ("y ~ x + ((1 | b) | a)", "can only be added"),
        ("y ~ (1 | a) + (x | a)", "already has"),
        ("y ~ (1 | a:a)", "twice"),
        ("y ~ (1 | nobody)", "nobody"),
        ("y ~ x + (1 | a) | b", "a mixed model"),
        ("y ~ (1 | a) | x ~ w", "a mixed model"),
        ("y ~ each(x) + (1 | a)", "a mixed model"),
        ("y ~ (poly(x, 14) | a)", "the limit is 100"),
    ] {
        let why = refused(formula, json!({}));
        assert!(why.contains(words), "{formula}: {why}");
    }
    for json in [
        json!({"family": "poisson"}),
        json!({"cluster": ["b"]}),
        json!({"ridge": 1.0}),
        json!({"permutations": 9}),
        json!({"moderate": true}),
    ] {
        assert!(refused(FORMULAS[0], json).contains("does not combine with a mixed model"));
    }
    assert!(refused("y ~ x", json!({"ml": true})).contains("needs a random term"));
    assert!(
        refusal(manyfit::fit(&data, "y ~ x", &options(json!({}))).unwrap().table(Table::Random))
            .contains("needs a random term")
    );

    let mut random = Random::new(8);
    let wide = table([
        ("a", numbers(random.codes(20_000, 1500))),
        ("b", numbers(random.codes(20_000, 1001))),
        ("y", numbers(random.normals(20_000))),
    ]);
    assert!(refusal(manyfit::fit(&wide, "y ~ (1 | a) + (1 | b)", &options(json!({})))).contains("1001 random effects"));
}
