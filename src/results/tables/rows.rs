//! The table `rows`: fitted values and residuals, in the order of the input.

use super::{CHUNK_CELLS, Chunk, Chunks, Consumer, RowStatus, Score, builder::TableBuilder};
use crate::{
    base::error::Result,
    data::{
        design::{Order, Plan},
        groups::Groups,
        labels::Found,
        sizes::key_bytes,
    },
    results::summary::Summary,
};

/// Fitted values and residuals, with the way back to the input's order.
pub(crate) struct RowValues<'a> {
    plan: &'a Plan,
    groups: &'a Groups,
    /// For windows, the order column and its name.
    pub(crate) order: Option<(&'a str, &'a Order)>,
    /// By grouped row, then target.
    values: Vec<Score>,
    /// For each group of new data, the fitted one that it was scored by.
    pub(super) found: Vec<Option<Found>>,
    /// For each input row: its grouped row and its group.
    places: Vec<(u32, u32)>,
}

impl<'a> RowValues<'a> {
    pub(crate) fn new(plan: &'a Plan, groups: &'a Groups, values: Vec<Score>) -> Self {
        let mut places = vec![(0, 0); groups.rows()];
        let owners =
            (0..groups.len()).flat_map(|group| groups.rows_of(group).map(move |row| (row as u32, group as u32)));
        for ((piece, row), owner) in groups.places(0..groups.rows()).zip(owners) {
            places[groups.starts[piece] + row] = owner;
        }
        Self { plan, groups, order: None, values, found: Vec::new(), places }
    }

    /// Takes from `other`, which has the same rows under other groups' fits, what it matched better.
    pub fn fill_from(&mut self, other: &Self) {
        let targets = self.targets();
        for (group, (own, theirs)) in self.found.iter_mut().zip(&other.found).enumerate() {
            let cells = self.groups.offsets[group] * targets..self.groups.offsets[group + 1] * targets;
            match (*own, *theirs) {
                (_, None) | (Some(Found { exact: true, .. }), _) => continue,
                // A label of the same value as two others is neither of them.
                (Some(_), Some(Found { exact: false, .. })) => self.values[cells].fill(RowStatus::UnseenGroup.into()),
                _ => self.values[cells.clone()].copy_from_slice(&other.values[cells]),
            }
            *own = *theirs;
        }
    }

    fn targets(&self) -> usize {
        self.plan.formula.targets.len()
    }

    /// Hands the table to `consume`. `number` gives each input row's place in the whole input, from zero.
    /// Returns the count of each status.
    pub fn emit(&self, number: &(dyn Fn(usize) -> usize + Sync), consume: Consumer<'_>) -> Result<Summary> {
        let mut rows: Vec<u32> = (0..self.places.len() as u32).collect();
        rows.sort_by_key(|&row| number(row as usize));
        let cells = (6 + key_bytes(self.groups) / 8) * self.targets();
        consume(Chunks::new(&[][..], rows.chunks((CHUNK_CELLS / cells).max(1)), &|rows| self.chunk(rows, number))?)?;
        Ok(Summary::of_rows(self.values.iter().map(|score| score.status)))
    }

    fn chunk(&self, rows: &[u32], number: &dyn Fn(usize) -> usize) -> Result<Chunk> {
        let cells = || rows.iter().flat_map(|&row| (0..self.targets()).map(move |target| (row as usize, target)));
        let scores = || cells().map(|(row, target)| self.values[self.places[row].0 as usize * self.targets() + target]);
        let labels: Vec<&str> = self.plan.formula.targets.iter().map(|target| target.label.as_str()).collect();
        let mut frame = TableBuilder::default();
        frame.keys(self.groups, cells().map(|(row, _)| self.places[row].1 as usize))?;
        if let Some((name, order)) = self.order {
            frame.key(name, order.typed(self.groups, cells().map(|(row, _)| self.places[row].0 as usize))?);
        }
        frame.words("target", &labels, cells().map(|(_, target)| target));
        frame.counts("row", cells().map(|(row, _)| Some(number(row) + 1)));
        frame.floats("fitted", scores().map(|score| score.fitted).collect());
        frame.floats("residual", scores().map(|score| score.residual).collect());
        frame.words("status", &RowStatus::NAMES, scores().map(|score| score.status as usize));
        Ok(Chunk { batch: frame.finish()?, ranks: cells().map(|(row, _)| number(row)).collect() })
    }
}
