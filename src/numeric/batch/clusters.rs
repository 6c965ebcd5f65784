//! A batch's clusters.

use std::ops::Range;

use super::{Batch, Columns, Slices, Source, check_rows, segments};
use crate::base::error::{Result, refuse};

/// The code of a row that is in no cluster.
const MISSING: f64 = u32::MAX as f64;

pub(super) fn is_missing_code(code: f64) -> bool {
    code == MISSING
}

impl<'a> Batch<'a> {
    /// Gives each row a cluster for [`Errors::Clustered`](crate::Errors::Clustered), in one way or in two. The codes
    /// are as for [`Self::absorbing`]: equal numbers are one cluster within a group, and a row with `u32::MAX` is left
    /// out.
    ///
    /// ```
    /// use manyfit::{Batch, Errors, Solver, Spec};
    ///
    /// let x = [0.0, 1.0, 2.0, 0.0, 1.0, 2.0, 0.0, 1.0, 2.0];
    /// let y = [1.0, 3.0, 4.0, 10.0, 12.0, 15.0, 5.0, 5.0, 8.0];
    /// let firm: &[&[u32]] = &[&[7, 7, 7, 9, 9, 9, 4, 4, 4]];
    /// let batch = Batch::new(&x, &y)?.absorbing(firm)?.clustered_by(firm)?;
    /// let fits = Solver::default().fit_with(&batch, &Spec::least_squares(Errors::Clustered))?;
    /// assert_eq!(fits.get(0, 0).clusters(), Some(3));
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn clustered_by(mut self, clusters: &[&'a [u32]]) -> Result<Self> {
        if !(1..=2).contains(&clusters.len()) {
            refuse!("errors are clustered in one way or in two, not {}", clusters.len());
        } else if self.has_unclustered_rows() {
            refuse!("the batch has left out the rows that its first clusters lack; make a new one for other clusters");
        }
        let clusters = Columns::new(Slices::new(clusters.to_vec()));
        check_rows("cluster", &clusters, self.rows())?;
        self.clusters = Some(clusters);
        Ok(self.without_unclustered_rows())
    }

    /// The same as [`Self::clustered_by`], from an array.
    #[deprecated(note = "use `clustered_by(&[…])`, which takes its codes as `absorbing` does")]
    pub fn clusters<const WAYS: usize>(self, clusters: [&'a [u32]; WAYS]) -> Result<Self> {
        self.clustered_by(&clusters)
    }

    fn has_unclustered_rows(&self) -> bool {
        self.clusters.as_ref().is_some_and(|clusters| self.lacks_values(clusters, is_missing_code))
    }

    fn lacks_values(&self, columns: &Columns<'_>, is_missing: impl Fn(f64) -> bool) -> bool {
        let mut chunks = segments(0..self.rows(), 4096).filter(|rows| !rows.is_empty() && columns.width() > 0);
        chunks.any(|rows| read_all(columns, rows).into_iter().fold(false, |any, value| any | is_missing(value)))
    }

    /// Makes the targets missing in the rows that lack a cluster, if there are any.
    pub(super) fn without_unclustered_rows(self) -> Self {
        match self.clusters.clone() {
            Some(clusters) => self.requiring(&clusters, is_missing_code),
            None => self,
        }
    }

    /// Makes the targets missing in the rows in which one of these columns is.
    pub(super) fn requiring(
        mut self,
        columns: &Columns<'a>,
        is_missing: impl Fn(f64) -> bool + Send + Sync + 'a,
    ) -> Self {
        if self.lacks_values(columns, &is_missing) {
            self.targets = Columns::new(MaskedTargets { targets: self.targets, required: columns.clone(), is_missing });
        }
        self
    }
}

pub(super) fn read_all(columns: &Columns<'_>, rows: Range<usize>) -> Vec<f64> {
    let mut values = vec![0.0; columns.width() * rows.len()];
    columns.0.read(0..columns.width(), rows, &mut values);
    values
}

/// Targets that are NaN in each row that lacks a required value.
struct MaskedTargets<'a, F> {
    targets: Columns<'a>,
    required: Columns<'a>,
    is_missing: F,
}

impl<F: Fn(f64) -> bool + Send + Sync> Source for MaskedTargets<'_, F> {
    fn width(&self) -> usize {
        self.targets.width()
    }

    fn rows(&self, column: usize) -> usize {
        self.targets.0.rows(column)
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        self.targets.0.read(columns, rows.clone(), out);
        let codes = read_all(&self.required, rows.clone());
        for (index, _) in codes.iter().enumerate().filter(|(_, code)| (self.is_missing)(**code)) {
            out.iter_mut().skip(index % rows.len()).step_by(rows.len()).for_each(|value| *value = f64::NAN);
        }
    }

    fn epsilon(&self, column: usize) -> f64 {
        self.targets.0.epsilon(column)
    }
}
