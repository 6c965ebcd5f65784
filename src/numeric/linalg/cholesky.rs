//! Cholesky factors.

use crate::base::lanes::Lane;

#[inline(always)]
pub(crate) fn add_multiple<V: Lane>(sum: &mut [V], factor: V, values: &[V]) {
    for (sum, &value) in sum.iter_mut().zip(values) {
        *sum = *sum + factor * value;
    }
}

/// Takes multiples of four columns at once, so that a wide `sum` is read and written a quarter as often.
#[inline(always)]
fn subtract_four<V: Lane>(sum: &mut [V], factors: [V; 4], columns: &[V], stride: usize) {
    let length = sum.len();
    let (a, b) = (&columns[..length], &columns[stride..][..length]);
    let (c, d) = (&columns[2 * stride..][..length], &columns[3 * stride..][..length]);
    for row in 0..length {
        sum[row] =
            sum[row] - ((factors[0] * a[row] + factors[1] * b[row]) + (factors[2] * c[row] + factors[3] * d[row]));
    }
}

/// Takes the four finished columns from `i` out of column `j`, in L and in its inverse.
#[inline(always)]
fn eliminate_four<V: Lane>(lower: &mut [V], inverse: &mut [V], terms: usize, i: usize, j: usize) {
    let ((earlier, own), (inverted, inverting)) = (lower.split_at_mut(j * terms), inverse.split_at_mut(j * terms));
    let earlier = &earlier[i * terms + j..];
    let factors = [earlier[0], earlier[terms], earlier[2 * terms], earlier[3 * terms]];
    subtract_four(&mut own[j..terms], factors, earlier, terms);
    subtract_four(&mut inverting[..i + 4], factors, &inverted[i * terms..], terms);
}

/// Turns the lower triangle of C into L, and the zeros of `inverse` into L⁻ᵀ with zero columns where `kept`
/// is zero. A matrix that is not definite leaves NaN or infinity. Unlike a general solve it skips the
/// inverse's known zeros, which are two thirds of the work.
#[inline(always)]
pub(crate) fn decompose<V: Lane>(lower: &mut [V], inverse: &mut [V], kept: &[V]) {
    // So many columns share one reading of all the earlier ones, which in a wide factor come from memory.
    const PANEL: usize = 16;
    let terms = kept.len();
    for j in 0..terms {
        let start = j - j % PANEL;
        if j == start {
            for four in 0..j / 4 {
                for later in j..terms.min(j + PANEL) {
                    eliminate_four(lower, inverse, terms, 4 * four, later);
                }
            }
        }
        for four in start / 4..j / 4 {
            eliminate_four(lower, inverse, terms, 4 * four, j);
        }
        let ((earlier, own), (inverted, inverting)) = (lower.split_at_mut(j * terms), inverse.split_at_mut(j * terms));
        let own = &mut own[j..terms];
        for i in j - j % 4..j {
            let factor = earlier[i * terms + j] * -1.0;
            add_multiple(own, factor, &earlier[i * terms + j..]);
            add_multiple(&mut inverting[..=i], factor, &inverted[i * terms..]);
        }
        own[0] = own[0].sqrt();
        inverting[j] = kept[j] / own[0];
        let reciprocal = inverting[j];
        for value in &mut own[1..] {
            *value = *value * reciprocal;
        }
        for value in &mut inverting[..j] {
            *value = *value * reciprocal;
        }
    }
}
