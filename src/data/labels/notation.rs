//! The ways in which text may stand for a number, a time or a truth value.

use chrono::{Datelike, Month, NaiveDate, Weekday};

use super::{
    Quantity,
    value::{Number, Value},
};
use crate::data::input::{Conventions, DateOrder, Decimal, cells};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notation {
    Number(Decimal),
    Date(DateOrder),
    /// A period, of which a year has at most so many.
    Period(u8),
    Truth,
}

const PERIODS: [u8; 5] = [SEASONS, HALVES, QUARTERS, MONTHS, WEEKS];
const SEASONS: u8 = 1;
const HALVES: u8 = 2;
const QUARTERS: u8 = 4;
const MONTHS: u8 = 12;
/// Some calendars count from week 0.
const WEEKS: u8 = 54;

impl Notation {
    /// All that the conventions allow, the likelier first.
    pub fn all(Conventions { decimal, dates }: Conventions) -> Vec<Self> {
        let marks =
            decimal.map_or(vec![Decimal::Point, Decimal::Comma], |mark| vec![mark]).into_iter().map(Self::Number);
        let orders =
            dates.map_or(vec![DateOrder::Dmy, DateOrder::Mdy], |order| vec![order]).into_iter().map(Self::Date);
        marks.chain(orders).chain(PERIODS.map(Self::Period)).chain([Self::Truth]).collect()
    }

    /// What a cell stands for, if it is written in this way or marks a missing value.
    pub fn read(self, cell: &str) -> Option<Value<'static>> {
        let cell = cell.trim();
        if cells::is_missing(cell.as_bytes()) {
            return Some(Value::Missing);
        }
        match self {
            Self::Number(mark) => {
                let quick = if mark == Decimal::Point || !cell.contains('.') { Number::parse(cell) } else { None };
                let number = quick.or_else(|| Number::parse(&cells::plain_number(cell, mark)?)).map(Value::Number);
                number.or_else(|| cell.parse::<f64>().is_ok_and(|number| !number.is_finite()).then_some(Value::Missing))
            }
            Self::Date(order) => Some(Value::Time(cells::instant_as(first_day(cell).unwrap_or(cell), order)?.nanos)),
            Self::Period(count) => {
                let (year, number) = period(cell, count)?;
                Some(Value::whole(year * u32::from(count) + number))
            }
            Self::Truth => cells::boolean(cell).map(Value::whole),
        }
    }

    /// What the text that it reads stands for.
    pub fn quantity(self) -> Quantity {
        match self {
            Self::Number(_) | Self::Truth => Quantity::Numbers,
            Self::Date(_) => Quantity::Dates,
            Self::Period(SEASONS) => Quantity::Seasons,
            Self::Period(HALVES) => Quantity::Halves,
            Self::Period(QUARTERS) => Quantity::Quarters,
            Self::Period(MONTHS) => Quantity::Months,
            Self::Period(_) => Quantity::Weeks,
        }
    }

    /// Maps a whole value in this notation to an integer that rises by one from each number or period to the next.
    pub fn step(self, whole: i64) -> Option<i64> {
        if self != Self::Period(WEEKS) {
            return Some(whole);
        }
        let (year, week) = (whole / i64::from(WEEKS), whole % i64::from(WEEKS));
        Some(i64::from(NaiveDate::from_isoywd_opt(year as i32, week as u32, Weekday::Mon)?.num_days_from_ce()) / 7)
    }
}

/// The first day of a week that is printed as its first and last, as pandas does.
pub(super) fn first_day(cell: &str) -> Option<&str> {
    cell.split_once('/').filter(|(first, last)| first.len() == 10 && last.len() == 10).map(|days| days.0)
}

/// The year and the period's place in it, from zero. The year has four digits, and stands first or last.
fn period(cell: &str, count: u8) -> Option<(u32, u32)> {
    const SEPARATORS: [char; 6] = ['-', '/', ' ', '.', '_', ':'];
    let digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse::<u32>().ok())?;
    let leading = || cell.split_at_checked(4).and_then(|(year, rest)| Some((digits(year)?, rest)));
    let trailing =
        || cell.split_at_checked(cell.len().checked_sub(4)?).and_then(|(rest, year)| Some((digits(year)?, rest)));
    if count == SEASONS {
        let (year, next) = leading().and_then(|(year, rest)| Some((year, rest.strip_prefix(['-', '/'])?)))?;
        return [format!("{}", year + 1), format!("{:02}", (year + 1) % 100)]
            .contains(&next.to_owned())
            .then_some((year, 0));
    }
    let (year, rest) = leading().or_else(trailing)?;
    let part = rest.trim_matches(SEPARATORS).to_ascii_lowercase();
    let marked = |mark: char| digits(part.strip_prefix(mark).or_else(|| part.strip_suffix(mark))?);
    let number = match count {
        HALVES => marked('h').or_else(|| marked('s')),
        QUARTERS => marked('q'),
        WEEKS => marked('w').map(|week| week.saturating_add(1)),
        _ => {
            let named = || part.parse::<Month>().ok().map(|month| month.number_from_month());
            // 2024.1 is a number, and may be January or October.
            let set_apart = part.len() < rest.len() && !rest.starts_with('.');
            marked('m').or_else(named).or_else(|| digits(&part).filter(|_| set_apart))
        }
    }?;
    (1..=count.into()).contains(&number).then(|| (year, number - 1))
}
