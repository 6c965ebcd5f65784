//! The promise of 9 digits, against exact arithmetic.
//!
//! `MANYFIT_SWEEP` sets the number of problems; with `--nocapture` the sweep prints what it found.

use std::collections::BTreeMap;

use manyfit::{Batch, Check, Device, Route, Solver, Status, Table};
use rayon::prelude::*;
use serde_json::json;

use crate::{
    common::{GPU, Random, floats, numbers, options, problems, slices, table, texts},
    exact::{
        Errors, {self},
    },
};

struct Problem {
    terms: Vec<Vec<f64>>,
    target: Vec<f64>,
    weights: Option<Vec<f64>>,
    intercept: bool,
}

fn column(random: &mut Random, rows: usize, kind: usize) -> Vec<f64> {
    let value = |row: usize| match kind {
        0 => random.normal(),
        1 => (2.0 * random.normal()).exp(),
        2 => f64::from(row == 1 || random.chance(0.05)) * random.normal(),
        3 => f64::from(row == 2 || (row > 2 && random.chance(0.3))) * 0.1,
        4 => row as f64 / rows as f64 + 0.01 * random.normal(),
        _ => random.normal() * if row == 0 { 1e5 } else { 1.0 },
    };
    (0..rows).map(value).collect()
}

impl Problem {
    /// Condition numbers to 1e12, offsets to 1e11, scales from 1e-200 to 1e200, noise down to 1e-12.
    fn new(seed: u64, most_rows: f64) -> Self {
        let random = &mut Random::new(seed);
        let power = |random: &mut Random, chance: f64, low: f64, high: f64| {
            if random.chance(chance) { 10.0_f64.powf(random.uniform(low, high)) } else { 1.0 }
        };
        let width = 1 + if random.chance(0.9) { random.below(6) } else { random.below(16) };
        let rows = width + 2 + most_rows.powf(random.uniform(0.0, 1.0)) as usize;
        let mut terms: Vec<Vec<f64>> = Vec::new();
        let closeness = power(random, 0.6, -12.0, 0.0);
        for term in 0..width {
            let kind = random.below(9).saturating_sub(3);
            let mut own = column(random, rows, kind);
            if term > 0 && (term == width - 1 || random.chance(0.2)) {
                own.iter_mut()
                    .zip(&terms[random.below(term)])
                    .for_each(|(own, earlier)| *own = earlier + closeness * *own);
            }
            terms.push(own);
        }
        let (noise, kind, slopes) = (power(random, 0.5, -12.0, 2.0), random.below(2), random.normals(width));
        let mut target: Vec<f64> = column(random, rows, kind).into_iter().map(|value| noise * value).collect();
        for (term, slope) in terms.iter().zip(slopes) {
            target.iter_mut().zip(term).for_each(|(target, value)| *target += slope * value);
        }
        let scale = power(random, 0.3, -200.0, 200.0);
        for column in terms.iter_mut().chain([&mut target]) {
            let (offset, scale) = (power(random, 0.3, 0.0, 11.0) - 1.0, scale * power(random, 0.5, -30.0, 30.0));
            column.iter_mut().for_each(|value| *value = (*value + offset) * scale);
        }
        let skew = random.uniform(0.1, 5.0);
        let weights =
            random.chance(0.3).then(|| random.weights(rows).into_iter().map(|weight| weight.powf(skew)).collect());
        let intercept = random.chance(0.7);
        if !intercept && random.chance(0.5) {
            terms.insert(random.below(width + 1), vec![0.3 * scale; rows]);
        }
        Self { terms, target, weights, intercept }
    }

    fn repeated(&self, copies: usize) -> Self {
        let repeat = |column: &Vec<f64>| column.repeat(copies);
        let (terms, weights) = (self.terms.iter().map(repeat).collect(), self.weights.as_ref().map(repeat));
        Self { terms, target: repeat(&self.target), weights, intercept: self.intercept }
    }

    fn exact(&self, errors: &Errors<'_>) -> exact::Exact {
        let ones = self.intercept.then(|| vec![1.0; self.target.len()]);
        exact::fit(
            &ones.into_iter().chain(self.terms.iter().cloned()).collect::<Vec<_>>(),
            &self.target,
            self.weights.as_deref(),
            errors,
        )
    }

    fn batch(&self) -> Batch<'_> {
        let batch = Batch::new(slices(&self.terms), &self.target).unwrap();
        let batch = if self.intercept { batch } else { batch.without_intercept() };
        self.weights.iter().fold(batch, |batch, weights| batch.weights(weights).unwrap())
    }
}

/// Every solver must keep 9 digits where it says `ok`, and give the reference's status.
fn sweep(solvers: &[&Solver], count: u64) {
    let one = |seed: u64| {
        let problem = Problem::new(seed, 5000.0);
        let (batch, exact) = (problem.batch(), std::cell::LazyCell::new(|| problem.exact(&Errors::Classical)));
        let standard = Solver::new(Device::Reference).fit(&batch).unwrap();
        // A short problem goes beside copies of itself, so that it is solved in a lane of a vector.
        let copies = if problem.target.len() < 200 { 2 + seed as usize % 8 } else { 1 };
        let repeated = problem.repeated(copies);
        let batch = repeated.batch().groups(vec![problem.target.len(); copies]).unwrap();
        let mut found = Vec::new();
        for fits in solvers.iter().map(|solver| solver.fit(&batch).unwrap()) {
            let (fit, standard) = (fits.get(copies - 1 - seed as usize % copies.min(2), 0), standard.get(0, 0));
            assert_eq!((fit.status(), fit.rank()), (standard.status(), standard.rank()), "seed {seed}");
            if fit.status() == Status::Ok {
                let error = exact.error(fit.estimates(), fit.std_errors());
                assert!(error <= 1e-9, "seed {seed} is off by {error:e}: {fit:?}");
                found.push((format!("{:?}", fit.route()), error));
            }
        }
        found
    };
    summarise(count, one);
}

/// Runs the problems, each of which gives the route and the error of its fits that are `ok`.
fn summarise(count: u64, one: impl Fn(u64) -> Vec<(String, f64)> + Send + Sync) {
    let mut by_route: BTreeMap<String, (usize, f64)> = BTreeMap::new();
    for (route, error) in (0..count).into_par_iter().flat_map_iter(one).collect::<Vec<_>>() {
        let (fits, worst) = by_route.entry(route).or_default();
        (*fits, *worst) = (*fits + 1, worst.max(error));
    }
    println!("{count} problems; fits with the status ok, and their worst error, by route: {by_route:?}");
    assert!(
        by_route.len() >= 3 && by_route.values().all(|(fits, _)| *fits as u64 > count / 50),
        "the sweep must reach every step"
    );
}

#[test]
fn no_fit_that_is_ok_has_under_nine_digits() {
    at_each_width(|| sweep(&[&Solver::new(Device::Cpu), &Solver::new(Device::Reference)], problems(600)));
}

/// The numbers of lanes that this build must offer on this processor. Only debug builds emulate 2 and 8 with AVX2.
fn required_widths() -> &'static [usize] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        return if cfg!(debug_assertions) { &[1, 2, 4, 8] } else { &[1, 4] };
    }
    if cfg!(target_arch = "aarch64") { &[1, 2] } else { &[1] }
}

/// Runs `test` with each width of vector that this processor has or can emulate.
pub fn at_each_width(test: impl Fn() + Sync) {
    for lanes in [1, 2, 4, 8] {
        let pool = rayon::ThreadPoolBuilder::new().build().unwrap();
        let available = pool.broadcast(|_| manyfit::use_vectors_of(lanes))[0];
        println!("vectors of {lanes}: {}", if available { "run" } else { "not on this processor" });
        assert!(available || !required_widths().contains(&lanes), "vectors of {lanes} are missing");
        if available {
            pool.install(&test);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn no_fit_that_is_ok_has_under_nine_digits_on_the_gpu() {
    sweep(&[&GPU], problems(600));
}

/// Penalties from negligible to overwhelming on the same problems, some cut to fewer rows than terms.
fn sweep_penalties(solvers: &[&Solver], count: u64) {
    let one = |seed: u64| {
        let (mut problem, random) = (Problem::new(seed, 500.0), &mut Random::new(!seed));
        let shrinks = !seed.is_multiple_of(5);
        if shrinks && random.chance(0.15) {
            let rows = 3 + random.below(problem.terms.len());
            let columns = problem.terms.iter_mut().chain([&mut problem.target]).chain(&mut problem.weights);
            columns.for_each(|column| column.truncate(rows));
        }
        let range = |values: &[f64]| values.iter().fold(0.0, |range, value| (value - values[0]).abs().max(range));
        let standardize = shrinks && random.chance(0.4);
        let unit = if standardize { 1.0 } else { range(&problem.terms[random.below(problem.terms.len())]) };
        let mut alpha = |of: f64| unit * of * 10.0_f64.powf(random.uniform(-12.0, 1.0));
        let (l1, l2) = match seed % 5 {
            0 => (0.0, 0.0),
            1 => (0.0, alpha(unit)),
            2 | 3 => (alpha(range(&problem.target)), 0.0),
            _ => [alpha(unit); 2].into(),
        };
        // A column that varies only by its rounding counts as constant, which exact arithmetic does not know.
        let weights = problem.weights.clone().unwrap_or(vec![1.0; problem.target.len()]);
        let is_level = |column: &Vec<f64>| {
            let (largest, total) = (column[0].abs().max(range(column)), weights.iter().sum::<f64>());
            let moment = |power| {
                column.iter().zip(&weights).map(|(x, w)| w * ((x - column[0]) / largest).powi(power)).sum::<f64>()
                    / total
            };
            range(column) > 0.0 && moment(2) - moment(1).powi(2) < 1e-26
        };
        if (shrinks && !(1e-300..1e300).contains(&(l1 + l2))) || problem.terms.iter().any(is_level) {
            return Vec::new();
        }
        let (non_negative, intercept) = (!shrinks || random.chance(0.2), problem.intercept);
        let objective = exact::Objective { l1, l2, per_weight: l1 > 0.0, standardize, non_negative, intercept };
        let (batch, spec, mut found) = (problem.batch(), crate::penalties::spec(&objective), Vec::new());
        for fits in solvers.iter().map(|solver| solver.fit_with(&batch, &spec).unwrap()) {
            let (fit, check) = (fits.get(0, 0), Check::new(&batch, &fits).unwrap());
            assert!(check.passed() && fit.status() != Status::NotConverged, "seed {seed}: {check}, {fit:?}");
            if fit.status() == Status::Ok {
                let (weights, residual) = (problem.weights.as_deref(), fit.rss().sqrt());
                let residual = if fit.rss().is_normal() { residual } else { f64::NAN };
                let error = objective.error(&problem.terms, &problem.target, weights, fit.estimates(), residual);
                assert!(error <= 1e-9, "seed {seed} is off by {error:e}: {objective:?}, {fit:?}");
                found.push((format!("{:?}", fit.route()), error));
            }
        }
        found
    };
    summarise(count, one);
}

#[test]
fn penalised_fits_keep_nine_digits_too() {
    sweep_penalties(&[&Solver::new(Device::Cpu), &Solver::new(Device::Reference)], problems(600));
}

#[test]
#[ignore = "needs a GPU"]
fn penalised_fits_keep_nine_digits_on_the_gpu() {
    sweep_penalties(&[&GPU], problems(600));
}

#[test]
fn robust_errors_keep_nine_digits_too() {
    let one = |seed: u64| {
        let (problem, random) = (Problem::new(seed, 300.0), &mut Random::new(!seed));
        let rows = problem.target.len();
        let codes = [random.codes(rows, 7), random.codes(rows, 4)];
        let (errors, mut json) = match seed % 7 {
            4 => (Errors::Clustered(&codes[..1]), json!({ "cluster": ["a"] })),
            5 => (Errors::Clustered(&codes), json!({ "cluster": ["a", "b"] })),
            6 => (Errors::NeweyWest(3), json!({ "se": "newey-west", "order": "t", "lags": 3 })),
            kind => (Errors::White(kind as u8), json!({ "se": format!("hc{kind}") })),
        };
        json["weights"] = json!(problem.weights.as_ref().map(|_| "w"));
        let names: Vec<String> = (0..problem.terms.len()).map(|term| format!("x{term}")).collect();
        let time: Vec<f64> = (0..rows).map(|row| row as f64).collect();
        let others = [
            ("y", &problem.target),
            ("a", &codes[0]),
            ("b", &codes[1]),
            ("t", &time),
            ("w", problem.weights.as_ref().unwrap_or(&time)),
        ];
        let data = table(
            names
                .iter()
                .map(String::as_str)
                .zip(&problem.terms)
                .chain(others)
                .map(|(name, values)| (name, numbers(values.clone()))),
        );
        let formula = format!("y ~ {} + {}", names.join(" + "), u8::from(problem.intercept));
        let fit = manyfit::fit(data, &formula, &options(json)).unwrap().table(Table::Coefficients).unwrap();
        // An error that is exactly zero has no digits to count.
        let judged = texts(&fit, "status")[0] == "ok" && floats(&fit, "std_error").iter().all(|error| *error > 0.0);
        let error = if judged {
            problem.exact(&errors).error(&floats(&fit, "estimate"), &floats(&fit, "std_error"))
        } else {
            0.0
        };
        assert!(error <= 1e-9, "seed {seed} is off by {error:e}");
        u64::from(judged)
    };
    assert!((0..problems(350)).into_par_iter().map(one).sum::<u64>() > problems(350) / 3);
}

fn first_step_share(solver: &Solver, kind: usize, width: usize, rows: usize) -> f64 {
    let (random, groups) = (&mut Random::new(7), 300);
    let terms: Vec<Vec<f64>> = (0..width).map(|_| column(random, groups * rows, kind)).collect();
    // Lognormal columns are hundreds of times larger than the others. With noise of 1 their fits would
    // have an R squared of 0.99999, which is the second step's business; this leaves it at 0.999.
    let noise = if kind == 1 { 10.0 } else { 1.0 };
    let target: Vec<f64> = (0..groups * rows)
        .map(|row| terms.iter().map(|term| term[row]).sum::<f64>() + noise * random.normal())
        .collect();
    let fits = solver.fit(&Batch::new(slices(&terms), &target).unwrap().groups(vec![rows; groups]).unwrap()).unwrap();
    let ordinary = || fits.iter().filter(|fit| fit.status() == Status::Ok);
    ordinary().filter(|fit| matches!(fit.route(), Route::Cpu | Route::Gpu)).count() as f64 / ordinary().count() as f64
}

fn assert_ordinary_data_stays(solver: &Solver) {
    for (kind, name) in ["normal", "lognormal", "sparse", "dummy"].into_iter().enumerate() {
        for (width, rows) in [(3, 60), (8, 3000), (40, 300)] {
            let share = first_step_share(solver, kind, width, rows);
            assert!(share >= 0.99, "{share} with {width} {name} columns of {rows} rows");
        }
    }
}

#[test]
fn ordinary_data_stays_on_the_first_step() {
    assert_ordinary_data_stays(&Solver::new(Device::Cpu));
}

#[test]
#[ignore = "needs a GPU"]
fn ordinary_data_stays_on_the_gpu() {
    assert_ordinary_data_stays(&GPU);
}
