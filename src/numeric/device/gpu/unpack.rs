//! Turns the products that are read back into moments, and compares them with their checksum.

use super::{
    Upload,
    job::Tiling,
    kernel::FULL_SCALE,
    pack::{ColumnRecord, SegmentChecksum, coefficient},
};
use crate::{
    base::vectors::dot,
    numeric::{
        linalg::tolerances::{ROUNDOFF, TINY},
        moments::{ColumnMoments, CrossProducts, Moments},
    },
};

/// The products of one segment, as they were read back.
pub(super) struct SegmentProducts<'a> {
    pub upload: Upload<'a>,
    pub tiling: Tiling,
    pub rows: usize,
    pub expected: &'a SegmentChecksum,
    /// A record for each column that the shader saw: the terms, the targets, then any roots.
    pub records: &'a mut [ColumnRecord],
    pub entries: &'a [f64],
    /// Room for the terms' coefficients in the checksum, which it keeps, and for their units.
    pub scratch: &'a mut [Vec<f64>; 2],
}

impl SegmentProducts<'_> {
    /// Writes the segment's moments to `out`, and tells whether the checksum holds.
    #[inline(always)]
    pub fn unpack(mut self, out: &mut Moments) -> bool {
        let (kernel, tiling, terms) = (self.upload.kernel(), self.tiling, self.tiling.terms);
        if let Upload::Weights(_) = self.upload {
            self.weigh_records();
        }
        let width = self.records.len() - self.upload.right_columns(0);
        let rows = self.rows as f64;
        let columns = self.records[..width].iter().map(|ColumnRecord { sums, unit }| {
            // Rounding to whole units moves a value by at most u/2, and the integer kernel drops the lowest orders of
            // each product. Both are covered by `ROUNDOFF`·n·(u·`FULL_SCALE`/64)², for n rows and the unit u.
            let rounding = ROUNDOFF * rows * (unit * FULL_SCALE / 64.0).powi(2);
            ColumnMoments { error: sums.error + kernel.relative_error() * sums.square + rounding, ..*sums }
        });
        out.begin(terms, self.expected.counts, columns);

        let ([coefficients, units], mut checksum) = (&mut *self.scratch, 0.0);
        coefficients.extend((coefficients.len()..terms).map(coefficient));
        units.clear();
        units.extend(self.records[..terms].iter().map(|term| term.unit));
        for j in tiling.wanted.first_column(terms)..self.records.len() {
            let (unit, products) = (self.records[j].unit, &self.entries[tiling.entry(0, j)..][..j.min(terms)]);
            let mut combined = dot(coefficients, products);
            if j < width {
                for ((out, product), term_unit) in out.cross[j * terms..].iter_mut().zip(products).zip(&*units) {
                    *out = product * term_unit * unit;
                }
            }
            if j < terms {
                let square = self.entries[tiling.entry(j, j)];
                combined = 2.0 * combined + coefficient(j) * square;
                if unit != 0.0 && out.columns[j].square.is_finite() {
                    out.columns[j].square = square * unit * unit;
                }
            }
            checksum += coefficient(j) * combined;
        }
        out.centre(tiling.wanted);
        (checksum / FULL_SCALE.powi(2) - self.expected.checksum).abs() <= self.tolerance()
    }

    /// Makes the records of a resident design describe its weighted copy, whose sums only the GPU knows.
    fn weigh_records(&mut self) {
        let (tiling, roots) = (self.tiling, self.records.len() - 1);
        let root_unit = self.records[roots].unit;
        for (i, ColumnRecord { sums, unit }) in self.records[..tiling.terms].iter_mut().enumerate() {
            let in_range = sums.square.is_finite()
                && (*unit == 0.0 || (*unit * root_unit).abs() * FULL_SCALE.powi(2) > TINY.sqrt());
            *unit *= root_unit * 2.0 * FULL_SCALE;
            sums.offset = self.entries[tiling.entry(i, roots)] * *unit * root_unit;
            sums.square = self.entries[tiling.entry(i, i)] * *unit * *unit;
            sums.error = ROUNDOFF * (8 + tiling.terms / 32) as f64 * sums.square;
            if !in_range && self.expected.counts.rows > 0 {
                sums.square = f64::NAN;
            }
        }
    }

    /// The most that rounding on the host and on the GPU can move the checksum. A sum of k terms is off by at most
    /// k·`ROUNDOFF`·Σ|term| (Higham, 2002, section 3.1). On the host, Σ|term| is `magnitude`. For the GPU's products,
    /// Σ|vᵢ·vⱼ·xᵢᵀzⱼ| is taken as 4·‖X‖·‖Z‖ in Frobenius norms, since |vᵢ| < 2.
    fn tolerance(&self) -> f64 {
        let terms = self.tiling.terms;
        // Each row adds at most 1 to the square of a scaled column. The floor allows for the rounding to whole units.
        let floor = self.rows as f64 / 4096.0;
        let square = |ColumnRecord { sums, unit }: &ColumnRecord| match sums.square / (unit * FULL_SCALE).powi(2) {
            square if square.is_finite() => square + floor,
            _ if *unit == 0.0 && !matches!(self.upload, Upload::Weights(_)) => 0.0,
            _ => self.rows as f64,
        };
        let left: f64 = self.records[..terms].iter().map(square).sum();
        let design = if self.tiling.wanted == CrossProducts::All { left } else { 0.0 };
        let right = design + self.records[terms..].iter().map(square).sum::<f64>();
        let additions = (self.rows + 4 * self.records.len() + 128) as f64;
        ROUNDOFF * additions * (4.0 * (left * right).sqrt() + self.expected.magnitude)
    }
}
