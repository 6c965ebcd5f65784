//! Scales a segment's columns for the GPU, and works out a checksum of what must come back.
//!
//! With fixed pseudo-random coefficients v, the host forms Xv and Zv, where Z is X beside the
//! targets. Their dot product must equal vᵀ(XᵀZ)v, and costs two operations for each value.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::{Feed, Kernel, kernel::FULL_SCALE};
use crate::numeric::{
    batch::{Part, Reader},
    moments::{Column, Counts, Tile},
};

/// What the host keeps of a column that it has sent.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Record {
    pub sums: Column,
    /// The size of one unit of the scaled values. Zero where they were sent as zeros: the column
    /// is constant, or out of range.
    pub unit: f64,
}

/// What the host keeps of a segment, beside the records of its columns.
#[derive(Clone, Copy, Debug)]
pub(super) struct Receipt {
    pub counts: Counts,
    pub checksum: f64,
    /// The sum of the magnitudes that make up the checksum.
    pub magnitude: f64,
}

#[derive(Default)]
pub(super) struct Receipts {
    pub segments: Vec<Receipt>,
    pub records: Vec<Record>,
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
}

impl Packer {
    /// Packs `rows` of `part`, adds its receipt to `receipts`, and returns the bytes to send.
    /// For a resident design, `reader`'s only term is the design's Xv.
    pub fn pack(
        &mut self,
        reader: &mut Reader<'_>,
        part: Part<'_>,
        rows: Range<usize>,
        feed: Feed<'_>,
        receipts: &mut Receipts,
    ) -> &[u8] {
        reader.load(rows.clone());
        let arch = self.arch;
        let words = arch.dispatch(OneSegment { packer: self, reader, part, rows, feed, receipts });
        bytemuck::cast_slice(&self.words[..words])
    }

    /// Xv for the last segment's rows, NaN where a row is left out.
    pub fn probe(&self, out: &mut [f64]) {
        for (row, out) in out.iter_mut().enumerate() {
            *out = if self.tile.roots().is_none_or(|roots| roots[row] > 0.0) { self.left[row] } else { f64::NAN };
        }
    }
}

struct OneSegment<'a, 'b> {
    packer: &'a mut Packer,
    reader: &'a Reader<'b>,
    part: Part<'a>,
    rows: Range<usize>,
    feed: Feed<'a>,
    receipts: &'a mut Receipts,
}

impl WithSimd for OneSegment<'_, '_> {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        let Self { packer: Packer { tile, words, left, right, ones, .. }, reader, part, rows, feed, receipts } = self;
        tile.stage(simd, reader, part, rows.clone(), rows.len());
        let (staged_terms, length) = (reader.batch.terms.width(), rows.len());
        let padded = length.next_multiple_of(S::F64_LANES);
        words.resize(words.len().max((tile.columns.len() + 1) * padded), 0.0);
        for sum in [&mut *left, &mut *right] {
            sum.clear();
            sum.resize(padded, 0.0);
        }
        let mut sender = Sender { simd, kernel: feed.kernel(), words, length, sent: 0, records: &mut receipts.records };

        let terms = feed.design().map_or(staged_terms, |design| design.terms);
        if feed.design().is_none() {
            for term in 0..terms {
                sender.send(tile.vectors::<S>(term), tile.columns[term], coefficient(term), left);
            }
        }
        for target in 0..part.targets.len() {
            let column = staged_terms + target;
            sender.send(tile.vectors::<S>(column), tile.columns[column], coefficient(terms + target), right);
        }
        let mut scale = 1.0;
        if let Feed::Weights(_) = feed {
            ones.clear();
            ones.extend((0..padded).map(|row| f64::from(row < length)));
            let roots = S::as_simd_f64s(&tile.roots().unwrap_or(ones)[..padded]).0;
            let sums = Column { square: tile.counts.weight, ..Column::default() };
            let unit = sender.send(roots, sums, coefficient(terms + part.targets.len()), right);
            // The shader halves the product of two values at full scale.
            scale = if unit == 0.0 { 0.0 } else { 0.5 / (unit * FULL_SCALE) };
        }
        if feed.design().is_some() {
            let probe = reader.term(0, rows.start);
            for (row, left) in left[..length].iter_mut().enumerate() {
                let root = tile.roots().map_or(1.0, |roots| roots[row]);
                *left = if root > 0.0 { probe[row] * root * scale } else { 0.0 };
            }
        }
        let sent = sender.sent;

        let own = simd.splat_f64s(if let Feed::Targets(_) = feed { 0.0 } else { 1.0 });
        let (mut checksum, mut magnitude) = (simd.splat_f64s(0.0), simd.splat_f64s(0.0));
        for (&left, &right) in S::as_simd_f64s(left).0.iter().zip(S::as_simd_f64s(right).0) {
            let product = simd.mul_f64s(left, simd.mul_add_e_f64s(own, left, right));
            checksum = simd.add_f64s(checksum, product);
            magnitude = simd.add_f64s(magnitude, simd.abs_f64s(product));
        }
        let (checksum, magnitude) = (simd.reduce_sum_f64s(checksum), simd.reduce_sum_f64s(magnitude));
        receipts.segments.push(Receipt { counts: tile.counts, checksum, magnitude });
        sent * length
    }
}

/// Appends columns to a segment.
struct Sender<'a, S> {
    simd: S,
    kernel: Kernel,
    words: &'a mut [f64],
    length: usize,
    sent: usize,
    records: &'a mut Vec<Record>,
}

impl<S: Simd> Sender<'_, S> {
    /// Scales and encodes a column, adds its share to `probe`, and returns its unit.
    #[inline(always)]
    fn send(&mut self, column: &[S::f64s], sums: Column, coefficient: f64, probe: &mut [f64]) -> f64 {
        let simd = self.simd;
        let out = S::as_mut_simd_f64s(&mut self.words[self.sent * self.length..]).0;
        let mut unit = 0.0;
        if sums.square > 0.0 && sums.square.is_finite() {
            let mut largest = simd.splat_f64s(0.0);
            for &values in column {
                largest = simd.max_f64s(largest, simd.abs_f64s(values));
            }
            let power_below = f64::from_bits((1.001 * simd.reduce_max_f64s(largest)).to_bits() & (0x7ff << 52));
            unit = 2.0 * power_below / FULL_SCALE;
            let (scale, share) = (simd.splat_f64s(1.0 / unit), simd.splat_f64s(coefficient / FULL_SCALE));
            for ((&values, out), probe) in column.iter().zip(out).zip(S::as_mut_simd_f64s(probe).0) {
                let scaled = simd.mul_f64s(values, scale);
                *probe = simd.mul_add_e_f64s(scaled, share, *probe);
                *out = self.kernel.encode::<S>(scaled);
            }
        } else {
            out[..column.len()].fill(simd.splat_f64s(0.0));
        }
        self.sent += 1;
        self.records.push(Record { sums, unit });
        unit
    }
}
