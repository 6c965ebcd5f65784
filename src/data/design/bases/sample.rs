//! The finite values of an expression in one group, which may be more than memory holds.

use std::ops::Range;

use super::measure_from;
use crate::{
    base::{parallel::spread, progress::Progress, vectors::vectorised},
    data::{design::Values, formula::Expression},
    numeric::batch::segments,
};

/// The most rows that are held at once, so that they fit in the L2 cache.
pub(super) const HELD_ROWS: usize = 1 << 14;

/// A longer group is split into this many chunks whatever the number of threads, so that its sums round alike on every
/// run.
const CHUNKS: usize = 32;

/// One group's finite values of an expression, as distances from `origin`.
pub(super) struct GroupValues<'a> {
    values: &'a Values,
    expression: &'a Expression<usize>,
    rows: Range<usize>,
    /// All the distances, if the group is short enough to hold them.
    held: Option<&'a [f64]>,
    progress: &'a Progress,
    /// The point of its range that is nearest to zero, so that no distance is larger, or coarser, than its value.
    pub origin: f64,
    pub extent: ValueRange,
}

#[derive(Clone, Copy)]
pub(super) struct ValueRange {
    pub count: usize,
    pub low: f64,
    pub high: f64,
    /// Not finite if any value is not.
    pub sum: f64,
}

impl ValueRange {
    const NONE: Self = Self { count: 0, low: f64::INFINITY, high: f64::NEG_INFINITY, sum: 0.0 };

    pub fn of(values: &[f64]) -> Self {
        let (chunks, rest) = values.as_chunks::<8>();
        vectorised(
            #[inline(always)]
            || {
                let (mut lows, mut highs, mut sums) = ([Self::NONE.low; 8], [Self::NONE.high; 8], [0.0; 8]);
                for chunk in chunks {
                    for lane in 0..8 {
                        lows[lane] = if lows[lane] < chunk[lane] { lows[lane] } else { chunk[lane] };
                        highs[lane] = if highs[lane] > chunk[lane] { highs[lane] } else { chunk[lane] };
                        sums[lane] += chunk[lane];
                    }
                }
                let mut all = Self { count: values.len(), ..Self::NONE };
                for lane in 0..8 {
                    all = all.join(Self { count: 0, low: lows[lane], high: highs[lane], sum: sums[lane] });
                }
                rest.iter().fold(all, |all, &value| all.join(Self { count: 0, low: value, high: value, sum: value }))
            },
        )
    }

    fn of_finite(values: &[f64]) -> Self {
        let all = Self::of(values);
        if all.sum.is_finite() {
            all
        } else {
            Self::of(&Vec::from_iter(values.iter().copied().filter(|value| value.is_finite())))
        }
    }

    #[inline(always)]
    pub fn join(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            low: if self.low < other.low { self.low } else { other.low },
            high: if self.high > other.high { self.high } else { other.high },
            sum: self.sum + other.sum,
        }
    }
}

impl<'a> GroupValues<'a> {
    /// `None` if no value is finite.
    pub fn new(
        values: &'a Values,
        expression: &'a Expression<usize>,
        rows: Range<usize>,
        room: &'a mut Vec<f64>,
        progress: &'a Progress,
    ) -> Option<Self> {
        let mut sample = Self { values, expression, rows, held: None, progress, origin: 0.0, extent: ValueRange::NONE };
        let (rows, mut lent) = (sample.rows.clone(), None);
        let ValueRange { count, low, high, sum } = if rows.len() <= HELD_ROWS {
            lent = sample.load(rows.clone(), room);
            ValueRange::of_finite(lent.unwrap_or(room))
        } else {
            sample.fold(&ValueRange::of_finite, &ValueRange::join)
        };
        if count == 0 {
            return None;
        }
        let origin = 0.0_f64.clamp(low, high);
        (sample.origin, sample.extent) =
            (origin, ValueRange { count, low: low - origin, high: high - origin, sum: sum - origin * count as f64 });
        if rows.len() <= HELD_ROWS {
            sample.held = Some(sample.measure(rows, lent, room));
        }
        if values.remainders(expression, 0..0).is_some() {
            sample.extent = sample.fold(&ValueRange::of, &ValueRange::join);
        }
        Some(sample)
    }

    /// Reads some rows. Returns them if they can be borrowed, and otherwise copies them to `room`.
    fn load(&self, rows: Range<usize>, room: &mut Vec<f64>) -> Option<&'a [f64]> {
        self.values.borrow(self.expression, rows.clone()).or_else(|| {
            room.resize(rows.len(), 0.0);
            self.values.read(self.expression, rows, room);
            None
        })
    }

    /// The finite distances of rows that were loaded; until the extent is known, the values as they are.
    fn measure<'b>(&self, rows: Range<usize>, lent: Option<&'b [f64]>, room: &'b mut Vec<f64>) -> &'b [f64] {
        let is_whole = self.extent.count == self.rows.len();
        match lent {
            _ if self.extent.count == 0 => return lent.unwrap_or(room),
            Some(lent) if is_whole && self.origin == 0.0 => return lent,
            Some(lent) => lent.clone_into(room),
            None => {}
        }
        measure_from(self.origin, room, self.values.remainders(self.expression, rows).as_deref());
        if !is_whole {
            room.retain(|value| value.is_finite());
        }
        room
    }

    /// Applies `map` to each segment of the values, and reduces the results in order with `join`. It stops early if the
    /// job is cancelled.
    pub fn fold<T: Send>(&self, map: &(dyn Fn(&[f64]) -> T + Sync), join: &(dyn Fn(T, T) -> T + Sync)) -> T {
        if let Some(held) = self.held {
            return map(held);
        }
        let of_chunk = |chunk: Range<usize>| {
            let mut room = Vec::new();
            let of_rows = |rows: Range<usize>| map(self.measure(rows.clone(), self.load(rows, &mut room), &mut room));
            segments(chunk, HELD_ROWS).take_while(|_| self.progress.proceed().is_ok()).map(of_rows).reduce(join)
        };
        let chunks: Vec<_> = segments(self.rows.clone(), self.rows.len().div_ceil(CHUNKS)).collect();
        let chunks: Vec<Option<T>> = spread(chunks).map(of_chunk);
        chunks.into_iter().flatten().reduce(join).unwrap_or_else(|| map(&[]))
    }

    /// A power of two that brings the largest distance to between a half and one.
    pub fn unit(&self) -> f64 {
        let exponent = (self.extent.high.max(-self.extent.low).to_bits() >> 52 & 0x7ff).clamp(23, 2044);
        f64::from_bits((2045 - exponent) << 52)
    }

    /// How far apart two values may be that differ only by the rounding of the input.
    pub fn rounding(&self) -> f64 {
        self.values.epsilon(self.expression) * (self.origin.abs() + self.extent.high.max(-self.extent.low))
    }
}
