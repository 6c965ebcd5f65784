//! Labels: the values of keys, levels, clusters and orders. Each has one identity, one order and one
//! spelling, whatever its role and whatever held it.
//!
//! `codes` finds a column's distinct labels, and a `Collation` puts them in order. The `Labels` that
//! result can be spelled, matched with new data, and read as a time line.

mod calendar;
mod codes;
mod collation;
mod digits;
mod matching;
mod near_duplicates;
mod notation;
mod quantity;
mod spelling;
mod time;
mod value;

use arrow_array::{Array, ArrayRef, UInt32Array};
pub(crate) use calendar::{Calendar, date_part, local_time, utc_offsets};
pub(crate) use codes::{Coded, sortable};
pub(crate) use collation::Collation;
pub use digits::Digits;
pub(crate) use matching::Match;
pub(crate) use quantity::Quantity;
pub(crate) use spelling::display;
pub(crate) use time::{TimeUnits, Timeline, instants};
pub(crate) use value::hash_rows;
use value::{Value, text};

use crate::base::error::Result;

/// The distinct labels of a column, in order. A null comes last.
#[derive(Clone, Debug)]
pub(crate) struct Labels {
    pub values: ArrayRef,
    collation: Collation,
}

impl Labels {
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Only the labels with these codes, which must rise.
    pub fn keep(&self, codes: Vec<u32>) -> Result<Self> {
        if codes.len() == self.len() {
            return Ok(self.clone());
        }
        let values = arrow_select::take::take(&self.values, &UInt32Array::from(codes), None)?;
        Ok(Self { values, collation: self.collation.clone() })
    }

    /// Drops the labels that are not among `codes` or not `wanted`, and numbers the rest anew. The
    /// codes of those that are not wanted become `u32::MAX`.
    pub fn compact(&self, codes: &mut [Vec<u32>], wanted: impl Fn(usize) -> bool) -> Result<Self> {
        let mut used = vec![false; self.len()];
        codes.iter().flatten().for_each(|&code| used[code as usize] = true);
        let kept: Vec<u32> =
            (0..self.len()).filter(|&code| used[code] && wanted(code)).map(|code| code as u32).collect();
        if used.iter().filter(|used| **used).count() > kept.len() || kept.iter().zip(0..).any(|(&old, new)| old != new)
        {
            let mut ranks = vec![u32::MAX; self.len()];
            kept.iter().zip(0..).for_each(|(&code, rank)| ranks[code as usize] = rank);
            codes::recode(codes, &ranks);
        }
        self.keep(kept)
    }

    /// Whether a label stands for no value where one is needed: a null, or a number that is not finite.
    pub fn is_missing(&self, code: usize) -> bool {
        !self.value(code).is_finite()
    }

    /// What a label stands for. Unless an order is declared, these rise with the codes.
    fn value(&self, code: usize) -> Value<'_> {
        match (self.collation.by_value(), text(&self.values, code)) {
            (Some(notation), Some(cell)) => notation.read(cell).unwrap_or(Value::Missing),
            _ => Value::of(&self.values, code),
        }
    }
}
