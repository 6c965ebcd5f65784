//! The slow, plain solver that the others are held to: Householder QR on the rows, with iterative
//! refinement in double-double. It shares no least-squares arithmetic with them.

mod moments;
mod qr;
mod refine;
mod robust;
mod rows;

use libm::ldexp;
pub(crate) use moments::Centred;
pub(crate) use qr::Qr;
pub(crate) use refine::RESOLUTION;
use refine::{Refined, refine};
pub(crate) use rows::{RowChunk, ScaledRows};

use crate::{
    base::error::Result,
    numeric::{
        batch::{Batch, Part},
        fits::{Outcome, OutputBlock, Route, Slot, Status},
        inference::sandwich::{ResidualSize, Scheme},
        linalg::double_double::DoubleDouble,
        spec::Errors,
    },
};

/// An estimator's reference: it writes the fits of all the rows' targets.
type Fitter<'a> = &'a dyn Fn(&ScaledRows<'_>, Option<&Scheme>, &mut OutputBlock<'_>) -> Result<()>;

/// Reads the part's rows, and has `fit` write their fits unless they have a negative weight or are fewer than `min_rows`.
/// If the batch is cancelled it stops short, so whoever hands out the fits must ask the batch's progress afterwards.
pub(crate) fn fit_part(
    batch: &Batch<'_>,
    part: Part<'_>,
    (errors, min_rows): (Errors, usize),
    output: &mut OutputBlock<'_>,
    fit: Fitter<'_>,
) {
    let Ok(rows) = ScaledRows::new(batch, part) else { return };
    let scheme = Scheme::new(errors, batch, part);
    match Status::of_counts(rows.counts, min_rows) {
        Some(status) => output.write_status(part, status, rows.counts.rows, Route::Reference, scheme.as_ref()),
        None => fit(&rows, scheme.as_ref(), output).unwrap_or(()),
    }
}

/// Writes the least-squares fits of the rows' targets.
pub(crate) fn least_squares(
    rows: &ScaledRows<'_>,
    scheme: Option<&Scheme>,
    output: &mut OutputBlock<'_>,
) -> Result<()> {
    let design = Qr::new(rows)?;
    for (column, &target) in (rows.batch.coefficients()..).zip(rows.part.targets) {
        let mut slot = output.slot(rows.part.group, target);
        let outcome = fit(rows, &design, column, scheme, &mut slot)?;
        slot.finish(outcome, Route::Reference, scheme);
    }
    Ok(())
}

/// Writes a linear predictor that is centred at the rows' shifts, where the shifted column `target` is fitted by `intercept`.
pub(crate) fn write_predictor(rows: &ScaledRows<'_>, target: usize, intercept: DoubleDouble, slot: &mut Slot<'_>) {
    let Some((value, centre)) = slot.predictor.split_first_chunk_mut() else { return };
    let at_centre = if rows.batch.intercept { intercept + rows.shifts[target].into() } else { DoubleDouble::default() };
    *value = [at_centre.high, at_centre.low].map(|part| ldexp(part, rows.exponents[target]));
    for (centre, term) in centre.iter_mut().zip(usize::from(rows.batch.intercept)..) {
        *centre = ldexp(rows.shifts[term], rows.exponents[term]);
    }
}

/// Writes the estimates and errors for column `target`, and returns the rest.
fn fit(
    rows: &ScaledRows<'_>,
    design: &Qr,
    target: usize,
    scheme: Option<&Scheme>,
    slot: &mut Slot<'_>,
) -> Result<Outcome> {
    let Refined { coefficients, rss, total } = refine(rows, design, |chunk, row| rows.cell(chunk, row, target))?;
    let (count, rank) = (rows.counts.rows, design.kept.len());
    let mut residual = rss.high.max(0.0).sqrt();
    let input_rounding = design.rounding(rows, target, &coefficients);
    if count == rank || residual <= input_rounding {
        residual = 0.0;
    }
    let (sigma, length) = (residual / ((count - rank) as f64).sqrt(), total.high.max(0.0).sqrt());
    let unscale = |length| ldexp(length, rows.exponents[target] + rows.root_exponent);
    let explained = unscale((total - rss).high.max(0.0).sqrt());
    let outcome = Outcome::new(rows.counts, rank, unscale(residual), explained, design.condition);

    let unit_errors: Vec<f64> = design.influence.column_iter().map(|column| column.norm()).collect();
    write_predictor(rows, target, coefficients.first().copied().unwrap_or_default(), slot);
    design.write_root(rows, unscale(sigma), slot);
    slot.estimates.fill(f64::NAN);
    slot.std_errors.fill(f64::NAN);
    let estimates = design.unshift(rows, rows.shifts[target], &coefficients);
    for (at, &term) in design.kept.iter().enumerate() {
        let unscale = |value| ldexp(value, rows.exponents[target] - rows.exponents[term]);
        // An estimate below what double-double can resolve is zero.
        let is_resolved = estimates[at].abs() > RESOLUTION * length * unit_errors[at];
        slot.estimates[term] = if is_resolved { unscale(estimates[at]) } else { 0.0 };
        slot.std_errors[term] = unscale(sigma * unit_errors[at]);
        if let Some(sensitivity) = slot.sensitivities.get_mut(term) {
            *sensitivity = unscale(length * unit_errors[at]);
        }
    }
    let Some(scheme) = scheme.filter(|_| residual > 0.0) else { return Ok(outcome) };
    let residuals = ResidualSize { sigma, input_rounding };
    let (wald, is_accurate) = robust::write(rows, design, (target, &coefficients), scheme, residuals, slot);
    Ok(Outcome { wald, ..outcome }.verify_accuracy(is_accurate, true).unwrap_or(outcome))
}
