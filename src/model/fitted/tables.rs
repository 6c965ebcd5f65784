//! Makes the tables of fits that are in memory.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use rayon::prelude::*;

use super::Fitted;
use crate::{
    base::error::{Result, refuse},
    model::{
        options::Settings,
        spill::fits_in_chunk,
        windows::{WindowRun, Windows},
    },
    numeric::{batch::segments, device::Device, spec::Errors},
    results::{
        summary::Summary,
        tables::{Chunks, Consumer, PerFit, RowRequest, RowValues, Table},
    },
};

/// Gives each row's place in the whole input.
type Number<'a> = &'a (dyn Fn(usize) -> usize + Sync);

impl Fitted {
    /// The windows, if there are any. For a `forecast`, each row gets the last one before its own time.
    pub fn windows<'a>(&'a self, settings: &'a Settings, forecast: bool) -> Option<Windows<'a>> {
        Windows::new(&self.design, settings, self.device.unwrap_or(Device::Cpu), forecast)
    }

    /// Hands any table but `average` to `consume`, before the work over all fits. Returns the summary of its fits.
    /// The settings must be [for that table](Settings::for_table).
    pub fn emit(
        &self,
        table: Table,
        settings: &Settings,
        number: Number<'_>,
        consume: Consumer<'_>,
    ) -> Result<Summary> {
        let (design, reporting) = (&self.design, &settings.reporting);
        if let Some(scan) = &self.scan {
            return Ok(self.summary.clone().and(scan.emit(design, settings, consume)?));
        }
        if self.is_saved() && table == Table::Tests && settings.spec.errors == Errors::Cr2 {
            refuse!(
                "a CR2 test's degrees of freedom need the clusters, which a saved model does not hold; test as you fit"
            );
        }
        if table.reads_rows() || settings.windowing.is_some() {
            self.rows()?;
        }
        let (source, per_fit) = (RowRequest::own(design, (table == Table::Rows).then_some(reporting)), || {
            PerFit::new(table, design, &self.p_values, reporting, number)
        });
        let summary = Mutex::new(self.summary.clone());
        let add = |more: Summary| summary.lock().unwrap_or_else(PoisonError::into_inner).absorb(more);
        let note = |windows: &Windows<'_>, runs: &[WindowRun]| {
            let mut own = Summary::of(design, windows.entries(runs));
            runs.iter().filter_map(|run| run.check).for_each(|check| own.note(design, check));
            add(own);
        };
        match (self.windows(settings, table.reads_rows()), table.reads_rows()) {
            (None, true) => {
                let mut rows = RowValues::new(source);
                let found = rows.match_own();
                self.solved_to(settings.spec.depth)?.score(&mut rows, &found)?;
                add(rows.emit(table, number, consume)?);
            }
            (None, false) => {
                let (per_fit, solved) = (per_fit()?, self.solved_to(settings.spec.depth)?);
                let dependent = match table {
                    Table::Tests | Table::Records => {
                        solved.dependent((0..design.values.groups.len()).into_par_iter().map(Some))?
                    }
                    _ => Arc::default(),
                };
                design.progress.begin("writing", Some(solved.len()));
                let make = |fits: Range<usize>| {
                    design.progress.advance(fits.len())?;
                    per_fit.chunk(&solved.entries(fits).collect::<Vec<_>>(), &dependent)
                };
                let length = fits_in_chunk(design, settings, table, per_fit.size())?;
                consume(Chunks::new(0..0, segments(0..solved.len(), length), &make)?)?;
            }
            (Some(windows), true) => {
                design.progress.begin("fitting windows", Some(design.values.groups.rows()));
                add(windows.forecasts(source, |runs| note(&windows, runs))?.emit(table, number, consume)?);
            }
            (Some(windows), false) => {
                let per_fit = per_fit()?;
                design.progress.begin("fitting windows", Some(design.values.groups.rows()));
                let make = |rows: Range<usize>| {
                    design.progress.advance(rows.len())?;
                    let (runs, dependent) = if rows.is_empty() { Default::default() } else { windows.fit(rows)? };
                    note(&windows, &runs);
                    per_fit.chunk(&windows.entries(&runs).collect::<Vec<_>>(), &dependent)
                };
                consume(Chunks::new(0..0, windows.chunks.iter().cloned(), &make)?)?;
            }
        }
        Ok(summary.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}
