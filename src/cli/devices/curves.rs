//! The test of the search for curves. Each curve has shaders of its own, and these together use every primitive.

use crate::{
    Device, Family, Result, Route, Solver, Spec,
    cli::seeded_curves::{PEAK, SeededCurves, Truth},
};

const GROUPS: usize = 70;

const MIXTURES: [(&str, &[Truth]); 2] = [
    (
        "a * (pnorm(k * t - 2) + plogis(k * t - 3) + tanh(k * t) + atan(k * t) + sin(k / (1 + t)) + cos(k / (2 + t)))",
        &[("a", 50.0, 150.0), ("k", 0.4, 0.8)],
    ),
    (
        "a * (log1p(k * t) + log(k + t) + (k + t)^0.3 + abs(sqrt(k + t)) + ifelse(k * t == 0, 1, pmin(t^k, 99)))",
        &[("a", 50.0, 150.0), ("k", 0.4, 0.8)],
    ),
];

/// What was compared, or how it differs. The GPU's proposals must be used, and lead to the CPU's answers.
pub(super) fn compare(solver: &Solver) -> Result<std::result::Result<String, String>> {
    let (free, bounded) = (f64::NEG_INFINITY, 10.0);
    let cases = [
        (PEAK, None, free),
        (PEAK, Some(Family::Poisson), bounded),
        (MIXTURES[0], None, 0.0),
        (MIXTURES[1], None, 0.0),
    ];
    let mut searched = 0;
    for (shape, family, least) in cases {
        let mut data = SeededCurves::new(shape, GROUPS, 33)?;
        data.curve.lower[0] = least;
        let (batch, spec) = (data.batch()?, Spec::curve(family)?);
        let (ours, theirs) = (solver.fit_with(&batch, &spec)?, Solver::new(Device::Cpu).fit_with(&batch, &spec)?);
        let mut pairs = ours.estimates().iter().zip(theirs.estimates());
        let own = ours.iter().filter(|fit| fit.route() == Route::Gpu).count();
        if !pairs.all(|(ours, theirs)| (ours - theirs).abs() <= 1e-9 * theirs.abs()) {
            return Ok(Err(format!("the estimates differ for {}", shape.0)));
        } else if own < GROUPS * 9 / 10 {
            return Ok(Err(format!("the CPU had to search {} of {GROUPS} fits again for {}", GROUPS - own, shape.0)));
        }
        searched += own;
    }
    Ok(Ok(format!("{searched} fits, the same minima")))
}
