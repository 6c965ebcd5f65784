//! Families, penalties and M-estimates with absorbed effects, against the same models with dummies.

use arrow_array::RecordBatch;
use manyfit::{
    Batch, Errors, Family, Glm, Solver, Spec, Status, Table,
    nalgebra::{DMatrix, DVector},
};
use serde_json::{Value, json};

use crate::common::*;

const ROWS: usize = 240;

/// Firms and years, with a target for each family. The first firm has only zeros, and the last has one row.
fn panel(seed: u64) -> RecordBatch {
    let mut random = Random::new(seed);
    let firms = Vec::from_iter((0..ROWS).map(|row| if row == 0 { 12.0 } else { random.below(12) as f64 }));
    let [x, z] = [(); 2].map(|()| random.normals(ROWS));
    let exposure = Vec::from_iter((0..ROWS).map(|_| random.uniform(0.5, 2.0)));
    let eta = |row: usize| 0.5 * x[row] - 0.3 * z[row] + firms[row].sin();
    let mut draw = |value: &dyn Fn(f64, f64) -> f64, zeros: bool| {
        numbers((0..ROWS).map(|row| f64::from(!zeros || firms[row] > 0.0) * value(eta(row), random.uniform(0.0, 1.0))))
    };
    let targets = [
        ("count", draw(&|eta, uniform| (-3.0 * eta.exp() * uniform.ln()).floor(), true)),
        ("won", draw(&|eta, uniform| f64::from(uniform * (1.0 + (-eta).exp()) < 1.0), true)),
        ("amount", draw(&|eta, uniform| -eta.exp() * uniform.ln(), false)),
        ("y", draw(&|eta, uniform| eta + (2.8 * (uniform - 0.5)).tan(), false)),
    ];
    let others = [
        ("firm", numbers(firms.clone())),
        ("year", numbers(random.codes(ROWS, 4))),
        ("region", numbers(random.codes(ROWS, 30))),
        ("w", numbers((0..ROWS).map(|_| random.uniform(0.5, 3.0)))),
        ("stamp", numbers(z.iter().map(|z| 1.7e9 + 1e3 * z))),
        ("exposure", numbers(exposure)),
        ("x", numbers(x.clone())),
        ("z", numbers(z.clone())),
    ];
    table(targets.into_iter().chain(others))
}

/// Compares a fit with effects with that of the model with dummies on the firms that are `kept`.
#[track_caller]
fn assert_equals_dummies(
    solver: &Solver,
    data: &RecordBatch,
    (formula, json): (&str, Value),
    kept: &[f64; 2],
    figures: &[&str],
) {
    let firms = floats(data, "firm");
    let rest = rows(data, (0..ROWS).filter(|&row| (kept[0]..=kept[1]).contains(&firms[row])));
    let wanted = manyfit::fit(&rest, &format!("{formula} + C(firm) + C(year)"), &options(json.clone())).unwrap();
    let got = fit_on(solver, data, &format!("{formula} | firm + year"), &json);
    let same = |got: RecordBatch, wanted: RecordBatch, names: &[&str]| {
        let pick = |all: &RecordBatch| {
            all.project(&Vec::from_iter(names.iter().map(|name| all.schema_ref().index_of(name).unwrap()))).unwrap()
        };
        assert_same_table(&pick(&got), &pick(&wanted));
    };
    println!("{formula} {json}");
    let slopes = only(&wanted.table(Table::Coefficients).unwrap(), "term", |term| {
        term != "Intercept" && !term.starts_with("C(")
    });
    assert_eq!(texts(&slopes, "status"), ["ok", "ok"]);
    same(got.table(Table::Coefficients).unwrap(), slopes, &["term", "estimate", "std_error", "n", "status"]);
    same(got.table(Table::Models).unwrap(), wanted.table(Table::Models).unwrap(), figures);
    same(got.predict(&rest).unwrap(), wanted.predict(&rest).unwrap(), &["fitted", "residual"]);
}

on_every_device! {
    fn families_equal_dummies(solver) {
        let families = [
            ("count", json!({"family": "poisson"})),
            ("count", json!({"family": "quasipoisson"})),
            ("count", json!({"family": "negative-binomial"})),
            ("won", json!({"family": "binomial"})),
            ("won", json!({"family": "binomial", "link": "probit"})),
            ("won", json!({"family": "quasibinomial", "link": "cloglog"})),
            ("amount", json!({"family": "gamma"})),
        ];
        let variants = [
            ("x + z", json!({})),
            ("x + stamp + offset(log(exposure))", json!({"weights": "w", "se": "hc1"})),
            ("x + z", json!({"cluster": ["region"]})),
        ];
        let figures = ["df_resid", "deviance", "null_deviance", "dispersion", "log_likelihood", "aic", "bic"];
        for (seed, (target, family)) in (0..).zip(families) {
            let (data, kept) = (panel(seed), [f64::from(target != "amount"), 11.0]);
            for (terms, json) in variants.clone() {
                assert_equals_dummies(solver, &data, (&format!("{target} ~ {terms}"), with(family.clone(), json)), &kept, &figures);
            }
        }
    }

    fn m_estimates_equal_dummies(solver) {
        for (seed, loss) in (0..).zip(["huber", "bisquare"]) {
            for json in [json!({}), json!({"weights": "w"}), json!({"se": "hc1"}), json!({"weights": "w", "cluster": ["region"]})] {
                let model = ("y ~ x + stamp", with(json!({"loss": loss}), json));
                assert_equals_dummies(solver, &panel(seed), model, &[0.0, 11.0], &["df_resid", "scale"]);
            }
        }
    }

    fn penalties_leave_the_effects_free(solver) {
        let data = panel(3);
        let [x, z, w, firms] = ["x", "z", "w", "firm"].map(|name| DVector::from_vec(floats(&data, name)));
        let dummies = DMatrix::from_fn(ROWS, 13, |row, level| f64::from(firms[row] == level as f64));
        let deviation = |term: &DVector<f64>| (term.add_scalar(-term.dot(&w) / w.sum()).map(|own| own * own).dot(&w) / w.sum()).sqrt();
        for (target, family) in [("y", json!({})), ("amount", json!({"family": "poisson"}))] {
            for (alpha, standardize) in [(0.02, false), (0.5, false), (0.1, true)] {
                let json = with(json!({"weights": "w", "elastic_net": alpha, "standardize": standardize}), family.clone());
                let model = fit_on(solver, &data, &format!("{target} ~ x + I(3 * z) | firm"), &json);
                let slopes = floats(&model.table(Table::Coefficients).unwrap(), "estimate");
                let scores = DVector::from_vec(floats(&model.table(Table::Rows).unwrap(), "residual")).component_mul(&w) / w.sum();
                // The conditions of Karush, Kuhn and Tucker. The singleton counts in the sum of the weights.
                assert!(dummies.tr_mul(&scores).amax() < 1e-11, "{json}");
                for (term, slope) in [x.clone(), 3.0 * &z].iter().zip(slopes) {
                    let scale = if standardize { deviation(term) } else { 1.0 };
                    let gradient = term.dot(&scores) / scale - alpha / 2.0 * slope * scale;
                    let excess = if slope == 0.0 { gradient.abs() - alpha / 2.0 } else { (gradient - alpha / 2.0 * slope.signum()).abs() };
                    assert!(excess < 1e-10, "{json}: {slope} {excess}");
                }
            }
        }
    }
}

/// Drops the rows of each level that has one row, or only targets at one bound, until none is left.
fn informative(effects: &[Vec<u32>; 2], y: &[f64], bounds: &[f64]) -> Vec<usize> {
    let mut kept = Vec::from_iter(0..y.len());
    let goes = |kept: &[usize], row: usize| {
        effects.iter().any(|effect| {
            let level =
                Vec::from_iter(kept.iter().filter(|&&other| effect[other] == effect[row]).map(|&other| y[other]));
            level.len() == 1 || bounds.iter().any(|bound| level.iter().all(|target| target == bound))
        })
    };
    while let Some(at) = kept.iter().position(|&row| goes(&kept, row)) {
        kept.remove(at);
    }
    kept
}

#[test]
fn separation_agrees_with_the_linear_program_on_dummies() {
    let (solver, mut separated, mut fitted) = (Solver::default(), 0, 0);
    for seed in 0..problems(400) {
        let (mut random, count) = (Random::new(seed), 24 + seed as usize % 20);
        let (family, bounds) = [(Family::Poisson, &[0.0][..]), (Family::Binomial, &[0.0, 1.0])][seed as usize % 2];
        let effects = [5, 4].map(|levels| Vec::from_iter((0..count).map(|_| random.below(levels) as u32)));
        let (x, rare) = (random.normals(count), Vec::from_iter((0..count).map(|_| f64::from(random.chance(0.15)))));
        let y = Vec::from_iter(x.iter().map(|x| {
            f64::from(x + random.normal() > 0.3)
                * if family == Family::Poisson { 1.0 + random.below(4) as f64 } else { 1.0 }
        }));
        let spec = Spec::glm(Glm::new(family), Errors::Classical).unwrap();
        let got = solver
            .fit_with(&Batch::new([&x, &rare], &y).unwrap().absorbing(&[&effects[0], &effects[1]]).unwrap(), &spec)
            .unwrap();
        let (got, kept) = (got.get(0, 0), informative(&effects, &y, bounds));
        assert_eq!(got.n(), kept.len(), "seed {seed}");
        if kept.len() < 12 {
            continue;
        }

        let pick = |value: &dyn Fn(usize) -> f64| Vec::from_iter(kept.iter().map(|&row| value(row)));
        let dummies =
            effects.iter().flat_map(|effect| (1..5).map(|level| pick(&|row| f64::from(effect[row] == level))));
        let (terms, y) =
            (Vec::from_iter(dummies.chain([pick(&|row| x[row]), pick(&|row| rare[row])])), pick(&|row| y[row]));
        let wanted = solver.fit_with(&Batch::new(slices(&terms), &y).unwrap(), &spec).unwrap();
        let wanted = wanted.get(0, 0);
        if wanted.status().has_estimates() {
            assert!(got.status().has_estimates(), "seed {seed}: {got:?}");
            assert_close(got.estimates(), &wanted.estimates()[9..]);
            assert_close(got.std_errors(), &wanted.std_errors()[9..]);
            fitted += 1;
        } else {
            assert_eq!(got.status(), wanted.status(), "seed {seed}");
            separated += 1;
        }
    }
    assert!(separated > 40 && fitted > 40, "{separated} separated and {fitted} fitted");
}

#[test]
fn separation_shows_where_the_dummies_are_too_many_for_the_linear_program() {
    let (mut random, count) = (Random::new(1), 6000);
    let effects = [|row: u32| row / 10, |row: u32| row % 10]
        .map(|level: fn(u32) -> u32| Vec::from_iter((0..count as u32).map(level)));
    let (x, noise) = (random.normals(count), random.normals(count));
    for (family, overlaps) in
        [Family::Poisson, Family::Binomial].into_iter().flat_map(|family| [(family, false), (family, true)])
    {
        let mut y = Vec::from_iter(x.iter().zip(&noise).map(|(x, noise)| f64::from(x + 2.0 * noise > 0.0)));
        // Only the difference of two terms, less an effect, picks out these zeros.
        let picked = |row: usize| row.is_multiple_of(97);
        (0..count).filter(|&row| picked(row)).for_each(|row| y[row] = f64::from(overlaps && row == 97));
        let other = Vec::from_iter((0..count).map(|row| x[row] + f64::from(picked(row)) + f64::from(effects[1][row])));
        let batch = Batch::new([&x, &other], &y).unwrap().absorbing(&[&effects[0], &effects[1]]).unwrap();
        let fits =
            Solver::default().fit_with(&batch, &Spec::glm(Glm::new(family), Errors::Classical).unwrap()).unwrap();
        assert_eq!(fits.get(0, 0).status(), if overlaps { Status::Ok } else { Status::Separated }, "{family}");
    }
}

#[test]
fn a_family_with_effects_predicts_alike_once_saved_and_for_each_target() {
    let (data, folder) = (panel(5), folder(&[]));
    let poisson = json!({"family": "poisson", "by": ["year"]});
    let model = manyfit::fit(&data, "count + amount ~ x + I(region > 20) | firm", &options(poisson.clone())).unwrap();
    let path = folder.path().join("model.parquet");
    model.save(&path).unwrap();
    assert_same_table(&manyfit::Model::load(&path).unwrap().predict(&data).unwrap(), &model.predict(&data).unwrap());
    for target in ["count", "amount"] {
        let alone =
            fitted(&data, &format!("{target} ~ x + I(region > 20) | firm"), poisson.clone(), Table::Coefficients);
        assert_same_table(&only(&model.table(Table::Coefficients).unwrap(), "target", |name| name == target), &alone);
    }
}
