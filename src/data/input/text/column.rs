//! Builds one column from the cells of a chunk.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, Float64Array, NullArray, TimestampMicrosecondArray,
    builder::{BooleanBuilder, StringBuilder},
};

use super::cells::{self, CellError, ShortYears};
use crate::{
    base::{
        message::{Message, choice, message},
        text::quote,
    },
    data::input::{Decimal, Marks, Role},
};

/// How one file spells its cells; each convention is `None` while the file leaves it open.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spelling {
    pub decimal: Option<usize>,
    pub date_order: Option<usize>,
    /// Whether the header has spaces around its names, so that those around keys are padding too.
    pub padded: bool,
    /// Whether `1.234` could be a thousand, as in files with semicolons.
    pub point_may_group_digits: bool,
}

enum Values {
    /// Nothing but this many missing cells so far.
    Unknown(usize),
    Numbers(Vec<f64>),
    Instants(Vec<Option<i64>>),
    Booleans(BooleanBuilder),
    Text(StringBuilder),
}

/// A cell that shows what kind a column is.
#[derive(Clone, Debug)]
pub(super) struct ExampleCell {
    pub kind: &'static str,
    pub cell: String,
    /// Its record's offset in the chunk, and later its line.
    pub at: usize,
}

/// Why a cell was refused.
pub(super) enum Fault {
    Mixed(ExampleCell),
    Other(Message),
}

pub(super) struct Builder<'a> {
    role: Role,
    marks: &'a Marks,
    spelling: Spelling,
    max_rows: usize,
    /// Whether a cell that parses as an ordinary float can have no other meaning.
    plain: bool,
    values: Values,
    pub example: Option<ExampleCell>,
    pub short_years: ShortYears,
}

impl<'a> Builder<'a> {
    pub fn new(role: Role, marks: &'a Marks, spelling: Spelling, max_rows: usize) -> Self {
        let values = if role == Role::Value { Values::Unknown(0) } else { Values::Text(StringBuilder::new()) };
        let plain = spelling.decimal.map_or(!spelling.point_may_group_digits, |mark| mark == Decimal::Point as usize);
        Self { role, marks, spelling, max_rows, plain, values, example: None, short_years: ShortYears::default() }
    }

    #[inline]
    pub fn push(&mut self, cell: &[u8], offset: usize) -> Result<(), Fault> {
        if let Values::Numbers(numbers) = &mut self.values
            && let Some(number) = quick_number(cell.trim_ascii(), self.plain, self.spelling)
        {
            numbers.push(number);
            return Ok(());
        }
        self.push_slowly(cell, offset)
    }

    fn push_slowly(&mut self, cell: &[u8], offset: usize) -> Result<(), Fault> {
        let typed = match std::str::from_utf8(cell) {
            Ok(typed) => typed,
            Err(_) if self.role == Role::Annotation => &String::from_utf8_lossy(cell),
            Err(_) => return Err(Fault::Other(not_utf8(cell))),
        };
        if let (Values::Text(text), true, false) = (&mut self.values, self.role.keeps_marks(), self.spelling.padded) {
            text.append_value(typed);
            return Ok(());
        }
        let cell = unpad(typed, self.spelling.padded);
        let label = if self.spelling.padded { cell } else { typed };
        let missing = cells::is_missing(cell.as_bytes()) || self.marks.has(cell);
        match &mut self.values {
            Values::Text(text) if missing && !self.role.keeps_marks() => text.append_null(),
            Values::Text(text) if self.role != Role::Value => text.append_value(label),
            Values::Unknown(count) if missing => *count += 1,
            Values::Numbers(numbers) if missing => numbers.push(f64::NAN),
            Values::Instants(instants) if missing => instants.push(None),
            Values::Booleans(booleans) if missing => booleans.append_null(),
            _ => return self.push_value(cell, label, offset),
        }
        Ok(())
    }

    /// `label` is the cell as typed, in case it is text.
    fn push_value(&mut self, cell: &str, label: &str, offset: usize) -> Result<(), Fault> {
        let value = self.read(cell).map_err(Fault::Other)?;
        let example = || ExampleCell { kind: value.kind(), cell: cell.to_owned(), at: offset };
        if let Values::Unknown(missing) = self.values {
            self.example = Some(example());
            self.values = value.column(missing);
            if let Values::Numbers(numbers) = &mut self.values {
                numbers.reserve_exact(self.max_rows.saturating_sub(missing));
            }
        }
        match (&mut self.values, value) {
            (Values::Numbers(numbers), Value::Number(number)) => numbers.push(number),
            (Values::Instants(instants), Value::Instant(instant)) => {
                self.short_years.note(instant, cell);
                instants.push(Some(instant.nanos.div_euclid(1000) as i64));
            }
            (Values::Booleans(booleans), Value::Boolean(boolean)) => booleans.append_value(boolean),
            (Values::Text(text), Value::Text) => text.append_value(label),
            _ => return Err(Fault::Mixed(example())),
        }
        Ok(())
    }

    fn read(&self, cell: &str) -> Result<Value, Message> {
        if let Some(number) = quick_number(cell.as_bytes(), self.plain, self.spelling) {
            return Ok(Value::Number(number));
        }
        if let Some(boolean) = cells::boolean(cell) {
            return Ok(Value::Boolean(boolean));
        }
        if !cell.bytes().any(|byte| byte.is_ascii_digit()) {
            return Ok(fast_float2::parse(cell).map_or(Value::Text, Value::Number));
        }
        match cells::instant(cell).value(self.spelling.date_order) {
            Ok(instant) => return Ok(Value::Instant(instant)),
            Err(CellError::Other) => {}
            Err(why) => return Err(cells::Ambiguity::DATE_ORDER.refusal(cell, why)),
        }
        // Once `1.234` has been taken as it stands, a decimal comma would contradict it.
        let readings = cells::number(cell);
        let open = cell.contains(',') && readings.value(None) == Err(CellError::Ambiguous);
        let decimal = self.spelling.decimal.or((self.plain && !open).then_some(Decimal::Point as usize));
        match readings.value(decimal) {
            Ok(number) => Ok(Value::Number(number)),
            Err(CellError::Other) if cells::is_decorated_number(cell) => Err(message!(
                "{} is a number with a sign or brackets around it; save the column as plain numbers, or write C(column) for categories",
                quote(cell)
            )),
            Err(CellError::Other) => Ok(Value::Text),
            Err(why) => Err(cells::Ambiguity::DECIMAL.refusal(cell, why)),
        }
    }

    /// The sum of its numbers, and how many there are.
    pub fn sum(&self) -> (f64, usize) {
        let Values::Numbers(numbers) = &self.values else { return (0.0, 0) };
        numbers
            .iter()
            .filter(|number| number.is_finite())
            .fold((0.0, 0), |(sum, count), number| (sum + number, count + 1))
    }

    pub fn finish(self) -> ArrayRef {
        match self.values {
            Values::Unknown(missing) => Arc::new(NullArray::new(missing)),
            Values::Numbers(mut numbers) => {
                numbers.shrink_to_fit();
                Arc::new(Float64Array::from(numbers))
            }
            Values::Instants(instants) => Arc::new(TimestampMicrosecondArray::from(instants)),
            Values::Booleans(mut booleans) => Arc::new(booleans.finish()),
            Values::Text(text) => Arc::new(text.finish_cloned()),
        }
    }
}

#[derive(Clone, Copy)]
enum Value {
    Number(f64),
    Instant(cells::Instant),
    Boolean(bool),
    Text,
}

impl Value {
    fn kind(self) -> &'static str {
        match self {
            Self::Number(_) => "a number",
            Self::Instant(_) => "a date",
            Self::Boolean(_) => "a truth value",
            Self::Text => "text",
        }
    }

    /// A column of this kind that starts with some missing cells.
    fn column(self, missing: usize) -> Values {
        match self {
            Self::Number(_) => Values::Numbers(vec![f64::NAN; missing]),
            Self::Instant(_) => Values::Instants(vec![None; missing]),
            Self::Boolean(_) => {
                let mut booleans = BooleanBuilder::new();
                booleans.append_nulls(missing);
                Values::Booleans(booleans)
            }
            Self::Text => {
                let mut text = StringBuilder::new();
                text.append_nulls(missing);
                Values::Text(text)
            }
        }
    }
}

/// The fast path for numbers without grouping marks. `None` leaves the cell to the full parser.
#[inline]
fn quick_number(cell: &[u8], plain: bool, spelling: Spelling) -> Option<f64> {
    if plain {
        return fast_float2::parse(cell).ok();
    }
    let mut copy = [0; 32];
    let copy = copy.get_mut(..cell.len()).filter(|_| !cell.contains(&b'.'))?;
    let settled = spelling.decimal.is_some();
    for (copy, &byte) in copy.iter_mut().zip(cell) {
        *copy = if byte == b',' && settled { b'.' } else { byte };
    }
    fast_float2::parse(copy).ok()
}

pub(super) fn not_utf8(cell: &[u8]) -> Message {
    message!(
        "{} is not UTF-8; name its encoding, as in {}",
        quote(&String::from_utf8_lossy(cell)),
        choice("encoding", "windows-1252")
    )
}

/// A cell without the spaces around it, and in a padded file without the quotes that those hid.
pub(super) fn unpad(cell: &str, padded: bool) -> &str {
    let bare = cell.trim();
    bare.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).filter(|_| padded).unwrap_or(bare)
}
