//! Cancelling inside one long fit, for each kind of model.

use std::time::{Duration, Instant};

use manyfit::{Batch, Device, Error, Errors, Family, Glm, Loss, Penalty, Progress, Solver, Spec};

use crate::common::{Random, slices};

/// The pause lets each fit get past its first sums. One that then went on, or factorised the sums that were cut short
/// once for each term, would take minutes, so the limit needs no quiet machine.
#[test]
fn cancelling_stops_inside_a_wide_fit_of_any_kind() {
    let random = &mut Random::new(1);
    let terms = Vec::from_iter((0..700).map(|_| random.normals(3000)));
    let (target, logit) = (random.codes(3000, 2), Glm::new(Family::Binomial));
    let families = [logit, logit.firth(), logit.penalised(Penalty::lasso(1e-6))];
    let families = families.map(|glm| Spec::glm(glm, Errors::Classical).unwrap());
    let others = [Spec::m_estimate(Loss::Huber), Spec::m_estimate(Loss::Bisquare), Spec::quantile(0.5).unwrap()];
    for (spec, device) in
        families.into_iter().chain(others).flat_map(|own| [(own, Device::Cpu), (own, Device::Reference)])
    {
        let progress = Progress::default();
        let batch = Batch::new(slices(&terms), &target).unwrap().watched(&progress);
        let (outcome, delay) = std::thread::scope(|scope| {
            // A thread of its own, so that other tests' work cannot queue behind it.
            let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
            let fitting = scope.spawn(move || pool.install(|| Solver::new(device).fit_with(&batch, &spec)));
            std::thread::sleep(Duration::from_secs(1));
            progress.cancel();
            let cancelled = Instant::now();
            (fitting.join().unwrap(), cancelled.elapsed())
        });
        assert!(delay < Duration::from_secs(30), "{device}, {spec:?}: {delay:?}");
        assert!(matches!(outcome, Err(Error::Cancelled)), "{device}, {spec:?}");
    }
}
