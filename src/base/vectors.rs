//! The choice of vector instructions, and small loops over slices, which vectorise wherever they are inlined.

use std::cell::Cell;

use pulp::{Arch, Simd, WithSimd};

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

/// The Euclidean length, also where its square would leave the range of f64.
#[inline]
pub(crate) fn length(values: &[f64]) -> f64 {
    match dot(values, values) {
        square if (1e-280..1e280).contains(&square) => square.sqrt(),
        _ => values.iter().copied().fold(0.0, f64::hypot),
    }
}

/// The Euclidean distance between two points.
pub(crate) fn distance(first: &[f64], second: &[f64]) -> f64 {
    length(&Vec::from_iter(first.iter().zip(second).map(|(first, second)| first - second)))
}

/// Keeps the rows that are marked, in each of some columns that lie one after another.
pub(crate) fn sift<T: Copy>(columns: &mut Vec<T>, keep: &[bool]) {
    let mut kept = 0;
    for start in (0..columns.len()).step_by(keep.len().max(1)) {
        for (at, &keep) in (start..columns.len()).zip(keep) {
            columns[kept] = columns[at];
            kept += usize::from(keep);
        }
    }
    columns.truncate(kept);
}

/// Runs `work` compiled for the processor's widest vectors. Only code that is inlined into it benefits.
#[inline(always)]
pub(crate) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    Arch::new().dispatch(work)
}

/// Runs `work` compiled for `simd`, from a function that is not. The bound matters: a closure that could be
/// called twice is reached through a shim, which is not inlined.
#[inline(always)]
pub(crate) fn compiled_for<S: Simd, T>(simd: S, work: impl FnOnce() -> T) -> T {
    simd.vectorize(work)
}

/// The instructions for work whose rounding depends on the width of a vector.
#[derive(Clone, Copy)]
pub(crate) enum Vectors {
    Native(Arch),
    /// Eight lanes from pairs of AVX2 vectors, so that tests need no AVX-512.
    #[cfg(all(target_arch = "x86_64", debug_assertions))]
    Paired(pulp::x86::V3_512b),
    /// Two lanes with fused multiply-add, as ARM's NEON has, so that tests need no ARM.
    #[cfg(all(target_arch = "x86_64", debug_assertions))]
    Halved(pulp::x86::V3_128b),
}

thread_local! {
    static CHOSEN: Cell<Option<Vectors>> = const { Cell::new(None) };
}

impl Default for Vectors {
    fn default() -> Self {
        CHOSEN.get().unwrap_or_else(|| Self::Native(Arch::new()))
    }
}

impl Vectors {
    #[inline(always)]
    pub fn dispatch<Work: WithSimd>(self, work: Work) -> Work::Output {
        match self {
            Self::Native(arch) => arch.dispatch(work),
            #[cfg(all(target_arch = "x86_64", debug_assertions))]
            Self::Paired(simd) => simd.0.vectorize(
                #[inline(always)]
                || work.with_simd(simd),
            ),
            #[cfg(all(target_arch = "x86_64", debug_assertions))]
            Self::Halved(simd) => simd.0.vectorize(
                #[inline(always)]
                || work.with_simd(simd),
            ),
        }
    }
}

/// For tests: makes this thread form sums and solve with vectors of so many f64, and tells whether it can.
pub fn use_vectors_of(lanes: usize) -> bool {
    struct Lanes;
    impl WithSimd for Lanes {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F64_LANES
        }
    }
    let known = [
        Some(Vectors::Native(Arch::new())),
        Some(Vectors::Native(Arch::Scalar)),
        #[cfg(target_arch = "x86_64")]
        pulp::x86::V3::try_new().map(|simd| Vectors::Native(Arch::V3(simd))),
        #[cfg(all(target_arch = "x86_64", debug_assertions))]
        pulp::x86::V3::try_new().map(|simd| Vectors::Paired(pulp::x86::V3_512b(simd))),
        #[cfg(all(target_arch = "x86_64", debug_assertions))]
        pulp::x86::V3::try_new().map(|simd| Vectors::Halved(pulp::x86::V3_128b(simd))),
    ];
    CHOSEN.set(known.into_iter().flatten().find(|vectors| vectors.dispatch(Lanes) == lanes));
    CHOSEN.get().is_some()
}

/// A sequence that covers 0 to 1 evenly and never repeats: the multiples of the golden ratio.
pub(crate) fn scattered(index: usize) -> f64 {
    (index as f64 * 0.618_033_988_749_895).fract()
}

/// The first index in `range` for which `before` is false. `before` must be true on a prefix of the range only.
pub(crate) fn bisect(mut range: std::ops::Range<usize>, before: impl Fn(usize) -> bool) -> usize {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        range = if before(middle) { middle + 1..range.end } else { range.start..middle };
    }
    range.start
}
