//! What a caller may say about how a table is read.

use serde::{Deserialize, Serialize};

use super::{Data, Marks};
use crate::base::memory::Limit;

/// The options for reading a table. `None` means that a setting is inferred.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reading {
    pub conventions: Conventions,
    pub encoding: Option<String>,
    pub marks: Marks,
    /// The column that names a matrix's variables.
    pub names: Option<String>,
    /// Whether the table is a matrix, whose header holds the names of samples and whose rows hold numbers.
    pub is_matrix: bool,
    /// The bytes that the whole job may hold.
    pub memory: Option<usize>,
}

impl Reading {
    pub fn limit(&self) -> Limit {
        Limit::new(self.memory)
    }

    /// The limit for reading `data`. What is in memory already stays there, unless a limit was given.
    pub fn limit_on(&self, data: &Data) -> Limit {
        Limit::new(self.memory.or(data.is_held().then_some(usize::MAX)))
    }
}

/// How numbers and dates are written, as far as that is settled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Conventions {
    pub decimal: Option<Decimal>,
    pub dates: Option<DateOrder>,
}

impl Decimal {
    pub(crate) const ALL: [Self; 2] = [Self::Point, Self::Comma];
}

impl DateOrder {
    pub(crate) const ALL: [Self; 2] = [Self::Dmy, Self::Mdy];
}

/// The decimal mark of a text file. The other one may group thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Decimal {
    /// 1,234.5
    #[cfg_attr(feature = "cli", value(alias = "."))]
    #[serde(alias = ".")]
    Point,
    /// 1.234,5
    #[cfg_attr(feature = "cli", value(alias = ","))]
    #[serde(alias = ",")]
    Comma,
}

/// What comes first in a date such as 03/04/2024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum DateOrder {
    /// The day
    Dmy,
    /// The month
    Mdy,
}
