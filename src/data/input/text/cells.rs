//! What one cell of a text file means: missing, a number, a date or a truth value.

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime};

use crate::{
    base::{
        message::{Mention, Message, choice, message},
        text::quote,
    },
    data::input::{DateOrder, Decimal},
};

pub(crate) fn is_missing(cell: &[u8]) -> bool {
    matches!(
        cell,
        b"" | b"NA" | b"NaN" | b"#N/A" | b"null" | b"." | b"N/A" | b"n/a" | b"nan" | b"NULL" | b"<NA>" | b"\\N"
    )
}

/// Whether a cell is a number in digits, under either decimal mark.
pub(crate) fn is_number(cell: &[u8]) -> bool {
    let cell = cell.trim_ascii();
    cell.last().is_some_and(u8::is_ascii_digit)
        && !cell[0].is_ascii_alphabetic()
        && std::str::from_utf8(cell).is_ok_and(|cell| number(cell).0 != [None; 2])
}

pub(crate) fn boolean(cell: &str) -> Option<bool> {
    [false, true].into_iter().find(|value| cell.eq_ignore_ascii_case(if *value { "true" } else { "false" }))
}

/// A cell's value under each of two conventions: the two decimal marks, or the two orders of day and month.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Readings<T>([Option<T>; 2]);

/// Why a cell has no value under a convention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CellError {
    /// Neither convention reads it.
    Other,
    /// The two conventions give different values, and neither has been chosen.
    Ambiguous,
    /// Only the other convention reads it.
    Contrary,
}

/// A way in which a cell can be ambiguous: its description, and the two option values that resolve it.
pub(crate) struct Ambiguity(&'static str, [Mention; 2]);

impl Ambiguity {
    pub const DATE_ORDER: Self =
        Self("has the day or the month first", [choice("dates", "dmy"), choice("dates", "mdy")]);
    pub const DECIMAL: Self =
        Self("has a decimal mark or a thousands separator", [choice("decimal", "point"), choice("decimal", "comma")]);

    pub fn refusal(self, cell: &str, why: CellError) -> Message {
        let (Self(question, [first, second]), cell) = (self, quote(cell));
        let choices = message!("{} or {}", first, second);
        match why {
            CellError::Contrary => message!(
                "{cell} is not spelled like the other cells or as the options say; if that is wrong, use {}",
                choices
            ),
            _ => message!("it is not clear whether {cell} {question}; use {}", choices),
        }
    }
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

    pub fn value(self, convention: Option<usize>) -> Result<T, CellError> {
        match (self.0, convention) {
            ([None, None], _) => Err(CellError::Other),
            (readings, Some(convention)) => readings[convention].ok_or(CellError::Contrary),
            ([Some(first), Some(second)], None) if first != second => Err(CellError::Ambiguous),
            ([Some(value), _] | [_, Some(value)], None) => Ok(value),
        }
    }
}

/// The convention that at least one cell requires and no cell contradicts.
pub(crate) fn infer_convention<T: Copy + PartialEq>(cells: impl Iterator<Item = Readings<T>>) -> Option<usize> {
    let mut shown = cells.filter_map(Readings::evidence);
    shown.next().filter(|first| shown.all(|other| other == *first))
}

/// A number as programs write it. The other mark, a space or an apostrophe may group thousands.
pub(crate) fn plain_number(cell: &str, mark: Decimal) -> Option<String> {
    let (mark, other) = if mark == Decimal::Point { ('.', ',') } else { (',', '.') };
    let (sign, digits) = cell.strip_prefix(['-', '−']).map_or(("", cell), |digits| ("-", digits));
    let digits = if sign.is_empty() { digits.strip_prefix('+').unwrap_or(digits) } else { digits };
    let (whole, fraction) = digits.split_at(digits.find(mark).unwrap_or(digits.len()));
    let mut groups = whole.split([other, ' ', '\u{a0}', '\u{202f}', '\'', '’']);
    let first = groups.next().filter(|first| !first.starts_with(['+', '-']))?;
    if first.len() < whole.len() && (!(1..=3).contains(&first.len()) || first.starts_with('0')) {
        return None;
    }
    let mut plain = format!("{sign}{first}");
    for group in groups {
        plain += Some(group).filter(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()))?;
    }
    Some(plain + &fraction.replacen(mark, ".", 1))
}

/// A number, indexed by [`Decimal`].
pub(crate) fn number(cell: &str) -> Readings<f64> {
    Readings(Decimal::ALL.map(|mark| fast_float2::parse(plain_number(cell, mark)?).ok()))
}

/// Whether a cell is a number with a currency or percent sign, which must not pass for a category.
pub(super) fn is_decorated_number(cell: &str) -> bool {
    let bare = cell.replace(['$', '€', '£', '¥', '₹', '%', '(', ')'], "");
    bare.len() < cell.len() && number(bare.trim()).0 != [None; 2]
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Instant {
    /// Since 1970. A time without a zone is UTC.
    pub nanos: i128,
    /// The year, if it was written with two digits. Those below 70 are taken for this century's.
    pub short_year: Option<u8>,
}

/// An example of a column's two-digit years in the 60s and of those in the 70s. If it has both, they would fall in
/// different centuries.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ShortYears([Option<String>; 2]);

impl ShortYears {
    pub fn note(&mut self, instant: Instant, cell: &str) {
        if let Some(year @ 60..80) = instant.short_year {
            self.0[usize::from(year / 10 - 6)].get_or_insert_with(|| cell.to_owned());
        }
    }

    pub fn absorb(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own = own.take().or(other));
    }

    pub fn validate(&self) -> Result<(), String> {
        let [Some(sixties), Some(seventies)] = &self.0 else { return Ok(()) };
        Err(format!(
            "it is not clear which centuries {} and {} are in; write the years with four digits",
            quote(sixties),
            quote(seventies)
        ))
    }
}

/// A date or time, indexed by [`DateOrder`].
pub(crate) fn instant(cell: &str) -> Readings<Instant> {
    match read_instant(cell, &CERTAIN) {
        None => Readings(DateOrder::ALL.map(|order| read_instant(cell, ORDERED[order as usize]))),
        certain => Readings([certain; 2]),
    }
}

pub(crate) fn instant_as(cell: &str, order: DateOrder) -> Option<Instant> {
    read_instant(cell, &CERTAIN).or_else(|| read_instant(cell, ORDERED[order as usize]))
}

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

/// By [`DateOrder`].
const ORDERED: [&[&str]; 2] =
    [&["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d.%m.%y"], &["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"]];

fn read_instant(cell: &str, formats: &[&str]) -> Option<Instant> {
    if !(6..64).contains(&cell.len()) || !cell.bytes().any(|byte| byte.is_ascii_digit()) {
        return None;
    }
    formats.iter().find_map(|format| {
        let (date, rest) = NaiveDate::parse_and_remainder(cell, format).ok()?;
        // `%Y` would take the 24 of 03/04/24 for the year 24, and 1.2.30 is no date.
        let padded = *format != "%d.%m.%y" || cell.len() - rest.len() == 8;
        let nanos = (date.year() >= 1000 && padded).then(|| with_time(date, rest))??;
        Some(Instant { nanos, short_year: format.ends_with('y').then_some((date.year() % 100) as u8) })
    })
}

fn with_time(date: NaiveDate, rest: &str) -> Option<i128> {
    let nanos = |time: NaiveTime, offset: i64| {
        let utc = date.and_time(time).and_utc();
        Some(i128::from(utc.timestamp() + offset) * 1_000_000_000 + i128::from(utc.timestamp_subsec_nanos()))
    };
    if rest.is_empty() {
        return nanos(NaiveTime::MIN, 0);
    }
    let rest = rest.strip_prefix(['T', ' ', ','])?.trim_start();
    let formats = ["%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];
    let (time, zone) = formats.iter().find_map(|format| NaiveTime::parse_and_remainder(rest, format).ok())?;
    nanos(time, -i64::from(utc_offset(zone.trim_start())?))
}

/// The seconds by which a zone such as `+02:00` is ahead of UTC.
pub(crate) fn utc_offset(zone: &str) -> Option<i32> {
    if matches!(zone, "" | "UTC") {
        return Some(0);
    }
    Some(DateTime::parse_from_str(&format!("1970-01-01 00:00 {zone}"), "%F %R %#z").ok()?.offset().local_minus_utc())
}
