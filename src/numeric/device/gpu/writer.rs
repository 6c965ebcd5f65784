//! Scales and encodes one column after another, and copies each to the GPU's buffer.
//!
//! Memory is the limit here. A column is read from it once and written once, and stays in the first cache in between.

use std::ops::Range;

use bytemuck::cast_slice;
use pulp::Simd;
use wgpu::WriteOnly;

use super::{
    Kernel,
    job::stride,
    kernel::FULL_SCALE,
    narrow::{ColumnFormat, saves_enough},
    pack::{ColumnRecord, coefficient},
};
use crate::numeric::{
    batch::{Part, Reader},
    linalg::prefetch::prefetch,
    moments::{ColumnMoments, ColumnVisitor},
};

#[derive(Default)]
pub(super) struct ColumnScratch {
    /// One column as the shader reads it, and room to write a vector past it.
    words: Vec<f64>,
    /// Xv and Yv, in units of `FULL_SCALE`, padded to whole vectors.
    pub left: Vec<f64>,
    pub right: Vec<f64>,
    /// For each column that was sent.
    pub records: Vec<ColumnRecord>,
    formats: Vec<ColumnFormat>,
}

/// Writes one segment.
pub(super) struct ColumnWriter<'a, 'b, S> {
    pub simd: S,
    pub scratch: &'a mut ColumnScratch,
    pub kernel: Kernel,
    /// Where the columns come from, with the segment's first row.
    pub source: (&'a Reader<'b>, Part<'a>, usize),
    /// Those of the staged columns that are sent.
    pub sent: Range<usize>,
    /// What a staged column's index lacks of the shader's, where one probe stands for a resident design's terms.
    pub unstaged: usize,
    /// The segment's rows.
    pub length: usize,
    /// Whether each column gets its narrowest format, and a table of those comes first.
    pub narrow: bool,
    pub out: WriteOnly<'a, [u8]>,
    /// The values so far.
    pub end: usize,
}

impl<S: Simd> ColumnVisitor<S> for ColumnWriter<'_, '_, S> {
    #[inline(always)]
    fn visit(&mut self, index: usize, vectors: &[S::f64s], sums: ColumnMoments) {
        let Self { simd, kernel, source: (reader, part, first_row), length, .. } = *self;
        let ColumnScratch { words, left, right, records, formats } = &mut *self.scratch;
        if index == 0 {
            words.resize(stride(length) + S::F64_LANES, 0.0);
            for probe in [&mut *left, &mut *right] {
                probe.clear();
                probe.resize(vectors.len() * S::F64_LANES, 0.0);
            }
            records.clear();
            formats.clear();
            self.end = if self.narrow { self.sent.len() * ColumnFormat::VALUES } else { 0 };
        }
        if index < self.sent.start {
            return;
        }
        // A column that is constant or out of range is sent as zeros.
        let vectors = if sums.square > 0.0 && sums.square.is_finite() { vectors } else { &[] };
        let (values, unit) = (&cast_slice(vectors)[..length.min(vectors.len() * S::F64_LANES)], unit(simd, vectors));
        records.push(ColumnRecord { sums, unit });

        let terms = reader.batch.terms.width();
        let next = match (index + 1).checked_sub(terms) {
            None => reader.term(index + 1, first_row),
            Some(at) => part.targets.get(at).map_or(values, |&target| reader.target(target, first_row)),
        };
        let (probe, mut room) = (S::as_mut_simd_f64s(if index < terms { left } else { right }).0, stride(length));
        let (scale, weight) =
            (simd.splat_f64s(1.0 / unit), simd.splat_f64s(coefficient(index + self.unstaged) / FULL_SCALE));
        let encoded = &mut S::as_mut_simd_f64s(words).0[..vectors.len()];
        for (at, ((&values, probe), encoded)) in vectors.iter().zip(probe).zip(encoded).enumerate() {
            prefetch(next.as_ptr().wrapping_add(at * S::F64_LANES).cast());
            let scaled = simd.mul_f64s(values, scale);
            (*probe, *encoded) = (simd.mul_add_e_f64s(scaled, weight, *probe), kernel.encode::<S>(scaled));
        }
        words[values.len()..room].fill(kernel.encode::<pulp::Scalar>(0.0));
        if self.narrow {
            let power = if unit == 0.0 { 0 } else { 1023 - (unit.to_bits() >> 52) as i32 };
            let format = ColumnFormat { start: self.end as u32, power, ..ColumnFormat::of(values, sums) };
            room = format.values(length);
            if format.bits < 64 {
                format.write(values, &mut words[..room]);
            }
            formats.push(format);
        }
        let bytes = 8 * self.end..8 * (self.end + room);
        if bytes.end <= self.out.len() {
            self.out.slice(bytes).copy_from_slice(cast_slice(&words[..room]));
        }
        self.end += room;
    }
}

impl<S> ColumnWriter<'_, '_, S> {
    /// The number of values written. `None` if a narrow segment turned out too long.
    #[inline(always)]
    pub fn finish(mut self) -> Option<usize> {
        if self.narrow {
            saves_enough(self.end, self.sent.len(), self.length).then_some(())?;
            let formats: &[u8] = cast_slice(&self.scratch.formats);
            self.out.slice(..formats.len()).copy_from_slice(formats);
        }
        Some(self.end)
    }
}

/// The smallest power of two u with 1.001·max|x| / u < `FULL_SCALE`, or zero if there are no values.
#[inline(always)]
fn unit<S: Simd>(simd: S, vectors: &[S::f64s]) -> f64 {
    let ((fours, rest), mut largest) = (vectors.as_chunks::<4>(), [simd.splat_f64s(0.0); 4]);
    for four in fours {
        for (largest, &values) in largest.iter_mut().zip(four) {
            *largest = simd.max_f64s(*largest, simd.abs_f64s(values));
        }
    }
    let mut all = simd.max_f64s(simd.max_f64s(largest[0], largest[1]), simd.max_f64s(largest[2], largest[3]));
    for &values in rest {
        all = simd.max_f64s(all, simd.abs_f64s(values));
    }
    let power_below = f64::from_bits((1.001 * simd.reduce_max_f64s(all)).to_bits() & (0x7ff << 52));
    2.0 * power_below / FULL_SCALE
}
