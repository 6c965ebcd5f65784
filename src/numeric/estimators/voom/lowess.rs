//! Robust locally weighted regression (Cleveland 1979), with the defaults of R's `lowess`.

use super::counts::quantile;
use crate::base::{
    parallel::spread,
    vectors::{bisect, dot, vectorised},
};

/// How often the points are weighted anew by their residuals.
const ROBUST_TURNS: usize = 3;

/// A local line is fitted only at points this fraction of the range of x apart. The curve is straight between them.
const KNOT_SPACING: f64 = 0.01;

/// The neighbours that are weighted at a time, which stay in the L1 cache.
const CHUNK: usize = 512;

/// A broken line that is level beyond its ends.
pub(super) struct Lowess {
    knots: Vec<f64>,
    values: Vec<f64>,
}

impl Lowess {
    /// Smooths at least two points, each of which is fitted from the nearest `span` of them all.
    pub fn new(mut points: Vec<[f64; 2]>, span: f64) -> Self {
        points.sort_unstable_by(|a, b| a[0].total_cmp(&b[0]));
        let (x, y): (Vec<f64>, Vec<f64>) = points.into_iter().map(Into::into).unzip();
        let (range, neighbours) = (x[x.len() - 1] - x[0], ((span * x.len() as f64 + 1e-7) as usize).max(2));
        let next = |&knot: &usize| {
            let [distinct, beyond] =
                [0.0, KNOT_SPACING * range].map(|gap| x.partition_point(|own| *own <= x[knot] + gap));
            (distinct < x.len()).then(|| distinct.max(beyond - 1))
        };
        let knots = Vec::from_iter(std::iter::successors(Some(0), next));
        let mut curve = Self { knots: knots.iter().map(|&knot| x[knot]).collect(), values: Vec::new() };
        let mut robustness = vec![1.0; x.len()];
        for _ in 0..=ROBUST_TURNS {
            let fit = |&knot: &usize| local_line([&x, &y, &robustness], x[knot], neighbours).unwrap_or(y[knot]);
            curve.values = spread(&knots).at_least(CHUNK * 32 / neighbours + 1).map(fit);
            let sizes = Vec::from_iter(x.iter().zip(&y).map(|(&x, y)| (y - curve.at(x)).abs()));
            // Tukey's bisquare gives no weight from six median residuals on.
            let limit = 6.0 * quantile(sizes.iter().copied(), 0.5);
            if limit <= 1e-7 * sizes.iter().sum::<f64>() / x.len() as f64 {
                break;
            }
            robustness = sizes.iter().map(|size| (1.0 - (size / limit).min(1.0).powi(2)).powi(2)).collect();
        }
        curve
    }

    #[inline]
    pub fn at(&self, x: f64) -> f64 {
        let Self { knots, values } = self;
        match knots.partition_point(|knot| *knot <= x) {
            0 => values[0],
            next if next == knots.len() => values[next - 1],
            next => {
                values[next - 1]
                    + (values[next] - values[next - 1]) * (x - knots[next - 1]) / (knots[next] - knots[next - 1])
            }
        }
    }
}

/// The value at `centre` of the line through its nearest points, under tricube weights. `None` if none has any weight.
fn local_line([x, y, robustness]: [&[f64]; 3], centre: f64, neighbours: usize) -> Option<f64> {
    let first = bisect(0..x.len() - neighbours, |first| centre - x[first] > x[first + neighbours] - centre);
    let radius = (centre - x[first]).max(x[first + neighbours - 1] - centre);
    let [start, end] = [
        x.partition_point(|own| centre - own > 0.999 * radius),
        x.partition_point(|own| own - centre <= 0.999 * radius),
    ];
    let per_radius = if radius > 0.0 { 1.0 / radius } else { 0.0 };
    // Σ w times 1, d, d², y and d·y, where d is the distance from the centre.
    let mut sums = [0.0; 5];
    vectorised(
        #[inline(always)]
        || {
            let [distances, weights, products] = &mut [[0.0; CHUNK]; 3];
            for from in (start..end).step_by(CHUNK) {
                let count = CHUNK.min(end - from);
                let (x, y, robustness) = (&x[from..][..count], &y[from..][..count], &robustness[from..][..count]);
                for at in 0..count {
                    let distance = x[at] - centre;
                    let weight = (1.0 - (distance.abs() * per_radius).powi(3)).powi(3) * robustness[at];
                    (distances[at], weights[at], products[at]) = (distance, weight, weight * distance);
                }
                let (weights, products) = (&weights[..count], &products[..count]);
                let more = [
                    dot(weights, &[1.0; CHUNK]),
                    dot(weights, distances),
                    dot(products, distances),
                    dot(weights, y),
                    dot(products, y),
                ];
                sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
            }
        },
    );
    let [_, mean_distance, mean_square, mean, mean_product] = sums.map(|sum| sum / sums[0]);
    let variance = mean_square - mean_distance * mean_distance;
    // Points that lie within a thousandth of the range give no slope.
    let has_slope = variance.sqrt() > 1e-3 * (x[x.len() - 1] - x[0]);
    let slope = if has_slope { (mean_product - mean_distance * mean) / variance } else { 0.0 };
    (sums[0] > 0.0).then_some(mean - slope * mean_distance)
}
