//! Step 2: a second Gram matrix, of X·U and the residuals (CholeskyQR2).
//!
//! Those columns are nearly orthonormal, so their Gram matrix loses nothing. What is left is the
//! rounding in making them, which grows with the condition number, not with its square.

use nalgebra::{Cholesky, DMatrix, DVector, Dyn};

use super::{
    Task,
    factor::Factor,
    scores::{Derived, Made, Whitener},
    solution::Solution,
};
use crate::numeric::{
    batch::{Batch, Columns, Part, Reader},
    linalg::tolerances::ROUNDOFF,
    moments::{Accumulator, ColumnMoments, Wanted},
};

/// Refines the task's factor, and the solutions for the part's targets at `positions`.
pub(super) fn refine(task: Task<'_>, positions: &[usize]) -> Option<(Factor<Dyn>, Vec<Solution<Dyn>>)> {
    let Task { solver, part, moments, .. } = task;
    let (batch, mut factor) = (solver.batch, Factor::<Dyn>::new(moments, solver)?);
    let terms = moments.terms;
    let mut solutions: Vec<_> = positions.iter().map(|at| factor.solve(moments, terms + at)).collect();

    let centre = |column: usize| factor.centre(moments, column);
    let centres: Vec<ColumnMoments> = (0..terms).map(centre).collect();
    let mut gram = Accumulator::cancellable();
    let second = {
        let make = |made| Columns::new(Derived { batch, centres: &centres, made });
        let fits = positions.iter().zip(&solutions);
        let fits = fits.map(|(&at, solution)| (part.targets[at], centre(terms + at), solution.slopes.as_slice()));
        let derived = Batch {
            terms: make(Made::Whitened(Whitener { inverse: factor.inverse.as_slice(), terms })),
            targets: make(Made::Residuals(fits.collect())),
            ..batch.clone()
        };
        let residuals: Vec<usize> = (0..positions.len()).collect();
        gram.of(&mut Reader::new(&derived, 0..positions.len()), Part { targets: &residuals, ..part }, Wanted::All)
    };
    // An overflow would pass for a missing value.
    if second.counts.rows != moments.counts.rows {
        return None;
    }

    let pull = factor.pull;
    let product = |i: usize, j: usize| {
        let centred = if i == j { second.columns[i].square } else { second.product(i.min(j), i.max(j)) };
        centred + pull * second.columns[i].mean() * second.columns[j].mean()
    };
    let left_out = |i, j| if i == j && factor.spread[i] == 0.0 { 1.0 } else { 0.0 };
    let lower = Cholesky::new(DMatrix::from_fn(terms, terms, |i, j| product(i, j) + left_out(i, j)))?.unpack();
    factor.inverse = lower.solve_lower_triangular(&factor.inverse.transpose())?.transpose();
    factor.measure();

    // Each derived value is a sum of rounded products, of values as large as the centred columns.
    let rounding = ROUNDOFF * (2.0 + (terms as f64).sqrt());
    let size = |column: usize| moments.columns[column].square + pull * moments.columns[column].mean().powi(2);
    let sizes = DVector::from_fn(terms, |i, _| size(i));
    let whitening_doubt = rounding * factor.sensitivity(&sizes).sqrt();
    let gram_doubt: f64 = second.columns[..terms].iter().map(|column| column.error).sum();
    // The means were found once, with the first Gram's relative error.
    let mean_doubt = (factor.doubt * ROUNDOFF * 16.0).sqrt();
    factor.doubt = 2.0 * whitening_doubt + gram_doubt + mean_doubt;

    for (j, solution) in solutions.iter_mut().enumerate() {
        let column = terms + j;
        let correction = lower.solve_lower_triangular(&DVector::from_fn(terms, |i, _| product(i, column)))?;
        solution.slopes += factor.unwhiten(&correction);
        solution.projection = lower.tr_mul(&solution.projection) + &correction;
        solution.rss = product(column, column) - correction.norm_squared();

        let from_terms: f64 = solution.slopes.iter().zip(&sizes).map(|(slope, size)| slope * size * slope).sum();
        let residual_doubt = rounding * (from_terms + size(terms + positions[j])).sqrt();
        let residual = product(column, column).sqrt();
        // The intercept still comes from the first moments' means.
        let level_doubt = (16.0 * ROUNDOFF * solution.rss_doubt).sqrt();
        solution.fitted_doubt = residual_doubt + level_doubt + residual * factor.doubt;
        solution.rss_doubt = residual_doubt * (2.0 * residual + residual_doubt) + 4.0 * second.columns[column].error;
    }
    Some((factor, solutions))
}
