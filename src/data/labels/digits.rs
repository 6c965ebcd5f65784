//! Whole numbers that spell a month or a date, such as 202403 and 20240313.

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};

/// Numbers that would have other years, such as 300001 or 90000101, are taken as they are.
const YEARS: std::ops::Range<i64> = 1000..3000;

/// How all the numbers of an order column are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Digits {
    /// As plain numbers.
    Plain,
    /// YYYYMM.
    Months,
    /// YYYYMMDD.
    Dates,
}

impl Digits {
    /// The reading that suits `numbers` and the earlier ones, whose reading is `known`. It is `None` while there are no
    /// numbers. A `None` in `numbers` stands for one that is not whole.
    pub(super) fn of(mut known: Option<Self>, mut numbers: impl Iterator<Item = Option<i64>>) -> Option<Self> {
        while known != Some(Self::Plain)
            && let Some(number) = numbers.next()
        {
            let mut candidates = [Self::Months, Self::Dates].into_iter().filter(|&own| known.unwrap_or(own) == own);
            let spelled = candidates.find(|own| number.and_then(|number| own.instant(number)).is_some());
            known = Some(spelled.unwrap_or(Self::Plain));
        }
        known
    }

    /// A number's place in time: itself, a count of months, or the days since 1970. `None` if it is not of this kind.
    pub(super) fn instant(self, number: i64) -> Option<i64> {
        let month = |number: i64| {
            let (year, month) = (number / 100, number % 100);
            (YEARS.contains(&year) && (1..=12).contains(&month)).then_some((year, month))
        };
        match self {
            Self::Plain => Some(number),
            Self::Months => month(number).map(|(year, month)| 12 * year + month - 1),
            Self::Dates => {
                let (year, month) = month(number / 100)?;
                let date = NaiveDate::from_ymd_opt(year as i32, month as u32, (number % 100) as u32)?;
                Some((date - NaiveDate::default()).num_days())
            }
        }
    }
}
