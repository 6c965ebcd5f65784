//! Rows to columns, a square of a vector's width at a time.

use std::{array::from_fn, ops::Range};

use super::Float;
use crate::numeric::linalg::prefetch::prefetch;

type Square<const SIDE: usize> = [[f64; SIDE]; SIDE];

/// Rows that are transposed before the next columns are. Whole cache lines are then written at once, which
/// matters where the columns lie a power of two apart.
const BAND: usize = 16;

/// `columns` of `rows`, from `values` with `width` to a row, and their place column after column.
pub(super) struct Transposition<'a, T> {
    pub values: &'a [T],
    pub width: usize,
    pub columns: Range<usize>,
    pub rows: Range<usize>,
    pub out: &'a mut [f64],
}

impl<T: Float> Transposition<'_, T> {
    pub fn run(self) {
        // Compilers do not find the shuffles, and move single values instead.
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = pulp::x86::V4::try_new().filter(|_| self.columns.len() > 4) {
            return simd.vectorize(
                #[inline(always)]
                || {
                    self.by_squares(
                        #[inline(always)]
                        |square| transpose_avx512(simd, square),
                    )
                },
            );
        } else if let Some(simd) = pulp::x86::V3::try_new() {
            return simd.vectorize(
                #[inline(always)]
                || {
                    self.by_squares(
                        #[inline(always)]
                        |square| transpose_avx2(simd, square),
                    )
                },
            );
        }
        self.by_squares::<4>(|square| from_fn(|column| from_fn(|row| square[row][column])));
    }

    #[inline(always)]
    fn by_squares<const SIDE: usize>(self, transpose: impl Fn(Square<SIDE>) -> Square<SIDE>) {
        let Self { values, width, columns, rows, out } = self;
        let (length, count) = (rows.len(), columns.len());
        // A square reads a whole side from each row even where less is wanted, so the array's last
        // rows cannot be in one.
        let readable = (values.len() + 1).saturating_sub(columns.end + SIDE).div_ceil(width).saturating_sub(rows.start);
        let squared = length.min(readable) / BAND * BAND;
        // The later half of the next window is prefetched, so that memory is busy during this stage too.
        let mut next = values.as_ptr().wrapping_add((rows.end + length / 2) * width);
        for at in (0..squared).step_by(BAND) {
            for first in (0..count).step_by(SIDE) {
                let band = &values[(rows.start + at) * width + columns.start + first..][..(BAND - 1) * width + SIDE];
                let mut transposed = [[0.0; BAND]; SIDE];
                for top in 0..BAND / SIDE {
                    let mut square = [[0.0; SIDE]; SIDE];
                    for (row, line) in square.iter_mut().enumerate() {
                        // SAFETY: `band` reaches to a side past the start of its last row. Checking each
                        // row would double the time.
                        let from = unsafe { band.as_ptr().add((top * SIDE + row) * width).cast::<[T; SIDE]>().read() };
                        line.iter_mut().zip(from).for_each(|(out, value)| *out = value.into());
                    }
                    for (column, values) in transposed.iter_mut().zip(transpose(square)) {
                        column[top * SIDE..][..SIDE].copy_from_slice(&values);
                    }
                }
                for (index, column) in transposed.iter().enumerate() {
                    if first + index < count {
                        out[(first + index) * length + at..][..BAND].copy_from_slice(column);
                    }
                }
                if count == width {
                    (0..SIDE).for_each(|line| prefetch(next.wrapping_add(8 * line).cast()));
                    next = next.wrapping_add(8 * SIDE.min(count - first));
                } else if first % 8 == 0 {
                    // The hardware prefetcher does not follow a few columns of long rows.
                    (BAND..2 * BAND).for_each(|row| prefetch(band.as_ptr().wrapping_add(row * width).cast()));
                }
            }
        }
        for at in squared..length {
            for (column, &value) in values[(rows.start + at) * width..][columns.clone()].iter().enumerate() {
                out[column * length + at] = value.into();
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose_avx2(simd: pulp::x86::V3, square: Square<4>) -> Square<4> {
    use std::arch::x86_64::__m256d;
    let (avx, [r0, r1, r2, r3]): (_, [__m256d; 4]) = (simd.avx, pulp::cast(square));
    let (a0, a1) = (avx._mm256_permute2f128_pd::<0x20>(r0, r2), avx._mm256_permute2f128_pd::<0x20>(r1, r3));
    let (a2, a3) = (avx._mm256_permute2f128_pd::<0x31>(r0, r2), avx._mm256_permute2f128_pd::<0x31>(r1, r3));
    let (c0, c1) = (avx._mm256_unpacklo_pd(a0, a1), avx._mm256_unpackhi_pd(a0, a1));
    pulp::cast([c0, c1, avx._mm256_unpacklo_pd(a2, a3), avx._mm256_unpackhi_pd(a2, a3)])
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose_avx512(simd: pulp::x86::V4, square: Square<8>) -> Square<8> {
    use std::arch::x86_64::__m512d;
    let (avx, [r0, r1, r2, r3, r4, r5, r6, r7]): (_, [__m512d; 8]) = (simd.avx512f, pulp::cast(square));
    let pairs = |a, b| (avx._mm512_unpacklo_pd(a, b), avx._mm512_unpackhi_pd(a, b));
    let quarters = |a, b| (avx._mm512_shuffle_f64x2::<0x88>(a, b), avx._mm512_shuffle_f64x2::<0xdd>(a, b));
    let ((a0, a1), (a2, a3), (a4, a5), (a6, a7)) = (pairs(r0, r1), pairs(r2, r3), pairs(r4, r5), pairs(r6, r7));
    let ((b0, b2), (b1, b3), (b4, b6), (b5, b7)) =
        (quarters(a0, a2), quarters(a1, a3), quarters(a4, a6), quarters(a5, a7));
    let ((c0, c4), (c1, c5), (c2, c6), (c3, c7)) =
        (quarters(b0, b4), quarters(b1, b5), quarters(b2, b6), quarters(b3, b7));
    pulp::cast([c0, c1, c2, c3, c4, c5, c6, c7])
}
