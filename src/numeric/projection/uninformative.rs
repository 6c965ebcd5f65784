//! Drops the rows that a level's own effect fits exactly, and which therefore say nothing about the terms.

use super::Effect;
use crate::numeric::batch::{Batch, Sample, map_columns};

/// The levels whose rows are dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Uninformative {
    /// Those with only one row (Correia 2015).
    pub singletons: bool,
    /// Those whose targets all equal one of these, such as 0 for counts. Their effect would be infinite.
    pub bounds: &'static [f64],
}

/// The effects of a batch's sample, which loses its uninformative rows. Bounds apply to its first target.
pub(crate) fn effects_of(batch: &Batch<'_>, sample: &mut Sample, uninformative: Uninformative) -> Vec<Effect> {
    let mut categories =
        map_columns(std::mem::take(&mut sample.codes), sample.rows(), |codes| Effect::new(&codes)).into_iter();
    let widths = batch.effects.iter().flat_map(|effects| &effects.widths);
    let mut effects: Vec<Effect> =
        widths.filter_map(|&width| categories.by_ref().take(width).reduce(Effect::by)).collect();
    if let Some(keep) = uninformative.informative_rows(&effects, &sample.targets[0]) {
        sample.retain(&keep);
        effects = effects.iter().map(|effect| effect.on_rows(&keep)).collect();
    }
    effects
}

impl Uninformative {
    /// Marks the rows that are left once such levels have been dropped, again and again. `None` if all are.
    fn informative_rows(self, effects: &[Effect], targets: &[f64]) -> Option<Vec<bool>> {
        // A level counts its rows at each bound, and then its other rows.
        let others = self.bounds.len();
        let kind = |row: usize| self.bounds.iter().position(|bound| *bound == targets[row]).unwrap_or(others);
        let is_uninformative = |counts: &[u32; 3]| {
            let rows: u32 = counts.iter().sum();
            rows > 0 && ((self.singletons && rows == 1) || counts[..others].contains(&rows))
        };
        let count = |effect: &Effect| {
            let mut counts = vec![[0; 3]; effect.count()];
            effect.of_row.iter().enumerate().for_each(|(row, &level)| counts[level as usize][kind(row)] += 1);
            counts
        };
        let mut counts = map_columns(effects, targets.len(), count);
        let levels =
            (0..effects.len()).flat_map(|effect| (0..effects[effect].count()).map(move |level| (effect, level)));
        let mut to_drop: Vec<_> = levels.filter(|&(effect, level)| is_uninformative(&counts[effect][level])).collect();
        to_drop.first()?;

        let (mut keep, rows_by_level) =
            (vec![true; targets.len()], map_columns(effects, targets.len(), Effect::rows_by_level));
        while let Some((effect, level)) = to_drop.pop() {
            let (rows, starts) = &rows_by_level[effect];
            for &row in &rows[starts[level] as usize..starts[level + 1] as usize] {
                if !std::mem::take(&mut keep[row as usize]) {
                    continue;
                }
                for (index, (effect, counts)) in effects.iter().zip(&mut counts).enumerate() {
                    let level = effect.of_row[row as usize] as usize;
                    let was_informative = !is_uninformative(&counts[level]);
                    counts[level][kind(row as usize)] -= 1;
                    to_drop.extend((was_informative && is_uninformative(&counts[level])).then_some((index, level)));
                }
            }
        }
        Some(keep)
    }
}
