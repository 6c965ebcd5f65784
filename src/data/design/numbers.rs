//! An Arrow column of any numeric kind, read as f64 in the grouped order.

use std::{num::NonZeroUsize, ops::Range};

use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, cast::AsArray, types};
use arrow_buffer::{ArrowNativeType, Buffer, ScalarBuffer};
use arrow_schema::DataType;

use super::change_detector::ChangeDetector;
use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
    },
    data::{
        groups::Groups,
        input::{PIECE_ROWS, units_per_day, value_type, with_nans},
    },
    numeric::{batch::TEXT_EPSILON, linalg::prefetch::prefetch},
};

/// Three cache lines.
const AHEAD_BYTES: usize = 192;

pub(crate) struct Numbers {
    pub pieces: Box<dyn Gather>,
    /// The relative rounding of its values.
    pub epsilon: f64,
    /// Present if the column is borrowed from memory that the caller can still write to.
    pub change_detector: Option<ChangeDetector>,
}

impl Numbers {
    /// Missing values become NaN, truth values 0 and 1, and times days since 1970.
    pub fn new(pieces: Vec<ArrayRef>, groups: &Groups, guarded: bool) -> Result<Self> {
        let address = |piece: &ArrayRef| piece.to_data().buffers().first().map(|values| values.data_ptr().addr());
        let arranger = Arranger { groups, addresses: pieces.iter().filter(|_| guarded).map(address).collect() };
        let data_type = value_type(pieces[0].data_type()).clone();
        let epsilon = epsilon_of(&data_type);
        let plain = pieces.iter().all(|piece| piece.null_count() == 0 && *piece.data_type() == data_type);
        let (pieces, change_detector) = match data_type {
            DataType::Float32 if plain => arranger.converted::<types::Float32Type>(pieces, f64::from),
            DataType::Int64 if plain => arranger.converted::<types::Int64Type>(pieces, |value| value as f64),
            DataType::Int32 if plain => arranger.converted::<types::Int32Type>(pieces, f64::from),
            DataType::Int16 if plain => arranger.converted::<types::Int16Type>(pieces, f64::from),
            DataType::Int8 if plain => arranger.converted::<types::Int8Type>(pieces, f64::from),
            DataType::UInt8 if plain => arranger.converted::<types::UInt8Type>(pieces, f64::from),
            _ => {
                let (pieces, change_detector) = arranger.arranged(all_floats(pieces)?);
                (Box::new(Floats(pieces)) as Box<dyn Gather>, change_detector)
            }
        };
        Ok(Self { pieces, epsilon, change_detector })
    }

    /// The codes of a category, of which `null` is missing.
    pub fn of_codes(codes: Vec<Vec<u32>>, null: u32, groups: &Groups) -> Self {
        let convert = move |code: u32| if code == null { f64::NAN } else { code.into() };
        let pieces = groups.arranged(codes.into_iter().map(ScalarBuffer::from).collect());
        Self { pieces: Box::new(Converted { pieces, convert }), epsilon: TEXT_EPSILON, change_detector: None }
    }

    /// Counts that are in the grouped order already.
    pub fn of_grouped<T: ArrowNativeType + Into<f64>>(counts: Vec<T>) -> Self {
        Self { pieces: Box::new(Grouped(counts)), epsilon: TEXT_EPSILON, change_detector: None }
    }

    /// For a column of times, the rounding error of each day count that [`Self::new`] gives. It is at most a third of a
    /// microsecond.
    pub fn remainders(pieces: &[ArrayRef], groups: &Groups) -> Result<Option<Self>> {
        let Some(units) = units_per_day(value_type(pieces[0].data_type())).filter(|&units| units > 1) else {
            return Ok(None);
        };
        let remainder = |count: i64| {
            let (days, rounded) = (count as f64 / units as f64, count as f64);
            (days.mul_add(-units as f64, rounded) + (i128::from(count) - rounded as i128) as f64) / units as f64
        };
        let of_piece = |piece: &ArrayRef| {
            let counts = arrow_cast::cast(piece, &DataType::Int64)?;
            Ok(counts
                .as_primitive::<types::Int64Type>()
                .values()
                .iter()
                .map(|&count| remainder(count) as f32)
                .collect())
        };
        let pieces = groups.arranged::<f32>(spread(pieces).try_map(of_piece)?);
        Ok(Some(Self {
            pieces: Box::new(Converted { pieces, convert: f64::from }),
            epsilon: TEXT_EPSILON,
            change_detector: None,
        }))
    }

    pub fn read(&self, groups: &Groups, rows: Range<usize>, out: &mut [f64]) {
        if let (Some(change_detector), None) = (&self.change_detector, &groups.positions) {
            let (piece, start) = groups.piece_of(rows.start);
            change_detector.record_behind(piece, start..start + rows.len());
        }
        self.pieces.read(groups, rows, out);
    }

    /// The rows without a copy, if they are f64 and lie together in one piece.
    pub fn borrow(&self, groups: &Groups, rows: Range<usize>) -> Option<&[f64]> {
        let pieces = self.pieces.floats().filter(|_| groups.positions.is_none())?;
        let (piece, start) = groups.piece_of(rows.start);
        self.change_detector
            .iter()
            .for_each(|change_detector| change_detector.record_behind(piece, start..start + rows.len()));
        pieces[piece].get(start..start + rows.len())
    }
}

/// Reorders a column's pieces by group, and makes a [`ChangeDetector`] for those that remain in the caller's memory.
struct Arranger<'a> {
    groups: &'a Groups,
    /// The original address of each piece's values, which shows whether it was copied. Empty if changes need not be
    /// detected.
    addresses: Vec<Option<NonZeroUsize>>,
}

impl Arranger<'_> {
    fn arranged<T: ArrowNativeType>(
        &self,
        pieces: Vec<ScalarBuffer<T>>,
    ) -> (Vec<ScalarBuffer<T>>, Option<ChangeDetector>) {
        let pieces = self.groups.arranged(pieces);
        let lent = pieces.iter().map(ScalarBuffer::inner).zip(&self.addresses);
        let lent = lent.map(
            |(bytes, &address)| {
                if Some(bytes.data_ptr().addr()) == address { bytes.clone() } else { Buffer::default() }
            },
        );
        let change_detector = (!self.addresses.is_empty()).then(|| ChangeDetector::new(lent, size_of::<T>()));
        (pieces, change_detector)
    }

    fn converted<T: ArrowPrimitiveType>(
        &self,
        pieces: Vec<ArrayRef>,
        convert: impl Fn(T::Native) -> f64 + Send + Sync + 'static,
    ) -> (Box<dyn Gather>, Option<ChangeDetector>) {
        let (pieces, change_detector) =
            self.arranged(pieces.into_iter().map(|piece| piece.as_primitive::<T>().values().clone()).collect());
        (Box::new(Converted { pieces, convert }), change_detector)
    }
}

/// The relative rounding of a type's values.
pub(super) fn epsilon_of(data_type: &DataType) -> f64 {
    match data_type {
        DataType::Float32 => f32::EPSILON.into(),
        DataType::Float16 => 1.0 / 1024.0,
        _ => TEXT_EPSILON,
    }
}

/// Converts each piece to f64. A piece that is the same array as the one before it, as in a grid's time column, is
/// converted once.
fn all_floats(pieces: Vec<ArrayRef>) -> Result<Vec<ScalarBuffer<f64>>> {
    let mut runs: Vec<(ArrayRef, usize)> = Vec::new();
    for piece in pieces {
        match runs.last_mut() {
            Some((last, count)) if last.to_data().ptr_eq(&piece.to_data()) => *count += 1,
            _ => runs.push((piece, 1)),
        }
    }
    let runs = spread(runs).try_map(|(piece, count)| Ok(vec![floats(piece)?; count]));
    Ok(runs?.into_iter().flatten().collect())
}

pub(super) fn floats(piece: ArrayRef) -> Result<ScalarBuffer<f64>> {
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
    Ok(with_nans(&floats))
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

struct Grouped<T>(Vec<T>);

impl<T: ArrowNativeType + Into<f64>> Gather for Grouped<T> {
    fn read(&self, _: &Groups, rows: Range<usize>, out: &mut [f64]) {
        out.iter_mut().zip(&self.0[rows]).for_each(|(out, &count)| *out = count.into());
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
            let value = &pieces[position as usize / PIECE_ROWS][position as usize % PIECE_ROWS];
            // Prefetch the next group's values: there are more pieces than the hardware prefetcher can track.
            prefetch(std::ptr::from_ref(value).cast::<u8>().wrapping_add(AHEAD_BYTES));
            *out = convert(*value);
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
