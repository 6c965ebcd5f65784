//! Packs a segment for the GPU, and computes the checksum that its products must match.
//!
//! This is the check of Freivalds (1977). With fixed pseudo-random coefficients v, the host forms the probes Xv and Zv,
//! where Z is X beside the targets. Their dot product must equal vᵀ(XᵀZ)v, and costs two operations for each value.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};
use wgpu::WriteOnly;

use super::{
    Upload,
    kernel::FULL_SCALE,
    narrow::{ColumnFormat, saves_enough},
    writer::{ColumnScratch, ColumnWriter},
};
use crate::numeric::{
    batch::{Part, Reader},
    moments::{ColumnMoments, ColumnVisitor, Counts, Tile},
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
    scratch: ColumnScratch,
    ones: Vec<f64>,
}

impl Packer {
    /// Packs `rows` of `part` into `out`, appends its checksum to `checksums`, and returns the number of bytes. They are
    /// fewer than planned if the segment is narrow. For a resident design, `reader`'s only term is the design's Xv.
    pub fn pack(
        &mut self,
        reader: &mut Reader<'_>,
        (part, rows): (Part<'_>, Range<usize>),
        upload: Upload<'_>,
        checksums: &mut PacketChecksums,
        mut out: WriteOnly<'_, [u8]>,
    ) -> usize {
        reader.load(rows.clone());
        // A guess from each column's first values saves a pass over the segment. If it was too hopeful, that is redone.
        let terms = if upload.design().is_some() { 0 } else { reader.batch.terms.width() };
        let columns = (0..terms).map(|term| reader.term(term, rows.start));
        let columns = columns.chain(part.targets.iter().map(|&target| reader.target(target, rows.start)));
        let guess =
            columns.map(|values| ColumnFormat::VALUES + ColumnFormat::guess(&values[..rows.len()]).values(rows.len()));
        let mut narrow =
            reader.batch.weights.is_none() && saves_enough(guess.sum(), terms + part.targets.len(), rows.len());
        loop {
            let (arch, rows, out) = (self.arch, rows.clone(), out.slice(..));
            match arch.dispatch(OneSegment { packer: self, reader, part, rows, upload, narrow, checksums, out }) {
                Some(values) => return 8 * values,
                None => narrow = false,
            }
        }
    }
}

struct OneSegment<'a, 'b> {
    packer: &'a mut Packer,
    reader: &'a Reader<'b>,
    part: Part<'a>,
    rows: Range<usize>,
    upload: Upload<'a>,
    narrow: bool,
    checksums: &'a mut PacketChecksums,
    out: WriteOnly<'a, [u8]>,
}

impl WithSimd for OneSegment<'_, '_> {
    /// The values written; none if the narrow form saves too little.
    type Output = Option<usize>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Option<usize> {
        let Self { packer: Packer { tile, scratch, ones, .. }, reader, part, rows, upload, narrow, checksums, out } =
            self;
        // The shader sees the terms, the targets and any square roots of weights. Resident terms are not sent again.
        let (terms, length) = (reader.batch.terms.width(), rows.len());
        let sent = upload.design().map_or(0, |_| terms)..terms + upload.right_columns(part.targets.len());
        let (first_row, kernel) = (rows.start, upload.kernel());
        let (source, unstaged) = ((reader, part, first_row), upload.design().map_or(0, |design| design.terms - terms));
        let mut writer =
            ColumnWriter { simd, scratch, kernel, source, sent: sent.clone(), unstaged, length, narrow, out, end: 0 };
        tile.visit(simd, reader, part, rows.clone(), &mut writer);
        if let Upload::Weights(_) = upload {
            let padded = length.next_multiple_of(S::F64_LANES);
            ones.clear();
            ones.extend((0..padded).map(|row| f64::from(row < length)));
            let sums = ColumnMoments { square: tile.counts.weight, ..ColumnMoments::default() };
            writer.visit(sent.end - 1, S::as_simd_f64s(&tile.roots().unwrap_or(ones)[..padded]).0, sums);
        }
        let values = writer.finish()?;
        let ColumnScratch { left, right, records, .. } = scratch;
        let unit = records.last().map_or(0.0, |record| record.unit);
        checksums.records.extend_from_slice(records);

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
        Some(values)
    }
}
