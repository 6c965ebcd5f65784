//! Finds the earlier row that a lag stands for.

use std::collections::VecDeque;

use arrow_array::ArrayRef;
use rayon::prelude::*;

use super::{NEVER, Order, levels::CodedLabels, numbers::gather};
use crate::{
    base::{
        error::{Result, refuse},
        parallel::split_mut,
        text::{option_value, quote, with_noun},
    },
    data::{
        formula::Lag,
        groups::Groups,
        labels::{Calendar, Collation, TimeUnits},
    },
};

/// The gaps between rows from which the data's step is told.
const SAMPLED_GAPS: usize = 10_000;

/// A lag in the units of one order.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    Rows(i64),
    /// `None` if no two instants can lie so far apart.
    Instants(Option<i64>),
    /// Between local times.
    Months(Calendar, u32),
}

impl Reach {
    pub fn new(lag: Lag, units @ TimeUnits { per_second, per_step, .. }: TimeUnits) -> Result<Self> {
        Ok(match (lag, per_step, per_second) {
            (Lag::Rows(rows), ..) => Self::Rows(rows.into()),
            (Lag::Months(months), ..) => Self::Months(units.counting_months(months, "a lag")?, months),
            (Lag::Steps(steps), Some(per_step), _) => Self::Instants(per_step.checked_mul(steps.into())),
            (Lag::Steps(steps), None, Some(_)) => refuse!(
                "dates and times have no step for a lag to count; write lag(x, \"{steps}d\") for a length of time, or lag(x, rows={steps}) for an earlier row however old"
            ),
            (Lag::Steps(steps), None, None) => refuse!(
                "a lag counts whole numbers or periods, with weeks as ISO numbers them, and these are not; write lag(x, rows={steps}) for an earlier row however old"
            ),
            (Lag::Seconds(seconds), _, Some(per_second)) => {
                let (units, whole) = (seconds * per_second, (seconds * per_second).round());
                let is_whole = (units - whole).abs() <= 4.0 * f64::EPSILON * units && whole < i64::MAX as f64;
                Self::Instants(is_whole.then_some(whole as i64))
            }
            (Lag::Seconds(_), _, None) => {
                refuse!(
                    "a lag in time needs dates or times to order by, and these are not; write lag(x, 1) or lag(x, rows=1)"
                )
            }
        })
    }

    /// For each of one series' rows, how many rows earlier the wanted one is, or zero if there is none. The `times` that
    /// are not [`NEVER`] must rise, except where a local clock is set back.
    pub fn distances(self, times: impl Iterator<Item = i64> + Clone) -> impl Iterator<Item = u32> {
        let places = times.scan(0, move |count, time| {
            *count += i64::from(time != NEVER);
            Some((time != NEVER).then_some(if let Self::Rows(_) = self { *count } else { time }))
        });
        // The wanted time moves back by under a day at the end of a month, and by under a day when a clock is set back.
        let slack = if let Self::Months(Calendar::Dates { per_day }, _) = self { 2 * per_day } else { 0 };
        let mut unread = places.clone().enumerate().filter_map(|(row, place)| Some((row, place?)));
        // The rows near the wanted time, with rising times. Of an hour that a clock repeats, it has the first pass.
        let mut near = VecDeque::<(usize, i64)>::new();
        let mut find = move |place: Option<i64>| {
            let wanted = match self {
                Self::Rows(length) => place?.checked_sub(length),
                Self::Instants(length) => place?.checked_sub(length?),
                Self::Months(calendar, months) => calendar.months_before(place?, months),
            }?;
            while near.back().is_none_or(|last| last.1 < wanted) {
                let next = unread.next()?;
                if near.back().is_none_or(|last| last.1 < next.1) {
                    near.push_back(next);
                }
                while near.len() > 1 && near[0].1 < wanted.saturating_sub(slack) {
                    near.pop_front();
                }
            }
            near.binary_search_by_key(&wanted, |own| own.1).ok().map(|at| near[at].0)
        };
        places.enumerate().map(move |(row, place)| find(place).map_or(0, |earlier| row.saturating_sub(earlier) as u32))
    }
}

/// The grouped rows of each label of a panel, in the order of time. A row without a label is in none.
pub(super) struct Panels {
    rows: Vec<u32>,
    lengths: Vec<usize>,
}

impl Panels {
    /// Refuses two rows of one panel at one time.
    pub fn new(name: &str, pieces: &[ArrayRef], collation: Collation, order: &Order, groups: &Groups) -> Result<Self> {
        let CodedLabels { labels, codes } = CodedLabels::new(pieces, pieces.len(), collation)?;
        let mut grouped = vec![0; groups.rows()];
        let codes = groups.arranged::<u32>(codes.into_iter().map(Into::into).collect());
        gather(&codes, groups, 0..grouped.len(), &mut grouped, |code| code);
        // A counting sort by label.
        let labelled = || (0..).zip(&grouped).filter(|&(_, &code)| (code as usize) < labels.len());
        let mut lengths = vec![0; labels.len()];
        labelled().for_each(|(_, &code)| lengths[code as usize] += 1);
        let mut next =
            Vec::from_iter(lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))));
        let mut rows = vec![0_u32; lengths.iter().sum()];
        for (row, &code) in labelled() {
            rows[next[code as usize]] = row;
            next[code as usize] += 1;
        }
        let time = |row: u32| order.instants[row as usize];
        let tie =
            split_mut(&mut rows, lengths.iter().copied()).into_par_iter().enumerate().find_map_first(|(code, rows)| {
                rows.sort_by_key(|&row| time(row));
                let pair = rows.windows(2).find(|pair| time(pair[0]) == time(pair[1]) && time(pair[0]) != NEVER)?;
                Some((code, pair[0] as usize))
            });
        if let Some((code, row)) = tie {
            let (label, time) = (quote(&labels.names()?[code]), order.quoted(groups, row)?);
            refuse!("two rows of the panel {} = {label} have the time {time}, so a lag could mean either", quote(name));
        }
        Ok(Self { rows, lengths })
    }

    fn each(&self) -> impl Iterator<Item = &[u32]> {
        let mut rest = &self.rows[..];
        self.lengths.iter().filter_map(move |&length| rest.split_off(..length))
    }
}

impl Order {
    /// For each grouped row, how many rows before it the lagged one stands, or zero if there is none. In a panel it may
    /// stand after it.
    pub(super) fn distances(&self, lag: Lag, groups: &Groups, panels: Option<&Panels>) -> Result<Vec<i32>> {
        if i32::try_from(groups.rows()).is_err() {
            refuse!("{} rows are too many to find lags among at once", groups.rows());
        }
        let mut distances = vec![0; groups.rows()];
        if self.is_unknown() {
            return Ok(distances);
        }
        let (reach, times) = (Reach::new(lag, self.units)?, self.times_for(lag));
        let Some(panels) = panels else {
            let chunks = split_mut(&mut distances, (0..groups.len()).map(|group| groups.rows_of(group).len()));
            chunks.into_par_iter().enumerate().for_each(|(group, out)| {
                let found = reach.distances(times[groups.rows_of(group)].iter().copied());
                out.iter_mut().zip(found).for_each(|(out, distance)| *out = distance as i32);
            });
            return Ok(distances);
        };
        let of_panel = |rows: &[u32]| {
            let found = reach.distances(rows.iter().map(|&row| times[row as usize])).enumerate();
            Vec::from_iter(found.map(|(at, back)| rows[at] as i32 - rows[at - back as usize] as i32))
        };
        let found: Vec<Vec<i32>> = Vec::from_iter(panels.each()).into_par_iter().map(of_panel).collect();
        panels.rows.iter().zip(found.into_iter().flatten()).for_each(|(&row, back)| distances[row as usize] = back);
        Ok(distances)
    }

    /// The times that [`Reach::distances`] needs for a lag.
    fn times_for(&self, lag: Lag) -> &[i64] {
        if let Lag::Months(_) = lag { self.local() } else { &self.instants }
    }

    /// A note for a lag that finds no row, which names the median gap between the rows of a series.
    pub(super) fn explain_no_lag(&self, groups: &Groups, panels: Option<&Panels>) -> Option<String> {
        let gap = |(earlier, later): (i64, i64)| (later != NEVER).then(|| later.abs_diff(earlier));
        let time = |row: u32| self.instants[row as usize];
        let of_groups = (0..groups.len()).flat_map(|group| self.instants[groups.rows_of(group)].windows(2));
        let gaps = match panels {
            None => of_groups.filter_map(|pair| gap((pair[0], pair[1]))).take(SAMPLED_GAPS).collect(),
            Some(panels) => {
                let pairs = panels.each().flat_map(|rows| rows.windows(2));
                pairs.filter_map(|pair| gap((time(pair[0]), time(pair[1])))).take(SAMPLED_GAPS).collect()
            }
        };
        missing_lag_note(gaps, self.units)
    }
}

/// Says which step the data has, from some `gaps` between the rows of a series.
pub(crate) fn missing_lag_note(mut gaps: Vec<u64>, units: TimeUnits) -> Option<String> {
    gaps.sort_unstable();
    let gap = *gaps.get(gaps.len() / 2)? as f64;
    let (step, lag) = match (units.per_step, units.per_second) {
        (Some(per_step), _) => [(); 2].map(|()| option_value(gap / per_step as f64)).into(),
        (None, per_second) => {
            let seconds = (1e3 * gap / per_second?).round() / 1e3;
            let months = (seconds / (30.44 * 86_400.0)).round();
            let sizes = [(86_400.0, "day", "d"), (3600.0, "hour", "h"), (60.0, "minute", "min")];
            let (size, noun, unit) =
                sizes.into_iter().find(|own| seconds % own.0 == 0.0).unwrap_or((1.0, "second", "s"));
            let count = option_value(seconds / size);
            let is_monthly = months > 0.0 && (seconds / 86_400.0 - 30.44 * months).abs() < 2.0;
            (with_noun(&count, noun), if is_monthly { format!("\"{months}mo\"") } else { format!("\"{count}{unit}\"") })
        }
    };
    Some(format!(
        "a lag is missing in every row: the data's usual step is {step}; for the row before, write lag(x, {lag}) or lag(x, rows=1)"
    ))
}
