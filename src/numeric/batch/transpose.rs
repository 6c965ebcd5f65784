//! Rows to columns, a square of eight at a time.

use std::{array::from_fn, ops::Range};

use super::{Float, ahead::prefetch};

const SIDE: usize = 8;
type Square = [[f64; SIDE]; SIDE];

/// Writes `columns` of `rows`, from `values` with `width` to a row, to `out` column after column.
pub(super) fn transpose<T: Float>(
    values: &[T],
    width: usize,
    columns: Range<usize>,
    rows: Range<usize>,
    out: &mut [f64],
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V4::try_new() {
        return simd.vectorize(
            #[inline(always)]
            || {
                by_squares(
                    values,
                    width,
                    columns,
                    rows,
                    out,
                    #[inline(always)]
                    |square| turn_avx512(simd, square),
                )
            },
        );
    }
    crate::base::vectors::vectorised(
        #[inline(always)]
        || {
            by_squares(
                values,
                width,
                columns,
                rows,
                out,
                #[inline(always)]
                |square| from_fn(|column| from_fn(|row| square[row][column])),
            )
        },
    );
}

#[inline(always)]
fn by_squares<T: Float>(
    values: &[T],
    width: usize,
    columns: Range<usize>,
    rows: Range<usize>,
    out: &mut [f64],
    turn: impl Fn(Square) -> Square,
) {
    let length = rows.len();
    // A square reads eight values from each row even where fewer are wanted, so the array's last
    // rows cannot be in one.
    let readable = (values.len() + 1).saturating_sub(columns.end + SIDE).div_ceil(width).saturating_sub(rows.start);
    let squared = length.min(readable) / SIDE * SIDE;
    for at in (0..squared).step_by(SIDE) {
        for first in (0..columns.len()).step_by(SIDE) {
            let band = &values[(rows.start + at) * width + columns.start + first..];
            let mut square = [[0.0; SIDE]; SIDE];
            for (row, line) in square.iter_mut().enumerate() {
                line.iter_mut().zip(&band[row * width..][..SIDE]).for_each(|(out, &value)| *out = value.into());
                // The processor cannot guess at a few columns of long rows.
                if columns.len() < width {
                    prefetch(band.as_ptr().wrapping_add((row + 2 * SIDE) * width).cast());
                } else if row % 2 == 0 {
                    // A share of the next window, so that memory is busy during this stage too.
                    prefetch(band.as_ptr().wrapping_add((row + length) * width).cast());
                }
            }
            for (index, column) in turn(square).iter().enumerate() {
                if first + index < columns.len() {
                    out[(first + index) * length + at..][..SIDE].copy_from_slice(column);
                }
            }
        }
    }
    for at in squared..length {
        for (column, &value) in values[(rows.start + at) * width..][columns.clone()].iter().enumerate() {
            out[column * length + at] = value.into();
        }
    }
}

/// Compilers do not find these 24 shuffles, and move 64 single values instead.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn turn_avx512(simd: pulp::x86::V4, square: Square) -> Square {
    use std::arch::x86_64::__m512d;
    let (avx, [r0, r1, r2, r3, r4, r5, r6, r7]): (_, [__m512d; SIDE]) = (simd.avx512f, pulp::cast(square));
    let pairs = |a, b| (avx._mm512_unpacklo_pd(a, b), avx._mm512_unpackhi_pd(a, b));
    let quarters = |a, b| (avx._mm512_shuffle_f64x2::<0x88>(a, b), avx._mm512_shuffle_f64x2::<0xdd>(a, b));
    let ((a0, a1), (a2, a3), (a4, a5), (a6, a7)) = (pairs(r0, r1), pairs(r2, r3), pairs(r4, r5), pairs(r6, r7));
    let ((b0, b2), (b1, b3), (b4, b6), (b5, b7)) =
        (quarters(a0, a2), quarters(a1, a3), quarters(a4, a6), quarters(a5, a7));
    let ((c0, c4), (c1, c5), (c2, c6), (c3, c7)) =
        (quarters(b0, b4), quarters(b1, b5), quarters(b2, b6), quarters(b3, b7));
    pulp::cast([c0, c1, c2, c3, c4, c5, c6, c7])
}
