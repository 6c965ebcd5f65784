//! CholeskyQR2 (Yamamoto et al. 2015): a second Gram matrix, of X·U and the residuals.
//!
//! Those columns are nearly orthonormal, so their Gram matrix loses nothing. What is left is the rounding in computing
//! them, which grows with the condition number, not with its square.

use nalgebra::{Cholesky, DMatrix, DVector, Dyn};

use super::{
    Task,
    derived::{DerivedColumn, DerivedColumns},
    factor::Factor,
    solution::Solution,
};
use crate::numeric::{
    batch::{Batch, Columns, Part, Reader},
    linalg::tolerances::ROUNDOFF,
    moments::{Accumulator, CrossProducts},
};

/// The task's factor, and the solutions for the part's targets at `positions`, corrected by a second pass over the rows.
pub(super) fn solve(task: Task<'_>, positions: &[usize]) -> Option<(Factor<Dyn>, Vec<Solution<Dyn>>)> {
    let Task { solver, part, moments, .. } = task;
    let (batch, terms, mut factor) = (solver.batch, moments.terms, Factor::<Dyn>::correctable(moments, solver)?);
    let mut solutions: Vec<_> = positions.iter().map(|at| factor.solve(moments, terms + at)).collect();

    let (centres, mut accumulator) = (factor.centring.centres(moments), Accumulator::cancellable());
    let second = {
        let derive = |columns| Columns::new(DerivedColumns { batch, centres: &centres, columns });
        let whitened =
            (0..terms).map(|j| DerivedColumn::Combination(&factor.inverse_root.as_slice()[j * terms..][..=j]));
        let residuals = positions.iter().zip(&solutions).map(|(&at, solution)| DerivedColumn::Residuals {
            target: part.targets[at],
            centre: centres[terms + at],
            slopes: solution.slopes.as_slice(),
        });
        let derived =
            Batch { terms: derive(whitened.collect()), targets: derive(residuals.collect()), ..batch.clone() };
        let targets = Vec::from_iter(0..positions.len());
        accumulator.of(
            &mut Reader::new(&derived, 0..targets.len()),
            Part { targets: &targets, ..part },
            CrossProducts::All,
        )
    };
    // A value that overflowed would be taken for a missing one.
    if second.counts.rows != moments.counts.rows {
        return None;
    }

    let is_centred = factor.centring.is_centred();
    let product = |i: usize, j: usize| second.gram(i, j, is_centred);
    let left_out = |i, j| f64::from(i == j && factor.unit_errors[i] == 0.0);
    let lower = Cholesky::new(DMatrix::from_fn(terms, terms, |i, j| product(i, j) + left_out(i, j)))?.unpack();
    factor.inverse_root = lower.solve_lower_triangular(&factor.inverse_root.transpose())?.transpose();
    factor.find_unit_errors();

    // A derived value is a sum of p products, so it is off by about (2 + √p)·u times their size (Higham and Mary 2019).
    let rounding = ROUNDOFF * (2.0 + (terms as f64).sqrt());
    let squares = DVector::from_fn(terms, |i, _| moments.gram(i, i, is_centred));
    let whitening_error = rounding * factor.magnify(&squares).sqrt();
    let gram_error: f64 = second.columns[..terms].iter().map(|column| column.error).sum();
    // The means are not corrected. If a sum of squares S is off by e, its mean moves the column by at most 4√(u·e).
    let error_of_means = |square_error: f64| (16.0 * ROUNDOFF * square_error).sqrt();
    factor.relative_error = 2.0 * whitening_error + gram_error + error_of_means(factor.relative_error);

    for (j, solution) in solutions.iter_mut().enumerate() {
        let (column, target) = (terms + j, terms + positions[j]);
        let correction = lower.solve_lower_triangular(&DVector::from_fn(terms, |i, _| product(i, column)))?;
        solution.slopes += factor.unwhiten(&correction);
        solution.coordinates = lower.tr_mul(&solution.coordinates) + &correction;
        solution.rss = product(column, column) - correction.norm_squared();

        let of_terms: f64 = solution.slopes.iter().zip(&squares).map(|(slope, square)| slope * square * slope).sum();
        let residual_error = rounding * (of_terms + moments.gram(target, target, is_centred)).sqrt();
        let residual = product(column, column).sqrt();
        solution.fitted_error = residual_error + error_of_means(solution.rss_error) + residual * factor.relative_error;
        // |‖r + δ‖² − ‖r‖²| ≤ ‖δ‖·(2‖r‖ + ‖δ‖), and the sum has its own error.
        solution.rss_error = residual_error * (2.0 * residual + residual_error) + 4.0 * second.columns[column].error;
    }
    Some((factor, solutions))
}
