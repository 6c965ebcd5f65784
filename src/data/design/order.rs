//! The time order inside each group.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, Int64Array};
use rayon::prelude::*;

use super::{
    kept::{listable, listed},
    numbers::gather,
};
use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
        text::quote,
    },
    data::{
        groups::Groups,
        input::PIECE_ROWS,
        labels::{Collation, TimeUnits, display, instants, local_time, utc_offsets},
    },
};

/// The instant of a row whose order is missing. Such rows come last in their group.
pub(crate) const NEVER: i64 = i64::MAX;

pub(crate) struct Order {
    /// For each grouped row, an integer that rises with time.
    pub instants: Vec<i64>,
    pub units: TimeUnits,
    /// The instants on the clock of their own time zone, if a calendar is used and that zone is not UTC.
    local: Option<Vec<i64>>,
    /// The column as typed, in pieces.
    typed: Vec<ArrayRef>,
}

impl Order {
    /// Sorts each group's rows by `values`. Also returns those as integers, null where missing.
    /// If they are `measured`, their differences are true lengths wherever the labels have any.
    pub fn new(
        values: &[ArrayRef],
        collation: Collation,
        groups: &mut Groups,
        measured: bool,
        guarded: bool,
    ) -> Result<(Self, Vec<ArrayRef>)> {
        let (pieces, units) = instants(values, collation, measured)?;
        let filled = |piece: &Int64Array| match piece.null_count() {
            0 => piece.values().clone(),
            _ => piece.iter().map(|instant| instant.unwrap_or(NEVER)).collect(),
        };
        let filled = groups.arranged(spread(&pieces).map(filled));
        let mut instants = vec![0; groups.rows()];
        spread(instants.chunks_mut(PIECE_ROWS).enumerate()).for_each(|(index, out)| {
            gather(&filled, groups, index * PIECE_ROWS..index * PIECE_ROWS + out.len(), out, |instant| instant);
        });
        if !(0..groups.len()).into_par_iter().all(|group| instants[groups.rows_of(group)].is_sorted()) {
            groups.sort_rows(&mut instants);
        }
        let typed = spread(values).try_map(|piece| listable(piece, guarded))?;
        let order = Self { instants, units, local: None, typed };
        Ok((order, pieces.into_iter().map(|piece| Arc::new(piece) as ArrayRef).collect()))
    }

    /// Finds the local times of `values`, which it was made from.
    pub(super) fn localise(&mut self, values: &[ArrayRef], groups: &Groups) -> Result<()> {
        let offsets = spread(values).try_map(utc_offsets)?;
        let Some(calendar) = self.units.calendar().filter(|_| offsets.iter().any(|own| !own.is_empty())) else {
            return Ok(());
        };
        let filled = |(mut offsets, piece): (Vec<i32>, &ArrayRef)| {
            offsets.resize(piece.len(), 0);
            offsets.into()
        };
        let offsets = groups.arranged::<i32>(offsets.into_iter().zip(values).map(filled).collect());
        let mut local = vec![0; groups.rows()];
        spread(local.chunks_mut(PIECE_ROWS).zip(self.instants.chunks(PIECE_ROWS)).enumerate()).for_each(
            |(index, (out, instants))| {
                gather(&offsets, groups, index * PIECE_ROWS..index * PIECE_ROWS + out.len(), out, i64::from);
                for (out, &instant) in out.iter_mut().zip(instants) {
                    *out = if instant == NEVER { NEVER } else { local_time(instant, *out as i32, calendar) };
                }
            },
        );
        self.local = Some(local);
        Ok(())
    }

    /// The instants as the clock of their own time zone shows them. They step back where that clock does.
    pub fn local(&self) -> &[i64] {
        self.local.as_ref().unwrap_or(&self.instants)
    }

    /// Whether the local times differ from the instants.
    pub fn is_zoned(&self) -> bool {
        self.local.is_some()
    }

    /// Whether the order has no value at all, and so no known units.
    pub(super) fn is_unknown(&self) -> bool {
        !self.is_of_times() && self.instants.iter().all(|&instant| instant == NEVER)
    }

    /// Whether the column's type is one of dates or times.
    fn is_of_times(&self) -> bool {
        self.typed[0].data_type().is_temporal()
    }

    /// The column's values as typed, in some grouped rows.
    pub fn typed(&self, groups: &Groups, rows: impl Iterator<Item = usize>) -> Result<ArrayRef> {
        listed(&self.typed, &groups.places(rows).collect::<Vec<_>>())
    }

    /// A grouped row's value, for a message.
    pub(super) fn quoted(&self, groups: &Groups, row: usize) -> Result<String> {
        Ok(quote(display(&self.typed(groups, [row].into_iter())?)?.value(0)))
    }

    /// Refuses two rows of a group at the same instant, where `what` would depend on which comes first.
    pub fn refuse_ties(&self, groups: &Groups, what: &str) -> Result<()> {
        let tie = |group: usize| {
            let rows = groups.rows_of(group);
            let at = self.instants[rows.clone()].windows(2).position(|pair| pair[0] == pair[1] && pair[0] != NEVER)?;
            Some((group, rows.start + at))
        };
        let Some((group, row)) = (0..groups.len()).into_par_iter().find_map_first(tie) else { return Ok(()) };
        let value = self.quoted(groups, row)?;
        refuse!(
            "two rows{} have the value {value}, and {what} would depend on their order in the file",
            groups.describe(group)?
        )
    }
}
