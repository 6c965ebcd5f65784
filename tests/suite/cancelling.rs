//! Cancelling inside one long fit, for each kind of model.

use manyfit::{Batch, Device, Error, Errors, Family, Glm, Loss, MAX_TERMS, Penalty, Progress, Solver, Spec};

use crate::common::{Random, slices};

/// No clock is read. Each fit takes minutes, and so does any that goes on to factorise the sums that were cut short.
#[test]
fn cancelling_stops_inside_a_wide_fit_of_any_kind() {
    let random = &mut Random::new(1);
    let terms = Vec::from_iter((1..MAX_TERMS).map(|_| random.normals(2 * MAX_TERMS)));
    let (target, logit) = (random.codes(2 * MAX_TERMS, 2), Glm::new(Family::Binomial));
    let families = [logit, logit.firth(), logit.penalised(Penalty::lasso(1e-6))];
    let families = families.map(|glm| Spec::glm(glm, Errors::Classical).unwrap());
    let others = [Spec::m_estimate(Loss::Huber), Spec::m_estimate(Loss::Bisquare), Spec::quantile(0.5).unwrap()];
    for (spec, device) in
        families.into_iter().chain(others).flat_map(|own| [(own, Device::Cpu), (own, Device::Reference)])
    {
        let progress = Progress::default();
        let batch = Batch::new(slices(&terms), &target).unwrap().watched(&progress);
        let outcome = std::thread::scope(|scope| {
            let fitting = scope.spawn(|| Solver::new(device).fit_with(&batch, &spec));
            while progress.read().1 == 0 && !fitting.is_finished() {
                std::thread::yield_now();
            }
            progress.cancel();
            fitting.join().unwrap()
        });
        assert!(matches!(outcome, Err(Error::Cancelled)), "{device}, {spec:?}");
    }
}
