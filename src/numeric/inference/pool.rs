//! One coefficient over many groups, as draws from one normal distribution: the random-effects model, by REML.

use crate::base::parallel::spread;

/// Estimates that one thread sums at a time. The sums do not depend on the threads.
const TASK_ESTIMATES: usize = 1 << 14;

/// The shortest step of the search, in ln(τ² + λ). It carries the search over a root, which a Newton step then finds.
const MIN_STEP: f64 = 1e-7;

/// The distribution of the groups' true values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pool {
    pub mean: f64,
    /// The error of the mean.
    pub std_error: f64,
    /// Their standard deviation.
    pub tau: f64,
}

/// The restricted likelihood at some τ². Twice its logarithm is -Σ ln(λ + τ²) - Σ c / (λ + τ²), summed over independent
/// contrasts of the estimates, each with its own variance λ and its square c.
struct RemlSums {
    /// The sum of the weights.
    total: f64,
    mean: f64,
    /// Σ c / (λ + τ²) to the powers 1, 2 and 3, and Σ 1 / (λ + τ²) to the powers 1 and 2.
    squares: [f64; 3],
    traces: [f64; 2],
}

impl Pool {
    /// `groups` has each one's estimate and its error, which is above zero. They are overwritten.
    pub fn new(groups: &mut [[f64; 2]]) -> Option<Self> {
        // About the most exact estimate, and in units of the range, nothing cancels or overflows.
        groups.swap(0, (0..groups.len()).min_by(|&a, &b| groups[a][1].total_cmp(&groups[b][1]))?);
        let [centre, min_error] = groups[0];
        let unit = groups.iter().fold(min_error, |unit, [estimate, _]| unit.max((estimate - centre).abs()));
        for [estimate, error] in &mut *groups {
            (*estimate, *error) = ((*estimate - centre) / unit, (*error / unit).powi(2).clamp(1e-90, 1e90));
        }
        let tau_squared = if groups.len() == 1 { 0.0 } else { most_likely(groups) };
        let RemlSums { total, mean, .. } = reml_sums(groups, tau_squared);
        Some(Self { mean: centre + unit * mean, std_error: unit / total.sqrt(), tau: unit * tau_squared.sqrt() })
    }

    /// A group's best linear unbiased prediction, and its error. A group without an estimate or an error
    /// gets the pooled mean.
    #[inline]
    pub fn shrink(&self, estimate: f64, std_error: f64) -> [f64; 2] {
        if std_error == 0.0 && estimate.is_finite() {
            return [estimate, 0.0];
        }
        let odds =
            if estimate.is_nan() || std_error.is_nan() { 0.0 } else { (self.tau / std_error).powi(2).min(1e300) };
        let shrinkage = 1.0 / (1.0 + odds);
        let deviation = if odds == 0.0 { 0.0 } else { odds * shrinkage * (estimate - self.mean) };
        let unit = self.tau.max(self.std_error);
        let variance = shrinkage * ((self.tau / unit).powi(2) + shrinkage * (self.std_error / unit).powi(2));
        [self.mean + deviation, unit * variance.sqrt()]
    }
}

/// The sums of what `terms` gives for each estimate and its weight under τ².
fn sums<const N: usize>(
    groups: &[[f64; 2]],
    tau_squared: f64,
    terms: impl Fn(f64, f64) -> [f64; N] + Sync,
) -> [f64; N] {
    let add = |sums: [f64; N], more: [f64; N]| std::array::from_fn(|index| sums[index] + more[index]);
    let of = |some: &[[f64; 2]]| {
        some.iter().map(|[y, variance]| terms(*y, 1.0 / (variance + tau_squared))).fold([0.0; N], add)
    };
    match groups.len() {
        ..=TASK_ESTIMATES => of(groups),
        _ => spread(groups.chunks(TASK_ESTIMATES)).map(of).into_iter().fold([0.0; N], add),
    }
}

/// The first group is the most exact, and its estimate is zero. It is kept out of the sums, since its weight may be so
/// large that they would cancel.
fn reml_sums(groups: &[[f64; 2]], tau_squared: f64) -> RemlSums {
    let (first, others) = (1.0 / (groups[0][1] + tau_squared), &groups[1..]);
    let [rest, sum, second, third] = sums(others, tau_squared, |y, w| [w, w * y, w * w, w * w * w]);
    let total = first + rest;
    let (mean, fraction) = (sum / total, first / total);
    let first_score = -first * mean;
    let [residuals, scores, linear, quadratic] = sums(others, tau_squared, |y, w| {
        let score = w * (y - mean);
        let difference = score - first_score;
        [score * (y - mean), score * score, w * difference, w * difference * difference]
    });
    RemlSums {
        total,
        mean,
        squares: [residuals - first_score * mean, scores + first_score.powi(2), quadratic - linear * (linear / total)],
        traces: [
            fraction * rest + rest - second / total,
            (fraction * rest).powi(2) + second * (1.0 + 2.0 * fraction * fraction) - 2.0 * third / total
                + (second / total).powi(2),
        ],
    }
}

/// Twice the restricted log-likelihood, but for a constant.
fn likelihood(groups: &[[f64; 2]], tau_squared: f64) -> f64 {
    let RemlSums { total, squares, .. } = reml_sums(groups, tau_squared);
    sums(groups, tau_squared, |_, w| [w.ln()])[0] - squares[0] - total.ln()
}

/// The τ² with the highest restricted likelihood.
///
/// That rises where g = ln Σ c / (λ + τ²)² - ln Σ 1 / (λ + τ²) is positive. Let u be at most the least λ + τ², and let both
/// grow alike. As a function of ln u, g has a second derivative of at most 1.25 in size, and at most 4a + b, where a and b
/// are the means of u / (λ + τ²) under the terms of the two sums. Those grow no faster than u. So g and its slope give a
/// step that passes no root, and the search meets every maximum in turn.
fn most_likely(groups: &[[f64; 2]]) -> f64 {
    let (mut maxima, mut tau_squared, mut last) = (Vec::new(), 0.0, None);
    loop {
        let RemlSums { squares, traces, .. } = reml_sums(groups, tau_squared);
        let g = (squares[1] / traces[0]).ln();
        if g <= 0.0 && tau_squared == 0.0 {
            maxima.push(0.0);
        } else if let Some(last) = last.filter(|_| g <= 0.0) {
            let newton = tau_squared + (squares[1] - traces[0]) / (2.0 * squares[2] - traces[1]);
            maxima.push(newton.max(last).min(tau_squared));
        }
        last = (g > 0.0).then_some(tau_squared);
        let u = (groups[0][1] + tau_squared).max(traces[1].sqrt().recip());
        // Under this condition g stays negative for all greater τ².
        if !g.is_finite() || (g <= 0.0 && squares[0] <= u * traces[0]) {
            break;
        }
        let (a, b) = (u * squares[2] / squares[1], u * traces[1] / traces[0]);
        let slope = if g > 0.0 { b - 2.0 * a } else { 2.0 * a - b };
        let safe = |curvature: f64| (slope + (slope * slope + 2.0 * curvature * g.abs()).sqrt()) / curvature;
        tau_squared += u * safe(1.25).max(safe(std::f64::consts::E * (4.0 * a + b)).min(1.0)).max(MIN_STEP).exp_m1();
    }
    if let [only] = maxima[..] {
        return only;
    }
    let heights = maxima.into_iter().map(|tau_squared| (likelihood(groups, tau_squared), tau_squared));
    heights.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(0.0, |(_, tau_squared)| tau_squared)
}
