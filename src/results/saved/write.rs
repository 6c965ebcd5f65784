//! A saved model's rows, and the file that they go into.

use std::{io::Write, sync::Arc};

use arrow_array::{ArrayRef, Float64Array, ListArray, UInt32Array};
use arrow_buffer::OffsetBuffer;
use arrow_schema::Field;
use parquet::file::metadata::KeyValue;

use super::{
    FIRST_LEVEL_KEY, FREEDOMS, HEADER_KEY, Header, LEVELS_KEY, PERMUTED, TRUTH_KEY, VERSION_KEY,
    checksums::{Checksummed, WRITER},
};
use crate::{
    base::{error::Result, memory::Limit, parallel::pipeline},
    numeric::fits::{Record, Route},
    results::{
        output::parquet::{append, encode, open},
        tables::{Chunks, Dependent, Entry, PerFit, TableBuilder},
    },
};

/// Writes the file of a model whose rows are in `chunks`. `out` needs no buffer.
pub(crate) fn save(chunks: Chunks<'_>, header: &Header, out: &mut (dyn Write + Send), limit: &Limit) -> Result<()> {
    let (mut file, factory) = open(Checksummed::new(out), &chunks.schema, WRITER)?;
    pipeline(chunks.jobs, |job| encode(&factory, &job()?.batch), |columns| append(&mut file, columns, limit))?;
    for (key, value) in [(VERSION_KEY, header.version.to_string()), (HEADER_KEY, serde_json::json!(header).to_string())]
    {
        file.append_key_value_metadata(KeyValue::new(key.to_owned(), value));
    }
    file.inner_mut().expect_footer();
    file.finish()?;
    Ok(file.inner_mut().finish()?)
}

/// Adds the columns that follow the keys and the target.
pub(crate) fn records(
    frame: &mut TableBuilder,
    table: &PerFit<'_>,
    entries: &[Entry<'_>],
    dependent: &Dependent,
) -> Result<()> {
    let (design, records) = (table.design, entries.iter().map(|entry| entry.fit.record()).collect::<Vec<_>>());
    frame.statuses(records.iter().map(|record| record.status));
    frame.words("route", &Route::ALL.map(Route::name), records.iter().map(|record| record.route as usize));
    frame.counts("n", records.iter().map(|record| Some(record.n)));
    frame.counts("n_dropped", entries.iter().map(|entry| Some(entry.rows - entry.fit.n())));
    frame.counts("n_clusters", records.iter().map(|record| record.clusters));
    frame.counts("rank", records.iter().map(|record| record.rank));
    frame.counts("df_resid", records.iter().map(|record| record.df_resid));
    for (index, name) in Record::FIGURES.into_iter().enumerate() {
        frame.floats(name, records.iter().map(|record| record.figures[index]).collect());
    }
    for (index, name) in Record::LISTS.into_iter().enumerate() {
        frame.column(
            name,
            numbers(
                records
                    .iter()
                    .zip(entries)
                    .map(|(record, entry)| if entry.fit.is_described() { record.lists[index] } else { &[] }),
            ),
        );
    }
    if table.reporting.spec.stores_freedom() {
        frame.column(FREEDOMS, numbers(records.iter().map(|record| record.freedoms)));
    }
    frame.column(
        "dependences",
        numbers(entries.iter().map(|entry| dependent.get(entry).map_or(&[][..], |own| &own.values))),
    );
    let (learnt, width) =
        (design.values.learnt(entries.iter().map(|entry| Some(entry.group as usize))), design.plan.learnt_width);
    frame.column("learnt", numbers((0..entries.len()).map(|row| &learnt[row * width..][..width])));
    for (name, is_family) in PERMUTED.into_iter().zip([false, true]).filter(|_| !table.p_values.is_empty()) {
        let all = entries.iter().map(|entry| (entry.fit, &table.p_values[entry.origin as usize]));
        frame.column(
            name,
            numbers(all.map(|(fit, all)| fit.share(if is_family { &all.family } else { &all.per_test }))),
        );
    }

    if !design.plan.formula.effects.is_empty() {
        super::effects::write(frame, design, entries)?;
    }
    for (variable, levels) in design.values.levels.iter().enumerate() {
        let Some(levels) = levels else { continue };
        let seen = || entries.iter().map(|entry| &design.coding.layouts[entry.layout as usize].seen[variable]);
        let labels = arrow_select::take::take(
            &levels.labels.values,
            &UInt32Array::from_iter_values(seen().flatten().copied()),
            None,
        )?;
        let label = &design.plan.formula.variables[variable].label;
        frame.column(&format!("levels {}", variable + 1), lists(labels, seen().map(Vec::len)));
        frame.mark(if levels.truth { TRUTH_KEY } else { LEVELS_KEY }, label);
        levels.first.iter().for_each(|first| frame.mark(FIRST_LEVEL_KEY, first));
    }
    Ok(())
}

pub(super) fn numbers<'a>(all: impl Iterator<Item = &'a [f64]>) -> ArrayRef {
    let all: Vec<&[f64]> = all.collect();
    lists(Arc::new(Float64Array::from(all.concat())), all.iter().map(|own| own.len()))
}

pub(super) fn lists(values: ArrayRef, lengths: impl Iterator<Item = usize>) -> ArrayRef {
    let field = Field::new_list_field(values.data_type().clone(), values.data_type().is_null());
    Arc::new(ListArray::new(field.into(), OffsetBuffer::from_lengths(lengths), values, None))
}
