//! Months, weeks and days on a time line, as the clock of the column's own time zone shows them.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, Int32Array, cast::AsArray, timezone::Tz, types::Int64Type};
use arrow_cast::cast;
use arrow_schema::DataType;
use chrono::{DateTime, Datelike, Months, NaiveDate, Offset, TimeZone};

use super::{Collation, Quantity, TimeUnits, instants};
use crate::{
    base::error::{Result, refuse},
    data::input::{ColumnKind, Conventions, DatePart, cells, units_per_day, value_type},
};

/// 1970-01-05.
const A_MONDAY: i64 = 4;

/// What the instants of a time line count. Its methods take and return local times, in the instants' units.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Calendar {
    /// Fractions of a day since 1970.
    Dates { per_day: i64 },
    /// Periods of so many months, since the year 0.
    Periods { months: i64 },
    /// ISO weeks.
    Weeks,
}

impl TimeUnits {
    /// `None` for plain numbers, lengths of time and levels.
    pub fn calendar(self) -> Option<Calendar> {
        let months = match (self.quantity?, self.per_second, self.per_step) {
            (Quantity::Dates | Quantity::Weeks, Some(per_second), _) => {
                return Some(Calendar::Dates { per_day: (per_second * 86_400.0).round() as i64 });
            }
            (_, _, None) => return None,
            (Quantity::Weeks, ..) => return Some(Calendar::Weeks),
            (Quantity::Months, ..) => 1,
            (Quantity::Quarters, ..) => 3,
            (Quantity::Halves, ..) => 6,
            (Quantity::Seasons, ..) => 12,
            _ => return None,
        };
        Some(Calendar::Periods { months })
    }

    /// The calendar on which `what` can count so many `months`.
    pub fn counting_months(self, months: u32, what: &str) -> Result<Calendar> {
        match self.calendar() {
            None => refuse!(
                "{what} in months needs a calendar to order by, such as dates, 2024-03 or 2024Q1, and {}",
                self.lack()
            ),
            Some(Calendar::Weeks) => refuse!("{what} in months cannot be counted in weeks; order by dates"),
            Some(Calendar::Periods { months: own }) if i64::from(months) % own != 0 => {
                refuse!("{what} of {months}mo is no whole number of these periods, which have {own} months")
            }
            Some(calendar) => Ok(calendar),
        }
    }

    /// The calendar on which `what` can count so many `days`.
    pub fn counting_days(self, days: u32, what: &str) -> Result<Calendar> {
        match self.calendar() {
            None => refuse!("{what} in days or weeks needs a calendar to order by, such as dates, and {}", self.lack()),
            Some(calendar @ Calendar::Dates { .. }) => Ok(calendar),
            Some(Calendar::Weeks) if days.is_multiple_of(7) => Ok(Calendar::Weeks),
            Some(_) => refuse!("{what} of {days}d is no whole number of these periods"),
        }
    }

    /// Why it has no calendar.
    fn lack(self) -> &'static str {
        match self.quantity {
            Some(Quantity::Durations) => "these are lengths of time, or the days of a climate model's own calendar",
            Some(Quantity::Numbers) => "these are plain numbers",
            _ => "these have none",
        }
    }
}

fn date_of(day: i64) -> Option<NaiveDate> {
    NaiveDate::from_epoch_days(day.try_into().ok()?)
}

impl Calendar {
    /// The same day and time so many months earlier, or that month's last day. `None` if no time is that early.
    pub fn months_before(self, time: i64, months: u32) -> Option<i64> {
        match self {
            Self::Dates { per_day } => {
                let day = date_of(time.div_euclid(per_day))?.checked_sub_months(Months::new(months))?.to_epoch_days();
                i64::from(day).checked_mul(per_day)?.checked_add(time.rem_euclid(per_day))
            }
            Self::Periods { months: own } => time.checked_sub(i64::from(months) / own),
            Self::Weeks => None,
        }
    }

    /// The start of the next run of so many months. Runs are counted from January of the year 0.
    pub fn next_months(self, time: i64, months: u32) -> Option<i64> {
        match self {
            Self::Dates { per_day } => {
                let date = date_of(time.div_euclid(per_day))?;
                let month = next_multiple(12 * i64::from(date.year()) + i64::from(date.month0()), months.into())?;
                let (year, month) = (month.div_euclid(12).try_into().ok()?, month.rem_euclid(12) as u32 + 1);
                i64::from(NaiveDate::from_ymd_opt(year, month, 1)?.to_epoch_days()).checked_mul(per_day)
            }
            Self::Periods { months: own } => next_multiple(time, i64::from(months) / own),
            Self::Weeks => None,
        }
    }

    /// The start of the next run of so many days. Runs are counted from a Monday.
    pub fn next_days(self, time: i64, days: u32) -> Option<i64> {
        match self {
            Self::Dates { per_day } => {
                let day = next_multiple(time.div_euclid(per_day).checked_sub(A_MONDAY)?, days.into())?;
                day.checked_add(A_MONDAY)?.checked_mul(per_day)
            }
            Self::Weeks => next_multiple(time, i64::from(days / 7)),
            Self::Periods { .. } => None,
        }
    }

    fn part(self, time: i64, part: DatePart) -> Option<i32> {
        let date = match self {
            Self::Dates { per_day } => date_of(time.div_euclid(per_day))?,
            Self::Periods { months } => {
                NaiveDate::from_ymd_opt((time * months / 12) as i32, (time * months % 12) as u32 + 1, 1)?
            }
            Self::Weeks => return None,
        };
        Some(match part {
            DatePart::Year => date.year(),
            DatePart::Quarter => date.quarter() as i32,
            DatePart::Month => date.month() as i32,
            DatePart::Weekday => date.weekday().number_from_monday() as i32,
            DatePart::Yday => date.ordinal() as i32,
        })
    }
}

fn next_multiple(value: i64, length: i64) -> Option<i64> {
    value.div_euclid(length).checked_add(1)?.checked_mul(length)
}

/// An instant as a clock shows it that is so many seconds ahead of UTC.
pub(crate) fn local_time(instant: i64, seconds: i32, calendar: Calendar) -> i64 {
    let Calendar::Dates { per_day } = calendar else { return instant };
    instant.saturating_add(i64::from(seconds) * (per_day / 86_400))
}

/// For each row of a piece, the seconds by which its clock is ahead of UTC: that of the type's zone, or the offset that
/// its text names. It is empty if they are all zero.
pub(crate) fn utc_offsets(piece: &ArrayRef) -> Result<Vec<i32>> {
    let data_type = value_type(piece.data_type());
    let mut offsets: Vec<i32> = match (data_type, units_per_day(data_type)) {
        (DataType::Timestamp(_, Some(name)), Some(per_day)) if !name.ends_with("UTC") => {
            let Ok(zone) = name.parse::<Tz>() else { refuse!("its time zone {name:?} is not known") };
            let offset = |second: i64| {
                DateTime::from_timestamp(second, 0)
                    .map_or(0, |time| zone.offset_from_utc_datetime(&time.naive_utc()).fix().local_minus_utc())
            };
            let counts = cast(piece, &DataType::Int64)?;
            let counts = counts.as_primitive::<Int64Type>().values();
            counts.iter().map(|count| offset(count.div_euclid(per_day / 86_400))).collect()
        }
        _ if data_type.is_string() => {
            let (cells, mut last) = (cast(piece, &DataType::Utf8View)?, ("", 0));
            let offsets = cells.as_string_view().iter().map(|cell| {
                let time = cell.and_then(|cell| cell.split_once(':')).map_or("", |(_, time)| time);
                let zone = time.find(['+', '-', '−']).map_or("", |sign| time[sign..].trim_end());
                if zone != last.0 {
                    last = (zone, cells::utc_offset(zone).unwrap_or(0));
                }
                last.1
            });
            offsets.collect()
        }
        _ => Vec::new(),
    };
    if offsets.iter().all(|&offset| offset == 0) {
        offsets = Vec::new();
    }
    Ok(offsets)
}

/// One part of each date or period in a piece.
pub(crate) fn date_part(
    piece: &ArrayRef,
    part: DatePart,
    kind: ColumnKind,
    conventions: Conventions,
) -> Result<ArrayRef> {
    let kind = if kind == ColumnKind::Untyped { kind } else { ColumnKind::Typed };
    // Only the labels that occur count, and 2011-12 is a month.
    let plain = cast(piece, value_type(piece.data_type()))?;
    let collation = Collation::new(kind, conventions).expecting(Some(Quantity::Months));
    let (times, units) = instants(std::slice::from_ref(&plain), collation, true)?;
    let (times, name) = (&times[0], part.name());
    let calendar = match (units.calendar(), part) {
        _ if times.null_count() == times.len() => return Ok(Arc::new(Int32Array::new_null(times.len()))),
        (None, _) => refuse!("{name}() needs dates, or periods such as 2024-03, and {}", units.lack()),
        (Some(calendar @ Calendar::Dates { .. }), _)
        | (Some(calendar @ Calendar::Periods { .. }), DatePart::Year)
        | (Some(calendar @ Calendar::Periods { months: 1 | 3 }), DatePart::Quarter)
        | (Some(calendar @ Calendar::Periods { months: 1 }), DatePart::Month) => calendar,
        _ => refuse!("these periods do not each have one {name}; give dates"),
    };
    let offsets = utc_offsets(&plain)?.into_iter().chain(std::iter::repeat(0));
    let parts =
        times.iter().zip(offsets).map(|(time, offset)| calendar.part(local_time(time?, offset, calendar), part));
    Ok(Arc::new(parts.collect::<Int32Array>()))
}
