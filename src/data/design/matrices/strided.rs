//! A strided array of any numeric type, read as f64.

use std::ops::Range;

use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, types::Float16Type};
use arrow_buffer::{ArrowNativeType, Buffer};
use arrow_schema::DataType;

use super::{ChangeDetector, SampleSelection};
use crate::{
    base::{
        error::{Result, refuse},
        vectors::vectorised,
    },
    data::design::numbers::epsilon_of,
    numeric::batch::lies_within,
};

/// The value that marks a missing entry among a table's small integers.
pub(super) const BYTE_GAP: u8 = u8::MAX;
pub(super) const SHORT_GAP: i16 = i16::MIN;

#[derive(Clone)]
pub(super) struct StridedArray {
    pub bytes: Buffer,
    pub data_type: DataType,
    /// Whether [`BYTE_GAP`] or [`SHORT_GAP`] is a gap.
    pub marks_gaps: bool,
    /// The offset, in values, of the first variable's first sample. It may lie outside `bytes`.
    pub origin: isize,
    pub variables: usize,
    pub variable_stride: isize,
    /// The length and stride of each axis along which the samples run, the fastest first. There is at least one.
    pub axes: Vec<(usize, isize)>,
}

/// The offsets of some samples from the start of their variable.
enum SampleOffsets {
    From(isize),
    Each(Vec<isize>),
}

impl StridedArray {
    pub fn new(values: &ArrayRef, origin: usize, axes: &[(usize, isize)]) -> Result<Self> {
        let (data, data_type) = (values.to_data(), values.data_type().clone());
        let size = data_type.primitive_width().filter(|_| data_type.is_integer() || data_type.is_floating());
        let Some(size) = size.filter(|_| values.null_count() == 0) else {
            refuse!("an array must hold integers or floats, with NaN for a gap, and not {data_type} or nulls");
        };
        let ([(variables, variable_stride), given @ ..], true) = (axes, lies_within(values.len(), origin, axes)) else {
            refuse!("the axes {axes:?} do not lie within {} values", values.len());
        };
        let mut axes = vec![(1, 1)];
        for &(length, stride) in given.iter().rev().filter(|axis| axis.0 != 1) {
            match axes.last_mut() {
                Some(inner) if inner.0 == 1 => *inner = (length, stride),
                Some(inner) if inner.1.checked_mul(inner.0 as isize) == Some(stride) => inner.0 *= length,
                _ => axes.push((length, stride)),
            }
        }
        let bytes = data.buffers()[0].slice_with_length(data.offset() * size, values.len() * size);
        let (origin, variables, variable_stride) = (origin as isize, *variables, *variable_stride);
        Ok(Self { bytes, data_type, marks_gaps: false, origin, variables, variable_stride, axes })
    }

    pub fn samples(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    pub fn epsilon(&self) -> f64 {
        epsilon_of(&self.data_type)
    }

    pub fn change_detector(&self) -> ChangeDetector {
        const PIECE: usize = 1 << 20;
        let piece = |start: usize| self.bytes.slice_with_length(start, PIECE.min(self.bytes.len() - start));
        ChangeDetector::new((0..self.bytes.len()).step_by(PIECE).map(piece), PIECE >> 10)
    }

    #[inline]
    fn place(&self, mut sample: usize) -> isize {
        let (&(_, slowest), others) = self.axes.split_last().expect("there is an axis");
        let mut place = 0;
        for &(length, stride) in others {
            (place, sample) = (place + (sample % length) as isize * stride, sample / length);
        }
        place + sample as isize * slowest
    }

    fn walk(&self, picked: &SampleSelection) -> SampleOffsets {
        let (length, stride) = self.axes[0];
        match picked {
            SampleSelection::Each(samples) => {
                SampleOffsets::Each(samples.iter().map(|&sample| self.place(sample)).collect())
            }
            SampleSelection::Run(run) if stride == 1 && run.start % length + run.len() <= length => {
                SampleOffsets::From(self.place(run.start))
            }
            SampleSelection::Run(run) => {
                let mut places = Vec::with_capacity(run.len());
                while let start = run.start + places.len()
                    && start < run.end
                {
                    let (first, count) = (self.place(start), (length - start % length).min(run.end - start));
                    places.extend((0..count as isize).map(|step| first + step * stride));
                }
                SampleOffsets::Each(places)
            }
        }
    }

    pub fn read(&self, variables: Range<usize>, picked: &SampleSelection, out: &mut [f64]) {
        let job = Widening { array: self, walk: self.walk(picked), variables, out };
        match self.data_type {
            DataType::UInt8 if self.marks_gaps => {
                job.run(|value: u8| if value == BYTE_GAP { f32::NAN } else { value.into() }.into())
            }
            DataType::Int16 if self.marks_gaps => {
                job.run(|value: i16| if value == SHORT_GAP { f32::NAN } else { value.into() }.into())
            }
            DataType::Int8 => job.run::<i8>(f64::from),
            DataType::UInt8 => job.run::<u8>(f64::from),
            DataType::Int16 => job.run::<i16>(f64::from),
            DataType::UInt16 => job.run::<u16>(f64::from),
            DataType::Int32 => job.run::<i32>(f64::from),
            DataType::UInt32 => job.run::<u32>(f64::from),
            DataType::Int64 => job.run(|value: i64| value as f64),
            DataType::UInt64 => job.run(|value: u64| value as f64),
            DataType::Float16 => job.run::<<Float16Type as ArrowPrimitiveType>::Native>(f64::from),
            DataType::Float32 => job.run::<f32>(f64::from),
            _ => job.run(|value: f64| value),
        }
    }
}

struct Widening<'a> {
    array: &'a StridedArray,
    walk: SampleOffsets,
    variables: Range<usize>,
    out: &'a mut [f64],
}

impl Widening<'_> {
    fn run<T: ArrowNativeType>(self, widen: impl Fn(T) -> f64) {
        let Self { array, walk, variables, out } = self;
        let (values, rows) = (array.bytes.typed_data::<T>(), out.len() / variables.len().max(1));
        vectorised(
            #[inline(always)]
            || {
                for (variable, out) in variables.zip(out.chunks_exact_mut(rows.max(1))) {
                    let start = array.origin + variable as isize * array.variable_stride;
                    match &walk {
                        SampleOffsets::From(first) => {
                            for (out, &value) in out.iter_mut().zip(&values[(start + first) as usize..][..rows]) {
                                *out = widen(value);
                            }
                        }
                        SampleOffsets::Each(places) => {
                            for (out, place) in out.iter_mut().zip(places) {
                                *out = widen(values[(start + place) as usize]);
                            }
                        }
                    }
                }
            },
        );
    }
}
