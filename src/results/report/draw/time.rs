//! An axis of time, from the labels of an order column.

use arrow_array::{Array, ArrayRef, cast::AsArray, timezone::Tz, types::Float64Type};
use arrow_cast::cast;
use arrow_schema::DataType;
use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};

use super::{
    axis::{Axis, Scale, Tick},
    text::{escaped, label},
};
use crate::{
    base::{error::Result, text::printable},
    data::{
        input::{ColumnKind, Conventions, DateOrder, value_type},
        labels::{Collation, instants},
    },
    results::report::aggregate::spelled,
};

const DAY: f64 = 86_400.0;

/// Steps on a clock or a calendar, in seconds, and then in months.
const SECONDS: [f64; 30] = [
    0.001,
    0.002,
    0.005,
    0.01,
    0.02,
    0.05,
    0.1,
    0.2,
    0.5,
    1.0,
    2.0,
    5.0,
    10.0,
    15.0,
    30.0,
    60.0,
    120.0,
    300.0,
    600.0,
    900.0,
    1800.0,
    3600.0,
    7200.0,
    10_800.0,
    21_600.0,
    43_200.0,
    DAY,
    2.0 * DAY,
    7.0 * DAY,
    14.0 * DAY,
];
const MONTHS: [i32; 14] = [1, 2, 3, 6, 12, 24, 60, 120, 240, 600, 1200, 2400, 6000, 12_000];

const MAX_TICKS: f64 = 12.0;

/// What the places of labels measure.
enum Unit {
    Number,
    /// Since 1970.
    Seconds,
    /// Periods, or anything else that only its own labels can name.
    Steps,
}

/// The axis for some rising `times` of the column `name`, and the place of each on it.
pub(crate) fn timeline(times: &ArrayRef, name: &str, conventions: Conventions) -> Result<(Axis, Vec<f64>)> {
    let times = cast(times, value_type(times.data_type()))?;
    let labels =
        (0..times.len()).map(|row| Ok(spelled(&times, row)?.unwrap_or_default())).collect::<Result<Vec<_>>>()?;
    // A few dates may leave open what the whole column settled.
    let orders = [conventions.dates, Some(DateOrder::Dmy), Some(DateOrder::Mdy)];
    let mut readings = orders.into_iter().filter_map(|dates| places(&times, Conventions { dates, ..conventions }));
    let (found, mut title) = (readings.find(|(places, _)| places.is_sorted()), label(name));
    let (places, unit) = found.unwrap_or_else(|| {
        title += ", evenly spaced";
        ((0..labels.len()).map(|place| place as f64).collect(), Unit::Steps)
    });
    let scale = Scale::over(places.iter().copied());
    let mut ticks = match unit {
        Unit::Number => scale.ticks(9.0, if places.iter().all(|place| place.fract() == 0.0) { 1.0 } else { 0.0 }),
        Unit::Seconds => {
            let zone = match times.data_type() {
                DataType::Timestamp(_, zone) => zone.as_deref(),
                _ => labels
                    .last()
                    .and_then(|last| last.get(last.len().checked_sub(6)?..))
                    .filter(|end| end.get(3..4) == Some(":")),
            };
            let zone = zone.and_then(|name| Some((name, name.parse::<Tz>().ok()?)));
            title.extend(zone.map(|(name, _)| format!(" ({})", escaped(name))));
            calendar(scale, zone.map(|own| own.1)).unwrap_or_default()
        }
        Unit::Steps => Vec::new(),
    };
    ticks.retain(|set| set.len() > 1);
    ticks.extend((1..=7).rev().map(|count| nearest(scale, &places, &labels, count)));
    Ok((Axis { scale, ticks, title }, places))
}

fn places(times: &ArrayRef, conventions: Conventions) -> Option<(Vec<f64>, Unit)> {
    // Nanoseconds since 1970 have more digits than a float or a tick, so close ones are measured from the first.
    let are_apart = |first: f64, last: f64| last - first > 1e-11 * first.abs();
    let numbers = || {
        let numbers = cast(times, &DataType::Float64).ok()?;
        let numbers: Vec<f64> = numbers.as_primitive::<Float64Type>().iter().collect::<Option<_>>()?;
        are_apart(*numbers.first()?, *numbers.last()?).then_some((numbers, Unit::Number))
    };
    let timed = || {
        let (pieces, units) =
            instants(std::slice::from_ref(times), Collation::new(ColumnKind::Untyped, conventions), true).ok()?;
        let all: Vec<i64> = pieces[0].iter().collect::<Option<_>>()?;
        let (first, last) = (*all.first()?, *all.last()?);
        let is_dated = !matches!(times.data_type(), DataType::Duration(_) | DataType::Time32(_) | DataType::Time64(_));
        match units.per_second {
            Some(size) if is_dated && are_apart(first as f64, last as f64) => {
                Some((all.iter().map(|&own| own as f64 / size).collect(), Unit::Seconds))
            }
            None if units.per_step.is_none() => None,
            _ => Some((all.iter().map(|own| own.saturating_sub(first) as f64).collect(), Unit::Steps)),
        }
    };
    if times.data_type().is_temporal() { timed() } else { numbers().or_else(timed) }
}

/// The labels that lie nearest to so many evenly spaced places.
fn nearest(scale: Scale, places: &[f64], labels: &[String], count: u32) -> Vec<Tick> {
    let tick = |index: u32| {
        let wanted = scale.low + (scale.high - scale.low) * (f64::from(index) + 0.5) / f64::from(count);
        let distance = |at: &usize| (places[*at] - wanted).abs();
        let at = (0..places.len()).min_by(|a, b| distance(a).total_cmp(&distance(b)))?;
        Some((places[at], printable(&labels[at], 29)))
    };
    let mut ticks: Vec<Tick> = (0..count).filter_map(tick).collect();
    ticks.dedup();
    ticks
}

/// Sets of ticks at round times on the clocks of a zone, each sparser than the last.
fn calendar(scale: Scale, zone: Option<Tz>) -> Option<Vec<Vec<Tick>>> {
    let clock =
        |seconds: f64| DateTime::from_timestamp_millis((seconds * 1e3).round() as i64).map(|time| time.naive_utc());
    let seconds = |time: NaiveDateTime| time.and_utc().timestamp_millis() as f64 / 1e3;
    let start = clock(scale.low).map(|utc| zone.map_or(utc, |zone| zone.from_utc_datetime(&utc).naive_local()))?;
    let tick = |local: NaiveDateTime, format: &str| {
        let utc = zone.map_or(Some(local), |zone| Some(zone.from_local_datetime(&local).earliest()?.naive_utc()))?;
        scale.holds(seconds(utc)).then(|| (seconds(utc), local.format(format).to_string()))
    };
    let (span, indices) = (scale.high - scale.low, || 0..=MAX_TICKS as i32 + 1);
    let by_seconds = |step: f64| {
        let own = |index: i32| {
            let local = clock(((seconds(start) / step).floor() + f64::from(index)) * step)?;
            let format = match step {
                ..1.0 => "%T%.3f",
                _ if local.time() == NaiveTime::MIN => "%-d %b",
                ..60.0 => "%T",
                _ => "%R",
            };
            tick(local, format)
        };
        indices().filter_map(own).collect()
    };
    let by_months = |step: i32| {
        let own = |index: i32| {
            let month = ((start.year() * 12 + start.month0() as i32).div_euclid(step) + index) * step;
            let day = NaiveDate::from_ymd_opt(month.div_euclid(12), month.rem_euclid(12) as u32 + 1, 1)?;
            tick(
                day.and_time(NaiveTime::MIN),
                if day.month() == 1 {
                    "%Y"
                } else if step < 6 {
                    "%b"
                } else {
                    "%b %Y"
                },
            )
        };
        indices().filter_map(own).collect()
    };
    let is_sparse = |step: f64| span / step <= MAX_TICKS;
    let months = MONTHS.into_iter().filter(|step| is_sparse(f64::from(*step) * 30.5 * DAY)).map(by_months);
    Some(SECONDS.into_iter().filter(|step| is_sparse(*step)).map(by_seconds).chain(months).collect())
}
