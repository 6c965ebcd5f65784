//! Scales a segment's columns for the GPU, and computes the checksum that its products must match.
//!
//! This is the check of Freivalds (1977). With fixed pseudo-random coefficients v, the host forms the probes Xv and Zv,
//! where Z is X beside the targets. Their dot product must equal vᵀ(XᵀZ)v, and costs two operations for each value.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::{Kernel, Upload, job::stride, kernel::FULL_SCALE, narrow::ColumnFormat};
use crate::numeric::{
    batch::{Part, Reader},
    moments::{ColumnMoments, Counts, Tile},
};

/// What the host keeps of a column that it has sent.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ColumnRecord {
    pub sums: ColumnMoments,
    /// The size of one unit of the scaled values. Zero where they were sent as zeros: the column
    /// is constant, or out of range.
    pub unit: f64,
}

/// A segment's row counts, and the checksum that its products must match.
#[derive(Clone, Copy, Debug)]
pub(super) struct SegmentChecksum {
    pub counts: Counts,
    pub checksum: f64,
    /// The sum of the magnitudes that make up the checksum.
    pub magnitude: f64,
}

#[derive(Default)]
pub(super) struct PacketChecksums {
    pub segments: Vec<SegmentChecksum>,
    pub records: Vec<ColumnRecord>,
    /// Only when a resident design is uploaded: each row's Xv, NaN where the row is left out.
    pub probe: Vec<f64>,
}

/// Column `index`'s entry of v: between 1 and 2 in size, of either sign.
#[inline(always)]
pub(super) fn coefficient(index: usize) -> f64 {
    let hash = (index as u64 + 1).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    f64::from_bits(1.0_f64.to_bits() | (hash & (1 << 63)) | ((hash << 1) >> 12))
}

/// One thread's scratch space for packing.
#[derive(Default)]
pub(super) struct Packer {
    arch: Arch,
    tile: Tile,
    /// The last segment's columns as the shader reads them, and room to write a vector past them.
    words: Vec<f64>,
    /// Xv and Yv, in units of `FULL_SCALE`, padded to whole vectors.
    left: Vec<f64>,
    right: Vec<f64>,
    ones: Vec<f64>,
    formats: Vec<ColumnFormat>,
}

impl Packer {
    /// Packs `rows` of `part`, appends its checksum to `checksums`, and returns the bytes to send. They are fewer than
    /// planned if the segment is narrow. For a resident design, `reader`'s only term is the design's Xv.
    pub fn pack(
        &mut self,
        reader: &mut Reader<'_>,
        part: Part<'_>,
        rows: Range<usize>,
        upload: Upload<'_>,
        checksums: &mut PacketChecksums,
    ) -> &[u8] {
        reader.load(rows.clone());
        let arch = self.arch;
        let words = arch.dispatch(OneSegment { packer: self, reader, part, rows, upload, checksums });
        bytemuck::cast_slice(&self.words[..words])
    }
}

struct OneSegment<'a, 'b> {
    packer: &'a mut Packer,
    reader: &'a Reader<'b>,
    part: Part<'a>,
    rows: Range<usize>,
    upload: Upload<'a>,
    checksums: &'a mut PacketChecksums,
}

impl WithSimd for OneSegment<'_, '_> {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        let Self {
            packer: Packer { tile, words, left, right, ones, formats, .. },
            reader,
            part,
            rows,
            upload,
            checksums,
        } = self;
        tile.stage(simd, reader, part, rows.clone(), rows.len());
        let (staged_terms, length) = (reader.batch.terms.width(), rows.len());
        let (padded, stride) = (length.next_multiple_of(S::F64_LANES), stride(length));
        words.resize(words.len().max((tile.columns.len() + 2) * stride + S::F64_LANES), 0.0);
        for sum in [&mut *left, &mut *right] {
            sum.clear();
            sum.resize(padded, 0.0);
        }
        if let Upload::Weights(_) = upload {
            ones.clear();
            ones.extend((0..padded).map(|row| f64::from(row < length)));
        }

        // The shader sees the terms, the targets and any square roots of weights. Resident terms are not sent again.
        let terms = upload.design().map_or(staged_terms, |design| design.terms);
        let sent = upload.design().map_or(0, |_| terms)..terms + upload.right_columns(part.targets.len());
        let column = |index: usize| {
            let staged = index + staged_terms - terms;
            let (vectors, sums) = match tile.columns.get(staged) {
                Some(&sums) => (tile.vectors::<S>(staged), sums),
                None => (
                    S::as_simd_f64s(&tile.roots().unwrap_or(ones)[..padded]).0,
                    ColumnMoments { square: tile.counts.weight, ..ColumnMoments::default() },
                ),
            };
            StagedColumn::<S> { vectors, sums, length }
        };
        formats.clear();
        let mut end = sent.len() * ColumnFormat::VALUES;
        for index in sent.clone() {
            let format =
                ColumnFormat { start: end as u32, ..ColumnFormat::of(column(index).values(), column(index).sums) };
            end += format.values(length);
            formats.push(format);
        }
        // A small saving would not pay for the GPU's extra pass.
        let narrow = 4 * end < 3 * sent.len() * stride;
        let (kernel, mut unit) = (upload.kernel(), 0.0);
        for (at, (index, format)) in sent.clone().zip(formats.iter_mut()).enumerate() {
            let (column, probe) = (column(index), if index < terms { &mut *left } else { &mut *right });
            unit = column.unit(simd);
            checksums.records.push(ColumnRecord { sums: column.sums, unit });
            format.power = if unit == 0.0 { 0 } else { 1023 - (unit.to_bits() >> 52) as i32 };
            let out = &mut words[if narrow { format.start as usize } else { at * stride }..];
            if narrow && format.bits < 64 {
                column.scale(simd, unit, coefficient(index), probe, None);
                format.write(column.values(), &mut out[..format.values(length)]);
            } else {
                column.scale(simd, unit, coefficient(index), probe, Some((kernel, out)));
                out[column.values().len()..stride].fill(kernel.encode::<pulp::Scalar>(0.0));
            }
        }
        if narrow {
            bytemuck::cast_slice_mut(&mut words[..formats.len() * ColumnFormat::VALUES]).copy_from_slice(formats);
        }

        if let Upload::Design(_) = upload {
            let is_used = |row: usize| tile.roots().is_none_or(|roots| roots[row] > 0.0);
            checksums.probe.extend((0..length).map(|row| if is_used(row) { left[row] } else { f64::NAN }));
        }
        let scale = match upload {
            Upload::Weights(_) if unit == 0.0 => 0.0,
            // `unit` is that of the weights' roots, which were sent last. The shader divides a product of two values by
            // 2^60, which is twice `FULL_SCALE`.
            Upload::Weights(_) => 0.5 / (unit * FULL_SCALE),
            _ => 1.0,
        };
        if upload.design().is_some() {
            let probe = reader.term(0, rows.start);
            for (row, left) in left[..length].iter_mut().enumerate() {
                let root = tile.roots().map_or(1.0, |roots| roots[row]);
                *left = if root > 0.0 { probe[row] * root * scale } else { 0.0 };
            }
        }

        let design_weight = simd.splat_f64s(if let Upload::Targets(_) = upload { 0.0 } else { 1.0 });
        let (mut checksum, mut magnitude) = (simd.splat_f64s(0.0), simd.splat_f64s(0.0));
        for (&left, &right) in S::as_simd_f64s(left).0.iter().zip(S::as_simd_f64s(right).0) {
            let product = simd.mul_f64s(left, simd.mul_add_e_f64s(design_weight, left, right));
            checksum = simd.add_f64s(checksum, product);
            magnitude = simd.add_f64s(magnitude, simd.abs_f64s(product));
        }
        let (checksum, magnitude) = (simd.reduce_sum_f64s(checksum), simd.reduce_sum_f64s(magnitude));
        checksums.segments.push(SegmentChecksum { counts: tile.counts, checksum, magnitude });
        if narrow { end } else { sent.len() * stride }
    }
}

/// A staged column that is about to be sent.
struct StagedColumn<'a, S: Simd> {
    /// `length` values, padded with zeros.
    vectors: &'a [S::f64s],
    sums: ColumnMoments,
    length: usize,
}

impl<S: Simd> StagedColumn<'_, S> {
    /// Its values, or an empty slice if it is sent as zeros because it is constant or out of range.
    #[inline(always)]
    fn values(&self) -> &[f64] {
        let in_range = self.sums.square > 0.0 && self.sums.square.is_finite();
        &bytemuck::cast_slice(self.vectors)[..if in_range { self.length } else { 0 }]
    }

    /// The smallest power of two u with 1.001·max|x| / u < `FULL_SCALE`, or zero if the column is sent as zeros.
    #[inline(always)]
    fn unit(&self, simd: S) -> f64 {
        if self.values().is_empty() {
            return 0.0;
        }
        let mut largest = simd.splat_f64s(0.0);
        for &values in self.vectors {
            largest = simd.max_f64s(largest, simd.abs_f64s(values));
        }
        let power_below = f64::from_bits((1.001 * simd.reduce_max_f64s(largest)).to_bits() & (0x7ff << 52));
        2.0 * power_below / FULL_SCALE
    }

    /// Adds `coefficient` times the scaled column to `probe`. With `out`, also writes the column in the kernel's
    /// encoding.
    #[inline(always)]
    fn scale(&self, simd: S, unit: f64, coefficient: f64, probe: &mut [f64], out: Option<(Kernel, &mut [f64])>) {
        if unit == 0.0 {
            return;
        }
        let (scale, weight) = (simd.splat_f64s(1.0 / unit), simd.splat_f64s(coefficient / FULL_SCALE));
        let mut out = out.map(|(kernel, out)| (kernel, &mut S::as_mut_simd_f64s(out).0[..self.vectors.len()]));
        for (at, (&values, probe)) in self.vectors.iter().zip(S::as_mut_simd_f64s(probe).0).enumerate() {
            let scaled = simd.mul_f64s(values, scale);
            *probe = simd.mul_add_e_f64s(scaled, weight, *probe);
            if let Some((kernel, out)) = &mut out {
                out[at] = kernel.encode::<S>(scaled);
            }
        }
    }
}
