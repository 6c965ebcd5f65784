//! A group's rows in a canonical order, so that their order in the input cannot change a count.

use std::cmp::Ordering;

use crate::{
    base::{
        error::Result,
        parallel::{join, spread},
        progress::Progress,
    },
    numeric::batch::{Batch, Reader, segments},
};

/// Values that are worth a task of their own.
const TASK_VALUES: usize = 1 << 15;

/// How many items make a task, if each item reads so many values.
pub(super) fn items_per_task(values: usize) -> usize {
    TASK_VALUES / (values + 1) + 1
}

/// The terms, then the targets, on the rows that any target can use, sorted by value. Missing is NaN.
pub(super) fn canonical_columns(batch: &Batch<'_>, group: usize) -> Result<Vec<Vec<f64>>> {
    let (all, terms, progress) = (batch.rows_of(group), batch.terms.width(), &batch.progress);
    let read = |targets: std::ops::Range<usize>| {
        let terms = if targets.start == 0 { terms } else { 0 };
        let mut columns: Vec<Vec<f64>> = (0..terms + targets.len()).map(|_| Vec::with_capacity(all.len())).collect();
        let mut reader = Reader::new(batch, targets.clone());
        for rows in segments(all.clone(), 512) {
            progress.proceed()?;
            reader.load(rows.clone());
            let sources = (0..terms).map(|term| reader.term(term, rows.start));
            for (out, values) in
                columns.iter_mut().zip(sources.chain(targets.clone().map(|at| reader.target(at, rows.start))))
            {
                out.extend(
                    values[..rows.len()].iter().map(|&value| if value.is_finite() { value + 0.0 } else { f64::NAN }),
                );
            }
        }
        Ok(columns)
    };
    let target_ranges: Vec<_> = segments(0..batch.targets.width(), 128).collect();
    let mut columns: Vec<Vec<f64>> = spread(target_ranges).try_map(read)?.into_iter().flatten().collect();

    let mut order = Vec::with_capacity(all.len());
    for rows in segments(0..all.len(), 4096) {
        progress.proceed()?;
        order.extend(rows.filter(|&row| {
            let is_present = |column: &Vec<f64>| column[row].is_finite();
            columns[..terms].iter().all(is_present) && columns[terms..].iter().any(is_present)
        }));
    }
    sort(&mut order, &columns, progress)?;
    let reorder = |sorted: &mut Vec<f64>, column: &mut Vec<f64>| {
        sorted.clear();
        sorted.extend(order.iter().map(|&row| column[row]));
        std::mem::swap(sorted, column);
        progress.proceed()
    };
    spread(&mut columns).at_least(items_per_task(order.len())).try_map_with(Vec::new, reorder)?;
    Ok(columns)
}

/// Sorts a long list in halves, between which the job may be cancelled.
fn sort(rows: &mut [usize], columns: &[Vec<f64>], progress: &Progress) -> Result<()> {
    let compare = |&a: &usize, &b: &usize| {
        let mut orders = columns.iter().map(|column| column[a].total_cmp(&column[b]));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    if rows.len() <= TASK_VALUES {
        rows.sort_unstable_by(compare);
        return Ok(());
    }
    progress.proceed()?;
    let (lower, _, upper) = rows.select_nth_unstable_by(rows.len() / 2, compare);
    let (lower, upper) = join(|| sort(lower, columns, progress), || sort(upper, columns, progress));
    lower.and(upper)
}
