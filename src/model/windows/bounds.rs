//! Where each window starts and ends.

use std::ops::Range;

use crate::{
    data::design::{NEVER, Order},
    model::options::{Span, Window, Windowing},
    numeric::drivers::windows::Decay,
};

/// Rows are numbered in the grouped order.
#[derive(Clone, Copy)]
pub(super) struct WindowBounds<'a> {
    instants: &'a [i64],
    window: Window,
    /// The instants' units in a second.
    per_second: f64,
    half_life: Option<Span>,
}

impl<'a> WindowBounds<'a> {
    pub fn new(order: &'a Order, Windowing { window, half_life, .. }: Windowing) -> Self {
        Self { instants: &order.instants, window, per_second: order.units.per_second.unwrap_or(1.0), half_life }
    }

    pub fn expands(&self) -> bool {
        self.window == Window::Expanding
    }

    pub fn decay(&self) -> Decay<'a> {
        match self.half_life {
            None => Decay::None,
            Some(Span::Rows(half_life)) => Decay::Rows { half_life },
            Some(Span::Seconds(seconds)) => {
                Decay::Time { half_life: seconds * self.per_second, instants: self.instants }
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
                    // A span that is shorter by a few roundings keeps a row that is exactly as old as the window outside it.
                    let (last, span) = (instants[end - 1], seconds * self.per_second * (1.0 - 4.0 * f64::EPSILON));
                    seek(&mut start, &|instant| instant < last && last.abs_diff(instant) as f64 >= span)
                }
            };
            start..end
        };
        rows.map(window).collect()
    }
}
