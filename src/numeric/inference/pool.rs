//! One coefficient over many groups, as draws from one normal distribution: the random-effects model, by REML.

use crate::base::parallel::spread;

/// Estimates that one thread sums at a time. The sums do not depend on the threads.
const TASK: usize = 1 << 14;

/// Enough to halve an interval down to the last digit, should Newton's steps never serve.
const MOST_STEPS: usize = 400;

/// The distribution of the groups' true values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pool {
    pub mean: f64,
    /// The error of the mean.
    pub std_error: f64,
    /// Their standard deviation.
    pub tau: f64,
}

/// The restricted likelihood at some τ².
struct Point {
    /// Of the weights.
    total: f64,
    mean: f64,
    /// Twice the log-likelihood's first derivative, and twice its second with the sign turned.
    slope: f64,
    bend: f64,
}

impl Pool {
    /// `groups` has each one's estimate and its error, which is above zero. They are spoilt.
    pub fn new(groups: &mut [[f64; 2]]) -> Option<Self> {
        // About the most exact estimate, and in units of the spread, nothing cancels or overflows.
        let [centre, least] = *groups.iter().min_by(|a, b| a[1].total_cmp(&b[1]))?;
        let unit = groups.iter().fold(least, |unit, [estimate, _]| unit.max((estimate - centre).abs()));
        for [estimate, error] in &mut *groups {
            (*estimate, *error) = ((*estimate - centre) / unit, (*error / unit).powi(2).clamp(1e-90, 1e90));
        }
        let between = if groups.len() == 1 { 0.0 } else { most_likely(groups) };
        let Point { total, mean, .. } = at(groups, between);
        Some(Self { mean: centre + unit * mean, std_error: unit / total.sqrt(), tau: unit * between.sqrt() })
    }

    /// A group's best linear unbiased prediction, and its error. Without an estimate and an error of its own it
    /// has only the others to go by.
    #[inline]
    pub fn shrink(&self, estimate: f64, std_error: f64) -> [f64; 2] {
        if std_error == 0.0 && estimate.is_finite() {
            return [estimate, 0.0];
        }
        let odds =
            if estimate.is_nan() || std_error.is_nan() { 0.0 } else { (self.tau / std_error).powi(2).min(1e300) };
        let borrowed = 1.0 / (1.0 + odds);
        let own = if odds == 0.0 { 0.0 } else { odds * borrowed * (estimate - self.mean) };
        let unit = self.tau.max(self.std_error);
        let variance = borrowed * ((self.tau / unit).powi(2) + borrowed * (self.std_error / unit).powi(2));
        [self.mean + own, unit * variance.sqrt()]
    }
}

/// The sums of what `terms` gives for each estimate and its weight under τ².
fn sums<const N: usize>(groups: &[[f64; 2]], between: f64, terms: impl Fn(f64, f64) -> [f64; N] + Sync) -> [f64; N] {
    let add = |sums: [f64; N], more: [f64; N]| std::array::from_fn(|index| sums[index] + more[index]);
    let of =
        |some: &[[f64; 2]]| some.iter().map(|[y, variance]| terms(*y, 1.0 / (variance + between))).fold([0.0; N], add);
    match groups.len() {
        ..=TASK => of(groups),
        _ => spread(groups.chunks(TASK)).map(of).into_iter().fold([0.0; N], add),
    }
}

fn at(groups: &[[f64; 2]], between: f64) -> Point {
    let [total, sum] = sums(groups, between, |y, w| [w, w * y]);
    let mean = sum / total;
    let [squares, cubes, linear, second, third] = sums(groups, between, |y, w| {
        let pull = w * (y - mean);
        [w * w, w * w * w, w * pull, pull * pull, w * pull * pull]
    });
    let expected = squares - 2.0 * cubes / total + (squares / total).powi(2);
    Point {
        total,
        mean,
        slope: second - total + squares / total,
        bend: 2.0 * (third - linear * linear / total) - expected,
    }
}

/// Twice the restricted log-likelihood, but for a constant.
fn likelihood(groups: &[[f64; 2]], between: f64) -> f64 {
    let Point { total, mean, .. } = at(groups, between);
    sums(groups, between, |y, w| [w.ln() - w * (y - mean).powi(2)])[0] - total.ln()
}

/// τ²: the maximum that lies uphill from the estimates' plain variance, or zero if that is likelier.
fn most_likely(groups: &[[f64; 2]]) -> f64 {
    let [sum, squares] = sums(groups, 0.0, |y, _| [y, y * y]);
    let (count, rises) = (groups.len() as f64, at(groups, 0.0).slope > 0.0);
    let mut between = (squares - sum * sum / count) / (count - 1.0);
    let floor = 1e-12 * groups.iter().fold(f64::INFINITY, |least, own| least.min(own[1]));
    let (mut low, mut high) = (0.0, f64::INFINITY);
    for _ in 0..MOST_STEPS {
        if between <= floor {
            return 0.0;
        }
        let Point { slope, bend, .. } = at(groups, between);
        *(if slope > 0.0 { &mut low } else { &mut high }) = between;
        let step = slope / bend;
        if bend > 0.0 && step.abs() <= 1e-8 * between {
            between += step;
            break;
        }
        between = match between + step {
            next if bend > 0.0 && low < next && next < high => next,
            _ if high.is_infinite() => 2.0 * between,
            _ if low == 0.0 => high / 4.0,
            _ => low.midpoint(high),
        };
    }
    if rises || likelihood(groups, between) > likelihood(groups, 0.0) { between } else { 0.0 }
}
