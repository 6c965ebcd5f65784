//! What pandas and polars say of their columns in Arrow's metadata.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use arrow_array::{Array, ArrayRef, DictionaryArray, Int32Array, StringArray, cast::AsArray, types::Int64Type};
use arrow_cast::{cast, display::array_value_to_string};
use arrow_schema::{DataType, Field, Schema};
use chrono::{DateTime, Weekday};
use serde_json::Value as Json;

use super::ColumnKind;
use crate::base::{
    error::{Result, refuse},
    text::quote,
};

/// What is known of a column beside its type.
#[derive(Clone, Debug, Default)]
pub(super) struct Hint {
    pub kind: ColumnKind,
    /// Whether it is the index of a pandas frame.
    pub is_index: bool,
    /// Whether it holds lists or structs that stand for no labels.
    pub is_nested: bool,
    coding: Option<Coding>,
}

/// An encoding of labels that is specific to pandas or polars.
#[derive(Clone, Debug)]
enum Coding {
    /// Counts from 1970, with pandas' name for the frequency.
    Periods(String),
    /// Pairs of ends, with their brackets.
    Intervals([char; 2]),
    /// Text, with all its levels in order.
    Enum(Arc<StringArray>),
}

pub(super) fn hints(schema: &Schema) -> Vec<Hint> {
    let pandas: Json =
        schema.metadata().get("pandas").and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
    let list = |name: &str| pandas[name].as_array().into_iter().flatten();
    let indexes: HashSet<&str> = list("index_columns").filter_map(Json::as_str).collect();
    let categoricals: HashSet<&str> = list("columns")
        .filter(|column| column["pandas_type"] == "categorical")
        .filter_map(|column| column["field_name"].as_str())
        .collect();
    let hint = |field: &Field| {
        let coding = coding(field);
        let kind = match (&coding, field.dict_is_ordered()) {
            (Some(Coding::Enum(_) | Coding::Intervals(_)), _) | (_, Some(true)) => ColumnKind::Ordered,
            (_, Some(false)) if categoricals.contains(field.name().as_str()) => ColumnKind::Listed,
            _ => ColumnKind::Typed,
        };
        Hint {
            kind,
            is_index: indexes.contains(field.name().as_str()),
            is_nested: super::value_type(field.data_type()).is_nested() && coding.is_none(),
            coding,
        }
    };
    schema.fields().iter().map(|field| hint(field)).collect()
}

fn coding(field: &Field) -> Option<Coding> {
    if let Some(mut rest) = field.metadata().get("_PL_ENUM_VALUES2").map(String::as_str) {
        // Each level follows its length and a semicolon.
        let levels = std::iter::from_fn(|| {
            let (length, tail) = rest.split_once(';')?;
            let level;
            (level, rest) = tail.split_at_checked(length.parse().ok()?)?;
            Some(level)
        });
        return Some(Coding::Enum(StringArray::from(levels.collect::<Vec<_>>()).into()));
    }
    let details: Json = serde_json::from_str(field.extension_type_metadata()?).ok()?;
    match field.extension_type_name()? {
        "pandas.period" => Some(Coding::Periods(details["freq"].as_str()?.to_owned())),
        "pandas.interval" => Some(Coding::Intervals(match details["closed"].as_str()? {
            "left" => ['[', ')'],
            "both" => ['[', ']'],
            "neither" => ['(', ')'],
            _ => ['(', ']'],
        })),
        _ => None,
    }
}

impl Hint {
    pub fn of(kind: ColumnKind) -> Self {
        Self { kind, ..Self::default() }
    }

    pub fn indexing(self, is_index: bool) -> Self {
        Self { is_index, ..self }
    }

    /// Decodes the column: periods become text, and a declared order becomes a dictionary in that order. If the table's
    /// `kind` has a declared order and this piece does not, the result has no dictionary.
    pub fn plain(&self, column: &ArrayRef, kind: ColumnKind) -> Result<ArrayRef> {
        let flat = || cast(column, super::value_type(column.data_type()));
        match &self.coding {
            None if kind.is_declared() && !self.kind.is_declared() => Ok(flat()?),
            None => Ok(Arc::clone(column)),
            Some(Coding::Periods(frequency)) => {
                let counts = cast(column, &DataType::Int64)?;
                let spell = |count| match period(count, frequency) {
                    Some(text) => Ok(text),
                    None => refuse!("periods of the frequency {} cannot be read; save them as text", quote(frequency)),
                };
                let counts = counts.as_primitive::<Int64Type>().iter();
                Ok(Arc::new(counts.map(|count| count.map(spell).transpose()).collect::<Result<StringArray>>()?))
            }
            Some(Coding::Enum(levels)) => {
                let text = cast(column, &DataType::Utf8)?;
                listed(levels.iter().flatten().collect(), text.as_string::<i32>().iter())
            }
            Some(Coding::Intervals([open, close])) => {
                let flat = flat()?;
                let Some([left, right]) = flat.as_struct_opt().map(|ends| ends.columns()) else { return Ok(flat) };
                let end = |ends: &ArrayRef, row| array_value_to_string(ends, row);
                let spell = |row| {
                    flat.is_valid(row)
                        .then(|| Ok(format!("{open}{}, {}{close}", end(left, row)?, end(right, row)?)))
                        .transpose()
                };
                let text = (0..flat.len()).map(spell).collect::<Result<Vec<_>>>()?;
                let by_ends =
                    [left, right].map(|ends| arrow_ord::sort::SortColumn { values: Arc::clone(ends), options: None });
                let order = arrow_ord::sort::lexsort_to_indices(&by_ends, None)?;
                let mut levels: Vec<&str> =
                    order.values().iter().filter_map(|&row| text[row as usize].as_deref()).collect();
                levels.dedup();
                listed(levels, text.iter().map(Option::as_deref))
            }
        }
    }

    /// Whether its order survives being stored in a way that does not keep dictionaries.
    pub fn carries_its_order(&self) -> bool {
        self.coding.is_some()
    }
}

/// Text as a dictionary of these levels.
fn listed<'a>(levels: Vec<&'a str>, rows: impl Iterator<Item = Option<&'a str>>) -> Result<ArrayRef> {
    let codes: HashMap<&str, i32, foldhash::fast::RandomState> = levels.iter().copied().zip(0..).collect();
    let code = |label: &str| match codes.get(label) {
        Some(&code) => Ok(code),
        None => refuse!("{} is not among the levels that its column declares", quote(label)),
    };
    let keys = rows.map(|label| label.map(code).transpose()).collect::<Result<Int32Array>>()?;
    Ok(Arc::new(DictionaryArray::try_new(keys, Arc::new(StringArray::from(levels)))?))
}

/// A period as pandas prints it.
fn period(count: i64, frequency: &str) -> Option<String> {
    let (unit, anchor) = frequency
        .trim_start_matches(char::is_numeric)
        .split_once('-')
        .unwrap_or((frequency.trim_start_matches(char::is_numeric), "SUN"));
    let time = |seconds: Option<i64>, format| Some(DateTime::from_timestamp(seconds?, 0)?.format(format).to_string());
    let day = |days: i64| time(days.checked_mul(86_400), "%F");
    let fraction = |digits: u32| {
        let units = 10_i64.pow(digits);
        Some(format!(
            "{}.{:02$}",
            time(Some(count.div_euclid(units)), "%F %T")?,
            count.rem_euclid(units),
            digits as usize
        ))
    };
    match unit {
        "Y" | "A" => Some(count.checked_add(1970)?.to_string()),
        "Q" => Some(format!("{}Q{}", 1970 + count.div_euclid(4), count.rem_euclid(4) + 1)),
        "M" => Some(format!("{}-{:02}", 1970 + count.div_euclid(12), count.rem_euclid(12) + 1)),
        "W" => {
            // Week 0 ends on its weekday in the week that starts on Sunday, 28 December 1969.
            let end = count
                .checked_mul(7)?
                .checked_add(i64::from(anchor.parse::<Weekday>().ok()?.num_days_from_sunday()) - 4)?;
            Some(format!("{}/{}", day(end.checked_sub(6)?)?, day(end)?))
        }
        "B" => day((count.checked_add(3)?.div_euclid(5)).checked_mul(7)? + (count + 3).rem_euclid(5) - 3),
        "D" => day(count),
        "h" | "H" => time(count.checked_mul(3600), "%F %R"),
        "min" | "T" => time(count.checked_mul(60), "%F %R"),
        "s" | "S" => time(Some(count), "%F %T"),
        "ms" | "L" => fraction(3),
        "us" | "U" => fraction(6),
        "ns" | "N" => fraction(9),
        _ => None,
    }
}
