//! Labels.

use arrow_array::{Array, ArrayRef, StringArray, cast::AsArray};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_schema::DataType;

use crate::base::error::Result;

/// A column of any flat type as text; bytes that are not UTF-8 are shown in hexadecimal.
pub(crate) fn display(column: &ArrayRef) -> Result<StringArray> {
    let strict = arrow_cast::CastOptions { safe: false, ..Default::default() };
    if let Ok(text) = arrow_cast::cast_with_options(column, &DataType::Utf8, &strict) {
        return Ok(text.as_string().clone());
    }
    let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
    Ok((0..column.len()).map(|row| column.is_valid(row).then(|| formatter.value(row).to_string())).collect())
}
