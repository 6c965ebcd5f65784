//! Seeded panels with known coefficients, for trying manyfit at any size.

use std::{io::Write, ops::Range, sync::Arc};

use arrow_array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;

use crate::{
    base::{
        error::{Result, refuse},
        memory::Limit,
        message::{Interface, opt},
    },
    data::formula::MAX_TARGETS,
    numeric::batch::{MAX_TERMS, segments},
    results::output::{Format, Writer},
};

/// A made-up table: `group`, the terms `x1`, `x2`, …, and the target `y` or the targets `y1`, `y2`, ….
///
/// Terms and noise are standard normal. A group's coefficients are drawn once for each target, with
/// a standard deviation of 0.5, around 1 for the intercept and around j for `xj`.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None))]
pub struct Panel {
    /// The number of groups
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Self::default().groups))]
    pub groups: usize,
    /// Rows in each group
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Self::default().rows))]
    pub rows: usize,
    /// The number of predictors
    #[cfg_attr(feature = "cli", arg(long, visible_alias = "predictors", value_name = "N", default_value_t = Self::default().terms))]
    pub terms: usize,
    /// The number of targets
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Self::default().targets))]
    pub targets: usize,
    /// The standard deviation of the noise
    #[cfg_attr(feature = "cli", arg(long, value_name = "SD", default_value_t = Self::default().noise))]
    pub noise: f64,
    /// The share of targets' values that are missing
    #[cfg_attr(feature = "cli", arg(long, value_name = "P", default_value_t = 0.0))]
    pub missing: f64,
    /// Scatter each group's rows over the table
    #[cfg_attr(feature = "cli", arg(long))]
    pub shuffle: bool,
    /// Name the groups with text, not numbers
    #[cfg_attr(feature = "cli", arg(long))]
    pub text_keys: bool,
    /// The same seed gives the same table
    #[cfg_attr(feature = "cli", arg(long, value_name = "S", default_value_t = 0))]
    pub seed: u64,
}

impl Default for Panel {
    fn default() -> Self {
        Self {
            groups: 1000,
            rows: 30,
            terms: 3,
            targets: 1,
            noise: 1.0,
            missing: 0.0,
            shuffle: false,
            text_keys: false,
            seed: 0,
        }
    }
}

/// Cells in a batch, and so in a Parquet row group.
const BATCH_CELLS: usize = 1 << 20;

impl Panel {
    /// The whole table.
    pub fn batch(&self) -> Result<RecordBatch> {
        self.some_rows(0..self.length()?)
    }

    /// Writes the table as it is made.
    pub fn write(&self, format: Format, out: impl Write + Send) -> Result<()> {
        self.write_batches(self.length()?, |rows| self.some_rows(rows), format, out)
    }

    /// Writes the true coefficients, with the columns of the table `wide`.
    pub fn write_truth(&self, format: Format, out: impl Write + Send) -> Result<()> {
        self.length()?;
        let make = |fits: Range<usize>| {
            let mut columns = vec![Vec::new(); self.terms + 1];
            for fit in fits.clone() {
                columns
                    .iter_mut()
                    .zip(self.coefficients(fit / self.targets, fit % self.targets))
                    .for_each(|(column, value)| column.push(value));
            }
            let targets = StringArray::from_iter_values(fits.clone().map(|fit| self.target_name(fit % self.targets)));
            let names = std::iter::once("Intercept".to_owned()).chain(self.term_names());
            let lead = [
                ("group".to_owned(), self.keys(fits.map(|fit| fit / self.targets))),
                ("target".to_owned(), Arc::new(targets) as ArrayRef),
            ];
            let columns =
                names.zip(columns).map(|(name, column)| (name, Arc::new(Float64Array::from(column)) as ArrayRef));
            Ok(RecordBatch::try_from_iter(lead.into_iter().chain(columns))?)
        };
        self.write_batches(self.groups * self.targets, make, format, out)
    }

    /// A group's true intercept and slopes for one target.
    pub fn coefficients(&self, group: usize, target: usize) -> impl Iterator<Item = f64> + use<> {
        let mut random = self.random(0, group * self.targets + target);
        (0..=self.terms).map(move |term| term.max(1) as f64 + 0.5 * random.sample::<f64, _>(StandardNormal))
    }

    fn write_batches(
        &self,
        rows: usize,
        make: impl Fn(Range<usize>) -> Result<RecordBatch> + Sync,
        format: Format,
        mut out: impl Write + Send,
    ) -> Result<()> {
        let out = std::io::BufWriter::new(&mut out as &mut (dyn Write + Send));
        let mut writer = Writer::new(format, make(0..0)?.schema_ref(), out)?;
        writer.write(
            segments(0..rows, (BATCH_CELLS / (1 + self.terms + self.targets)).max(1024)),
            make,
            &Limit::new(None),
        )?;
        writer.finish()
    }

    /// The number of rows, or an error for a caller in Rust.
    fn length(&self) -> Result<usize> {
        self.validate().map_err(|error| error.spelled(Interface::Library))
    }

    /// Refuses sizes that are out of range, and returns the number of rows.
    pub(crate) fn validate(&self) -> Result<usize> {
        if self.terms > MAX_TERMS || !(1..=MAX_TARGETS).contains(&self.targets) {
            refuse!("a panel has up to {MAX_TERMS} terms, and from 1 to {MAX_TARGETS} targets");
        }
        if !(0.0..f64::INFINITY).contains(&self.noise) || !(0.0..=1.0).contains(&self.missing) {
            refuse!("{} must be finite and not negative, and {} from 0 to 1", opt("noise"), opt("missing"));
        }
        match self.groups.checked_mul(self.rows) {
            Some(rows @ 1..=0xff_ffff_ffff) => Ok(rows),
            _ => refuse!("{} times {} must be from 1 to 2^40", opt("groups"), opt("rows")),
        }
    }

    /// Each row and each fit has a generator of its own, so that threads and batches change nothing.
    fn random(&self, stream: u64, index: usize) -> Xoshiro256PlusPlus {
        Xoshiro256PlusPlus::seed_from_u64(self.seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ (2 * index as u64 + stream))
    }

    /// The row at position `place` of the shuffled table. It applies a bijection repeatedly until the result is in
    /// range (cycle walking).
    fn shuffled(&self, mut place: usize) -> usize {
        let length = self.groups * self.rows;
        let (mask, half) = (length.next_power_of_two() - 1, length.ilog2() / 2 + 1);
        loop {
            for multiplier in [0x2545_f491, 0x9e37_79b1, 0x85eb_ca6b] {
                place = place.wrapping_mul(multiplier).wrapping_add(self.seed as usize | 1) & mask;
                place ^= place >> half;
            }
            if place < length {
                return place;
            }
        }
    }

    fn keys(&self, groups: impl Iterator<Item = usize>) -> ArrayRef {
        let digits = self.groups.to_string().len();
        match self.text_keys {
            true => Arc::new(StringArray::from_iter_values(groups.map(|group| format!("g{:0digits$}", group + 1)))),
            false => Arc::new(Int64Array::from_iter_values(groups.map(|group| group as i64 + 1))),
        }
    }

    fn term_names(&self) -> impl Iterator<Item = String> {
        (1..=self.terms).map(|term| format!("x{term}"))
    }

    fn target_name(&self, target: usize) -> String {
        if self.targets == 1 { "y".to_owned() } else { format!("y{}", target + 1) }
    }

    fn some_rows(&self, places: Range<usize>) -> Result<RecordBatch> {
        let rows: Vec<usize> = places.map(|place| if self.shuffle { self.shuffled(place) } else { place }).collect();
        let mut columns: Vec<Vec<f64>> =
            (0..self.terms + self.targets).map(|_| Vec::with_capacity(rows.len())).collect();
        let (mut terms, mut truth, mut truth_of) = (Vec::new(), Vec::new(), None);
        for &row in &rows {
            let (group, mut random) = (row / self.rows, self.random(1, row));
            if truth_of.replace(group) != Some(group) {
                truth.clear();
                truth.extend((0..self.targets).flat_map(|target| self.coefficients(group, target)));
            }
            terms.clear();
            terms.extend((0..self.terms).map(|_| random.sample::<f64, _>(StandardNormal)));
            let targets = truth.chunks_exact(self.terms + 1).map(|truth| {
                let value = truth[0]
                    + crate::base::vectors::dot(&truth[1..], &terms)
                    + self.noise * random.sample::<f64, _>(StandardNormal);
                if random.random::<f64>() < self.missing { f64::NAN } else { value }
            });
            columns.iter_mut().zip(terms.iter().copied().chain(targets)).for_each(|(column, value)| column.push(value));
        }
        let names = self.term_names().chain((0..self.targets).map(|target| self.target_name(target)));
        let columns = names.zip(columns).map(|(name, column)| (name, crate::results::tables::floats(column), true));
        let keys = ("group".to_owned(), self.keys(rows.iter().map(|row| row / self.rows)), false);
        Ok(RecordBatch::try_from_iter_with_nullable(std::iter::once(keys).chain(columns))?)
    }
}
