//! Finds what could not be estimated without one particular row or cluster. A sandwich has no error for that.
//!
//! A *unit* is a cluster, or a row where the errors are not clustered. Let Z be the design in an orthonormal basis. A
//! unit g is *essential* to a direction u if Zu is zero outside g, so that ZgᵀZg has the eigenvalue 1 there. The
//! residuals are orthogonal to Zu whatever the noise in g is, so the sandwich leaves that noise out (MacKinnon and Webb
//! 2017, "Wild bootstrap inference for wildly different cluster sizes"). A combination of the coefficients has an error
//! only if it is orthogonal to every such direction.

use nalgebra::{Cholesky, DMatrix, Dyn};

use super::{Feed, Scheme};
use crate::{
    base::vectors::dot,
    numeric::linalg::tolerances::{NEGLIGIBLE_FRACTION, negligible_length},
};

/// An eigenvalue or a leverage that is further from 1 is not 1, on any route.
pub(crate) const NEAR_ONE: f64 = 1e-6;

/// A unit vector with less than this length outside a unit lies within it. Its leverage is then 1 to 18 digits.
const MIN_OUTSIDE_LENGTH: f64 = 1e-9;

/// One way to divide a fit's usable rows into units.
#[derive(Clone, Copy)]
pub(crate) enum Units<'a> {
    Rows,
    /// Each row's cluster.
    Clusters(&'a [u32]),
}

impl Scheme {
    pub fn units(&self) -> Vec<Units<'_>> {
        match self.ways() {
            // Like classical errors, these pool the residuals of all rows.
            [] if matches!(self, Self::Ar1) => Vec::new(),
            [] => vec![Units::Rows],
            ways => ways.iter().map(|way| Units::Clusters(&way.of_row)).collect(),
        }
    }
}

impl Units<'_> {
    #[inline(always)]
    pub fn of(self, row: usize) -> usize {
        match self {
            Self::Rows => row,
            Self::Clusters(of_row) => of_row[row] as usize,
        }
    }

    /// Adds a value of each row, from the row `first` on, to its unit's sum. Units are numbered as they appear.
    #[inline(always)]
    pub fn add(self, sums: &mut Vec<f64>, first: usize, values: &[f64]) {
        let Self::Clusters(of_row) = self else { return sums.extend_from_slice(values) };
        let mut start = 0;
        for run in of_row[first..][..values.len()].chunk_by(u32::eq) {
            let sum = values[start..][..run.len()].iter().sum();
            match sums.get_mut(run[0] as usize) {
                Some(total) => *total += sum,
                None => sums.push(sum),
            }
            start += run.len();
        }
    }

    /// The hat matrix's diagonal blocks for some units, which must be in rising order.
    pub fn blocks(self, units: &[usize], rank: usize, feed: &mut Feed<'_>) -> Option<Vec<HatBlock>> {
        // Each unit's latest rows, and the Gram matrix of its earlier ones.
        let mut blocks = vec![(Vec::new(), None); units.len()];
        let fold = |rows: &mut Vec<f64>, gram: &mut Option<DMatrix<f64>>| {
            let columns = DMatrix::from_vec(rank, rows.len() / rank, std::mem::take(rows));
            gram.get_or_insert_with(|| DMatrix::zeros(rank, rank)).gemm(1.0, &columns, &columns.transpose(), 1.0);
        };
        if !units.is_empty() {
            each_row(feed, |row, values| {
                let Ok(at) = units.binary_search(&self.of(row)) else { return };
                let (rows, gram) = &mut blocks[at];
                rows.extend_from_slice(values);
                if rows.len() >= rank * rank.max(128) {
                    fold(rows, gram);
                }
            })?;
        }
        let finish = |(mut rows, mut gram): (Vec<f64>, Option<DMatrix<f64>>)| {
            if gram.is_some() || rows.len() > rank * rank {
                fold(&mut rows, &mut gram);
            }
            let columns = gram.clone().unwrap_or_else(|| DMatrix::from_vec(rank, rows.len() / rank, rows));
            HatBlock { gram: gram.unwrap_or_else(|| columns.tr_mul(&columns)), columns }
        };
        Some(blocks.into_iter().map(finish).collect())
    }
}

/// One unit's diagonal block of the hat matrix.
pub(crate) struct HatBlock {
    /// ZgᵀZg or, if that is smaller, ZgZgᵀ. Both have the same eigenvalues, but for zeros.
    pub gram: DMatrix<f64>,
    /// Takes an eigenvector of `gram` to a multiple of that of ZgᵀZg.
    columns: DMatrix<f64>,
}

impl HatBlock {
    /// The Cholesky factor of `limit`·I less the Gram matrix. It exists if all eigenvalues are below the limit.
    pub fn below(&self, limit: f64) -> Option<Cholesky<f64, Dyn>> {
        Cholesky::new(DMatrix::identity(self.gram.nrows(), self.gram.nrows()) * limit - &self.gram)
    }

    /// An orthonormal basis that holds the eigenvectors of ZgᵀZg whose eigenvalues are near 1, by inverse iteration.
    fn near_one(&self) -> DMatrix<f64> {
        if self.below(1.0 - NEAR_ONE).is_some() {
            return DMatrix::zeros(self.columns.nrows(), 0);
        }
        let Some(factor) = self.below(1.0 + NEAR_ONE) else { return span(self.columns.clone(), NEGLIGIBLE_FRACTION) };
        let projector = (0..3).fold(factor.inverse() * NEAR_ONE, |power, _| &power * &power);
        span(&self.columns * projector, 1e-10)
    }
}

/// Calls `visit` with the number of each usable row, and that row of Z.
fn each_row(feed: &mut Feed<'_>, mut visit: impl FnMut(usize, &[f64])) -> Option<()> {
    let (mut first, mut values) = (0, Vec::new());
    feed(&mut |scores, _| {
        let length = scores.residuals.len();
        for row in 0..length {
            values.clear();
            values.extend(scores.basis.iter().skip(row).step_by(length));
            visit(first + row, &values);
        }
        first += length;
    })
}

/// Rows of a tall matrix. They are replaced by the R of their QR as they come, which keeps their Gram matrix.
#[derive(Clone)]
struct StreamingQr {
    width: usize,
    by_row: Vec<f64>,
}

impl StreamingQr {
    fn new(width: usize) -> Self {
        Self { width, by_row: Vec::new() }
    }

    fn push(&mut self, row: impl Iterator<Item = f64>) {
        self.by_row.extend(row);
        if self.by_row.len() >= self.width * (2 * self.width + 256) {
            self.by_row = self.clone().finish().transpose().data.into();
        }
    }

    /// A matrix with the same Gram matrix, and no more rows than columns.
    fn finish(self) -> DMatrix<f64> {
        let rows = DMatrix::from_row_slice(self.by_row.len() / self.width, self.width, &self.by_row);
        if rows.nrows() > self.width { rows.qr().unpack_r() } else { rows }
    }
}

/// An orthonormal basis of the columns, without what is no longer than `tolerance`.
fn span(columns: DMatrix<f64>, tolerance: f64) -> DMatrix<f64> {
    if columns.is_empty() {
        return DMatrix::zeros(columns.nrows(), 0);
    }
    let (q, r, _) = columns.col_piv_qr().unpack();
    let rank = (0..r.nrows()).take_while(|&at| r[(at, at)].abs() > tolerance).count();
    q.columns(0, rank).into_owned()
}

/// An orthonormal basis of the vectors that a matrix takes to a length of about `tolerance` or less.
pub(crate) fn null_space(matrix: &DMatrix<f64>, tolerance: f64) -> DMatrix<f64> {
    let triangle = if matrix.nrows() > matrix.ncols() { matrix.clone().qr().unpack_r() } else { matrix.clone() };
    let rows = span(triangle.transpose(), tolerance);
    span(DMatrix::identity(rows.nrows(), rows.nrows()) - &rows * rows.transpose(), NEGLIGIBLE_FRACTION)
}

/// The length up to which a direction counts as zero in some rows. This is the rule for rank: `roundings` has how far
/// the input's rounding may have moved each term, and `terms` has each direction as a combination of the terms.
pub(crate) fn tolerance(terms: &DMatrix<f64>, roundings: impl Fn(usize) -> f64) -> f64 {
    let rounding_of = |coefficients: &[f64]| {
        coefficients.iter().enumerate().map(|(at, coefficient)| coefficient.abs() * roundings(at)).sum::<f64>()
    };
    let largest = terms.as_slice().chunks(terms.nrows().max(1)).map(rounding_of).fold(0.0, f64::max);
    negligible_length(largest).clamp(MIN_OUTSIDE_LENGTH, NEAR_ONE.sqrt())
}

/// The directions to which some unit is essential.
#[derive(Clone, Default)]
pub(crate) struct Essential {
    /// One after another.
    directions: Vec<f64>,
    /// The essential units, in order, if units are rows.
    pub(super) rows: Vec<usize>,
    /// Whether a direction is so nearly zero outside a unit that only the reference can tell if it is.
    pub(super) is_borderline: bool,
}

impl Essential {
    /// Takes three passes over the rows at most. Column j of `influence` is the estimate of term j in the basis.
    pub(super) fn find(
        scheme: &Scheme,
        influence: &DMatrix<f64>,
        roundings: &dyn Fn(usize) -> f64,
        feed: &mut Feed<'_>,
    ) -> Option<Self> {
        let mut found = Self::default();
        for units in scheme.units() {
            // The leverages in a unit sum to the trace of its block, so at most `rank` units can have an eigenvalue of 1.
            let mut traces = Vec::new();
            each_row(feed, |row, values| units.add(&mut traces, row, &[dot(values, values)]))?;
            let suspects: Vec<usize> = (0..traces.len()).filter(|&unit| traces[unit] >= 1.0 - NEAR_ONE).collect();
            let blocks = units.blocks(&suspects, influence.nrows(), feed)?;
            let mut candidates: Vec<_> = (suspects.into_iter().zip(blocks.iter().map(HatBlock::near_one)))
                .filter(|(_, directions)| !directions.is_empty())
                .map(|(unit, directions)| (unit, StreamingQr::new(directions.ncols()), directions))
                .collect();
            if candidates.is_empty() {
                continue;
            }
            // One less an eigenvalue has few digits, so the length outside the unit is measured on the rows.
            each_row(feed, |row, values| {
                for (_, outside, directions) in candidates.iter_mut().filter(|candidate| candidate.0 != units.of(row)) {
                    outside.push(directions.as_slice().chunks(values.len()).map(|direction| dot(direction, values)));
                }
            })?;
            for (unit, outside, directions) in candidates {
                let outside = outside.finish();
                let null = null_space(&outside, tolerance(&influence.tr_mul(&directions), roundings));
                found.is_borderline |= null_space(&outside, NEAR_ONE).ncols() > null.ncols();
                found.rows.extend((matches!(units, Units::Rows) && !null.is_empty()).then_some(unit));
                found.add(&(directions * null));
            }
        }
        Some(found)
    }

    pub fn add(&mut self, directions: &DMatrix<f64>) {
        self.directions.extend_from_slice(directions.as_slice());
    }

    /// An orthonormal basis of the directions, unless there are none.
    pub(super) fn basis(&self, rank: usize) -> Option<DMatrix<f64>> {
        let count = self.directions.len().checked_div(rank).filter(|count| *count > 0)?;
        Some(span(DMatrix::from_column_slice(rank, count, &self.directions), NEGLIGIBLE_FRACTION))
    }
}
