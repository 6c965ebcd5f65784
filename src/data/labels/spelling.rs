//! How labels are printed.

use arrow_array::{Array, ArrayRef, StringArray, cast::AsArray};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_schema::DataType;

use super::{Labels, Value, notation::Notation, text};
use crate::{
    base::error::Result,
    data::input::{Decimal, NANOS_PER_DAY},
};

/// A column of any flat type as text; bytes that are not UTF-8 are shown in hexadecimal.
pub(crate) fn display(column: &ArrayRef) -> Result<StringArray> {
    let strict = arrow_cast::CastOptions { safe: false, ..Default::default() };
    if let Ok(text) = arrow_cast::cast_with_options(column, &DataType::Utf8, &strict) {
        return Ok(text.as_string().clone());
    }
    let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
    Ok((0..column.len()).map(|row| column.is_valid(row).then(|| formatter.value(row).to_string())).collect())
}

/// Whether a number is written as programs print one, and so is hardly a code such as `1.10` or `007`.
pub(super) fn is_printed_number(cell: &str) -> bool {
    let bare = cell.strip_suffix(".0").unwrap_or(cell);
    bare.parse::<i128>().is_ok_and(|whole| whole.to_string() == bare)
        || cell.parse::<f64>().is_ok_and(|number| zmij::Buffer::new().format(number) == cell)
}

/// Whole days, then the rest in the format `clock`.
fn duration(value: Value<'_>, clock: &str) -> String {
    let Value::Time(nanos) = value else { return String::new() };
    let rest = chrono::DateTime::from_timestamp_nanos(nanos.rem_euclid(NANOS_PER_DAY) as i64);
    format!("{} days{}", nanos.div_euclid(NANOS_PER_DAY), rest.format(clock))
}

impl Labels {
    /// Each label as it stands in a term's name. The float 2008.0 is the level 2008, and times that
    /// are all at midnight are days.
    pub fn names(&self) -> Result<Vec<String>> {
        let codes = || 0..self.len();
        let is_day = |code| !matches!(self.value(code), Value::Time(nanos) if nanos % NANOS_PER_DAY != 0);
        let options = FormatOptions::new()
            .with_timestamp_format(Some(if codes().all(is_day) { "%F" } else { "%F %T%.f" }))
            .with_timestamp_tz_format(Some("%F %T%.f%:z"))
            .with_datetime_format(Some("%F"));
        if let DataType::Duration(_) = self.values.data_type() {
            let clock = if codes().all(is_day) { "" } else { " %T%.f" };
            return Ok(codes().map(|code| duration(self.value(code), clock)).collect());
        }
        if self.values.data_type().is_temporal() {
            let formatter = ArrayFormatter::try_new(&self.values, &options)?;
            return Ok(codes().map(|code| formatter.value(code).to_string()).collect());
        }
        let printed_floats = self.collation.by_value() == Some(Notation::Number(Decimal::Point))
            && self.values.data_type().is_string()
            && codes().filter_map(|code| text(&self.values, code)).all(is_printed_number)
            && codes().skip(1).all(|code| self.value(code - 1) != self.value(code));
        let floats = printed_floats || self.values.data_type().is_floating();
        let name = |name: Option<&str>| {
            let name = name.unwrap_or_default();
            match name.strip_suffix(".0").filter(|_| floats) {
                Some("-0") => "0",
                bare => bare.unwrap_or(name),
            }
            .to_owned()
        };
        Ok(display(&self.values)?.iter().map(name).collect())
    }
}
