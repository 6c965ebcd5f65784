//! Which rows have a window, and where each window starts and ends.

use std::{borrow::Cow, ops::Range};

use rayon::prelude::*;

use crate::{
    base::parallel::split_mut,
    data::{
        design::{NEVER, Order},
        groups::Groups,
        labels::Calendar,
    },
    model::options::{Span, Step, Window, Windowing},
    numeric::drivers::windows::Decay,
};

/// Rows are numbered in the grouped order.
pub(super) struct WindowBounds<'a> {
    order: &'a Order,
    /// For each row, the latest local time in its group so far. Unlike the local times, these never fall.
    latest: Cow<'a, [i64]>,
    calendar: Option<Calendar>,
    window: Window,
    /// The instants' units in a second.
    per_second: f64,
    half_life: Option<Span>,
    /// With a step, the rows whose windows are fitted. Each is the last of its instant.
    listed: Option<Vec<usize>>,
}

impl<'a> WindowBounds<'a> {
    pub fn new(order: &'a Order, groups: &Groups, Windowing { window, half_life, step, .. }: Windowing) -> Self {
        let mut latest = Cow::from(order.local());
        if order.is_zoned() {
            let lengths = (0..groups.len()).map(|group| groups.rows_of(group).len());
            split_mut(latest.to_mut(), lengths).into_par_iter().for_each(|times| {
                (1..times.len()).for_each(|row| times[row] = times[row].max(times[row - 1]));
            });
        }
        let (calendar, per_second) = (order.units.calendar(), order.units.per_second.unwrap_or(1.0));
        let bounds = Self { order, latest, calendar, window, per_second, half_life, listed: None };
        let listed = step.map(|step| {
            (0..groups.len())
                .into_par_iter()
                .flat_map_iter(|group| bounds.last_rows(groups.rows_of(group), step))
                .collect()
        });
        Self { listed, ..bounds }
    }

    /// A group's last row in each step. A row without an instant is in none.
    fn last_rows(&self, group: Range<usize>, step: Step) -> impl Iterator<Item = usize> {
        let times = &self.latest[..self.end_of_times(&group)];
        let (mut start, mut length) = (group.start, 1);
        std::iter::from_fn(move || {
            let &time = times.get(start)?;
            let before = |next: Option<i64>| {
                next.map_or(times.len(), |next| seek(times, start + length, start, |own| own < next))
            };
            let end = match step {
                Step::Rows(rows) => times.len().min(start + rows as usize),
                Step::Days(days) => before(self.calendar?.next_days(time, days)),
                Step::Months(months) => before(self.calendar?.next_months(time, months)),
            };
            // Text may spell one instant in two zones.
            let instants = &self.order.instants[..times.len()];
            let end = seek(instants, end, end, |own| own == instants[end - 1]);
            (start, length) = (end, end - start);
            Some(end - 1)
        })
    }

    /// The end of those of a group's rows that have an instant.
    fn end_of_times(&self, group: &Range<usize>) -> usize {
        seek(&self.order.instants[..group.end], group.end, group.start, |instant| instant != NEVER)
    }

    pub fn expands(&self) -> bool {
        self.window == Window::Expanding
    }

    pub fn decay(&self) -> Decay<'a> {
        match self.half_life {
            None => Decay::None,
            Some(Span::Rows(half_life)) => Decay::Rows { half_life },
            Some(Span::Seconds(seconds)) => {
                Decay::Time { half_life: seconds * self.per_second, instants: &self.order.instants }
            }
        }
    }

    /// The end of the rows from `start` that have at most so many `windows`, or that have reached so many `rows`. It
    /// follows a row that has a window, unless it is the table's end or lies beyond that.
    pub fn reach(&self, start: usize, windows: usize, rows: usize) -> usize {
        let Some(listed) = &self.listed else { return start + windows.min(rows) };
        let [first, by_rows] =
            [start, start + rows.saturating_sub(1)].map(|row| listed.partition_point(|&own| own < row));
        listed.get(by_rows.min(first + windows.saturating_sub(1))).map_or(self.order.instants.len(), |last| last + 1)
    }

    /// The windows that belong to some `rows` of a `group`, and the row that each belongs to.
    ///
    /// A window ends at its row's instant. For a `forecast` it is the last one before that instant, and also serves the
    /// rows up to the next window's. A row without an instant has an empty one.
    pub fn windows(&self, group: Range<usize>, rows: Range<usize>, forecast: bool) -> (Vec<usize>, Vec<Range<usize>>) {
        let (instants, timed) = (&self.order.instants[..group.end], self.end_of_times(&group));
        let (origins, ends): (Vec<usize>, Vec<usize>) = match &self.listed {
            None => {
                let mut end = rows.start;
                let end_of = |row: usize| {
                    let now = instants[row];
                    end =
                        seek(instants, end, group.start, |own| own < now || (own == now && !forecast && now != NEVER));
                    (row, end)
                };
                rows.map(end_of).unzip()
            }
            Some(listed) => {
                let [first, end] = [rows.start, rows.end].map(|row| listed.partition_point(|&own| own < row));
                let own = listed[first..end].iter();
                if forecast {
                    let earlier = listed[..first].last().map_or(0, |last| last + 1).max(group.start);
                    let later = own.map(|last| (last + 1, last + 1)).filter(|(origin, _)| *origin < rows.end);
                    [(rows.start, earlier)].into_iter().chain(later).unzip()
                } else {
                    own.map(|&last| (last, last + 1)).unzip()
                }
            }
        };
        let mut start = group.start;
        let window = |(&origin, end): (&usize, usize)| {
            if origin >= timed || end == group.start {
                return end..end;
            }
            start = self.start_of(group.start..end, start);
            start..end
        };
        let windows = origins.iter().zip(ends).map(window).collect();
        (origins, windows)
    }

    /// The first of `rows` that is in the window of their last. It is sought near the `guess`.
    #[inline]
    pub fn start_of(&self, rows: Range<usize>, guess: usize) -> usize {
        let last = rows.end - 1;
        match self.window {
            Window::Expanding => rows.start,
            Window::Rows(count) => rows.end.saturating_sub(count).max(rows.start),
            Window::Seconds(seconds) => {
                let instants = &self.order.instants[..rows.end];
                // A span that is shorter by a few roundings keeps a row that is exactly as old as the window outside it.
                let (last, span) = (instants[last], seconds * self.per_second * (1.0 - 4.0 * f64::EPSILON));
                seek(instants, guess, rows.start, |own| own < last && last.abs_diff(own) as f64 >= span)
            }
            Window::Months(months) => {
                let edge = self.calendar.and_then(|calendar| calendar.months_before(self.order.local()[last], months));
                edge.map_or(rows.start, |edge| seek(&self.latest[..last], guess, rows.start, |own| own <= edge))
            }
        }
    }
}

/// The partition point of `times[first..]`, by a galloping search from a `guess`.
#[inline]
fn seek(times: &[i64], guess: usize, first: usize, is_before: impl Fn(i64) -> bool) -> usize {
    let (mut low, mut stride) = (guess.min(times.len()), 1);
    let mut high = low;
    while low > first && !is_before(times[low - 1]) {
        (low, high, stride) = (low.saturating_sub(stride).max(first), low - 1, 2 * stride);
    }
    while times.get(high).is_some_and(|&time| is_before(time)) {
        (low, high, stride) = (high + 1, times.len().min(high + stride), 2 * stride);
    }
    low + times[low..high].partition_point(|&time| is_before(time))
}
