//! Turns the products that come back into moments, once they match their checksum.

use super::{
    Feed,
    job::Tiling,
    kernel::FULL_SCALE,
    pack::{Receipt, Record, coefficient},
};
use crate::numeric::moments::{Column, Moments, ROUNDOFF, TINY, Wanted};

/// One segment as it came back.
pub(super) struct Returned<'a> {
    pub feed: Feed<'a>,
    pub tiling: Tiling,
    pub rows: usize,
    pub receipt: &'a Receipt,
    /// A record for each column that the shader saw: the terms, the targets, then any roots.
    pub records: &'a mut [Record],
    pub entries: &'a [u8],
}

impl Returned<'_> {
    /// Writes the segment's moments to `out`, and tells whether the checksum holds.
    #[inline]
    pub fn unpack(mut self, out: &mut Moments) -> bool {
        let (kernel, tiling, terms) = (self.feed.kernel(), self.tiling, self.tiling.terms);
        if let Feed::Weights(_) = self.feed {
            self.weigh_records();
        }
        let width = self.records.len() - self.feed.right_columns(0);
        let rows = self.rows as f64;
        let columns = self.records[..width].iter().map(|Record { sums, unit }| {
            // Values were rounded to whole units, and the lowest orders of their products dropped.
            let rounding = ROUNDOFF * rows * (unit * FULL_SCALE / 64.0).powi(2);
            Column { error: sums.error + kernel.relative_error() * sums.square + rounding, ..*sums }
        });
        out.begin(terms, self.receipt.counts, columns);

        let mut checksum = 0.0;
        for j in tiling.wanted.first_column(terms)..self.records.len() {
            let (unit, mut combined) = (self.records[j].unit, 0.0);
            for (i, term) in self.records[..j.min(terms)].iter().enumerate() {
                let product = kernel.decode(self.entries, tiling.entry(i, j));
                combined += coefficient(i) * product;
                if j < width {
                    out.cross[j * terms + i] = product * term.unit * unit;
                }
            }
            if j < terms {
                let square = kernel.decode(self.entries, tiling.entry(j, j));
                combined = 2.0 * combined + coefficient(j) * square;
                if unit != 0.0 && out.columns[j].square.is_finite() {
                    out.columns[j].square = square * unit * unit;
                }
            }
            checksum += coefficient(j) * combined;
        }
        out.centre(tiling.wanted);
        (checksum / FULL_SCALE.powi(2) - self.receipt.checksum).abs() <= self.tolerance()
    }

    /// Makes the records of a resident design describe its weighted copy, whose sums only the GPU knows.
    fn weigh_records(&mut self) {
        let (kernel, tiling, roots) = (self.feed.kernel(), self.tiling, self.records.len() - 1);
        let root_unit = self.records[roots].unit;
        for (i, Record { sums, unit }) in self.records[..tiling.terms].iter_mut().enumerate() {
            let in_range = sums.square.is_finite()
                && (*unit == 0.0 || (*unit * root_unit).abs() * FULL_SCALE.powi(2) > TINY.sqrt());
            *unit *= root_unit * 2.0 * FULL_SCALE;
            sums.offset = kernel.decode(self.entries, tiling.entry(i, roots)) * *unit * root_unit;
            sums.square = kernel.decode(self.entries, tiling.entry(i, i)) * *unit * *unit;
            sums.error = ROUNDOFF * (8 + tiling.terms / 32) as f64 * sums.square;
            if !in_range && self.receipt.counts.rows > 0 {
                sums.square = f64::NAN;
            }
        }
    }

    /// How far rounding alone, on either side, can move the checksum.
    fn tolerance(&self) -> f64 {
        let terms = self.tiling.terms;
        // A column at full scale adds up to 1 to its square for each row; the floor stands for the
        // rounding to whole units.
        let floor = self.rows as f64 / 4096.0;
        let square = |Record { sums, unit }: &Record| match sums.square / (unit * FULL_SCALE).powi(2) {
            square if square.is_finite() => square + floor,
            _ if *unit == 0.0 && !matches!(self.feed, Feed::Weights(_)) => 0.0,
            _ => self.rows as f64,
        };
        let left: f64 = self.records[..terms].iter().map(square).sum();
        let own = if self.tiling.wanted == Wanted::All { left } else { 0.0 };
        let right = own + self.records[terms..].iter().map(square).sum::<f64>();
        let additions = (self.rows + 4 * self.records.len() + 128) as f64;
        ROUNDOFF * additions * (4.0 * (left * right).sqrt() + self.receipt.magnitude)
    }
}
