//! What one cell of a text file means: missing, a number, a date or a truth value.

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime};

use crate::data::input::{DateOrder, Decimal};

pub(crate) fn is_missing(cell: &[u8]) -> bool {
    matches!(
        cell,
        b"" | b"NA" | b"NaN" | b"#N/A" | b"null" | b"." | b"N/A" | b"n/a" | b"nan" | b"NULL" | b"<NA>" | b"\\N"
    )
}

pub(super) fn boolean(cell: &str) -> Option<bool> {
    [false, true].into_iter().find(|value| cell.eq_ignore_ascii_case(if *value { "true" } else { "false" }))
}

/// A cell's value under each of two conventions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Readings<T>([Option<T>; 2]);

/// Why a cell has no value under a convention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unread {
    /// Neither convention reads it.
    Other,
    /// The two differ, and none is settled.
    Ambiguous,
    /// Only the other convention reads it.
    Contrary,
}

impl<T: Copy + PartialEq> Readings<T> {
    /// The convention, if only one can read the cell.
    pub fn evidence(self) -> Option<usize> {
        match self.0 {
            [Some(_), None] => Some(0),
            [None, Some(_)] => Some(1),
            _ => None,
        }
    }

    pub fn value(self, convention: Option<usize>) -> Result<T, Unread> {
        match (self.0, convention) {
            ([None, None], _) => Err(Unread::Other),
            (readings, Some(convention)) => readings[convention].ok_or(Unread::Contrary),
            ([Some(first), Some(second)], None) if first != second => Err(Unread::Ambiguous),
            ([Some(value), _] | [_, Some(value)], None) => Ok(value),
        }
    }
}

/// The convention that some cells show and none contradicts.
pub(crate) fn settle<T: Copy + PartialEq>(cells: impl Iterator<Item = Readings<T>>) -> Option<usize> {
    let mut shown = cells.filter_map(Readings::evidence);
    shown.next().filter(|first| shown.all(|other| other == *first))
}

/// A number, indexed by [`Decimal`]. The other mark, a space or an apostrophe may group thousands.
pub(crate) fn number(cell: &str) -> Readings<f64> {
    let read = |mark: char, other: char| {
        let (negative, digits) = cell.strip_prefix(['-', '−']).map_or((false, cell), |digits| (true, digits));
        let digits = if negative { digits } else { digits.strip_prefix('+').unwrap_or(digits) };
        let (whole, fraction) = digits.split_at(digits.find(mark).unwrap_or(digits.len()));
        let mut groups = whole.split([other, ' ', '\u{a0}', '\u{202f}', '\'', '’']);
        let mut plain = groups.next().filter(|first| !first.starts_with(['+', '-']))?.to_owned();
        if plain.len() < whole.len() && (!(1..=3).contains(&plain.len()) || plain.starts_with('0')) {
            return None;
        }
        for group in groups {
            plain += Some(group).filter(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()))?;
        }
        plain += &fraction.replacen(mark, ".", 1);
        fast_float2::parse::<f64, _>(plain).ok().map(|value| if negative { -value } else { value })
    };
    let mut readings = [None; 2];
    readings[Decimal::Point as usize] = read('.', ',');
    readings[Decimal::Comma as usize] = read(',', '.');
    Readings(readings)
}

/// Whether a cell is a number with a currency or percent sign, which must not pass for a category.
pub(super) fn is_decorated_number(cell: &str) -> bool {
    let bare = cell.replace(['$', '€', '£', '¥', '₹', '%', '(', ')'], "");
    bare.len() < cell.len() && number(bare.trim()).0 != [None; 2]
}

/// A date or time as microseconds since 1970, indexed by [`DateOrder`]. A time without a zone is UTC.
pub(crate) fn instant(cell: &str) -> Readings<i64> {
    const CERTAIN: [&str; 10] = [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y.%m.%d",
        "%d.%m.%Y",
        "%d %B %Y",
        "%d-%B-%Y",
        "%d-%B-%y",
        "%B %d, %Y",
        "%B %d %Y",
        "%d%B%Y",
    ];
    const DAY_FIRST: [&str; 4] = ["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d.%m.%y"];
    const MONTH_FIRST: [&str; 3] = ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"];
    let read = |formats: &[&str]| {
        formats.iter().find_map(|format| {
            let (date, rest) = NaiveDate::parse_and_remainder(cell, format).ok()?;
            // `%Y` would take the 24 of 03/04/24 for the year 24, and 1.2.30 is no date.
            let padded = *format != "%d.%m.%y" || cell.len() - rest.len() == 8;
            (date.year() >= 1000 && padded).then(|| with_time(date, rest))?
        })
    };
    if !(6..64).contains(&cell.len()) || !cell.bytes().any(|byte| byte.is_ascii_digit()) {
        return Readings([None; 2]);
    }
    let mut readings = [read(&CERTAIN); 2];
    if readings[0].is_none() {
        readings[DateOrder::Dmy as usize] = read(&DAY_FIRST);
        readings[DateOrder::Mdy as usize] = read(&MONTH_FIRST);
    }
    Readings(readings)
}

fn with_time(date: NaiveDate, rest: &str) -> Option<i64> {
    if rest.is_empty() {
        return Some(date.and_time(NaiveTime::MIN).and_utc().timestamp_micros());
    }
    let rest = rest.strip_prefix(['T', ' ', ','])?.trim_start();
    let formats = ["%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];
    let (time, zone) = formats.iter().find_map(|format| NaiveTime::parse_and_remainder(rest, format).ok())?;
    let offset = match zone.trim_start() {
        "" | "UTC" => 0,
        zone => DateTime::parse_from_str(&format!("1970-01-01 00:00 {zone}"), "%F %R %#z").ok()?.timestamp_micros(),
    };
    Some(date.and_time(time).and_utc().timestamp_micros() + offset)
}
