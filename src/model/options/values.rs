//! The values that options take, and how they are spelled.

use std::str::FromStr;

use serde::Deserialize;

use crate::base::{
    error::{Error, Result, refuse},
    text::{months, quantity, seconds, whole},
};

/// A kind of standard error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, serde::Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum StandardErrors {
    /// Equal variances
    #[default]
    Classical,
    /// White's
    Hc0,
    /// White's, times n/(n-k)
    Hc1,
    /// Residuals over the root of one less the leverage; with clusters, CR2
    Hc2,
    /// Residuals over one less the leverage
    Hc3,
    /// Robust to autocorrelation too; needs an order
    NeweyWest,
    /// Classical, with fewer rows counted where residuals are autocorrelated; needs an order
    Ar1,
}

/// A length in rows or in time. It parses from `60`, `90d`, `2w`, `12h`, `5min`, `30s` or `250ms`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Span {
    /// This many rows.
    Rows(f64),
    /// This many seconds.
    Seconds(f64),
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (number, unit) = quantity(text).unwrap_or((0.0, "?".to_owned()));
        match seconds(number, &unit) {
            Some(seconds) => Ok(Self::Seconds(seconds)),
            None if unit.is_empty() => Ok(Self::Rows(number)),
            None if months(1.0, &unit).is_some() => {
                refuse!("months differ in length, so `{text}` is no fixed time; give it in days, such as 180d")
            }
            None => refuse!(
                "`{text}` is not a number of rows above zero, such as 60, or a time in w, d, h, min, s or ms, such as 90d"
            ),
        }
    }
}

/// The rows that each fit sees. It parses from a [`Span`], from `36mo`, `4q` or `3y`, or from `expanding`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Window {
    /// The last so many rows, usable or not.
    Rows(usize),
    /// The rows that are less than so many seconds old.
    Seconds(f64),
    /// All rows so far.
    Expanding,
    /// The rows after the same day so many months before, or after that month's last day.
    Months(u32),
}

impl FromStr for Window {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "expanding" {
            return Ok(Self::Expanding);
        }
        if let Some((number, unit)) = quantity(text).filter(|(_, unit)| months(1.0, unit).is_some()) {
            let Some(months) = months(number, &unit) else { refuse!("`{text}` is not a whole number of months") };
            return Ok(Self::Months(months));
        }
        match text
            .parse()
            .map_err(|why| Error::Input(format!("{why}, or in mo, q or y, such as 36mo, or `expanding`")))?
        {
            Span::Rows(rows) if rows.fract() == 0.0 => Ok(Self::Rows(rows as usize)),
            Span::Rows(_) => refuse!("`{text}` is not a whole number of rows"),
            Span::Seconds(seconds) => Ok(Self::Seconds(seconds)),
        }
    }
}

/// How often a window is fitted. It parses from `20`, `1d`, `1w`, `1mo`, `1q` or `1y`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Step {
    /// At the last of every so many rows of a group.
    Rows(u32),
    /// At a group's last row of every so many days. Weeks begin on Monday.
    Days(u32),
    /// At a group's last row of every so many calendar months. Quarters and years begin in January.
    Months(u32),
}

impl FromStr for Step {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let step = quantity(text).and_then(|(number, unit)| match seconds(number, &unit) {
            Some(seconds) => whole(seconds / 86_400.0).map(Self::Days),
            None if unit.is_empty() => whole(number).map(Self::Rows),
            None => months(number, &unit).map(Self::Months),
        });
        let Some(step) = step else {
            refuse!(
                "`{text}` is not a whole number of rows, days or months above zero, such as 20, 1d, 1w, 1mo, 1q or 1y"
            )
        };
        Ok(step)
    }
}

/// An amount of memory. It parses from `256MB`, `4GB` or `1GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Bytes(pub usize);

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (number, unit) = quantity(text).unwrap_or((0.0, "?".to_owned()));
        let (prefix, base) =
            unit.strip_suffix("ib").map_or((unit.trim_end_matches('b'), 1000.0_f64), |prefix| (prefix, 1024.0));
        match ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix) {
            Some(power) => Ok(Self((number * base.powi(power as i32)) as usize)),
            None => refuse!("`{text}` is not an amount of memory, such as 256MB or 4GB"),
        }
    }
}

/// Lets serde read these types as they parse.
macro_rules! from_text {
    ($($type:ty),*) => {$(
        impl TryFrom<String> for $type {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                text.parse()
            }
        }
    )*};
}
from_text!(Span, Window, Step, Bytes);
