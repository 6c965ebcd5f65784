//! Pilot fits: approximate regressions of some columns on earlier terms, which are subtracted from those columns.
//!
//! Where the terms explain a column almost wholly, its residual sum of squares cancels in the Gram matrix. The moments
//! of a pilot fit's residuals keep those digits. Any pilot that is near the least-squares fit will do, so one window's
//! serves the next.

use nalgebra::{DMatrix, DVector};

use super::rows::WindowRows;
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

/// The rounding in the input of one part's columns.
pub(super) struct InputRounding {
    pub intercept: bool,
    /// For each term, then each target.
    epsilons: Vec<f64>,
}

impl InputRounding {
    pub fn new(batch: &Batch<'_>, targets: &[usize]) -> Self {
        let of_targets = targets.iter().map(|&target| batch.targets.0.epsilon(target));
        Self { intercept: batch.intercept, epsilons: batch.terms.epsilons().into_iter().chain(of_targets).collect() }
    }

    /// The product of `column` with itself or an earlier term, centred if there is an intercept.
    pub fn product(&self, moments: &Moments, term: usize, column: usize) -> f64 {
        moments.gram(term, column, self.intercept)
    }

    /// The longest residual that rounding in the input could leave, if `pilot` explains its column: a multiple of
    /// ε_y‖y‖ + Σ|β_j|ε_j‖x_j‖. The reference drops a term, and calls a fit perfect, up to this length.
    pub fn negligible_residual(&self, moments: &Moments, pilot: &PilotFit) -> f64 {
        let of = |column: usize| self.epsilons[column] * uncentred_length(moments, column);
        let terms = pilot.slopes.iter().enumerate().filter(|(_, slope)| **slope != 0.0);
        let moved: f64 = terms.map(|(term, slope)| slope.abs() * of(term)).sum();
        negligible_length(
            of(pilot.column) + moved + pilot.intercept.abs() * TEXT_EPSILON * moments.counts.weight.sqrt(),
        )
    }
}

/// A column's length, not centred.
pub(super) fn uncentred_length(moments: &Moments, column: usize) -> f64 {
    let summed = &moments.columns[column];
    (summed.square + moments.counts.weight * summed.mean().powi(2)).sqrt()
}

/// The pilot fit of one column.
#[derive(Clone, Default)]
pub(super) struct PilotFit {
    pub column: usize,
    /// Zero without an intercept.
    pub intercept: f64,
    /// For the terms before the column; zero for a dependent one.
    pub slopes: Vec<f64>,
}

/// Pilot fits for the terms that seem to depend on earlier ones, then for the targets that are fitted almost exactly.
/// Their residual rows have all terms as they are, and then each pilot's residual.
#[derive(Clone)]
pub(super) struct PilotFits {
    pub fits: Vec<PilotFit>,
    /// The Cholesky factor of the other terms, in the window that the pilots were fitted to.
    lower: DMatrix<f64>,
    dependent: Vec<bool>,
}

impl PilotFits {
    /// Fits pilots to one window's moments, if any column seems to need one. A bad guess costs only time.
    pub fn guess(moments: &Moments, rounding: &InputRounding) -> Option<Self> {
        let terms = moments.terms;
        let lower = DMatrix::identity(terms, terms);
        let mut pilots = Self { fits: Vec::new(), lower, dependent: vec![false; terms] };
        for column in 0..moments.columns.len() {
            let mut pilot = PilotFit { column, intercept: 0.0, slopes: vec![0.0; column.min(terms)] };
            let projection = pilots.improve(&mut pilot, moments, column, rounding);
            let total = rounding.product(moments, column, column);
            let rest = total - projection.norm_squared();
            let error = |at: usize| moments.columns[at].error + ROUNDOFF * rounding.product(moments, at, at);
            let error_bound =
                error(column) + pilot.slopes.iter().zip(0..).map(|(slope, at)| slope * slope * error(at)).sum::<f64>();
            if column >= terms {
                // A target gets a pilot well before the first Gram matrix has too few digits for its residual sum of
                // squares or, in a long window, for an estimate near zero.
                let is_tight = 4.0 * rest < total && error_bound * (moments.counts.rows as f64 + 3e3) > 3e-8 * rest;
                pilots.fits.extend(is_tight.then_some(pilot));
            } else if rest <= 100.0 * error_bound + rounding.negligible_residual(moments, &pilot).powi(2) {
                pilots.dependent[column] = true;
                pilots.fits.push(pilot);
            } else {
                pilots.lower.view_mut((column, 0), (1, column)).tr_copy_from(&projection);
                pilots.lower[(column, column)] = rest.sqrt();
            }
        }
        (!pilots.fits.is_empty()).then_some(pilots)
    }

    /// One step of iterative refinement of each pilot, from the same window's moments of their residual rows.
    pub fn refine(&mut self, sums: &Moments, rounding: &InputRounding) {
        let mut fits = std::mem::take(&mut self.fits);
        fits.iter_mut()
            .zip(sums.terms..)
            .for_each(|(pilot, residual)| _ = self.improve(pilot, sums, residual, rounding));
        self.fits = fits;
    }

    /// Adds to `pilot` the least-squares fit of its residual, a column of `sums`. Returns that fit in an orthonormal
    /// basis.
    fn improve(&self, pilot: &mut PilotFit, sums: &Moments, residual: usize, rounding: &InputRounding) -> DVector<f64> {
        let terms = pilot.slopes.len();
        let product = |term: usize, _| if self.dependent[term] { 0.0 } else { rounding.product(sums, term, residual) };
        let (lower, mut projection) = (self.lower.view((0, 0), (terms, terms)), DVector::from_fn(terms, product));
        lower.solve_lower_triangular_unchecked_mut(&mut projection);
        let steps = lower.tr_solve_lower_triangular_unchecked(&projection);

        let sizes: Vec<f64> = (0..terms).map(|term| rounding.product(sums, term, term).sqrt()).collect();
        let whole: f64 = (0..terms).map(|term| (pilot.slopes[term] + steps[term]).abs() * sizes[term]).sum();
        let mut intercept = sums.columns[residual].mean();
        for (term, slope) in pilot.slopes.iter_mut().enumerate() {
            // A slope that is truly zero would shrink with each turn, until its residuals underflow.
            let moved = Some(*slope + steps[term]).filter(|moved| moved.abs() * sizes[term] > ROUNDOFF * whole);
            intercept -= (moved.unwrap_or(0.0) - *slope) * sums.columns[term].mean();
            *slope = moved.unwrap_or(0.0);
        }
        pilot.intercept += if rounding.intercept { intercept } else { 0.0 };
        projection
    }

    /// Empties `out`, for residual rows from `first` on.
    pub fn begin(&self, first: usize, out: &mut WindowRows) {
        let terms = self.dependent.len();
        (out.span, out.terms, out.width) = (first..first, terms, terms + self.fits.len());
        out.values.clear();
    }

    /// Extends `out` up to `end` with the residual rows of `rows`. Each residual is rounded only once.
    pub fn extend(&self, rows: &WindowRows, end: usize, out: &mut WindowRows) {
        vectorised(
            #[inline(always)]
            || {
                for row in std::mem::replace(&mut out.span.end, end)..end {
                    let row = rows.get(row);
                    out.values.push(row.weight);
                    out.values.extend_from_slice(&row.values[..rows.terms]);
                    for pilot in &self.fits {
                        let mut residual = DoubleDouble::sum(row.values[pilot.column], -pilot.intercept);
                        for (&slope, &value) in pilot.slopes.iter().zip(row.values) {
                            residual = residual - DoubleDouble::from(slope) * value.into();
                        }
                        out.values.push(residual.high);
                    }
                }
            },
        );
    }
}
