//! The order of text from a file without types, where `10` is a number that comes after `9`.

use arrow_array::{Array, cast::AsArray};

use super::codes::{Coded, sortable};
use crate::{
    base::error::Result,
    data::input::{DateOrder, text::cells},
};

/// How the cells of one column compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Collation {
    date_order: usize,
}

/// Numbers, then dates, then other text. Equal keys keep the order of their bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SortKey {
    /// The integer tells apart those that collide as floats.
    Number(i64, i128),
    Instant(i64),
    Text,
}

impl Collation {
    pub fn of<'a>(cells: impl Iterator<Item = &'a str>, dates: Option<DateOrder>) -> Self {
        let slashed = cells.filter(|cell| could_be_date(cell)).map(cells::instant).find_map(cells::Readings::evidence);
        Self { date_order: dates.map(|order| order as usize).or(slashed).unwrap_or_default() }
    }

    pub fn key(self, cell: &str) -> SortKey {
        let cell = cell.trim();
        match fast_float2::parse::<f64, _>(cell) {
            Ok(number) if number.is_finite() => SortKey::Number(sortable(number), cell.parse().unwrap_or_default()),
            _ if could_be_date(cell) => {
                cells::instant(cell).value(Some(self.date_order)).map_or(SortKey::Text, SortKey::Instant)
            }
            _ => SortKey::Text,
        }
    }
}

/// A quick test that spares most keys the date parsers.
fn could_be_date(cell: &str) -> bool {
    cell.bytes().filter(|byte| b"-/. ".contains(byte)).count() >= 2
}

impl Coded {
    /// Sorts levels that are untyped text by what they stand for. With `only_if_uniform`, text that
    /// is not all numbers or all dates keeps the order of its bytes.
    pub fn collate(&mut self, dates: Option<DateOrder>, only_if_uniform: bool) -> Result<()> {
        let Some(levels) = self.levels.as_string_opt::<i32>() else { return Ok(()) };
        let collation = Collation::of(levels.iter().flatten(), dates);
        let keys: Vec<SortKey> =
            levels.iter().map(|level| level.map_or(SortKey::Text, |level| collation.key(level))).collect();
        if keys.is_sorted() || (only_if_uniform && keys[..levels.len() - 1].contains(&SortKey::Text)) {
            return Ok(());
        }
        let mut order: Vec<u32> = (0..keys.len() as u32).collect();
        order.sort_by_key(|&code| keys[code as usize]);
        self.reorder(order)
    }
}
