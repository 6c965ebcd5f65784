//! Exponential decay of the rows' weights with their age.

use std::ops::Range;

use crate::numeric::batch::{Columns, Source};

/// After how long a row's weight is halved.
#[derive(Clone, Copy)]
pub(crate) enum Decay<'a> {
    None,
    Rows {
        half_life: f64,
    },
    /// `half_life` is in the units of `instants`, which has the time of each row.
    Time {
        half_life: f64,
        instants: &'a [i64],
    },
}

impl Decay<'_> {
    #[inline]
    pub(super) fn is_some(&self) -> bool {
        !matches!(self, Self::None)
    }

    /// The age of a row at the time of a later one, in half-lives.
    #[inline]
    pub(super) fn half_lives(&self, row: usize, later: usize) -> f64 {
        match *self {
            Self::None => 0.0,
            Self::Rows { half_life } => (later - row) as f64 / half_life,
            Self::Time { half_life, instants } => instants[later].abs_diff(instants[row]) as f64 / half_life,
        }
    }
}

/// Weights times their decay, in the window whose last row is `last`.
pub(super) struct Decayed<'a> {
    pub decay: Decay<'a>,
    pub last: usize,
    pub weights: Option<Columns<'a>>,
}

impl Source for Decayed<'_> {
    fn width(&self) -> usize {
        1
    }

    fn rows(&self, _: usize) -> usize {
        self.last + 1
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        match &self.weights {
            Some(weights) => weights.0.read(columns, rows.clone(), out),
            None => out.fill(1.0),
        }
        for (weight, row) in out.iter_mut().zip(rows).filter(|(weight, _)| weight.is_finite() && **weight != 0.0) {
            // A row counts however old it is, so its weight must not underflow to zero.
            *weight = (weight.abs() * (-self.decay.half_lives(row, self.last)).exp2())
                .max(f64::MIN_POSITIVE)
                .copysign(*weight);
        }
    }
}
