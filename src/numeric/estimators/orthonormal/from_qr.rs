//! The frame from the reference's QR. Its origin is in double-double, and moves to each search's end until the
//! residuals there have all their digits, however large the outliers or small the noise.

use super::{
    BasisSearch, OrthonormalRows, SearchResult, Weighting,
    back_transform::{BackTransform, NEGLIGIBLE},
    order_statistics, sort_key,
};
use crate::{
    base::{
        error::Result,
        vectors::{length, vectorised},
    },
    numeric::{
        batch::Part,
        fits::{OutputBlock, Route, Status},
        linalg::{
            double_double::DoubleDouble,
            tolerances::{RANK_MARGIN, ROUNDOFF},
        },
        reference::{Qr, ScaledRows, least_squares},
    },
};

/// Each search gains at least about ten digits, and f64 spans 600.
const MOST_SEARCHES: usize = 64;

/// The origin has arrived when the rounding of its last move is within this share of the scale.
const ARRIVED: f64 = 1e-12;

pub(super) fn answer(estimator: &dyn BasisSearch, rows: &ScaledRows<'_>, output: &mut OutputBlock<'_>) -> Result<()> {
    let (design, Part { group, targets, .. }) = (Qr::new(rows)?, rows.part);
    if design.kept.is_empty() || design.kept.len() == rows.counts.rows {
        // No loss has a say where there is nothing to fit, or every row is fitted.
        least_squares(rows, None, output)?;
        targets.iter().for_each(|&target| output.slot(group, target).named.fill(f64::NAN));
        return Ok(());
    }
    let (mut frame, mut answer) = stage(estimator.weighting(), rows, &design)?;
    for (column, &target) in (rows.batch.coefficients()..).zip(targets) {
        answer.target_exponent = rows.exponents[column];
        let found = search(estimator, rows, column, &mut frame, &mut answer);
        rows.batch.progress.proceed()?;
        if let Some((found, rounding)) = found {
            answer.write(&found, rounding, Route::Reference, output.slot(group, target));
        } else {
            let part = Part { targets: &[target], ..rows.part };
            output.refuse(part, Status::NotConverged, frame.rows, Route::Reference, None);
        }
    }
    Ok(())
}

fn stage<'a>(weighting: Weighting, rows: &ScaledRows<'a>, design: &Qr) -> Result<(OrthonormalRows<'a>, BackTransform)> {
    let (count, rank, progress) = (rows.counts.rows, design.kept.len(), &rows.batch.progress);
    let mean_weight = rows.reduce(|chunk| chunk.weights.iter().sum::<f64>(), |a, b| a + b)? / count as f64;
    let mut influence = design.influence.clone();
    if design.intercept {
        influence.set_column(0, &design.in_basis(&Vec::from_iter((0..rank).map(|at| f64::from(at == 0).into()))));
    }
    // With the signs of a Cholesky factor, both routes have one basis, and so prefer the same of several optima.
    let signs = influence.diagonal().map(f64::signum);
    influence.column_iter_mut().for_each(|mut column| column.component_mul_assign(&signs));

    let (mut columns, mut at, mut cells) = (vec![0.0; count * rank], 0, Vec::new());
    for chunk in rows.chunks() {
        for (row, &weight) in chunk.weights.iter().enumerate() {
            progress.proceed()?;
            cells.clear();
            cells.extend(rows.row(&chunk, row, &design.kept));
            for (index, value) in design.in_basis(&cells).iter().enumerate() {
                columns[index * count + at] = signs[index] * value * weighting.factor(weight, mean_weight);
            }
            at += 1;
        }
    }
    let answer = BackTransform {
        weighting,
        intercept: design.intercept,
        kept: design.kept.clone(),
        centre: design.kept.iter().map(|&column| rows.shifts[column]).collect(),
        origin: vec![DoubleDouble::default(); rank],
        influence: influence.as_slice().to_vec(),
        exponents: design.kept.iter().map(|&column| rows.exponents[column]).collect(),
        target_exponent: 0,
        root_exponent: rows.root_exponent,
        mean_weight,
        rows: count,
        condition: design.condition,
    };
    let relative_error = 4.0 * ROUNDOFF;
    Ok((
        OrthonormalRows { rows: count, rank, columns, targets: Vec::new(), relative_error, negligible: 0.0, progress },
        answer,
    ))
}

/// Moves the origin to the fit of `column`, and returns that with the input's rounding there.
fn search(
    estimator: &dyn BasisSearch,
    rows: &ScaledRows<'_>,
    column: usize,
    frame: &mut OrthonormalRows<'_>,
    answer: &mut BackTransform,
) -> Option<(SearchResult, f64)> {
    answer.origin.fill(DoubleDouble::default());
    answer.origin[0] = rows.shifts[column].into();
    let (mut steps, mut rounding) = (0, rebase(rows, column, frame, answer)?);
    let mut tie = 0.0_f64;
    for round in 0..MOST_SEARCHES {
        // The first origin says nothing about the size of a residual's parts.
        frame.negligible = if round == 0 { 0.0 } else { NEGLIGIBLE * rounding };
        let found = super::search(estimator, frame, round > 0, Route::Reference)?;
        answer.advance(&found.point);
        let earlier = std::mem::replace(&mut rounding, rebase(rows, column, frame, answer)?);
        let moved = frame.relative_error * answer.condition * length(&found.point);
        let is_flat = found.scale <= rounding && found.error_bound + moved <= NEGLIGIBLE * rounding;
        steps += found.steps;
        // A later search starts beyond any tie on an M-estimate's path.
        if estimator.is_path_dependent() && found.gap_to_other.is_finite() {
            tie = tie.max(found.gap_to_other);
        }
        if round > 0 && earlier <= 2.0 * rounding && (is_flat || moved <= ARRIVED * found.scale) {
            return Some((SearchResult { steps, gap_to_other: found.gap_to_other.max(tie), ..found }, rounding));
        }
    }
    None
}

/// Gives the frame the residuals at the origin, and returns the median of what the input's rounding could leave of one.
fn rebase(
    rows: &ScaledRows<'_>,
    column: usize,
    frame: &mut OrthonormalRows<'_>,
    answer: &BackTransform,
) -> Option<f64> {
    let (batch, first) = (rows.batch, usize::from(answer.intercept));
    let of_target = batch.targets.0.epsilon(rows.part.targets[column - batch.coefficients()]);
    let of_term =
        |at: usize| (answer.kept[at], batch.terms.0.epsilon(answer.kept[at] - first) * answer.origin[at].high);
    let of_terms = Vec::from_iter((first..frame.rank).map(of_term));
    // Where most targets are zero, the least of the others gives a size to what is nothing.
    let (mut roundings, mut least) = (Vec::with_capacity(frame.rows), 1.0_f64);
    frame.targets.clear();
    for chunk in rows.chunks() {
        batch.progress.proceed().ok()?;
        vectorised(
            #[inline(always)]
            || {
                for (row, &weight) in chunk.weights.iter().enumerate() {
                    let (target, factor) =
                        (chunk.value(row, column), answer.weighting.factor(weight, answer.mean_weight));
                    let fitted =
                        DoubleDouble::dot_of(rows.row(&chunk, row, &answer.kept), answer.origin.iter().copied());
                    frame.targets.push(factor * (DoubleDouble::from(target) - fitted).high);
                    let parts: f64 = of_terms.iter().map(|&(term, share)| (share * chunk.value(row, term)).abs()).sum();
                    roundings.push(sort_key(factor * (of_target * target.abs() + parts)));
                    least = if target == 0.0 { least } else { least.min(factor * target.abs()) };
                }
            },
        );
    }
    Some(RANK_MARGIN * order_statistics(&mut roundings, frame.rows / 2)[0].max(of_target * least))
}
