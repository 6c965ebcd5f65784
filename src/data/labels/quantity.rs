//! What a column's values stand for, whatever type or spelling holds them.

use arrow_schema::DataType;
use serde::{Deserialize, Serialize};

use super::{Labels, notation::Notation};
use crate::{
    base::error::{Result, refuse},
    data::input::value_type,
};

/// New data must hold the same quantity as the column that was fitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Quantity {
    /// Also truth values.
    Numbers,
    /// With or without a time of day.
    Dates,
    Durations,
    TimesOfDay,
    /// Labels such as 2024-03 or 2024Q1. Only a time line tells their length, as one of the following.
    Periods,
    Seasons,
    Halves,
    Quarters,
    Months,
    Weeks,
}

impl Quantity {
    /// `None` for text, and for a column without any value.
    pub fn of_type(data_type: &DataType) -> Option<Self> {
        Some(match value_type(data_type) {
            DataType::Date32 | DataType::Date64 | DataType::Timestamp(..) => Self::Dates,
            DataType::Duration(_) => Self::Durations,
            DataType::Time32(_) | DataType::Time64(_) => Self::TimesOfDay,
            other if other.is_numeric() || *other == DataType::Boolean => Self::Numbers,
            _ => return None,
        })
    }

    /// Refuses new data that holds this quantity where another was `fitted`.
    pub fn require(self, fitted: Self) -> Result<()> {
        let advice = match (fitted, self) {
            _ if fitted == self => return Ok(()),
            (Self::Dates, Self::Numbers) => {
                "; save them as dates such as 2024-03-13, not as a spreadsheet's day numbers"
            }
            _ => "",
        };
        refuse!("it held {} when it was fitted, but holds {} in the new data{advice}", fitted.name(), self.name())
    }

    fn name(self) -> &'static str {
        match self {
            Self::Numbers => "numbers",
            Self::Dates => "dates",
            Self::Durations => "lengths of time",
            Self::TimesOfDay => "times of day",
            Self::Periods => "periods",
            Self::Seasons => "seasons",
            Self::Halves => "half-years",
            Self::Quarters => "quarters",
            Self::Months => "months",
            Self::Weeks => "weeks",
        }
    }
}

impl Labels {
    /// `None` for text that spells no one quantity, or has only marks for missing values.
    pub fn quantity(&self) -> Option<Quantity> {
        if !self.values.data_type().is_string() {
            return Quantity::of_type(self.values.data_type());
        }
        let notation = *self.collation.notations.first()?;
        let has_value = (0..self.len()).any(|code| self.read(Some(notation), code).is_finite());
        has_value.then(|| match notation {
            Notation::Period(_) => Quantity::Periods,
            other => other.quantity(),
        })
    }
}
