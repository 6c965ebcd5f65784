//! Arrow's types, as far as they differ between the pieces of one column.

use arrow_array::{Array, ArrayRef, Float64Array, new_null_array};
use arrow_buffer::ScalarBuffer;
use arrow_cast::{CastOptions, cast, cast_with_options};
use arrow_schema::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, TimeUnit};

use super::Role;
use crate::base::{
    error::{Result, refuse},
    text::quote,
};

pub(crate) const NANOS_PER_DAY: i128 = 86_400_000_000_000;

/// The type of a column's values, whether or not a dictionary holds them.
pub(crate) fn value_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => values,
        DataType::RunEndEncoded(_, values) => values.data_type(),
        other => other,
    }
}

/// A time type's units in a day.
pub(crate) fn units_per_day(data_type: &DataType) -> Option<i64> {
    let unit = match data_type {
        DataType::Date32 => return Some(1),
        DataType::Date64 => TimeUnit::Millisecond,
        DataType::Timestamp(unit, _) | DataType::Duration(unit) | DataType::Time32(unit) | DataType::Time64(unit) => {
            *unit
        }
        _ => return None,
    };
    Some(
        86_400
            * match unit {
                TimeUnit::Second => 1,
                TimeUnit::Millisecond => 1_000,
                TimeUnit::Microsecond => 1_000_000,
                TimeUnit::Nanosecond => 1_000_000_000,
            },
    )
}

/// Gives a column one type, where chunks or files differ. Labels must lose nothing by it.
pub(crate) fn unify(column: &mut [ArrayRef], name: &str, role: Role) -> Result<()> {
    let mut common = DataType::Null;
    for other in column.iter().map(|array| value_type(array.data_type())) {
        let Some(both) = holding_both(&common, other) else {
            refuse!("column {} is {common} in one file and {other} in another", quote(name))
        };
        common = both;
    }
    for array in column {
        let own = value_type(array.data_type()).clone();
        if own.is_null() {
            *array = new_null_array(&common, array.len());
        } else if own != common || matches!(array.data_type(), DataType::RunEndEncoded(..)) {
            let plain = cast(array, &own)?;
            *array = cast_with_options(&plain, &common, &CastOptions { safe: false, ..CastOptions::default() })?;
            if role != Role::Value
                && common.is_floating()
                && !own.is_floating()
                && cast(array, &own)?.as_ref() != plain.as_ref()
            {
                refuse!(
                    "column {} is {own} in one file and {common} in another, which cannot hold all its digits",
                    quote(name)
                );
            }
        }
    }
    Ok(())
}

fn holding_both(first: &DataType, second: &DataType) -> Option<DataType> {
    use DataType::{Decimal128, Decimal256, Float64, Int64, Null, Timestamp, UInt64};
    Some(match (first, second) {
        (Null, only) | (only, Null) => only.clone(),
        _ if first == second || (first.is_string() && second.is_string()) => first.clone(),
        _ if [first, second].iter().all(|one| one.is_integer() && **one != UInt64) => Int64,
        _ if first.is_unsigned_integer() && second.is_unsigned_integer() => UInt64,
        (Timestamp(unit, zone), Timestamp(other_unit, other_zone)) if zone == other_zone => {
            Timestamp(*unit.max(other_unit), zone.clone())
        }
        _ if first.is_numeric() && second.is_numeric() => match digits(first).zip(digits(second)) {
            None => Float64,
            Some(((whole, scale), (other_whole, other_scale))) => {
                let scale = scale.max(other_scale);
                match (whole.max(other_whole) + scale) as u8 {
                    precision @ ..=DECIMAL128_MAX_PRECISION => Decimal128(precision, scale as i8),
                    precision => Decimal256(precision.min(DECIMAL256_MAX_PRECISION), scale as i8),
                }
            }
        },
        _ => return None,
    })
}

/// An exact type's digits before and after the point.
fn digits(data_type: &DataType) -> Option<(i16, i16)> {
    use DataType::{Decimal32, Decimal64, Decimal128, Decimal256};
    match *data_type {
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => Some((i16::from(precision) - i16::from(scale), scale.max(0).into())),
        _ => data_type.is_integer().then_some((20, 0)),
    }
}

/// Whether a type's values are text or other bytes.
pub(crate) fn is_bytes(data_type: &DataType) -> bool {
    use DataType::{Binary, BinaryView, FixedSizeBinary, LargeBinary};
    data_type.is_string() || matches!(data_type, Binary | LargeBinary | BinaryView | FixedSizeBinary(_))
}

/// A column's values, with NaN for null.
pub(crate) fn with_nans(column: &Float64Array) -> ScalarBuffer<f64> {
    match column.null_count() {
        0 => column.values().clone(),
        _ => column.iter().map(|value| value.unwrap_or(f64::NAN)).collect(),
    }
}
