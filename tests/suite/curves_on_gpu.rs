//! A GPU's search leads to the CPU's minima. MANYFIT_SWEEP sets the number of fits of each curve.

use manyfit::{Batch, Curve, Device, Route, Solver, Spec, Status};

use crate::common::{GPU, Random, problems};

type Draw = fn(&mut Random, &[f64]) -> Vec<f64>;

const CURVES: [(&str, &[&str], Draw); 3] = [
    ("a * exp(-k * t) + c", &["a", "k", "c"], |random, times| {
        let [a, k, c] = [random.uniform(20.0, 200.0), random.uniform(-2.0, 1.0).exp(), random.uniform(-20.0, 20.0)];
        times.iter().map(|t| a * (-k * t).exp() + c).collect()
    }),
    ("c + a * exp(-((t - m) / w)^2)", &["c", "a", "m", "w"], |random, times| {
        let [a, m, w] = [random.uniform(20.0, 200.0), random.uniform(1.0, 9.0), random.uniform(0.3, 2.0)];
        times.iter().map(|t| 5.0 + a * (-((t - m) / w).powi(2)).exp()).collect()
    }),
    ("a * exp(-k * t) + b * exp(-r * t)", &["a", "k", "b", "r"], |random, times| {
        let [a, b] = [(); 2].map(|()| random.uniform(50.0, 200.0));
        let [k, r] = [random.uniform(0.1, 0.5), random.uniform(1.5, 5.0)];
        times.iter().map(|t| a * (-k * t).exp() + b * (-r * t).exp()).collect()
    }),
];

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_and_the_cpu_find_the_same_minima() {
    let (groups, times) = (problems(1000) as usize, Vec::from_iter((0..48).map(|row| f64::from(row) * 10.0 / 47.0)));
    for (arithmetic, parameters, draw) in CURVES {
        let mut random = Random::new(1);
        let mut targets = Vec::from_iter((0..groups).flat_map(|_| draw(&mut random, &times)));
        targets
            .iter_mut()
            .for_each(|target| *target += random.normal() + if random.chance(0.01) { f64::NAN } else { 0.0 });
        let (curve, times) = (Curve::new(arithmetic, parameters, &["t"]).unwrap(), times.repeat(groups));
        let batch = Batch::new(&times, &targets).unwrap().groups(vec![48; groups]).unwrap().curve(&curve).unwrap();
        let [gpu, cpu] =
            [&*GPU, &Solver::new(Device::Cpu)].map(|on| on.fit_with(&batch, &Spec::curve(None).unwrap()).unwrap());

        let ok = Vec::from_iter(
            gpu.iter().zip(cpu.iter()).filter(|(gpu, cpu)| [gpu.status(), cpu.status()].contains(&Status::Ok)),
        );
        let agree = |(gpu, cpu): &&(manyfit::Fit<'_>, manyfit::Fit<'_>)| {
            let mut all = gpu.estimates().iter().zip(cpu.estimates()).zip(cpu.std_errors());
            all.all(|((ours, theirs), error)| (ours - theirs).abs() <= 1e-9 * theirs.abs().max(*error))
        };
        let (agreeing, searched) =
            (ok.iter().filter(agree).count(), gpu.iter().filter(|fit| fit.route() == Route::Gpu).count());
        println!("{arithmetic}: {} of {groups} fits are ok, {agreeing} agree, and the GPU found {searched}", ok.len());
        assert!(1000 * agreeing >= 999 * ok.len() && 10 * searched >= 9 * groups, "{arithmetic}");
    }
}
