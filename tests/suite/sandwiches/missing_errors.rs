//! Errors that do not exist: those of terms that rest on one row or cluster, and those that are only rounding.

use arrow_array::RecordBatch;
use manyfit::{Batch, Device, Model, Solver, Status, Table};
use nalgebra::{DMatrix, DVector};
use serde_json::{Value, json};

use crate::common::{
    Random, assert_close, assert_same_table, fit_on, fitted, floats, numbers, only, problems, table, texts, with,
};

/// The columns that earlier ones do not explain.
fn independent(columns: &[Vec<f64>]) -> Vec<usize> {
    let (mut kept, mut basis) = (Vec::new(), Vec::<DVector<f64>>::new());
    for (at, column) in columns.iter().enumerate() {
        let mut rest = DVector::from_column_slice(column);
        basis.iter().chain(&basis).for_each(|axis| rest.axpy(-axis.dot(&rest), axis, 1.0));
        if rest.norm() > 1e-8 {
            basis.push(rest.normalize());
            kept.push(at);
        }
    }
    kept
}

fn dummies(codes: &[f64]) -> Vec<Vec<f64>> {
    let levels = 0..=codes.iter().fold(0, |most, &code| most.max(code as usize));
    levels.map(|level| codes.iter().map(|&code| f64::from(code == level as f64)).collect()).collect()
}

/// The textbook's errors of the last `terms` columns, with no small-sample factor but G / (G - 1). NaN for a term that
/// the other columns explain once some cluster is left out.
fn plain_sandwich(columns: &[Vec<f64>], terms: usize, y: &[f64], weights: &[f64], clusters: &[f64]) -> Vec<f64> {
    let columns = Vec::from_iter(independent(columns).into_iter().map(|at| columns[at].clone()));
    let x = DMatrix::from_fn(y.len(), columns.len(), |row, at| columns[at][row] * weights[row].sqrt());
    let y = DVector::from_fn(y.len(), |row, _| y[row] * weights[row].sqrt());
    let (q, r) = x.qr().unpack();
    let (influence, residuals) = (r.solve_upper_triangular(&q.transpose()).unwrap(), &y - &q * q.tr_mul(&y));
    let members = Vec::from_iter(dummies(clusters).into_iter().filter(|members| members.contains(&1.0)));
    let error = |term: usize| {
        let is_essential = |members: &Vec<f64>| {
            let without = |at: usize| columns[at].iter().zip(members).map(|(value, own)| value * (1.0 - own)).collect();
            let others_first = (0..columns.len()).filter(|&at| at != term).chain([term]);
            !independent(&Vec::from_iter(others_first.map(without))).contains(&(columns.len() - 1))
        };
        let score =
            |members: &Vec<f64>| (0..y.len()).map(|row| members[row] * influence[(term, row)] * residuals[row]).sum();
        let square: f64 = members.iter().map(score).map(|score: f64| score * score).sum();
        let count = members.len() as f64;
        if members.iter().any(is_essential) { f64::NAN } else { (square * count / (count - 1.0)).sqrt() }
    };
    (columns.len() - terms..columns.len()).map(error).collect()
}

/// 12 units over 6 periods. Only unit 3 is ever `treated`, only row 10 is a `carrier`, and `pair` marks two units.
fn panel(random: &mut Random) -> RecordBatch {
    let column = |value: &dyn Fn(usize) -> f64| numbers((0..72).map(value));
    let x = random.normals(72);
    table([
        ("unit", column(&|row| (row / 6) as f64)),
        ("period", column(&|row| (row % 6) as f64)),
        ("time", column(&|row| row as f64)),
        ("treated", column(&|row| f64::from(row / 6 == 3 && row % 6 >= 3))),
        ("carrier", column(&|row| f64::from(row == 10))),
        ("pair", column(&|row| f64::from(row / 12 == 2 && row % 6 >= 2))),
        ("z", numbers(x.iter().map(|x| x + random.normal()))),
        ("x", numbers(x)),
        ("v", numbers(random.normals(72))),
        ("y", numbers(random.normals(72))),
        ("count", numbers(random.codes(72, 9).into_iter().map(|count| count + 1.0))),
        ("w", numbers(random.weights(72))),
    ])
}

/// Every kind of robust error, with the term that has none under it.
fn kinds() -> Vec<(Value, &'static str)> {
    let mut all = Vec::from_iter(["hc0", "hc1", "hc2", "hc3"].map(|kind| (json!({ "se": kind }), "carrier")));
    all.push((json!({ "se": "newey-west", "order": "time" }), "carrier"));
    all.push((json!({ "cluster": ["unit"] }), "treated"));
    all.push((json!({ "cluster": ["period", "unit"] }), "treated"));
    all
}

fn table_of(model: &Model, table: Table) -> RecordBatch {
    model.table(table).unwrap()
}

/// The terms with the status `no_errors`, which must be those with an estimate and no test.
fn lacking(coefficients: &RecordBatch) -> Vec<String> {
    let [estimates, errors, p_values] = ["estimate", "std_error", "p_value"].map(|name| floats(coefficients, name));
    for (row, status) in texts(coefficients, "status").iter().enumerate() {
        assert!(estimates[row].is_finite() && ["ok", "no_errors"].contains(&status.as_str()), "{status}");
        assert_eq!([errors[row].is_nan(), p_values[row].is_nan()], [status == "no_errors"; 2]);
    }
    texts(&only(coefficients, "status", |status| status == "no_errors"), "term")
}

on_every_device! {
    fn clustered_errors_with_effects_are_those_of_the_model_with_dummies(solver) {
        let (mut with_error, mut without) = (0, 0);
        for seed in 0..problems(60).min(2000) {
            let random = &mut Random::new(seed);
            let (units, periods, gaps) = (5 + random.below(8), 4 + random.below(3), [0.0, 0.25][random.below(2)]);
            // Each level keeps two rows, so that none is dropped as a singleton.
            let cells = (0..units * periods).map(|cell| (cell / periods, cell % periods));
            let cells = Vec::from_iter(cells.filter(|&(unit, period)| unit < 2 || period < 2 || !random.chance(gaps)));
            let (n, treated) = (cells.len(), 1 + random.below(2));
            let unit = Vec::from_iter(cells.iter().map(|cell| cell.0 as f64));
            let period = Vec::from_iter(cells.iter().map(|cell| cell.1 as f64));
            let (x, v, y) = (random.normals(n), random.normals(n), random.normals(n));
            // The treatment may be hidden behind another term, or behind the effects.
            let (of_x, of_period) = (f64::from(random.chance(0.3)), f64::from(random.chance(0.5)));
            let treatment = |row: usize| f64::from(cells[row].0 < treated && cells[row].1 >= 2);
            let d = Vec::from_iter((0..n).map(|row| treatment(row) + of_x * x[row] + of_period * period[row]));
            let w = if random.chance(0.5) { random.weights(n) } else { vec![1.0; n] };
            let by_period = random.chance(0.25);
            let (effects, mut columns) = match random.below(4) {
                0 => ("unit", dummies(&unit)),
                1 => ("period", dummies(&period)),
                _ => ("unit + period", [dummies(&unit), dummies(&period)].concat()),
            };
            columns.extend([x.clone(), v.clone(), d.clone()]);
            let (name, clusters) = if by_period { ("period", &period) } else { ("unit", &unit) };
            // Of the effects, the factor counts those that are not nested in the clusters, or else 1.
            let counted = if effects == name { 1 } else if by_period { units } else { periods };
            let factor = ((n - 1) as f64 / (n - 3 - counted) as f64).sqrt();
            let wanted = Vec::from_iter(plain_sandwich(&columns, 3, &y, &w, clusters).iter().map(|error| error * factor));

            let data = table([("unit", &unit), ("period", &period), ("x", &x), ("v", &v), ("d", &d), ("y", &y), ("w", &w)].map(|(name, values)| (name, numbers(values.clone()))));
            let options = json!({ "cluster": [name], "weights": "w" });
            let got = table_of(&fit_on(solver, &data, &format!("y ~ x + v + d | {effects}"), &options), Table::Coefficients);
            let missing = ["x", "v", "d"].into_iter().zip(&wanted).filter(|own| own.1.is_nan()).map(|own| own.0);
            assert_eq!(lacking(&got), Vec::from_iter(missing), "seed {seed}");
            assert_close(&floats(&got, "std_error"), &wanted);
            *(if wanted[2].is_nan() { &mut without } else { &mut with_error }) += 1;

            // The same model with its dummies as terms has the same gaps.
            let listed = format!("y ~ x + v + d + C({})", effects.replace(" + ", ") + C("));
            let got = table_of(&fit_on(solver, &data, &listed, &options), Table::Coefficients);
            let is_missing = |errors: &[f64]| Vec::from_iter(errors.iter().map(|error| error.is_nan()));
            assert_eq!(is_missing(&floats(&got, "std_error")[1..4]), is_missing(&wanted), "seed {seed}");
        }
        assert!(with_error >= 10 && without >= 10, "{with_error} and {without}");
    }

    fn only_the_term_that_rests_on_one_unit_has_no_error(solver) {
        let data = panel(&mut Random::new(1));
        for (kind, term) in kinds() {
            let needs_leverage = kind["se"] == "hc2" || kind["se"] == "hc3";
            let mut models = vec![
                ("y ~ x + T", json!({})),
                ("y ~ T + x - 1", json!({ "weights": "w" })),
                ("count ~ x + T", json!({ "family": "poisson" })),
                ("count ~ T + x", json!({ "family": "gamma", "weights": "w" })),
            ];
            if !needs_leverage {
                let within = ["y ~ x + T | unit + period", "y ~ T | period", "y ~ T | x ~ z", "y ~ T | unit + period | x ~ z", "y ~ x | T ~ v"];
                models.extend(within.map(|formula| (formula, json!({ "weights": "w" }))));
            }
            for (formula, options) in models {
                let (formula, options) = (formula.replace('T', term), with(options, kind.clone()));
                let model = fit_on(solver, &data, &formula, &options);
                let got = lacking(&table_of(&model, Table::Coefficients));
                // A two-way variance may also be negative.
                let is_two_way = kind["cluster"].get(1).is_some();
                assert!(got == [term] || (is_two_way && got.iter().any(|own| own == term)), "{formula} with {options}: {got:?}");
                let models = table_of(&model, Table::Models);
                assert_eq!(texts(&models, "status"), ["no_errors"]);
                assert!(options["family"].is_string() || floats(&models, "f_statistic")[0].is_nan());
            }
        }
        let two_treated = fit_on(solver, &data, "y ~ x + pair | unit + period", &json!({ "cluster": ["unit"] }));
        assert!(lacking(&table_of(&two_treated, Table::Coefficients)).is_empty());
    }

    fn a_row_with_its_own_term_changes_no_other_error(solver) {
        let data = panel(&mut Random::new(2));
        let rest = only(&data, "carrier", |value| value.starts_with('0'));
        for (formula, family) in [("y ~ x + v", json!({})), ("count ~ x + v", json!({ "family": "poisson" }))] {
            for kind in ["hc0", "hc2", "hc3"] {
                let options = with(family.clone(), json!({ "se": kind, "weights": "w" }));
                let errors = |data, formula: &str| floats(&table_of(&fit_on(solver, data, formula, &options), Table::Coefficients), "std_error");
                assert_close(&errors(&data, &format!("{formula} + carrier")), &[errors(&rest, formula), vec![f64::NAN]].concat());
            }
        }
    }

    fn hypotheses_covariances_and_bands_follow_their_terms(solver) {
        let data = panel(&mut Random::new(3));
        // Here `x` and `mixed` rest on one cluster, and their sum does not.
        let formula = "y ~ v + x + I(x + treated)";
        let hypotheses = ["v", "x", "x + I(x + treated)", "v, x", "v, x + I(x + treated)"];
        let options = json!({ "cluster": ["unit"], "hypothesis": hypotheses, "interval": "confidence" });
        let model = fit_on(solver, &data, formula, &options);
        let plain = fit_on(solver, &data, "y ~ v + x + treated", &json!({ "cluster": ["unit"], "hypothesis": ["v, x"] }));
        let (errors, tests) = (floats(&table_of(&plain, Table::Coefficients), "std_error"), table_of(&model, Table::Tests));
        assert_eq!(texts(&tests, "status"), ["ok", "no_errors", "ok", "no_errors", "ok"]);
        assert_close(&floats(&tests, "std_error")[..3], &[errors[1], f64::NAN, errors[2]]);
        assert_close(&floats(&tests, "p_value")[3..], &[f64::NAN, floats(&table_of(&plain, Table::Tests), "p_value")[0]]);
        assert!(floats(&tests, "estimate")[1].is_finite());

        let (covariances, wanted) = [&model, &plain].map(|own| floats(&table_of(own, Table::Covariance), "covariance")).into();
        assert_close(&covariances, &Vec::from_iter((0..16).map(|at| if at / 4 < 2 && at % 4 < 2 { wanted[at] } else { f64::NAN })));
        let mut bytes = Vec::new();
        model.save_to(&mut bytes).unwrap();
        let saved = Model::from_bytes(bytes).unwrap();
        for table in [Table::Coefficients, Table::Tests, Table::Covariance] {
            assert_same_table(&table_of(&saved, table), &table_of(&model, table));
        }
        let rows = table_of(&model, Table::Rows);
        let is_empty = Vec::from_iter(floats(&rows, "fitted_low").iter().map(|low| f64::from(low.is_nan())));
        assert_eq!(is_empty, floats(&data, "treated"));
    }

    fn scans_and_windows_agree_with_plain_fits(solver) {
        let data = panel(&mut Random::new(4));
        for (kind, term) in kinds() {
            for covariates in ["x", "x + C(period)", "x + C(unit) + C(period)"] {
                let scan = table_of(&fit_on(solver, &data, &format!("y ~ each(v + pair + {term}) + {covariates}"), &kind), Table::Coefficients);
                for candidate in ["v", "pair", term] {
                    let plain = table_of(&fit_on(solver, &data, &format!("y ~ {covariates} + {candidate}"), &kind), Table::Coefficients);
                    let (got, wanted) = [&scan, &plain].map(|all| only(all, "term", |own| own == candidate)).into();
                    assert_close(&floats(&got, "std_error"), &floats(&wanted, "std_error"));
                    assert_eq!(texts(&got, "status"), texts(&wanted, "status"));
                }
                assert!(lacking(&scan).iter().any(|own| own == term), "{covariates} with {kind}");
            }
        }
        let windows = fit_on(solver, &data, "y ~ x + carrier", &json!({ "se": "hc1", "order": "time", "window": "20" }));
        let statuses = texts(&only(&table_of(&windows, Table::Coefficients), "term", |term| term == "carrier"), "status");
        assert_eq!(statuses[19..31], [["no_errors"; 11].as_slice(), &["collinear"]].concat());
    }

    fn rounding_is_no_error(solver) {
        // The target never varies in the baseline, but for its last bit.
        let y = [0.3, 0.1 + 0.2, 0.3, 0.3, 1.0, 2.5, 0.7, 1.9];
        let data = table([("y", numbers(y)), ("arm", numbers((0..8).map(|row| f64::from(row >= 4)))), ("time", numbers((0..8).map(f64::from)))]);
        for kind in [json!({ "se": "hc0" }), json!({ "se": "hc3" }), json!({ "se": "newey-west", "order": "time" }), json!({ "cluster": ["time"] })] {
            for (formula, family) in [("y ~ arm", json!({})), ("y ~ arm", json!({ "family": "gamma" })), ("y ~ 1 | arm ~ I(2 * arm)", json!({}))] {
                if formula.contains('|') && kind["se"] == "hc3" {
                    continue;
                }
                let options = with(with(family, kind.clone()), json!({ "hypothesis": ["Intercept", "Intercept + arm"] }));
                let model = fit_on(solver, &data, formula, &options);
                assert_eq!(lacking(&table_of(&model, Table::Coefficients)), ["Intercept"], "{formula} with {options}");
                assert_eq!(texts(&table_of(&model, Table::Tests), "status"), ["no_errors", "ok"]);
            }
        }
    }

    fn collinear_hides_no_status_that_withdraws_more(solver) {
        let random = &mut Random::new(5);
        let a = random.normals(40);
        let data = table([
            ("y", numbers(random.normals(40))),
            ("near", numbers(a.iter().map(|a| a + 1e-9 * random.normal()))),
            ("a", numbers(a)),
            ("same", numbers([2.0; 40])),
            ("f", numbers((0..40).map(|row| f64::from(row % 4)))),
            ("count", numbers(random.codes(40, 6))),
        ]);
        for (formula, options, status) in [
            ("y ~ a + near + same", json!({}), "ill_conditioned"),
            ("y ~ a + near + same | f", json!({}), "ill_conditioned"),
            ("y ~ a + near + same", json!({ "loss": "huber" }), "ill_conditioned"),
            ("count ~ a + near + same", json!({ "family": "poisson" }), "ill_conditioned"),
            ("y ~ same", json!({ "quantile": 0.5 }), "not_unique"),
            ("y ~ a + same", json!({ "cluster": ["same"] }), "no_errors"),
            ("count ~ a + same", json!({ "family": "poisson", "cluster": ["same"] }), "no_errors"),
        ] {
            let got = table_of(&fit_on(solver, &data, formula, &options), Table::Coefficients);
            assert!(texts(&got, "status").iter().all(|own| own == status), "{formula} with {options}: {got:?}");
            assert!(floats(&got, "estimate").last().unwrap().is_nan());
        }
        // Such a fit still counts as collinear in an average.
        let average = fitted(&data, "y ~ a + near + same", json!({ "by": ["f"] }), Table::Average);
        assert_eq!(floats(&average, "n_dropped"), [4.0; 4]);
    }
}

#[test]
fn one_treated_cluster_gives_no_p_value_under_the_null() {
    let (random, groups, length) = (&mut Random::new(6), 200, 50 * 4);
    let column = |value: &dyn Fn(usize) -> usize| numbers((0..groups * length).map(|row| value(row) as f64));
    let data = table([
        ("g", column(&|row| row / length)),
        ("unit", column(&|row| row % length / 4)),
        ("period", column(&|row| row % 4)),
        ("d", column(&|row| usize::from(row % length / 4 == row / length % 50 && row % 4 >= 2))),
        ("x", numbers(random.normals(groups * length))),
        ("y", numbers(random.normals(groups * length))),
    ]);
    for formula in ["y ~ d + x", "y ~ d + x | unit + period"] {
        let options = json!({ "by": ["g"], "cluster": ["unit"], "adjust": "bh", "pool": true });
        let got = fitted(&data, formula, options, Table::Coefficients);
        let [treatment, other] = ["d", "x"].map(|term| only(&got, "term", |own| own == term));
        for name in ["p_value", "adjusted_p_value", "pooled_std_error"] {
            assert!(floats(&treatment, name).iter().all(|value| value.is_nan()), "{name}");
        }
        let kept = floats(&other, "p_value").iter().filter(|p| **p > 0.05).count();
        assert!((180..199).contains(&kept), "{kept}");
    }
}

#[test]
fn a_fit_says_which_terms_lack_an_error() {
    let random = &mut Random::new(7);
    let terms = [random.normals(30), (0..30).map(|row| f64::from(row == 4)).collect(), vec![1.0; 30]];
    let (terms, y) = (crate::common::slices(&terms), random.normals(30));
    let spec = manyfit::Spec::least_squares(manyfit::Errors::Hc1);
    let fits = Solver::new(Device::Cpu).fit_with(&Batch::new(terms, &y).unwrap(), &spec).unwrap();
    let fit = fits.get(0, 0);
    assert_eq!((fit.status(), fit.is_full_rank(), fit.route()), (Status::NoErrors, false, manyfit::Route::Cpu));
    let wanted = [Status::Collinear, Status::Collinear, Status::NoErrors, Status::Collinear];
    assert_eq!([0, 1, 2, 3].map(|term| fit.term_status(term)), wanted);
}
