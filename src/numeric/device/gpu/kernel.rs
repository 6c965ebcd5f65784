//! The two kinds of arithmetic of the Gram shaders, and the encoding of the numbers that each takes and returns.

use pulp::Simd;

use crate::{base::vectors::vectorised, numeric::linalg::tolerances::ROUNDOFF};

/// Threads in a workgroup; the fastest on an NVIDIA H100.
pub(super) const WORKGROUP: usize = 64;

/// Scaled values lie below this, by a factor of 1.001 that keeps the integer sums from overflowing.
pub(super) const FULL_SCALE: f64 = (1_u64 << 59) as f64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kernel {
    /// Runs on every GPU, and gives the same bits on all.
    Integer,
    Float64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Shader {
    Gram,
    Weigh,
    Widen,
}

impl Kernel {
    pub(super) fn source(self, shader: Shader) -> String {
        let arithmetic = match self {
            Self::Integer => include_str!("../../../../shaders/integer.wgsl"),
            Self::Float64 => include_str!("../../../../shaders/float64.wgsl"),
        };
        let main = match shader {
            Shader::Gram => include_str!("../../../../shaders/gram.wgsl"),
            Shader::Weigh => include_str!("../../../../shaders/weigh.wgsl"),
            Shader::Widen => include_str!("../../../../shaders/widen.wgsl"),
        };
        let job = include_str!("../../../../shaders/job.wgsl");
        format!("{arithmetic}\nconst WORKGROUP = {WORKGROUP}u;\n{job}\n{main}")
    }

    /// The size of one product as it comes back.
    pub(super) fn entry_bytes(self) -> usize {
        match self {
            Self::Integer => 12,
            Self::Float64 => 8,
        }
    }

    /// ε in |computed xᵀy − xᵀy| ≤ ε·‖x‖·‖y‖, for values that are already rounded to whole units.
    pub(super) fn relative_error(self) -> f64 {
        match self {
            Self::Integer => ROUNDOFF,
            // A quarter of a roundoff for each of the 64 additions in a block and for each of up to 16 blocks.
            Self::Float64 => 20.0 * ROUNDOFF,
        }
    }

    /// Turns a vector of scaled values into the shader's `Value`s.
    #[inline(always)]
    pub(super) fn encode<S: Simd>(self, mut scaled: S::f64s) -> S::f64s {
        if self == Self::Integer {
            for lane in bytemuck::cast_slice_mut::<_, f64>(std::slice::from_mut(&mut scaled)) {
                *lane = f64::from_bits(digits(*lane));
            }
        }
        scaled
    }

    /// The shader's `Entry`s, as sums of products of scaled values.
    pub(super) fn decode(self, entries: &[u8]) -> Vec<f64> {
        if self == Self::Float64 {
            return bytemuck::pod_collect_to_vec(entries);
        }
        let mut products = vec![0.0; entries.len() / 12];
        vectorised(
            #[inline(always)]
            || {
                for (product, entry) in products.iter_mut().zip(entries.as_chunks::<12>().0) {
                    let [high, middle, low]: [i32; 3] = bytemuck::cast(*entry);
                    // This is exact, since a segment's `high` has at most 23 bits.
                    let upper = f64::from(high) * (1 << 30) as f64 + f64::from(middle);
                    *product = (upper * (1 << 30) as f64 + f64::from(low)) * (1_u64 << 45) as f64;
                }
            },
        );
        products
    }
}

/// Rounds a value below 2^59 to an integer and writes it as four 15-bit fields, each a
/// balanced digit plus 2^14.
#[inline(always)]
fn digits(value: f64) -> u64 {
    // Adding 1.5·2^52 leaves the nearest integer in the low bits, which SIMD can do and a cast cannot.
    const LOW: f64 = (3_u64 << 51) as f64;
    const HIGH: f64 = LOW * (1 << 30) as f64;
    const BIASES: u64 = (1 << 14) + (1 << 29) + (1 << 44) + (1 << 59);
    let high = value + HIGH;
    let low = (value - (high - HIGH)) + LOW;
    let integer = (high.to_bits() << 30).wrapping_add(low.to_bits().wrapping_sub(LOW.to_bits()));
    integer.wrapping_add(BIASES)
}
