//! Order statistics in linear time, and the pseudo-random numbers that break ties.

/// An integer that sorts as the value does. Integers are selected faster than floats.
#[inline(always)]
pub(crate) fn sort_key(value: f64) -> i64 {
    let bits = value.to_bits() as i64;
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

/// The values that sorting `keys` would put at `place` and after it; the last value twice if `place` is the last.
pub(crate) fn order_statistics(keys: &mut [i64], place: usize) -> [f64; 2] {
    let (_, &mut key, later) = keys.select_nth_unstable(place);
    // The map from bits to keys is its own inverse.
    let value = |key: i64| f64::from_bits(sort_key(f64::from_bits(key as u64)) as u64);
    [key, later.iter().copied().min().unwrap_or(key)].map(value)
}

/// A hash of `index` between -1 and 1. It is never 0, and has no pattern that a column could share.
pub(crate) fn pseudo_random(index: usize) -> f64 {
    let mix = |bits: u64| (bits ^ (bits >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(index as u64 + 1))) as i64 | 1) as f64 / i64::MAX as f64
}
