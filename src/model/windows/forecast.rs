//! One-step-ahead forecasts: each row from the last window before its own time.

use rayon::prelude::*;

use crate::{
    base::{error::Result, parallel::split_mut},
    data::design::{Design, Multiplier},
    model::windows::{Run, Solved, Windows},
    numeric::{batch::Source, moments::Moments},
    results::tables::{Line, Nearby, RowStatus, RowValues, Score},
};

impl<'a> RowValues<'a> {
    /// `windows` must be the design's, for forecasts. `note` sees the fits as they are made.
    pub fn forecasts(design: &'a Design, windows: &Windows<'_>, note: impl Fn(&[Run]) + Sync) -> Result<Self> {
        let (groups, targets) = (&design.values.groups, design.targets());
        let mut out = vec![Score::from(RowStatus::NoFit); groups.rows() * targets];
        let shares = split_mut(&mut out, windows.chunks.iter().map(|rows| rows.len() * targets));
        shares.into_par_iter().zip(&windows.chunks).try_for_each(|(out, chunk)| {
            let mut near = Nearby::default();
            note(&windows.fit(chunk.clone(), &mut |Solved { row, layout, targets: own, moments, sheet }| {
                for (column, &target) in (moments.terms..).zip(own) {
                    let estimates = &*sheet.slot(0, target).estimates;

                    if near.layout != layout || !near.rows.contains(&row) {
                        near.load(design, &design.plan, &design.values, layout, row..chunk.end.min(row + 64));
                    }
                    let has_fit = !design.is_overfull(layout) && estimates.iter().any(|estimate| !estimate.is_nan());
                    let terms = design.terms(&design.values, &design.plan.formula, layout);
                    let line = has_fit.then(|| Line::new(estimates, moments, column, |term| terms.epsilon(term)));
                    let collinear = has_fit && estimates.iter().any(|estimate| estimate.is_nan());
                    let score = near.score(line.as_ref(), row, target);
                    let may_be_new = collinear && { score.status } == RowStatus::NotEstimable;
                    let is_new = may_be_new && !has_seen(design, layout, moments, |term| near.term(term, row));
                    out[(row - chunk.start) * targets + target] =
                        if is_new { RowStatus::UnseenLevel.into() } else { score };
                }
            })?);
            design.progress.advance(chunk.len())
        })?;
        let order = design.plan.order.map(|need| design.plan.names[need].as_str()).zip(design.values.order.as_ref());
        let mut forecasts = Self::new(&design.plan, groups, out);
        forecasts.order = order;
        Ok(forecasts)
    }
}

/// Whether a window with these moments holds each level of a row with these terms.
fn has_seen(design: &Design, layout: usize, moments: &Moments, term: impl Fn(usize) -> f64) -> bool {
    let columns = design.coding.layouts[layout].columns.iter().map(|&column| &design.coding.columns[column]);
    let coded: Vec<_> = columns
        .enumerate()
        .filter(|(_, column)| {
            column.factors.iter().any(|factor| matches!(factor, Multiplier::Level { .. } | Multiplier::Unseen))
        })
        .collect();
    let is_zero = |index: usize| moments.columns[index].mean() == 0.0 && moments.columns[index].square == 0.0;
    coded.chunk_by(|a, b| a.1.term == b.1.term).all(|levels| {
        match levels.iter().find(|(index, _)| term(*index) != 0.0) {
            Some(&(index, _)) => !is_zero(index),
            // The row has the baseline, whose share of the window is what the other levels leave.
            None => {
                levels[0].1.factors.len() > 1
                    || levels.iter().map(|&(index, _)| moments.columns[index].mean()).sum::<f64>() < 1.0 - 1e-12
            }
        }
    })
}
