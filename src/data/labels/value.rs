//! A label's identity: what it stands for, exactly, whatever type holds it.

use std::{borrow::Cow, cmp::Ordering, hash::BuildHasher};

use arrow_array::{
    Array, ArrayRef,
    cast::AsArray,
    downcast_integer_array, downcast_temporal_array,
    types::{Float32Type, Float64Type},
};
use arrow_cast::display::array_value_to_string;
use arrow_schema::DataType;
use unicode_normalization::{UnicodeNormalization, is_nfc};

use crate::data::input::{NANOS_PER_DAY, units_per_day};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Value<'a> {
    /// Truth values are 0 and 1.
    Number(Number),
    /// In nanoseconds.
    Time(i128),
    /// Text in its composed form, or other bytes.
    Text(Cow<'a, [u8]>),
    Missing,
}

/// A row of a column of text.
#[inline]
pub(super) fn text(column: &ArrayRef, row: usize) -> Option<&str> {
    match column.data_type() {
        _ if column.is_null(row) => None,
        DataType::Utf8 => Some(column.as_string::<i32>().value(row)),
        DataType::LargeUtf8 => Some(column.as_string::<i64>().value(row)),
        DataType::Utf8View => Some(column.as_string_view().value(row)),
        _ => None,
    }
}

/// Whether no other encoding of the same text is preferred to this one.
pub(super) fn is_composed(text: &str) -> bool {
    text.is_ascii() || is_nfc(text)
}

impl<'a> Value<'a> {
    pub fn text(text: &'a str) -> Self {
        Self::Text(if is_composed(text) {
            text.as_bytes().into()
        } else {
            String::from_iter(text.nfc()).into_bytes().into()
        })
    }

    /// A row of a column of any flat type that is no dictionary.
    pub fn of(column: &'a ArrayRef, row: usize) -> Self {
        if let Some(text) = text(column, row) {
            return Self::text(text);
        }
        let (column, data_type) = (column.as_ref(), column.data_type());
        let printed = || array_value_to_string(column, row).unwrap_or_default();
        let float = |value: f64, shortest: &dyn Fn() -> String| match value {
            _ if value.is_nan() => Self::Missing,
            _ if value.is_infinite() => Self::Number(Number { mantissa: value.signum() as i128, exponent: i32::MAX }),
            _ if value.fract() == 0.0 && value.abs() < 1e38 => Self::whole(value as i128),
            _ => Number::parse(&shortest()).map_or(Self::Missing, Self::Number),
        };
        match data_type {
            _ if data_type.is_null() || column.is_null(row) => Self::Missing,
            _ if data_type.is_integer() => {
                downcast_integer_array!(column => Self::whole(column.value(row)), _ => Self::Missing)
            }
            DataType::Boolean => Self::whole(column.as_boolean().value(row)),
            DataType::Float64 => float(column.as_primitive::<Float64Type>().value(row), &printed),
            DataType::Float32 => float(column.as_primitive::<Float32Type>().value(row).into(), &printed),
            DataType::Float16 => float(printed().parse().unwrap_or(f64::NAN), &printed),
            DataType::Binary => Self::Text(column.as_binary::<i32>().value(row).into()),
            DataType::LargeBinary => Self::Text(column.as_binary::<i64>().value(row).into()),
            DataType::BinaryView => Self::Text(column.as_binary_view().value(row).into()),
            DataType::FixedSizeBinary(_) => Self::Text(column.as_fixed_size_binary().value(row).into()),
            _ => match units_per_day(data_type) {
                Some(units) => Self::Time(count(column, row) * (NANOS_PER_DAY / i128::from(units))),
                None => {
                    Number::parse(&printed()).map_or_else(|| Self::Text(printed().into_bytes().into()), Self::Number)
                }
            },
        }
    }

    pub fn whole(number: impl Into<i128>) -> Self {
        Self::Number(Number { mantissa: number.into(), exponent: 0 })
    }

    pub fn as_whole(&self) -> Option<i64> {
        let Self::Number(Number { mantissa, exponent: 0 }) = *self else { return None };
        mantissa.try_into().ok()
    }

    pub fn is_finite(&self) -> bool {
        !matches!(self, Self::Missing | Self::Number(Number { exponent: i32::MAX, .. }))
    }
}

/// The units that a row of a column of times holds.
fn count(column: &dyn Array, row: usize) -> i128 {
    match column.data_type() {
        DataType::Duration(_) => {
            let units = arrow_cast::cast(&column.slice(row, 1), &DataType::Int64);
            units.map_or(0, |units| units.as_primitive::<arrow_array::types::Int64Type>().value(0).into())
        }
        _ => downcast_temporal_array!(column => column.value(row).into(), _ => 0),
    }
}

/// `mantissa`·10^`exponent`, with the exponent as near zero as it can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Number {
    mantissa: i128,
    exponent: i32,
}

impl Number {
    /// A finite number of up to 38 digits, as programs write one.
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(mantissa) = text.parse::<i64>() {
            return Some(Self { mantissa: mantissa.into(), exponent: 0 });
        }
        let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let shortened = fraction.trim_end_matches('0');
        let has_digits =
            digits.bytes().any(|byte| byte.is_ascii_digit()) && fraction.bytes().all(|byte| byte.is_ascii_digit());
        let zero = if whole.ends_with(|c: char| c.is_ascii_digit()) { "" } else { "0" };
        let mut mantissa: i128 = has_digits.then(|| format!("{whole}{zero}{shortened}").parse().ok())??;
        let mut exponent = i32::from(exponent.parse::<i16>().ok()?).checked_sub(shortened.len().try_into().ok()?)?;
        while exponent < 0 && mantissa % 10 == 0 {
            (mantissa, exponent) = (mantissa / 10, exponent + 1);
        }
        while let Some(longer) = mantissa.checked_mul(10).filter(|_| exponent > 0) {
            (mantissa, exponent) = (longer, exponent - 1);
        }
        Some(Self { mantissa, exponent })
    }
}

impl Ord for Number {
    fn cmp(&self, other: &Self) -> Ordering {
        if self.exponent < other.exponent {
            return other.cmp(self).reverse();
        }
        let scale = 10_i128.checked_pow(self.exponent.abs_diff(other.exponent));
        match scale.and_then(|scale| self.mantissa.checked_mul(scale)) {
            Some(scaled) => scaled.cmp(&other.mantissa),
            None if self.mantissa == 0 => 0.cmp(&other.mantissa),
            None => self.mantissa.cmp(&0),
        }
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Mixes each row's label into its hash. Equal labels hash alike in every piece, file and type.
pub(crate) fn hash_rows(column: &ArrayRef, hashes: &mut [u64]) {
    let state = foldhash::quality::FixedState::default();
    // A NaN is a label of its own, beside the null.
    let own = |column: &ArrayRef, row| match column.is_null(row) || column.data_type().is_null() {
        true => 0,
        false => state.hash_one(Value::of(column, row)),
    };
    let coded = column.as_any_dictionary_opt().filter(|coded| !coded.values().is_empty());
    let keys = coded.map(|coded| coded.normalized_keys()).unwrap_or_default();
    for (row, hash) in hashes.iter_mut().enumerate() {
        let label = match coded {
            Some(coded) if column.is_valid(row) => own(coded.values(), keys[row]),
            _ => own(column, row),
        };
        *hash = state.hash_one((*hash, label));
    }
}

#[cfg(test)]
mod tests {
    use super::Number;

    #[test]
    fn numbers_compare_exactly_however_they_are_spelled() {
        let rising = [
            &["-1e300"][..],
            &["-2", "-2.0", "-0.2e1"],
            &["-.5", "-0.50"],
            &["0", "-0.0", "0e99", "0e-99", "00"],
            &["1e-300"],
            &["0.1", "1e-1"],
            &["7", "007", "+7", "7."],
            &["100000000000000001"],
            &["100000000000000001.000000000000000001"],
            &["100000000000000002"],
            &["1e30", "1000000000000000000000000000000"],
            &["1e300", "10E299"],
        ];
        let numbers = || rising.iter().enumerate().flat_map(|(rank, same)| same.iter().map(move |text| (rank, text)));
        for (rank, text) in numbers() {
            for (other_rank, other) in numbers() {
                let (a, b) = (Number::parse(text).unwrap(), Number::parse(other).unwrap());
                assert_eq!((a.cmp(&b), a == b), (rank.cmp(&other_rank), rank == other_rank), "{text} and {other}");
            }
        }
        ["", ".", "-", "e5", "1e", "1.-5", "1.2.3", "inf", "NaN", "0x10", "1 "]
            .iter()
            .for_each(|text| assert_eq!(Number::parse(text), None, "{text}"));
    }
}
