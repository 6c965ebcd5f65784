//! Changes to moments that read no rows again: merging two, adding one row, and decay.

use super::{ColumnMoments, Counts, Moments};
use crate::numeric::linalg::tolerances::{ROUNDOFF, TINY};

/// One row of the terms and the targets.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    /// Zero if the row is not usable.
    pub weight: f64,
    /// How many times the weight is halved.
    pub decay: f64,
    pub values: &'a [f64],
}

impl ColumnMoments {
    /// How far `other`'s mean lies above this one's.
    #[inline(always)]
    pub fn distance_to(&self, other: &Self) -> f64 {
        (other.shift - self.shift) + (other.offset - self.offset)
    }

    /// The update of Chan, Golub and LeVeque (1983) for one column: S = S₁ + S₂ + d²·w₁w₂/(w₁ + w₂).
    #[inline(always)]
    fn merge(&mut self, other: &Self, MergeWeights { other_fraction, self_fraction, between_weight }: MergeWeights) {
        let distance = self.distance_to(other);
        let between = between_weight * distance * distance;
        self.square += other.square + between;
        // The sum is rounded once, and the last term in four operations.
        self.error += other.error + ROUNDOFF * (self.square / 2.0 + 4.0 * between);
        // Values that differ by too little to square must not pass for a constant.
        if self.square < TINY && self.shift != other.shift && (other.shift - self.shift).powi(2) < TINY {
            self.square = f64::NAN;
        }
        // The heavier side's shift stays, so that the offset is small beside the standard deviation.
        if other_fraction > self_fraction {
            (self.shift, self.offset) = (other.shift, other.offset - distance * self_fraction);
        } else {
            self.offset += distance * other_fraction;
        }
    }
}

#[derive(Clone, Copy)]
struct MergeWeights {
    /// Each side's fraction of the whole weight.
    other_fraction: f64,
    self_fraction: f64,
    /// w₁w₂/(w₁ + w₂), which multiplies the product of the distances between the means.
    between_weight: f64,
}

impl Counts {
    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        Self {
            rows: self.rows + other.rows,
            weight: self.weight + other.weight,
            log_weight: self.log_weight + other.log_weight,
            negative_weight: self.negative_weight | other.negative_weight,
        }
    }

    #[inline(always)]
    fn merge(&mut self, other: &Self) -> MergeWeights {
        // Weights that have decayed to nothing must not make 0/0.
        let reciprocal = 1.0 / (self.weight + other.weight).max(f64::MIN_POSITIVE);
        let weights = MergeWeights {
            other_fraction: other.weight * reciprocal,
            self_fraction: self.weight * reciprocal,
            between_weight: self.weight * (other.weight * reciprocal),
        };
        *self = self.plus(*other);
        weights
    }

    /// Halves every weight so many times, and returns the factor.
    fn decay(&mut self, half_lives: f64) -> f64 {
        let factor = (-half_lives).exp2();
        self.weight *= factor;
        self.log_weight -= self.rows as f64 * half_lives * std::f64::consts::LN_2;
        factor
    }
}

/// Runs `$body` with the moments' sizes, which are constants for one target and a few terms. Windows take
/// several such steps for each row, and loops this short would cost more than their arithmetic.
macro_rules! unrolled {
    ($moments:expr, |$terms:ident, $width:ident| $body:block) => {
        unrolled!($moments, $terms, $width, $body, 1 2 3 4)
    };
    ($moments:expr, $terms:ident, $width:ident, $body:block, $($few:literal)*) => {
        match ($moments.terms, $moments.columns.len()) {
            $(($few, width) if width == $few + 1 => {
                let ($terms, $width): (usize, usize) = ($few, $few + 1);
                $body
            })*
            ($terms, $width) => $body,
        }
    };
}

impl Moments {
    /// Becomes the moments of no rows.
    pub fn clear(&mut self, terms: usize, width: usize) {
        self.begin(terms, Counts::default(), std::iter::repeat_n(ColumnMoments::default(), width));
        self.cross.fill(0.0);
    }

    /// `clone_from`, which keeps the allocations.
    #[inline]
    pub fn copy(&mut self, other: &Self) {
        (self.terms, self.counts) = (other.terms, other.counts);
        self.columns.resize(other.columns.len(), ColumnMoments::default());
        self.cross.resize(other.cross.len(), 0.0);
        unrolled!(self, |terms, width| {
            self.columns[..width].copy_from_slice(&other.columns[..width]);
            self.cross[..terms * width].copy_from_slice(&other.cross[..terms * width]);
        })
    }

    /// Adds the rows of `other` by Chan's formula, which subtracts nothing.
    #[inline(always)]
    pub fn merge(&mut self, other: &Self) {
        if self.counts.rows == 0 {
            self.copy(other);
        } else if other.counts.rows > 0 {
            let weights = self.counts.merge(&other.counts);
            self.combine(weights, |j| other.columns[j], Some(&other.cross));
        }
    }

    /// Adds one row.
    #[inline]
    pub fn push(&mut self, Row { weight, decay, values }: Row<'_>) {
        let column = |column: usize| ColumnMoments { shift: values[column], ..ColumnMoments::default() };
        if weight == 0.0 {
            return;
        }
        if self.counts.rows == 0 {
            self.columns.iter_mut().enumerate().for_each(|(index, moments)| *moments = column(index));
        }
        let mut counts = Counts { rows: 1, weight: weight.abs(), log_weight: 0.0, negative_weight: weight < 0.0 };
        if weight != 1.0 {
            counts.log_weight = counts.weight.ln();
        }
        if decay != 0.0 {
            counts.decay(decay);
        }
        let weights = self.counts.merge(&counts);
        self.combine(weights, column, None);
    }

    #[inline(always)]
    fn combine(&mut self, weights: MergeWeights, column: impl Fn(usize) -> ColumnMoments, cross: Option<&[f64]>) {
        self.scratch.resize(self.columns.len(), 0.0);
        unrolled!(self, |terms, width| {
            let (columns, distances) = (&mut self.columns[..width], &mut self.scratch[..width]);
            let (sums, cross) = (&mut self.cross[..terms * width], cross.map(|cross| &cross[..terms * width]));
            for j in 0..width {
                let other = column(j);
                distances[j] = columns[j].distance_to(&other);
                columns[j].merge(&other, weights);
                let (at, scaled_distance) = (j * terms, weights.between_weight * distances[j]);
                let products = sums[at..][..j.min(terms)].iter_mut().zip(&*distances);
                match cross {
                    Some(cross) => products
                        .zip(&cross[at..])
                        .for_each(|((sum, distance), other)| *sum += other + scaled_distance * distance),
                    None => products.for_each(|(sum, distance)| *sum += scaled_distance * distance),
                }
            }
        })
    }

    /// Halves every weight so many times.
    pub fn decay(&mut self, half_lives: f64) {
        let factor = self.counts.decay(half_lives);
        self.cross.iter_mut().for_each(|product| *product *= factor);
        for column in &mut self.columns {
            column.error = factor * (column.error + ROUNDOFF * column.square);
            column.square *= factor;
        }
    }
}
