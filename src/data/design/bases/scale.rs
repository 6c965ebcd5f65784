//! R's `scale`. Its parameters are the centre, the factor, and the distance from the centre below which a value counts
//! as zero.

use super::{GroupValues, zero_if_within};
use crate::base::vectors::vectorised;

pub(super) fn learn(sample: &GroupValues<'_>, centred: bool, scaled: bool, parameters: &mut [f64]) {
    let (count, unit) = (sample.extent.count as f64, sample.unit());
    let mean = sample.fold(&|values| sum(values, |value| value * unit), &|a, b| a + b) / count;
    let squares = sample.fold(&|values| sum(values, |value| (value * unit - mean).powi(2)), &|a, b| a + b);
    let (mean, length, range) = (mean / unit, squares.sqrt() / unit, sample.extent.high - sample.extent.low);
    let length = if centred { length } else { length.hypot((sample.origin + mean) * count.sqrt()) };
    let is_constant = centred && range <= sample.rounding();
    parameters[0] = if centred { mean } else { -sample.origin };
    parameters[1] = if scaled && !is_constant && length > 0.0 { (count - 1.0).max(1.0).sqrt() / length } else { 1.0 };
    parameters[2] = if is_constant { 2.0 * sample.rounding() } else { 0.0 };
}

pub(super) fn write(parameters: &[f64], values: &[f64], out: &mut [f64]) {
    let &[centre, factor, tolerance] = parameters else { unreachable!("scale has three figures beside its origin") };
    out.iter_mut().zip(values).for_each(|(out, value)| *out = zero_if_within(value - centre, tolerance) * factor);
}

fn sum(values: &[f64], term: impl Fn(f64) -> f64) -> f64 {
    let (chunks, rest) = values.as_chunks::<8>();
    vectorised(
        #[inline(always)]
        || {
            let mut sums = [0.0; 8];
            for chunk in chunks {
                for lane in 0..8 {
                    sums[lane] += term(chunk[lane]);
                }
            }
            sums.into_iter().chain(rest.iter().map(|&value| term(value))).sum()
        },
    )
}
