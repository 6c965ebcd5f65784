//! One-step-ahead forecasts: each row from the last window before its own time.

use std::iter::repeat;

use crate::{
    base::{error::Result, parallel::spread},
    data::design::{Design, Multiplier},
    model::windows::{WindowRun, Windows},
    numeric::{batch::segments, fits::Dependences},
    results::tables::{RowRequest, RowScorer, RowStatus, RowValues},
};

impl<'a> Windows<'a> {
    /// These windows must be for forecasts, of the design's own rows. `note` sees the fits as they are made.
    pub fn forecasts(&self, source: RowRequest<'a>, note: impl Fn(&[WindowRun]) + Sync) -> Result<RowValues<'a>> {
        let (design, mut forecasts) = (self.design, RowValues::new(source));
        forecasts.match_own();
        spread(forecasts.split(&self.chunks).into_iter().zip(&self.chunks)).try_for_each(|(mut out, chunk)| {
            let ((runs, dependent), mut scorer) = (self.fit(chunk.clone())?, RowScorer::new(design, source));
            for run in &runs {
                let mut entries = self.entries(std::slice::from_ref(run));
                let mut of_window = Vec::with_capacity(design.targets());
                for (&origin, &end) in run.origins.iter().zip(run.origins.iter().skip(1).chain([&run.rows.end])) {
                    of_window.clear();
                    of_window.extend(entries.by_ref().take(design.targets()));
                    for (rows, entry) in segments(origin..end, 512).flat_map(|rows| repeat(rows).zip(&of_window)) {
                        let dependences = dependent.get(entry);
                        scorer.score(entry, dependences, rows.clone(), chunk.end.min(rows.end + 63), &mut out);
                        for row in rows {
                            let status = out.status(row, entry.target as usize);
                            let has_seen =
                                |window| has_seen(design, entry.layout as usize, window, |term| scorer.term(term, row));
                            if *status == RowStatus::NotEstimable && !dependences.is_some_and(has_seen) {
                                *status = RowStatus::UnseenLevel;
                            }
                        }
                    }
                }
            }
            note(&runs);
            design.progress.advance(chunk.len())
        })?;
        Ok(forecasts)
    }
}

/// Whether a collinear window holds each level of a row with these terms.
fn has_seen(design: &Design, layout: usize, window: &Dependences, term: impl Fn(usize) -> f64) -> bool {
    let columns = design.coding.layouts[layout].columns.iter().map(|&column| &design.coding.columns[column]);
    let is_level = |factor: &Multiplier| matches!(factor, Multiplier::Level { .. } | Multiplier::Unseen);
    let coded: Vec<_> = columns.enumerate().filter(|(_, column)| column.factors.iter().any(is_level)).collect();
    coded.chunk_by(|a, b| a.1.term == b.1.term).all(|levels| {
        match levels.iter().find(|(index, _)| term(*index) != 0.0) {
            Some(&(index, _)) => !window.is_zero(index),
            // The row has the baseline, whose fraction of the window is what the other levels leave.
            None => {
                levels[0].1.factors.len() > 1
                    || levels.iter().map(|&(index, _)| window.mean(index)).sum::<f64>() < 1.0 - 1e-12
            }
        }
    })
}
