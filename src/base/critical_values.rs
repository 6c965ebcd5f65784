//! Student's critical values at one level, for many degrees of freedom. Finding one takes microseconds.
//!
//! Whole degrees of freedom repeat, and are remembered. Estimated ones differ from fit to fit, and are interpolated.

use std::{array::from_fn, f64::consts::PI};

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::distributions::StudentT;

/// Within an octave of df, ln t is analytic in 1/df up to the singularity at 0. Chebyshev interpolation then gains a factor
/// of 3 + √8 with each node (Trefethen 2013, theorem 8.2), so that this many leave under 1e-13.
const NODES: usize = 18;

pub(crate) struct CriticalValues {
    level: f64,
    exact: HashMap<u64, (StudentT, f64), FixedState>,
    /// For df from 2ʲ to 2ʲ⁺¹, the Chebyshev coefficients of ln t in x = 2ʲ⁺²/df − 3.
    octaves: Vec<Option<[f64; NODES]>>,
}

impl CriticalValues {
    pub fn new(level: f64) -> Self {
        Self { level, exact: HashMap::default(), octaves: Vec::new() }
    }

    /// The distribution with `df` above zero, and its critical value.
    pub fn with(&mut self, df: f64) -> (StudentT, f64) {
        let level = self.level;
        if df < 1.0 || df == df.floor() {
            let new = || (StudentT::new(df), StudentT::new(df).critical_value(level));
            return *self.exact.entry(df.to_bits()).or_insert_with(new);
        }
        let octave = (df as u64).ilog2() as usize;
        let top = (4_u64 << octave) as f64;
        self.octaves.resize(self.octaves.len().max(octave + 1), None);
        let series = self.octaves[octave].get_or_insert_with(|| {
            let angle = |node: usize| PI * (node as f64 + 0.5) / NODES as f64;
            let at = |node| StudentT::new(top / (angle(node).cos() + 3.0)).critical_value(level).ln();
            let values: [f64; NODES] = from_fn(at);
            let sum =
                |degree: usize| (0..NODES).map(|node| values[node] * (degree as f64 * angle(node)).cos()).sum::<f64>();
            from_fn(|degree| sum(degree) * 2.0 / NODES as f64)
        });
        // Clenshaw's recurrence.
        let x = top / df - 3.0;
        let (last, before) =
            series[1..].iter().rfold((0.0, 0.0), |(last, before), own| (own - before + 2.0 * x * last, last));
        (StudentT::new(df), (series[0] / 2.0 + x * last - before).exp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interpolated_values_equal_those_that_are_solved_for() {
        for level in [0.5, 0.95, 0.9999] {
            let mut values = CriticalValues::new(level);
            for df in (0..200).map(|step| 1.0001 * 1.07_f64.powi(step)) {
                let ratio = values.with(df).1 / StudentT::new(df).critical_value(level);
                assert!((ratio - 1.0).abs() < 1e-11, "{level} {df} {ratio}");
            }
        }
    }
}
