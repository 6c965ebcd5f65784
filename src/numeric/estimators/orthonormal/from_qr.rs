//! The reference's route: the orthonormal basis from its QR, with iterative refinement.
//!
//! The origin of the basis is held in double-double. It moves to the end of each search, and the search is repeated on
//! the exact residuals there, until those have all their digits however large the outliers or small the noise.

use super::{
    BasisSearch, OrthonormalRows, SearchResult, Weighting,
    back_transform::{BackTransform, NEGLIGIBLE},
    optimality, order_statistics, sort_key,
};
use crate::{
    base::{
        error::Result,
        vectors::{length, vectorised},
    },
    numeric::{
        batch::Part,
        fits::{OutputBlock, Route, Status},
        inference::sandwich::Scheme,
        linalg::{
            double_double::DoubleDouble,
            tolerances::{ROUNDOFF, negligible_length},
        },
        reference::{Qr, ScaledRows, least_squares},
    },
};

/// Each search gains at least about ten digits, and f64 spans 600.
const MAX_SEARCHES: usize = 64;

/// Refinement ends when the rounding error of the origin's last move is at most this fraction of the scale.
const CONVERGED: f64 = 1e-12;

/// Writes the fits of all the rows' targets. Only cancelling makes it fail.
pub(super) fn fit(
    estimator: &dyn BasisSearch,
    input: &ScaledRows<'_>,
    scheme: Option<&Scheme>,
    output: &mut OutputBlock<'_>,
) -> Result<()> {
    let (design, Part { group, targets, .. }) = (Qr::new(input)?, input.part);
    if design.kept.is_empty() || design.kept.len() == input.counts.rows {
        // With nothing to fit, or with every row fitted exactly, all losses give the same estimates.
        least_squares(input, scheme, output)?;
        targets.iter().for_each(|&target| output.slot(group, target).figures.fill(f64::NAN));
        return Ok(());
    }
    let (mut rows, mut transform) = orthonormalise(estimator.weighting(), input, &design)?;
    for (column, &target) in (input.batch.coefficients()..).zip(targets) {
        transform.target_exponent = input.exponents[column];
        let result = refine(estimator, input, column, &mut rows, &mut transform)
            .filter(|result| optimality::holds(estimator, (input, &design), &transform, &rows.targets, result));
        input.batch.progress.proceed()?;
        let slot = output.slot(group, target);
        if result.and_then(|result| transform.write(&rows, result, (scheme, Route::Reference), slot)).is_none() {
            let part = Part { targets: &[target], ..input.part };
            output.write_status(part, Status::NotConverged, rows.count(), Route::Reference, scheme);
        }
    }
    Ok(())
}

/// The rows X·R⁻¹, each rounded once, and the way back from their basis.
fn orthonormalise<'a>(
    weighting: Weighting,
    input: &ScaledRows<'a>,
    design: &Qr,
) -> Result<(OrthonormalRows<'a>, BackTransform)> {
    let (count, rank, progress) = (input.counts.rows, design.kept.len(), &input.batch.progress);
    let mut influence = design.influence.clone();
    if design.intercept {
        influence.set_column(0, &design.in_basis(&Vec::from_iter((0..rank).map(|at| f64::from(at == 0).into()))));
    }
    // With the signs of a Cholesky factor, both routes have one basis, and so prefer the same of several optima.
    let signs = influence.diagonal().map(f64::signum);
    influence.column_iter_mut().for_each(|mut column| column.component_mul_assign(&signs));
    let transform = BackTransform {
        weighting,
        mean_weight: input.reduce(|chunk| chunk.weights.iter().sum::<f64>(), |a, b| a + b)? / count as f64,
        intercept: design.intercept,
        kept: design.kept.clone(),
        centre: design.kept.iter().map(|&column| input.shifts[column]).collect(),
        origin: vec![DoubleDouble::default(); rank],
        influence: influence.data.into(),
        exponents: design.kept.iter().map(|&column| input.exponents[column]).collect(),
        target_exponent: 0,
        root_exponent: input.root_exponent,
        column_roundings: design.kept.iter().map(|&column| input.roundings[column]).collect(),
        input_rounding: 0.0,
        condition: design.condition,
    };
    let mut columns = Vec::from_iter((0..rank).map(|_| Vec::with_capacity(count)));
    for chunk in input.chunks() {
        for (row, &weight) in chunk.weights.iter().enumerate() {
            progress.proceed()?;
            let values = design.in_basis(&Vec::from_iter(input.row(&chunk, row, &design.kept)));
            for (at, column) in columns.iter_mut().enumerate() {
                column.push(signs[at] * values[at] * transform.row_factor(weight));
            }
        }
    }
    let relative_error = 4.0 * ROUNDOFF;
    Ok((OrthonormalRows { columns, targets: Vec::new(), relative_error, negligible: 0.0, progress }, transform))
}

/// Moves the origin to the fit of the target in `column`, and leaves the residuals there in `rows`.
fn refine(
    estimator: &dyn BasisSearch,
    input: &ScaledRows<'_>,
    column: usize,
    rows: &mut OrthonormalRows<'_>,
    transform: &mut BackTransform,
) -> Option<SearchResult> {
    transform.reset_origin(input.shifts[column]);
    transform.input_rounding = write_residuals(input, column, transform, &mut rows.targets)?;
    let gram = rows.factor(None);
    let (mut start, mut iterations, mut gap_on_path) = (gram.solve(&rows.transpose_times(&rows.targets)), 0, 0.0_f64);
    // The first origin has no slopes, so it does not show how far the terms' rounding moves a residual.
    rows.negligible = 0.0;
    for round in 0..MAX_SEARCHES {
        let result = estimator.search(rows, &start, &gram, Route::Reference)?;
        transform.move_origin(&result.point);
        let rounding = write_residuals(input, column, transform, &mut rows.targets)?;
        let previous_rounding = std::mem::replace(&mut transform.input_rounding, rounding);
        rows.negligible = NEGLIGIBLE * rounding;
        start.fill(0.0);
        iterations += result.iterations;
        // A later search starts beyond any tie on the path, and would not meet it again.
        if estimator.is_path_dependent() && result.gap_to_other.is_finite() {
            gap_on_path = gap_on_path.max(result.gap_to_other);
        }
        let move_error = rows.relative_error * transform.condition * length(&result.point);
        let has_zero_scale = result.scale <= rounding && result.error_bound + move_error <= rows.negligible;
        let has_converged = has_zero_scale || move_error <= CONVERGED * result.scale;
        if round > 0 && previous_rounding <= 2.0 * rounding && has_converged {
            return Some(SearchResult { iterations, gap_to_other: result.gap_to_other.max(gap_on_path), ..result });
        }
    }
    None
}

/// Writes the weighted residuals at the origin, from double-double. Returns the median over the rows of the residual
/// that the input's rounding could leave, by the rank rule.
fn write_residuals(
    input: &ScaledRows<'_>,
    column: usize,
    transform: &BackTransform,
    out: &mut Vec<f64>,
) -> Option<f64> {
    let (batch, BackTransform { kept, origin, .. }) = (input.batch, transform);
    let first = usize::from(batch.intercept);
    let of_target = batch.targets.0.epsilon(input.part.targets[column - batch.coefficients()]);
    let of_term = |at: usize| (kept[at], batch.terms.0.epsilon(kept[at] - first) * origin[at].high);
    let of_terms = Vec::from_iter((first..kept.len()).map(of_term));
    // If most targets are zero, so is the median. The rounding of the smallest other target is then the floor.
    let (mut roundings, mut min_target) = (Vec::with_capacity(input.counts.rows), 1.0_f64);
    out.clear();
    for chunk in input.chunks() {
        batch.progress.proceed().ok()?;
        vectorised(
            #[inline(always)]
            || {
                for (row, &weight) in chunk.weights.iter().enumerate() {
                    let (target, factor) = (chunk.value(row, column), transform.row_factor(weight));
                    let fitted = DoubleDouble::dot_of(input.row(&chunk, row, kept), origin.iter().copied());
                    out.push(factor * (DoubleDouble::from(target) - fitted).high);
                    let terms: f64 = of_terms.iter().map(|&(term, error)| (error * chunk.value(row, term)).abs()).sum();
                    roundings.push(sort_key(factor * (of_target * target.abs() + terms)));
                    min_target = if target == 0.0 { min_target } else { min_target.min(factor * target.abs()) };
                }
            },
        );
    }
    Some(negligible_length(order_statistics(&mut roundings, out.len() / 2)[0].max(of_target * min_target)))
}
