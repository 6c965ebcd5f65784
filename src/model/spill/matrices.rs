//! A table that has matrices beside it. Its rows are their samples, so it stays whole, and they go to disk.

use std::sync::Arc;

use arrow_array::Float64Array;

use super::{Buffer, Costs};
use crate::{
    base::{
        error::{Result, refuse},
        memory::{Limit, SPARE},
    },
    data::{
        design::{Loading, Matrix, Plan, Samples},
        formula::Parsed,
        input::{Input, Piece, Role},
    },
    model::options::Settings,
};

/// Reads `input` by a `plan` that does not yet know the matrices' variables, and then those. Returns the plan
/// that does, the rows, and the notes for their owner. If `held`, the input is in memory already.
pub(crate) fn load_with_matrices(
    (input, held): (Input, bool),
    (parsed, plan): (&Parsed<'_>, &Plan),
    matrices: &[Matrix],
    settings: &Settings,
) -> Result<(Plan, Vec<Piece>, Vec<String>)> {
    let (reading, progress, names) = (&settings.reading, &settings.progress, input.without_rows());
    let (limit, mut buffer) = (Limit::new(reading.memory.or(held.then_some(usize::MAX))), Buffer::default());
    progress.begin("reading", None);
    let mut notes = input.scan(&plan.needs, &mut |piece| {
        progress.advance(0)?;
        buffer.hold(plan, piece);
        limit.require(buffer.tally.bytes, || format!("the {} or more samples of a matrix", buffer.tally.rows))
    })?;

    let room = if matrices.iter().any(Matrix::is_table) { Limit::new(reading.memory).get() / 4 } else { 0 };
    let mut job = Loading { reading, progress, room, guarded: plan.roles.guarded, notes: Vec::new() };
    let (samples, mut roles) = (Samples::new(plan, &buffer.pieces)?, plan.roles.clone());
    for (listed, matrix) in roles.matrices.iter_mut().zip(matrices) {
        listed.take(matrix.load(&samples, &mut job)?);
    }
    notes.extend(job.notes.into_iter().filter(|_| !roles.partial));
    let plan = Plan::new(parsed, &roles, &names)?.keeping(&settings.reporting.keep, &names)?;

    // Labels are not read in place.
    for need in (0..plan.needs.len()).filter(|&need| plan.needs[need].role != Role::Value) {
        let (Some(values), mut start) = (plan.stand_in(need), 0) else { continue };
        for piece in &mut buffer.pieces {
            piece.columns[need] = Arc::new(Float64Array::from(values.first(start..start + piece.rows)));
            start += piece.rows;
        }
    }
    let costs = Costs::new(&plan, settings, false);
    let beside = costs.fixed.saturating_sub(SPARE) + (room - job.room);
    if !buffer.fits(&plan, &costs, |bytes| limit.allows(bytes.saturating_add(beside))) {
        let [needed, limit] = [costs.of(&buffer.tally) + beside, limit.get()].map(|bytes| bytes.div_ceil(1_000_000));
        refuse!(
            "--memory allows {limit} MB, and the fits of a matrix or grid, which are held at once, need about {needed} MB"
        );
    }
    Ok((plan, buffer.pieces, notes))
}
