//! A change of basis: some columns, each less a line through earlier terms.
//!
//! Where terms explain a column almost wholly, its moments have no digits left for the rest. The
//! moments of that rest have them all. Any line will do that is near the best one, so a line from
//! one window serves the next.

use nalgebra::{DMatrix, DVector};

use super::rows::Rows;
use crate::{
    base::vectors::vectorised,
    numeric::{
        batch::{Batch, TEXT_EPSILON},
        linalg::{
            double_double::DoubleDouble,
            tolerances::{ROUNDOFF, negligible_length},
        },
        moments::Moments,
    },
};

/// How to measure the columns of one part.
pub(super) struct Ruler {
    pub intercept: bool,
    /// For each term, then each target.
    epsilons: Vec<f64>,
}

impl Ruler {
    pub fn new(batch: &Batch<'_>, targets: &[usize]) -> Self {
        let own = targets.iter().map(|&target| batch.targets.0.epsilon(target));
        Self { intercept: batch.intercept, epsilons: batch.terms.epsilons().into_iter().chain(own).collect() }
    }

    /// The product of `column` with itself or an earlier term, centred if there is an intercept.
    pub fn product(&self, moments: &Moments, term: usize, column: usize) -> f64 {
        moments.gram(term, column, self.intercept)
    }

    /// The longest residual that rounding in the input could leave, where `line` explains its
    /// column. The reference drops a term, and calls a fit perfect, up to this length.
    pub fn rounding(&self, moments: &Moments, line: &Line) -> f64 {
        let of = |column: usize| self.epsilons[column] * length(moments, column);
        let terms = line.slopes.iter().enumerate().filter(|(_, slope)| **slope != 0.0);
        let moved: f64 = terms.map(|(term, slope)| slope.abs() * of(term)).sum();
        negligible_length(of(line.column) + moved + line.level.abs() * TEXT_EPSILON * moments.counts.weight.sqrt())
    }
}

/// A column's length, not centred.
pub(super) fn length(moments: &Moments, column: usize) -> f64 {
    let own = &moments.columns[column];
    (own.square + moments.counts.weight * own.mean().powi(2)).sqrt()
}

/// What is taken from one column.
#[derive(Clone, Default)]
pub(super) struct Line {
    pub column: usize,
    /// Zero without an intercept.
    pub level: f64,
    /// For the terms before the column; zero for a dependent one.
    pub slopes: Vec<f64>,
}

/// Lines for the terms that seem to depend on earlier ones, then for the targets that are fitted
/// too well. Rows in this basis have all terms as they are, then each line's residual.
#[derive(Clone)]
pub(super) struct Basis {
    pub lines: Vec<Line>,
    /// The Cholesky factor of the other terms, in the window that the lines are from.
    lower: DMatrix<f64>,
    dependent: Vec<bool>,
}

impl Basis {
    /// A guess from one window's moments, if any column seems to need a line. Nothing rests on it.
    pub fn guess(moments: &Moments, ruler: &Ruler) -> Option<Self> {
        let terms = moments.terms;
        let lower = DMatrix::identity(terms, terms);
        let mut basis = Self { lines: Vec::new(), lower, dependent: vec![false; terms] };
        for column in 0..moments.columns.len() {
            let mut line = Line { column, level: 0.0, slopes: vec![0.0; column.min(terms)] };
            let projection = basis.improve(&mut line, moments, column, ruler);
            let total = ruler.product(moments, column, column);
            let rest = total - projection.norm_squared();
            let error = |at: usize| moments.columns[at].error + ROUNDOFF * ruler.product(moments, at, at);
            let doubt =
                error(column) + line.slopes.iter().zip(0..).map(|(slope, at)| slope * slope * error(at)).sum::<f64>();
            if column >= terms {
                // Well before step 1 gives up, for the residual sum or, in a long window, for an estimate near zero.
                let is_tight = 4.0 * rest < total && doubt * (moments.counts.rows as f64 + 3e3) > 3e-8 * rest;
                basis.lines.extend(is_tight.then_some(line));
            } else if rest <= 100.0 * doubt + ruler.rounding(moments, &line).powi(2) {
                basis.dependent[column] = true;
                basis.lines.push(line);
            } else {
                basis.lower.view_mut((column, 0), (1, column)).tr_copy_from(&projection);
                basis.lower[(column, column)] = rest.sqrt();
            }
        }
        (!basis.lines.is_empty()).then_some(basis)
    }

    /// Moves each line to the best one, given the same window's moments in this basis.
    pub fn refine(&mut self, sums: &Moments, ruler: &Ruler) {
        let mut lines = std::mem::take(&mut self.lines);
        lines.iter_mut().zip(sums.terms..).for_each(|(line, residual)| _ = self.improve(line, sums, residual, ruler));
        self.lines = lines;
    }

    /// Adds to `line` the fit of its residual, a column of `sums`. Returns that fit in an orthonormal basis.
    fn improve(&self, line: &mut Line, sums: &Moments, residual: usize, ruler: &Ruler) -> DVector<f64> {
        let terms = line.slopes.len();
        let product = |term: usize, _| if self.dependent[term] { 0.0 } else { ruler.product(sums, term, residual) };
        let (lower, mut projection) = (self.lower.view((0, 0), (terms, terms)), DVector::from_fn(terms, product));
        lower.solve_lower_triangular_unchecked_mut(&mut projection);
        let steps = lower.tr_solve_lower_triangular_unchecked(&projection);

        let sizes: Vec<f64> = (0..terms).map(|term| ruler.product(sums, term, term).sqrt()).collect();
        let whole: f64 = (0..terms).map(|term| (line.slopes[term] + steps[term]).abs() * sizes[term]).sum();
        let mut level = sums.columns[residual].mean();
        for (term, slope) in line.slopes.iter_mut().enumerate() {
            // A slope that is truly zero would shrink with each turn, until its residuals underflow.
            let moved = Some(*slope + steps[term]).filter(|moved| moved.abs() * sizes[term] > ROUNDOFF * whole);
            level -= (moved.unwrap_or(0.0) - *slope) * sums.columns[term].mean();
            *slope = moved.unwrap_or(0.0);
        }
        line.level += if ruler.intercept { level } else { 0.0 };
        projection
    }

    /// Makes `out` no rows in this basis, at `first`.
    pub fn begin(&self, first: usize, out: &mut Rows) {
        let terms = self.dependent.len();
        (out.span, out.terms, out.width) = (first..first, terms, terms + self.lines.len());
        out.values.clear();
    }

    /// Extends `out` up to `end` with `rows` in this basis. Each residual is rounded only once.
    pub fn extend(&self, rows: &Rows, end: usize, out: &mut Rows) {
        vectorised(
            #[inline(always)]
            || {
                for row in std::mem::replace(&mut out.span.end, end)..end {
                    let row = rows.get(row);
                    out.values.push(row.weight);
                    out.values.extend_from_slice(&row.values[..rows.terms]);
                    for line in &self.lines {
                        let mut residual = DoubleDouble::sum(row.values[line.column], -line.level);
                        for (&slope, &value) in line.slopes.iter().zip(row.values) {
                            residual = residual - DoubleDouble::from(slope) * value.into();
                        }
                        out.values.push(residual.high);
                    }
                }
            },
        );
    }
}
