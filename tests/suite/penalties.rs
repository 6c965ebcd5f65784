//! Ridge, lasso, elastic net and non-negative fits.

use manyfit::{Batch, Check, Device, Fits, Options, Penalty, Route, Solver, Spec, Status, Table};
use serde_json::json;

use crate::{
    common::{Random, assert_close, floats, numbers, options, slices, table, texts},
    exact::Objective,
};

/// An elastic net must have equal parts.
pub fn spec(objective: &Objective) -> Spec {
    let penalty = match *objective {
        Objective { l1: 0.0, l2, .. } => Penalty::ridge(l2),
        Objective { l1, l2: 0.0, .. } => Penalty::lasso(l1),
        Objective { l1, .. } => Penalty::elastic_net(2.0 * l1, 0.5),
    };
    let penalty = if objective.standardize { penalty.standardized() } else { penalty };
    Spec::penalised(if objective.non_negative { penalty.non_negative() } else { penalty }).unwrap()
}

fn ridge(l2: f64) -> Objective {
    Objective { l2, intercept: true, ..Objective::default() }
}

fn lasso(l1: f64) -> Objective {
    Objective { l1, per_weight: true, ..ridge(0.0) }
}

fn non_negative() -> Objective {
    Objective { non_negative: true, ..ridge(0.0) }
}

/// Fits one group, which `--check` must accept.
#[track_caller]
fn fit(solver: &Solver, objective: &Objective, terms: &[Vec<f64>], y: &[f64]) -> Fits {
    let batch = Batch::new(slices(terms), y).unwrap();
    let fits = solver.fit_with(&batch, &spec(objective)).unwrap();
    assert!(Check::new(&batch, &fits).unwrap().passed(), "{objective:?}: {:?}", fits.get(0, 0));
    fits
}

#[track_caller]
fn assert_exact(solver: &Solver, objective: &Objective, terms: &[Vec<f64>], y: &[f64]) -> Fits {
    let fits = fit(solver, objective, terms, y);
    let error = objective.error(terms, y, None, fits.estimates(), fits.get(0, 0).rss().sqrt());
    assert!(error < 1e-9, "{objective:?} is off by {error:e}");
    fits
}

fn correlated(random: &mut Random, rows: usize, count: usize) -> Vec<Vec<f64>> {
    let common = random.normals(rows);
    (0..count).map(|_| common.iter().map(|common| common + 0.2 * random.normal()).collect()).collect()
}

on_every_device! {
    fn penalised_fits_meet_their_optimality_conditions(solver) {
        let penalties = [
            (json!({ "ridge": 3.0 }), 0.0, 3.0), (json!({ "lasso": 0.02 }), 0.02, 0.0), (json!({ "lasso": 1e-5 }), 1e-5, 0.0),
            (json!({ "elastic_net": 0.1, "l1_ratio": 0.3 }), 0.03, 0.07), (json!({ "lasso": 0.01, "non_negative": true }), 0.01, 0.0),
            (json!({ "ridge": 2.0, "non_negative": true }), 0.0, 2.0), (json!({ "non_negative": true }), 0.0, 0.0),
        ];
        for (seed, (json, l1, l2)) in (0..).zip(penalties.iter().cycle().take(84)) {
            let (random, shrinks) = (&mut Random::new(seed), l1 + l2 > 0.0);
            let (intercept, standardize) = (seed % 2 == 0, shrinks && seed % 3 == 0);
            let length = if shrinks && seed % 4 == 1 { 6 } else { 60 };
            let (common, w) = (random.normals(length), random.weights(length));
            // Strongly correlated, in different units, and with a twin where a penalty allows one.
            let mut terms: Vec<Vec<f64>> = (1..=10).map(|unit| common.iter().map(|common| f64::from(unit) * (1.0 + common + 0.02 * random.normal())).collect()).collect();
            terms.extend(shrinks.then(|| terms[0].clone()));
            let y: Vec<f64> = (0..length).map(|row| terms[0][row] - terms[4][row] / 9.0 + random.normal()).collect();
            let names: Vec<String> = (0..terms.len()).map(|term| format!("x{term}")).collect();
            let data = table(names.iter().map(String::as_str).zip(&terms).chain([("y", &y), ("w", &w)]).map(|(name, values)| (name, numbers(values.clone()))));
            let options = Options { weights: Some("w".into()), standardize, ..options(json.clone()) };
            let fit = solver.fit_table(data, &format!("y ~ . + {}", u8::from(intercept)), &options).unwrap().table(Table::Coefficients).unwrap();
            assert!(texts(&fit, "status")[0] != "not_converged" && floats(&fit, "std_error")[0].is_nan(), "seed {seed}");

            let estimates = floats(&fit, "estimate");
            let (level, slopes) = estimates.split_at(usize::from(intercept));
            let residual = |row: usize| y[row] - level.iter().sum::<f64>() - slopes.iter().zip(&terms).map(|(slope, term)| slope * term[row]).sum::<f64>();
            let total: f64 = w.iter().sum();
            let mean = |value: &dyn Fn(usize) -> f64| (0..length).map(|row| w[row] * value(row)).sum::<f64>() / total;
            assert!(!intercept || mean(&residual).abs() < 1e-9);
            for (&slope, term) in slopes.iter().zip(&terms) {
                let unit = if standardize { (mean(&|row| term[row].powi(2)) - mean(&|row| term[row]).powi(2)).sqrt() } else { 1.0 };
                let pull = mean(&|row| term[row] * residual(row)) - l2 / if options.ridge.is_some() { total } else { 1.0 } * unit * unit * slope;
                let excess = match slope {
                    0.0 => (if options.non_negative { pull } else { pull.abs() }) - l1 * unit,
                    _ => (pull - l1 * unit * slope.signum()).abs(),
                };
                assert!(excess < 1e-9 && (slope >= 0.0 || !options.non_negative), "seed {seed}: {excess:e}");
            }
        }
    }

    fn polynomials_in_years_have_the_exact_optimum(solver) {
        let random = &mut Random::new(1);
        let powers: Vec<Vec<f64>> = (1..=5).map(|power| (1980..2025).map(|year| f64::from(year).powi(power)).collect()).collect();
        let y: Vec<f64> = powers[0].iter().map(|year| (year / 7.0).sin() + 0.1 * random.normal()).collect();
        for (degree, objective) in [(3, ridge(1.0)), (4, ridge(1e-3)), (3, lasso(0.01)), (5, lasso(1e-6)), (4, non_negative())] {
            assert_exact(solver, &objective, &powers[..degree], &y);
        }
    }

    fn more_terms_than_rows_have_the_exact_optimum(solver) {
        let random = &mut Random::new(2);
        let (terms, y) = (correlated(random, 20, 90), random.normals(20));
        for objective in [lasso(1e-2), lasso(1e-7), Objective { l2: 1e-3, ..lasso(1e-3) }, Objective { non_negative: true, ..lasso(1e-4) }] {
            assert_eq!(assert_exact(solver, &objective, &terms, &y).get(0, 0).status(), Status::Ok);
        }
        // Any 19 terms fit these rows, and no precision could tell which of them this penalty favours.
        assert_eq!(fit(solver, &lasso(1e-40), &terms, &y).get(0, 0).status(), Status::IllConditioned);
    }

    fn a_term_on_the_edge_falls_on_the_right_side(solver) {
        // The term joins when alpha falls below 1.
        let (x, y) = ([vec![-1.0, 1.0, -1.0, 1.0]], [0.0, 2.0, 3.0, 5.0]);
        for (alpha, slope) in [(1.0 + f64::EPSILON, 0.0), (1.0, 0.0), (1.0 - f64::EPSILON, f64::EPSILON)] {
            assert_eq!(fit(solver, &lasso(alpha), &x, &y).estimates(), [2.5, slope]);
        }
    }

    fn of_equal_terms_the_lasso_takes_the_first_and_ridge_all_alike(solver) {
        let random = &mut Random::new(3);
        let (x, z) = (random.normals(40), random.normals(40));
        let y: Vec<f64> = (0..40).map(|row| x[row] - z[row] + random.normal()).collect();
        let terms = [x.clone(), z, x, vec![0.1; 40]];
        let (sparse, even) = (assert_exact(solver, &lasso(0.01), &terms, &y), fit(solver, &ridge(0.5), &terms, &y));
        assert_eq!((&sparse.estimates()[3..], sparse.get(0, 0).rank()), (&[0.0; 2][..], Some(3)));
        assert_close(&even.estimates()[3..], &[even.estimates()[1], 0.0]);
        let bounded = fit(solver, &non_negative(), &terms, &y);
        assert_close(&bounded.estimates()[2..], &[0.0, f64::NAN, f64::NAN]);
        assert_eq!(bounded.get(0, 0).status(), Status::Collinear);
    }

    fn a_perfect_bounded_fit_has_only_its_true_terms(solver) {
        let terms = correlated(&mut Random::new(4), 80, 30);
        let y: Vec<f64> = (0..80).map(|row| 0.7 + 0.3 * terms[2][row] + 1.1 * terms[17][row]).collect();
        let fits = fit(solver, &non_negative(), &terms, &y);
        assert_eq!((fits.get(0, 0).status(), fits.get(0, 0).rank()), (Status::PerfectFit, Some(3)));
        assert_close(&[0, 3, 18].map(|at| fits.estimates()[at]), &[0.7, 0.3, 1.1]);
    }

    fn a_penalty_far_beyond_the_scale_of_the_data_keeps_its_digits(solver) {
        let (x, y) = ([vec![-1e-200, 0.0, 1e-200]], [1.0, 2.0, 6.0]);
        assert_close(fit(solver, &ridge(2.0), &x, &y).estimates(), &[3.0, 2.5e-200]);
        assert_close(fit(solver, &ridge(1e200), &[vec![-1.0, 0.0, 1.0]], &y).estimates(), &[3.0, 5e-200]);
        assert_eq!(fit(solver, &lasso(1e300), &x, &y).estimates(), [3.0, 0.0]);
        assert_eq!(fit(solver, &lasso(1.0), &x, &[4.0; 3]).estimates(), [4.0, 0.0]);
    }
}

#[test]
fn ordinary_data_needs_only_its_moments() {
    let (random, solver) = (&mut Random::new(5), Solver::new(Device::Cpu));
    let terms = correlated(random, 300 * 100, 6);
    let y: Vec<f64> = (0..300 * 100).map(|row| terms[0][row] - 0.5 * terms[1][row] + random.normal()).collect();
    let batch = Batch::new(slices(&terms), &y).unwrap().groups([100; 300]).unwrap();
    for objective in [ridge(5.0), lasso(0.01), Objective { standardize: true, l2: 0.1, ..lasso(0.1) }, non_negative()] {
        let fits = solver.fit_with(&batch, &spec(&objective)).unwrap();
        assert!(fits.iter().filter(|fit| fit.route() == Route::Cpu).count() >= 285, "{objective:?}");
        assert!(fits.iter().all(|fit| fit.route() != Route::Reference), "{objective:?}");
    }
}

#[test]
fn the_check_makes_no_allowance_for_a_penalty() {
    let random = &mut Random::new(6);
    let x = random.normals(30);
    let (near, mut y): (Vec<f64>, _) = (x.iter().map(|x| x + 1e-4 * random.normal()).collect(), random.normals(30));
    let fits = Solver::default().fit_with(&Batch::new([&x, &near], &y).unwrap(), &spec(&ridge(1e-12))).unwrap();
    y[3] += 1e-6;
    assert!(!Check::new(&Batch::new([&x, &near], &y).unwrap(), &fits).unwrap().passed());
}

#[test]
fn of_terms_that_are_equal_once_standardised_a_lasso_takes_the_first() {
    // With two rows, all are.
    let (mut random, count) = (Random::new(1), 100);
    let groups = ("g", numbers((0..count).map(|row| (row / 2) as f64)));
    let data =
        table(["a", "b", "c", "y"].map(|name| (name, numbers(random.normals(count)))).into_iter().chain([groups]));
    let given = options(json!({ "by": ["g"], "lasso": 0.001, "standardize": true }));
    let wide = manyfit::fit(data, "y ~ a + b + c", &given).unwrap().table(Table::Wide).unwrap();
    assert!(floats(&wide, "a").iter().all(|slope| slope.abs() > 0.0));
    assert_eq!([floats(&wide, "b"), floats(&wide, "c")], [[0.0; 50]; 2]);
}
