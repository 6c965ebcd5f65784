//! A penalised objective from some rows' moments.

use super::{
    Penalty,
    active_set::{PenalisedObjective, PenalisedTerm},
    constant_limit,
};
use crate::numeric::{
    batch::Batch,
    linalg::tolerances::{HUGE, ROUNDOFF},
    moments::Moments,
};

/// One of the moments' columns, centred only if there is an intercept.
#[derive(Clone, Copy)]
pub(crate) struct ColumnSummary {
    pub square: f64,
    pub error: f64,
    /// How far rounding in the input may have moved it.
    pub rounding: f64,
    is_constant: bool,
}

/// What the targets of some moments share, whatever the penalty.
pub(crate) struct NormalEquations<'a> {
    pub batch: &'a Batch<'a>,
    pub moments: &'a Moments,
    pub columns: Vec<ColumnSummary>,
    /// XᵀX in full.
    pub gram: Vec<f64>,
    /// The terms that get no coefficient.
    pub left_out: Vec<usize>,
}

impl<'a> NormalEquations<'a> {
    /// `epsilon` gives each column's relative rounding. `None` where the moments are out of range, or cannot decide
    /// which columns are constant.
    pub fn new(batch: &'a Batch<'a>, moments: &'a Moments, epsilon: impl Fn(usize) -> f64) -> Option<Self> {
        let (terms, intercept) = (moments.terms, batch.intercept);
        let weight = Some(moments.counts.weight).filter(|weight| (1.0 / HUGE..HUGE).contains(weight))?;
        let measure = |index: usize| {
            let column = moments.columns[index];
            let uncentred = column.square + weight * column.mean().powi(2);
            let rounding = epsilon(index) * uncentred.sqrt();
            let limit = constant_limit(rounding).powi(2);
            // Within 20% of the limit, only the reference can tell whether a column is constant.
            let is_constant = column.square + column.error <= 0.8 * limit;
            let varies = column.square - column.error > 1.2 * limit && column.error < 1e-11 * column.square;
            let (square, error) = match intercept {
                true if is_constant => (0.0, 0.0),
                true => (column.square, column.error),
                false => (uncentred, column.error + 4.0 * ROUNDOFF * uncentred),
            };
            let summary = ColumnSummary { square, error, rounding, is_constant };
            (uncentred < HUGE && (is_constant || varies)).then_some(summary)
        };
        let columns = (0..moments.columns.len()).map(measure).collect::<Option<Vec<_>>>()?;
        let mut gram = vec![0.0; terms * terms];
        for j in (0..terms).filter(|&j| columns[j].square > 0.0) {
            gram[j * terms + j] = columns[j].square;
            for i in (0..j).filter(|&i| columns[i].square > 0.0) {
                let product = moments.gram(i, j, intercept);
                (gram[j * terms + i], gram[i * terms + j]) = (product, product);
            }
        }
        Some(Self { batch, moments, columns, gram, left_out: Vec::new() })
    }

    /// Xᵀy, for the target in this column.
    pub fn right_side(&self, column: usize) -> Vec<f64> {
        let product = |term| self.moments.gram(term, column, self.batch.intercept);
        (0..self.moments.terms)
            .map(|term| if self.columns[column].square == 0.0 { 0.0 } else { product(term) })
            .collect()
    }

    /// A term's l1 and l2.
    pub fn strengths(&self, penalty: &Penalty, term: usize) -> (f64, f64) {
        let square = (!self.columns[term].is_constant).then_some(self.moments.columns[term].square);
        penalty.strengths(self.moments.counts.weight, square)
    }

    /// For the target in this column. `None` if the penalty is out of range.
    pub(super) fn objective(&self, penalty: &Penalty, column: usize) -> Option<PenalisedObjective<'a, f64>> {
        let term = |index: usize| {
            let ((l1, l2), mean) = (self.strengths(penalty, index), self.moments.columns[index].mean());
            let (bounds, length) = match self.left_out.contains(&index) {
                true => ([0.0; 2], 0.0),
                false => (penalty.bounds(&self.batch.bounds, index), self.columns[index].square.sqrt()),
            };
            (l1 < HUGE && l2 < HUGE).then_some(PenalisedTerm { l1, l2, bounds, length, mean })
        };
        Some(PenalisedObjective {
            terms: (0..self.moments.terms).map(term).collect::<Option<_>>()?,
            length: self.columns[column].square.sqrt(),
            progress: &self.batch.progress,
        })
    }

    /// The error of a term's diagonal entry: that of its moments, and 4u each for the factorisation and its ridge `l2`.
    pub fn error(&self, term: usize, l2: f64) -> f64 {
        let (summary, centred) = (self.columns[term], self.moments.columns[term]);
        let of_variance = if summary.is_constant { 0.0 } else { centred.error / centred.square };
        summary.error + 4.0 * ROUNDOFF * summary.square + (4.0 * ROUNDOFF + of_variance) * l2
    }
}
