//! Whether the likelihood of a model with fixed effects has no maximum.
//!
//! That is so if some combination of the terms and dummies is zero in the rows whose target is inside the family's range,
//! and points towards the target's bound, or is zero, in all others (Correia, Guimarães and Zylkin 2021).

use super::super::reference::is_separated;
use crate::numeric::{
    batch::{Batch, MAX_TERMS, Part},
    estimators::projected::irls::{EffectsModel, Reweighted},
    fits::Status,
    reference::{Qr, RowChunk, ScaledRows},
    spec::Glm,
};

/// The linear program is solved where the dummies and terms have at most so many columns, and so many values.
const MAX_EXACT_COLUMNS: usize = MAX_TERMS / 4;
const MAX_EXACT_VALUES: usize = 1 << 21;
/// A step shows separation if it breaks the conditions by at most this fraction of its size. Under separation that
/// fraction shrinks by the factor e with each step, until rounding stops it near 1e-13.
const MAX_VIOLATION: f64 = 1e-10;

/// -1 or 1 for a target at the lower or upper bound, and 0 for one inside.
fn side(glm: &Glm, target: f64) -> f64 {
    glm.bounds().iter().position(|bound| *bound == target).map_or(0.0, |index| [-1.0, 1.0][index])
}

/// Whether Newton's step from one linear predictor to the next is such a combination.
pub(super) fn shows_in_step(glm: &Glm, targets: &[f64], from: &[f64], to: &[f64]) -> bool {
    let (mut size, mut violation) = (0.0_f64, 0.0_f64);
    for ((&target, from), to) in targets.iter().zip(from).zip(to) {
        let (step, side) = (to - from, side(glm, target));
        (size, violation) = (size.max(step * side), violation.max(if side == 0.0 { step.abs() } else { -step * side }));
    }
    size > 0.0 && violation <= MAX_VIOLATION * size
}

/// Decides by the linear program of the model with dummies. `None` if that is too large.
pub(super) fn decide_exactly(glm: &Glm, model: &EffectsModel<'_>) -> Result<Option<bool>, Status> {
    let EffectsModel { sample, effects, .. } = *model;
    // A penalty keeps the slopes finite, so that only the effects can separate.
    let terms = if glm.shrinks() { &[] } else { &sample.terms[..] };
    let levels: usize = effects.iter().map(|effect| effect.count()).sum();
    if levels + terms.len() > MAX_EXACT_COLUMNS.min(MAX_EXACT_VALUES / sample.rows()) {
        return Ok(None);
    }
    let dummy = |of_row: &[u32], level: u32| Vec::from_iter(of_row.iter().map(|&other| f64::from(other == level)));
    let dummies =
        effects.iter().flat_map(|effect| (0..effect.count() as u32).map(|level| dummy(&effect.of_row, level)));
    let dummies: Vec<Vec<f64>> = dummies.collect();
    let decide = || {
        let columns = Vec::from_iter(dummies.iter().chain(terms).map(Vec::as_slice));
        let batch = Batch::new(columns, &sample.targets[0])?.watched(&model.batch.progress);
        let rows = ScaledRows::new(&batch, Part::ONLY)?;
        let first_bounded =
            if glm.penalty.is_some_and(|penalty| penalty.non_negative) { 1 + levels } else { usize::MAX };
        is_separated(&rows, &Qr::new(&rows)?.kept, first_bounded, &|chunk: &RowChunk, row| {
            side(glm, rows.target(chunk, row))
        })
    };
    decide().map(Some).map_err(|_| Status::NotConverged)
}
