//! The row of totals that spreadsheets put under a table.

use super::{
    cells,
    chunks::{Records, line_ends, records, scan},
};
use crate::data::input::Decimal;

const NAMES: [&str; 12] = [
    "total",
    "totals",
    "grand total",
    "sum",
    "summe",
    "gesamt",
    "gesamtergebnis",
    "totaal",
    "totale",
    "total général",
    "total general",
    "合计",
];

/// A last record that has a cell such as `Total`.
pub(super) struct TotalsRow {
    pub name: String,
    pub cells: Vec<String>,
    pub record: Records,
}

impl TotalsRow {
    /// Takes it off the end of `chunk`, if there is one.
    pub fn split_off(chunk: &mut Records, separator: u8) -> Option<Self> {
        let is_filler = |byte: &u8| byte.is_ascii_whitespace() || [separator, b'"'].contains(byte);
        let end = chunk.bytes.iter().rposition(|byte| !is_filler(byte))?;
        let start = memchr::memrchr2(b'\n', b'\r', &chunk.bytes[..end]).map_or(0, |at| at + 1);
        let mut cells = Vec::new();
        let first_record = |_, record: &[&[u8]]| {
            cells.extend(record.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()));
            Ok(false)
        };
        records(&chunk.bytes[start..], separator, first_record).ok()?;
        let name =
            cells.iter().find(|cell| NAMES.contains(&cell.trim_end_matches(':').to_lowercase().as_str()))?.clone();
        // The line may be the end of a quoted cell.
        scan(&chunk.bytes[..start], separator).1.is_none().then(|| {
            let (line, bytes) = (chunk.line_at(start), chunk.bytes.split_off(start));
            Self { name, cells, record: Records { line, lines: line_ends(&bytes), bytes } }
        })
    }

    /// Whether at least half of its numbers are the sums of their columns, to the digits that it shows.
    /// `sums` has each numeric column with the sum and count of the numbers above.
    pub fn holds(&self, sums: impl Iterator<Item = (usize, (f64, usize))>, mark: Decimal) -> bool {
        let is_sum = |(column, (sum, count)): (usize, (f64, usize))| {
            let plain = cells::plain_number(self.cells.get(column)?, mark)?;
            let (digits, exponent) = plain.split_once(['e', 'E']).unwrap_or((&plain, "0"));
            let decimals = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i32);
            let step = 10_f64.powi(exponent.parse::<i32>().ok()?.saturating_sub(decimals));
            // Each number above may have been rounded on its own, unless they are all whole.
            let whole = decimals == 0 && sum.fract() == 0.0;
            let rounding = if whole { 0.0 } else { step * (count as f64).sqrt() };
            (count > 1).then_some((plain.parse::<f64>().ok()? - sum).abs() <= rounding + 1e-9 * sum.abs())
        };
        let matches_sum: Vec<bool> = sums.filter_map(is_sum).collect();
        matches_sum.contains(&true) && 2 * matches_sum.iter().filter(|is_sum| **is_sum).count() >= matches_sum.len()
    }
}
