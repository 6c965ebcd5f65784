//! An Arrow column of any numeric kind, read as f64 in the grouped order.

use std::ops::Range;

use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, cast::AsArray, types};
use arrow_buffer::{ArrowNativeType, ScalarBuffer};
use arrow_schema::{DataType, TimeUnit};
use rayon::prelude::*;

use crate::{
    base::error::{Result, refuse},
    data::{
        groups::Groups,
        input::{PIECE_ROWS, value_type},
    },
    numeric::batch::TEXT_EPSILON,
};

pub(crate) struct Numbers {
    pub pieces: Box<dyn Gather>,
    /// The relative rounding of its values.
    pub epsilon: f64,
}

impl Numbers {
    /// Missing values become NaN, truth values 0 and 1, and times days since 1970.
    pub fn new(pieces: Vec<ArrayRef>, groups: &Groups) -> Result<Self> {
        fn lend<T: ArrowPrimitiveType>(
            pieces: Vec<ArrayRef>,
            groups: &Groups,
            convert: impl Fn(T::Native) -> f64 + Send + Sync + 'static,
        ) -> Box<dyn Gather> {
            Box::new(Converted {
                pieces: groups
                    .arranged(pieces.into_iter().map(|piece| piece.as_primitive::<T>().values().clone()).collect()),
                convert,
            })
        }
        let data_type = value_type(pieces[0].data_type()).clone();
        let epsilon = match data_type {
            DataType::Float32 => f32::EPSILON.into(),
            DataType::Float16 => 1.0 / 1024.0,
            _ => TEXT_EPSILON,
        };
        let plain = pieces.iter().all(|piece| piece.null_count() == 0 && *piece.data_type() == data_type);
        let pieces = match data_type {
            DataType::Float32 if plain => lend::<types::Float32Type>(pieces, groups, f64::from),
            DataType::Int64 if plain => lend::<types::Int64Type>(pieces, groups, |value| value as f64),
            DataType::Int32 if plain => lend::<types::Int32Type>(pieces, groups, f64::from),
            DataType::Int16 if plain => lend::<types::Int16Type>(pieces, groups, f64::from),
            DataType::Int8 if plain => lend::<types::Int8Type>(pieces, groups, f64::from),
            DataType::UInt8 if plain => lend::<types::UInt8Type>(pieces, groups, f64::from),
            _ => Box::new(Floats(groups.arranged(pieces.into_par_iter().map(floats).collect::<Result<_>>()?))),
        };
        Ok(Self { pieces, epsilon })
    }

    /// The codes of a category, of which `null` is missing.
    pub fn of_codes(codes: Vec<Vec<u32>>, null: u32, groups: &Groups) -> Self {
        let convert = move |code: u32| if code == null { f64::NAN } else { code.into() };
        let pieces = groups.arranged(codes.into_iter().map(ScalarBuffer::from).collect());
        Self { pieces: Box::new(Converted { pieces, convert }), epsilon: TEXT_EPSILON }
    }

    pub fn read(&self, groups: &Groups, rows: Range<usize>, out: &mut [f64]) {
        self.pieces.read(groups, rows, out);
    }

    /// The rows without a copy, if they are f64 and lie together in one piece.
    pub fn borrow(&self, groups: &Groups, rows: Range<usize>) -> Option<&[f64]> {
        let pieces = self.pieces.floats().filter(|_| groups.positions.is_none())?;
        let (piece, start) = groups.piece_of(rows.start);
        pieces[piece].get(start..start + rows.len())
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

fn floats(piece: ArrayRef) -> Result<ScalarBuffer<f64>> {
    let data_type = value_type(piece.data_type());
    let floats = match units_per_day(data_type) {
        Some(units) => {
            let counts = arrow_cast::cast(&piece, &DataType::Int64)?;
            counts.as_primitive::<types::Int64Type>().unary(|count| count as f64 / units as f64)
        }
        None if data_type.is_numeric() || matches!(data_type, DataType::Boolean | DataType::Null) => {
            arrow_cast::cast(&piece, &DataType::Float64)?.as_primitive::<types::Float64Type>().clone()
        }
        None => refuse!("it is of the type {data_type}, which is no number"),
    };
    Ok(match floats.null_count() {
        0 => floats.values().clone(),
        _ => floats.iter().map(|value| value.unwrap_or(f64::NAN)).collect(),
    })
}

/// Where a column's values are kept.
pub(crate) trait Gather: Send + Sync {
    fn read(&self, groups: &Groups, rows: Range<usize>, out: &mut [f64]);

    fn floats(&self) -> Option<&[ScalarBuffer<f64>]> {
        None
    }
}

struct Floats(Vec<ScalarBuffer<f64>>);

impl Gather for Floats {
    fn read(&self, groups: &Groups, rows: Range<usize>, out: &mut [f64]) {
        gather(&self.0, groups, rows, out, |value| value);
    }

    fn floats(&self) -> Option<&[ScalarBuffer<f64>]> {
        Some(&self.0)
    }
}

struct Converted<T: ArrowNativeType, F> {
    pieces: Vec<ScalarBuffer<T>>,
    convert: F,
}

impl<T: ArrowNativeType, F: Fn(T) -> f64 + Send + Sync> Gather for Converted<T, F> {
    fn read(&self, groups: &Groups, rows: Range<usize>, out: &mut [f64]) {
        gather(&self.pieces, groups, rows, out, &self.convert);
    }
}

/// Writes some grouped rows of a column in arranged pieces to `out`.
pub(crate) fn gather<T: ArrowNativeType, U>(
    pieces: &[ScalarBuffer<T>],
    groups: &Groups,
    rows: Range<usize>,
    out: &mut [U],
    convert: impl Fn(T) -> U,
) {
    if let Some(positions) = &groups.positions {
        for (out, &position) in out.iter_mut().zip(&positions[rows]) {
            *out = convert(pieces[position as usize / PIECE_ROWS][position as usize % PIECE_ROWS]);
        }
        return;
    }
    let (mut piece, mut start) = groups.piece_of(rows.start);
    let mut done = 0;
    while done < rows.len() {
        let values = &pieces[piece][start..];
        out[done..].iter_mut().zip(values).for_each(|(out, &value)| *out = convert(value));
        (piece, start, done) = (piece + 1, 0, done + values.len());
    }
}
