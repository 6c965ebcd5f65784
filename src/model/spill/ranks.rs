//! Puts the groups of all parts in key order, however many there are.
//!
//! Each part's keys are in order already, and are stored in blocks. The blocks are read in the order
//! of their first keys, as many at a time as there is room for. A key before the first of the next
//! block has then met all that precede it.

use std::{io::SeekFrom, ops::Range};

use arrow_schema::DataType;

use super::{MemoryBudget, SpilledTable};
use crate::{
    base::{error::Result, memory::SPARE},
    data::{
        design::{KnownLabels, Plan},
        groups::Groups,
        input::{ChunkedColumns, Piece, Role},
        sizes::key_bytes,
        store::{Store, StoredBatch, StoredSchema},
    },
    numeric::batch::segments,
};

/// The bytes for sorting one block of keys. After a round of the merge, one block of each part may remain in memory.
const BLOCK_BYTES: usize = 1 << 17;
/// The most warnings that are kept, since every round of the merge may add some.
const MAX_WARNINGS: usize = 64;

/// The keys of the groups, which are numbered as they are added.
pub(super) struct Keys {
    store: Store,
    blocks: Vec<Block>,
    /// For each part, the first key of each of its blocks.
    firsts: Vec<Piece>,
    firsts_bytes: usize,
    pub groups: usize,
}

struct Block {
    first_group: usize,
    stored: StoredBatch,
    /// The bytes that sorting takes for each key.
    cost: usize,
}

/// Each group's place in key order.
pub(super) struct Ranks {
    store: Store,
    /// The types of the key columns.
    pub types: Vec<DataType>,
    /// Whether two parts have the same key.
    pub repeats: bool,
    /// Warnings about similar labels that were sorted in the same round.
    pub warnings: Vec<String>,
    /// The groups, if one round held them all.
    pub whole: Option<Groups>,
}

impl Ranks {
    pub fn of(&self, groups: Range<usize>) -> Result<Vec<usize>> {
        let mut ranks = vec![0_usize; groups.len()];
        self.store
            .read((groups.start * size_of::<usize>()) as u64, bytemuck::cast_slice_mut(&mut ranks))
            .map(|()| ranks)
    }
}

impl Keys {
    pub fn new(budget: &MemoryBudget) -> Self {
        Self {
            store: Store::new(budget.bytes / 32),
            blocks: Vec::new(),
            firsts: Vec::new(),
            firsts_bytes: 0,
            groups: 0,
        }
    }

    pub fn add(&mut self, groups: &Groups, budget: &MemoryBudget) -> Result<()> {
        let cost = 64 + 48 * groups.keys.len() + 3 * key_bytes(groups);
        let length = BLOCK_BYTES.div_ceil(cost);
        let firsts = (0..groups.len()).step_by(length);
        let columns = groups.keys.iter().map(|key| key.values(firsts.clone())).collect::<Result<Vec<_>>>()?;
        let shape = StoredSchema::of(&columns);
        for own in segments(0..groups.len(), length).filter(|own| !own.is_empty()) {
            let stored = self.store.put(&shape, own.len(), |key| groups.keys[key].values(own.clone()))?;
            self.blocks.push(Block { first_group: self.groups + own.start, stored, cost });
        }
        // Copy through the store, so that string views do not keep all the part's labels alive.
        let columns = self.store.get(&self.store.put_columns(&shape, firsts.len(), &columns)?)?;
        self.firsts.push(Piece { rows: firsts.len(), columns });
        self.firsts_bytes += firsts.len() * cost;
        self.groups += groups.len();
        budget.limit.require(self.firsts_bytes, || format!("sorting the keys of {} or more groups", self.groups))
    }

    pub fn rank(
        self,
        SpilledTable { plan, settings, budget, .. }: &SpilledTable,
        known: &KnownLabels,
    ) -> Result<Ranks> {
        let (firsts, order) = sorted(plan, self.firsts, known)?;
        let types = firsts.keys.iter().map(|key| key.labels.values.data_type().clone()).collect();
        let mut ranks =
            Ranks { store: Store::new(budget.bytes / 32), types, repeats: false, warnings: Vec::new(), whole: None };
        let mut waiting: Vec<(usize, &Block)> = order.into_iter().zip(&self.blocks).collect();
        waiting.sort_unstable_by_key(|&(place, _)| std::cmp::Reverse(place));
        let prototype = firsts.keys.iter().map(|key| key.labels.values.slice(0, 0)).collect();
        let prototype = Piece { rows: 0, columns: prototype };
        let load =
            |block: &Block| self.store.get(&block.stored).map(|columns| Piece { rows: block.stored.rows, columns });

        // `open` has the blocks in memory, each with the number of its first group.
        let (mut open, mut done) = (Vec::<(usize, Piece)>::new(), 0);
        while !waiting.is_empty() {
            let (mut cost, is_first) = (0, waiting.len() == self.blocks.len());
            while let Some((_, block)) = waiting.pop_if(|_| cost < budget.bytes / 2 + SPARE / 2) {
                open.push((block.first_group, load(block)?));
                cost += block.cost * block.stored.rows;
            }
            let next = waiting.last().map(|(_, block)| load(block)).transpose()?.map(|block| block.slice(0..1));
            let pieces = open.iter().map(|(_, piece)| piece.clone()).chain([prototype.clone()]).chain(next);
            let (groups, places) = sorted(plan, pieces.collect(), known)?;
            let bound = if waiting.is_empty() { places.len() } else { places[places.len() - 1] };
            let mut rest = &places[..];
            for (first_group, piece) in &mut open {
                let own = rest.split_off(..piece.rows).unwrap_or_default();
                let settled: Vec<usize> =
                    own.iter().take_while(|&&place| place < bound).map(|place| done + place).collect();
                ranks.store.write(
                    SeekFrom::Start((*first_group * size_of::<usize>()) as u64),
                    bytemuck::cast_slice(&settled),
                )?;
                (*first_group, *piece) = (*first_group + settled.len(), piece.slice(settled.len()..piece.rows));
            }
            open.retain(|(_, piece)| piece.rows > 0);
            done += bound;
            ranks.repeats |= groups.len() < groups.rows();
            if ranks.warnings.len() < MAX_WARNINGS {
                ranks.warnings.extend(settings.notes_on(&groups));
            }
            ranks.whole = (is_first && waiting.is_empty()).then_some(groups);
        }
        Ok(ranks)
    }
}

/// Groups rows of keys, and gives each row's place in their order.
fn sorted(plan: &Plan, keys: Vec<Piece>, known: &KnownLabels) -> Result<(Groups, Vec<usize>)> {
    let uses: Vec<_> = plan.keys.iter().map(|&key| (plan.names[key].as_str(), Role::Key)).collect();
    let ChunkedColumns { columns, starts } = ChunkedColumns::new(keys, &uses)?;
    let mut by_need = vec![Vec::new(); plan.keys.iter().max().map_or(0, |last| last + 1)];
    plan.keys.iter().zip(columns).for_each(|(&need, column)| by_need[need] = column);
    let groups = plan.groups(&mut by_need, starts, known)?;
    let mut places = vec![0; groups.rows()];
    for (place, (piece, row)) in groups.places(0..groups.rows()).enumerate() {
        places[groups.starts[piece] + row] = place;
    }
    Ok((groups, places))
}
