//! Exponential decay of the rows' weights with their age.

use std::ops::Range;

use crate::numeric::batch::{Batch, Columns, TEXT_EPSILON};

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

impl<'a> Decay<'a> {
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

    /// A batch with a group for each of the `windows`, whose weights have decayed to the time of its last row.
    pub(super) fn stack(self, batch: &Batch<'a>, windows: &'a [Range<usize>]) -> Batch<'a> {
        let ends = windows.iter().scan(0, |end, window| {
            *end += window.len();
            Some(*end)
        });
        let start = |group: usize| windows[group].start;
        let mut stacked = batch.restacked([0].into_iter().chain(ends).collect(), start);
        let weights = batch.weights.clone();
        let read = move |group: usize, columns, rows: Range<usize>, out: &mut [f64]| {
            match &weights {
                Some(weights) => weights.0.read(columns, rows.clone(), out),
                None => out.fill(1.0),
            }
            for (weight, row) in out.iter_mut().zip(rows).filter(|(weight, _)| weight.is_finite() && **weight != 0.0) {
                // A row counts however old it is, so its weight must not underflow to zero.
                let factor = (-self.half_lives(row, windows[group].end - 1)).exp2();
                *weight = (weight.abs() * factor).max(f64::MIN_POSITIVE).copysign(*weight);
            }
        };
        if self.is_some() {
            stacked.weights = Some(Columns::stacked(&stacked.offsets, start, vec![TEXT_EPSILON], read));
        }
        stacked
    }
}
