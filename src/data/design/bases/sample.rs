//! The finite values of an expression in one group, which may be more than memory holds.

use std::ops::Range;

use rayon::prelude::*;

use super::measure_from;
use crate::{
    base::{progress::Progress, vectors::vectorised},
    data::{design::Values, formula::Expression},
    numeric::batch::segments,
};

/// The most rows that are held at once, which suits the second level of cache.
pub(super) const HELD_ROWS: usize = 1 << 14;

/// A longer group is cut into so many shares, whatever the threads, so that its sums round alike on every run.
const SHARES: usize = 32;

/// It gives its values as distances from `origin`.
pub(super) struct Sample<'a> {
    values: &'a Values,
    expression: &'a Expression<usize>,
    rows: Range<usize>,
    /// All of it, if it is short.
    held: Option<&'a [f64]>,
    progress: &'a Progress,
    /// The point of its range that is nearest to zero, so that no distance is larger, or coarser, than its value.
    pub origin: f64,
    pub extent: Extent,
}

#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub count: usize,
    pub low: f64,
    pub high: f64,
}

impl Extent {
    pub const NONE: Self = Self { count: 0, low: f64::INFINITY, high: f64::NEG_INFINITY };

    pub fn of(values: &[f64]) -> Self {
        let (chunks, rest) = values.as_chunks::<8>();
        let (lows, highs) = vectorised(
            #[inline(always)]
            || {
                let (mut lows, mut highs) = ([f64::INFINITY; 8], [f64::NEG_INFINITY; 8]);
                for chunk in chunks {
                    for lane in 0..8 {
                        lows[lane] = if chunk[lane] < lows[lane] { chunk[lane] } else { lows[lane] };
                        highs[lane] = if chunk[lane] > highs[lane] { chunk[lane] } else { highs[lane] };
                    }
                }
                (lows, highs)
            },
        );
        let low = lows.iter().chain(rest).fold(f64::INFINITY, |low, &value| if value < low { value } else { low });
        let high =
            highs.iter().chain(rest).fold(f64::NEG_INFINITY, |high, &value| if value > high { value } else { high });
        Self { count: values.len(), low, high }
    }

    pub fn join(self, other: Self) -> Self {
        Self { count: self.count + other.count, low: self.low.min(other.low), high: self.high.max(other.high) }
    }
}

impl<'a> Sample<'a> {
    /// `None` if no value is finite.
    pub fn new(
        values: &'a Values,
        expression: &'a Expression<usize>,
        rows: Range<usize>,
        held: &'a mut Vec<f64>,
        progress: &'a Progress,
    ) -> Option<Self> {
        let mut sample = Self { values, expression, rows, held: None, progress, origin: 0.0, extent: Extent::NONE };
        let is_short = sample.rows.len() <= HELD_ROWS;
        let Extent { count, low, high } = if is_short {
            sample.load(sample.rows.clone(), held);
            Extent::of(held)
        } else {
            sample.fold(&Extent::of, &Extent::join)
        };
        if count == 0 {
            return None;
        }
        sample.origin = 0.0_f64.clamp(low, high);
        sample.extent = Extent { count, low: low - sample.origin, high: high - sample.origin };
        let has_remainders = values.remainders(expression, 0..0).is_some();
        if is_short {
            if has_remainders {
                sample.load(sample.rows.clone(), held);
            } else {
                measure_from(sample.origin, held, None);
            }
            sample.held = Some(held);
        }
        if has_remainders {
            sample.extent = sample.fold(&Extent::of, &Extent::join);
        }
        Some(sample)
    }

    fn load(&self, rows: Range<usize>, out: &mut Vec<f64>) {
        out.resize(rows.len(), 0.0);
        self.values.read(self.expression, rows.clone(), out);
        if self.extent.count > 0 {
            measure_from(self.origin, out, self.values.remainders(self.expression, rows).as_deref());
        }
        if !out.iter().fold(true, |finite, value| finite & value.is_finite()) {
            out.retain(|value| value.is_finite());
        }
    }

    /// Joins, in order, what `map` makes of each stretch. After a cancellation it sees no more values.
    pub fn fold<T: Send>(&self, map: &(dyn Fn(&[f64]) -> T + Sync), join: &(dyn Fn(T, T) -> T + Sync)) -> T {
        if let Some(held) = self.held {
            return map(held);
        }
        let of_share = |share: Range<usize>| {
            let mut stretch = Vec::new();
            let of_rows = |rows| {
                self.load(rows, &mut stretch);
                map(&stretch)
            };
            segments(share, HELD_ROWS).take_while(|_| self.progress.advance(0).is_ok()).map(of_rows).reduce(join)
        };
        let shares: Vec<_> = segments(self.rows.clone(), self.rows.len().div_ceil(SHARES)).collect();
        let shares: Vec<Option<T>> = shares.into_par_iter().map(of_share).collect();
        shares.into_iter().flatten().reduce(join).unwrap_or_else(|| map(&[]))
    }

    /// A power of two that brings the largest distance to between a half and one.
    pub fn unit(&self) -> f64 {
        libm::ldexp(1.0, -libm::frexp(self.extent.high.max(-self.extent.low)).1.max(-1000))
    }

    /// How far apart two values may be that differ only by the rounding of the input.
    pub fn rounding(&self) -> f64 {
        self.values.epsilon(self.expression) * (self.origin.abs() + self.extent.high.max(-self.extent.low))
    }
}
