//! Tables that are larger than memory, fitted in parts of whole groups.
//!
//! Input whose groups lie together is cut into parts as it is read. Any other input goes to
//! `buckets` on disk first. Their keys get `ranks`, by which the parts' tables `merge` into the
//! usual order. `costs` says how much fits in a part.

mod buckets;
mod buffer;
mod costs;
mod keys;
mod large;
mod long_group;
mod matrices;
mod merge;
mod ranks;

use std::{
    ops::ControlFlow::{Break, Continue},
    sync::{Arc, OnceLock},
};

use buckets::Partitioner;
use buffer::Buffer;
use costs::Costs;
use keys::is_grouped;
pub(crate) use large::SpilledTable;
pub(crate) use matrices::load_with_matrices;

use crate::{
    base::{
        error::{Result, refuse},
        memory::{Limit, SPARE},
        message::opt,
    },
    data::{
        design::{Design, Plan},
        input::{Data, Input, Piece},
        sizes::key_bytes,
    },
    model::options::Settings,
    numeric::drivers::Solver,
    results::tables::{CHUNK_CELLS, Table},
};

/// The bytes that the memory limit leaves for the rows of one model.
#[derive(Clone)]
struct MemoryBudget {
    limit: Limit,
    bytes: usize,
    piece_bytes: usize,
    /// The budget for a single group, which cannot be split into parts.
    alone: usize,
}

impl MemoryBudget {
    fn new(limit: &Limit, plan: &Plan, settings: &Settings, costs: &Costs) -> Self {
        let bytes = limit.get() - costs.fixed.saturating_sub(SPARE).min(limit.get() / 2);
        // The default limit is only half of the free memory, so a single group may exceed it.
        let alone = if settings.reading.memory.is_some() {
            bytes
        } else {
            (bytes / 4 * 7).saturating_sub(6 * SPARE).max(bytes)
        };
        Self { limit: limit.clone(), bytes, alone, piece_bytes: limit.piece_bytes(plan.needs.len()) / 2 }
    }

    /// The budget for a part of several groups. The rest is left for reading and writing.
    fn part(&self) -> usize {
        self.bytes / 2
    }
}

/// The number of fits in one chunk of a result table, given each fit's rows and its cells other than the keys.
pub(crate) fn fits_in_chunk(
    design: &Design,
    settings: &Settings,
    table: Table,
    (rows, cells): (usize, usize),
) -> Result<usize> {
    let limit = settings.reading.limit();
    let all = cells + rows * (key_bytes(&design.values.groups) / 8).saturating_sub(2);
    let least = match table {
        _ if all * 256 <= CHUNK_CELLS => 1,
        _ if table.is_wide() && all < 2 * cells => wide_rows(&limit, cells)?,
        // Rows that grow with the square of the terms fill a chunk by themselves.
        Table::Covariance | Table::Records | Table::Random => 1,
        _ => limit.in_chunk(256, CELL_BYTES * all),
    };
    Ok((CHUNK_CELLS / all).max(least).max(1))
}

/// Reads new data, which stays in memory with its predictions.
pub(crate) fn load_new(input: Input, plan: Plan, limit: &Limit) -> Result<InMemoryTable> {
    let mut buffer = Buffer::default();
    let notes = input.scan(&plan.needs, &mut |piece| {
        buffer.hold(&plan, piece);
        let (rows, bytes) = (buffer.statistics.rows, buffer.statistics.bytes);
        let cost = 2 * bytes + rows * (48 + 48 * plan.formula.targets.len());
        limit.require(cost, || format!("the {rows} or more rows to predict; predict fewer at a time"))
    })?;
    Ok(InMemoryTable { plan, pieces: buffer.pieces, notes })
}

/// The fewest rows in a chunk of the table `wide`. With fewer, making its columns would take longer than filling them.
fn wide_rows(limit: &Limit, columns: usize) -> Result<usize> {
    // A column's array header and name take as much memory as this many cells.
    const OVERHEAD: usize = 16;
    match limit.in_chunk(256 + OVERHEAD, CELL_BYTES * columns).saturating_sub(OVERHEAD) {
        ..4 => refuse!(
            "the table `wide` would have {columns} or more columns, too many for the {} MB that {} allows; `coefficients` has the same estimates",
            limit.get().div_ceil(1_000_000),
            opt("memory")
        ),
        rows => Ok(rows),
    }
}

/// The bytes that a cell takes while it is written, as a number and as text.
const CELL_BYTES: usize = 24;

/// A table that was read into memory, or is too large for that.
pub(crate) enum LoadedTable {
    InMemory(Box<InMemoryTable>),
    Spilled(Box<SpilledTable>),
}

/// A table in memory.
#[derive(Clone)]
pub(crate) struct InMemoryTable {
    pub plan: Plan,
    pub pieces: Vec<Piece>,
    /// Notes for the user from reading the table.
    pub notes: Vec<String>,
}

/// Reads `input`, which is `data` opened, into memory if it fits there.
pub(crate) fn load(
    solver: &Solver,
    data: Data,
    input: Input,
    plan: &Plan,
    settings: &Arc<Settings>,
) -> Result<LoadedTable> {
    let (limit, unlimited) = (settings.reading.limit_on(&data), data.is_held() && settings.reading.memory.is_none());
    // A model in memory must be able to make any table, so count the costs of the table `rows` too.
    let costs = Costs::new(plan, settings, true);
    limit.require(costs.fixed, || format!("a model of {} columns, whatever its rows", plan.needs.len()))?;
    let budget = || MemoryBudget::new(&limit, plan, settings, &costs);
    let (mut buffer, mut spilling) = (Buffer::default(), None::<Partitioner<'_>>);
    settings.progress.begin("reading", None);
    let scanned = input.scan_while(&plan.needs, &mut |piece| {
        settings.progress.advance(piece.rows)?;
        if let Some(partitioner) = &mut spilling {
            return partitioner.push(piece).map(Continue);
        }
        if unlimited {
            buffer.pieces.push(piece);
            return Ok(Continue(()));
        }
        buffer.hold(plan, piece);
        if buffer.fits(plan, &costs, |bytes| limit.allows(bytes.saturating_add(costs.fixed.saturating_sub(SPARE)))) {
            return Ok(Continue(()));
        }
        if plan.lags_across_groups() {
            refuse!(
                "the table is larger than {} allows, and so is fitted a few groups at a time, but a lag by {} looks in other groups; allow more memory, or make the lagged column first",
                opt("memory"),
                opt("panel")
            );
        }
        // Batches that their owner may change are read only once.
        let lasts = !(plan.roles.guarded && data.is_held());
        if lasts && data.is_rereadable() && is_grouped(plan, &buffer.pieces) {
            return Ok(Break(()));
        }
        let partitioner = spilling.insert(Partitioner::new(plan, &budget()));
        std::mem::take(&mut buffer).pieces.into_iter().try_for_each(|piece| partitioner.push(piece)).map(Continue)
    })?;
    let buckets = match (scanned, spilling) {
        // Grouped input is fitted as it is read again.
        (Break(()), _) => OnceLock::new(),
        (Continue(notes), Some(partitioner)) => OnceLock::from(partitioner.finish(notes)?),
        (Continue(notes), None) => {
            return Ok(LoadedTable::InMemory(
                InMemoryTable { plan: plan.clone(), pieces: buffer.pieces, notes }.into(),
            ));
        }
    };
    Ok(LoadedTable::Spilled(
        SpilledTable {
            solver: solver.clone(),
            stamp: data.stamp(),
            data: data.clone(),
            plan: plan.clone(),
            settings: Arc::clone(settings),
            budget: budget(),
            buckets,
            prior: OnceLock::new(),
            quantities: Default::default(),
        }
        .into(),
    ))
}
