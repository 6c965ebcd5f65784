//! The marks for a missing value that a caller adds to the usual ones.

use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef, BooleanArray,
    cast::AsArray,
    types::{Float64Type, Int64Type},
};
use arrow_cast::cast;
use arrow_schema::DataType;

use super::{ColumnKind, Conventions, Decimal, NANOS_PER_DAY, Role, cells, units_per_day, value_type};
use crate::base::error::Result;

/// Each mark as text and, where it reads as one, as a number and as an instant in nanoseconds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Marks {
    texts: Vec<String>,
    numbers: Vec<f64>,
    instants: Vec<i128>,
}

impl Marks {
    pub fn new(marks: &[String], conventions: Conventions) -> Self {
        let texts: Vec<String> = marks.iter().map(|mark| mark.trim().to_owned()).collect();
        let number = |mark: &String| {
            let given = conventions.decimal.map(|decimal| decimal as usize);
            let mut tried = [given, Some(Decimal::Point as usize), None].into_iter();
            tried.find_map(|decimal| cells::number(mark).value(decimal).ok())
        };
        let instant = |mark: &String| cells::instant(mark).value(conventions.dates.map(|order| order as usize)).ok();
        Self {
            numbers: texts.iter().filter_map(number).collect(),
            instants: texts.iter().filter_map(instant).map(|instant| instant.nanos).collect(),
            texts,
        }
    }

    /// Whether a cell is spelled as a mark is.
    pub fn has(&self, cell: &str) -> bool {
        self.texts.iter().any(|mark| mark == cell.trim())
    }

    /// The marks that are numbers, as a column of this type holds them: -999.9 is not the same in f32 as in f64.
    pub fn numbers_in(&self, data_type: &DataType) -> Result<Vec<f64>> {
        if !data_type.is_floating() {
            return Ok(self.numbers.clone());
        }
        let rounded =
            cast(&cast(&arrow_array::Float64Array::from(self.numbers.clone()), data_type)?, &DataType::Float64)?;
        // A mark beyond the type's range must not turn into its infinity.
        let pairs = rounded.as_primitive::<Float64Type>().values().iter().zip(&self.numbers);
        Ok(pairs.map(|(&rounded, &exact)| if rounded.is_finite() { rounded } else { exact }).collect())
    }

    /// The column with nulls in place of marks. It is copied only if it has one. Keys keep theirs, as they do `NA`.
    pub fn blank(&self, column: &ArrayRef, role: Role, kind: ColumnKind) -> Result<ArrayRef> {
        if self.texts.is_empty() || matches!(role, Role::Key | Role::Annotation) {
            return Ok(Arc::clone(column));
        }
        let flat = cast(column, value_type(column.data_type()))?;
        let is_mark = match (flat.data_type(), units_per_day(flat.data_type())) {
            (data_type, _) if data_type.is_numeric() => {
                let (marks, values) = (self.numbers_in(data_type)?, cast(&flat, &DataType::Float64)?);
                BooleanArray::from_unary(values.as_primitive::<Float64Type>(), |value| marks.contains(&value))
            }
            (data_type, _) if data_type.is_string() => {
                // Labels from a text file may be numbers in any spelling.
                let is_marked_number = |cell: &str| {
                    kind == ColumnKind::Untyped
                        && cells::is_number(cell.as_bytes())
                        && cells::number(cell.trim()).value(None).is_ok_and(|number| self.numbers.contains(&number))
                };
                let cells = cast(&flat, &DataType::Utf8View)?;
                BooleanArray::from_unary(cells.as_string_view(), |cell| self.has(cell) || is_marked_number(cell))
            }
            (DataType::Date32 | DataType::Date64 | DataType::Timestamp(..), Some(units)) => {
                let (counts, nanos) = (cast(&flat, &DataType::Int64)?, NANOS_PER_DAY / i128::from(units));
                let is_mark = |count: i64| self.instants.contains(&(i128::from(count) * nanos));
                BooleanArray::from_unary(counts.as_primitive::<Int64Type>(), is_mark)
            }
            _ => return Ok(Arc::clone(column)),
        };
        if is_mark.true_count() == 0 {
            return Ok(Arc::clone(column));
        }
        // A dictionary stays, since it may declare the order of the levels.
        let column = if column.as_any_dictionary_opt().is_some() { column } else { &flat };
        Ok(arrow_select::nullif::nullif(column, &is_mark)?)
    }
}
