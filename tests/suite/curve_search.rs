//! The search for curves, the certificate behind `ok`, and the properties that any fit of a curve must have.

use manyfit::{Batch, Check, Curve, Device, Errors, Family, Fit, Fits, Glm, Route, Solver, Spec, Status, Table};
use serde_json::json;

use crate::common::{Random, assert_close, fit_on, fitted, floats, numbers, table, texts};

const NONE: f64 = f64::INFINITY;

/// A curve in x, with the range of each parameter, the powers of the units of x and y in it, and its value.
struct Shape {
    formula: &'static str,
    parameters: &'static [(&'static str, [f64; 2], [i32; 2])],
    value: fn(&[f64], f64) -> f64,
}

const AMPLITUDE: (&str, [f64; 2], [i32; 2]) = ("a", [1.0, 2.0], [0, 1]);
const FLOOR: (&str, [f64; 2], [i32; 2]) = ("c", [0.2, 1.0], [0, 1]);

const DECAY: Shape = Shape {
    formula: "a * exp(-k * x) + c",
    parameters: &[AMPLITUDE, ("k", [0.2, 2.0], [-1, 0]), FLOOR],
    value: |p, x| p[0] * (-p[1] * x).exp() + p[2],
};
const PEAK: Shape = Shape {
    formula: "a * exp(-((x - m) / w)^2) + c",
    parameters: &[AMPLITUDE, ("m", [1.0, 9.0], [1, 0]), ("w", [0.3, 2.0], [1, 0]), FLOOR],
    value: |p, x| p[0] * (-((x - p[1]) / p[2]).powi(2)).exp() + p[3],
};
const TWO_DECAYS: Shape = Shape {
    formula: "a * exp(-k * x) + b * exp(-l * x)",
    parameters: &[AMPLITUDE, ("k", [0.1, 0.4], [-1, 0]), ("b", [1.0, 2.0], [0, 1]), ("l", [1.5, 3.0], [-1, 0])],
    value: |p, x| p[0] * (-p[1] * x).exp() + p[2] * (-p[3] * x).exp(),
};
const LOGISTIC: Shape = Shape {
    formula: "c + (a - c) / (1 + exp((m - x) / w))",
    parameters: &[AMPLITUDE, ("m", [3.0, 7.0], [1, 0]), ("w", [0.3, 1.0], [1, 0]), ("c", [3.0, 4.0], [0, 1])],
    value: |p, x| p[3] + (p[0] - p[3]) / (1.0 + ((p[1] - x) / p[2]).exp()),
};
/// Its first x is zero.
const HILL: Shape = Shape {
    formula: "a * x^h / (m^h + x^h)",
    parameters: &[AMPLITUDE, ("m", [1.0, 5.0], [1, 0]), ("h", [0.7, 3.0], [0, 0])],
    value: |p, x| p[0] * x.powf(p[2]) / (p[1].powf(p[2]) + x.powf(p[2])),
};
const WAVE: Shape = Shape {
    formula: "a * sin(w * x + p)",
    parameters: &[AMPLITUDE, ("w", [1.0, 6.0], [-1, 0]), ("p", [-3.0, 3.0], [0, 0])],
    value: |p, x| p[0] * (p[1] * x + p[2]).sin(),
};
const SHAPES: [Shape; 6] = [DECAY, PEAK, TWO_DECAYS, LOGISTIC, HILL, WAVE];

#[derive(Clone, Default)]
struct Sample {
    x: Vec<f64>,
    y: Vec<f64>,
    lengths: Vec<usize>,
    truths: Vec<Vec<f64>>,
}

impl Shape {
    fn curve(&self) -> Curve {
        Curve::new(self.formula, &Vec::from_iter(self.parameters.iter().map(|own| own.0)), &["x"]).unwrap()
    }

    fn sample(&self, random: &mut Random, lengths: impl IntoIterator<Item = usize>, noise: f64) -> Sample {
        let mut sample = Sample { lengths: lengths.into_iter().collect(), ..Sample::default() };
        for &rows in &sample.lengths {
            let truth = Vec::from_iter(self.parameters.iter().map(|&(_, [low, high], _)| random.uniform(low, high)));
            for x in (0..rows).map(|row| 10.0 * row as f64 / rows as f64) {
                sample.x.push(x);
                sample.y.push((self.value)(&truth, x) + noise * random.normal());
            }
            sample.truths.push(truth);
        }
        sample
    }
}

impl Sample {
    fn batch(&self, curve: &Curve) -> Batch<'_> {
        Batch::new(&self.x, &self.y).unwrap().groups(self.lengths.clone()).unwrap().curve(curve).unwrap()
    }

    fn fit(&self, curve: &Curve) -> Fits {
        Solver::new(Device::Cpu).fit_with(&self.batch(curve), &Spec::curve(None).unwrap()).unwrap()
    }
}

/// To 9 digits each, of the estimate or of its error.
fn assert_same_fit(found: Fit<'_>, wanted: Fit<'_>, units: impl Fn(usize) -> f64) {
    assert_eq!(found.status(), wanted.status(), "{found:?} against {wanted:?}");
    for (at, (estimate, error)) in wanted.estimates().iter().zip(wanted.std_errors()).enumerate() {
        let [own, own_error] = [found.estimates()[at], found.std_errors()[at]].map(|value| value / units(at));
        let is_same =
            (own - estimate).abs() <= 2e-9 * estimate.abs().max(*error) && (own_error / error - 1.0).abs() <= 2e-9;
        assert!(is_same, "{found:?} against {wanted:?}");
    }
}

#[test]
fn the_search_finds_the_true_parameters_in_their_canonical_form() {
    for shape in SHAPES {
        let sample = shape.sample(&mut Random::new(1), [40; 200], 0.01);
        for (fit, truth) in sample.fit(&shape.curve()).iter().zip(&sample.truths) {
            let mut errors = fit.estimates().iter().zip(fit.std_errors()).zip(truth);
            let is_near = errors.all(|((estimate, error), truth)| (estimate - truth).abs() < 6.0 * error);
            assert!(fit.status() == Status::Ok && is_near, "{}: {fit:?} for {truth:?}", shape.formula);
        }
    }
}

#[test]
fn a_change_of_units_changes_no_fit() {
    for (seed, shape) in (0..).zip(SHAPES) {
        let sample = shape.sample(&mut Random::new(seed), [32; 20], 0.02);
        let plain = sample.fit(&shape.curve());
        for [of_x, of_y] in [[1e-9_f64, 3e7], [86_400.0, 1e-12], [7e12, 1e40]] {
            let [x, y] =
                [(&sample.x, of_x), (&sample.y, of_y)].map(|(own, unit)| own.iter().map(|v| v * unit).collect());
            for (found, wanted) in (Sample { x, y, ..sample.clone() }).fit(&shape.curve()).iter().zip(plain.iter()) {
                assert_same_fit(found, wanted, |at| {
                    of_x.powi(shape.parameters[at].2[0]) * of_y.powi(shape.parameters[at].2[1])
                });
            }
        }
    }
}

#[test]
fn a_timestamp_costs_a_peak_no_digits() {
    let sample = PEAK.sample(&mut Random::new(2), [40; 5], 0.02);
    let late = Sample { x: sample.x.iter().map(|x| x + 1.7e9).collect(), ..sample.clone() };
    for (found, wanted) in late.fit(&PEAK.curve()).iter().zip(sample.fit(&PEAK.curve()).iter()) {
        assert_close(found.std_errors(), wanted.std_errors());
        assert!((found.estimates()[1] - 1.7e9 - wanted.estimates()[1]).abs() < 3e-7);
    }
}

const KINDS: [Errors; 6] =
    [Errors::Classical, Errors::Hc0, Errors::Hc1, Errors::Hc3, Errors::NeweyWest(Some(2)), Errors::Clustered];

/// Gives a batch weights, and clusters if the errors need them.
fn dressed<'a>(batch: Batch<'a>, errors: Errors, weights: &'a [f64], clusters: &'a [u32]) -> Batch<'a> {
    let batch = batch.weights(weights).unwrap();
    if errors == Errors::Clustered { batch.clustered_by(&[clusters]).unwrap() } else { batch }
}

on_every_device! {
    fn a_curve_that_is_linear_equals_least_squares(solver) {
        let (mut random, lengths) = (Random::new(3), [9, 30, 700]);
        let (z, y, weights) = (random.gappy(739, 0.05), random.normals(739), random.weights(739));
        let clusters = Vec::from_iter((0..739).map(|row| row % 7));
        let curve = Curve::new("a + b * t + c * z", &["a", "b", "c"], &["t", "z"]).unwrap();
        for (errors, origin) in KINDS.into_iter().flat_map(|errors| [(errors, 0.0), (errors, 2e4), (errors, 1.7e9)]) {
            let t = Vec::from_iter((0..739).map(|row| origin + f64::from(row)));
            let batch = dressed(Batch::new([&t[..], &z], &y).unwrap().groups(lengths).unwrap(), errors, &weights, &clusters);
            let wanted = solver.fit_with(&batch, &Spec::least_squares(errors)).unwrap();
            let spec = Spec::curve(None).unwrap().with_errors(errors).unwrap();
            for (found, wanted) in solver.fit_with(&batch.curve(&curve).unwrap(), &spec).unwrap().iter().zip(wanted.iter()) {
                // A curve's columns are not centred, so a timestamp makes it ill-conditioned.
                assert_eq!(found.status(), if origin > 1e9 { Status::IllConditioned } else { wanted.status() });
                assert_close(found.estimates(), wanted.estimates());
                assert_close(found.std_errors(), wanted.std_errors());
                let figures = |fit: Fit<'_>| [fit.rss(), fit.sigma(), fit.r_squared(), fit.aic(), fit.bic(), fit.freedom()];
                assert_close(&figures(found), &figures(wanted));
            }
        }
    }

    fn an_exponential_mean_equals_poisson_regression(solver) {
        let mut random = Random::new(4);
        let (x, y, weights) = (random.normals(120), random.codes(120, 9), random.weights(120));
        let clusters = Vec::from_iter((0..120).map(|row| row % 7));
        let curve = Curve::new("exp(a + b * x)", &["a", "b"], &["x"]).unwrap();
        for errors in KINDS {
            let batch = dressed(Batch::new(&x, &y).unwrap().groups([30; 4]).unwrap(), errors, &weights, &clusters);
            let wanted = solver.fit_with(&batch, &Spec::glm(Glm::new(Family::Poisson), errors).unwrap()).unwrap();
            let spec = Spec::curve(Some(Family::Poisson)).unwrap().with_errors(errors).unwrap();
            for (found, wanted) in solver.fit_with(&batch.curve(&curve).unwrap(), &spec).unwrap().iter().zip(wanted.iter()) {
                assert_same_fit(found, wanted, |_| 1.0);
                let figures = |fit: Fit<'_>| [fit.deviance().unwrap(), fit.null_deviance().unwrap(), fit.aic(), fit.p_values()[1]];
                assert_close(&figures(found), &figures(wanted));
            }
        }
    }
}

#[test]
fn every_width_of_vector_agrees_with_the_reference() {
    let mut random = Random::new(5);
    for (index, shape) in SHAPES.iter().enumerate() {
        for (lanes, noise) in
            [(1, 0.3), (2, 1e-9), (4, 1e-4), (8, 0.03)].into_iter().filter(|own| manyfit::use_vectors_of(own.0))
        {
            let sample = shape.sample(&mut random, [3, 4, 9, 20, 33, 64, 600], noise);
            let (weights, errors) = (random.weights(sample.x.len()), KINDS[(index + lanes) % KINDS.len()]);
            let clusters = Vec::from_iter((0..sample.x.len() as u32).map(|row| row % 9));
            let batch = dressed(sample.batch(&shape.curve()), errors, &weights, &clusters);
            let fits = Solver::new(Device::Cpu)
                .fit_with(&batch, &Spec::curve(None).unwrap().with_errors(errors).unwrap())
                .unwrap();
            let check = Check::new(&batch, &fits).unwrap();
            assert!(
                check.passed(),
                "{} with {lanes} lanes: {check}, {:?}",
                shape.formula,
                fits.get(check.worst_at.0, 0)
            );
            assert!(noise < 1e-3 || fits.iter().any(|fit| fit.status() == Status::Ok && fit.route() == Route::Cpu));
        }
    }
}

#[test]
fn flat_and_runaway_fits_get_their_status_and_change_no_neighbour() {
    let mut sample = DECAY.sample(&mut Random::new(6), [20; 12], 0.02);
    let before = sample.fit(&DECAY.curve());
    let hopeless: [fn(f64) -> f64; 4] = [|_| 3.0, |_| 0.0, |x| 1.0 + x, |x| f64::from(x == 0.0)];
    for (group, value) in hopeless.into_iter().enumerate() {
        (60 * group..60 * group + 20).for_each(|row| sample.y[row] = value(sample.x[row]));
    }
    for (group, (found, wanted)) in sample.fit(&DECAY.curve()).iter().zip(before.iter()).enumerate() {
        if group % 3 == 0 {
            assert_eq!(found.status(), Status::NotIdentified);
            assert!(found.estimates().iter().all(|value| value.is_nan()) && found.rss() < 1e-4, "{}", found.rss());
        } else {
            assert_eq!((found.estimates(), found.std_errors()), (wanted.estimates(), wanted.std_errors()));
        }
    }
    let redundant = Curve::new("a * b * exp(-k * x)", &["a", "b", "k"], &["x"]).unwrap();
    assert!(sample.fit(&redundant).iter().all(|fit| fit.status() == Status::NotIdentified));
    let undefined = Curve::new("a * log(-1 - k^2 * x)", &["a", "k"], &["x"]).unwrap();
    assert!(sample.fit(&undefined).iter().all(|fit| fit.status() == Status::NotConverged));
}

#[test]
fn exact_data_is_a_perfect_fit() {
    for shape in SHAPES {
        let sample = shape.sample(&mut Random::new(7), [30; 10], 0.0);
        for (fit, truth) in sample.fit(&shape.curve()).iter().zip(&sample.truths) {
            assert_eq!((fit.status(), fit.std_errors()[0]), (Status::PerfectFit, 0.0), "{}", shape.formula);
            assert_close(fit.estimates(), truth);
        }
    }
}

#[test]
fn a_parameter_on_its_bound_is_held_there() {
    let sample = DECAY.sample(&mut Random::new(8), [25; 20], 0.02);
    let cases = [
        ([-NONE; 3], [NONE, NONE, 0.125], 2, "a * exp(-k * x) + 0.125", ["a", "k"]),
        ([-NONE, 2.5, -NONE], [NONE; 3], 1, "a * exp(-2.5 * x) + c", ["a", "c"]),
    ];
    for (lower, upper, held, formula, others) in cases {
        let wanted = sample.fit(&Curve::new(formula, &others, &["x"]).unwrap());
        for (found, wanted) in sample.fit(&DECAY.curve().within(&lower, &upper).unwrap()).iter().zip(wanted.iter()) {
            assert_eq!((found.status(), found.df_resid()), (Status::AtBound, Some(23)));
            let (mut estimates, mut errors) = (found.estimates().to_vec(), found.std_errors().to_vec());
            assert!([lower[held], upper[held]].contains(&estimates.remove(held)) && errors.remove(held).is_nan());
            assert_close(&[estimates, errors].concat(), &[wanted.estimates(), wanted.std_errors()].concat());
        }
    }
}

#[test]
fn starts_choose_among_symmetric_solutions_and_hopeless_ones_give_way_to_the_search() {
    let mut random = Random::new(9);
    type Expected = fn(&[f64]) -> [f64; 4];
    let cases: [(Shape, [f64; 4], Expected); 5] = [
        (TWO_DECAYS, [1.0, 2.0, 1.0, 0.2], |p| [p[2], p[3], p[0], p[1]]),
        (PEAK, [f64::NAN, f64::NAN, -1.0, f64::NAN], |p| [p[0], p[1], -p[2], p[3]]),
        (LOGISTIC, [3.0, 5.0, -1.0, 1.0], |p| [p[3], p[1], -p[2], p[0]]),
        (PEAK, [1.0, 1e6, 1e-3, 0.0], |p| [p[0], p[1], p[2], p[3]]),
        (TWO_DECAYS, [1.0, -1e4, 1.0, 1e4], |p| [p[0], p[1], p[2], p[3]]),
    ];
    for (shape, starts, changed) in cases {
        let sample = shape.sample(&mut random, [40; 10], 0.01);
        for (found, plain) in
            sample.fit(&shape.curve().starting_at(&starts).unwrap()).iter().zip(sample.fit(&shape.curve()).iter())
        {
            assert_close(found.estimates(), &changed(plain.estimates()));
        }
    }
}

#[test]
fn narrow_peaks_are_found_in_a_long_spectrum_and_come_in_rising_order() {
    let (mut random, names) = (Random::new(10), ["a", "m", "w", "b", "n", "v", "c", "o", "u"]);
    let formula = "a * exp(-((x - m) / w)^2) + b * exp(-((x - n) / v)^2) + c * exp(-((x - o) / u)^2)";
    let truth = [1.0, 130.0, 3.0, 3.0, 410.0, 2.0, 2.0, 720.0, 9.0];
    let x = Vec::from_iter((0..800).map(f64::from));
    let peaks = |x: &f64| truth.chunks(3).map(|p| p[0] * (-((x - p[1]) / p[2]).powi(2)).exp()).sum::<f64>();
    let y = x.iter().map(|x| peaks(x) + 0.05 * random.normal()).collect();
    let fits =
        Sample { x, y, lengths: vec![800], truths: Vec::new() }.fit(&Curve::new(formula, &names, &["x"]).unwrap());
    assert!(
        fits.estimates().iter().zip(truth).all(|(found, truth)| (found - truth).abs() < 0.4),
        "{:?}",
        fits.get(0, 0)
    );
}

#[test]
fn bands_cover_at_their_level() {
    const GROUPS: usize = 3000;
    let sample = DECAY.sample(&mut Random::new(11), [12; GROUPS], 0.01);
    // Each group's third row is held out.
    let seen = sample.y.iter().enumerate().map(|(row, &y)| if row % 12 == 2 { f64::NAN } else { y });
    let groups = numbers((0..12 * GROUPS).map(|row| (row / 12) as f64));
    let data = table([("g", groups), ("x", numbers(sample.x.clone())), ("y", numbers(seen))]);
    let means = Vec::from_iter(sample.x.iter().enumerate().map(|(row, &x)| (DECAY.value)(&sample.truths[row / 12], x)));
    for (interval, values) in [("confidence", &means), ("prediction", &sample.y)] {
        let json =
            json!({ "by": ["g"], "parameters": ["a", "k", "c"], "level": 0.8, "interval": interval, "device": "cpu" });
        let bands = fitted(&data, "y ~ a * exp(-k * x) + c", json, Table::Rows);
        let [low, high] = ["fitted_low", "fitted_high"].map(|name| floats(&bands, name));
        let covered =
            (2..12 * GROUPS).step_by(12).filter(|&row| low[row] <= values[row] && values[row] <= high[row]).count();
        // Three standard errors.
        assert!((covered as f64 / GROUPS as f64 - 0.8).abs() < 0.022, "{interval}: {covered}");
    }
}

on_every_device! {
    fn a_minimum_that_lies_exactly_on_a_bound_is_held_there(solver) {
        let mut random = Random::new(3);
        let data = table([
            ("g", numbers((0..120).map(|row| f64::from(row / 3)))),
            ("t", numbers(random.normals(120))),
            ("y", numbers([5.0; 120])),
        ]);
        for family in [json!(null), json!("poisson")] {
            let json = json!({"by": ["g"], "parameters": ["a", "k"], "upper": [["a", 5.0]], "family": family});
            let models = fit_on(solver, &data, "y ~ a * exp(k * t)", &json).table(Table::Models).unwrap();
            assert_eq!(texts(&models, "status"), ["at_bound"; 40]);
        }
    }
}
