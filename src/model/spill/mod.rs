//! Tables that are larger than memory, fitted in parts of whole groups.
//!
//! Input whose groups lie together is cut into parts as it is read. Any other input goes to
//! `buckets` on disk first. The parts' tables then `merge` into the usual order.

mod buckets;
mod buffer;
mod keys;
mod large;
mod long_group;
mod merge;
mod store;

use std::sync::{Arc, OnceLock};

use buckets::Feeder;
use buffer::Buffer;
use keys::is_grouped;
pub(crate) use large::Large;

use crate::{
    base::error::{Error, Result},
    data::{
        design::Plan,
        input::{Data, Input, Piece},
    },
    model::options::Settings,
    numeric::device::Solver,
};

/// A part may take this fraction of the memory; reading and writing need the rest.
const PARTS_IN_MEMORY: usize = 3;

/// Below this, the free memory is not worth looking up.
const SURELY_FREE: usize = 64 << 20;

pub(crate) fn half_of_free_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.available_memory().min(container) as usize / 2).max(SURELY_FREE)
}

pub(crate) enum Loaded {
    /// With what reading it showed, for its owner.
    Whole(Vec<Piece>, Vec<String>),
    Large(Box<Large>),
}

/// Reads `input`, which is `data` opened, into memory if it fits there.
pub(crate) fn load(solver: &Solver, data: Data, input: Input, plan: &Plan, settings: &Arc<Settings>) -> Result<Loaded> {
    // Batches are in memory already, and stay there unless the options say otherwise.
    let free =
        std::sync::LazyLock::new(|| if let Data::Batches(..) = data { usize::MAX } else { half_of_free_memory() });
    let budget = || settings.reading.memory.unwrap_or_else(|| *free);
    let (mut buffer, mut spilling, mut streams) = (Buffer::default(), None::<Feeder<'_>>, false);
    settings.progress.begin("reading", None);
    let scanned = input.scan(&plan.needs, &mut |piece| {
        settings.progress.advance(piece.rows)?;
        if let Some(feeder) = &mut spilling {
            return feeder.push(piece);
        }
        buffer.push(piece);
        if (settings.reading.memory.is_none() && buffer.cost < SURELY_FREE) || buffer.cost <= budget() / 2 {
            return Ok(());
        }
        // Batches that their owner may change are read only once.
        let lasts = !(plan.roles.guarded && matches!(data, Data::Batches(..)));
        streams = lasts && data.is_rereadable() && is_grouped(plan, &buffer.pieces);
        if streams {
            return Err(Error::Cancelled);
        }
        let feeder = spilling.insert(Feeder::new(plan, budget() / PARTS_IN_MEMORY));
        std::mem::take(&mut buffer).pieces.into_iter().try_for_each(|piece| feeder.push(piece))
    });
    let buckets = match (spilling, streams) {
        (_, true) => OnceLock::new(),
        (Some(feeder), _) => OnceLock::from(scanned.and_then(|notes| feeder.finish(notes))?),
        (None, _) => return scanned.map(|notes| Loaded::Whole(buffer.pieces, notes)),
    };
    let budget = budget();
    Ok(Loaded::Large(
        Large {
            solver: solver.clone(),
            stamp: data.stamp(),
            data: data.clone(),
            plan: plan.clone(),
            settings: Arc::clone(settings),
            budget,
            buckets,
        }
        .into(),
    ))
}
