//! Small loops over slices, written so that they vectorise wherever they are inlined.

#[inline(always)]
pub(crate) fn add_multiple(sum: &mut [f64], factor: f64, values: &[f64]) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

/// The dot product over the shorter of the two, in eight running sums.
#[inline(always)]
pub(crate) fn dot(left: &[f64], right: &[f64]) -> f64 {
    let length = left.len().min(right.len());
    let ((left, left_rest), (right, right_rest)) = (left[..length].as_chunks::<8>(), right[..length].as_chunks::<8>());
    let mut total: f64 = left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum();
    if !left.is_empty() {
        let mut sums = [0.0; 8];
        for (left, right) in left.iter().zip(right) {
            sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
        }
        total += ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
    }
    total
}

/// Runs `work` compiled for the processor's widest vectors. Only what it inlines gains from that.
#[inline(always)]
pub(crate) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}
