//! The CPU version of `shaders/pairs.wgsl` and `screen.wgsl`. It multiplies 16-bit integers, of which a vector holds twice as many as of
//! f32.

use std::ops::Range;

use pulp::{Arch, Simd};

use super::{MARGIN, PANEL, Pack, Passed, PassedBlock, QUAD, SEGMENT, field};
use crate::base::{error::Result, progress::Progress};

/// The products of one strip of candidates with one of targets.
type Sums<T> = [[T; PANEL]; QUAD];

/// Screens some strips of candidates against some of targets, which are in order. `extra_error` is added to the error
/// bound of each product; only spot checks need one.
pub(crate) fn screen(
    candidates: &Pack<QUAD>,
    quads: Range<usize>,
    targets: &Pack<PANEL>,
    panels: &[usize],
    extra_error: f32,
    progress: &Progress,
) -> Result<Passed> {
    let task = Task { candidates, quads, targets, panels, extra_error, progress };
    match Arch::new() {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(simd) => x86::with_avx512(simd, task),
        #[cfg(target_arch = "x86_64")]
        Arch::V3(simd) => x86::with_avx2(simd, task),
        _ => task.run(pulp::Scalar, portable),
    }
}

struct Task<'a> {
    candidates: &'a Pack<QUAD>,
    quads: Range<usize>,
    targets: &'a Pack<PANEL>,
    panels: &'a [usize],
    extra_error: f32,
    progress: &'a Progress,
}

impl Task<'_> {
    /// A segment of one strip of targets stays in the first cache while all candidates pass by.
    #[inline(always)]
    fn run(self, simd: impl Simd, multiply: impl Fn(&[[u32; QUAD]], &[[u32; PANEL]]) -> Sums<i32>) -> Result<Passed> {
        let Self { candidates, quads, targets, panels, extra_error, progress } = self;
        let (mut passed, pairs) = (Passed::none(candidates, targets), targets.pairs);
        let mut earlier = vec![[[0.0; PANEL]; QUAD]; if pairs > SEGMENT / 2 { quads.len() } else { 0 }];
        for &panel in panels {
            progress.proceed()?;
            let (right, target_fields) = targets.strip(panel);
            for start in (0..pairs).step_by(SEGMENT / 2) {
                let rows = start..pairs.min(start + SEGMENT / 2);
                for quad in quads.clone() {
                    let (left, fields) = candidates.strip(quad);
                    let whole = multiply(&left[rows.clone()], &right[rows.clone()]);
                    let mut sums = if start > 0 { earlier[quad - quads.start] } else { [[0.0; PANEL]; QUAD] };
                    for (sum, whole) in sums.as_flattened_mut().iter_mut().zip(whole.as_flattened()) {
                        *sum += *whole as f32;
                    }
                    if rows.end < pairs {
                        earlier[quad - quads.start] = sums;
                    } else if let Some(bits) = passing_pairs(simd, &sums, fields, target_fields, extra_error) {
                        let blocks = (4 * panel as u32..).zip(bits).map(|(four, bits)| PassedBlock { four, bits });
                        passed.by_quad[quad].extend(blocks.filter(|block| block.bits != 0));
                    }
                }
            }
        }
        Ok(passed)
    }
}

/// The bits of a tile's four blocks, if any pair passes the inequality that `screen/mod.rs` derives.
#[inline(always)]
fn passing_pairs<S: Simd>(
    simd: S,
    sums: &Sums<f32>,
    x: &[[f32; QUAD]],
    y: &[[f32; PANEL]],
    extra_error: f32,
) -> Option<[u16; PANEL / 4]> {
    use field::{COUNT, ERROR, EXCESS, GAP_BOUND, LEVERAGE, SCALE, THRESHOLD};
    let (x, y, zero) = (&x[..COUNT], &y[..COUNT], simd.splat_f32s(0.0));
    let (mut surplus, mut greatest) = ([[0.0; PANEL]; QUAD], simd.splat_f32s(-1.0));
    for i in 0..QUAD {
        for j in 0..PANEL / S::F32_LANES {
            let (mut candidate, mut target) = ([zero; COUNT], [zero; COUNT]);
            for field in 0..COUNT {
                (candidate[field], target[field]) = (simd.splat_f32s(x[field][i]), S::as_simd_f32s(&y[field]).0[j]);
            }
            let (x, y, product) = (candidate, target, simd.abs_f32s(S::as_simd_f32s(&sums[i]).0[j]));
            let error = simd.add_f32s(simd.add_f32s(x[ERROR], simd.splat_f32s(extra_error)), y[ERROR]);
            let size = simd.mul_add_e_f32s(product, simd.mul_f32s(x[SCALE], y[SCALE]), error);
            let leverage = simd.add_f32s(x[LEVERAGE], y[LEVERAGE]);
            let p =
                simd.select_f32s(simd.less_than_f32s(zero, y[GAP_BOUND]), simd.add_f32s(y[GAP_BOUND], x[EXCESS]), zero);
            let q =
                simd.select_f32s(simd.less_than_f32s(zero, x[GAP_BOUND]), simd.add_f32s(x[GAP_BOUND], y[EXCESS]), zero);
            let upper = simd.mul_add_e_f32s(leverage, simd.sub_f32s(simd.sqrt_f32s(simd.mul_f32s(p, q)), size), size);
            let room = simd.sub_f32s(simd.splat_f32s(1.0 - MARGIN), leverage);
            let (left, right) =
                (simd.max_f32s(simd.sub_f32s(room, p), zero), simd.max_f32s(simd.sub_f32s(room, q), zero));
            let lower = simd.mul_f32s(simd.max_f32s(x[THRESHOLD], y[THRESHOLD]), simd.mul_f32s(left, right));
            let difference = simd.sub_f32s(simd.mul_f32s(upper, upper), lower);
            (S::as_mut_simd_f32s(&mut surplus[i]).0[j], greatest) = (difference, simd.max_f32s(difference, greatest));
        }
    }
    if simd.reduce_max_f32s(greatest) < 0.0 {
        return None;
    }
    let mut blocks = [0; PANEL / 4];
    for (i, surplus) in surplus.iter().enumerate() {
        let bits = surplus.iter().zip(0..).fold(0, |bits, (surplus, j)| bits | u16::from(*surplus >= 0.0) << j);
        (0..PANEL / 4).for_each(|four| blocks[four] |= (bits >> (4 * four) & 15) << (4 * i));
    }
    Some(blocks)
}

/// The integer products on any processor. Compilers vectorise this pattern.
#[inline(always)]
fn portable(left: &[[u32; QUAD]], right: &[[u32; PANEL]]) -> Sums<i32> {
    let mut sums = [[0; PANEL]; QUAD];
    for (left, right) in left.iter().zip(right) {
        let (left, right): (&[[i16; 2]; QUAD], &[[i16; 2]; PANEL]) =
            (bytemuck::cast_ref(left), bytemuck::cast_ref(right));
        for (sums, x) in sums.iter_mut().zip(left) {
            for (sum, y) in sums.iter_mut().zip(right) {
                *sum += i32::from(x[0]) * i32::from(y[0]) + i32::from(x[1]) * i32::from(y[1]);
            }
        }
    }
    sums
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use pulp::{
        cast,
        x86::{V3, V4},
    };

    use super::{PANEL, Passed, QUAD, Result, Sums, Task};

    /// The kernel for AVX2 or AVX-512. `$vectors` of their vectors hold one strip of targets.
    macro_rules! kernel {
        ($name:ident, $simd:ty, $vectors:literal, $lanes:ty, $splat:ident, $multiply:ident, $add:ident) => {
            pub(super) fn $name(simd: $simd, task: Task<'_>) -> Result<Passed> {
                #[inline(always)]
                fn multiply(simd: $simd, left: &[[u32; QUAD]], right: &[[u32; PANEL]]) -> Sums<i32> {
                    let mut sums = [[simd.$splat(0); $vectors]; QUAD];
                    // Unrolled further, the compiler regroups the sums and runs out of registers.
                    for (left, right) in left.as_chunks::<2>().0.iter().zip(right.as_chunks::<2>().0) {
                        for pair in 0..2 {
                            let right: [$lanes; $vectors] = cast(right[pair]);
                            for i in 0..QUAD {
                                let left = cast(simd.$splat(left[pair][i] as i32));
                                for j in 0..$vectors {
                                    sums[i][j] = simd.$add(sums[i][j], simd.$multiply(left, right[j]));
                                }
                            }
                        }
                    }
                    cast(sums)
                }
                simd.vectorize(
                    #[inline(always)]
                    move || {
                        task.run(
                            simd,
                            #[inline(always)]
                            |left, right| multiply(simd, left, right),
                        )
                    },
                )
            }
        };
    }

    kernel!(with_avx2, V3, 2, pulp::i16x16, splat_i32x8, multiply_wrapping_add_adjacent_i16x16, wrapping_add_i32x8);
    kernel!(with_avx512, V4, 1, pulp::i16x32, splat_i32x16, multiply_wrapping_add_adjacent_i16x32, wrapping_add_i32x16);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::device::screen::Profile;

    /// Spiked, even and wavy columns: the first two are the worst for overflow.
    fn pack<const WIDTH: usize>(rows: usize, columns: usize, threshold: f64) -> (Pack<WIDTH>, Vec<Vec<f64>>) {
        let value = |column: usize, row: usize| match column {
            _ if row >= rows => 0.0,
            0 => f64::from(row == 0),
            1 => -1.0,
            _ => ((row * row + 1) as f64 * (column * WIDTH) as f64).sin(),
        };
        let column = |column| (0..rows.next_multiple_of(16)).map(|row| value(column, row)).collect();
        let (mut pack, mut all): (_, Vec<Vec<f64>>) = (Pack::new(rows, columns), (0..columns).map(column).collect());
        let mut strips = pack.strips_mut();
        for (column, values) in all.iter_mut().enumerate() {
            let square: f64 = values.iter().map(|value| value * value).sum();
            let profile = Profile { threshold, leverage: 0.0, gaps: 0.0, excess: 0.0 };
            strips[column / WIDTH].put(column % WIDTH, values, square, profile);
            values.iter_mut().for_each(|value| *value /= square.sqrt());
        }
        (pack, all)
    }

    #[test]
    fn every_kernel_passes_the_pairs_at_the_threshold_and_few_others() {
        for rows in [3, 511, 512, 513, 5000] {
            let (threshold, progress) = (1.0 / rows as f64, &Progress::default());
            let ((candidates, xs), (targets, ys)) = (pack(rows, 7, threshold), pack(rows, 37, threshold));
            let (candidates, targets) = (&candidates, &targets);
            let passed = screen(candidates, 0..2, targets, &[0, 1, 2], 0.0, progress).unwrap();
            assert_eq!(
                passed,
                Task { candidates, quads: 0..2, targets, panels: &[0, 1, 2], extra_error: 0.0, progress }
                    .run(pulp::Scalar, portable)
                    .unwrap()
            );
            let mut partners = Vec::new();
            for (column, x) in xs.iter().enumerate() {
                passed.partners(column..column + 1, &mut partners);
                for (target, y) in (0..).zip(&ys) {
                    let ratio = crate::base::vectors::dot(x, y).powi(2) / threshold;
                    assert!(if partners.contains(&target) { ratio > 0.8 } else { ratio < 1.0 }, "{rows}: {ratio}");
                }
            }
        }
    }
}
