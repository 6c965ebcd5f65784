//! Reads a table with matrices. The table has a row for each sample and stays in memory; the matrices may go to disk.

use std::sync::Arc;

use arrow_array::Float64Array;

use super::{Buffer, Costs, InMemoryTable};
use crate::{
    base::{
        error::{Result, refuse},
        memory::SPARE,
        message::opt,
    },
    data::{
        design::{LoadContext, Matrix, Plan, Samples},
        formula::Parsed,
        input::{Data, Input, Role},
        labels::date_part,
    },
    model::options::Settings,
};

/// Reads `input` by a `plan` that does not yet list the matrices' variables, and then reads the matrices.
pub(crate) fn load_with_matrices(
    data: &Data,
    input: Input,
    parsed: &Parsed<'_>,
    plan: &Plan,
    matrices: &[Matrix],
    settings: &Settings,
) -> Result<InMemoryTable> {
    let (reading, progress, names) = (&settings.reading, &settings.progress, input.without_rows());
    let (limit, mut buffer) = (reading.limit_on(data), Buffer::default());
    progress.begin("reading", None);
    let mut notes = input.scan(&plan.needs, &mut |piece| {
        progress.proceed()?;
        buffer.hold(plan, piece);
        limit.require(buffer.statistics.bytes, || format!("the {} or more samples of a matrix", buffer.statistics.rows))
    })?;

    let tables = matrices.iter().filter(|matrix| matrix.is_table()).count();
    let budget = if tables > 0 { reading.limit().get() / 4 } else { 0 };
    let mut job = LoadContext {
        reading,
        progress,
        room: budget,
        guarded: plan.roles.guarded,
        notes: Vec::new(),
        unnamed_tables: Some(tables),
    };
    let (samples, mut roles) = (Samples::new(plan, &buffer.pieces)?, plan.roles.clone());
    for (listed, matrix) in roles.matrices.iter_mut().zip(matrices) {
        listed.take(matrix.load(&samples, &mut job)?);
    }
    notes.extend(job.notes.into_iter().filter(|_| !roles.partial));
    let mut plan = Plan::new(parsed, &roles, &names)?.keeping(&settings.reporting.keep, &names)?;
    plan.name_targets_by_variable();

    // Labels are not read in place.
    for need in (0..plan.needs.len()).filter(|&need| plan.needs[need].role != Role::Value) {
        let (Some(values), mut start) = (plan.stand_in(need), 0) else { continue };
        for piece in &mut buffer.pieces {
            piece.columns[need] = Arc::new(Float64Array::from(values.first(start..start + piece.rows)));
            if let Role::Date(part) = plan.needs[need].role {
                piece.columns[need] = date_part(&piece.columns[need], part, plan.kinds[need], reading.conventions)?;
            }
            start += piece.rows;
        }
    }
    let costs = Costs::new(&plan, settings, false);
    let beside = costs.fixed.saturating_sub(SPARE) + (budget - job.room);
    if !buffer.fits(&plan, &costs, |bytes| limit.allows(bytes.saturating_add(beside))) {
        let [needed, limit] =
            [costs.of(&buffer.statistics) + beside, limit.get()].map(|bytes| bytes.div_ceil(1_000_000));
        refuse!(
            "{} allows {limit} MB, and the fits of a matrix or grid, which are held at once, need about {needed} MB",
            opt("memory")
        );
    }
    Ok(InMemoryTable { plan, pieces: buffer.pieces, notes })
}
