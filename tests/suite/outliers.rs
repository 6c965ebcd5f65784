//! M-estimates and quantile fits: the conditions that define them, each route against the reference, and their tables.

use manyfit::{
    Batch, Check, Device, Fit, Fits, Loss, Model, Route, Solver, Spec, Status, Table,
    nalgebra::{DMatrix, DVector},
};
use serde_json::json;

use crate::common::{
    Random, assert_close, assert_same_table, fails, fitted, floats, folder, manyfit, numbers, options, refusal, slices,
    table, texts, with,
};

/// One group, with an intercept.
struct Problem {
    terms: Vec<Vec<f64>>,
    target: Vec<f64>,
    weights: Vec<f64>,
}

impl Problem {
    /// With heavy tails, or if `tied` in small whole numbers.
    fn new(random: &mut Random, rows: usize, width: usize, tied: bool) -> Self {
        let column = |random: &mut Random| if tied { random.codes(rows, 3) } else { random.normals(rows) };
        let terms: Vec<Vec<f64>> = (0..width).map(|_| column(random)).collect();
        let noise = |random: &mut Random| {
            if tied { random.below(4) as f64 } else { random.normal() / random.uniform(0.05, 1.0) }
        };
        let target = (0..rows).map(|row| terms.iter().map(|term| term[row]).sum::<f64>() + noise(random)).collect();
        let weights = if tied || random.chance(0.5) { vec![1.0; rows] } else { random.weights(rows) };
        Self { terms, target, weights }
    }

    /// Its fit, which must be the reference's.
    fn fit(&self, solver: &Solver, spec: &Spec) -> Fits {
        let batch = Batch::new(slices(&self.terms), &self.target).unwrap().weights(&self.weights).unwrap();
        let fits = solver.fit_with(&batch, spec).unwrap();
        let check = Check::new(&batch, &fits).unwrap();
        assert!(check.passed(), "{check}: {:?} under {spec:?}", fits.get(0, 0));
        fits
    }

    fn design(&self) -> DMatrix<f64> {
        DMatrix::from_fn(
            self.target.len(),
            self.terms.len() + 1,
            |i, j| if j == 0 { 1.0 } else { self.terms[j - 1][i] },
        )
    }

    fn residuals(&self, estimates: &[f64]) -> DVector<f64> {
        DVector::from_column_slice(&self.target) - self.design() * DVector::from_column_slice(estimates)
    }

    fn objective(&self, estimates: &[f64], share: f64) -> f64 {
        let residuals = self.residuals(estimates);
        residuals.iter().zip(&self.weights).map(|(r, weight)| weight * r * (share - f64::from(*r < 0.0))).sum()
    }

    /// The scale at these estimates, and the estimates after one step of reweighting.
    fn reweighted(&self, estimates: &[f64], loss: Loss) -> (f64, DVector<f64>) {
        let roots = DVector::from_column_slice(&self.weights).map(f64::sqrt);
        let sizes = self.residuals(estimates).component_mul(&roots).abs();
        let mut sorted = sizes.as_slice().to_vec();
        sorted.sort_by(f64::total_cmp);
        let scale = sorted[sorted.len() / 2].midpoint(sorted[(sorted.len() - 1) / 2]) / 0.6745;
        let root_of = |size: f64| match loss {
            Loss::Huber => (1.345 * scale / size).min(1.0).sqrt(),
            _ => 1.0 - (size / scale / 4.685).min(1.0).powi(2),
        };
        let (roots, mut design) = (sizes.map(root_of).component_mul(&roots), self.design());
        design.column_iter_mut().for_each(|mut column| column.component_mul_assign(&roots));
        let right = design.tr_mul(&DVector::from_column_slice(&self.target).component_mul(&roots));
        (scale, design.tr_mul(&design).lu().solve(&right).unwrap())
    }
}

fn specs() -> [Spec; 4] {
    let [median, upper] = [0.5, 0.83].map(|share| Spec::quantile(share).unwrap());
    [Spec::m_estimate(Loss::Huber), Spec::m_estimate(Loss::Bisquare), median, upper]
}

#[track_caller]
fn assert_near(fit: Fit<'_>, wanted: &[f64]) {
    for ((got, wanted), std_error) in fit.estimates().iter().zip(wanted).zip(fit.std_errors()) {
        assert!((got - wanted).abs() <= 1e-9 * wanted.abs().max(*std_error), "{fit:?} is not {wanted:e}");
    }
}

#[track_caller]
fn assert_optimal(problem: &Problem, fit: Fit<'_>, share: f64) {
    let design = problem.design();
    let residuals = problem.residuals(fit.estimates());
    let (held, free): (Vec<usize>, Vec<usize>) = (0..residuals.len()).partition(|&row| residuals[row].abs() < 1e-10);
    assert_eq!((fit.status(), held.len()), (Status::Ok, design.ncols()));
    // The rows that it passes through can balance the others' pull with scores from q - 1 to q.
    let score = |row: usize| problem.weights[row] * (share - f64::from(residuals[row] < 0.0));
    let pull =
        design.select_rows(&free).tr_mul(&DVector::from_iterator(free.len(), free.iter().map(|&row| score(row))));
    let balance = design.select_rows(&held).transpose().lu().solve(&-pull).unwrap();
    assert!(held.iter().zip(&balance).all(|(&row, own)| (share - 1.0..share).contains(&(own / problem.weights[row]))));
    assert_close(&[fit.objective().unwrap()], &[problem.objective(fit.estimates(), share)]);
}

on_every_device! {
    fn an_m_estimate_is_its_own_fixed_point(solver) {
        for (seed, loss) in (0..24).zip([Loss::Huber, Loss::Bisquare].into_iter().cycle()) {
            let random = &mut Random::new(seed);
            let problem = Problem::new(random, 20 + 7 * seed as usize, 1 + seed as usize % 3, false);
            let fits = problem.fit(solver, &Spec::m_estimate(loss));
            let fit = fits.get(0, 0);
            let (scale, next) = problem.reweighted(fit.estimates(), loss);
            assert_eq!(fit.status(), Status::Ok);
            assert_close(&[fit.scale().unwrap()], &[scale]);
            assert_near(fit, next.as_slice());
        }
    }

    fn a_quantile_fit_meets_its_optimality_condition(solver) {
        for seed in 0..24 {
            let random = &mut Random::new(seed);
            let (share, width) = (random.uniform(0.02, 0.98), 1 + seed as usize % 6);
            let problem = Problem::new(random, 20 + seed.pow(2) as usize, width, false);
            let fits = problem.fit(solver, &Spec::quantile(share).unwrap());
            assert_optimal(&problem, fits.get(0, 0), share);
        }
    }

    fn a_wild_value_or_a_timestamp_costs_no_digits(solver) {
        for spec in specs() {
            let mut problem = Problem::new(&mut Random::new(5), 61, 2, false);
            problem.terms[0] = (0..61).map(f64::from).collect();
            problem.target[7] = 1e4;
            let plain = problem.fit(solver, &spec);
            let [level, trend, slope] = plain.get(0, 0).estimates().try_into().unwrap();
            problem.terms[0].iter_mut().for_each(|time| *time += 1.7e9);
            assert_near(problem.fit(solver, &spec).get(0, 0), &[level - 1.7e9 * trend, trend, slope]);
            problem.target[7] = 1e30;
            assert_near(problem.fit(solver, &spec).get(0, 0), &[level - 1.7e9 * trend, trend, slope]);
        }
    }

    fn a_zero_scale_gives_the_estimates_without_errors(solver) {
        let x: Vec<f64> = (0..40).map(|row| 0.1 * f64::from(row)).collect();
        for (spec, line) in specs()[..3].iter().flat_map(|spec| [[0.3, 0.7], [0.0, 0.0], [5.0, 0.0]].map(|line| (spec, line))) {
            let mut target: Vec<f64> = x.iter().map(|x| line[0] + line[1] * x).collect();
            (target[5], target[19], target[31]) = (9.0, -4.0, 30.0);
            let fits = Problem { terms: vec![x.clone()], target, weights: vec![1.0; 40] }.fit(solver, spec);
            let fit = fits.get(0, 0);
            assert_close(fit.estimates(), &line);
            assert!(fit.status() == Status::NoErrors && fit.std_errors().iter().all(|own| own.is_nan()), "{fit:?}");
        }
    }
}

#[test]
fn tied_data_gets_the_best_vertex_and_says_if_others_are_as_good() {
    let mut counts = [0, 0];
    for seed in 0..120 {
        let random = &mut Random::new(seed);
        let (rows, share) = (8 + random.below(5), [0.5, 0.25, 0.7][seed as usize % 3]);
        let problem = Problem::new(random, rows, 2, true);
        let (fits, design) =
            (problem.fit(&Solver::new(Device::Cpu), &Spec::quantile(share).unwrap()), problem.design());
        let fit = fits.get(0, 0);
        let triples = (0..rows).flat_map(|a| (0..a).flat_map(move |b| (0..b).map(move |c| [a, b, c])));
        let vertex = |held: [usize; 3]| {
            let rows = Some(design.select_rows(&held)).filter(|rows| rows.determinant().abs() > 0.5)?;
            rows.lu().solve(&DVector::from_column_slice(&held.map(|row| problem.target[row])))
        };
        if fit.status() != Status::Collinear {
            let (least, mut is_unique) = (problem.objective(fit.estimates(), share), true);
            for other in triples.filter_map(vertex) {
                let excess = problem.objective(other.as_slice(), share) - least;
                assert!(excess > -1e-9, "seed {seed}");
                is_unique &= excess > 1e-9 || (other - DVector::from_column_slice(fit.estimates())).norm() < 1e-9;
            }
            assert_eq!(fit.status() != Status::NotUnique, is_unique, "seed {seed}");
            counts[usize::from(is_unique)] += 1;
        }
    }
    assert!(counts.iter().all(|&count| count > 20), "{counts:?}");
}

#[test]
fn thousands_of_tied_rows_take_few_steps() {
    let problem = Problem::new(&mut Random::new(1), 4_000, 4, true);
    let fits = problem.fit(&Solver::new(Device::Cpu), &Spec::quantile(0.6).unwrap());
    let fit = fits.get(0, 0);
    assert_close(fit.estimates(), &[2.0, 1.0, 1.0, 1.0, 1.0]);
    assert!(fit.route() == Route::Cpu && fit.iterations() < Some(200), "{fit:?}, {:?}", fit.iterations());
}

#[test]
fn of_several_medians_the_lowest_is_given_in_any_order() {
    for values in [[1.0, 2.0, 3.0, 4.0], [4.0, 3.0, 2.0, 1.0], [3.0, 1.0, 4.0, 2.0]] {
        let fits = fitted(&table([("y", numbers(values))]), "y ~ 1", json!({ "quantile": 0.5 }), Table::Coefficients);
        assert_close(&floats(&fits, "estimate"), &[2.0]);
        assert_eq!(texts(&fits, "status"), ["not_unique"]);
    }
}

#[test]
fn steps_that_crawl_still_arrive() {
    // Each of the plain steps changes the scale by 2 parts in 100,000.
    let terms = vec![
        vec![
            -0.48, -2.69, 0.38, -0.59, -0.69, -0.72, 0.29, -0.48, 0.45, -0.2, -0.09, -0.08, -1.14, 0.03, -0.55, -0.81,
            0.15, -1.82, 0.93, 0.72,
        ],
        vec![
            -0.34, 0.0, 0.7, 0.11, 0.14, 0.94, -1.8, -0.23, 0.0, -0.57, 1.97, 2.08, 0.92, -0.1, 2.6, 1.62, 0.77, 0.09,
            -0.6, 0.12,
        ],
    ];
    let target = vec![
        0.754,
        -0.342602824522,
        0.667849287842,
        0.856,
        0.835,
        1.066,
        0.547,
        0.787,
        1.135,
        0.769,
        2.320662661599,
        -0.168252258231,
        0.1428620121,
        0.979,
        1.615,
        0.843264328255,
        1.276,
        0.481,
        1.099,
        1.252,
    ];
    let problem = Problem { terms, target, weights: vec![1.0; 20] };
    let fits = problem.fit(&Solver::new(Device::Cpu), &Spec::m_estimate(Loss::Huber));
    assert_eq!(fits.get(0, 0).status(), Status::NoErrors);
    assert_close(fits.get(0, 0).estimates(), &[1.0, 0.3, 0.3]);
}

#[test]
fn a_long_quantile_fit_is_optimal_on_all_rows_though_it_starts_from_a_sample() {
    let problem = Problem::new(&mut Random::new(2), 12_001, 1, false);
    let fits = problem.fit(&Solver::new(Device::Cpu), &Spec::quantile(0.4).unwrap());
    assert_optimal(&problem, fits.get(0, 0), 0.4);
}

#[test]
fn a_long_quantile_fit_of_counts_has_each_arms_own_quantile() {
    let random = &mut Random::new(3);
    let (arm, target) = (random.codes(20_001, 2), random.codes(20_001, 4));
    let problem = Problem { weights: vec![1.0; arm.len()], terms: vec![arm], target };
    // The first lies well inside a value's ties. At the second, a sample cannot tell which value it is.
    for share in [0.61, 0.501] {
        let [first, second] = [0.0, 1.0].map(|arm| {
            let rows = problem.target.iter().zip(&problem.terms[0]).filter(|(_, own)| **own == arm);
            let mut counts = Vec::from_iter(rows.map(|(count, _)| *count));
            counts.sort_by(f64::total_cmp);
            counts[(share * counts.len() as f64) as usize]
        });
        let fits = problem.fit(&Solver::new(Device::Cpu), &Spec::quantile(share).unwrap());
        assert_close(fits.get(0, 0).estimates(), &[first, second - first]);
    }
}

#[test]
fn a_quantile_just_above_a_heap_of_zeros_is_found() {
    let target = Vec::from_iter((0..4_001).map(|row| if row % 5 < 3 { 0.0 } else { f64::from(row) }));
    let problem = Problem { weights: vec![1.0; target.len()], terms: Vec::new(), target };
    // It is the 2,481st value, and 2,401 are zero.
    assert_close(
        problem.fit(&Solver::new(Device::Cpu), &Spec::quantile(0.62).unwrap()).get(0, 0).estimates(),
        &[199.0],
    );
}

#[test]
fn of_two_rows_that_pull_equally_every_route_follows_the_same() {
    for seed in 0..20 {
        let terms = vec![(0..31).map(|row| f64::from(row < 2)).collect()];
        let mut problem = Problem { terms, target: Random::new(seed).normals(31), weights: vec![1.0; 31] };
        let bisquare = |problem: &Problem| problem.fit(&Solver::new(Device::Cpu), &Spec::m_estimate(Loss::Bisquare));
        let gap = 3.5 * bisquare(&problem).get(0, 0).scale().unwrap();

        (problem.target[0], problem.target[1]) = (gap, -gap);
        let first = bisquare(&problem);
        problem.target.swap(0, 1);
        assert_near(bisquare(&problem).get(0, 0), first.get(0, 0).estimates());
    }
}

fn sample(seed: u64, rows: usize) -> arrow_array::RecordBatch {
    let random = &mut Random::new(seed);
    let (x, z) = (random.gappy(rows, 0.03), random.normals(rows));
    let twice = numbers(x.iter().map(|x| 2.0 * x));
    let columns = [("g", random.codes(rows, 5)), ("w", random.weights(rows)), ("x", x), ("z", z)];
    let targets = ["y1", "y2"].map(|name| (name, random.gappy(rows, 0.05)));
    table(columns.into_iter().chain(targets).map(|(name, values)| (name, numbers(values))).chain([("twice", twice)]))
}

#[test]
fn tests_bands_and_saved_models_agree_with_the_coefficients() {
    let (data, origin) = (sample(0, 300), [("g", 0.0), ("x", 0.0), ("z", 0.0), ("twice", 0.0)]);
    let origin = table(origin.map(|(name, value)| (name, numbers([value]))));
    for kind in [json!({ "loss": "huber" }), json!({ "loss": "bisquare" }), json!({ "quantile": 0.3 })] {
        let given = with(kind, json!({ "by": ["g"], "weights": "w", "hypothesis": ["z"], "interval": "confidence" }));
        let model = manyfit::fit(&data, "y* ~ x + twice + z", &options(given.clone())).unwrap();
        let coefficients = model.table(Table::Coefficients).unwrap();
        let of_term = |name, term| Vec::from_iter(floats(&coefficients, name).into_iter().skip(term).step_by(4));
        assert_close(&floats(&model.table(Table::Tests).unwrap(), "std_error"), &of_term("std_error", 3));
        let mut bytes = Vec::new();
        model.save_to(&mut bytes).unwrap();
        let saved = Model::from_bytes(bytes).unwrap();
        assert_close(&floats(&saved.predict(&origin).unwrap(), "fitted_low"), &of_term("conf_low", 0)[..2]);
        assert_same_table(&saved.table(Table::Models).unwrap(), &model.table(Table::Models).unwrap());

        let on_reference = with(given.clone(), json!({ "device": "reference" }));
        for table in [Table::Covariance, Table::Rows] {
            assert_same_table(
                &fitted(&data, "y* ~ x + twice + z", on_reference.clone(), table),
                &model.table(table).unwrap(),
            );
        }
        let [offset, moved] =
            ["y1 ~ z + offset(x)", "I(y1 - x) ~ z"].map(|own| fitted(&data, own, given.clone(), Table::Tests));
        assert_close(&floats(&offset, "estimate"), &floats(&moved, "estimate"));
    }
}

#[test]
fn what_does_not_combine_is_refused() {
    let data = sample(0, 60);
    let others = [
        json!({ "se": "hc3" }),
        json!({ "se": "newey-west", "order": "z" }),
        json!({ "loss": null, "quantile": 0.5, "se": "hc1" }),
        json!({ "loss": null, "quantile": 0.5, "cluster": ["g"] }),
        json!({ "ridge": 1.0 }),
        json!({ "non_negative": true }),
        json!({ "permutations": 99 }),
        json!({ "family": "poisson" }),
        json!({ "moderate": true }),
        json!({ "diagnostics": true }),
        json!({ "loss": "huber", "quantile": 0.5 }),
        json!({ "loss": null, "quantile": 0.5, "interval": "prediction" }),
    ];
    for kind in [json!({ "loss": "huber" }), json!({ "quantile": 0.5 })] {
        let cases = others
            .iter()
            .map(|other| ("y1 ~ x", other.clone()))
            .chain([("y1 ~ 1 | x ~ z", json!({})), ("y1 ~ x | g", json!({ "loss": null, "quantile": 0.5 }))]);
        for (formula, other) in cases {
            let why = refusal(manyfit::fit(&data, formula, &options(with(kind.clone(), other))));
            assert!(why.contains("does not combine"), "{why}");
        }
    }
    let folder = folder(&[("a.csv", b"y\n1\n2\n3\n")]);
    for share in ["0", "1", "-0.5", "50", "nan"] {
        fails(&mut manyfit(folder.path(), &["fit", "a.csv", "y ~ 1", "--quantile", share]), 2, &["between 0 and 1"]);
    }
    assert!(refusal(Spec::quantile(1.0)).contains("between 0 and 1"));
}
