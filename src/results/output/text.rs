//! CSV and JSON. Floats are written with the fewest digits that read back as the same number.

use arrow_array::{
    Array, ArrayRef, RecordBatch, StringArray,
    cast::AsArray,
    types::{Float64Type, Int64Type},
};
use arrow_schema::{DataType, Schema};

use crate::{base::error::Result, data::labels::display};

/// One column, ready to be written cell by cell.
enum Cells<'a> {
    Floats(&'a arrow_array::Float64Array),
    Integers(&'a arrow_array::Int64Array),
    /// Other numbers and truth values, which need no quotes.
    Literals(StringArray),
    Text(StringArray),
}

impl<'a> Cells<'a> {
    fn of(batch: &'a RecordBatch) -> Result<Vec<Self>> {
        let cells = |column: &'a ArrayRef| {
            Ok(match column.data_type() {
                DataType::Float64 => Self::Floats(column.as_primitive::<Float64Type>()),
                DataType::Int64 => Self::Integers(column.as_primitive::<Int64Type>()),
                other if other.is_numeric() || *other == DataType::Boolean => Self::Literals(display(column)?),
                _ => Self::Text(display(column)?),
            })
        };
        batch.columns().iter().map(cells).collect()
    }

    /// Appends a cell, and returns `false` if it is null. Text and non-finite numbers are written by `text`.
    #[inline]
    fn write(&self, row: usize, out: &mut Vec<u8>, text: impl Fn(&str, &mut Vec<u8>)) -> bool {
        match self {
            Self::Floats(floats) if floats.is_valid(row) => match floats.value(row) {
                value if value.is_finite() => {
                    out.extend_from_slice(zmij::Buffer::new().format_finite(value).as_bytes())
                }
                value => text(zmij::Buffer::new().format(value), out),
            },
            Self::Integers(integers) if integers.is_valid(row) => {
                out.extend_from_slice(itoa::Buffer::new().format(integers.value(row)).as_bytes());
            }
            Self::Literals(literals) if literals.is_valid(row) => match literals.value(row) {
                special @ ("NaN" | "inf" | "-inf") => text(special, out),
                literal => out.extend_from_slice(literal.as_bytes()),
            },
            Self::Text(cells) if cells.is_valid(row) => text(cells.value(row), out),
            _ => return false,
        }
        true
    }
}

fn csv_text(text: &str, out: &mut Vec<u8>) {
    // A spreadsheet runs such a cell as a formula, unless it is a plain number.
    let runs = text.starts_with(['\t', '\r']) || text.trim_ascii_start().starts_with(['=', '+', '-', '@']);
    let guard = runs && fast_float2::parse::<f64, _>(text.trim_matches(' ')).is_err();
    let quoted = text.bytes().any(|byte| matches!(byte, b',' | b'"' | b'\n' | b'\r' | b';' | b'\t'));
    out.extend(quoted.then_some(b'"'));
    out.extend(guard.then_some(b'\''));
    if quoted {
        out.extend_from_slice(text.replace('"', "\"\"").as_bytes());
        out.push(b'"');
    } else {
        out.extend_from_slice(text.as_bytes());
    }
}

pub(super) fn csv_header(schema: &Schema) -> Vec<u8> {
    let mut out = Vec::new();
    for field in schema.fields() {
        csv_text(field.name(), &mut out);
        out.push(b',');
    }
    out.pop();
    out.push(b'\n');
    out
}

pub(super) fn csv_rows(batch: &RecordBatch) -> Result<Vec<u8>> {
    let columns = Cells::of(batch)?;
    let mut out = Vec::with_capacity(batch.num_rows() * columns.len() * 16);
    for row in 0..batch.num_rows() {
        for cells in &columns {
            cells.write(row, &mut out, csv_text);
            out.push(b',');
        }
        out.pop();
        out.push(b'\n');
    }
    Ok(out)
}

fn json_text(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("text always serialises, and memory takes it");
}

/// An object for each row, each after a comma and a line end.
pub(super) fn json_rows(batch: &RecordBatch) -> Result<Vec<u8>> {
    let label = |(index, field): (usize, &arrow_schema::FieldRef)| {
        let mut label = if index == 0 { b",\n{".to_vec() } else { b",".to_vec() };
        json_text(field.name(), &mut label);
        label.push(b':');
        label
    };
    let labels: Vec<Vec<u8>> = batch.schema_ref().fields().iter().enumerate().map(label).collect();
    let (columns, mut out) = (Cells::of(batch)?, Vec::new());
    for row in 0..batch.num_rows() {
        for (label, cells) in labels.iter().zip(&columns) {
            out.extend_from_slice(label);
            if !cells.write(row, &mut out, json_text) {
                out.extend_from_slice(b"null");
            }
        }
        out.push(b'}');
    }
    Ok(out)
}
