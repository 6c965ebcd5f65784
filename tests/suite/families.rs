//! Families on slices: each route against the reference, and against what is known in closed form.
//! `python/tests/test_families.py` holds the reference itself to extra precision.

use std::collections::BTreeMap;

use manyfit::{Batch, Check, Device, Errors, Family, Fit, Fits, Glm, Link, Penalty, Route, Solver, Spec, Status};

use crate::{
    accuracy::at_each_width,
    common::{Random, assert_close, slices},
};

const MODELS: [(Family, Link); 8] = [
    (Family::Binomial, Link::Logit),
    (Family::Binomial, Link::Probit),
    (Family::Binomial, Link::Cloglog),
    (Family::Quasibinomial, Link::Logit),
    (Family::Poisson, Link::Log),
    (Family::Quasipoisson, Link::Log),
    (Family::NegativeBinomial, Link::Log),
    (Family::Gamma, Link::Log),
];

fn plain(family: Family) -> Spec {
    Spec::glm(Glm::new(family), Errors::Classical).unwrap()
}

fn count(random: &mut Random, mean: f64) -> f64 {
    if mean > 50.0 {
        return (mean + mean.sqrt() * random.normal()).round().max(0.0);
    }
    let mut left = mean;
    let arrivals = std::iter::repeat_with(|| -random.uniform(1e-300, 1.0).ln());
    arrivals
        .take_while(|wait| {
            left -= wait;
            left > 0.0
        })
        .count() as f64
}

/// Some groups of one model.
struct Problem {
    spec: Spec,
    lengths: Vec<usize>,
    terms: Vec<Vec<f64>>,
    target: Vec<f64>,
    weights: Option<Vec<f64>>,
    offset: Option<Vec<f64>>,
    trials: Option<Vec<f64>>,
    clusters: Option<Vec<u32>>,
    intercept: bool,
}

impl Problem {
    /// A `hard` one has shifted, scaled, skewed and nearly dependent terms, rare events and steep slopes.
    fn new(seed: u64, hard: bool) -> Self {
        let random = &mut Random::new(seed);
        let (family, link) = MODELS[seed as usize % MODELS.len()];
        let longest = if hard { [8, 30, 120, 600][random.below(4)] } else { [100, 600][random.below(2)] };
        let lengths: Vec<usize> = (0..6).map(|_| longest - random.below(longest / 2)).collect();
        let (rows, width) = (lengths.iter().sum(), if random.chance(0.1) { 17 } else { random.below(6) });
        let (level, steep) =
            if hard { (random.uniform(-5.0, 3.0), 10_f64.powf(random.uniform(-1.0, 1.5))) } else { (0.0, 0.5) };
        let is_binomial = link != Link::Log;
        let (mut eta, mut terms) = (vec![level; rows], Vec::<Vec<f64>>::new());
        for index in 0..width {
            let mut values: Vec<f64> = match random.below(if hard { 5 } else { 2 }) {
                1 => (0..rows).map(|_| f64::from(random.chance(if hard { 0.15 } else { 0.5 }))).collect(),
                2 => random.weights(rows),
                3 => random.codes(rows, 4),
                _ => random.normals(rows),
            };
            let slope = random.normal() * if is_binomial { steep } else { steep.min(1.0) } / (width as f64).sqrt();
            eta.iter_mut().zip(&values).for_each(|(eta, value)| *eta += slope * value.min(6.0));
            if hard && index > 0 && random.chance(0.15) {
                let share = if random.chance(0.2) { 0.0 } else { 10_f64.powf(random.uniform(-7.0, -1.0)) };
                values.iter_mut().zip(&terms[index - 1]).for_each(|(value, earlier)| *value = share * *value + earlier);
            } else if hard && random.chance(0.4) {
                let (shift, power) =
                    (10_f64.powf(random.uniform(0.0, 9.0)).round(), [0.0, 0.0, 20.0, 150.0][random.below(4)]);
                let scale = 2_f64.powi((3.3 * power * random.uniform(-1.0, 1.0)) as i32);
                values.iter_mut().for_each(|value| *value = (*value + shift) * scale);
            }
            terms.push(values);
        }
        let offset = random.chance(0.3).then(|| random.normals(rows));
        eta.iter_mut().zip(offset.iter().flatten()).for_each(|(eta, offset)| *eta += offset);
        let trials = (is_binomial && random.chance(0.4)).then(|| random.codes(rows, 12));
        let size = if hard && random.chance(0.3) { 10_f64.powf(random.uniform(0.0, 9.0)) } else { 3.0 };
        let spread = if family == Family::Poisson { 0.0 } else { [0.0, 0.1, 0.5, 1.5][random.below(4)] };
        let mut draw = |(row, eta): (usize, &f64)| match trials.as_ref().map_or(1.0, |trials| trials[row]) {
            _ if random.chance(0.02) => f64::NAN,
            trials if is_binomial => {
                (0..trials as usize).filter(|_| random.chance(1.0 / (1.0 + (-eta).exp()))).count() as f64 / trials
            }
            _ if family == Family::Gamma => size * (eta + (spread + 0.01) * random.normal()).exp(),
            _ => {
                let mean = size * (eta + spread * random.normal()).exp();
                count(random, mean)
            }
        };
        let target = eta.iter().enumerate().map(&mut draw).collect();

        let (mut glm, mut errors) = (Glm::new(family).link(link), Errors::Classical);
        let alpha = 10_f64.powf(random.uniform(-3.0, 0.0));
        match random.below(8) {
            0 => errors = [Errors::Hc0, Errors::Hc1, Errors::Hc2, Errors::Hc3][random.below(4)],
            1 => errors = [Errors::Clustered, Errors::NeweyWest(None)][random.below(2)],
            2 => {
                let penalties =
                    [Penalty::ridge(10.0 * alpha), Penalty::elastic_net(alpha, 0.5), Penalty::none().non_negative()];
                let penalty = penalties[random.below(3)];
                glm = glm.penalised(if random.chance(0.5) { penalty.standardized() } else { penalty });
            }
            3 | 4 if (family, link) == MODELS[0] => glm = glm.firth(),
            _ => {}
        }
        Self {
            spec: Spec::glm(glm, errors).unwrap(),
            weights: random.chance(0.3).then(|| random.weights(rows)),
            clusters: (errors == Errors::Clustered).then(|| (0..rows).map(|_| random.below(9) as u32).collect()),
            intercept: width == 0 || random.chance(0.85),
            lengths,
            terms,
            target,
            offset,
            trials,
        }
    }

    fn batch(&self) -> Batch<'_> {
        let mut batch = Batch::new(slices(&self.terms), &self.target).unwrap().groups(self.lengths.clone()).unwrap();
        for (column, add) in
            [&self.weights, &self.offset, &self.trials].into_iter().zip([Batch::weights, Batch::offset, Batch::trials])
        {
            if let Some(column) = column {
                batch = add(batch, column).unwrap();
            }
        }
        if let Some(clusters) = &self.clusters {
            batch = batch.clustered_by(&[clusters]).unwrap();
        }
        if self.intercept { batch } else { batch.without_intercept() }
    }
}

fn figures(fit: Fit<'_>) -> [f64; 5] {
    [fit.deviance(), fit.null_deviance(), fit.dispersion(), Some(fit.log_likelihood()), fit.theta()]
        .map(|figure| figure.unwrap_or(f64::NAN))
}

/// Compares each problem's fits with the reference's, and counts them by status and route.
fn sweep(solver: &Solver, hard: bool, problems: u64) -> BTreeMap<(Status, &'static str), usize> {
    let problems = crate::common::problems(problems);
    let (mut counts, mut worst, mut faults) = (BTreeMap::new(), 0.0_f64, Vec::new());
    for seed in 0..problems {
        let problem = Problem::new(seed, hard);
        let batch = problem.batch();
        let [fits, reference] =
            [solver, &Device::Reference.into()].map(|own| own.fit_with(&batch, &problem.spec).unwrap());
        let check = Check::new(&batch, &fits).unwrap();
        worst = worst.max(check.worst);
        for (group, (ours, theirs)) in fits.iter().zip(reference.iter()).enumerate() {
            *counts.entry((ours.status(), ours.route().name())).or_default() += 1;
            let is_near =
                |(a, b): (f64, f64)| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 1e-9 * b.abs().max(0.01);
            let is_judged = ours.status() == Status::Ok && theirs.status() == Status::Ok;
            let differs = is_judged && !figures(ours).into_iter().zip(figures(theirs)).all(is_near);
            if differs || (!check.passed() && check.worst_at.0 == group) || ours.status() == Status::NotConverged {
                let (spec, own, other) = (problem.spec, figures(ours), figures(theirs));
                faults.push(format!(
                    "seed {seed}, group {group}, {spec:?}: {check}\n {ours:?} {own:?}\n {theirs:?} {other:?}"
                ));
            }
        }
    }
    println!("worst {worst:.1e}: {counts:?}");
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults[..faults.len().min(12)].join("\n"));
    counts
}

#[test]
fn ordinary_fits_need_no_reference() {
    at_each_width(|| {
        let counts = sweep(&Device::Cpu.into(), false, 48);
        assert!(counts[&(Status::Ok, "cpu")] * 100 >= 97 * counts.values().sum::<usize>());
    });
}

#[test]
fn hard_fits_have_nine_digits_or_a_status() {
    at_each_width(|| {
        let counts = sweep(&Device::Cpu.into(), true, 160);
        assert!(counts[&(Status::Separated, "reference")] > 20 && counts[&(Status::Ok, "cpu")] > 200);
    });
}

/// Fits on the CPU, which must give the reference's answers without its help.
#[track_caller]
fn unaided(batch: &Batch<'_>, glm: Glm) -> Fits {
    let fits = Solver::new(Device::Cpu).fit_with(batch, &Spec::glm(glm, Errors::Classical).unwrap()).unwrap();
    fits.iter().for_each(|fit| assert_eq!((fit.status(), fit.route()), (Status::Ok, Route::Cpu), "{glm:?}"));
    let check = Check::new(batch, &fits).unwrap();
    assert!(check.passed(), "{glm:?}: {check}");
    fits
}

#[test]
fn a_penalised_slope_near_zero_needs_no_reference() {
    let random = &mut Random::new(1);
    // Each row comes twice, and the last term tells the two apart. Only a nudge keeps its slope from zero.
    let twice = |values: Vec<f64>| Vec::from_iter(values.into_iter().flat_map(|value| [value; 2]));
    let mut terms = Vec::from_iter((0..4).map(|_| twice(random.normals(60))));
    terms.push((0..120).map(|row| [1.0, -1.0][row % 2] + if row == 0 { 1e-3 } else { 0.0 }).collect());
    let (mut target, weights) =
        (twice(random.codes(60, 2)), twice(Vec::from_iter((0..60).map(|_| random.uniform(0.5, 2.0)))));
    target[10..12].fill(f64::NAN);
    let offset = twice(Vec::from_iter((0..60).map(|_| 0.2 * random.normal())));
    let batch = Batch::new(slices(&terms), &target).unwrap().weights(&weights).unwrap().offset(&offset).unwrap();
    for (family, link) in [MODELS[0], MODELS[1], MODELS[4]] {
        for penalty in [Penalty::ridge(1.0), Penalty::elastic_net(0.01, 1e-5).standardized()] {
            let fits = unaided(&batch, Glm::new(family).link(link).penalised(penalty));
            assert!((1e-7..1e-4).contains(&fits.get(0, 0).estimates()[5].abs()), "{:?}", fits.get(0, 0));
        }
    }
}

#[test]
fn firths_logit_takes_few_steps_without_any_event() {
    let random = &mut Random::new(1);
    let (terms, target) = (Vec::from_iter((0..3).map(|_| random.normals(480))), [0.0; 480]);
    let batch = Batch::new(slices(&terms), &target).unwrap().groups([60; 8]).unwrap();
    let fits = unaided(&batch, Glm::new(Family::Binomial).firth());
    assert!(fits.iter().all(|fit| fit.iterations() < Some(60)));
}

fn one(solver: &Solver, terms: &[&[f64]], target: &[f64], spec: &Spec) -> Fits {
    solver.fit_with(&Batch::new(terms.to_vec(), target).unwrap(), spec).unwrap()
}

on_every_device! {
    fn a_table_of_two_by_two_has_its_closed_form(solver) {
        let (arm, shares, trials) = ([0.0, 1.0], [0.25, 0.9], [12.0, 10.0]);
        let batch = Batch::new(&arm, &shares).unwrap().trials(&trials).unwrap();
        let fits = solver.fit_with(&batch, &plain(Family::Binomial)).unwrap();
        let fit = fits.get(0, 0);
        assert_eq!((fit.status(), fit.df_resid()), (Status::Ok, Some(0)));
        assert_close(fit.estimates(), &[-3_f64.ln(), 27_f64.ln()]);
        assert_close(fit.std_errors(), &[2.0 / 3.0, (14.0_f64 / 9.0).sqrt()]);
        let chance = 220.0 * 0.25_f64.powi(3) * 0.75_f64.powi(9) * 10.0 * 0.9_f64.powi(9) * 0.1;
        assert_close(&[fit.deviance().unwrap(), fit.log_likelihood(), fit.aic()], &[0.0, chance.ln(), 4.0 - 2.0 * chance.ln()]);
        assert_eq!(solver.fit_with(&batch, &plain(Family::Quasibinomial)).unwrap().get(0, 0).status(), Status::Saturated);

        // Firth's estimate adds a half to each cell, and so exists where one is empty.
        let batch = batch.targets(&[0.25, 1.0]).unwrap();
        let firth = Spec::glm(Glm::new(Family::Binomial).firth(), Errors::Classical).unwrap();
        assert_eq!(solver.fit_with(&batch, &plain(Family::Binomial)).unwrap().get(0, 0).status(), Status::Separated);
        let level = (3.5_f64 / 9.5).ln();
        assert_close(solver.fit_with(&batch, &firth).unwrap().get(0, 0).estimates(), &[level, 21_f64.ln() - level]);
    }

    fn one_last_bit_decides_separation(solver) {
        let (target, logit) = ([0.0, 0.0, 0.0, 1.0, 1.0, 1.0], plain(Family::Binomial));
        for shift in [0.0, 1.7e9] {
            let tie = shift + 3.0_f64;
            let status = |own: f64| {
                let x = [shift + 1.0, shift + 2.0, own, tie, shift + 4.0, shift + 5.0];
                one(solver, &[&x], &target, &logit).get(0, 0).status()
            };
            assert_eq!([status(tie.next_down()), status(tie)], [Status::Separated; 2]);
            assert!(status(tie.next_up()).has_estimates());
        }
        // Neither term does it alone, and the zeros lie under the level that has no column.
        let (a, b) = ([0.0, 0.0, 1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 0.0, 0.0, 1.0, 1.0]);
        for family in [Family::Poisson, Family::Quasipoisson, Family::NegativeBinomial] {
            let status = |first: f64| one(solver, &[&a, &b], &[first, 0.0, 3.0, 0.0, 2.0, 7.0], &plain(family)).get(0, 0).status();
            assert_eq!([status(0.0), status(1e-9)], [Status::Separated, Status::Ok]);
        }
    }

    fn bounds_and_penalties_can_end_separation(solver) {
        let (x, target) = ([1.0, 2.0, 3.0, 4.0], [1.0, 1.0, 0.0, 0.0]);
        let fit = |penalty, target: &[f64]| {
            one(solver, &[&x], target, &Spec::glm(Glm::new(Family::Binomial).penalised(penalty), Errors::Classical).unwrap())
        };
        assert_close(fit(Penalty::none().non_negative(), &target).get(0, 0).estimates(), &[0.0, 0.0]);
        assert_eq!(fit(Penalty::none().non_negative(), &[0.0, 0.0, 1.0, 1.0]).get(0, 0).status(), Status::Separated);
        assert_eq!(fit(Penalty::ridge(1.0), &[1.0; 4]).get(0, 0).status(), Status::Separated);
        // A penalty that is all but nothing leaves a slope that is large, however little the rows tell of it.
        let faint = Spec::glm(Glm::new(Family::Binomial).penalised(Penalty::ridge(1e-60)), Errors::Classical).unwrap();
        let fits = one(solver, &[&[0.0, 0.0, 0.0, 1.0]], &[0.0, 1.0, 0.0, 1.0], &faint);
        assert!(fits.get(0, 0).estimates()[1] > 100.0 || fits.get(0, 0).status() == Status::NotConverged);
        // At the optimum the score is the penalty's slope.
        for (penalty, pull) in [(Penalty::ridge(0.5), None), (Penalty::lasso(0.01), Some(-0.04))] {
            let fits = fit(penalty, &target);
            let &[level, slope] = fits.get(0, 0).estimates() else { panic!() };
            let score: f64 = x.iter().zip(target).map(|(x, y)| x * (y - 1.0 / (1.0 + (-level - slope * x).exp()))).sum();
            assert_close(&[score, level], &[pull.unwrap_or(0.5 * slope), -2.5 * slope]);
        }
    }

    fn a_bad_group_has_its_status_and_spoils_no_other(solver) {
        let x = [0.0, 1.0, 2.0, 3.0].repeat(5);
        let target = [[0.0, 1.0, 0.5, 1.0], [0.5, 2.0, 0.5, 0.5], [0.5, -1.0, 0.5, 0.5], [0.0; 4], [f64::NAN; 4]].concat();
        let batch = Batch::new(&x, &target).unwrap().groups([4; 5]).unwrap();
        let [ok, invalid, separated] = [Status::Ok, Status::InvalidTarget, Status::Separated];
        for (family, wanted) in [
            (Family::Binomial, [ok, invalid, invalid, separated]),
            (Family::Poisson, [ok, ok, invalid, separated]),
            (Family::Gamma, [invalid, ok, invalid, invalid]),
        ] {
            let fits = solver.fit_with(&batch, &plain(family)).unwrap();
            assert_eq!(Vec::from_iter(fits.iter().map(|fit| fit.status())), [&wanted[..], &[Status::TooFewRows]].concat());
            assert!(fits.iter().all(|fit| fit.estimates()[1].is_nan() != (fit.status() == ok)));
        }
        let exact = [1.0, 2.0, 4.0, 8.0];
        assert_eq!(one(solver, &[&x[..4]], &exact, &plain(Family::Gamma)).get(0, 0).status(), Status::PerfectFit);
        assert_eq!(one(solver, &[&x[..4]], &exact, &plain(Family::Poisson)).get(0, 0).status(), ok);
        assert_eq!(one(solver, &[&x[..4]], &exact, &plain(Family::NegativeBinomial)).get(0, 0).theta( ), Some(f64::INFINITY));
    }

    fn no_finite_input_overflows_or_hangs(solver) {
        let random = &mut Random::new(3);
        for round in 0..240 {
            let (family, link) = MODELS[round % MODELS.len()];
            let wild = |random: &mut Random| -> Vec<f64> {
                let (all, some) = (random.chance(0.3), [0.0, 0.1, 1.0][random.below(3)]);
                let scale = if all { 10_f64.powf(random.uniform(-310.0, 307.0)) } else { 1.0 };
                let mut value = || if random.chance(some) { 10_f64.powf(random.uniform(-320.0, 308.0)) } else { scale * random.uniform(0.1, 1.0) };
                (0..12).map(|_| value()).collect()
            };
            let [x, mut target, weights, offset] = [(); 4].map(|()| wild(random));
            if link != Link::Log {
                target.iter_mut().for_each(|target| *target = f64::from(random.chance(0.5)));
            }
            let mut batch = Batch::new(&x, &target).unwrap();
            batch = match round / 8 % 4 { 0 => batch.weights(&weights).unwrap(), 1 => batch.offset(&offset).unwrap(), _ => batch };
            let fits = solver.fit_with(&batch, &Spec::glm(Glm::new(family).link(link), Errors::Classical).unwrap()).unwrap();
            let fit = fits.get(0, 0);
            let is_finite = fit.estimates().iter().chain(fit.std_errors()).all(|figure| figure.is_finite());
            assert!(is_finite || !fit.status().is_regular(), "round {round}: {fit:?}");
        }
    }

    fn a_long_group_is_the_same_as_its_distinct_rows_with_weights(solver) {
        let problem = Problem::new(4, false);
        let (rows, copies) = (problem.lengths[0], 300_000 / problem.lengths[0]);
        let (x, counts) = (Random::new(1).normals(rows), &problem.target[..rows]);
        let shifted: Vec<f64> = x.iter().enumerate().map(|(row, x)| x + 1e-4 * (row % 3) as f64).collect();
        let long = [&x, &shifted, counts].map(|column| column.repeat(copies));
        let weights = vec![copies as f64; rows];
        for family in [Family::Poisson, Family::NegativeBinomial] {
            let fits = one(solver, &[&long[0], &long[1]], &long[2], &plain(family));
            let short = Batch::new([&x, &shifted], counts).unwrap().weights(&weights).unwrap();
            let wanted = Solver::new(Device::Reference).fit_with(&short, &plain(family)).unwrap();
            let (fit, wanted) = (fits.get(0, 0), wanted.get(0, 0));
            assert_close(fit.std_errors(), wanted.std_errors());
            assert_close(fit.estimates(), wanted.estimates());
            assert_close(&figures(fit), &figures(wanted));
        }
    }
}

#[test]
fn a_fit_has_the_same_bits_whatever_its_neighbours_are() {
    let solver = Solver::new(Device::Cpu);
    for seed in 0..64 {
        let mut problem = Problem::new(seed, true);
        let together = solver.fit_with(&problem.batch(), &problem.spec).unwrap();
        problem.target[problem.lengths[0]..].fill(f64::NAN);
        let alone = solver.fit_with(&problem.batch(), &problem.spec).unwrap();
        let bits = |fits: &Fits| format!("{:?} {:?}", fits.get(0, 0), figures(fits.get(0, 0)));
        assert_eq!(bits(&together), bits(&alone), "seed {seed}");
    }
}

#[test]
fn a_start_saves_steps_and_changes_no_answer() {
    let random = &mut Random::new(5);
    let x = random.normals(400);
    let target: Vec<f64> = x.iter().map(|x| f64::from(random.chance(1.0 / (1.0 + (1.0 - 2.0 * x).exp())))).collect();
    let (batch, solver, logit) = (Batch::new(&x, &target).unwrap(), Solver::new(Device::Cpu), plain(Family::Binomial));
    let cold = solver.fit_with(&batch, &logit).unwrap();
    for (start, is_good) in [(cold.estimates(), true), (&[1e300, -40.0], false), (&[f64::NAN, 30.0], false)] {
        let fits = solver.fit_with(&batch.clone().starting_at(start), &logit).unwrap();
        assert_close(fits.estimates(), cold.estimates());
        assert_eq!(fits.get(0, 0).route(), Route::Cpu);
        assert!(!is_good || fits.get(0, 0).iterations() == Some(1));
    }
}

#[test]
fn what_makes_no_sense_is_refused() {
    let refusal = |glm: Glm, errors| Spec::glm(glm, errors).unwrap_err().to_string();
    assert!(refusal(Glm::new(Family::Poisson).link(Link::Probit), Errors::Classical).contains("only the link log"));
    assert!(
        refusal(Glm::new(Family::Binomial).link(Link::Log), Errors::Classical).contains("logit, probit and cloglog")
    );
    assert!(refusal(Glm::new(Family::Quasibinomial).firth(), Errors::Classical).contains("Firth"));
    assert!(refusal(Glm::new(Family::Gamma).penalised(Penalty::ridge(1.0)), Errors::Hc0).contains("no errors"));
    let (column, solver) = ([1.0, 2.0, 4.0], Solver::new(Device::Cpu));
    let batch = || Batch::new(&column, &column).unwrap();
    assert!(solver.fit(&batch().offset(&column).unwrap()).is_err());
    assert!(solver.fit_with(&batch().trials(&column).unwrap(), &plain(Family::Poisson)).is_err());
    assert!(solver.fit_with(&batch().starting_at(&column), &plain(Family::Poisson)).is_err());
}

/// With huge counts a standard error is so small that an estimate near zero needs far more than 9 digits of the rest.
#[test]
fn huge_counts_with_many_dummies_need_no_reference() {
    use serde_json::json;

    use crate::common::{fitted, floats, numbers, table, texts};

    let (random, levels) = (&mut Random::new(5), 30);
    let effects = Vec::from_iter((0..levels).map(|level| f64::from(level % 2) * 2.0 * random.normal()));
    let (x, level) = (random.normals(40 * effects.len()), |row: usize| row % effects.len());
    let means = Vec::from_iter(x.iter().enumerate().map(|(row, x)| (17.0 + effects[level(row)] + 0.5 * x).exp()));
    let data = table([
        ("exact", numbers(means.iter().map(|&mean| count(random, mean)))),
        ("overdispersed", numbers(means.iter().map(|mean| (mean * (0.05 * random.normal()).exp()).round()))),
        ("level", numbers((0..x.len()).map(|row| level(row) as f64))),
        ("x", numbers(x.iter().copied())),
    ]);
    for (target, se) in [("exact", None), ("overdispersed", None), ("overdispersed", Some("hc1"))] {
        let fit = |device: &str, wanted| {
            let mut json = json!({ "family": "poisson", "device": device });
            se.inspect(|&se| json["se"] = se.into());
            fitted(&data, &format!("{target} ~ x + factor(level)"), json, wanted)
        };
        let models = fit("cpu", manyfit::Table::Models);
        assert_eq!([texts(&models, "status"), texts(&models, "route")], [["ok"], ["cpu"]], "{target} {se:?}");
        let [got, wanted] = ["cpu", "reference"].map(|device| fit(device, manyfit::Table::Coefficients));
        let errors = floats(&wanted, "std_error");
        for column in ["estimate", "std_error"] {
            for ((got, wanted), error) in floats(&got, column).into_iter().zip(floats(&wanted, column)).zip(&errors) {
                assert!(
                    (got - wanted).abs() <= 1e-9 * wanted.abs().max(*error),
                    "{target} {column}: {got} is not {wanted}"
                );
            }
        }
    }
}
