//! The search for curves on a GPU: its shaders, injected faults, and the choice of `auto`.

use super::faults::{auto_with_margin, launches, solver};
use crate::{
    Batch, Curve, Device, Error, Fits, Result, Route, Solver, Spec,
    numeric::{device::gpu::tests::assert_translates, estimators::curve::CurveModel, spec::CurveLoss},
};

const GROUPS: usize = 600;

fn peak() -> Curve {
    Curve::new("a * exp(-((t - m) / w)^2)", &["a", "m", "w"], &["t"]).unwrap()
}

/// Each group has two peaks, of which the higher is the best fit.
fn fit(solver: &Solver) -> Result<Fits> {
    let times = Vec::from_iter((0..GROUPS * 40).map(|row| (row % 40) as f64));
    let bump = |distance: f64| (-distance * distance / 9.0).exp();
    let target =
        |(row, t): (usize, &f64)| 9.0 * bump(t - 8.0) + 5.0 * bump(t - 30.0) + 0.1 * ((row * row) as f64).sin();
    let targets = Vec::from_iter(times.iter().enumerate().map(target));
    solver.fit_with(&Batch::new(&times, &targets)?.groups([40; GROUPS])?.curve(&peak())?, &Spec::curve(None)?)
}

fn with_fault(device: Device, original: &str, faulty: &str) -> Result<Fits> {
    let (solver, gpu) = solver(device, true);
    gpu.inject_into(CurveModel::new(&peak(), CurveLoss::Squares).kernel(40).unwrap().sources(), original, faulty);
    fit(&solver)
}

/// The answers must be the CPU's, with so many of them from the GPU.
fn assert_right(fits: &Fits, from_gpu: usize) {
    let wanted = fit(&Solver::new(Device::Cpu)).unwrap();
    assert!(fits.estimates().iter().zip(wanted.estimates()).all(|(found, wanted)| (found / wanted - 1.0).abs() < 1e-9));
    assert_eq!(fits.iter().filter(|fit| fit.route() == Route::Gpu).count(), from_gpu);
}

#[test]
fn a_curves_shaders_translate_for_every_backend() {
    let all =
        "a * pnorm(k * t) + plogis(t - m)^k + tan(k * t) + atan(m * t) * tanh(m) + log1p(abs(k * t)) + pmax(t, m)^0.7";
    let curves = [Curve::new(all, &["a", "k", "m"], &["t"]), Curve::new("sqrt(k)", &["k"], &[])];
    for (curve, loss) in curves.into_iter().zip([CurveLoss::Poisson, CurveLoss::Squares]) {
        let kernel = CurveModel::new(&curve.unwrap(), loss).kernel(40).unwrap();
        kernel.sources().for_each(|source| assert_translates(&source, true));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_stale_or_wrong_proposal_is_a_fault() {
    let faults = [
        ("Point(job.nonce,", "Point(select(job.nonce, 0u, fit == 77u),", "nonce"),
        (
            "(*point).parameters = undamped.end;",
            "(*point).parameters = undamped.end; (*point).parameters[1] += 9.0;",
            "loss",
        ),
    ];
    for (original, faulty, cause) in faults {
        let outcome = with_fault(Device::Gpu, original, faulty);
        assert!(matches!(&outcome, Err(Error::Gpu(message)) if message.contains(cause)), "{outcome:?}");
        let fits = with_fault(Device::Auto, original, faulty).unwrap();
        assert!(fits.warning().is_some_and(|warning| warning.contains(cause)));
        assert_right(&fits, 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_search_that_ends_at_the_lower_peak_is_not_used() {
    let faulty = "return select(NO_LOSS, loss, is_finite(loss) && parameters[1] > 26.0 && abs(parameters[2]) < 5.0);";
    assert_right(&with_fault(Device::Gpu, "return select(NO_LOSS, loss, is_finite(loss));", faulty).unwrap(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_descent_resumes_in_the_next_dispatch() {
    let (solver, gpu) = solver(Device::Gpu, true);
    let kernel = CurveModel::new(&peak(), CurveLoss::Squares).kernel(4096).unwrap();
    // So many rows leave a dispatch only a few passes, and must not reach a driver's limit on loops.
    let times = Vec::from_iter((0..kernel.max_rows).map(|row| 40.0 * row as f64 / kernel.max_rows as f64));
    let targets = Vec::from_iter(times.iter().map(|t| 1.0 / (1.0 + (t - 9.0).powi(2))));
    let batch = Batch::new(&times, &targets).unwrap().curve(&peak()).unwrap();
    let fits = solver.fit_with(&batch, &Spec::curve(None).unwrap()).unwrap();
    assert!(fits.get(0, 0).route() == Route::Gpu && gpu.launches() == 1, "{:?}", fits.get(0, 0));
}

#[test]
#[ignore = "needs a GPU"]
fn auto_gives_a_search_to_the_faster_device() {
    for (margin, from_gpu) in [(f64::INFINITY, GROUPS), (0.0, 0)] {
        let auto = auto_with_margin(margin);
        assert_right(&fit(&auto).unwrap(), from_gpu);
        assert!(launches(&auto) > 0);
    }
}
