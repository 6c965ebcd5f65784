//! Fits a large table part by part.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
};

use arrow_array::{cast::AsArray, types::UInt64Type};
use rayon::prelude::*;

use super::{
    PARTS_IN_MEMORY,
    buckets::{Buckets, Feeder},
    buffer::{Buffer, numbered},
    keys::{has_categories, runs},
    long_group,
    merge::Results,
};
use crate::{
    base::error::{Error, Result, refuse},
    data::{
        design::{Context, Known, Plan, Values},
        input::{Data, Frame, Input, Piece, Role, Stamp, join},
    },
    model::{Fitted, options::Settings},
    numeric::device::Solver,
    results::{
        summary::Summary,
        tables::{Average, Chunks, Consumer, Table},
    },
};

/// A table that is fitted part by part whenever results are wanted.
pub(crate) struct Large {
    pub(super) solver: Solver,
    pub(super) data: Data,
    pub(super) stamp: Stamp,
    pub(super) plan: Plan,
    pub(super) settings: Arc<Settings>,
    pub(super) budget: usize,
    /// Empty as long as the input seems grouped.
    pub(super) buckets: OnceLock<Buckets>,
}

/// The fits of some whole groups.
pub(crate) struct Part<'a> {
    pub fitted: &'a Fitted,
    /// The number of groups in earlier parts.
    first_group: usize,
    /// Each row's place in the input.
    numbers: &'a [u64],
}

/// Sees each part, and `None` wherever all that came before is to be forgotten.
type Visitor<'a> = &'a mut (dyn FnMut(Option<Part<'_>>) -> Result<()> + Send);

/// Fits parts and shows them to a visitor.
struct Tour<'a> {
    large: &'a Large,
    visit: Visitor<'a>,
    needs_rows: bool,
    toured: Toured,
    groups: usize,
}

/// What is left when all parts have been fitted.
#[derive(Default)]
pub(crate) struct Toured {
    /// The keys of each part's groups.
    keys: Vec<Piece>,
    known: Known,
    /// What reading the table showed, for its owner.
    pub notes: Vec<String>,
    /// The refusal, as long as every fit has had too many terms.
    hopeless: Option<Error>,
}

impl Large {
    fn open(&self) -> Result<Input> {
        if self.data.stamp() != self.stamp {
            refuse!("the data has changed since it was first read; fit it again");
        }
        Input::open(self.data.clone(), &self.plan.name_list(), &self.settings.reading)
    }

    pub fn each_part(&self, needs_rows: bool, visit: Visitor<'_>) -> Result<Toured> {
        let mut tour = Tour { large: self, visit, needs_rows, toured: Toured::default(), groups: 0 };
        let buckets = match self.buckets.get() {
            Some(buckets) => buckets,
            None if tour.stream()? => return Ok(tour.toured),
            None => {
                (tour.toured, tour.groups) = (Toured::default(), 0);
                (tour.visit)(None)?;
                let mut feeder = Feeder::new(&self.plan, self.budget / PARTS_IN_MEMORY);
                let notes = self.open()?.scan(&self.plan.needs, &mut |piece| {
                    self.settings.progress.advance(0).and_then(|()| feeder.push(piece))
                })?;
                feeder.finish(notes).map(|buckets| self.buckets.get_or_init(|| buckets))?
            }
        };
        tour.buckets(buckets)?;
        if let Some(refusal) = tour.toured.hopeless.filter(|_| !self.plan.roles.partial) {
            return Err(refusal);
        }
        Ok(Toured { known: buckets.known.clone(), notes: buckets.notes.clone(), hopeless: None, ..tour.toured })
    }

    pub fn emit(&self, table: Table, consume: Consumer<'_>) -> Result<Summary> {
        let fresh = || (Results::new(self.budget / 16), Average::default(), Summary::default());
        let (mut results, mut average, mut summary) = fresh();
        let Toured { keys, known, notes, .. } = self.each_part(table == Table::Rows, &mut |part| {
            let Some(Part { fitted, first_group, numbers }) = part else {
                (results, average, summary) = fresh();
                return Ok(());
            };
            summary.absorb(if table == Table::Average {
                average
                    .add(&fitted.design, fitted.entries(0..fitted.len()), first_group)
                    .map(|()| fitted.summary.clone())?
            } else {
                let offset = if table == Table::Rows { 0 } else { first_group };
                fitted.emit(table, &|row| numbers[row] as usize, &mut |chunks| {
                    results.add(&fitted.design, table, chunks, offset)
                })?
            });
            Ok(())
        })?;

        // Grouping the parts' keys, one row for each group, puts them in key order.
        self.settings.progress.begin("writing", None);
        let Frame { columns, starts } = Frame::new(
            keys,
            &self.plan.keys.iter().map(|&key| (self.plan.names[key].as_str(), Role::Key)).collect::<Vec<_>>(),
        )?;
        let mut by_need = vec![Vec::new(); self.plan.needs.len()];
        self.plan.keys.iter().zip(columns).for_each(|(&need, column)| by_need[need] = column);
        let groups = self.plan.groups(&mut by_need, starts, &known)?;
        notes.into_iter().chain(self.settings.notes_on(&groups)).for_each(|note| summary.warn(note));
        let mut ranks = vec![0; groups.rows()];
        groups
            .places(0..groups.rows())
            .enumerate()
            .for_each(|(rank, (piece, row))| ranks[groups.starts[piece] + row] = rank);
        match table {
            Table::Average => consume(Chunks::whole(average.finish(
                &groups,
                |group| ranks[group],
                self.settings.lags,
                self.settings.level,
            )?))?,
            Table::Rows => consume(results.merged(&groups.keys, &|row| row)?)?,
            _ => consume(results.merged(&groups.keys, &|group| ranks[group])?)?,
        }
        Ok(summary)
    }
}

impl Tour<'_> {
    /// Fits the input as it is read, and tells whether it was grouped to the end.
    fn stream(&mut self) -> Result<bool> {
        let Large { plan, budget, .. } = self.large;
        let input = self.large.open()?;
        let (limit, mut buffer, mut rows) = (budget / PARTS_IN_MEMORY, Buffer::default(), 0);
        let (mut seen, mut grouped) = (HashSet::<u64, foldhash::fast::FixedState>::default(), true);
        let mut known = Known::default();
        // Fits all groups in the buffer but the last, which may go on.
        let mut flush = |buffer: &mut Buffer, last: bool| {
            let (mut heads, last_start) = runs(plan, &buffer.pieces);
            // The parts can be merged only if all put their labels in the same order.
            let earlier = known.clone();
            known.note_declared(plan, &buffer.pieces);
            known.note_text(plan, &buffer.pieces)?;
            let agrees = self.groups == 0 || known.orders_like(&earlier, plan);
            heads.truncate(heads.len().saturating_sub(usize::from(!last)));
            let (end, too_long) = (if last { buffer.rows } else { last_start }, heads.is_empty() && !last);
            grouped = agrees
                && !too_long
                && heads.into_iter().all(|head| seen.insert(head))
                && !has_categories(plan, &buffer.pieces);
            if !grouped {
                return Err(Error::Cancelled);
            }
            let (mut whole, mut start) = (Vec::new(), 0);
            for piece in std::mem::take(buffer).pieces {
                let cut = end.saturating_sub(start).min(piece.rows);
                start += piece.rows;
                whole.push(piece.slice(0..cut));
                if cut < piece.rows {
                    buffer.push(piece.slice(cut..piece.rows));
                }
            }
            self.fit(whole, &known)
        };
        let scanned = input.scan(&plan.needs, &mut |piece| {
            for piece in numbered(&piece, &mut rows, limit) {
                buffer.push(piece);
                if buffer.cost > limit {
                    flush(&mut buffer, false)?;
                }
            }
            Ok(())
        });
        let outcome = scanned.and_then(|notes| flush(&mut buffer, true).map(|()| notes));
        if grouped {
            (self.toured.notes, self.toured.known) = (outcome?, known);
            Ok(true)
        } else {
            Ok(false)
        }
    }

    fn buckets(&mut self, all: &Buckets) -> Result<()> {
        let Large { plan, settings, budget, .. } = self.large;
        let limit = budget / PARTS_IN_MEMORY;
        let mut waiting = all.buckets.iter().filter(|bucket| bucket.rows > 0).peekable();
        while let Some(first) = waiting.next() {
            if first.cost > limit && first.has_several_groups {
                self.buckets(&all.split(plan, first, limit)?)?;
            } else if first.cost > *budget {
                let (values, disk) = long_group::values(plan, settings, all, first, self.needs_rows)?;
                self.show(values, &[]).and_then(|()| disk.check())?;
            } else {
                let (mut extents, mut cost) = (first.extents.clone(), first.cost);
                while let Some(next) = waiting.next_if(|next| cost + next.cost <= limit) {
                    extents.extend(&next.extents);
                    cost += next.cost;
                }
                let pieces = extents.into_par_iter().map(|extent| all.piece(extent)).collect::<Result<Vec<_>>>()?;
                self.fit(all.prototypes.iter().cloned().chain(pieces).collect(), &all.known)?;
            }
        }
        Ok(())
    }

    /// Fits numbered pieces that hold whole groups.
    fn fit(&mut self, mut pieces: Vec<Piece>, known: &Known) -> Result<()> {
        let Large { plan, .. } = self.large;
        let numbers = join(&pieces.iter_mut().filter_map(|piece| piece.columns.pop()).collect::<Vec<_>>())?;
        let values = Values::new(plan, pieces, Context::Part(known))?;
        self.show(values, numbers.as_primitive::<UInt64Type>().values())
    }

    fn show(&mut self, values: Values, numbers: &[u64]) -> Result<()> {
        let Large { solver, plan, settings, .. } = self.large;
        let mut plan = plan.clone();
        plan.roles.partial = true;
        let fitted = Fitted::new(solver, plan, values, settings)?;
        let groups = &fitted.design.values.groups;
        let columns = groups.keys.iter().map(|key| key.values(0..groups.len())).collect::<Result<_>>()?;
        self.toured.keys.push(Piece { rows: groups.len(), columns });
        if self.groups == 0 || self.toured.hopeless.is_some() {
            self.toured.hopeless = fitted.design.hopeless();
        }
        let first_group = self.groups;
        self.groups += groups.len();
        (self.visit)(Some(Part { fitted: &fitted, first_group, numbers }))
    }
}
