//! Fits a large table part by part.

use std::{
    collections::HashSet,
    ops::ControlFlow::{Break, Continue},
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use arrow_array::{cast::AsArray, types::UInt64Type};

use super::{
    MemoryBudget,
    buckets::{self, Buckets, Partitioner},
    buffer::{Buffer, numbered},
    costs::Costs,
    keys::{has_categories, runs},
    long_group,
    merge::Results,
    ranks::{Keys, Ranks},
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        memory::SPARE,
        message::{message, opt},
        parallel::spread,
    },
    data::{
        design::{Context, KnownLabels, Plan, Quantities, Values},
        input::{Data, Input, Piece, Stamp, join},
    },
    model::{
        Fitted,
        options::{Moderation, Settings},
    },
    numeric::{drivers::Solver, fits::Prior},
    results::{
        summary::Summary,
        tables::{Chunks, Consumer, Overall, Table},
    },
};

/// The bytes that a growing hash set takes for each entry.
const SEEN_BYTES: usize = 32;

/// A table that is fitted part by part whenever results are wanted.
pub(crate) struct SpilledTable {
    pub(super) solver: Solver,
    pub(super) data: Data,
    pub(super) stamp: Stamp,
    pub plan: Plan,
    pub(super) settings: Arc<Settings>,
    pub(super) budget: MemoryBudget,
    /// Unset as long as each group's rows have been contiguous in the input.
    pub(super) buckets: OnceLock<Buckets>,
    pub(super) prior: OnceLock<Prior>,
    /// The columns' quantities, as the last pass over the parts found them.
    pub(super) quantities: Mutex<Quantities>,
}

/// The fits of some whole groups.
pub(crate) struct FittedPart<'a> {
    pub fitted: &'a Fitted,
    /// The number of groups in earlier parts.
    first_group: usize,
    /// Each row's place in the input.
    numbers: &'a [u64],
}

/// Is called with each part. `None` means that the pass restarts, and all earlier parts must be discarded.
type Visitor<'a> = &'a mut (dyn FnMut(Option<FittedPart<'_>>) -> Result<()> + Send);

/// One pass over the table, which fits each part and gives it to a visitor.
struct Pass<'a> {
    large: &'a SpilledTable,
    settings: &'a Arc<Settings>,
    visit: Visitor<'a>,
    needs_rows: bool,
    costs: Costs,
    keys: Keys,
    quantities: Quantities,
    /// The error to return if every fit turns out to have too many terms. It is `None` once one has not.
    too_many_terms: Option<Error>,
}

/// The groups' order and the notes, which are known once all parts have been fitted.
pub(crate) struct PassResult {
    ranks: Ranks,
    /// Notes for the user from reading the table.
    pub notes: Vec<String>,
}

impl SpilledTable {
    /// The levels of the categorical targets. They are known once the parts have been fitted.
    pub fn outcomes(&self) -> Result<crate::data::design::Outcomes> {
        self.buckets.get().map_or(&KnownLabels::default(), |buckets| &buckets.known).outcomes(&self.plan)
    }

    /// The columns' quantities. They are known once the parts have been fitted.
    pub fn quantities(&self) -> Quantities {
        self.quantities.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn open(&self) -> Result<Input> {
        if self.data.stamp() != self.stamp {
            refuse!("the data has changed since it was first read; fit it again");
        }
        Input::open(self.data.clone(), &self.plan.name_list(), &self.settings.reading)
    }

    /// Fits each part with `settings`, and calls `visit` with it.
    pub fn each_part(&self, settings: &Settings, needs_rows: bool, visit: Visitor<'_>) -> Result<PassResult> {
        let mut settings = settings.clone();
        settings.moderation = self.prior()?.map_or(Moderation::None, Moderation::Given);
        self.run_pass(&Arc::new(settings), needs_rows, visit)
    }

    fn run_pass(&self, settings: &Arc<Settings>, needs_rows: bool, visit: Visitor<'_>) -> Result<PassResult> {
        let (costs, keys) = (Costs::new(&self.plan, settings, needs_rows), Keys::new(&self.budget));
        let mut pass = Pass {
            large: self,
            settings,
            visit,
            needs_rows,
            costs,
            keys,
            quantities: Quantities::default(),
            too_many_terms: None,
        };
        if self.buckets.get().is_none() {
            let streamed = pass.stream()?.map(|(known, notes)| pass.finish(&known, notes)).transpose()?;
            if let Some(result) = streamed.filter(|result| !result.ranks.repeats) {
                return Ok(result);
            }
            (pass.keys, pass.quantities, pass.too_many_terms) = (Keys::new(&self.budget), Quantities::default(), None);
            (pass.visit)(None)?;
        }
        let buckets = match self.buckets.get() {
            Some(buckets) => buckets,
            None => {
                let mut partitioner = Partitioner::new(&self.plan, &self.budget);
                let notes = self.open()?.scan(&self.plan.needs, &mut |piece| {
                    self.settings.progress.proceed().and_then(|()| partitioner.push(piece))
                })?;
                partitioner.finish(notes).map(|buckets| self.buckets.get_or_init(|| buckets))?
            }
        };
        pass.buckets(buckets)?;
        match pass.too_many_terms.take().filter(|_| !self.plan.roles.partial) {
            Some(refusal) => Err(refusal),
            None => pass.finish(&buckets.known, buckets.notes.clone()),
        }
    }

    /// The prior of moderated errors. Estimating it takes a separate pass over the table.
    pub fn prior(&self) -> Result<Option<Prior>> {
        if self.settings.moderation != Moderation::Own {
            return Ok(self.settings.moderation.given());
        }
        if self.prior.get().is_none() {
            let (mut plain, mut all) = (Settings::clone(&self.settings), Vec::new());
            (plain.moderation, plain.check) = (Moderation::None, false);
            self.run_pass(&plain.for_table(Table::Models), false, &mut |part| {
                match part {
                    Some(part) => all.extend(part.fitted.variances()),
                    None => all.clear(),
                }
                self.budget
                    .limit
                    .require(40 * all.len(), || message!("{}, over {} or more fits", opt("moderate"), all.len()))
            })?;
            self.prior.get_or_init(|| Prior::of(all));
        }
        Ok(self.prior.get().copied())
    }

    /// The settings must be [for the table](Settings::for_table).
    pub fn emit(&self, table: Table, settings: &Arc<Settings>, consume: Consumer<'_>) -> Result<Summary> {
        let fresh = || {
            (
                Results::new(&self.budget),
                Overall::new(table, &settings.reporting, &self.budget.limit),
                Summary::default(),
            )
        };
        let (mut results, mut overall, mut summary) = fresh();
        let PassResult { ranks, notes } =
            self.each_part(settings, table.reads_rows() || table == Table::WideByRow, &mut |part| {
                let Some(FittedPart { fitted, first_group, numbers }) = part else {
                    (results, overall, summary) = fresh();
                    return Ok(());
                };
                let mut keep = |chunks: Chunks<'_>| results.add(&fitted.design, table, chunks, first_group);
                summary.absorb(match table {
                    Table::Average => fitted.summary.clone(),
                    _ => fitted.emit(table, settings, &|row| numbers[row] as usize, &mut keep)?,
                });
                overall.add(fitted.solved(), first_group);
                overall.enforce_memory_limit(first_group + fitted.design.values.groups.len())
            })?;

        settings.progress.begin("writing", None);
        notes.into_iter().for_each(|note| summary.warn(note));
        let in_time = match &ranks.whole {
            _ if !overall.is_lagged() => Vec::new(),
            Some(groups) => {
                let in_time = groups.ranks_in_time()?;
                ranks.of(0..groups.rows())?.iter().map(|&place| in_time[place]).collect()
            }
            None => refuse!(
                "the keys are too many for {}, and `average` with {} needs them all at once",
                opt("memory"),
                opt("lags")
            ),
        };
        let chunks = (table != Table::Average).then(|| results.merged(&ranks)).transpose()?;
        Ok(summary.and(overall.finish(chunks, &in_time, consume)?))
    }
}

impl Pass<'_> {
    fn finish(&mut self, known: &KnownLabels, mut notes: Vec<String>) -> Result<PassResult> {
        let mut ranks = std::mem::replace(&mut self.keys, Keys::new(&self.large.budget)).rank(self.large, known)?;
        notes.append(&mut ranks.warnings);
        *self.large.quantities.lock().unwrap_or_else(PoisonError::into_inner) = self.quantities.clone();
        Ok(PassResult { ranks, notes })
    }

    /// Fits the input as it is read, and returns its labels and notes. Returns `None` if it has to be partitioned on
    /// disk first.
    fn stream(&mut self) -> Result<Option<(KnownLabels, Vec<String>)>> {
        let (SpilledTable { plan, budget, .. }, costs) = (self.large, self.costs);
        let input = self.large.open()?;
        let (mut buffer, mut rows) = (Buffer::default(), 0);
        // Remember only the first keys, since ungrouped input usually repeats one of them. Other repeats are found when
        // all keys are ranked.
        let mut seen = HashSet::<u64, foldhash::fast::FixedState>::default();
        let most_seen = (budget.bytes / 16 + SPARE / 4) / SEEN_BYTES;
        let mut known = KnownLabels::default();
        // Fits all groups in the buffer except the last, whose rows may continue in the next piece.
        let mut flush = |buffer: &mut Buffer, last: bool| {
            let (mut heads, last_start) = runs(plan, &buffer.pieces);
            // The parts can be merged only if all put their labels in the same order.
            let earlier = known.clone();
            known.note_declared(plan, &buffer.pieces);
            known.note_text(plan, &buffer.pieces)?;
            let agrees = self.keys.groups == 0 || known.orders_like(&earlier, plan);
            heads.truncate(heads.len().saturating_sub(usize::from(!last)));
            let (end, too_long) = (if last { buffer.statistics.rows } else { last_start }, heads.is_empty() && !last);
            let grouped = agrees
                && !too_long
                && !known.may_have_calendar_digits(plan)
                && heads
                    .into_iter()
                    .all(|head| if seen.len() < most_seen { seen.insert(head) } else { !seen.contains(&head) })
                && buffer.fits(plan, &costs, |bytes| bytes <= budget.bytes)
                && !has_categories(plan, &buffer.pieces);
            if !grouped {
                return Ok(Break(()));
            }
            let (mut whole, mut start) = (Vec::new(), 0);
            for piece in std::mem::take(buffer).pieces {
                let cut = end.saturating_sub(start).min(piece.rows);
                start += piece.rows;
                whole.push(piece.slice(0..cut));
                if cut < piece.rows {
                    buffer.push(plan, piece.slice(cut..piece.rows));
                }
            }
            self.fit(whole, &known).map(Continue)
        };
        let scanned = input.scan_while(&plan.needs, &mut |piece| {
            for piece in numbered(&piece, &mut rows, budget.part()) {
                buffer.push(plan, piece);
                if !buffer.fits(plan, &costs, |bytes| bytes <= budget.part()) && flush(&mut buffer, false)?.is_break() {
                    return Ok(Break(()));
                }
            }
            Ok(Continue(()))
        })?;
        let Continue(notes) = scanned else { return Ok(None) };
        Ok(flush(&mut buffer, true)?.continue_value().map(|()| (known, notes)))
    }

    fn buckets(&mut self, all: &Buckets) -> Result<()> {
        let (SpilledTable { plan, settings, budget, .. }, costs) = (self.large, self.costs);
        let filled = all.buckets.iter().filter(|bucket| bucket.statistics.rows > 0);
        let mut waiting = filled.map(|bucket| (bucket, costs.of(&bucket.statistics))).peekable();
        while let Some((first, mut cost)) = waiting.next() {
            if cost > budget.part() && first.statistics.groups.count() > 1 {
                self.buckets(&all.split(plan, first, budget)?)?;
            } else if cost > budget.alone {
                let (values, disk) = long_group::values(plan, settings, all, first, &costs, budget, self.needs_rows)?;
                self.fit_and_visit(values, &[]).and_then(|()| disk.check())?;
            } else {
                let mut stored = first.stored.clone();
                while let Some((next, more)) = waiting.next_if(|(_, more)| cost + more <= budget.part()) {
                    stored.extend_from_slice(&next.stored);
                    cost += more;
                }
                let pieces = spread(buckets::runs(&stored)).try_map(|run| all.piece(run))?;
                self.fit(all.prototypes().chain(pieces).collect(), &all.known)?;
            }
        }
        Ok(())
    }

    /// Fits numbered pieces that hold whole groups.
    fn fit(&mut self, mut pieces: Vec<Piece>, known: &KnownLabels) -> Result<()> {
        let SpilledTable { plan, .. } = self.large;
        let numbers = join(&pieces.iter_mut().filter_map(|piece| piece.columns.pop()).collect::<Vec<_>>())?;
        let values = Values::new(plan, pieces, Context::Part(known))?;
        self.fit_and_visit(values, numbers.as_primitive::<UInt64Type>().values())
    }

    fn fit_and_visit(&mut self, values: Values, numbers: &[u64]) -> Result<()> {
        let (SpilledTable { solver, plan, .. }, settings) = (self.large, self.settings);
        let mut plan = plan.clone();
        plan.roles.partial = true;
        let fitted = Fitted::new(solver, plan, values, settings)?;
        self.quantities.absorb(&fitted.design.values.quantities);
        let first_group = self.keys.groups;
        self.keys.add(&fitted.design.values.groups, &self.large.budget)?;
        if first_group == 0 || self.too_many_terms.is_some() {
            self.too_many_terms = fitted.design.too_many_terms();
        }
        (self.visit)(Some(FittedPart { fitted: &fitted, first_group, numbers }))
    }
}
