//! Where each window starts and ends, and how old a row is in it.

use std::ops::Range;

use crate::{
    base::progress::Progress,
    data::design::{NEVER, Order},
    model::options::{Span, Window, Windowing},
    numeric::batch::{Columns, Source},
};

/// Rows are numbered in the grouped order.
#[derive(Clone, Copy)]
pub(super) struct Clock<'a> {
    instants: &'a [i64],
    window: Window,
    /// The instants' units in a second.
    per_second: f64,
    half_life: Option<Span>,
    /// Whatever walks over many rows stops once this is cancelled.
    pub progress: &'a Progress,
}

impl<'a> Clock<'a> {
    pub fn new(order: &'a Order, Windowing { window, half_life, .. }: Windowing, progress: &'a Progress) -> Self {
        Self {
            instants: &order.instants,
            window,
            per_second: order.units.per_second.unwrap_or(1.0),
            half_life,
            progress,
        }
    }

    pub fn expands(&self) -> bool {
        self.window == Window::Expanding
    }

    #[inline]
    pub fn decays(&self) -> bool {
        self.half_life.is_some()
    }

    /// The age of a row at the time of a later one.
    #[inline]
    pub fn half_lives(&self, row: usize, later: usize) -> f64 {
        match self.half_life {
            None => 0.0,
            Some(Span::Rows(rows)) => (later - row) as f64 / rows,
            Some(Span::Seconds(seconds)) => {
                self.instants[later].abs_diff(self.instants[row]) as f64 / (seconds * self.per_second)
            }
        }
    }

    /// The window of each of `rows`, which lie in `group`: the one that ends at the row's instant
    /// or, for a `forecast`, at the instant before. A row without an instant has an empty one.
    pub fn windows(&self, group: Range<usize>, rows: Range<usize>, forecast: bool) -> Vec<Range<usize>> {
        let instants = &self.instants[..group.end];
        // Each search goes on from the last, after one bisection for the first.
        let seek = |cursor: &mut Option<usize>, before: &dyn Fn(i64) -> bool| {
            let mut at = cursor
                .unwrap_or_else(|| group.start + instants[group.start..].partition_point(|&instant| before(instant)));
            while instants.get(at).is_some_and(|&instant| before(instant)) {
                at += 1;
            }
            *cursor.insert(at)
        };
        let (mut start, mut end) = (None, None);
        let window = |row: usize| {
            let now = instants[row];
            let end = seek(&mut end, &|instant| instant < now || (instant == now && !forecast && now != NEVER));
            let start = match self.window {
                _ if now == NEVER || end == group.start => end,
                Window::Expanding => group.start,
                Window::Rows(rows) => end.saturating_sub(rows).max(group.start),
                Window::Seconds(seconds) => {
                    // Taking off a hair keeps a row that is exactly as old as the window outside it.
                    let (last, span) = (instants[end - 1], seconds * self.per_second * (1.0 - 4.0 * f64::EPSILON));
                    seek(&mut start, &|instant| instant < last && last.abs_diff(instant) as f64 >= span)
                }
            };
            start..end
        };
        rows.map(window).collect()
    }
}

/// Weights times their decay, in the window whose last row is `last`.
pub(super) struct Decayed<'a> {
    pub clock: Clock<'a>,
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
            *weight = (weight.abs() * (-self.clock.half_lives(row, self.last)).exp2())
                .max(f64::MIN_POSITIVE)
                .copysign(*weight);
        }
    }
}
